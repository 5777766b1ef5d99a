"""Optimise a kernel and all of its steps once, as one program.

Numba optimises and assembles every function together with all that it calls, so a step ten calls deep is compiled ten
times, and never seen whole. Doing it once takes half as long, and the code runs a third faster. This overrides
private methods of Numba; where they are missing, its own pipeline compiles the same code.
"""

from types import SimpleNamespace
from typing import Any

import llvmlite.binding as llvm
from numba.core import codegen
from numba.core.compiler import Compiler

from rulebound._runtime.front_end import FrontEnd

_Library: Any = getattr(codegen, "JITCodeLibrary", object)
_OVERRIDDEN = ("_optimize_functions", "_optimize_final_module", "_get_module_for_linking", "get_pointer_to_function")
_HAS_PASS_BUILDER = hasattr(getattr(codegen, "CPUCodegen", None), "_pass_builder")  # From Numba 0.62 on.


class _StepLibrary(_Library):
    """Holds a step's own intermediate code for kernels to link. It is never run by itself."""

    codegen = SimpleNamespace(set_env=lambda name, environment: None)

    def _optimize_functions(self, module: Any) -> None:
        """Only shorten the code. Numba builds and runs a whole pipeline for each function that is even declared."""
        if not _HAS_PASS_BUILDER:
            return super()._optimize_functions(module)
        module.data_layout = self._codegen._data_layout
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.run(module, self._codegen._pass_builder())

    def finalize(self) -> None:
        self._finalized = True

    def _get_module_for_linking(self) -> Any:
        return self._final_module

    def get_pointer_to_function(self, name: str) -> int:
        return 0

    def get_llvm_str(self) -> str:
        module = self._final_module.clone()
        for callee in _callees(self):
            module.link_in(callee._get_module_for_linking(), preserve=True)
        return str(module)


class _KernelLibrary(_Library):
    def finalize(self) -> None:
        self._own = {function.name for function in self._final_module.functions if not function.is_declaration}
        self._linking_libraries = _callees(self)
        super().finalize()

    def _optimize_final_module(self) -> None:
        for function in self._final_module.functions:
            if not (function.is_declaration or function.name in self._own) and function.name.startswith(
                "_ZN9rulebound"
            ):
                function.linkage = llvm.Linkage.internal
        self._optimize()

    def _optimize(self) -> None:
        super()._optimize_final_module()


class _LightLibrary(_KernelLibrary):
    def _optimize(self) -> None:
        passes, builder = self._codegen._module_pass_manager(opt=2, loop_vectorize=False, slp_vectorize=False)
        passes.run(self._final_module, builder)


def _callees(library: Any) -> list[Any]:
    """The libraries of all that a function calls, at any depth.

    Whole libraries come after steps, since the linker drops whatever of theirs nothing has asked for yet.
    """
    found = list(dict.fromkeys(library._linking_libraries))
    for callee in found:
        if isinstance(callee, _StepLibrary):
            found += [other for other in dict.fromkeys(callee._linking_libraries) if other not in found]
    return sorted(found, key=lambda callee: not isinstance(callee, _StepLibrary))


class _StepCompiler(FrontEnd):
    def compile_extra(self, function: Any) -> Any:
        self.state.library = _StepLibrary(self.state.targetctx.codegen(), function.__qualname__)
        return super().compile_extra(function)


class _KernelCompiler(FrontEnd):
    library = _KernelLibrary

    def compile_extra(self, function: Any) -> Any:
        self.state.library = self.library(self.state.targetctx.codegen(), function.__qualname__)
        self.state.library.enable_object_caching()
        return super().compile_extra(function)


class _LightCompiler(_KernelCompiler):
    library = _LightLibrary


_CAN_LINK = hasattr(Compiler, "compile_extra") and all(hasattr(_Library, name) for name in _OVERRIDDEN)
STEP_PIPELINE, KERNEL_PIPELINE = (_StepCompiler, _KernelCompiler) if _CAN_LINK else (Compiler, Compiler)
LIGHT_PIPELINE = _LightCompiler if _CAN_LINK and _HAS_PASS_BUILDER else KERNEL_PIPELINE
