"""Checkpoints, controller states and policies saved whole: of another run, damaged, or from the first release."""

import copy
import io
import pickle
import pickletools
import shutil
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import rulebound as rb
from rulebound import migrate
from rulebound import multistage as ms
from tests.multistage.version1 import write


def store(price=5.0, demand=6.0, room=8.0, start=4.0, wet=0.5, stages=3, **options):
    def stage(cost):
        s = ms.Stage()
        volume, rain = s.state("volume", lower=0, upper=room), s.uncertainty("rain")
        bought = s.variable("bought", lower=0)
        s.add(volume.outgoing <= volume.incoming + rain + bought - demand)
        s.minimize(cost * bought)
        return s

    sampler = ms.JointSampler([[1, 9]] * stages, [[1 - wet, wet]] * stages)
    return ms.Problem([stage(1.0)] + [stage(price)] * (stages - 1), [start], sampler, **options)


def network(activation=nn.ReLU, width=3):
    return nn.Sequential(nn.Linear(2, width), activation(), nn.Linear(width, 1))


OF_THE_STAGES = [
    ({"price": 5.001}, "the cost: another in stage 1"),
    ({"demand": 7}, "a constraint: another in stage 0"),
    ({"room": 9}, "a variable or its bounds"),
    ({"stages": 4}, "the number of stages: 3 there, 4 here"),
    ({"discount": 0.9}, "the discount: 1 there, 0.9 here"),
    ({"policy": network(nn.Tanh)}, "the kind of policy.*ReLU.*Tanh"),
    ({"policy": network(lambda: nn.ReLU(inplace=True))}, r"ReLU\(inplace=True\)"),
    ({"policy": network(width=4)}, r"0.weight is \[3, 2\] there and \[4, 2\] here"),
]
OF_THE_RUN = [
    ({"start": 3}, "the initial state"),
    ({"wet": 0.501}, "the sampler"),
    ({"penalty": 70}, "the penalties: derived there, 70"),
    ({"risk": ms.CVaR(0.9)}, r"the risk measure: the mean there, CVaR\(0.9"),
    ({"seed": 1}, "the seed: 0 there, 1 here"),
    ({"integer_gradients": "relaxed"}, "integer_gradients: fixed there"),
    ({"window": 2}, "window: 1 there, 2 here"),
]


@pytest.mark.parametrize(("change", "message"), OF_THE_STAGES + OF_THE_RUN)
def test_a_checkpoint_of_another_run_is_refused_and_left_alone(tmp_path, change, message):
    file, change = tmp_path / "run.pt", dict(change)
    ms.train(store(), network(), num_batches=2, seed=0, checkpoint=file)
    saved, policy = file.read_bytes(), change.pop("policy", network())
    weights = copy.deepcopy(policy.state_dict())
    options = {"seed": 0} | {name: change.pop(name) for name in ("risk", "seed", "window") if name in change}
    with pytest.raises(rb.ModelError, match=message):
        ms.train(store(**change), policy, num_batches=2, checkpoint=file, **options)
    assert file.read_bytes() == saved
    torch.testing.assert_close(policy.state_dict(), weights)


def test_a_run_may_go_on_with_a_larger_budget_and_other_settings(tmp_path):
    first = ms.train(store(), nn.LazyLinear(1), num_batches=2, checkpoint=tmp_path / "run.pt")
    second = ms.train(store(), nn.LazyLinear(1), num_batches=4, batch_size=5, checkpoint=tmp_path / "run.pt")
    assert len(second) == 4 and second.cost[:2] == first.cost


@pytest.mark.parametrize(("change", "message"), OF_THE_STAGES)
def test_a_controller_s_state_of_another_problem_or_policy_is_refused(change, message):
    state, change = ms.Controller(store(), network()).state_dict(), dict(change)
    policy = change.pop("policy", network())
    with pytest.raises(rb.ModelError, match=message):
        ms.Controller(store(**change), policy).load_state_dict(state)


def corruptions(data, count):
    for place in np.random.default_rng(0).integers(len(data), size=count):
        yield data[:place] + bytes([data[place] ^ 0x10]) + data[place + 1 :]


@pytest.mark.parametrize("version", [1, 2])
def test_no_damaged_checkpoint_gives_other_weights(tmp_path, version):
    problem, file, refused = write.problem_of("target"), tmp_path / "run.pt", 0
    if version == 1:
        shutil.copy(write.FOLDER / "checkpoint.pt", file)
    policy = ms.TargetPolicy(problem, hidden=(3,))
    write.train(problem, policy, num_batches=5, checkpoint=file)
    for data in corruptions((write.FOLDER / "checkpoint.pt" if version == 1 else file).read_bytes(), 45):
        file.write_bytes(data)
        try:
            write.train(problem, other := ms.TargetPolicy(problem, hidden=(3,)), num_batches=5, checkpoint=file)
            torch.testing.assert_close(other.state_dict(), policy.state_dict(), rtol=0, atol=0)
        except rb.ModelError:
            refused += 1
            assert file.read_bytes() == data
    assert refused > 20


