"""Reads a problem from StochOptFormat 1, in which SDDP.jl writes its policy graphs.

Stage `t` has the nodes that `t` arcs lead to, and its outcomes are their realizations. Probabilities of arcs that sum
to less than one are a discount, or where nodes differ in that, the chance of moving to a node that costs nothing.
"""

import math
import os
from typing import Any

import numpy as np

from rulebound.errors import ModelError
from rulebound.multistage.io.documents import located, number, read_json
from rulebound.multistage.io.mathoptformat import Model, unused
from rulebound.multistage.model.arguments import SUM_TOLERANCE
from rulebound.multistage.model.samplers import MarkovSampler
from rulebound.multistage.model.stage import Stage
from rulebound.multistage.stochoptformat.merging import Layout, Subproblem, merged_stage

_KIND = "StochOptFormat"
_MAX_NODES = 1_000_000  # Over all stages, counting a node in each that it is in.

Nodes = tuple[str | None, ...]  # One stage's. None is the node at which a path has ended.


def read_problem(path: str | os.PathLike) -> dict[str, Any]:
    """The arguments of `Problem`."""
    document = read_json(path, _KIND)
    with located(f"{path}, at its start", _KIND):
        if document["version"]["major"] != 1:
            raise ModelError(f"only version 1 of {_KIND} is read, not {document['version']['major']!r}")
        initial = {name: number(value) for name, value in document["root"]["state_variables"].items()}
    graph = _Graph(document, str(path))
    used = [dict.fromkeys(None if node is None else graph.subproblem[node] for node in layer) for layer in graph.layers]
    names = dict.fromkeys(name for layer in used for name in layer if name is not None)
    subproblems = {name: _subproblem(document, name, initial, str(path)) for name in names}

    random, taken = {}, set(initial)
    for name in dict.fromkeys(name for subproblem in subproblems.values() for name in subproblem.random):
        random[name] = unused(name, taken)
        taken.add(random[name])
    most = max(map(len, used))
    extra = ["node"] if max(map(len, graph.layers)) > 1 else []
    if most > 1:
        extra += [f"subproblem[{k}]" for k in range(most)]
    layout = Layout(list(initial), random, [unused(name, taken) for name in extra])

    stages, built, outcomes, chances = [], dict[Any, Stage](), [], []
    discount, weights = graph.discounting()
    for t, (layer, kinds, weight) in enumerate(zip(graph.layers, map(list, used), weights, strict=True)):
        if (key := (*kinds, weight)) not in built:
            members = [None if name is None else subproblems[name] for name in kinds]
            built[key] = merged_stage(members, layout, weight, f"{path}, in stage {t}")
        stages.append(built[key])
        vectors, shares = [], []
        for k, node in enumerate(layer):
            kind = None if node is None else graph.subproblem[node]
            marks = [k, *np.eye(most)[kinds.index(kind)]][: len(extra)]
            drawn = [({}, 1.0)] if kind is None else _realizations(document, node, subproblems[kind].random, str(path))
            vectors += [[*(support.get(name, 0.0) for name in random), *marks] for support, _ in drawn]
            shares.append(np.array([chance for _, chance in drawn]))
        outcomes.append(np.array(vectors, float))
        chances.append(shares)
    with located(str(path), _KIND):
        sampler = MarkovSampler(outcomes, graph.transitions(chances))
    return {"stages": stages, "initial_state": initial, "sampler": sampler, "discount": discount, "cycle": graph.cycle}


