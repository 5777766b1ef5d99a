import copy
import itertools
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from rulebound import ModelError, logic
from rulebound.logic.circuits import engine
from tests.logic.helpers import hard_counts, on_and_beside, random_conv_net, random_net


def fixed_layer(inputs, gates):
    """A layer of `(function, first input, second input)`."""
    layer = logic.OriginalParametrizationLayer(len(gates), inputs)
    layer.weight.data = torch.eye(16)[[function for function, _, _ in gates]]
    layer.wiring = torch.tensor([wires for _, *wires in gates])
    return layer


def all_inputs(count):
    return np.array(list(itertools.product([False, True], repeat=count)))


@st.composite
def small_networks(draw):
    layers, width = [], draw(st.integers(1, 4))
    for _ in range(draw(st.integers(1, 5))):
        wire = st.integers(0, width - 1)
        layers.append(
            fixed_layer(width, draw(st.lists(st.tuples(st.integers(0, 15), wire, wire), min_size=1, max_size=6)))
        )
        width = layers[-1].num_gates
    return nn.Sequential(*layers)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(small_networks())
def test_simplifying_changes_no_output(model):
    x, circuit = all_inputs(model[0].in_features), logic.to_circuit(model)
    np.testing.assert_array_equal(circuit.counts(x), hard_counts(model, x))
    assert circuit.num_gates <= sum(layer.num_gates for layer in model)


def test_every_gate_of_every_two_gates_is_right():
    first = fixed_layer(2, [(function, 0, 1) for function in range(16)])
    model = nn.Sequential(first, fixed_layer(16, list(itertools.product(range(16), repeat=3))))
    np.testing.assert_array_equal(logic.to_circuit(model).counts(all_inputs(2)), hard_counts(model, all_inputs(2)))


def test_constants_wires_twins_and_dead_gates_go():
    # a & b, its inverse with swapped inputs, a constant, a wire, and a gate that nothing reads.
    first = fixed_layer(4, [(1, 0, 1), (14, 1, 0), (15, 0, 0), (12, 2, 0), (6, 2, 3)])
    summary = logic.to_circuit(nn.Sequential(first, fixed_layer(5, [(7, 0, 1), (1, 1, 2), (6, 0, 3)]))).summary()
    assert summary == logic.CircuitSummary(2, 2, {"and": 1, "and_not": 0, "nor": 0, "xor": 1}, [1, 1], 3, 3)
    assert "2 gates of depth 2" in str(summary)
    assert logic.to_circuit(logic.LogicNet(9, [40] * 3, 2)).num_gates == 0  # Residual gates are wires.


@pytest.mark.parametrize("kind", ["iwp", "op"])
@pytest.mark.parametrize("samples", [0, 1, 63, 64, 513, 1100])
@pytest.mark.parametrize(("features", "classes", "size"), [(5, 1, 1), (70, 3, 47), (131, 17, 16), (64, 2, 600)])
def test_counts_equal_the_hardened_network(kind, samples, features, classes, size):
    net = random_net(features, [150, 99, classes * size], classes, parametrization=kind)
    x, circuit = torch.rand(samples, features).numpy() > 0.5, logic.to_circuit(net)
    expected = hard_counts(net, x)
    np.testing.assert_array_equal(circuit.counts(x), expected, strict=True)
    np.testing.assert_array_equal(circuit.counts(logic.pack_bits(x)), expected, strict=True)
    if classes > 1:
        np.testing.assert_array_equal(circuit.predict(x), expected.argmax(1), strict=True)  # The first of a tie.


def test_counts_reach_the_group_size():
    for size in (15, 16, 255, 256, 70000):
        circuit = logic.to_circuit(logic.LogicNet(1, [size], 1, "op"))
        assert circuit.counts([[0], [1]]).tolist() == [[0], [size]]


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "float32", ">f4"])
def test_any_dtype_and_memory_order(dtype):
    net = random_net(70)
    x, circuit = (torch.rand(600, 70).numpy() > 0.5).astype(dtype), logic.to_circuit(net)
    frozen = np.broadcast_to(x[3], x.shape)
    misaligned = np.frombuffer(b"\0" + x.tobytes(), dtype, offset=1).reshape(x.shape)
    records = np.zeros(x.shape, [("x", dtype), ("pad", "u1")])
    records["x"] = x
    for view in (
        x,
        np.asfortranarray(x),
        x[::2],
        x[::-1, ::-1],
        np.repeat(x, 2, 1)[:, ::2],
        frozen,
        misaligned,
        records["x"],
    ):
        np.testing.assert_array_equal(circuit.counts(view), hard_counts(net, view.astype(bool)))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64", "uint8", "int16", "int64"])
def test_features_on_a_threshold(dtype):
    thresholds = np.sort(np.random.default_rng(0).uniform(-50, 300, (40, 4)).round(1))
    thresholds[:9, 1] = thresholds[:9, 2] = thresholds[:9, 1].round()
    net = random_net(40, [300, 120], encoder=logic.ThermometerEncoder(thresholds))
    x, circuit = on_and_beside(thresholds, 700, dtype), logic.to_circuit(net)
    np.testing.assert_array_equal(circuit.counts(x), hard_counts(net, x))
    np.testing.assert_array_equal(circuit.counts(logic.pack_bits(net.encoder(torch.tensor(x)))), hard_counts(net, x))
    half = torch.tensor(x).bfloat16()
    np.testing.assert_array_equal(circuit.counts(half), hard_counts(net, half))


