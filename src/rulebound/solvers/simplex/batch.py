"""Many members of a family of linear programs in one call, each from its own basis, with Jacobians."""

import hashlib
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound._runtime.team import run_team, spread
from rulebound._runtime.threads import thread_count
from rulebound.programs.program import BASIC, Affine, Program, balancing_units
from rulebound.programs.status import OPTIMAL
from rulebound.solvers.simplex.basis import Basis, Lp, Scratch, expel_fixed, make_basis, make_lp
from rulebound.solvers.simplex.branch_and_bound import MAX_DEPTH, Tree, release, search
from rulebound.solvers.simplex.method import NEW_BOUNDS, NEW_COSTS, NEW_MATRIX, solve
from rulebound.solvers.vectors import copy_to

MAX_ROWS = 320  # Each sample keeps a dense inverse: 0.8 MB at this size.
_ENTRIES_PER_THREAD = 2000  # Samples times nonzeros: about 30 µs of work, which pays for waking a thread.
_GAP = 16  # Keeps the threads' work spaces off each other's cache lines.


class Readout(NamedTuple):
    """Linear functions of a solution: `offset`, plus `weights[e] · x[column[e]]` at each `output[e]`."""

    output: np.ndarray
    column: np.ndarray
    weights: Affine
    offset: Affine


class Results(NamedTuple):
    """A batch's answers. Rows whose status is not OPTIMAL hold zeros."""

    status: np.ndarray  # [B]
    x: np.ndarray  # [B, n]
    duals: np.ndarray  # [B, m]
    basic: np.ndarray  # [B, n + m], booleans
    outputs: np.ndarray  # [B, outputs]
    jacobian: np.ndarray  # [B, inputs, outputs]

    @staticmethod
    def zeros(count: int, shape: tuple[int, int], inputs: int, outputs: int) -> "Results":
        m, n = shape
        return Results(
            np.zeros(count, np.int64),
            np.zeros((count, n)),
            np.zeros((count, m)),
            np.zeros((count, n + m), bool),
            np.zeros((count, outputs)),
            np.zeros((count, inputs, outputs)),
        )


class _Model(NamedTuple):
    """How the parameters enter the scaled program and its readout."""

    entries: Affine
    lower: Affine
    upper: Affine
    cost: Affine
    readout: Readout
    units: np.ndarray
    changed: int
    integers: np.ndarray


class _Job(NamedTuple):
    """One call's arguments, and work space with a part for each thread."""

    model: _Model
    lp: Lp
    bases: Basis
    theta: np.ndarray
    results: Results
    floats: np.ndarray
    integers: np.ndarray
    pairs: np.ndarray
    branched: np.ndarray


@step
def _update(vector: Affine, theta: np.ndarray, result: np.ndarray) -> None:
    """Rewrite the elements of `result` that depend on the parameters."""
    for i in vector.index:
        result[i] = vector.base[i]
    for e in range(len(vector.index)):
        result[vector.index[e]] += vector.slope[e] * theta[vector.parameter[e]]


@step
def _differentiate(
    model: _Model, lp: Lp, basis: Basis, weights: np.ndarray, places: np.ndarray, jacobian: np.ndarray
) -> None:
    """Add the outputs' derivatives in the leading parameters, each of which moves nonbasic variables' bounds."""
    readout, shift = model.readout, model.lower
    position, listed = places[0], places[1]
    for i in range(len(basis.basic)):
        position[basis.basic[i]] = i
    # List the readout's entries on basic variables from the front, and those on fixed variables from the back.
    count, fixed = 0, len(weights)
    for k in range(len(weights)):
        j = readout.column[k]
        if basis.side[j] == BASIC:
            listed[count] = k
            count += 1
        elif lp.lower[j] == lp.upper[j]:
            fixed -= 1
            listed[fixed] = k
    for s in range(len(shift.index)):
        moved = shift.index[s]
        if shift.parameter[s] >= len(jacobian) or basis.side[moved] == BASIC:
            continue
        derivative = jacobian[shift.parameter[s]]
        for e in range(lp.column_starts[moved], lp.column_starts[moved + 1]):
            response = basis.inverse[lp.column_rows[e]]
            factor = shift.slope[s] * lp.entries[lp.column_entries[e]]
            for k in listed[:count]:
                derivative[readout.output[k]] -= factor * weights[k] * response[position[readout.column[k]]]
        for k in listed[fixed : len(weights)]:
            if readout.column[k] == moved:
                derivative[readout.output[k]] += shift.slope[s] * weights[k]


@step
def _record(model: _Model, lp: Lp, basis: Basis, weights: np.ndarray, results: Results, sample: int) -> None:
    n = results.x.shape[1]
    for j in range(n):
        results.x[sample, j] = min(max(basis.values[j], lp.lower[j]), lp.upper[j]) * model.units[j]
    for i in range(len(basis.basic)):
        results.duals[sample, i] = basis.reduced[n + i] / model.units[n + i]
    for j in basis.basic:
        results.basic[sample, j] = True
    for k in range(len(weights)):
        j = model.readout.column[k]
        value = min(max(basis.values[j], lp.lower[j]), lp.upper[j])
        results.outputs[sample, model.readout.output[k]] += weights[k] * value


