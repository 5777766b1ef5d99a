"""`lower_bound`: passes of stochastic dual dynamic programming, until they converge or the time is up."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from rulebound._runtime.arguments import check_count, check_number, check_positive
from rulebound._runtime.files import PathLike, check_writable
from rulebound.errors import ModelError, SolverError
from rulebound.multistage.bounds.approximation import Approximation
from rulebound.multistage.bounds.bound import Bound, check_mean
from rulebound.multistage.bounds.run import Run
from rulebound.multistage.model.risk import CVaR, check_risk
from rulebound.multistage.problem import Problem
from rulebound.multistage.rollouts.ranks import Ranks

_ROUGH = 1e-4  # The tolerance of a relaxed bound, whose cuts need only teach a policy.
_SAVE_EVERY = 30.0  # Seconds.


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
    tolerance = check_number(tolerance, "tolerance", 0)
    seed = None if seed is None else check_count(seed, "seed", 0)
    check_mean(check_risk(risk))
    ranks = Ranks(distributed)
    file = None if checkpoint is None else check_writable(checkpoint)
    bound = _starting_bound(problem, start, file, ranks)
    generator = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(ranks.rank, len(bound.values))))
    run = Run(bound, policy, generator, tolerance, ranks)

    saved = 0.0
    with ranks.progress_bar(progress) as bar:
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


def relaxed_bound(problem: Problem, paths: int) -> Bound:
    """The cuts of the stages without their integers, from about so many paths. No clock has a say in them."""
    ranks = Ranks(shared=False)
    bound = _starting_bound(problem, None, None, ranks)
    run = Run(bound, None, np.random.default_rng(0), _ROUGH, ranks)
    while not run.iterate(math.inf, math.inf) and run.is_relaxed and bound.paths[-1] < paths:
        pass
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
