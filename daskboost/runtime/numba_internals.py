"""Every use of Numba's private parts. `tests/runtime/test_numba_internals.py` names what each of them assumes.

They buy two things: a cache that never runs stale code, and less compiling. A first fit took 27 s, but 34 s without
`_ForLinking`, and 31 s with reference counts, which also slowed small fits by 10 to 24%.
"""

import hashlib
import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from numba.core.caching import FunctionCache
from numba.core.compiler import Compiler
from numba.core.types import unliteral


class _ForLinking(Compiler):
    """Stops at LLVM's intermediate form, since each caller optimises it and generates its code anyway."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        context = self.state.targetctx
        library = self.state.library = context.codegen().create_library(function.__qualname__)
        library._optimize_final_module = lambda: None
        library._finalize_final_module = lambda: setattr(library, "_finalized", True)
        self.state.flags.no_compile = True
        result = super().compile_extra(function)
        if not self.state.flags.forceinline:
            library.get_function(result.fndesc.llvm_func_name).add_function_attribute("noinline")
        identity = library.__sizeof__  # Numba knows a function by its entry point, any built-in. None is ever called.
        context.insert_user_function(identity, result.fndesc, [library])
        return result._replace(entry_point=identity)


# Flags for `numba.njit`. With no reference counts a kernel cannot create arrays, and has no atomic operations.
CALLED_FROM_PYTHON = {"_nrt": False, "no_cfunc_wrapper": True}
CALLED_FROM_KERNELS = CALLED_FROM_PYTHON | {"no_cpython_wrapper": True, "pipeline_class": _ForLinking}


def ignoring_literals(dispatcher: Any) -> Any:
    """Have a function compiled once, and not again for each constant that callers pass. LLVM folds those anyway."""
    get_call_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kwargs: get_call_template(tuple(map(unliteral, args)), kwargs)
    return dispatcher


def cache_on_disk(dispatcher: Any, sources: str) -> None:
    """Cache a kernel's compiled code under the digest of its `sources`, if any folder for that can be written."""
    with suppress(RuntimeError):
        cache = FunctionCache(dispatcher.py_func)
        cache._cache_file = _CompiledFiles(cache, dispatcher.py_func.__qualname__, sources)
        dispatcher._cache = cache


class _CompiledFiles:
    """One file for each compiled signature, named after every source that can reach it.

    Numba's own index notices changes to the kernel's file only, so a changed callee would run stale code; and two
    workers that compile at once can hand out one file name for two signatures.
    """

    def __init__(self, cache: Any, name: str, sources: str) -> None:
        self._folder, self._name, self._sources = Path(cache.cache_path), name, sources
        self._open_atomically = cache._cache_file._open_for_write

    def _path(self, key: Any) -> Path:
        signature, processor, _ = key
        settings = numba.__version__, numba.config.PYVERSION, bool(numba.config.BOUNDSCHECK)  # type: ignore[attr-defined]
        identity = repr((self._sources, settings, signature, processor))
        return self._folder / f"{self._name}-{hashlib.sha256(identity.encode()).hexdigest()[:24]}.nbc"

    def load(self, key: Any) -> Any:
        try:
            return pickle.loads(self._path(key).read_bytes())
        except OSError, EOFError, pickle.UnpicklingError:
            return None

    def save(self, key: Any, compiled: Any) -> None:
        with suppress(OSError), self._open_atomically(str(self._path(key))) as file:
            file.write(numba.core.serialize.dumps(compiled))
