"""The barrier method as a solver, and what it shares with Ipopt: making sure of a local minimum."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rulebound.programs.program import Program
from rulebound.programs.status import OPTIMAL
from rulebound.solvers.interface import DOUBTFUL, Solution, Solver, WarmStart
from rulebound.solvers.task import Task

if TYPE_CHECKING:
    from rulebound.solvers.barrier.batch import Solutions

_SADDLE = 1e-5  # A Hessian that needs more than this added is not that of a minimum.
_ESCAPES, _ESCAPE_STEP, _ESCAPE_BARRIER = 3, 0.05, 1e-5  # A larger barrier would pull the point back to the middle.
_LOWER = 1e-9  # Of the objective. An escape that gains less has found no better point.
_SHARPENINGS, _SHARPER = 4, 1e4  # Further solves, and the factor by which each multiplies the objective.
_BLUNT, _SHARP = 0.3, 1e-7  # An error above that share of the tolerance is worth taking below the second number.


class Run(NamedTuple):
    found: "Solutions"
    messages: dict[int, str]
    start: WarmStart | None


class LocalSolver(Solver):
    """A method that ends where the first-order conditions hold to a fixed tolerance.

    That may be a saddle, so such a point is left in a direction with no pattern. And the tolerance may be coarse beside
    the flattest slope at the answer, so the objective is then multiplied.
    """

    @abstractmethod
    def run(self, starts: np.ndarray, start: WarmStart | None = None, barrier: float | None = None) -> Run:
        """Solve from the points `starts`, with a first barrier of `barrier` in place of the usual one."""

    def solve(self, theta: np.ndarray, start: WarmStart | None = None, inputs: int = 0) -> Solution:
        nlp = self.task.nlp
        found, messages, start = self.run(nlp.starts(theta), start)
        if nlp.smooth.kind == "nonlinear":
            self._leave_saddles(found)
        self._sharpen(found)
        (m, n), is_lost = nlp.shape, found.status > OPTIMAL
        found.points[is_lost] = found.outputs[is_lost] = found.stiffness[is_lost] = 0.0
        return Solution(
            status=found.status,
            x=found.points[:, :n],
            duals=-found.points[:, n : n + m],
            stiffness=found.stiffness,
            outputs=nlp.functions.split(found.outputs).notes.copy(),
            jacobian=None,
            messages=messages,
            start=start,
        )

    def _leave_saddles(self, found: "Solutions") -> None:
        from rulebound.solvers.barrier.nlp import uneven

        nlp, n = self.task.nlp, self.task.nlp.shape[1]
        samples = np.flatnonzero((found.status == OPTIMAL) & (found.curvature > _SADDLE))
        for escape in range(_ESCAPES):
            if not len(samples):
                break
            starts, room = found.points[samples], np.minimum(nlp.upper[:n] - nlp.lower[:n], 1.0)
            starts[:, :n] += _ESCAPE_STEP * room * (uneven(n + escape + 1)[-n:] - 0.3)
            again = self.run(starts, barrier=_ESCAPE_BARRIER).found
            before = found.outputs[samples, 0]
            is_lower = (again.status == OPTIMAL) & (again.outputs[:, 0] < before - _LOWER * (1 + np.abs(before)))
            for field, new in zip(found, again, strict=True):
                field[samples[is_lower]] = new[is_lower]
            samples = samples[is_lower & (again.curvature > _SADDLE)]

    def _sharpen(self, found: "Solutions") -> None:
        """Solve again what is not optimal for each variable, and mark what stays so as DOUBTFUL."""
        nlp, (m, n) = self.task.nlp, self.task.nlp.shape
        errors = self._errors(found)
        samples = np.flatnonzero((found.status == OPTIMAL) & (errors > _BLUNT * self.task.tolerance))
        for sharpening in range(1, _SHARPENINGS + 1):
            if not len(samples):
                break
            factor, starts = _SHARPER**sharpening, found.points[samples]
            starts[:, n : n + m] = 0.0
            starts[:, n + m :] *= factor
            again = self.run(starts).found
            again.points[:, n:] /= factor
            again.stiffness[:] /= factor
            again.outputs[:] = np.hstack(nlp.evaluate(again.points))
            is_solved, new_errors = again.status == OPTIMAL, self._errors(again)
            is_better = is_solved & ((new_errors < errors[samples]) | (errors[samples] > self.task.tolerance))
            for field, new in zip((*found, errors), (*again, new_errors), strict=True):
                field[samples[is_better]] = new[is_better]
            samples = samples[is_better & (new_errors > _SHARP)]
        found.status[(found.status == OPTIMAL) & (errors > self.task.tolerance)] = DOUBTFUL

    def _errors(self, found: "Solutions") -> np.ndarray:
        nlp, (m, n) = self.task.nlp, self.task.nlp.shape
        return nlp.errors(found.points[:, :n], -found.points[:, n : n + m], nlp.functions.split(found.outputs))


class BarrierSolver(LocalSolver):
    """For programs with smooth functions. It always starts cold."""

    name, gives_verdicts = "barrier", False

    def __init__(self, task: Task, options: Mapping[str, Any]) -> None:
        super().__init__(task, options)
        self.seconds = task.batch_nlp.seconds

    @staticmethod
    def takes(program: Program) -> bool:
        """Each row must be `g == 0` or `g <= 0`."""
        lower, upper = (bounds[program.shape[1] :] for bounds in (program.lower, program.upper))
        return program.smooth is not None and not upper.any() and bool(np.all((lower == 0) | (lower == -np.inf)))

    def run(self, starts: np.ndarray, start: WarmStart | None = None, barrier: float | None = None) -> Run:
        batch = self.task.batch_nlp
        return Run(batch.solve(starts) if barrier is None else batch.solve(starts, barrier), {}, None)