class _Graph:
    """The nodes of each stage in `layers`, which go on from `cycle` after the last unless that is None."""

    def __init__(self, document: Any, path: str) -> None:
        self._path = path
        self._arcs: dict[Any, dict[Any, float]] = {}  # For each node, the chance of each successor.
        self.subproblem: dict[str, str] = {}  # For each node, its subproblem's name.
        with located(f"{path}, in its nodes", _KIND):
            nodes = dict(document["nodes"].items())
        for name, node in [(None, document["root"]), *nodes.items()]:
            with located(f"{path}, in its root" if name is None else f'{path}, in the node "{name}"', _KIND):
                self._arcs[name] = _arcs(node.get("successors", {}), nodes)
                if name is not None:
                    if node["subproblem"] not in document["subproblems"]:
                        raise ModelError(f"there is no subproblem {node['subproblem']!r}")
                    self.subproblem[name] = node["subproblem"]
        self._first = self._arcs.pop(None)
        if not self._first:
            raise ModelError(f"{path}: the root has no successor, so there is no stage")
        order = {name: k for k, name in enumerate([*nodes, None])}
        seen, size = dict[Nodes, int](), 0
        layer: Nodes = tuple(sorted(self._first, key=order.__getitem__))
        while layer and layer not in seen:
            seen[layer], size = len(seen), size + len(layer)
            if size > _MAX_NODES:
                raise ModelError(f"{path}: laid out in stages, its graph has more than {_MAX_NODES:,} nodes")
            following = {node for row in self._rows(layer)[1] for node in row}
            layer = tuple(sorted(following, key=order.__getitem__))
        self.layers, self.cycle = list(seen), seen.get(layer)

    def _rows(self, layer: Nodes) -> tuple[float, list[dict[Any, float]]]:
        """The layer's discount, its nodes' largest chance of going on, and each node's arcs divided by that."""
        rows: list[dict[Any, float]] = [self._arcs.get(node, {}) for node in layer]
        totals = [sum(row.values()) for row in rows]
        if not (most := max(totals)):
            return 0.0, []
        ended = [{None: 1 - total / most} if total < most * (1 - SUM_TOLERANCE) else {} for total in totals]
        rows = [
            {node: chance / most for node, chance in row.items()} | end for row, end in zip(rows, ended, strict=True)
        ]
        return 1.0 if most > 1 - SUM_TOLERANCE else most, rows

    def discounting(self) -> tuple[float, list[float]]:
        """One discount for all stages, and the factor on each stage's cost that makes up the file's own."""
        factors = [self._rows(layer)[0] for layer in self.layers]
        steady = factors[:-1] if self.cycle is None else factors[self.cycle :]
        if len(set(steady)) == 1:
            discount = steady[0]
        elif self.cycle is None:
            discount = 1.0
        else:
            discount = math.prod(steady) ** (1 / len(steady))
        if self.cycle is not None and discount == 1:
            raise ModelError(
                f"{self._path}: its graph has a cycle whose probabilities all sum to one, so it never ends"
            )
        start = sum(self._first.values())
        ratios = [1.0 if start > 1 - SUM_TOLERANCE else start, *(factor / discount for factor in factors[:-1])]
        return discount, np.cumprod(ratios).tolist()

    def transitions(self, chances: list[list[np.ndarray]]) -> list[np.ndarray]:
        """Between outcomes, from the `chances` of each realization of each node of each layer."""
        start = sum(self._first.values())
        rows, counts, matrices = [{node: chance / start for node, chance in self._first.items()}], [1], []
        for t in [*range(len(self.layers)), *([] if self.cycle is None else [self.cycle])]:
            pairs = list(zip(self.layers[t], chances[t], strict=True))
            matrix = np.array([np.concatenate([row.get(node, 0.0) * own for node, own in pairs]) for row in rows])
            matrix /= matrix.sum(1, keepdims=True)
            matrices.append(matrix if len(rows) == 1 else matrix.repeat(counts, 0))
            rows, counts = self._rows(self.layers[t])[1], list(map(len, chances[t]))
        return matrices


def _arcs(successors: Any, nodes: dict[str, Any]) -> dict[str, float]:
    for name, chance in successors.items():
        if name not in nodes:
            raise ModelError(f'its successor "{name}" is not among the nodes')
        if number(chance) < 0:
            raise ModelError(f'the probability of its successor "{name}" is negative')
    if (total := sum(successors.values())) > 1 + SUM_TOLERANCE:
        raise ModelError(f"the probabilities of its successors sum to {total:.10g}, which is more than one")
    return {name: float(chance) for name, chance in successors.items() if chance > 0}


def _subproblem(document: Any, name: str, initial: dict[str, float], path: str) -> Subproblem:
    source = f'{path}, subproblem "{name}"'
    with located(source, _KIND):
        item = document["subproblems"][name]
        states = {state: (ends["in"], ends["out"]) for state, ends in item["state_variables"].items()}
        if states.keys() != initial.keys():
            raise ModelError(f"its states {sorted(states)} are not the root's, {sorted(initial)}")
        random, model = list(item.get("random_variables", ())), item["subproblem"]
    return Subproblem(Model(model, source, states.values(), random, has_samples=False), states, random)


def _realizations(document: Any, node: Any, names: list[str], path: str) -> list[tuple[dict[str, float], float]]:
    with located(f'{path}, in the node "{node}"', _KIND):
        drawn = []
        for item in document["nodes"][node].get("realizations") or [{"support": {}, "probability": 1.0}]:
            if set(item["support"]) != set(names):
                raise ModelError(f"each realization must give {sorted(names)}, but one gives {sorted(item['support'])}")
            support = {name: number(value) for name, value in item["support"].items()}
            drawn.append((support, number(item["probability"])))
        chances = [chance for _, chance in drawn]
        if min(chances) < 0 or not abs(sum(chances) - 1) <= SUM_TOLERANCE:
            raise ModelError(
                f"the probabilities of its realizations must be shares of one, but sum to {sum(chances):.10g}"
            )
        return drawn
