"""Choosing a recipe: short searches change one setting at a time, and are judged on held-out data."""

import dataclasses
import functools
import math
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from rulebound.logic.fitting.distortions import STRENGTHS
from rulebound.logic.fitting.draw import SamplePool
from rulebound.logic.fitting.search import Effort, FitRecipe, FitTask, LutSearch
from rulebound.logic.fitting.teacher import MOST_CODES, taught

MANY_SAMPLES = 20_000  # A training set with fewer counts as small.
# Ladders of a setting's values, which lead away from the default recipe.
_LADDERS: list[tuple[str, list[Any]]] = [
    ("strength", list(STRENGTHS[1:])),  # For images alone: elsewhere noise would stand in for caution.
    ("is_taught", [True]),
    ("penalty", [0.4, 1.5]),
    ("penalty", [0.03]),
    ("caution", [16.0]),
    ("hidden_share", [0.22]),
    ("strength", list(STRENGTHS[1:])),  # For images again, since hidden nodes learn more by heart.
    ("temperature", [0.8, 1.3]),
]
MOST_TRIALS = 1 + sum(len(values) for _, values in _LADDERS)


def _rungs_above(recipe: FitRecipe, name: str, values: list[Any]) -> list[Any]:
    """The values that are left to try. There are none if the recipe has gone up another ladder of that setting."""
    ladder, own = [getattr(FitRecipe(), name), *values], getattr(recipe, name)
    return ladder[ladder.index(own) + 1 :] if own in ladder else []


def _needed_gain(name: str, best: FitRecipe, favours_distortions: bool) -> float:
    """By how many standard errors the next value of a setting must lower the held-out loss."""
    if name == "strength" and favours_distortions:
        return 0 if best.strength else -1  # The weakest need only do no clear harm, and stronger ones any good.
    return 1


def choose_recipe(
    task: FitTask,
    pools: tuple[SamplePool, SamplePool],
    effort: Effort,
    seed: int,
    deadline: float,
    finish: Callable[[LutSearch], None],
) -> FitRecipe:
    """Climb each ladder in turn while that lowers the held-out loss enough. `finish` runs a search to its end."""
    training, held_out = pools
    taught_pool = functools.cache(lambda: taught(training))

    def losses(recipe: FitRecipe) -> np.ndarray:
        search = LutSearch(task, taught_pool() if recipe.is_taught else training, recipe, effort, seed)
        finish(search)
        return search.held_out_losses(held_out)

    has_teacher = len(training.targets) == 2 and not task.image and task.candidates.codes.size <= MOST_CODES
    # On images and small tables, the long search gains more from distortions than a short one shows.
    favours_distortions = bool(task.image) or len(training.weights) < MANY_SAMPLES
    best = FitRecipe()
    least, tried = losses(best), {best}
    for name, values in _LADDERS if task.image else _LADDERS[1:]:
        for value in _rungs_above(best, name, values):
            if time.monotonic() > deadline:
                return best
            trial = dataclasses.replace(best, **{name: value})
            if trial in tried or (trial.is_taught and not has_teacher):
                break
            tried.add(trial)
            found = losses(trial)
            gains = least - found
            standard_error = gains.std() / math.sqrt(len(gains))
            if gains.mean() <= standard_error * _needed_gain(name, best, favours_distortions):
                break
            best, least = trial, found
    return best
