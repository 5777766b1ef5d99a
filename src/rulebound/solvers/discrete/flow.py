"""Minimum-cost circulation by successive shortest paths (Ahuja, Magnanti and Orlin, chapter 9).

Node 0 is the ground. It takes up any imbalance, so a search ends there, and never passes through its many arcs.
"""

from dataclasses import dataclass

import numpy as np

from rulebound._runtime.jit import kernel, step

_PASSES = 60  # Of Bellman and Ford's method, which only gives a start.
_ROUND_OFF = 1e-15  # Of the first imbalances, taken together.


@dataclass
class Network:
    """Arc a has the half 2a from its tail to its head, and 2a + 1 back. A half's reduced cost is its cost, plus the
    potential where it starts, less that where it ends."""

    first_half: np.ndarray  # Node v has the outgoing halves half[first_half[v]:first_half[v + 1]].
    half: np.ndarray
    end: np.ndarray  # The node that each half leads to.
    cost: np.ndarray
    room: np.ndarray
    potential: np.ndarray
    excess: np.ndarray
    distance: np.ndarray  # Infinite between searches.
    via: np.ndarray
    reached: np.ndarray
    heap_key: np.ndarray
    heap_node: np.ndarray
    heap_size: int = 0
    zero: float = 0.0


def new_network(tails: np.ndarray, heads: np.ndarray, size: int) -> Network:
    starts, ends = np.column_stack([tails, heads]).ravel(), np.column_stack([heads, tails]).ravel()
    half = np.argsort(starts, kind="stable")
    return Network(
        first_half=np.searchsorted(starts[half], np.arange(size + 1)).astype(np.int32),
        half=half.astype(np.int32),
        end=ends.astype(np.int32),
        cost=np.zeros(len(half)),
        room=np.zeros(len(half)),
        potential=np.zeros(size),
        excess=np.zeros(size),
        distance=np.full(size, np.inf),
        via=np.zeros(size, np.int32),
        reached=np.zeros(size, np.int32),
        heap_key=np.zeros(len(half) + 2),
        heap_node=np.zeros(len(half) + 2, np.int32),
    )


@step(forceinline=True)
def _push(network: Network, key: float, node: int) -> None:
    network.heap_size += 1
    place = network.heap_size
    while place > 1 and network.heap_key[place >> 1] > key:
        network.heap_key[place], network.heap_node[place] = network.heap_key[place >> 1], network.heap_node[place >> 1]
        place >>= 1
    network.heap_key[place], network.heap_node[place] = key, node


@step(forceinline=True)
def _pop(network: Network) -> None:
    key, node, place = network.heap_key[network.heap_size], network.heap_node[network.heap_size], 1
    network.heap_size -= 1
    while 2 * place <= network.heap_size:
        child = 2 * place
        if child < network.heap_size and network.heap_key[child + 1] < network.heap_key[child]:
            child += 1
        if network.heap_key[child] >= key:
            break
        network.heap_key[place], network.heap_node[place] = network.heap_key[child], network.heap_node[child]
        place = child
    network.heap_key[place], network.heap_node[place] = key, node


@step
def _start_potentials(network: Network, lower: np.ndarray, upper: np.ndarray) -> None:
    """Potentials under which arcs rest on their lower bounds, if such are found soon; else zeros."""
    potential = network.potential
    for _ in range(_PASSES):
        is_settled = True
        for arc in range(len(lower)):
            tail, head = network.end[2 * arc + 1], network.end[2 * arc]
            if tail and head and lower[arc] < upper[arc] and potential[tail] + network.cost[2 * arc] < potential[head]:
                potential[head], is_settled = potential[tail] + network.cost[2 * arc], False
        if is_settled:
            return
    for node in range(len(potential)):
        potential[node] = 0.0


