"""Learned wiring: each pin copies the most preferred of its `INPUTS` candidates, a power of two."""

# Triton reads annotations as kernel types, so only compile-time constants have them.
# mypy: disable-error-code="no-untyped-def, assignment"

import triton
import triton.language as tl

from rulebound.logic.kernels.gpu.blocks import block, locate, read, read_grad, softmax_gradient, sum_samples


@triton.jit
def _choose(preferences, pin, present, INPUTS: tl.constexpr):
    """The pins' preferences, a row each, and the place of the first best one among all candidates."""
    own = tl.load(preferences + pin * INPUTS + tl.arange(0, INPUTS)[None, :], present, other=0)
    return own, pin * INPUTS + tl.argmax(own, 1)[:, None]


@triton.jit
def forward(layer, sizes, out, INPUTS: tl.constexpr, GATES: tl.constexpr, SAMPLES: tl.constexpr):
    x, preferences, candidates = layer
    samples, features, pins = sizes
    pin, sample, present, inside = block(samples, pins, GATES, SAMPLES)
    _, best = _choose(preferences, pin, present, INPUTS)
    value = read(x, candidates + best, present, sample, inside, samples, features)
    tl.store(out + pin * samples + sample, value, inside)


@triton.jit
def backward(layer, sizes, grads, by_input, by_table, INPUTS: tl.constexpr, GATES: tl.constexpr, SAMPLES: tl.constexpr):
    """Add the gradient of a softmax to `by_table`, which is that by the preferences."""
    x, preferences, candidates = layer
    samples, features, pins = sizes
    pin, sample, present, inside = block(samples, pins, GATES, SAMPLES)
    own, best = _choose(preferences, pin, present, INPUTS)
    grad = read_grad(grads, pin, sample, inside)
    columns, by_share = tl.arange(0, INPUTS)[None, :], tl.zeros_like(own)
    for index in range(INPUTS):
        value = read(x, candidates + pin * INPUTS + index, present, sample, inside, samples, features)
        by_share = tl.where(columns == index, sum_samples(grad * value, inside), by_share)
    tl.atomic_add(by_table + pin * INPUTS + columns, softmax_gradient(own, by_share), present, sem="relaxed")
    if by_input is not None:
        place, valid = locate(candidates + best, present, sample, inside, samples, features)
        tl.atomic_add(by_input + place, grad, valid, sem="relaxed")
