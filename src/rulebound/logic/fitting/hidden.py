"""Steps of the hidden nodes, which lie between the input bits and the voters, and are always hard.

Flipping one node's output changes each sample's loss by an amount that its readers' tables give. The loss is linear
in that bit, so `rewire` needs no curvature.
"""

from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound.logic.fitting.draw import Board, Drawn, softmax, uniform
from rulebound.logic.fitting.rewire import ENTRIES, InputCosts, Residuals, Scratch, Terms, find_entries, rewire
from rulebound.logic.sizes import MAX_INPUTS

_CHUNK = 2048  # Samples whose sums stay in the first-level cache.
_STRIDE = 16  # One sample in so many is enough to tell the typical loss.


class Standing(NamedTuple):
    """What follows from a draw, kept up to date while the hidden nodes change."""

    entries: np.ndarray  # uint8 [voters, samples]: the entry that each voter reads.
    probabilities: np.ndarray  # float32 [classes, samples]


@kernel
def refresh(logits: np.ndarray, probabilities: np.ndarray) -> None:
    softmax(logits, probabilities)


@kernel
def find_all_entries(words: np.ndarray, pins: np.ndarray, entries: np.ndarray) -> None:
    for node in range(len(pins)):
        find_entries(words, pins[node], entries[node])


@kernel
def _find_readers(board: Board, node: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The voters that read a node, with the bits of their entries that it sets and what flipping those does."""
    voters, count = len(board.pins), 0
    readers, flips = np.empty(voters, np.int64), np.empty(voters, np.int64)
    changes = np.empty((voters, ENTRIES), np.float32)
    for voter in range(voters):
        flip = 0
        for pin in range(MAX_INPUTS):
            flip |= (board.pins[voter, pin] == node) << pin
        if flip:
            readers[count], flips[count] = voter, flip
            for entry in range(ENTRIES):
                changes[count, entry] = board.scale * (board.tables[voter, entry ^ flip] - board.tables[voter, entry])
            count += 1
    return readers[:count], flips, changes


@step
def _flip_losses(
    drawn: Drawn,
    standing: Standing,
    groups: np.ndarray,
    readers: np.ndarray,
    changes: np.ndarray,
    start: int,
    sums: np.ndarray,
    losses: np.ndarray,
) -> None:
    """What a flip adds to the loss of each sample of a chunk, to second order. `readers` are sorted by class."""
    change, mean, half = sums[0], sums[1], np.float32(0.5)
    for sample in range(len(losses)):
        change[sample] = mean[sample] = losses[sample] = 0
    for index, voter in enumerate(readers):
        entries, table, group = standing.entries[voter][start:], changes[index], np.int32(groups[voter])
        for sample in range(len(losses)):
            change[sample] += table[entries[sample]]
        if index + 1 == len(readers) or groups[readers[index + 1]] != group:
            probabilities, targets = standing.probabilities[group][start:], drawn.targets[group][start:]
            for sample in range(len(losses)):
                own, weighted = change[sample], probabilities[sample] * change[sample]
                losses[sample] += half * weighted * own - own * targets[sample]
                mean[sample] += weighted
                change[sample] = 0
    weights = drawn.weights[start:]
    for sample in range(len(losses)):
        losses[sample] = weights[sample] * (losses[sample] + mean[sample] - half * mean[sample] * mean[sample])


@kernel
def propose(
    drawn: Drawn,
    standing: Standing,
    board: Board,
    node: int,
    columns: np.ndarray,
    costs: InputCosts,
    terms: Terms,
    work: Scratch,
) -> None:
    """Step a hidden node. It changes the node alone: `apply` then brings the draw up to date."""
    samples = len(drawn.weights)
    readers, _, changes = _find_readers(board, node)
    losses, sums, typical = np.empty(samples, np.float32), np.empty((2, _CHUNK), np.float32), 1e-20
    for start in range(0, samples, _CHUNK):
        _flip_losses(drawn, standing, board.groups, readers, changes, start, sums, losses[start : start + _CHUNK])
    for sample in range(0, samples, _STRIDE):
        typical += abs(losses[sample]) * _STRIDE / samples

    # Samples that matter less than is typical are thinned out, and those that stay count as typical.
    places, entries, own = np.empty(samples, np.uint32), np.empty(samples, np.uint8), drawn.words[node >> 5]
    find_entries(drawn.words, board.hidden_pins[node], entries)
    least, kept = np.float32(typical), 0
    for sample in range(samples):
        places[kept] = sample
        kept += abs(losses[sample]) > least * uniform(work.state)
    for place in range(kept):
        sample = places[place]
        loss = np.copysign(max(abs(losses[sample]), least), losses[sample])
        losses[place], entries[place] = loss * (1 - 2 * np.int32(own[sample] >> (node & 31) & 1)), entries[sample]
    residuals = Residuals(places[:kept], entries[:kept], losses[:kept], np.zeros(kept, np.float32))
    rewire(drawn.words, columns, residuals, board.hidden_pins[node], board.hidden_tables[node], costs, terms, work)


@kernel
def apply(drawn: Drawn, standing: Standing, board: Board, node: int) -> None:
    """Bring the draw and the voters' entries up to date with a node that has changed. `refresh` does the rest."""
    samples = len(drawn.weights)
    readers, flips, changes = _find_readers(board, node)
    entries, own, table = np.empty(samples, np.uint8), drawn.words[node >> 5], board.hidden_tables[node]
    find_entries(drawn.words, board.hidden_pins[node], entries)
    for sample in range(samples):
        if (table[entries[sample]] > 0) != (own[sample] >> (node & 31) & 1):
            own[sample] ^= 1 << (node & 31)
            for index, voter in enumerate(readers):
                drawn.logits[board.groups[voter], sample] += changes[index, standing.entries[voter, sample]]
                standing.entries[voter, sample] ^= flips[index]
