"""Any model, lowered to a `Program` and given to whichever solver suits it."""

import functools
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.check import Check
from rulebound.modeling.formulas import AtLeast
from rulebound.modeling.memberships import MembershipCheck
from rulebound.modeling.precision import DOUBLE, UNIFORM
from rulebound.modeling.rounding import shares_of_functions
from rulebound.programs.program import INFINITE, Program
from rulebound.programs.status import INFEASIBLE, INVALID_INPUT, LOCAL, OPTIMAL, UNBOUNDED, UNKNOWN, has_point
from rulebound.projection.batches import ProjectionBatch, replace_samples
from rulebound.projection.direct import Direct, are_usual
from rulebound.projection.in_turn import InTurn
from rulebound.projection.numeric import NumericModel, compile_model
from rulebound.projection.options import REGULARISERS, Options
from rulebound.projection.routes import Route
from rulebound.projection.thresholds import Thresholds
from rulebound.solvers.outputs import MAX_INPUT
from rulebound.solvers.search.solver import Projections

if TYPE_CHECKING:
    from rulebound.projection.lowered import Lowered

NONLINEAR_TOLERANCE = 1e-8  # Of a row's terms. Linear rows hold to the check's own 1e-10.
_OUTPUT_ROUNDING = 2 * float(np.finfo(np.float32).eps)
_LAST_DIGITS = 1e-15
_NEAR, _WITHIN_TOLERANCE = 1e-3, 1e-10  # In scales: an answer this near its prediction may be that prediction.
_OCTAVES = 20  # Samples whose inputs are alike to within so many powers of two share their units.
_CACHED_CHAINS = 16
_MOST_BARRIER_ENTRIES = 20_000  # Past this, differentiating a program takes many seconds.
_ON_NO_LIMIT = 1e30
_DEFAULT_SECONDS = 5.0  # For HiGHS's search, which counts no work.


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

    A face has the program's point, its duals, stiffness and outputs, and then how the sample was solved: whether for
    float32, with which precision of each parameter, and whether in units of its own.

    `by_barrier` gives exponential and power cones to the barrier method alone, which is quick away from their edges.
    """

    face_dtype = np.float64

    def __init__(self, model: NumericModel, options: Options, by_barrier: bool = False) -> None:
        from rulebound.projection.lowered import Lowered

        self.model, self.options, written = model, options, model.statement
        self.lowered = Lowered(model, options.norm, by_barrier=by_barrier)
        formulas = [*written.constraints.values(), *written.rules.values()]
        self._check = Check(
            written.outputs, written.parameter_symbols, formulas, model.lower, model.upper, written.integer
        )
        self._cones = (
            MembershipCheck([*written.columns, *written.parameter_symbols], written.cones) if written.cones else None
        )
        self._thresholds = Thresholds(model)
        self._is_strict = any(row.sense == "<" for formula in formulas for row in formula.rows())
        self._is_smooth, self._whole = self.lowered.program.smooth is not None, np.flatnonzero(written.integer)
        self._may_run_off = model.parameters.open_sides.any() and not self.lowered.program.is_curved
        self._keeps_obedient = written.objective is None and not written.soft
        program, sizes = self.lowered.program, [int(np.prod(shape)) for shape in model.parameters.shapes.values()]
        (m, n), outputs = program.shape, 0
        self._branches = program.rules is not None or (program.is_curved and bool(program.integer.any()))
        if self._branches:
            from rulebound.solvers.branching import num_switches, relax

            m, outputs = relax(program, self.lowered.width).shape[0], num_switches(program) + 1
        self._cuts = n, n + m, 2 * (n + m), 2 * (n + m) + outputs
        self.face_shape = (self._cuts[-1] + 2 + len(sizes),)
        scales = model.units.scale[: self.lowered.num_inputs - self.lowered.num_given]
        self._sizes = np.array(sizes + [len(scales)] * bool(len(scales)), np.int64)  # Of each input.
        self._starts, self._units = np.cumsum(self._sizes) - self._sizes, np.append(np.ones(sum(sizes)), scales)
        self._has_functions = self.lowered.width > self.lowered.num_inputs
        self._inverses = 1 / self._units
        self._usual = 2.0 ** (-_OCTAVES / 2), 2.0 ** (_OCTAVES / 2)
        self._directs: weakref.WeakKeyDictionary[Any, Direct] = weakref.WeakKeyDictionary()
        self._chains: dict[tuple[bool, bytes], Any] = {}

    def solve(
        self, predictions: np.ndarray, features: np.ndarray, precision: np.ndarray, is_single: bool
    ) -> tuple[Projections, bool]:
        batch = ProjectionBatch(predictions, features, precision, is_single)
        theta = self._lowered(is_single).theta(predictions, features, precision)
        groups = self._group(theta, self.lowered.is_semidefinite(theta, precision))
        if len(groups) == 1 and groups[0][1] is None:
            found = self._solve(batch, theta, groups[0][0])
        else:
            found = self._unsolved(len(theta), is_single)
            for levels, samples in groups:
                other = self._solve(batch.some(samples), theta[samples], levels)
                replace_samples(found, samples, other, np.ones(len(samples), bool))
        return found, not np.count_nonzero(found.statuses)

    def pull_back(
        self,
        predictions: np.ndarray,
        features: np.ndarray,
        found: Projections,
        gradients: np.ndarray,
        to_features: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        is_solved = has_point(found.statuses)
        if not is_solved.any():
            return np.zeros(predictions.shape), np.zeros(features.shape)
        batch = self._batch(predictions, features, found.faces[is_solved.argmax()])
        lowered = self._lowered(batch.is_single)
        theta = lowered.theta(*batch[:3])
        groups, faces = self._group(theta, is_solved), self._without_empty_rows(theta, found.faces)
        if len(groups) == 1 and groups[0][1] is None:
            return lowered.pull_back(theta, self._pull_back(batch, theta, groups[0][0], faces, gradients))
        pulled = np.zeros(theta.shape)
        for levels, own in groups:
            pulled[own] = self._pull_back(batch.some(own), theta[own], levels, faces[own], gradients[own])
        return lowered.pull_back(np.where(is_solved[:, None], theta, 0.0), pulled)

    def duals(self, name: str, predictions: np.ndarray, features: np.ndarray, found: Projections) -> np.ndarray:
        """`[B, *shape]`, for the constraint of that name."""
        theta = self.lowered.theta(predictions, features, UNIFORM[DOUBLE])
        faces = self._without_empty_rows(theta, found.faces)
        return self.lowered.duals(name, theta, faces[:, self._cuts[0] : self._cuts[1]])

    def _without_empty_rows(self, theta: np.ndarray, faces: np.ndarray) -> np.ndarray:
        """Any dual suits a row that reads `0 <= 0`, and an interior-point method leaves it one. Only zero is of use."""
        if self._branches or (is_empty := self.lowered.empty_rows(theta)) is None:
            return faces
        faces, (n, rows, _, _) = faces.copy(), self._cuts
        faces[:, n:rows][is_empty] = 0.0
        return faces

    def lower_bounds(self, predictions: np.ndarray, features: np.ndarray, found: Projections) -> np.ndarray:
        """`[B]`, on the distance, or on what is minimised in its place."""
        written, bounds = self.model.statement, np.where(found.statuses == INFEASIBLE, np.inf, -np.inf)
        if not self._branches or (written.objective is None and written.soft):
            return bounds
        least = self._costs(found.points, predictions, features) - found.faces[:, self._cuts[-1] - 1]
        if written.objective is None and self.options.norm == "l2":
            least = np.sqrt(2 * np.maximum(least, 0.0))
        return np.where(has_point(found.statuses), least, bounds)

    def _group(self, theta: np.ndarray, is_wanted: np.ndarray | None) -> list[tuple[bytes, Any]]:
        """The wanted samples whose inputs are valid, by their orders of magnitude. None stands for all samples."""
        if not len(self._sizes):
            return [(b"", None if is_wanted is None or is_wanted.all() else np.flatnonzero(is_wanted))] * bool(
                len(theta)
            )
        is_finite = not self._has_functions or np.isfinite(theta).all()
        is_usual = are_usual(theta, self._inverses, self._starts, *self._usual)
        if is_usual and is_finite and (is_wanted is None or is_wanted.all()):
            return [(bytes(len(self._sizes)), None)]
        sizes = np.abs(theta[:, : len(self._units)]) / self._units
        largest = np.maximum.reduceat(sizes, self._starts, axis=1)
        is_valid = (np.abs(theta) <= MAX_INPUT).all(axis=1) & (True if is_wanted is None else is_wanted)
        if not largest.max(initial=0.0) < INFINITE:  # An infinite limit says nothing of the others.
            largest = np.maximum.reduceat(np.where(sizes < INFINITE, sizes, 0.0), self._starts, axis=1)
        levels = ((np.frexp(largest)[1] - 1 + _OCTAVES // 2) // _OCTAVES).astype(np.int8)
        if len(theta) and is_valid.all() and (levels == levels[0]).all():
            return [(levels[0].tobytes(), None)]
        kinds = np.unique(levels[is_valid], axis=0)
        return [(kind.tobytes(), np.flatnonzero(is_valid & (levels == kind).all(axis=1))) for kind in kinds]

    def _chain(self, levels: bytes, is_single: bool) -> Any:
        """A `Chain`, or a `Branching`."""
        key = is_single and self._is_strict, levels
        if (chain := self._chains.get(key)) is None:
            lowered, given = self._lowered(is_single), self.lowered.num_given
            inputs = self._units * np.exp2(_OCTAVES * np.frombuffer(levels, np.int8).astype(float)).repeat(self._sizes)
            if self._is_smooth and len(inputs) > given:
                from rulebound.projection.nonlinear import typical_outputs

                inputs[given:] = typical_outputs(self.model, inputs[given:])
            nominal = lowered.theta(inputs[None, given:].copy(), inputs[None, :given], UNIFORM[DOUBLE])[0]
            chain = self._new_chain(lowered.program, np.nan_to_num(nominal, nan=1.0, posinf=1.0, neginf=-1.0))
            if not self._branches and chain.first.name == "convex":
                near = _NEAR * self.model.units.scale[: self.model.num_outputs]
                self._directs[chain] = Direct(chain.first, self.model.lower, self.model.upper, near)
            self._chains = dict([*self._chains.items(), (key, chain)][-_CACHED_CHAINS:])
        return chain

    def _new_chain(self, program: Program, nominal: np.ndarray) -> Any:
        from rulebound.solvers.branching import Branching, Limits
        from rulebound.solvers.chain import Chain

        nodes, seconds, gap = self.options.max_nodes, self.options.max_seconds, self.options.max_gap
        if self._branches:
            is_squared = self.model.statement.objective is None and self.options.norm == "l2"
            gap = gap and (1 - (1 - gap) ** 2 if is_squared else gap)
            return Branching(program, nominal, Limits(nodes, seconds, gap), self.model.units.floor)
        if self._is_smooth:
            from rulebound.projection.nonlinear import sized

            program = sized(program, nominal)
        if self._is_smooth and self.model.statement.cones:
            return Chain(program, nominal, solver="barrier")
        if self._is_smooth and self.model.statement.objective is None:
            from rulebound.projection.nonlinear import TwoStarts

            return TwoStarts(program, nominal, nominal[self.lowered.num_given : self.lowered.num_inputs])
        if not program.integer.any():
            return Chain(program, nominal)
        limits = {
            "mip_max_nodes": nodes,
            "time_limit": seconds or (None if nodes else _DEFAULT_SECONDS),
            "mip_rel_gap": gap,
        }
        given = {
            name: int(min(limit, 2**31 - 1)) if name == "mip_max_nodes" else float(limit)
            for name, limit in limits.items()
            if limit
        }
        return Chain(program, nominal, solver="highs", options=given)

    def _lowered(self, is_single: bool) -> "Lowered":
        return self._lowered_for_float32 if is_single and self._is_strict else self.lowered

    @functools.cached_property
    def _lowered_for_float32(self) -> "Lowered":
        return type(self.lowered)(self.model, self.options.norm, is_single=True)

    def _run(self, batch: ProjectionBatch, theta: np.ndarray, chain: Any) -> Any:
        model = self.model

        def check(samples: Any, x: np.ndarray) -> np.ndarray:
            points = x[:, : model.num_columns]
            np.minimum(np.maximum(points, model.lower, out=points), model.upper, out=points)
            if len(self._whole):
                points[:, self._whole] = np.rint(points[:, self._whole]) + 0.0
            if self._branches or batch.is_single:
                self._thresholds.snap(points, batch.features[samples])
            passes = self._passes(points, batch.features[samples], batch) & self.lowered.pays_for(
                x, batch.features[samples]
            )
            # The simplex method takes an infinite limit for a far one, and may end on it.
            return passes & (np.abs(x).max(axis=1) < _ON_NO_LIMIT) if self._may_run_off else passes

        def rounding(sample: int) -> Any:
            from rulebound.solvers.rescaling import Rounding

            lowered, shares = self._lowered(batch.is_single), np.zeros(theta.shape[1])
            shares[: lowered.num_given] = batch.noise()[: lowered.num_given] / 2
            if shares.any() and self._has_functions:
                own, inputs = theta[sample : sample + 1], lowered.num_inputs

                def pull_back(gradient: np.ndarray) -> np.ndarray:
                    return lowered.pull_back(own, np.pad(gradient, ((0, 0), (inputs, 0))))[1][:, : lowered.num_given]

                errors = (np.abs(own) * shares)[:, : lowered.num_given]
                shares[inputs:] = shares_of_functions(own[:, inputs:], errors, pull_back)[0]
            return Rounding(shares, np.zeros(len(shares))) if shares.any() else None

        def whole_cost(sample: int, x: np.ndarray) -> float:
            return self._costs(x[None, : model.num_columns], *batch.some(np.array([sample]))[:2])[0]

        if self._branches:
            return chain.solve(theta, check, rounding, whole_cost)
        return chain.solve(theta, check, rounding=rounding)

    def _costs(self, points: np.ndarray, predictions: np.ndarray, features: np.ndarray) -> np.ndarray:
        """What is minimised."""
        values = self.model.objective(points, predictions, features, self.options.norm)
        return -values if self.model.statement.maximizes else values

    def _passes(
        self, points: np.ndarray, features: np.ndarray, batch: ProjectionBatch, rounded: np.ndarray | None = None
    ) -> np.ndarray:
        """Whether points obey the model as they would be returned: in float32 as `rounded`, if that is given."""
        returned, rounding = points, _OUTPUT_ROUNDING if batch.is_single else 0.0
        if batch.is_single:
            returned = self._thresholds.rounded(points, features) if rounded is None else rounded
        passes = self._check.passes(
            returned,
            features,
            self.model.units.floor,
            batch.precision,
            rounding,
            nonlinear_tolerance=NONLINEAR_TOLERANCE,
        )
        if self._cones is None:
            return passes
        values = np.hstack([points, features[:, : self.lowered.num_given]])
        return passes & self._cones.passes(values, NONLINEAR_TOLERANCE + batch.noise().max(initial=0.0))

    def _solve(self, batch: ProjectionBatch, theta: np.ndarray, levels: bytes) -> Projections:
        """A convex program goes straight to its solver, and only what that leaves open goes down the chain."""
        chain = self._chain(levels, batch.is_single)
        if (direct := self._directs.get(chain)) is None:
            return self._solve_by_chain(batch, theta, chain)
        count, features, width = len(theta), batch.features, len(self.model.lower)
        points, rounded = np.empty((count, width)), np.empty((count, width * batch.is_single), np.float32)
        statuses = np.empty(count, np.int8)
        found = Projections(points, rounded, np.empty((count, *self.face_shape)), statuses)
        moves, is_near = direct.solve(theta, batch.predictions, found)
        if batch.is_single and self._thresholds:
            self._thresholds.snap(points, features)
            rounded[:] = self._thresholds.rounded(points + moves[:, :width], features)
        passes = self._passes(points, features, batch, rounded)
        if self.lowered.has_curved_breaches:
            passes &= self.lowered.pays_for(found.faces, features)
        if is_open := np.count_nonzero(passes) < count or np.count_nonzero(statuses):
            statuses[~passes] = UNKNOWN
        self._sign(batch, found.faces)
        if (
            is_near
            and self._keeps_obedient
            and len(kept := self._keep_obedient(batch, points, statuses))
            and batch.is_single
        ):
            rounded[kept] = self._thresholds.rounded(points[kept], features[kept])
        if is_open and len(left := np.flatnonzero(statuses)):
            other = self._solve_by_chain(batch.some(left), theta[left], chain)
            replace_samples(found, left, other, np.ones(len(left), bool))
        return found

    def _solve_by_chain(self, batch: ProjectionBatch, theta: np.ndarray, chain: Any) -> Projections:
        solution, (n, rows, held, end) = self._run(batch, theta, chain), self._cuts
        statuses, faces = solution.status.astype(np.int8), np.empty((len(theta), *self.face_shape))
        faces[:, :n], faces[:, n:rows], faces[:, rows:held] = solution.x, solution.duals, solution.stiffness
        if self._branches:
            faces[:, held:end] = solution.outputs
        if self._is_smooth and not self.model.statement.cones:  # CVXPY has proved those convex.
            self._limit_claims(batch, theta, statuses)
        if np.count_nonzero(statuses):
            self._doubt_verdicts(batch, statuses)
        self._sign(batch, faces)
        if solution.rescaled:
            faces[list(solution.rescaled), -1] = 1.0
        points = solution.x[:, : self.model.num_columns] + 0.0  # Never -0.0.
        if self._keeps_obedient:
            self._keep_obedient(batch, points, statuses)
        if np.count_nonzero(statuses):
            points[~has_point(statuses)] = np.nan
        rounded = (
            self._thresholds.rounded(points, batch.features)
            if batch.is_single
            else np.empty((len(points), 0), np.float32)
        )
        return Projections(points, rounded, faces, statuses)

    def _sign(self, batch: ProjectionBatch, faces: np.ndarray) -> None:
        """Write how the samples were solved, which `_batch` reads."""
        codes, shapes = batch.precision, self.model.parameters.shapes
        own = codes.tolist() * len(shapes) if len(codes) == 1 else codes[self._starts[: len(shapes)]].tolist()
        faces[:, self._cuts[-1] :] = [batch.is_single, *own, 0.0]

    def _batch(self, predictions: np.ndarray, features: np.ndarray, face: np.ndarray) -> ProjectionBatch:
        """As it was in the forward pass."""
        is_single, *codes, _ = map(int, face[self._cuts[-1] :].tolist())
        if len(set(codes)) > 1:
            precision = np.array(codes, np.int8).repeat(self._sizes[: len(codes)])
        else:
            precision = UNIFORM[codes[0] if codes else DOUBLE]
        return ProjectionBatch(predictions, features, precision, bool(is_single))

    def _unsolved(self, count: int, is_single: bool) -> Projections:
        points = np.full((count, self.model.num_columns), np.nan)
        rounded = points.astype(np.float32)[:, : None if is_single else 0]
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

    def _keep_obedient(self, batch: ProjectionBatch, points: np.ndarray, statuses: np.ndarray) -> np.ndarray:
        """A prediction that obeys the model is its own answer, bit for bit. Returns those samples."""
        model, n = self.model, self.model.num_outputs
        moves = (np.abs(points[:, :n] - batch.predictions) / model.units.scale[:n]).max(axis=1)
        if not moves.min() <= _NEAR:
            return np.zeros(0, np.int64)
        samples = np.flatnonzero((moves <= _NEAR) & has_point(statuses))
        kept, features = np.hstack([batch.predictions[samples], points[samples, n:]]), batch.features[samples]
        obeys = self._check.passes(kept, features, np.zeros(kept.shape[1]), batch.precision, _LAST_DIGITS, 0.0, 0.0)
        if kept.shape[1] > n:  # Then its rows can hold only as closely as the variables were found.
            is_inside = ((model.lower <= kept) & (kept <= model.upper)).all(axis=1)
            obeys |= is_inside & (moves[samples] <= _WITHIN_TOLERANCE) & self._passes(kept, features, batch)
        points[samples[obeys]], statuses[samples[obeys]] = kept[obeys], OPTIMAL
        return samples[obeys]

    def _pull_back(
        self, batch: ProjectionBatch, theta: np.ndarray, levels: bytes, faces: np.ndarray, gradients: np.ndarray
    ) -> np.ndarray:
        """The gradient in θ, for samples that have points."""
        from rulebound.solvers.interface import Solution

        chain, (n, rows, held, end) = self._chain(levels, batch.is_single), self._cuts
        if (direct := self._directs.get(chain)) is not None and not faces[:, -1].any():
            return direct.pull_back(theta, faces, gradients)
        cotangent = np.zeros((len(theta), n))
        cotangent[:, : gradients.shape[1]] = gradients
        status = np.where(faces[:, -1], UNKNOWN, OPTIMAL)
        solution = Solution(status, faces[:, :n], faces[:, n:rows], faces[:, rows:held], faces[:, held:end], None, {})
        pull_back = chain.pull_back_to_parameters
        if not self._branches:
            pull_back = functools.partial(pull_back, refines=True)
        pulled = pull_back(theta, solution, cotangent)
        if len(own := np.flatnonzero(status)):  # Their units were not kept, and they are rare enough to solve again.
            solution = self._run(batch.some(own), theta[own], chain)
            pulled[own] = pull_back(theta[own], solution, cotangent[own])
        return pulled
