"""A small set of rows, rules and bounds that cannot hold together, in words."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.formulas import AtLeast, format_formula
from rulebound.modeling.precision import DOUBLE, UNIFORM
from rulebound.modeling.terms import Symbol, Term
from rulebound.modeling.text import shorten
from rulebound.programs.as_table import program_of
from rulebound.programs.conflicts import shrink
from rulebound.programs.program import INFINITE
from rulebound.programs.scaling import row_sizes
from rulebound.programs.sizes import find_sizes
from rulebound.programs.status import INFEASIBLE, has_point
from rulebound.programs.table import AT_MOST, EQUAL, TableBuilder
from rulebound.programs.tree import Node, conjunction
from rulebound.projection.general import ProgramRoute
from rulebound.projection.numeric import NumericModel, compile_model
from rulebound.projection.options import Options
from rulebound.projection.recovery import FIRST_ATTEMPTS
from rulebound.solvers.search.batch import STATUS_BITS
from rulebound.solvers.search.solver import ExactSolver

_TRIAL_NODES, _ALL_WORK = 3000, 4_000_000_000  # The search's limits: in each trial, and over all of them.
_TRIAL_ROWS = 100_000  # Summed over the trials that look for a conflict: about two seconds.
_LEAST_TRIAL_ROWS, _LEAST_CURVED_ROWS = 400, 4000  # What a trial counts for, however small.
_MOST_LISTED, _MOST_LABELS = 8, 50
_NO_DUAL = 1e-7  # Of the largest, and of a variable's size for its distance from a bound.
_MOST_SINGLE = 4  # Rows of one constraint, or bounds on one side; more are named together.
_SMALL = 2000  # Entries. With no more, the simplex method is quick, and its conflict is the smallest.
_refuters: weakref.WeakKeyDictionary[NumericModel, Any] = weakref.WeakKeyDictionary()

_CONSTRAINT, _RULE, _WHOLE, _LOWER, _UPPER = range(5)


class _Item(NamedTuple):
    """A rule, the whole numbers, a constraint's row as written, or the bound in a row of the table."""

    kind: int
    name: str = ""
    place: int = 0


def explain(model: NumericModel, prediction: np.ndarray, features: np.ndarray) -> list[str]:
    """Lines of text, for a sample that has no point."""
    certified = _linear_conflict(model, features)
    conflict = certified or _search(model, prediction, features)
    lines = [
        line for items in _grouped(sorted(conflict, key=lambda item: item.kind)) for line in _describe(model, items)
    ]
    if not certified:  # Every trial has kept them.
        lines += [f"the {kind} cones" for kind in dict.fromkeys(cone.kind for cone in model.statement.cones)]
    if len(lines) > _MOST_LISTED:
        return [*lines[:_MOST_LISTED], f"and {len(lines) - _MOST_LISTED} more"]
    return lines


def _grouped(items: Sequence[_Item]) -> list[list[_Item]]:
    groups: dict[tuple[int, str], list[_Item]] = {}
    for item in items:
        groups.setdefault(item[:2], []).append(item)
    return list(groups.values())


def _bounds(model: NumericModel, rows: Iterable[int]) -> list[_Item]:
    """The bounds are the table's first rows."""
    table = model.table
    return [_Item(_UPPER if table.data[table.start[row]] > 0 else _LOWER, "", int(row)) for row in rows]


def _linear_conflict(model: NumericModel, features: np.ndarray) -> list[_Item]:
    """The rows and bounds of a certificate. It is empty if the linear rows can hold."""
    if model not in _refuters:
        _refuters[model] = _refuter(model, features)
    (refuter, rows, owners), table = _refuters[model], model.table
    if refuter is None:
        return []
    found = None
    if len(table.column) > _SMALL:
        found = refuter.refute(features[None], np.zeros(1))[0]
    found = found or refuter.refute_by_simplex(features)
    if found is None:
        return []
    used = np.flatnonzero(found.rows)
    if len(used) > _MOST_LISTED:  # The limits say more than the balances do.
        used = used[np.argsort(table.sense[rows[used]] == EQUAL, kind="stable")]
    firsts = table.start[list(model.bounds.rows)]
    pressed = np.flatnonzero(found.sides[table.column[firsts]] * table.data[firsts] > 0)
    return [*dict.fromkeys(owners[k] for k in used.tolist()), *_bounds(model, pressed)]


