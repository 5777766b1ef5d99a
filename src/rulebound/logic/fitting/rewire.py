"""One node's step: choose one of its six inputs again, and refit its table.

Given each sample's gradient and curvature by the node's output, an entry's best value has a closed form, as a leaf's
has in gradient boosting (Chen and Guestrin, "XGBoost", 2016). Entries lie from -0.5 to 0.5, and stand for the mean of a
bit. Rounding one adds the loss `curvature · (0.25 - entry²) / 2`. The search counts a growing share of that, which
hardens the tables by degrees (graduated non-convexity: Blake and Zisserman, "Visual Reconstruction", 1987).
"""

from typing import Any, NamedTuple

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import step
from rulebound.logic.fitting.draw import uniform
from rulebound.logic.sizes import MAX_INPUTS

ENTRIES = 2**MAX_INPUTS
_LANES = 16  # Of float32.
_POOLING_SWEEPS = 8


class Terms(NamedTuple):
    """What a step minimises, beside the loss. All are in units of the loss summed over the training set."""

    softness: float  # 1 less the share of the rounding loss that counts.
    shrinkage: float  # The curvature that pulls an entry towards that of the table without the input in question.
    inertia: float  # What a new input must gain.
    is_hard: bool  # Whether entries must be ±0.5.


class InputCosts(NamedTuple):
    """For each slot."""

    penalties: np.ndarray  # What its first reader pays; infinite if it must get no new one.
    readers: np.ndarray
    directions: np.ndarray  # 1 if a table must not fall with it, -1 if it must not rise, else 0.


class Residuals(NamedTuple):
    """For each sample, with the node's output at 0."""

    places: np.ndarray  # uint32: its place in the columns.
    entries: np.ndarray  # uint8: the entry of the table that it reads.
    gradients: np.ndarray
    curvatures: np.ndarray


class Scratch(NamedTuple):
    """A step's working memory, in float32."""

    totals: np.ndarray  # [2, 64]: the gradient and the curvature of each entry.
    split: np.ndarray  # [64·4·16]: for each entry, those two of the samples in which each slot of a column is set.
    parents: np.ndarray  # [64]: the table without the input in question.
    losses: np.ndarray  # [32]: for each slot of a column.
    best: np.ndarray  # [2, 64]: `totals` with the best slot so far.
    trial: np.ndarray  # [64]: a table.
    powers: np.ndarray  # uint32 [32]: 1, 2, 4, ...
    state: np.ndarray  # uint64 [1], for `uniform`.


def make_scratch(seed: int) -> Scratch:
    shapes = (2, ENTRIES), 4 * ENTRIES * _LANES, ENTRIES, 32, (2, ENTRIES), ENTRIES
    arrays = [simd.aligned(int(np.prod(shape)), np.float32).reshape(shape) for shape in shapes]
    return Scratch._make([*arrays, 1 << np.arange(32, dtype=np.uint32), np.array([seed], np.uint64)])


@step
def find_entries(words: np.ndarray, pins: np.ndarray, entries: np.ndarray) -> None:
    """The entry that each sample reads."""
    for sample in range(len(entries)):
        entries[sample] = 0
    for pin in range(0, MAX_INPUTS, 2):
        low, high = words[pins[pin] >> 5], words[pins[pin + 1] >> 5]
        low_bit, high_bit = np.uint32(1 << (pins[pin] & 31)), np.uint32(1 << (pins[pin + 1] & 31))
        low_value, high_value, zero = np.uint8(1 << pin), np.uint8(2 << pin), np.uint8(0)
        for sample in range(len(entries)):
            first = low_value if np.uint32(low[sample] & low_bit) else zero
            entries[sample] |= first | (high_value if np.uint32(high[sample] & high_bit) else zero)


@step(forceinline=True)
def _fitted(gradient: float, curvature: float, parent: float, terms: Terms) -> tuple[float, float]:
    """An entry's best value, and its loss."""
    pull, stiffness = terms.shrinkage * parent - gradient, terms.softness * curvature + terms.shrinkage
    value = (0.5 if pull > 0 else -0.5) if terms.is_hard else min(max(pull / stiffness, -0.5), 0.5)
    return value, value * (0.5 * stiffness * value - pull) + 0.5 * terms.shrinkage * parent * parent


