"""The Triton kernels as torch operators: one for all layers' tables, and one for a layer."""

import ast
import functools
import importlib
import math
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rulebound._runtime import ops
from rulebound.errors import ModelError
from rulebound.logic.kernels.formula import PARAMETERS
from rulebound.logic.sizes import CHOICE, ConvWindow, LayerSpec

MAX_DEPTH = 4  # Of a tree whose nodes fit in registers.
_MAX_SAMPLES = 128  # In a block. A gate's row is then read 512 bytes at a time.
# The most elements and the most gates in a block. With four warps, 1,024 elements are eight for each thread.
_BLOCKS = {"dense": (1024, 1024), "choice": (1024, 32), "trees": (128, 128)}
_QUADS = 128  # Fours of table entries in a block.


class TreeShape(NamedTuple):
    """A convolution on images of one size, as the compile-time constants of its kernels."""

    leaves: int
    channels: int
    height: int
    width: int
    across: int  # The output's width.
    kernel_y: int
    kernel_x: int
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int
    pool_y: int
    pool_x: int


class _Launch(NamedTuple):
    module: str
    programs: int
    sizes: tuple[int, int, int]
    constants: dict[str, Any]
    shape: tuple[int, ...]  # Of a sample's output, before any sum.
    groups: int
    shapes: tuple[tuple[int, ...], tuple[int, ...]]  # Of the table and the wiring.


def launch(module: str, kernel: str, grid: tuple[int, ...], like: Tensor, *arguments: Any, **constants: Any) -> None:
    """Run a kernel on the device of `like`. Triton itself is imported on first use."""
    if min(grid):
        with torch.cuda.device_of(like):
            getattr(importlib.import_module(f"{__package__}.{module}"), kernel)[grid](*arguments, **constants)


