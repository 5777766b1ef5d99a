"""A dense gate layer in Triton. Activations are `[features, samples]`, so a warp reads neighbouring addresses.

A program takes a block of `GATES` gates and `SAMPLES` samples. A wire out of range reads NaN and writes nothing.
"""

# Triton reads annotations as kernel types, so only compile-time constants have them.
# mypy: disable-error-code="no-untyped-def, assignment"

import triton
import triton.language as tl


@triton.jit
def _block(samples, gates, GATES: tl.constexpr, SAMPLES: tl.constexpr):
    """This program's place along the samples, its gates as a column and its samples as a row.

    Neighbouring programs share samples, so the part of the input that they read stays in the cache.
    """
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(gates, GATES)
    across = program // down
    gate = (program % down * GATES + tl.arange(0, GATES))[:, None]
    sample = (across * SAMPLES + tl.arange(0, SAMPLES))[None, :]
    return across, gate, sample, (gate < gates) & (sample < samples)


@triton.jit
def _read(x, wires, present, sample, inside, samples, features):
    """The values at the wires that `wires` points to, their places in `x`, and where those are valid."""
    wire = tl.load(wires, present, other=0).to(tl.int64)
    place, valid = wire * samples + sample, inside & (wire >= 0) & (wire < features)
    return tl.load(x + place, valid, other=float("nan")), place, valid


@triton.jit
def _read_inputs(x, wires, present, sample, inside, samples, features, INPUTS: tl.constexpr):
    values = ()
    for pin in tl.static_range(INPUTS):
        values = values + (_read(x, wires + pin, present, sample, inside, samples, features)[0],)  # noqa: RUF005
    return values


@triton.jit
def _interpolate(entries, present, values, PIN: tl.constexpr, INPUTS: tl.constexpr, SLOPE: tl.constexpr):
    """Along the inputs from `PIN` on; or, if `SLOPE` is one of them, the derivative by that."""
    if PIN == INPUTS:
        result = tl.load(entries, present)
    else:
        low = _interpolate(entries, present, values, PIN + 1, INPUTS, SLOPE)
        high = _interpolate(entries + (1 << (INPUTS - 1 - PIN)), present, values, PIN + 1, INPUTS, SLOPE)
        result = high - low if PIN == SLOPE else low + values[PIN] * (high - low)
    return result


@triton.jit
def forward(
    x, table, wiring, samples, features, gates, out, INPUTS: tl.constexpr, GATES: tl.constexpr, SAMPLES: tl.constexpr
):
    _, gate, sample, inside = _block(samples, gates, GATES, SAMPLES)
    values = _read_inputs(x, wiring + INPUTS * gate, gate < gates, sample, inside, samples, features, INPUTS)
    tl.store(
        out + gate * samples + sample,
        _interpolate(table + (gate << INPUTS), gate < gates, values, 0, INPUTS, -1),
        inside,
    )


@triton.jit
def _store_sum(pointer, terms, inside, present):
    tl.store(pointer, tl.sum(tl.where(inside, terms, 0), 1, keep_dims=True), present)


@triton.jit
def _spread(entries, present, values, grad, inside, PIN: tl.constexpr, INPUTS: tl.constexpr):
    """Share a gradient out among the entries, along the inputs from `PIN` on."""
    if PIN == INPUTS:
        _store_sum(entries, grad, inside, present)
    else:
        high = grad * values[PIN]
        _spread(entries, present, values, grad - high, inside, PIN + 1, INPUTS)
        _spread(entries + (1 << (INPUTS - 1 - PIN)), present, values, high, inside, PIN + 1, INPUTS)


@triton.jit
def backward(
    x,
    table,
    wiring,
    samples,
    features,
    gates,
    grads,
    by_input,
    by_table,
    TO_INPUT: tl.constexpr,
    INPUTS: tl.constexpr,
    GATES: tl.constexpr,
    SAMPLES: tl.constexpr,
):
    """Write each block's part of the gradient by the tables, `[blocks, gates, 2**k]`, and add to that by the input."""
    across, gate, sample, inside = _block(samples, gates, GATES, SAMPLES)
    wires, present = wiring + INPUTS * gate, gate < gates
    values = _read_inputs(x, wires, present, sample, inside, samples, features, INPUTS)
    grad = tl.load(grads + gate * samples + sample, inside, other=0)
    _spread(by_table + ((across * gates + gate) << INPUTS), present, values, grad, inside, 0, INPUTS)
    if TO_INPUT:
        for pin in tl.static_range(INPUTS):
            place, valid = _read(x, wires + pin, present, sample, inside, samples, features)[1:]
            slope = _interpolate(table + (gate << INPUTS), present, values, 0, INPUTS, pin)
            tl.atomic_add(by_input + place, grad * slope, valid, sem="relaxed")


@triton.jit
def correlate(
    x, candidates, samples, features, pins, count, grads, by_share, GATES: tl.constexpr, SAMPLES: tl.constexpr
):
    """Write each block's part of `Σ grads[pin] · x[candidate]` over the samples, as `[blocks, pins·count]`."""
    across, wire, sample, inside = _block(samples, pins * count, GATES, SAMPLES)
    present = wire < pins * count
    value = _read(x, candidates + wire, present, sample, inside, samples, features)[0]
    grad = tl.load(grads + wire // count * samples + sample, inside, other=0)
    _store_sum(by_share + across * pins * count + wire, grad * value, inside, present)
