"""Proves a stage convex in its states and decisions together."""

import numpy as np

from rulebound.modeling.convexity import ConvexityProver
from rulebound.modeling.text import format_term, shorten
from rulebound.multistage.bounds.forms import Box, values_of
from rulebound.multistage.model.form import StageForm


def doubtful_part(form: StageForm, outcomes: np.ndarray, box: Box) -> str | None:
    """The cost or constraint that is not known to be convex at all `outcomes` `[K, W]` and all states in `box`."""
    n = form.state_size
    lower, upper = np.append(box.lower, form.lower[n:]), np.append(box.upper, form.upper[n:])
    prover = ConvexityProver(form.position, lower, upper, lambda term: values_of(term, form, outcomes), len(outcomes))
    if not prover.is_convex(form.cost):
        return f"the cost {shorten(format_term(form.cost))}"
    for row, origin in zip(form.rows, form.origins, strict=True):
        if not prover.is_convex_row(row):
            return f"the constraint {origin}"
    return None
