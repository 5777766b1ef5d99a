"""The demo and its fleet."""

import itertools
import sys

import numpy as np
import pytest
from scipy.optimize import linprog

from rulebound import __main__ as demo
from rulebound.problems import dispatch


def test_optimal_dispatch_matches_enumeration_on_a_small_fleet():
    whole, units = dispatch.load(), np.arange(0, 73, 13)
    fleet = dispatch.Fleet(
        tuple(np.array(whole.names)[units]),
        whole.technology[units],
        whole.power[units],
        whole.cost[units],
        whole.demand,
        "",
    )
    prices, demand = np.array([1.2, 0.8, 1.0, 0.9]), 0.55 * fleet.power[:, -1].sum()
    costs = []
    for on in itertools.product([0, 1], repeat=len(units)):
        rows = np.vstack([np.kron(np.eye(len(units)), np.ones(4)), fleet.power.ravel()])
        result = linprog((fleet.cost * prices[fleet.technology, None]).ravel(), A_eq=rows, b_eq=[*on, demand])
        costs.append(result.fun if result.success else np.inf)
    best = fleet.optimal(demand, prices)
    assert fleet.total_cost(best, prices) == pytest.approx(min(costs), rel=1e-4)
    assert fleet.model().violation(best, demand=demand) < 1e-5


def test_only_projected_outputs_obey_the_rules(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["rulebound", "--samples", "30", "--steps", "30"])
    demo.main()
    shares = {line[:26].strip(): line.split()[-3] for line in capsys.readouterr().out.splitlines() if "%" in line}
    assert shares == {
        "plain network": "0.0%",
        "penalty loss": "0.0%",
        "projected after training": "100.0%",
        "trained through the layer": "100.0%",
    }


def test_the_nuclear_unit_runs_however_dear_its_fuel(monkeypatch):
    unique = np.unique  # NumPy 2.0.0 gives the inverse an extra axis.
    monkeypatch.setattr(np, "unique", lambda rows, **options: (None, unique(rows, **options)[1].reshape(-1, 1)))
    fleet = dispatch.load()
    (unit,) = map(fleet.names.index, fleet.must_run)
    best = fleet.optimal(3000.0, np.array([1, 1, 100, 1]))
    monkeypatch.undo()
    assert best[unit] >= fleet.power[unit, 0] > 0 and fleet.model().violation(best, demand=3000.0) < 1e-5
    best[unit] = 0
    assert fleet.model().violation(best, demand=best.sum()) == pytest.approx(fleet.power[unit, 0])
