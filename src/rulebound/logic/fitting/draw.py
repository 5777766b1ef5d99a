"""Drawing a round's samples: distort them, run the circuit on them, and keep those that it can learn from.

Each signal of the round has a *slot*: first the hidden nodes, then the input bits. A sample's signals are packed into
32-bit words, and a *column* is one such word of every sample.
"""

from typing import NamedTuple

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import kernel, step
from rulebound.logic.sizes import MAX_INPUTS

BLOCK = 256  # Consecutive samples that get the same distortion, so that they stay a vector.
_ROWS = BLOCK // simd.BYTES


class SamplePool(NamedTuple):
    """Samples, padded to whole blocks with ones of weight 0."""

    codes: np.ndarray  # uint8 [features, samples]: how many of its feature's thresholds each value exceeds.
    targets: np.ndarray  # float32 [classes, samples]: each class's probability.
    weights: np.ndarray  # float32


class Distortions(NamedTuple):
    """For each block that is drawn."""

    starts: np.ndarray  # Its first sample.
    warps: np.ndarray  # Its row of `sources`.
    sources: np.ndarray  # [warps, features]: the feature that is read in place of each.
    noise: np.ndarray  # float32 [features]: the standard deviation of what is added to the codes.


class Board(NamedTuple):
    """The circuit of one round, in slots."""

    features: np.ndarray  # For each input slot, which is set if that feature's code exceeds
    cuts: np.ndarray  # this.
    hidden_pins: np.ndarray  # int32 [hidden nodes, 6]
    hidden_tables: np.ndarray  # float32 [hidden nodes, 64], of ±0.5.
    pins: np.ndarray  # int32 [voters, 6]
    tables: np.ndarray  # float32 [voters, 64], from -0.5 to 0.5.
    groups: np.ndarray  # The class of each voter.
    offsets: np.ndarray  # float32: the votes that each class has from the start.
    scale: float  # Logits for one vote.


class Drawn(NamedTuple):
    words: np.ndarray  # uint32 [columns, samples]
    logits: np.ndarray  # float32 [classes, samples]
    targets: np.ndarray
    weights: np.ndarray  # Raised to make up for the samples that were left out.


@step(forceinline=True)
def uniform(state: np.ndarray) -> float:
    """A number in [0, 1) from Knuth's 64-bit linear congruential generator."""
    state[0] = state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return (state[0] >> np.uint64(40)) * 2.0**-24


@step
def _compare(
    pool: SamplePool, distortions: Distortions, block: int, board: Board, planes: np.ndarray, state: np.ndarray
) -> None:
    """Fill the input slots' planes, with 255 for a bit that is set."""
    sources, start, last, shift = distortions.sources[distortions.warps[block]], distortions.starts[block], -1, 0
    zero, full = simd.splat(planes, 0), simd.splat(planes, 255)
    for bit in range(len(board.features)):
        feature = board.features[bit]
        if feature != last:  # A feature's bits are adjacent, and see the same noise.
            bell = 2 * (uniform(state) + uniform(state) + uniform(state) - 1.5)
            last, shift = feature, int(np.rint(distortions.noise[feature] * bell))
        codes, cut = pool.codes[sources[feature]], board.cuts[bit] + shift
        limit = simd.splat(planes, min(max(cut, 0), 255))
        for row in range(_ROWS):
            is_set = simd.where(simd.load_at(codes, start + row * simd.BYTES) > limit, full, zero)
            simd.store(planes, (len(board.hidden_pins) + bit) * _ROWS + row, is_set if cut >= 0 else full)


@step(forceinline=True)
def _gather(planes: np.ndarray, slots: np.ndarray, count: int, target: np.ndarray) -> None:
    """The planes of the first `count` slots as the bits of one byte for each sample."""
    for row in range(_ROWS):
        byte = simd.splat(planes, 0)
        for place in range(count):
            byte |= simd.load(planes, slots[place] * _ROWS + row) & simd.splat(planes, 1 << place)
        simd.store(target, row, byte)


