"""A linear objective as numbers, for routes that read a model's table."""

import numpy as np

from rulebound.modeling.features import Features
from rulebound.modeling.linear_program import split_linear
from rulebound.modeling.terms import Term, as_term, atoms_of, is_maximum
from rulebound.projection.numeric import NumericModel


class LinearCost:
    """What is minimised: the objective, or minus it for a model that maximises. `has_slope` is over the columns."""

    def __init__(self, model: NumericModel, cost: Term) -> None:
        slopes, constant = split_linear(cost)
        self._columns = np.array([model.statement.outputs[symbol] for symbol in slopes], np.int64)
        self._features = Features(model.statement.parameter_symbols, [*map(as_term, slopes.values()), constant])
        self._num_given, self.has_slope = model.parameters.num_given, np.isin(range(model.num_columns), self._columns)

    @staticmethod
    def of(model: NumericModel) -> "LinearCost | None":
        """None unless the objective is linear and the table is the rest of the model."""
        objective = model.statement.objective
        if objective is None or objective.degree > 1 or model.is_curved or model.statement.soft:
            return None
        if any(map(is_maximum, atoms_of([objective]))):
            return None
        return LinearCost(model, -objective if model.statement.maximizes else objective)

    def at(self, features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The slopes `[B, columns]` and the constants `[B]`."""
        values = self._features.evaluate(features[:, : self._num_given])
        slopes = np.zeros((len(features), len(self.has_slope)))
        slopes[:, self._columns] = values[:, :-1]
        return slopes, values[:, -1]
