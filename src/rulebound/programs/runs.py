"""Stretches of a sparse structure that vector instructions can take whole."""

import numpy as np


def find_runs(*columns: tuple[np.ndarray, int]) -> tuple[np.ndarray, np.ndarray]:
    """The first place and the length of each longest stretch over which every array rises by its given stride."""
    is_first = np.ones(len(columns[0][0]), bool)
    is_first[1:] = np.any([values[1:] != values[:-1] + stride for values, stride in columns], axis=0)
    firsts = np.flatnonzero(is_first)
    return firsts, np.diff(firsts, append=len(is_first))
