"""The lower bound beside plain SDDP: what we reach in 10 s of CPU time on one thread, and what the peer does in 100 s.

The peer is single-cut SDDP with one path an iteration. It keeps a warm HiGHS model for each stage, moves only bounds
between solves, and is told that no cost-to-go is below zero.

`optima` holds the bound after at most 10 s against published optima.

python benchmarks/bounds.py [optima] [brazil-12] [brazil-24] [bolivia]
"""

import functools
import importlib.util
import sys
import time

import highspy
import numpy as np
import torch
from common import CASES, report

from rulebound import multistage as ms
from rulebound.multistage.backends.linear_stage import LinearStage
from rulebound.problems import hydro

OURS, PEER = 10, 100  # Seconds.


@functools.cache
def published():
    spec = importlib.util.spec_from_file_location("problems", CASES / "multistage" / "problems.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


PROBLEMS = {
    "brazil-12": lambda: published().brazil(ms, 12).problem,
    "brazil-24": lambda: published().brazil(ms, 24).problem,
    "bolivia": lambda: hydro.load(CASES / "hydro" / "bolivia"),
}


class PlainStage:
    """A stage as it was written, with a last column for the cost-to-go. Outcomes may only move right-hand sides."""

    def __init__(self, form, layer, discount):
        stage = LinearStage(form, reduce=False)
        programs = [stage.family.at(theta) for theta in stage.parameters(layer.outcomes)]
        first, (m, self.last), n = programs[0], programs[0].shape, form.state_size
        self.chances, self.offset = layer.chances.toarray()[0], stage.offset.base[0]
        self.incoming, self.members = np.arange(n, dtype=np.int32), np.append(np.arange(n, 2 * n), self.last)
        moved = np.unique(stage.family.shift.index)
        self.rows = (moved - self.last).astype(np.int32)
        self.sides = [(program.lower[moved], program.upper[moved]) for program in programs]
        self.highs = highspy.Highs()
        self.highs.setOptionValue("output_flag", False)
        self.highs.addVars(self.last, first.lower[: self.last], first.upper[: self.last])
        self.highs.addVar(0.0, np.inf)
        self.highs.changeColsCost(self.last + 1, np.arange(self.last + 1), np.append(first.cost, discount))
        matrix = len(first.entries), np.searchsorted(first.rows, np.arange(m)), first.columns, first.entries
        self.highs.addRows(m, first.lower[self.last :], first.upper[self.last :], *matrix)

    def solve(self, state, outcome):
        """The optimum, its slope in the state, and the outgoing state."""
        highs, n = self.highs, len(state)
        highs.changeColsBounds(n, self.incoming, state, state)
        highs.changeRowsBounds(len(self.rows), self.rows, *self.sides[outcome])
        highs.run()
        if highs.getModelStatus() != highspy.HighsModelStatus.kOptimal:
            highs.clearSolver()
            highs.run()
        solution = highs.getSolution()
        return highs.getObjectiveValue() + self.offset, solution.col_dual[:n], solution.col_value[n : 2 * n]

    def mean(self, state):
        values, slopes, _ = zip(*(self.solve(state, k) for k in range(len(self.chances))), strict=True)
        return self.chances @ values, self.chances @ np.array(slopes)

    def add_cut(self, state, value, slope):
        self.highs.addRow(value - slope @ state, np.inf, len(self.members), self.members, np.append(-slope, 1.0))


def plain_sddp(problem, seconds):
    """The CPU time and the bound after each iteration."""
    stages = [PlainStage(*pair, problem.discount) for pair in zip(problem.forms, problem.graph().layers, strict=True)]
    generator, start, curve = np.random.default_rng(0), time.process_time(), []
    while time.process_time() - start < seconds:
        states = [problem.initial_state]
        for stage in stages[:-1]:
            states.append(np.array(stage.solve(states[-1], generator.choice(len(stage.chances), p=stage.chances))[2]))
        for t in range(len(stages) - 1, 0, -1):
            stages[t - 1].add_cut(states[t], *stages[t].mean(states[t]))
        curve.append((time.process_time() - start, stages[0].mean(states[0])[0]))
    return np.array(curve)


def ours(problem, seconds):
    """The same for `lower_bound`, whose clock is converted to CPU time, set-up included."""
    ms.lower_bound(problem, max_iterations=1)  # Loads the kernels.
    start = time.process_time()
    bound = ms.lower_bound(problem, max_seconds=seconds, progress=False)
    return np.column_stack([np.array(bound.seconds) / bound.seconds[-1] * (time.process_time() - start), bound.values])


def optima():
    continuous = ["asset_management", "hydro_valley", "decision_hazard", "first_steps", "inventory", "infinite_hydro"]
    cases = {name: getattr(published(), name)(ms) for name in continuous} | {"brazil-3": published().brazil(ms, 3)}
    whole = {
        name: getattr(published(), name)(ms) for name in ("all_blacks", "generation_expansion", "vehicle_location")
    }
    for group, target in ((cases, 0.01), (whole, 1.0)):
        for name, case in group.items():
            seconds, value = ours(case.problem, OURS)[-1]
            off, note = 100 * abs(value / case.optimum - 1), f"{value:,.9g} in {seconds:.2f} s"
            report(f"lower bound, {name}: off the published optimum", off, "%", at_most=target, note=note)


def main(names):
    torch.set_num_threads(1)
    for name in names:
        if name == "optima":
            optima()
            continue
        problem = PROBLEMS[name]()
        own, peer = ours(problem, OURS), plain_sddp(problem, PEER)
        (seconds, value), reached = peer[-1], own[own[:, 1] >= peer[-1, 1], 0]
        note = f"{own[-1, 1]:,.0f} in {own[-1, 0]:.1f} s; plain {value:,.0f} after {len(peer)} iterations"
        speed = seconds / reached[0] if len(reached) else peer[peer[:, 1] >= own[-1, 1], 0][0] / own[-1, 0]
        report(
            f"lower bound, {name}: speed to plain SDDP's {PEER} s bound", speed, "x", at_least=PEER / OURS, note=note
        )


if __name__ == "__main__":
    main(sys.argv[1:] or ["optima", *PROBLEMS])
