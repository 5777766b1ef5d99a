"""A pilot asks a policy for targets, takes a `Walk` through them, and ties the result to autograd."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from rulebound._runtime.devices import move
from rulebound.errors import ModelError
from rulebound.multistage.policies.compiled import Compiled, compile_policy
from rulebound.multistage.policies.network import Tape
from rulebound.multistage.policies.policy import Proposer
from rulebound.multistage.policies.target_policy import TargetPolicy
from rulebound.multistage.rollouts.path import Fields, first_order
from rulebound.multistage.rollouts.walk import Step, Walk

_NO_COST, _NO_NOISE = np.zeros(0), np.zeros((0, 0))


class Pilot(ABC):
    """Runs one policy along `walk`.

    Attributes:
        memory: the policy's.
        offset: what is added to the walk's stage to give the policy's.
        lag: by how many stages the walk is behind the true count, since it was put back to the start of a cycle.
        noise: `[T, B, n]`, added to the proposals, for the stages from the walk's first on.
        feedback: whether gradients flow through what the policy is told of states and costs.
    """

    def __init__(self, walk: Walk) -> None:
        self.walk = walk
        self.memory: Any = None
        self.offset = self.lag = 0
        self.noise: np.ndarray | None = None
        self.feedback = True

    @abstractmethod
    def advance(self, uncertainty: np.ndarray) -> Step:
        """Decide the next window, whose uncertainties are `[B, k, W]`. If that fails, nothing has changed."""

    @abstractmethod
    def run(self, scenarios: np.ndarray, window: int) -> tuple[list[Step], Fields]:
        """Walk through `scenarios` `[B, T, W]`, `window` stages at a time."""

    def _policy_stage(self, stage: int) -> int:
        return self.walk.problem.position(stage) + self.offset


def choose_pilot(walk: Walk, policy: Any, window: int = 1, *, feeds_targets: bool = False) -> Pilot:
    """Its walk must run in the present mode of autograd."""
    if window == 1 and not feeds_targets:
        compiled = compile_policy(policy, walk.problem, gradient=torch.is_grad_enabled())
        if compiled:
            return NetworkPilot(walk, policy, compiled)
    return TorchPilot(walk, policy, feeds_targets)


def is_fixed(policy: Any) -> bool:
    """Whether `policy` is a table of targets `[B, T, n]`."""
    return isinstance(policy, Tensor | np.ndarray | list)


class TorchPilot(Pilot):
    """For any policy, or a table of targets. With `feeds_targets` a policy is told its last target as the state."""

    def __init__(self, walk: Walk, policy: Any, feeds_targets: bool) -> None:
        super().__init__(walk)
        self._feeds_targets = feeds_targets
        if is_fixed(policy):
            problem = walk.problem
            targets = policy if isinstance(policy, Tensor) else torch.as_tensor(policy, dtype=torch.float64)
            expected = [len(walk.state), problem.horizon - walk.first, problem.state_size]
            if list(targets.shape) != expected:
                raise ModelError(f"targets must have shape {expected}, not {list(targets.shape)}")
            self._targets, self._proposer = move(targets, "cpu", torch.float64).unbind(1), None
        else:
            self._proposer = Proposer(policy, walk.problem)

    def advance(self, uncertainty: np.ndarray) -> Step:
        state = torch.from_numpy(self.walk.state)
        return self._advance(uncertainty, state, state)[0]

    def run(self, scenarios: np.ndarray, window: int) -> tuple[list[Step], Fields]:
        (count, horizon, _), n = scenarios.shape, self.walk.problem.state_size
        initial = state = seen = torch.tensor(self.walk.state)  # `seen` is what the policy is told of `state`.
        steps, parts = [], []
        for first in range(0, horizon, window):
            step, part, last_target = self._advance(scenarios[:, first : first + window], state, seen)
            steps.append(step)
            parts.append(part)
            length = step.cost.shape[1]
            seen = state = part.states if length == 1 else part.states[:, (length - 1) * n :]
            if self._feeds_targets:
                seen = self._aimed(last_target, state, self.walk.stage - 1)
        proposals, targets, states, cost = zip(*parts, strict=True)
        return steps, Fields(
            proposals=torch.cat(proposals, 1).view(count, horizon, n),
            targets=torch.cat(targets, 1).view(count, horizon, n),
            states=torch.cat([initial, *states], 1).view(count, horizon + 1, n),
            cost=torch.cat(cost, 1),
        )

    def _advance(self, uncertainty: np.ndarray, state: Tensor, seen: Tensor) -> tuple[Step, Fields, Tensor]:
        """The window's step, its fields with the stages side by side as `[B, k · n]`, and its last target."""
        walk, (count, length, _) = self.walk, uncertainty.shape
        proposals, targets, memory, last_target = self._propose(uncertainty, seen)
        numbers = targets.detach().numpy().reshape(count, length, walk.problem.state_size)
        if not np.isfinite(numbers).all():
            walk.refuse(numbers)
        if unpack_dual(targets).tangent is not None:
            raise RuntimeError("a rollout has no forward-mode derivatives; use backward")
        gradient = torch.is_grad_enabled() and (targets.requires_grad or state.requires_grad)
        step = walk.advance(numbers, uncertainty, gradient)
        states, cost = _Solution.apply(state, targets, step) if gradient else _as_tensors(step, targets)
        if self._proposer and self._proposer.policy and self._proposer.observes:
            elapsed = self.offset + self.lag
            weights = torch.from_numpy(walk.problem.discount ** (np.arange(step.first, walk.stage) + elapsed))
            memory = self._proposer.policy.observe(memory, self._sensed(cost @ weights))
        self.memory = memory
        return step, Fields(proposals, targets, states, cost), last_target

    def _propose(self, uncertainty: np.ndarray, seen: Tensor) -> tuple[Tensor, Tensor, Any, Tensor]:
        """The window's proposals and targets `[B, k · n]`, the memory after them, and the last target."""
        targets: list[Tensor] = []
        proposals, memory, walk = [], self.memory, self.walk
        for j, stage in enumerate(range(walk.stage, walk.stage + uncertainty.shape[1])):
            if j:
                seen = self._aimed(targets[-1], seen, stage - 1)
            if self._proposer is None:
                proposal = target = self._targets[stage - walk.first]
            else:
                inputs = torch.cat([torch.from_numpy(uncertainty[:, j]), self._sensed(seen)], 1)
                noise = None if self.noise is None else torch.from_numpy(self.noise[stage - walk.first])
                proposal, target, memory = self._proposer(inputs, self._policy_stage(stage), memory, noise)
            proposals.append(proposal)
            targets.append(target)
        if len(targets) == 1:
            return proposal, target, memory, target
        return torch.cat(proposals, 1), torch.cat(targets, 1), memory, target

    def _sensed(self, value: Tensor) -> Tensor:
        return value if self.feedback else value.detach()

    def _aimed(self, targets: Tensor, known: Tensor, stage: int) -> Tensor:
        """The targets, with the last known value for any state that has none."""
        steered = self.walk.problem.steered[stage]
        return targets if steered.all() else torch.where(torch.from_numpy(steered), targets, known)


