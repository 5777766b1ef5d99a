"""How a window becomes a program, and which stages a named solver is refused for. `solvers.choose` picks the rest."""

import functools
from collections.abc import Callable, Sequence

from rulebound.errors import ModelError
from rulebound.modeling.text import format_term, shorten
from rulebound.multistage.backends.linear import LinearBackend
from rulebound.multistage.backends.window import Backend, Window
from rulebound.multistage.model.form import StageForm
from rulebound.solvers.choose import SOLVERS

# Their refusals come early, with the reason. Any other solver answers for itself when the program is made.
_FOR_LINEAR, _FOR_SMOOTH = ("simplex", "highs"), ("barrier", "piqp", "clarabel", "ipopt")


def choose_backend(forms: Sequence[StageForm], solver: str | None, *, l2: bool) -> Callable[[Window], Backend]:
    """What makes the back end for a window of `forms`: that of `solver`, or else the fastest that can take it.

    `l2` says whether there is an L2 penalty. Raises `ModelError` if the combination cannot be solved.
    """
    if solver not in (None, *SOLVERS):
        raise ModelError(f"solver must be one of {', '.join(SOLVERS)}, or None to choose by structure, not {solver!r}")
    distinct = list(dict.fromkeys(forms))
    if any(form.is_discrete for form in distinct):
        return _for_integers(distinct, solver, l2)
    if all(form.is_linear for form in distinct) and not l2 and solver not in _FOR_SMOOTH:
        return functools.partial(LinearBackend, solver=None if solver == "simplex" else solver)
    return _for_smooth(distinct, solver)


def _for_smooth(forms: Sequence[StageForm], solver: str | None) -> Callable[[Window], Backend]:
    from rulebound.multistage.backends.smooth import SmoothBackend
    from rulebound.multistage.backends.smooth_stage import with_cones

    if not all(with_cones(form).is_conic for form in forms):
        kind, able = "nonlinear", ["ipopt"]
    elif any(with_cones(form).cones for form in forms):
        kind, able = "conic", ["clarabel", "ipopt"]
    else:
        kind, able = "quadratic", ["piqp", "clarabel", "ipopt"]
    if solver in (None, "barrier"):
        return functools.partial(SmoothBackend, solver=None)
    if solver in (*_FOR_LINEAR, *_FOR_SMOOTH) and solver not in able:
        curved = next(filter(None, map(_nonlinear_part, forms)), "penalty_l2")
        raise ModelError(
            f'the solver "{solver}" cannot take a {kind} stage ({curved} is not linear); leave solver out, or choose '
            + " or ".join(f'"{name}"' for name in ["barrier", *able])
        )
    return functools.partial(SmoothBackend, solver=solver)


def _for_integers(forms: Sequence[StageForm], solver: str | None, l2: bool) -> Callable[[Window], Backend]:
    from rulebound.multistage.backends.integer import IntegerBackend

    if l2:
        raise ModelError("penalty_l2 is quadratic, and integers and rules need linear stages; use penalty alone")
    if curved := next(filter(None, map(_nonlinear_part, forms)), None):
        raise ModelError(
            f"a problem with integer variables or rules must be linear in its decisions, but {curved} is not. Replace "
            "it with linear pieces, such as an rb.maximum of tangents, or do without the integers and rules."
        )
    if solver in _FOR_SMOOTH:
        raise ModelError(f'integer variables and rules need the solver "highs" or "simplex", not "{solver}"')
    return functools.partial(IntegerBackend, solver=None if solver == "simplex" else solver)


def _nonlinear_part(form: StageForm) -> str | None:
    if form.cost.degree > 1:
        return f"the cost {shorten(format_term(form.cost))}"
    curved = [origin for origin, row in zip(form.origins, form.rows, strict=True) if row.term.degree > 1]
    curved += [rule for rule in form.rules if any(row.term.degree > 1 for row in rule.formula.rows())]
    return f"the constraint {curved[0]}" if curved else None
