"""Wrote `whole.pt` with the release 923b8a8: layers, a network and a model, each with its answers."""

import sys

import torch

import rulebound as rb

model = rb.DisjunctiveModel(["a", "b", "c"], scale=[1, 2, 1])
model.set_bounds(0, [1, 2, 1])
y, p, w = model.outputs, model.parameter("p"), model.parameter("w", 2)
model.add([y.sum() == 0.5 + rb.norm(w) * rb.tanh(p) ** 2, abs(y - 0.3).sum() <= 1.5], name="balance")
model.add((y["a"] == 0) | (w[0] * y["a"] + y["b"] / 3 >= 0.2 * rb.maximum(w)), name="on")
model.add(rb.implies(p / 10 > 0.05, y["c"] < 0.4 + rb.log(p) / 9), name="switch")
whole = rb.DisjunctiveModel(3, integer=[0])
whole.add_linear_constraint([1, 1, 1], "<=", 1.5)
whole.add(rb.at_most(1, whole.outputs > 0.2))

torch.manual_seed(0)
x = torch.randn(6, 3, dtype=torch.float64)
given = {"p": torch.linspace(-1, 1.5, 6, dtype=torch.float64), "w": torch.rand(6, 2, dtype=torch.float64)}
modules = {
    "exact": (rb.DisjunctiveProjectionLayer(model, on_failure="nan"), given),
    "hull": (rb.DisjunctiveProjectionLayer(model, formulation="partial_dnf", num_dnf_rules=1), given),
    "network": (rb.constrained_model(torch.nn.Linear(3, 3).double(), whole, norm="l1"), {}),
}
answers = {name: module(x, **keywords).detach() for name, (module, keywords) in modules.items()}
choices = modules["exact"][0].project(x, **given).choices
torch.save({"x": x, "modules": modules, "answers": answers, "choices": choices, "model": model}, sys.argv[1])
