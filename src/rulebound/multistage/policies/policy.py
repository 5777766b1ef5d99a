"""What a policy is, and how any `nn.Module` becomes one."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rulebound._runtime.arguments import check_count
from rulebound._runtime.devices import move
from rulebound.errors import ModelError
from rulebound.multistage.problem import Problem


class Policy(nn.Module):
    """A policy that knows the stage number and carries a memory. Subclasses define `forward`; the rest is optional."""

    __module__ = "rulebound.multistage"

    exploration = 0.0  # The noise that `train` adds to proposals at first, as a share of each state's typical step.
    observes_cost = False  # Whether rollouts call `observe`.

    def forward(self, inputs: Tensor, stage: int, memory: Any) -> tuple[Tensor, Any]:
        """From `cat([uncertainty, state], -1)` `[B, W + n]`, propose targets `[B, n]` and return the next memory.

        `stage` counts from 0, where `memory` is None. A memory made of tensors, tuples, lists and dictionaries can be
        stored by a `Controller`.
        """
        raise NotImplementedError("a subclass of ms.Policy must define forward(inputs, stage, memory)")

    def restrict(self, proposals: Tensor, inputs: Tensor, stage: int) -> Tensor:
        """The targets that the proposals stand for, such as the nearest within bounds.

        A clamp inside `forward` has no gradient beyond its bounds, so a proposal that strays there stays there. One
        made here does no such harm, because training draws proposals back to their targets.
        """
        return proposals

    def observe(self, memory: Any, cost: Tensor) -> Any:
        """The memory after a window has been solved at a discounted operating cost of `cost` `[B]`."""
        return memory

    def preference(self, scenarios: Tensor, states: Tensor) -> Tensor | float:
        """A small cost `[B]`, for training alone, that settles ties between equally cheap paths.

        `scenarios` are `[B, T, W]` and `states` `[B, T + 1, n]`, both float64 on the CPU.
        """
        return 0.0

    def expect_risk(self) -> None:
        """`train` calls this before it minimises a risk measure, under which the cost so far bears on decisions."""

    def adapt(self, problem: Problem) -> Problem:
        """The problem whose stages carry out this policy's targets: `problem`, or a copy with other penalties."""
        return problem


def policy_input_dim(problem: Problem | int, states: int | None = None) -> int:
    """The width of a policy's input: of a problem, or of so many uncertainties and states."""
    if isinstance(problem, Problem):
        return problem.uncertainty_size + problem.state_size
    return check_count(problem, "the number of uncertainties", 0) + check_count(states, "the number of states", 0)


class Proposer:
    """Calls any kind of policy in its own dtype and on its own device, and checks what it returns."""

    def __init__(self, policy: Any, problem: Problem) -> None:
        if not callable(policy):
            raise ModelError(f"a policy must be an nn.Module or a tensor of targets, but is {type(policy).__name__}")
        self._call, self._problem = policy, problem
        self.policy = inner_policy(policy)
        self.observes = self.policy is not None and self.policy.observes_cost
        tensors = itertools.chain(policy.parameters(), policy.buffers()) if isinstance(policy, nn.Module) else ()
        like = next((tensor for tensor in tensors if tensor.is_floating_point()), torch.zeros((), dtype=torch.float64))
        self._place = like.device, like.dtype
        self._is_plain = like.is_cpu and like.dtype == torch.float64

    def __call__(self, inputs: Tensor, stage: int, memory: Any, noise: Tensor | None) -> tuple[Tensor, Tensor, Any]:
        """The proposals and the targets, both float64 on the CPU, and the next memory."""
        inputs = inputs if self._is_plain else move(inputs, *self._place)
        try:
            result = self._call(inputs) if self.policy is None else self._call(inputs, stage, memory)
        except RuntimeError as error:
            if "shapes cannot be multiplied" not in str(error):
                raise
            raise ModelError(
                f"the policy failed on its input of width {inputs.shape[1]}, which is ms.policy_input_dim(problem): "
                f"{error}"
            ) from error
        if self.policy is not None:
            if not isinstance(result, tuple) or len(result) != 2:
                raise ModelError("the forward of an ms.Policy must return (targets, memory)")
            result, memory = result
        if not isinstance(result, Tensor) or result.shape != (len(inputs), self._problem.state_size):
            found = list(result.shape) if isinstance(result, Tensor) else type(result).__name__
            raise ModelError(
                f"the policy must return targets of shape [{len(inputs)}, {self._problem.state_size}], one for each "
                f"state, but in stage {stage} it returned {found}"
            )
        if noise is not None:
            result = result + move(noise, result.device, result.dtype)
        targets = result if self.policy is None else self.policy.restrict(result, inputs, stage)
        return _widened(result), _widened(targets), memory


def _widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_cpu and tensor.dtype == torch.float64 else move(tensor, "cpu", torch.float64)


def unwrapped(module: Any) -> Any:
    """`module`, or what it wraps for DDP or `torch.compile`."""
    while isinstance(module, nn.parallel.DistributedDataParallel) or hasattr(module, "_orig_mod"):
        module = module._orig_mod if hasattr(module, "_orig_mod") else module.module
    return module


def inner_policy(module: Any) -> Policy | None:
    """The `Policy` that `module` is or wraps."""
    return inner if isinstance(inner := unwrapped(module), Policy) else None


def adapted(policy: Any, problem: Problem) -> Problem:
    return problem if (inner := inner_policy(policy)) is None else inner.adapt(problem)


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
