"""What `runtime/numba_internals.py` assumes of Numba. If a new release breaks one of these, its name says which."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numba
import numpy as np
import pytest
from numba.core.codegen import CPUCodeLibrary
from numba.core.compiler import Compiler, Flags
from numba.core.registry import cpu_target

import daskboost
from daskboost.runtime.jit import helper, kernel, subroutine
from daskboost.runtime.numba_internals import _UNUSED_PASSES, CALLED_FROM_PYTHON, FixedTypes

PACKAGE = Path(daskboost.__file__).parent


def test_no_other_module_reaches_into_numba():
    """`numba.core.cgutils` is part of the documented way to write an intrinsic."""
    private = re.compile(r"numba\.core(?! import cgutils)|numba\._|_nrt|\._cache\b")
    assert [path.name for path in PACKAGE.rglob("*.py") if private.search(path.read_text())] == ["numba_internals.py"]


def test_a_code_library_optimises_and_finalises_in_two_methods_that_can_be_replaced():
    assert callable(CPUCodeLibrary._optimize_final_module) and callable(CPUCodeLibrary._finalize_final_module)


def test_the_default_pipeline_has_the_passes_that_kernels_leave_out_and_other_code_keeps_them():
    state = Compiler(cpu_target.typing_context, cpu_target.target_context, None, (), None, Flags(), {})
    state.state.func_ir = None
    assert {kind.__name__ for kind, _ in state.define_pipelines()[0].passes} >= _UNUSED_PASSES
    assert kernel(lambda x: max(x, 2))(1) == 2
    assert numba.njit(lambda x: sum([max(x, i) for i in range(3)]))(1) == 4


def test_a_code_library_optimises_each_new_module_in_a_method_that_can_be_replaced():
    assert "_optimize_functions" in CPUCodeLibrary.add_llvm_module.__code__.co_names


def test_a_helper_stops_at_llvm_code_and_is_inlined_and_a_subroutine_is_called_by_its_symbol():
    @helper
    def inlined_part(x):
        return x + 1

    @subroutine
    def called_part(x):
        return 2 * x

    whole = numba.njit(lambda x: called_part(inlined_part(x)), **CALLED_FROM_PYTHON)
    assert whole(3) == 8
    calls = "".join(line for line in whole.inspect_llvm(whole.signatures[0]).splitlines() if " call " in line)
    assert "called_part" in calls and "inlined_part" not in calls


def test_callers_type_a_function_through_a_method_that_can_drop_literals():
    add = helper(lambda x, y: x + y)
    assert numba.njit(lambda x: add(x, 1) + add(x, 2) + add(x, x))(5) == 23
    assert len(add.signatures) == 1


def test_the_flag_that_turns_reference_counting_off_is_honoured():
    with pytest.raises(numba.NumbaError, match="NRT"):
        kernel(lambda n: np.zeros(n))(3)


def test_a_fingerprint_tells_types_apart_and_an_entry_point_can_be_called_directly(monkeypatch):
    total = kernel(lambda pair: pair[0][0] + pair[1])
    for dtype in np.float32, np.int64, np.float32:
        fixed = FixedTypes(total)
        assert [fixed((np.full(2, 3, dtype), n)) for n in (1, 2)] == [4, 5]
    assert len(total.signatures) == 2
    monkeypatch.setattr(numba.config, "BOUNDSCHECK", True)
    with pytest.raises(TypeError, match="changed their types"):
        fixed((np.full(2, 3, np.int64), 1))


def run_python(code, folder, **environment):
    """What the code prints, in a new process."""
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-B", "-c", code]
    return subprocess.check_output(command, cwd=folder, env=inherited | environment, text=True).strip()


CALL = "from daskboost.outer import call; print(call(), sum(call.stats.cache_hits.values()))"


@pytest.fixture
def small_package(tmp_path):
    """The real decorators, and a kernel that reaches a helper two files away."""
    package = tmp_path / "daskboost"
    (package / "deep").mkdir(parents=True)
    (package / "runtime").mkdir()
    for name in ("jit.py", "numba_internals.py", "assistants.py"):
        shutil.copy(PACKAGE / "runtime" / name, package / "runtime")
    sources = {
        "__init__": "",
        "deep/inner": "from daskboost.runtime.jit import helper\n@helper\ndef value(): return 1",
        "middle": "from daskboost.deep import inner\nvalue = inner.value",
        "outer": "from daskboost.runtime.jit import kernel\nfrom daskboost.middle import value\n"
        "@kernel\ndef call(): return value()",
    }
    for name, source in sources.items():
        (package / f"{name}.py").write_text(source)
    return package


def test_a_kernel_is_cached_until_anything_that_it_reaches_changes(small_package):
    assert [run_python(CALL, small_package.parent) for _ in range(2)] == ["1 0", "1 1"]
    inner = small_package / "deep/inner.py"
    inner.write_text(inner.read_text().replace("return 1", "return 2"))
    assert run_python(CALL, small_package.parent) == "2 0"


SUBROUTINES = """
from daskboost.runtime.jit import kernel, subroutine
@subroutine
def doubled(x): return 2 * x
@subroutine
def store(out, x) -> None: out[0] = doubled(x)
@kernel
def call(out): store(out, 21)
"""
# It prints the result, and what this process compiled. Its own compiling waits for the first argument to come true.
CALL_SUBROUTINES = """
import numba, numpy, pathlib, psutil, time
from daskboost.calls import call
from daskboost.runtime.assistants import assistants
class Waiting(numba.core.event.RecordingListener):
    def on_start(self, event): pass
    def on_end(self, event):
        if event.data["name"].startswith("nopython_type_inference"):
            self.buffer.append(event.data["qualname"])
            deadline = time.monotonic() + 60
            while not ({until}) and time.monotonic() < deadline: time.sleep(0.05)
