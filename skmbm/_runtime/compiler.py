"""Numba compilers that optimize each kernel once, together with its inlined callees.

Numba's default optimizes a function three times and generates its code, and does so again in each
caller. These compilers take about a third less time.
"""

import gc
from contextlib import ExitStack
from typing import Any

from llvmlite.binding import Linkage
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler

_WRAPPER_PREFIX = "_ZN7cpython"  # Of the mangled name of a kernel's Python wrapper.


class _EntryLibrary(JITCodeLibrary):
    kernel_attributes: tuple[str, ...] = ()

    def _optimize_functions(self, module: Any) -> None:
        # The module's pipeline includes the function passes.
        module.data_layout = self._codegen._data_layout
        for function in module.functions:
            if not function.is_declaration:
                # A wrapper only unpacks the arguments, which is long to optimize and quick to run.
                is_wrapper = function.name.startswith(_WRAPPER_PREFIX)
                for name in ("noinline", "optnone") if is_wrapper else self.kernel_attributes:
                    function.add_function_attribute(name)

    def _optimize_final_module(self) -> None:
        pass_manager, pass_builder = self._codegen._module_pass_manager()
        pass_manager.run(self._final_module, pass_builder)


class _CompactLibrary(_EntryLibrary):
    kernel_attributes = ("optsize",)


class _CalleeLibrary(_EntryLibrary):
    def _optimize_final_module(self) -> None:
        """Keep the unoptimized module for callers to link, and generate no code for it."""
        self._shared_module = self._final_module.clone()
        for module, linkage in (
            (self._shared_module, Linkage.linkonce_odr),
            (self._final_module, Linkage.available_externally),
        ):
            for function in module.functions:
                if not function.is_declaration:
                    function.linkage = linkage


class EntryCompiler(Compiler):
    """Compiles a kernel that Python calls."""

    library_class = _EntryLibrary

    def compile_extra(self, function: Any) -> Any:
        """Compile `function` into a library of `library_class`."""
        codegen = self.state.targetctx.codegen()
        self.state.library = self.library_class(codegen, function.__qualname__)
        self.state.library.enable_object_caching()
        with ExitStack() as stack:
            if gc.isenabled():  # Collections free little of the IR, and take 7% of the time.
                gc.disable()
                stack.callback(gc.enable)
            return super().compile_extra(function)


class CompactCompiler(EntryCompiler):
    """Compiles a kernel that Python calls, without unrolling or vectorizing its loops."""

    library_class = _CompactLibrary


class CalleeCompiler(EntryCompiler):
    """Compiles a kernel that another kernel inlines."""

    library_class = _CalleeLibrary
