"""From modules to a netlist. A tensor of node numbers goes through the model in place of a sample."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from rulebound.errors import ModelError
from rulebound.logic import _formula
from rulebound.logic._circuits.netlist import Interface, Netlist, simplify
from rulebound.logic._convolution import BitPlanes, ConvGateLayer, OrPool
from rulebound.logic._encoding import ThermometerEncoder
from rulebound.logic._layers import GateLayer, Gates, GroupSum
from rulebound.logic._networks import LogicNet
from rulebound.logic._spec import MAX_GATES, integer
from rulebound.logic._thresholds import Limits

_RESHAPES = (nn.Flatten, nn.Unflatten, BitPlanes)
_NO_EFFECT = (nn.Identity, nn.Dropout, nn.Dropout2d)  # In deployment.
_STEPS = (ThermometerEncoder, GateLayer, ConvGateLayer, OrPool, GroupSum, *_RESHAPES)
_OR = torch.tensor([False, True, True, True], device="cpu")


def _steps(module: nn.Module) -> Iterator[nn.Module]:
    module = getattr(module, "_orig_mod", module)  # From `torch.compile`.
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        yield from _steps(module.module)
        return
    known = (LogicNet, nn.Sequential, *_STEPS, *_NO_EFFECT)
    # A subclass with its own `forward` computes something else.
    if not any(isinstance(module, kind) and type(module).forward is kind.forward for kind in known):
        raise ModelError(
            f"This {type(module).__name__} has no circuit. Pass a LogicNet, or an nn.Sequential of "
            f"{', '.join(kind.__name__ for kind in _STEPS)}."
        )
    if isinstance(module, LogicNet | nn.Sequential):
        for child in module.steps() if isinstance(module, LogicNet) else module:
            yield from _steps(child)
    elif not isinstance(module, _NO_EFFECT):
        yield module


class _Recorder:
    """Collects hardened gates. Nodes are float64, because `unfold` takes no integers; its padding is node 0."""

    def __init__(self, bits: int) -> None:
        self.nodes = 1 + bits
        self.functions = [np.empty(0, np.uint8)]
        self.operands = [np.empty((0, 2), np.int32)]

    def reserve(self, gates: int) -> None:
        if self.nodes + gates > MAX_GATES:
            raise ModelError(f"The circuit would have over {MAX_GATES:,} gates, the limit. Use a smaller network.")

    def gates(self, x: Tensor, table: Tensor, wiring: Tensor) -> Tensor:
        """`_formula.gates` on node numbers."""
        count = len(x) * len(table)
        self.reserve(count)
        functions = np.packbits(table.numpy(), axis=1)[:, 0] >> 4
        self.functions.append(np.tile(functions, len(x)))
        self.operands.append(x.numpy().astype(np.int32)[:, wiring.numpy()].reshape(-1, 2))
        self.nodes += count
        return torch.arange(self.nodes - count, self.nodes, dtype=torch.float64).view(len(x), -1)

    def pool(self, x: Tensor, size: tuple[int, int]) -> Tensor:
        windows = x.unfold(-2, size[0], size[0]).unfold(-2, size[1], size[1])
        values = windows.reshape(-1, size[0] * size[1])
        while (count := values.shape[1]) > 1:
            pairs = torch.arange(count // 2 * 2).view(-1, 2)
            values = torch.cat([self.gates(values, _OR.expand(len(pairs), 4), pairs), values[:, count // 2 * 2 :]], 1)
        return values.reshape(windows.shape[:-2])

    def layer(self, x: Tensor, layer: Gates, place: str) -> Tensor:
        if not layer.weight.isfinite().all():
            raise ModelError(f"{place} has weights that are NaN or infinite. Train again with a lower learning rate.")
        table, wiring = layer.truth_tables().cpu(), layer.wiring.cpu().long()
        if not 0 <= wiring.min() <= wiring.max() < layer.wire_limit:
            raise ModelError(f"The wiring of {place} must hold input numbers from 0 to {layer.wire_limit - 1}.")
        if isinstance(layer, ConvGateLayer) and x.ndim == 4 and x.shape[1] == layer.in_channels:
            window = layer.window
            window.output_size(*x.shape[2:])
            self.reserve(math.prod(window.positions(*x.shape[2:])) * max(wiring.numel(), layer.wire_limit // 8))
            return self.pool(_formula.trees(x, table, wiring, window._replace(pool=(1, 1)), self.gates), window.pool)
        if isinstance(layer, GateLayer) and x.shape[-1] == layer.in_features:
            return self.gates(x.reshape(-1, layer.in_features), table, wiring).view(*x.shape[:-1], -1)
        raise ModelError(f"{place} does not take what comes before it, which has the shape {list(x.shape[1:])}.")


def _input_shape(steps: list[nn.Module], encoder: ThermometerEncoder | None) -> tuple[int, ...]:
    """A sample's shape, from the first module that says how wide its input is."""
    if encoder and encoder.num_features:
        return (encoder.num_features,)
    first = next((step for step in steps if not isinstance(step, nn.Flatten)), None)
    if isinstance(first, BitPlanes):
        return (math.prod(first.image_shape),)
    if isinstance(first, GateLayer | nn.Unflatten):
        width = first.in_features if isinstance(first, GateLayer) else math.prod(first.unflattened_size)
        return (width // (encoder.num_thresholds if encoder else 1),)
    raise ModelError("The model does not say how large its input is. Pass input_shape=(channels, height, width).")


def harden(model: nn.Module, input_shape: Sequence[int] | None) -> Netlist:
    steps = list(_steps(model))
    first = next((step for step in steps if not isinstance(step, nn.Flatten)), None)
    encoder = first if isinstance(first, ThermometerEncoder) else None
    steps = steps[steps.index(encoder) + 1 :] if encoder else steps
    head = steps.pop() if steps and isinstance(steps[-1], GroupSum) else None
    shape = tuple(_input_shape(steps, encoder) if input_shape is None else input_shape)
    features = math.prod(integer("Each size of the input", size) for size in shape)
    levels = encoder.num_thresholds if encoder else 0
    if encoder and encoder.num_features not in (None, features):
        raise ModelError(f"input_shape has {features} features, but the encoder {encoder.num_features}.")
    recorder = _Recorder(integer("The number of input bits", features * max(levels, 1)))

    x = torch.arange(1, recorder.nodes, dtype=torch.float64).view(1, *((-1,) if encoder else shape))
    for index, step in enumerate(steps):
        place = f"Step {index + bool(encoder)} of the model ({type(step).__name__})"
        if isinstance(step, Gates):
            x = recorder.layer(x, step, place)
        elif isinstance(step, OrPool):
            step.forward(x)  # Checks the shape.
            x = recorder.pool(x, step.kernel_size)
        elif isinstance(step, _RESHAPES):
            x = step.forward(x)
        else:
            raise ModelError(f"{place} is out of place: an encoder must come first and a GroupSum last.")

    tau, bias, groups = 1.0, 0.0, x.numel()
    if isinstance(head, GroupSum):
        if x.ndim != 2:
            raise ModelError(f"GroupSum is given the shape {list(x.shape[1:])}. Put an nn.Flatten() before it.")
        (tau, bias), groups = head.scale(x.numel()), head.num_classes
    thresholds, limits = np.array(0.5), Limits()
    if encoder:
        thresholds, limits = encoder.thresholds.numpy(force=True).astype(np.float64), Limits(*encoder.limits.tolist())
    image = steps[0].image_shape if steps and isinstance(steps[0], BitPlanes) else shape if len(shape) == 3 else ()
    return simplify(
        Interface(features, levels, image if math.prod(image) == features else (), limits, tau, bias),
        np.broadcast_to(thresholds, (features, max(levels, 1))),
        np.concatenate(recorder.functions),
        np.concatenate(recorder.operands),
        x.reshape(groups, -1).long().numpy(),
    )
