"""Built-in samplers. A sampler is any `(count, numpy_generator) -> scenarios [count, T, W]`."""

import copy
import itertools
import math
from collections.abc import Callable, Collection, Sequence
from typing import Any, TypeGuard

import numpy as np

from rulebound._runtime.arguments import check_count
from rulebound.errors import ModelError
from rulebound.modeling.expressions import as_numbers
from rulebound.modeling.labels import Labels, labels_in
from rulebound.multistage.model.arguments import SUM_TOLERANCE
from rulebound.multistage.model.graph import Graph, chain, tree

Sampler = Callable[[int, np.random.Generator], Any]

MAX_OUTCOMES = 100_000  # In one stage of a graph, each of which a lower bound solves for every cut.
MAX_TREE = 2_000_000  # Paths times stages.


class Choice:
    """A finite distribution over the first axis of `outcomes`."""

    __module__ = "rulebound.stored"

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
        _check_probabilities(weights, place)
        self.outcomes, self._thresholds = outcomes, np.cumsum(weights)[:-1] / weights.sum()
        self.probabilities = weights / weights.sum()

    def at(self, quantiles: np.ndarray) -> np.ndarray:
        return self.outcomes[np.searchsorted(self._thresholds, quantiles, side="right")]


class _FiniteSampler:
    """Makes each scenario from one draw of each of its choices. Unless a subclass differs, each stage is one choice."""

    _choices: list[Choice]
    labels: Collection[Labels] = ()  # The columns of the tables that the outcomes came in.

    def __call__(self, count: int, generator: np.random.Generator) -> np.ndarray:
        return self._at(generator.random((count, len(self._choices))).T)

    def stratified(self, count: int, generator: np.random.Generator) -> np.ndarray:
        """Scenarios in which each outcome turns up as nearly as often as it should (a Latin hypercube)."""
        return self._at(latin_hypercube(count, len(self._choices), generator))

    def chances(self) -> list[np.ndarray]:
        """For each choice, its outcomes' probabilities: `[1, K]`, or a row for each outcome of the choice before."""
        return [choice.probabilities[None] for choice in self._choices]

    def scenarios_of(self, picks: Sequence[np.ndarray]) -> np.ndarray:
        """`[B, T, W]`, from the numbers `[B]` of each choice's outcomes."""
        return self._assemble([choice.outcomes[pick] for choice, pick in zip(self._choices, picks, strict=True)])

    def _at(self, quantiles: np.ndarray) -> np.ndarray:
        return self._assemble([choice.at(row) for choice, row in zip(self._choices, quantiles, strict=True)])

    def graph(self, cycle: int | None = None) -> Graph:
        """All outcomes with their chances. After the last stage comes stage `cycle`, if that is given."""
        return self._graph() if cycle is None else self._graph().closed(cycle)

    def _assemble(self, draws: list[np.ndarray]) -> np.ndarray:
        return np.stack(draws, axis=1)

    def _graph(self) -> Graph:
        return chain([choice.outcomes for choice in self._choices], self.chances())


class JointSampler(_FiniteSampler):
    """Each stage draws one of its outcome vectors, independently of the other stages.

    `outcomes[t]` is `[K_t, W]`, and `probabilities[t]` is `[K_t]`; by default the outcomes are equally likely.
    """

    __module__ = "rulebound.multistage"

    def __init__(self, outcomes: Sequence[Any], probabilities: Sequence[Any] | None = None) -> None:
        self._choices, self.labels = [], labels_in(outcomes, 2)
        for t, (values, weights) in enumerate(_paired(outcomes, probabilities, "stages")):
            self._choices.append(Choice(_vectors(values, t), weights, f"stage {t}"))
        _check_widths([choice.outcomes.shape[1] for choice in self._choices])


class IndependentSampler(_FiniteSampler):
    """Each component of each stage is drawn on its own. `outcomes[t][i]` and `probabilities[t][i]` are lists."""

    __module__ = "rulebound.multistage"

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
                self._choices.append(Choice(numbers, weights, place))
        _check_widths(widths)
        self._shape = len(widths), widths[0]

    def _assemble(self, draws: list[np.ndarray]) -> np.ndarray:
        return np.stack(draws, axis=1).reshape(len(draws[0]), *self._shape)

    def _graph(self) -> Graph:
        horizon, width = self._shape
        outcomes, chances = [], []
        for t in range(horizon):
            choices = self._choices[t * width : (t + 1) * width]
            if (count := math.prod(len(choice.outcomes) for choice in choices)) > MAX_OUTCOMES:
                raise ModelError(
                    f"the components of stage {t} combine to {count:,} outcomes, past the limit of {MAX_OUTCOMES:,}; "
                    "put a sample of them in an ms.JointSampler"
                )
            outcomes.append(np.array(list(itertools.product(*(choice.outcomes for choice in choices)))))
            chances.append(np.prod(list(itertools.product(*(choice.probabilities for choice in choices))), 1)[None])
        return chain(outcomes, chances)


