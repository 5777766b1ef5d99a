"""The sizes of gate layers, as the back ends take them, and checks of sizes."""

from typing import Any, NamedTuple

from rulebound._runtime.arguments import check_count
from rulebound.errors import ModelError

MAX_GATES = 2**26  # In a layer, a tile or a circuit. Keeps indices in 32 bits, and one such object within about 4 GB.
MAX_INPUTS = 6  # Of a gate: the width of an FPGA's LUT, and of a table that fits one word.
CHOICE = "choice"


class ConvWindow(NamedTuple):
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


class LayerSpec(NamedTuple):
    """A layer. `inputs` and `outputs` count features and gates, or the channels of a convolution.

    Learned wiring is a layer of its own, whose `parametrization` is `CHOICE`: each output is one of `arity` candidates.
    """

    parametrization: str
    hard: bool
    inputs: int
    outputs: int
    window: ConvWindow | None
    arity: int  # The inputs of each gate.


def check_size(name: str, value: Any, least: int = 1, most: int = MAX_GATES) -> int:
    """A whole number that is, by default, a possible number of gates."""
    return check_count(value, name, least, most)
