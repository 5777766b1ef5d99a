"""Importance sampling: rare outcomes are drawn more often than they occur, and count for as much less.

An outcome with a chance of one in a million may decide the optimum, and plain sampling would never show it to a policy.
"""

from typing import Any

import numpy as np

from rulebound.multistage.model.samplers import Rounds, is_built_in, latin_hypercube

_SHARE = 0.25  # An outcome is rare below this share of an even chance, and is lifted to at most that.


class ImportanceSampler:
    """Draws stratified scenarios `[B, T, W]` of a built-in sampler, and their likelihood ratios `[B]`.

    All lifts along a path add up to at most one, so that no ratio exceeds `e` however long the horizon.
    """

    def __init__(self, sampler: Any, rounds: Rounds | None) -> None:
        self._sampler, self._rounds, self._chances = sampler, rounds, sampler.chances()
        rare_choices = sum(_has_rare(table, _SHARE) for table in self._chances) * (rounds.count if rounds else 1)
        share = min(_SHARE, 1 / max(rare_choices, 1))
        self.lifts = any(_has_rare(table, share) for table in self._chances)
        self._lifted = [_lifted(table, share) for table in self._chances]
        self._thresholds = [table.cumsum(1) for table in self._lifted]

    def __call__(self, count: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        if self._rounds is None:
            return self._draw(count, generator)
        paths, ratios = zip(*(self._draw(count, generator) for _ in range(self._rounds.count)), strict=True)
        return self._rounds.join(paths), np.prod(ratios, 0)

    def _draw(self, count: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        nodes, ratios, picks = np.zeros(count, np.int64), np.ones(count), []
        quantiles = latin_hypercube(count, len(self._chances), generator)
        for chances, lifted, thresholds, row in zip(
            self._chances, self._lifted, self._thresholds, quantiles, strict=True
        ):
            before = nodes % len(chances)
            points = row * thresholds[before, -1]
            if len(chances) == 1:
                nodes = np.searchsorted(thresholds[0, :-1], points, side="right")
            else:
                nodes = (thresholds[before, :-1] <= points[:, None]).sum(1)
            ratios *= chances[before, nodes] / lifted[before, nodes]
            picks.append(nodes)
        return self._sampler.scenarios_of(picks), ratios


def importance_sampler(sampler: Any) -> ImportanceSampler | None:
    """One for a problem's `sampler`, if that lists its outcomes and some of them are rare."""
    rounds = sampler if isinstance(sampler, Rounds) else None
    if not is_built_in(listed := rounds.draw if rounds else sampler):
        return None
    found = ImportanceSampler(listed, rounds)
    return found if found.lifts else None


def _floor(chances: np.ndarray, share: float) -> np.ndarray:
    """What cannot happen is never drawn."""
    is_possible = chances > 0
    return is_possible * share / is_possible.sum(1, keepdims=True)


def _has_rare(chances: np.ndarray, share: float) -> bool:
    return bool((chances < _floor(chances, share)).any())


def _lifted(chances: np.ndarray, share: float) -> np.ndarray:
    raised = np.maximum(chances, _floor(chances, share))
    return raised / raised.sum(1, keepdims=True)
