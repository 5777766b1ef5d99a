"""Whether a problem of whole states has cuts that are worth learning from. No clock has a say in that."""

import math

import numpy as np

from rulebound.errors import ModelError, SolverError
from rulebound.multistage.bounds.bound import Bound
from rulebound.multistage.bounds.loop import lower_bound, relaxed_bound
from rulebound.multistage.bounds.passes import Passes
from rulebound.multistage.bounds.policy import CutPolicy
from rulebound.multistage.problem import Problem
from rulebound.multistage.rollouts.evaluation import evaluate, without_targets
from rulebound.multistage.rollouts.ranks import Ranks
from rulebound.multistage.rollouts.simulation import Journey

_MOST_SOLVES, _FEWEST_PATHS, _MOST_PATHS = 100_000, 20, 400  # In finding the relaxation's cuts.
_FEW_CASES, _WHOLE_ITERATIONS = 4096, 40  # With so few pairs of a state and an outcome, the cuts keep the integers.
_TRIAL_SCENARIOS = 64
_RARE, _WIDE_PASSES = 2 / _TRIAL_SCENARIOS, 8  # The trial may miss such an outcome, and so all that follows it.
_GOOD_GAP = 0.01
_DIGITS = 9  # Beyond these, a state that follows from whole numbers may hold round-off.


def has_whole_states(problem: Problem, states: np.ndarray | None = None) -> bool:
    """Whether each steered state is declared an integer, or has the bounds 0 and 1 and so may be binary in effect.

    If the `states` `[S, T + 1, n]` of some paths are given, they must vary, and the latter kind be 0 or 1 in them.
    """
    if states is not None and not (states.size and np.ptp(states)):
        return False
    return bool(_is_whole(problem, states)[problem.steered.any(0)].all())


def has_few_states(problem: Problem) -> bool:
    """Whether all states are whole, and so few that a policy can learn what to do in each."""
    return _state_count(problem) <= _FEW_CASES


def good_cuts(problem: Problem) -> CutPolicy | None:
    """The policy of the problem's cuts, if they are cheap to find, prove it nearly optimal, and beat myopia."""
    if problem.cycle is not None or not has_whole_states(problem):
        return None
    try:
        if (bound := _cheap_bound(problem)) is None:
            return None
        scenarios = problem.sample(_TRIAL_SCENARIOS, 0)
        report = evaluate(problem, bound.policy(), scenarios, bound=bound, distributed=False)
    except (ModelError, SolverError):  # The problem has no cuts, or they lead to a stage that is infeasible.
        return None
    assert report.gap is not None and report.gap_stderr is not None
    if not (report.gap + report.gap_stderr <= _GOOD_GAP and has_whole_states(problem, report.states)):
        return None
    if _has_rare_outcomes(problem):  # Preparing for them costs more than myopia in a trial that lacks them.
        return bound.policy()
    journey = Journey(problem.with_penalty(0.0), scenarios, problem.initial_states(scenarios), skip=True)
    plain = without_targets(journey, 1, Ranks(shared=False))
    return bound.policy() if plain.skipped or report.cost < plain.cost else None


def _cheap_bound(problem: Problem) -> Bound | None:
    outcomes = [len(layer.outcomes) for layer in problem.graph().layers]
    paths = min(_MOST_SOLVES // sum(outcomes), _MOST_PATHS)
    if paths < _FEWEST_PATHS:
        return None
    bound = relaxed_bound(problem, paths)
    if _has_rare_outcomes(problem):
        _widen(bound, paths // 4)
    if min(_state_count(problem), math.prod(outcomes[:-1])) * sum(outcomes) > _FEW_CASES:
        return bound
    return lower_bound(
        problem, max_seconds=None, max_iterations=_WHOLE_ITERATIONS, start=bound, progress=False, distributed=False
    )


def _widen(bound: Bound, width: int) -> None:
    """Add cuts along many paths at once, of which some take the rare branches."""
    passes = Passes(bound._model, np.random.default_rng(0))
    for _ in range(_WIDE_PASSES):
        findings = passes.backward(passes.forward(passes.root(), width, bound.problem.horizon, math.inf)[0], math.inf)
        bound.value = max(bound.value, findings.value)
        if not findings.added:
            return


def _has_rare_outcomes(problem: Problem) -> bool:
    return any(layer.chances.data.min() < _RARE for layer in problem.graph().layers)


def _is_whole(problem: Problem, states: np.ndarray | None) -> np.ndarray:
    n = problem.state_size
    is_declared = np.all([form.integer[n : 2 * n] for form in set(problem.forms)], 0)
    is_binary = (problem.state_bounds == [[[0]], [[1]]]).all((0, 1))
    if states is not None:
        is_binary &= np.isin(states[:, 1:].round(_DIGITS), (0, 1)).all((0, 1))
    return is_declared | is_binary


def _state_count(problem: Problem) -> float:
    """How many values the state can take in one stage."""
    if not _is_whole(problem, problem.calibration.states).all():
        return math.inf
    lower, upper = problem.state_bounds
    return math.prod(((upper - lower).max(0) + 1).tolist())
