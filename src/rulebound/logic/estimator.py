"""`fit` as a scikit-learn estimator. This is the only file that imports scikit-learn, and it loads on first use."""

from typing import Any, Self

import numpy as np
import scipy.special

from rulebound.logic.encoding.columns import is_frame
from rulebound.logic.fitting.fit import fit

try:
    from sklearn.base import BaseEstimator, ClassifierMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data
except ImportError as error:
    raise ImportError(
        'CircuitClassifier needs scikit-learn. Install it with: pip install "rulebound[sklearn]"'
    ) from error


class CircuitClassifier(ClassifierMixin, BaseEstimator):
    """A circuit within a budget of LUTs. The arguments are those of `fit`, with `random_state` for its seed.

    Attributes:
        circuit_: the fitted `Circuit`, to export and to prove things about.
        classes_: the labels, in the order of `predict_proba`'s columns.
    """

    __module__ = "rulebound.logic"

    def __init__(
        self,
        max_luts: int = 1000,
        *,
        max_seconds: float | None = None,
        increasing: Any = None,
        decreasing: Any = None,
        class_weight: Any = None,
        random_state: Any = None,
    ) -> None:
        self.max_luts, self.max_seconds, self.random_state = max_luts, max_seconds, random_state
        self.increasing, self.decreasing, self.class_weight = increasing, decreasing, class_weight

    def fit(self, X: Any, y: Any) -> Self:
        if is_frame(X):  # It keeps its text and its missing values.
            X, y = validate_data(self, X, y, skip_check_array=True)
            y = column_or_1d(y, warn=True)
        else:
            X, y = validate_data(self, X, y)
        check_classification_targets(y)
        self.circuit_ = fit(
            X,
            y,
            max_luts=self.max_luts,
            max_seconds=self.max_seconds,
            seed=int(check_random_state(self.random_state).randint(2**31 - 1)),
            increasing=self.increasing,
            decreasing=self.decreasing,
            class_weight=self.class_weight,
            progress=False,
        )
        self.classes_ = self.circuit_.labels
        return self

    def _checked(self, X: Any) -> Any:
        check_is_fitted(self)
        if not self.circuit_.columns:
            return validate_data(self, X, reset=False)
        # As objects, an array holds the columns' values. As numbers it would hold their features.
        return X if is_frame(X) else validate_data(self, X, reset=False, dtype=object, ensure_all_finite=False)

    def predict(self, X: Any) -> np.ndarray:
        X = self._checked(X)
        return self.circuit_.predict(X)

    def predict_proba(self, X: Any) -> np.ndarray:
        """The softmax of the circuit's scores."""
        X = self._checked(X)
        return scipy.special.softmax(self.circuit_.scores(X).astype(np.float64), axis=1)
