"""Ready-made callbacks for `train(..., record=...)`."""

import copy
import math
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import nn

from rulebound._runtime.arguments import check_callable, check_choice, check_count
from rulebound._runtime.files import check_writable
from rulebound.errors import ModelError
from rulebound.multistage.problem import Problem
from rulebound.multistage.rollouts.evaluation import Report, evaluate
from rulebound.multistage.rollouts.ranks import is_first_rank
from rulebound.multistage.rollouts.simulation import plan_journey
from rulebound.multistage.storage import save
from rulebound.multistage.training.logs import SampleLog

Record = Callable[[SampleLog, int, nn.Module], Any]
RecordLoss = Callable[[int, nn.Module, float, str], Any]

STRIDE = 25


def check_records(record: Record | Sequence[Record] | None, record_loss: RecordLoss | None) -> list[Record]:
    """All that `train` calls after a batch."""
    if record is None:
        record = ()
    records = list(record) if isinstance(record, Sequence) else [record]
    for function in records:
        check_callable(function, "record", "log", "iteration", "policy")
    if record_loss is None:
        return records
    check_callable(record_loss, "record_loss", "iteration", "policy", "loss", "tag")

    def record_both(log: SampleLog, iteration: int, policy: nn.Module) -> bool:
        losses = {"metrics/loss": log.cost, "metrics/training_loss": log.objective}
        return any([bool(record_loss(iteration, policy, loss, tag)) for tag, loss in losses.items()])

    return [*records, record_both]


class RolloutEvaluation:
    """Every `stride` batches, evaluates the policy on fixed scenarios. `options` are those of `evaluate`.

    `iterations`, `costs` and `violation_shares` list the results so far, and `report` is the latest.
    """

    __module__ = "rulebound.multistage"

    def __init__(
        self, problem: Problem, scenarios: Any, stride: int = STRIDE, policy_state: str = "realized", **options: Any
    ) -> None:
        check_choice(policy_state, "policy_state", ("realized", "target"))
        start = options.get("initial_state"), options.get("first_stage")
        self._problem, self._scenarios = problem, plan_journey(problem, None, scenarios, *start).scenarios
        self._options = {"policy_state": policy_state, **options}
        self.stride = check_count(stride, "stride")
        self.iterations: list[int] = []
        self.costs: list[float] = []
        self.violation_shares: list[float] = []
        self.report: Report | None = None
        self._last: SampleLog | None = None

    def __call__(self, log: SampleLog, iteration: int, policy: nn.Module) -> bool:
        if iteration % self.stride == 0 and (log is not self._last or log is None):  # Several callbacks may ask.
            self.report, self._last = evaluate(self._problem, policy, self._scenarios, **self._options), log
            self.iterations.append(iteration)
            self.costs.append(self.report.cost)
            self.violation_shares.append(self.report.violation_share)
        return False

    def state_dict(self) -> dict[str, Any]:
        return {name: list(getattr(self, name)) for name in ("iterations", "costs", "violation_shares")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class _Watcher:
    """Follows the cost of `evaluation`, or else the training cost averaged over each 25 batches."""

    _STORED: tuple[str, ...] = ("best", "iteration", "_recent")

    def __init__(self, evaluation: RolloutEvaluation | None) -> None:
        if evaluation is not None and not isinstance(evaluation, RolloutEvaluation):
            raise ModelError(f"evaluation must be an ms.RolloutEvaluation, but is {evaluation!r}")
        self._evaluation = evaluation
        self._recent: list[float] = []
        self.best, self.iteration = math.inf, 0

    def _measure(self, log: SampleLog, iteration: int, policy: nn.Module) -> float | None:
        """The cost, on the batches that have one."""
        if self._evaluation is not None:
            self._evaluation(log, iteration, policy)
            return None if iteration % self._evaluation.stride else self._evaluation.costs[-1]
        self._recent = [*self._recent[1 - STRIDE :], log.cost]
        return None if iteration % STRIDE else float(np.mean(self._recent))

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._STORED}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


class SaveBest(_Watcher):
    """Keeps the policy's `state_dict` from when its cost was lowest, in `weights` and, if given, in `file`.

    The cost is that of `evaluation`, or else the training cost over 25 batches. `best` and `iteration` tell of it.
    """

    __module__ = "rulebound.multistage"
    _STORED = (*_Watcher._STORED, "weights")

    def __init__(self, file: str | os.PathLike | None = None, evaluation: RolloutEvaluation | None = None) -> None:
        super().__init__(evaluation)
        self._file = None if file is None else check_writable(file)
        self.weights: dict[str, Any] | None = None

    def __call__(self, log: SampleLog, iteration: int, policy: nn.Module) -> bool:
        cost = self._measure(log, iteration, policy)
        improved = cost is not None and cost < self.best
        if cost is not None and improved:
            self.best, self.iteration = cost, iteration
        if improved or self.weights is None:  # A run too short to be measured still leaves a policy.
            self.weights = copy.deepcopy(policy.state_dict())
            if self._file is not None and is_first_rank():
                save(self.weights, self._file)
        return False

    def restore(self, policy: nn.Module) -> None:
        """Load the best weights into `policy`."""
        if self.weights is None:
            raise ModelError("SaveBest has seen no batch yet; pass it to train in record=")
        policy.load_state_dict(self.weights)


class StopOnStall(_Watcher):
    """Stops training once `patience` batches have not lowered the cost by the fraction `tolerance`.

    The cost is that of `evaluation`, or else the training cost over 25 batches.
    """

    __module__ = "rulebound.multistage"

    def __init__(
        self, patience: int = 200, tolerance: float = 1e-4, evaluation: RolloutEvaluation | None = None
    ) -> None:
        super().__init__(evaluation)
        if not 0 <= tolerance < 1:
            raise ModelError(f"tolerance must be a fraction in [0, 1), but is {tolerance!r}")
        self._patience, self._tolerance = check_count(patience, "patience"), tolerance

    def __call__(self, log: SampleLog, iteration: int, policy: nn.Module) -> bool:
        cost = self._measure(log, iteration, policy)
        if cost is not None and cost + self._tolerance * abs(cost) < self.best:
            self.best, self.iteration = cost, iteration
        return cost is not None and iteration - self.iteration >= self._patience
