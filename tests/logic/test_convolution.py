import pytest
import torch
from torch import nn

from rulebound import ModelError, logic
from tests.logic.helpers import assert_matches_reference, random_conv_net


@pytest.mark.parametrize("kind", ["iwp", "op"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"kernel_size": 1, "depth": 1},
        {"kernel_size": (2, 3), "stride": (2, 1), "padding": (0, 2), "depth": 2},
        {"padding": 1, "pool": 2, "depth": 4},
        {"kernel_size": 5, "padding": 2, "stride": 2, "pool": (3, 2)},
    ],
)
def test_convolution_matches_the_formula(kind, options):
    layer = logic.ConvGateLayer(3, 4, parametrization=kind, init="gaussian", **options).double()
    x = torch.rand(19, 11, 9, 3, dtype=torch.float64).permute(0, 3, 1, 2)
    assert_matches_reference(layer, x.requires_grad_())


def test_network_with_encoder_matches_the_formula():
    net, x = random_conv_net(), torch.randint(256, (35, 2, 7, 6), dtype=torch.uint8)
    net.straight_through = True  # Hardened gates tie exactly in a pool, as they do in the reference.
    assert_matches_reference(net, x)
    assert_matches_reference(net, x.long())
    assert_matches_reference(net, x, nn.Sequential(*net.steps()))


def test_network_without_encoder_gives_input_gradients():
    net = logic.ConvLogicNet((2, 8, 8), [6, 3], [20, 12], 3, kernel_size=[5, 3], pool=[1, 2], init="gaussian").double()
    assert_matches_reference(net, torch.rand(21, 2, 8, 8, dtype=torch.float64, requires_grad=True))


def test_pooling_in_the_kernel_equals_a_separate_pool():
    pooled, plain, x = logic.ConvGateLayer(2, 3, pool=2), logic.ConvGateLayer(2, 3), torch.rand(2, 5, 2, 9, 8)
    plain.weight, plain.wiring = pooled.weight, pooled.wiring
    assert torch.equal(pooled(x), logic.OrPool(2)(plain(x)))
    assert pooled(x[0, 0]).shape == (3, 3, 3) and pooled(x[0, :0]).shape == (0, 3, 3, 3)


def test_bit_planes_have_a_channel_for_each_threshold():
    x = torch.rand(4, 2, 3, 5)
    expected = torch.stack([x[:, channel] > level for channel in range(2) for level in (0.25, 0.5, 0.75)], 1)
    assert torch.equal(logic.BitPlanes((2, 3, 5))(logic.thermometer_encode(x, 3)).bool(), expected)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: logic.ConvGateLayer(2, 3)(torch.rand(1, 3, 5, 5)), r"\[\.\.\., 2, height, width\]"),
        (lambda: logic.ConvGateLayer(2, 3, 5)(torch.rand(1, 2, 4, 9)), "too small"),
        (lambda: logic.ConvGateLayer(2, 3, depth=30), "depth"),
        (lambda: logic.ConvGateLayer(1, 10**4, padding=4000)(torch.rand(1, 1, 4, 4)), "limit"),
        (lambda: logic.OrPool(3)(torch.rand(1, 2, 2)), "too small"),
        (lambda: logic.ConvLogicNet((28, 28), [4], [10], 2), "image_shape"),
        (lambda: logic.ConvLogicNet((1, 8, 8), [4], [10], 2, depth=[2, 2]), "one a convolution"),
        (lambda: random_conv_net()(torch.rand(4, 7, 6, 2)), r"images of shape \[2, 7, 6\]"),
    ],
)
def test_mistakes_get_clear_errors(action, message):
    with pytest.raises(ModelError, match=message):
        action()
