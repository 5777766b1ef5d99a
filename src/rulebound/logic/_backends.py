"""The one place that chooses how gate layers run: fused kernels on the CPU, Triton on CUDA, else plain torch."""

import importlib.util

import torch
from torch import Tensor

from rulebound.errors import ModelError
from rulebound.logic import _formula
from rulebound.logic._cpu.operator import gate_network
from rulebound.logic._cpu.plan import describe
from rulebound.logic._gpu.operator import triton_gates
from rulebound.logic._spec import Spec

Layer = tuple[Spec, Tensor, Tensor]  # With its weight and wiring.
_HAS_TRITON = importlib.util.find_spec("triton") is not None


def check_tensor(x: object) -> None:
    if not isinstance(x, Tensor):
        raise ModelError(f"The input must be a tensor, not {type(x).__name__}. Convert it with torch.as_tensor.")
    if x.is_complex() or x.is_sparse:
        raise ModelError(f"The input must be real and dense, not {x.dtype} in the layout {x.layout}.")


def run_layers(x: Tensor, layers: list[Layer], groups: int = 0, thresholds: Tensor | None = None) -> Tensor:
    """Apply gate layers to `[batch, features]` or `[batch, channels, height, width]`.

    Args:
        x: the input. Integers and booleans take the weights' dtype; half precision is computed in float32.
        layers: convolutions, if any, then dense layers.
        groups: if not 0, return the sums of that many groups of the last layer's gates.
        thresholds: on the CPU only, `[1 or features, levels]`; encode `x` with them first.
    """
    first = layers[0][1]
    if x.device != first.device:
        raise ModelError(f"The input is on {x.device} and the gates are on {first.device}. Move one with .to().")
    result_dtype = x.dtype if x.is_floating_point() else first.dtype
    dtype = torch.float64 if result_dtype == torch.float64 else torch.float32
    x = _cast(x, dtype)
    if x.is_cpu:
        inputs = [x]
        for _, weight, wiring in layers:
            inputs += [_cast(weight, dtype), _cast(wiring, torch.int64)]
        levels = 0
        if thresholds is not None:
            inputs, levels = [x.detach(), *inputs[1:], thresholds], int(thresholds.shape[1])
        (x,) = gate_network(inputs, describe([layer[0] for layer in layers], levels, groups))
    else:
        x = run_one_by_one(x, layers, groups, _device_gates(x))
    return _cast(x, result_dtype)


def run_one_by_one(x: Tensor, layers: list[Layer], groups: int, gates: _formula.Gates) -> Tensor:
    """`run_layers` in torch operations, with `gates` for each dense layer and each level of a tree."""
    for spec, weight, wiring in layers:
        table = _formula.tables(_cast(weight, x.dtype), spec.parametrization, spec.hard)
        x = _formula.trees(x, table, wiring, spec.window, gates) if spec.window else gates(x.flatten(1), table, wiring)
    return _formula.group_sums(x, groups) if groups else x


def _device_gates(x: Tensor) -> _formula.Gates:
    # The Triton kernels add gradients atomically, in no fixed order.
    if x.is_cuda and _HAS_TRITON and not torch.are_deterministic_algorithms_enabled():
        return triton_gates
    return _formula.gates


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # `to` costs a microsecond even if it does nothing.
