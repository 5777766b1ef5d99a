"""The differentiable rollout: one mechanism for single shooting, multiple shooting and the deterministic equivalent."""

import functools
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rulebound._runtime.arguments import check_choice, check_count
from rulebound.errors import ModelError
from rulebound.modeling.labels import labels_in
from rulebound.multistage.model.arguments import check_labels
from rulebound.multistage.policies.policy import adapted, inner_policy
from rulebound.multistage.policies.target_policy import TargetPolicy
from rulebound.multistage.problem import Problem, check_problem
from rulebound.multistage.rollouts.path import Path
from rulebound.multistage.rollouts.pilots import Pilot, choose_pilot
from rulebound.multistage.rollouts.walk import Walk

MAX_BYTES = 2**33


class Journey(NamedTuple):
    """Checked arguments: `scenarios` `[B, T − stage, W]` of `problem`, from `initial` `[B, n]` at `stage` on."""

    problem: Problem
    scenarios: np.ndarray
    initial: np.ndarray
    stage: int = 0
    offset: int = 0  # What the policy adds to the problem's stages.
    feeds_targets: bool = False
    skip: bool = False

    def run(self, policy: Any, window: int, samples: range | None = None) -> Path:
        """The path of all scenarios, or of some."""
        part = slice(None) if samples is None else slice(samples.start, samples.stop)
        walk = Walk(self.problem, self.initial[part], self.stage, skip=self.skip, numbers=samples)
        pilot = choose_pilot(walk, policy, window, feeds_targets=self.feeds_targets)
        pilot.offset = self.offset
        path = follow(pilot, self.scenarios[part], window)
        if pricer := getattr(inner_policy(policy), "duals_with_cuts", None):
            path.pricer = functools.partial(pricer, offset=self.offset)
        return path


def follow(pilot: Pilot, scenarios: np.ndarray, window: int) -> Path:
    if (needed := len(scenarios) * pilot.walk.problem.bytes_per_scenario(window)) > MAX_BYTES:
        raise ModelError(
            f"a rollout of {len(scenarios):,} scenarios would hold about {needed / 2**30:,.0f} GB, past the limit "
            f"of {MAX_BYTES >> 30}; use smaller batches, or ms.evaluate, which works through them in parts"
        )
    return Path(pilot.walk, *pilot.run(scenarios, window))


def plan_journey(
    problem: Problem,
    policy: Any,
    scenarios: Any,
    initial_state: Any = None,
    first_stage: int | None = None,
    policy_state: str = "realized",
    on_failure: str = "raise",
) -> Journey:
    """Check the arguments that `rollout` and `evaluate` share."""
    check_problem(problem)
    feeds_targets = check_choice(policy_state, "policy_state", ("realized", "target")) == "target"
    problem = adapted(policy, problem if first_stage else problem.fitted(scenarios))
    first = 0 if first_stage is None else check_count(first_stage, "first_stage", 0)
    if problem.cycle is not None and first:
        problem = problem.with_horizon(max(first + _length(scenarios), problem.period))
    stage = offset = 0
    if first_stage is None:
        warn_if_shorter(problem, policy)
    elif first and _length(scenarios) == problem.horizon - first > 0:  # The scenarios cover the problem's later stages.
        if initial_state is None:
            raise ModelError(f"to start at stage {first}, pass the state in which it begins as initial_state=")
        check_labels(labels_in(scenarios, 2), problem.uncertainty_shapes, "a table in scenarios")
        stage, scenarios = first, _padded(scenarios, first)
    else:  # The problem is made of the policy's later stages alone.
        offset = first
    numbers = problem.check_scenarios(scenarios)[:, stage:]
    if offset and isinstance(own := inner_policy(policy), TargetPolicy) and offset + problem.horizon > own.horizon:
        raise ModelError(
            f"the policy has {own.horizon} stages, so from first_stage={offset} it cannot decide {problem.horizon} "
            f"more; pass only the stages that remain, as in scenarios[:, {offset}:]"
        )
    initial = problem.initial_states(numbers, initial_state)
    return Journey(problem, numbers, initial, stage, offset, feeds_targets=feeds_targets, skip=skips(on_failure))


def warn_if_shorter(problem: Problem, policy: Any) -> None:
    if isinstance(own := inner_policy(policy), TargetPolicy) and own.horizon > problem.period:
        warnings.warn(
            f"the policy was made for {own.horizon} stages, and takes this problem's {problem.period} for the first "
            "of them; pass first_stage=, the policy's number for the first stage that it is to decide",
            stacklevel=4,
        )


def _length(scenarios: Any) -> int:
    try:
        return int(np.shape(scenarios)[1])
    except (IndexError, ValueError):  # The check of the scenarios says what is wrong.
        return 0


def _padded(scenarios: Any, stages: int) -> Any:
    """`scenarios` after so many stages of zeros."""
    if isinstance(scenarios, Tensor):
        return torch.cat([scenarios.new_zeros(len(scenarios), stages, *scenarios.shape[2:]), scenarios], 1)
    array = np.asarray(scenarios)
    return np.concatenate([np.zeros((len(array), stages, *array.shape[2:]), array.dtype), array], 1)


def skips(on_failure: str) -> bool:
    return check_choice(on_failure, "on_failure", ("raise", "skip")) == "skip"


def rollout(
    problem: Problem,
    policy: Any,
    scenarios: Any,
    window: int = 1,
    *,
    initial_state: Any = None,
    first_stage: int | None = None,
    policy_state: str = "realized",
    on_failure: str = "raise",
) -> Path:
    """Run `policy` through `scenarios` `[B, T, W]`, solving `window` stages at a time. The result is differentiable.

    Args:
        policy: an `nn.Module`, an `ms.Policy`, or a tensor of targets `[B, T, n]`.
        window: 1 is single shooting, `problem.horizon` the deterministic equivalent, and between them lies multiple
            shooting. Inside a window the policy is fed its own previous target.
        initial_state: one state, or `[B, n]`, in place of the problem's.
        first_stage: the policy's stage at which the scenarios begin. They cover the stages of `problem` from that one
            on, or all of a `problem` that is made of the remaining stages alone. Costs are discounted to their start.
        policy_state: what the policy is fed at the start of a window: the "realized" state or its previous "target".
        on_failure: "skip" marks a scenario that cannot be solved in `path.failed`, and makes its costs NaN.
    """
    journey = plan_journey(problem, policy, scenarios, initial_state, first_stage, policy_state, on_failure)
    path = journey.run(policy, check_count(window, "window"))
    return path.to(scenarios.device) if isinstance(scenarios, Tensor) else path
