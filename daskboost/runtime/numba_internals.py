"""Every use of Numba's private parts. `tests/runtime/test_numba_internals.py` names what each of them assumes.

They buy a cache that is shared and never stale, less compiling, and compiling in several processes. A first fit would
compile for about a quarter longer without either of `_Lean` and `_ForLinking`. Reference counts would add 15%, and slow
small fits as much.
"""

import hashlib
import importlib
import pickle
import tempfile
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import llvmlite.binding
import numba
from numba._dispatcher import compute_fingerprint
from numba.core import cgutils
from numba.core.caching import InTreeCacheLocator, NullCache, UserProvidedCacheLocator, UserWideCacheLocator
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.types import unliteral

_MOST_WAITING_SECONDS = 60
# Longer code to unpack a kernel's arguments is left unoptimised. For all kernels, that would slow single rows by 4%.
_MOST_UNPACKING_BLOCKS = 100

# Numba's passes for what no kernel has: closures, array expressions, `with`, and loops over tuples of mixed types.
_UNUSED_PASSES = frozenset(
    [
        "InlineClosureLikes",
        "MakeFunctionToJitFunction",
        "InlineInlinables",
        "NopythonRewrites",
        "WithLifting",
        "FindLiterallyCalls",
        "LiteralUnroll",
        "LiteralPropagationSubPipelinePass",
        "NoPythonSupportedFeatureValidation",
    ]
)


class _RememberingTypes:
    """Numba's typing context, but it resolves each call once. Inference asks again until nothing changes."""

    _signatures: ClassVar[dict[Any, Any]] = {}

    def __init__(self, context: Any) -> None:
        self._context = context

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def resolve_function_type(self, function: Any, args: Any, keywords: Any) -> Any:
        key = function, tuple(args), tuple(dict(keywords).items())
        if (signature := self._signatures.get(key)) is None:
            signature = self._signatures[key] = self._context.resolve_function_type(function, args, keywords)
        return signature


def _tidy_functions(codegen: Any, module: Any) -> None:
    """Only make a new module smaller, since it is optimised in full once it has been linked."""
    module.data_layout = codegen._data_layout
    for function in module.functions:
        if function.name.startswith("_ZN7cpython") and len(list(function.blocks)) > _MOST_UNPACKING_BLOCKS:
            function.add_function_attribute("noinline")
            function.add_function_attribute("optnone")
    passes = llvmlite.binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, codegen._pass_builder())


def _finalize_with_subroutines(library: Any) -> None:
    """Generate a function's code, once all that it calls has an address."""
    declared = {function.name for function in library._final_module.functions}
    library.subroutines = [variant for symbol, variant in _variants.items() if symbol in declared]
    for variant in reversed(library.subroutines):  # Assisting processes take them from the front.
        variant.load()
    type(library)._finalize_final_module(library)


class _Lean(Compiler):
    """Numba's compiler, less the work that gains our kernels nothing. Other code in the process is not affected."""

    def __init__(self, typing: Any, target: Any, library: Any, *arguments: Any, **keywords: Any) -> None:
        library = target.codegen().create_library("daskboost")
        library._optimize_functions = partial(_tidy_functions, library.codegen)
        library._finalize_final_module = partial(_finalize_with_subroutines, library)
        library.enable_object_caching()
        super().__init__(_RememberingTypes(typing), target, library, *arguments, **keywords)

    def define_pipelines(self) -> list[Any]:
        [pipeline] = super().define_pipelines()
        pipeline.passes = [entry for entry in pipeline.passes if entry[0].__name__ not in _UNUSED_PASSES]
        pipeline.finalize()
        return [pipeline]


class _ForLinking(_Lean):
    """Stops at LLVM's intermediate form, since each caller optimises it and generates its code anyway."""

    def compile_extra(self, function: Callable[..., Any]) -> Any:
        context, library = self.state.targetctx, self.state.library
        library._optimize_final_module = lambda: None
        library._finalize_final_module = lambda: setattr(library, "_finalized", True)
        self.state.flags.no_compile = True
        result = super().compile_extra(function)
        identity = library.__sizeof__  # Numba knows a function by its entry point, any built-in. None is ever called.
        context.insert_user_function(identity, result.fndesc, [library])
        return result._replace(entry_point=identity)