class MarkovSampler(_FiniteSampler):
    """Each stage is at one node of a Markov chain, and its outcome is that node's vector.

    `outcomes[t]` is `[K_t, W]`. `transitions[t]` is `[K_(t−1), K_t]`, the chances of each node after each of those
    before it; the first is `[1, K_0]`, and any other that has one row does not depend on the node before.

    On a cycle the last stage's nodes lead on by `transitions[cycle]`, or by one more matrix at the end of the list.
    """

    __module__ = "rulebound.multistage"

    def __init__(self, outcomes: Sequence[Any], transitions: Sequence[Any]) -> None:
        stages = enumerate(_paired(outcomes, None, "stages"))
        self.labels = labels_in(outcomes, 2)
        self._choices = [Choice(_vectors(values, t), None, f"stage {t}") for t, (values, _) in stages]
        _check_widths([choice.outcomes.shape[1] for choice in self._choices])
        sizes = [len(choice.outcomes) for choice in self._choices]
        if not hasattr(transitions, "__len__") or len(transitions) - len(sizes) not in (0, 1):
            raise ModelError(f"transitions must be a list with a matrix for each of the {len(sizes)} stages")
        self._transitions = []
        for t, (values, before) in enumerate(zip(transitions, [1, *sizes], strict=False)):
            matrix = np.atleast_2d(as_numbers(values, f"transitions[{t}], whose rows are all of one length,"))
            nodes = sizes[t] if t < len(sizes) else matrix.shape[-1]
            if matrix.shape not in ((before, nodes), (1, nodes)) or not nodes:
                raise ModelError(
                    f"transitions[{t}] must have shape [{before}, {nodes}] (nodes before, nodes), "
                    f"but has {list(matrix.shape)}"
                )
            for row in np.flatnonzero((matrix.min(1) < 0) | ~(abs(matrix.sum(1) - 1) <= SUM_TOLERANCE)):
                _check_probabilities(matrix[row], f"row {row} of transitions[{t}]")
            self._transitions.append(matrix / matrix.sum(1, keepdims=True))

    def graph(self, cycle: int | None = None) -> Graph:
        return self._graph() if cycle is None else self._graph().closed(cycle, self._way_back(cycle))

    def chances(self) -> list[np.ndarray]:
        return self._transitions[: len(self._choices)]

    def unrolled(self, cycle: int, horizon: int) -> "MarkovSampler":
        """The chain that goes back to stage `cycle` after its last, until it has `horizon` stages."""
        period, longer = len(self._choices), copy.copy(self)
        longer._choices = _repeated(self._choices, self._choices[cycle:], horizon)
        loop = [self._way_back(cycle), *self._transitions[cycle + 1 : period]]
        longer._transitions = _repeated(self._transitions[:period], loop, horizon)
        return longer

    def _way_back(self, cycle: int) -> np.ndarray:
        last, entry = len(self._choices[-1].outcomes), len(self._choices[cycle].outcomes)
        matrix = self._transitions[-1 if len(self._transitions) > len(self._choices) else cycle]
        if matrix.shape not in ((last, entry), (1, entry)):
            raise ModelError(
                f"the cycle needs transitions of shape [{last}, {entry}], from the last stage's nodes to those of "
                f"stage {cycle}, but has {list(matrix.shape)}; put such a matrix at the end of the list"
            )
        return matrix

    def _at(self, quantiles: np.ndarray) -> np.ndarray:
        nodes, draws = np.zeros(quantiles.shape[1], np.int64), []
        for choice, matrix, row in zip(self._choices, self._transitions, quantiles, strict=False):
            thresholds = matrix.cumsum(1)[nodes % len(matrix)]
            nodes = (thresholds[:, :-1] <= row[:, None] * thresholds[:, -1:]).sum(1)
            draws.append(choice.outcomes[nodes])
        return self._assemble(draws)


