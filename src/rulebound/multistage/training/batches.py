"""The scenarios of each training step, and what an estimator may do with them."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rulebound._runtime.arguments import check_count, check_positive
from rulebound.errors import ModelError
from rulebound.multistage.model.importance import importance_sampler
from rulebound.multistage.model.risk import CVaR
from rulebound.multistage.policies.network import LANES
from rulebound.multistage.problem import Problem
from rulebound.multistage.rollouts.path import Path
from rulebound.multistage.rollouts.pilots import choose_pilot
from rulebound.multistage.rollouts.ranks import Ranks
from rulebound.multistage.rollouts.simulation import follow
from rulebound.multistage.rollouts.walk import Walk
from rulebound.multistage.training.recourse import Recourse

ANNEALING = (0.1, 1.0, 10.0, 30.0)
# Samples may as well take as long as Python does whatever the batch. Rough times, in seconds:
_BATCH_OVERHEAD, _STAGE_OVERHEAD, _POLICY_SECONDS = 1e-3, 7e-5, 1.5e-6
_BATCH_SIZES = 8, 256
_MAX_DISCRETE_SIZE = 64  # A search takes far longer than its program's size says.
# The part of a risk measure's weight that is on the tail, at the start and from halfway. The rest is on the mean:
# the tail alone would leave all other scenarios free to cost as much as it does.
_TAIL_WEIGHTS = 0.5, 0.98
_TAIL_SAMPLES = 32  # A batch's tail should hold this many scenarios, or its CVaR is biased towards the mean.
_MAX_TAIL_GROWTH = 16  # But a batch grows by no more than this factor for it.
_DETOUR_EVERY = 3  # One batch in so many also starts off the usual paths.
_TRAINING, HELD_OUT, DECIDING = 1, 2, 3  # Streams of scenarios.


class Draw(NamedTuple):
    scenarios: np.ndarray  # [B, T, W]
    initial: np.ndarray  # [B, n]
    weights: np.ndarray  # [B]


@dataclass
class Batch:
    """One training step. `problem` has the step's penalties, and this rank works on the scenarios `samples`."""

    problem: Problem
    all_scenarios: np.ndarray  # [size, T, W]
    all_initial: np.ndarray  # [size, n]
    all_weights: np.ndarray  # [size], likelihood ratios; zero for a scenario that is replayed for its feasibility.
    samples: range
    iteration: int  # From 0.
    window: int
    risk: CVaR
    skip: bool
    progress: float  # From 0 at the start of training to 1 at its end.
    penalty_factor: float
    generator: np.random.Generator  # The same on every rank: draw for `size` scenarios, and keep `samples`.
    recourse: Recourse
    free: Problem  # The same problem without penalties.

    def __post_init__(self) -> None:
        self.size, self.part = len(self.all_scenarios), slice(self.samples.start, self.samples.stop)
        self.scenarios, self.initial = self.all_scenarios[self.part], self.all_initial[self.part]
        self.weights = self.all_weights[self.part]
        self.repaired = np.zeros(len(self.samples), bool)  # In any rollout so far.
        self.failed_detours: int | None = None

    def rollout(self, policy: Any, noise: np.ndarray | None = None, *, feedback: bool = True) -> Path:
        """`noise` `[B, T, n]` is added to the proposals. Without `feedback`, no gradient flows through the inputs."""
        repairer = functools.partial(self.recourse.repair, self.scenarios, self.initial)
        walk = Walk(self.problem, self.initial, skip=self.skip, numbers=self.samples, repairer=repairer)
        path = self._follow(walk, policy, noise, feedback)
        self.repaired |= walk.repaired
        return path

    def detour(
        self, policy: Any, stage: int, states: np.ndarray, noise: np.ndarray | None = None, *, feedback: bool = True
    ) -> Path:
        """The scenarios from `stage` on, starting in `states`. Those whose first stage has no solution are skipped."""
        walk = Walk(self.problem, states, stage, skip=True, numbers=self.samples, repairer=self.recourse.repair_lightly)
        path = self._follow(walk, policy, noise, feedback)
        self.failed_detours = int((path.failed.numpy() | walk.repaired)[self.takes_detour].sum())
        return path

    def weigh_detour(self, path: Path, losses: Tensor) -> Tensor:
        """`[B]`: the `losses` of those that took the detour `path`, scaled up to stand for the whole batch."""
        counts = torch.from_numpy(self.takes_detour) & ~path.failed
        return torch.where(counts, losses, 0.0) * (self.size / self._detours)

    @property
    def is_due_a_detour(self) -> bool:
        return (self.iteration + 1) % _DETOUR_EVERY == 0 and self._detours > 0

    @property
    def _detours(self) -> int:
        """How many scenarios, over all ranks, a detour is for."""
        return round(self.recourse.detour_share * self.size)

    @property
    def takes_detour(self) -> np.ndarray:
        """`[B]`: which of this rank's are among those."""
        return np.array(self.samples) < self._detours

    def _follow(self, walk: Walk, policy: Any, noise: np.ndarray | None, feedback: bool) -> Path:
        pilot = choose_pilot(walk, policy, self.window)
        pilot.noise = None if noise is None else np.ascontiguousarray(noise[:, walk.first :].swapaxes(0, 1))
        pilot.feedback = feedback
        return follow(pilot, self.scenarios[:, walk.first :], self.window)


