"""One iteration after another, and when they have converged."""

import time
from typing import Any, NamedTuple

import numpy as np

from rulebound.multistage.bounds.approximation import Approximation
from rulebound.multistage.bounds.bound import Bound
from rulebound.multistage.bounds.nodes import trace
from rulebound.multistage.bounds.passes import Findings, Passes, Trial
from rulebound.multistage.bounds.schedule import Schedule
from rulebound.multistage.rollouts.evaluation import evaluate
from rulebound.multistage.rollouts.ranks import Ranks

# Integers count after this share of the budget, or once the relaxation is within this share of its optimum.
_RELAXED_BUDGET, _RELAXED_GAP = 0.25, 1e-4
_SWEEP_EVERY, _SURVEY_EVERY = 3, 20  # Iterations.
_LAST_SURVEYS = 8  # At most, once the bound has converged, where stages are linear and so cost little.
_SURVEY_PATHS, _SURVEY_LOOP = 32, 16  # The second is how many stages a survey goes on round a cycle.
_WORTHWHILE = 0.1  # Cuts that are dropped as too small may add up to this share of the tolerance.
_LEAST_GAP = 1e-7  # Whatever the tolerance, a gap of this share is the solvers' own, and no stall.
_LEAST_SIZE = 1e-6  # Of the unit of money. It stands in for a bound near zero, of which no share could be reached.


class _Result(NamedTuple):
    """Of one rank's passes."""

    findings: Findings
    exhaustive: bool  # Whether it followed all the paths that there are.
    elapsed: float


class Run:
    """One call's iterations. All ranks make the same decisions, from what they tell one another."""

    def __init__(
        self, bound: Bound, policy: Any, generator: np.random.Generator, tolerance: float, ranks: Ranks
    ) -> None:
        self._bound, self._model, self._policy = bound, bound._model, policy
        self._generator, self._tolerance, self._ranks = generator, tolerance, ranks
        self._passes = Passes(self._model, generator)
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
        width, length = self._schedule.plan(seconds - self.elapsed)
        kind = self._next_kind()
        if kind == "survey":
            width = _SURVEY_PATHS if self._surveys else min(width, _SURVEY_PATHS // 8)
        passes.least = _WORTHWHILE * self._tolerance * self._size() / length
        for pool in self._model.pools:
            pool.prune(self._model.bits.count)
        # Of equally good decisions, the cuts' policy may take one that no pass has tried. So it has the last word.
        before = self._model.copy() if self._confirming and kind == "own" else None

        results = self._ranks.gather(lambda: self._pass_both_ways(kind, width, length, deadline, before))
        findings = [result.findings for result in results]
        self._adopt_cuts(findings)
        self._iteration += 1
        self._paths += width * len(results)
        self.elapsed = max(result.elapsed for result in results)
        self.done = max(self.elapsed / seconds, self._iteration / iterations)
        if kind == "survey" and self._surveys:
            self._surveys = self._surveys - 1 if any(part.added for part in findings) else 0
        if kind == "own":
            self._judge(findings, results[0].exhaustive, self.elapsed - began)
        if bound.stopped and before is not None:
            self._model.pools = before.pools
        else:
            bound.value = max(bound.value, *(part.value for part in findings))
        bound.seconds.append(self._before[0] + self.elapsed)
        bound.values.append(bound.value)
        bound.paths.append(self._before[1] + self._paths)
        if not bound.stopped and self.done >= 1:
            bound.stopped = "max_iterations" if self._iteration >= iterations else "max_seconds"
        self._passes.whole |= self.done >= _RELAXED_BUDGET
        return bool(bound.stopped)

    def _pass_both_ways(
        self, kind: str, width: int, length: int, deadline: float, policy: Approximation | None
    ) -> _Result:
        """This rank's part of an iteration. `policy` is as in `Passes.forward`."""
        passes, exhaustive = self._passes, False
        if kind == "guided":
            trials = self._follow(width, length)
        elif kind == "survey":
            trials = passes.survey(width, min(length, self._bound.problem.period + _SURVEY_LOOP), deadline)
        else:
            trials, exhaustive = passes.forward(passes.root(), width, length, deadline, policy)
        if kind == "sweep":
            count = self._schedule.swept()
            trials[1:] = [passes.around(trial, count) for trial in trials[1:]]
        findings = passes.backward(trials, deadline, hasty=kind == "sweep")
        return _Result(findings, exhaustive, elapsed=time.perf_counter() - self._start)

    def _adopt_cuts(self, findings: list[Findings]) -> None:
        """Add the cuts that the other ranks found."""
        for rank, part in enumerate(findings):
            if rank != self._ranks.rank:
                for layer, forks, states, cuts in part.cuts:
                    self._model.pools[layer].add(forks, states, cuts, np.zeros(len(forks)))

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
        tolerance = max(self._tolerance, _RELAXED_GAP) if relaxed else self._tolerance
        quiet = complete and (not added or gain <= tolerance * size)
        thorough = self._schedule.is_thorough(exhaustive)
        self._schedule.learn(seconds, added / tried, quiet)
        if quiet and relaxed:
            self._passes.whole = True
        elif quiet and thorough and not self._confirming:
            self._confirming = True
            self._surveys = _LAST_SURVEYS if all(solver.is_linear for solver in self._model.solvers) else 0
        elif quiet and thorough:
            left = max(part.gain + part.shortfall for part in findings) > 2 * max(self._tolerance, _LEAST_GAP) * size
            self._bound.stopped = "stalled" if left or any(part.failed for part in findings) else "converged"

    def _size(self) -> float:
        """What the tolerance is a share of."""
        return max(np.nan_to_num(abs(self._bound.value), posinf=0.0), _LEAST_SIZE * self._model.money)

    def _follow(self, width: int, length: int) -> list[Trial]:
        """The states on `width` of the policy's paths."""
        problem, trials = self._bound.problem, [self._passes.root()]
        scenarios = problem.sample(width, self._generator)
        report = evaluate(problem, self._policy, scenarios, distributed=False)
        steps = trace(self._model.graph, scenarios[:, :length])
        for t, (layer, forks, _) in enumerate(steps[1:], 1):
            weights = np.full(width, problem.discount**t / width)
            trial = Trial(layer, forks, self._model.bits.spelled(report.states[:, t]), weights)
            trials.append(self._passes.merged(trial))
        return trials
