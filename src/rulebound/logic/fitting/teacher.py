"""Gradient-boosted trees (Friedman, 2001), whose probabilities are less noisy to learn from than two-class labels."""

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound.logic.fitting.draw import SamplePool

MOST_CODES = 2**23  # Features times samples. A second or two for each million.
_TREES, _DEPTH, _RATE = 200, 5, 0.1
_SHRINKAGE = 1.0  # Added to a leaf's curvature.
_LEAST_GAIN = 1e-6


def taught(pool: SamplePool) -> SamplePool:
    """`pool`, of two classes, with the trees' probabilities for its targets."""
    logits = np.zeros(len(pool.weights))
    for _ in range(_TREES):
        chances = 1 / (1 + np.exp(-logits))
        slopes, curvatures = pool.weights * (chances - pool.targets[1]), pool.weights * chances * (1 - chances)
        _add_tree(pool.codes, slopes, curvatures, logits)
    chances = 1 / (1 + np.exp(-logits))
    return pool._replace(targets=np.array([1 - chances, chances], np.float32))


@step
def _best_cut(sums: np.ndarray) -> tuple[float, int]:
    """The gain of the best cut in `sums[code]`, which are slopes and curvatures, and the last code on its left."""
    slope = curvature = left_slope = left_curvature = best = 0.0
    for code in range(len(sums)):
        slope, curvature = slope + sums[code, 0], curvature + sums[code, 1]
    cut, whole = len(sums), slope**2 / (curvature + _SHRINKAGE)
    for code in range(len(sums) - 1):
        left_slope, left_curvature = left_slope + sums[code, 0], left_curvature + sums[code, 1]
        gain = left_slope**2 / (left_curvature + _SHRINKAGE) - whole
        gain += (slope - left_slope) ** 2 / (curvature - left_curvature + _SHRINKAGE)
        if gain > best:
            best, cut = gain, code
    return best, cut


@kernel
def _add_tree(codes: np.ndarray, slopes: np.ndarray, curvatures: np.ndarray, logits: np.ndarray) -> None:
    """Grow one tree, level by level, and take a Newton step in each of its leaves."""
    nodes = np.zeros(len(logits), np.int64)
    for depth in range(_DEPTH):
        gains, features, cuts = np.full(2**depth, _LEAST_GAIN), np.zeros(2**depth, np.int64), np.full(2**depth, 256)
        for feature in range(len(codes)):
            sums = np.zeros((2**depth, 256, 2))
            for sample in range(len(nodes)):
                sums[nodes[sample], codes[feature, sample], 0] += slopes[sample]
                sums[nodes[sample], codes[feature, sample], 1] += curvatures[sample]
            for node in range(2**depth):
                gain, cut = _best_cut(sums[node])
                if gain > gains[node]:
                    gains[node], features[node], cuts[node] = gain, feature, cut
        for sample in range(len(nodes)):
            node = nodes[sample]
            nodes[sample] = 2 * node + (codes[features[node], sample] > cuts[node])
    leaves = np.zeros((2**_DEPTH, 2))
    for sample in range(len(nodes)):
        leaves[nodes[sample], 0] += slopes[sample]
        leaves[nodes[sample], 1] += curvatures[sample]
    for sample in range(len(nodes)):
        logits[sample] -= _RATE * leaves[nodes[sample], 0] / (leaves[nodes[sample], 1] + _SHRINKAGE)
