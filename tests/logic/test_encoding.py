import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rulebound import ModelError, logic
from rulebound.logic import ThermometerEncoder, thermometer_encode
from rulebound.logic.encoding import thermometer
from rulebound.logic.encoding.device_check import check_on_device
from tests.logic.helpers import assert_matches_reference, on_and_beside, random_net, reference


def test_example_of_the_description():
    assert thermometer_encode(torch.tensor([[0.7]]), num_thresholds=4).tolist() == [[1, 1, 1, 0]]
    assert thermometer_encode(torch.tensor(0.7), 4).tolist() == [1, 1, 1, 0]
    bits = thermometer_encode(torch.rand(2, 3, 32, 32), num_thresholds=15)
    assert bits.shape == (2, 3 * 32 * 32 * 15)
    assert logic.InputWiseGateLayer(num_gates=128)(bits[:, :256]).shape == (2, 128)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("count", [1, 4, 15, 16, 40])
def test_uniform_bits_are_strict_comparisons_with_a_feature_adjacent(dtype, count):
    levels = [level / (count + 1) for level in range(1, count + 1)]
    x = torch.cat([torch.rand(count, 2, dtype=dtype), torch.tensor(levels, dtype=dtype)[:, None]], 1).T
    expected = torch.stack([x > level for level in levels], -1).flatten(1).to(dtype)
    torch.testing.assert_close(thermometer_encode(x, count), expected)
    torch.testing.assert_close(ThermometerEncoder(count)(x), expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "uint8", "int16", "int64"])
def test_given_thresholds_are_exact_alone_and_inside_a_network(dtype):
    thresholds = np.array([[0.1, 3.9999999999, 200], [-7.5, 0, 2.0**24 + 1], [1, 1, 0.7]])
    encoder, x = ThermometerEncoder(thresholds=thresholds), torch.from_numpy(on_and_beside(thresholds, 99, dtype))
    assert torch.equal(encoder(x).double(), reference(encoder, x))
    net = random_net(3, encoder=encoder)
    assert_matches_reference(net, x, tolerance=1e-5)


def test_fitted_thresholds_are_quantiles():
    x = torch.randn(8000, 3) * torch.tensor([1, 100, 1e-3])
    shares = ThermometerEncoder.fit(x, num_thresholds=7)(x).mean(0).view(3, 7)
    torch.testing.assert_close(shares, torch.arange(7, 0, -1).expand(3, 7) / 8, atol=1e-3, rtol=0)


@settings(max_examples=100, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.integers(0, 255), st.integers(1, 60)), min_size=1, max_size=20), st.integers(1, 9))
def test_fit_fills_every_bin_it_can_whatever_the_dtype_and_shape(runs, count):
    values = np.repeat(*np.array(runs).T).repeat(2)
    thresholds = ThermometerEncoder.fit(values[:, None], count).thresholds[0].numpy()
    assert len(set(np.searchsorted(thresholds, values))) == min(count + 1, len(set(values)))
    for dtype in (np.uint8, np.float32):
        shared = ThermometerEncoder.fit(values.astype(dtype).reshape(2, -1), count, per_feature=False)
        assert shared.thresholds.tolist() == thresholds.tolist()


@pytest.mark.parametrize("background", [0, 100.5, 255])
def test_a_dominant_value_gets_one_bin(background):
    x = np.append(np.full(9000, background), np.linspace(1, 200, 700))[:, None]
    sizes = ThermometerEncoder.fit(x, 7)(torch.tensor(x)).sum(1).long().bincount().sort().values
    assert sizes[1:-1].tolist() == pytest.approx([700 / 6.5] * 6, abs=1)
    assert sizes[0] > 25 and sizes[0] + sizes[-1] - 9000 == pytest.approx(700 / 13, abs=1)  # Half a bin beside it.


def test_fit_on_finite_values_whose_sum_overflows():
    assert ThermometerEncoder.fit([[2.0**1023], [1.5 * 2.0**1023]], 1).thresholds.item() == 1.25 * 2.0**1023


def test_fit_on_few_distinct_values():
    tiny = np.nextafter(np.float32(1), np.float32(2))
    x = np.array([[5, 0, 0, tiny], [5, 1, 2, np.nextafter(tiny, np.float32(2))], [5, 1, 9, tiny]], np.float32)
    encoder = ThermometerEncoder.fit(x, 4)
    assert encoder.thresholds[:3].tolist() == [[5] * 4, [0.5] * 4, [1, 1, 5.5, 5.5]]
    assert encoder(torch.tensor(x))[:, -1].tolist() == [0, 1, 0]
    assert ThermometerEncoder.fit(x[:, 1] > 0, 1).thresholds.tolist() == [[0.5]]


