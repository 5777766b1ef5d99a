"""Compile each launch of some training steps for a GPU that is not there, with the arguments that it really gets."""

import importlib
import types

import torch
import triton
from triton.backends.compiler import GPUTarget

from rulebound import logic
from rulebound.logic.kernels import choose
from rulebound.logic.kernels.gpu import operator


def compile_only(module, kernel, grid, _, *arguments, **constants):
    function = getattr(importlib.import_module(f"{operator.__package__}.{module}"), kernel)
    assert function.run(*arguments, grid=grid, warmup=True, **constants).asm["cubin"]


def compile_step(capability, layers, x, groups=0):
    driver = types.SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    operator.launch = compile_only
    parts = [part for layer in layers for part in layer.to(x.dtype).unpack()]
    choose.run_triton(x, parts, groups).sum().backward()


if __name__ == "__main__":
    trees = logic.ConvGateLayer(2, 4, depth=1, padding=1, pool=2, parametrization="op", straight_through=True)
    learned = logic.InputWiseGateLayer(10, 16, inputs=3, wiring="learned", straight_through=True)
    compile_step(90, [trees, learned], torch.rand(128, 2, 4, 4, requires_grad=True), 2)
    # Triton makes a constant of an argument that is 1.
    compile_step(80, [logic.OriginalParametrizationLayer(1, 2)], torch.rand(1, 2, dtype=torch.float64))
