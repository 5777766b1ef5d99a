"""Learning from infeasible stages, where a problem lacks complete recourse.

An infeasible stage is solved again from the nearest incoming state that is feasible, and the scenario pays for the
distance. The gradient of that charge is the normal of Benders' feasibility cut, and flows back to the decisions that
led there. Only training does this: no action from a moved state ever leaves it.

The last few scenarios that were infeasible are replayed in every batch, where they count only while they still are.
One that turns up rarely is then learnt as surely as a common one.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from rulebound.multistage.backends.choice import choose_backend
from rulebound.multistage.backends.window import Backend, Inputs
from rulebound.multistage.model.form import StageForm, compile_stage
from rulebound.multistage.model.stage import Stage
from rulebound.multistage.problem import Problem
from rulebound.multistage.rollouts.walk import Repair
from rulebound.programs.status import INFEASIBLE

_PRICE = 4.0  # Of moving a state, over its penalty, so that no state is moved just to meet a target.
# The charge's weight rises with each batch that is infeasible, and early in training falls slowly with the others.
_RISE, _FALL, _MAX_WEIGHT, _FALL_ENDS = 1.03, 0.99, 1000.0, 0.6
# Failed solves are slow. So fewer scenarios take a detour while more than this share of a batch fails on one.
_FAILED_DETOURS, _SHRINK, _GROW = 0.04, 0.8, 1.05
_REPLAYED = 8
_SCREENED_BATCHES = 20  # So many infeasible ones show whether some scenarios are beyond any policy.
_MAX_SCREENED_COLUMNS = 25_000


class Recourse:
    """Repairs a run's infeasible stages, and adapts the charge for that from batch to batch.

    Attributes:
        batches: counts those in which a state had to be moved.
        detour_share: of a batch's scenarios, those that take its detour.
        replayed: scenarios `[k, T, W]` and their initial states `[k, n]`, or nothing.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._backends: dict[tuple[StageForm, Backend], Backend] = {}
        self.batches, self._weight, self._has_skipped = 0, 1.0, False
        self.detour_share = 1.0
        self.replayed: list[np.ndarray] = []

    def repair(
        self,
        scenarios: np.ndarray,
        initial: np.ndarray,
        stage: int,
        backend: Backend,
        inputs: Inputs,
        samples: np.ndarray,
        gradient: bool,
    ) -> Repair | None:
        """With its first two arguments bound, a `Repairer` for a batch of `scenarios`."""
        samples = samples[~self._is_hopeless(scenarios[samples], initial[samples])]
        if not len(samples):
            return None
        return self.repair_lightly(stage, backend, inputs, samples, gradient)._replace(weight=self._weight)

    def repair_lightly(
        self, stage: int, backend: Backend, inputs: Inputs, samples: np.ndarray, gradient: bool
    ) -> Repair:
        """A `Repairer` whose charge does not grow, for a detour, which may start where no policy is feasible."""
        key = self._problem.forms[stage - 1], backend
        if key not in self._backends:
            self._backends[key] = self._elastic_backend(*key)
        solved = self._backends[key].solve(_with_stage_in_front(Inputs(*(f[samples] for f in inputs))), None, gradient)
        return Repair(samples=samples, solved=solved, weight=1.0)

    def learn(
        self, *, repaired: Sequence[np.ndarray], skipped: bool, failed_detours: float | None, progress: float
    ) -> None:
        """Take note of a whole batch, over all ranks.

        `repaired` has the infeasible scenarios and their initial states. `failed_detours` is a share of the batch, or
        None if it took no detour.
        """
        if len(repaired[0]):
            self._replay(repaired)
            self.batches += 1
            self._weight = min(self._weight * _RISE, _MAX_WEIGHT)
        elif progress < _FALL_ENDS:
            self._weight = max(self._weight * _FALL, 1.0)
        self._has_skipped = self._has_skipped or skipped
        if failed_detours is not None:
            self.detour_share = min(self.detour_share * (_SHRINK if failed_detours > _FAILED_DETOURS else _GROW), 1.0)

    def state_dict(self) -> dict[str, Any]:
        state = {"batches": self.batches, "weight": self._weight, "has_skipped": self._has_skipped}
        return state | {"detour_share": self.detour_share, "replayed": list(map(torch.tensor, self.replayed))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.batches, self._weight, self._has_skipped = state["batches"], state["weight"], state["has_skipped"]
        self.detour_share, self.replayed = state["detour_share"], [tensor.numpy() for tensor in state["replayed"]]

    def _replay(self, repaired: Sequence[np.ndarray]) -> None:
        """Keep the latest distinct ones. Those that have failed again come last in a batch, and so stay."""
        if self.replayed:
            repaired = list(map(np.concatenate, zip(self.replayed, repaired, strict=True)))
        places = {w.tobytes() + x.tobytes(): b for b, (w, x) in enumerate(zip(*repaired, strict=True))}
        kept = sorted(places.values())[-_REPLAYED:]
        self.replayed = [field[kept] for field in repaired]

    def _is_hopeless(self, scenarios: np.ndarray, initial: np.ndarray) -> np.ndarray:
        """`[B]`: whether a scenario is known to be infeasible even with foresight."""
        if (self.batches >= _SCREENED_BATCHES and not self._has_skipped) or self._foresight is None:
            return np.zeros(len(scenarios), bool)
        targets = np.zeros((*scenarios.shape[:2], self._problem.state_size))
        return self._foresight.solve(Inputs(initial, targets, scenarios), None, False).status == INFEASIBLE

    @functools.cached_property
    def _foresight(self) -> Backend | None:
        forms, free = self._problem.forms, self._problem.with_penalty(0.0)
        if sum(len(form.columns) for form in forms) > _MAX_SCREENED_COLUMNS or not all(f.is_linear for f in set(forms)):
            return None
        free.integer_gradients = "ignored"
        return free.backend(0, len(forms))

    def _elastic_backend(self, previous: StageForm, backend: Backend) -> Backend:
        problem, window = self._problem, backend.window
        prices = _PRICE * np.maximum(window.penalty, problem.calibration.penalty)
        forms = (_moving_stage(previous, prices), *window.forms)
        make = choose_backend(forms, problem.solver, l2=bool(window.penalty_l2.any()))
        return make(replace(window, forms=forms, nominal=_with_stage_in_front(window.nominal)))


def _moving_stage(previous: StageForm, prices: np.ndarray) -> StageForm:
    """A stage that takes the state anywhere within the bounds of `previous`, at `prices` for each unit."""
    stage, n = Stage(), previous.state_size
    moves = []
    for i, column in enumerate(range(n, 2 * n)):
        bounds = {"lower": previous.lower[column], "upper": previous.upper[column]}
        state = stage.state(f"state {i}", integer=bool(previous.integer[column]), target=False, **bounds)
        moves.append(prices[i] * abs(state.outgoing - state.incoming))
    for name, shape in previous.uncertainty_shapes.items():
        stage.uncertainty(name, shape)
    stage.minimize(sum(moves))
    return compile_stage(stage, previous.sizes[:n].tolist())


def _with_stage_in_front(inputs: Inputs) -> Inputs:
    targets, uncertainty = (np.concatenate([field[:, :1], field], 1) for field in (inputs.targets, inputs.uncertainty))
    return inputs._replace(targets=targets, uncertainty=uncertainty)
