"""A batch of samples in one call, each from its own basis, with Jacobians."""

import hashlib
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound._runtime.structs import Struct
from rulebound._runtime.team import run_team, spread
from rulebound._runtime.threads import thread_count
from rulebound.programs.affine import Affine
from rulebound.programs.program import BASIC, Program, Readout
from rulebound.programs.status import OPTIMAL
from rulebound.solvers.simplex import switches as big_m
from rulebound.solvers.simplex.basis import Basis, Lp, Scratch, expel_fixed, make_basis
from rulebound.solvers.simplex.branch_and_bound import MAX_DEPTH, Tree, release, search
from rulebound.solvers.simplex.family import LpFamily, load_member, make_family, update
from rulebound.solvers.simplex.method import NEW_MATRIX, solve
from rulebound.solvers.vectors import copy_to

MAX_ROWS = 320  # Each sample keeps a dense inverse: 0.8 MB at this size.
_ENTRIES_PER_THREAD = 2000  # Samples times nonzeros: about 30 µs of work, which pays for waking a thread.
_SEARCHED_ENTRIES = 20_000  # Samples times nonzeros in one call with whole numbers. Ctrl-C is seen between calls.
_GAP = 16  # Keeps the threads' work spaces off each other's cache lines.

Bases = dict[str, np.ndarray]  # The fields of a `Basis`, each with one row for each sample.


class Results(NamedTuple):
    """A batch's answers, as in `interface.Solution`. Those of a sample with no point are zeros."""

    status: np.ndarray
    x: np.ndarray
    duals: np.ndarray
    stiffness: np.ndarray
    outputs: np.ndarray
    jacobian: np.ndarray


class _Model(NamedTuple):
    """The program without its big-Ms, its readout, and those big-Ms."""

    family: LpFamily
    readout: Readout
    switch_rows: np.ndarray
    switch_columns: np.ndarray
    switch_entries: Affine


class _Job(NamedTuple):
    """One call's arguments, and work space with a part for each thread."""

    model: _Model
    bases: Basis
    theta: np.ndarray
    results: Results
    floats: np.ndarray
    integers: np.ndarray
    pairs: np.ndarray
    branched: np.ndarray


@step
def _differentiate(
    model: _Model, lp: Lp, basis: Basis, weights: np.ndarray, places: np.ndarray, jacobian: np.ndarray
) -> None:
    """Add the outputs' derivatives in the leading parameters, each of which moves nonbasic variables' bounds."""
    readout, shift = model.readout, model.family.lower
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
        results.x[sample, j] = min(max(basis.values[j], lp.lower[j]), lp.upper[j])
    for i in range(len(basis.basic)):
        results.duals[sample, i] = basis.reduced[n + i]
    for j in range(len(basis.side)):
        results.stiffness[sample, j] = 0.0 if basis.side[j] == BASIC else np.inf
    for k in range(len(weights)):
        results.outputs[sample, model.readout.output[k]] += weights[k] * results.x[sample, model.readout.column[k]]


@step
def _own_lp(shared: Lp, floats: np.ndarray) -> None:
    copy_to(shared.entries, floats[0])
    copy_to(shared.cost, floats[1])
    copy_to(shared.lower, floats[2])
    copy_to(shared.upper, floats[3])


