"""Under a bound's policy, duals are the prices that differences of the optimum give."""

import pickle

import numpy as np
import pytest

from rulebound import multistage as ms


def reservoir(sampler, demand=20.0, kind="linear", unit=1.0, **options):
    """Water is worth more later than at the margin now, so its price comes from the second stage."""
    stages = []
    for price, load in ((10, demand), (3, 100)):
        stage = ms.Stage()
        volume, rain = stage.state("volume", lower=0, upper=200 * unit), stage.uncertainty("rain")
        hydro, thermal = stage.variable("hydro", lower=0), stage.variable("thermal", lower=0)
        stage.add(volume.outgoing == volume.incoming + rain * unit - hydro, name="water")
        stage.add(hydro + thermal >= load * unit, name="demand")
        if kind == "integer":
            stage.add(thermal <= 200 * unit * stage.variable("is_on", lower=0, upper=1, integer=True))
        stage.minimize(price * thermal / unit + (kind == "quadratic") * 0.01 * (thermal / unit) ** 2)
        stages.append(stage)
    return ms.Problem(stages, [50 * unit], sampler, **options)


@pytest.mark.parametrize(
    "options", [{}, {"unit": 1e6}, {"discount": 0.8}, {"kind": "quadratic"}, {"kind": "integer"}], ids=str
)
@pytest.mark.parametrize("window", [1, 2])
def test_a_dual_is_the_slope_of_the_optimum(options, window):
    sampler = ms.JointSampler([[0], [0, 10]])
    problem = reservoir(sampler, **options)
    path = ms.rollout(problem, ms.lower_bound(problem).policy(), problem.sample(3, seed=0), window)
    less, more = (ms.lower_bound(reservoir(sampler, demand, **options)).value for demand in (19, 21))
    slope = (more - less) / 2 / options.get("unit", 1)
    np.testing.assert_allclose(path.dual("demand")[:, 0], slope, rtol=2e-3)
    np.testing.assert_allclose(path.dual("water")[:, 0], -slope, rtol=2e-3)


def test_prices_follow_the_markov_node_and_spare_water_is_free():
    problem = reservoir(ms.MarkovSampler([[0, 1], [0, 150]], [[[0.5, 0.5]], [[0.9, 0.1], [0.2, 0.8]]]))
    policy, scenarios = ms.lower_bound(problem).policy(), np.array([[[0.0], [0.0]], [[1.0], [150.0]]])
    path = pickle.loads(pickle.dumps(ms.rollout(problem, policy, scenarios)))
    np.testing.assert_allclose(path.dual("demand"), [[0.9 * 3, 3], [0.2 * 3, 0]], atol=1e-9)
    rest = ms.rollout(problem, policy, scenarios[:, 1:], first_stage=1, initial_state=[30])
    np.testing.assert_allclose(rest.dual("demand"), [[3], [0]], atol=1e-9)
