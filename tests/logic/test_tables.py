"""Gates with more than two inputs, and learned wiring."""

import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rulebound import ModelError, logic
from rulebound.logic.kernels import choose
from tests.logic.helpers import assert_matches_reference, hard_counts, random_net

every_kind = pytest.mark.parametrize(
    ("inputs", "wiring"), [(2, "learned"), (3, "random"), (4, "learned"), (5, "random"), (6, "random"), (6, "learned")]
)


@every_kind
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_kernels_and_the_plain_path_match_the_formula(inputs, wiring, dtype):
    net = random_net(9, [21, 12], inputs=inputs, wiring=wiring, tau=1).to(dtype)
    x = torch.rand(37, 9, dtype=dtype)
    x[:20] = x[:20].round()  # Whole tiles of bits are looked up.
    for needs_gradient, net.straight_through in itertools.product([False, True], repeat=2):
        assert_matches_reference(net, x.requires_grad_(needs_gradient))
    assert_matches_reference(net, x, nn.Sequential(*net.steps()))
    parts = [part for layer in net.layers for part in layer.unpack()]
    assert_matches_reference(net, x, lambda x: choose.run_formula(x, parts, 3))
    assert torch.equal(net.layers[0](x[:1]), net.layers[0](x[[0, 30]])[:1])


@every_kind
def test_threads_change_no_gradient(set_threads, inputs, wiring):
    set_threads(3)
    net = random_net(9, [1401, 33], inputs=inputs, wiring=wiring, encoder=logic.ThermometerEncoder(2))
    assert_matches_reference(net, torch.rand(230 if inputs < 5 else 50, 9), tolerance=1e-4)


@every_kind
def test_circuits_keep_their_tables(tmp_path, inputs, wiring):
    net = random_net(30, [90, 60], inputs=inputs, wiring=wiring, encoder=logic.ThermometerEncoder(3))
    x = torch.rand(700, 30)
    logic.to_circuit(net).save(tmp_path / "model.circuit")
    circuit = logic.Circuit.load(tmp_path / "model.circuit")
    np.testing.assert_array_equal(circuit.counts(x), hard_counts(net, x))
    assert circuit.num_gates <= 150 and (inputs == 2 or circuit.summary().gates_by_type[f"lut{inputs}"] > 20)


@st.composite
def small_networks(draw):
    """With repeated inputs, constants and tables that ignore inputs."""
    layers, width = [], draw(st.integers(1, 7))
    torch.manual_seed(draw(st.integers(0, 1000)))
    for inputs in draw(st.lists(st.integers(2, 6), min_size=1, max_size=4)):
        layers.append(layer := logic.InputWiseGateLayer(draw(st.integers(1, 9)), width, inputs=inputs))
        layer.wiring = torch.randint(width, layer.wiring.shape)
        read = torch.arange(2**inputs) & torch.randint(2**inputs, (layer.num_gates, 1)).bitwise_or(
            draw(st.sampled_from([0, 5, 63]))
        )
        layer.weight.data = torch.randn(layer.weight.shape).gather(1, read)
        width = layer.num_gates
    return nn.Sequential(*layers)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(small_networks())
def test_simplifying_tables_changes_no_output(model):
    x = np.array(list(itertools.product([False, True], repeat=model[0].in_features)))
    np.testing.assert_array_equal(logic.to_circuit(model).counts(x), hard_counts(model, x))


def test_equal_and_opposite_tables_merge():
    layer = logic.InputWiseGateLayer(3, 6, inputs=6)
    table = torch.randn(64).sign()
    layer.weight.data = torch.stack([table, -table, table.view([2] * 6).permute(5, 4, 3, 2, 1, 0).flatten()])
    layer.wiring = torch.tensor([[0, 1, 2, 3, 4, 5]] * 2 + [[5, 4, 3, 2, 1, 0]])
    assert logic.to_circuit(layer).num_gates == 1


@pytest.mark.parametrize("features", [2, 3, 8, 9, 30])
def test_random_wiring_repeats_no_pair_while_others_are_unused(features):
    pairs = math.comb(features, 2)
    for gates in {1, features // 2 + 1, features - 1, features, pairs - 1 or 1, pairs, pairs + 1, 3 * pairs + 2}:
        wiring = logic.InputWiseGateLayer(gates, features).wiring
        uses = wiring.sort(1).values.unique(dim=0, return_counts=True)[1]
        assert len(uses) == min(gates, pairs) and uses.max() - uses.min() <= 1


@pytest.mark.parametrize(
    ("gates", "features"), [(5, 100), (17, 100), (60, 100), (100, 100), (500, 7), (3, 6), (4, 3), (9, 1)]
)
def test_wide_gates_use_every_input_and_none_twice(gates, features):
    wiring = logic.InputWiseGateLayer(gates, features, inputs=6).wiring
    assert len(wiring.unique()) == min(features, 6 * gates)
    assert all(len(set(row)) == min(6, features) for row in wiring.tolist())


def test_residual_tables_pass_their_first_input_on():
    layer, x = logic.InputWiseGateLayer(9, inputs=5), torch.rand(20, 45) > 0.5
    assert torch.equal(logic.to_circuit(layer).counts(x).bool(), x[:, ::5])


@pytest.mark.parametrize("kind", ["iwp", "op"])
def test_learned_wiring_finds_the_inputs_that_matter(kind):
    x = torch.rand(512, 40).round()
    y, accuracies = x[:, [7]] * x[:, [31]], {}
    for wiring in ("random", "learned"):
        net = logic.LogicNet(40, [6], 1, kind, wiring=wiring, tau=1)
        optimizer = torch.optim.Adam(net.parameters(), 0.1)
        for _ in range(200):
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(net(x), y).backward()
            optimizer.step()
        accuracies[wiring] = (logic.to_circuit(net).predict(x) == y[:, 0]).float().mean()
    assert accuracies["random"] < 0.9 and accuracies["learned"] == 1


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: logic.OriginalParametrizationLayer(4, inputs=3), "OP gates have two inputs"),
        (lambda: logic.LogicNet(8, [9], 3, "op", inputs=6), "OP gates have two inputs"),
        (lambda: logic.InputWiseGateLayer(4, inputs=7), "from 2 to 6"),
        (lambda: logic.InputWiseGateLayer(4, inputs=1), "from 2 to 6"),
        (lambda: logic.InputWiseGateLayer(4, wiring="best"), "learned"),
        (lambda: logic.InputWiseGateLayer(10**7, 9, wiring="learned"), "candidates"),
        (lambda: random_net().load_state_dict(random_net(wiring="learned").state_dict()), 'wiring="learned"'),
        (lambda: random_net(inputs=4).load_state_dict(random_net(parametrization="op").state_dict()), "size mismatch"),
    ],
)
def test_mistakes_get_clear_errors(action, message):
    with pytest.raises(ModelError, match=message):
        action()
