"""Default training on problems with rare outcomes, hard constraints and odd units, against their extensive forms.

python benchmarks/multistage_stress.py [seeds]      # About two minutes a seed.
"""

import itertools
import sys
import types
from collections.abc import Callable
from typing import NamedTuple

import cvxpy
import numpy as np
import torch
from common import report

from rulebound import multistage as ms

STAGES = 4


class Node:
    """One node of the extensive form, with the methods of an `ms.Stage` that the problems use."""

    def __init__(self, incoming, outcome):
        self._incoming, self._outcome = iter(incoming), outcome
        self.outgoing, self.constraints, self.cost = [], [], 0

    def variable(self, name, lower, upper=None, integer=False):
        variable = cvxpy.Variable(integer=integer)
        self.constraints += [variable >= lower] + ([] if upper is None else [variable <= upper])
        return variable

    def state(self, name, **domain):
        self.outgoing.append(self.variable(name, **domain))
        return types.SimpleNamespace(incoming=next(self._incoming), outgoing=self.outgoing[-1])

    def uncertainty(self, name):
        return self._outcome

    def add(self, constraints):
        self.constraints += constraints

    def minimize(self, cost):
        self.cost = cost


class Case(NamedTuple):
    """After a first outcome that is known, each stage has three. The last of them has the chance `rare`."""

    write: Callable
    initial: list[float]
    first: float
    outcomes: list[float]
    rare: float
    elsewhere: list[float] | None = None  # A state of stage 1 that no good policy reaches.

    def branches(self, t):
        if t == 0:
            return [(self.first, 1.0)]
        return list(zip(self.outcomes, [(1 - self.rare) / 2] * 2 + [self.rare], strict=True))

    def problem(self):
        stages = [ms.Stage() for _ in range(STAGES)]
        for t, stage in enumerate(stages):
            self.write(stage, t)
        outcomes, chances = zip(*(zip(*self.branches(t), strict=True) for t in range(STAGES)), strict=True)
        return ms.Problem(stages, self.initial, ms.JointSampler(outcomes, chances))

    def optimum(self, first, state):
        frontier, total, constraints = [(state, 1.0)], 0, []
        for t in range(first, STAGES):
            pairs = itertools.product(frontier, self.branches(t))
            nodes = [(Node(incoming, outcome), so_far * chance) for (incoming, so_far), (outcome, chance) in pairs]
            for node, chance in nodes:
                self.write(node, t)
                total, constraints = total + chance * node.cost, constraints + node.constraints
            frontier = [(node.outgoing, chance) for node, chance in nodes]
        return cvxpy.Problem(cvxpy.Minimize(total), constraints).solve(solver="HIGHS")

    def percent_above(self, problem, policy, first, state):
        """Infinite if any path is infeasible."""
        paths = np.array(list(itertools.product(*map(self.branches, range(first, STAGES)))))
        start = {"first_stage": first, "initial_state": state, "on_failure": "skip"}
        result = ms.evaluate(problem, policy, paths[:, :, :1], probabilities=paths[:, :, 1].prod(1), **start)
        optimum = self.optimum(first, state)
        return np.inf if result.skipped else round(100 * (result.cost - optimum) / abs(optimum), 4)


def perishable(price):
    def write(m, t):
        fresh, old = m.state("fresh", lower=0), m.state("old", lower=0)
        of_fresh, of_old, short = (m.variable(name, lower=0) for name in ("of fresh", "of old", "short"))
        m.add([of_fresh <= fresh.incoming, of_old <= old.incoming, old.outgoing == fresh.incoming - of_fresh])
        m.add([of_fresh + of_old + short == m.uncertainty("demand")])
        m.minimize(2 * fresh.outgoing + 0.1 * old.outgoing + price * short)

    return write


