"""Running either method's kernel over a batch."""

from collections.abc import Callable, Sequence

import numpy as np

from rulebound._runtime.batches import run_batch
from rulebound._runtime.structs import Struct
from rulebound._runtime.threads import Spares


def run_kernel(
    kernel: Callable[..., None],
    arrays: Sequence[np.ndarray],
    spares: Spares[Struct],
    make: Callable[[], Struct],
    seconds: float,
    lanes: int = 1,
) -> None:
    """Call `kernel(workspace, *arrays)` for slices of the samples. The other arguments are those of `run_batch`."""
    if len(arrays[0]) == 1:  # Sharing it out would take as long as a small solve.
        space = spares.take(make)
        kernel(space, *arrays)
        spares.give_back(space)
        return

    def call(space: Struct, some: slice) -> None:
        kernel(space, *[array[some] for array in arrays])

    run_batch(call, len(arrays[0]), spares, make, seconds=seconds, lanes=lanes)
