"""When to stop working on a sample."""

import math
from dataclasses import dataclass, field

from rulebound._runtime import clock

PROOF_GAP = 1e-9  # Of the cost: a bound that is this close proves a point optimal.


@dataclass(frozen=True)
class Limits:
    """`gap` is a share of the cost. Work is counted roughly in nanoseconds, so that results repeat."""

    nodes: float = math.inf
    work: float = math.inf
    seconds: float = math.inf
    gap: float = 0.0
    good_gap: float = 0.0  # Within this, a solver that is unlikely to close the gap need not go on trying.


@dataclass
class Budget:
    """What is left of the `Limits` for one sample."""

    limits: Limits
    start: float = field(default_factory=clock.now)
    work: float = 0.0
    is_cancelled: bool = False

    @property
    def seconds_left(self) -> float:
        return self.start + self.limits.seconds - clock.now()

    @property
    def work_left(self) -> float:
        return self.limits.work - self.work

    @property
    def is_spent(self) -> bool:
        return self.is_cancelled or self.work_left <= 0 or self.seconds_left <= 0

    def is_content(self, cost: float, bound: float) -> bool:
        return is_within(cost, bound, self.limits.gap)


def is_within(cost: float, bound: float, gap: float = 0.0) -> bool:
    return cost < math.inf and cost - bound <= max(gap, PROOF_GAP) * abs(cost)
