"""Every use of Numba's private parts. `tests/runtime/test_numba_internals.py` names what each of them assumes.

They buy two things: a cache that is shared and never stale, and less compiling. A first fit would compile for about a
quarter longer without either of `_Lean` and `_ForLinking`. Reference counts would add 15%, and slow small fits as much.
Leaving the code that unpacks arguments unoptimised would save 5% more, but slows single rows and small fits by 4%.
"""

import hashlib
import pickle
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any, ClassVar

import llvmlite.binding
import numba
from numba.core.caching import InTreeCacheLocator, NullCache, UserProvidedCacheLocator, UserWideCacheLocator
from numba.core.compiler import Compiler, CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.types import unliteral

_MOST_WAITING_SECONDS = 60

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
    passes = llvmlite.binding.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_simplify_cfg_pass()
    passes.add_instruction_combine_pass()
    passes.run(module, codegen._pass_builder())


class _Lean(Compiler):
    """Numba's compiler, less the work that gains our kernels nothing. Other code in the process is not affected."""

    def __init__(self, typing: Any, target: Any, library: Any, *arguments: Any, **keywords: Any) -> None:
        library = target.codegen().create_library("daskboost")
        library._optimize_functions = partial(_tidy_functions, library.codegen)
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
        if not self.state.flags.forceinline:
            library.get_function(result.fndesc.llvm_func_name).add_function_attribute("noinline")
        identity = library.__sizeof__  # Numba knows a function by its entry point, any built-in. None is ever called.
        context.insert_user_function(identity, result.fndesc, [library])
        return result._replace(entry_point=identity)


# Flags for `numba.njit`. With no reference counts a kernel cannot create arrays, and has no atomic operations.
CALLED_FROM_PYTHON = {"_nrt": False, "no_cfunc_wrapper": True, "pipeline_class": _Lean}
CALLED_FROM_KERNELS = CALLED_FROM_PYTHON | {"no_cpython_wrapper": True, "pipeline_class": _ForLinking}


def ignoring_literals(dispatcher: Any) -> Any:
    """Have a function compiled once, and not again for each constant that callers pass. LLVM folds those anyway."""
    get_call_template = dispatcher.get_call_template
    dispatcher.get_call_template = lambda args, kwargs: get_call_template(tuple(map(unliteral, args)), kwargs)
    return dispatcher


def cache_on_disk(dispatcher: Any, sources: str) -> None:
    """Cache a kernel's compiled code under the digest of its `sources`."""
    dispatcher._cache = cache = _KernelCache(dispatcher.py_func, sources)
    compile_signature = dispatcher.compile

    def compile_once(signature: Any) -> Any:
        with global_compiler_lock, cache.claims:
            return compile_signature(signature)

    dispatcher.compile = compile_once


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

    def _name(self, signature: Any, codegen: Any) -> str:
        settings = numba.__version__, numba.config.PYVERSION, bool(numba.config.BOUNDSCHECK)  # type: ignore[attr-defined]
        identity = repr((self._sources, settings, signature, codegen.magic_tuple()))
        return f"{self._function.__qualname__}-{hashlib.sha256(identity.encode()).hexdigest()[:24]}.nbc"

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Return what is cached, or what another process is just compiling. With None, this one holds the claim."""
        context.refresh()
        name = self._name(signature, context.codegen())
        if (stored := self._read(name)) is None:
            self._claim(name)
            stored = self._read(name)
        return stored and CompileResult._rebuild(context, *stored)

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
        name, content = self._name(signature, compiled.codegen), numba.core.serialize.dumps(compiled._reduce())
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
