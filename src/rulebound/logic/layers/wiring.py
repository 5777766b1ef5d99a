"""Random wiring, under torch's seed."""

import math

import torch
from torch import Tensor

# What a distance between two inputs costs, in earlier uses of it.
_SAME_FEATURE = 2.0**20
_OPPOSITE = 0.75  # Opposite places give each pair twice, so they come last.
_JITTER = 1 / 8  # Breaks ties at random.


def shuffled(count: int, inputs: int) -> Tensor:
    """`count` input numbers in random order, in which none comes again before all have come."""
    if count <= inputs:
        return torch.randperm(inputs)[:count]
    return torch.rand(-(-count // inputs), inputs, dtype=torch.float64).argsort(1).flatten()[:count]


def _round_offsets(rounds: int, gates: int, features: int, inputs: int) -> Tensor:
    """`[rounds, inputs]` places on a circle of features, at the distances from each other that are least used."""
    places, offsets = torch.arange(features), torch.zeros(rounds, inputs, dtype=torch.int64)
    uses = torch.zeros(features)  # Of each distance.
    uses[0] = _SAME_FEATURE
    if features % 2 == 0:
        uses[features // 2] = _OPPOSITE
    for row in offsets:
        for pin in range(1, inputs):
            distances = (places - row[:pin, None]) % features
            costs = uses[distances].sum(0, dtype=torch.float64) + _JITTER * torch.rand(features)
            if gates < features:  # The only round is a short one, and must still reach every feature.
                last, left = int(row[pin - 1]), inputs - pin
                costs[: max(last + 1, features - left * gates)] = torch.inf
                costs[min(last + gates, features - left) + 1 :] = torch.inf
            row[pin] = costs.argmin() if features > pin else pin % features
            uses[distances[:, row[pin]]] += 1
            uses[-distances[:, row[pin]]] += 1
    return offsets


def _gates_per_order(features: int, inputs: int) -> int:
    """How many gates use up the pairs of features. For wide gates it is whole rounds, and at least one."""
    pairs = math.comb(features, 2)
    if inputs == 2:
        return max(pairs, 1)
    return max(pairs // math.comb(inputs, 2) // features, 1) * features


def random_wiring(gates: int, features: int, inputs: int) -> Tensor:
    """`[gates, inputs]` wires that use the features evenly, also as first inputs, which residual gates pass on.

    No gate reads a feature twice, if there are enough. Two-input gates repeat no pair while another is unused, and
    wider ones seldom do. The features stand on a circle in random order. In each round, a gate starts from each, and
    reads those at the round's distances from it. Once the distances are used up, the order is drawn again.
    """
    if gates * inputs <= features:
        return shuffled(gates * inputs, features).view(inputs, gates).T.contiguous()
    device = torch.get_default_device()
    with torch.device("cpu"):
        period = _gates_per_order(features, inputs)
        offsets = _round_offsets(-(-min(gates, period) // features), gates, features, inputs)
        gate = torch.arange(gates)
        orders = shuffled(-(-gates // period) * features, features).view(-1, features)
        places = ((gate % period)[:, None] + offsets[gate % period // features]) % features
        return orders[(gate // period)[:, None], places][torch.randperm(gates)].to(device)


def random_candidates(wiring: Tensor, features: int, count: int) -> Tensor:
    """`[gates, inputs, count]` wires to choose from. The first is that of `wiring`."""
    others = shuffled(wiring.numel() * (count - 1), features).view(*wiring.shape, count - 1)
    return torch.cat([wiring.unsqueeze(-1), others], -1)
