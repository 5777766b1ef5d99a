import math

import pytest
import torch
from torch import nn

from rulebound import ModelError, logic
from rulebound.logic.kernels import choose
from tests.logic.helpers import LAYERS, TRUTH, assert_matches_reference, random_conv_net, random_net, reference

both = pytest.mark.parametrize("kind", ["iwp", "op"])
LAYOUTS = {
    "rows": lambda x: x,
    "columns": lambda x: x.T.contiguous().T,
    "strided": lambda x: x.repeat_interleave(2, 0).repeat_interleave(3, 1)[1::2, 2::3],
    "expanded": lambda x: x[:1].expand_as(x),
}


@both
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("batch", "features", "gates"), [(1, 1, 1), (1, 256, 128), (16, 16, 16), (37, 45, 67), (50, 3, 7)]
)
def test_layer_matches_the_formula(kind, dtype, layout, batch, features, gates):
    layer = LAYERS[kind](gates, features, init="gaussian").to(dtype)
    assert_matches_reference(layer, LAYOUTS[layout](torch.rand(batch, features, dtype=dtype)).requires_grad_())


@both
@pytest.mark.parametrize("straight_through", [False, True])
@pytest.mark.parametrize("widths", [[3], [50, 9], [20, 61, 61, 8, 33]])
@pytest.mark.parametrize("input_gradient", [False, True])
def test_network_matches_the_formula(kind, straight_through, widths, input_gradient):
    net = random_net(21, widths, parametrization=kind, straight_through=straight_through, tau=1.5, bias=0.25)
    x = torch.rand(41, 21, requires_grad=input_gradient)
    assert_matches_reference(net, x)
    assert_matches_reference(net, x, nn.Sequential(*net.steps()))


@both
def test_gradients_match_finite_differences(kind):
    net = random_net(5, [7, 6], parametrization=kind).double()
    names, weights = zip(*net.named_parameters(), strict=True)

    def run(x, *values):
        return torch.func.functional_call(net, dict(zip(names, values, strict=True)), x)

    assert torch.autograd.gradcheck(run, (torch.rand(3, 5, dtype=torch.float64, requires_grad=True), *weights))


@both
@pytest.mark.parametrize("straight_through", [False, True])
def test_path_for_other_devices_matches_the_formula(kind, straight_through):
    net = random_conv_net(parametrization=kind, straight_through=straight_through).double()
    layers, planes = [part for layer in net.layers for part in layer.unpack()], nn.Sequential(*net.steps()[2:])
    x = torch.rand(5, 6, 7, 6, dtype=torch.float64, requires_grad=True)
    assert_matches_reference(planes, x, lambda x: net.head.scores(choose.run_formula(x, layers, 3), 30))


@both
def test_extreme_weights_match_the_formula_and_stay_within_0_and_1(kind):
    layer = LAYERS[kind](500, 30, init="gaussian")
    layer.weight.data *= torch.logspace(-6, 5, 500)[:, None]
    x = torch.rand(64, 30).mul(2).sub(0.5).clamp(0, 1)
    assert_matches_reference(layer, x)
    assert 0 <= layer(x).min() <= layer(x).max() <= 1


@both
def test_nan_weight_reaches_only_its_gate(kind):
    layer = LAYERS[kind](20)
    layer.weight.data[7, 2] = math.nan
    assert layer(torch.rand(3, 40)).isnan().any(0).nonzero().tolist() == [[7]]


def test_each_of_the_16_functions_has_its_number():
    layer = logic.OriginalParametrizationLayer(16)
    layer.weight.data = 200 * torch.eye(16)
    corners = torch.tensor([[0.0, 0], [0, 1], [1, 0], [1, 1]]).repeat(1, 16)
    assert layer(corners).T.tolist() == TRUTH.tolist() == layer.truth_tables().int().tolist()
    assert layer.tables().tolist() == TRUTH.tolist()


def test_sum_backward_and_frozen_layers():
    net, x = random_net(), torch.rand(40, 13)
    net.layers[1].requires_grad_(False)
    for model in (net, net.layers[0]):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        found, expected = (torch.autograd.grad(y.sum(), weights) for y in (model(x), reference(model, x)))
        torch.testing.assert_close(found, expected)


def test_initialisation():
    weight = logic.InputWiseGateLayer(20000).weight
    torch.testing.assert_close(weight.mean(0), torch.tensor([-1.2, -1.2, 1.2, 1.2]), atol=0.01, rtol=0)
    torch.testing.assert_close(weight.std(0), torch.full((4,), 0.25), atol=0.01, rtol=0)
    assert logic.OriginalParametrizationLayer(2).weight.tolist() == [[0, 0, 0, 5] + [0] * 12] * 2
    for layer in LAYERS.values():
        assert layer(20000, init="gaussian").weight.std().item() == pytest.approx(1, abs=0.02)
        assert (layer(100).truth_tables() == torch.tensor([False, False, True, True])).all()