def test_a_damaged_controller_s_state_is_refused():
    controller = ms.Controller(store(), network())
    controller.step([1.0])
    for name in ("state", "penalty", "policy", "warm_start"):
        state = controller.state_dict()
        tensor = state[name] if isinstance(state[name], torch.Tensor) else next(iter(state[name].values()))
        tensor.view(-1)[0] += 1
        with pytest.raises(rb.ModelError, match="is damaged"):
            controller.load_state_dict(state)


def test_a_checkpoint_of_the_first_release_resumes(tmp_path):
    file, problem = shutil.copy(write.FOLDER / "checkpoint.pt", tmp_path), write.problem_of("target")
    stored, policy = torch.load(file, weights_only=True), ms.TargetPolicy(problem, hidden=(3,))
    write.train(problem, policy, num_batches=5, checkpoint=file, record=(stall := ms.StopOnStall(77)))
    torch.testing.assert_close({name: policy.state_dict()[name] for name in stored["policy"]}, dict(stored["policy"]))
    assert stall.state_dict() == stored["parts"]["StopOnStall 2"] and stall.state_dict()["_recent"]
    shutil.copy(write.FOLDER / "checkpoint.pt", tmp_path)
    history = write.train(problem, policy, num_batches=12, checkpoint=file)
    assert len(history) == len(history.infeasible) == 12 and history.cost[:5] == stored["history"]["cost"].tolist()


def test_a_controller_s_state_of_the_first_release_carries_on():
    stored, problem = torch.load(write.FOLDER / "controller.pt", weights_only=True), write.problem_of("target")
    controller = ms.Controller(problem, ms.TargetPolicy(problem, hidden=(3,)))
    controller.load_state_dict(stored["state"])
    assert controller.step([9.0, 9.0, 9.0])["reservoir[1]_out"] == pytest.approx(stored["next"], rel=1e-9)


@pytest.mark.parametrize("name", ["target", "hydro", "inventory", "own"])
def test_a_policy_that_the_first_release_saved_whole_decides_as_it_did(name):
    stored = migrate.load(write.FOLDER / "whole.pt")
    policy = stored["policies"][name]
    problem = getattr(policy, "problem", None) or write.problem_of(name)
    assert ms.evaluate(problem, policy, problem.sample(3, seed=0)).costs == pytest.approx(stored["costs"][name])
    assert len(ms.train(problem, policy, num_batches=1)) == 1


def test_a_policy_saved_whole_names_only_public_paths():
    file = io.BytesIO()
    torch.save([ms.TargetPolicy(store()), ms.CVaR(0.5)], file)
    codes = pickletools.genops(zipfile.ZipFile(file).read("archive/data.pkl"))
    named = {argument for code, argument, _ in codes if code.name == "GLOBAL" and "rulebound" in argument}
    assert named == {"rulebound.multistage TargetPolicy", "rulebound.multistage CVaR"}


def test_pickles_of_models_and_results_name_only_public_paths():
    stage = ms.Stage()
    stock, demand = stage.state("stock", lower=0, upper=9), stage.uncertainty("demand")
    order = stage.variable("order", lower=0, upper=9)
    stage.add(stock.outgoing == stock.incoming + order - demand, name="balance")
    stage.add([rb.implies(demand * demand <= 0.1, order >= 1), ~(order <= demand) | (order == 0)])
    stage.minimize(order + abs(stock.outgoing - 2))
    sampler = ms.IndependentSampler([[[1.0, 2.0]]] * 2)
    problem = ms.Problem([stage] * 2, [1.0], sampler)
    controller = ms.Controller(problem, ms.TargetPolicy(problem))
    controller.step([1.0])
    path = ms.rollout(problem, torch.ones(2, 2, 1), problem.sample(2, 0))
    cycle = ms.Problem([stage] * 2, [1.0], sampler, discount=0.5, cycle=0)
    named = set()

    class Reader(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    objects = [controller, path, path.subproblems(1), cycle, stage, stock, order >= [1, 2]]
    other, stored, subproblems = Reader(io.BytesIO(pickle.dumps(objects))).load()[:3]
    for module, name in named:
        if module.startswith("rulebound"):
            assert module in ("rulebound", "rulebound.multistage", "rulebound.stored"), (module, name)
            assert name in sys.modules[module].__all__
    assert torch.equal(stored.value("order"), path.value("order"))
    assert torch.equal(stored.dual("balance"), path.dual("balance"))
    assert subproblems[1].values() == path.subproblems(1)[1].values()
    assert other.subproblem.values() == controller.subproblem.values()
    assert other.step([2.0]) == controller.step([2.0])


def test_gate_networks_open_and_an_unknown_class_is_named(tmp_path):
    assert migrate.load(Path(__file__).parents[1] / "logic" / "version1" / "whole.pt")
    with zipfile.ZipFile(write.FOLDER / "whole.pt") as source, zipfile.ZipFile(tmp_path / "odd.pt", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"target_policy\nTargetPolicy", b"backend\nWindow"))
    with pytest.raises(rb.ModelError, match=r"holds a rulebound\.multistage\.backend\.Window"):
        migrate.load(tmp_path / "odd.pt")
