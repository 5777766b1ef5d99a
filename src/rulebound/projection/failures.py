"""Errors and warnings for samples that did not end `OPTIMAL`."""

import functools
import warnings
from collections.abc import Sequence

import numpy as np

from rulebound.errors import InfeasibleError, ModelError, SolverError
from rulebound.modeling.text import shorten
from rulebound.programs.conflicts import shrink
from rulebound.programs.status import Status
from rulebound.programs.tree import Node, conjunction
from rulebound.projection.numeric import NumericModel
from rulebound.projection.recovery import FIRST_ATTEMPTS
from rulebound.solvers.search.batch import MAX_INPUT, STATUS_BITS
from rulebound.solvers.search.solver import ExactSolver

_GO_ON = 'pass on_failure="nan" to go on with the other samples'
_TRIAL_NODES = 3000
_TRIAL_ROWS = 100_000  # Summed over the trials that look for a conflict: about two seconds.
_LEAST_TRIAL_ROWS = 400  # What a trial counts for, however small.
_MOST_LISTED = 8
_MOST_BOUNDS = 4  # On one side; more are named together.


class InvalidInputError(ModelError, SolverError):
    """A sample holds NaN or infinity: a wrong argument, and also a failed sample like any other."""


def warn_if_unproved(statuses: np.ndarray) -> None:
    if (statuses == Status.FEASIBLE).any():
        warnings.warn(
            "the solver reached a limit on some samples: their outputs pass the check, but a nearer point may exist. "
            "Raise max_nodes, or read each sample's status from `layer.project`.",
            RuntimeWarning,
            stacklevel=2,
        )


def raise_if_failed(
    model: NumericModel, statuses: np.ndarray, predictions: np.ndarray, features: np.ndarray, *, is_search: bool
) -> None:
    failed = np.flatnonzero(statuses > Status.FEASIBLE)
    if not len(failed):
        return
    first = failed[0]
    sample = f"sample {first}" + f" (the first of {len(failed)} that failed)" * (len(failed) > 1)
    if statuses[first] == Status.INVALID_INPUT:
        names = [f"the prediction for {name}" for name in model.names] + model.parameters.names
        values = np.concatenate([predictions[first], features[first]])
        bad = np.argmin(np.abs(values) <= MAX_INPUT)
        raise InvalidInputError(
            f"{sample} has invalid input: {names[bad]} is {values[bad]}. Inputs must be finite (not NaN) and at most "
            f"{MAX_INPUT:g} in size. Check the network and the parameters, or {_GO_ON}."
        )
    if statuses[first] == Status.UNKNOWN:
        remedy = "Raise max_nodes" if is_search else 'Use formulation="exact"'
        raise SolverError(
            f"{sample} has no answer: the solver reached a limit, of nodes or of precision, with no point. {remedy}, "
            f"give outputs of very different sizes a `scale`, or {_GO_ON}."
        )
    given = model.parameters.describe(features[first])
    where = ", ".join(
        f"{name}={np.array2string(value, threshold=6, formatter={'float': '{:.10g}'.format})}"
        for name, value in given.items()
    )
    raise InfeasibleError(
        f"{sample} has no feasible point{f' at {where}' if where else ''}. These cannot hold together:\n"
        + "".join(f"  {line}\n" for line in explain(model, predictions[first], features[first]))
        + f"Check the {'parameters' if where else 'model'}, or {_GO_ON}."
    )


def explain(model: NumericModel, prediction: np.ndarray, features: np.ndarray) -> list[str]:
    """A small set of rules, constraints and bounds that is proved infeasible, as lines of text."""
    trials = _TRIAL_ROWS // max(model.table.num_rows, _LEAST_TRIAL_ROWS)
    whole_numbers = "the integer outputs"

    def is_conflict(names: Sequence[str], kept: Sequence[str] = ()) -> bool:
        names = [*names, *kept]
        units = model.units._replace(integer=model.units.integer & (whole_numbers in names))
        solver = ExactSolver(model.table, conjunction(map(items.__getitem__, names)), units, max_nodes=_TRIAL_NODES)
        found = solver.solve(prediction[None].copy(), features[None].copy(), FIRST_ATTEMPTS[False], False)
        return bool(found.statuses[0] & STATUS_BITS == Status.INFEASIBLE)

    is_upper = model.table.data[model.table.start[list(model.bounds.rows)]] > 0
    sides = {
        f"the {side} bounds": Node([row for row, up in zip(model.bounds.rows, is_upper, strict=True) if up == upper])
        for side, upper in (("lower", False), ("upper", True))
    }
    statements = {f'"{name}"': node for name, node in (model.rules | model.constraints).items()}
    items = statements | {name: node for name, node in sides.items() if node.rows}
    items |= {whole_numbers: Node()} if model.units.integer.any() else {}
    conflict = sorted(shrink(list(items), is_conflict, trials), key=lambda name: name[1:-1] not in model.constraints)
    for side in [name for name in sides if name in conflict]:
        single = {f"the bound {model.format(Node([row]))}": Node([row]) for row in sides[side].rows}
        items |= single
        others = [name for name in conflict if name != side]
        needed = shrink(list(single), functools.partial(is_conflict, kept=others), trials // 4, _MOST_BOUNDS)
        if len(needed) <= _MOST_BOUNDS:
            conflict = others + needed
    lines = [
        f"{name}: {shorten(model.format(items[name]))}" if name in statements else name
        for name in conflict[:_MOST_LISTED]
    ]
    return lines + [f"and {len(conflict) - _MOST_LISTED} more"] * (len(conflict) > _MOST_LISTED)