@pytest.mark.parametrize(("gates", "features"), [(50, 100), (50, 77), (50, 50), (500, 7), (10, 100), (9, 2)])
def test_random_wiring_uses_every_input_it_can_and_follows_the_seed(gates, features):
    def wiring(seed):
        torch.manual_seed(seed)
        return logic.InputWiseGateLayer(gates, features).wiring

    assert len(wiring(1).unique()) == min(features, 2 * gates)
    assert (wiring(1)[:, 0] != wiring(1)[:, 1]).all()
    assert torch.equal(wiring(1), wiring(1)) and not torch.equal(wiring(1), wiring(2))


def test_default_wiring_reads_neighbouring_columns():
    assert logic.InputWiseGateLayer(num_gates=3).wiring.tolist() == [[0, 1], [2, 3], [4, 5]]


def test_group_sum():
    x = torch.tensor([[1.0, 1, 0, 1, 0, 0]])
    assert logic.GroupSum(3, 2, 1)(x).tolist() == [[2, 1.5, 1]]
    assert logic.GroupSum(2)(torch.ones(1, 1600)).tolist() == [[40, 40]]
    assert logic.GroupSum(1)(x).item() == 0
    assert logic.GroupSum(1, tau=2, bias=0)(x.bool()).item() == 1.5


def test_straight_through_output_is_the_circuit():
    net, x = random_net(), torch.rand(30, 13).round()
    net.straight_through = True
    torch.testing.assert_close(net(x), logic.to_circuit(net).scores(x))


@both
def test_training_learns_a_rule_that_survives_hardening(kind):
    x = torch.rand(256, 6).round()
    y = (x[:, 0].bool() ^ x[:, 1].bool() | x[:, 2].bool() & x[:, 3].bool()).long()
    net = logic.LogicNet(6, [64] * 4, 2, kind)
    optimizer = torch.optim.Adam(net.parameters(), 0.1)
    for step in range(300):
        net.straight_through = step >= 250
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()
    assert torch.equal(logic.to_circuit(net).predict(x), y)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: logic.InputWiseGateLayer(0), "num_gates"),
        (lambda: logic.InputWiseGateLayer(2.5), "num_gates"),
        (lambda: logic.InputWiseGateLayer(10**12), "num_gates"),
        (lambda: logic.InputWiseGateLayer(4, init="zeros"), "residual"),
        (lambda: logic.InputWiseGateLayer(4)(torch.rand(2, 9)), r"\[\.\.\., 8\], not \[2, 9\]"),
        (lambda: logic.InputWiseGateLayer(1)([[0, 1]]), "must be a tensor"),
        (lambda: logic.InputWiseGateLayer(1)(torch.rand(1, 2, device="meta")), "meta"),
        (lambda: logic.GateLayer(4), "InputWiseGateLayer"),
        (lambda: logic.GroupSum(3)(torch.rand(2, 10)), "multiple of 3"),
        (lambda: logic.GroupSum(3, tau=0), "tau"),
        (lambda: logic.LogicNet(8, [10], 3), "multiple of 3"),
        (lambda: logic.LogicNet(8, [], 3), "widths"),
        (lambda: logic.LogicNet(8, 9, 3), "widths"),
        (lambda: logic.LogicNet(8, [10**7] * 1000, 10), "sum of the widths"),
        (lambda: logic.LogicNet(8, [9], 3, "lut"), "iwp"),
        (lambda: logic.LogicNet(8, [9], 3)(torch.rand(2, 4)), "8 features"),
        (lambda: logic.LogicNet(8, [9], 3, encoder=logic.ThermometerEncoder.fit(torch.rand(9, 4), 2)), "raw features"),
    ],
)
def test_mistakes_get_clear_errors(action, message):
    with pytest.raises(ModelError, match=message):
        action()


@pytest.mark.parametrize("wire", [-1, 40, 2**32])
def test_edited_wiring_is_used_and_checked(wire):
    net, x = random_net(), torch.rand(5, 13)
    net(x)
    net.layers[1].wiring[-1, 1] = wire
    for action in (lambda: net(x), lambda: logic.to_circuit(net)):
        with pytest.raises(ModelError, match="from 0 to 39"):
            action()
    net.layers[1].wiring[:, 1] = 3
    assert_matches_reference(net, x)
    net.layers[1].wiring = net.layers[1].wiring[:5]
    with pytest.raises(ModelError, match="wiring of gate layer 1"):
        net(x)
