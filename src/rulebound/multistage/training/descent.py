"""The optimiser's side of training: from a loss to new weights."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rulebound._runtime.arguments import check_positive
from rulebound.errors import ModelError, SolverError
from rulebound.multistage.training.soap import Soap

PEAK_RATE = 0.015
_WARM_UP = 0.03  # The share of training over which the rate climbs to its peak.
# A gradient is cut to so many times the largest of late. That stops a lone explosion, and lets a rare, costly outcome
# through whole once it has come up a few times. A limit near the usual norm would erase such outcomes for good.
_CLIP = 10.0
_MEMORY = 0.999
# An untrained policy meets prices that were meant for rare outcomes, and gradients a million times the later ones would
# stall it for thousands of steps. So the optimiser may forget what is this many times the largest of the last few.
_FORGET, _SHORT_MEMORY = 3.0, 0.95


class Descent:
    """The user's optimiser as it is, or else `Soap` with a warm-up, a decay to zero and clipping.

    `forgets` is safe only where batches keep showing the rare outcomes. Otherwise the memory of one must last.
    """

    def __init__(self, policy: nn.Module, optimizer: Any, learning_rate: float | None, *, forgets: bool) -> None:
        if not isinstance(policy, nn.Module):
            raise ModelError(f"train needs an nn.Module as its policy, but got {type(policy).__name__}")
        self.parameters: list[Tensor] = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        if not self.parameters:
            raise ModelError("the policy has no parameter that requires a gradient, so there is nothing to train")
        if optimizer is not None and learning_rate is not None:
            raise ModelError("learning_rate is for the default optimizer; set your own optimizer's rate on it")
        self._peak = PEAK_RATE if learning_rate is None else check_positive(learning_rate, "learning_rate")
        self._unit = self._norm = self._recent = 0.0
        self._forgets = forgets
        self.had_gradient: bool | None = None  # Whether any step so far had one that was not zero.
        self._optimizer = Soap(self.parameters) if optimizer is None else self._checked(optimizer)

    def backward(self, loss: Tensor) -> None:
        if not loss.requires_grad:
            raise ModelError("the policy's targets do not depend on its parameters; look for a detach or no_grad in it")
        for parameter in self.parameters:
            parameter.grad = None
        torch.clear_autocast_cache()  # Or an autocast around `train` would keep its copies of the first weights.
        loss.backward()

    def step(self, progress: float) -> float:
        """Update the weights, and return the learning rate."""
        gradients = [parameter.grad.to_dense() for parameter in self.parameters if parameter.grad is not None]
        norm = math.hypot(*(float(torch.linalg.vector_norm(gradient)) for gradient in gradients))
        if not math.isfinite(norm):
            raise SolverError("a gradient is not finite; the policy is left as it was before this batch")
        self.had_gradient = self.had_gradient or norm > 0
        if not isinstance(self._optimizer, Soap):
            self._optimizer.step()
            return float(self._optimizer.param_groups[0]["lr"])
        rate = self._peak * min(1.0, 0.1 + progress / _WARM_UP) * (1 + math.cos(math.pi * progress)) / 2
        if norm:  # Measured in the first norm, gradients meet the optimiser's epsilon alike whatever the currency.
            self._unit, self._norm = self._unit or norm, self._norm or norm
            clipped = min(norm, _CLIP * self._norm)
            self._norm = max(_MEMORY * self._norm, clipped)
            self._recent = max(_SHORT_MEMORY * self._recent, clipped)
            if self._forgets:
                self._optimizer.forget_beyond(_FORGET * self._recent / self._unit)
            with torch.autocast(self.parameters[0].device.type, enabled=False):
                self._optimizer.step(rate, clipped / norm / self._unit)
        return rate

    def state_dict(self) -> dict[str, Any]:
        norms = {"unit": self._unit, "norm": self._norm, "recent": self._recent}
        return {"kind": type(self._optimizer).__name__, "optimizer": self._optimizer.state_dict()} | norms

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["kind"] != type(self._optimizer).__name__:
            raise ModelError(f"the checkpoint was trained with {state['kind']}; resume it with the same optimizer")
        self._optimizer.load_state_dict(state["optimizer"])
        self._unit, self._norm = state["unit"], state["norm"]
        self._recent = state.get("recent", self._norm)  # Version 1 has none.

    def _checked(self, optimizer: Any) -> torch.optim.Optimizer:
        if not isinstance(optimizer, torch.optim.Optimizer) and callable(optimizer):
            optimizer = optimizer(self.parameters)
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ModelError("optimizer must be a torch optimizer, or a function from parameters to one")
        if not {id(p) for group in optimizer.param_groups for p in group["params"]} & set(map(id, self.parameters)):
            raise ModelError("the optimizer holds none of the policy's parameters")
        return optimizer
