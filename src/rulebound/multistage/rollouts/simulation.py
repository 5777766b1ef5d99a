"""The differentiable rollout: one mechanism for single shooting, multiple shooting and the deterministic equivalent."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from rulebound._runtime.arguments import check_choice, check_count
from rulebound.errors import ModelError
from rulebound.multistage.backends.window import Backend, Inputs, Solved, WarmStart
from rulebound.multistage.policies.policy import Proposer
from rulebound.multistage.problem import Problem
from rulebound.multistage.rollouts.path import Path, Step, first_order
from rulebound.multistage.rollouts.subproblem import Subproblem

MAX_BYTES = 2**33


def _as_tensors(solved: Solved, targets: Tensor) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(solved.states.reshape(targets.shape).copy()), torch.from_numpy(solved.cost.copy())


class _Solution(torch.autograd.Function):
    """Ties a window's outgoing states `[B, k · n]` and costs `[B, k]` to its incoming state and targets."""

    @staticmethod
    def forward(ctx: Any, incoming: Tensor, targets: Tensor, solved: Solved) -> tuple[Tensor, Tensor]:
        ctx.solved = solved
        return _as_tensors(solved, targets)

    @staticmethod
    @first_order
    def backward(ctx: Any, states: Tensor, cost: Tensor) -> tuple[Tensor, Tensor, None]:
        incoming, targets = ctx.solved.pull_back(states.numpy().reshape(ctx.solved.states.shape), cost.numpy())
        return torch.from_numpy(incoming), torch.from_numpy(targets.reshape(states.shape)), None


