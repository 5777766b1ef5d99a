"""The one place that chooses how gate layers run: fused kernels on the CPU, Triton on CUDA, else plain torch."""

import functools
import importlib.util
import os
import shutil
import sysconfig
import warnings
from pathlib import Path

import torch
from torch import Tensor

from rulebound.errors import ModelError
from rulebound.logic.kernels import formula
from rulebound.logic.kernels.cpu.operator import gate_network
from rulebound.logic.kernels.cpu.plan import describe
from rulebound.logic.kernels.gpu.operator import MAX_DEPTH, triton_layer, triton_tables
from rulebound.logic.sizes import CHOICE, LayerSpec

Layer = tuple[LayerSpec, Tensor, Tensor]  # With its weight and wiring.
_HAS_TRITON = importlib.util.find_spec("triton") is not None
_LEAST_CAPABILITY = 7  # Triton generates no code for older NVIDIA GPUs.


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
        layers = [(spec, _cast(weight, dtype), wiring) for spec, weight, wiring in layers]
        x = run_triton(x, layers, groups) if _uses_triton(x) else run_formula(x, layers, groups)
    return _cast(x, result_dtype)


def run_formula(x: Tensor, layers: list[Layer], groups: int) -> Tensor:
    """`run_layers` in plain torch."""
    for spec, table, wiring in layers:
        if spec.parametrization != CHOICE:
            table = formula.tables(table, spec.parametrization, spec.hard)
        x = formula.layer(x, spec, table, wiring)
    return formula.group_sums(x, groups) if groups else x


def run_triton(x: Tensor, layers: list[Layer], groups: int) -> Tensor:
    """`run_layers` in Triton."""
    gates = [layer for layer in layers if layer[0].parametrization != CHOICE]
    tables = list(triton_tables([layer[0] for layer in gates], [layer[1] for layer in gates]))
    for index, (spec, weight, wiring) in enumerate(layers):
        table = weight if spec.parametrization == CHOICE else tables.pop(0)
        if spec.window and spec.window.depth > MAX_DEPTH:
            x = formula.layer(x, spec, table, wiring)
        else:
            x = triton_layer(x, spec, table, wiring, groups if index == len(layers) - 1 else 0)
    return x


def _uses_triton(x: Tensor) -> bool:
    # The Triton kernels add gradients atomically, in no fixed order.
    if not (x.is_cuda and _HAS_TRITON) or torch.are_deterministic_algorithms_enabled():
        return False
    # `torch.compile` cannot trace the probe, and itself needs a Triton that runs.
    return torch.compiler.is_compiling() or _triton_runs(x.device)


@functools.cache
def _triton_runs(device: torch.device) -> bool:
    """Warns, once for each device, if it does not."""
    if lack := _triton_lacks(device):
        warnings.warn(f"Gate layers on {device} use the slower plain formula: Triton needs {lack}.", stacklevel=2)
    return not lack


def _triton_lacks(device: torch.device) -> str | None:
    """Triton builds a launcher for each kernel as a C extension."""
    major, minor = torch.cuda.get_device_capability(device)
    if major < _LEAST_CAPABILITY:
        return f"compute capability {_LEAST_CAPABILITY}, and this GPU has {major}.{minor}"
    if not any(map(shutil.which, [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"])):
        return "a C compiler (gcc, clang or the one that CC names)"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Python's C headers (python3-dev)"
    return None


def _cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if tensor.dtype == dtype else tensor.to(dtype)  # `to` costs a microsecond even if it does nothing.
