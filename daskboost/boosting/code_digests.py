"""Digests of a user's function, by which a checkpoint recognises a custom objective or metric.

They cover its bytecode and all that it reads: defaults, closure, globals, bound arguments and attributes, and in turn
the user's other functions that it calls. They leave out line numbers, file names and addresses.
"""

import contextlib
import dis
import functools
import hashlib
import inspect
import io
import itertools
import site
import sys
import sysconfig
from collections.abc import Collection, Iterator, Mapping
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any

import numpy as np

Digests = dict[str, str]  # by the path to each value, such as "objective/settings/alpha"

_ATOMS = type(None), type(Ellipsis), int, float, complex, str, range, slice, np.generic, np.dtype
_CHANGED_BY_USE = Iterator, io.IOBase, np.random.Generator, np.random.RandomState
_ASSIGNMENTS = "STORE_DEREF", "STORE_GLOBAL", "STORE_ATTR"
_MOST_LISTED = 64  # A container with more items gets one digest for all, which keeps the checkpoint small.
_MOST_DEPTH = 40


def digest_code(functions: Mapping[str, Any]) -> Digests:
    """Return a digest of each value that these functions reach, under paths that begin with their keys."""
    walk = _Walk()
    return dict(itertools.chain.from_iterable(walk.visit(name, value, 0) for name, value in functions.items()))


def unchanged(before: Digests, after: Digests) -> Digests:
    """Return `before` without the values that have changed since, such as counters and caches, or their parts."""
    changed = tuple(f"{path}/" for path, digest in before.items() if after.get(path) != digest)
    return {path: digest for path, digest in before.items() if not f"{path}/".startswith(changed)}


def _hash(content: Any) -> str:
    return hashlib.sha256(ascii(content).encode() if isinstance(content, str | list) else content).hexdigest()[:16]


class _Walk:
    """One pass over the values that some functions reach."""

    def __init__(self) -> None:
        self._seen: dict[int, Any] = {}  # Holding each value keeps its id from being used again.

    def visit(self, path: str, value: Any, depth: int) -> list[tuple[str, str]]:
        if isinstance(value, _ATOMS):
            return [(path, _hash(repr(value.item() if isinstance(value, np.number) else value)))]
        if id(value) in self._seen or depth > _MOST_DEPTH:
            return [(path, "seen")]
        if not isinstance(value, tuple | frozenset | bytes):  # Whether equal constants are one object is chance.
            self._seen[id(value)] = value
        own, parts = _take_apart(value)
        inner = [pair for name, part in parts.items() for pair in self.visit(f"{path}/{name}", part, depth + 1)]
        if len(parts) > _MOST_LISTED and isinstance(value, Collection) and not callable(value):
            return [(path, _hash([own, *inner]))]
        return [(path, _hash([own])), *inner]


def _take_apart(value: Any) -> tuple[Any, Mapping[Any, Any]]:
    """Return what a value is by itself, and the values that it holds, by name."""
    if isinstance(value, FunctionType):
        return _instructions(value.__code__), _inputs_of(value)
    if isinstance(value, MethodType):
        return "method", {"__call__": value.__func__} | _attributes_of(value.__self__, value.__func__)
    if isinstance(value, functools.partial):
        bound: dict[Any, Any] = {**dict(enumerate(value.args)), **dict(sorted(value.keywords.items()))}
        return list(bound), {"__call__": value.func, **bound, **vars(value)}
    if isinstance(value, staticmethod | classmethod | property | functools.cached_property):
        return "member", {name: getattr(value, name) for name in ("__func__", "fget", "func") if hasattr(value, name)}
    if isinstance(value, type):
        own_classes = [kind for kind in reversed(value.__mro__) if not _is_installed(_home_of(kind))]
        members = {name: member for kind in own_classes for name, member in vars(kind).items()}
        return value.__name__, {k: v for k, v in sorted(members.items()) if k == "__call__" or not k.startswith("__")}
    if isinstance(value, ModuleType):
        return value.__name__, {}
    if isinstance(value, bytes | bytearray):
        return _hash(value), {}
    if isinstance(value, np.ndarray):
        if value.dtype.hasobject:
            return value.shape, dict(enumerate(value.flat))
        return [value.shape, value.dtype.str, _hash(value.tobytes())], {}
    if isinstance(value, list | tuple):
        if len(value) > _MOST_LISTED and set(map(type, value)) <= {int, float, str}:
            return _hash(list(value)), {}
        return len(value), dict(enumerate(value)) | ({"__class__": type(value)} if callable(value) else {})
    if isinstance(value, set | frozenset):
        return _unordered(value), {}
    if isinstance(value, dict | MappingProxyType):
        items = {key if isinstance(key, str) else _unordered([key])[0]: item for key, item in value.items()}
        return sorted(items), dict(sorted(items.items()))
    if isinstance(value, _CHANGED_BY_USE):
        return type(value).__name__, {}
    if callable(value) and "__wrapped__" in getattr(value, "__dict__", ()):  # As by numba.njit or functools.cache.
        return type(value).__name__, {"__call__": value.__wrapped__}
    method = type(value).__call__ if callable(value) else None
    return "object", {"__call__": method if isinstance(method, FunctionType) else None} | _attributes_of(value, method)


