"""A sweep over one class's voters, on the samples for which that class is in doubt."""

from typing import NamedTuple

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import kernel, step
from rulebound.logic.fitting.draw import Board, Drawn, uniform
from rulebound.logic.fitting.rewire import ENTRIES, InputCosts, Residuals, Scratch, Terms, find_entries, rewire

_TINY = np.float32(1e-12)  # Keeps a logit finite.


class Sweep(NamedTuple):
    group: int
    nodes: np.ndarray  # In order. A node may come several times.
    columns: np.ndarray  # [nodes, ...]: where each looks for a new input.
    least_chance: float  # As in `draw`, for this class alone.
    sure_error: float
    moves_offset: bool
    usefulness: np.ndarray  # Written for each voter: how much the loss would rise if it gave its mean vote,
    means: np.ndarray  # and that mean.


class _Subset(NamedTuple):
    """Padded to whole vectors with samples of weight 0."""

    places: np.ndarray  # In the draw.
    margins: np.ndarray  # The class's logit against all others together.
    targets: np.ndarray
    weights: np.ndarray


@step
def _select(drawn: Drawn, probabilities: np.ndarray, sweep: Sweep, state: np.ndarray, subset: _Subset) -> int:
    own, targets, count = probabilities[sweep.group], drawn.targets[sweep.group], 0
    for sample in range(len(own)):
        doubt = own[sample] + targets[sample] - 2 * own[sample] * targets[sample]
        chance = min(sweep.least_chance + doubt / sweep.sure_error, 1.0)
        subset.places[count], subset.weights[count] = sample, drawn.weights[sample] / chance
        count += uniform(state) < chance
    for place in range(count):
        sample, rest = subset.places[place], _TINY
        for group in range(len(probabilities)):
            rest += probabilities[group, sample] * (group != sweep.group)
        subset.margins[place] = np.log((own[sample] + _TINY) / rest)
        subset.targets[place] = targets[sample]
    subset.weights[count] = 0
    return count


@step
def _differentiate(subset: _Subset, scale: float, outputs: np.ndarray, residuals: Residuals) -> None:
    """The logistic loss's second-order model in a node's output, which is now `outputs`."""
    zero, one, factor = simd.splat(outputs, 0), simd.splat(outputs, 1), simd.splat(outputs, scale)
    for row in range(len(outputs) // simd.lanes(outputs)):
        margin, weight = simd.load(subset.margins, row), simd.load(subset.weights, row) * factor
        odds = simd.exp(simd.where(margin > zero, zero - margin, margin))
        larger = one / (one + odds)
        smaller = odds * larger
        curvature = weight * factor * larger * smaller
        gradient = weight * (simd.where(margin > zero, larger, smaller) - simd.load(subset.targets, row))
        simd.store(residuals.gradients, row, gradient - curvature * simd.load(outputs, row))
        simd.store(residuals.curvatures, row, curvature)


@step
def _usefulness(table: np.ndarray, totals: np.ndarray) -> tuple[float, float]:
    """How much the loss would rise if the voter always gave its mean vote, and that mean."""
    weight, mean, gain = 1e-9, 0.0, 0.0
    for entry in range(ENTRIES):
        weight += totals[1, entry]
        mean += totals[1, entry] * table[entry]
    mean /= weight
    for entry in range(ENTRIES):
        gain += (mean - table[entry]) * (totals[0, entry] + 0.5 * totals[1, entry] * (mean + table[entry]))
    return gain, mean


@kernel
def sweep_voters(
    drawn: Drawn, probabilities: np.ndarray, board: Board, sweep: Sweep, costs: InputCosts, terms: Terms, work: Scratch
) -> int:
    """Step each node of `sweep`, and return the number of samples used. Only their logits are updated."""
    room = len(drawn.weights) + simd.lanes(probabilities)
    subset = _Subset(
        np.zeros(room, np.uint32), np.zeros(room, np.float32), np.zeros(room, np.float32), np.zeros(room, np.float32)
    )
    count = _select(drawn, probabilities, sweep, work.state, subset)
    size = -(-count // simd.lanes(probabilities)) * simd.lanes(probabilities)
    words = np.empty((len(drawn.words), size), np.uint32)
    margins, before = subset.margins, subset.margins[:count].copy()
    for column in range(len(words)):
        source, target = drawn.words[column], words[column]
        for place in range(size):
            target[place] = source[subset.places[place]]
    entries, outputs, scale = np.empty(size, np.uint8), np.zeros(size, np.float32), np.float32(board.scale)
    residuals = Residuals(np.arange(size).astype(np.uint32), entries, np.empty_like(outputs), np.empty_like(outputs))

    if sweep.moves_offset:
        _differentiate(subset, scale, outputs, residuals)
        gradient, curvature = 0.0, terms.shrinkage
        for place in range(size):
            gradient += residuals.gradients[place]
            curvature += residuals.curvatures[place]
        change = min(max(-gradient / curvature, -1 / board.scale), 1 / board.scale)
        board.offsets[sweep.group] += change
        for place in range(size):
            margins[place] += scale * change

    for index, node in enumerate(sweep.nodes):
        pins, table = board.pins[node], board.tables[node]
        find_entries(words, pins, entries)
        for place in range(size):
            outputs[place] = table[entries[place]]
        _differentiate(subset, scale, outputs, residuals)
        if rewire(words, sweep.columns[index], residuals, pins, table, costs, terms, work):
            find_entries(words, pins, entries)
        sweep.usefulness[node], sweep.means[node] = _usefulness(table, work.totals)
        for place in range(size):
            margins[place] += scale * (table[entries[place]] - outputs[place])

    for place in range(count):
        drawn.logits[sweep.group, subset.places[place]] += margins[place] - before[place]
    return count
