"""The duals of a stage whose future is priced by cuts."""

import numpy as np

from rulebound.modeling.declarations import Domain
from rulebound.modeling.terms import weighted_sum
from rulebound.multistage.backends.choice import choose_backend
from rulebound.multistage.backends.window import Inputs, Window
from rulebound.multistage.bounds.approximation import Approximation
from rulebound.multistage.bounds.forms import Draft
from rulebound.multistage.model.form import StageForm
from rulebound.programs.status import OPTIMAL


def duals_with_cuts(
    model: Approximation, form: StageForm, stage: int, forks: np.ndarray, states: np.ndarray, outcomes: np.ndarray
) -> np.ndarray:
    """`[B, rows]`, from `states` `[B, n]` at `outcomes` `[B, W]`, which lead to `forks`. NaN where there are none."""
    duals, states = np.full((len(forks), len(form.rows)), np.nan), model.bits.spelled(states)
    for fork in np.unique(forks):
        own, forms = np.flatnonzero(forks == fork), (_with_future(model, form, stage, fork),)
        inputs, free = Inputs(states[own], states[own, None], outcomes[own, None]), np.zeros(model.size)
        window = Window(forms, discount=1.0, penalty=free, penalty_l2=free, nominal=inputs.sample(0), solver_options={})
        solved = choose_backend(forms, None, l2=False)(window).solve(inputs, None, False)
        is_solved = solved.status == OPTIMAL
        duals[own[is_solved]] = solved.duals(0, np.arange(len(form.rows)))[is_solved]
    return duals


def _with_future(model: Approximation, form: StageForm, stage: int, fork: int) -> StageForm:
    """The stage with one more column, which is at least each cut of the fork."""
    draft, n = Draft(model.bits.form(form)), model.size
    table, sizes, floors = model.future(stage)
    future = draft.column("future", Domain(float(floors[fork])), model.money)
    for cut in table[fork, :, : sizes[fork]].T:
        draft.require(weighted_sum([*cut[:n], -cut[n + 1]], [*draft.outgoing, future]) + float(cut[n]), "<=")
    draft.cost += future * model.problem.discount
    return draft.finish()
