"""Convolutions of gate trees, after Petersen et al., "Convolutional Differentiable Logic Gate Networks" (2024)."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rulebound.errors import ModelError
from rulebound.logic.inputs import check_tensor
from rulebound.logic.kernels import formula
from rulebound.logic.kernels.choose import Layer, run_layers
from rulebound.logic.layers.gates import Gates
from rulebound.logic.layers.recorder import Recorder
from rulebound.logic.layers.wiring import shuffled
from rulebound.logic.sizes import ConvWindow, check_size
from rulebound.logic.state import SavedModule

Pair = int | Sequence[int]
_MAX_DEPTH = 8  # A tree doubles with each level; 256 leaves are far past what trains well.
_MAX_SIDE = 4096  # Keeps a pool's positions countable in float32.


def pair(name: str, value: Pair, low: int = 1) -> tuple[int, int]:
    height, width = value if isinstance(value, Sequence) and len(value) == 2 else (value, value)
    return check_size(name, height, low, _MAX_SIDE), check_size(name, width, low, _MAX_SIDE)


def check_image_shape(shape: Sequence[int]) -> tuple[int, int, int]:
    if not isinstance(shape, Sequence) or len(shape) != 3:
        raise ModelError(f"image_shape must be (channels, height, width), not {shape!r}.")
    channels, height, width = (check_size("Each size in image_shape", size) for size in shape)
    return channels, height, width


def _as_images(x: Tensor, module: nn.Module, channels: int | None = None) -> Tensor:
    """`x` with exactly one batch axis."""
    check_tensor(x)
    if x.ndim < 3 or (channels is not None and x.shape[-3] != channels):
        raise ModelError(
            f"{type(module).__name__} takes images of shape [..., {channels or 'channels'}, height, width], "
            f"not {list(x.shape)}. BitPlanes turns an encoder's bits into images."
        )
    return x.reshape(math.prod(x.shape[:-3]), *x.shape[-3:])


class ConvGateLayer(Gates):
    """A tree of gates for each output channel, slid over an image: `[..., in_channels, H, W] -> [..., out, H', W']`.

    `wiring` is `[out_channels, 2**depth]`: each leaf's place in a patch flattened as (channel, row, column). `weight`
    is `[out_channels, 2**depth - 1, 4 or 16]`, from the gates at the leaves up to the root.

    Args:
        in_channels, out_channels, kernel_size, stride, padding: as in `nn.Conv2d`; the padding is zeros.
        depth: a tree has `2**depth` leaves and `2**depth - 1` gates.
        pool: apply `OrPool(pool)` to the result, in the same kernel, which is several times faster.
        parametrization: "iwp" or "op".
        init, straight_through: as in `GateLayer`.
    """

    __module__ = "rulebound.logic"

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair = 3,
        *,
        depth: int = 3,
        stride: Pair = 1,
        padding: Pair = 0,
        pool: Pair = 1,
        parametrization: str = "iwp",
        init: str = "residual",
        straight_through: bool = False,
    ) -> None:
        inputs, trees = check_size("in_channels", in_channels), check_size("out_channels", out_channels)
        window = ConvWindow(
            depth=check_size("depth", depth, 1, _MAX_DEPTH),
            kernel=pair("kernel_size", kernel_size),
            stride=pair("stride", stride),
            padding=pair("padding", padding, 0),
            pool=pair("pool", pool),
        )
        area, leaves = math.prod(window.kernel), 2**window.depth
        patch = check_size("in_channels times the kernel's area", inputs * area)
        check_size("out_channels times 2**depth", trees * leaves)
        # Channels are used evenly, also by the first leaves, which residual trees pass on.
        channels = shuffled(trees * leaves, inputs).view(leaves, trees).T
        wiring = channels * area + shuffled(trees * leaves, area).view(trees, leaves)
        super().__init__((trees, leaves - 1), 2, patch, parametrization, init, straight_through)
        self.register_buffer("wiring", wiring.contiguous())
        self.in_channels, self.out_channels, self.window = inputs, trees, window

    def unpack(self) -> list[Layer]:
        """The layer as the back ends take it."""
        return [(self._spec(self.in_channels, self.out_channels, self.window), self.weight, self.wiring)]

    def forward(self, x: Tensor) -> Tensor:
        images = _as_images(x, self, self.in_channels)
        size = self.window.output_size(x.shape[-2], x.shape[-1])
        return run_layers(images, self.unpack()).reshape(*x.shape[:-3], self.out_channels, *size)

    def harden(self, nodes: Tensor, recorder: Recorder) -> Tensor:
        images, window = _as_images(nodes, self, self.in_channels), self.window
        window.output_size(*images.shape[2:])  # Checks the size.
        positions = math.prod(window.positions(*images.shape[2:]))
        recorder.reserve(positions * max(self.wiring.numel(), self.wire_limit // 8))  # The patches take memory too.
        unpooled = formula.trees(images, *self._hardened(), window._replace(pool=(1, 1)), recorder.gates)
        return recorder.pool(unpooled, window.pool)

    def _sizes(self) -> dict[str, tuple[int, ...]]:
        _, kernel, stride, padding, pool = self.window
        channels = (self.in_channels,)
        return {"in_channels": channels, "kernel_size": kernel, "stride": stride, "padding": padding, "pool": pool}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"window": tuple(self.window)}  # A pickle names no private class.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"window": ConvWindow(*state["window"])})

    def extra_repr(self) -> str:
        geometry = ", ".join(f"{name}={value}" for name, value in self.window._asdict().items())
        return f"{self.in_channels}, {self.out_channels}, {geometry}, parametrization={self.parametrization!r}"


class OrPool(SavedModule):
    """The maximum of each window, which hardens to its OR. Windows do not overlap, and partial ones are dropped."""

    __module__ = "rulebound.logic"

    def __init__(self, kernel_size: Pair = 2) -> None:
        super().__init__()
        self.kernel_size = pair("kernel_size", kernel_size)

    def forward(self, x: Tensor) -> Tensor:
        images = _as_images(x, self)
        if x.shape[-2] < self.kernel_size[0] or x.shape[-1] < self.kernel_size[1]:
            raise ModelError(f"A {x.shape[-2]} × {x.shape[-1]} image is too small for OrPool({self.kernel_size}).")
        images = images if images.is_floating_point() else images.to(torch.get_default_dtype())
        pooled = functional.max_pool2d(images, self.kernel_size)
        return pooled.reshape(*x.shape[:-2], *pooled.shape[-2:])

    def harden(self, nodes: Tensor, recorder: Recorder) -> Tensor:
        self.forward(nodes)  # Checks the shape.
        return recorder.pool(nodes, self.kernel_size)

    def _sizes(self) -> dict[str, tuple[int, ...]]:
        return {"kernel_size": self.kernel_size}

    def extra_repr(self) -> str:
        return f"{self.kernel_size}"


def as_planes(bits: Tensor, image_shape: tuple[int, int, int]) -> Tensor:
    levels = bits.shape[-1] // math.prod(image_shape)
    return bits.unflatten(-1, (*image_shape, levels)).movedim(-1, -3).flatten(-4, -3)


class BitPlanes(SavedModule):
    """An encoder's bits as images, a channel for each threshold: `[..., C·H·W·k] -> [..., C·k, H, W]`."""

    __module__ = "rulebound.logic"

    def __init__(self, image_shape: Sequence[int]) -> None:
        super().__init__()
        self.image_shape = check_image_shape(image_shape)

    def forward(self, x: Tensor) -> Tensor:
        check_tensor(x)
        pixels = math.prod(self.image_shape)
        if x.ndim == 0 or x.shape[-1] % pixels:
            raise ModelError(f"BitPlanes takes a multiple of {pixels} bits in the last axis, not {list(x.shape)}.")
        return as_planes(x, self.image_shape)

    def harden(self, nodes: Tensor, recorder: Recorder) -> Tensor:
        return self.forward(nodes)

    def _sizes(self) -> dict[str, tuple[int, ...]]:
        return {"image_shape": self.image_shape}

    def extra_repr(self) -> str:
        return f"{self.image_shape}"
