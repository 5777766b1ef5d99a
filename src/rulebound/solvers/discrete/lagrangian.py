"""Near-optimal points with a proved bound, for blocks under a few linking rows, as in unit commitment."""

import itertools
import math

import numpy as np
from scipy import sparse

from rulebound._runtime import clock
from rulebound._runtime.structs import Struct
from rulebound._runtime.threads import Spares
from rulebound.solvers.discrete.budget import Budget, is_within
from rulebound.solvers.discrete.decomposition import Decomposition
from rulebound.solvers.discrete.polish import Polisher
from rulebound.solvers.discrete.problem import Outcome, Problem, Samples
from rulebound.solvers.discrete.sides import entry_rows
from rulebound.solvers.discrete.sweeps import Blocks, ascend, bound_at_multipliers, repair

_FIRST_ASCENT, _LATER_ASCENT = 30, 4  # Steps before the first repair, and between two.
# Sweeps, the first penalty, its growth, and the noise. They are tried in turn.
_REPAIRS = [(16, 0.3, 1.25, 0.0), (20, 3.0, 1.05, 1.0), (40, 1.0, 1.03, 0.5), (30, 20.0, 1.0, 1.0)]
_GOOD_WORK = 3.5e7  # After this, a gap that `Limits.good_gap` allows is not worth more work.
_WIDE_GAP, _LONGER_IF_WIDE = 0.1, 3  # Of the cost. A few large blocks leave such gaps, and need more repairs.
_SHAKES = 0.3, 1.0, 2.0  # In usual moves. A diagram may misjudge a choice, so later repairs aim a little off.
_LEAST_REPAIRS = 8
_MOST_WITHOUT_POINT = 100  # Repairs after which another method must look for a point,
_MOST_REPAIRS = 20_000  # and after which a better one is unlikely.
_ROUND_OFF = 1e-12  # Of a bound, and of the target's length.