@step
def _solve_share(thread: int, threads: int, job: _Job) -> None:
    model, shared, bases, theta, results = job.model, job.lp, job.bases, job.theta, job.results
    floats, integers, pairs = job.floats[thread], job.integers[thread], job.pairs[thread]
    m, size, q = bases.basic.shape[1], len(shared.cost), len(model.integers)
    lp = Lp(
        *shared[:2],
        floats[0, : len(shared.entries)],
        *shared[3:6],
        floats[1, :size],
        floats[2, :size],
        floats[3, :size],
    )
    copy_to(shared.entries, lp.entries)
    copy_to(shared.cost, lp.cost)
    copy_to(shared.lower, lp.lower)
    copy_to(shared.upper, lp.upper)
    weights, places = floats[4, : len(model.readout.column)], integers[1:]
    copy_to(model.readout.weights.base, weights)
    scratch = Scratch(floats[5, :m], floats[6, :size], integers[0, :size], floats[7, :size], floats[8, :size])
    tree = Tree(model.integers, floats[9, :q], pairs[0, :q], job.branched[thread], pairs[1], pairs[2])
    for b in range(len(theta) * thread // threads, len(theta) * (thread + 1) // threads):
        basis = Basis(bases.inverse[b], bases.basic[b], bases.side[b], bases.values[b], bases.reduced[b], bases.age[b])
        _update(model.entries, theta[b], lp.entries)
        _update(model.lower, theta[b], lp.lower)
        _update(model.upper, theta[b], lp.upper)
        _update(model.cost, theta[b], lp.cost)
        changed = model.changed
        if basis.age[0] < 0:  # Never used.
            expel_fixed(lp, basis, scratch)
            changed = NEW_MATRIX
        results.status[b] = solve(lp, basis, scratch, changed)
        branching = q > 0 and results.status[b] == OPTIMAL
        if branching:
            results.status[b] = search(lp, basis, scratch, tree)
        if results.status[b] == OPTIMAL:
            for i in range(results.outputs.shape[1]):
                results.outputs[b, i] = model.readout.offset.base[i]
            _update(model.readout.offset, theta[b], results.outputs[b])
            _update(model.readout.weights, theta[b], weights)
            _record(model, lp, basis, weights, results, b)
            if results.jacobian.shape[1] > 0:
                _differentiate(model, lp, basis, weights, places, results.jacobian[b])
        if branching:
            release(lp, tree)


_solve_shares = spread(_solve_share)


@kernel
def _solve_all(team: tuple, model: _Model, lp: Lp, bases: Basis, theta: np.ndarray, results: Results) -> None:
    threads = team[1]
    width = max(len(lp.entries), len(lp.cost), len(model.readout.column)) + _GAP
    floats, integers = np.empty((threads, 10, width)), np.empty((threads, 3, width), np.uint32)
    pairs = np.empty((threads, 3, max(len(model.integers), MAX_DEPTH), 2))
    branched = np.empty((threads, MAX_DEPTH), np.int64)
    _solve_shares(team, _Job(model, lp, bases, theta, results, floats, integers, pairs, branched))


class BatchSimplex:
    """Solves a `Program` for a batch of parameter vectors. Calls from several threads are safe.

    `nominal` is a typical parameter vector: it sets the scaling, and its basis is where a cold solve starts.
    """

    def __init__(self, family: Program, readout: Readout, nominal: np.ndarray) -> None:
        self._shape = m, n = family.shape
        units = balancing_units(family.at(nominal))
        scaled = family.scaled(units)
        self._lp = lp = make_lp(scaled.at(np.zeros_like(nominal)))
        self._model = _Model(
            scaled.entries._replace(base=lp.entries, index=scaled.entries.index + scaled.rows[scaled.entries.index]),
            scaled.shift._replace(base=lp.lower),
            scaled.shift._replace(base=lp.upper),
            scaled.cost,
            readout._replace(weights=readout.weights.times(units[readout.column])),
            units,
            NEW_MATRIX if len(scaled.entries.index) else NEW_COSTS if len(scaled.cost.index) else NEW_BOUNDS,
            np.flatnonzero(family.integer),
        )
        self._start = Basis(*(field[None] for field in make_basis(m, n)))
        self._start.age[:] = -1
        self.solve(nominal[None], self._start, 0)

    def fingerprint(self) -> str:
        """A hash of the program, which tells whether stored bases belong to it."""
        return hashlib.sha256(b"".join(array.tobytes() for array in self._lp)).hexdigest()

    def start(self, count: int) -> Basis:
        """Bases for `count` samples that have no earlier solve."""
        return Basis(*(np.repeat(field, count, axis=0) for field in self._start))

    def solve(self, theta: np.ndarray, bases: Basis, inputs: int) -> Results:
        """Solve at each row of `theta` `[B, p]`, updating `bases` in place.

        The Jacobian covers the first `inputs` parameters, which may only shift fixed variables and equality rows.
        """
        count = len(theta)
        results = Results.zeros(count, self._shape, inputs, len(self._model.readout.offset.base))
        threads = max(1, min(thread_count(), count, count * len(self._lp.entries) // _ENTRIES_PER_THREAD))
        run_team(_solve_all, threads, self._model, self._lp, bases, theta, results)
        return results