def _refuter(model: NumericModel, features: np.ndarray) -> tuple[Any, np.ndarray, list[_Item]]:
    """A `Refuter` for the constraints' rows that have no maxima, or None; those rows; and the item of each."""
    from rulebound.solvers.refuting import Refuter

    table, builder = model.table, TableBuilder()
    owners = {
        row: _Item(_CONSTRAINT, name, place)
        for name, node in model.constraints.items()
        for row, place in zip(node.rows, model.sources[name], strict=True)
        if table.stop[row] == row + 1
    }
    builder.add(({}, 0.0), AT_MOST)
    for row in owners:
        builder.add(table.linear(row), table.sense[row])
    program, n = program_of(builder.build(), model.num_columns), model.num_columns
    program.lower[:n], program.upper[:n] = model.lower, model.upper
    nominal = np.where(np.abs(features) < INFINITE, features, 1.0)
    instance = program.at(nominal)
    columns = find_sizes(instance)
    units = row_sizes(instance, columns)
    scaled = program.scaled(np.append(columns, np.where(units > 0, units, 1.0)))
    return Refuter(scaled, nominal) if owners else None, np.array(list(owners), np.int64), list(owners.values())


def _trials(model: NumericModel) -> int:
    return _TRIAL_ROWS // max(model.table.num_rows, _LEAST_CURVED_ROWS if model.is_curved else _LEAST_TRIAL_ROWS)


