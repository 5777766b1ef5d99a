"""One stage from the subproblems of several nodes. Uncertainties that are 0 or 1 say which of them is in force."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from rulebound.errors import ModelError
from rulebound.modeling.formulas import AtLeast, Formula, Row
from rulebound.modeling.terms import Term, sum_of
from rulebound.multistage.io.documents import located
from rulebound.multistage.io.mathoptformat import Model, new_nonnegative, unused
from rulebound.multistage.model.stage import Stage


class Subproblem(NamedTuple):
    model: Model
    states: dict[str, tuple[str, str]]  # For each state, its incoming and outgoing variables.
    random: list[str]


class Layout(NamedTuple):
    """The names that every stage declares. Those of the uncertainties may differ from the file's."""

    states: list[str]
    random: dict[str, str]
    extra: list[str]  # Further uncertainties: if there are any, the node's number, and then the flags.


def merged_stage(subproblems: Sequence[Subproblem | None], layout: Layout, weight: float, source: str) -> Stage:
    """Each subproblem's cost counts `weight` times. None stands for one in which nothing happens."""
    stage = Stage()
    # For each state and then each variable, the domain that each subproblem gives it, if it has it.
    domains: dict[tuple[bool, str], list[Any]] = {}
    for k, subproblem in enumerate(subproblems):
        if subproblem is not None:
            own = {(True, name): subproblem.states[name][1] for name in layout.states}
            for key, variable in (own | {(False, name): name for name in subproblem.model.decisions}).items():
                domains.setdefault(key, [None] * len(subproblems))[k] = subproblem.model.domains[variable]
    with located(source):
        states = {name: stage.state(name, **_loosest(name, domains[True, name])) for name in layout.states}
        random = {name: stage.uncertainty(own).terms.item() for name, own in layout.random.items()}
        flags = [stage.uncertainty(name).terms.item() for name in layout.extra][1 : 1 + len(subproblems)]
        columns = {(True, name): state.outgoing.terms.item() for name, state in states.items()}
        taken = {*stage.states, *stage.uncertainties}
        for is_state, name in domains:
            if not is_state:
                own_name = unused(name, taken)
                taken.add(own_name)
                columns[False, name] = stage.variable(own_name, **_loosest(name, domains[False, name])).terms.item()

    rows: dict[Any, list[Term]] = {}  # Those with one key, which ends in their sense, become one row.
    labels: dict[Any, tuple[str, str]] = {}
    costs = [Term({})] * len(subproblems)
    for key, column in columns.items():
        for side, sign in (("lower", -1.0), ("upper", 1.0)):
            limits = [(domain or {}).get(side, sign * math.inf) for domain in domains[key]]
            if len({limit for limit, domain in zip(limits, domains[key], strict=True) if domain}) > 1:
                rows[key, side, "<="] = [(column - at) * sign if math.isfinite(at) else Term({}) for at in limits]
    for k, subproblem in enumerate(subproblems):
        if subproblem is None:
            continue
        terms = {name: columns[False, name] for name in subproblem.model.decisions}
        terms |= {name: random[name] for name in subproblem.random}
        for name, (incoming, outgoing) in subproblem.states.items():
            terms |= {incoming: states[name].incoming.terms.item(), outgoing: columns[True, name]}
        costs[k] = subproblem.model.cost(terms) * weight
        for i, (place, name, parts) in enumerate(subproblem.model.constraints(terms, lambda: new_nonnegative(stage))):
            if len(subproblems) == 1:
                _add(stage, parts, place, name)
                continue
            for j, part in enumerate(parts):
                if isinstance(part, Row):
                    rows.setdefault((i, j, part.sense), [Term({})] * len(subproblems))[k] = part.term
                    labels[i, j, part.sense] = place, name
                else:
                    _add(stage, [AtLeast(1, [Row(flags[k], "<="), part])], place, name)
    for key, versions in rows.items():
        _add(stage, [Row(_blend(versions, flags), key[-1])], *labels.get(key, (source, "")))
    with located(source):
        stage.minimize(_blend(costs, flags))
    return stage


def _add(stage: Stage, parts: list[Formula], place: str, name: str) -> None:
    with located(place):
        stage.add(parts, name if name and name not in stage._constraint_names else None)


def _loosest(name: str, domains: list[Any]) -> dict[str, Any]:
    present = [domain for domain in domains if domain]
    if len({bool(domain.get("integer")) for domain in present}) > 1:
        raise ModelError(f'"{name}" is integer in some subproblems of one stage and not in others')
    lower = min(domain.get("lower", -math.inf) for domain in present)
    upper = max(domain.get("upper", math.inf) for domain in present)
    return {"lower": lower, "upper": upper, "integer": bool(present[0].get("integer")), "start": present[0]["start"]}


def _blend(versions: list[Term], flags: list[Term]) -> Term:
    """The term that is `versions[k]` where flag `k` is set. What they all share needs no flag."""
    if len(versions) == 1:
        return versions[0]
    first = versions[0].coefficients
    shared = Term({a: c for a, c in first.items() if all(other.coefficients.get(a) == c for other in versions)})
    if len({version.constant for version in versions}) == 1:
        shared += versions[0].constant
    parts = [flag * (version - shared) for flag, version in zip(flags, versions, strict=True)]
    return sum_of([shared, *parts])
