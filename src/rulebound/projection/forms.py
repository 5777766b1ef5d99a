"""A model as a `Form`: its objective as one term, and its constraints as numbered rows."""

import functools
from dataclasses import dataclass, field

import numpy as np

from rulebound.modeling.conditions import Resolver
from rulebound.modeling.declarations import Constraint
from rulebound.modeling.form import LOOSE_ACCURACY, Form, FormBuilder, Origin, add_constraint
from rulebound.modeling.formulas import AtLeast, Formula, Row
from rulebound.modeling.terms import Apply, Atom, Symbol, Term, apply, has_decisions, weighted_sum
from rulebound.programs.margins import SINGLE_ROUNDING
from rulebound.projection.numeric import NumericModel
from rulebound.projection.statement import ModelStatement


@dataclass(eq=False, repr=False)
class ModelForm(Form):
    """Its first columns are the model's. Its parameters are the model's, and then any predictions.

    Each row of its rules is linear, is not strict, and has no maximum.
    """

    aliases: dict[Atom, int] = field(kw_only=True)

    @functools.cached_property
    def position(self) -> dict[Symbol, int]:
        return {symbol: j for j, symbol in enumerate(self.columns)} | self.aliases  # type: ignore[return-value]


def predictions_of(written: ModelStatement) -> list[Symbol]:
    """A symbol for each prediction, unless an objective has replaced the distance."""
    names = written.names if written.objective is None else ()
    return [Symbol(f"the prediction for {name}", None, j, decision=False) for j, name in enumerate(names)]


def cost_of(written: ModelStatement, predictions: list[Symbol], norm: str) -> Term:
    """What is minimised, soft constraints aside."""
    if written.objective is not None:
        return -written.objective if written.maximizes else written.objective
    moves = [Term({output: 1.0, target: -1.0}) for output, target in zip(written.columns, predictions, strict=False)]
    if norm == "l1":
        return weighted_sum((1 / written.scale).tolist(), [apply("max", move, -move) for move in moves])
    return weighted_sum((0.5 / written.scale**2).tolist(), [move**2 for move in moves])


def compile_form(model: NumericModel, norm: str, is_single: bool) -> ModelForm:
    """With `is_single`, strict rows survive the rounding of the answer to float32."""
    written, predictions = model.statement, predictions_of(model.statement)
    start = np.full(model.num_columns, np.nan)
    start[list(written.starts)] = list(written.starts.values())
    form = ModelForm(
        parameters=[*written.parameter_symbols, *predictions],  # type: ignore[list-item]
        columns=written.columns,
        lower=model.lower,
        upper=model.upper,
        integer=written.integer,
        start=start,
        atom_sizes={symbol: float(model.units.size[j]) for symbol, j in written.outputs.items()},
        variables={},
        aliases=dict(written.outputs),
    )
    builder, resolver = FormBuilder(form, 4 * SINGLE_ROUNDING) if is_single else FormBuilder(form), Resolver()
    costs = [builder.lift(cost_of(written, predictions, norm))]
    for name in written.soft:
        costs += add_constraint(builder, resolver, written.constraint(name))
    for name in written.constraints:
        constraint = written.constraint(name)
        # A function of parameters that may have no value is joined to flags, which follow the rows.
        guarded = [list(resolver(part).rows()) if _is_guarded(part) else [part] for part in constraint.parts]
        add_constraint(builder, resolver, constraint._replace(parts=[rows[0] for rows in guarded]))
        add_constraint(builder, resolver, Constraint(None, [flag for rows in guarded for flag in rows[1:]], (), None))
    rules = [Origin(name, _closed(builder, resolver(rule, in_rule=True))) for name, rule in written.rules.items()]
    return builder.build(ModelForm, cost=weighted_sum([1.0] * len(costs), costs), rules=rules)


def _is_guarded(part: Formula) -> bool:
    return isinstance(part, Row) and Apply in set(map(type, part.term.coefficients)) and has_decisions(part.term)


def _closed(builder: FormBuilder, formula: Formula) -> Formula:
    if isinstance(formula, AtLeast):
        return AtLeast(formula.count, [_closed(builder, child) for child in formula.children])
    assert isinstance(formula, Row)
    term = builder.lift(formula.term)
    return Row(builder.tightened(term, LOOSE_ACCURACY), "<=") if formula.sense == "<" else Row(term, formula.sense)