# Flags for `numba.njit`. With no reference counts a kernel cannot create arrays, and has no atomic operations.
CALLED_FROM_PYTHON = {"_nrt": False, "no_cfunc_wrapper": True, "pipeline_class": _Lean}
CALLED_FROM_KERNELS = CALLED_FROM_PYTHON | {"no_cpython_wrapper": True}
INLINED = CALLED_FROM_KERNELS | {"forceinline": True, "pipeline_class": _ForLinking}


class Variant(NamedTuple):
    """A subroutine for one list of argument types. It can be pickled, for the cache or for another process."""

    module: str
    name: str
    arguments: tuple[Any, ...]

    @property
    def _dispatcher(self) -> Any:
        importlib.import_module(self.module)
        return _subroutines[self.module, self.name]

    @property
    def symbol(self) -> str:
        """The name by which callers know it, in any process."""
        return self._dispatcher._cache.name(self.arguments)

    def load(self) -> Any:
        """Compile it or take it from the cache, give its symbol an address, and return its result's type."""
        self._dispatcher.compile(self.arguments)
        compiled = self._dispatcher.overloads[self.arguments]
        address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
        llvmlite.binding.add_symbol(self.symbol, address)
        return compiled.signature.return_type


_subroutines: dict[tuple[str, str], Any] = {}  # Dispatchers, by module and name.
_variants: dict[str, Variant] = {}  # Those that have been called for, by symbol and in that order.


def called_by_symbol(dispatcher: Any, on_postponed: Callable[[Callable[[], Any]], None]) -> Any:
    """Return what kernels call to reach a cached function's own machine code, in place of compiling it into theirs.

    If it is declared to return None, its callers can be compiled first. `on_postponed` then gets the job of loading it.
    """
    function = dispatcher.py_func
    _subroutines[function.__module__, function.__qualname__] = dispatcher

    def declare(_: Any, *given: Any) -> Any:
        variant = Variant(function.__module__, function.__qualname__, tuple(map(unliteral, given)))
        is_postponed = function.__annotations__.get("return", ...) is None
        if is_postponed and variant.symbol not in _variants and dispatcher._cache.awaits(variant.symbol):
            on_postponed(variant.load)
        _variants[variant.symbol], result = variant, numba.types.none if is_postponed else variant.load()

        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            convention, values = context.call_conv, cgutils.unpack_tuple(builder, packed[0])
            shape = convention.get_function_type(result, variant.arguments)
            callee = cgutils.get_or_insert_function(builder.module, shape, variant.symbol)
            status, value = convention.call_function(builder, callee, result, variant.arguments, values)
            with cgutils.if_unlikely(builder, status.is_error):
                convention.return_status_propagate(builder, status)
            return value

        return result(numba.types.StarArgTuple.from_types(variant.arguments)), generate

    return numba.extending.intrinsic(declare)


def ignoring_literals(dispatcher: Any) -> Any:
    """Have a function compiled once, and not again for each constant that callers pass. LLVM folds those anyway."""
    get_call_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kwargs: get_call_template(tuple(map(unliteral, args)), kwargs)
    return dispatcher


class FixedTypes:
    """Calls a kernel whose arguments keep their types, which Numba would take up to 35 microseconds a call to find.

    Where bounds are checked, so is that promise.
    """

    _entry_points: ClassVar[dict[tuple[Any, bytes], Any]] = {}

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher, self._entry_point = dispatcher, None

    def __call__(self, *arguments: Any) -> Any:
        if self._entry_point is None or numba.config.BOUNDSCHECK:  # type: ignore[attr-defined]
            key = self._dispatcher, compute_fingerprint(arguments)
            if key not in self._entry_points:
                self._entry_points[key] = self._dispatcher.compile(tuple(map(numba.typeof, arguments)))
            if self._entry_point not in (None, self._entry_points[key]):
                raise TypeError(f"The arguments of {self._dispatcher.__name__} have changed their types.")
            self._entry_point = self._entry_points[key]
        return self._entry_point(*arguments)


