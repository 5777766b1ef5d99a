"""Other ways to put one sample to a solver, after the usual one has failed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rulebound.programs.affine import Affine
from rulebound.programs.program import Program, Readout
from rulebound.programs.semidefinite import ROUND_OFF, is_semidefinite
from rulebound.solvers.task import Task, sample_sizes

_FINE = 2.0**-10  # In smaller units a solver's absolute tolerances are tighter than the check's.


class Rounding(NamedTuple):
    """How far each parameter `[p]` may be off."""

    shares: np.ndarray  # Of its own value. The rows that it enters get that room.
    amounts: np.ndarray  # For one that fixes a variable, by how much that may move.


def as_written(program: Program, nominal: np.ndarray, readout: Readout) -> Task:
    """`program` with each variable in the model's own unit."""
    return _task(program, nominal, readout, np.ones(program.shape[1]))


def _task(program: Program, theta: np.ndarray, readout: Readout, sizes: np.ndarray, factor: float = 1.0) -> Task:
    # A row that presolve has emptied still carries the round-off of the terms that it had.
    (m, n), is_empty = program.shape, np.bincount(program.rows, minlength=program.shape[0]) == 0
    rows = np.zeros(m) if program.sizes is None else program.sizes[n:] * is_empty
    sizes = np.append(np.where(program.integer, 1.0, factor * sizes), factor * rows)
    return Task(replace(program, sizes=sizes), theta, readout, drop_far_bounds=False)


def rescaled_tasks(
    program: Program, theta: np.ndarray, readout: Readout, seen: Callable[[], np.ndarray | None]
) -> Iterator[Task]:
    """`program` in units that suit `theta`; as written; to suit the last point `seen`; and in finer ones."""
    yield _task(program, theta, readout, sample_sizes(program, theta))
    yield as_written(program, theta, readout)
    point = seen()
    sizes = sample_sizes(program, theta, point)
    if point is not None:
        yield _task(program, theta, readout, np.maximum(sizes, np.abs(point)))
    yield _task(program, theta, readout, sizes, _FINE)


def convexified(program: Program, theta: np.ndarray, rounding: Rounding) -> Program:
    """`program` with its Hessian's diagonal raised by a few times what `rounding` has left it short of convexity.

    It stays as it is if it needs nothing, or more than rounding accounts for.
    """
    assert program.hessian is not None
    (rows, columns, entries), n = program.hessian, program.shape[1]
    matrix, share = sparse.csr_array((entries.at(theta), (rows, columns)), (n, n)), ROUND_OFF
    most = 4 * rounding.shares[entries.parameter].max(initial=0.0) * np.sqrt(n)
    while share <= most and not is_semidefinite(matrix, share):
        share *= 2
    if not ROUND_OFF < share <= most:
        return program
    raised = entries.times(1 + 2 * share * (rows == columns))  # Solvers stall on one that is barely convex.
    return replace(program, hessian=program.hessian._replace(entries=raised))


def widened(program: Program, theta: np.ndarray, rounding: Rounding) -> Program:
    """`program` with each row given the room that the `rounding` of its parameters accounts for."""
    (m, n), errors = program.shape, rounding.shares * np.abs(theta)
    if program.smooth is None:
        shift, entries = program.shift, program.entries
        room = np.bincount(shift.index, np.abs(shift.slope) * errors[shift.parameter], n + m)[n:]
        # An error in the coefficients counts as the same share of the row's bound.
        instance, shares = program.at(theta), np.zeros(m)
        np.maximum.at(shares, program.rows[entries.index], rounding.shares[entries.parameter])
        bounds = np.nan_to_num(np.abs([instance.lower[n:], instance.upper[n:]]), posinf=0.0).max(0)
        room = np.maximum(room, shares * bounds)
    else:
        from rulebound.solvers.barrier.nlp import Nlp

        nlp = Nlp(program)
        thetas = theta + np.vstack([0 * errors, np.diag(errors)[errors > 0]])
        levels = nlp.evaluate(np.array([nlp.inside(start) for start in nlp.starts(thetas)])).rows
        room = np.nan_to_num(np.abs(levels[1:] - levels[0]).sum(0), posinf=0.0)
    shift, room = program.shift, np.append(np.zeros(n), room)
    is_loose = rounding.amounts[shift.parameter] > 0
    room[shift.index[is_loose]] = rounding.amounts[shift.parameter[is_loose]]
    moved, kept = (Affine(shift.base, *(field[part] for field in shift[1:])) for part in (is_loose, ~is_loose))
    offsets = moved.at(theta) - shift.base
    return replace(program, lower=program.lower + offsets - room, upper=program.upper + offsets + room, shift=kept)
