"""The Triton kernels: on a GPU where there is one, and otherwise in Triton's interpreter."""

import importlib.util
import os
import subprocess
import sys
import types

import pytest
import torch

from rulebound import logic
from rulebound.logic.kernels import choose
from tests.logic.helpers import LAYERS, assert_matches_reference, random_net

pytestmark = pytest.mark.skipif(importlib.util.find_spec("triton") is None, reason="Triton is not installed")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
if DEVICE == "cpu":
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when first imported, which torch.compile also does.


def through_triton(layers, groups=0):
    def run(x):
        parts = [part for layer in layers for part in layer.unpack()]
        moved = [(spec, weight.to(DEVICE), wiring.to(DEVICE)) for spec, weight, wiring in parts]
        return choose.run_one_by_one(x.to(DEVICE), moved, groups, choose.TRITON).cpu()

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


def test_convolution_matches_the_formula():
    layer = logic.ConvGateLayer(2, 3, padding=1, pool=2, init="gaussian")
    assert_matches_reference(layer, torch.rand(3, 2, 5, 4, requires_grad=True), through_triton([layer]))


def test_a_wire_out_of_range_gives_nan():
    layer = logic.InputWiseGateLayer(3)
    layer.wiring[1, 0] = 10**9
    assert through_triton([layer])(torch.rand(1, 6)).isnan().tolist() == [[False, True, False]]


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from rulebound.logic.kernels.gpu import kernels

for kernel, dtype, samples, inputs in [
    (kernels.forward, "fp32", 128, 6),
    (kernels.backward, "fp32", 128, 4),
    (kernels.backward, "fp64", 1, 2),
    (kernels.correlate, "fp32", 128, 2),
]:
    constants = {"GATES": 1024 // samples, "SAMPLES": samples, "TO_INPUT": True, "INPUTS": inputs}
    kinds = dict.fromkeys(["samples", "features", "gates", "pins", "count"], "i32")
    kinds |= {"wiring": "*i64", "candidates": "*i64"}
    kinds |= dict.fromkeys(constants, "constexpr")
    signature = {name: kinds.get(name, "*" + dtype) for name in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, {k: v for k, v in constants.items() if k in signature})
    assert triton.compile(source, GPUTarget("cuda", 90, 32)).asm["cubin"]
"""


def test_kernels_compile_for_an_h100(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", COMPILE], env=environment, check=True)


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
        assert choose._device_backend(x) is choose._device_backend(x) is choose.PLAIN
    assert len(warned) == 1


def test_where_triton_can_run_it_does(monkeypatch, tmp_path):
    (tmp_path / "Python.h").touch()
    monkeypatch.setattr("sysconfig.get_path", lambda name: tmp_path)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 0))
    monkeypatch.setenv("CC", sys.executable)
    assert choose._device_backend(types.SimpleNamespace(is_cuda=True, device=object())) is choose.TRITON
