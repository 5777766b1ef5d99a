"""Errors and warnings for samples that did not end `OPTIMAL`."""

import warnings

import numpy as np

from rulebound.errors import InfeasibleError, ModelError, SolverError
from rulebound.programs.status import Status, has_point
from rulebound.projection.conflicts import explain
from rulebound.projection.numeric import NumericModel
from rulebound.projection.parameters import NO_LIMIT
from rulebound.solvers.outputs import MAX_INPUT

_GO_ON = 'pass on_failure="nan" to go on with the other samples'


class InvalidInputError(ModelError, SolverError):
    """A sample's input is not valid, as NaN is not: a wrong argument, and also a failed sample like any other."""

    __module__ = "rulebound"


def warn_if_unproved(statuses: np.ndarray) -> None:
    if (statuses == Status.FEASIBLE).any():
        warnings.warn(
            "the solver reached a limit on some samples: their outputs pass the check, but a better point may exist. "
            "Raise max_seconds or max_nodes, set max_gap, or read each sample's status and bound from a result.",
            RuntimeWarning,
            stacklevel=2,
        )


def raise_if_failed(
    model: NumericModel, statuses: np.ndarray, predictions: np.ndarray, features: np.ndarray, *, is_search: bool
) -> None:
    failed = np.flatnonzero(~has_point(statuses))
    if not len(failed):
        return
    first = failed[0]
    sample = f"sample {first}" if len(failed) == 1 else f"sample {first} (the first of {len(failed)} that failed)"
    if statuses[first] == Status.INVALID_INPUT:
        names = [f"the prediction for {name}" for name in model.names] + model.parameters.names
        values = np.concatenate([predictions[first], features[first]])
        bad = np.argmin(np.abs(values) <= MAX_INPUT)
        if abs(values[bad]) <= MAX_INPUT:
            raise InvalidInputError(
                f"{sample} has invalid input{_where(model, features[first])}: a function of the parameters has no "
                "value there, or the objective is not convex. A quad_form that is minimised needs a positive "
                f"semidefinite matrix, such as L @ L.T, and a norm a weight that is not negative. "
                f"Check the parameters, or {_GO_ON}."
            )
        raise InvalidInputError(
            f"{sample} has invalid input: {names[bad]} is {values[bad]}. Inputs must be finite (not NaN) and at most "
            f"{MAX_INPUT:g} in size. Check the network and the parameters, or {_GO_ON}."
        )
    where = _where(model, features[first])
    if statuses[first] == Status.UNBOUNDED:
        raise SolverError(
            f"{sample} has no best point{where}: its objective improves without limit. Add bounds, or {_GO_ON}."
        )
    if statuses[first] == Status.UNKNOWN and model.is_curved:
        raise SolverError(
            f"{sample} has no answer{where}: no solver found a point that obeys the nonlinear rows, and none proved "
            f"that there is none. Check the parameters, give the variables bounds and a `start`, or {_GO_ON}."
        )
    if statuses[first] == Status.UNKNOWN:
        remedy = "Raise max_seconds or max_nodes" if is_search else 'Use formulation="exact"'
        raise SolverError(
            f"{sample} has no answer: the solver reached a limit, of work or of precision, with no point. {remedy}, "
            f"give outputs of very different sizes a `scale`, or {_GO_ON}."
        )
    raise InfeasibleError(
        f"{sample} has no feasible point{where}. These cannot hold together:\n"
        + "".join(f"  {line}\n" for line in explain(model, predictions[first], features[first]))
        + f"Check the {'parameters' if where else 'model'}, or {_GO_ON}."
    )


def _where(model: NumericModel, features: np.ndarray) -> str:
    """The parameters of one sample, as the end of a sentence."""
    given = model.parameters.describe(np.where(np.abs(features) == NO_LIMIT, np.copysign(np.inf, features), features))
    texts = [np.array2string(value, threshold=6, formatter={"float": "{:.10g}".format}) for value in given.values()]
    return " at " + ", ".join(map("{}={}".format, given, texts)) if given else ""
