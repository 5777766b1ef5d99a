"""Inventory control under seasonal, persistent demand, with or without a set-up cost for each order.

The case is that of DecisionRules.jl. An order is placed before its period's demand is known, so stage `t` reveals the
demand of period `t − 1`, charges for what that left in stock or in backlog, and then orders for period `t`.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rulebound import ModelError
from rulebound import multistage as ms

PERIODS = 12
INITIAL_STOCK = 30.0
MAX_ORDER = 350.0
UNIT_COST, SET_UP_COST, HOLDING_COST, BACKLOG_COST = 2.0, 500.0, 1.0, 25.0

# The range of demand in each season.
_LOW = np.array([18, 23, 34, 49, 70, 86, 75, 57, 40, 30, 22, 17], float)
_HIGH = np.array([44, 55, 81, 112, 153, 185, 164, 122, 88, 65, 49, 40], float)


def load(integer: bool = False, **options: Any) -> ms.Problem:
    """Twelve periods in 13 stages. With `integer`, each order also costs 500. `options` go to `ms.Problem`.

    The state "position" is the stock once the order has arrived, the uncertainty "demand" is the previous period's
    (0 at first), and the decision is "order", which is 0 in the last stage.
    """
    first, middle = _stage(integer, settles=False, orders=True), _stage(integer, settles=True, orders=True)
    stages = [first, *[middle] * (PERIODS - 1), _stage(integer, settles=True, orders=False)]
    return ms.Problem(stages, [INITIAL_STOCK], sample_demand, **options)


def sample_demand(count: int, generator: np.random.Generator) -> np.ndarray:
    """Scenarios `[count, 13, 1]`. Each has a hidden phase of the seasons, a regime that rarely changes, and a shock."""
    demand, shock = np.zeros((count, PERIODS + 1, 1)), np.zeros(count)
    phase, regime = generator.integers(PERIODS, size=count), generator.integers(-1, 2, count)
    for t in range(PERIODS):
        low, high = _LOW[(t + phase) % PERIODS], _HIGH[(t + phase) % PERIODS]
        regime = np.where(generator.random(count) < 0.04, generator.integers(-1, 2, count), regime)
        shock = 0.92 * shock + 0.35 * generator.standard_normal(count)
        level = 0.85 * regime + 0.42 * shock + 0.12 * generator.standard_normal(count)
        demand[:, t + 1, 0] = np.clip((low + high + (high - low) * level) / 2, 5, high + 0.55 * (high - low) / 2)
    return demand


def _stage(integer: bool, *, settles: bool, orders: bool) -> ms.Stage:
    stage = ms.Stage()
    position, demand = stage.state("position", target=orders), stage.uncertainty("demand")
    order = stage.variable("order", lower=0, upper=MAX_ORDER if orders else 0)
    stock, cost = position.incoming - demand, UNIT_COST * order
    stage.add(position.outgoing == stock + order, name="balance")
    if settles:
        held, backlog = stage.variable("held", lower=0), stage.variable("backlog", lower=0)
        stage.add(held - backlog == stock, name="stock")
        cost += HOLDING_COST * held + BACKLOG_COST * backlog
    if integer and orders:
        set_up = stage.variable("set_up", lower=0, upper=1, integer=True)
        stage.add(order <= MAX_ORDER * set_up, name="set-up")
        cost += SET_UP_COST * set_up
    stage.minimize(cost)
    return stage


class InventoryPolicy(ms.TargetPolicy):
    """A `TargetPolicy` that remembers past demand, and aims only at positions that an order can reach."""

    def __init__(self, problem: ms.Problem, memory: str | None = "lstm", **options: Any) -> None:
        if problem.state_names != ["position"] or list(problem.uncertainty_shapes) != ["demand"]:
            raise ModelError(f"this is not a problem from inventory.load, but {problem}")
        super().__init__(problem, memory=memory, **options)

    def restrict(self, proposals: Tensor, inputs: Tensor, stage: int) -> Tensor:
        demand, position = torch.chunk(inputs, 2, -1)
        return proposals.clamp(position - demand, position - demand + MAX_ORDER)


def make_policy(problem: ms.Problem, **options: Any) -> InventoryPolicy:
    """An untrained policy for a problem from `load`. `options` are those of `ms.TargetPolicy`."""
    return InventoryPolicy(problem, **options)
