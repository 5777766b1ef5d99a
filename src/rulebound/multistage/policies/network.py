"""The perceptron of a `TargetPolicy` and its derivative as kernels, on the policy's own weights.

Torch takes 100 µs for a stage whatever the batch, which is far more than a small stage's solves take. Here eight
samples share each vector instruction, and the weights' gradients are summed over all stages at once.

A *tape* has one block for each eight samples, and a block has one vector for each of the network's units: first the
features, then each hidden layer, and last the outputs.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from rulebound._runtime import simd
from rulebound._runtime.jit import kernel, step
from rulebound._runtime.structs import Struct

LANES = simd.BYTES // 8
_SERIES = tuple(1 / math.factorial(power) for power in range(15, -1, -1))  # Of exp, to rounding on [−40/64, 0].
_SATURATED = 40.0  # From here on the logistic function is 0 or 1, to rounding.


class Scales(NamedTuple):
    """The buffers of a `TargetPolicy` of the same names."""

    mean: np.ndarray
    spread: np.ndarray
    clock: np.ndarray
    drift: np.ndarray
    step: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    cost_scales: np.ndarray


class _Layout(NamedTuple):
    scales: Scales
    addresses: np.ndarray  # [layers + 1, 2], of each weight matrix and bias. The head comes last.
    starts: np.ndarray  # [layers + 3], where the features, each hidden layer and the outputs start in a block; its end.


class Tape(NamedTuple):
    """What `propose` leaves for `pull_back`. Each array is `[stages, blocks, units · LANES]`."""

    values: np.ndarray
    slopes: np.ndarray  # Of each hidden unit's activation.


class Network:
    """Shares the memory of `parameters`: each layer's weight and bias, the head last, contiguous float64 on the CPU."""

    def __init__(self, parameters: Sequence[Tensor], scales: Scales) -> None:
        self.parameters, self.scales = parameters, scales
        self._arrays = [parameter.detach().numpy() for parameter in parameters]  # They keep the addresses valid.
        features = len(scales.mean) + scales.clock.shape[1]
        self._starts = np.cumsum([0, features, *map(len, self._arrays[1::2])])
        addresses = np.array([array.ctypes.data for array in self._arrays], np.int64).reshape(-1, 2)
        self._layout = Struct(_Layout(scales=scales, addresses=addresses, starts=self._starts))

    def new_tape(self, stages: int, count: int) -> Tape:
        """With a count of 1, any batch runs through the one block, and nothing can be pulled back."""
        shape = 2, stages, -(-count // LANES), int(self._starts[-1]) * LANES
        return Tape(*simd.aligned(math.prod(shape), np.float64).reshape(shape))

    def propose(
        self,
        stage: int,
        uncertainty: np.ndarray,
        state: np.ndarray,
        spent: np.ndarray,
        noise: np.ndarray,
        tape: Tape,
        page: int,
    ) -> tuple[np.ndarray, np.ndarray, bool]:
        """Proposals and targets `[B, 1, n]`, and whether all are finite. The work is recorded on a `page` of `tape`.

        `spent` `[B]` is the cost so far and `noise` `[B, n]` is added to the proposals. Either may be empty.
        """
        shape = len(state), 1, state.shape[1]
        proposals, targets = np.empty(shape), np.empty(shape)
        finite = _propose(self._layout, stage, uncertainty, state, spent, noise, *tape, page, proposals, targets)
        return proposals, targets, finite

    def pull_back(
        self, gradient: np.ndarray, tape: Tape, deltas: np.ndarray, page: int, state: np.ndarray, spent: np.ndarray
    ) -> None:
        """From the `gradient` `[B, n]` in a page's proposals, add those in the state and the cost so far to theirs.

        Each unit's own is left in `deltas`, which has the shape of the tape.
        """
        _pull_back(self._layout, gradient, tape.slopes, deltas, page, state, spent)

    def gradients(self, tape: Tape, deltas: np.ndarray) -> list[np.ndarray]:
        """Those of the parameters, once every page has been pulled back."""
        starts = self._starts.tolist()
        by_unit = (field.reshape(-1, starts[-1], LANES).swapaxes(0, 1) for field in (tape.values, deltas))
        values, errors = (field.reshape(starts[-1], -1) for field in by_unit)
        found = []
        for before, first, end in zip(starts, starts[1:], starts[2:], strict=False):
            found += [errors[first:end] @ values[before:first].T, errors[first:end].sum(1)]
        if len(found) > 2:  # The head also sees the features.
            found[-2] = np.hstack([errors[starts[-2] :] @ values[: starts[1]].T, found[-2]])
        return found


@step
def _add_product(weights: np.ndarray, by_output: int, by_input: int, inputs: np.ndarray, outputs: np.ndarray) -> None:
    """Add to the vectors of `outputs` those of `inputs` times a matrix with the given strides."""
    count, width = len(outputs) // LANES, len(inputs) // LANES
    for o in range(0, count - 3, 4):  # Four sums at a time hide the latency of each.
        a, b, c, d = (
            simd.load(outputs, o),
            simd.load(outputs, o + 1),
            simd.load(outputs, o + 2),
            simd.load(outputs, o + 3),
        )
        for i in range(width):
            x, place = simd.load(inputs, i), np.uint64(o * by_output + i * by_input)
            a += simd.splat(x, weights[place]) * x
            b += simd.splat(x, weights[place + np.uint64(by_output)]) * x
            c += simd.splat(x, weights[place + np.uint64(2 * by_output)]) * x
            d += simd.splat(x, weights[place + np.uint64(3 * by_output)]) * x
        simd.store(outputs, o, a)
        simd.store(outputs, o + 1, b)
        simd.store(outputs, o + 2, c)
        simd.store(outputs, o + 3, d)
    for o in range(count - count % 4, count):
        a = simd.load(outputs, o)
        for i in range(width):
            a += simd.splat(a, weights[np.uint64(o * by_output + i * by_input)]) * simd.load(inputs, i)
        simd.store(outputs, o, a)


@step
def _activate(units: np.ndarray, slopes: np.ndarray) -> None:
    """SiLU, `x σ(x)`, in place. `exp(−|x|)` is the 64th power of a short series."""
    zero, one, limit = simd.splat(units, 0.0), simd.splat(units, 1.0), simd.splat(units, _SATURATED)
    for unit in range(len(units) // LANES):
        x = simd.load(units, unit)
        size = simd.where(x > zero, x, zero - x)
        small, fading = size * simd.splat(x, -1 / 64), zero
        for coefficient in _SERIES:
            fading = fading * small + simd.splat(x, coefficient)
        for _ in range(6):
            fading = fading * fading
        fading = simd.where(size > limit, zero, fading)
        logistic = simd.where(x > zero, one, fading) / (one + fading)
        simd.store(units, unit, x * logistic)
        simd.store(slopes, unit, logistic * (one + x * (one - logistic)))


@step
def _forward(layout: _Layout, values: np.ndarray, slopes: np.ndarray) -> None:
    """From a block's features to its outputs."""
    starts, layers = layout.starts, len(layout.addresses)
    for layer in range(layers):
        before, first, end = starts[layer], starts[layer + 1], starts[layer + 2]
        skipped = starts[1] if 0 < layer == layers - 1 else 0  # The features, which the head sees too.
        width, units = skipped + first - before, values[first * LANES : end * LANES]
        weights = simd.array_at(layout.addresses[layer, 0], (end - first) * width, values)
        bias = simd.array_at(layout.addresses[layer, 1], end - first, values)
        for unit in range(end - first):
            simd.store(units, unit, simd.splat(units, bias[unit]))
        _add_product(weights, width, 1, values[: skipped * LANES], units)
        _add_product(weights[skipped:], width, 1, values[before * LANES : first * LANES], units)
        if layer < layers - 1:
            _activate(units, slopes[first * LANES : end * LANES])


@step
def _backward(layout: _Layout, deltas: np.ndarray, slopes: np.ndarray) -> None:
    """From the gradient in a block's outputs to those in its inputs and its first entry of the clock."""
    starts, layers, wanted = layout.starts, len(layout.addresses), len(layout.scales.mean) + 1
    for layer in range(layers - 1, -1, -1):
        before, first, end = starts[layer], starts[layer + 1], starts[layer + 2]
        skipped = starts[1] if 0 < layer == layers - 1 else 0
        width, units = skipped + first - before, deltas[first * LANES : end * LANES]
        weights = simd.array_at(layout.addresses[layer, 0], (end - first) * width, deltas)
        if layer < layers - 1:
            for unit in range(first, end):
                simd.store(deltas, unit, simd.load(deltas, unit) * simd.load(slopes, unit))
        if skipped or layer == 0:
            _add_product(weights, 1, width, units, deltas[: wanted * LANES])
        if layer > 0:
            _add_product(weights[skipped:], 1, width, units, deltas[before * LANES : first * LANES])


@kernel
def _propose(
    layout: _Layout,
    stage: int,
    uncertainty: np.ndarray,
    state: np.ndarray,
    spent: np.ndarray,
    noise: np.ndarray,
    values: np.ndarray,
    slopes: np.ndarray,
    page: int,
    proposals: np.ndarray,
    targets: np.ndarray,
) -> bool:
    scales, (count, n), revealed = layout.scales, state.shape, uncertainty.shape[1]
    first_output, finite = layout.starts[len(layout.addresses)], True
    for first in range(0, count, LANES):
        index, lanes = first // LANES % values.shape[1], min(LANES, count - first)
        block = values[page, index]
        for i in range(revealed + n):
            simd.store(block, i, simd.splat(block, 0.0))
            for lane in range(lanes):
                given = uncertainty[first + lane, i] if i < revealed else state[first + lane, i - revealed]
                block[i * LANES + lane] = (given - scales.mean[i]) / scales.spread[i]
        for i in range(scales.clock.shape[1]):
            simd.store(block, revealed + n + i, simd.splat(block, scales.clock[stage, i]))
        if len(spent):
            unit = scales.cost_scales[len(scales.cost_scales) - 1]
            for lane in range(lanes):
                block[(revealed + n) * LANES + lane] = (spent[first + lane] - scales.cost_scales[stage]) / unit
        _forward(layout, block, slopes[page, index])
        for b in range(first, first + lanes):
            for i in range(n):
                change = block[(first_output + i) * LANES + b - first]
                proposal = state[b, i] + scales.drift[stage, i] + change * scales.step[i]
                if len(noise):
                    proposal += noise[b, i]
                proposals[b, 0, i] = proposal
                targets[b, 0, i] = min(max(proposal, scales.lower[stage, i]), scales.upper[stage, i])
                finite &= math.isfinite(proposal)
    return finite


@kernel
def _pull_back(
    layout: _Layout,
    gradient: np.ndarray,
    slopes: np.ndarray,
    deltas: np.ndarray,
    page: int,
    state: np.ndarray,
    spent: np.ndarray,
) -> None:
    scales, (count, n), inputs = layout.scales, gradient.shape, len(layout.scales.mean)
    first_output, unit = layout.starts[len(layout.addresses)], scales.cost_scales[len(scales.cost_scales) - 1]
    for first in range(0, count, LANES):
        block, lanes = deltas[page, first // LANES], min(LANES, count - first)
        block[:] = 0.0
        for lane in range(lanes):
            for i in range(n):
                block[(first_output + i) * LANES + lane] = gradient[first + lane, i] * scales.step[i]
        _backward(layout, block, slopes[page, first // LANES])
        for lane in range(lanes):
            for i in range(n):
                through_network = block[(inputs - n + i) * LANES + lane] / scales.spread[inputs - n + i]
                state[first + lane, i] += gradient[first + lane, i] + through_network
            if len(spent):
                spent[first + lane] += block[inputs * LANES + lane] / unit