def cache_on_disk(dispatcher: Any, sources: str) -> None:
    """Cache a kernel's compiled code under the digest of its `sources`."""
    dispatcher._cache = cache = _KernelCache(dispatcher.py_func, f"{sources} {sorted(dispatcher.targetoptions)}")
    compile_signature = dispatcher.compile

    def compile_once(signature: Any) -> Any:
        with global_compiler_lock, cache.claims:
            return compile_signature(signature)

    dispatcher.compile = compile_once


def awaits_first_entry(dispatcher: Any) -> bool:
    """Say whether a kernel has never been compiled, and will be cached where other processes can read it."""
    return not dispatcher.overloads and dispatcher._cache.awaits()


def _digest(identity: Any) -> str:
    return hashlib.sha256(repr(identity).encode()).hexdigest()[:16]


class _KernelCache(NullCache):
    """One file for each compiled signature, named after every source that can reach it.

    Numba's own cache notices changes to the kernel's file only, so a changed callee would run stale code. It also
    ignores a folder that it cannot write to, and lets processes compile the same kernel side by side.
    """

    def __init__(self, function: Callable[..., Any], sources: str) -> None:
        self._function, self._sources = function, sources
        self.claims = ExitStack()  # It holds the lock on a file that this process is compiling.

    @cached_property
    def _folders(self) -> list[Path]:
        """NUMBA_CACHE_DIR or else the one beside the source, and then the user's own."""
        first = UserProvidedCacheLocator if numba.config.CACHE_DIR else InTreeCacheLocator  # type: ignore[attr-defined]
        file = self._function.__code__.co_filename
        return [Path(kind(self._function, file).get_cache_path()) for kind in (first, UserWideCacheLocator)]

    @cached_property
    def _prefix(self) -> str:
        """The start of the names of all the function's files that this process could use."""
        settings = numba.__version__, numba.config.PYVERSION, bool(numba.config.BOUNDSCHECK)  # type: ignore[attr-defined]
        processor = cpu_target.target_context.codegen().magic_tuple()
        return f"{self._function.__qualname__}-{_digest((self._sources, settings, processor))}"

    def name(self, signature: Any) -> str:
        return f"{self._prefix}-{_digest(signature)}.nbc"

    def awaits(self, name: str | None = None) -> bool:
        """Say whether this file, or by default every file of the function, is missing and could be written."""
        if any(next(folder.glob(name or f"{self._prefix}-*.nbc"), None) for folder in self._folders):
            return False
        for folder in self._folders:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
                return True
        return False

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return what is cached, or what another process is just compiling. With None, this one holds the claim."""
        rtsys.initialize(context)  # Numba's own cache also loads all that compiling needs, which takes half a second.
        name = self.name(signature)
        if (stored := self._read(name)) is None:
            self._claim(name)
            stored = self._read(name)
        if stored is None:
            return None
        subroutines, reduced = stored
        for variant in subroutines:
            _variants[variant.symbol] = variant  # A new kernel that links this one in must find them too.
            variant.load()
        return CompileResult._rebuild(context, *reduced)

    def _read(self, name: str) -> Any:
        for folder in self._folders:
            with suppress(OSError, EOFError, pickle.UnpicklingError):
                return pickle.loads((folder / name).read_bytes())
        return None

    def _claim(self, name: str) -> None:
        from filelock import FileLock, Timeout

        for folder in self._folders:
            with suppress(OSError):
                with suppress(Timeout):  # The other process may be frozen.
                    self.claims.enter_context(FileLock(folder / f"{name}.lock", timeout=_MOST_WAITING_SECONDS))
                return

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if compiled.library.has_dynamic_globals:  # Its addresses would mean nothing to another process.
            return
        stored = compiled.library.subroutines, compiled._replace(type_annotation="")._reduce()
        name, content = self.name(signature), numba.core.serialize.dumps(stored)
        for folder in self._folders:
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                draft = folder / f"{name}.{uuid.uuid4().hex}"
                try:
                    draft.write_bytes(content)
                    draft.replace(folder / name)
                finally:
                    draft.unlink(missing_ok=True)
                return
