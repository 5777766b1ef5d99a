"""A convolution of gate trees, with its pooling, on one tile.

A tree's values are numbered from its leaves up: gate `g` reads values `2g` and `2g + 1` and gives value `leaves + g`.
Each value has `RUN` rows of scratch space, one for each position in a run, and as many again for its gradient.
Only the position that wins a pool gets a gradient, so the backward pass picks the winner's leaves in each lane and
differentiates one tree for each pool.
"""

from typing import Any

import numpy as np

from rulebound._runtime import simd
from rulebound._runtime.jit import step
from rulebound.logic.kernels.cpu.gate import accumulate, input_gradients, output, read_table, table_gradients
from rulebound.logic.kernels.cpu.plan import RUN
from rulebound.logic.kernels.tiles import clear_rows


@step(forceinline=True)
def _node(stage: Any, value: int) -> int:
    return stage.nodes + value * RUN


@step(forceinline=True)
def _node_grad(stage: Any, value: int) -> int:
    return _node(stage, 2 * stage.leaves + value)


@step(forceinline=True)
def _leaf(stage: Any, links: np.ndarray, maps: np.ndarray, tree: int, leaf: int, choice: int) -> int:
    """Where a leaf lies in the padded image, from a pool's origin, at position `choice` of the pool."""
    wire = links[stage.link + tree * stage.leaves + leaf]
    return maps[stage.patch_map + wire] + maps[stage.pool_map + choice]


@step(forceinline=True)
def _climb(stage: Any, tables: np.ndarray, rows: np.ndarray, tree: int, start: int, stop: int, count: int) -> None:
    """Evaluate a tree's gates from `start` to `stop`, whose inputs are in the scratch space."""
    for gate in range(start, stop):
        table = read_table(tables, stage.gate + tree * (stage.leaves - 1) + gate)
        a, b, target = _node(stage, 2 * gate), _node(stage, 2 * gate + 1), _node(stage, stage.leaves + gate)
        for place in range(count):
            simd.store(rows, target + place, output(table, simd.load(rows, a + place), simd.load(rows, b + place)))


