"""One model in one formulation, compiled: arrays in, arrays out."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from rulebound.programs.status import has_point
from rulebound.projection.failures import raise_if_failed, warn_if_unproved
from rulebound.projection.formulations import make_solver
from rulebound.projection.general import ProgramRoute
from rulebound.projection.numeric import NumericModel, compile_model
from rulebound.projection.options import Options, parse_options
from rulebound.projection.statement import ModelStatement
from rulebound.projection.validation import reading
from rulebound.solvers.search.solver import Projections


class Projector:
    """It never changes, so copies of a layer share it."""

    def __init__(self, model: NumericModel, options: Options) -> None:
        self.model, self.options = model, options
        self.solver, self.problem = make_solver(model, options)
        # For each shape that one prediction may have, the idle workspaces of `single`.
        self.rooms: dict[tuple[int, ...], list[Any]] = {(model.num_outputs,): [], (1, model.num_outputs): []}

    def __deepcopy__(self, memo: object) -> "Projector":
        return self

    @functools.cached_property
    def program_route(self) -> ProgramRoute:
        """The route that has duals."""
        return ProgramRoute(self.model, self.options)

    def to_plain(self) -> dict[str, Any]:
        """All that it was made from, as versioned plain data."""
        return self.model.statement.to_plain() | {"options": self.options.to_plain()}

    @staticmethod
    def from_plain(plain: Mapping[str, Any]) -> "Projector":
        statement = ModelStatement.from_plain(plain)
        with reading():
            options = parse_options(plain["options"])
        return Projector(compile_model(statement), options)

    def solve(
        self, predictions: np.ndarray, features: np.ndarray, precision: np.ndarray, is_single: bool, warn: bool
    ) -> Projections:
        """The checked answers to a `ProjectionBatch`. Raises as the options say."""
        shrunk = self._shrink(predictions) if self.options.y_regularization else predictions
        found, is_optimal = self.solver.solve(shrunk, features, precision, is_single)
        if not is_optimal:
            if self.options.on_failure == "raise":
                raise_if_failed(self.model, found.statuses, predictions, features, is_search=self.options.searches)
            if warn and self.options.max_gap is None:
                warn_if_unproved(found.statuses)
        return found

    def pull_back(
        self,
        predictions: np.ndarray,
        features: np.ndarray,
        found: Projections,
        gradients: np.ndarray,
        to_features: bool,
    ) -> tuple[np.ndarray, np.ndarray]:
        """The gradients in the predictions, with `leak`, and in the features; zero where a sample has no point."""
        result, to_parameters = self.pull_back_exactly(predictions, features, found, gradients, to_features)
        if leak := self.options.leak:
            result = (1 - leak) * result + leak * gradients[:, : result.shape[1]]
            result[~has_point(found.statuses)] = 0.0
        return result, to_parameters

    def pull_back_exactly(self, predictions: np.ndarray, features: np.ndarray, *rest: Any) -> tuple[np.ndarray, ...]:
        """`pull_back` without `leak`."""
        pulled = self.solver.pull_back(self._shrink(predictions), features, *rest)
        return self._shrink(pulled[0]), pulled[1]

    def _shrink(self, values: np.ndarray) -> np.ndarray:
        """Adding `r‖y‖²` to `‖y − ŷ‖²` is the same as projecting `ŷ / (1 + r)`."""
        return values / (1 + self.options.y_regularization) if self.options.y_regularization else values
