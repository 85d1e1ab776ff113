"""Decorators that compile kernels with Numba and cache them on disk."""

import gc
import re
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, cast

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types
from numba.core import compiler
from numba.core.base import BaseContext
from numba.core.caching import Cache, FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import CompileResult
from numba.core.registry import cpu_target
from numba.core.typing import templates
from numba.extending import lower_builtin

type Signature = tuple[types.Type, ...]
type PythonFunction = Callable[..., Any]

# Kernels allocate nothing, so reference counting (`_nrt`) is disabled. It would otherwise add
# atomic updates to the inner loops.
KERNEL_OPTIONS = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}

# Kernels have no closures, `with` blocks, array expressions or unrolled tuples.
_UNUSED_PASSES = frozenset({
    "with_lifting", "inline_closure_likes", "make_function_op_code_to_jit_function",
    "find_literally", "literal_unroll", "LiteralPropagation", "nopython_rewrites",
})  # fmt: skip

UNCACHED_KERNELS: list[str] = []
"""Names of the kernels that could not be written to the disk cache."""


@cache
def compute_source_checksum(module_name: str) -> int:
    """Return a checksum of a kernel module and of the kernel modules that it imports."""
    source = Path(str(sys.modules[module_name].__file__)).read_text("utf-8")
    imported = re.findall(r"^from (kakure\.kernels\.[\w.]+) import", source, re.MULTILINE)
    return zlib.crc32(f"{source}{list(map(compute_source_checksum, imported))}".encode())


class _UnoptimizedLibrary(JITCodeLibrary):  # type: ignore[misc]
    """The IR of a function, which is optimized only as part of the kernels that call it."""

    def _optimize_functions(self, module: llvm.ModuleRef) -> None:
        module.data_layout = self.codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class OptimizedLibrary(JITCodeLibrary):  # type: ignore[misc]
    """Machine code from one run of LLVM's optimizer, where Numba's default makes three."""

    unrolls_loops = False
    _optimize_functions = _UnoptimizedLibrary._optimize_functions

    def _optimize_final_module(self) -> None:
        # Vectorizing or unrolling explicit SIMD loops would only take compile time.
        is_scalar = " x double>" not in str(self._final_module)
        options = llvm.create_pipeline_tuning_options(speed_level=2)
        options.loop_vectorization, options.loop_unrolling = (
            is_scalar,
            is_scalar or self.unrolls_loops,
        )
        builder = llvm.create_pass_builder(self.codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _KernelCompiler(compiler.Compiler):  # type: ignore[misc]
    def define_pipelines(self) -> object:
        if self.state.library is None:
            self.state.library = OptimizedLibrary(self.state.targetctx.codegen(), "kernel")
            self.state.library.enable_object_caching()
        (pipeline,) = super().define_pipelines()
        pipeline.passes = [step for step in pipeline.passes if step[0].name() not in _UNUSED_PASSES]
        pipeline.finalize()
        return [pipeline]

    def compile_extra(self, function: PythonFunction) -> CompileResult:
        # Collecting the compiler's many short-lived objects would take a tenth of its time.
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_enabled:
                gc.enable()


class FailSafeCache(Cache):  # type: ignore[misc]
    """A disk cache that treats read and write failures as cache misses."""

    def load_overload(self, key: object, context: BaseContext) -> Any:
        try:
            return super().load_overload(key, context)
        except Exception:  # Unpickling a corrupt file raises errors of many types.
            with suppress(OSError):
                self.flush()  # Reset the index, because `save_overload` reads it again.
            return None

    def save_overload(self, key: object, result: object) -> None:
        try:
            super().save_overload(key, result)
        except Exception:  # The disk is full, or a corrupt index is read-only.
            UNCACHED_KERNELS.append(self._py_func.__name__)


class _KernelCache(FailSafeCache, FunctionCache):  # type: ignore[misc]
    def load_overload(self, key: Any, context: BaseContext) -> CompileResult | None:
        result = super().load_overload(key, context)
        # Concurrent compilations can store one signature's code under another's file name.
        return result if result and result.signature.args == tuple(key) else None


def open_cache(cache_class: type[Cache], function: PythonFunction) -> Cache:
    """Return the disk cache of `function`, or a null cache if no directory is writable."""
    try:
        return cache_class(function)
    except RuntimeError:
        UNCACHED_KERNELS.append(function.__name__)
        return numba.core.caching.NullCache()


def kernel[Function: PythonFunction](function: Function) -> Function:
    """Compile a function that Python or a `Program` calls. It releases the GIL."""
    return _compile_with_cache(function, nogil=True)


def gil_kernel[Function: PythonFunction](function: Function) -> Function:
    """Compile a kernel that holds the GIL, because it runs for less than a thread switch."""
    return _compile_with_cache(function, nogil=False)


def _compile_with_cache[Function: PythonFunction](function: Function, nogil: bool) -> Function:
    # Numba invalidates a cached kernel only if its own file changes, not the file of an inlined
    # function. Cache files are named after the kernel, so its name includes their checksum.
    function.__qualname__ += f"_{compute_source_checksum(function.__module__):08x}"
    compiled = numba.njit(function, nogil=nogil, pipeline_class=_KernelCompiler, **KERNEL_OPTIONS)
    compiled._cache = open_cache(_KernelCache, function)
    return cast(Function, compiled)


@cache
def compile_to_ir(function: PythonFunction, signature: Signature, inlines: bool) -> CompileResult:
    """Return the typed and lowered `function`, without generating machine code."""
    flags, context = compiler.Flags(), cpu_target.target_context
    options = KERNEL_OPTIONS | {"nopython": True, "forceinline": inlines}
    cpu_target.options.parse_as_flags(flags, options)
    flags.no_compile = flags.no_cpython_wrapper = True
    library = _UnoptimizedLibrary(context.codegen(), function.__name__)
    return compiler.compile_extra(
        cpu_target.typing_context,
        context,
        function,
        signature,
        None,
        flags,
        {},
        library,
        _KernelCompiler,
    )


def define_generic(
    function: PythonFunction,
    select_implementation: Callable[..., PythonFunction],
    inlines: bool = True,
) -> PythonFunction:
    """Make kernels call `select_implementation(*argument_types)` in place of `function`."""

    def compile_call(argument_types: Signature) -> CompileResult:
        signature = tuple(map(types.unliteral, argument_types))
        return compile_to_ir(select_implementation(*signature), signature, inlines)

    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        key = function

        def generic(self, argument_types: Signature, keywords: object) -> templates.Signature:
            return compile_call(argument_types).signature

    def emit_call(
        context: BaseContext, builder: ir.IRBuilder, call: templates.Signature, values: object
    ) -> ir.Value:
        result = compile_call(call.args)
        context.add_linking_libs([result.library])
        return context.call_internal(builder, result.fndesc, call, values)

    templates.infer_global(function, types.Function(Template))
    lower_builtin(function, types.VarArg(types.Any))(emit_call)
    return function


def inline_kernel[Function: PythonFunction](function: Function) -> Function:
    """Compile a function that is inlined into the kernels that call it."""
    return cast(Function, define_generic(function, lambda *_: function))


def internal_kernel[Function: PythonFunction](function: Function) -> Function:
    """Compile a function that only kernels call, and that LLVM need not inline."""
    return cast(Function, define_generic(function, lambda *_: function, inlines=False))
