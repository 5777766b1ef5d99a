"""Cut a variable's range into cells."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable

# A place on the line: just below a value (0), or just above it (1).
Cut = tuple[float, int]
# That a variable lies above (True) or below (False) a cut.
Literal = tuple[int, Cut, bool]

MOST_VALUES = 32  # A whole number with no more has a cell for each.
_NEARLY_WHOLE = 1e-12


def whole_floor(value: float) -> float:
    return float(math.floor(value + _NEARLY_WHOLE * abs(value))) if math.isfinite(value) else value


def literal(variable: int, weight: float, side: float, is_whole: bool) -> Literal:
    """`weight · x <= side`."""
    value = side / weight + 0.0
    if is_whole:
        return variable, (whole_floor(value) if weight > 0 else -whole_floor(-value) - 1, 1), weight < 0
    return variable, (value, int(weight > 0)), weight < 0


class Cells:
    """One variable's cells, each as the two cuts that it lies between.

    A rule that holds inside a cell holds at its ends too, since all comparisons are closed.
    """

    def __init__(self, lower: float, upper: float, is_whole: bool, cuts: Iterable[Cut]) -> None:
        first = (lower - 1, 1) if is_whole else (lower, 0)
        last = (upper, 1)
        if is_whole and upper - lower < MOST_VALUES:
            cuts = [(lower + k, 1) for k in range(int(upper - lower))]
        ends = [first, *sorted(cut for cut in cuts if first < cut < last), last]
        self.between: list[tuple[Cut, Cut]] = list(itertools.pairwise(ends)) if first < last else []
        self.is_whole = is_whole

    def keep(self, holds: Callable[[Cut], bool]) -> None:
        """Drop the cells where a rule fails. It is given the cut at which a cell starts."""
        self.between = [cell for cell in self.between if holds(cell[0])]

    def count_below(self, cut: Cut) -> int:
        return bisect.bisect_left(self.between, (cut,))

    def ends(self) -> list[tuple[float, float, bool, bool]]:
        """Each cell's lowest and highest value, and whether each belongs to the neighbour."""
        if self.is_whole:
            return [(start[0] + 1, stop[0], False, False) for start, stop in self.between]
        return [(start[0], stop[0], start[1] == 1, stop[1] == 0) for start, stop in self.between]
