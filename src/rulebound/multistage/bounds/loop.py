"""`lower_bound`: passes of stochastic dual dynamic programming, until they converge or the time is up."""

import math
import time
from pathlib import Path
from typing import Any

import numpy as np
from tqdm.auto import tqdm

from rulebound._runtime.arguments import check_count, check_number, check_positive
from rulebound._runtime.files import PathLike, check_writable
from rulebound.errors import ModelError, SolverError
from rulebound.multistage.bounds.approximation import Approximation
from rulebound.multistage.bounds.bound import Bound, check_mean
from rulebound.multistage.bounds.nodes import trace
from rulebound.multistage.bounds.passes import Findings, Passes, Trial
from rulebound.multistage.bounds.schedule import Schedule
from rulebound.multistage.model.risk import CVaR, check_risk
from rulebound.multistage.problem import Problem
from rulebound.multistage.rollouts.evaluation import evaluate
from rulebound.multistage.rollouts.ranks import Ranks

_SAVE_EVERY = 30.0  # Seconds.
_RELAXED = 0.25, 1e-4  # Integers count after this share of the budget, or once the relaxation is this near its optimum.
_WORTHWHILE = 0.1  # Cuts that are dropped as too small may add up to this share of the tolerance.


def lower_bound(
    problem: Problem,
    policy: Any = None,
    max_seconds: float | None = 60,
    seed: int | None = 0,
    *,
    max_iterations: int | None = None,
    tolerance: float = 1e-6,
    risk: CVaR | None = None,
    start: Bound | None = None,
    checkpoint: PathLike | None = None,
    progress: bool | None = None,
    distributed: bool = True,
) -> Bound:
    """A number that no policy's expected cost is below, with the cuts that prove it. Ctrl-C keeps the bound so far.

    It needs a built-in sampler, and stages that are convex apart from their integers and rules.

    Args:
        policy: cuts are made along its paths too, which makes them tight where it goes.
        max_seconds, max_iterations: limits for this call. The clock starts once the solvers are compiled, and the
            first iteration always ends. Without `max_seconds`, a `seed` and a number of threads fix the result.
        tolerance: it stops when the cuts' own policy is within this share of the bound.
        risk: anything but the mean is refused.
        start: an earlier bound of the problem to go on from. It is not changed.
        checkpoint: a file that is written as the bound rises. If it exists, the work resumes from it.
        progress: whether to show a progress bar. By default it shows in a terminal or a notebook.
        distributed: whether the ranks of the process group, if there is one, follow their own paths and share cuts.
    """
    if not isinstance(problem, Problem) or not isinstance(start, Bound | None):
        raise ModelError("lower_bound needs an ms.Problem, and as start an ms.Bound or None")
    if policy is not None and not callable(policy):
        raise ModelError(f"policy must be an nn.Module or None, but is {type(policy).__name__}")
    seconds = math.inf if max_seconds is None else check_positive(max_seconds, "max_seconds")
    iterations = math.inf if max_iterations is None else check_count(max_iterations, "max_iterations")
    tolerance, seed = check_number(tolerance, "tolerance", 0), seed if seed is None else check_count(seed, "seed", 0)
    check_mean(check_risk(risk))
    ranks, file = Ranks(distributed), None if checkpoint is None else check_writable(checkpoint)
    bound = _starting_bound(problem, start, file, ranks)
    generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(ranks.rank, len(bound.values))))
    run = _Run(bound, Passes(bound._model, generator), policy, generator, tolerance, ranks)

    hidden = ranks.rank > 0 or (None if progress is None else not progress)
    saved = 0.0
    with tqdm(total=1.0, disable=hidden, bar_format="{l_bar}{bar}| {elapsed}{postfix}") as bar:
        try:
            while not run.iterate(seconds, iterations):
                bar.set_postfix_str(f"bound {bound.value:,.9g}, {bound.paths[-1]:,} paths", refresh=False)
                bar.update(min(run.done, 1.0) - bar.n)
                if file and ranks.rank == 0 and run.elapsed > saved + _SAVE_EVERY:
                    bound.save(file)
                    saved = run.elapsed
        except KeyboardInterrupt:
            if bound.value == -np.inf:
                raise
            bound.stopped = "interrupt"
    if bound.value == -np.inf:
        raise SolverError(
            "no finite bound was found: a stage's solver failed, or the cost falls without limit as the states grow. "
            "Give the states bounds, and check the scale of the data."
        )
    if file:
        ranks.gather(lambda: bound.save(file) if ranks.rank == 0 else None)
    return bound


