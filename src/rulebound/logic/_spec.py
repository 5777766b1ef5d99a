"""The sizes of gate layers, as the back ends take them, and checks of sizes."""

import math
import numbers
from typing import Any, NamedTuple

from rulebound.errors import ModelError

MAX_GATES = 2**26  # In a layer, a tile or a circuit. Keeps indices in 32 bits, and one such object within about 4 GB.


class Window(NamedTuple):
    """The geometry of a convolution. Pairs are (height, width)."""

    depth: int
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    pool: tuple[int, int]

    def positions(self, height: int, width: int) -> tuple[int, int]:
        """How many times the kernel fits down and across an image."""
        return (
            (height + 2 * self.padding[0] - self.kernel[0]) // self.stride[0] + 1,
            (width + 2 * self.padding[1] - self.kernel[1]) // self.stride[1] + 1,
        )

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        """The output's height and width, after pooling."""
        down, across = self.positions(height, width)
        if down < self.pool[0] or across < self.pool[1]:
            raise ModelError(
                f"A {height} × {width} image is too small for kernel_size={self.kernel}, stride={self.stride}, "
                f"padding={self.padding} and pool={self.pool}. Pad more, or pool less."
            )
        return down // self.pool[0], across // self.pool[1]


class Spec(NamedTuple):
    """A layer. `inputs` and `outputs` count features and gates, or the channels of a convolution."""

    parametrization: str
    hard: bool
    inputs: int
    outputs: int
    window: Window | None


def integer(name: str, value: Any, low: int = 1, high: int = MAX_GATES) -> int:
    """An argument that must be a whole number from `low` to `high`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise ModelError(f"{name} must be an integer from {low} to {high:,}, not {value!r}.")
    return int(value)


def batch_shape(
    shape: tuple[int, ...], features: int, owner: str, image: tuple[int, ...] | None = None
) -> tuple[int, ...]:
    """The leading axes of an input whose samples have `features` values: in the last axis, or in several, as images.

    Several axes never include the first, so that a batch of samples of the wrong width is not read as one sample. If
    the shape of the `image` is known, they must be that shape, with or without a single channel's axis.
    """
    if shape and shape[-1] == features:
        return shape[:-1]
    if image:
        for sample in (image, image[1:]) if image[0] == 1 else (image,):
            if shape[-len(sample) :] == sample:
                return shape[: -len(sample)]
        raise ModelError(f"{owner} takes images of shape {list(image)}, but the input has shape {list(shape)}.")
    for axes in range(len(shape) - 1, 1, -1):  # The most axes first: [B, 1, 28, 28] is B samples.
        if math.prod(shape[-axes:]) == features:
            return shape[:-axes]
    raise ModelError(f"{owner} takes {features} features, as [..., {features}], but the input has shape {list(shape)}.")
