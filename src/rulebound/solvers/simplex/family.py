"""A program whose data depend on parameters, in the simplex's form."""

from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound.programs.affine import Affine
from rulebound.programs.program import Program
from rulebound.solvers.simplex.basis import Lp, make_lp
from rulebound.solvers.simplex.method import NEW_BOUNDS, NEW_COSTS, NEW_MATRIX


class LpFamily(NamedTuple):
    """The program at zero, how the parameters enter it, and what they can change."""

    lp: Lp
    entries: Affine
    lower: Affine
    upper: Affine
    cost: Affine
    changed: int
    integers: np.ndarray


def make_family(program: Program, entries: Affine, parameters: int) -> LpFamily:
    """`program`, which has so many `parameters`, with `entries` in place of its own."""
    lp = make_lp(program.at(np.zeros(parameters))._replace(entries=entries.base))
    return LpFamily(
        lp=lp,
        entries=entries._replace(base=lp.entries, index=entries.index + program.rows[entries.index]),
        lower=program.shift._replace(base=lp.lower),
        upper=program.shift._replace(base=lp.upper),
        cost=program.cost,
        changed=NEW_MATRIX if len(entries.index) else NEW_COSTS if len(program.cost.index) else NEW_BOUNDS,
        integers=np.flatnonzero(program.integer),
    )


@step
def update(vector: Affine, theta: np.ndarray, result: np.ndarray) -> None:
    """Rewrite the elements of `result` that depend on the parameters."""
    for i in vector.index:
        result[i] = vector.base[i]
    for e in range(len(vector.index)):
        result[vector.index[e]] += vector.slope[e] * theta[vector.parameter[e]]


@step
def load_member(family: LpFamily, theta: np.ndarray, lp: Lp) -> None:
    """Turn `lp`, which holds one member of the family, into the one at `theta`."""
    update(family.entries, theta, lp.entries)
    update(family.lower, theta, lp.lower)
    update(family.upper, theta, lp.upper)
    update(family.cost, theta, lp.cost)
