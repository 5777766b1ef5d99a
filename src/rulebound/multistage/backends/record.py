"""`Record`: a batch of solves as numbers alone, which is how a pickle holds them."""

from collections.abc import Mapping, Sequence
from typing import NoReturn

import numpy as np

from rulebound.errors import ModelError
from rulebound.multistage.backends.window import Solved
from rulebound.multistage.model.form import StageForm


class Record(Solved):
    """All that `solved`, a window of `forms`, can tell without its solver."""

    __module__ = "rulebound.stored"

    def __init__(self, solved: Solved, forms: Sequence[StageForm]) -> None:
        self.status, self.states, self.cost = solved.status, solved.states, solved.cost
        self._values = [solved.values(j, np.arange(len(form.columns))) for j, form in enumerate(forms)]
        self._duals = [solved.duals(j, np.arange(len(form.rows))) for j, form in enumerate(forms)]

    def values(self, j: int, columns: np.ndarray) -> np.ndarray:
        return self._values[j][:, columns]

    def duals(self, j: int, rows: np.ndarray) -> np.ndarray:
        return self._duals[j][:, rows]

    def state_prices(self) -> NoReturn:
        raise ModelError("a stored rollout has no derivatives; run it again")

    def pull_back(self, states: np.ndarray, cost: np.ndarray, values: Mapping | None = None) -> NoReturn:
        self.state_prices()
