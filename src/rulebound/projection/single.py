"""One sample, copied straight into room that is ready for it. Aligning a batch would cost more than its solve."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from rulebound._runtime.structs import Struct
from rulebound.modeling.precision import DOUBLE, EXACT, SINGLE, UNIFORM
from rulebound.programs.status import Status
from rulebound.projection.dense import DenseFirst, open_limits
from rulebound.projection.filters import Slots, filter_one
from rulebound.projection.projector import Projector
from rulebound.projection.results import ProjectionResult

_FLOAT64, _FLOAT32 = np.dtype(np.float64), np.dtype(np.float32)
_NUMBERS = {float: EXACT, int: EXACT, np.float64: DOUBLE, np.float32: SINGLE}
_STATUSES = tuple(Status)
_OPTIMAL = Status.OPTIMAL


class _Room:
    """For one thread at a time, and predictions of one shape: `[n]` or `[1, n]`.

    `memory` has a sample's prediction, its features and, where the dense method solved it, its point and its face.
    """

    def __init__(self, projector: Projector, shape: tuple[int, ...]) -> None:
        layout, route, size = projector.model.parameters, projector.solver, shape[-1]
        self.memory = np.zeros(3 * size + layout.width)
        prediction, features, point, face = _split(self.memory, size)
        self.prediction, self.given = prediction.reshape(shape), features[:, : layout.num_given]
        self.parameters = [
            (name, view, (*shape[:-1], *view.shape)) for name, view in layout.describe(features[0]).items()
        ]
        # For float64 and for float32: a call, and where it leaves its answer.
        self.filters: list[tuple[Callable[[], int], np.ndarray]] = []
        if isinstance(route, DenseFirst) and layout.functions is None:
            own, rounded = route.new_filter(), np.zeros(size, np.float32)
            for wanted, answer in ((rounded[:0], point), (rounded, rounded)):
                slots = Struct(Slots(own, open_limits(layout), prediction[0], features[0], point[0], wanted, face[0]))
                # The compiled function itself, since finding it by the argument's type takes half a microsecond.
                self.filters.append((partial(filter_one.compile((slots._numba_type_,)), slots), answer.reshape(shape)))


def _split(memory: np.ndarray, size: int) -> tuple[np.ndarray, ...]:
    """Each as a batch of one."""
    prediction, features, point, face = np.split(memory[None], [size, len(memory) - 2 * size, len(memory) - size], 1)
    return prediction, features, point, face.view(np.int32).reshape(1, 2, size)


def _arrays(memory: bytes, size: int) -> tuple[np.ndarray, ...]:
    """Those of a `ProjectionResult`. No condition was judged, so the parameters' precision is of no account."""
    prediction, features, point, face = _split(np.frombuffer(memory).copy(), size)
    return point, prediction, features, UNIFORM[DOUBLE], face


def project_one(
    projector: Projector, yhat: np.ndarray, parameters: Mapping[str, Any], warn: bool = False
) -> ProjectionResult | None:
    """None unless this is one sample of floats, whose parameters are all there, fit, and share their precision."""
    shape, dtype = yhat.shape, yhat.dtype
    idle = projector.rooms.get(shape)
    if idle is None or not (dtype is _FLOAT64 or dtype is _FLOAT32):
        return None
    try:
        room = idle.pop()
    except IndexError:
        room = _Room(projector, shape)
    try:
        precision = EXACT
        for name, view, own_shape in room.parameters:
            value = parameters[name]
            if type(value) is np.ndarray and (value.shape == own_shape or value.shape == view.shape):
                code = DOUBLE if value.dtype is _FLOAT64 else SINGLE if value.dtype is _FLOAT32 else None
            else:
                code = None if view.ndim else _NUMBERS.get(type(value))
            if code != precision:
                if code is None or (code and precision):  # `EXACT` is zero, and goes with either dtype.
                    return None
                precision |= code
            view[...] = value
        if len(parameters) != len(room.parameters):
            return None
        room.prediction[...] = yhat
        if room.filters:
            solve, answer = room.filters[dtype is _FLOAT32]
            if not solve():
                status = _OPTIMAL if len(shape) == 1 else np.zeros(1, np.int8)
                y, read = answer.copy(), partial(_arrays, room.memory.tobytes(), shape[-1])
                result = ProjectionResult(y, status, projector, read)
                result.y = y  # Which spares the property its work.
                return result
        predictions, given = room.prediction.reshape(1, -1).copy(), room.given.copy()
    except (KeyError, OverflowError):
        return None
    finally:
        idle.append(room)
    codes, is_single = UNIFORM[precision if parameters else DOUBLE], dtype is _FLOAT32
    layout = projector.model.parameters
    if precision == SINGLE:  # Python's numbers among them stay exact.
        codes = layout.precision([parameters[name] for name in layout.shapes], [False] * len(parameters))
    features = layout.complete(given, codes)
    found = projector.solve(predictions, features, codes, is_single, warn)
    columns = found.rounded if is_single else found.points.copy()
    arrays = found.points, predictions, features, codes, found.faces
    if len(shape) == 1:
        return ProjectionResult(columns[0], _STATUSES[found.statuses.item()], projector, arrays)
    return ProjectionResult(columns, found.statuses, projector, arrays)