numba.core.event.register("numba:run_pass", compiled := Waiting())
out = numpy.zeros(1)
with assistants(lambda: {n_assistants}): call(out)
print(out[0], sorted(compiled.buffer), psutil.Process().children())
"""


def call_subroutines(package, n_assistants=0, until=True):
    (package / "calls.py").write_text(SUBROUTINES)
    return run_python(CALL_SUBROUTINES.format(n_assistants=n_assistants, until=until), package.parent)


def test_a_cached_kernel_finds_its_subroutines_and_compiles_only_one_that_is_lost(small_package):
    assert call_subroutines(small_package) == "42.0 ['call', 'doubled', 'store'] []"
    assert call_subroutines(small_package) == "42.0 [] []"
    next(small_package.rglob("doubled-*.nbc")).unlink()
    assert call_subroutines(small_package) == "42.0 ['doubled'] []"


def test_an_assistant_compiles_a_subroutine_for_its_caller_and_then_ends(small_package):
    assert call_subroutines(small_package, 1, "any(pathlib.Path().rglob('store-*.nbc'))") == "42.0 ['call'] []"


def test_a_kernel_compiles_its_subroutines_itself_if_the_assistant_is_killed(small_package):
    killing = "[child.kill() for child in psutil.Process().children()] is not None"
    assert call_subroutines(small_package, 1, killing) == "42.0 ['call', 'doubled', 'store'] []"


def test_a_truncated_cache_file_is_compiled_again(small_package):
    run_python(CALL, small_package.parent)
    (cached,) = small_package.rglob("*.nbc")
    cached.write_bytes(cached.read_bytes()[:100])
    assert run_python(CALL, small_package.parent) == "1 0"


def test_kernels_run_when_no_cache_folder_can_be_written(small_package):
    blocked = small_package / "__pycache__"
    blocked.touch()  # A file in a folder's place stops root too, whom permissions would not.
    homes = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked))
    assert run_python(CALL, small_package.parent, **homes) == "1 0"
    assert not list(small_package.parent.rglob("*.nbc"))


def test_processes_that_share_a_cache_compile_a_kernel_once_between_them(small_package):
    slowly = (
        "import numba, time; numba.core.event.register('numba:compile', type('Slow', (numba.core.event.Listener,), "
    )
    slowly += "{'on_start': lambda *_: time.sleep(1), 'on_end': lambda *_: None})()); "
    with ThreadPoolExecutor(3) as pool:
        printed = pool.map(run_python, [slowly + CALL] * 3, [small_package.parent] * 3)
    assert sorted(printed) == ["1 0", "1 1", "1 1"]


@pytest.mark.skipif(sys.platform != "linux", reason="it drops to another user")
def test_a_read_only_install_uses_the_cache_that_it_was_built_with(small_package):
    # Permissions do not stop root, who gives up its rights once everything is imported.
    as_nobody = "import os, filelock, numba, daskboost.outer; numba.njit(lambda: 0)(); "
    as_nobody += "os.geteuid() or os.seteuid(65534); "
    with tempfile.TemporaryDirectory() as folder:  # Only their owner can enter pytest's folders.
        shutil.copytree(small_package, Path(folder) / "daskboost")
        run_python(CALL, folder)
        for path in folder, *Path(folder).rglob("*"):
            os.chmod(path, 0o555)
        assert run_python(as_nobody + CALL, folder, HOME="/", XDG_CACHE_HOME="/") == "1 1"


def test_bounds_checks_raise_in_kernels_and_intrinsics_and_do_not_reuse_unchecked_code(tmp_path):
    (tmp_path / "reads.py").write_text(
        "import numpy as np\nfrom daskboost.runtime.intrinsics import load_four\n"
        "from daskboost.runtime.jit import kernel\n"
        "@kernel\ndef read(codes, one, four): return codes[one] + load_four(codes, four)[3]\n"
        "def attempt(one, four):\n    try: return int(read(np.arange(20, dtype=np.uint8)[:8], one, four))\n"
        "    except IndexError: return 'refused'\n"
    )
    code, path = "from reads import attempt; print(attempt(7, 4), attempt(8, 4), attempt(7, 5))", str(PACKAGE.parent)
    assert run_python(code, tmp_path, PYTHONPATH=path, NUMBA_BOUNDSCHECK="0") == "14 15 15"
    assert run_python(code, tmp_path, PYTHONPATH=path, NUMBA_BOUNDSCHECK="1") == "14 refused refused"