@step
def _vote(board: Board, planes: np.ndarray, entries: np.ndarray, votes: np.ndarray) -> None:
    for node in range(len(board.hidden_pins)):
        _gather(planes, board.hidden_pins[node], MAX_INPUTS, entries)
        table, plane = board.hidden_tables[node], planes[node * BLOCK :]
        for sample in range(BLOCK):
            plane[sample] = 255 * (table[entries[sample]] > 0)
    for group in range(len(votes)):
        for sample in range(BLOCK):
            votes[group, sample] = board.offsets[group]
    for node in range(len(board.pins)):
        _gather(planes, board.pins[node], MAX_INPUTS, entries)
        table, total = board.tables[node], votes[board.groups[node]]
        for sample in range(BLOCK):
            total[sample] += table[entries[sample]]


@step
def softmax(logits: np.ndarray, probabilities: np.ndarray) -> None:
    """Both are `[classes, samples]`, with whole vectors of samples."""
    for row in range(logits.shape[1] // simd.lanes(logits)):
        largest, total = simd.load(logits[0], row), simd.splat(logits, 0)
        for group in range(len(logits)):
            logit = simd.load(logits[group], row)
            largest = simd.where(logit > largest, logit, largest)
        for group in range(len(logits)):
            odds = simd.exp(simd.load(logits[group], row) - largest)
            simd.store(probabilities[group], row, odds)
            total += odds
        for group in range(len(logits)):
            simd.store(probabilities[group], row, simd.load(probabilities[group], row) / total)


@step
def _pack(
    planes: np.ndarray, kept: np.ndarray, words: np.ndarray, first: int, scratch: np.ndarray, slots: np.ndarray
) -> None:
    for column in range(len(words)):
        for part in range(4):
            _gather(planes, slots[32 * column + 8 * part :], 8, scratch[part * BLOCK :])
        target = words[column][first:]
        for place in range(len(kept)):
            word = np.int64(0)
            for part in range(4):
                word |= np.int64(scratch[part * BLOCK :][kept[place]]) << 8 * part
            target[place] = word


@kernel
def draw(
    pool: SamplePool,
    distortions: Distortions,
    board: Board,
    least_chance: float,
    sure_error: float,
    seed: int,
    out: Drawn,
) -> tuple[int, float]:
    """Draw blocks until `out` is full or none is left. Return the samples kept, and the weight of all that were drawn.

    A sample is kept with a chance that starts at `least_chance`, and is 1 once its label lacks `sure_error` of
    certainty.
    """
    state, slots = np.full(1, seed, np.uint64), np.arange(32 * len(out.words))
    planes = np.zeros(max(len(slots), len(board.hidden_pins) + len(board.features)) * BLOCK, np.uint8)
    scratch, kept = np.empty(4 * BLOCK, np.uint8), np.empty(BLOCK, np.uint8)
    logits = np.empty((len(board.offsets), BLOCK), np.float32)
    probabilities, errors, filled, seen = np.empty_like(logits), np.empty(BLOCK, np.float32), 0, 0.0
    for block in range(len(distortions.starts)):
        if filled + BLOCK > len(out.weights):
            break
        _compare(pool, distortions, block, board, planes, state)
        _vote(board, planes, scratch, logits)
        for group in range(len(logits)):
            for sample in range(BLOCK):
                logits[group, sample] *= np.float32(board.scale)
        softmax(logits, probabilities)
        count, start = 0, distortions.starts[block]
        errors[:] = 1
        for group in range(len(logits)):
            targets = pool.targets[group][start:]
            for sample in range(BLOCK):
                errors[sample] -= probabilities[group, sample] * targets[sample]
        for sample in range(BLOCK):
            weight, chance = pool.weights[start + sample], min(least_chance + errors[sample] / sure_error, 1.0)
            seen += weight
            if uniform(state) < chance and weight > 0:
                kept[count], out.weights[filled + count] = sample, weight / chance
                for group in range(len(logits)):
                    out.logits[group, filled + count] = logits[group, sample]
                    out.targets[group, filled + count] = pool.targets[group, start + sample]
                count += 1
        _pack(planes, kept[:count], out.words, filled, scratch, slots)
        filled += count
    return filled, seen
