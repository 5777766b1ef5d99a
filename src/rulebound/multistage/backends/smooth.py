"""The back end for quadratic, conic and nonlinear stages."""

import functools
import os
from dataclasses import replace
from typing import Any

import numpy as np

from rulebound.modeling.terms import Term
from rulebound.multistage.backends.smooth_solved import SmoothSolved
from rulebound.multistage.backends.smooth_window import SmoothWindow
from rulebound.multistage.backends.window import Backend, Inputs, Solved, WarmStart, Window
from rulebound.programs.program import Answer, Instance
from rulebound.programs.status import INFEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN
from rulebound.solvers.barrier.batch import BatchNlp, Solutions
from rulebound.solvers.barrier.nlp import Outputs
from rulebound.solvers.libraries.workers import Spread

_FEASIBLE = 1e-8
_FLAT, _RESCALINGS, _MAX_RESCALING = 1e-3, 4, 1e12
# Seconds for one solve: what any takes, and how many times those of the barrier method come on top.
_LIBRARY_SECONDS = {"piqp": (5e-4, 2.0), "clarabel": (1e-3, 4.0), "ipopt": (2e-3, 6.0)}


class SmoothBackend(Backend):
    """The batched barrier method if `barrier` is set, and `library` for each sample that is then still unsolved.

    All solvers' answers are differentiated alike, through the program's own KKT system.
    """

    def __init__(self, window: Window, library: str, barrier: bool) -> None:
        super().__init__(window)
        self.smooth, self._name, self._barrier = SmoothWindow(window), library, barrier
        self.batch = BatchNlp(self.smooth.nlp)
        self._linear = all(form.is_linear for form in set(window.forms))  # Then only an L2 penalty is curved.
        self.suffix = ".lp" if self._linear else ".mof.json"
        fixed, times = _LIBRARY_SECONDS[library]
        self._library_seconds = fixed + times * self.batch.seconds
        self.seconds = self.batch.seconds if barrier else self._library_seconds
        if not barrier:
            self._library  # noqa: B018  # Wrong options are refused now.

    def solve(self, inputs: Inputs, warm_start: WarmStart | None, gradient: bool) -> Solved:
        solutions, answers, next_start = self._solve_from(self.smooth.starts(inputs), warm_start)
        outputs, weights = self.batch.evaluate(solutions.points), sum(self.smooth.nlp.shape)
        for _ in range(_RESCALINGS):
            # The objective was scaled at a guess. If it is far flatter here, the tolerances have let too much pass.
            slopes = np.abs(np.hstack([outputs.gradient, outputs.hessian])).max(1, initial=0.0)
            flat = np.flatnonzero((solutions.status == OPTIMAL) & (slopes > 0) & (slopes < _FLAT))
            if not len(flat):
                break
            starts = solutions.points[flat]
            starts[:, self.smooth.nlp.shape[1] : weights] = 0.0
            starts[:, weights:] *= np.minimum(1 / slopes[flat, None], _MAX_RESCALING)
            again, more_answers, _ = self._solve_from(starts, None)
            for field, new in zip(solutions, again, strict=True):
                field[flat] = new
            answers |= {flat[b]: answer for b, answer in more_answers.items()}
            outputs = self.batch.evaluate(solutions.points)
        solved = SmoothSolved(self.smooth, self.batch, inputs, solutions, outputs, answers)
        solved.warm_start = next_start
        return solved

    def _solve_from(
        self, starts: np.ndarray, warm_start: WarmStart | None
    ) -> tuple[Solutions, dict[int, Answer], WarmStart | None]:
        size = sum(self.smooth.nlp.shape)
        if self._barrier:
            solutions = self.batch.solve(starts)
        else:
            solutions = Solutions(np.full(len(starts), UNKNOWN), starts.copy(), np.zeros((len(starts), size)))
        doubtful = solutions.status.nonzero()[0].tolist()
        answers, next_start = self._ask_library(starts[doubtful], warm_start) if doubtful else ([], None)
        for b, answer in zip(doubtful, answers, strict=True):
            solutions.status[b], solutions.stiffness[b] = answer.status, answer.stiffness
            solutions.points[b, :size] = np.append(answer.x, -answer.duals) if answer.status == OPTIMAL else 0.0
        return solutions, dict(zip(doubtful, answers, strict=True)), next_start

    def _ask_library(self, starts: np.ndarray, warm_start: WarmStart | None) -> tuple[list[Answer], WarmStart | None]:
        """Only Ipopt is warm-started, and only where it solves every sample."""
        if self._name != "ipopt":
            return self._library.solve_all([(self._program(start),) for start in starts]), None
        warm = [warm_start["point"][b] if warm_start and warm_start["solved"][b] else None for b in range(len(starts))]
        answers, points = zip(*self._library.solve_all(list(zip(starts, warm, strict=True))), strict=True)
        solved = np.array([answer.status == OPTIMAL for answer in answers])
        verdicts = list(map(self._checked_for_ray, answers, starts))
        return verdicts, None if self._barrier else {"point": np.array(points), "solved": solved}

    def _checked_for_ray(self, answer: Answer, start: np.ndarray) -> Answer:
        """Ipopt creeps along a ray if the cost is not convex elsewhere, and gives up before it calls that unbounded."""
        if answer.status != UNKNOWN:
            return answer
        from rulebound.multistage.backends.smooth_diagnosis import linear_descent

        nlp, point = self.smooth.nlp, np.append(answer.x, start[len(answer.x) :])
        at = self._evaluate(point)
        finite = all(np.isfinite(field).all() for field in at)
        feasible = finite and np.all((at.rows <= _FEASIBLE) & (at.rows >= nlp.lower[len(answer.x) :] - _FEASIBLE))
        return answer._replace(status=UNBOUNDED) if feasible and linear_descent(nlp, point, at).any() else answer

    def _program(self, start: np.ndarray) -> Instance:
        """The quadratic program for the given variables of `start`, if the window is one apart from its cones."""
        return self.smooth.nlp.program(start, self._evaluate(start))

    def fingerprint(self) -> str:
        return f"{super().fingerprint()} {self._name} {self.smooth.nlp.shape}"

    def explain(self, inputs: Inputs, status: int, first_stage: int) -> str:
        from rulebound.multistage.backends.diagnosis import explain_linear
        from rulebound.multistage.backends.smooth_diagnosis import explain_smooth

        forms = self.window.forms
        if self._linear:
            return explain_linear(self.window, inputs, status, first_stage)
        if status == INFEASIBLE and all(form.constraint_degree <= 1 for form in set(forms)):
            costless = replace(self.window, forms=tuple(form.variant(cost=Term({})) for form in forms))
            return explain_linear(costless, inputs, status, first_stage)
        start = self.smooth.starts(inputs)[0]
        return explain_smooth(self.smooth, start, self._evaluate(self.smooth.inside(start)), status, first_stage)

    def write(self, inputs: Inputs, file: str | os.PathLike) -> None:
        from rulebound.multistage.backends.diagnosis import write_linear
        from rulebound.multistage.backends.writer import write_window

        (write_linear if self._linear else write_window)(self.window, inputs, file)

    def _evaluate(self, point: np.ndarray) -> Outputs:
        return Outputs(*(field[0] for field in self.batch.evaluate(point[None])))

    @functools.cached_property
    def _library(self) -> Spread:
        nlp, options = self.smooth.nlp, self.window.solver_options
        solver: Any
        if self._name == "ipopt":
            from rulebound.solvers.libraries.ipopt import Ipopt

            solver = Ipopt(nlp, options)
        elif self._name == "clarabel":
            from rulebound.solvers.libraries.clarabel import Clarabel

            solver = Clarabel(nlp.cones, options)
        else:
            from rulebound.solvers.libraries.piqp import Piqp

            solver = Piqp(self._program(self.smooth.starts(self.window.nominal)[0]), options)
        return Spread(solver, self._library_seconds)
