"""A convolution of gate trees with its pooling. Leaves are read from the image itself, and nodes stay in registers.

Images are `[channels, height, width, samples]`. A block's rows are trees, and its columns run over the output's
positions and the samples. `SHAPE` is an `operator.TreeShape`.
"""

# Triton reads annotations as kernel types, so only compile-time constants have them.
# mypy: disable-error-code="no-untyped-def, assignment"
# ruff: noqa: RUF005 (Triton has no starred expressions.)

import triton
import triton.language as tl

from rulebound.logic.kernels.gpu.blocks import block, interpolate, read_grad, read_rows, spread


@triton.jit
def _read_trees(layer, tree, present, SHAPE: tl.constexpr):
    """The input, the trees' table entries and their wires."""
    x, table, wiring = layer
    return x, read_rows(table, tree, present, 4 * SHAPE.leaves - 4), read_rows(wiring, tree, present, SHAPE.leaves)


@triton.jit
def _locate(wire, inside, column, samples, member, SHAPE: tl.constexpr):
    """A leaf at position `member` of each column's pool: its place, where that is valid, and its value elsewhere."""
    area = SHAPE.kernel_y * SHAPE.kernel_x
    is_wire = (wire >= 0) & (wire < SHAPE.channels * area)
    wire, position = wire.to(tl.int32), (column // samples).to(tl.int32)  # Division is slow in 64 bits.
    down = position // SHAPE.across * SHAPE.pool_y + member // SHAPE.pool_x
    across = position % SHAPE.across * SHAPE.pool_x + member % SHAPE.pool_x
    y = down * SHAPE.stride_y + wire % area // SHAPE.kernel_x - SHAPE.padding_y
    x = across * SHAPE.stride_x + wire % SHAPE.kernel_x - SHAPE.padding_x
    pixel = ((wire // area).to(tl.int64) * SHAPE.height + y) * SHAPE.width + x
    valid = inside & is_wire & (y >= 0) & (y < SHAPE.height) & (x >= 0) & (x < SHAPE.width)
    return pixel * samples + column % samples, valid, tl.where(is_wire, 0.0, float("nan"))


@triton.jit
def _nodes(trees, inside, column, samples, member, SHAPE: tl.constexpr):
    """The values of the leaves, then of the gates up to the root. Gate `i` reads nodes `2i` and `2i + 1`."""
    x, entries, wires = trees
    nodes = ()
    for leaf in tl.static_range(len(wires)):
        place, valid, outside = _locate(wires[leaf], inside, column, samples, member, SHAPE)
        nodes = nodes + (tl.where(valid, tl.load(x + place, valid), outside),)
    for gate in tl.static_range(len(wires) - 1):
        nodes = nodes + (interpolate(entries, 4 * gate, (nodes[2 * gate], nodes[2 * gate + 1]), 0, -1),)
    return nodes


@triton.jit
def _pool(trees, inside, column, samples, SHAPE: tl.constexpr):
    """The largest root of each pool, and the first position that has it. NaN wins, as in `max_pool2d`."""
    best = tl.full(inside.shape, float("-inf"), trees[0].dtype.element_ty)
    winner = tl.zeros(inside.shape, tl.int32)
    for member in range(SHAPE.pool_y * SHAPE.pool_x):
        root = _nodes(trees, inside, column, samples, member, SHAPE)[2 * SHAPE.leaves - 2]
        wins = (root > best) | (root != root)
        best, winner = tl.where(wins, root, best), tl.where(wins, member, winner)
    return best, winner


@triton.jit
def forward(layer, sizes, out, SHAPE: tl.constexpr, GATES: tl.constexpr, SAMPLES: tl.constexpr):
    samples, columns, count = sizes
    tree, column, present, inside = block(columns, count, GATES, SAMPLES)
    best, _ = _pool(_read_trees(layer, tree, present, SHAPE), inside, column, samples, SHAPE)
    tl.store(out + tree * columns + column, best, inside)


@triton.jit
def backward(layer, sizes, grads, by_input, by_table, SHAPE: tl.constexpr, GATES: tl.constexpr, SAMPLES: tl.constexpr):
    """Add to the gradient by the tables and, unless it is None, to that by the input."""
    samples, columns, count = sizes
    tree, column, present, inside = block(columns, count, GATES, SAMPLES)
    trees, winner = _read_trees(layer, tree, present, SHAPE), 0
    _, entries, wires = trees
    if SHAPE.pool_y * SHAPE.pool_x > 1:
        winner = _pool(trees, inside, column, samples, SHAPE)[1]
    nodes = _nodes(trees, inside, column, samples, winner, SHAPE)
    # By the nodes from the root down: node `n` is at `2·leaves - 2 - n`.
    by_node = (read_grad(grads, tree * (columns // samples) + column // samples, column % samples, inside),)
    for gate in tl.static_range(len(wires) - 2, -1, -1):
        values, grad = (nodes[2 * gate], nodes[2 * gate + 1]), by_node[SHAPE.leaves - 2 - gate]
        spread(by_table + 4 * (tree * (SHAPE.leaves - 1) + gate), present, values, grad, inside, 0)
        for pin in tl.static_range(1, -1, -1):
            by_node = by_node + (grad * interpolate(entries, 4 * gate, values, 0, pin),)
    if by_input is not None:
        for leaf in tl.static_range(len(wires)):
            place, valid = _locate(wires[leaf], inside, column, samples, winner, SHAPE)[:2]
            tl.atomic_add(by_input + place, by_node[2 * SHAPE.leaves - 2 - leaf], valid, sem="relaxed")
