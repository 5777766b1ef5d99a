"""`train`: one loop for every scheme, estimator and risk measure."""

import contextlib
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from rulebound._runtime.arguments import check_count, check_positive
from rulebound.errors import ModelError
from rulebound.multistage.model.risk import CVaR, check_risk
from rulebound.multistage.policies.policy import in_mode, inner_policy
from rulebound.multistage.problem import Problem, check_problem
from rulebound.multistage.rollouts.ranks import Ranks
from rulebound.multistage.rollouts.simulation import skips
from rulebound.multistage.rollouts.subproblem import Subproblem
from rulebound.multistage.storage import Owner
from rulebound.multistage.training.batches import Batch, Batcher
from rulebound.multistage.training.callbacks import Record, RecordLoss, check_records
from rulebound.multistage.training.checkpoint import Checkpoint, named_parts, run_owner
from rulebound.multistage.training.descent import Descent
from rulebound.multistage.training.estimators import Estimate, Estimator
from rulebound.multistage.training.gradient import Outcome, accumulate_gradient
from rulebound.multistage.training.logs import History, SampleLog
from rulebound.multistage.training.score_function import default_estimator
from rulebound.multistage.training.selection import MIN_BATCHES, Selection

OnSample = Callable[[int, list[Subproblem], SampleLog], Any]

