"""Decision-focused learning: predict road costs so that the shortest path is good, rather than the costs accurate.

The data follow Elmachtoub and Grigas, "Smart Predict, then Optimize" (2022): each road of a 5 x 5 grid has a cost that
is a noisy polynomial in five features. Both predictors are linear, so neither can be right about every road.
"""

import argparse

import numpy as np
import torch
from torch import nn

import rulebound as rb

SIDE, FEATURES, DEGREE = 5, 5, 6
NODES = np.arange(SIDE * SIDE).reshape(SIDE, SIDE)
TAILS = np.r_[NODES[:, :-1].ravel(), NODES[:-1].ravel()]  # Roads lead east or south.
HEADS = np.r_[NODES[:, 1:].ravel(), NODES[1:].ravel()]


def make_layer():
    """All paths have as many roads, so the path nearest to `-costs` is the cheapest."""
    model, at = rb.DisjunctiveModel(len(TAILS), integer=True), np.eye(NODES.size)
    model.set_bounds(0, 1)
    model.add((at[TAILS] - at[HEADS]).T @ model.outputs == at[0] - at[-1], name="flow")
    return rb.DisjunctiveProjectionLayer(model, leak=1.0)  # A path's true derivative is zero.


def draw(mixture, count):
    features = torch.randn(count, FEATURES)
    costs = (features @ mixture / FEATURES**0.5 + 3) ** DEGREE / 3.5**DEGREE + 0.1
    return features, costs * (0.5 + torch.rand_like(costs))


def least_squares(features, costs):
    weights = torch.linalg.lstsq(nn.functional.pad(features, (0, 1), value=1.0), costs).solution
    return lambda features: features @ weights[:-1] + weights[-1]


def through_the_layer(layer, features, costs, steps):
    """With noise before the layer, the gradient is that of a Fenchel-Young loss (Berthet and others, 2020)."""
    predictor, best = nn.Linear(FEATURES, len(TAILS)), layer(-costs)
    optimizer = torch.optim.Adam(predictor.parameters(), 0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        paths = layer(torch.randn_like(costs) - predictor(features))
        nn.functional.mse_loss(paths, best).backward()
        optimizer.step()
        schedule.step()
    return predictor


@torch.no_grad()
def regret(layer, predictor, features, costs):
    """How much dearer the chosen paths are than the best ones, in percent."""
    return 100 * float((layer(-predictor(features)) * costs).sum() / (layer(-costs) * costs).sum() - 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--steps", type=int, default=150)
    arguments, layer = parser.parse_args(), make_layer()
    for seed in range(arguments.seeds):
        torch.manual_seed(seed)
        mixture = torch.rand(FEATURES, len(TAILS)).round()
        training, test = draw(mixture, 500), draw(mixture, 2000)
        plain = regret(layer, least_squares(*training), *test)
        focused = regret(layer, through_the_layer(layer, *training, arguments.steps), *test)
        print(f"seed {seed}: regret {plain:.1f}% by least squares, {focused:.1f}% through the layer")