@step(forceinline=True)
def _fitted_lanes(gradient: Any, curvature: Any, parent: float, terms: Terms) -> Any:
    """`_fitted` for a vector of entries."""
    half, least = simd.splat(gradient, 0.5), simd.splat(gradient, -0.5)
    pull = simd.splat(half, terms.shrinkage * parent) - gradient
    stiffness = simd.splat(half, terms.softness) * curvature + simd.splat(half, terms.shrinkage)
    value = simd.where(pull > simd.splat(half, 0), half, least) if terms.is_hard else pull / stiffness
    value = simd.where(value > half, half, simd.where(value > least, value, least))
    return value, value * (half * stiffness * value - pull) + simd.splat(half, 0.5 * terms.shrinkage * parent * parent)


@step
def _without(totals: np.ndarray, bit: int, terms: Terms, parents: np.ndarray) -> float:
    """Fit the table that ignores one input, and return its loss."""
    loss = 0.0
    for entry in range(ENTRIES):
        if not entry & bit:
            gradient, curvature = totals[0, entry] + totals[0, entry | bit], totals[1, entry] + totals[1, entry | bit]
            value, part = _fitted(gradient, curvature, 0.0, terms)
            parents[entry] = parents[entry | bit] = value
            loss += part
    return loss


@step(forceinline=True)
def _cost(costs: InputCosts, slot: int, own: int) -> float:
    """The penalty that a pin which now reads `own` pays for reading `slot`. Only a sole reader pays."""
    if slot == own:
        return costs.penalties[slot] if costs.readers[slot] == 1 and costs.penalties[slot] < np.inf else 0.0
    return costs.penalties[slot] if not costs.readers[slot] or costs.penalties[slot] == np.inf else 0.0


@step
def _choose_pin(pins: np.ndarray, costs: InputCosts, terms: Terms, work: Scratch) -> int:
    """The pin to rewire: half of the time the one that is missed least, and else a random one."""
    choice, least = int(uniform(work.state) * MAX_INPUTS), np.inf
    if uniform(work.state) < 0.5:
        for pin in range(MAX_INPUTS):
            loss = _without(work.totals, 1 << pin, terms, work.parents) - _cost(costs, pins[pin], pins[pin])
            if loss < least:
                choice, least = pin, loss
    return choice


@step
def _split(column: np.ndarray, residuals: Residuals, bit: int, work: Scratch) -> None:
    """Fill `work.split` for one column, as if the input `bit` were gone. The search spends most of its time here."""
    split, (places, entries, gradients, curvatures) = work.split, residuals
    low_powers, high_powers, zero = simd.load(work.powers, 0), simd.load(work.powers, 1), simd.splat(split, 0)
    for row in range(4 * ENTRIES):
        simd.store(split, row, zero)
    for sample in range(len(places)):
        word, row = simd.splat(column, column[places[sample]]), 4 * (entries[sample] & ~bit)
        low, high = word & low_powers == low_powers, word & high_powers == high_powers
        gradient, curvature = simd.splat(split, gradients[sample]), simd.splat(split, curvatures[sample])
        simd.store(split, row, simd.load(split, row) + simd.where(low, gradient, zero))
        simd.store(split, row + 1, simd.load(split, row + 1) + simd.where(high, gradient, zero))
        simd.store(split, row + 2, simd.load(split, row + 2) + simd.where(low, curvature, zero))
        simd.store(split, row + 3, simd.load(split, row + 3) + simd.where(high, curvature, zero))


@step
def _score_column(directions: np.ndarray, bit: int, terms: Terms, work: Scratch) -> None:
    """The loss with each of the column's slots as the input. A split against a slot's direction gains nothing."""
    split, totals = work.split, work.totals
    for side in range(2):
        loss = zero = simd.splat(split, 0)
        for entry in range(ENTRIES):
            if not entry & bit:
                gradient = simd.splat(split, totals[0, entry] + totals[0, entry | bit])
                curvature = simd.splat(split, totals[1, entry] + totals[1, entry | bit])
                set_gradient, set_curvature = simd.load(split, 4 * entry + side), simd.load(split, 4 * entry + 2 + side)
                rest, parent = curvature - set_curvature, work.parents[entry]
                rest = simd.where(rest > zero, rest, zero)
                yes, yes_loss = _fitted_lanes(set_gradient, set_curvature, parent, terms)
                no, no_loss = _fitted_lanes(gradient - set_gradient, rest, parent, terms)
                unsplit_loss = _fitted_lanes(gradient, curvature, parent, terms)[1]
                is_allowed = (yes - no) * simd.load(directions, side) >= zero
                loss += simd.where(is_allowed, yes_loss + no_loss, unsplit_loss)
        simd.store(work.losses, side, loss)