DEFAULT_BATCHES = 2000
_WEAK = 0.25  # A state's worth is at most four times its median marginal value.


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
    record_loss: RecordLoss | None = None,
    on_sample: OnSample | None = None,
    on_failure: str = "raise",
    keep_best: bool = True,
    checkpoint: str | os.PathLike | None = None,
    progress: bool | None = None,
    distributed: bool = True,
) -> History:
    """Train `policy` in place on fresh scenarios. Ctrl-C stops it and keeps the policy as trained so far.

    Args:
        window: as in `rollout`.
        num_batches, max_seconds: training ends at whichever comes first, and the schedules stretch to fit. With neither
            it takes 2,000 batches. The clock starts once the solvers are built and compiled.
        batch_size: scenarios in a batch, over all ranks. By default 8 to 256, fewer the slower the stages.
        seed: fixes the scenarios. The policy's initial weights follow torch's seed.
        optimizer: a torch optimizer, or a function from parameters to one, which is used as it is. By default SOAP,
            with clipping and a schedule whose peak is `learning_rate`.
        risk: minimise this measure of the total cost instead of its mean.
        anneal: factors on the penalties, each for an equal part of training. True means 0.1, 1, 10 and 30.
        estimator: how gradients are estimated. By default the stages' structure decides.
        record: `(log, iteration, policy)`, or a list of such, called after each batch. Returning true stops training.
        record_loss: `(iteration, policy, loss, tag)`, called after each batch with the mean cost as "metrics/loss",
            and with the penalty added as "metrics/training_loss". Returning true stops training.
        on_sample: `(index, subproblems, log)`, called for each scenario of each batch.
        on_failure: "skip" leaves out, and counts, the scenarios that no policy can solve. A stage that is infeasible
            only from the state that the policy led to is no failure: the policy learns to avoid that state.
        keep_best: end with the weights that did best on held-out scenarios, in a run of at least 50 batches.
        checkpoint: a file that is written as training goes. If it exists, training resumes from it.
        progress: whether to show a progress bar. By default it shows in a terminal or a notebook.
        distributed: whether to share each batch among the ranks of the process group, if there is one.
    """
    check_problem(problem)
    if num_batches is None and max_seconds is None:
        num_batches = DEFAULT_BATCHES
    batches = np.inf if num_batches is None else check_count(num_batches, "num_batches", 0)
    seconds = np.inf if max_seconds is None else check_positive(max_seconds, "max_seconds")
    records = check_records(record, record_loss)
    if on_sample is not None and not callable(on_sample):
        raise ModelError(f"on_sample must be a function (index, subproblems, log), but is {on_sample!r}")
    ranks, window, measure = Ranks(distributed), check_count(window, "window"), check_risk(risk)
    batcher = Batcher(problem, window, batch_size, measure, anneal, skips(on_failure), ranks)
    descent = Descent(policy, optimizer, learning_rate, forgets=batcher.importance is not None)
    _warn_if_weak(batcher.problems[-1])
    batcher.seed = ranks.gather(lambda: _entropy(seed))[0]
    estimator = estimator or default_estimator(problem, measure)
    history, planned = History(), min(batches, seconds / batcher.seconds)
    selection = Selection(policy, batcher, planned) if keep_best and batches >= MIN_BATCHES else None
    saved = None
    if checkpoint is not None:
        parts = named_parts(descent, batcher, [estimator, *records]) | {"recourse": batcher.recourse}
        if selection:
            parts["selection"] = selection
        owner = run_owner(problem, policy, measure)
        if seed is not None:
            owner["the seed"] = str(seed)
        settings = _settings(
            estimator,
            window=window,
            batch_size=batch_size,
            learning_rate=learning_rate,
            anneal=batcher.factors,
            integer_gradients=problem.integer_gradients,
        )
        saved = Checkpoint(checkpoint, history, policy, parts, owner, settings, ranks)
        saved.resume(batches, seconds)
    inner = inner_policy(policy)
    if inner and window == 1 and not measure.is_mean:
        inner.expect_risk()
    ranks.copy_from_first([*policy.parameters(), *policy.buffers()])

    spent = history.seconds[-1] if history else 0.0  # Before the checkpoint.
    start, done = time.perf_counter() - spent, max(len(history) / max(batches, 1), spent / seconds)
    bar = ranks.progress_bar(progress, done)

    def update(batch: Batch, outcome: Outcome) -> SampleLog:
        """Take the step, and let all that a checkpoint holds take note of it."""
        rate = descent.step(batch.progress)
        log = SampleLog(
            iteration=len(history) + 1,
            seconds=time.perf_counter() - start,
            scenarios=batch.all_scenarios,
            costs=outcome.costs,
            penalties=outcome.penalties,
            penalty_factor=batch.penalty_factor,
            learning_rate=rate,
            infeasible=int(outcome.repaired.sum()),
            weights=batch.all_weights,
        )
        history.append(log)
        batcher.recourse.learn(
            repaired=(batch.all_scenarios[outcome.repaired], batch.all_initial[outcome.repaired]),
            skipped=log.skipped > 0,
            failed_detours=outcome.failed_detours,
            progress=batch.progress,
        )
        if selection:
            selection.notice(batch, log.costs)
        return log

    def run_callbacks(log: SampleLog, estimate: Estimate, batch: Batch) -> tuple[bool, float]:
        """Returns whether one asks to stop, and the time."""
        if on_sample:
            for k, sample in enumerate(batch.samples):
                on_sample(sample, estimate.path.subproblems(k), log)
        stops = [bool(callback(log, log.iteration, policy)) for callback in records]
        return any(stops), time.perf_counter() - start

    try:
        with bar, in_mode(policy, training=True), torch.enable_grad():
            while done < 1 and len(history) < batches and not history.stopped:
                if selection:
                    selection.look(done, len(history))
                batch = batcher.draw(len(history), done)
                estimate, outcome = accumulate_gradient(policy, estimator, batch, descent, ranks)
                with _uninterrupted():
                    log = update(batch, outcome)
                stops, clocks = zip(*ranks.gather(lambda: run_callbacks(log, estimate, batch)), strict=True)  # noqa: B023
                history.seconds[-1] = clocks[0]
                history.stopped = "record" if any(stops) else ""
                done = max(len(history) / batches, clocks[0] / seconds)
                if saved:
                    saved.write_if_due()
                if not bar.disable:
                    bar.set_postfix_str(f"batch {len(history)}, cost {np.mean(history.cost[-20:]):,.6g}", refresh=False)
                    bar.update(min(done, 1.0) - bar.n)
    except KeyboardInterrupt:
        history.stopped = "interrupt"
    finally:
        if saved:
            saved.write()
    history.best_iteration = len(history)
    if selection and len(history) >= MIN_BATCHES and history.stopped != "interrupt":
        try:
            selection.conclude(history)
        except KeyboardInterrupt:
            history.stopped = "interrupt"
    if descent.had_gradient is False:
        warnings.warn(
            "every gradient was zero, so the policy is unchanged; look for a clamp or rounding in it", stacklevel=2
        )
    history.stopped = history.stopped or ("num_batches" if len(history) >= batches else "max_seconds")
    return history


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """Hold Ctrl-C back, so that a checkpoint never has half of a step."""
    handler, held = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if held:
        handler(*held[0])


def _settings(estimator: Estimator, **options: Any) -> Owner:
    """What a checkpoint remembers of how its run was set up."""
    name = repr(estimator) if is_dataclass(estimator) else type(estimator).__name__
    return {"estimator": name, **{option: str(value) for option, value in options.items()}}


def _entropy(seed: int | None) -> int:
    """The seed, or one drawn from torch's generator, so that `torch.manual_seed` fixes a whole run."""
    return int(torch.randint(2**62, ())) if seed is None else check_count(seed, "seed", 0)


def _warn_if_weak(problem: Problem) -> None:
    advised = problem.calibration.penalty
    weak = (problem.penalty > 0) & (problem.penalty < _WEAK * problem.calibration.worth) & (problem.penalty_l2 == 0)
    weak &= problem.steered.any(0)
    if weak.any():
        i = weak.argmax()
        warnings.warn(
            f'the penalty on "{problem.state_names[i]}", {problem.penalty[i]:.4g}, is below its usual marginal '
            f"value, so stages will ignore its targets. Leave penalty out to get {advised[i]:.4g}.",
            stacklevel=3,
        )