def _search(model: NumericModel, prediction: np.ndarray, features: np.ndarray) -> list[_Item]:
    """Leave out whole statements, and then single rows, for as long as the rest are proved to conflict."""
    items = [_Item(_RULE, name) for name in model.rules]
    for name in model.constraints:
        items += [_Item(_CONSTRAINT, name, k) for k in range(len(model.statement.constraint(name).parts))]
    items += _bounds(model, model.bounds.rows)
    if model.units.integer.any():
        items.append(_Item(_WHOLE))
    trials = _trials(model)
    test = (_curved_test if model.is_curved else _linear_test)(model, prediction, features)
    suspects = _active_items(model, items, prediction, features) if model.curved else []
    if suspects and test(suspects):
        items = suspects
    groups = shrink(_grouped(items), lambda kept: test([item for group in kept for item in group]), trials)
    for k, group in enumerate(groups):
        if len(group) > 1 and k < _MOST_LISTED:
            others = [item for other in groups if other is not group for item in other]
            is_conflict = functools.partial(lambda rest, kept: test(rest + kept), others)
            needed = shrink(group, is_conflict, max(trials // 4, 2), _MOST_SINGLE)
            groups[k] = needed if len(needed) <= _MOST_SINGLE else group
    return [item for group in groups for item in group]


def _active_items(model: NumericModel, items: list[_Item], prediction: np.ndarray, features: np.ndarray) -> list[_Item]:
    """The rows that have duals, and the bounds that are met, where the nonlinear rows are breached least."""
    written, hard, soft = model.statement, {}, {}
    for name in written.constraints:
        parts = written.constraint(name).parts
        if name in model.curved:
            soft[name] = AtLeast(len(parts), parts), np.ones(len(parts))
        else:
            hard[name] = AtLeast(len(parts), parts)
    elastic = dataclasses.replace(written.hard_part(hard), soft=soft, objective=Term({}))
    route, given = ProgramRoute(compile_model(elastic), Options()), (prediction[None], features[None])
    found, table = route.solve(*given, UNIFORM[DOUBLE], False)[0], model.table
    if not has_point(found.statuses[0]):
        return []
    duals = {name: np.abs(route.duals(name, *given, found)).ravel() for name in written.constraints}
    least = _NO_DUAL * max(own.max(initial=0.0) for own in duals.values())

    def is_active(item: _Item) -> bool:
        if item.kind == _CONSTRAINT:
            return duals[item.name][item.place] > least
        j = table.column[table.start[item.place]]
        bound = (model.lower if item.kind == _LOWER else model.upper)[j]
        return abs(found.points[0, j] - bound) <= _NO_DUAL * model.units.size[j]

    return list(filter(is_active, items))


def _linear_test(model: NumericModel, prediction: np.ndarray, features: np.ndarray) -> Callable[[list[_Item]], bool]:
    point = np.append(prediction, np.zeros(model.num_columns - len(prediction)))
    work = _ALL_WORK // max(_trials(model), 1)

    def is_conflict(items: list[_Item]) -> bool:
        units = model.units._replace(integer=model.units.integer & (_Item(_WHOLE) in items))
        rules = conjunction(_node(model, group) for group in _grouped(items))
        try:
            solver = ExactSolver(model.table, rules, units, max_nodes=_TRIAL_NODES, max_work=work)
        except ModelError:  # It is too large for the search, so nothing is proved.
            return False
        found = solver.solve(point[None].copy(), features[None].copy(), FIRST_ATTEMPTS[False], False)
        return bool(found.statuses[0] & STATUS_BITS == INFEASIBLE)

    return is_conflict


def _curved_test(model: NumericModel, prediction: np.ndarray, features: np.ndarray) -> Callable[[list[_Item]], bool]:
    written, table = model.statement, model.table

    def is_conflict(items: list[_Item]) -> bool:
        constraints, lower, upper = {}, np.full(model.num_columns, -np.inf), np.full(model.num_columns, np.inf)
        for group in _grouped(items):
            if group[0].kind == _CONSTRAINT:
                parts = written.constraint(group[0].name).parts
                constraints[group[0].name] = AtLeast(len(group), [parts[item.place] for item in group])
            else:
                columns = table.column[table.start[[item.place for item in group]]]
                kept, given = (lower, model.lower) if group[0].kind == _LOWER else (upper, model.upper)
                kept[columns] = given[columns]
        fewer = compile_model(dataclasses.replace(written.hard_part(constraints), lower=lower, upper=upper))
        found = ProgramRoute(fewer, Options()).solve(prediction[None], features[None], UNIFORM[DOUBLE], False)[0]
        return bool(found.statuses[0] == INFEASIBLE)

    return is_conflict


def _node(model: NumericModel, items: list[_Item]) -> Node:
    """Of items that have one kind and name."""
    (kind, name, _), places = items[0], [item.place for item in items]
    if kind == _CONSTRAINT:
        return Node(np.array(model.constraints[name].rows, np.int64)[np.isin(model.sources[name], places)].tolist())
    if kind == _RULE:
        return model.rules[name]
    return Node() if kind == _WHOLE else Node(places)


def _describe(model: NumericModel, items: list[_Item]) -> list[str]:
    kind, name, _ = items[0]
    if kind == _WHOLE:
        return ["the integer outputs" if model.num_columns == model.num_outputs else "the whole numbers"]
    if kind == _RULE:
        return [f'"{name}": {shorten(model.format(model.rules[name]))}']
    if kind != _CONSTRAINT:
        if len(items) > _MOST_SINGLE:
            return [f"the {'lower' if kind == _LOWER else 'upper'} bounds"]
        return [f"the bound {model.format(Node([item.place]))}" for item in items]
    _, parts, shape, _ = model.statement.constraint(name)
    labels = [str([int(i) for i in np.unravel_index(item.place, shape)]) if len(parts) > 1 else "" for item in items]
    if len(items) > _MOST_SINGLE:
        which = "all" if len(items) == len(parts) else f"{len(items):,}"
        ending = ", ..." if len(labels) > _MOST_LABELS else ""
        return [f'"{name}": {which} of its {len(parts):,} rows, {", ".join(labels[:_MOST_LABELS])}{ending}']

    def own_name(symbol: Symbol) -> str:  # A `LinearConstraint` does not know the outputs' names.
        return model.names[symbol.index] if symbol.owner is None and symbol.degree else symbol.name

    texts = [format_formula(parts[item.place], own_name) for item in items]
    return [f'"{name}"{label}: {shorten(text)}' for label, text in zip(labels, texts, strict=True)]
