"""Independent references, written from the definitions of the methods, and random networks."""

import itertools

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from rulebound import logic

LAYERS = {"iwp": logic.InputWiseGateLayer, "op": logic.OriginalParametrizationLayer}
TRUTH = torch.tensor(list(itertools.product([0, 1], repeat=4)))  # Row f is function f at 00, 01, 10, 11.


def omega(weight, parametrization, hard=False):
    if parametrization == "iwp":
        soft = 0.5 + 0.5 * weight.sin()
        return soft.round() if hard else soft
    return TRUTH[weight.argmax(-1)].to(weight.dtype) if hard else weight.softmax(-1) @ TRUTH.to(weight.dtype)


def gate(w, p, q):
    return w[..., 0] * (1 - p) * (1 - q) + w[..., 1] * (1 - p) * q + w[..., 2] * p * (1 - q) + w[..., 3] * p * q


def table(layer, dtype, hard):
    soft, rounded = (
        omega(layer.weight.to(dtype), layer.parametrization),
        omega(layer.weight.detach(), layer.parametrization, True).to(dtype),
    )
    return rounded + (soft - soft.detach()) if hard or layer.straight_through else soft


def dense(layer, x, w):
    """The sum over the table's entries of each times the chance that the inputs are its corner."""
    pins = x[..., layer.wiring]
    if layer.learns_wiring:
        mixture = (x.detach()[..., layer.candidates] * layer.preferences.double().softmax(-1)).sum(-1)
        pins = pins + (mixture - mixture.detach())
    corners = torch.tensor(list(itertools.product([False, True], repeat=layer.inputs)))
    return sum(w[:, entry] * torch.where(corner, pins, 1 - pins).prod(-1) for entry, corner in enumerate(corners))


def convolution(layer, x, w):
    _, (rows, columns), (down, across), (pad_y, pad_x), pool = layer.window
    x = functional.pad(x, (pad_x, pad_x, pad_y, pad_y))
    height, width, planes = x.shape[-2] - rows + 1, x.shape[-1] - columns + 1, []
    for tree, wires in enumerate(layer.wiring.tolist()):
        places = zip(*np.unravel_index(wires, (layer.in_channels, rows, columns)), strict=True)
        values = [x[..., c, i : i + height : down, j : j + width : across] for c, i, j in places]
        for index in range(len(wires) - 1):
            values.append(gate(w[tree, index], values[2 * index], values[2 * index + 1]))
        planes.append(values[-1])
    return functional.max_pool2d(torch.stack(planes, -3), pool)


def reference(model, x, hard=False):
    """The model's output in float64; with `hard`, the hardened network's counts."""
    if isinstance(model, logic.LogicNet | nn.Sequential):
        is_net = isinstance(model, logic.LogicNet)
        x = x.reshape(-1, model.in_features) if is_net else x
        for step in model.steps() if is_net else model:
            x = reference(step, x, hard)
        return x
    if isinstance(model, logic.ThermometerEncoder):
        thresholds = model.thresholds.to(x.dtype) if x.is_floating_point() else model.thresholds
        return (x.flatten(1)[..., None].double() > thresholds.double()).flatten(1).double()
    x = x.double()
    if isinstance(model, logic.GateLayer):
        return dense(model, x, table(model, x.dtype, hard))
    if isinstance(model, logic.ConvGateLayer):
        return convolution(model, x, table(model, x.dtype, hard))
    if isinstance(model, logic.GroupSum):
        sums = torch.stack([group.sum(-1) for group in x.chunk(model.num_classes, -1)], -1)
        tau, bias = model.scale(x.shape[-1])
        return sums if hard else sums / tau + bias
    return model(x)


def hard_counts(model, x):
    with torch.no_grad():
        return reference(model, torch.as_tensor(x), hard=True).round().int().numpy()


def assert_matches_reference(model, x, run=None, tolerance=None):
    """Outputs, and gradients by the input and every weight, against the definition."""
    tolerance = tolerance or (1e-11 if x.dtype == torch.float64 else 3e-5)
    leaves = [tensor for tensor in (x, *model.parameters()) if tensor.requires_grad]
    found, expected = (model if run is None else run)(x), reference(model, x)
    grad = torch.randn(found.shape, dtype=found.dtype)
    results = found, *torch.autograd.grad(found, leaves, grad)
    targets = expected, *torch.autograd.grad(expected, leaves, grad.double())
    for result, target in zip(results, targets, strict=True):
        torch.testing.assert_close(result.double(), target.double(), rtol=tolerance, atol=tolerance)


def random_net(features=13, widths=(40, 37, 36), classes=3, **options):
    return logic.LogicNet(features, widths, classes, init="gaussian", **options)


def random_conv_net(**options):
    encoder = logic.ThermometerEncoder(thresholds=[40, 127.5, 200])
    return logic.ConvLogicNet((2, 7, 6), [5, 4], [30], 3, depth=[3, 2], encoder=encoder, init="gaussian", **options)


def on_and_beside(thresholds, samples, dtype):
    """Features `[samples, features]` that lie on one of their thresholds, or on a neighbouring number."""
    rng = np.random.default_rng(0)
    picked = thresholds[np.arange(len(thresholds)), rng.integers(thresholds.shape[1], size=(samples, len(thresholds)))]
    side = rng.integers(-1, 2, picked.shape)
    if np.dtype(dtype).kind == "f":
        return np.nextafter(picked.astype(dtype), (picked + side * 1000).astype(dtype))
    return np.clip(np.floor(picked) + side, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
