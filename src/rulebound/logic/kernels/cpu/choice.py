"""Learned wiring: each pin copies the most preferred of its candidates. See `formula.choice`.

The stage's links are all pins' candidates, and then each pin's choice.
"""

from typing import Any

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import step
from rulebound.logic.kernels.cpu.gate import accumulate, take


@step(forceinline=True)
def _first_choice(stage: Any) -> int:
    return stage.link + stage.gates * stage.leaves


@step(forceinline=True)
def _first_largest(values: np.ndarray) -> int:
    best, largest = 0, values[0]
    for index in range(len(values)):
        if values[index] > largest:
            best, largest = index, values[index]
    return best


@step
def choose(
    stage: Any, preferences: np.ndarray, candidates: np.ndarray, links: np.ndarray, start: int, stop: int
) -> None:
    """For the pins from `start` to `stop`. Both arrays are flat."""
    chosen, count = links[_first_choice(stage) :], stage.leaves
    for pin in range(start, stop):
        chosen[pin] = candidates[pin * count + _first_largest(preferences[pin * count : (pin + 1) * count])]


@step
def choice_forward(stage: Any, links: np.ndarray, rows: np.ndarray) -> None:
    chosen, source, target = links[_first_choice(stage) :], stage.source, stage.target
    for pin in range(stage.gates):
        simd.store(rows, target + pin, simd.load(rows, source + chosen[pin]))


@step
def choice_backward(stage: Any, links: np.ndarray, rows: np.ndarray, by_table: np.ndarray, to_input: bool) -> None:
    """Add to the gradient by each candidate's share and, with `to_input`, to that by the inputs."""
    lanes, count, chosen = simd.lanes(rows), stage.leaves, links[_first_choice(stage) :]
    source, source_grad = rows[stage.source * lanes :], rows[stage.source_grad * lanes :]
    grads = rows[stage.target_grad * lanes :]
    candidates, by_share = links[stage.link :], by_table[4 * stage.gate :]
    for pin in range(stage.gates):
        grad = take(grads, pin)
        for first in range(pin * count, (pin + 1) * count, 4):
            four = candidates[first : first + 4]
            a, b = simd.load(source, four[0]), simd.load(source, four[1])
            c, d = simd.load(source, four[2]), simd.load(source, four[3])
            simd.add_sums(by_share, first, grad * a, grad * b, grad * c, grad * d)
        if to_input:
            accumulate(source_grad, chosen[pin], grad)


@step
def choice_gradient(preferences: np.ndarray, by_share: np.ndarray, gradient: np.ndarray, count: int) -> None:
    """Back through the softmax over each `count` preferences, which are whole vectors."""
    for first in range(0, len(preferences), count):
        stop = first + count
        own, by_own, out = preferences[first:stop], by_share[first:stop], gradient[first:stop]
        largest = simd.splat(own, own[_first_largest(own)])
        for row in range(count // simd.lanes(own)):
            simd.store(out, row, simd.exp(simd.load(own, row) - largest))
        total = mean = 0.0
        for index in range(count):
            total += out[index]
            mean += out[index] * by_own[index]
        mean, scale = mean / total, 1 / total
        for index in range(count):
            out[index] *= scale * (by_own[index] - mean)