class BlockSolver:
    """By turns it lifts the Lagrangian bound, repairs the blocks' choices of cells, and polishes any new choice."""

    def __init__(self, problem: Problem, parts: Decomposition, polisher: Polisher) -> None:
        self._problem, self._parts, self._polisher = problem, parts, polisher
        self._owner = problem.owner[parts.cells.coarse]
        edges = sum(len(parts.diagrams[k].child) for k in parts.diagram_of)
        self._sweep_work = 1.5 * edges + 12 * parts.is_priced.sum() + 200 * len(parts.diagram_of)
        # The blocks' own rows whose multipliers can be folded into the targets.
        self._is_dualisable = abs(problem.on_variables) @ (problem.weight == 0) == 0
        self._is_dualisable &= np.diff(problem.on_steps.indptr) == 0
        self._is_dualisable[parts.linking] = False
        self._spaces: Spares[Struct] = Spares()

    def solve(self, sample: Samples, budget: Budget, most_work: float) -> Outcome:
        """After `most_work`, or a few times that while the gap is wide, a point that is not proved will do."""
        space = self._spaces.take(self._new_space)
        blocks = space.record
        self._load(blocks, sample)
        found, start, tried, limits = Outcome(), budget.work, set(), budget.limits
        shifted, rng = sample.target, np.random.default_rng(0)
        boxed_target = np.clip(sample.target, sample.lower, sample.upper)
        last_digits = _ROUND_OFF * math.sqrt(self._problem.weight @ boxed_target**2)
        for count in itertools.count(1):
            steps, before = _LATER_ASCENT if count > 1 else _FIRST_ASCENT, clock.now()
            bound = ascend(space, steps, count == 1)
            blocks.target[:] = sample.target if count % 3 else shifted
            sweeps = self._repair(space, count, found, rng)
            blocks.target[:] = sample.target
            budget.work += (steps + 2 * sweeps) * self._sweep_work + 10_000

            choice = hash(blocks.cell.tobytes())
            if choice not in tried:
                tried.add(choice)
                guess = np.clip(blocks.x, blocks.cell_low[blocks.cell], blocks.cell_high[blocks.cell])
                cells = self._parts.cells.coarse[blocks.cell]
                polished = self._polisher.solve(sample, cells, guess, found.cost, budget)
                if polished.multipliers is not None:
                    shifted, constant = self._shifted_targets(sample, polished.multipliers)
                    blocks.multiplier[:], blocks.target[:] = polished.multipliers[self._parts.linking], shifted
                    bound = max(bound, bound_at_multipliers(space) + constant)
                    blocks.target[:] = sample.target
                found = found.merged(polished)
            is_met = math.sqrt(found.cost) - math.sqrt(max(bound, 0.0)) <= last_digits
            found = found.merged(Outcome(bound=found.cost if is_met else bound - _ROUND_OFF * abs(bound)))

            most_repairs = _MOST_WITHOUT_POINT if found.x is None else _MOST_REPAIRS
            if budget.is_spent or budget.is_content(found.cost, found.bound) or count >= most_repairs:
                break
            is_good = budget.work - start > _GOOD_WORK and is_within(found.cost, found.bound, limits.good_gap)
            allowed = most_work * (1 if is_within(found.cost, found.bound, _WIDE_GAP) else _LONGER_IF_WIDE)
            is_tired = (budget.work - start > allowed and count >= _LEAST_REPAIRS) or count >= limits.nodes
            is_late = budget.seconds_left < clock.now() - before
            if found.x is not None and (is_good or is_tired or is_late):
                break
        self._spaces.give_back(space)
        return found

    def _load(self, blocks: Blocks, sample: Samples) -> None:
        cells, linking = self._parts.cells, self._parts.linking
        blocks.target[:], blocks.low[:], blocks.high[:] = sample.target, sample.low[linking], sample.high[linking]
        np.maximum(cells.low, sample.lower[self._owner], out=blocks.cell_low)
        np.minimum(cells.high, sample.upper[self._owner], out=blocks.cell_high)
        blocks.x[:] = 0.0

    def _repair(self, space: Struct, count: int, found: Outcome, rng: np.random.Generator) -> int:
        """Repair number `count`, which returns its sweeps. Later ones shake the targets or force a move, by turns."""
        blocks, barred = space.record, np.zeros(0, int)
        if count > _LEAST_REPAIRS:
            turn = count % 5
            if turn < len(_SHAKES):
                blocks.target += rng.normal(size=len(blocks.target)) * self._usual_moves(found) * _SHAKES[turn]
            elif not is_within(found.cost, found.bound, _WIDE_GAP):
                barred = self._all_but_a_new_cell(blocks, found, rng)
        highs = blocks.cell_high[barred]
        blocks.cell_high[barred] = -np.inf
        sweeps = repair(space, *_REPAIRS[(count - 1) % len(_REPAIRS)])
        blocks.cell_high[barred] = highs
        return sweeps

    def _all_but_a_new_cell(self, blocks: Blocks, found: Outcome, rng: np.random.Generator) -> np.ndarray:
        """The cells to bar, so that one variable must move to a cell where the best point does not have it."""
        is_new = self._parts.is_priced & (blocks.cell_low <= blocks.cell_high)
        if found.x is not None:
            is_new &= (found.x[self._owner] < blocks.cell_low) | (found.x[self._owner] > blocks.cell_high)
        if not is_new.any():
            return np.zeros(0, int)
        cell = rng.choice(np.flatnonzero(is_new))
        own = np.flatnonzero(self._owner == self._owner[cell])
        return own[own != cell]

    def _usual_moves(self, found: Outcome) -> np.ndarray:
        """How far each variable is from its target, were the cost shared evenly."""
        weight, cost = self._problem.weight, found.cost if found.x is not None else max(found.bound, 0.0)
        return np.sqrt(2 * cost / np.count_nonzero(weight) / np.where(weight > 0, weight, np.inf))

    def _shifted_targets(self, sample: Samples, multipliers: np.ndarray) -> tuple[np.ndarray, float]:
        """Diagrams see only the ends of cells. Multipliers on their own rows shift the targets, and add a constant."""
        rows = np.flatnonzero(multipliers * self._is_dualisable)
        own, weight = multipliers * self._is_dualisable, self._problem.weight
        slopes, sides = own @ self._problem.on_variables, np.where(own[rows] > 0, sample.high[rows], sample.low[rows])
        moves = slopes / np.where(weight > 0, weight, 1.0)
        return sample.target - moves, float(slopes @ (sample.target - 0.5 * moves) - own[rows] @ sides)

    def _new_space(self) -> Struct:
        parts, size, count = self._parts, self._problem.size, len(self._owner)
        diagrams, weight = parts.diagrams, self._problem.weight
        edge_offsets, trail_offsets, node_offsets = (
            np.cumsum([0, *(len(getattr(diagram, name)) for diagram in diagrams)])
            for name in ("child", "trail", "first_edge")
        )
        entries = sparse.csr_array(parts.slopes + 1j * parts.constants)  # Complex, so that the two share one pattern.
        own, num_rows = entry_rows(entries), len(parts.linking)
        own_weight = weight[self._owner[own]]
        gives = np.abs(entries.data) ** 2 / np.where(own_weight > 0, own_weight, np.median(weight[weight > 0]))
        row_lengths = np.bincount(entries.indices, minlength=num_rows)
        usual_give = np.bincount(entries.indices, gives, num_rows) / row_lengths.clip(1)
        priced = np.flatnonzero(parts.is_priced)
        indices = {
            "first_node": node_offsets[parts.diagram_of],
            "root": np.diff(node_offsets)[parts.diagram_of] - 2,
            "first_cell": parts.first_cell,
            "first_edge": np.concatenate([own.first_edge + edge_offsets[k] for k, own in enumerate(diagrams)]),
            "child": np.concatenate([own.child for own in diagrams]),
            "edge_cell": np.concatenate([own.cell for own in diagrams]),
            "first_trail": np.concatenate(
                [[0], *(own.first_trail[1:] + trail_offsets[k] for k, own in enumerate(diagrams))]
            ),
            "trail": np.concatenate([own.trail for own in diagrams]),
            "first_priced": np.searchsorted(priced, parts.first_cell),
            "priced": priced,
            "variable": self._owner,
            "first_entry": entries.indptr,
            "entry_row": entries.indices,
            "cell": np.zeros(size),
            "order": np.zeros(len(parts.diagram_of)),
        }
        lengths = {"target": size, "x": size, "value": np.diff(node_offsets).max()}
        lengths |= dict.fromkeys(["cell_low", "cell_high", "cell_cost", "cell_x"], count)
        lengths |= dict.fromkeys(["low", "high", "give", "activity", "multiplier", "centre", "direction"], num_rows)
        lengths |= dict.fromkeys(["penalty", "softness"], num_rows)
        arrays = {name: values.astype(np.int32) for name, values in indices.items()}
        arrays |= {name: np.zeros(length) for name, length in lengths.items()}
        blocks = Blocks(
            **arrays,
            entry_slope=entries.data.real.copy(),
            entry_constant=entries.data.imag.copy(),
            weight=weight,
            newton_steps=2 if (self._problem.low < self._problem.high)[parts.linking].any() else 1,
            least_give=0.5 * np.where(usual_give > 0, usual_give, 1.0),
        )
        return Struct(blocks)
