"""`formula.tables` and its gradient for all layers in one launch. The grid is blocks by layers.

The arguments are tuples with an entry for each layer. `KINDS` has its weights for each four entries of a table, 4 for
IWP and 16 for OP, and whether it is hard. `quads` counts those fours.
"""

# Triton reads annotations as kernel types, so only compile-time constants have them.
# mypy: disable-error-code="no-untyped-def, assignment"

import triton
import triton.language as tl

from rulebound.logic.kernels.gpu.blocks import softmax, softmax_gradient


@triton.jit
def _places(quad, WIDTH: tl.constexpr):
    return quad * WIDTH + tl.arange(0, WIDTH)[None, :]


@triton.jit
def _is_true(corner: tl.constexpr):
    """Which of the 16 functions give 1 at a corner."""
    return (tl.arange(0, 16)[None, :] & (8 >> corner)) != 0


@triton.jit
def _tabulate(weight, table, quad, present, PARAMETERS: tl.constexpr, HARD: tl.constexpr):
    own = tl.load(weight + _places(quad, PARAMETERS), present, other=0)
    if PARAMETERS == 4:
        entries = 0.5 + 0.5 * tl.sin(own)
        if HARD:
            entries = (entries > 0.5) + (entries - entries)  # NaN stays.
        tl.store(table + _places(quad, 4), entries, present)
    else:
        shares = softmax(own)
        if HARD:
            shares = (tl.arange(0, 16)[None, :] == tl.argmax(own, 1)[:, None]) + (shares - shares)
        for corner in tl.static_range(4):
            tl.store(table + 4 * quad + corner, tl.sum(shares * _is_true(corner), 1, keep_dims=True), present)


@triton.jit
def _pull_back(weight, by_table, gradient, quad, present, PARAMETERS: tl.constexpr):
    own = tl.load(weight + _places(quad, PARAMETERS), present, other=0)
    if PARAMETERS == 4:
        result = 0.5 * tl.cos(own) * tl.load(by_table + _places(quad, 4), present, other=0)
    else:
        by_share = tl.zeros_like(own)
        for corner in tl.static_range(4):
            by_share += tl.where(_is_true(corner), tl.load(by_table + 4 * quad + corner, present, other=0), 0)
        result = softmax_gradient(own, by_share)
    tl.store(gradient + _places(quad, PARAMETERS), result, present)


@triton.jit
def forward(weights, quads, tables, KINDS: tl.constexpr, QUADS: tl.constexpr):
    quad = (tl.program_id(0).to(tl.int64) * QUADS + tl.arange(0, QUADS))[:, None]
    for layer in tl.static_range(len(KINDS)):
        if tl.program_id(1) == layer:
            _tabulate(weights[layer], tables[layer], quad, quad < quads[layer], KINDS[layer][0], KINDS[layer][1])


@triton.jit
def backward(weights, quads, by_tables, gradients, KINDS: tl.constexpr, QUADS: tl.constexpr):
    quad = (tl.program_id(0).to(tl.int64) * QUADS + tl.arange(0, QUADS))[:, None]
    for layer in tl.static_range(len(KINDS)):
        if tl.program_id(1) == layer:
            _pull_back(weights[layer], by_tables[layer], gradients[layer], quad, quad < quads[layer], KINDS[layer][0])
