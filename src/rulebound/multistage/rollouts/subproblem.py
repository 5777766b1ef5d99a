"""`Subproblem`: one window of one scenario, to look at, to write to a file, or to blame."""

import os
import weakref
from typing import Any

import numpy as np

from rulebound.errors import InfeasibleError, ModelError, SolverError
from rulebound.modeling.text import shorten
from rulebound.multistage.backends.record import Record
from rulebound.multistage.backends.window import Backend, Inputs, Solved
from rulebound.multistage.model.form import StageForm
from rulebound.multistage.problem import Problem
from rulebound.programs.status import FEASIBLE, INFEASIBLE, UNBOUNDED, Status

_REMEDIES = {
    INFEASIBLE: "If earlier decisions could have avoided this, train the policy for longer. Otherwise make a "
    'constraint soft with stage.add(..., soft=price), or pass on_failure="skip".',
    UNBOUNDED: "Give the variables bounds, or add the constraint that is missing.",
}
_layouts: weakref.WeakKeyDictionary[StageForm, tuple[np.ndarray, list[tuple[str, Any]]]] = weakref.WeakKeyDictionary()


class Subproblem:
    """The `k` stages from `stage` on, in scenario number `scenario`. A failed solve's error has one as `.subproblem`.

    Attributes:
        incoming: `[n]`
        targets: `[k, n]`
        uncertainty: `[k, W]`
    """

    __module__ = "rulebound.multistage"

    def __init__(
        self, problem: Problem, stage: int, scenario: int, inputs: Inputs, solution: tuple[Solved, int] | None = None
    ) -> None:
        self._problem, self._inputs, self._solution = problem, inputs, solution
        self.stage, self.scenario = stage, scenario
        self.incoming, self.targets, self.uncertainty = (field[0] for field in inputs)

    @property
    def cost(self) -> np.ndarray:
        """`[k]`: each stage's operating cost, not discounted."""
        solved, sample = self._solved()
        return solved.cost[sample]

    @property
    def status(self) -> Status:
        """OPTIMAL, or FEASIBLE if the solver reached a limit before it proved that no action is better."""
        solved, sample = self._solved()
        return Status(solved.status[sample])

    def values(self, offset: int = 0) -> dict[str, np.ndarray | float]:
        """The decisions and outgoing states of stage `stage + offset`, by name. Scalars are floats."""
        solved, sample = self._solved()
        return named_values(self._problem.forms[self.stage + offset], solved, offset, sample)

    def write(self, file: str | os.PathLike) -> None:
        """Write the problem, targets included, for other solvers: as `.lp` or `.mps` if linear, else `.mof.json`."""
        self._backend().write(self._inputs, file)

    def error(self, status: int, message: str, *, explain: bool = True) -> SolverError:
        """The exception for a solve that ended with `status`. Explaining it takes further solves."""
        problem, last = self._problem, self.stage + len(self.targets) - 1
        place = f"stage {last}" if last == self.stage else f"the window of stages {self.stage} to {last}"
        fact = {INFEASIBLE: "is infeasible", UNBOUNDED: "is unbounded"}.get(status, f"was not solved ({message})")
        given = f"incoming state {_listed(problem.state_names, self.incoming)}"
        if last == self.stage and problem.uncertainty_size:
            given += f"; {_listed([symbol.name for symbol in problem.forms[0].parameters], self.uncertainty[0])}"
        lines = [
            f"{place} {fact} in scenario {self.scenario} ({given}).",
            self._backend().explain(self._inputs, status, self.stage) if explain else "",
            _REMEDIES.get(status, "Check the scale of the data, or set solver and solver_options."),
            f'To look into it, call .subproblem.write("failed{self._backend().suffix}") on this error.',
        ]
        error = (InfeasibleError if status == INFEASIBLE else SolverError)("\n".join(filter(None, lines)))
        error.subproblem = self  # type: ignore[attr-defined]
        return error

    def __getstate__(self) -> dict[str, Any]:
        if self._solution is None:
            return vars(self)
        forms = self._problem.forms[self.stage : self.stage + len(self.targets)]
        return vars(self) | {"_solution": (Record(self._solution[0], forms), self._solution[1])}

    def _backend(self) -> Backend:
        return self._problem.backend(self.stage, len(self.targets))

    def _solved(self) -> tuple[Solved, int]:
        if self._solution is None or self._solution[0].status[self._solution[1]] > FEASIBLE:
            raise ModelError(f"stage {self.stage} of scenario {self.scenario} failed, so it has no solution")
        return self._solution


def named_values(form: StageForm, solved: Solved, offset: int, sample: int) -> dict[str, np.ndarray | float]:
    """One sample's solution of stage `offset` of a window, whose form is `form`."""
    if form not in _layouts:
        places = [(name, place if place.ndim else int(place)) for name, place in form.variables.items()]
        _layouts[form] = np.arange(len(form.columns)), places
    columns, places = _layouts[form]
    values = solved.values(offset, columns)[sample]
    floats = values.tolist()
    return {name: floats[place] if type(place) is int else values[place] for name, place in places}


def _listed(names: list[str], values: np.ndarray) -> str:
    return shorten(", ".join(f"{name}={value:.10g}" for name, value in zip(names, values, strict=True)), 400) or "none"
