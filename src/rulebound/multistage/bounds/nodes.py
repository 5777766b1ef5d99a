"""Finds the nodes of a graph that observed outcomes stand for."""

from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import kernel
from rulebound.multistage.model.graph import Graph, Layer

SAME = 1e-6  # Outcomes this close, relative to the stage's largest, are one. It allows for float32.


class Match(NamedTuple):
    nodes: np.ndarray  # [B], the nearest.
    distance: np.ndarray  # [B]
    tied: np.ndarray  # [B], whether a node with another future is as near.


Step = tuple[int, np.ndarray, Match]  # A stage's layer, the forks before it, and its nodes.


@kernel
def _match(
    outcomes: np.ndarray,
    starts: np.ndarray,
    branches: np.ndarray,
    leads_to: np.ndarray,
    forks: np.ndarray,
    seen: np.ndarray,
    match: Match,
) -> None:
    for b in range(len(forks)):
        first, last = (starts[forks[b]], starts[forks[b] + 1]) if forks[b] >= 0 else (starts[0], starts[-1])
        for place in range(first, last):
            node, distance = branches[place], 0.0
            for j in range(seen.shape[1]):
                distance = max(distance, abs(seen[b, j] - outcomes[node, j]))
            if distance < match.distance[b]:
                match.nodes[b], match.distance[b], match.tied[b] = node, distance, False
            elif distance == match.distance[b] and leads_to[node] != leads_to[match.nodes[b]]:
                match.tied[b] = True


def nearest(layer: Layer, forks: np.ndarray, seen: np.ndarray) -> Match:
    """For outcomes `seen` `[B, W]`, the nearest branches of `forks`. A fork of −1 stands for all of them."""
    sizes = np.abs(layer.outcomes).max(0)
    sizes[sizes == 0] = 1.0
    match = Match(np.zeros(len(forks), np.int64), np.full(len(forks), np.inf), np.zeros(len(forks), bool))
    starts, branches = layer.chances.indptr.astype(np.int64), layer.chances.indices.astype(np.int64)
    outcomes, seen = np.ascontiguousarray(layer.outcomes / sizes), np.ascontiguousarray(seen / sizes)
    _match(outcomes, starts, branches, layer.leads_to, forks, seen, match)
    return match


def trace(graph: Graph, scenarios: np.ndarray) -> list[Step]:
    """One step for each stage of `scenarios` `[B, T, W]`. After a tie, any node may come."""
    steps, place, forks = [], 0, np.zeros(len(scenarios), np.int64)
    unsure = np.zeros(len(scenarios), bool)
    for seen in scenarios.transpose(1, 0, 2):
        layer = graph.layers[place]
        match = nearest(layer, np.where(unsure, -1, forks), seen)
        steps.append((place, forks, match))
        unsure = unsure | match.tied
        place, forks = graph.after(place) or 0, layer.leads_to[match.nodes]
    return steps
