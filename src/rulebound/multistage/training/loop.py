"""`train`: one loop for every scheme, estimator and risk measure."""

import os
import time
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn
from tqdm.auto import tqdm

from rulebound._runtime.arguments import check_count, check_positive
from rulebound.errors import ModelError
from rulebound.multistage.model.risk import CVaR, check_risk
from rulebound.multistage.policies.policy import inner_policy
from rulebound.multistage.problem import Problem
from rulebound.multistage.rollouts.evaluation import in_mode
from rulebound.multistage.rollouts.ranks import Ranks
from rulebound.multistage.rollouts.simulation import skips
from rulebound.multistage.rollouts.subproblem import Subproblem
from rulebound.multistage.training.checkpoint import Checkpoint
from rulebound.multistage.training.descent import Descent
from rulebound.multistage.training.estimators import Batch, Estimate, Estimator
from rulebound.multistage.training.logs import History, SampleLog
from rulebound.multistage.training.score_function import default_estimator

Record = Callable[[SampleLog, int, nn.Module], Any]
OnSample = Callable[[int, list[Subproblem], SampleLog], Any]

DEFAULT_BATCHES = 2000
ANNEALING = (0.1, 1.0, 10.0, 30.0)
_STAGE_OVERHEAD = 1e-4  # Solves may as well take half the time that torch takes for a stage whatever the batch.
_WEAK = 0.25  # A state's worth is at most four times its median marginal value.
_BATCH_SIZES = 8, 64
# The part of a risk measure's weight that is on the tail, at the start and from halfway. The rest is on the mean:
# the tail alone would leave all other scenarios free to cost as much as it does.
_TAIL_WEIGHTS = 0.5, 0.98
_TAIL_SAMPLES = 32  # A batch's tail should hold this many scenarios, or its CVaR is biased towards the mean.


