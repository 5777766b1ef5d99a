"""Default training with whole states, against dynamic programming."""

import functools
import itertools

import numpy as np
import pytest
import torch

from rulebound import multistage as ms
from rulebound.multistage.training import teachers

DEMANDS = [[1], [1, 3], [1, 5], [2, 6]]
RARE_BOOM = [[[1]], [[0.997, 0.003]], [[1, 0], [0.1, 0.9]], [[1, 0], [0.2, 0.8]]]
LOADS = [[3.1], [0.2, 4.7], [0.1, 8.3], [0.3, 4.9]]
WEATHER = [[[1]], [[0.6, 0.4]], [[0.8, 0.2], [0.2, 0.8]], [[0.8, 0.2], [0.1, 0.9]]]


def optimum(cost, states, start, outcomes, transitions):
    @functools.cache
    def rest(t, state, node):
        if t == len(outcomes):
            return 0.0
        return sum(
            chance * min(cost(t, state, new, outcomes[t][k]) + rest(t + 1, new, k) for new in states)
            for k, chance in enumerate(transitions[t][node])
        )

    return rest(0, start, 0)


def expected_cost(problem, policy, outcomes, transitions):
    paths = list(itertools.product(*(range(len(values)) for values in outcomes)))
    chances = [np.prod([transitions[t][(0, *path)[t]][k] for t, k in enumerate(path)]) for path in paths]
    scenarios = [[[outcomes[t][k]] for t, k in enumerate(path)] for path in paths]
    return ms.evaluate(problem, policy, scenarios, probabilities=chances).cost


def trained(problem, batches):
    torch.manual_seed(0)
    policy = ms.TargetPolicy(problem)
    return policy, ms.train(problem, policy, num_batches=batches, seed=0)


@pytest.mark.parametrize("few_cases", [0, 4096])
def test_the_teacher_knows_what_follows_a_rare_outcome(few_cases, monkeypatch):
    def year(t):
        stage = ms.Stage()
        machines, demand = stage.state("machines", lower=0, upper=8, integer=True), stage.uncertainty("demand")
        bought, short = stage.variable("bought", lower=0), stage.variable("short", lower=0)
        stage.add([machines.outgoing == machines.incoming + bought, machines.incoming + short >= demand])
        stage.minimize((4 - t) * bought + 0.5 * machines.outgoing + 900 * short)
        return stage

    def cost(t, old, new, demand):
        return (4 - t) * (new - old) + 0.5 * new + 900 * max(demand - old, 0) if new >= old else 1e9

    monkeypatch.setattr(teachers, "_FEW_CASES", few_cases)
    problem = ms.Problem([year(t) for t in range(4)], [1], ms.MarkovSampler(DEMANDS, RARE_BOOM))
    found = expected_cost(problem, teachers.good_cuts(problem), DEMANDS, RARE_BOOM)
    assert found == pytest.approx(optimum(cost, range(9), 1, DEMANDS, RARE_BOOM))


def test_unit_commitment_with_a_weak_relaxation_reaches_its_optimum():
    stage = ms.Stage()
    on, load = stage.state("on", 2, lower=0, upper=1, integer=True), stage.uncertainty("load")
    start, output = (stage.variable(name, 2, lower=0) for name in ("start", "output"))
    short, sizes = stage.variable("short", lower=0), np.array([5, 4])
    stage.add([start >= on.outgoing - on.incoming, output <= sizes * on.outgoing, output.sum() + short >= load])
    fixed = 6 * on.outgoing[0] + 2 * on.outgoing[1] + 20 * start[0] + 3 * start[1]
    stage.minimize(fixed + output[0] + 4 * output[1] + 12 * short)

    def cost(t, old, new, load):
        first = min(load, 5 * new[0])
        second = min(load - first, 4 * new[1])
        fixed = 6 * new[0] + 2 * new[1] + 20 * (new[0] > old[0]) + 3 * (new[1] > old[1])
        return fixed + first + 4 * second + 12 * (load - first - second)

    problem = ms.Problem([stage] * 4, [0, 0], ms.MarkovSampler(LOADS, WEATHER))
    policy, history = trained(problem, 150)
    least = optimum(cost, list(itertools.product((0, 1), repeat=2)), (0, 0), LOADS, WEATHER)
    assert expected_cost(problem, policy, LOADS, WEATHER) == pytest.approx(least)
    assert history.held_out_cost == pytest.approx(least)  # Of the whole tree, not of a sample.


def test_a_high_price_of_shortage_does_not_make_a_policy_order_in_the_last_stage():
    stage = ms.Stage()
    stock, demand = stage.state("stock", lower=0, upper=60), stage.uncertainty("demand")
    trucks, short = stage.variable("trucks", lower=0, upper=2, integer=True), stage.variable("short", lower=0)
    load = stage.variable("load", lower=0)
    stage.add([load <= 15 * trucks, stock.outgoing == stock.incoming + load + short - demand])
    stage.minimize(20 * trucks + 0.4 * stock.outgoing + 2000 * short)
    problem = ms.Problem([stage] * 3, [0], ms.JointSampler([[8], [5, 10, 45], [5]], [[1], [0.495, 0.495, 0.01], [1]]))
    policy, _ = trained(problem, 200)
    last = ms.Controller(problem, policy).step([5], state=[15], stage=2)
    assert last["trucks"] == 0


def test_a_policy_of_whole_states_is_right_in_states_that_it_never_reaches():
    stage = ms.Stage()
    crew, demand = stage.state("crew", lower=0, upper=12, integer=True), stage.uncertainty("demand")
    hired, fired = stage.variable("hired", lower=0, upper=3), stage.variable("fired", lower=0)
    overtime = stage.variable("overtime", lower=0)
    stage.add([crew.outgoing == crew.incoming + hired - fired, crew.outgoing + overtime >= demand])
    stage.minimize(10 * crew.outgoing + 6 * hired + 14 * fired + 60 * overtime)

    def cost(t, old, new, demand):
        changes = 6 * max(new - old, 0) + 14 * max(old - new, 0)
        return 10 * new + changes + 60 * max(demand - new, 0) if new <= old + 3 else 1e9

    outcomes, transitions = [[2], [2, 8], [2, 8]], [[[1]], [[0.5, 0.5]], [[0.5, 0.5]] * 2]
    problem = ms.Problem([stage] * 3, [2], ms.MarkovSampler(outcomes, transitions))
    policy, _ = trained(problem, 300)
    rest = [[[first], [second]] for first in (2, 8) for second in (2, 8)]
    for start in (0, 12):
        found = ms.evaluate(problem, policy, rest, first_stage=1, initial_state=[start]).cost
        assert found == pytest.approx(optimum(cost, range(13), start, outcomes[1:], transitions[1:]))
