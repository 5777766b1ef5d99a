"""From samples to a circuit in one call: short searches choose a recipe on held-out data, and a long one follows it."""

import functools
import math
import time
from typing import Any

import numpy as np
import torch
from tqdm.auto import tqdm

from rulebound._runtime.arguments import check_count, check_positive
from rulebound.errors import ModelError
from rulebound.logic.circuit import Circuit
from rulebound.logic.encoding.columns import NUMBER
from rulebound.logic.export.formats import default_formats
from rulebound.logic.export.head import head_luts
from rulebound.logic.export.luts import count_luts, has_slack, synthesis_loss
from rulebound.logic.fitting.candidates import find_candidates
from rulebound.logic.fitting.draw import BLOCK, SamplePool
from rulebound.logic.fitting.inputs import TrainingSet, feature_directions, read_training_set, sample_weights
from rulebound.logic.fitting.pacing import FEWEST_ROUNDS, Pace, draw_sizes, measure_pace, run
from rulebound.logic.fitting.recipes import MANY_SAMPLES, MOST_TRIALS, choose_recipe
from rulebound.logic.fitting.search import Effort, FitRecipe, FitTask, LutSearch
from rulebound.logic.fitting.teacher import taught

MAX_LUTS = 100_000
# Times the root of the budget: LUTs that are left for synthesis to differ from the estimate, with and without slack.
_MARGIN, _TIGHT_MARGIN = 0.9, 1.45
_LUTS_PER_SAMPLE = 1  # More would only learn the training set by heart.
_HELD_OUT, _MOST_HELD_OUT, _FEWEST_HELD_OUT = 0.2, 8192, 50
_TRIAL, _FINAL = Effort(rounds=20, samples=128_000), Effort(rounds=72, samples=384_000)  # For up to 1,000 LUTs.
_LONGEST = 3  # Past `MANY_SAMPLES` images, the final search has more rounds in proportion, up to this many times.
# The search counts LUTs before simplification, which may leave half of a tiny circuit. So under this many times the
# fewest, it also runs with larger budgets, and the most accurate circuit that fits is kept.
_TINY, _OVERDRAFTS = 3, (1, 1.5, 2.25)
_TRIAL_TIME, _SEARCH_TIME = 0.35, 0.95  # Shares of `max_seconds`: for starting trials, and for ending all searches.


