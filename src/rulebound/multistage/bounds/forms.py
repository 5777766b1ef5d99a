"""Stages rewritten for cuts: without rules, with a distance to feasibility as their cost, or with states in bits."""

from typing import NamedTuple

import numpy as np

from rulebound.modeling.declarations import Domain
from rulebound.modeling.features import Features
from rulebound.modeling.form import FormBuilder, Origin, size_of
from rulebound.modeling.formulas import Row
from rulebound.modeling.terms import Symbol, Term, sum_of, weighted_sum
from rulebound.multistage.model.form import StageForm

_MOST_BITS_EACH, _MOST_BITS = 12, 64  # Cuts in more bits would never cover the states that matter.


class Box(NamedTuple):
    """Where a stage's incoming state may lie: three arrays `[n]`."""

    lower: np.ndarray
    upper: np.ndarray
    whole: np.ndarray

    @staticmethod
    def after(form: StageForm) -> "Box":
        outgoing = slice(form.state_size, 2 * form.state_size)
        lower, upper, whole = form.lower[outgoing], form.upper[outgoing], form.integer[outgoing]
        return Box(np.where(whole, np.ceil(lower), lower), np.where(whole, np.floor(upper), upper), whole)

    @staticmethod
    def around(state: np.ndarray) -> "Box":
        return Box(state, state, state == state.round())

    @staticmethod
    def union(boxes: list["Box"]) -> "Box":
        lower, upper, whole = map(np.array, zip(*boxes, strict=True))
        return Box(lower.min(0), upper.max(0), np.asarray(whole.all(0)))

    def __or__(self, other: "Box") -> "Box":
        return Box.union([self, other])


class Draft(FormBuilder[StageForm]):
    """Adds columns, rows, parameters and states to a form. `finish` puts the states first again."""

    def __init__(self, form: StageForm) -> None:
        super().__init__(form)
        n, self.cost, self._parameters = form.state_size, form.cost, list(form.parameters)
        self.incoming, self.outgoing = ([Term({s: 1.0}) for s in self.columns[k : k + n]] for k in (0, n))

    def parameter(self) -> Term:
        self._parameters.append(Symbol(f"cut{len(self._parameters)}", None, len(self._parameters), decision=False))
        self.sizes[self._parameters[-1]] = 0.0  # No value of it is unusually small.
        return Term({self._parameters[-1]: 1.0})

    def require(self, term: Term, sense: str) -> int:
        row = Row(term, sense)
        self.append(row, Origin(None, row))
        return len(self.rows) - 1

    def limit(self, column: Term, lower: float, upper: float) -> None:
        self._domains[self._place(column)] = self._domains[self._place(column)]._replace(lower=lower, upper=upper)

    def like(self, column: Term, lower: float = -np.inf) -> Term:
        """A new column of the same size."""
        return self.column("copy", Domain(lower), size_of(column, self.sizes))

    def detach(self) -> list[Term]:
        """Give the stage a new incoming state, and return the old one, which is now a free decision."""
        copies, self.incoming = self.incoming, list(map(self.like, self.incoming))
        return copies

    def finish(self) -> StageForm:
        first = list(map(self._place, self.incoming + self.outgoing))
        order = first + sorted(set(range(len(self.columns))) - set(first))
        self.columns, self._domains = [self.columns[j] for j in order], [self._domains[j] for j in order]
        shapes = {"uncertainty_shapes": {"all": (len(self._parameters),)}, "variables": {}, "breaches": {}}
        steered = np.zeros(len(self.incoming), bool)
        return self.build(StageForm, cost=self.cost, parameters=self._parameters, steered=steered, **shapes)

    def _place(self, column: Term) -> int:
        return self.position[next(iter(column.coefficients))]  # type: ignore[index]


def elastic(form: StageForm, weights: np.ndarray) -> StageForm:
    """The stage whose cost is the weighted distance from its incoming state to one at which it is feasible."""
    draft, misses = Draft(form), []
    for copy, given, weight in zip(draft.detach(), draft.incoming, weights, strict=True):
        over, under = draft.like(copy, 0.0), draft.like(copy, 0.0)
        draft.require(copy - over + under - given, "==")
        misses.append((over + under) * weight)
    draft.cost = sum_of(misses)
    return draft.finish()


class Bits:
    """Further states that spell out whole-number ones in binary, where cuts can be exact (Zou, Ahmed and Sun).

    That takes states that are all whole and small, within `box`. Those that are binary already get no bits.

    Attributes:
        is_exact: whether the states are such.
        count, owner: how many bits there are, and the state that each belongs to.
    """

    def __init__(self, box: Box) -> None:
        self._box = box
        spread = np.minimum(box.upper - box.lower, 2.0**_MOST_BITS_EACH)
        widths = np.where(spread > 1, np.frexp(spread)[1], 0)
        is_small = widths.max(initial=0) <= _MOST_BITS_EACH and widths.sum() <= _MOST_BITS
        self.is_exact = bool(box.whole.all() and is_small)
        self._widths = widths if self.is_exact else np.zeros_like(widths)
        self.count, self.owner = int(self._widths.sum()), np.arange(len(widths)).repeat(self._widths)
        self._places = np.arange(self.count) - (self._widths.cumsum() - self._widths)[self.owner]

    def spelled(self, states: np.ndarray) -> np.ndarray:
        """`[B, n + count]`: `states` followed by their bits."""
        steps = np.rint(states[:, self.owner] - self._box.lower[self.owner]).astype(np.int64)
        return np.hstack([states, (steps >> self._places) & 1])

    def peaks(self, spelled: np.ndarray) -> np.ndarray:
        """Planes `[B, n + count + 1]` that are 1 at these states and at most 0 at others; or 0 for a stray state."""
        (lower, upper, _), states = self.box(self._box), spelled[:, : len(self._widths)]
        slopes = np.where(upper - lower == 1, np.where(spelled > lower, 1.0, -1.0), 0.0)
        known = (states == states.round()) & (states >= self._box.lower) & (states <= self._box.upper)
        return np.column_stack([slopes, 1 - (slopes * spelled).sum(1)]) * known.all(1, keepdims=True)

    def box(self, box: Box) -> Box:
        added = np.zeros(self.count), np.ones(self.count), np.ones(self.count, bool)
        return Box(*map(np.append, box, added))

    def form(self, form: StageForm) -> StageForm:
        """`form` with the bits as states. It has no use for the incoming ones."""
        if not self.count:
            return form
        draft = Draft(form)
        for i in np.flatnonzero(self._widths):
            bits = [draft.column("bit", Domain(0.0, 1.0, integer=True), 1.0) for _ in range(self._widths[i])]
            total = weighted_sum(2.0 ** np.arange(len(bits)), bits) + self._box.lower[i]
            draft.require(total - draft.outgoing[i], "==")
            draft.incoming += map(draft.like, bits)
            draft.outgoing += bits
        return draft.finish()


def values_of(term: Term, form: StageForm, outcomes: np.ndarray) -> np.ndarray:
    """`[K]`: a term without decisions, at `outcomes` `[K, W]`."""
    return Features(form.parameters, [term]).evaluate(outcomes)[:, 0]
