"""How kernels are compiled and cached, stated once.

Kernels are serial and release the GIL: Numba's own thread pool can abort the process under Dask's threads.
``fastmath`` stays off, since NaN means "missing" and results must have the same bits on every processor.
No index is checked, unless the environment has ``NUMBA_BOUNDSCHECK=1``. Then a bad one raises IndexError.
"""

import functools
import gc
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

from daskboost.runtime.assistants import offer
from daskboost.runtime.numba_internals import (
    CALLED_FROM_KERNELS,
    CALLED_FROM_PYTHON,
    INLINED,
    cache_on_disk,
    called_by_symbol,
    ignoring_literals,
)

_PACKAGE = Path(__file__).parents[1]
_OWN_IMPORT = re.compile(r"^from daskboost\.([\w.]+) import (\([^)]*\)|.*)", re.MULTILINE)
_njit: Any = numba.njit  # Its type stubs lack the flags that are passed here.
_FLAGS = {"nogil": True, "error_model": "numpy"}


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls and that creates no arrays. Views are fine."""
    return _cached(function, CALLED_FROM_PYTHON)


def _cached(function: Callable[..., Any], flags: dict[str, Any]) -> Any:
    dispatcher = _njit(function, forceinline=False, **_FLAGS, **flags)  # Unstated, it is inherited from a caller.
    cache_on_disk(dispatcher, _digest_with_imports(Path(function.__code__.co_filename)))
    dispatcher.compile = functools.partial(_with_old_objects_frozen, dispatcher.compile)
    return dispatcher


def _with_old_objects_frozen(compile_signature: Callable[[Any], Any], signature: Any) -> Any:
    """Compiling sets off many full garbage collections, and these need not visit the objects that were there before."""
    if gc.get_freeze_count():  # The application has frozen them, or another compilation has.
        return compile_signature(signature)
    gc.freeze()
    try:
        return compile_signature(signature)
    finally:
        gc.unfreeze()


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call, and inline it there."""
    return ignoring_literals(_njit(function, **_FLAGS, **INLINED))


def subroutine(function: Any) -> Any:
    """Like `helper`, but called rather than inlined, and so compiled and cached once for all its callers.

    Given a kernel, it spares compiling that one's entry point.
    """
    return called_by_symbol(_cached(getattr(function, "py_func", function), CALLED_FROM_KERNELS), offer)


def as_writable_contiguous(array: np.ndarray) -> np.ndarray:
    """Arrays off the wire may be read-only or unaligned, and each such kind would compile the kernels again."""
    return array if array.flags.carray else array.copy()


@functools.cache
def _read(path: Path) -> tuple[bytes, list[Path]]:
    """Return the digest of one source file, and the package's modules that it imports."""
    text = path.read_text(encoding="utf-8")
    modules = []
    for origin, imported in _OWN_IMPORT.findall(text):
        place = _PACKAGE / origin.replace(".", "/")
        names = re.findall(r"\w+", imported) if place.is_dir() else ()
        modules += [place.with_suffix(".py"), *(place / f"{name}.py" for name in names)]
    return hashlib.sha256(text.encode()).digest(), [module for module in modules if module.exists()]


@functools.cache
def _digest_with_imports(path: Path) -> str:
    """Return a digest of `path` and all it reaches by ``from daskboost.x import y``, where y is a name or a module."""
    reached = [path]
    for source in reached:
        reached.extend(module for module in _read(source)[1] if module not in reached)
    return hashlib.sha256(b"".join(_read(source)[0] for source in reached)).hexdigest()