def boiler(m, t):
    heat, power = m.state("heat", lower=0, upper=12), m.state("power", lower=0, upper=8)
    m.add([power.outgoing - power.incoming <= 2, power.incoming - power.outgoing <= 2])
    m.add([heat.outgoing == 0.9 * heat.incoming + power.outgoing - m.uncertainty("use") - m.variable("vent", lower=0)])
    m.minimize((3 + t % 2) * power.outgoing + 0.2 * heat.outgoing)


def lake(price):
    """Without a price, it must never spill."""

    def write(m, t):
        level, release = m.state("level", lower=0, upper=100), m.variable("release", lower=0, upper=30)
        spill = m.variable("spill", lower=0, upper=None if price else 0)
        m.add([level.outgoing == level.incoming + m.uncertainty("rain") - release - spill])
        m.minimize(price * spill - (1 + 2 * t) * release)

    return write


def treasury(m, t):
    cash, bonds = m.state("cash", lower=0), m.state("bonds", lower=0)
    bought, sold = m.variable("bought", lower=0), m.variable("sold", lower=0, upper=2e5)
    m.add([cash.outgoing == cash.incoming - bought + 0.98 * sold - m.uncertainty("due")])
    m.add([bonds.outgoing == 1.04 * bonds.incoming + bought - sold])
    m.minimize(-(cash.outgoing + bonds.outgoing) * float(t == STAGES - 1))


def crew(m, t):
    size = m.state("size", lower=0, upper=12, integer=True)
    hired, fired = m.variable("hired", lower=0, upper=3), m.variable("fired", lower=0)
    overtime = m.variable("overtime", lower=0, upper=2)
    m.add([size.outgoing == size.incoming + hired - fired, size.outgoing + overtime >= m.uncertainty("work")])
    m.minimize(10 * size.outgoing + 6 * hired + 4 * fired + 25 * overtime)


def truckloads(m, t):
    stock, trucks = m.state("stock", lower=0, upper=60), m.variable("trucks", lower=0, upper=2, integer=True)
    load, short = m.variable("load", lower=0), m.variable("short", lower=0)
    m.add([load <= 15 * trucks, stock.outgoing == stock.incoming + load + short - m.uncertainty("demand")])
    m.minimize(20 * trucks + 0.4 * stock.outgoing + 2000 * short)


CASES = {
    "perishable stock, 1 in 500": Case(perishable(4e3), [3, 0], 3, [2, 4, 15], 2e-3, [10, 5]),
    "perishable stock, 1 in 10,000": Case(perishable(1e5), [3, 0], 3, [2, 4, 15], 1e-4),
    "perishable stock, 1 in a million": Case(perishable(1e7), [3, 0], 3, [2, 4, 15], 1e-6),
    "lake with a priced spill": Case(lake(3000), [60], 10, [5, 15, 60], 4e-3, [20]),
    "lake that must not spill": Case(lake(0), [40], 10, [5, 15, 50], 4e-3, [10]),
    "boiler with ramps": Case(boiler, [4, 3], 3, [2, 4, 7], 0.3, [9, 5]),
    "treasury, in millions": Case(treasury, [1e6, 0], 0, [-1e5, 5e4, 3e5], 0.05),
    "crew of whole people": Case(crew, [4], 4, [2, 5, 10], 0.01, [9]),
    "truckloads": Case(truckloads, [0], 8, [5, 10, 45], 0.01),
}


def main(seeds):
    torch.set_num_threads(1)
    for name, case in CASES.items():
        problem, usual, elsewhere = case.problem(), [], []
        for seed in range(seeds):
            torch.manual_seed(seed)
            policy = ms.TargetPolicy(problem)
            ms.train(problem, policy, seed=seed)
            usual.append(case.percent_above(problem, policy, 0, case.initial))
            if case.elsewhere:
                elsewhere.append(case.percent_above(problem, policy, 1, case.elsewhere))
        report(
            f"{name}: worst gap of {seeds} seeds", max(usual), "%", at_most=1, note=" ".join(f"{g:.3g}" for g in usual)
        )
        if elsewhere:
            report("  from a state off its path", max(elsewhere), "%", note=" ".join(f"{g:.3g}" for g in elsewhere))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2)
