"""SOAP: Adam, run for each weight matrix in the eigenbasis of its gradients' covariances.

A multistage cost is piecewise linear, with long narrow valleys that follow no axis. Adam zigzags across them, and in
the rotated basis it makes more headway along them. A second, slower mean of the gradients, as in AdEMAMix (Pagliardini
et al.), lengthens the steps along a valley, where gradients agree, and not across it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

MOMENTUM = 0.9
MEMORY = 0.99  # Of the second moments.
TREND, TREND_MEMORY = 3.0, 0.99  # The weight and the memory of a slow mean of the gradients.
REFRESH = 10  # Steps between updates of a basis, which take an eigendecomposition.
_MAX_SIDE = 512  # A longer side of a matrix keeps its own axes.
_EPSILON = 1e-10


class Soap:
    """Updates `parameters` from their `.grad`. Vectors get plain Adam; higher tensors count as matrices."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters, self._steps = parameters, 0
        self._states: list[dict[str, Tensor]] = []  # Made at the first step, when lazy modules have their shapes.

    @torch.no_grad()
    def step(self, rate: float, scale: float) -> None:
        """Take a step of size `rate` along the gradients times `scale`."""
        self._states = self._states or [_initial_state(parameter) for parameter in self._parameters]
        self._steps += 1
        rate *= (1 - MEMORY**self._steps) ** 0.5 / (1 - MOMENTUM**self._steps)
        for parameter, state in zip(self._parameters, self._states, strict=True):
            if parameter.grad is None:
                continue
            gradient = parameter.grad.to_dense().reshape(state["mean"].shape).to(state["mean"].dtype) * scale
            for side, factor in (("left", gradient), ("right", gradient.T)):
                if side in state:
                    state[f"{side} covariance"].addmm_(factor, factor.T, beta=MEMORY)
                    if self._steps % REFRESH == 0:
                        _refresh(state, side)
            left, right = state.get("left"), state.get("right")
            state["mean"].lerp_(gradient, 1 - MOMENTUM)
            trend = state["trend"].lerp_(gradient, 1 - TREND_MEMORY)
            both = torch.stack([gradient, state["mean"].add(trend, alpha=TREND)])
            both = both if left is None else left.T @ both
            gradient, mean = both if right is None else both @ right
            update = mean / state["square"].lerp_(gradient.square(), 1 - MEMORY).sqrt().add_(_EPSILON)
            update = update if left is None else left @ update
            update = update if right is None else update @ right.T
            parameter.sub_(update.view_as(parameter), alpha=rate)

    def forget_beyond(self, norm: float) -> None:
        """Scale the moments down as if no gradient of late had been larger than `norm`."""
        remembered = math.sqrt(sum(float(state["square"].sum()) for state in self._states))
        if remembered <= norm:
            return
        for state in self._states:
            for name, tensor in state.items():
                if name not in ("left", "right"):
                    tensor.mul_((norm / remembered) ** (1 if name in ("mean", "trend") else 2))

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps, "states": self._states}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self._steps = saved["steps"]
        self._states = [  # Version 1 has no trend.
            {name: tensor.to(parameter.device) for name, tensor in ({"trend": 0 * state["mean"]} | state).items()}
            for parameter, state in zip(self._parameters, saved["states"], strict=False)
        ]


def _initial_state(parameter: Tensor) -> dict[str, Tensor]:
    matrix = parameter.detach().reshape(len(parameter) if parameter.ndim > 1 else 1, -1)
    zeros = torch.zeros_like(matrix, dtype=torch.promote_types(parameter.dtype, torch.float32))
    state = {"mean": zeros, "trend": zeros.clone(), "square": zeros.clone()}
    for side, size in zip(("left", "right"), matrix.shape, strict=True):
        if parameter.ndim > 1 and 1 < size <= _MAX_SIDE:
            state[side] = torch.eye(size, dtype=zeros.dtype, device=zeros.device)
            state[f"{side} covariance"] = zeros.new_zeros(size, size)
    return state


def _refresh(state: dict[str, Tensor], side: str) -> None:
    """Move one side's basis to the covariance's eigenvectors, and carry the second moments along."""
    basis = torch.linalg.eigh(state[f"{side} covariance"]).eigenvectors.contiguous()
    overlap = (basis.T @ state[side]).square()
    state["square"] = overlap @ state["square"] if side == "left" else state["square"] @ overlap.T
    state[side] = basis
