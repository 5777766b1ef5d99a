"""One search, from nothing to a hard circuit within the budget.

Each round resizes the model, draws samples, steps half of the hidden nodes and then every voter. The tables harden as
the rounds go, and the draws grow: early noise keeps the wiring moving, and late precision settles it. Work is shared
among threads in fixed pieces, so that the result does not depend on their number.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rulebound._runtime.tasks import share_out
from rulebound.logic.fitting import hidden
from rulebound.logic.fitting.candidates import Candidates
from rulebound.logic.fitting.distortions import Distorter
from rulebound.logic.fitting.draw import BLOCK, Board, Drawn, SamplePool, draw
from rulebound.logic.fitting.model import VOTER_LUTS, LutModel
from rulebound.logic.fitting.rewire import InputCosts, Terms, make_scratch
from rulebound.logic.fitting.voters import Sweep, sweep_voters
from rulebound.logic.sizes import MAX_INPUTS

# When things happen, as shares of the rounds.
GROWN = 0.25  # The voters are all there.
_HIDDEN_FROM, _HIDDEN_GROWN, _HIDDEN_UNTIL = 0.1, 0.4, 0.7  # Hidden nodes are added, and then replaced if unread.
_FROZEN = 0.8  # Sizes and offsets are final.
_HARD = 0.9

_FIRST_SOFTNESS = 0.7
_SHRINKAGE, _HIDDEN_SHRINKAGE, _INERTIA = 1.5, 0.5, 0.3  # In samples' worth of loss. See `Terms`.
_HIDDEN_MARGIN = 0.12  # The LUTs that synthesis adds for each hidden node.
_ALLOTMENT = 0.6  # A class's voters grow with this power of the doubt about it.
_COLUMNS, _HIDDEN_COLUMNS = 3, 2  # Of 32 candidates each, for one step.
_NEAR = 0.7  # The share of a hidden node's columns that lie beside one of its inputs.
_SPARE_FREE, _SPARE_PAID = 1024, 256  # Unread bits in a round.
_NEW_VOTER_STEPS = 5
_LEAST_CHANCE, _SURE_ERROR, _SURE_CLASS_ERROR = 0.03, 0.1, 0.05  # See `draw`.
_RESCALINGS = np.geomspace(0.4, 4, 21, dtype=np.float32)
_MAX_PASSES = 32  # Over the training set in one draw.
_PIECES = 8  # Of a draw, and of hidden nodes that step at once.
_MAX_ENTRIES = 2**28  # Bytes of `Standing.entries`.
_THINNED_FROM = 8 * BLOCK  # In a larger draw, a sweep leaves out most samples that are not in doubt.
_TINY = 1e-9  # Keeps divisors and the arguments of logarithms above 0.


class FitTask(NamedTuple):
    """What stays the same in all searches of one fit."""

    candidates: Candidates
    image: tuple[int, ...]
    is_number: np.ndarray  # For each feature: whether its order means something.
    directions: np.ndarray  # For each feature: 1 or -1 if the circuit must be monotone in it, else 0.
    luts: int


@dataclasses.dataclass(frozen=True)
class FitRecipe:
    """What held-out data decides."""

    strength: int = 0  # Of the distortions.
    hidden_share: float = 0.0  # Of the LUTs.
    temperature: float = 0.5  # The votes for one logit, over the root of a class's voters.
    penalty: float = 0.1  # What a comparator's LUT must gain, as a share of the loss over the LUTs.
    is_taught: bool = False  # Whether it learns a teacher's probabilities, with votes of twice the weight.
    caution: float = 1.0  # Multiplies the shrinkage, and its root the inertia.


class Effort(NamedTuple):
    rounds: int
    samples: int  # Kept in the last draw. The first has a quarter of them.


def _each(function: Callable[[int], Any], count: int) -> list[Any]:
    results: dict[int, Any] = {}
    share_out(lambda _, index: results.update({index: function(index)}), count)
    return [results[index] for index in range(count)]


def _empty_draw(columns: int, classes: int, samples: int) -> Drawn:
    logits, targets = np.zeros((2, classes, samples), np.float32)
    return Drawn(np.zeros((columns, samples), np.uint32), logits, targets, np.zeros(samples, np.float32))


def _joined(parts: Sequence[Drawn], counts: Sequence[int]) -> Drawn:
    """Padded to whole vectors with samples of weight 0."""
    ends = np.cumsum(counts)
    whole = _empty_draw(len(parts[0].words), len(parts[0].logits), (ends[-1] // 16 + 1) * 16)
    for part, count, end in zip(parts, counts, ends, strict=True):
        for target, source in zip(whole, part, strict=True):
            target[..., end - count : end] = source[..., :count]
    return whole


def _probabilities(drawn: Drawn) -> np.ndarray:
    probabilities = np.empty_like(drawn.logits)
    hidden.refresh(drawn.logits, probabilities)
    return probabilities


def _losses(drawn: Drawn, probabilities: np.ndarray) -> np.ndarray:
    return -drawn.weights * np.log((probabilities * drawn.targets).sum(0) + _TINY)


class LutSearch:
    def __init__(self, task: FitTask, pool: SamplePool, recipe: FitRecipe, effort: Effort, seed: int) -> None:
        self.task, self.pool, self.recipe, self.effort = task, pool, recipe, effort
        self._rng, classes = np.random.default_rng(seed), len(pool.targets)
        self._voting = np.arange(1 if classes == 2 else 0, classes)  # Of two classes, one's count is a constant.
        voters = task.luts * (1 - recipe.hidden_share) / (VOTER_LUTS + 0.4) / len(self._voting)
        spread = min(math.sqrt(voters), max(voters / 4, 0.5))  # A handful of voters must each be sure.
        self.model = LutModel(task.candidates, classes, (2 if recipe.is_taught else 1) / (recipe.temperature * spread))
        self._distorter = Distorter(task.candidates, task.image, task.is_number, recipe.strength, self._rng)
        self._bit_directions = task.directions[task.candidates.features].astype(np.float32)
        self._wave = max(classes // 6 * 2, 1)  # Classes that step at once. More would overshoot together.
        self._scratch = [make_scratch(self._seed()) for _ in range(max(_PIECES, self._wave))]
        self._inertia = _INERTIA * math.sqrt(recipe.caution)
        self._doubts, self._is_frozen = np.ones(classes), False

    def _seed(self) -> int:
        return int(self._rng.integers(2**62))

    def step(self, progress: float, samples: int) -> None:
        """One round, at a share `progress` of the way. The last must be at 1."""
        model = self.model
        if not self._is_frozen:
            self._resize(progress)
        board, signals = model.board(self._spare_bits())
        drawn = self._draw(board, -(-len(signals) // 32), samples)
        probabilities = _probabilities(drawn)
        self._doubts = (probabilities * (1 - probabilities) * drawn.weights).sum(1, dtype=np.float64) + _TINY
        costs = self._input_costs(board, signals, _losses(drawn, probabilities).sum(dtype=np.float64))
        if len(model.hidden_pins):
            self._step_hidden(drawn, board, costs)
        self._step_voters(drawn, board, costs, progress)
        model.read_back(board, signals)

    def held_out_losses(self, pool: SamplePool) -> np.ndarray:
        """Each sample's, times its weight, with the logits scaled as suits them best: their scale changes no class."""
        board, starts = self.model.board(np.empty(0, np.int64))[0], np.arange(0, len(pool.weights), BLOCK)
        unchanged = Distorter(self.task.candidates, (), self.task.is_number, 0, self._rng)(starts, self._rng)
        drawn = _empty_draw(0, len(pool.targets), len(pool.weights))
        count = draw(pool, unchanged, board, 1.0, 1.0, 0, drawn)[0]
        scaled = (drawn._replace(logits=drawn.logits * factor) for factor in _RESCALINGS)
        return min((_losses(one, _probabilities(one))[:count] for one in scaled), key=np.sum)

    def _resize(self, progress: float) -> None:
        """Add or drop hidden nodes and voters, to use the share of the budget that is due by now."""
        model, luts = self.model, self.task.luts
        luts -= int(_HIDDEN_MARGIN * self.recipe.hidden_share * luts)
        hidden_nodes = int(self.recipe.hidden_share * luts)
        grown = np.clip((progress - _HIDDEN_FROM) / (_HIDDEN_GROWN - _HIDDEN_FROM), 0, 1)
        lacking = int(hidden_nodes * grown) - len(model.hidden_pins)
        if lacking > 0 and progress < _HIDDEN_UNTIL:
            model.add_hidden(lacking, self._bit_directions == 0, self._rng)
        self._is_frozen = progress >= _FROZEN and len(model.pins) > 0
        if self._is_frozen:
            model.round_offsets()
        reserved = max(hidden_nodes - len(model.hidden_pins), 0) if progress < _HIDDEN_GROWN else 0
        allowed = (luts - reserved) * min(0.2 + 0.8 * progress / GROWN, 1)
        each = VOTER_LUTS + model.comparator_luts() / max(len(model.pins), 1)
        spare, least = int((allowed - model.luts()) / each), len(self._voting)
        count = max(spare, least - len(model.pins))
        if count > 0 and not self._is_frozen:
            model.add_voters(self._allot(count), self._rng)
        elif spare < 0:
            model.drop_voters(min(-spare, max(len(model.pins) - least, 0)))
        while self._is_frozen and model.luts() > luts and len(model.pins) > 1:
            model.drop_voters(1)
            model.round_offsets()

    def _allot(self, count: int) -> np.ndarray:
        """The classes of new voters, by D'Hondt's method. A class without any comes first."""
        sizes, claims = self.model.sizes[self._voting], self._doubts[self._voting] ** _ALLOTMENT
        quotients = claims[:, None] / (sizes[:, None] + np.arange(count) + _TINY)
        return self._voting[np.argsort(-quotients, axis=None, kind="stable")[:count] // count]

    def _spare_bits(self) -> np.ndarray:
        is_free = self.task.candidates.luts == 0
        kinds = (is_free, _SPARE_FREE), (~is_free, 0 if self._is_frozen else _SPARE_PAID)
        return np.concatenate([self._rng.permutation(np.flatnonzero(kind))[:count] for kind, count in kinds])

    def _draw(self, board: Board, columns: int, samples: int) -> Drawn:
        """About `samples` distorted samples, whose weights add up to those of the training set."""
        pool, blocks = self.pool, len(self.pool.weights) // BLOCK
        if len(board.hidden_pins):
            samples = min(samples, _MAX_ENTRIES // max(len(board.pins), 1))
        passes = _MAX_PASSES if self._distorter.changes_samples else 1
        starts = BLOCK * np.concatenate([self._rng.permutation(blocks) for _ in range(passes)])
        pieces = np.array_split(starts, min(_PIECES, len(starts)))
        room = min(samples // len(pieces) + BLOCK, len(pieces[0]) * BLOCK)
        least_chance = 1.0 if len(starts) * BLOCK <= samples else _LEAST_CHANCE
        jobs = [(self._distorter(piece, self._rng), self._seed()) for piece in pieces]
        parts = [_empty_draw(columns, len(pool.targets), room) for _ in pieces]

        def draw_piece(piece: int) -> tuple[int, float]:
            distortions, seed = jobs[piece]
            return draw(pool, distortions, board, least_chance, _SURE_ERROR, seed, parts[piece])

        counts, seen = zip(*_each(draw_piece, len(jobs)), strict=True)
        drawn = _joined(parts, counts)
        drawn.weights[:] *= pool.weights.sum() / max(sum(seen), _TINY)
        return drawn

    def _input_costs(self, board: Board, signals: np.ndarray, loss: float) -> InputCosts:
        slots = -(-len(signals) // 32) * 32
        hidden_nodes, first = len(self.model.hidden_pins), len(board.hidden_pins)  # The board's are padded.
        costs = InputCosts(np.full(slots, np.inf), self._readers(board, slots), np.zeros(slots, np.float32))
        costs.penalties[:hidden_nodes] = 0
        luts = 0 if self._is_frozen else self.task.candidates.luts[signals[first:]]  # By then, all are paid for.
        costs.penalties[first : len(signals)] = luts * self.recipe.penalty * loss / self.task.luts
        costs.directions[first : len(signals)] = self._bit_directions[signals[first:]]
        return costs

    def _readers(self, board: Board, slots: int) -> np.ndarray:
        return np.bincount(np.append(board.pins, board.hidden_pins[: len(self.model.hidden_pins)]), minlength=slots)

    def _hidden_columns(self, board: Board, nodes: np.ndarray, stop: int) -> np.ndarray:
        """Where each node looks for a new input: columns of input bits, mostly beside one that it reads already."""
        rng, shape, first = self._rng, (len(nodes), _HIDDEN_COLUMNS), len(board.hidden_pins) // 32
        read = board.hidden_pins[nodes[:, None], rng.integers(MAX_INPUTS, size=shape)] // 32
        near = np.clip(read + rng.integers(-1, 2, shape), first, stop - 1)
        return np.where(rng.random(shape) < _NEAR, near, rng.integers(first, stop, shape))

    def _step_hidden(self, drawn: Drawn, board: Board, costs: InputCosts) -> None:
        standing = hidden.Standing(np.empty((len(board.pins), len(drawn.weights)), np.uint8), _probabilities(drawn))
        pins, entries = np.array_split(board.pins, _PIECES), np.array_split(standing.entries, _PIECES)
        _each(lambda at: hidden.find_all_entries(drawn.words, pins[at], entries[at]), _PIECES)
        count = len(self.model.hidden_pins)
        nodes = self._rng.permutation(count)[: -(-count // 2)]
        columns = self._hidden_columns(board, nodes, len(drawn.words))
        # A hidden node reads no constrained bit, so that the voters' tables alone decide monotonicity.
        costs = costs._replace(penalties=np.where(costs.directions == 0, costs.penalties, np.inf))
        terms = Terms(
            softness=0.0, shrinkage=_HIDDEN_SHRINKAGE * self.recipe.caution**0.7, inertia=self._inertia, is_hard=True
        )

        def propose(place: int) -> None:
            own = costs._replace(readers=costs.readers.copy())
            hidden.propose(
                drawn, standing, board, nodes[start + place], columns[start + place], own, terms, self._scratch[place]
            )

        for start in range(0, len(nodes), _PIECES):
            wave = nodes[start : start + _PIECES]
            _each(propose, len(wave))
            for node in wave:
                hidden.apply(drawn, standing, board, node)
            hidden.refresh(drawn.logits, standing.probabilities)
            costs.readers[:] = self._readers(board, len(costs.readers))

    def _sweep(self, group: int, board: Board, columns: int, is_thinned: bool) -> Sweep:
        model = self.model
        nodes = np.flatnonzero(model.groups == group)
        new = nodes[np.isnan(model.usefulness[nodes])]
        nodes = np.append(self._rng.permutation(nodes), new.repeat(_NEW_VOTER_STEPS - 1))
        chosen = self._rng.integers(columns, size=(len(nodes), min(_COLUMNS, columns)))
        if len(board.hidden_pins):
            chosen[:, 0] = self._rng.integers(len(board.hidden_pins) // 32, size=len(nodes))
        return Sweep(
            group=group,
            nodes=nodes,
            columns=chosen,
            least_chance=_LEAST_CHANCE if is_thinned else 1.0,
            sure_error=_SURE_CLASS_ERROR,
            moves_offset=not self._is_frozen,
            usefulness=model.usefulness,
            means=model.means,
        )

    def _step_voters(self, drawn: Drawn, board: Board, costs: InputCosts, progress: float) -> None:
        terms = Terms(
            softness=_FIRST_SOFTNESS * max(1 - progress / _HARD, 0.0),
            shrinkage=_SHRINKAGE * self.recipe.caution * board.scale**2,
            inertia=self._inertia,
            is_hard=progress >= _HARD,
        )
        groups = self._rng.permutation(self._voting).tolist()
        sweeps = [self._sweep(group, board, len(drawn.words), len(drawn.weights) > _THINNED_FROM) for group in groups]

        def sweep(place: int) -> None:
            own = costs._replace(readers=costs.readers.copy())
            sweep_voters(drawn, probabilities, board, sweeps[start + place], own, terms, self._scratch[place])

        for start in range(0, len(sweeps), self._wave):
            probabilities = _probabilities(drawn)
            _each(sweep, min(self._wave, len(sweeps) - start))
            costs.readers[:] = self._readers(board, len(costs.readers))
