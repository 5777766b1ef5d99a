"""Judging a policy stage by stage, as deployment runs it, and the two bounds to hold it against."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rulebound._runtime.threads import thread_count
from rulebound.errors import ModelError
from rulebound.multistage.model.risk import MEAN, CVaR, check_risk
from rulebound.multistage.problem import Problem
from rulebound.multistage.rollouts.ranks import Ranks
from rulebound.multistage.rollouts.simulation import Walk, skips

MAX_VIOLATION_SHARE = 0.05
_BREACH_TOLERANCE = 1e-7  # The solvers' own feasibility tolerance.
_CHUNK_BYTES = 2**27
_MAX_CHUNK = 4096


@dataclass(frozen=True, eq=False)
class Report:
    """How a policy did on `B` scenarios. Costs are discounted totals, and skipped scenarios are NaN in the arrays."""

    costs: np.ndarray  # [B], without the target penalty and with the price of breaches.
    penalties: np.ndarray  # [B]
    states: np.ndarray  # [B, T + 1, n]
    breaches: dict[str, np.ndarray]  # For each soft constraint, its size of breach in each scenario and stage [B, T].
    state_names: list[str]
    risk: CVaR = MEAN

    @property
    def cost(self) -> float:
        """The mean of `costs`, or the risk measure of them if one was given."""
        return self.risk(self._solved(self.costs))

    @property
    def stderr(self) -> float:
        """The standard error of `cost`, if the scenarios are independent."""
        return self.risk.stderr(self._solved(self.costs))

    @property
    def mean(self) -> float:
        return float(self._solved(self.costs).mean())

    @property
    def penalty(self) -> float:
        return float(self._solved(self.penalties).mean())

    @property
    def violation_share(self) -> float:
        return violation_share(self.mean, self.penalty)

    @property
    def breach_counts(self) -> dict[str, int]:
        """For each soft constraint, the number of scenarios that break it in some stage."""
        return {name: int((sizes > _BREACH_TOLERANCE).any(1).sum()) for name, sizes in self.breaches.items()}

    @property
    def skipped(self) -> int:
        return int(np.isnan(self.costs).sum())

    def _solved(self, values: np.ndarray) -> np.ndarray:
        return values[~np.isnan(self.costs)]

    def __repr__(self) -> str:
        measure = "mean" if self.risk == MEAN else f"mean {self.mean:,.7g}, {self.risk}"
        lines = [
            f"{measure} cost {self.cost:,.7g} ± {self.stderr:.2g} over {len(self.costs) - self.skipped:,} scenarios; "
            f"violation share {self.violation_share:.2g}"
        ]
        if self.violation_share > MAX_VIOLATION_SHARE:
            lines.append("The targets are not being followed: the stages, more than the policy, decide the states.")
        for name, count in self.breach_counts.items():
            largest = np.nanmax(self.breaches[name])
            lines.append(
                f'"{name}" is breached in {count:,} scenarios' + (f", by up to {largest:.4g}." if count else ".")
            )
        if self.skipped:
            lines.append(f"{self.skipped:,} scenarios could not be solved, and are left out.")
        return "\n".join(lines)


def violation_share(cost: float, penalty: float) -> float:
    return penalty / (abs(cost) + penalty) if penalty else 0.0


@contextlib.contextmanager
def in_mode(policy: Any, *, training: bool) -> Iterator[None]:
    """Put a policy in training or evaluation mode, and then each of its modules back as it was."""
    modules = list(policy.modules()) if isinstance(policy, nn.Module) else []
    modes = [module.training for module in modules]
    if any(mode != training for mode in modes):
        policy.train(training)
    try:
        yield
    finally:
        for module, mode in zip(modules, modes, strict=True):
            if module.training != mode:
                module.training = mode


def evaluate(
    problem: Problem,
    policy: Any,
    scenarios: Any,
    policy_state: str = "realized",
    *,
    risk: CVaR | None = None,
    initial_state: Any = None,
    on_failure: str = "raise",
    distributed: bool = True,
) -> Report:
    """Run `policy`, in evaluation mode, one stage at a time through `scenarios` `[B, T, W]`.

    The arguments are those of `rollout`, and `risk` makes the report's `cost` that measure in place of the mean. In a
    process group every rank must call this with the same scenarios, unless `distributed` is false; all get the report.
    """
    measure = check_risk(risk)
    with in_mode(policy, training=False):
        fields = _simulate(problem, policy, scenarios, 1, initial_state, policy_state, on_failure, Ranks(distributed))
    breaches = dict(zip(_soft_names(problem), fields[3:], strict=True))
    return Report(fields[0], fields[1], fields[2], breaches, problem.state_names, measure)


def perfect_foresight(problem: Problem, scenarios: Any, *, initial_state: Any = None) -> np.ndarray:
    """`[B]`: each scenario's least cost if it were known from the start. No policy can do better."""
    return _without_targets(problem, scenarios, problem.horizon, initial_state)


def myopic(problem: Problem, scenarios: Any, *, initial_state: Any = None) -> np.ndarray:
    """`[B]`: each scenario's cost if every stage minds only its own. A good policy does better on average."""
    return _without_targets(problem, scenarios, 1, initial_state)


def _without_targets(problem: Problem, scenarios: Any, window: int, initial_state: Any) -> np.ndarray:
    numbers = problem.check_scenarios(scenarios)
    targets = torch.zeros((), dtype=torch.float64).expand(len(numbers), problem.horizon, problem.state_size)
    free = problem.with_penalty(0.0)
    return _simulate(free, targets, numbers, window, initial_state, "realized", "raise", Ranks(shared=False))[0]


def _soft_names(problem: Problem) -> list[str]:
    return list({name: None for form in dict.fromkeys(problem.forms) for name in form.breaches})


def _simulate(
    problem: Problem,
    policy: Any,
    scenarios: Any,
    window: int,
    initial_state: Any,
    policy_state: str,
    on_failure: str,
    ranks: Ranks,
) -> list[np.ndarray]:
    """Costs, penalties, states and each soft constraint's breaches, computed a part of the scenarios at a time."""
    numbers = problem.check_scenarios(scenarios)
    if not len(numbers):
        raise ModelError("there are no scenarios to take a cost over")
    initial, skip = problem.initial_states(numbers, initial_state), skips(on_failure)
    fixed = isinstance(policy, Tensor | np.ndarray | list)
    if fixed and len(policy) != len(numbers):
        raise ModelError(f"there are targets for {len(policy)} scenarios, but {len(numbers)} scenarios")
    chunk = int(
        np.clip(_CHUNK_BYTES // problem.bytes_per_scenario(window), min(thread_count(), len(numbers)), _MAX_CHUNK)
    )
    mine = ranks.share(len(numbers))

    @torch.no_grad()
    def run(samples: range) -> tuple[list[np.ndarray], Exception | None]:
        part = slice(samples.start, samples.stop)
        walk = Walk(problem, policy[part] if fixed else policy, initial[part], policy_state, skip, samples)
        path = walk.run(numbers[part], window)
        states = path.states.masked_fill(path.failed[:, None, None], torch.nan)
        fields = [path.cost.sum(1), path.penalty.sum(1), states, *map(path.breach, _soft_names(problem))]
        return [field.numpy() for field in fields], walk.failure

    gathered = ranks.gather(lambda: [run(mine[start : start + chunk]) for start in range(0, len(mine), chunk)])
    parts, failures = zip(*(result for results in gathered for result in results), strict=True)
    fields = [np.concatenate(field) for field in zip(*parts, strict=True)]
    if np.isnan(fields[0]).all():
        raise failures[0]
    return fields
