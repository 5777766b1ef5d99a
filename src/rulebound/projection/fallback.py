"""One sample of a convex projection, lowered to a `Program` about a point near its answer, for the other solvers."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from rulebound.modeling.precision import SINGLE, UNIFORM
from rulebound.programs.affine import Affine
from rulebound.programs.as_table import program_of
from rulebound.programs.program import Hessian, Program
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL
from rulebound.programs.table import residuals
from rulebound.projection.audit import Audit
from rulebound.projection.batches import BY_FALLBACK, ProjectionBatch, as_projections
from rulebound.projection.numeric import NumericModel
from rulebound.solvers.interior.batch import LaneProgram
from rulebound.solvers.search.batch import STATUS_BITS
from rulebound.solvers.search.solver import Projections

# Given an origin and a sample's inputs: the program in `(y − origin) / scale`, and which of its columns are zero.
Lift = Callable[[np.ndarray, np.ndarray], tuple[LaneProgram, np.ndarray]]

_ACTIVE = 1e-13  # Of a row's terms.


class Fallback:
    """A sample's inputs are its features, its prediction, and any further features of the program."""

    def __init__(self, model: NumericModel, audit: Audit, lift: Lift) -> None:
        self._model, self._audit, self._lift = model, audit, lift
        self.has_answered = False  # Until then no backward pass need look for its samples.

    def solve(self, batch: ProjectionBatch, found: Projections, b: int, inputs: np.ndarray, origin: np.ndarray) -> None:
        """Put the answer for sample `b` into `found`, if there is one."""
        solution = self._solve(batch.some(np.array([b])), inputs, origin)[1]
        has_point = found.statuses[b] & STATUS_BITS <= FEASIBLE
        if solution.status[0] == INFEASIBLE and not has_point:
            found.statuses[b] = INFEASIBLE
        elif solution.status[0] <= (OPTIMAL if has_point else FEASIBLE):
            answer = as_projections(self._points(solution.x, origin), self._model, batch.is_single)
            found.points[b], found.rounded[b] = answer.points[0], answer.rounded[0]
            found.statuses[b] = solution.status[0]
            found.faces[b], self.has_answered = BY_FALLBACK, True

    def pull_back(self, inputs: np.ndarray, point: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The gradient in the inputs. The sample is solved again, which is rare enough not to keep its duals."""
        sample = ProjectionBatch(point[None], inputs[None], UNIFORM[SINGLE], False)
        chain, solution = self._solve(sample, inputs, point)
        cotangent = np.zeros(solution.x.shape)
        cotangent[0, : len(point)] = gradient * self._model.units.scale
        return chain.pull_back_to_parameters(inputs[None], solution, cotangent)[0]

    def _solve(self, sample: ProjectionBatch, inputs: np.ndarray, origin: np.ndarray) -> tuple[Any, Any]:
        from rulebound.solvers.chain import Chain  # Few programs ever need the other solvers.

        def check(samples: Any, x: np.ndarray) -> np.ndarray:
            found = as_projections(self._points(x, origin), self._model, sample.is_single)
            self._audit.mark(found, sample.features, sample.precision)
            return found.statuses <= FEASIBLE

        chain = Chain(lower(*self._lift(origin, inputs), self._detail(origin, inputs)), inputs)
        return chain, chain.solve(inputs[None], check)

    def _detail(self, origin: np.ndarray, inputs: np.ndarray) -> float:
        """A length, in scales, that is typical of the rows about the origin. Loose limits do not sway it."""
        table, scale = self._model.table, self._model.units.scale
        terms = np.abs(table.at(inputs)[: len(table.column)]) * scale[table.column]
        lengths = np.bincount(np.repeat(table.owners(), np.diff(table.start)), terms, table.num_rows)
        rows = np.flatnonzero(lengths)
        off, sizes = np.abs(residuals(table, rows, origin[None].copy(), inputs[None].copy())[:, 0])
        distances = np.sort((off / lengths[rows])[off > _ACTIVE * sizes])
        return float(distances[len(distances) // 4]) if len(distances) else 1.0

    def _points(self, x: np.ndarray, origin: np.ndarray) -> np.ndarray:
        return np.clip(origin + x[:, : len(origin)] * self._model.units.scale, self._model.lower, self._model.upper)


def lower(lanes: LaneProgram, is_zero: np.ndarray, length: float) -> Program:
    """The `Lifter` puts the weights of pieces in the even groups. All other columns are about `length` in size."""
    program, is_weight = program_of(lanes.table, len(lanes.group)), (lanes.group > 0) & (lanes.group % 2 == 0)
    sizes = np.append(np.where(is_weight, 1.0, np.minimum(length, lanes.cap)), np.zeros(program.shape[0]))
    program = dataclasses.replace(program, sizes=sizes)
    program.lower[np.flatnonzero(is_zero)] = program.upper[np.flatnonzero(is_zero)] = 0.0
    if not len(lanes.hessian_value):
        return program
    is_off = lanes.hessian_row != lanes.hessian_column
    hessian = Hessian(
        rows=np.append(lanes.hessian_row, lanes.hessian_column[is_off]),
        columns=np.append(lanes.hessian_column, lanes.hessian_row[is_off]),
        entries=Affine.of(np.append(lanes.hessian_value, lanes.hessian_value[is_off])),
    )
    return dataclasses.replace(program, hessian=hessian)
