"""A portfolio network: at most 10 of 50 assets, each zero or at least 2%, fully invested, with limited turnover.

The market is simulated: each asset has a noisy signal of its next return.
"""

import argparse

import torch
from torch import nn

import rulebound as rb

ASSETS, MOST_HELD, LEAST_WEIGHT, MOST_TURNOVER = 50, 10, 0.02, 0.4


def make_model():
    model = rb.DisjunctiveModel(ASSETS)
    model.set_bounds(lower=0, upper=1)
    weights, previous = model.outputs, model.parameter("previous", ASSETS)
    model.add(weights.sum() == 1, name="fully invested")
    model.add(rb.at_most(MOST_HELD, weights > 0), name="few assets")
    model.add([(w == 0) | (w >= LEAST_WEIGHT) for w in weights], name="no small holding")
    model.add(abs(weights - previous).sum() <= MOST_TURNOVER, name="turnover")
    return model


class Allocator(nn.Module):
    """Proposes each asset's weight from its signal and its weight so far."""

    def __init__(self):
        super().__init__()
        self.score = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, signals, previous):
        return self.score(torch.stack([signals, 10 * previous], -1)).squeeze(-1).softmax(-1)


def simulate(net, paths, days):
    """Each day's signals, weights before and after trading, and profit; from ten random assets held equally."""
    previous = (torch.rand(paths, ASSETS).argsort() < MOST_HELD) / MOST_HELD
    signals = torch.randn(paths, ASSETS)
    for _ in range(days):
        weights = net(signals, previous, previous=previous)
        returns = 0.01 * (0.3 * signals + torch.randn(paths, ASSETS) + 0.5 * torch.randn(paths, 1))
        yield signals, previous, weights, (weights * returns).sum(-1)
        previous, signals = weights.detach(), 0.8 * signals + 0.6 * torch.randn(paths, ASSETS)


def sharpe_ratio(net, paths, days):
    profits = torch.stack([day[-1] for day in simulate(net, paths, days)])
    return profits.mean() / profits.std()


def train(net, steps):
    optimizer = torch.optim.Adam(net.parameters(), 0.03)
    for _ in range(steps):
        optimizer.zero_grad()
        (-sharpe_ratio(net, paths=16, days=5)).backward()
        optimizer.step()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    torch.manual_seed(0)
    model = make_model()
    net = rb.constrained_model(Allocator(), model)
    print(f"Daily Sharpe ratio before training: {sharpe_ratio(net, 50, 10):.2f}")
    train(net, parser.parse_args().steps)
    print(f"Daily Sharpe ratio after training: {sharpe_ratio(net, 50, 10):.2f}")
    _, previous, weights, _ = list(simulate(net, 100, 3))[-1]
    print(f"Most assets held: {(weights > 0).sum(-1).max()}")
    print(f"Worst breach of a rule: {model.violation(weights, previous=previous).max():.1e}")
