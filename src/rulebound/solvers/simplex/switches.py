"""Whole numbers with huge coefficients, as in `x <= 1e9 · on`, which would drown the rest of their row.

Such a term stays out of the matrix. It moves the row's bounds instead, by the most that the whole number's own bounds
allow. That is a relaxation, and it is exact once the number is fixed. A term from `INFINITE` on lifts the bound.
"""

from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound.programs.program import INFINITE, Instance
from rulebound.solvers.simplex.basis import Basis, Lp

# In a scaled program. A product of two larger entries would put a pivot below the tolerance.
SIMPLEX_LIMIT = 1e4
_BROKEN = 1e-11  # A scaled row that is off by more, with its whole numbers rounded, calls for a branch.


class Switches(NamedTuple):
    """The terms that were taken out, sorted by row."""

    rows: np.ndarray  # Counted after the variables.
    columns: np.ndarray
    entries: np.ndarray
    limits: np.ndarray  # [switches, 2], the row's own bounds.


def find_switches(instance: Instance, limit: float) -> np.ndarray:
    """Which entries are larger than `limit`, and belong to a whole number with two bounds."""
    n = len(instance.cost)
    is_bounded = np.isfinite(instance.lower[:n]) & np.isfinite(instance.upper[:n])
    is_whole = np.zeros(n, bool) if instance.integer is None else instance.integer
    return (is_whole & is_bounded)[instance.columns] & (np.abs(instance.entries) > limit)


def without_switches(instance: Instance, switched: np.ndarray) -> Instance:
    """The relaxation in which the entries `switched` have moved to the rows' bounds."""
    if not switched.any():
        return instance
    places, columns = len(instance.cost) + instance.rows[switched], instance.columns[switched]
    ends = instance.entries[switched] * np.array([instance.lower[columns], instance.upper[columns]])
    least, most = ends.min(0), ends.max(0)
    least[least <= -INFINITE], most[most >= INFINITE] = -np.inf, np.inf
    return instance._replace(
        rows=instance.rows[~switched],
        columns=instance.columns[~switched],
        entries=instance.entries[~switched],
        lower=instance.lower - np.bincount(places, most, len(instance.lower)),
        upper=instance.upper - np.bincount(places, least, len(instance.upper)),
    )


@step
def keep_limits(lp: Lp, switches: Switches) -> None:
    for s, row in enumerate(switches.rows):
        switches.limits[s, 0], switches.limits[s, 1] = lp.lower[row], lp.upper[row]


@step
def restore_limits(lp: Lp, switches: Switches) -> None:
    for s, row in enumerate(switches.rows):
        lp.lower[row], lp.upper[row] = switches.limits[s, 0], switches.limits[s, 1]


@step
def move_limits(lp: Lp, switches: Switches) -> None:
    """Bring the rows' bounds up to date with those of the whole numbers."""
    restore_limits(lp, switches)
    for s, row in enumerate(switches.rows):
        j = switches.columns[s]
        first, last = switches.entries[s] * lp.lower[j], switches.entries[s] * lp.upper[j]
        lp.lower[row] -= max(first, last) if max(first, last) < INFINITE else np.inf
        lp.upper[row] -= min(first, last) if min(first, last) > -INFINITE else -np.inf


@step
def broken_switch(lp: Lp, basis: Basis, switches: Switches) -> int:
    """A whole number that is not yet fixed, in a row that its present value breaks; or −1."""
    moved, unfixed = 0.0, -1
    for s, row in enumerate(switches.rows):
        j = switches.columns[s]
        moved += switches.entries[s] * np.rint(basis.values[j])
        if lp.lower[j] < lp.upper[j]:
            unfixed = j
        if s + 1 == len(switches.rows) or switches.rows[s + 1] != row:
            lower, upper = switches.limits[s, 0] - moved, switches.limits[s, 1] - moved
            if unfixed >= 0 and not lower - _BROKEN <= basis.values[row] <= upper + _BROKEN:
                return unfixed
            moved, unfixed = 0.0, -1
    return -1
