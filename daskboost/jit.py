"""How kernels are compiled and cached, stated once.

Kernels are serial and release the GIL: Numba's own thread pool can abort the process under Dask's threads.
``fastmath`` stays off, since NaN means "missing" and results must have the same bits on every processor.
"""

import contextlib
import functools
import hashlib
import pickle
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np
from numba.core.caching import FunctionCache
from numba.core.compiler import Compiler

_PACKAGE = Path(__file__).parent
_OWN_IMPORT = re.compile(r"^from daskboost\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
_njit: Any = numba.njit  # Its type stubs lack the flags that are passed here.
_FLAGS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls and that creates no arrays (views are fine).

    Reference counting is off, which shortens compilation and keeps atomic operations out of inner loops.
    """
    return _cached(_njit(function, _nrt=False, **_FLAGS))


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call, and inline it there."""
    return _njit(function, forceinline=True, **_LINKED_FLAGS)


def subroutine(function: Any) -> Any:
    """Like `helper`, but called rather than inlined. Given a kernel, it spares compiling that one's entry point."""
    return _njit(getattr(function, "py_func", function), forceinline=False, **_LINKED_FLAGS)  # Else it is inherited.


def as_writable_contiguous(array: np.ndarray) -> np.ndarray:
    """Arrays off the wire may be read-only or unaligned, and each such kind would compile the kernels again."""
    return array if array.flags.carray else array.copy()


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


_LINKED_FLAGS = {"_nrt": False, "no_cpython_wrapper": True, "pipeline_class": _ForLinking, **_FLAGS}


def _cached(dispatcher: Any) -> Any:
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in every process.
        cache = FunctionCache(dispatcher.py_func)
        cache._cache_file = _CompiledFiles(cache, dispatcher.py_func)
        dispatcher._cache = cache
    return dispatcher


class _CompiledFiles:
    """One file per compiled signature, named after every source that can reach it.

    Numba's own index notices changes to the kernel's file only, so a changed callee would run stale code; and two
    workers that compile at once can hand out one file name for two signatures.
    """

    def __init__(self, cache: Any, function: Callable[..., Any]) -> None:
        self._folder = Path(cache.cache_path)
        self._name = function.__qualname__
        self._sources = _digest_with_imports(Path(function.__code__.co_filename))
        self._open_atomically = cache._cache_file._open_for_write

    def _path(self, key: Any) -> Path:
        signature, processor, _ = key
        identity = repr((self._sources, numba.__version__, numba.config.PYVERSION, signature, processor))
        return self._folder / f"{self._name}-{hashlib.sha256(identity.encode()).hexdigest()[:24]}.nbc"

    def load(self, key: Any) -> Any:
        try:
            return pickle.loads(self._path(key).read_bytes())
        except (OSError, EOFError, pickle.UnpicklingError):
            return None

    def save(self, key: Any, compiled: Any) -> None:
        with contextlib.suppress(OSError), self._open_atomically(str(self._path(key))) as file:
            file.write(numba.core.serialize.dumps(compiled))


@functools.cache
def _read(path: Path) -> tuple[bytes, list[Path]]:
    """The digest of one source file, and the package's modules that it imports."""
    text = path.read_text(encoding="utf-8")
    modules = []
    for origin, imported in _OWN_IMPORT.findall(text):
        place = _PACKAGE / origin.replace(".", "/")
        names = re.findall(r"\w+", imported) if place.is_dir() else ()
        modules += [place.with_suffix(".py"), *(place / f"{name}.py" for name in names)]
    return hashlib.sha256(text.encode()).digest(), [module for module in modules if module.exists()]


@functools.cache
def _digest_with_imports(path: Path) -> str:
    """A digest of `path` and all it reaches by ``from daskboost.x import y``, where y is a name or a module."""
    reached = [path]
    for source in reached:
        reached.extend(module for module in _read(source)[1] if module not in reached)
    return hashlib.sha256(b"".join(_read(source)[0] for source in reached)).hexdigest()