def _unordered(items: Any) -> list[str]:
    """The order of a set differs from process to process."""
    return sorted(_hash(_Walk().visit("", item, _MOST_DEPTH // 2)) for item in items)


def _attributes_of(instance: Any, method: Any) -> dict[str, Any]:
    """Return an object's class and state as `pickle` sees them, less what `method` and its callees update."""
    parts: dict[str, Any] = {"__class__": instance if isinstance(instance, type) else type(instance)}
    try:
        reduced = instance.__reduce_ex__(4)
    except Exception:  # A lock, a connection or the like, which holds no setting.
        return parts
    if isinstance(reduced, str):
        return parts | {"__name__": reduced}
    state = reduced[2] if len(reduced) > 2 else None
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict) and hasattr(instance, "__slots__"):
        state = (state[0] or {}) | state[1]
    methods = [method] if isinstance(method, FunctionType) else []
    for caller in methods:
        called = [inspect.getattr_static(type(instance), name, None) for name in caller.__code__.co_names]
        methods += [other for other in called if isinstance(other, FunctionType) and other not in methods]
    updated = {name for other in methods for name in _updated_names(other.__code__)}
    named = state.items() if isinstance(state, dict) else [("__state__", state)]
    return parts | {"__args__": reduced[1]} | dict(sorted((str(k), v) for k, v in named if k not in updated))


def _with_nested(code: CodeType) -> list[CodeType]:
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return [code, *itertools.chain.from_iterable(map(_with_nested, nested))]


@functools.lru_cache(256)
def _instructions(code: CodeType) -> str:
    """Digest a function's operations, with constants by value, since a docstring would shift their numbers."""
    listed: list[Any] = [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]]
    for part in _with_nested(code):
        for step in dis.get_instructions(part):
            operand = part.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.argval
            if step.opname != "NOP" and not isinstance(operand, CodeType):  # A NOP only carries a line number.
                listed.append([step.opname, _unordered([operand])])
    return _hash(listed)


def _updated_names(code: CodeType) -> set[str]:
    """Return the variables and attributes that the code assigns or appends to, which workers would do unseen."""
    names = set()
    for part in _with_nested(code):
        for before, step in itertools.pairwise(dis.get_instructions(part)):
            if step.opname in _ASSIGNMENTS:
                names.add(step.argval)
            elif step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in ("append", "extend", "add", "update"):
                names.add(before.argval)
    return names


def _inputs_of(function: FunctionType) -> dict[str, Any]:
    """Return what a function reads besides its arguments."""
    code, namespace, inputs = function.__code__, function.__globals__, dict(vars(function))
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable is not assigned yet.
            inputs[name] = cell.cell_contents
    steps = [step for part in _with_nested(code) for step in dis.get_instructions(part)]
    is_installed = _is_installed(namespace)
    for name in {step.argval for step in steps if step.opname == "LOAD_GLOBAL"} & namespace.keys():
        # In a library only the module's own constants and functions count, and not its caches or other modules.
        value = namespace[name]
        is_neighbour = isinstance(value, FunctionType) and value.__globals__ is namespace
        if not is_installed or is_neighbour or isinstance(value, _ATOMS):
            inputs[name] = value
    attributes = {step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_METHOD")}
    pending = list(inputs.items())
    for name, module in pending:  # As in `config.ALPHA`, or `project.losses.huber(...)`.
        if isinstance(module, ModuleType) and not _is_installed(vars(module)) and name.count(".") < 5:
            pending += [(f"{name}.{key}", vars(module)[key]) for key in attributes & vars(module).keys()]
    updated = _updated_names(code)
    inputs = {name: value for name, value in pending if name.rpartition(".")[2] not in updated}
    positional = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(positional, reversed(function.__defaults__ or ()), strict=False))
    defaults |= function.__kwdefaults__ or {}
    return dict(sorted((inputs | {name: value for name, value in defaults.items() if name not in updated}).items()))


def _home_of(kind: type) -> Mapping[str, Any]:
    return getattr(sys.modules.get(kind.__module__), "__dict__", {})


def _is_installed(namespace: Mapping[str, Any]) -> bool:
    """Return whether these are the globals of a module of Python or of an installed library."""
    folders = *site.getsitepackages(), site.getusersitepackages(), sysconfig.get_path("stdlib")
    name, file = namespace.get("__name__"), namespace.get("__file__") or ""
    return name != "__main__" and (name in sys.builtin_module_names or file.startswith(folders))
