"""`TargetPolicy`: a linear rule, an MLP or an LSTM that takes its scales from the problem."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rulebound._runtime.arguments import check_choice, check_count
from rulebound._runtime.devices import move
from rulebound.errors import ModelError
from rulebound.multistage.policies.clock import clock_of, drift_of
from rulebound.multistage.policies.policy import Policy, policy_input_dim
from rulebound.multistage.problem import Problem, check_problem

_LSTM_WIDTH = 32
_GAINS = (4.0, 2.0)  # On torch's initial weights in the first layers, which are too nearly linear to place kinks soon.

# From the network's proposals `[B, n]`, the uncertainty, the state and the stage, to proposals and targets.
Rule = Callable[[np.ndarray, np.ndarray, np.ndarray, int], tuple[np.ndarray, np.ndarray]]


class TargetPolicy(Policy):
    """`target = state + drift[stage] + step · network(uncertainty, state, stage)`, kept within the state's bounds.

    The drift, the step and the inputs' normalisation come from `problem.calibration` and are stored with the weights,
    which are float64. The network starts at zero, so the first policy follows the average path of perfect foresight.
    Once it has been trained stage by stage under a risk measure, it also sees the cost so far.

    Args:
        hidden: the widths of the hidden layers. With `()` the rule is linear, with an intercept that varies in time.
        memory: "lstm" adds a recurrent cell, for uncertainty whose past tells of its future.
    """

    __module__ = "rulebound.multistage"

    exploration = 0.05

    mean: Tensor
    spread: Tensor
    clock: Tensor
    drift: Tensor
    step: Tensor
    lower: Tensor
    upper: Tensor
    cost_scales: Tensor
    risk_averse: Tensor

    def __init__(self, problem: Problem, hidden: Sequence[int] = (64, 64), memory: str | None = None) -> None:
        super().__init__()
        check_problem(problem)
        check_choice(memory, "memory", (None, "lstm"))
        if not isinstance(hidden, Sequence):
            raise ModelError(f"hidden must list the layers' widths, as in (64, 64), but is {hidden!r}")
        scales, n = problem.calibration, problem.state_size
        if n == 0:
            raise ModelError("the problem has no state for a policy to steer; ms.myopic solves it")
        clock, listed = clock_of(problem), slice(problem.period)
        buffers = {
            "mean": np.concatenate([scales.uncertainty_mean, scales.state_mean]),
            "spread": np.concatenate([scales.uncertainty_spread, scales.state_spread]),
            "clock": clock,
            "drift": drift_of(problem, clock),
            "step": scales.step,
            "cost_scales": np.append(scales.cost_so_far[listed], scales.cost_spread),
            "risk_averse": np.array(False),
            "lower": problem.state_bounds[0, listed],
            "upper": problem.state_bounds[1, listed],
        }
        for name, value in buffers.items():
            self.register_buffer(name, torch.tensor(value).contiguous())
        width = policy_input_dim(problem) + self.clock.shape[1]
        self.cell = nn.LSTMCell(width, _LSTM_WIDTH) if memory else None
        widths = [width + (_LSTM_WIDTH if memory else 0), *(check_count(size, "a layer's width") for size in hidden)]
        self.layers = nn.ModuleList(itertools.starmap(nn.Linear, itertools.pairwise(widths)))
        self.head = nn.Linear(widths[0] + (widths[-1] if hidden else 0), n)
        with torch.no_grad():
            for layer, gain in zip(self.layers, _GAINS, strict=False):
                layer.get_parameter("weight").mul_(gain)
                layer.get_parameter("bias").mul_(gain)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        self.double()

    def forward(self, inputs: Tensor, stage: int = 0, memory: Any = None) -> tuple[Tensor, Any]:
        """Proposals `[..., n]` from inputs `[..., W + n]`, in the inputs' dtype, and the next memory."""
        if inputs.shape[-1:] != self.mean.shape or not 0 <= stage < len(self.clock):
            raise self.mismatch(list(inputs.shape), stage)
        given, (recurrent, spent) = inputs.to(self.mean.dtype), memory or (None, None)
        if spent is None and stage and self.observes_cost:  # Started late, it takes the cost so far for the usual one.
            spent = move(self.cost_scales[stage], "cpu", torch.float64).expand(inputs.shape[:-1])
        clock = self.clock[stage].expand(*inputs.shape[:-1], -1)
        if spent is not None:
            excess = (move(spent, given.device, given.dtype) - self.cost_scales[stage]) / self.cost_scales[-1]
            clock = torch.cat([excess[..., None], clock[..., 1:]], -1)
        features = torch.cat([(given - self.mean) / self.spread, clock], -1)
        if self.cell is not None:
            recurrent = self.cell(features.reshape(-1, features.shape[-1]), recurrent)
            features = torch.cat([features, recurrent[0].view(*inputs.shape[:-1], _LSTM_WIDTH)], -1)
        hidden = features
        for layer in self.layers:
            hidden = functional.silu(layer(hidden))
        change = self.head(torch.cat([features, hidden], -1) if self.layers else features)
        proposals = torch.addcmul(given[..., -len(self.step) :] + self.drift[stage], change, self.step)
        return proposals.to(inputs.dtype), (recurrent, spent)

    def restrict(self, proposals: Tensor, inputs: Tensor, stage: int) -> Tensor:
        return proposals.clamp(self.lower[stage], self.upper[stage])

    @property
    def observes_cost(self) -> bool:  # type: ignore[override]
        return bool(self.risk_averse)

    def observe(self, memory: Any, cost: Tensor) -> Any:
        recurrent, spent = memory
        return recurrent, cost if spent is None else spent + cost

    def expect_risk(self) -> None:
        self.risk_averse.fill_(True)

    def numpy_rule(self) -> Rule | None:
        """What a subclass adds to `forward` and `restrict`, in NumPy. With it, the network runs as a kernel wherever
        no gradient is wanted. Only a definition in the policy's own class counts.
        """
        return None

    @property
    def horizon(self) -> int:
        return len(self.clock)

    def mismatch(self, shape: list[int], stage: int) -> ModelError:
        return ModelError(
            f"this TargetPolicy takes {len(self.mean)} inputs in each of {len(self.clock)} stages, but got shape "
            f"{shape} in stage {stage}; it was built for another problem"
        )
