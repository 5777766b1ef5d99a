"""Ending training with the best policy that it saw."""

import copy
import functools
import math
import warnings
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from rulebound.errors import ModelError
from rulebound.multistage.problem import MAX_NUMBERS, Problem
from rulebound.multistage.rollouts.evaluation import MAX_VIOLATION_SHARE, Report, simulate, without_targets
from rulebound.multistage.rollouts.simulation import Journey
from rulebound.multistage.training.batches import DECIDING, HELD_OUT, Batch, Batcher
from rulebound.multistage.training.logs import History

MIN_BATCHES = 50  # A shorter run is not judged, which would take longer than the run.
_LOOKS = (0.0, 0.2, 0.4, 0.55, 0.7, 0.8, 0.86, 0.91, 0.95, 0.98, math.inf)  # By progress.
_HELD_OUT_SHARE, _MAX_HELD_OUT = 0.005, 32  # Of the run's batches, and in batches.
_DECIDING = 2  # The last comparison takes this many times the held-out scenarios.
_WORST = 16  # So many of training's costliest scenarios join it, for outcomes too rare to turn up in a sample.
_WORTH_FOLLOWING = 2e-4  # The share of the cost that is given up for a policy whose targets are followed.
_TIE = 1e-9  # A policy that beats the myopic one by less than this share does so by round-off.


class _Sample(NamedTuple):
    """Distinct scenarios with their probabilities. `draws` is how many they stand for: infinite for a whole tree."""

    scenarios: np.ndarray
    initial: np.ndarray
    probabilities: np.ndarray
    draws: float


