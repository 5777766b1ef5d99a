"""The Triton kernels: on a GPU where there is one, and otherwise in Triton's interpreter."""

import collections
import importlib.util
import os
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rulebound import logic
from rulebound._runtime import ops
from rulebound.logic.kernels import choose
from rulebound.logic.kernels.gpu import operator
from tests.logic.helpers import LAYERS, assert_matches_reference, random_net

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when first imported, which torch.compile also does.


def through_triton(layers, groups=0):
    def run(x):
        parts = [part for layer in layers for part in layer.unpack()]
        moved = [(spec, weight.to(DEVICE, x.dtype), wiring.to(DEVICE)) for spec, weight, wiring in parts]
        return choose.run_triton(x.to(DEVICE), moved, groups).cpu()

    return run


@pytest.mark.parametrize("kind", LAYERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("batch", "features", "gates"), [(1, 256, 128), (37, 5, 19), (131, 9, 11), (0, 3, 3)])
def test_layer_matches_the_formula(kind, dtype, batch, features, gates):
    layer = LAYERS[kind](gates, features, init="gaussian").to(dtype)
    x = torch.rand(batch, 2 * features, dtype=dtype)[:, ::2].requires_grad_()
    assert_matches_reference(layer, x, through_triton([layer]))


@pytest.mark.parametrize(("inputs", "wiring"), [(2, "random"), (3, "learned"), (6, "random")])
def test_network_matches_the_formula(inputs, wiring):
    net = random_net(widths=[10, 6], tau=1, inputs=inputs, wiring=wiring)
    assert_matches_reference(net, torch.rand(20, 13), through_triton(net.layers, 3))


def test_layers_of_different_kinds_share_one_launch_for_their_tables():
    layers = [
        logic.ConvGateLayer(2, 3, depth=1, parametrization="op", init="gaussian"),
        logic.OriginalParametrizationLayer(130, 12, "gaussian", straight_through=True),
        logic.InputWiseGateLayer(6, 130, "gaussian", straight_through=True),
    ]
    layers[1].weight.requires_grad_(False)
    model = torch.nn.Sequential(layers[0], torch.nn.Flatten(), *layers[1:]).double()
    x = torch.rand(5, 2, 4, 4, dtype=torch.float64, requires_grad=True)
    assert_matches_reference(model, x, through_triton(layers))


@pytest.mark.parametrize(
    ("batch", "options"),
    [
        (3, {"padding": 1, "pool": 2, "depth": 2}),
        (1, {"kernel_size": (2, 3), "stride": (2, 1), "padding": (0, 2), "pool": (1, 3), "depth": 2}),
        (9, {"padding": 1}),
        (2, {"depth": operator.MAX_DEPTH + 1}),
    ],
)
def test_convolution_matches_the_formula(batch, options):
    layer = logic.ConvGateLayer(2, 3, init="gaussian", **options)
    assert_matches_reference(layer, torch.rand(batch, 2, 5, 4, requires_grad=True), through_triton([layer]))


def test_the_first_of_equal_positions_wins_a_pool():
    layer, x = logic.ConvGateLayer(1, 2, 1, depth=1, pool=2, init="gaussian"), torch.ones(2, 1, 2, 4)
    assert_matches_reference(layer, x.requires_grad_(), through_triton([layer]))


def test_a_wire_out_of_range_gives_nan():
    dense, trees = logic.InputWiseGateLayer(3), logic.ConvGateLayer(6, 3, 1, depth=1)
    for layer, x in (dense, torch.rand(1, 6)), (trees, torch.rand(1, 6, 1, 1)):
        layer.wiring[1, 0] = 2**32
        assert through_triton([layer])(x).isnan().flatten().tolist() == [False, True, False]


def test_gradients_for_each_sample():
    layer, x = logic.OriginalParametrizationLayer(3, 4, "gaussian"), torch.rand(2, 1, 4)
    ((spec, weight, wiring),) = layer.to(DEVICE).unpack()

    def gradients(run):
        gradient = torch.func.grad(lambda weight, x: run(x, [(spec, weight, wiring)], 1).square().sum())
        return torch.func.vmap(gradient, (None, 0))(weight, x.to(DEVICE))

    torch.testing.assert_close(gradients(choose.run_triton), gradients(choose.run_formula))


class Work(TorchDispatchMode):
    """Lists the operators that touch data, also inside ours, and the largest tensor that any of them makes."""

    def __init__(self):
        super().__init__()
        self.names, self.largest = [], 0

    def __torch_dispatch__(self, function, _, arguments=(), options=None):
        result = function(*arguments, **options or {})
        if not function.is_view and "empty" not in function.__name__:
            self.names.append(function.__name__)
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


@pytest.mark.parametrize("kind", LAYERS)
def test_a_step_launches_little_but_the_kernels_and_copies_no_patches(monkeypatch, kind):
    net = logic.ConvLogicNet((3, 8, 8), [2], [20, 20, 20], 10, parametrization=kind)
    layers, x, grad = (
        [part for layer in net.layers for part in layer.unpack()],
        torch.rand(4, 3, 8, 8),
        torch.ones(4, 10),
    )
    monkeypatch.setattr(ops, "_nothing_traces", lambda: True)
    monkeypatch.setattr(operator, "launch", lambda *_, **__: work.names.append("triton"))
    with Work() as work:
        choose.run_triton(x, layers, 10).backward(grad)
    counts = {"triton": 10, "_foreach_zero_.default": 4, "clone.default": 1, "sum.IntList_out": 1}
    assert collections.Counter(work.names) == counts
    assert work.largest == x.numel()


def test_kernels_compile_for_an_a100_and_an_h100(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, Path(__file__).with_name("compile_triton.py")], env=environment, check=True)


@pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
def test_network_on_the_gpu_equals_the_cpu():
    net, x = random_net(encoder=logic.ThermometerEncoder(3)), torch.rand(300, 13)
    expected, counts = net(x), logic.to_circuit(net).counts(x)
    torch.testing.assert_close(net.cuda()(x.cuda()).cpu(), expected)
    torch.testing.assert_close(logic.to_circuit(net).counts(x.cuda()), counts.cuda())


@pytest.mark.parametrize(
    ("capability", "compiler", "lack"),
    [((6, 1), sys.executable, "capability 7"), ((9, 0), "no-such-compiler", "C compiler")],
)
def test_where_triton_cannot_run_the_formula_does_with_one_warning(monkeypatch, capability, compiler, lack):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setenv("CC", compiler)
    x = types.SimpleNamespace(is_cuda=True, device=object())
    with pytest.warns(UserWarning, match=lack) as warned:
        assert choose._uses_triton(x) is choose._uses_triton(x) is False
    assert len(warned) == 1


def test_where_triton_can_run_it_does(monkeypatch, tmp_path):
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr("sysconfig.get_path", lambda name: tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setenv("CC", sys.executable)
    assert choose._uses_triton(types.SimpleNamespace(is_cuda=True, device=object()))