@functools.lru_cache(maxsize=256)
def _plan(description: str, shape: tuple[int, ...]) -> _Launch:
    is_choice, inputs, gates, geometry, arity, groups = ast.literal_eval(description)
    samples = columns = shape[0]
    if shape[1] != inputs:
        raise ModelError(f"A gate layer takes {inputs} inputs, but is given {shape[1]}.")
    constants: dict[str, Any] = {"INPUTS": arity}
    module, sizes = "choice" if is_choice else "dense", (samples, inputs, gates)
    positions: tuple[int, ...] = ()
    shapes: Any = (gates, arity if is_choice else 2**arity), (gates, arity)
    if geometry:
        window = ConvWindow(*geometry)
        positions, leaves = window.output_size(*shape[2:]), 2**window.depth
        columns = samples * math.prod(positions)
        module, sizes, shapes = "trees", (samples, columns, gates), ((gates, leaves - 1, 4), (gates, leaves))
        pairs = *window.kernel, *window.stride, *window.padding, *window.pool
        constants = {"SHAPE": TreeShape._make((leaves, *shape[1:], positions[1], *pairs))}
    across = min(_MAX_SAMPLES, 1 << (columns - 1).bit_length())
    elements, most_gates = _BLOCKS[module]
    if module == "dense":
        elements >>= max(arity - 3, 0)  # A wide gate's table must fit in registers too.
    down = min(elements // across, most_gates)
    programs = -(-gates // down) * -(-columns // across)
    constants |= {"GATES": down, "SAMPLES": across}
    return _Launch(module, programs, sizes, constants, (gates, *positions), groups, shapes)


def _empty_gate_major(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty((*shape, like.shape[0])).movedim(-1, 0)


def _fake_layer(inputs: Sequence[Tensor], description: str) -> list[Tensor]:
    x = inputs[0]
    plan = _plan(description, (1, *map(int, x.shape[1:])))
    return [x.new_empty((x.shape[0], plan.groups)) if plan.groups else _empty_gate_major(x, plan.shape)]


def _prepare(inputs: Sequence[Tensor], description: str) -> tuple[_Launch, tuple[Tensor, ...]]:
    x, table, wiring = inputs
    plan = _plan(description, x.shape)
    if (table.shape, wiring.shape) != plan.shapes:
        raise ModelError("A gate layer's weight or wiring has changed its shape. Build a new layer for other sizes.")
    return plan, (x.movedim(0, -1).contiguous(), table.contiguous(), wiring.contiguous())


def _layer_forward(inputs: Sequence[Tensor], description: str) -> list[Tensor]:
    plan, layer = _prepare(inputs, description)
    out = _empty_gate_major(inputs[0], plan.shape)
    launch(plan.module, "forward", (plan.programs,), out, layer, plan.sizes, out, **plan.constants)
    if plan.groups:
        return [torch.sum(out.unflatten(1, (plan.groups, -1)), 2, out=out.new_empty((len(out), plan.groups)))]
    return [out]


def _layer_backward(
    grads: Sequence[Tensor], inputs: Sequence[Tensor], _: Sequence[Tensor], description: str, needed: Sequence[bool]
) -> list[Tensor | None]:
    plan, layer = _prepare(inputs, description)
    x, grad = inputs[0], grads[0].flatten(1).resolve_neg()
    by_input = _empty_gate_major(x, x.shape[1:]) if needed[0] else None
    by_table = torch.empty_like(layer[1])
    torch._foreach_zero_([by_table] if by_input is None else [by_input, by_table])  # One launch.
    group_size = plan.shape[0] // plan.groups if plan.groups else 1
    source = grad, *grad.stride(), group_size
    launch(
        plan.module, "backward", (plan.programs,), x, layer, plan.sizes, source, by_input, by_table, **plan.constants
    )
    return [by_input, by_table if needed[1] else None, None]


_kinds = functools.lru_cache(maxsize=256)(ast.literal_eval)


def _empty_tables(weights: Sequence[Tensor], description: str) -> list[Tensor]:
    return [
        weight.new_empty((*weight.shape[:-1], weight.shape[-1] * 4 // parameters))
        for weight, (parameters, _) in zip(weights, _kinds(description), strict=True)
    ]


def _launch_tables(kernel: str, weights: Sequence[Tensor], description: str, *others: Sequence[Tensor]) -> None:
    kinds = _kinds(description)
    quads = tuple(weight.numel() // parameters for weight, (parameters, _) in zip(weights, kinds, strict=True))
    first, *rest = (tuple(tensor.contiguous() for tensor in tensors) for tensors in (weights, *others))
    grid = -(-max(quads) // _QUADS), len(weights)
    launch("tables", kernel, grid, weights[0], first, quads, *rest, KINDS=kinds, QUADS=_QUADS)


def _tables_forward(weights: Sequence[Tensor], description: str) -> list[Tensor]:
    tables = _empty_tables(weights, description)
    _launch_tables("forward", weights, description, tables)
    return tables


def _tables_backward(
    grads: Sequence[Tensor], weights: Sequence[Tensor], _: Sequence[Tensor], description: str, needed: Sequence[bool]
) -> list[Tensor | None]:
    gradients = [weight.new_empty(weight.shape) for weight in weights]
    _launch_tables("backward", weights, description, grads, gradients)
    return [gradient if need else None for gradient, need in zip(gradients, needed, strict=True)]


_layer = ops.define(
    "triton_layer", _layer_forward, _layer_backward, _fake_layer, static=str, per_sample=1, saves_outputs=False
)
_tables = ops.define(
    "triton_tables",
    _tables_forward,
    _tables_backward,
    _empty_tables,
    static=str,
    differentiable=sys.maxsize,
    saves_outputs=False,
)


def triton_tables(specs: Sequence[LayerSpec], weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """`formula.tables` for each layer."""
    return _tables(weights, "".join([f"({PARAMETERS[spec.parametrization]}, {spec.hard})," for spec in specs]))


def triton_layer(x: Tensor, spec: LayerSpec, table: Tensor, wiring: Tensor, groups: int) -> Tensor:
    """`formula.layer`. Its result is gate-major, as it reads its input fastest, unless it is the groups' sums."""
    x = x if spec.window else x.flatten(1)
    if x.stride(0) != 1:  # Once for both passes.
        x = x.movedim(0, -1).contiguous().movedim(-1, 0)
    if spec.parametrization == CHOICE:
        table, wiring = table.flatten(0, -2), wiring.flatten(0, -2)
    window = f"{(*spec.window,)}" if spec.window else "None"
    description = f"{spec.parametrization == CHOICE}, {spec.inputs}, {spec.outputs}, {window}, {spec.arity}, {groups}"
    return _layer([x, table, wiring], description)[0]
