"""`StageForm`: a stage frozen into numbered columns and rows, from which its programs are made."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from rulebound.modeling.check import Check
from rulebound.modeling.conditions import Resolver
from rulebound.modeling.declarations import symbols_in
from rulebound.modeling.form import Form, FormBuilder, add_constraint
from rulebound.modeling.sizes import find_atom_sizes
from rulebound.modeling.terms import sum_of
from rulebound.multistage.model.stage import Stage

T = TypeVar("T")


@dataclass(eq=False, repr=False, kw_only=True)
class StageForm(Form):
    """A snapshot of a `Stage`.

    Its columns are `n` incoming states, which are unbounded, `n` outgoing ones, and then the rest. Its parameters are
    the `W` uncertainties, in the order of a scenario. `steered` `[n]` says whether each state has a target.
    """

    __module__ = "rulebound.stored"

    state_shapes: dict[str, tuple[int, ...]]
    uncertainty_shapes: dict[str, tuple[int, ...]]
    steered: np.ndarray

    @property
    def state_size(self) -> int:
        return len(self.steered)

    @functools.cached_property
    def check(self) -> Check:
        """Takes the columns, and the uncertainties."""
        uncertainties = self.parameters[: sum(int(np.prod(shape)) for shape in self.uncertainty_shapes.values())]
        return Check(self.columns, uncertainties, self.written, self.lower, self.upper, self.integer)

    def derive(self, make: Callable[["StageForm"], T]) -> T:
        """`make(self)`, which is computed once and lives as long as the form does."""
        if make not in self._derived:
            self._derived[make] = make(self)
        return self._derived[make]

    @functools.cached_property
    def _derived(self) -> dict[Any, Any]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}


def compile_stage(stage: Stage, incoming: Sequence[float] = (), uncertainty: Sequence[float] = ()) -> StageForm:
    """The form of `stage`. Its sizes follow the typical values of the incoming state and the uncertainty, if given."""
    form = _declarations(stage, incoming, uncertainty)
    builder, resolver = FormBuilder(form), Resolver()
    costs = [builder.lift(stage.cost)]
    for constraint in stage.constraints:
        costs += add_constraint(builder, resolver, constraint)
    cost = sum_of(costs)
    return builder.build(StageForm, cost=cost, written=form.written + builder.definitions)


def shapes_of(stage: Stage) -> tuple[dict[str, tuple[int, ...]], dict[str, tuple[int, ...]]]:
    """The shapes of the states, and of the uncertainties, by name."""
    states = {name: state.outgoing.shape for name, state in stage.states.items()}
    return states, {name: value.shape for name, value in stage.uncertainties.items()}


def _declarations(stage: Stage, incoming: Sequence[float], uncertainty: Sequence[float]) -> StageForm:
    """The form with no rows and no cost yet."""
    states = stage.states.values()
    decisions = {state.name: state.outgoing for state in states} | stage.variables
    parameters, entering = symbols_in(stage.uncertainties.values()), symbols_in(state.incoming for state in states)
    domains = {symbol: stage.domains[symbol] for symbol in entering + symbols_in(decisions.values())}
    position = {symbol: j for j, symbol in enumerate(domains)}
    typical = dict.fromkeys(parameters + entering, 0.0)
    typical.update([*zip(parameters, map(float, uncertainty), strict=False), *zip(entering, incoming, strict=False)])
    rows = [row for constraint in stage.constraints for part in constraint.parts for row in part.rows()]
    lower, upper, integer, start = np.array(list(domains.values()), float).reshape(-1, 4).T.copy()
    state_shapes, uncertainty_shapes = shapes_of(stage)
    return StageForm(
        state_shapes=state_shapes,
        uncertainty_shapes=uncertainty_shapes,
        steered=np.array([state.target for state in states for _ in range(state.outgoing.size)], bool),
        parameters=parameters,
        columns=list(domains),
        lower=lower,
        upper=upper,
        integer=integer > 0,
        start=start,
        atom_sizes=find_atom_sizes(domains, rows, stage.cost, typical, len(entering)),
        variables={
            name: np.reshape([position[symbol] for symbol in symbols_in([value])], value.shape)
            for name, value in decisions.items()
        },
    )
