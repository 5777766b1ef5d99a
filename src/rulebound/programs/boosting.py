"""Second-order cones that stand for a product, `‖s‖² <= 4·u·v`, rewritten to suit a point where u and v differ widely.

Their first two members are `u + v` and `±(u − v)`, in which the smaller factor is lost. The cone is the same with
`k·u` and `v / k` in their places, which a suitable k makes alike.
"""

from dataclasses import replace

import numpy as np
from scipy import sparse

from rulebound.programs.affine import Affine
from rulebound.programs.cones import SECOND_ORDER
from rulebound.programs.program import Program

_LEAST_OCTAVES, _MOST_OCTAVES = 4, 26  # Of k. Beyond the second number, `1 / k + k` would be rounded.


def boosted(program: Program, point: np.ndarray, width: int) -> tuple[Program, sparse.csr_array] | None:
    """The new program, and the matrix that takes its points to those of `program`; None if no cone is lopsided.

    `width` is that of θ. Only the values of cones' members change, and the duals of the equalities that tie them.
    """
    (m, n), entries = program.shape, program.entries.as_matrix(width)
    by_rows, by_columns = sparse.eye_array(m, format="lil"), sparse.eye_array(n, format="lil")
    lower, upper, is_changed = program.lower.copy(), program.upper.copy(), False
    is_tied = (np.bincount(program.columns, minlength=n) == 1) & ~np.isin(np.arange(n), _in_objective(program))
    place = np.zeros(n, np.int64)
    place[program.columns] = np.arange(len(program.columns))
    for cone in program.cones:
        pair, values = cone.members[:2], point[cone.members]
        if cone.kind != SECOND_ORDER or len(values) < 3 or not is_tied[pair].all():
            continue
        mean = np.sqrt(max(values[2:] @ values[2:], values[0] ** 2 - values[1] ** 2))  # Of the factors, twice over.
        octaves = np.round(np.log2(np.abs(values[:2]).sum() / mean + 1)) if mean else 0
        (first, second), weights = program.rows[place[pair]], program.entries.base[place[pair]]
        if not octaves >= _LEAST_OCTAVES or lower[n + second] < upper[n + second]:
            continue
        is_changed = True
        k, sign = 2.0 ** -min(octaves, _MOST_OCTAVES), np.sign(values[1])
        wide, narrow = (1 / k + k) / 2, (1 / k - k) / 2
        by_columns[np.ix_(pair, pair)] = [[wide, narrow], [sign * narrow, sign * wide]]
        by_rows[first, second] = share = -sign * weights[0] / weights[1]  # That leaves the smaller factor alone.
        lower[n + first] += share * lower[n + second]
        upper[n + first] += share * lower[n + second]
    if not is_changed:
        return None
    by_rows, by_columns = by_rows.tocsr(), by_columns.tocsr()
    left, right = sparse.coo_array(by_rows.T.tocsr()[program.rows]), by_columns[program.columns]
    both = sparse.coo_array(right[left.row])
    keys, new = np.unique(left.col[both.row].astype(np.int64) * n + both.col, return_inverse=True)
    mixing = sparse.csr_array((left.data[both.row] * both.data, (new, left.row[both.row])), (len(keys), left.shape[0]))
    data = mixing @ entries
    is_kept = abs(data).sum(axis=1) > 0
    shift = sparse.block_diag([sparse.eye_array(n), by_rows], format="csr") @ program.shift.as_matrix(width)
    rows, columns = np.divmod(keys[is_kept], n)
    changes = {"entries": _as_affine(data[is_kept]), "shift": _as_affine(shift), "lower": lower, "upper": upper}
    return replace(program, rows=rows, columns=columns, **changes), by_columns  # type: ignore[arg-type]


def _in_objective(program: Program) -> np.ndarray:
    curved = program.hessian.rows if program.hessian is not None else np.zeros(0, int)
    return np.concatenate([np.flatnonzero(program.cost.base), program.cost.index, curved])


def _as_affine(matrix: sparse.csr_array) -> Affine:
    slopes = sparse.coo_array(matrix[:, 1:])
    return Affine(matrix[:, [0]].toarray()[:, 0], slopes.row.astype(np.int64), slopes.col.astype(np.int64), slopes.data)
