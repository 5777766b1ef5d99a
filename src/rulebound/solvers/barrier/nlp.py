"""A program with smooth functions, as the barrier method and Ipopt see it. See `programs.smooth` for the terms."""

import numpy as np
from scipy import sparse

from rulebound._runtime.jit import kernel
from rulebound._runtime.structs import Struct
from rulebound.programs.affine import Affine
from rulebound.programs.program import Instance, Program
from rulebound.programs.smooth import Outputs
from rulebound.programs.tape import Tape, play
from rulebound.solvers import optimality

_OFF_ZERO = 0.01  # Variables start about here unless told otherwise, since zero is a pole or a saddle of so much.
_TIP = 5e-10  # The least that a norm's bound can be, since it is a divisor. This is within the check's tolerance.


class Nlp:
    """A given variable keeps the value that it has in the starting point, whatever its two equal bounds are."""

    def __init__(self, program: Program) -> None:
        assert program.smooth is not None and not len(program.rows)
        self.smooth = smooth = program.smooth
        self.functions, self.cones, self.shape = smooth.functions, list(smooth.cones), program.shape
        self.point_factors, self.output_factors = smooth.factors()
        self.values, self.derivatives = (
            tape.scaled(self.point_factors, self.output_factors) for tape in smooth.functions.tapes
        )
        self._tape = Struct(self.derivatives)
        (m, n), tips = self.shape, [members[0] for _, members in smooth.cones]
        self.lower, self.upper = program.lower + program.shift.base, program.upper + program.shift.base
        self.lower[tips] = _TIP
        self.is_given = self.lower[:n] == self.upper[:n]

        default = np.clip(_OFF_ZERO * (1 + uneven(n)), self.lower[:n], self.upper[:n])
        default[tips] = 1.0
        start = np.where(np.isnan(smooth.start.base), default, smooth.start.base)
        start[self.is_given] = self.lower[:n][self.is_given]
        self._start = np.concatenate([start, np.zeros(m), smooth.weights])
        free = ~self.is_given[smooth.start.index]
        self._moves = Affine(
            self._start,
            *(np.append(own[free], other) for own, other in zip(smooth.start[1:], program.shift[1:], strict=True)),
        )
        self._matrix: sparse.csr_array | None = None

    def starts(self, theta: np.ndarray) -> np.ndarray:
        """The points `[B, …]` from which solves start."""
        if self._matrix is None:
            _, index, parameter, slope = self._moves
            self._matrix = sparse.csr_array((slope, (index, parameter)), (len(self._start), theta.shape[1]))
        return np.add((self._matrix @ theta.T).T, self._start, order="C")

    def points(self, x: np.ndarray, duals: np.ndarray) -> np.ndarray:
        """The points `[B, …]` of answers."""
        return np.hstack([x, -duals, np.broadcast_to(self.smooth.weights, (len(x), len(self.smooth.weights)))])

    def inside(self, point: np.ndarray) -> np.ndarray:
        """`point` as solvers first evaluate it: a little inside its bounds."""
        n = self.shape[1]
        lower, upper = self.lower[:n], self.upper[:n]
        push = _OFF_ZERO * np.minimum(1.0, upper - lower)
        return np.append(np.where(self.is_given, point[:n], np.clip(point[:n], lower + push, upper - push)), point[n:])

    def evaluate(self, points: np.ndarray) -> Outputs:
        """The functions at `points` `[..., size]`."""
        outputs = np.empty((*points.shape[:-1], self.functions.size))
        _evaluate(self._tape, np.ascontiguousarray(np.atleast_2d(points)), np.atleast_2d(outputs))
        return self.functions.split(outputs)

    def instance(self, point: np.ndarray, outputs: Outputs | None = None) -> Instance:
        """The quadratic program that touches this one at `point`, with the Hessian of the Lagrangian there."""
        at = self.evaluate(point) if outputs is None else outputs
        (m, n), (rows, columns), (first, second) = self.shape, self.functions.jacobian, self.functions.hessian
        x, order, mirrored = point[:n], np.argsort(rows, kind="stable"), first != second
        hessian = (
            np.append(first, second[mirrored]),
            np.append(second, first[mirrored]),
            np.append(at.hessian, at.hessian[mirrored]),
        )
        with np.errstate(all="ignore"):
            shift = np.bincount(rows, at.jacobian * x[columns], m) - at.rows
            lower, upper = (
                np.append(np.where(self.is_given, x, b[:n]), b[n:] + shift) for b in (self.lower, self.upper)
            )
            cost = at.gradient - np.bincount(hessian[0], hessian[2] * x[hessian[1]], n)
        return Instance(rows[order], columns[order], at.jacobian[order], lower, upper, cost, hessian=hessian)

    def least_curvature(self, points: np.ndarray) -> np.ndarray:
        """`[B]`: the objective's least positive second derivative in one variable, or infinity."""
        (m, n), (first, second) = self.shape, self.functions.hessian
        places = np.flatnonzero((first == second) & ~self.is_given[first])
        if not len(places):
            return np.full(len(points), np.inf)
        without_rows = points.copy()
        without_rows[:, n : n + m] = 0.0
        curvature = self.evaluate(without_rows).hessian[:, places]
        return curvature.min(1, initial=np.inf, where=curvature > 0)

    def errors(self, x: np.ndarray, duals: np.ndarray, at: Outputs) -> np.ndarray:
        """`[B]`: how far answers are from optimal, given the functions there."""
        model = self.functions.jacobian, self.functions.hessian, self.lower, self.upper
        return optimality.errors(*model, x, duals, at.rows, at.gradient, at.jacobian, at.hessian)


def uneven(count: int) -> np.ndarray:
    """Numbers between 0 and 1 with no pattern that a model could share."""
    return np.arange(count) * 0.618 % 1


@kernel
def _evaluate(tape: Tape, points: np.ndarray, outputs: np.ndarray) -> None:
    registers = np.empty(tape.registers)
    for b in range(len(points)):
        play(tape, points[b], registers, outputs[b])
