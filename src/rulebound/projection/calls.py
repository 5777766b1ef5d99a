"""A projection or a violation of whatever the user passed. Torch is loaded only once a tensor comes in."""

import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.labels import check_order, labels_in
from rulebound.modeling.precision import DOUBLE, UNIFORM
from rulebound.modeling.text import shorten
from rulebound.programs.status import Status
from rulebound.projection.numeric import NumericModel
from rulebound.projection.projector import Projector
from rulebound.projection.results import ProjectionResult
from rulebound.projection.single import project_one

F = TypeVar("F", bound=Callable[..., Any])
_STATUSES = tuple(Status)
_NO_FEATURES = np.empty((1, 0))


def is_traced() -> bool:
    """Whether `torch.compile` is reading this call."""
    return "torch" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def uncompiled(function: F) -> F:
    """Keep `torch.compile` out of a function that reads a model, which may change. Only a layer holds a snapshot."""

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        return (sys.modules["torch"].compiler.disable(function) if is_traced() else function)(*args, **keywords)

    return cast(F, call)


def project_with(projector: Projector, yhat: Any, parameters: Mapping[str, Any]) -> ProjectionResult:
    if type(yhat) is np.ndarray and (result := project_one(projector, yhat, parameters)) is not None:
        return result
    if parameters or type(yhat) is not np.ndarray:
        if _any_tensor([yhat, *parameters.values()]):
            from rulebound.projection import autograd

            return autograd.project(projector, yhat, parameters)
        yhat = _as_points(projector.model, yhat, "the prediction")
    predictions, features, precision = _flatten(projector.model, yhat, parameters, "the prediction")
    is_single = yhat.itemsize <= 4 and yhat.dtype.kind == "f"
    found = projector.solve(predictions, features, precision, is_single, False)
    points = (found.rounded if is_single else found.points.copy()).reshape(*yhat.shape[:-1], found.points.shape[1])
    statuses = found.statuses.reshape(yhat.shape[:-1]) if yhat.ndim > 1 else _STATUSES[found.statuses.item()]
    return ProjectionResult(points, statuses, projector, (found.points, predictions, features, precision, found.faces))


def violation(model: NumericModel, y: Any, parameters: Mapping[str, Any]) -> Any:
    """See `DisjunctiveModel.violation`."""
    if _any_tensor([y, *parameters.values()]):
        from rulebound.projection import autograd

        return autograd.violation(model, y, parameters)
    y = _as_points(model, y, "y")
    points, features, _ = _flatten(model, y, parameters, "y")
    fractions = np.abs(points - np.rint(points))[:, model.units.integer].max(axis=1, initial=0)
    return np.maximum(model.measure(points, features)[0], fractions).reshape(y.shape[:-1])[()]


def _any_tensor(values: Iterable[Any]) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and any([type(value) is not np.ndarray and torch.is_tensor(value) for value in values])


def _as_array(value: Any, what: str) -> np.ndarray:
    try:
        array = np.asarray(value.toarray() if hasattr(value, "toarray") else value)
    except ValueError as error:
        raise ModelError(f"{what} is not a regular array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ModelError(f"{what} must hold real numbers, but is {shorten(repr(value))}")
    return array


def _as_points(model: NumericModel, value: Any, what: str) -> np.ndarray:
    check_order(labels_in(value, 1), model.names, what)
    return _as_array(value, what)


def _flatten(model: NumericModel, y: np.ndarray, parameters: Mapping[str, Any], what: str) -> tuple[np.ndarray, ...]:
    """Copies of the points as `[samples, n]` and of their features as `[samples, F]`, and the parameters' precision."""
    model.check_width(y.shape)
    points = (y if y.dtype.kind == "f" else _as_array(y, what)).astype(np.float64, "C").reshape(-1, y.shape[-1])
    if not (parameters or model.parameters.width):
        return points, _NO_FEATURES if len(points) == 1 else np.empty((len(points), 0)), UNIFORM[DOUBLE]
    model.parameters.check_names(parameters)
    values = {name: _as_array(value, f'parameter "{name}"') for name, value in parameters.items()}
    is_plain = [type(parameters[name]) in (float, list, tuple) for name in model.parameters.shapes]
    aligned = model.parameters.align(values, y.shape[:-1], np)
    precision = model.parameters.precision(aligned, is_plain)
    return points, model.parameters.evaluate(aligned, len(points), precision), precision