def test_shapes():
    encoder = ThermometerEncoder.fit(torch.rand(50, 1, 2, 3), 4)
    for shape, batch in [((6,), ()), ((0, 6), (0,)), ((4, 5, 6), (4, 5)), ((7, 1, 2, 3), (7,)), ((7, 2, 3), (7,))]:
        assert encoder(torch.rand(shape)).shape == (*batch, 24)
    assert ThermometerEncoder(4)(torch.rand(0, 2, 3)).shape == (0, 24)


def test_thresholds_survive_casts_and_load_into_a_fresh_encoder():
    fitted = ThermometerEncoder.fit(torch.randn(50, 3, dtype=torch.float64) + 1e9, 4)
    fresh = ThermometerEncoder(4)
    fresh.load_state_dict(fitted.state_dict())
    assert torch.equal(fresh.half().float().thresholds, fitted.thresholds)
    assert fresh(torch.full((1, 3), 2e9)).all()
    with pytest.raises(ModelError, match="size mismatch"):
        ThermometerEncoder(5).load_state_dict(fitted.state_dict())


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int64, torch.float32, torch.bfloat16])
def test_bytes_given_to_unit_thresholds_are_an_error(dtype):
    pixels = torch.randint(256, (600, 13)).to(dtype)
    with pytest.raises(ModelError, match="divide by 255"):
        thermometer_encode(pixels)
    for encoder in (ThermometerEncoder(3), ThermometerEncoder([0.2, 0.5]), ThermometerEncoder.fit(pixels / 255, 3)):
        net = random_net(encoder=encoder)
        for run in (encoder, net, logic.to_circuit(net).predict):
            with pytest.raises(ModelError, match="divide by 255"):
                run(pixels)
    assert ThermometerEncoder(3, check_range=False)(pixels).mean() > 0.9


def test_scaled_pixels_given_to_byte_thresholds_are_an_error():
    pixels = torch.randint(256, (50, 64), dtype=torch.uint8)
    net = random_net(64, encoder=ThermometerEncoder.fit(pixels, 3))
    for run in (net, logic.to_circuit(net).scores):
        with pytest.raises(ModelError, match="unscaled"):
            run(pixels / 255)
        assert torch.equal(run(torch.zeros(2, 64)), run(torch.zeros(2, 64, dtype=torch.uint8)))


def test_nan_is_an_error_that_names_its_place():
    net, x = random_net(encoder=ThermometerEncoder([-1, 5])), torch.randn(700, 13)
    x[650, 4] = torch.nan
    for run in (net, net.encoder, logic.to_circuit(net).counts, lambda x: ThermometerEncoder.fit(x, 3)):
        with pytest.raises(ModelError, match="Feature 4 of sample 650"):
            run(x)


@pytest.mark.parametrize(
    "action",
    [
        lambda: ThermometerEncoder(0),
        lambda: ThermometerEncoder(10**10),
        lambda: ThermometerEncoder(3, thresholds=[0.5]),
        lambda: ThermometerEncoder(thresholds=[]),
        lambda: ThermometerEncoder(thresholds=[[1, 2], [3]]),
        lambda: ThermometerEncoder(thresholds=[np.nan]),
        lambda: ThermometerEncoder.fit(np.empty((0, 3))),
        lambda: ThermometerEncoder.fit([["a"]]),
        lambda: ThermometerEncoder.fit(torch.rand(9, 3))(torch.rand(2, 4)),
    ],
)
def test_mistakes_are_refused(action):
    with pytest.raises(ModelError):
        action()


def test_on_a_device_a_training_batch_is_judged_at_the_next_call_and_any_other_at_once():
    limits, good = logic.ThermometerEncoder(3).limits, torch.rand(4, 5)

    def after_training(x, is_training):
        for _ in range(2):
            check_on_device(good, limits, True)
        check_on_device(x, limits, is_training)

    after_training(reused := good.index_fill(0, torch.tensor(2), torch.nan), True)
    reused.copy_(good)
    with pytest.raises(ModelError, match=r"batch before this one.* of sample 2 is NaN"):
        check_on_device(reused, limits, True)
    with pytest.raises(ModelError, match=r"^The thresholds are for values in 0\.\.1"):
        check_on_device(255 * good, limits, True)  # As on the first call.
    for x, is_training in (255 * good, False), (255 * good[:3], True), ((255 * good).byte(), True):
        with pytest.raises(ModelError, match=r"^The thresholds are for values in 0\.\.1"):
            after_training(x, is_training)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64])
def test_bits_for_a_device_equal_those_of_the_cpu(dtype):
    x = torch.randint(256, (9, 4)).to(dtype)
    for encoder in logic.ThermometerEncoder.fit(x, 3), logic.ThermometerEncoder(thresholds=[7.5, 100]):
        bits = thermometer._gate_major_bits(x, encoder.levels(x))
        torch.testing.assert_close(bits, encoder(x), rtol=0, atol=0)
        assert bits.T.is_contiguous()