@step
def _solve_share(thread: int, threads: int, job: _Job) -> None:
    model, shared, bases, theta, results = job.model, job.model.family.lp, job.bases, job.theta, job.results
    floats, integers, pairs = job.floats[thread], job.integers[thread], job.pairs[thread]
    m, size, q, s = bases.basic.shape[1], len(shared.cost), len(model.family.integers), len(model.switch_rows)
    _own_lp(shared, floats)
    lp = Lp(
        row_starts=shared.row_starts,
        row_columns=shared.row_columns,
        entries=floats[0, : len(shared.entries)],
        column_starts=shared.column_starts,
        column_rows=shared.column_rows,
        column_entries=shared.column_entries,
        cost=floats[1, :size],
        lower=floats[2, :size],
        upper=floats[3, :size],
    )
    weights, places = floats[4, : len(model.readout.column)], integers[1:]
    copy_to(model.readout.weights.base, weights)
    scratch = Scratch(floats[5, :m], floats[6, :size], integers[0, :size], floats[7, :size], floats[8, :size])
    tree = Tree(model.family.integers, floats[9, :q], pairs[0, :q], job.branched[thread], pairs[1], pairs[2])
    switches = big_m.Switches(model.switch_rows, model.switch_columns, floats[10, :s], pairs[3, :s])
    copy_to(model.switch_entries.base, switches.entries)
    for b in range(len(theta) * thread // threads, len(theta) * (thread + 1) // threads):
        basis = Basis(bases.inverse[b], bases.basic[b], bases.side[b], bases.values[b], bases.reduced[b], bases.age[b])
        load_member(model.family, theta[b], lp)
        update(model.switch_entries, theta[b], switches.entries)
        big_m.keep_limits(lp, switches)
        big_m.move_limits(lp, switches)
        changed = model.family.changed
        if basis.age[0] < 0:  # Never used.
            expel_fixed(lp, basis, scratch)
            changed = NEW_MATRIX
        results.status[b] = solve(lp, basis, scratch, changed)
        branching = q > 0 and results.status[b] == OPTIMAL
        if branching:
            results.status[b] = search(lp, basis, scratch, tree, switches)
        if results.status[b] == OPTIMAL:
            copy_to(model.readout.offset.base, results.outputs[b])
            update(model.readout.offset, theta[b], results.outputs[b])
            update(model.readout.weights, theta[b], weights)
            _record(model, lp, basis, weights, results, b)
            if results.jacobian.shape[1] > 0:
                _differentiate(model, lp, basis, weights, places, results.jacobian[b])
        if branching:
            release(lp, tree)
        big_m.restore_limits(lp, switches)


_solve_shares = spread(_solve_share)


@kernel
def _solve_all(team: tuple, model: _Model, theta: np.ndarray, *arrays: np.ndarray) -> None:
    """`arrays` are those of the bases and then of the results. Numba is slow to take named tuples from Python."""
    threads, lp = team[1], model.family.lp
    width = max(len(lp.entries), len(lp.cost), len(model.readout.column)) + _GAP
    floats, integers = np.empty((threads, 11, width)), np.empty((threads, 3, width), np.uint32)
    pairs = np.empty((threads, 4, max(len(model.family.integers), len(model.switch_rows), MAX_DEPTH), 2))
    branched = np.empty((threads, MAX_DEPTH), np.int64)
    bases, results = Basis(*arrays[:6]), Results(*arrays[6:])
    _solve_shares(team, _Job(model, bases, theta, results, floats, integers, pairs, branched))


class BatchSimplex:
    """Solves a scaled program for a batch of parameter vectors. Calls from several threads are safe.

    `nominal` is a typical parameter vector, whose basis is where a cold solve starts.
    """

    def __init__(self, program: Program, readout: Readout, nominal: np.ndarray) -> None:
        m, n = program.shape
        switched = big_m.find_switches(program.at(nominal), big_m.SIMPLEX_LIMIT)
        entries = program.entries.scatter(np.where(switched, -1, np.arange(len(switched))), len(switched))
        family = make_family(program, entries, len(nominal))
        self._lp = lp = family.lp
        self._model = Struct(
            _Model(
                family=family,
                readout=readout,
                switch_rows=n + program.rows[switched].astype(np.int64),
                switch_columns=program.columns[switched].astype(np.int64),
                switch_entries=program.entries.scatter(np.where(switched, switched.cumsum() - 1, -1), switched.sum()),
            )
        )
        self._shape, self._outputs = (m, n), len(readout.offset.base)
        self._chunk = max(1, _SEARCHED_ENTRIES // (len(lp.entries) + 1)) if program.integer.any() else 2**62
        self._first = {name: field[None] for name, field in make_basis(m, n)._asdict().items()}
        self._first["age"][:] = -1
        self.solve(nominal[None], self._first)

    def fingerprint(self) -> str:
        return hashlib.sha256(b"".join(array.tobytes() for array in self._lp)).hexdigest()

    def solve(self, theta: np.ndarray, start: Bases | None = None, inputs: int = 0) -> tuple[Results, Bases]:
        """Solve at each row of `theta` `[B, p]`, and return the bases, which are `start` updated in place.

        The Jacobian covers the first `inputs` parameters, which may only shift fixed variables and equality rows.
        """
        count, (m, n) = len(theta), self._shape
        start = start or {name: np.repeat(field, count, axis=0) for name, field in self._first.items()}
        results = Results(
            status=np.zeros(count, np.int64),
            x=np.zeros((count, n)),
            duals=np.zeros((count, m)),
            stiffness=np.zeros((count, n + m), np.float32),
            outputs=np.zeros((count, self._outputs)),
            jacobian=np.zeros((count, inputs, self._outputs)),
        )
        arrays = np.ascontiguousarray(theta), *map(start.__getitem__, Basis._fields), *results
        wanted = min(count, count * len(self._lp.entries) // _ENTRIES_PER_THREAD)
        threads = min(thread_count(), wanted) if wanted > 1 else 1
        chunk = threads * self._chunk
        if count <= chunk:
            run_team(_solve_all, threads, self._model, *arrays)
        else:
            for first in range(0, count, chunk):
                run_team(_solve_all, threads, self._model, *(array[first : first + chunk] for array in arrays))
        return results, start
