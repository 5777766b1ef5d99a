"""A program in the units in which solvers see it."""

import functools
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from rulebound.programs.affine import Affine
from rulebound.programs.program import NO_READOUT, Instance, Program, Readout
from rulebound.programs.scaling import Scaling, curved_units, find_curved_scaling, find_scaling, units_by_curvature
from rulebound.programs.sizes import find_sizes
from rulebound.solvers import optimality

if TYPE_CHECKING:
    from rulebound.programs.semidefinite import SemidefiniteTest
    from rulebound.solvers.barrier.batch import BatchNlp
    from rulebound.solvers.barrier.nlp import Nlp

_FAR = 1e6  # A barrier pushes a point halfway to a bound, and loses all digits on the way to one as far as this.
# Of optimality. At a degenerate point an interior-point method leaves the square root of its own tolerance, which only
# in a quadratic program can be polished away.
_QUADRATIC_TOLERANCE, _SMOOTH_TOLERANCE = 1e-6, 1e-4
_FLATTEST = 1e-4  # A curved row's least unit, beside that of its variables: it need not be flat everywhere.
_NEARLY_FLAT = 1e-4  # Of the curvature that the Hessian's diagonal gives. Beside more, float32's noise is negligible.


class Task:
    """What a solver is set up for: `program` and `readout`, scaled by `scaling`, and a typical θ, `nominal`.

    An answer is optimal if its `optimality` error is within `tolerance`.
    With `drop_far_bounds`, a curved program loses bounds that no ordinary answer reaches, and `is_relaxed` says
    whether it had any. The check refuses an answer that passes one.
    """

    def __init__(
        self, program: Program, nominal: np.ndarray, readout: Readout = NO_READOUT, *, drop_far_bounds: bool = True
    ) -> None:
        self.nominal, self.scaling = nominal, _find_scaling(program, nominal)
        self.program = program.scaled(*self.scaling)
        self.readout = readout._replace(weights=readout.weights.times(self.scaling.units[readout.column]))
        is_quadratic = not program.cones if program.smooth is None else program.smooth.kind == "quadratic"
        self.tolerance = _QUADRATIC_TOLERANCE if is_quadratic else _SMOOTH_TOLERANCE
        self.is_relaxed = False
        if drop_far_bounds and program.is_curved:
            self._drop_far_bounds()

    def _drop_far_bounds(self) -> None:
        lower, upper = self.program.lower, self.program.upper
        is_wide = upper - lower > _FAR
        far_below, far_above = is_wide & (lower < -_FAR), is_wide & (upper > _FAR)
        self.is_relaxed = bool(np.isfinite(np.append(lower[far_below], upper[far_above])).any())
        lower, upper = np.where(far_below, -np.inf, lower), np.where(far_above, np.inf, upper)
        self.program = replace(self.program, lower=lower, upper=upper)

    @functools.cached_property
    def nlp(self) -> "Nlp":
        return _nlp(self.program)

    @functools.cached_property
    def batch_nlp(self) -> "BatchNlp":
        from rulebound.solvers.barrier.batch import BatchNlp

        return BatchNlp(self.nlp)

    def is_far(self, x: np.ndarray) -> np.ndarray:
        """`[B]`: whether the points are so large that the units do not suit them."""
        origin, reach = self.suited
        return (np.abs(x - origin) > reach).any(axis=1)

    @functools.cached_property
    def suited(self) -> tuple[np.ndarray, np.ndarray]:
        """The middle of the points that the units suit, and how far they reach in each variable."""
        lower, upper = (bounds[: self.program.shape[1]] for bounds in (self.program.lower, self.program.upper))
        return np.clip(0.0, lower, upper), np.where(lower < upper, _FAR / 10, np.inf)

    def instance(self, theta: np.ndarray, x: np.ndarray | None = None, duals: np.ndarray | None = None) -> Instance:
        """One sample's numbers. Smooth functions are replaced by what touches them at an answer, or at the start;
        cones likewise, or by nothing."""
        if self.program.cones and x is not None and duals is not None:
            return self.program.touching(theta, x, duals)
        if self.program.smooth is None:
            return self.program.at(theta)
        if x is None or duals is None:
            return self.nlp.instance(self.nlp.starts(theta[None])[0])
        return self.nlp.instance(self.nlp.points(x[None], duals[None])[0])

    def error(self, instance: Instance, x: np.ndarray, duals: np.ndarray) -> float:
        """How far an answer is from optimal, given its `instance`."""
        error = optimality.instance_error(instance, x, duals)
        if self.program.cones:
            return max(error, optimality.gap_share(instance, x, duals))
        if self.program.smooth is None:
            return max(error, optimality.valley_share(instance, x, duals))
        return error

    def may_meet_noise(self, theta: np.ndarray, response: np.ndarray, force: np.ndarray) -> np.ndarray:
        """`[B]`: whether the `response` to a `force` meets so little curvature that it may all be due to rounding.

        The Hessian must vary.
        """
        is_flat = (response * force).sum(axis=1) < _NEARLY_FLAT * (self._diagonal.at(theta) * response**2).sum(axis=1)
        if np.count_nonzero(is_flat):
            is_flat[is_flat] = self.is_rounded(theta[is_flat])
        return is_flat

    def is_rounded(self, theta: np.ndarray) -> np.ndarray:
        """`[B]`: whether the Hessian is indefinite, which only the rounding of its parameters lets it be.

        Smooth functions are no part of it: they may be meant to be slightly indefinite.
        """
        return ~self._semidefinite_test(theta) if self.program.hessian_varies else np.zeros(len(theta), bool)

    @functools.cached_property
    def _diagonal(self) -> Affine:
        assert self.program.hessian is not None
        rows, columns, entries = self.program.hessian
        return entries.scatter(np.where(rows == columns, rows, -1), self.program.shape[1])

    @functools.cached_property
    def _semidefinite_test(self) -> "SemidefiniteTest":
        from rulebound.programs.semidefinite import SemidefiniteTest

        assert self.program.hessian is not None
        return SemidefiniteTest(self.program.hessian, len(self.nominal))

    def instances(self, theta: np.ndarray) -> list[Instance]:
        """`instance` for each row of `theta`."""
        if self.program.smooth is None:
            return [self.program.at(own) for own in theta]
        starts = self.nlp.starts(theta)
        at = self.nlp.evaluate(starts)
        return [self.nlp.instance(start, type(at)(*(field[b] for field in at))) for b, start in enumerate(starts)]

    def read(self, theta: np.ndarray, x: np.ndarray, duals: np.ndarray) -> np.ndarray:
        """`[B, outputs]`: the readout of answers, or the notes of the smooth functions."""
        if self.program.smooth is None:
            return self.readout.at(theta, x)
        return self.nlp.evaluate(self.nlp.points(x, duals)).notes


