"""The kernels of a safety filter: the dense method, and then the check's screen while the sample is in the cache."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel, step
from rulebound.modeling.screen import Screen, passes
from rulebound.programs.status import OPTIMAL
from rulebound.solvers.dense.answer import record, record_rounded
from rulebound.solvers.dense.method import Polytope, solve
from rulebound.solvers.dense.rows import load
from rulebound.solvers.outputs import is_valid

UNCHECKED, UNSOLVED = -1, -2  # In place of a status: a point that is still to be checked, and no point.
LIMIT = np.dtype([("entry", "u8"), ("value", "f8")])


@dataclass
class Filter:
    """All that one thread needs. The three numbers of the check are as for `Check.passes`."""

    polytope: Polytope
    screen: Screen
    sizes: np.ndarray
    tolerance: float
    rounding: float
    returned: np.ndarray  # The point as the user gets it,
    allowed: np.ndarray  # and how far each of its entries may be off.


class Slots(NamedTuple):
    """Room for one sample and its answer, so that a call passes a single pointer."""

    filter: Filter
    limits: np.ndarray  # As for `close_sides`.
    prediction: np.ndarray
    features: np.ndarray
    point: np.ndarray
    rounded: np.ndarray  # Empty, unless the answer is wanted in float32.
    face: np.ndarray


@step(forceinline=True)
def close_sides(limits: np.ndarray, features: np.ndarray) -> None:
    """`limits` are records of `LIMIT`: the parameters that may be infinite, and what then stands for them."""
    for limit in limits:
        if features[limit["entry"]] * limit["value"] > limit["value"] ** 2:
            features[limit["entry"]] = limit["value"]


@step
def filter_sample(
    own: Filter, prediction: np.ndarray, features: np.ndarray, point: np.ndarray, rounded: np.ndarray, face: np.ndarray
) -> int:
    """Returns `OPTIMAL`, `UNCHECKED` or `UNSOLVED`."""
    if not (is_valid(prediction) and is_valid(features)):
        return UNSOLVED
    load(own.polytope.rows, features)
    if not solve(own.polytope, prediction):
        return UNSOLVED
    record(own.polytope, prediction, point, face[0], face[1])
    if len(rounded):
        record_rounded(own.polytope, point, face[0], rounded)
    for j in range(len(point)):
        value, rounding = (np.float64(rounded[j]), own.rounding) if len(rounded) else (point[j], 0.0)
        own.returned[j], own.allowed[j] = value, own.tolerance * max(abs(value), own.sizes[j]) + rounding * abs(value)
    return OPTIMAL if passes(own.screen, own.returned, features, own.allowed) else UNCHECKED


@kernel(_nrt=False)
def filter_one(slots: Slots) -> int:
    close_sides(slots.limits, slots.features)
    return filter_sample(slots.filter, slots.prediction, slots.features, slots.point, slots.rounded, slots.face)


@kernel(_nrt=False)
def filter_batch(
    own: Filter,
    predictions: np.ndarray,
    features: np.ndarray,
    points: np.ndarray,
    rounded: np.ndarray,
    faces: np.ndarray,
    statuses: np.ndarray,
) -> int:
    """Returns how many samples are not `OPTIMAL`."""
    count = 0
    for b in range(len(predictions)):
        statuses[b] = filter_sample(own, predictions[b], features[b], points[b], rounded[b], faces[b])
        count += statuses[b] != OPTIMAL
    return count
