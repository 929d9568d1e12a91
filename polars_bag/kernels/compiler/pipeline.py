"""LLVM compilation pipelines for kernels and inline kernels.

By default numba optimizes each inline kernel with all its callees, and emits machine code that
never runs. Here only an entry-point kernel is linked with its callees and optimized, in one pass.

This overrides private methods of numba. If one is missing, importing this module raises
ImportError or AttributeError; if the overrides cannot compile a probe, they are not used. In both
cases numba's standard pipeline compiles the kernels, with the same results.
"""

from functools import cache
from typing import Any

import numba
from llvmlite import binding
from numba.core import codegen, compiler

# An override of a renamed method would never be called and raise no error, so check the names.
for _base_class, _method_name in (
    (compiler.Compiler, "define_pipelines"),
    (codegen.JITCodeLibrary, "finalize"),
    (codegen.JITCodeLibrary, "_optimize_functions"),
    (codegen.JITCodeLibrary, "_optimize_final_module"),
    (codegen.JITCodeLibrary, "_verify_declare_only_symbols"),
    (codegen.JITCodeLibrary, "_finalize_specific"),
):
    getattr(_base_class, _method_name)


def _collect_callees_postorder(library: Any, visited_libraries: dict[Any, None]) -> dict[Any, None]:
    for callee in library._linking_libraries:
        if callee not in visited_libraries:
            if isinstance(callee, _InlineKernelLibrary):
                _collect_callees_postorder(callee, visited_libraries)
            visited_libraries[callee] = None
    return visited_libraries


class _KernelLibrary(codegen.JITCodeLibrary):  # type: ignore[misc]
    def finalize(self) -> None:
        # Link callers before callees: the linker drops functions that are not yet referenced.
        self._linking_libraries = list(reversed(_collect_callees_postorder(self, {})))
        super().finalize()

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        options = binding.create_pipeline_tuning_options(2)
        options.loop_unrolling = options.loop_interleaving = options.loop_vectorization = True
        options.slp_vectorization = False
        # The wrapper that unboxes the arguments is large, and spends its time in calls to CPython.
        for function in self._final_module.functions:
            if function.name.startswith("_ZN7cpython"):
                function.add_function_attribute("noinline")
                function.add_function_attribute("optnone")
        builder = binding.create_pass_builder(self._codegen._tm, options)
        builder.getModulePassManager().run(self._final_module, builder)


class _InlineKernelLibrary(_KernelLibrary):
    def finalize(self) -> None:
        self._finalize_final_module()

    def _verify_declare_only_symbols(self) -> None:
        pass

    def _finalize_specific(self) -> None:
        self._finalized = True
        self._get_module_for_linking()  # caches a copy that retains the function bodies
        for function in self._final_module.functions:
            if not function.is_declaration:
                function.linkage = "available_externally"
        super()._finalize_specific()


class KernelCompiler(compiler.Compiler):  # type: ignore[misc]
    library = _KernelLibrary
    is_probe = False

    def define_pipelines(self) -> Any:
        if self.is_probe or can_override_libraries():
            self.state.library = self.library(
                self.state.targetctx.codegen(), self.state.func_id.func_qualname
            )
            self.state.library.enable_object_caching()
        return super().define_pipelines()


class InlineKernelCompiler(KernelCompiler):
    library = _InlineKernelLibrary


class _ProbeKernelCompiler(KernelCompiler):
    is_probe = True


class _ProbeInlineKernelCompiler(InlineKernelCompiler):
    is_probe = True


@cache
def can_override_libraries() -> bool:
    """Return whether the overrides compile a kernel that calls two nested inline kernels.

    This tests the instance attributes that the overrides use. It runs once per process, before any
    inline kernel is compiled, because the standard pipeline cannot link an `_InlineKernelLibrary`.
    """
    try:
        compile_inline_kernel = numba.njit(
            pipeline_class=_ProbeInlineKernelCompiler, no_cpython_wrapper=True
        )
        inner_kernel = compile_inline_kernel(lambda value: value + 1)
        outer_kernel = compile_inline_kernel(lambda value: inner_kernel(value) * 2)
        probe_kernel = numba.njit(pipeline_class=_ProbeKernelCompiler)(
            lambda value: outer_kernel(value) + 3
        )
        return bool(probe_kernel(1) == 7)
    except Exception:
        return False
