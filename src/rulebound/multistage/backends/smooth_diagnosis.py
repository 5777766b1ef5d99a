"""Why a smooth window failed, in the user's own names."""

import numpy as np

from rulebound.multistage.backends.diagnosis import describe_conflict, describe_descent, stage_suffixes
from rulebound.multistage.backends.smooth_window import SmoothWindow
from rulebound.programs.smooth import Outputs
from rulebound.programs.status import UNBOUNDED
from rulebound.solvers.barrier.nlp import Nlp
from rulebound.solvers.libraries.ipopt import Ipopt, linear_descent

_INVOLVED = 1e-6  # Relative to the largest; any smaller multiplier or move is an interior point's round-off.


def explain_smooth(smooth: SmoothWindow, nlp: Nlp, theta: np.ndarray, status: int, first_stage: int) -> str:
    """One or two sentences on the failed solve of the window's scaled `nlp` at `theta`."""
    ipopt, n, start = Ipopt(nlp), nlp.shape[1], nlp.starts(theta[None])[0]
    places = stage_suffixes(len(smooth.forms), first_stage)
    if undefined := _undefined(smooth, nlp, nlp.evaluate(nlp.inside(start)), places):
        return (
            f"{undefined} has no finite value or slope where the solver starts. Check the incoming state and the "
            "uncertainties, and give its variables bounds, or a start=, at which it has."
        )
    if status == UNBOUNDED:
        moves = linear_descent(nlp, nlp.inside(start))
        moves = moves if moves.any() else ipopt.solve(start)[0].x - start[:n]
        moves = np.where(np.abs(moves) > _INVOLVED * np.abs(moves).max(), moves, 0.0)
        return describe_descent(smooth.forms, [moves[columns] for columns in smooth.columns], places)
    multipliers = ipopt.conflict(start, np.array([row for row, _ in nlp.cones], int))
    needed = np.array([-multipliers, multipliers]) > _INVOLVED * np.abs(multipliers).max()
    convex = all(form.is_conic for form in smooth.forms)
    if not needed.any():
        return "" if convex else "No constraints were found to conflict; a start= for the variables may help."
    rows = [needed[:, n + rows].any(0) for rows in smooth.rows]
    bounds = [needed[:, columns] for columns in smooth.columns]
    conflict = describe_conflict(smooth.forms, rows, bounds, places)
    if convex:
        return conflict
    return f"{conflict} The search was local: if they are not convex, another start= may find a point."


def _undefined(smooth: SmoothWindow, nlp: Nlp, at_start: Outputs, places: list[str]) -> str:
    broken = ~np.isfinite(at_start.rows)
    broken[nlp.functions.jacobian[0, ~np.isfinite(at_start.jacobian)]] = True
    for form, rows, place in zip(smooth.forms, smooth.rows, places, strict=True):
        if broken[rows].any():
            return f"The constraint {form.origins[broken[rows].argmax()]}{place}"
    return "" if np.isfinite(at_start.objective).all() and np.isfinite(at_start.gradient).all() else "The cost"
