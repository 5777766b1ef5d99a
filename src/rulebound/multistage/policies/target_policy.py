"""`TargetPolicy`: a linear rule, an MLP or an LSTM that takes its scales from the problem."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rulebound._runtime.arguments import check_choice, check_count
from rulebound._runtime.devices import move
from rulebound.errors import ModelError
from rulebound.multistage.policies.network import Network, Scales
from rulebound.multistage.policies.policy import Policy, policy_input_dim
from rulebound.multistage.problem import Problem

_KNOTS = 25  # Up to this horizon every stage has an input of its own; beyond it, neighbours share them.
_COUNTDOWN = (1.0, 4.0, 16.0)  # Stages over which the inputs that announce the end fade in.
_LSTM_WIDTH = 32
_GAINS = (4.0, 2.0)  # On torch's initial weights in the first layers, which are too nearly linear to place kinks soon.
_MAX_COMPILED_WEIGHTS = 50_000  # Past this, torch's matrix products make up for its overhead.
_METHODS = {"forward", "restrict", "observe"}
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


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
        check_choice(memory, "memory", (None, "lstm"))
        if not isinstance(hidden, Sequence):
            raise ModelError(f"hidden must list the layers' widths, as in (64, 64), but is {hidden!r}")
        scales, n = problem.calibration, problem.state_size
        if n == 0:
            raise ModelError("the problem has no state for a policy to steer; ms.myopic solves it")
        buffers = {
            "mean": np.concatenate([scales.uncertainty_mean, scales.state_mean]),
            "spread": np.concatenate([scales.uncertainty_spread, scales.state_spread]),
            "clock": _clock(problem.horizon),
            "drift": scales.drift,
            "step": scales.step,
            "cost_scales": np.append(scales.cost_so_far, scales.cost_spread),
            "risk_averse": np.array(False),
            "lower": problem.state_bounds[0],
            "upper": problem.state_bounds[1],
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

    @property
    def horizon(self) -> int:
        return len(self.clock)

    def mismatch(self, shape: list[int], stage: int) -> ModelError:
        return ModelError(
            f"this TargetPolicy takes {len(self.mean)} inputs in each of {len(self.clock)} stages, but got shape "
            f"{shape} in stage {stage}; it was built for another problem"
        )


def compiled_network(policy: Any, problem: Problem) -> Network | None:
    """`policy` as kernels, if it is a `TargetPolicy` whose class, hooks, layers and dtype leave it just that."""
    if type(policy) is not TargetPolicy or policy.cell is not None or vars(policy).keys() & _METHODS:
        return None
    layers: list[Any] = [*policy.layers, policy.head]
    if any(type(layer) is not nn.Linear or "forward" in vars(layer) for layer in layers) or any(_hooks(policy)):
        return None
    parameters = [parameter for layer in layers for parameter in (layer.weight, layer.bias)]
    buffers = [getattr(policy, name) for name in Scales._fields]
    if any(type(parameter) is not nn.Parameter for parameter in parameters) or any(b.requires_grad for b in buffers):
        return None
    if not all(
        tensor.is_cpu and tensor.dtype == torch.float64 and tensor.is_contiguous() for tensor in parameters + buffers
    ):
        return None
    n, inputs = problem.state_size, policy_input_dim(problem)
    widths = [inputs + policy.clock.shape[1], *(len(layer.weight) for layer in layers[:-1])]
    shapes = [(after, before) for before, after in itertools.pairwise(widths)]
    shapes.append((n, widths[0] + widths[-1] * (len(widths) > 1)))
    expected: list[Any] = [shape for matrix in shapes for shape in (matrix, matrix[:1])]
    by_stage = policy.horizon, n
    expected += [(inputs,), (inputs,), policy.clock.shape, by_stage, (n,), by_stage, by_stage, (policy.horizon + 1,)]
    if [tensor.shape for tensor in parameters + buffers] != expected:  # The kernels check no bounds.
        return None
    if sum(parameter.numel() for parameter in parameters) > _MAX_COMPILED_WEIGHTS:
        return None
    return Network(parameters, Scales(*(buffer.numpy() for buffer in buffers)))


def _hooks(policy: nn.Module) -> list[Any]:
    """The tables of all hooks that a call of `policy` would run. One that torch does not have counts as full."""
    tables = [getattr(module, name, True) for module in policy.modules() for name in _HOOKS]
    return tables + [getattr(nn.modules.module, f"_global{name}", True) for name in _HOOKS]


class Watch:
    """Tells, in a microsecond or two, whether a `Network` still stands for the policy that it was made from."""

    def __init__(self, policy: Any) -> None:
        self._tables = [
            vars(module)[name] for module in policy.modules() for name in ("_parameters", "_buffers", "_modules")
        ]
        self._tables = [table for table in self._tables if table]
        self._members = [member for table in self._tables for member in table.values()]
        self._tensors = [member for member in self._members if isinstance(member, Tensor)]
        self._hooks, self._risk_averse = _hooks(policy), policy.risk_averse.numpy()
        self._seen = self._look()

    def has_changed(self) -> bool:
        return self._look() != self._seen

    def _look(self) -> tuple[Any, ...]:
        members = itertools.chain.from_iterable(map(dict.values, self._tables))
        return (*map(id, members), *map(Tensor.data_ptr, self._tensors), any(self._hooks), self._risk_averse.item())


def _clock(horizon: int) -> np.ndarray:
    """`[T, F]`: a place for the cost so far, a ramp, triangular bumps over the horizon, and the nearness of the end."""
    stages, knots = np.arange(horizon)[:, None], min(horizon, _KNOTS)
    elapsed = stages / max(horizon - 1, 1)
    bumps = np.maximum(0.0, 1 - np.abs(elapsed * (knots - 1) - np.arange(knots)))
    return np.hstack(
        [0 * elapsed, 2 * elapsed - 1, 2 * bumps, 2 * np.exp((stages + 1 - horizon) / np.array(_COUNTDOWN))]
    )
