"""Gate layers in plain torch: the definition that the kernels are tested against, and the path for other devices."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from rulebound.logic.sizes import CHOICE, ConvWindow, LayerSpec

GateFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
PARAMETERS = {"iwp": 4, "op": 16}  # For each two-input gate, or each four entries of a wider one.


def _truth_tables(functions: Tensor) -> Tensor:
    """The outputs at 00, 01, 10 and 11 of functions numbered 8·f(00) + 4·f(01) + 2·f(10) + f(11)."""
    return (functions.unsqueeze(-1) >> torch.arange(3, -1, -1, device=functions.device)) & 1


def soft_tables(weight: Tensor, parametrization: str) -> Tensor:
    """Each gate's output probability at each entry: `[..., 2**k] -> [..., 2**k]`, or for OP `[..., 16] -> [..., 4]`."""
    if parametrization == "iwp":
        return 0.5 + 0.5 * torch.sin(weight)
    # A matrix product would lose precision under autocast and TF32.
    return (weight.softmax(-1).unsqueeze(-1) * _truth_tables(torch.arange(16, device=weight.device))).sum(-2)


def hard_tables(weight: Tensor, parametrization: str) -> Tensor:
    """Each gate's truth table after hardening, as booleans in the shape of `soft_tables`."""
    if parametrization == "iwp":
        return soft_tables(weight.to(torch.promote_types(weight.dtype, torch.float32)), "iwp") > 0.5
    return _truth_tables(weight.argmax(-1)).bool()


def tables(weight: Tensor, parametrization: str, hard: bool) -> Tensor:
    """The soft tables, or with `hard` the hardened ones with the soft ones' gradient."""
    soft = soft_tables(weight, parametrization)
    return hard_tables(weight, parametrization) + (soft - soft.detach()) if hard else soft


def gates(x: Tensor, table: Tensor, wiring: Tensor) -> Tensor:
    """Interpolate each gate's table multilinearly: `[batch, features], [gates, 2**k], [gates, k] -> [batch, gates]`.

    The first input is the highest bit of an entry's number.
    """
    values = table.unsqueeze(-1)
    for wires in reversed(wiring.unbind(1)):
        low, high = values.unflatten(1, (-1, 2)).unbind(2)
        values = low + x.T.index_select(0, wires).unsqueeze(1) * (high - low)
    return values.squeeze(1).T


def chosen(preferences: Tensor, candidates: Tensor) -> Tensor:
    """The first most preferred of the candidates along the last axis."""
    return candidates.gather(-1, preferences.argmax(-1, keepdim=True)).squeeze(-1)


def choice(x: Tensor, preferences: Tensor, candidates: Tensor) -> Tensor:
    """Learned wiring, `[batch, features] -> [batch, pins]`: a hard choice, with the gradient of a softmax.

    After Bacellar et al., "Differentiable Weightless Neural Networks" (2024), with few candidates for each pin.
    """
    preferences, candidates = preferences.flatten(0, -2), candidates.flatten(0, -2)
    picked = x.T.index_select(0, chosen(preferences, candidates)).T
    if not preferences.requires_grad:
        return picked
    shares = preferences.softmax(-1)
    return picked + (x.detach().T[candidates] * (shares - shares.detach()).unsqueeze(-1)).sum(1).T


def trees(x: Tensor, table: Tensor, wiring: Tensor, window: ConvWindow, apply: GateFunction) -> Tensor:
    """A convolution of gate trees, as dense layers with the image positions folded into the batch.

    `x` is `[batch, channels, height, width]`, `table` `[trees, leaves - 1, 4]` and `wiring` `[trees, leaves]`.
    """
    batch, _, height, width = x.shape
    values = functional.unfold(x, window.kernel, padding=window.padding, stride=window.stride)
    values, pairs = values.transpose(0, 1).flatten(1).T, wiring.reshape(-1, 2)
    for level in table.split([2**power for power in reversed(range(window.depth))], 1):
        values = apply(values, level.flatten(0, 1), pairs)
        pairs = torch.arange(values.shape[1] // 2 * 2, device=x.device).view(-1, 2)
    images = values.T.unflatten(1, (batch, *window.positions(height, width))).transpose(0, 1)
    return images if window.pool == (1, 1) else functional.max_pool2d(images, window.pool)


def layer(x: Tensor, spec: LayerSpec, table: Tensor, wiring: Tensor) -> Tensor:
    """Any kind of layer. For learned wiring, `table` holds the preferences and `wiring` the candidates."""
    if spec.parametrization == CHOICE:
        return choice(x.flatten(1), table, wiring)
    return trees(x, table, wiring, spec.window, gates) if spec.window else gates(x.flatten(1), table, wiring)


def group_sums(x: Tensor, groups: int) -> Tensor:
    """Sums of equal consecutive groups of features: `[..., features] -> [..., groups]`."""
    if x.ndim == 2 and x.stride(0) == 1:  # Gate-major memory gets its gradient back gate-major.
        return x.T.unflatten(0, (groups, -1)).sum(1).T.contiguous()
    return x.unflatten(-1, (groups, -1)).sum(-1)
