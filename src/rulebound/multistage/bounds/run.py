"""One iteration after another, and when they have converged."""

import time
from typing import Any

import numpy as np

from rulebound.multistage.bounds.bound import Bound
from rulebound.multistage.bounds.nodes import trace
from rulebound.multistage.bounds.passes import Findings, Passes, Trial
from rulebound.multistage.bounds.schedule import Schedule
from rulebound.multistage.rollouts.evaluation import evaluate
from rulebound.multistage.rollouts.ranks import Ranks

_RELAXED = 0.25, 1e-4  # Integers count after this share of the budget, or once the relaxation is this near its optimum.
_SWEEP_EVERY, _SURVEY_EVERY = 3, 20  # Iterations.
_LAST_SURVEYS = 8  # At most, once the bound has converged, where stages are linear and so cost little.
_SURVEY_PATHS, _SURVEY_LOOP = 32, 16  # The second is how many stages a survey goes on round a cycle.
_WORTHWHILE = 0.1  # Cuts that are dropped as too small may add up to this share of the tolerance.


class Run:
    """One call's iterations. All ranks make the same decisions, from what they tell one another."""

    def __init__(
        self, bound: Bound, policy: Any, generator: np.random.Generator, tolerance: float, ranks: Ranks
    ) -> None:
        self._bound, self._passes, self._policy, self._generator = (
            bound,
            Passes(bound._model, generator),
            policy,
            generator,
        )
        self._model, self._tolerance, self._ranks = bound._model, tolerance, ranks
        self._schedule = Schedule(self._model.graph, bound.problem.discount, len(bound.values))
        self._is_discrete = any(solver.is_discrete for solver in self._model.solvers)
        self._before = (bound.seconds[-1], bound.paths[-1]) if bound.seconds else (0.0, 0)
        self._iteration = self._paths = self._surveys = 0
        self.elapsed, self.done, self._confirming = 0.0, 0.0, False
        self._model.warm_up()
        self._start = time.perf_counter()

    @property
    def is_relaxed(self) -> bool:
        """Whether the next iteration still leaves the integers out."""
        return not self._passes.whole

    def iterate(self, seconds: float, iterations: float) -> bool:
        """Make one pass forward and one back. Returns whether to stop."""
        bound, passes, began = self._bound, self._passes, self.elapsed
        # Without a bound yet, only a search for one that never ends is cut short.
        deadline = self._start + (seconds if bound.value > -np.inf else max(10 * seconds, 60))
        (width, length), kind = self._schedule.plan(seconds - self.elapsed), self._next_kind()
        if kind == "survey":
            width = _SURVEY_PATHS if self._surveys else min(width, _SURVEY_PATHS // 8)
        passes.least = _WORTHWHILE * self._tolerance * self._size() / length
        for pool in self._model.pools:
            pool.prune(self._model.bits.count)
        # Of equally good decisions, the cuts' policy may take one that no pass has tried. So it has the last word.
        before = self._model.copy() if self._confirming and kind == "own" else None

        def work() -> tuple[Findings, bool, float]:
            if kind == "guided":
                trials, exhaustive = self._follow(width, length), False
            elif kind == "survey":
                trials, exhaustive = (
                    passes.survey(width, min(length, bound.problem.period + _SURVEY_LOOP), deadline),
                    False,
                )
            else:
                trials, exhaustive = passes.forward(passes.root(), width, length, deadline, before)
            if kind == "sweep":
                count = self._schedule.swept()
                trials[1:] = [passes.around(trial, count) for trial in trials[1:]]
            findings = passes.backward(trials, deadline, hasty=kind == "sweep")
            return findings, exhaustive, time.perf_counter() - self._start

        results = self._ranks.gather(work)
        for rank, (findings, _, _) in enumerate(results):
            for layer, forks, states, cuts in findings.cuts if rank != self._ranks.rank else ():
                self._model.pools[layer].add(forks, states, cuts, np.zeros(len(forks)))
        self._iteration, self._paths = self._iteration + 1, self._paths + width * len(results)
        self.elapsed = max(elapsed for _, _, elapsed in results)
        self.done = max(self.elapsed / seconds, self._iteration / iterations)
        if kind == "survey" and self._surveys:
            self._surveys = (self._surveys - 1) * any(findings.added for findings, _, _ in results)
        if kind == "own":
            self._judge([findings for findings, _, _ in results], results[0][1], self.elapsed - began)
        if bound.stopped and before is not None:
            self._model.pools = before.pools
        else:
            bound.value = max(bound.value, *(findings.value for findings, _, _ in results))
        bound.seconds.append(self._before[0] + self.elapsed)
        bound.values.append(bound.value)
        bound.paths.append(self._before[1] + self._paths)
        if not bound.stopped and self.done >= 1:
            bound.stopped = "max_iterations" if self._iteration >= iterations else "max_seconds"
        self._passes.whole |= self.done >= _RELAXED[0]
        return bool(bound.stopped)

    def _next_kind(self) -> str:
        """Whose paths to follow: the given policy's, the cuts' own, those with their neighbours, or a survey's."""
        turn = self._iteration + 1
        if self._policy is not None and turn % 2:
            return "guided"
        if self._is_discrete:
            return "sweep" if self._passes.whole and self._model.bits.count and turn % _SWEEP_EVERY == 0 else "own"
        return "survey" if self._surveys or turn % _SURVEY_EVERY == 0 else "own"

    def _judge(self, findings: list[Findings], exhaustive: bool, seconds: float) -> None:
        """Stop if the pass found nothing to gain, and saw enough to say so."""
        size, relaxed = self._size(), self._is_discrete and not self._passes.whole
        gain, complete = max(part.gain for part in findings), all(part.complete for part in findings)
        added, tried = sum(part.added for part in findings), sum(part.tried for part in findings)
        quiet = complete and (not added or gain <= max(self._tolerance, _RELAXED[1] * relaxed) * size)
        thorough = self._schedule.is_thorough(exhaustive)
        self._schedule.learn(seconds, added / tried, quiet)
        if quiet and relaxed:
            self._passes.whole = True
        elif quiet and thorough and not self._confirming:
            self._confirming = True
            self._surveys = _LAST_SURVEYS * all(solver.is_linear for solver in self._model.solvers)
        elif quiet and thorough:
            left = max(part.gain + part.shortfall for part in findings) > 2 * max(self._tolerance, 1e-7) * size
            self._bound.stopped = "stalled" if left or any(part.failed for part in findings) else "converged"

    def _size(self) -> float:
        """What the tolerance is a share of."""
        return max(np.nan_to_num(abs(self._bound.value), posinf=0.0), 1e-6 * self._model.money)

    def _follow(self, width: int, length: int) -> list[Trial]:
        """The states on `width` of the policy's paths."""
        problem, trials = self._bound.problem, [self._passes.root()]
        scenarios = problem.sample(width, self._generator)
        report = evaluate(problem, self._policy, scenarios, distributed=False)
        for t, (layer, forks, _) in enumerate(trace(self._model.graph, scenarios[:, :length])):
            weights = np.full(width, problem.discount**t / width)
            trial = Trial(layer, forks, self._model.bits.spelled(report.states[:, t]), weights)
            trials += [self._passes.merged(trial)] if t else []
        return trials