@step
def trees_forward(
    stage: Any, tables: np.ndarray, links: np.ndarray, maps: np.ndarray, rows: np.ndarray, keep_winners: bool
) -> None:
    for pixel in range(stage.pixels):
        source = maps[stage.pixel_map + pixel]
        value = simd.load(rows, stage.source + source) if source >= 0 else simd.splat(rows, 0)
        simd.store(rows, stage.padded + pixel, value)
    pools, root = stage.outputs // stage.gates, _node(stage, 2 * stage.leaves - 2)
    for start in range(0, pools, RUN):  # Every tree reads this part of the image while it is in cache.
        origins = maps[stage.origin_map + start : stage.origin_map + min(start + RUN, pools)]
        for tree in range(stage.gates):
            for choice in range(stage.pool):
                for gate in range(stage.leaves // 2):
                    table = read_table(tables, stage.gate + tree * (stage.leaves - 1) + gate)
                    first = stage.padded + _leaf(stage, links, maps, tree, 2 * gate, choice)
                    second = stage.padded + _leaf(stage, links, maps, tree, 2 * gate + 1, choice)
                    target = _node(stage, stage.leaves + gate)
                    for place in range(len(origins)):
                        a, b = simd.load(rows, first + origins[place]), simd.load(rows, second + origins[place])
                        simd.store(rows, target + place, output(table, a, b))
                _climb(stage, tables, rows, tree, stage.leaves // 2, stage.leaves - 1, len(origins))
                _pool(stage, rows, root, tree * pools + start, len(origins), choice, keep_winners)


@step(forceinline=True)
def _pool(stage: Any, rows: np.ndarray, root: int, start: int, count: int, choice: int, keep_winners: bool) -> None:
    """Keep the largest output so far. As in `max_pool2d`, the first of equals wins, and so does NaN."""
    target, winners, label = stage.target + start, stage.winners + start, simd.splat(rows, choice)
    for place in range(count):
        value, winner = simd.load(rows, root + place), label
        if choice:
            best = simd.load(rows, target + place)
            wins = (value > best) | (value != value)
            value = simd.where(wins, value, best)
            if keep_winners:
                winner = simd.where(wins, label, simd.load(rows, winners + place))
        simd.store(rows, target + place, value)
        if keep_winners:
            simd.store(rows, winners + place, winner)


@step(forceinline=True)
def _descend(stage: Any, tables: np.ndarray, rows: np.ndarray, by_table: np.ndarray, tree: int, count: int) -> None:
    """Carry the root's gradient down to the leaves, in the scratch space."""
    for gate in range(stage.leaves - 2, -1, -1):
        index = stage.gate + tree * (stage.leaves - 1) + gate
        table = read_table(tables, index)
        first, first_grad = _node(stage, 2 * gate), _node_grad(stage, 2 * gate)
        own_grad = _node_grad(stage, stage.leaves + gate)
        s00 = s01 = s10 = s11 = simd.splat(rows, 0)
        for place in range(count):
            a, b = simd.load(rows, first + place), simd.load(rows, first + RUN + place)
            grad = simd.load(rows, own_grad + place)
            g00, g01, g10, g11 = table_gradients(a, b, grad)
            s00, s01, s10, s11 = s00 + g00, s01 + g01, s10 + g10, s11 + g11
            by_a, by_b = input_gradients(table, a, b, grad)
            simd.store(rows, first_grad + place, by_a)
            simd.store(rows, first_grad + RUN + place, by_b)
        simd.add_sums(by_table, 4 * index, s00, s01, s10, s11)


@step(forceinline=True)
def _pick_leaves(
    stage: Any, links: np.ndarray, maps: np.ndarray, rows: np.ndarray, tree: int, origins: np.ndarray, winners: int
) -> None:
    """Copy the leaves of each pool's winning position to the scratch space."""
    choices = maps[stage.pool_map : stage.pool_map + stage.pool]
    for leaf in range(0, stage.leaves, 2):
        first, second = _leaf(stage, links, maps, tree, leaf, 0), _leaf(stage, links, maps, tree, leaf + 1, 0)
        padded, target = stage.padded, _node(stage, leaf)
        for place in range(len(origins)):
            winner, label, origin = simd.load(rows, winners + place), simd.splat(rows, 0), padded + origins[place]
            a, b = simd.load(rows, origin + first), simd.load(rows, origin + second)
            for choice in range(1, len(choices)):
                label += simd.splat(rows, 1)
                a = simd.where(winner == label, simd.load(rows, origin + first + choices[choice]), a)
                b = simd.where(winner == label, simd.load(rows, origin + second + choices[choice]), b)
            simd.store(rows, target + place, a)
            simd.store(rows, target + RUN + place, b)


@step(forceinline=True)
def _return_leaves(
    stage: Any, links: np.ndarray, maps: np.ndarray, rows: np.ndarray, tree: int, origins: np.ndarray, winners: int
) -> None:
    """Add the leaves' gradients to the pixels that they were picked from."""
    for leaf in range(stage.leaves):
        for choice in range(stage.pool):
            source, target = _node_grad(stage, leaf), stage.padded_grad + _leaf(stage, links, maps, tree, leaf, choice)
            for place in range(len(origins)):
                won = simd.load(rows, winners + place) == simd.splat(rows, choice)
                grad = simd.where(won, simd.load(rows, source + place), simd.splat(rows, 0))
                accumulate(rows, target + origins[place], grad)


@step
def trees_backward(
    stage: Any,
    tables: np.ndarray,
    links: np.ndarray,
    maps: np.ndarray,
    rows: np.ndarray,
    by_table: np.ndarray,
    to_input: bool,
) -> None:
    """As `dense_backward`, after `trees_forward` has kept the winners."""
    pools, root_grad = stage.outputs // stage.gates, _node_grad(stage, 2 * stage.leaves - 2)
    clear_rows(rows, stage.padded_grad, stage.pixels if to_input else 0)
    for start in range(0, pools, RUN):
        origins = maps[stage.origin_map + start : stage.origin_map + min(start + RUN, pools)]
        for tree in range(stage.gates):
            winners, grads = stage.winners + tree * pools + start, stage.target_grad + tree * pools + start
            _pick_leaves(stage, links, maps, rows, tree, origins, winners)
            _climb(stage, tables, rows, tree, 0, stage.leaves - 2, len(origins))
            for place in range(len(origins)):
                simd.store(rows, root_grad + place, simd.load(rows, grads + place))
                simd.store(rows, grads + place, simd.splat(rows, 0))
            _descend(stage, tables, rows, by_table, tree, len(origins))
            if to_input:
                _return_leaves(stage, links, maps, rows, tree, origins, winners)
    if to_input:
        for pixel in range(stage.pixels):
            source = maps[stage.pixel_map + pixel]
            if source >= 0:
                simd.store(rows, stage.source_grad + source, simd.load(rows, stage.padded_grad + pixel))
