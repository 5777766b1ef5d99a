"""What the samples of a tightly coupled model share: its solvers, its costs in their terms, and its check."""

import dataclasses
import functools
import math

import numpy as np

from rulebound.programs.margins import DOUBLE_ROUNDING, SINGLE_ROUNDING
from rulebound.programs.status import UNKNOWN
from rulebound.programs.table import BELOW
from rulebound.projection.audit import Audit
from rulebound.projection.batches import ProjectionBatch, round_between, settle
from rulebound.projection.costs import LinearCost
from rulebound.projection.general import ProgramRoute
from rulebound.projection.limits import counted_search
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import LEAST_SECONDS, Options
from rulebound.projection.recovery import CheckedSearch
from rulebound.solvers.discrete.budget import Limits
from rulebound.solvers.discrete.encoding import Variables, fixed_at, shaping_slots
from rulebound.solvers.discrete.problem import Samples
from rulebound.solvers.discrete.rule_rows import Unsuitable
from rulebound.solvers.discrete.solver import DiscreteSolver
from rulebound.solvers.search.solver import Projections

SEARCHABLE = 100  # Outputs. The search often proves a model this small, whatever its rules are.
_DEFAULT_WORK = 5e9
_GOOD_GAP = 0.01  # By default, a model too large to be proved optimal stops early within this.
_CLOSING = 0.02  # The share of `max_seconds` that is kept for checking the answer.
_GENERAL_SHARE = 0.5  # The general route keeps its own clock, and starts after the discrete solvers.
_SECONDS_A_WORK = 1e-9  # It counts no work, so the limit on that becomes one on time.
_CACHED_SOLVERS = 8


