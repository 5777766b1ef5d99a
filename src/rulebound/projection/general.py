"""Any model, lowered to a `Program` and given to whichever solver suits it."""

import functools
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.formulas import AtLeast
from rulebound.modeling.precision import DOUBLE, UNIFORM
from rulebound.programs.status import INFEASIBLE, INVALID_INPUT, LOCAL, OPTIMAL, UNBOUNDED, UNKNOWN, has_point
from rulebound.projection.acceptance import NEAR, Acceptance
from rulebound.projection.batches import ProjectionBatch, replace_samples
from rulebound.projection.chains import needs_branching, new_chain
from rulebound.projection.direct import Direct
from rulebound.projection.face_layout import OWN_UNITS, FaceLayout
from rulebound.projection.in_turn import InTurn
from rulebound.projection.magnitudes import Group, Magnitudes
from rulebound.projection.numeric import NumericModel, compile_model
from rulebound.projection.options import REGULARISERS, Options
from rulebound.projection.routes import Route
from rulebound.solvers.search.solver import Projections

if TYPE_CHECKING:
    from rulebound.projection.lowered import Lowered
    from rulebound.projection.masks import Masks

_CACHED_CHAINS = 16
_MOST_BARRIER_ENTRIES = 20_000  # Past this, differentiating a program takes many seconds.


def general_route(model: NumericModel, options: Options) -> Route | None:
    if model.is_plain:
        return None
    is_hull = options.formulation != "exact" and (model.rules or model.units.integer.any())
    if is_hull or any(getattr(options, name) for name in REGULARISERS):
        raise ModelError(
            "hulls are for linear rules on the outputs alone. With variables, soft or nonlinear constraints or an "
            f'objective, use formulation="exact", not "{options.formulation}"'
        )
    if options.norm == "l1" and model.statement.objective is not None:
        raise ModelError('norm="l1" says how the distance is measured, and would be ignored by an objective')
    route = ProgramRoute(model, options)
    if model.statement.cones and len(route.lowered.program.rows) + route.lowered.width <= _MOST_BARRIER_ENTRIES:
        return InTurn(ProgramRoute(model, options, by_barrier=True), route)
    return route


