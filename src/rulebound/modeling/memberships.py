"""Terms that must lie in an exponential or a power cone, whose edges no function of the language reaches."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rulebound.modeling.features import Features
from rulebound.modeling.terms import Atom, Term
from rulebound.programs.cones import EXPONENTIAL


class Membership(NamedTuple):
    """Three linear terms, with a `kind` and a `power` as in `Cone`."""

    kind: str
    members: tuple[Term, ...]
    power: float = 0.0


class MembershipCheck:
    """Whether points lie in their cones, once each member has moved inwards by a share of the cone's size."""

    def __init__(self, symbols: Sequence[Atom], cones: Sequence[Membership]) -> None:
        self._members = Features(symbols, [member for cone in cones for member in cone.members])
        self._is_exponential = np.array([cone.kind == EXPONENTIAL for cone in cones])
        self._power = np.array([cone.power for cone in cones])

    def passes(self, values: np.ndarray, tolerance: float) -> np.ndarray:
        """`[B]`, from the symbols' values. A cone's size is that of its largest member, or one."""
        members = self._members.evaluate(values).reshape(len(values), len(self._power), 3)
        x, y, z = np.moveaxis(members, 2, 0)
        room = tolerance * np.abs(members).max(axis=2, initial=1.0)
        with np.errstate(all="ignore"):
            exponential = (y + room > 0) & ((y + room) * np.exp((x - room) / (y + room)) <= z + room)
            mean = (x + room) ** self._power * (y + room) ** (1 - self._power)
            power = (np.minimum(x, y) + room >= 0) & (np.abs(z) - room <= mean)
        return np.where(self._is_exponential, exponential, power).all(axis=1)