class Tools:
    """A cost is half the squared distance, the L1 distance, or `objective`. What is reported is never a square.

    In the answers, a face is the proved bound on what is reported, or NaN.
    """

    def __init__(self, model: NumericModel, options: Options, objective: LinearCost | None) -> None:
        self.model, self.options, self.objective, units = model, options, objective, model.units
        self.is_l1, self.is_strict = options.norm == "l1", BELOW in model.table.sense
        self._is_squared, self._rules = objective is None and not self.is_l1, model.everything
        self.is_measured = (np.arange(model.num_columns) < model.num_outputs) & (objective is None)
        has_slope = np.zeros(model.num_columns, bool) if objective is None else objective.has_slope
        weight = self.is_measured / (units.scale if self.is_l1 else units.scale**2)
        self._variables = Variables(weight, has_slope, units.integer, units.size, units.scale)
        self.slots = shaping_slots(model.table, self._rules)
        self._solvers: dict[tuple[bool, bytes], DiscreteSolver | None] = {}
        is_default = options.has_default_limits
        self.limits = Limits(
            nodes=options.max_nodes or math.inf,
            work=_DEFAULT_WORK if is_default else math.inf,
            seconds=(1 - _CLOSING) * (options.max_seconds or math.inf),
            gap=self.share_for(options.max_gap or 0.0),
            good_gap=self.share_for(_GOOD_GAP) if is_default and options.max_gap is None else 0.0,
        )

    @functools.cached_property
    def audit(self) -> Audit:
        return Audit(self.model)

    @functools.cached_property
    def search(self) -> CheckedSearch:
        return counted_search(self.model, self.options, self.audit)

    @functools.cached_property
    def general(self) -> ProgramRoute:
        seconds = min(self.limits.seconds, _SECONDS_A_WORK * self.limits.work)
        max_seconds = max(_GENERAL_SHARE * seconds, LEAST_SECONDS) if seconds < math.inf else None
        return ProgramRoute(self.model, dataclasses.replace(self.options, max_seconds=max_seconds))

    def solver_for(self, features: np.ndarray, is_single: bool) -> DiscreteSolver | None:
        """Parameters in a coefficient, or in a rule's side, decide the cells. Each set of them has its own solver."""
        values = self.model.table.at(features)[self.slots] if len(self.slots) else features[:0]
        has_wide_margins = is_single and self.is_strict
        key, solvers = (has_wide_margins, values.tobytes()), self._solvers  # Threads replace the dict, never change it.
        if key not in solvers:
            table = fixed_at(self.model.table, self.slots, values)
            rounding = SINGLE_ROUNDING if has_wide_margins else DOUBLE_ROUNDING
            try:
                solver = DiscreteSolver(table, self._rules, self._variables, is_l1=self.is_l1, rounding=rounding)
            except Unsuitable:
                solver = None
            solvers = self._solvers = dict([*solvers.items(), (key, solver)][-_CACHED_SOLVERS:])
        return solvers[key]

    def is_searchable(self, solver: DiscreteSolver | None) -> bool:
        """Whether the search stands a chance of proving what the discrete solvers cannot, or of being quicker."""
        if solver is None or not self.model.is_plain:
            return self.model.is_plain
        if solver.problem.has_big_ms or not solver.problem.is_linked.any():
            return solver.problem.has_big_ms and (solver.blocks is None or self.model.num_outputs <= SEARCHABLE)
        return self.model.num_outputs <= SEARCHABLE or not (solver.is_linear or solver.has_long_blocks)

    def is_provable(self, solver: DiscreteSolver | None) -> bool:
        """Whether the general route stands that chance, on a model with variables."""
        is_small = not self.model.is_plain and self.model.num_outputs <= SEARCHABLE
        return is_small and solver is not None and not solver.is_linear

    def samples(self, solver: DiscreteSolver, batch: ProjectionBatch, noise: np.ndarray | None = None) -> Samples:
        nothing = batch.predictions[:, :0]
        if self.objective is None:
            targets, slopes, constants = batch.predictions, nothing, np.zeros(len(batch.predictions))
        else:
            targets = nothing
            slopes, constants = self.objective.at(batch.features)
        return solver.encoding.samples(targets, slopes, constants, batch.features, noise)

    def no_answers(self, batch: ProjectionBatch) -> Projections:
        points = np.full((len(batch.predictions), self.model.num_columns), np.nan)
        rounded = points.astype(np.float32) if batch.is_single else np.empty((len(points), 0), np.float32)
        statuses = np.full(len(points), UNKNOWN, np.int8)
        return Projections(points=points, rounded=rounded, faces=points[:, :1].copy(), statuses=statuses)

    def checked(
        self,
        solver: DiscreteSolver,
        batch: ProjectionBatch,
        samples: Samples,
        x: np.ndarray,
        cells: np.ndarray,
        statuses: np.ndarray,
    ) -> Projections:
        """A solver's points as answers. Those that fail the check are `UNKNOWN`."""
        points, problem, restore = solver.encoding.restore(x), solver.problem, solver.encoding.restore
        rounded = np.empty((len(x), 0), np.float32)
        if batch.is_single:
            low = restore(np.maximum(problem.cell_low[cells], samples.lower))
            rounded = round_between(points, low, restore(np.minimum(problem.cell_high[cells], samples.upper)))
        found = Projections(points, rounded, np.full((len(x), 1), np.nan), statuses.astype(np.int8))
        if self.audit.mark(found, batch.features, batch.precision):
            settle(found)
        return found

    def reached(self, points: np.ndarray, predictions: np.ndarray, features: np.ndarray) -> np.ndarray:
        """`[B]`, the distances or objectives of points."""
        if self.objective is not None:
            slopes, constants = self.objective.at(features)
            return (slopes * points).sum(axis=1) + constants
        return self.model.distance(points, predictions, self.options.norm)

    def share_for(self, gap: float) -> float:
        """A gap in what is reported, as a share of the cost."""
        return gap * (2 - gap) if self._is_squared else gap

    def as_reported(self, cost: float) -> float:
        if self.objective is not None:
            return cost
        return math.sqrt(2 * max(cost, 0.0)) if self._is_squared else max(cost, 0.0)
