"""A table or a series is read by its labels or refused, and never silently by position."""

import numpy as np
import pandas as pd
import pytest
import torch

import rulebound as rb
from rulebound import multistage as ms

TABLE = pd.DataFrame({"rate": [1.02, 1.02], "flow": [3.0, 3.0]})
STATE = pd.Series({"bond": 2.0, "cash": 1.0})


def treasury(initial=(1, 2), sampler=None):
    stage = ms.Stage()
    cash, bond = stage.state("cash", lower=0), stage.state("bond", lower=0)
    flow, rate = stage.uncertainty("flow"), stage.uncertainty("rate")
    stage.add([cash.outgoing == cash.incoming + flow, bond.outgoing == rate * bond.incoming])
    stage.minimize(cash.outgoing + 10 * bond.outgoing)
    return ms.Problem([stage] * 2, initial, sampler or ms.JointSampler([[[3, 1.02]]] * 2))


def controller(problem):
    return ms.Controller(problem, ms.TargetPolicy(problem))


def test_a_series_is_read_by_name():
    right = pytest.approx({"cash": 4, "bond": 2.04})
    assert controller(treasury()).step(TABLE.iloc[0]) == right
    assert controller(treasury((7, 7))).step([3, 1.02], state=STATE) == right
    assert controller(treasury((1, 7))).step([3, 1.02], state=STATE[["bond"]]) == right
    assert controller(treasury(STATE)).step(pd.Series([3, 1.02])) == right
    assert ms.lower_bound(treasury()).cost_to_go(1, STATE) == pytest.approx(4 + 20.4)


@pytest.mark.parametrize(
    "call",
    [
        lambda table: treasury(sampler=ms.JointSampler([table] * 2)),
        lambda table: treasury(sampler=ms.JointSampler([[table.iloc[0]]] * 2)),
        lambda table: treasury(sampler=ms.MarkovSampler([table] * 2, [[[1, 0]], np.eye(2)])),
        lambda table: treasury(sampler=ms.TrajectorySampler([table])),
        lambda table: treasury(sampler=ms.TrajectorySampler.from_series(table, 2)),
        lambda table: treasury(sampler=lambda count, generator: [table] * count),
        lambda table: ms.rollout(treasury(), torch.zeros(1, 2, 2), [table]),
        lambda table: ms.rollout(treasury(), torch.zeros(1, 1, 2), [table[:1]], first_stage=1, initial_state=[1, 2]),
    ],
)
def test_a_table_of_outcomes_must_be_in_order(call):
    call(TABLE[["flow", "rate"]])
    with pytest.raises(rb.ModelError, match=r"has the columns \['rate', 'flow'\]"):
        call(TABLE)


def test_a_table_of_states_must_be_in_order():
    states, problem = STATE.to_frame().T, treasury()
    for call in (
        lambda: treasury(lambda count, generator: pd.concat([states] * count)),
        lambda: ms.rollout(problem, torch.zeros(1, 2, 2), problem.sample(1), initial_state=states),
        lambda: ms.lower_bound(problem).marginal_values(1, states),
    ):
        with pytest.raises(rb.ModelError, match=r"has the columns \['bond', 'cash'\]"):
            call()


@pytest.mark.parametrize("limit", [1.0, torch.tensor(1.0)], ids=["numpy", "torch"])
@pytest.mark.parametrize("shaped", [lambda row: row, lambda row: row.to_frame().T, lambda row: [row]])
def test_a_prediction_must_be_in_order(shaped, limit):
    model = rb.DisjunctiveModel(["cash", "bond"])
    model.add(model.outputs[0] <= model.parameter("limit"))
    layer, point = rb.DisjunctiveProjectionLayer(model), pd.Series({"cash": 3.0, "bond": 5.0})
    for call, right in [(layer, [1, 5]), (lambda y, **own: layer.project(y, **own).y, [1, 5]), (model.violation, [2])]:
        assert np.ravel(call(shaped(point), limit=limit)).tolist() == right
        with pytest.raises(rb.ModelError, match="in that order"):
            call(shaped(point[["bond", "cash"]]), limit=limit)


@pytest.mark.parametrize("write", [lambda y, s: y <= s, lambda y, s: (y * s).sum() <= 5, lambda y, s: y @ s <= 5])
def test_a_series_beside_named_outputs_must_be_in_order(write):
    model, limits = rb.DisjunctiveModel(["cash", "bond"]), pd.Series({"cash": 1.0, "bond": 2.0})
    model.add(write(model.outputs, limits))
    assert rb.project(model, np.array([2.0, 4.0])).y == pytest.approx([1, 2])
    with pytest.raises(rb.ModelError, match="a series has the index"):
        write(model.outputs, limits[["bond", "cash"]])


def test_a_function_with_other_arguments_is_named():
    with pytest.raises(rb.ModelError, match=r"sampler must be a function \(count, generator\)"):
        treasury(sampler=lambda: np.ones((2, 2)))
    with pytest.raises(rb.ModelError, match=r"record_loss must be a function \(iteration, policy, loss, tag\)"):
        ms.train(treasury(), ms.TargetPolicy(treasury()), record_loss=lambda loss: None)