def test_packed_layout_is_numpys():
    x = torch.rand(21, 5).numpy() > 0.5
    np.testing.assert_array_equal(logic.pack_bits(x).data, np.packbits(x.T, axis=1, bitorder="little"), strict=True)


def test_threads_and_chunks_change_nothing(set_threads, monkeypatch):
    monkeypatch.setattr(engine, "_WORK_PER_CALL", 1)
    net, x = random_net(), torch.rand(5000, 13).numpy() > 0.5
    circuit = logic.to_circuit(net)
    for threads in (1, 3, 2):
        set_threads(threads)
        for form in (x, logic.pack_bits(x)):
            np.testing.assert_array_equal(circuit.counts(form), hard_counts(net, x))


def test_convolutions_harden():
    net, x = random_conv_net(), torch.randint(256, (70, 2, 7, 6), dtype=torch.uint8)
    for model in (net, nn.Sequential(*net.steps())):
        np.testing.assert_array_equal(logic.to_circuit(model).counts(x), hard_counts(net, x))
    model = nn.Sequential(
        logic.ConvGateLayer(2, 4, (2, 3), stride=(1, 2), padding=2, parametrization="op", init="gaussian"),
        logic.OrPool((3, 1)),
        nn.Sequential(nn.Flatten(), nn.Dropout().eval(), logic.GroupSum(4)),
    )
    np.testing.assert_array_equal(logic.to_circuit(model, (2, 7, 6)).counts(x > 200), hard_counts(model, x > 200))


def test_results_follow_the_input_in_type_and_batch_shape():
    net, x = random_net(12, tau=3, bias=-2), torch.rand(2, 5, 12).round()
    circuit = logic.to_circuit(net)
    expected = torch.tensor(hard_counts(net, x)).view(2, 5, 3)
    torch.testing.assert_close(circuit.counts(x.requires_grad_()), expected)
    torch.testing.assert_close(circuit.scores(x), expected / 3 - 2)
    torch.testing.assert_close(circuit.scores(x.double()), expected.double() / 3 - 2)
    torch.testing.assert_close(circuit.predict(x[0].view(5, 3, 4)), expected[0].argmax(1))
    assert circuit.predict(x[1, 2].tolist()) == expected[1, 2].argmax().item()
    for other in (copy.deepcopy(circuit), pickle.loads(pickle.dumps(circuit))):
        torch.testing.assert_close(other.counts(x), expected)


@pytest.mark.parametrize(("bias", "cutoff"), [(None, 7), (-2.5, 7), (-2, 6), (1, -1), (-9, 14)])
def test_a_single_score_predicts_its_sign(bias, cutoff):
    x, circuit = np.tri(15, 14, -1), logic.to_circuit(nn.Sequential(logic.GroupSum(1, 3, bias)), (14,))
    assert circuit.predict(x).tolist() == [count > cutoff for count in range(15)]
    assert circuit.predict(x).tolist() == (circuit.scores(x)[:, 0] > 0).tolist()


def test_hardening_leaves_the_model_and_the_circuit_apart():
    net, x = random_net(encoder=logic.ThermometerEncoder(3)), torch.rand(50, 13)
    before, expected, seed = copy.deepcopy(net.state_dict()), hard_counts(net, x), torch.get_rng_state()
    circuit = logic.to_circuit(net)
    torch.testing.assert_close(net.state_dict(), before, rtol=0, atol=0)
    assert net.training and not net.straight_through and torch.equal(seed, torch.get_rng_state())
    for tensor in net.state_dict().values():
        tensor.zero_()
    np.testing.assert_array_equal(circuit.counts(x), expected)


@pytest.mark.parametrize(("dtype", "value"), [("uint8", 255), ("int64", -1), ("float32", 0.5), ("float32", np.nan)])
def test_non_binary_input_is_an_error(dtype, value):
    x = np.zeros((1000, 70), dtype)
    x[777, 69] = value
    for run in (logic.to_circuit(random_net(70, [3], 3)).predict, logic.pack_bits):
        with pytest.raises(ModelError, match="Feature 69 of sample 777"):
            run(x)


def _diverged():
    net = random_net()
    net.layers[1].weight.data[0, 0] = torch.nan
    return net


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: logic.to_circuit(nn.Sequential(nn.Linear(2, 2))), "Linear has no circuit"),
        (lambda: logic.to_circuit(_diverged()), "NaN"),
        (lambda: logic.to_circuit(logic.to_circuit(random_net())), "not a Circuit"),
        (lambda: logic.to_circuit(logic.ConvGateLayer(1, 2)), "input_shape"),
        (lambda: logic.to_circuit(logic.ConvGateLayer(1, 10**4), (1, 1000, 1000)), "limit"),
        (lambda: logic.to_circuit(nn.Sequential(*[logic.InputWiseGateLayer(4)] * 2)), "Step 1"),
        (lambda: logic.to_circuit(nn.Sequential(random_net(), logic.GroupSum(1))), "GroupSum last"),
        (lambda: logic.to_circuit(random_net()).predict(np.zeros((4, 12))), "13 features"),
        (lambda: logic.to_circuit(random_net()).predict(logic.pack_bits(np.zeros((4, 12)))), "13 packed bits"),
        (lambda: logic.PackedBits(np.zeros((13, 1), np.uint8), 9), r"\[bits, 2\]"),
    ],
)
def test_mistakes_get_clear_errors(action, message):
    with pytest.raises(ModelError, match=message):
        action()
