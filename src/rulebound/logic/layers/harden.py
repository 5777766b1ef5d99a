"""From a model to a netlist, step by step."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rulebound.errors import ModelError
from rulebound.logic.circuits.netlist import Interface, Netlist
from rulebound.logic.circuits.simplify import simplify
from rulebound.logic.encoding.limits import Limits
from rulebound.logic.encoding.thermometer import ThermometerEncoder
from rulebound.logic.layers.convolution import BitPlanes
from rulebound.logic.layers.dense import GateLayer
from rulebound.logic.layers.networks import LogicNet
from rulebound.logic.layers.recorder import Recorder
from rulebound.logic.sizes import check_size

_RESHAPES = (nn.Flatten, nn.Unflatten)
_NO_EFFECT = (nn.Identity, nn.Dropout, nn.Dropout2d)  # In deployment.


def _steps(module: nn.Module) -> Iterator[nn.Module]:
    module = getattr(module, "_orig_mod", module)  # From `torch.compile`.
    # A subclass with a `forward` of its own computes something else, unless it also says how that hardens.
    kind = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        yield from _steps(module.module)
    elif isinstance(module, LogicNet | nn.Sequential) and kind in (LogicNet, nn.Sequential):
        for child in module.steps() if isinstance(module, LogicNet) else module:
            yield from _steps(child)
    elif "harden" in vars(kind) or kind in (ThermometerEncoder, *_RESHAPES):
        yield module
    elif kind not in _NO_EFFECT:
        raise ModelError(
            f"This {type(module).__name__} has no circuit. Pass a LogicNet, or an nn.Sequential of the modules of "
            "rulebound.logic, nn.Flatten, nn.Unflatten and nn.Dropout."
        )


def _harden_step(step: Any, nodes: Tensor, recorder: Recorder) -> Tensor:
    if isinstance(step, ThermometerEncoder) or recorder.scale:
        raise ModelError("It is out of place: an encoder must come first and a GroupSum last.")
    return step.forward(nodes) if isinstance(step, _RESHAPES) else step.harden(nodes, recorder)


def _first_step(steps: list[nn.Module]) -> nn.Module | None:
    return next((step for step in steps if not isinstance(step, nn.Flatten)), None)


def _input_shape(steps: list[nn.Module], encoder: ThermometerEncoder | None) -> tuple[int, ...]:
    """A sample's shape, from the first module that says how wide its input is."""
    if encoder and encoder.num_features:
        return (encoder.num_features,)
    first = _first_step(steps)
    if isinstance(first, BitPlanes):
        return (math.prod(first.image_shape),)
    if isinstance(first, GateLayer | nn.Unflatten):
        width = first.in_features if isinstance(first, GateLayer) else math.prod(first.unflattened_size)
        return (width // (encoder.num_thresholds if encoder else 1),)
    raise ModelError("The model does not say how large its input is. Pass input_shape=(channels, height, width).")


def harden(model: nn.Module, input_shape: Sequence[int] | None) -> Netlist:
    if not isinstance(model, nn.Module):
        raise ModelError(f"to_circuit hardens a network, not a {type(model).__name__}. `fit` already gives a circuit.")
    steps = list(_steps(model))
    first = _first_step(steps)
    encoder = first if isinstance(first, ThermometerEncoder) else None
    steps = steps[steps.index(encoder) + 1 :] if encoder else steps
    shape = tuple(_input_shape(steps, encoder) if input_shape is None else input_shape)
    features = math.prod(check_size("Each size of the input", size) for size in shape)
    levels = encoder.num_thresholds if encoder else 0
    if encoder and encoder.num_features not in (None, features):
        raise ModelError(f"input_shape has {features} features, but the encoder {encoder.num_features}.")
    recorder = Recorder(check_size("The number of input bits", features * max(levels, 1)))

    nodes = torch.arange(1, recorder.nodes, dtype=torch.float64).view(1, *((-1,) if encoder else shape))
    if encoder and encoder.distinct is not None:
        nodes = nodes[:, encoder.distinct]
    for index, step in enumerate(steps, 1 if encoder else 0):
        try:
            nodes = _harden_step(step, nodes, recorder)
        except ModelError as error:
            raise ModelError(f"Step {index} of the model ({type(step).__name__}) does not harden. {error}") from None

    image = shape if len(shape) == 3 else ()
    if steps and isinstance(steps[0], BitPlanes):
        image = steps[0].image_shape
    tau, bias = recorder.scale or (1.0, 0.0)
    interface = Interface(features, levels, image if math.prod(image) == features else (), Limits(), tau, bias)
    thresholds = np.array(0.5)
    if encoder:
        thresholds = encoder.thresholds.numpy(force=True).astype(np.float64)
        domains = None if encoder.domains is None else np.broadcast_to(encoder.domains.numpy(), (features, 3)).copy()
        interface = interface._replace(
            limits=Limits(*encoder.limits.tolist()), domains=domains, columns=encoder.columns
        )
    return simplify(
        interface,
        np.broadcast_to(thresholds, (features, max(levels, 1))),
        *recorder.recorded(),
        (nodes if recorder.scale else nodes.reshape(-1, 1)).long().numpy(),
    )
