import numpy as np
import pytest

import rulebound as rb
from rulebound import multistage as ms
from rulebound.problems import hydro, rocket

CALM = np.zeros((1, 999, 1))


@pytest.fixture(scope="module")
def problem():
    return rocket.load()


def test_perfect_foresight_reaches_the_known_height(problem):
    assert -ms.perfect_foresight(problem, CALM).item() == pytest.approx(1.012786, abs=5e-7)


def test_the_policy_flies_by_the_equations_of_motion_and_starts_near_the_best(problem):
    scenarios = np.concatenate([CALM, problem.sample(1, seed=0)])
    path = ms.rollout(problem, rocket.make_policy(problem), scenarios)
    thrusts = path.value("thrust").detach().numpy()
    h, v, m = np.array([[1.0], [0.0], [1.0]]) * np.ones(2)
    for u, wind in zip(thrusts.T, scenarios[:, :, 0].T, strict=True):
        acceleration = (u - 310 * v**2 * np.exp(-500 * (h - 1))) / m - 1 / h**2 - wind
        h, v, m = h + 2e-4 * v, v + 2e-4 * acceleration, m - 4e-4 * u
    assert thrusts.min() >= 0 and thrusts.max() <= 3.5 and m.min() >= 0.6 - 1e-7
    np.testing.assert_allclose(-path.cost.detach().sum(1), h, atol=1e-8)
    assert h[0] == pytest.approx(1.012786, abs=2e-5)


def test_training_mends_a_flight_that_starts_badly():
    """A twentieth of the steps, twenty times as long."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(rocket, "STAGES", 50)
        patch.setattr(rocket, "STEP", 4e-3)
        problem = rocket.load()
        policy, calm = rocket.make_policy(problem), CALM[:, :50]
        best = -ms.perfect_foresight(problem, calm).item() - 1
        policy.drift[:, -1] = -0.012  # An even burn, with no singular arc.
        before = -ms.evaluate(problem, policy, calm).cost - 1
        ms.train(problem, policy, num_batches=100, batch_size=4, seed=0)
        after = -ms.evaluate(problem, policy, calm).cost - 1
    assert before < 0.95 * best and 0.99 * best < after <= best + 1e-8


def test_another_problem_is_refused():
    with pytest.raises(rb.ModelError, match=r"rocket\.load"):
        rocket.make_policy(hydro.cascade(2))