class Selection:
    """Judges the policy ten times on the same held-out scenarios, stage by stage, and keeps its best weights.

    Fewer failed scenarios come before a lower cost. At the end those weights replace the last ones only if they are
    also clearly better on fresh scenarios, since the least of ten noisy figures flatters. A small tree is judged
    whole, so that no rare path escapes.
    """

    def __init__(self, policy: nn.Module, batcher: Batcher, planned_batches: float) -> None:
        self._policy, self._batcher, problem = policy, batcher, batcher.problem
        count = round(batcher.size * min(max(_HELD_OUT_SHARE * planned_batches, 1), _MAX_HELD_OUT))
        most = MAX_NUMBERS // (problem.horizon * (problem.uncertainty_size + problem.state_size + 1))
        self._count = max(min(count, most // (4 * _DECIDING)), 1)
        self._looks, self._seen = 0, 0
        self._best: dict[str, Any] = {}
        self._worst: list[np.ndarray] = []  # Costs, scenarios and initial states.

    def look(self, progress: float, iteration: int) -> None:
        """Judge the policy as it is after so many batches, if it is time to."""
        if progress < _LOOKS[self._looks]:
            return
        score = list(self._score(self._report(self._held_out).costs, self._held_out))
        if not self._best or score <= self._best["score"]:
            self._best = {"score": score, "iteration": iteration, "weights": copy.deepcopy(self._policy.state_dict())}
        self._looks = sum(look <= progress for look in _LOOKS)

    def notice(self, batch: Batch, costs: np.ndarray) -> None:
        """Remember the costliest of all training scenarios."""
        costs = np.where(batch.all_weights > 0, costs, np.nan)  # A replayed one has been counted.
        self._seen += self._batcher.size
        bar = self._worst[0].min() if self._worst and len(self._worst[0]) == _WORST else -np.inf
        if (is_worse := costs > bar).any():
            found = [field[is_worse] for field in (costs, batch.all_scenarios, batch.all_initial)]
            found = list(map(np.concatenate, zip(self._worst, found, strict=True))) if self._worst else found
            order = np.argsort(found[0], kind="stable")[-_WORST:]
            self._worst = [field[order] for field in found]

    def conclude(self, history: History) -> None:
        """Leave the best weights in the policy, and write the verdict in `history`."""
        sample = self._deciding_sample()
        report = self._report(sample)
        costs = report.costs
        if self._best and self._best["iteration"] < len(history):
            last, is_better = copy.deepcopy(self._policy.state_dict()), False
            try:
                self._policy.load_state_dict(self._best["weights"])
                earlier = self._report(sample)
                follows_less = _share(earlier) > MAX_VIOLATION_SHARE >= _share(report)
                margin = _WORTH_FOLLOWING * abs(report.mean) if follows_less else 0.0
                is_better = self._is_clearly_better(earlier.costs, costs, sample, margin)
            finally:
                if not is_better:
                    self._policy.load_state_dict(last)
            if is_better:
                costs, history.best_iteration = earlier.costs, self._best["iteration"]
        failed, history.held_out_cost = self._score(costs, sample)
        journey = self._journey(sample)._replace(problem=self._batcher.free)
        myopic_failed, myopic = self._score(without_targets(journey, 1, self._batcher.ranks).costs, sample)
        history.myopic_cost = myopic if myopic_failed <= failed else math.inf
        if failed:
            warnings.warn(
                f"the trained policy cannot finish {100 * failed:.3g}% of held-out scenarios, since it reaches a stage "
                "that cannot be solved. Train for longer, or make a constraint soft.",
                stacklevel=3,
            )
        elif history.held_out_cost >= history.myopic_cost - _TIE * abs(myopic):
            warnings.warn(
                f"the trained policy is no better than the myopic one: on held-out scenarios it costs "
                f"{history.held_out_cost:,.7g}, against {myopic:,.7g}. Either looking ahead gains nothing here, or "
                "training needs more batches.",
                stacklevel=3,
            )

    def state_dict(self) -> dict[str, Any]:
        state = {"count": self._count, "looks": self._looks, "seen": self._seen, "best": self._best}
        return state | {"worst": list(map(torch.tensor, self._worst))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._count, self._looks, self._seen, self._best = (state[key] for key in ("count", "looks", "seen", "best"))
        self._worst = [tensor.numpy() for tensor in state["worst"]]

    @functools.cached_property
    def _held_out(self) -> _Sample:
        sample = _distinct(*self._batcher.draw_apart(self._count, HELD_OUT))
        repeats = 2 * len(sample.scenarios) <= sample.draws  # Or the tree is large, and its graph slow to build.
        tree = _whole_tree(self._batcher.problem, _DECIDING * self._count) if repeats else None
        return sample if tree is None else tree

    def _deciding_sample(self) -> _Sample:
        """Fresh scenarios, and the costliest of training's, each as likely as it was there."""
        if self._held_out.draws == math.inf:
            return self._held_out
        scenarios, initial, weights = self._batcher.draw_apart(_DECIDING * self._count, DECIDING)
        if self._batcher.importance or not self._worst:  # That sampler brings up the rare outcomes itself.
            return _distinct(scenarios, initial, weights)
        fresh, (_, worst, their_initial) = {scenario.tobytes() for scenario in scenarios}, self._worst
        is_new = np.array([scenario.tobytes() not in fresh for scenario in worst])
        weights = np.repeat([1.0, len(scenarios) / self._seen], [len(scenarios), is_new.sum()])
        return _distinct(
            np.concatenate([scenarios, worst[is_new]]), np.vstack([initial, their_initial[is_new]]), weights
        )

    def _journey(self, sample: _Sample) -> Journey:
        return Journey(self._batcher.problem, sample.scenarios, sample.initial, skip=True)

    def _report(self, sample: _Sample) -> Report:
        return simulate(self._journey(sample), self._policy, 1, self._batcher.ranks)[0]

    def _score(self, costs: np.ndarray, sample: _Sample) -> tuple[float, float]:
        """The chance of failure, and the risk measure of the other scenarios."""
        failed = np.isnan(costs)
        cost = math.inf if failed.all() else self._batcher.risk(costs[~failed], sample.probabilities[~failed])
        return float(sample.probabilities[failed].sum()), cost

    def _is_clearly_better(self, costs: np.ndarray, others: np.ndarray, sample: _Sample, margin: float) -> bool:
        """By fewer failures, or else by more than `margin` and half the standard error of the difference."""
        (failed, cost), (others_failed, other) = self._score(costs, sample), self._score(others, sample)
        both = ~np.isnan(costs + others)
        if failed != others_failed or not both.any():
            return failed < others_failed
        chances = sample.probabilities[both] / sample.probabilities[both].sum()
        gains = np.subtract(*(self._batcher.risk.influences(each[both], chances) for each in (others, costs)))
        # One of the costliest stands for less than a draw, and adds as much less to the variance.
        variance = (np.minimum(chances, 1 / sample.draws) * chances) @ np.square(gains - chances @ gains)
        return other - cost > max(math.sqrt(variance) / 2, margin)


def _share(report: Report) -> float:
    return report.violation_share if report.skipped < len(report.costs) else 1.0


def _distinct(scenarios: np.ndarray, initial: np.ndarray, weights: np.ndarray) -> _Sample:
    """A small tree repeats its scenarios, and each need be solved only once."""
    firsts: dict[bytes, int] = {}
    places = [
        firsts.setdefault(w.tobytes() + x.tobytes(), b) for b, (w, x) in enumerate(zip(scenarios, initial, strict=True))
    ]
    kept, mass = list(firsts.values()), np.bincount(places, weights)
    return _Sample(scenarios[kept], initial[kept], mass[kept] / mass.sum(), max(round(float(mass.sum())), 1))


def _whole_tree(problem: Problem, most: int) -> _Sample | None:
    """Every path, if the sampler shows them and there are at most so many."""
    if problem.cycle is not None or callable(problem.initial_state):
        return None
    try:
        layers = problem.graph().layers
    except ModelError:
        return None
    scenarios, forks, probabilities = np.zeros((1, 0, problem.uncertainty_size)), np.zeros(1, np.int64), np.ones(1)
    for layer in layers:
        if np.diff(layer.chances.indptr)[forks].sum() > most:
            return None
        owner, nodes, chances = layer.branches(forks)
        scenarios = np.concatenate([scenarios[owner], layer.outcomes[nodes, None]], 1)
        forks, probabilities = layer.leads_to[nodes], probabilities[owner] * chances
    return _Sample(scenarios, problem.initial_states(scenarios), probabilities / probabilities.sum(), math.inf)
