"""Train one small network through each formulation, and compare error and obedience on new inputs."""

import argparse

import torch
from torch import nn

import rulebound as rb

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1000)
steps = parser.parse_args().steps


def rules(model):
    model.set_bounds(lower=0, upper=1)
    y = model.outputs
    model.add(y.sum() >= 0.8)
    model.add((y[0] <= 0.2) | ((y[0] >= 0.4) & (y[0] <= 0.6)) | (y[0] >= 0.8), name="x_rule")
    model.add((y[1] <= 0.2) | ((y[1] >= 0.35) & (y[1] <= 0.55)) | (y[1] >= 0.7), name="y_rule")


model = rb.DisjunctiveModel(2)
rules(model)
torch.manual_seed(0)
x = torch.randn(1256, 3)
target = rb.project(model, torch.sigmoid(x @ torch.randn(3, 2))).y
(x_train, x_test), (y_train, y_test) = x.split([256, 1000]), target.split([256, 1000])

for options in (
    {"formulation": "cnf", "ycopy_regularization": 1e-4, "gamma_regularization": 1e-4},
    {"formulation": "partial_dnf", "num_dnf_rules": 1, "rule_ordering": ["x_rule", "y_rule"]},
    {"formulation": "dnf"},
    {"formulation": "exact"},
):
    torch.manual_seed(1)
    backbone = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 2))
    net = rb.constrained_model(backbone, example_input=x[0], rules=rules, **options)
    optimizer = torch.optim.Adam(net.parameters(), 1e-2)
    for _ in range(steps):
        optimizer.zero_grad()
        nn.functional.mse_loss(net(x_train), y_train).backward()
        optimizer.step()
    with torch.no_grad():
        out = net(x_test)
    broken = (model.violation(out) > 1e-6).float().mean()
    print(f"{options['formulation']:12} mean error {(out - y_test).abs().mean():.4f}, {broken:4.0%} break a rule")
