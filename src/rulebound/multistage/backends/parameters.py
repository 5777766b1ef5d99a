"""A stage's parameters: its uncertainties, and the functions of them that its program uses."""

import functools
from collections.abc import Sequence

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.features import Features
from rulebound.modeling.precision import DOUBLE, precision_of
from rulebound.modeling.rounding import shares_of_functions
from rulebound.modeling.terms import Atom, Term
from rulebound.modeling.text import format_term, shorten


class Parameters:
    """Takes the values of `symbols`, and returns them followed by the values of `functions`."""

    def __init__(self, symbols: Sequence[Atom], functions: Sequence[Atom]) -> None:
        self._functions = list(functions)
        self._features = Features(symbols, functions) if functions else None

    def __call__(self, uncertainty: np.ndarray, reaches: np.ndarray | None = None) -> np.ndarray:
        """`uncertainty` `[B, W]` has the first symbols, in the dtype that it came in, and `reaches` any others."""
        given = uncertainty if reaches is None else np.hstack([uncertainty, reaches])
        if self._features is None:
            return given
        precisions = np.full(max(given.shape[1], 1), DOUBLE, np.int8)
        precisions[: uncertainty.shape[1]] = precision_of(uncertainty)
        values = self._features.evaluate(given, precisions)
        if not np.isfinite(values).all():
            sample, place = np.argwhere(~np.isfinite(values))[0]
            text = shorten(format_term(Term({self._functions[place]: 1.0})))
            raise ModelError(f"{text} is not finite for the uncertainties {uncertainty[sample]}; check the scenarios")
        return np.hstack([given, values])

    def amplification(self, values: np.ndarray, uncertainties: int) -> np.ndarray:
        """For one sample's `values`, each one's relative condition number in the uncertainties, which come first.

        A maximum counts as exact: strict margins and big-Ms are written as such, and must get no room.
        """
        given, functions = np.split(values[None], [len(values) - len(self._functions)], axis=1)
        own = 1.0 * (np.arange(given.shape[1]) < uncertainties)
        if self._features is None:
            return own
        shares = shares_of_functions(functions, np.abs(given) * own, functools.partial(self._features.pull_back, given))
        return np.append(own, shares[0] * [getattr(atom, "op", None) != "max" for atom in self._functions])