def train(
    problem: Problem,
    policy: nn.Module,
    window: int = 1,
    *,
    num_batches: int | None = None,
    max_seconds: float | None = None,
    batch_size: int | None = None,
    seed: int | None = None,
    optimizer: Any = None,
    learning_rate: float | None = None,
    risk: CVaR | None = None,
    anneal: bool | Sequence[float] = False,
    estimator: Estimator | None = None,
    record: Record | Sequence[Record] = (),
    on_sample: OnSample | None = None,
    on_failure: str = "raise",
    checkpoint: str | os.PathLike | None = None,
    progress: bool | None = None,
    distributed: bool = True,
) -> History:
    """Train `policy` in place on fresh scenarios. Ctrl-C stops it and keeps the policy as trained so far.

    Args:
        window: as in `rollout`.
        num_batches, max_seconds: training ends at whichever comes first, and the schedules stretch to fit. With neither
            it takes 2,000 batches. The clock starts once the solvers are built and compiled.
        batch_size: scenarios in a batch, over all ranks. By default 8 to 64, fewer the slower the stages.
        seed: fixes the scenarios. The policy's initial weights follow torch's seed.
        optimizer: a torch optimizer, or a function from parameters to one, which is used as it is. By default SOAP,
            with clipping and a schedule whose peak is `learning_rate`.
        risk: minimise this measure of the total cost instead of its mean.
        anneal: factors on the penalties, each for an equal part of training. True means 0.1, 1, 10 and 30.
        estimator: how gradients are estimated. By default the stages' structure decides.
        record: `(log, iteration, policy)`, or a list of such, called after each batch. Returning true stops training.
        on_sample: `(index, subproblems, log)`, called for each scenario of each batch.
        on_failure: "skip" leaves out, and counts, the scenarios that cannot be solved.
        checkpoint: a file that is written as training goes. If it exists, training resumes from it.
        progress: whether to show a progress bar. By default it shows in a terminal or a notebook.
        distributed: whether to share each batch among the ranks of the process group, if there is one.
    """
    if num_batches is None and max_seconds is None:
        num_batches = DEFAULT_BATCHES
    batches = np.inf if num_batches is None else check_count(num_batches, "num_batches", 0)
    seconds = np.inf if max_seconds is None else check_positive(max_seconds, "max_seconds")
    records = list(record) if isinstance(record, Sequence) else [record] if record is not None else []
    if not all(map(callable, [*records, on_sample or print])):
        raise ModelError("record must be a function (log, iteration, policy) or a list of them; on_sample, a function")
    ranks, descent = Ranks(distributed), Descent(policy, optimizer, learning_rate)
    batcher = _Batcher(problem, check_count(window, "window"), batch_size, check_risk(risk), anneal, on_failure, ranks)
    batcher.seed = ranks.gather(lambda: _entropy(seed))[0]
    estimator = estimator or default_estimator(problem)
    if risk and risk.level and risk.weight and window == 1 and (inner := inner_policy(policy)):
        inner.expect_risk()
    history = History()
    saved = Checkpoint(checkpoint, history, [policy, descent, batcher, estimator, *records], ranks)
    saved.resume()
    ranks.copy_from_first([*policy.parameters(), *policy.buffers()])

    start = time.perf_counter() - (history.seconds[-1] if history else 0.0)
    done = max(len(history) / max(batches, 1), (history.seconds[-1] if history else 0.0) / seconds)
    hidden = ranks.rank > 0 or (None if progress is None else not progress)
    bar = tqdm(total=1.0, initial=min(done, 1.0), disable=hidden, bar_format="{l_bar}{bar}| {elapsed}{postfix}")

    def conclude(log: SampleLog, estimate: Estimate, batch: Batch) -> tuple[bool, float]:
        """Run the callbacks, and return whether one asks to stop, and the time."""
        for k, sample in enumerate(batch.samples if on_sample else ()):
            on_sample(sample, estimate.path.subproblems(k), log)  # type: ignore[misc]
        return any([bool(callback(log, log.iteration, policy)) for callback in records]), time.perf_counter() - start

    try:
        with bar, in_mode(policy, training=True), torch.enable_grad():
            while done < 1 and len(history) < batches and not history.stopped:
                batch, scenarios, factor = batcher.draw(len(history), done)
                estimate, costs, penalties = _backward(policy, estimator, batch, descent, ranks)
                rate = descent.step(done)
                log = SampleLog(
                    len(history) + 1, time.perf_counter() - start, scenarios, costs, penalties, factor, rate
                )
                history.append(log)
                stops, clocks = zip(*ranks.gather(lambda: conclude(log, estimate, batch)), strict=True)  # noqa: B023
                history.seconds[-1] = clocks[0]
                history.stopped = "record" if any(stops) else ""
                done = max(len(history) / batches, clocks[0] / seconds)
                saved.write_if_due()
                if not bar.disable:
                    bar.set_postfix_str(f"batch {len(history)}, cost {np.mean(history.cost[-20:]):,.6g}", refresh=False)
                    bar.update(min(done, 1.0) - bar.n)
    except KeyboardInterrupt:
        history.stopped = "interrupt"
    finally:
        saved.write()
    if descent.had_gradient is False:
        warnings.warn(
            "every gradient was zero, so the policy is unchanged; look for a clamp or rounding in it", stacklevel=2
        )
    history.stopped = history.stopped or ("num_batches" if len(history) >= batches else "max_seconds")
    return history


def _entropy(seed: int | None) -> int:
    """The seed, or one drawn from torch's generator, so that `torch.manual_seed` fixes a whole run."""
    return int(torch.randint(2**62, ())) if seed is None else check_count(seed, "seed", 0)


def _warn_if_weak(problem: Problem) -> None:
    advised = problem.calibration.penalty
    weak = (problem.penalty > 0) & (problem.penalty < _WEAK * problem.calibration.worth) & (problem.penalty_l2 == 0)
    for i in np.flatnonzero(weak & problem.steered.any(0))[:1]:
        warnings.warn(
            f'the penalty on "{problem.state_names[i]}", {problem.penalty[i]:.4g}, is below its usual marginal '
            f"value, so stages will ignore its targets. Leave penalty out to get {advised[i]:.4g}.",
            stacklevel=4,
        )


