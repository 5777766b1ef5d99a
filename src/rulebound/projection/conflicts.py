"""A small set of rows, rules and bounds that cannot hold together, in words."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.formulas import AtLeast, format_formula
from rulebound.modeling.precision import DOUBLE, UNIFORM
from rulebound.modeling.text import shorten
from rulebound.programs.conflicts import shrink
from rulebound.programs.program import INFINITE, Instance
from rulebound.programs.status import INFEASIBLE, OPTIMAL
from rulebound.programs.table import EQUAL
from rulebound.programs.tree import Node, conjunction
from rulebound.projection.general import ProgramRoute
from rulebound.projection.numeric import NumericModel, compile_model
from rulebound.projection.options import Options
from rulebound.projection.recovery import FIRST_ATTEMPTS
from rulebound.solvers.search.batch import STATUS_BITS
from rulebound.solvers.search.solver import ExactSolver

_TRIAL_NODES, _ALL_WORK = 3000, 4_000_000_000
_TRIAL_ROWS = 100_000  # Summed over the trials that look for a conflict: about two seconds.
_LEAST_TRIAL_ROWS, _LEAST_CURVED_ROWS = 400, 4000  # What a trial counts for, however small.
_MOST_LISTED = 8
_MOST_SINGLE = 4  # Rows of one constraint, or bounds on one side; more are named together.
_BREACH, _NO_WEIGHT = 1e-6, 1e-9  # In rows whose largest term is one.

_CONSTRAINT, _RULE, _WHOLE, _LOWER, _UPPER = range(5)


class _Item(NamedTuple):
    """A rule, the whole numbers, a constraint's row as written, or the bound in a row of the table."""

    kind: int
    name: str = ""
    place: int = 0


def explain(model: NumericModel, prediction: np.ndarray, features: np.ndarray) -> list[str]:
    """Lines of text, for a sample that has no point."""
    conflict = _linear_conflict(model, features) or _search(model, prediction, features)
    lines = [
        line for items in _grouped(sorted(conflict, key=lambda item: item.kind)) for line in _describe(model, items)
    ]
    return lines[:_MOST_LISTED] + [f"and {len(lines) - _MOST_LISTED} more"] * (len(lines) > _MOST_LISTED)


def _grouped(items: Sequence[_Item]) -> list[list[_Item]]:
    groups: dict[tuple[int, str], list[_Item]] = {}
    for item in items:
        groups.setdefault(item[:2], []).append(item)
    return list(groups.values())


def _bounds(model: NumericModel) -> list[_Item]:
    table = model.table
    return [_Item(_UPPER if table.data[table.start[row]] > 0 else _LOWER, "", row) for row in model.bounds.rows]


