"""What the layers' kernels share: a program's block, and one soft gate forward and backward.

Activations are `[features, samples]`, so a warp reads neighbouring addresses. A program takes `GATES` gates and
`SAMPLES` samples. A wire out of range reads NaN and writes nothing.
"""

# Triton reads annotations as kernel types, so only compile-time constants have them.
# mypy: disable-error-code="no-untyped-def, assignment"
# ruff: noqa: RUF005 (Triton has no starred expressions.)

import triton
import triton.language as tl


@triton.jit
def block(samples, gates, GATES: tl.constexpr, SAMPLES: tl.constexpr):
    """This program's gates as a column and its samples as a row, then which gates and which elements exist.

    Neighbouring programs share samples, so the part of the input that they read stays in the cache.
    """
    program, down = tl.program_id(0).to(tl.int64), tl.cdiv(gates, GATES)
    gate = (program % down * GATES + tl.arange(0, GATES))[:, None]
    sample = (program // down * SAMPLES + tl.arange(0, SAMPLES))[None, :]
    return gate, sample, gate < gates, (gate < gates) & (sample < samples)


@triton.jit
def locate(wires, present, sample, inside, samples, features):
    """The places in the input of the wires that `wires` points to, and where those are valid."""
    wire = tl.load(wires, present, other=0).to(tl.int64)
    return wire * samples + sample, inside & (wire >= 0) & (wire < features)


@triton.jit
def read(x, wires, present, sample, inside, samples, features):
    place, valid = locate(wires, present, sample, inside, samples, features)
    return tl.load(x + place, valid, other=float("nan"))


@triton.jit
def read_rows(array, row, present, COUNT: tl.constexpr):
    """The rows of a `[rows, COUNT]` array, as a tuple of columns. Compiling takes long for each load, so share them."""
    columns = ()
    for index in tl.static_range(COUNT):
        columns = columns + (tl.load(array + row * COUNT + index, present, other=0),)
    return columns


@triton.jit
def interpolate(entries, FIRST: tl.constexpr, values, PIN: tl.constexpr, SLOPE: tl.constexpr):
    """The table at `entries[FIRST:]` along the `values` from `PIN` on; or, if `SLOPE` is one, the derivative by it."""
    if len(values) == PIN:
        result = entries[FIRST]
    else:
        low = interpolate(entries, FIRST, values, PIN + 1, SLOPE)
        high = interpolate(entries, FIRST + (1 << (len(values) - 1 - PIN)), values, PIN + 1, SLOPE)
        result = high - low if PIN == SLOPE else low + values[PIN] * (high - low)
    return result


@triton.jit
def sum_samples(terms, inside):
    return tl.sum(tl.where(inside, terms, 0), 1, keep_dims=True)


@triton.jit
def spread(by_entry, present, values, grad, inside, PIN: tl.constexpr):
    """Share a gradient out among a table's entries, along the inputs from `PIN` on."""
    if len(values) == PIN:
        tl.atomic_add(by_entry, sum_samples(grad, inside), present, sem="relaxed")
    else:
        high = grad * values[PIN]
        spread(by_entry, present, values, grad - high, inside, PIN + 1)
        spread(by_entry + (1 << (len(values) - 1 - PIN)), present, values, high, inside, PIN + 1)


@triton.jit
def read_grad(grads, gate, sample, inside):
    """`grads` is a pointer, its strides along samples and features, and the gates that share a feature."""
    pointer, sample_stride, feature_stride, group = grads
    return tl.load(pointer + sample * sample_stride + gate // group * feature_stride, inside, other=0)


@triton.jit
def softmax(logits):
    """Of each row."""
    odds = tl.exp(logits - tl.max(logits, 1, keep_dims=True))
    return odds / tl.sum(odds, 1, keep_dims=True)


@triton.jit
def softmax_gradient(logits, by_share):
    shares = softmax(logits)
    return shares * (by_share - tl.sum(shares * by_share, 1, keep_dims=True))