def _as_tensors(step: Step, targets: Tensor) -> tuple[Tensor, Tensor]:
    return torch.from_numpy(step.states.reshape(targets.shape).copy()), torch.from_numpy(step.cost.copy())


class _Solution(torch.autograd.Function):
    """Ties a window's outgoing states `[B, k · n]` and costs `[B, k]` to its incoming state and targets."""

    @staticmethod
    def forward(ctx: Any, incoming: Tensor, targets: Tensor, step: Step) -> tuple[Tensor, Tensor]:
        ctx.step = step
        return _as_tensors(step, targets)

    @staticmethod
    @first_order
    def backward(ctx: Any, states: Tensor, cost: Tensor) -> tuple[Tensor, Tensor, None]:
        incoming, targets = ctx.step.pull_back(states.numpy().reshape(ctx.step.states.shape), cost.numpy())
        return torch.from_numpy(incoming), torch.from_numpy(targets.reshape(states.shape)), None


class NetworkPilot(Pilot):
    """For a `TargetPolicy` as kernels, one stage at a time. To autograd the whole walk is one operation."""

    def __init__(self, walk: Walk, policy: TargetPolicy, compiled: Compiled) -> None:
        super().__init__(walk)
        self.network, self._rule, self.watch = compiled
        self._policy, self._observes = policy, policy.observes_cost
        self._scratch = self.network.new_tape(1, 1)

    def advance(self, uncertainty: np.ndarray) -> Step:
        return self._advance(uncertainty, None)[0]

    def run(self, scenarios: np.ndarray, window: int) -> tuple[list[Step], Fields]:
        (count, horizon, _), parameters, initial = scenarios.shape, self.network.parameters, self.walk.state
        needs_gradient = torch.is_grad_enabled() and any(parameter.requires_grad for parameter in parameters)
        tape = self.network.new_tape(horizon, count) if needs_gradient else None
        walked = [self._advance(scenarios[:, t : t + 1], tape) for t in range(horizon)]
        steps, proposals, targets = zip(*walked, strict=True)
        arrays = [
            np.concatenate(proposals, 1),
            np.concatenate(targets, 1),
            np.concatenate([initial[:, None], *(step.states for step in steps)], 1),
            np.concatenate([step.cost for step in steps], 1),
        ]
        if tape is None:
            return list(steps), Fields(*map(torch.from_numpy, arrays))
        return list(steps), Fields(*_Walked.apply(self, steps, tape, arrays, *parameters))

    def _advance(self, uncertainty: np.ndarray, tape: Tape | None) -> tuple[Step, np.ndarray, np.ndarray]:
        walk, scales = self.walk, self.network.scales
        stage, page = self._policy_stage(walk.stage), walk.stage - walk.first
        if stage >= len(scales.clock):
            raise self._policy.mismatch([len(walk.state), len(scales.mean)], stage)
        spent = self._spent(stage) if self._observes else _NO_COST
        noise = _NO_NOISE if self.noise is None else self.noise[page]
        revealed = np.ascontiguousarray(uncertainty[:, 0], np.float64)
        record, page = (self._scratch, 0) if tape is None else (tape, page)
        proposals, targets, finite = self.network.propose(stage, revealed, walk.state, spent, noise, record, page)
        if self._rule:
            proposals, targets = (part[:, None] for part in self._rule(proposals[:, 0], revealed, walk.state, stage))
        if not finite:
            walk.refuse(proposals)
        step = walk.advance(targets, uncertainty, tape is not None)
        total = torch.from_numpy(spent + self._weight(step) * step.cost[:, 0]) if self._observes else None
        self.memory = None, total  # As a `TargetPolicy` keeps it: no recurrent state, and the cost so far.
        return step, proposals, targets

    def _spent(self, stage: int) -> np.ndarray:
        if self.memory is None or self.memory[1] is None:
            return np.full(len(self.walk.state), self.network.scales.cost_scales[stage])
        return self.memory[1].numpy()

    def _weight(self, step: Step) -> float:
        return self.walk.problem.discount ** (step.first + self.offset + self.lag)

    def pull_back(
        self, steps: Sequence[Step], tape: Tape, unclamped: np.ndarray, gradients: Sequence[np.ndarray]
    ) -> list[np.ndarray]:
        """The parameters' gradients from those in the `Fields`, by the adjoint method, from the last stage back."""
        proposals, targets, states, cost = gradients
        deltas, state = np.empty_like(tape.values), np.zeros_like(steps[0].inputs.incoming)
        spent = np.zeros(len(state)) if self._observes and self.feedback else _NO_COST
        direct = proposals + targets * unclamped
        for t, step in reversed(list(enumerate(steps))):
            paid = cost[:, t] + self._weight(step) * spent if len(spent) else cost[:, t]
            incoming, aimed = step.pull_back((state + states[:, t + 1])[:, None], paid[:, None])
            state, proposed = np.array(incoming, order="C"), direct[:, t] + aimed[:, 0] * unclamped[:, t]
            told = state if self.feedback else np.zeros_like(state)
            self.network.pull_back(np.ascontiguousarray(proposed), tape, deltas, t, told, spent)
        return self.network.gradients(tape, deltas)


class _Walked(torch.autograd.Function):
    """Ties the fields of a `NetworkPilot`'s walk to the policy's parameters."""

    @staticmethod
    def forward(
        ctx: Any, pilot: NetworkPilot, steps: Sequence[Step], tape: Tape, arrays: list[np.ndarray], *parameters: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.walked = pilot, steps, tape, arrays[0] == arrays[1]
        ctx.save_for_backward(*parameters)
        return tuple(map(torch.from_numpy, arrays))

    @staticmethod
    @first_order
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # Raises if a parameter has been changed since.
        pilot, steps, tape, unclamped = ctx.walked
        found = pilot.pull_back(steps, tape, unclamped, [gradient.numpy() for gradient in gradients])
        return None, None, None, None, *map(torch.from_numpy, found)
