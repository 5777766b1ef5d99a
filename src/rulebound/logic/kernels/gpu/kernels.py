"""A dense gate layer in Triton. Activations are `[features, samples]`, so a warp reads neighbouring addresses.

A program takes a block of `GATES` gates and `SAMPLES` samples. A wire out of range reads NaN and writes nothing.
"""

# Triton reads annotations as kernel types, so only compile-time constants have them.
# mypy: disable-error-code="no-untyped-def"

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
def _read_input(x, wiring, side, gate, sample, inside, samples, features, gates):
    """One input of each gate: its value, its place in `x`, and where that place is valid."""
    wire = tl.load(wiring + 2 * gate + side, gate < gates, other=0).to(tl.int64)
    place, valid = wire * samples + sample, inside & (wire >= 0) & (wire < features)
    return tl.load(x + place, valid, other=float("nan")), place, valid


@triton.jit
def _read_table(table, gate, gates):
    t00 = tl.load(table + 4 * gate, gate < gates)
    t01 = tl.load(table + 4 * gate + 1, gate < gates)
    t10 = tl.load(table + 4 * gate + 2, gate < gates)
    t11 = tl.load(table + 4 * gate + 3, gate < gates)
    return t00, t01 - t00, t10, t11 - t10


@triton.jit
def forward(x, table, wiring, samples, features, gates, out, GATES: tl.constexpr, SAMPLES: tl.constexpr):
    _, gate, sample, inside = _block(samples, gates, GATES, SAMPLES)
    a = _read_input(x, wiring, 0, gate, sample, inside, samples, features, gates)[0]
    b = _read_input(x, wiring, 1, gate, sample, inside, samples, features, gates)[0]
    low_start, low_slope, high_start, high_slope = _read_table(table, gate, gates)
    low, high = low_start + b * low_slope, high_start + b * high_slope
    tl.store(out + gate * samples + sample, low + a * (high - low), inside)


@triton.jit
def _store_sum(pointer, terms, inside, present):
    tl.store(pointer, tl.sum(tl.where(inside, terms, 0), 1, keep_dims=True), present)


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
    GATES: tl.constexpr,
    SAMPLES: tl.constexpr,
):
    """Write each block's part of the gradient by the tables, `[blocks, gates, 4]`, and add to that by the input."""
    across, gate, sample, inside = _block(samples, gates, GATES, SAMPLES)
    a, a_place, a_valid = _read_input(x, wiring, 0, gate, sample, inside, samples, features, gates)
    b, b_place, b_valid = _read_input(x, wiring, 1, gate, sample, inside, samples, features, gates)
    grad = tl.load(grads + gate * samples + sample, inside, other=0)
    by_high = grad * a
    by_low = grad - by_high
    corners = by_table + 4 * (across * gates + gate)
    _store_sum(corners, by_low - by_low * b, inside, gate < gates)
    _store_sum(corners + 1, by_low * b, inside, gate < gates)
    _store_sum(corners + 2, by_high - by_high * b, inside, gate < gates)
    _store_sum(corners + 3, by_high * b, inside, gate < gates)
    if TO_INPUT:
        low_start, low_slope, high_start, high_slope = _read_table(table, gate, gates)
        by_a = grad * (high_start - low_start + b * (high_slope - low_slope))
        tl.atomic_add(by_input + a_place, by_a, a_valid, sem="relaxed")
        tl.atomic_add(by_input + b_place, by_low * low_slope + by_high * high_slope, b_valid, sem="relaxed")
