"""Other ways to put one sample to a solver, after the usual one has failed."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from rulebound.programs.program import Program, Readout
from rulebound.solvers.task import Task, sample_sizes

_FINE = 2.0**-10  # In smaller units a solver's absolute tolerances are tighter than the check's.


def rescaled_tasks(
    program: Program, theta: np.ndarray, readout: Readout, seen: Callable[[], np.ndarray | None]
) -> Iterator[Task]:
    """`program` in units that suit `theta`; as written; to suit the last point `seen`; and in finer ones."""
    m, n = program.shape
    # A row that presolve has emptied still carries the round-off of the terms that it had.
    is_empty = np.bincount(program.rows, minlength=m) == 0
    rows = np.zeros(m) if program.sizes is None else program.sizes[n:] * is_empty

    def task(sizes: np.ndarray, factor: float = 1.0) -> Task:
        sizes = np.append(np.where(program.integer, 1.0, factor * sizes), factor * rows)
        return Task(replace(program, sizes=sizes), theta, readout, drop_far_bounds=False)

    yield task(sample_sizes(program, theta))
    yield task(np.ones(n))
    point = seen()
    sizes = sample_sizes(program, theta, point)
    if point is not None:
        yield task(np.maximum(sizes, np.abs(point)))
    yield task(sizes, _FINE)


def widened(program: Program, theta: np.ndarray, rounding: np.ndarray) -> Program:
    """`program` with each row given the room that the `rounding` `[p]` of its parameters accounts for."""
    (m, n), errors = program.shape, rounding * np.abs(theta)
    if program.smooth is None:
        shift, entries = program.shift, program.entries
        room = np.bincount(shift.index, np.abs(shift.slope) * errors[shift.parameter], n + m)[n:]
        # An error in the coefficients counts as the same share of the row's bound.
        instance, shares = program.at(theta), np.zeros(m)
        np.maximum.at(shares, program.rows[entries.index], rounding[entries.parameter])
        bounds = np.nan_to_num(np.abs([instance.lower[n:], instance.upper[n:]]), posinf=0.0).max(0)
        room = np.maximum(room, shares * bounds)
    else:
        from rulebound.solvers.barrier.nlp import Nlp

        nlp = Nlp(program)
        thetas = theta + np.vstack([0 * errors, np.diag(errors)[errors > 0]])
        levels = nlp.evaluate(np.array([nlp.inside(start) for start in nlp.starts(thetas)])).rows
        room = np.nan_to_num(np.abs(levels[1:] - levels[0]).sum(0), posinf=0.0)
    room = np.append(np.zeros(n), room)
    return replace(program, lower=program.lower - room, upper=program.upper + room)
