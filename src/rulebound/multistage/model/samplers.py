"""Built-in samplers. A sampler is any `(count, numpy_generator) -> scenarios [count, T, W]`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.expressions import as_numbers
from rulebound.multistage.model.arguments import check_count

Sampler = Callable[[int, np.random.Generator], Any]

_SUM_TOLERANCE = 1e-6  # Allows for probabilities that were rounded to float32, or to seven digits.


class _Choice:
    """A finite distribution over the first axis of `outcomes`."""

    def __init__(self, outcomes: np.ndarray, probabilities: Any, place: str) -> None:
        if not len(outcomes):
            raise ModelError(f"{place} has no outcomes")
        if not np.isfinite(outcomes).all():
            raise ModelError(f"{place} has an infinite outcome; check the data")
        weights = np.full(len(outcomes), 1 / len(outcomes))
        if probabilities is not None:
            weights = as_numbers(probabilities, f"a probability of {place}")
        if weights.shape != (len(outcomes),):
            raise ModelError(f"{place} has {len(outcomes)} outcomes, but probabilities of shape {weights.shape}")
        if weights.min() < 0:
            raise ModelError(f"the probabilities of {place} must not be negative, but include {weights.min()}")
        if abs(weights.sum() - 1) > _SUM_TOLERANCE:
            raise ModelError(f"the probabilities of {place} must sum to one, but sum to {weights.sum():.10g}")
        self.outcomes, self._thresholds = outcomes, np.cumsum(weights)[:-1] / weights.sum()

    def at(self, quantiles: np.ndarray) -> np.ndarray:
        return self.outcomes[np.searchsorted(self._thresholds, quantiles, side="right")]


class _FiniteSampler(ABC):
    """Makes each scenario from one draw of each of its independent choices."""

    _choices: list[_Choice]

    def __call__(self, count: int, generator: np.random.Generator) -> np.ndarray:
        return self._at(generator.random((count, len(self._choices))).T)

    def stratified(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Scenarios in which each outcome turns up as nearly as often as it should (a Latin hypercube)."""
        strata = generator.permuted(np.tile(np.arange(count), (len(self._choices), 1)), axis=1)
        return self._at((strata + generator.random(strata.shape)) / max(count, 1))

    def _at(self, quantiles: np.ndarray) -> np.ndarray:
        return self._assemble([choice.at(row) for choice, row in zip(self._choices, quantiles, strict=True)])

    @abstractmethod
    def _assemble(self, draws: list[np.ndarray]) -> np.ndarray: ...


class JointSampler(_FiniteSampler):
    """Each stage draws one of its outcome vectors, independently of the other stages.

    `outcomes[t]` is `[K_t, W]`, and `probabilities[t]` is `[K_t]`; by default the outcomes are equally likely.
    """

    def __init__(self, outcomes: Sequence[Any], probabilities: Sequence[Any] | None = None) -> None:
        self._choices = []
        for t, (values, weights) in enumerate(_paired(outcomes, probabilities, "stages")):
            vectors = as_numbers(values, f"the table of stage {t}'s outcome vectors, all of one length,")
            if vectors.ndim not in (1, 2):
                raise ModelError(f"stage {t} needs a list of outcome vectors, but has shape {vectors.shape}")
            self._choices.append(_Choice(vectors[:, None] if vectors.ndim == 1 else vectors, weights, f"stage {t}"))
        _check_widths([choice.outcomes.shape[1] for choice in self._choices])

    def _assemble(self, draws: list[np.ndarray]) -> np.ndarray:
        return np.stack(draws, axis=1)


class IndependentSampler(_FiniteSampler):
    """Each component of each stage is drawn on its own. `outcomes[t][i]` and `probabilities[t][i]` are lists."""

    def __init__(self, outcomes: Sequence[Any], probabilities: Sequence[Any] | None = None) -> None:
        self._choices, widths = [], []
        for t, stage in enumerate(_paired(outcomes, probabilities, "stages")):
            components = _paired(*stage, f"components of stage {t}")
            widths.append(len(components))
            for i, (values, weights) in enumerate(components):
                place = f"component {i} of stage {t}"
                numbers = as_numbers(values, f"an outcome of {place}")
                if numbers.ndim != 1:
                    raise ModelError(f"{place} needs a list of numbers, but has shape {numbers.shape}")
                self._choices.append(_Choice(numbers, weights, place))
        _check_widths(widths)
        self._shape = len(widths), widths[0]

    def _assemble(self, draws: list[np.ndarray]) -> np.ndarray:
        return np.stack(draws, axis=1).reshape(len(draws[0]), *self._shape)


class TrajectorySampler(_FiniteSampler):
    """Draws whole paths from `paths` `[N, T, W]`, so that stages may depend on one another in any way."""

    def __init__(self, paths: Any, probabilities: Any = None) -> None:
        numbers = as_numbers(paths, "the array of paths")
        if numbers.ndim != 3:
            raise ModelError(f"paths must have shape [paths, stages, uncertainties], not {list(numbers.shape)}")
        self._choices = [_Choice(numbers, probabilities, "the set of paths")]

    @property
    def paths(self) -> np.ndarray:
        return self._choices[0].outcomes

    @classmethod
    def from_series(cls, series: Any, horizon: int, stride: int = 1) -> "TrajectorySampler":
        """Every run of `horizon` steps in a history `[L]` or `[L, W]` that starts at a multiple of `stride`."""
        history = as_numbers(series, "the series")
        horizon, stride = check_count(horizon, "horizon"), check_count(stride, "stride")
        if history.ndim not in (1, 2) or len(history) < horizon:
            raise ModelError(f"the series must be [L] or [L, W] with L >= {horizon}, but is {list(history.shape)}")
        runs = np.lib.stride_tricks.sliding_window_view(history.reshape(len(history), -1), horizon, axis=0)
        sampler = cls.__new__(cls)  # The constructor would copy every overlapping run.
        sampler._choices = [_Choice(runs[::stride].transpose(0, 2, 1), None, "the series")]
        return sampler

    def _assemble(self, draws: list[np.ndarray]) -> np.ndarray:
        return np.ascontiguousarray(draws[0])


def _paired(outcomes: Any, probabilities: Any, what: str) -> list[tuple[Any, Any]]:
    if not hasattr(outcomes, "__len__") or not len(outcomes):
        raise ModelError(f"outcomes must be a list with an item for each of the {what}, but are {outcomes!r}")
    if probabilities is None:
        return [(item, None) for item in outcomes]
    if not hasattr(probabilities, "__len__") or len(probabilities) != len(outcomes):
        raise ModelError(f"probabilities must be a list with an item for each of the {len(outcomes)} {what}")
    return list(zip(outcomes, probabilities, strict=True))


def _check_widths(widths: list[int]) -> None:
    for t, width in enumerate(widths):
        if width != widths[0]:
            raise ModelError(f"stage {t}'s outcomes have {width} components, but stage 0's have {widths[0]}")
