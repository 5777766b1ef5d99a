"""A dense layer of gates with two to six inputs."""

# Triton reads annotations as kernel types, so only compile-time constants have them.
# mypy: disable-error-code="no-untyped-def, assignment"
# ruff: noqa: RUF005 (Triton has no starred expressions.)

import triton
import triton.language as tl

from rulebound.logic.kernels.gpu.blocks import block, interpolate, locate, read, read_grad, read_rows, spread


@triton.jit
def _read_inputs(x, wires, present, sample, inside, samples, features, INPUTS: tl.constexpr):
    values = ()
    for pin in tl.static_range(INPUTS):
        values = values + (read(x, wires + pin, present, sample, inside, samples, features),)
    return values


@triton.jit
def forward(layer, sizes, out, INPUTS: tl.constexpr, GATES: tl.constexpr, SAMPLES: tl.constexpr):
    x, table, wiring = layer
    samples, features, gates = sizes
    gate, sample, present, inside = block(samples, gates, GATES, SAMPLES)
    values = _read_inputs(x, wiring + INPUTS * gate, present, sample, inside, samples, features, INPUTS)
    result = interpolate(read_rows(table, gate, present, 1 << INPUTS), 0, values, 0, -1)
    tl.store(out + gate * samples + sample, result, inside)


@triton.jit
def backward(layer, sizes, grads, by_input, by_table, INPUTS: tl.constexpr, GATES: tl.constexpr, SAMPLES: tl.constexpr):
    """Add to the gradient by the tables and, unless it is None, to that by the input."""
    x, table, wiring = layer
    samples, features, gates = sizes
    gate, sample, present, inside = block(samples, gates, GATES, SAMPLES)
    wires, grad = wiring + INPUTS * gate, read_grad(grads, gate, sample, inside)
    values = _read_inputs(x, wires, present, sample, inside, samples, features, INPUTS)
    spread(by_table + (gate << INPUTS), present, values, grad, inside, 0)
    if by_input is not None:
        entries = read_rows(table, gate, present, 1 << INPUTS)
        for pin in tl.static_range(INPUTS):
            place, valid = locate(wires + pin, present, sample, inside, samples, features)
            slope = interpolate(entries, 0, values, 0, pin)
            tl.atomic_add(by_input + place, grad * slope, valid, sem="relaxed")
