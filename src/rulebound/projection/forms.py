"""A model as a `Form`: its objective as one term, and its constraints as numbered rows."""

import functools
from dataclasses import dataclass, field

import numpy as np

from rulebound.modeling.conditions import Resolver
from rulebound.modeling.declarations import Constraint, Domain
from rulebound.modeling.form import LOOSE_ACCURACY, Form, FormBuilder, Origin, add_constraint, size_of
from rulebound.modeling.formulas import AtLeast, Formula, Row
from rulebound.modeling.hoisting import hoist
from rulebound.modeling.sizes import with_functions
from rulebound.modeling.terms import (
    Atom,
    Symbol,
    Term,
    apply,
    atoms_of,
    has_decisions,
    has_functions,
    is_maximum,
    sum_of,
    weighted_sum,
)
from rulebound.programs.margins import SINGLE_ROUNDING
from rulebound.projection.linear import pieces_of
from rulebound.projection.numeric import NumericModel
from rulebound.projection.statement import ModelStatement


@dataclass(eq=False, repr=False)
class ModelForm(Form):
    """Its first columns are the model's. Its parameters are the model's, and then any predictions.

    Each row of its rules is linear, is not strict, and has no maximum. Its cost is convex only where none of
    the `factors` is negative. It has `written` only the rows that tie its further columns to the model's.
    A part of a constraint may have become several rows: `further` has the parts, and their rows after the first.
    """

    aliases: dict[Atom, int] = field(kw_only=True)
    factors: list[Term] = field(kw_only=True, default_factory=list)
    further: dict[str, tuple[np.ndarray, np.ndarray]] = field(kw_only=True, default_factory=dict)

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
    rows = [row for own in model.curved.values() for row in own]
    rows += [row for formula, _ in written.soft.values() for row in formula.rows()]
    sizes = {symbol: float(model.units.size[j]) for symbol, j in written.outputs.items()}
    form = ModelForm(
        parameters=[*written.parameter_symbols, *predictions],  # type: ignore[list-item]
        columns=written.columns,
        lower=model.lower,
        upper=model.upper,
        integer=written.integer,
        start=start,
        atom_sizes=with_functions(sizes, [written.objective or Term({}), *(row.term for row in rows)]),
        variables={},
        aliases=dict(written.outputs),
    )
    builder = FormBuilder(form, 4 * SINGLE_ROUNDING) if is_single else FormBuilder(form)
    resolver = Resolver()

    def above(part: Term) -> Term:
        column = builder.column("part", Domain(), size_of(part, builder.sizes))
        builder.append(Row(builder.lift(part) - column, "<="), Origin(None, Row(part - column, "<=")))
        return column

    cost, factors = cost_of(written, predictions, norm), list[Term]()
    if written.objective is not None:
        cost, factors = hoist(cost, above)
    costs = [builder.lift(cost)]
    for name in written.soft:
        costs += add_constraint(builder, resolver, written.constraint(name))
    for name in written.constraints:
        _add_hard(builder, resolver, written.constraint(name))
    rules = [Origin(name, _closed(builder, resolver(rule, in_rule=True))) for name, rule in written.rules.items()]
    return builder.build(
        ModelForm,
        cost=sum_of(costs),
        rules=rules,
        factors=factors,
        written=builder.definitions,
    )


def _add_hard(builder: FormBuilder[ModelForm], resolver: Resolver, constraint: Constraint) -> None:
    """Add a row for each part, then the further pieces of any maxima, and then the flags."""
    form, name = builder.form, str(constraint.name)
    # A function of parameters that may have no value is joined to flags, which follow its row.
    guarded = [list(resolver(part).rows()) if _is_guarded(part) else [part] for part in constraint.parts]
    pieces = [_pieces(rows[0]) for rows in guarded]
    add_constraint(builder, resolver, constraint._replace(parts=[own[0] for own in pieces]))
    if owners := [k for k, own in enumerate(pieces) for _ in own[1:]]:
        further = Constraint(f"pieces of {name}", [row for own in pieces for row in own[1:]], (len(owners),), None)
        add_constraint(builder, resolver, further)
        form.further[name] = np.array(owners), form.constraints.pop(str(further.name))
    add_constraint(builder, resolver, Constraint(None, [flag for rows in guarded for flag in rows[1:]], (), None))


def _pieces(part: Formula) -> list[Formula]:
    """A limit on one maximum of linear terms, as a limit on each. A column for it would have no curvature."""
    if not isinstance(part, Row) or part.sense == "==" or not has_functions(part.term):
        return [part]
    maxima = list(filter(is_maximum, atoms_of([part.term])))
    if len(maxima) != 1 or part.term.coefficients.get(maxima[0], 0.0) <= 0:
        return [part]
    pieces = pieces_of(part.term)
    if any(piece.degree != 1 for piece in pieces):
        return [part]
    return [Row(piece, part.sense, part.flipped) for piece in pieces]


def _is_guarded(part: Formula) -> bool:
    return isinstance(part, Row) and has_functions(part.term) and has_decisions(part.term)


def _closed(builder: FormBuilder, formula: Formula) -> Formula:
    if isinstance(formula, AtLeast):
        return AtLeast(formula.count, [_closed(builder, child) for child in formula.children])
    assert isinstance(formula, Row)
    term = builder.lift(formula.term)
    return Row(builder.tightened(term, LOOSE_ACCURACY), "<=") if formula.sense == "<" else Row(term, formula.sense)
