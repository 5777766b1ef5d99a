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
_PATIENCE = 100, 20_000  # Repairs after which another method must look for a point, or a better one is unlikely.
_ROUND_OFF = 1e-12


class BlockSolver:
    def __init__(self, problem: Problem, parts: Decomposition, polisher: Polisher) -> None:
        self._problem, self._parts, self._polisher = problem, parts, polisher
        self._owner = problem.owner[parts.cells.coarse]
        edges = sum(len(parts.diagrams[k].child) for k in parts.diagram_of)
        self._sweep_work = 1.5 * edges + 12 * parts.is_priced.sum() + 200 * len(parts.diagram_of)
        self._is_priceable = abs(problem.on_variables) @ (problem.weight == 0) == 0
        self._is_priceable &= np.diff(problem.on_steps.indptr) == 0
        self._is_priceable[parts.linking] = False
        self._spaces: Spares[Struct] = Spares()

    def solve(self, sample: Samples, budget: Budget, most_work: float) -> Outcome:
        space = self._spaces.take(self._new_space)
        blocks, cells, linking = space.record, self._parts.cells, self._parts.linking
        blocks.target[:], blocks.low[:], blocks.high[:] = sample.target, sample.low[linking], sample.high[linking]
        np.maximum(cells.low, sample.lower[self._owner], out=blocks.cell_low)
        np.minimum(cells.high, sample.upper[self._owner], out=blocks.cell_high)
        blocks.x[:] = 0.0
        found, start, tried, limits = Outcome(), budget.work, set(), budget.limits
        shifted, rng = sample.target, np.random.default_rng(0)
        last_digits = _ROUND_OFF * math.sqrt(
            self._problem.weight @ np.clip(sample.target, sample.lower, sample.upper) ** 2
        )
        for count, (sweeps, *schedule) in enumerate(itertools.cycle(_REPAIRS), 1):
            steps, before = _LATER_ASCENT if count > 1 else _FIRST_ASCENT, clock.now()
            bound = ascend(space, steps, count == 1)
            blocks.target[:] = sample.target if count % 3 else shifted
            if count > _LEAST_REPAIRS and count % 5 < 3:
                blocks.target += rng.normal(size=len(shifted)) * self._usual_moves(found) * _SHAKES[count % 5]
            is_stuck = count > _LEAST_REPAIRS and count % 5 >= 3 and not is_within(found.cost, found.bound, _WIDE_GAP)
            barred = self._all_but_a_new_cell(blocks, found, rng) if is_stuck else np.zeros(0, int)
            highs, blocks.cell_high[barred] = blocks.cell_high[barred], -np.inf
            budget.work += (steps + 2 * repair(space, sweeps, *schedule)) * self._sweep_work + 10_000
            blocks.cell_high[barred] = highs
            blocks.target[:] = sample.target
            if (key := hash(blocks.cell.tobytes())) not in tried:
                tried.add(key)
                guess = np.clip(blocks.x, blocks.cell_low[blocks.cell], blocks.cell_high[blocks.cell])
                polished = self._polisher.solve(sample, cells.coarse[blocks.cell], guess, found.cost, budget)
                if polished.multipliers is not None:
                    blocks.multiplier[:] = polished.multipliers[linking]
                    blocks.target[:], constant = self._priced_targets(sample, polished.multipliers)
                    bound, shifted = max(bound, bound_at_multipliers(space) + constant), blocks.target.copy()
                    blocks.target[:] = sample.target
                found = found.merged(polished)
            is_met = math.sqrt(found.cost) - math.sqrt(max(bound, 0.0)) <= last_digits
            found = found.merged(Outcome(bound=found.cost if is_met else bound - _ROUND_OFF * abs(bound)))
            if budget.is_spent or budget.is_content(found.cost, found.bound) or count >= _PATIENCE[found.x is not None]:
                break
            is_good = budget.work - start > _GOOD_WORK and is_within(found.cost, found.bound, limits.good_gap)
            allowed = most_work * (1 if is_within(found.cost, found.bound, _WIDE_GAP) else _LONGER_IF_WIDE)
            is_tired = (budget.work - start > allowed and count >= _LEAST_REPAIRS) or count >= limits.nodes
            is_late = budget.seconds_left < clock.now() - before
            if found.x is not None and (is_good or is_tired or is_late):
                break
        self._spaces.give_back(space)
        return found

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

    def _priced_targets(self, sample: Samples, multipliers: np.ndarray) -> tuple[np.ndarray, float]:
        """Diagrams see only the ends of cells. Multipliers on their own rows shift the targets, and add a constant."""
        rows = np.flatnonzero(multipliers * self._is_priceable)
        own, weight = multipliers * self._is_priceable, self._problem.weight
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
        entries = sparse.csr_array(parts.slopes + 1j * parts.constants)
        own, num_rows = entry_rows(entries), len(parts.linking)
        own_weight = weight[self._owner[own]]
        gives = np.abs(entries.data) ** 2 / np.where(own_weight > 0, own_weight, np.median(weight[weight > 0]))
        usual_give = np.bincount(entries.indices, gives, num_rows) / np.bincount(entries.indices, None, num_rows).clip(
            1
        )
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
            newton_steps=1 + int((self._problem.low < self._problem.high)[parts.linking].any()),
            least_give=0.5 * np.where(usual_give > 0, usual_give, 1.0),
        )
        return Struct(blocks)