def _starting_bound(problem: Problem, start: Bound | None, file: Path | None, ranks: Ranks) -> Bound:
    def earlier() -> dict[str, Any] | None:
        found = Bound.load(file, problem) if file and file.exists() else start
        return None if found is None else found._arrays()

    bound = Bound(Approximation(problem))
    if arrays := ranks.gather(lambda: earlier() if ranks.rank == 0 else None)[0]:
        bound._restore(arrays, "start")
    else:
        bound._model.find_floors()
    bound.stopped = ""
    return bound


class _Run:
    """One call's iterations. All ranks make the same decisions, from what they tell one another."""

    def __init__(
        self, bound: Bound, passes: Passes, policy: Any, generator: np.random.Generator, tolerance: float, ranks: Ranks
    ) -> None:
        self._bound, self._passes, self._policy, self._generator = bound, passes, policy, generator
        self._model, self._tolerance, self._ranks = passes.model, tolerance, ranks
        self._schedule = Schedule(self._model.graph, bound.problem.discount, len(bound.values))
        self._is_discrete = any(solver.is_discrete for solver in self._model.solvers)
        self._before = (bound.seconds[-1], bound.paths[-1]) if bound.seconds else (0.0, 0)
        self._iteration = self._paths = 0
        self.elapsed = self.done = 0.0
        self._model.warm_up()
        self._start = time.perf_counter()

    def iterate(self, seconds: float, iterations: float) -> bool:
        """Make one pass forward and one back. Returns whether to stop."""
        bound, schedule, began = self._bound, self._schedule, self.elapsed
        # Without a bound yet, only a search for one that never ends is cut short.
        deadline = self._start + (seconds if bound.value > -np.inf else max(10 * seconds, 60))
        width, length = schedule.plan(seconds - self.elapsed)
        guided = self._policy is not None and self._iteration % 2 == 0
        sweep = schedule.sweep() if self._passes.whole and self._model.bits.count and not guided else 0
        self._passes.least = _WORTHWHILE * self._tolerance * self._size() / length

        def work() -> tuple[Findings, bool, float]:
            trials, exhaustive = (
                self._follow(width, length)
                if guided
                else self._passes.forward(self._passes.root(), width, length, deadline)
            )
            if sweep:
                trials[1:] = [self._passes.around(trial, sweep) for trial in trials[1:]]
            findings = self._passes.backward(trials, deadline, hasty=sweep > 0)
            return findings, exhaustive, time.perf_counter() - self._start

        results = self._ranks.gather(work)
        for rank, (findings, _, _) in enumerate(results):
            for layer, forks, states, cuts in findings.cuts if rank != self._ranks.rank else ():
                self._model.pools[layer].add(forks, states, cuts, np.zeros(len(forks)))
        for pool in self._model.pools:
            pool.prune(self._model.bits.count)
        self._iteration, self._paths = self._iteration + 1, self._paths + width * len(results)
        self.elapsed = max(elapsed for _, _, elapsed in results)
        self.done = max(self.elapsed / seconds, self._iteration / iterations)
        bound.value = max(bound.value, *(findings.value for findings, _, _ in results))
        bound.seconds.append(self._before[0] + self.elapsed)
        bound.values.append(bound.value)
        bound.paths.append(self._before[1] + self._paths)

        if not guided and not sweep:
            self._judge([findings for findings, _, _ in results], results[0][1], self.elapsed - began)
        if not bound.stopped and self.done >= 1:
            bound.stopped = "max_iterations" if self._iteration >= iterations else "max_seconds"
        self._passes.whole |= self.done >= _RELAXED[0]
        return bool(bound.stopped)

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
        elif quiet and thorough:
            left = max(part.gain + part.shortfall for part in findings) > 2 * max(self._tolerance, 1e-7) * size
            self._bound.stopped = "stalled" if left or any(part.failed for part in findings) else "converged"

    def _size(self) -> float:
        """What the tolerance is a share of."""
        return max(np.nan_to_num(abs(self._bound.value), posinf=0.0), 1e-6 * self._model.money)

    def _follow(self, width: int, length: int) -> tuple[list[Trial], bool]:
        """The states on `width` of the policy's paths."""
        problem, trials = self._bound.problem, [self._passes.root()]
        scenarios = problem.sample(width, self._generator)
        report = evaluate(problem, self._policy, scenarios, distributed=False)
        for t, (layer, forks, _) in enumerate(trace(self._model.graph, scenarios[:, :length])):
            weights = np.full(width, problem.discount**t / width)
            trial = Trial(layer, forks, self._model.bits.spelled(report.states[:, t]), weights)
            trials += [self._passes.merged(trial)] if t else []
        return trials, False
