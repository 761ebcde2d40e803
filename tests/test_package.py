"""The package as a whole: its layers, its dependencies and its cache of compiled kernels."""

import ast
import importlib.metadata
import os
import re
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

import daskboost

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "daskboost"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]

# From the top down, as docs/architecture.md lists them. Any other module is a basic one, below them all.
LAYERS = [
    *("__init__", "estimators", "scores", "classes", "validation", "folds", "training"),
    *("boosting", "growth", "splitting", "runners", "shards", "histograms", "model", "data", "losses"),
]


def imports():
    """Each source file with each module that it imports, anywhere."""
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield path, node.module


def names_of(requirements):
    return {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}


def test_imports_point_down_the_layers():
    def depth(name):
        return LAYERS.index(name) if name in LAYERS else len(LAYERS)

    upward = [
        (path, module)
        for path, module in imports()
        if module.startswith("daskboost.")
        and depth(module.split(".")[1]) < depth(path.relative_to(PACKAGE).parts[0].removesuffix(".py"))
    ]
    assert not upward


def test_own_imports_have_the_one_form_that_the_kernel_cache_follows():
    for path in PACKAGE.rglob("*.py"):
        text = path.read_text(encoding="utf-8")
        assert not re.search(r"^\s*(import daskboost|from daskboost import|from \.)", text, re.MULTILINE), path


def test_the_declared_dependencies_are_the_imported_libraries():
    libraries = {module.split(".")[0] for _, module in imports()} - sys.stdlib_module_names - {"daskboost"}
    declared = names_of(PROJECT["dependencies"] + PROJECT["optional-dependencies"]["plot"])
    assert {"scikit-learn" if name == "sklearn" else name for name in libraries} == declared


def test_the_conda_environment_has_every_dependency():
    listed = re.findall(r"^  - (\S+)", (ROOT / "environment.yml").read_text(), re.MULTILINE)
    wanted = {re.sub(r"\[.*\]", "-core", requirement) for requirement in PROJECT["dependencies"]}
    assert wanted <= set(listed)


def test_the_version_is_the_same_everywhere():
    assert daskboost.__version__ == importlib.metadata.version("daskboost")
    assert f"## {daskboost.__version__}" in (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")


def run_python(code, folder, **environment):
    """What the code prints, in a new process."""
    inherited = {name: value for name, value in os.environ.items() if name != "NUMBA_CACHE_DIR"}
    command = [sys.executable, "-B", "-c", code]
    return subprocess.check_output(command, cwd=folder, env=inherited | environment, text=True).strip()


def test_a_small_fit_imports_no_heavy_library():
    code = """
import sys, daskboost, numpy
X = numpy.random.default_rng(0).random((500, 3))
daskboost.train(X, X[:, 0], n_estimators=2).predict(X)
print(*sys.modules)
"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"sklearn", "zarr", "pandas", "dask.array", "distributed", "matplotlib", "scipy.stats"} & set(loaded)


CALL = "from daskboost.outer import call; print(call(), sum(call.stats.cache_hits.values()))"


@pytest.fixture
def small_package(tmp_path):
    """The real jit.py, and a kernel that reaches a helper two files away."""
    package = tmp_path / "daskboost"
    (package / "deep").mkdir(parents=True)
    shutil.copy(PACKAGE / "jit.py", package)
    sources = {
        "__init__": "",
        "deep/inner": "from daskboost.jit import helper\n@helper\ndef value(): return 1",
        "middle": "from daskboost.deep import inner\nvalue = inner.value",
        "outer": "from daskboost.jit import kernel\nfrom daskboost.middle import value\n"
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
