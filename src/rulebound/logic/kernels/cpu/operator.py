"""The fused kernels as one torch operator: `[x, weight, wiring, weight, wiring, ..., thresholds if any] -> [output]`.

`x`, the weights and the output have one dtype, float32 or float64, and the wiring is int64.
"""

import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rulebound._runtime import ops, simd
from rulebound._runtime.structs import Struct
from rulebound._runtime.team import run_team
from rulebound.errors import ModelError
from rulebound.logic.kernels.cpu import passes
from rulebound.logic.kernels.cpu.dense import AHEAD
from rulebound.logic.kernels.cpu.passes import STAGED_GATES, FusedNetwork
from rulebound.logic.kernels.cpu.plan import MemoryPlan, make_plan
from rulebound.logic.kernels.cpu.tables import SCRATCH_ROWS

_WORK_PER_THREAD = 100_000  # Gate evaluations, about 20 µs. Less is not worth waking a thread for.
_MAX_LAYOUTS = 256  # Views of the memory that are remembered.
_NO_MATRIX: tuple[int, ...] = (0, 0, 0, 0, 0)


class _Memory(threading.local):
    """Working memory, kept between calls because faulting in fresh pages would cost as much as the arithmetic."""

    def __init__(self) -> None:
        self.block = simd.aligned(0, np.uint8)
        self.layouts: dict[Any, tuple[MemoryPlan, Struct]] = {}

    def lay_out(self, plan: MemoryPlan, dtype: np.dtype, threads: int) -> FusedNetwork:
        """Both passes get the same layout, so that a thread's memory stays in its own core's cache."""
        lanes = simd.BYTES // dtype.itemsize
        bits = int(plan.stages[0]["outputs"]) if plan.levels else 0
        wanted = [
            ((4 * plan.tables,), dtype),
            ((plan.links + 2 * AHEAD,), np.dtype(np.int32)),
            ((bits,), dtype),
            ((threads, 4 * STAGED_GATES), dtype),
            ((threads, max(plan.rows, SCRATCH_ROWS) * lanes), dtype),
            ((threads, math.ceil(4 * plan.tables / lanes) * lanes), dtype),
        ]
        sizes = [math.ceil(math.prod(shape) * kind.itemsize / simd.BYTES) * simd.BYTES for shape, kind in wanted]
        if sum(sizes) > self.block.size or len(self.layouts) >= _MAX_LAYOUTS:
            self.layouts.clear()
            self.block = simd.aligned(sum(sizes), np.uint8)
        views = [np.ndarray(*wish, self.block, sum(sizes[:index])) for index, wish in enumerate(wanted)]
        addresses, gradients = np.zeros(len(plan.sizes), np.int64), np.zeros(len(plan.sizes) // 2, np.int64)
        return FusedNetwork(plan.stages, plan.maps, addresses, gradients, np.full(1, -1), *views)


_memory = _Memory()


def _prepare(inputs: Sequence[Tensor], description: str, backward: bool) -> tuple[MemoryPlan, Struct, list[Tensor]]:
    """Lay out memory for this call and fill in the tables. Also return the tensors that `addresses` point into."""
    x, most_threads = inputs[0], torch.get_num_threads()
    key = description, x.shape, x.dtype, most_threads, backward
    if (layout := _memory.layouts.get(key)) is None:
        plan, dtype = make_plan(description, tuple(x.shape[1:]), backward), np.dtype(f"f{x.itemsize}")
        tiles = math.ceil(len(x) * x.itemsize / simd.BYTES)
        threads = max(1, min(most_threads, tiles, len(x) * plan.work // _WORK_PER_THREAD))
        layout = _memory.layouts[key] = plan, Struct(_memory.lay_out(plan, dtype, threads))
    plan, shared = layout
    network: FusedNetwork = shared.record
    tensors = []
    for index, size in enumerate(plan.sizes):
        tensor = inputs[index + 1].contiguous()
        tensors.append(tensor)
        if tensor.numel() != size or not tensor.is_cpu:
            raise ModelError(
                f"The {('weight', 'wiring')[index % 2]} of gate layer {index // 2} must have {size} elements on the "
                f"CPU, but has shape {list(tensor.shape)} on {tensor.device}. Build a new layer for other sizes."
            )
        network.addresses[index] = tensor.data_ptr()
    run_team(passes.tabulate, len(network.rows), shared)
    if (stage := network.miswired[0]) >= 0:
        network.miswired[0] = -1
        raise ModelError(
            f"The wiring of gate layer {stage - bool(plan.levels)} must hold input numbers from 0 to "
            f"{plan.stages[stage]['limit'] - 1}."
        )
    if plan.levels:
        network.thresholds.reshape(-1, plan.levels)[:] = inputs[-1].numpy()
    return plan, shared, tensors


def _matrix(tensor: Tensor) -> tuple[int, ...]:
    """The fields of a `Matrix`. Numba takes a plain tuple a microsecond faster."""
    return (tensor.data_ptr(), *tensor.shape, *tensor.stride())


def _flat(tensor: Tensor) -> Tensor:
    """`[samples, features]`, with the values in memory as they are."""
    tensor = tensor if tensor.ndim == 2 else tensor.flatten(1)
    return tensor.resolve_neg() if tensor.is_neg() else tensor


def _empty_output(x: Tensor, plan: MemoryPlan) -> Tensor:
    """A dense layer's output is gate-major, so that the next layer need not transpose it."""
    samples = x.shape[0]
    if plan.groups or len(plan.shape) > 1:
        return x.new_empty((samples, *plan.shape))
    return x.new_empty_strided((samples, *plan.shape), (1, samples))


def _fake(inputs: Sequence[Tensor], description: str) -> list[Tensor]:
    return [_empty_output(inputs[0], make_plan(description, tuple(map(int, inputs[0].shape[1:])), False))]


def _forward(inputs: Sequence[Tensor], description: str) -> list[Tensor]:
    plan, shared, _kept_alive = _prepare(inputs, description, False)
    x, out = _flat(inputs[0]), _empty_output(inputs[0], plan)
    run_team(passes.forward, len(shared.record.rows), shared, _matrix(x), _matrix(_flat(out)))
    return [out]


def _backward(
    grads: Sequence[Tensor], inputs: Sequence[Tensor], _: Sequence[Tensor], description: str, needed: Sequence[bool]
) -> list[Tensor | None]:
    shared, tensors = _prepare(inputs, description, True)[1:]
    network: FusedNetwork = shared.record
    x, grad = _flat(inputs[0]), _flat(grads[0])
    gradients: list[Tensor | None] = [None] * len(inputs)
    by_input = _NO_MATRIX
    if needed[0]:
        gradient = torch.empty_like(x)
        by_input = _matrix(gradient)
        gradients[0] = gradient.view_as(inputs[0])
    for layer, weight in enumerate(tensors[::2]):
        network.gradients[layer] = 0
        if needed[1 + 2 * layer]:
            gradients[1 + 2 * layer] = gradient = torch.empty_like(weight)
            network.gradients[layer] = gradient.data_ptr()
    run_team(passes.backward, len(network.rows), shared, _matrix(x), _matrix(grad), by_input)
    run_team(passes.pull_back, len(network.rows), shared)
    return gradients


gate_network = ops.define("gate_network", _forward, _backward, _fake, static=str, per_sample=1, saves_outputs=False)