class Batcher:
    """Draws each batch from a generator of its own, so that a resumed run sees the scenarios it would have seen.

    Attributes:
        size: of a batch, over all ranks.
        importance: what draws the scenarios, if the problem lists rare outcomes.
        seconds: a rough time for one, from the problem's size alone.
    """

    seed: int

    def __init__(
        self, problem: Problem, window: int, size: int | None, risk: CVaR, anneal: Any, skip: bool, ranks: Ranks
    ) -> None:
        if not (problem.steered & (problem.penalty + problem.penalty_l2 > 0)).any():
            raise ModelError("no state has both a target and a positive penalty, so a policy can change nothing")
        self.factors = _annealing_factors(anneal)
        self.problems = [
            problem if factor == 1 else problem.with_penalty(problem.penalty * factor, problem.penalty_l2 * factor)
            for factor in self.factors
        ]
        self.free = problem.with_penalty(0.0)
        self.problem, self.risk, self.ranks, self.recourse = problem, risk, ranks, Recourse(problem)
        self._window, self._skip = window, skip
        self.importance = importance_sampler(problem.sampler)
        solves = sum(problem.backend(first, window).seconds for first in range(0, problem.horizon, window))
        overhead = _BATCH_OVERHEAD + _STAGE_OVERHEAD * problem.horizon
        each = solves + _POLICY_SECONDS * problem.horizon
        if size is None:
            size = max(_default_size(problem, risk, overhead / each), ranks.size)
        self.size = check_count(size, "batch_size", ranks.size)
        self.seconds = overhead + self.size * each
        problem.check_size(self.size)

    def draw(self, iteration: int, progress: float) -> Batch:
        phase = int(progress * len(self.factors))
        generator = np.random.default_rng([self.seed, iteration, _TRAINING])
        scenarios, initial, weights = self._sample(self.size, generator)
        if replayed := self.recourse.replayed:
            scenarios, initial = map(np.concatenate, zip((scenarios, initial), replayed, strict=True))
            weights = np.append(weights, np.zeros(len(scenarios) - len(weights)))
        return Batch(
            problem=self.problems[phase],
            all_scenarios=scenarios,
            all_initial=initial,
            all_weights=weights,
            samples=self.ranks.share(len(scenarios)),
            iteration=iteration,
            window=self._window,
            risk=CVaR(self.risk.level, self.risk.weight * float(np.interp(progress, (0, 0.5), _TAIL_WEIGHTS))),
            skip=self._skip,
            progress=progress,
            penalty_factor=self.factors[phase],
            generator=generator,
            recourse=self.recourse,
            free=self.free,
        )

    def draw_apart(self, count: int, stream: int) -> Draw:
        """From another stream than the batches'."""
        return self._sample(count, np.random.default_rng([self.seed, 0, stream]))

    def state_dict(self) -> dict[str, int]:
        return {"seed": self.seed}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.seed = state["seed"]

    def _sample(self, count: int, generator: np.random.Generator) -> Draw:
        problem = self.problem

        def sample() -> Draw:
            if self.importance:
                scenarios, weights = self.importance(count, generator)
            else:
                is_stratified = hasattr(problem.sampler, "stratified")
                scenarios, weights = problem.sample(count, generator, stratified=is_stratified), np.ones(count)
            return Draw(scenarios, problem.sample_initial_states(count, generator), weights)

        remedy = "give all ranks the same problem, with a sampler that draws only from the generator that it is passed"
        return self.ranks.agree(sample, lambda drawn: drawn, remedy)


def _annealing_factors(anneal: Any) -> list[float]:
    if anneal is False or anneal is None:
        return [1.0]
    factors = ANNEALING if anneal is True else anneal
    if not isinstance(factors, Sequence) or not factors:
        raise ModelError(f"anneal must be True, False or a list of factors on the penalty, but is {anneal!r}")
    return [check_positive(factor, "a factor in anneal") for factor in factors]


def _default_size(problem: Problem, risk: CVaR, break_even: float) -> int:
    """`break_even` is the number of scenarios that take as long as a batch's overhead does."""
    size = int(np.clip(break_even, *_BATCH_SIZES)) // LANES * LANES
    if any(form.is_discrete for form in set(problem.forms)):
        size = min(size, _MAX_DISCRETE_SIZE)
    if not risk.is_mean:
        size = max(size, round(min(_TAIL_SAMPLES / (1 - risk.level), _MAX_TAIL_GROWTH * size)))
    return size
