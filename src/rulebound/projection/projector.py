"""A compiled projection, for NumPy arrays and for tensors. Torch is loaded only once a tensor comes in."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.text import shorten
from rulebound.programs.status import Status
from rulebound.projection.failures import raise_if_failed, warn_if_unproved
from rulebound.projection.formulations import make_solver
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.solvers.search.solver import Solution

F = TypeVar("F", bound=Callable[..., Any])
_STATUSES = tuple(Status)


@dataclasses.dataclass(eq=False)
class ProjectionResult:
    """What `project` found. The fields are tensors if a tensor came in, and else NumPy arrays.

    Attributes:
        y: `[..., n]`, the projected points, NaN where a sample has none. A tensor carries gradients.
        status: `[...]`, values of `Status`; for one sample, the `Status` itself.
        distance: `[...]`, the norm of `(y − ŷ) / scale`, before any rounding to float32.
        choices: `[..., rules]`, for each rule the first disjunct that holds at `y`, or -1 if none does.
        model: the numeric problem that was solved; print it.
    """

    y: Any
    status: Any
    _projector: Projector
    _arrays: Callable[[], tuple[Any, ...]]  # Points, predictions and features, when asked.

    @functools.cached_property
    def distance(self) -> Any:
        points, predictions, _ = self._arrays()
        moves = (points - predictions) / self._projector.model.units.scale
        return self._like_y(np.linalg.norm(moves, 1 if self._projector.options.norm == "l1" else 2, axis=1))

    @functools.cached_property
    def choices(self) -> Any:
        points, _, features = self._arrays()
        return self._like_y(self._projector.model.measure(points, features, choices=True)[2])

    @property
    def model(self) -> Any:
        return self._projector.problem

    def _like_y(self, values: np.ndarray) -> Any:
        values = values.reshape(tuple(self.y.shape[:-1]) + values.shape[1:])
        return sys.modules["torch"].from_numpy(values).to(self.y.device) if _any_tensor([self.y]) else values[()]

    def __repr__(self) -> str:
        return f"ProjectionResult(y={self.y!r}, status={self.status!r}, distance={self.distance})"


class Projector:
    """One model in one formulation. It never changes, so copies of a layer share it."""

    def __init__(self, model: NumericModel, options: Options) -> None:
        self.model, self.options = model, options
        self.solver, self.problem = make_solver(model, options)

    def __deepcopy__(self, memo: object) -> Projector:
        return self

    def solve(self, predictions: np.ndarray, features: np.ndarray, *, round_too: bool, warn: bool) -> Solution:
        """`solver.solve`, which also raises as the options say."""
        solution = self.solver.solve(self._shrink(predictions), features, round_too=round_too)
        if np.count_nonzero(solution.statuses):
            if self.options.on_failure == "raise":
                raise_if_failed(self.model, solution.statuses, predictions, features, is_search=self.options.searches)
            if warn:
                warn_if_unproved(solution.statuses)
        return solution

    def pull_back(
        self,
        predictions: np.ndarray,
        features: np.ndarray,
        solution: Solution,
        gradients: np.ndarray,
        to_features: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradients in the predictions, with `leak`, and in the features; zero where a sample has no point."""
        pulled = self.solver.pull_back(
            self._shrink(predictions), features, solution, gradients, to_features=to_features
        )
        result, leak = self._shrink(pulled[0]), self.options.leak
        if leak:
            result = np.where(solution.statuses[:, None] > Status.FEASIBLE, 0.0, (1 - leak) * result + leak * gradients)
        return result, pulled[1]

    def _shrink(self, values: np.ndarray) -> np.ndarray:
        """Adding `r‖y‖²` to `‖y − ŷ‖²` is the same as projecting `ŷ / (1 + r)`."""
        return values / (1 + self.options.y_regularization) if self.options.y_regularization else values

    def project(self, yhat: Any, parameters: Mapping[str, Any]) -> ProjectionResult:
        if _any_tensor([yhat, *parameters.values()]):
            from rulebound.projection import autograd

            y, status, arrays = autograd.project(autograd.Handle.of(self), yhat, parameters)
            return ProjectionResult(y, status, self, arrays)
        yhat = _as_points(self.model, yhat, "the prediction")
        predictions, features = _flatten(self.model, yhat, parameters)
        is_single = yhat.dtype.itemsize <= 4 and yhat.dtype.kind == "f"
        solution = self.solve(predictions, features, round_too=is_single, warn=False)
        points = (solution.rounded if is_single else solution.points.copy()).reshape(yhat.shape)
        statuses = solution.statuses.reshape(yhat.shape[:-1]) if yhat.ndim > 1 else _STATUSES[int(solution.statuses[0])]
        return ProjectionResult(
            points, statuses, self, functools.partial(tuple, (solution.points, predictions, features))
        )


def uncompiled(function: F) -> F:
    """Keep `torch.compile` out of a function that reads a model, which may change. Only a layer holds a snapshot."""

    @functools.wraps(function)
    def call(*args: Any, **keywords: Any) -> Any:
        torch = sys.modules.get("torch")
        is_traced = torch is not None and torch.compiler.is_dynamo_compiling()
        return (torch.compiler.disable(function) if torch and is_traced else function)(*args, **keywords)

    return cast(F, call)


def violation(model: NumericModel, y: Any, parameters: Mapping[str, Any]) -> Any:
    """See `DisjunctiveModel.violation`."""
    if _any_tensor([y, *parameters.values()]):
        from rulebound.projection import autograd

        return autograd.violation(model, y, parameters)
    y = _as_points(model, y, "y")
    points, features = _flatten(model, y, parameters)
    fractions = np.abs(points - np.rint(points))[:, model.units.integer].max(axis=1, initial=0)
    return np.maximum(model.measure(points, features)[0], fractions).reshape(y.shape[:-1])[()]


def check_width(model: NumericModel, shape: Sequence[int]) -> None:
    if not shape or shape[-1] != len(model.names):
        raise ModelError(
            f"the input has shape {tuple(shape)}, but its last axis must hold the {len(model.names)} outputs"
        )


def _any_tensor(values: Sequence[Any]) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and any([type(value) is not np.ndarray and torch.is_tensor(value) for value in values])


def _as_array(value: Any, what: str) -> np.ndarray:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ModelError(f"{what} is not a regular array: {error}") from None
    if array.dtype.kind not in "biuf":
        raise ModelError(f"{what} must hold real numbers, but is {shorten(repr(value))}")
    return array


def _as_points(model: NumericModel, value: Any, what: str) -> np.ndarray:
    columns = tuple(getattr(value, "columns", ()))
    if columns != model.names and not set(columns).isdisjoint(model.names if columns else ()):
        raise ModelError(f"{what} has the columns {shorten(str(list(columns)))}; pass table[list(model.names)]")
    return _as_array(value, what)


def _flatten(model: NumericModel, y: np.ndarray, parameters: Mapping[str, Any]) -> tuple[np.ndarray, np.ndarray]:
    """Copies of the points as `[samples, n]` and their features as `[samples, F]`."""
    check_width(model, y.shape)
    points = np.array(y, np.float64, order="C").reshape(-1, y.shape[-1])
    if not (parameters or model.feature_names):
        return points, np.empty((len(points), 0))
    model.features.check_names(parameters)
    values = {name: _as_array(value, f'parameter "{name}"') for name, value in parameters.items()}
    return points, model.features.evaluate(model.features.align(values, y.shape[:-1], np), len(points))