class ProgramRoute:
    """A `Route` for any model.

    `by_barrier` gives exponential and power cones to the barrier method alone, which is quick away from their edges.
    """

    face_dtype = np.float64

    def __init__(self, model: NumericModel, options: Options, by_barrier: bool = False) -> None:
        from rulebound.projection.lowered import Lowered

        self.model, self.options, self._by_barrier = model, options, by_barrier
        self.lowered = lowered = Lowered(model, options.norm, by_barrier=by_barrier)
        self._acceptance, self._faces = Acceptance(lowered), FaceLayout(lowered)
        self.face_shape, self._branches = self._faces.shape, needs_branching(lowered.program)
        scales = model.units.scale[: lowered.num_inputs - lowered.num_given]
        self._magnitudes = Magnitudes(model.parameters.sizes, scales)
        self._directs: weakref.WeakKeyDictionary[Any, Direct] = weakref.WeakKeyDictionary()
        self._chains: dict[tuple[bool, bytes], Any] = {}

    def solve(
        self, predictions: np.ndarray, features: np.ndarray, precision: np.ndarray, is_single: bool
    ) -> tuple[Projections, bool]:
        batch = ProjectionBatch(predictions, features, precision, is_single)
        theta = self._lowered(is_single).theta(predictions, features, precision)
        is_wanted = self.lowered.is_semidefinite(theta, precision)
        groups = self._magnitudes.group(theta, is_wanted)
        if not any(any(levels) for levels, _ in groups):
            found = self._solve_groups(batch, theta, groups)
        else:
            capped, ends = self._masks.cap(theta)
            is_valid = np.zeros(len(theta), bool)
            for _, samples in groups:
                is_valid[slice(None) if samples is None else samples] = True
            found = self._solve_groups(batch, capped, self._magnitudes.group(capped, is_valid))
            if len(paid := np.flatnonzero(is_valid & ~self._masks.hold(ends, found.points))):
                other = self._solve_groups(batch.some(paid), theta[paid], self._magnitudes.group(theta[paid], None))
                replace_samples(found, paid, other)
        return found, not np.count_nonzero(found.statuses)

    def pull_back(
        self,
        predictions: np.ndarray,
        features: np.ndarray,
        found: Projections,
        gradients: np.ndarray,
        to_features: bool,
        is_objective: bool = False,
    ) -> tuple[np.ndarray, np.ndarray]:
        """With `is_objective`, `gradients` are the slopes of what is minimised."""
        is_solved = has_point(found.statuses)
        if not is_solved.any():
            return np.zeros(predictions.shape), np.zeros(features.shape)
        batch = self._faces.batch(predictions, features, found.faces[is_solved.argmax()])
        lowered = self._lowered(batch.is_single)
        theta = lowered.theta(*batch[:3])
        (capped, groups), faces = self._as_solved(theta, found), self._without_empty_rows(theta, found.faces)
        if len(groups) == 1 and groups[0][1] is None:
            pulled = self._pull_back(batch, capped, groups[0][0], faces, gradients, is_objective)
            return lowered.pull_back(theta, pulled)
        pulled = np.zeros(theta.shape)
        for levels, own in groups:
            assert own is not None
            pulled[own] = self._pull_back(
                batch.some(own), capped[own], levels, faces[own], gradients[own], is_objective
            )
        return lowered.pull_back(np.where(is_solved[:, None], theta, 0.0), pulled)

    def pull_back_objective(
        self, predictions: np.ndarray, features: np.ndarray, found: Projections
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradients of the objective in the predictions and the features, for samples that have points."""
        batch = self._faces.batch(predictions, features, found.faces[0])
        lowered, sign = self._lowered(batch.is_single), -1.0 if self.model.statement.maximizes else 1.0
        theta = lowered.theta(*batch[:3])
        to_x, to_theta = lowered.cost_slopes(theta, found.faces)
        to_predictions, to_features = lowered.pull_back(theta, to_theta)
        if len(loose := np.flatnonzero(lowered.has_loose_columns(theta))):
            to_x[loose] = 0.0
            written = self.model.objective_slopes(found.points[loose], *batch.some(loose)[:2], self.options.norm)
            to_x[loose, : self.model.num_columns], to_predictions[loose], to_features[loose] = (
                sign * own for own in written
            )
        through = self.pull_back(predictions, features, found, to_x, to_features=True, is_objective=True)
        return sign * (to_predictions + through[0]), sign * (to_features + through[1])

    def duals(self, name: str, predictions: np.ndarray, features: np.ndarray, found: Projections) -> np.ndarray:
        """`[B, *shape]`, for the constraint of that name."""
        theta = self.lowered.theta(predictions, features, UNIFORM[DOUBLE])
        faces = self._without_empty_rows(theta, found.faces)
        return self.lowered.duals(name, theta, faces[:, self._faces.duals])

    def pull_back_duals(
        self, name: str, batch: ProjectionBatch, found: Projections, gradients: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `pull_back`, from a gradient `[B, rows]` in a constraint's duals. The model must have no choices."""
        is_solved = has_point(found.statuses)
        batch = self._faces.batch(batch.predictions, batch.features, found.faces[is_solved.argmax()])
        lowered = self._lowered(batch.is_single)
        theta = np.where(is_solved[:, None], lowered.theta(*batch[:3]), 0.0)
        faces, pulled = self._without_empty_rows(theta, found.faces), np.zeros(theta.shape)
        capped, groups = self._as_solved(theta, found)
        for levels, samples in groups:
            own, chain = np.arange(len(theta)) if samples is None else samples, self._chain(levels, batch.is_single)
            seed, pulled[own] = lowered.pull_back_duals(name, theta[own], faces[own, self._faces.duals], gradients[own])
            pulled[own] += self._through(chain.pull_back_duals, chain, batch.some(own), capped[own], faces[own], seed)
        return lowered.pull_back(theta, pulled)

    def _without_empty_rows(self, theta: np.ndarray, faces: np.ndarray) -> np.ndarray:
        """Any dual suits a row that reads `0 <= 0`, and an interior-point method leaves it one. Only zero is of use."""
        if self._branches or (is_empty := self.lowered.empty_rows(theta)) is None:
            return faces
        faces = faces.copy()
        faces[:, self._faces.duals][is_empty] = 0.0
        return faces

    def lower_bounds(self, predictions: np.ndarray, features: np.ndarray, found: Projections) -> np.ndarray:
        """`[B]`, on the distance, or on what is minimised in its place."""
        written, bounds = self.model.statement, np.where(found.statuses == INFEASIBLE, np.inf, -np.inf)
        if not self._branches or (written.objective is None and written.soft):
            return bounds
        least = self._costs(found.points, predictions, features) - found.faces[:, self._faces.outputs.stop - 1]
        if written.objective is None and self.options.norm == "l2":
            least = np.sqrt(2 * np.maximum(least, 0.0))
        return np.where(has_point(found.statuses), least, bounds)

    def _chain(self, levels: bytes, is_single: bool) -> Any:
        """A `Chain`, or a `Branching`."""
        key = is_single and self._acceptance.is_strict, levels
        if (chain := self._chains.get(key)) is None:
            chain = new_chain(self._lowered(is_single), self.options, self._magnitudes.typical(levels))
            if not self._branches and chain.first.name == "convex":
                near = NEAR * self.model.units.scale[: self.model.num_outputs]
                self._directs[chain] = Direct(chain.first, self.model.lower, self.model.upper, near)
            self._chains = dict([*self._chains.items(), (key, chain)][-_CACHED_CHAINS:])
        return chain

    def _lowered(self, is_single: bool) -> "Lowered":
        return self._lowered_for_float32 if is_single and self._acceptance.is_strict else self.lowered

    @functools.cached_property
    def _lowered_for_float32(self) -> "Lowered":
        return type(self.lowered)(self.model, self.options.norm, is_single=True, by_barrier=self._by_barrier)

    def _run(self, batch: ProjectionBatch, theta: np.ndarray, chain: Any) -> Any:
        def rounding(sample: int) -> Any:
            from rulebound.solvers.rescaling import Rounding

            shares = self._lowered(batch.is_single).rounding(theta[sample], batch.noise())
            return Rounding(shares, np.zeros(len(shares))) if shares.any() else None

        def whole_cost(sample: int, x: np.ndarray) -> float:
            return self._costs(x[None, : self.model.num_columns], *batch.some(np.array([sample]))[:2])[0]

        check = functools.partial(self._acceptance.tidy_and_check, batch)
        if self._branches:
            return chain.solve(theta, check, rounding, whole_cost)
        return chain.solve(theta, check, rounding=rounding)

    def _costs(self, points: np.ndarray, predictions: np.ndarray, features: np.ndarray) -> np.ndarray:
        """What is minimised."""
        values = self.model.objective(points, predictions, features, self.options.norm)
        return -values if self.model.statement.maximizes else values

    def _solve_groups(self, batch: ProjectionBatch, theta: np.ndarray, groups: list[Group]) -> Projections:
        found = None
        for levels, samples in groups:
            if samples is None:
                return self._solve(batch, theta, levels)
            found = found or self._unsolved(len(theta), batch.is_single)
            other = self._solve(batch.some(samples), theta[samples], levels)
            replace_samples(found, samples, other)
        return found or self._unsolved(len(theta), batch.is_single)

    def _as_solved(self, theta: np.ndarray, found: Projections) -> tuple[np.ndarray, list[Group]]:
        """θ with the masks that were not paid cut down, and its groups of samples that have points."""
        is_solved = has_point(found.statuses)
        groups = self._magnitudes.group(theta, is_solved)
        if not any(any(levels) for levels, _ in groups):
            return theta, groups
        capped, ends = self._masks.cap(theta)
        theta = np.where(self._masks.hold(ends, found.points)[:, None], capped, theta)
        return theta, self._magnitudes.group(theta, is_solved)

    @functools.cached_property
    def _masks(self) -> "Masks":
        from rulebound.projection.masks import Masks

        return Masks(self.lowered, self.options.norm)

    def _solve(self, batch: ProjectionBatch, theta: np.ndarray, levels: bytes) -> Projections:
        """A convex program goes straight to its solver, and only what that leaves open goes down the chain."""
        chain, thresholds = self._chain(levels, batch.is_single), self._acceptance.thresholds
        if (direct := self._directs.get(chain)) is None:
            return self._solve_by_chain(batch, theta, chain)
        count, features, width = len(theta), batch.features, len(self.model.lower)
        points, statuses = np.empty((count, width)), np.empty(count, np.int8)
        rounded = np.empty((count, width if batch.is_single else 0), np.float32)
        found = Projections(points, rounded, np.empty((count, *self.face_shape)), statuses)
        moves, verdicts, is_near = direct.solve(theta, batch.predictions, found)
        if batch.is_single and thresholds:
            thresholds.snap(points, features)
            rounded[:] = thresholds.rounded(points + moves[:, :width], features)
        passes = self._acceptance.passes(batch, points, rounded)
        if self.lowered.has_curved_breaches:
            passes &= self.lowered.pays_for(found.faces, features)
        is_open = np.count_nonzero(passes) < count or np.count_nonzero(statuses)
        if is_open:
            statuses[~passes] = UNKNOWN
        self._faces.sign(batch, found.faces)
        if is_near:
            kept = self._acceptance.keep_obedient(batch, points, statuses)
            if len(kept) and batch.is_single:
                rounded[kept] = thresholds.rounded(points[kept], features[kept])
        if is_open:
            self._settle(batch, theta, chain, found, is_stuck=verdicts == UNKNOWN)
        return found

    def _settle(
        self, batch: ProjectionBatch, theta: np.ndarray, chain: Any, found: Projections, is_stuck: np.ndarray
    ) -> None:
        """Finish the UNKNOWN samples. One on which the solver `is_stuck` most often has a certificate of no point."""
        if len(stuck := np.flatnonzero(is_stuck & (found.statuses == UNKNOWN))):
            shares = [self._lowered(batch.is_single).rounding(theta[b], batch.noise()).max(initial=0.0) for b in stuck]
            refuted = stuck[chain.refutes(theta[stuck], np.array(shares))]
            found.statuses[refuted] = INFEASIBLE
            found.points[refuted] = found.rounded[refuted] = np.nan
        if len(left := np.flatnonzero(found.statuses == UNKNOWN)):
            replace_samples(found, left, self._solve_by_chain(batch.some(left), theta[left], chain))

    def _solve_by_chain(self, batch: ProjectionBatch, theta: np.ndarray, chain: Any) -> Projections:
        solution = self._run(batch, theta, chain)
        statuses, rounded = solution.status.astype(np.int8), np.empty((len(theta), 0), np.float32)
        if self.lowered.program.smooth is not None and not self.model.statement.cones:  # CVXPY has proved those convex.
            self._limit_claims(batch, theta, statuses)
        if np.count_nonzero(statuses):
            self._doubt_verdicts(batch, statuses)
        points = solution.x[:, : self.model.num_columns] + 0.0  # Never -0.0.
        self._acceptance.keep_obedient(batch, points, statuses)
        if np.count_nonzero(statuses):
            points[~has_point(statuses)] = np.nan
        if batch.is_single:
            rounded = self._acceptance.thresholds.rounded(points, batch.features)
        return Projections(points, rounded, self._faces.pack(batch, solution), statuses)

    def _unsolved(self, count: int, is_single: bool) -> Projections:
        points = np.full((count, self.model.num_columns), np.nan)
        rounded = points.astype(np.float32) if is_single else np.empty((count, 0), np.float32)
        return Projections(points, rounded, np.zeros((count, *self.face_shape)), np.full(count, INVALID_INPUT, np.int8))

    def _limit_claims(self, batch: ProjectionBatch, theta: np.ndarray, statuses: np.ndarray) -> None:
        """Without convexity, an optimum is local, and only the linear rows can prove that there is no point."""
        lowered = self._lowered(batch.is_single)
        statuses[(statuses == OPTIMAL) & ~lowered.is_convex(theta)] = LOCAL
        samples = np.flatnonzero(statuses == INFEASIBLE)
        if len(samples) and len(samples := samples[~lowered.is_convex(theta[samples], with_cost=False)]):
            verdicts = self._relaxation.solve(*batch.some(samples))[0].statuses
            statuses[samples[verdicts != INFEASIBLE]] = UNKNOWN

    def _doubt_verdicts(self, batch: ProjectionBatch, statuses: np.ndarray) -> None:
        """No distance is unbounded, and no soft row leaves a model without a point, however far off its units are."""
        if self.model.statement.objective is None:
            statuses[statuses == UNBOUNDED] = UNKNOWN
        if self.lowered.has_curved_breaches and len(samples := np.flatnonzero(statuses == INFEASIBLE)):
            statuses[samples[self._hard_part.solve(*batch.some(samples))[0].statuses != INFEASIBLE]] = UNKNOWN

    @functools.cached_property
    def _hard_part(self) -> "ProgramRoute":
        return ProgramRoute(compile_model(self.model.statement.hard_part(self.model.statement.constraints)), Options())

    @functools.cached_property
    def _relaxation(self) -> "ProgramRoute":
        written = self.model.statement
        rows = {name: [row for row in own.rows() if row.term.degree <= 1] for name, own in written.constraints.items()}
        linear = {name: AtLeast(len(own), own) for name, own in rows.items()}
        return ProgramRoute(compile_model(written.hard_part(linear)), Options())

    def _pull_back(
        self,
        batch: ProjectionBatch,
        theta: np.ndarray,
        levels: bytes,
        faces: np.ndarray,
        gradients: np.ndarray,
        is_objective: bool,
    ) -> np.ndarray:
        """The gradient in θ, for samples that have points."""
        chain = self._chain(levels, batch.is_single)
        if (direct := self._directs.get(chain)) is not None and not faces[:, OWN_UNITS].any():
            return direct.pull_back(theta, faces, gradients, is_objective)
        cotangent = np.zeros((len(theta), self._faces.x.stop))
        cotangent[:, : gradients.shape[1]] = gradients
        pull_back = functools.partial(chain.pull_back_to_parameters, is_objective=is_objective)
        return self._through(pull_back, chain, batch, theta, faces, cotangent)

    def _through(
        self, pull_back: Any, chain: Any, batch: ProjectionBatch, theta: np.ndarray, faces: np.ndarray, seed: np.ndarray
    ) -> np.ndarray:
        """Call one of a chain's backward passes. Samples whose units were not kept are rare enough to solve again."""
        pulled = pull_back(theta, self._faces.unpack(faces), seed)
        if len(own := np.flatnonzero(faces[:, OWN_UNITS])):
            pulled[own] = pull_back(theta[own], self._run(batch.some(own), theta[own], chain), seed[own])
        return pulled