class TrajectorySampler(_FiniteSampler):
    """Draws whole paths from `paths` `[N, T, W]`, so that stages may depend on one another in any way."""

    __module__ = "rulebound.multistage"

    def __init__(self, paths: Any, probabilities: Any = None) -> None:
        numbers = as_numbers(paths, "the array of paths")
        if numbers.ndim != 3:
            raise ModelError(f"paths must have shape [paths, stages, uncertainties], not {list(numbers.shape)}")
        self._choices, self.labels = [Choice(numbers, probabilities, "the set of paths")], labels_in(paths, 2)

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
        sampler._choices = [Choice(runs[::stride].transpose(0, 2, 1), None, "the series")]
        sampler.labels = labels_in(series) if history.ndim == 2 else ()
        return sampler

    def _assemble(self, draws: list[np.ndarray]) -> np.ndarray:
        return np.ascontiguousarray(draws[0])

    def _graph(self) -> Graph:
        if (size := math.prod(self.paths.shape[:2])) > MAX_TREE:
            raise ModelError(f"the paths hold {size:,} stages in all, and a tree at most {MAX_TREE:,}; use fewer paths")
        return tree(self.paths, self._choices[0].probabilities)


class Rounds:
    """Draws a new path of `period` stages for each round of a cycle, and keeps its stages from `cycle` on."""

    __module__ = "rulebound.stored"

    def __init__(self, draw: Sampler, period: int, cycle: int, horizon: int) -> None:
        self.draw, self._period, self._cycle, self._horizon = draw, period, cycle, horizon
        self.count = 1 + len(range(period, horizon, period - cycle))
        if hasattr(draw, "stratified"):
            self.stratified = Rounds(draw.stratified, period, cycle, horizon)

    def __call__(self, count: int, generator: np.random.Generator) -> np.ndarray:
        rounds = []
        for _ in range(self.count):
            drawn = as_numbers(self.draw(count, generator), "a value in the sampler's scenarios")
            if drawn.ndim != 3 or drawn.shape[1] != self._period:
                raise ModelError(
                    f"on a cycle the sampler must draw the {self._period} listed stages, as [{count}, {self._period}, "
                    f"W], but its scenarios have shape {list(drawn.shape)}"
                )
            rounds.append(drawn)
        return self.join(rounds)

    def join(self, rounds: Sequence[np.ndarray]) -> np.ndarray:
        later = (drawn[:, self._cycle :] for drawn in rounds[1:])
        return np.concatenate([rounds[0], *later], axis=1)[:, : self._horizon]


def latin_hypercube(count: int, dimensions: int, generator: np.random.Generator) -> np.ndarray:
    """Quantiles `[dimensions, count]`, of which each row has one in each of `count` equal strata."""
    strata = generator.permuted(np.tile(np.arange(count), (dimensions, 1)), axis=1)
    return (strata + generator.random(strata.shape)) / max(count, 1)


def is_built_in(sampler: Any) -> TypeGuard[_FiniteSampler]:
    """Whether `sampler` draws just the outcomes that it lists."""
    return isinstance(sampler, _FiniteSampler) and type(sampler).__call__ is _FiniteSampler.__call__


def unrolled(sampler: Sampler, period: int, cycle: int, horizon: int) -> Sampler:
    """A sampler of `horizon` stages, from one of `period` stages after which stage `cycle` comes again."""
    if not isinstance(sampler, MarkovSampler):
        return Rounds(sampler, period, cycle, horizon)
    if len(sampler._choices) != period:
        raise ModelError(f"the sampler has {len(sampler._choices)} stages, but the problem lists {period}")
    return sampler.unrolled(cycle, horizon)


def graph_of(sampler: Sampler | None, period: int, width: int, cycle: int | None) -> Graph:
    """The outcomes of `period` stages with `width` uncertainties."""
    if not width:
        return JointSampler([np.zeros((1, 0))] * period).graph(cycle)
    if not is_built_in(sampler):
        raise ModelError(
            "a bound needs every outcome and its probability, and the problem's sampler does not show them. Use an "
            "ms.JointSampler, IndependentSampler, MarkovSampler or TrajectorySampler, which may hold a sample."
        )
    return sampler.graph(cycle)


def _repeated(first: list[Any], loop: list[Any], length: int) -> list[Any]:
    return list(itertools.islice(itertools.chain(first, itertools.cycle(loop)), length))


def _vectors(values: Any, stage: int) -> np.ndarray:
    vectors = as_numbers(values, f"the table of stage {stage}'s outcome vectors, all of one length,")
    if vectors.ndim not in (1, 2):
        raise ModelError(f"stage {stage} needs a list of outcome vectors, but has shape {vectors.shape}")
    return vectors[:, None] if vectors.ndim == 1 else vectors


def _check_probabilities(weights: np.ndarray, place: str) -> None:
    if weights.min() < 0:
        raise ModelError(f"the probabilities of {place} must not be negative, but include {weights.min()}")
    if abs(weights.sum() - 1) > SUM_TOLERANCE:
        raise ModelError(f"the probabilities of {place} must sum to one, but sum to {weights.sum():.10g}")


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