@step
def _keep_split(lane: int, bit: int, work: Scratch) -> None:
    for kind in range(2):
        for entry in range(ENTRIES):
            if not entry & bit:
                part = work.split[(4 * entry + 2 * kind) * _LANES + lane]
                work.best[kind, entry | bit] = part
                work.best[kind, entry] = work.totals[kind, entry] + work.totals[kind, entry | bit] - part
    for entry in range(ENTRIES):
        work.best[1, entry] = max(work.best[1, entry], 0)  # The difference may round to below 0.


@step
def _make_monotone(
    table: np.ndarray, curvatures: np.ndarray, pins: np.ndarray, directions: np.ndarray, terms: Terms
) -> None:
    """Pool adjacent violators along each constrained input, and then raise what still violates, which is exact."""
    for sweep in range(_POOLING_SWEEPS + 1):
        for pin in range(MAX_INPUTS):
            direction, bit = directions[pins[pin]], 1 << pin
            if not direction:
                continue
            for entry in range(ENTRIES):
                upper = entry ^ bit
                if (upper > entry) == (direction > 0) and table[upper] < table[entry]:
                    if sweep < _POOLING_SWEEPS:
                        weight, other = curvatures[entry] + terms.shrinkage, curvatures[upper] + terms.shrinkage
                        table[entry] = (weight * table[entry] + other * table[upper]) / (weight + other)
                    table[upper] = table[entry]


@step
def _fit_table(
    totals: np.ndarray, pins: np.ndarray, costs: InputCosts, terms: Terms, parents: np.ndarray, table: np.ndarray
) -> float:
    """Write the best monotone table for `totals`, hard if the terms say so, and return its loss."""
    soft = Terms(terms.softness, terms.shrinkage, terms.inertia, False)
    for entry in range(ENTRIES):
        table[entry] = _fitted(totals[0, entry], totals[1, entry], parents[entry], soft)[0]
    _make_monotone(table, totals[1], pins, costs.directions, terms)
    loss = 0.0
    for entry in range(ENTRIES):
        if terms.is_hard:
            table[entry] = 0.5 if table[entry] > 0 else -0.5  # Rounding keeps a table monotone.
        value = table[entry]
        loss += value * (totals[0, entry] + 0.5 * terms.softness * totals[1, entry] * value)
        loss += 0.5 * terms.shrinkage * (value - parents[entry]) ** 2
    return loss


@step
def rewire(
    words: np.ndarray,
    columns: np.ndarray,
    residuals: Residuals,
    pins: np.ndarray,
    table: np.ndarray,
    costs: InputCosts,
    terms: Terms,
    work: Scratch,
) -> bool:
    """Give one pin the best slot of `columns`, if that beats its own, and refit the table. Return whether it did.

    `work.totals` are left as those of the new entries.
    """
    totals = work.totals
    for entry in range(ENTRIES):
        totals[0, entry] = totals[1, entry] = 0
    for sample in range(len(residuals.places)):
        totals[0, residuals.entries[sample]] += residuals.gradients[sample]
        totals[1, residuals.entries[sample]] += residuals.curvatures[sample]
    pin = _choose_pin(pins, costs, terms, work)
    own, bit = pins[pin], 1 << pin
    _without(totals, bit, terms, work.parents)
    to_beat = _fit_table(totals, pins, costs, terms, work.parents, table) + _cost(costs, own, own) - terms.inertia
    choice, least = own, to_beat
    for column in columns:
        _split(words[column], residuals, bit, work)
        _score_column(costs.directions[32 * column :], bit, terms, work)
        for lane in range(32):
            slot = 32 * column + lane
            loss = work.losses[lane] + _cost(costs, slot, own)
            if loss < least and slot != own:
                choice, least = slot, loss
                _keep_split(lane, bit, work)
    if choice == own:
        return False
    pins[pin] = choice
    if _fit_table(work.best, pins, costs, terms, work.parents, work.trial) + _cost(costs, choice, own) >= to_beat:
        pins[pin] = own  # The other inputs' constraints took the gain away.
        return False
    costs.readers[own] -= 1
    costs.readers[choice] += 1
    for entry in range(ENTRIES):
        table[entry] = work.trial[entry]
        totals[0, entry], totals[1, entry] = work.best[0, entry], work.best[1, entry]
    return True
