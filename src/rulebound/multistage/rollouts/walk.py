"""`Walk`: a batch of scenarios on its way through the stages, given their targets. Everything here is NumPy."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import numpy as np

from rulebound.errors import ModelError
from rulebound.multistage.backends.record import Record
from rulebound.multistage.backends.window import Backend, Inputs, Solved, WarmStart
from rulebound.multistage.model.form import StageForm
from rulebound.multistage.problem import Problem
from rulebound.multistage.rollouts.subproblem import Subproblem
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL


class Repair(NamedTuple):
    """The solves of some samples with one more stage in front, which moves the incoming state at a price."""

    samples: np.ndarray
    solved: Solved
    weight: float  # On that price.


# `(stage, backend, inputs, infeasible samples, gradient)` to the repair of all or some of them.
Repairer = Callable[[int, Backend, Inputs, np.ndarray, bool], Repair | None]


class Step(NamedTuple):
    """One solved window, from stage `first`. `states` `[B, k, n]` and `cost` `[B, k]` allow for failures."""

    first: int
    forms: tuple[StageForm, ...]
    inputs: Inputs
    solved: Solved
    states: np.ndarray
    cost: np.ndarray
    has_gradient: bool
    repair: Repair | None = None
    failed: np.ndarray | None = None  # [B], the samples that had failed before, whose solves are another's.

    def pull_back(
        self, states: np.ndarray, cost: np.ndarray, values: Mapping[int, np.ndarray] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """As `Solved.pull_back`."""
        incoming, targets = self.solved.pull_back(states, cost, values)
        if self.failed is not None:
            incoming, targets = incoming * ~self.failed[:, None], targets * ~self.failed[:, None, None]
        if self.repair is not None:
            samples, solved, weight = self.repair
            incoming, targets = incoming.copy(), targets.copy()
            padded_states = np.pad(states[samples], ((0, 0), (1, 0), (0, 0)))
            padded_cost = np.hstack([weight * cost[samples, :1], cost[samples]])
            incoming[samples], all_targets = solved.pull_back(padded_states, padded_cost)
            targets[samples] = all_targets[:, 1:]
        return incoming, targets

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle holds the numbers, and no solver."""
        return Step, tuple(self._replace(solved=Record(self.solved, self.forms), repair=None))


Step.__module__ = "rulebound.stored"


class Walk:
    """Starts in `initial` `[B, n]` at `stage`. `numbers` are what messages call the samples.

    With `skip`, a sample whose solve fails stays in the state that it had. With a `repairer`, one that is
    infeasible after its first window carries on from the nearest state that is feasible, and pays for the difference.

    Attributes:
        status: `[B]`, each sample's first failure; without one, FEASIBLE if any of its solves was.
        repaired: `[B]`, whether a sample has been moved.
    """

    def __init__(
        self,
        problem: Problem,
        initial: np.ndarray,
        stage: int = 0,
        *,
        skip: bool = False,
        numbers: range | None = None,
        repairer: Repairer | None = None,
    ) -> None:
        self.problem, self._skip, self._repairer = problem, skip, repairer
        self.numbers = numbers or range(len(initial))
        self.first = self.stage = stage
        self.state = np.array(initial, np.float64)
        self.warm_start: WarmStart | None = None
        self.backend: Backend | None = None
        self.status, self.repaired = np.zeros(len(initial), np.int8), np.zeros(len(initial), bool)
        self.failure: Exception | None = None

    def advance(self, targets: np.ndarray, uncertainty: np.ndarray, gradient: bool) -> Step:
        """Solve the next window, of `k` stages, for `[B, k, n]` and `[B, k, W]`. If that fails, the walk stays."""
        length, inputs = targets.shape[1], Inputs(self.state, targets, uncertainty)
        backend = self.problem.backend(self.stage, length)
        failed = None if self.failure is None else self.status > FEASIBLE
        if failed is not None:
            inputs = _with_stand_in(inputs, failed, backend.window.nominal)
        start = self.warm_start
        if start and self.backend and backend is not self.backend:
            start = backend.adopt(self.backend, start)
        solved = backend.solve(inputs, start, gradient)
        step = Step(self.stage, backend.window.forms, inputs, solved, solved.states, solved.cost, gradient)
        if failed is not None or np.count_nonzero(solved.status):
            step = self._mend(step._replace(failed=failed), backend)
        self.stage, self.state = self.stage + length, np.ascontiguousarray(step.states[:, -1])
        self.backend, self.warm_start = backend, solved.take_warm_start()
        return step

    def refuse(self, targets: np.ndarray) -> NoReturn:
        """Name the first of the next window's `targets` that is not finite."""
        sample, j, i = np.argwhere(~np.isfinite(targets))[0]
        raise ModelError(
            f'the target for "{self.problem.state_names[i]}" in stage {self.stage + j} of scenario '
            f"{self.numbers[sample]} is {targets[sample, j, i]}; check the policy and its learning rate"
        )

    def _mend(self, step: Step, backend: Backend) -> Step:
        """`step` with states and costs for the samples that were not solved."""
        status, states, cost, repair = step.solved.status.copy(), step.states.copy(), step.cost.copy(), None
        if step.failed is not None:
            status[step.failed], states[step.failed], cost[step.failed] = OPTIMAL, self.state[step.failed, None], 0.0
        infeasible = np.flatnonzero(status == INFEASIBLE)
        if self._repairer and self.stage > self.first and len(infeasible):
            repair = self._repairer(self.stage, backend, step.inputs, infeasible, step.has_gradient)
        if repair is not None:
            samples, solved, weight = repair
            is_mended = solved.status <= FEASIBLE
            states[samples], cost[samples] = solved.states[:, 1:], solved.cost[:, 1:]
            cost[samples, 0] += weight * solved.cost[:, 0]
            status[samples[is_mended]] = solved.status[is_mended]
            self.repaired[samples[is_mended]] = True
        if len(failed := np.flatnonzero(status > FEASIBLE)):
            self._fail(step, failed[0])
            states[failed], cost[failed] = self.state[failed, None], 0.0
        self.status = np.where(self.status > FEASIBLE, self.status, np.maximum(self.status, status)).astype(np.int8)
        return step._replace(states=states, cost=cost, repair=repair)

    def _fail(self, step: Step, sample: int) -> None:
        if self.failure is None or not self._skip:
            subproblem = Subproblem(self.problem, self.stage, self.numbers[sample], step.inputs.sample(sample))
            status, message = step.solved.status[sample], step.solved.message(sample)
            self.failure = subproblem.error(status, message, explain=not self._skip)
        if not self._skip:
            raise self.failure


def _with_stand_in(inputs: Inputs, failed: np.ndarray, nominal: Inputs) -> Inputs:
    """`inputs` with another sample in the place of each that has failed, since failing again would be slow."""
    stand_in = nominal if failed.all() else inputs.sample(int(failed.argmin()))
    fields = [field.copy() for field in inputs]
    for field, other in zip(fields, stand_in, strict=True):
        field[failed] = other
    return Inputs(*fields)
