"""Learning from a teacher: each target is drawn to the state that the teacher would choose in the policy's place.

This is DAgger (Ross, Gordon and Bagnell, 2011). It serves whole states, which have no gradient, and of which several
must often move together, as noise never makes them.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import nn

from rulebound.errors import ModelError, SolverError
from rulebound.multistage.backends.window import Inputs
from rulebound.multistage.bounds.loop import relaxed_bound
from rulebound.multistage.bounds.policy import CutPolicy
from rulebound.multistage.problem import Problem
from rulebound.multistage.rollouts.evaluation import evaluate, without_targets
from rulebound.multistage.rollouts.ranks import Ranks
from rulebound.multistage.rollouts.simulation import Journey
from rulebound.multistage.training.batches import Batch
from rulebound.multistage.training.estimators import Estimate, Estimator
from rulebound.programs.status import FEASIBLE

# From a batch, the policy's states `[B, T + 1, n]` and its targets `[B, T, n]`, to the teacher's targets.
Teacher = Callable[[Batch, np.ndarray, np.ndarray], np.ndarray]

_MOST_SOLVES, _FEWEST_PATHS, _MOST_PATHS = 100_000, 20, 400  # In finding the cuts.
_TRIAL_SCENARIOS = 64
_GOOD_GAP = 0.01
_DIGITS = 9  # Beyond these, a state that follows from whole numbers may hold round-off.
_REMEMBERED = 100_000  # Decisions of the teacher. Whole states come up again and again.


def imitate(policy: nn.Module, batch: Batch, teacher: Teacher) -> Estimate:
    problem, scales, path = batch.problem, batch.problem.calibration, batch.rollout(policy, feedback=False)
    targets = path.targets.detach().numpy()
    errors = (targets - teacher(batch, path.states.detach().numpy(), targets)) / scales.step
    gradient = np.clip(errors, -1, 1) * problem.steered * np.mean(scales.worth * scales.step) / scales.step
    extra = (path.proposals * torch.from_numpy(gradient)).sum((1, 2))
    return Estimate(path, torch.zeros_like(extra), extra)


def myopic_teacher(batch: Batch, states: np.ndarray, targets: np.ndarray) -> np.ndarray:
    chosen = targets.copy()
    for t in range(batch.problem.horizon):
        inputs = Inputs(states[:, t].copy(), targets[:, t, None], batch.scenarios[:, t, None])
        solved = batch.free.backend(t, 1).solve(inputs, None, False)
        chosen[:, t] = np.where(solved.status[:, None] <= FEASIBLE, solved.states[:, 0], targets[:, t])
    return chosen


class CutImitation(Estimator):
    """Learns to act as `cuts` do."""

    def __init__(self, cuts: CutPolicy) -> None:
        self._cuts = cuts
        self._known: dict[tuple[int, bytes], tuple[np.ndarray, np.ndarray]] = {}

    def __call__(self, policy: nn.Module, batch: Batch) -> Estimate:
        return imitate(policy, batch, self._teach)

    def _teach(self, batch: Batch, states: np.ndarray, targets: np.ndarray) -> np.ndarray:
        if len(self._known) > _REMEMBERED:
            self._known.clear()
        chosen, memory = np.empty_like(targets), np.zeros((len(targets), 2), np.int64)
        for t in range(batch.problem.horizon):
            inputs = np.hstack([batch.scenarios[:, t], states[:, t]])
            keys = [(t, row.tobytes()) for row in np.hstack([inputs, memory])]
            if new := {key: b for b, key in enumerate(keys) if key not in self._known}:
                samples = list(new.values())
                aims, places = self._cuts(torch.from_numpy(inputs[samples]), t, torch.from_numpy(memory[samples]))
                self._known.update(zip(new, zip(aims.numpy(), places.numpy(), strict=True), strict=True))
            for b, key in enumerate(keys):
                chosen[b, t], memory[b] = self._known[key]
        return chosen


def has_whole_states(problem: Problem, states: np.ndarray | None = None) -> bool:
    """Whether each steered state is a declared integer or lies in [0, 1]. Given the `states` `[S, T + 1, n]` of some
    paths, the latter must be 0 or 1 there, and the paths must move."""
    n = problem.state_size
    is_declared = np.all([form.integer[n : 2 * n] for form in set(problem.forms)], 0)
    is_binary = (problem.state_bounds == [[[0]], [[1]]]).all((0, 1))
    if states is not None:
        if not (states.size and np.ptp(states)):
            return False
        is_binary &= np.isin(states[:, 1:].round(_DIGITS), (0, 1)).all((0, 1))
    return bool((is_declared | is_binary)[problem.steered.any(0)].all())


def good_cuts(problem: Problem) -> CutPolicy | None:
    """The policy of the relaxation's cuts, if they are cheap to find, prove it nearly optimal, and beat myopia."""
    if problem.cycle is not None or not has_whole_states(problem):
        return None
    try:
        paths = min(_MOST_SOLVES // sum(len(layer.outcomes) for layer in problem.graph().layers), _MOST_PATHS)
        if paths < _FEWEST_PATHS:
            return None
        bound, scenarios = relaxed_bound(problem, paths), problem.sample(_TRIAL_SCENARIOS, 0)
        report = evaluate(problem, bound.policy(), scenarios, bound=bound, distributed=False)
    except (ModelError, SolverError):  # The problem has no cuts, or they lead to a stage that is infeasible.
        return None
    journey = Journey(problem.with_penalty(0.0), scenarios, problem.initial_states(scenarios), skip=True)
    plain = without_targets(journey, 1, Ranks(False))
    assert report.gap is not None and report.gap_stderr is not None
    is_good = report.gap + report.gap_stderr <= _GOOD_GAP and (plain.skipped or report.cost < plain.cost)
    return bound.policy() if is_good and has_whole_states(problem, report.states) else None
