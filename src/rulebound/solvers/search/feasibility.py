"""Which of many sets of rows leave a point, when each is added to the same base."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound._runtime.structs import Struct
from rulebound._runtime.threads import Spares
from rulebound.programs.table import FIRST_PIECE, Table, fill
from rulebound.programs.tree import offsets
from rulebound.solvers.search.active_set import INFEASIBLE, SOLVED, solve
from rulebound.solvers.search.domains import crosses
from rulebound.solvers.search.face import ActiveSet, new_face, reset, transfer
from rulebound.solvers.search.rows import RIVAL_ROUNDING, Sample, Units, is_interval, new_sample, normalise
from rulebound.solvers.vectors import copy

# A disjunct that is empty only by rounding is kept: its rows may be off by these shares of their terms and floors.
_SHARE, _GRAIN = 1e-11, 1e-15


class RowSets(NamedTuple):
    """Set k has the rows row[start[k]:start[k + 1]]."""

    start: np.ndarray
    row: np.ndarray

    @staticmethod
    def of(sets: Sequence[Sequence[int]]) -> "RowSets":
        return RowSets(*offsets(sets))


class _Probe(NamedTuple):
    sample: Sample
    face: ActiveSet
    base: np.ndarray
    box: np.ndarray  # Of the base.
    snapshot: np.ndarray


@step
def _add(probe: _Probe, added: np.ndarray) -> bool:
    face, rows = probe.face, probe.sample.rows
    for row in added:
        if rows.high[row] == -np.inf:
            return False
        if is_interval(rows, row):
            i = rows.column[rows.start[row]]
            face.lower[i], face.upper[i] = max(face.lower[i], rows.low[row]), min(face.upper[i], rows.high[row])
            if crosses(face.lower[i], face.upper[i]):
                return False
            face.upper[i] = max(face.upper[i], face.lower[i])
        else:
            face.enforced[face.num_enforced] = row
            face.num_enforced += 1
    return True


@step
def _load(probe: _Probe, features: np.ndarray) -> float:
    """Returns the harmonic mean of the limits that are not zero, which a few huge ones do not sway."""
    sample, count, total = probe.sample, 0, 0.0
    fill(sample.table, features, sample.data)
    for row in range(len(sample.table.sense)):
        if sample.table.sense[row] < FIRST_PIECE:
            normalise(sample, row, 0.0)
            limit = min(abs(sample.rows.low[row]), abs(sample.rows.high[row]))
            if math.isfinite(limit) and sample.data[len(sample.table.column) + row]:
                count, total = count + 1, total + 1 / limit
    return count / total if count else 0.0


@kernel(_nrt=False)
def _check(
    probe: _Probe, sets: RowSets, targets: np.ndarray, features: np.ndarray, has_point: np.ndarray, sizes: np.ndarray
) -> None:
    face, rows, width, typical = probe.face, probe.sample.rows, targets.shape[1], 0.0
    for b in range(len(targets)):
        if b == 0 or len(probe.sample.table.slot):
            typical = _load(probe, features[b])
        for i in range(width):
            face.lower[i], face.upper[i], face.target[i] = -np.inf, np.inf, targets[b, i]
        face.num_enforced, face.unit, face.work = 0, typical, 0
        if not _add(probe, probe.base):
            continue
        reset(face)
        outcome = solve(face, rows, np.inf)
        if outcome == INFEASIBLE:
            continue
        sizes[b] = typical
        for i in range(width):
            sizes[b] = max(sizes[b], abs(face.point[i]))
        sizes[b], num_enforced = sizes[b] or 1.0, face.num_enforced
        copy(probe.box[0], face.lower, width)
        copy(probe.box[1], face.upper, width)
        if outcome != SOLVED:
            reset(face)
        transfer(face, probe.snapshot, 0, True)
        for k in range(len(sets.start) - 1):
            added = sets.row[sets.start[k] : sets.start[k + 1]]
            has_point[b, k] = _add(probe, added) and solve(face, rows, np.inf) != INFEASIBLE
            copy(face.lower, probe.box[0], width)
            copy(face.upper, probe.box[1], width)
            transfer(face, probe.snapshot, 0, False)
            face.num_enforced = num_enforced


class Feasibility:
    """Tests sets of a table's rows, each together with the rows `base`."""

    def __init__(self, table: Table, units: Units, base: Sequence[int]) -> None:
        self._table, self._units, self._base = table, units, np.array(base, np.int64)
        self._probes: Spares[Struct] = Spares()

    def check(self, sets: RowSets, targets: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Whether each set leaves a point, `[B, sets]`; and the size of the points near each of `targets`, in scaled
        units, which is 0 if the base leaves none."""
        has_point, sizes = np.zeros((len(targets), len(sets.start) - 1), bool), np.zeros(len(targets))
        probe = self._probes.take(self._new_probe)
        _check(probe, sets, targets, features, has_point, sizes)
        self._probes.give_back(probe)
        return has_point, sizes

    def _new_probe(self) -> Struct:
        table, width = self._table, len(self._units.scale)
        rank = min(width, table.most_active(np.flatnonzero(table.sense < FIRST_PIECE)))
        face = new_face(width, rank, table.num_rows, np.array([2**62]))
        face.share, face.grain = _SHARE, _GRAIN * float((self._units.floor / self._units.scale).min())
        face.leeway[:] = self._units.leeway / self._units.scale
        snapshot = np.empty(4 + 3 * width + rank * (3 + 2 * width + rank))
        sample = new_sample(table, self._units, table.column)
        face.least_share = RIVAL_ROUNDING if sample.has_strict_rows else 0.0
        return Struct(_Probe(sample=sample, face=face, base=self._base, box=np.zeros((2, width)), snapshot=snapshot))