def _backward(
    policy: nn.Module, estimator: Estimator, batch: Batch, descent: Descent, ranks: Ranks
) -> tuple[Estimate, np.ndarray, np.ndarray]:
    """Leave the whole batch's gradient in the parameters, and return all ranks' costs and penalties."""
    estimates = []

    def forward() -> tuple[np.ndarray, np.ndarray, Exception | None]:
        estimates.append(estimator(policy, batch))
        path = estimates[0].path
        return path.cost.detach().sum(1).numpy(), path.penalty.detach().sum(1).numpy(), batch.failure

    cost_parts, penalty_parts, failures = zip(*ranks.gather(forward), strict=True)
    estimate, costs = estimates[0], np.concatenate(cost_parts)
    solved = ~np.isnan(costs)
    if not solved.any():
        raise next(failure for failure in failures if failure)
    weights = np.zeros(len(costs))
    weights[solved] = batch.risk.weights(costs[solved])
    mine = torch.from_numpy(solved[batch.samples])
    loss = (torch.from_numpy(weights[batch.samples]) * estimate.costs + estimate.extra / solved.sum())[mine].sum()
    descent.backward(loss)
    ranks.add_gradients(descent.parameters)
    return estimate, costs, np.concatenate(penalty_parts)


class _Batcher:
    """Draws each batch from a generator of its own, so that a resumed run sees the scenarios it would have seen."""

    seed: int

    def __init__(
        self, problem: Problem, window: int, size: int | None, risk: CVaR, anneal: Any, on_failure: str, ranks: Ranks
    ) -> None:
        if not (problem.steered & (problem.penalty + problem.penalty_l2 > 0)).any():
            raise ModelError("no state has both a target and a positive penalty, so a policy can change nothing")
        factors = ANNEALING if anneal is True else (1.0,) if anneal is False or anneal is None else anneal
        if not isinstance(factors, Sequence) or not factors:
            raise ModelError(f"anneal must be True, False or a list of factors on the penalty, but is {anneal!r}")
        self._factors = [check_positive(factor, "a factor in anneal") for factor in factors]
        self._problems = [
            problem if factor == 1 else problem.with_penalty(problem.penalty * factor, problem.penalty_l2 * factor)
            for factor in self._factors
        ]
        _warn_if_weak(self._problems[-1])
        self._window, self._risk, self._skip, self._ranks = window, risk, skips(on_failure), ranks
        seconds = sum(problem.backend(first, window).seconds for first in range(0, problem.horizon, window))
        if size is None:
            size = int(np.clip(_STAGE_OVERHEAD * problem.horizon / seconds, *_BATCH_SIZES))
            size = max(size, ranks.size, round(min(_TAIL_SAMPLES / (1 - risk.level), 16 * size)) if risk.level else 1)
        self._size = check_count(size, "batch_size", ranks.size)
        problem.check_size(self._size)

    def draw(self, iteration: int, progress: float) -> tuple[Batch, np.ndarray, float]:
        """This rank's part of a batch, all of its scenarios, and the factor on the penalties."""
        phase = int(progress * len(self._factors))
        problem, generator = self._problems[phase], np.random.default_rng([self.seed, iteration, 1])
        scenarios = problem.sample(self._size, generator, stratified=hasattr(problem.sampler, "stratified"))
        initial, mine = problem.sample_initial_states(self._size, generator), self._ranks.share(self._size)
        risk = CVaR(self._risk.level, self._risk.weight * float(np.interp(progress, (0, 0.5), _TAIL_WEIGHTS)))
        options = self._window, risk, self._skip, progress, generator
        return (
            Batch(problem, scenarios[mine], initial[mine], mine, self._size, *options),
            scenarios,
            self._factors[phase],
        )

    def state_dict(self) -> dict[str, int]:
        return {"seed": self.seed}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.seed = state["seed"]
