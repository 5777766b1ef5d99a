"""Semidefinite matrices of low rank, whose zero eigenvalues rounding has turned into noise of either sign."""

import numpy as np

from rulebound.programs.semidefinite import ROUND_OFF

_TYPICAL = 0.25  # Of the most that an entry may be off. Times the root of a row's length, it covers the noise.
_GAP = 30.0  # From the noise to the next eigenvalue. A spline's eigenvalues lie closer than this, however small.


def with_exact_rank(matrices: np.ndarray, rounding: float) -> np.ndarray:
    """`matrices` `[B, n, n]`, less the eigenvalues that are due to each entry being off by the share `rounding`.

    A small eigenvalue may also be meant. So it is taken for noise only if the matrix is indefinite, or if the other
    eigenvalues stand far above it.

    Rows may have any units. A matrix that is not nearly semidefinite, of one sign or the other, stays as it is.
    """
    symmetric = (matrices + matrices.swapaxes(1, 2)) / 2
    diagonal = np.diagonal(symmetric, axis1=1, axis2=2)
    units = np.sqrt(np.where(diagonal == 0, 1.0, np.abs(diagonal)))
    signs = np.copysign(1.0, diagonal.sum(axis=1))
    scales = signs[:, None, None] * units[:, :, None] * units[:, None, :]
    values, vectors = np.linalg.eigh(symmetric / scales)

    row_length = np.count_nonzero(symmetric, axis=2).max(axis=1, keepdims=True)
    shortfall = -values[:, :1]
    noise = np.maximum(_TYPICAL * rounding * np.sqrt(row_length), 2 * shortfall)
    is_small = values <= noise
    has_gap = (is_small | (values >= _GAP * noise)).all(axis=1, keepdims=True)
    is_nearly_semidefinite = shortfall <= rounding * np.sqrt(matrices.shape[1])
    is_noise = is_small & is_nearly_semidefinite & (has_gap | (shortfall > ROUND_OFF))

    error = (vectors * np.where(is_noise, values, 0.0)[:, None, :]) @ vectors.swapaxes(1, 2)
    is_used = diagonal != 0
    return matrices - error * scales * (is_used[:, :, None] & is_used[:, None, :])