@step
def _rest_arcs(network: Network, lower: np.ndarray, upper: np.ndarray) -> None:
    """Put each arc on the bound that its reduced cost asks for."""
    for arc in range(len(lower)):
        tail, head = network.end[2 * arc + 1], network.end[2 * arc]
        reduced = network.potential[tail] + network.cost[2 * arc] - network.potential[head]
        flow = upper[arc] if reduced < 0 else lower[arc] if reduced > 0 else min(max(0.0, lower[arc]), upper[arc])
        network.room[2 * arc], network.room[2 * arc + 1] = upper[arc] - flow, flow - lower[arc]
        network.excess[tail] -= flow
        network.excess[head] += flow


@step
def _search(network: Network, source: int, back: int) -> int:
    """Dijkstra's method, from a node with too much flow to the nearest with too little, or `back` the other way.

    Returns that node, or −1, and moves the potentials so that the path to it is free.
    """
    distance, potential, sign = network.distance, network.potential, 1.0 - 2.0 * back
    network.heap_size, network.reached[0], distance[source] = 0, source, 0.0
    count, sink, shortest = 1, -1, np.inf
    _push(network, 0.0, source)
    while network.heap_size and network.heap_key[1] < shortest:
        here, node = network.heap_key[1], network.heap_node[1]
        _pop(network)
        if here > distance[node]:
            continue
        for k in range(network.first_half[node], network.first_half[node + 1]):
            half = network.half[k] ^ back
            if network.room[half] > network.zero:
                other = network.end[network.half[k]]
                length = here + max(network.cost[half] + sign * (potential[node] - potential[other]), 0.0)
                if length < min(distance[other], shortest):
                    if distance[other] == np.inf:
                        network.reached[count] = other
                        count += 1
                    distance[other], network.via[other] = length, half
                    if other == 0 or sign * network.excess[other] < -network.zero:
                        sink, shortest = other, length
                    else:
                        _push(network, length, other)
    for k in range(count):
        node = network.reached[k]
        if sink >= 0:
            potential[node] -= sign * max(shortest - distance[node], 0.0)
        distance[node] = np.inf
    return sink


@step
def _augment(network: Network, source: int, sink: int, back: int) -> None:
    sign, node = 1.0 - 2.0 * back, sink
    amount = min(sign * network.excess[source], -sign * network.excess[sink] if sink else np.inf)
    while node != source:
        amount = min(amount, network.room[network.via[node]])
        node = network.end[network.via[node] ^ 1 ^ back]
    node = sink
    while node != source:
        network.room[network.via[node]] -= amount
        network.room[network.via[node] ^ 1] += amount
        node = network.end[network.via[node] ^ 1 ^ back]
    network.excess[source] -= sign * amount
    network.excess[sink] += sign * amount


@step
def _circulate(network: Network, cost: np.ndarray, lower: np.ndarray, upper: np.ndarray, most_searches: int) -> bool:
    for node in range(len(network.excess)):
        network.potential[node] = network.excess[node] = 0.0
    for arc in range(len(cost)):
        network.cost[2 * arc], network.cost[2 * arc + 1] = cost[arc], -cost[arc]
        if lower[arc] > upper[arc]:
            return False
    _start_potentials(network, lower, upper)
    _rest_arcs(network, lower, upper)
    network.zero = 0.0
    for node in range(1, len(network.excess)):
        network.zero += _ROUND_OFF * abs(network.excess[node])
    for back in range(2):
        for source in range(1, len(network.excess)):
            while (1.0 - 2.0 * back) * network.excess[source] > network.zero:
                sink = _search(network, source, back)
                most_searches -= 1
                if sink < 0 or most_searches < 0:
                    return False
                _augment(network, source, sink, back)
    return True


@kernel(_nrt=False)
def circulate_batch(
    network: Network,
    costs: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    flows: np.ndarray,
    potentials: np.ndarray,
    is_solved: np.ndarray,
) -> None:
    """Fill in the last three for each sample. The arcs' bounds must be finite."""
    for b in range(len(costs)):
        is_solved[b] = _circulate(network, costs[b], lower[b], upper[b], 10 * len(network.half))
        for arc in range(flows.shape[1]):
            flows[b, arc] = lower[b, arc] + network.room[2 * arc + 1]
        for node in range(potentials.shape[1]):
            potentials[b, node] = network.potential[node]