def _pool(task: FitTask, training: TrainingSet, weights: np.ndarray, samples: np.ndarray) -> SamplePool:
    padded = np.resize(samples, -(-len(samples) // BLOCK) * BLOCK)
    targets = np.arange(len(training.labels))[:, None] == training.classes[padded]
    own = np.where(np.arange(len(padded)) < len(samples), weights[padded], 0)
    return SamplePool(task.candidates.codes.take(padded, 1), targets.astype(np.float32), own.astype(np.float32))


def _split(classes: np.ndarray, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The samples to train on and to hold out, with each class in proportion. A rare class is all trained on."""
    share, is_held = min(_HELD_OUT, _MOST_HELD_OUT / len(order)), np.zeros(len(order), np.bool_)
    for group in np.unique(classes):
        members = np.flatnonzero(classes[order] == group)
        is_held[members[: int(share * len(members))]] = True
    return order[~is_held], order[is_held]


def _fewest_luts(classes: int) -> int:
    """For one voter and one comparator a class."""
    return 3 if classes == 2 else 2 * classes + head_luts([[2 * group + 2] for group in range(classes)], 0)


def _search_budget(max_luts: int, classes: int, samples: int) -> int:
    """The LUTs that the search may use, as it counts them: before simplification and synthesis."""
    margin = (_MARGIN if has_slack(classes) else _TIGHT_MARGIN) * math.sqrt(max_luts)
    affordable, fewest = int((max_luts - margin) / synthesis_loss(classes)), _fewest_luts(classes)
    return min(max(affordable, fewest), 2 * fewest + _LUTS_PER_SAMPLE * samples)


def _within_budget(search: LutSearch, training: TrainingSet, luts: int) -> Circuit:
    while True:
        netlist = search.model.netlist(training.interface)
        if count_luts(netlist, default_formats(netlist)) <= luts:
            return Circuit(netlist)
        search.model.drop_voters(1)


def _scaled(effort: Effort, luts: int, samples: int) -> Effort:
    """Larger circuits get fewer rounds, and so do tiny training sets."""
    share = min(math.sqrt(1000 / luts), math.sqrt(samples / 4000), 1)
    return Effort(
        rounds=max(round(effort.rounds * share), FEWEST_ROUNDS),
        samples=min(effort.samples, 16 * BLOCK + effort.samples * samples // 50_000),
    )


def _search(
    task: FitTask,
    training: TrainingSet,
    weights: np.ndarray,
    max_luts: int,
    rng: np.random.Generator,
    seconds: float,
    progress: bool,
) -> list[Circuit]:
    """Choose a recipe if there are samples and time for it, and follow it with each budget that is worth trying."""
    samples, fewest = len(training.data), _fewest_luts(len(training.labels))
    order = rng.permutation(samples)
    pool = _pool(task, training, weights, order)
    kept, held_out = _split(training.classes, order)
    pace = Pace() if seconds == math.inf else measure_pace(task, pool)
    start = time.monotonic()
    task = task._replace(luts=int(min(task.luts, max(pace.affordable_luts(seconds), _TINY * fewest))))
    trial, final = (_scaled(effort, task.luts, samples) for effort in (_TRIAL, _FINAL))
    if task.image:  # With its warps a longer search goes on learning, where a table would be learned by heart.
        final = final._replace(rounds=round(final.rounds * np.clip(samples / MANY_SAMPLES, 1, _LONGEST)))
    has_trials = len(held_out) >= _FEWEST_HELD_OUT and 2 * pace.seconds(task.luts, trial) < _TRIAL_TIME * seconds
    most_trials = MOST_TRIALS if has_trials else 0
    trial_work = most_trials * draw_sizes(trial).sum()
    factors = _OVERDRAFTS if task.luts < _TINY * fewest else _OVERDRAFTS[:1]
    total = trial_work + len(factors) * draw_sizes(final).sum()
    recipe, circuits = FitRecipe(), list[Circuit]()
    with tqdm(
        desc="Fitting", total=total, bar_format="{l_bar}{bar}| {elapsed}<{remaining}", disable=not progress
    ) as bar:
        if has_trials:
            pools = _pool(task, training, weights, kept), _pool(task, training, weights, held_out)
            finish = functools.partial(run, pace=pace, deadline=start + seconds / 2, bar=bar)
            recipe = choose_recipe(task, pools, trial, int(rng.integers(2**62)), start + _TRIAL_TIME * seconds, finish)
            bar.update(trial_work - bar.n)
        pool = taught(pool) if recipe.is_taught else pool
        for factor in factors:
            if circuits and time.monotonic() > start + seconds / 2:
                break
            own = task._replace(luts=int(factor * task.luts))
            search = LutSearch(own, pool, recipe, final, int(rng.integers(2**62)))
            run(search, pace, start + _SEARCH_TIME * seconds, bar)
            circuits.append(_within_budget(search, training, max_luts))
    return circuits


def fit(
    x: Any,
    labels: Any,
    *,
    max_luts: int,
    max_seconds: float | None = None,
    seed: int | None = None,
    increasing: Any = None,
    decreasing: Any = None,
    class_weight: Any = None,
    progress: bool = True,
) -> Circuit:
    """Find an accurate classifier whose comparators, logic and head together fit in `max_luts` 6-input LUTs.

    Args:
        x: `[samples, features]`, images `[samples, channels, height, width]`, or a data frame, whose columns may also
            hold flags, categories, text and missing values.
        labels: one for each sample, of any type. `predict` returns them.
        max_luts: the most that `summary().luts` may be.
        max_seconds: end in about this time, without compiling. A time that is too short for `max_luts` gives a
            smaller circuit. The result then depends on the clock.
        seed: fixes the result, whatever the number of threads. By default it is drawn from torch's generator.
        increasing, decreasing: for two classes, features by name or place. Raising an increasing one can only move the
            prediction towards the later label in sorted order, and raising a decreasing one towards the earlier.
        class_weight: "balanced", or a dictionary from labels to the weights of their samples.
        progress: show a progress bar.
    """
    start, max_luts = time.monotonic(), check_count(max_luts, "max_luts", 1, MAX_LUTS)
    seconds = math.inf if max_seconds is None else check_positive(max_seconds, "max_seconds")
    if seed is None:
        seed = int(torch.randint(2**62, (), device="cpu"))
    rng = np.random.default_rng(check_count(seed, "seed", 0))
    training = read_training_set(x, labels)
    weights = sample_weights(training, class_weight)
    directions = feature_directions(training, increasing, decreasing)
    if max_luts < (fewest := _fewest_luts(len(training.labels))):
        raise ModelError(f"{len(training.labels)} classes need max_luts of at least {fewest}, not {max_luts}.")
    interface, samples = training.interface, len(training.data)
    task = FitTask(
        candidates=find_candidates(training.data, interface.image, training.classes),
        image=interface.image,
        is_number=np.array([column.kind == NUMBER for column in interface.columns] or [True] * interface.features),
        directions=directions,
        luts=_search_budget(max_luts, len(training.labels), samples),
    )
    if not len(task.candidates.luts):
        raise ModelError("Every feature has the same value in all samples, so there is nothing to learn from.")

    circuits = _search(task, training, weights, max_luts, rng, seconds - (time.monotonic() - start), progress)
    if len(circuits) == 1:
        return circuits[0]
    features = training.data.reshape(samples, *interface.image or [-1])
    return max(circuits, key=lambda circuit: weights @ (circuit.predict_index(features) == training.classes))
