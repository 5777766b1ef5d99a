"""How a solve ended, for every solver. Kernels use the plain integers."""

import enum
from typing import Any


class Status(enum.IntEnum):
    """How one sample's solve ended."""

    __module__ = "rulebound"

    OPTIMAL = 0
    """The point obeys the model, and none is better."""
    FEASIBLE = 1
    """The solver reached a limit. The point obeys the model, but a better one may exist."""
    INFEASIBLE = 2
    """No point obeys the model."""
    UNKNOWN = 3
    """The solver reached a limit, of work or of precision, with no point that passes the check."""
    INVALID_INPUT = 4
    """An input is NaN, infinite or too large."""
    UNBOUNDED = 5
    """The objective falls without limit."""
    LOCAL = 6
    """The model is not known to be convex. The point obeys it, and none nearby is better."""

    @classmethod
    def _missing_(cls, value: Any) -> "Status | None":
        """Lets `Status(result.status[0])` take a tensor."""
        return cls(value.item()) if hasattr(value, "item") else None


OPTIMAL, FEASIBLE, INFEASIBLE, UNKNOWN, INVALID_INPUT, UNBOUNDED, LOCAL = map(int, Status)


def has_point(statuses: Any) -> Any:
    """For a projection's statuses. Solvers never say LOCAL, so for theirs `<= FEASIBLE` is the same."""
    return (statuses <= FEASIBLE) | (statuses == LOCAL)