def _linear_conflict(model: NumericModel, features: np.ndarray) -> list[_Item]:
    """From one linear program, which makes the worst breach least. At a vertex, the rows that have duals are a
    conflict from which none can be left out. It is empty if the linear rows can hold."""
    from rulebound.solvers.libraries.highs import Highs

    table, n, sizes = model.table, model.num_columns, model.units.size
    owners = {
        row: _Item(_CONSTRAINT, name, place)
        for name, node in model.constraints.items()
        for row, place in zip(node.rows, model.sources[name], strict=True)
    }
    data, rows = table.at(features), np.array(list(owners), np.int64)
    rows = rows[(table.stop[rows] == rows + 1) & (data[len(table.column) + rows] < INFINITE)]
    places = np.full(table.num_rows, -1)
    places[rows] = np.arange(len(rows))
    owner = places.repeat(np.diff(table.start))
    columns, owner, entries = table.column[owner >= 0], owner[owner >= 0], data[: len(owner)][owner >= 0]
    entries, units = entries * sizes[columns], np.zeros(len(rows))
    np.maximum.at(units, owner, np.abs(entries))
    units[units == 0] = 1.0
    entries, sides, is_equal = (
        entries / units[owner],
        data[len(table.column) + rows] / units,
        table.sense[rows] == EQUAL,
    )

    for gives_way in (~is_equal, np.ones(len(rows), bool)):  # A limit is likelier to be at fault than a balance.
        if not gives_way.any():
            continue
        doubled = np.flatnonzero(is_equal & gives_way)  # These get a second row, from below.
        copies = np.flatnonzero(np.isin(owner, doubled))
        loose = np.append(np.flatnonzero(gives_way), len(rows) + np.arange(len(doubled)))
        all_rows = np.concatenate([owner, len(rows) + doubled.searchsorted(owner[copies]), loose])
        order, upper = np.argsort(all_rows, kind="stable"), np.append(sides, -sides[doubled])
        lower = np.append(np.where(gives_way, -np.inf, sides), np.full(len(doubled), -np.inf))
        instance = Instance(
            rows=all_rows[order],
            columns=np.concatenate([columns, columns[copies], np.full(len(loose), n)]).astype(np.int64)[order],
            entries=np.concatenate([entries, -entries[copies], -np.ones(len(loose))])[order],
            lower=np.concatenate([model.lower / sizes, [0.0], lower]),
            upper=np.concatenate([model.upper / sizes, [np.inf], upper]),
            cost=np.append(np.zeros(n), 1.0),
        )
        found = Highs().solve(instance)
        if found.status == OPTIMAL:
            break
    else:
        return []
    if found.x[n] <= _BREACH:
        return []
    duals = found.duals / np.abs(found.duals).max()
    forces = np.bincount(instance.columns, instance.entries * duals[instance.rows], n + 1)
    used = np.append(rows, rows[doubled])[np.abs(duals) > _NO_WEIGHT]
    pressed = [
        item
        for item in _bounds(model)
        if forces[table.column[table.start[item.place]]] * table.data[table.start[item.place]] > _NO_WEIGHT
    ]
    used = used[np.lexsort((used, table.sense[used] == EQUAL))] if len(used) > _MOST_LISTED else np.sort(used)
    return [*dict.fromkeys(map(owners.__getitem__, used.tolist())), *pressed]


def _trials(model: NumericModel) -> int:
    return _TRIAL_ROWS // max(model.table.num_rows, _LEAST_CURVED_ROWS if model.is_curved else _LEAST_TRIAL_ROWS)


def _search(model: NumericModel, prediction: np.ndarray, features: np.ndarray) -> list[_Item]:
    """Leave out whole statements, and then single rows, for as long as the rest are proved to conflict."""
    items = [_Item(_RULE, name) for name in model.rules]
    for name in model.constraints:
        items += [_Item(_CONSTRAINT, name, k) for k in range(len(model.statement.constraint(name).parts))]
    items += _bounds(model) + [_Item(_WHOLE)] * bool(model.units.integer.any())
    trials = _trials(model)
    test = (_curved_test if model.is_curved else _linear_test)(model, prediction, features)
    groups = shrink(_grouped(items), lambda kept: test([item for group in kept for item in group]), trials)
    for k, group in enumerate(groups):
        if len(group) > 1 and k < _MOST_LISTED:
            others = [item for other in groups if other is not group for item in other]
            is_conflict = functools.partial(lambda rest, kept: test(rest + kept), others)
            needed = shrink(group, is_conflict, max(trials // 4, 2), _MOST_SINGLE)
            groups[k] = needed if len(needed) <= _MOST_SINGLE else group
    return [item for group in groups for item in group]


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
    return model.rules[name] if kind == _RULE else Node() if kind == _WHOLE else Node(places)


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
        return [f'"{name}": {which} of its {len(parts):,} rows, {shorten(", ".join(labels), 60)}']
    is_curved = name in model.curved
    texts = [format_formula(parts[item.place]) if is_curved else model.format(_node(model, [item])) for item in items]
    return [f'"{name}"{label}: {shorten(text)}' for label, text in zip(labels, texts, strict=True)]
