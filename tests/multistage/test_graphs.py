"""Markov outcomes, cycles, and the graphs that samplers show."""

import collections
import itertools

import numpy as np
import pytest

import rulebound as rb
from rulebound import multistage as ms

OUTCOMES = [[1, 2], [3, 4, 5], [6, 7]]
TRANSITIONS = [[[0.25, 0.75]], [[0.5, 0.5, 0], [0.1, 0.2, 0.7]], [[1, 0], [0.4, 0.6], [0.4, 0.6]]]
BACK = [[0.9, 0.1], [0.3, 0.7]]


def paths_of(graph, length):
    """The chance of each run of outcomes."""
    runs, place = {((), 0): 1.0}, 0
    for _ in range(length):
        layer, longer = graph.layers[place], collections.defaultdict(float)
        for (run, fork), chance in runs.items():
            for _, node, share in zip(*layer.branches(np.array([fork])), strict=True):
                longer[(*run, *layer.outcomes[node].tolist()), layer.leads_to[node]] += chance * share
        runs, place = longer, graph.after(place)
    chances = collections.defaultdict(float)
    for (run, _), chance in runs.items():
        chances[run] += chance
    return dict(chances)


def chain_paths(outcomes, transitions):
    chances = {}
    for nodes in itertools.product(*(range(len(stage)) for stage in outcomes)):
        chance = np.prod([matrix[a][b] for matrix, a, b in zip(transitions, (0, *nodes), nodes, strict=False)])
        if chance:
            chances[tuple(stage[node] for stage, node in zip(outcomes, nodes, strict=True))] = chance
    return chances


def assert_drawn_by(scenarios, chances):
    counts = collections.Counter(map(tuple, scenarios.reshape(len(scenarios), -1).tolist()))
    assert counts.keys() <= chances.keys()
    for run, chance in chances.items():
        assert abs(counts[run] / len(scenarios) - chance) < 4.5 * np.sqrt(chance / len(scenarios))


def problem_of(sampler, stages=3, **options):
    stage = ms.Stage()
    stock = stage.state("stock", lower=0, upper=9)
    stage.minimize(stage.uncertainty("price") + stock.outgoing)
    return ms.Problem([stage] * stages, [0], sampler, **options)


@pytest.mark.parametrize("stratified", [False, True])
def test_a_markov_chain_draws_and_shows_its_paths(stratified):
    problem, chances = problem_of(ms.MarkovSampler(OUTCOMES, TRANSITIONS)), chain_paths(OUTCOMES, TRANSITIONS)
    assert_drawn_by(problem.sample(20_000, 0, stratified=stratified), chances)
    assert paths_of(problem.graph(), 3) == pytest.approx(chances)
    assert [layer.chances.shape[0] for layer in problem.graph().layers] == [1, 2, 2]


def test_listed_paths_become_the_smallest_graph():
    chances = chain_paths(OUTCOMES, TRANSITIONS)
    graph = ms.TrajectorySampler(np.array(list(chances))[:, :, None], list(chances.values())).graph()
    assert paths_of(graph, 3) == pytest.approx(chances)
    assert [layer.chances.shape for layer in graph.layers] == [(1, 2), (2, 3), (2, 2)]


def test_independent_components_show_their_combinations():
    graph = ms.IndependentSampler([[[1, 2], [3, 4]]], [[[0.2, 0.8], [0.5, 0.5]]]).graph()
    assert paths_of(graph, 1) == pytest.approx({(1, 3): 0.1, (1, 4): 0.1, (2, 3): 0.4, (2, 4): 0.4})
    with pytest.raises(rb.ModelError, match="combine to 1,048,576 outcomes"):
        ms.IndependentSampler([[[0, 1]] * 20]).graph()


@pytest.mark.parametrize(
    ("cycle", "listed", "back"), [(0, [], [TRANSITIONS[0][0]] * 2), (0, [BACK], BACK), (1, [], TRANSITIONS[1])]
)
def test_a_markov_chain_goes_round_a_cycle(cycle, listed, back):
    problem = problem_of(ms.MarkovSampler(OUTCOMES, TRANSITIONS + listed), discount=0.5, cycle=cycle).with_horizon(5)
    chances = chain_paths(OUTCOMES + OUTCOMES[cycle : cycle + 2], [*TRANSITIONS, back, TRANSITIONS[cycle + 1]])
    assert_drawn_by(problem.sample(20_000, 0), chances)
    assert paths_of(problem.graph(), 5) == pytest.approx(chances)


@pytest.mark.parametrize(
    "sampler", [ms.JointSampler(OUTCOMES), ms.TrajectorySampler([[[1], [2], [3]], [[4], [5], [6]]], [0.3, 0.7])]
)
def test_other_samplers_start_each_round_anew(sampler):
    problem = problem_of(sampler, discount=0.5, cycle=1)
    assert (problem.period, problem.horizon) == (3, 23)
    assert [problem.position(t) for t in range(8)] == [0, 1, 2, 1, 2, 1, 2, 1]
    assert_drawn_by(problem.sample(20_000, 0, stratified=True)[:, :5], paths_of(problem.graph(), 5))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ms.MarkovSampler(OUTCOMES, TRANSITIONS[:2]), "a matrix for each of the 3 stages"),
        (lambda: ms.MarkovSampler(OUTCOMES, [BACK, *TRANSITIONS[1:]]), r"transitions\[0\] must have shape \[1, 2\]"),
        (lambda: ms.MarkovSampler([[1, 2]], [[[0.5, 0.4]]]), r"row 0 of transitions\[0\] must sum to one"),
        (lambda: ms.MarkovSampler([[1, 2]], [[[1.5, -0.5]]]), "must not be negative"),
        (lambda: problem_of(ms.MarkovSampler(OUTCOMES, TRANSITIONS), discount=0.5, cycle=2), r"shape \[2, 2\]"),
        (lambda: problem_of(ms.JointSampler(OUTCOMES), cycle=0), "needs a discount below 1"),
        (lambda: problem_of(ms.JointSampler(OUTCOMES), discount=0.5, cycle=3), "cycle must be a whole number from 0"),
        (lambda: problem_of(ms.JointSampler(OUTCOMES), 2, discount=0.5, cycle=0), "must draw the 2 listed stages"),
        (lambda: problem_of(lambda count, _: np.zeros((count, 3, 1))).graph(), "does not show them"),
    ],
)
def test_a_wrong_chain_or_cycle_says_why(make, message):
    with pytest.raises(rb.ModelError, match=message):
        make()


def test_another_horizon_has_the_same_penalty_whichever_is_read_first():
    stage = ms.Stage()
    stock, demand = stage.state("stock", lower=0), stage.uncertainty("demand")
    bought = stage.variable("bought", lower=0)
    stage.add(stock.outgoing == stock.incoming + bought - demand)
    stage.minimize(bought**2)
    problem = ms.Problem([stage], [20], ms.JointSampler([[1, 9]]), discount=0.9, cycle=0)
    np.testing.assert_array_equal(problem.with_horizon(3).with_horizon(2).penalty, problem.penalty)
