"""Whole networks. On the CPU each runs as one kernel, from raw features to class sums."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from rulebound._runtime.arguments import check_choice
from rulebound.errors import ModelError
from rulebound.logic.encoding.thermometer import KERNEL_DTYPES, ThermometerEncoder
from rulebound.logic.inputs import batch_shape, check_tensor
from rulebound.logic.kernels.choose import run_layers
from rulebound.logic.layers.convolution import BitPlanes, ConvGateLayer, Pair, as_planes, check_image_shape, pair
from rulebound.logic.layers.dense import GateLayer, InputWiseGateLayer, OriginalParametrizationLayer
from rulebound.logic.layers.head import GroupSum
from rulebound.logic.sizes import check_size
from rulebound.logic.state import SavedModule

_DENSE_LAYERS = {"iwp": InputWiseGateLayer, "op": OriginalParametrizationLayer}
_FUSIBLE = (InputWiseGateLayer, OriginalParametrizationLayer, ConvGateLayer, ThermometerEncoder, GroupSum)


def _layer_sizes(name: str, values: Sequence[int]) -> list[int]:
    if not hasattr(values, "__len__") or len(values) == 0:
        raise ModelError(f"{name} must list the size of each layer, as in [1000, 1000], not {values!r}.")
    sizes = [check_size(f"Each of the {name}", value) for value in values]
    check_size(f"The sum of the {name}", sum(sizes))
    return sizes


def _has_global_hooks() -> bool:
    return bool(
        torch_module._global_forward_hooks
        or torch_module._global_forward_pre_hooks
        or torch_module._global_backward_hooks
        or torch_module._global_backward_pre_hooks
    )


def _is_fusible(module: nn.Module) -> bool:
    """Whether skipping the module's own `forward` changes nothing: it is no subclass, and no hook watches it."""
    return type(module) in _FUSIBLE and not (
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


class LogicNet(SavedModule):
    """An encoder if any, dense gate layers and a `GroupSum`: `[..., in_features] -> [..., num_classes]`.

    Args:
        in_features: raw features if there is an encoder, else bits. A batch of images need not be flattened.
        widths: the gates in each layer. The last must be a multiple of `num_classes`.
        num_classes, tau, bias: as in `GroupSum`.
        parametrization: "iwp" or "op".
        encoder: turns features into bits, and goes into the circuit.
        init, inputs, wiring, straight_through: as in `GateLayer`.

    >>> LogicNet(784, [2000, 2000], 10, encoder=ThermometerEncoder(3))(torch.rand(5, 28, 28)).shape
    torch.Size([5, 10])
    """

    __module__ = "rulebound.logic"

    image_shape: tuple[int, int, int] | None = None

    def __init__(
        self,
        in_features: int,
        widths: Sequence[int],
        num_classes: int,
        parametrization: str = "iwp",
        *,
        encoder: ThermometerEncoder | None = None,
        tau: float | None = None,
        bias: float | None = None,
        init: str = "residual",
        inputs: int = 2,
        wiring: str = "random",
        straight_through: bool = False,
    ) -> None:
        super().__init__()
        self.in_features, sizes = check_size("in_features", in_features), _layer_sizes("widths", widths)
        check_choice(parametrization, "parametrization", _DENSE_LAYERS)
        if encoder is not None and not isinstance(encoder, ThermometerEncoder):
            raise ModelError(f"encoder must be a ThermometerEncoder, not {type(encoder).__name__}.")
        if encoder is not None and encoder.num_features not in (None, self.in_features):
            raise ModelError(
                f"The encoder has thresholds for {encoder.num_features} features, but the network takes "
                f"{self.in_features}. Count raw features, not bits."
            )
        self.encoder = encoder
        self.layers = nn.ModuleList()
        self.head = GroupSum(num_classes, tau, bias)
        self.head.scale(sizes[-1])  # Checks the width.
        width = self._add_first_layers(encoder.num_thresholds if encoder else 1, parametrization, init)
        check_size("The number of bits that the first dense layer reads", width)
        for index, gates in enumerate(sizes):
            layer = _DENSE_LAYERS[parametrization](gates, width, init, inputs=inputs, wiring=wiring)
            if index and gates == width and not layer.learns_wiring:
                # The layer below is in random order already, so this one may take its first inputs in sequence. The
                # network is no less random, and half of its memory accesses become consecutive.
                layer.wiring.copy_(layer.wiring[layer.wiring[:, 0].argsort()])
            self.layers.append(layer)
            width = gates
        self.straight_through = straight_through

    def _add_first_layers(self, levels: int, parametrization: str, init: str) -> int:
        """Add what comes before the dense layers, and return its width."""
        return self.encoder.num_bits(self.in_features) if self.encoder else self.in_features

    @property
    def straight_through(self) -> bool:
        """Whether every layer computes with hardened gates. Set it for the last part of training to close the gap."""
        return all(layer.straight_through for layer in self.layers)

    @straight_through.setter
    def straight_through(self, value: bool) -> None:
        for layer in self.layers:
            layer.straight_through = value  # type: ignore[assignment]

    def _sizes(self) -> dict[str, tuple[int, ...]]:
        return {
            "in_features": (self.in_features,),
            "image_shape": self.image_shape or (0, 0, 0),
            "a layer count of": (len(self.layers),),
            "an encoder count of": (int(self.encoder is not None),),
        }

    def steps(self) -> list[nn.Module]:
        """The modules that, applied in order to `[batch, in_features]`, are this network."""
        steps: list[nn.Module] = [self.encoder] if self.encoder else []
        if self.image_shape:
            steps.append(BitPlanes(self.image_shape))
        for layer in self.layers:
            if self.image_shape and isinstance(layer, GateLayer) and not isinstance(steps[-1], GateLayer):
                steps.append(nn.Flatten())
            steps.append(layer)
        return [*steps, self.head]

    def forward(self, x: Any) -> Tensor:
        if self.encoder is not None and not isinstance(x, Tensor):
            return self.forward(self.encoder.features(x)).to(torch.get_default_dtype())
        check_tensor(x)
        if x.ndim == 2 and x.shape[1] == self.in_features:
            return self._scores(x)
        batch = batch_shape(tuple(x.shape), self.in_features, f"This {type(self).__name__}", self.image_shape)
        return self._scores(x.reshape(math.prod(batch), self.in_features)).reshape(*batch, self.head.num_classes)

    def _scores(self, x: Tensor) -> Tensor:
        modules: list[Any] = list(self.layers)
        encoder, head = self.encoder, self.head
        if _has_global_hooks() or not all(map(_is_fusible, [*modules, head, encoder or head])):
            for step in self.steps():
                x = step(x)
            return x
        layers, levels = [layer for module in modules for layer in module.unpack()], None
        gates = layers[-1][0].outputs
        head.scale(gates)  # Checks the width.
        if encoder is not None and encoder.distinct is None and x.is_cpu and x.dtype in KERNEL_DTYPES:
            levels = encoder.levels(x)
        elif encoder is not None:
            x = encoder(x)
        if self.image_shape:
            x = as_planes(x, self.image_shape)
        return head.scores(run_layers(x, layers, head.num_classes, levels), gates)


class ConvLogicNet(LogicNet):
    """A `LogicNet` that starts with convolutions of gate trees: `[..., *image_shape] -> [..., num_classes]`.

    Args:
        image_shape: (channels, height, width). Flattened images are taken too.
        channels: the trees in each convolution. Each is padded by half its kernel and followed by OR-pooling.
        widths, num_classes: the dense layers and the groups that follow.
        kernel_size, depth, pool: as in `ConvGateLayer`. A list gives a value for each convolution.
        **options: the other arguments of `LogicNet`. `inputs` and `wiring` are for the dense layers.
    """

    __module__ = "rulebound.logic"

    def __init__(
        self,
        image_shape: Sequence[int],
        channels: Sequence[int],
        widths: Sequence[int],
        num_classes: int,
        *,
        kernel_size: Pair | list[Pair] = 3,
        depth: int | list[int] = 3,
        pool: Pair | list[Pair] = 2,
        **options: Any,
    ) -> None:
        self.image_shape = check_image_shape(image_shape)
        sizes = _layer_sizes("channels", channels)
        settings = [value if isinstance(value, list) else [value] * len(sizes) for value in (kernel_size, depth, pool)]
        if any(len(values) != len(sizes) for values in settings):
            raise ModelError(f"A list for kernel_size, depth or pool needs {len(sizes)} entries, one a convolution.")
        self._convolutions = list(zip(sizes, *settings, strict=True))
        super().__init__(math.prod(self.image_shape), widths, num_classes, **options)

    def _add_first_layers(self, levels: int, parametrization: str, init: str) -> int:
        assert self.image_shape
        channels, height, width = self.image_shape
        channels *= levels
        if self.encoder and self.encoder.distinct is not None:
            raise ModelError(
                "Convolutions need as many bits for each pixel. Fit the encoder on an array, not a data frame."
            )
        for trees, kernel, depth, pool in self._convolutions:
            padding = [side // 2 for side in pair("kernel_size", kernel)]
            layer = ConvGateLayer(
                channels,
                trees,
                kernel,
                depth=depth,
                padding=padding,
                pool=pool,
                parametrization=parametrization,
                init=init,
            )
            self.layers.append(layer)
            channels, (height, width) = trees, layer.window.output_size(height, width)
        return channels * height * width
