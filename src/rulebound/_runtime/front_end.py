"""Numba's front end, with less to do: it skips what a record's `Flag` rules out, and types each operator once."""

import contextlib
from collections.abc import Iterator
from typing import Any

from numba.core import ir, types
from numba.core.compiler import CompilerBase, DefaultPassBuilder
from numba.core.compiler_machinery import FunctionPass, register_pass
from numba.core.untyped_passes import IRProcessing

from rulebound._runtime.garbage import no_collections

_resolve_afresh = types.Function.get_call_type
_signatures: dict[Any, Any] = {}


@register_pass(mutates_CFG=False, analysis_only=False)
class _FoldFlags(FunctionPass):
    """Put constants in the place of the flags in a function's arguments. Numba then drops the branches not taken."""

    _name = "rulebound_fold_flags"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        kinds: dict[str, Any] = {}
        definitions = state.func_ir._definitions
        for _, block in sorted(state.func_ir.blocks.items()):
            for assignment in block.find_insts(ir.Assign):
                name, value = assignment.target.name, assignment.value
                if len(definitions[name]) == 1:
                    kinds[name] = _kind_of(value, kinds, state.args)
                if isinstance(value, ir.Expr) and isinstance(kinds.get(name), types.BooleanLiteral):
                    assignment.value = definitions[name][0] = ir.Const(kinds[name].literal_value, value.loc)
        return True


def _kind_of(value: Any, kinds: dict[str, Any], arguments: Any) -> Any:
    """The type of an argument, or of a field of a `Struct` that is one; else None."""
    if isinstance(value, ir.Arg):
        return arguments[value.index]
    if isinstance(value, ir.Var):
        return kinds.get(value.name)
    if isinstance(value, ir.Expr) and value.op == "getattr" and hasattr(kinds.get(value.value.name), "field_type"):
        return kinds[value.value.name].field_type(value.attr)
    return None


def _resolve_once(function: Any, context: Any, arguments: Any, keywords: Any) -> Any:
    """Numba tries dozens of overloads for each `+` and each index. Only its built-in ones depend on no options."""
    if keywords or getattr(function.typing_key, "__module__", None) != "_operator":
        return _resolve_afresh(function, context, arguments, keywords)
    key = id(function), tuple(arguments)
    if key in _signatures:
        return _signatures[key][1]
    signature = _resolve_afresh(function, context, arguments, keywords)
    if signature is not None and function.get_impl_key(signature) is function.typing_key:
        _signatures[key] = function, signature
    return signature


@contextlib.contextmanager
def _resolving_once() -> Iterator[None]:
    """Numba's lock is held, so no other thread compiles meanwhile."""
    resolve = types.Function.get_call_type
    types.Function.get_call_type = _resolve_once
    try:
        yield
    finally:
        types.Function.get_call_type = resolve


class FrontEnd(CompilerBase):
    def define_pipelines(self) -> list[Any]:
        passes = DefaultPassBuilder.define_nopython_pipeline(self.state)
        passes.add_pass_after(_FoldFlags, IRProcessing)
        passes.finalize()
        return [passes]

    def compile_extra(self, function: Any) -> Any:
        with no_collections(), _resolving_once():
            return super().compile_extra(function)
