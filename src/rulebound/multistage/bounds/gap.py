"""The cuts as a control variate for a policy's cost.

Let Q be the cost of a stage at its best with cuts for the rest. A scenario's *luck* is the sum over its stages of Q at
the outcome that came, less the mean of Q over those that might have, both from the state that the policy was in. Luck
has mean zero under any policy, and if the cuts are good it is nearly all of the difference between scenarios.
"""

import numpy as np

from rulebound.errors import ModelError
from rulebound.multistage.bounds.approximation import Approximation
from rulebound.multistage.bounds.nodes import SAME, Step, trace
from rulebound.programs.status import OPTIMAL

SOLVES_AT_ONCE = 2**17  # In one call of a solver, to limit its memory.
# The solves that the means may take, with plain linear stages and with others. Past that, states are sampled.
_LINEAR_SOLVES, _OTHER_SOLVES = 400_000, 20_000


def drawn_steps(model: Approximation, scenarios: np.ndarray) -> list[Step]:
    """The scenarios' way through the graph, on which they must lie."""
    steps = trace(model.graph, scenarios)
    for t, (_, _, match) in enumerate(steps):
        if (match.distance > SAME).any():
            raise ModelError(
                f"stage {t} of scenario {match.distance.argmax()} has an outcome that the sampler cannot draw there, "
                "so the bound says nothing about it. Take the scenarios from problem.sample, or leave bound out."
            )
    return steps


def tail(model: Approximation, steps: list[Step], states: np.ndarray) -> np.ndarray | float:
    """`[B]`: on a cycle, what the cuts say that all after the scenarios' end costs."""
    place, _, match = steps[-1]
    if (after := model.graph.after(place)) is None:
        return 0.0
    forks = model.graph.layers[place].leads_to[match.nodes]
    return model.problem.discount ** len(steps) * model.pools[after].heights(forks, model.bits.spelled(states[:, -1]))


def luck(model: Approximation, steps: list[Step], states: np.ndarray) -> np.ndarray:
    """`[B]`, of the scenarios along which a policy came to `states` `[B, T + 1, n]`."""
    graph, total = model.graph, np.zeros(len(states))
    if any(match.tied.any() for _, _, match in steps):  # The scenarios do not tell what else might have come.
        return total

    branches = sum(np.diff(graph.layers[place].chances.indptr)[forks].sum() for place, forks, _ in steps)
    is_lp = all(solver.is_linear and not solver.is_discrete for solver in model.solvers)
    budget = max(_LINEAR_SOLVES if is_lp else _OTHER_SOLVES, len(steps) * len(states))
    share, generator = min(1.0, budget / branches), np.random.default_rng(0)
    for t, (place, forks, match) in enumerate(steps):
        spelled = model.bits.spelled(states[:, t])
        _, first, group = np.unique(np.column_stack([forks, spelled]), axis=0, return_index=True, return_inverse=True)
        group, centre = group.ravel(), model.pools[place].heights(forks[first], spelled[first])
        # A state's mean is close to its cuts' height, so the rest of it may be taken from a sample of the states.
        chance = np.where(np.isfinite(centre), np.minimum(1.0, share * np.bincount(group) ** 2), 1.0)
        centre = np.nan_to_num(centre, neginf=0.0)
        drawn = np.flatnonzero(generator.random(len(first)) < chance)
        mean, most_branches = np.zeros(len(first)), np.diff(graph.layers[place].chances.indptr).max()
        for part in np.array_split(drawn, 1 + len(drawn) * most_branches // SOLVES_AT_ONCE):
            owner, nodes, chances = graph.layers[place].branches(forks[first[part]])
            excess = _excess(model, place, nodes, spelled[first[part][owner]], centre[part][owner])
            mean[part] = np.bincount(owner, chances * excess, len(part)) / chance[part]
        _, each, pair = np.unique(group + len(first) * match.nodes, return_index=True, return_inverse=True)
        came = _excess(model, place, match.nodes[each], spelled[each], centre[group[each]])[pair]
        total += model.problem.discount**t * (came - mean[group])
    return total


def _excess(model: Approximation, place: int, nodes: np.ndarray, states: np.ndarray, centre: np.ndarray) -> np.ndarray:
    """Q less `centre`. Where Q has no value any number will do, since luck has mean zero for every function."""
    answers = model.solve(place, nodes, states)
    return np.where(answers.status == OPTIMAL, answers.value - centre, 0.0)