class Walk:
    """A batch of scenarios on its way through the stages. `policy` may be a tensor of targets `[B, T, n]`.

    With `skip`, a sample whose solve fails is marked in `failed` and carries on from the state that it had.
    `numbers` are what messages call the samples.
    """

    def __init__(
        self,
        problem: Problem,
        policy: Any,
        initial: np.ndarray,
        policy_state: str = "realized",
        skip: bool = False,
        numbers: range | None = None,
    ) -> None:
        check_choice(policy_state, "policy_state", ("realized", "target"))
        self.problem, self._feed_targets, self._skip = problem, policy_state == "target", skip
        self.numbers = numbers or range(len(initial))
        self.stage = 0
        self.state = self.seen = torch.tensor(initial)  # What the next stage starts from, and what the policy is told.
        self.memory: Any = None
        self.noise: Sequence[Tensor] | None = None  # For each stage, what is added to the proposals.
        self.sensed: Callable[[Tensor], Tensor] = lambda value: value  # Applied to all that is fed back to the policy.
        self.warm_start: WarmStart | None = None
        self.backend: Backend | None = None
        self.failed = np.zeros(len(initial), bool)
        self.failure: Exception | None = None
        if isinstance(policy, Tensor | np.ndarray | list):
            targets = torch.as_tensor(policy, dtype=torch.float64, device="cpu")
            expected = [len(initial), problem.horizon, problem.state_size]
            if list(targets.shape) != expected:
                raise ModelError(f"targets must have shape {expected}, not {list(targets.shape)}")
            self._targets, self._proposer = targets.unbind(1), None
        else:
            self._proposer = Proposer(policy, problem)

    def run(self, scenarios: np.ndarray, window: int) -> Path:
        """Walk through all stages, `window` at a time."""
        if (needed := len(scenarios) * self.problem.bytes_per_scenario(window)) > MAX_BYTES:
            raise ModelError(
                f"a rollout of {len(scenarios):,} scenarios would hold about {needed / 2**30:,.0f} GB, past the limit "
                f"of {MAX_BYTES >> 30}; use smaller batches, or ms.evaluate, which works through them in parts"
            )
        steps = [self.advance(scenarios[:, first : first + window]) for first in range(0, self.problem.horizon, window)]
        return Path(self.problem, steps, self.failed, self.numbers)

    def advance(self, uncertainty: np.ndarray) -> Step:
        """Solve the next window, whose uncertainties are `[B, k, W]`. If that fails, the walk stays where it was."""
        (count, length, _), n = uncertainty.shape, self.problem.state_size
        proposals, targets, memory, seen = self._propose(uncertainty)
        inputs = Inputs(self.state.detach().numpy(), targets.detach().numpy().reshape(count, length, n), uncertainty)
        if not np.isfinite(inputs.targets).all():
            sample, j, i = np.argwhere(~np.isfinite(inputs.targets))[0]
            raise ModelError(
                f'the target for "{self.problem.state_names[i]}" in stage {self.stage + j} of scenario '
                f"{self.numbers[sample]} is {inputs.targets[sample, j, i]}; check the policy and its learning rate"
            )
        backend = self.problem.backend(self.stage, length)
        gradient = torch.is_grad_enabled() and (targets.requires_grad or self.state.requires_grad)
        if unpack_dual(targets).tangent is not None:
            raise RuntimeError("a rollout has no forward-mode derivatives; use backward")
        solved = backend.solve(inputs, self.warm_start if backend is self.backend else None, gradient)
        if solved.status.any():
            self._fail(backend, inputs, solved)
        states, cost = _Solution.apply(self.state, targets, solved) if gradient else _as_tensors(solved, targets)
        step = Step(self.stage, backend, inputs, solved, self.state, proposals, targets, states, cost)
        if self._proposer and self._proposer.policy and self._proposer.observes:
            weights = torch.from_numpy(self.problem.discount ** np.arange(self.stage, self.stage + length))
            memory = self._proposer.policy.observe(memory, self.sensed(cost @ weights))
        self.state = states if length == 1 else states[:, (length - 1) * n :]
        self.stage, self.memory = self.stage + length, memory
        self.seen = self._aimed(seen, self.state, self.stage - 1) if self._feed_targets else self.state
        self.backend, self.warm_start, solved.warm_start = backend, solved.warm_start, None
        return step

    def _propose(self, uncertainty: np.ndarray) -> tuple[Tensor, Tensor, Any, Tensor]:
        """The window's proposals and targets `[B, k · n]`, the memory after them, and the last target."""
        targets: list[Tensor] = []
        proposals, memory, seen = [], self.memory, self.seen
        for j in range(uncertainty.shape[1]):
            if j:
                seen = self._aimed(targets[-1], seen, self.stage + j - 1)
            if self._proposer is None:
                proposal = target = self._targets[self.stage + j]
            else:
                inputs = torch.cat([torch.from_numpy(uncertainty[:, j]), self.sensed(seen)], 1)
                noise = None if self.noise is None else self.noise[self.stage + j]
                proposal, target, memory = self._proposer(inputs, self.stage + j, memory, noise)
            proposals.append(proposal)
            targets.append(target)
        if len(targets) == 1:
            return proposal, target, memory, target
        return torch.cat(proposals, 1), torch.cat(targets, 1), memory, target

    def _aimed(self, targets: Tensor, known: Tensor, stage: int) -> Tensor:
        """The targets, with the last known value for any state that has none."""
        steered = self.problem.steered[stage]
        return targets if steered.all() else torch.where(torch.from_numpy(steered), targets, known)

    def _fail(self, backend: Backend, inputs: Inputs, solved: Solved) -> None:
        failed = solved.status.nonzero()[0]
        if self.failure is None or not self._skip:
            subproblem = Subproblem(self.problem, self.stage, self.numbers[failed[0]], inputs.sample(failed[0]))
            self.failure = subproblem.error(solved.status[failed[0]], solved.message(failed[0]), explain=not self._skip)
        if not self._skip:
            raise self.failure
        self.failed[failed] = True
        solved.states[failed], solved.cost[failed] = inputs.incoming[failed, None], 0.0


def skips(on_failure: str) -> bool:
    check_choice(on_failure, "on_failure", ("raise", "skip"))
    return on_failure == "skip"


def rollout(
    problem: Problem,
    policy: Any,
    scenarios: Any,
    window: int = 1,
    *,
    initial_state: Any = None,
    policy_state: str = "realized",
    on_failure: str = "raise",
) -> Path:
    """Run `policy` through `scenarios` `[B, T, W]`, solving `window` stages at a time. The result is differentiable.

    Args:
        policy: an `nn.Module`, an `ms.Policy`, or a tensor of targets `[B, T, n]`.
        window: 1 is single shooting, `problem.horizon` the deterministic equivalent, and between them lies multiple
            shooting. Inside a window the policy is fed its own previous target.
        initial_state: one state, or `[B, n]`, in place of the problem's.
        policy_state: what the policy is fed at the start of a window: the "realized" state or its previous "target".
        on_failure: "skip" marks a scenario that cannot be solved in `path.failed`, and makes its costs NaN.
    """
    numbers = problem.check_scenarios(scenarios)
    walk = Walk(problem, policy, problem.initial_states(numbers, initial_state), policy_state, skips(on_failure))
    path = walk.run(numbers, check_count(window, "window"))
    return path.to(scenarios.device) if isinstance(scenarios, Tensor) else path