def sample_sizes(program: Program, theta: np.ndarray, seen: np.ndarray | None = None) -> np.ndarray:
    """`[n]`: sizes from one sample's own data, and from a point that was `seen` for it."""
    if program.smooth is None:
        return find_sizes(program.at(theta), [cone.members.tolist() for cone in program.cones], seen)
    (m, n), smooth = program.shape, program.smooth
    units = np.ones(n) if program.sizes is None else program.sizes[:n]
    instance = _typical_instance(program.scaled(np.append(units, np.ones(m))), theta)
    first, second, values = instance.hessian  # type: ignore[misc]
    instance = instance._replace(
        entries=np.where(smooth.is_curved[instance.rows], 0.0, instance.entries / units[instance.columns]),
        lower=instance.lower * np.append(units, np.ones(m)),
        upper=instance.upper * np.append(units, np.ones(m)),
        cost=instance.cost / units,
        hessian=(first, second, values / (units[first] * units[second])),
    )
    return find_sizes(instance, [members.tolist() for _, members in smooth.cones], seen)


def _find_scaling(program: Program, nominal: np.ndarray) -> Scaling:
    (m, n), smooth = program.shape, program.smooth
    if program.sizes is None and smooth is None and program.hessian is not None:
        instance = program.at(nominal)
        if (columns := units_by_curvature(instance, [cone.members for cone in program.cones])) is not None:
            return _quadratic_scaling(program, instance, columns)
    sizes = np.append(sample_sizes(program, nominal), np.zeros(m)) if program.sizes is None else program.sizes
    if not program.is_curved:
        return find_scaling(program.at(nominal), sizes)
    if smooth is None:
        columns = curved_units(sizes[:n], [cone.members for cone in program.cones], is_quadratic=True)
        return _quadratic_scaling(program, program.at(nominal), columns)
    columns = curved_units(sizes[:n], [members for _, members in smooth.cones], is_quadratic=smooth.kind == "quadratic")
    return _smooth_scaling(program, nominal, columns)


def _smooth_scaling(program: Program, nominal: np.ndarray, columns: np.ndarray) -> Scaling:
    """Units for the rows and the objective, given those of the `columns`."""
    (m, n), smooth = program.shape, program.smooth
    assert smooth is not None
    instance = _typical_instance(program.scaled(np.append(columns, np.ones(m))), nominal)
    # In a curved row, a given variable may be a coefficient far below its unit, and its term is then that small.
    shares = np.where(instance.lower[:n] == instance.upper[:n], np.minimum(np.abs(instance.lower[:n]), 1.0), 1.0)
    entries = instance.entries * np.where(smooth.is_curved[instance.rows], shares[instance.columns], 1.0)
    instance, room = instance._replace(entries=entries), np.nan_to_num(np.abs(instance.upper[n:]), posinf=0.0)
    least = np.where(smooth.is_curved, np.maximum(room, columns.min(initial=1.0) * _FLATTEST), 0.0)
    units, objective = find_curved_scaling(instance, np.ones(n), least, smooth.is_penalty)
    units[:n] = columns
    for row, members in smooth.cones:
        units[n + row] = columns[members[0]]
    return Scaling(units, objective)


def _quadratic_scaling(program: Program, instance: Instance, columns: np.ndarray) -> Scaling:
    m, n = program.shape
    scaling = find_curved_scaling(instance, columns, np.zeros(m), np.zeros(n, bool))
    for cone in program.cones:
        scaling.units[n + cone.row] = columns[cone.members[0]]
    return scaling


def _typical_instance(program: Program, theta: np.ndarray) -> Instance:
    """What touches a smooth program near its start. What has no finite value there says nothing."""
    nlp = _nlp(program)
    point = nlp.starts(theta[None])[0]
    unset = np.flatnonzero(np.isnan(nlp.smooth.start.base))  # They start near zero, where squares are flat.
    point[unset] = 1.0 if program.sizes is None else np.minimum(program.sizes[unset], 1.0)
    instance = nlp.instance(nlp.inside(point))
    first, second, values = instance.hessian  # type: ignore[misc]
    entries, cost, values = (np.where(np.isfinite(own), own, 0.0) for own in (instance.entries, instance.cost, values))
    lower = np.nan_to_num(instance.lower, nan=-np.inf, neginf=-np.inf)
    upper = np.nan_to_num(instance.upper, nan=np.inf, posinf=np.inf)
    return instance._replace(entries=entries, cost=cost, lower=lower, upper=upper, hessian=(first, second, values))


def _nlp(program: Program) -> "Nlp":
    from rulebound.solvers.barrier.nlp import Nlp  # It loads CasADi.

    return Nlp(program)
