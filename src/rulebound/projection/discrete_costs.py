"""A model's distance, or its linear objective, as the discrete solvers take it."""

import numpy as np
from scipy import sparse

from rulebound.modeling.linear_program import Places, split_linear
from rulebound.modeling.terms import Symbol, Term
from rulebound.projection.numeric import NumericModel
from rulebound.solvers.discrete.encoding import Variables
from rulebound.solvers.discrete.rule_rows import Unsuitable


class Costs:
    """The cost is half the squared distance, the L1 distance, or the objective to be minimised.

    Raises `Unsuitable` for an objective that is not linear, with slopes that are affine in the parameters.
    """

    def __init__(self, model: NumericModel, norm: str) -> None:
        written, units, size = model.statement, model.units, model.num_columns
        self.is_distance, self.is_l1, self._model = written.objective is None, norm == "l1", model
        self.is_measured = (np.arange(size) < model.num_outputs) & self.is_distance
        self._base, has_slope = np.zeros(0), np.zeros(size, bool)
        if written.objective is not None:
            self._read_objective(-written.objective if written.maximizes else written.objective)
            has_slope = (self._base[:-1] != 0) | (np.diff(self._rates.indptr)[:-1] > 0)
        weight = self.is_measured / units.scale ** (1 if self.is_l1 else 2)
        self.variables = Variables(weight, has_slope, units.integer, units.size, units.scale)

    def _read_objective(self, objective: Term) -> None:
        if objective.degree > 1:
            raise Unsuitable
        model, (columns, constant) = self._model, split_linear(objective)
        places, terms = Places(model.statement.parameter_symbols), list[Term | float]([0.0] * model.num_columns)
        for atom, slope in columns.items():
            if not isinstance(atom, Symbol):
                raise Unsuitable
            terms[atom.index] = slope
        affine = places.affine([*terms, constant])
        if len(places) > model.parameters.num_given:
            raise Unsuitable
        self._base, shape = affine.base, (len(affine.base), model.parameters.width)
        self._rates = sparse.csr_array((affine.slope, (affine.index, affine.parameter)), shape)

    def at(self, predictions: np.ndarray, features: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The targets and the slopes, each `[B, k]` for the first k columns, and the constants `[B]`."""
        if self.is_distance:
            return predictions, predictions[:, :0], np.zeros(len(predictions))
        values = self._base + (self._rates @ features.T).T
        return predictions[:, :0], values[:, :-1], values[:, -1]

    def share_for(self, gap: float) -> float:
        """A gap in the distance or the objective, as a share of the cost."""
        return gap * (2 - gap) if self.is_distance and not self.is_l1 else gap

    def as_reported(self, cost: float) -> float:
        """The distance, or the objective."""
        if not self.is_distance:
            return cost
        return max(cost, 0.0) if self.is_l1 else (2 * max(cost, 0.0)) ** 0.5

    def of(self, reported: float) -> float:
        return 0.5 * reported**2 if self.is_distance and not self.is_l1 else reported

    def reached(self, points: np.ndarray, predictions: np.ndarray, features: np.ndarray) -> np.ndarray:
        """`[B]`, the distances or objectives of points."""
        if not self.is_distance:
            _, slopes, constants = self.at(predictions, features)
            return (slopes * points).sum(axis=1) + constants
        n = self._model.num_outputs
        return np.linalg.norm((points[:, :n] - predictions) / self._model.units.scale[:n], 2 - self.is_l1, axis=1)
