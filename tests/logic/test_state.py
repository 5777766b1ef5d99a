"""What `state_dict`s and pickles hold, and those of the first release."""

import copy
import pickle
import pickletools
from pathlib import Path

import pytest
import torch
from torch import nn

from rulebound import logic, migrate
from tests.logic.helpers import random_conv_net, random_net
from tests.logic.version1.write import models

OLD = Path(__file__).parent / "version1"


@pytest.mark.parametrize(
    ("saved", "built"), [({"tau": 0.1, "bias": 40}, {}), ({}, {"tau": 3, "bias": 0}), ({"straight_through": True}, {})]
)
def test_settings_that_decide_the_output_are_restored(saved, built):
    net, fresh, x = random_net(classes=1, **saved), random_net(classes=1, **built), torch.rand(9, 13)
    fresh.load_state_dict(
        {key: value.float() if value.is_floating_point() else value for key, value in net.state_dict().items()}
    )
    assert torch.equal(fresh(x), net(x))


@pytest.mark.parametrize(
    ("make", "saved", "built"),
    [
        (lambda classes: logic.LogicNet(4, [20], classes), 10, 5),
        (lambda features: logic.LogicNet(features, [20], 2), 20, 30),
        (lambda depth: logic.LogicNet(4, [20] * depth, 2), 2, 3),
        (lambda encoder: logic.LogicNet(4, [20], 2, encoder=encoder), None, logic.ThermometerEncoder(1)),
        (lambda features: logic.InputWiseGateLayer(9, features), 20, 30),
        (lambda kernel: logic.ConvGateLayer(2, 3, kernel), 3, 5),
        (lambda channels: logic.ConvGateLayer(channels, 3), 2, 4),
        (lambda stride: logic.ConvGateLayer(2, 3, stride=stride), 1, (1, 2)),
        (lambda padding: logic.ConvGateLayer(2, 3, padding=padding), 0, 1),
        (lambda pool: logic.ConvGateLayer(2, 3, pool=pool), 2, 1),
        (lambda size: nn.Sequential(logic.OrPool(size)), 2, 3),
        (logic.BitPlanes, (1, 4, 6), (1, 6, 4)),
        (lambda shape: logic.ConvLogicNet(shape, [2], [4], 2), (1, 4, 6), (1, 6, 4)),
    ],
)
def test_other_sizes_are_refused_and_change_nothing(make, saved, built):
    model = make(built)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(logic.StateDictError, match="size mismatch"):
        model.load_state_dict(make(saved).state_dict(), strict=False)
    torch.testing.assert_close(model.state_dict(), before)


def test_a_refused_state_dict_leaves_an_encoder_as_it_was():
    encoder = logic.ThermometerEncoder.fit(torch.arange(20.0).view(10, 2), 3)
    before = copy.deepcopy(encoder.state_dict())
    all_cast = {key: value.float() for key, value in logic.ThermometerEncoder(3).state_dict().items()}
    with pytest.raises(logic.StateDictError, match="int64 vector"):
        encoder.load_state_dict(all_cast)
    torch.testing.assert_close(encoder.state_dict(), before, rtol=0, atol=0)


def test_pickles_name_only_public_paths(tmp_path):
    net = random_conv_net()
    circuit = logic.to_circuit(net)
    things = [net, net.steps(), logic.OrPool(), circuit, circuit.summary(), circuit.to_verilog(tmp_path / "a.v")]
    things += [logic.pack_bits([[1]]), logic.OriginalParametrizationLayer(2), logic.StateDictError()]
    texts = {text for _, text, _ in pickletools.genops(pickle.dumps(things)) if isinstance(text, str)}
    assert {text for text in texts if text.startswith("rulebound")} == {"rulebound.logic"}
    assert pickle.loads(pickle.dumps(things))[4].luts.head == circuit.summary().luts.head > 0


@pytest.mark.parametrize("name", ["dense", "conv", "sequential"])
def test_files_of_the_first_release_open_whole(name):
    plain, (fresh, _) = torch.load(OLD / "plain.pt")[name], models()[name]
    whole = migrate.load(OLD / "whole.pt")[name]
    fresh.load_state_dict(plain["state"])
    for model in (fresh, whole["model"], pickle.loads(pickle.dumps(whole["model"]))):
        torch.testing.assert_close(model(plain["x"]), plain["soft"])
        assert torch.equal(logic.to_circuit(model).scores(plain["x"]), plain["hard"])
        fresh.load_state_dict(model.state_dict())
    for circuit in (whole["circuit"], logic.Circuit.load(OLD / f"{name}.circuit")):
        assert torch.equal(circuit.scores(plain["x"]), plain["hard"])


class OnMps(torch.Tensor):
    """Stands for a tensor on `mps`, and fails where that would give wrong numbers."""

    is_mps = True

    def to(self, *targets):
        assert torch.float64 not in targets, "a move from mps to float64 in one step"
        return self.as_subclass(torch.Tensor).to(*targets)


def test_thresholds_leave_mps_in_two_steps():
    encoder = logic.ThermometerEncoder([0.25, 3])
    encoder.thresholds = encoder.thresholds.float().as_subclass(OnMps)
    encoder._apply(lambda tensor: tensor.to("cpu", tensor.dtype if tensor.numel() == 0 else torch.float64))
    assert encoder.thresholds.dtype == torch.float64 and encoder.thresholds.tolist() == [0.25, 3]
