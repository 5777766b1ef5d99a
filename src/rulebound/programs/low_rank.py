"""Hessians of low rank, whose zero eigenvalues rounding to float32 has turned into noise of either sign."""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from rulebound.programs.program import Instance
from rulebound.programs.semidefinite import is_semidefinite

# Times the root of a block's order, as shares of its diagonal: what covers the noise, and the most that noise explains.
_USUAL, _MOST = 2.0**-23, 2.0**-21
_UNEVEN = 30  # Among few ties, the largest noise may be so many times the most negative.
_MOST_DENSE = 3000  # Rows of a block.


def with_exact_rank(instance: Instance) -> Instance:
    """`instance`, less the curvatures that are noise; or itself if there are none.

    Its Hessian must be meant to be semidefinite. A slight curvature may be meant too, so only a block that is
    indefinite, and has thus shown its rounding, loses any.
    """
    assert instance.hessian is not None
    (first, second, values), n = instance.hessian, len(instance.cost)
    is_free = instance.lower[:n] < instance.upper[:n]
    used = is_free[first] & is_free[second] & (values != 0)
    matrix = sparse.csr_array((values[used], (first[used], second[used])), (n, n))
    if not is_semidefinite(matrix, _MOST * np.sqrt(n)):
        return instance
    parts, labels = [instance.hessian], connected_components(matrix, directed=False)[1]
    sizes = np.bincount(labels)
    for label in np.flatnonzero((sizes > 1) & (sizes <= _MOST_DENSE)):
        members = np.flatnonzero(labels == label)
        block = matrix[members][:, members]
        if not is_semidefinite(block):
            parts.append(
                (members.repeat(len(members)), np.tile(members, len(members)), -_noise(block.toarray()).ravel())
            )
    if len(parts) == 1:
        return instance
    first, second, values = map(np.concatenate, zip(*parts, strict=True))
    whole = sparse.csr_array((values, (first, second)), (n, n)).tocoo()
    return instance._replace(hessian=(whole.row.astype(np.int64), whole.col.astype(np.int64), whole.data))


def _noise(block: np.ndarray) -> np.ndarray:
    """The part of a block whose eigenvalues are within the noise, whatever the units of its rows."""
    scales = np.sqrt(np.outer(block.diagonal(), block.diagonal()))
    values, vectors = np.linalg.eigh(block / scales)
    is_noise = values <= np.clip(_USUAL * np.sqrt(len(block)), -2 * values[0], -_UNEVEN * values[0])
    return (vectors[:, is_noise] * values[is_noise]) @ vectors[:, is_noise].T * scales
