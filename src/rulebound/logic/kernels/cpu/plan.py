"""Where each layer's tables and activations lie in a thread's memory."""

import ast
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from rulebound.errors import ModelError
from rulebound.logic.kernels.formula import PARAMETERS
from rulebound.logic.sizes import CHOICE, MAX_GATES, ConvWindow, LayerSpec

RUN = 16  # Positions that go through a gate tree together. A tree of depth 3 then needs 30 kB, and stays in L1.
ENCODE, DENSE, TREES, WIDE, CHOOSE = range(5)
_WIDE_ROWS = 34  # The scratch space of gates with more than two inputs.
_FLOAT_LANES = 16

STAGE = np.dtype(
    [
        (name, np.int64)
        for name in (
            "kind",
            "inputs",  # Rows read.
            "outputs",  # Rows written. A dense layer with fewer of them than gates stores its groups' sums.
            "source",  # The first row read.
            "target",  # The first row written.
            "source_grad",  # The first rows of their gradients.
            "target_grad",
            "gate",  # The layer's first table, counted in fours of entries,
            "quads",  # and how many fours it has.
            "link",  # Its first wire.
            "gates",  # For TREES, the number of trees; for CHOOSE, of pins.
            "leaves",  # Of a tree; the inputs of a dense gate; or the candidates of a pin.
            "limit",  # Wires must be below this.
            "parameters",  # For each four entries: 4 for IWP, 16 for OP.
            "hard",
            "nodes",  # The first row of the scratch space of TREES and WIDE.
            # The rest is for TREES alone.
            "padded",  # The first row of the padded image.
            "pixels",  # Its rows.
            "winners",  # The first row that says which position won each pool.
            "padded_grad",
            "pool",  # Positions in a pool.
            "pixel_map",  # Places in `MemoryPlan.maps`: the source row of each padded pixel, or -1,
            "patch_map",  # the offset in the padded image of each element of a patch,
            "pool_map",  # of each position in a pool,
            "origin_map",  # and of each pool.
        )
    ]
)


class MemoryPlan(NamedTuple):
    stages: np.ndarray
    maps: np.ndarray
    sizes: list[int]  # The elements of each layer's weight and wiring, in turn.
    tables: int
    links: int
    rows: int  # What a thread needs for the backward pass, which is the larger.
    shape: tuple[int, ...]  # Of a sample's output.
    work: int  # Gates evaluated for each sample.
    levels: int  # Thresholds for each feature, or 0.
    groups: int


def describe(specs: list[LayerSpec], levels: int, groups: int) -> str:
    """A stack of layers as text: a torch operator carries no records, and a compiled graph no references to them."""
    text = f"{levels}, {groups}"
    for spec in specs:
        window = f"{(*spec.window,)}" if spec.window else "None"
        text += f", ('{spec.parametrization}', {spec.hard}, {spec.inputs}, {spec.outputs}, {window}, {spec.arity})"
    return text


def _image_maps(shape: tuple[int, ...], levels: int, window: ConvWindow) -> dict[str, np.ndarray]:
    """The four maps of a convolution over `[channels, height, width]`, with `levels` adjacent rows for each pixel."""
    channels, height, width = shape
    (pad_y, pad_x), (stride_y, stride_x), (pool_y, pool_x) = window.padding, window.stride, window.pool
    _check_rows(channels * levels * (height + 2 * pad_y) * (width + 2 * pad_x))
    sources = np.arange(math.prod(shape) * levels).reshape(*shape, levels).transpose(0, 3, 1, 2)
    sources = np.pad(sources.reshape(-1, height, width), ((0, 0), (pad_y, pad_y), (pad_x, pad_x)), constant_values=-1)
    offsets = np.arange(sources.size).reshape(sources.shape)
    down, across = window.output_size(height, width)
    return {
        "pixel_map": sources,
        "patch_map": offsets[:, : window.kernel[0], : window.kernel[1]],
        "pool_map": offsets[0, ::stride_y, ::stride_x][:pool_y, :pool_x],
        "origin_map": offsets[0, :: stride_y * pool_y, :: stride_x * pool_x][:down, :across],
    }


def _check_rows(rows: int) -> None:
    if rows > MAX_GATES:
        raise ModelError(f"One sample needs {rows:,} activations; the limit is {MAX_GATES:,}. Use smaller layers.")


def _place_rows(stages: list[dict[str, Any]], backward: bool) -> int:
    """Give out rows, and return how many. The input lies at row 0.

    The backward pass keeps every activation. Gradients, and activations otherwise, alternate between two areas.
    """
    sizes = [stages[0]["inputs"], *(stage["outputs"] for stage in stages)]
    used = 0

    def take(count: int) -> int:
        nonlocal used
        used += count
        return used - count

    def alternate() -> list[int]:
        areas = [take(max(sizes[side::2])) for side in (0, 1)]
        return [areas[index % 2] for index in range(len(sizes))]

    values = [take(size) for size in sizes] if backward else alternate()
    grads = alternate() if backward else values
    for index, stage in enumerate(stages):
        stage.update(source=values[index], target=values[index + 1])
        stage.update(source_grad=grads[index], target_grad=grads[index + 1])
        if stage["kind"] == WIDE:
            stage.update(nodes=take(_WIDE_ROWS))
        if stage["kind"] == TREES:
            stage.update(padded=take(stage["pixels"]), nodes=take(4 * stage["leaves"] * RUN))
            if backward:
                stage.update(winners=take(stage["outputs"]), padded_grad=take(stage["pixels"]))
    _check_rows(used)
    return used


@functools.lru_cache(maxsize=256)
def make_plan(description: str, shape: tuple[int, ...], backward: bool) -> MemoryPlan:
    """The plan for the layers in `description` on samples of `shape`."""
    levels, groups, *entries = ast.literal_eval(description)
    stages: list[dict[str, Any]] = []
    sizes: list[int] = []
    maps = [np.empty(0, np.int32)]
    gate = link = work = 0
    adjacent = max(levels, 1)
    if levels:
        stages.append({"kind": ENCODE, "inputs": math.prod(shape), "outputs": math.prod(shape) * levels})
    for parametrization, hard, inputs, outputs, geometry, arity in entries:
        window = ConvWindow(*geometry) if geometry else None
        size = math.prod(shape) * adjacent
        found = shape[0] * adjacent if window else size
        if inputs != found:
            raise ModelError(f"Gate layer {len(sizes) // 2} takes {inputs} inputs, but is given {found}.")
        stage = {"kind": DENSE if arity == 2 else WIDE, "inputs": size, "gate": gate, "link": link, "gates": outputs}
        leaves, limit, quads, links = arity, inputs, outputs * 2**arity // 4, outputs * arity
        if parametrization == CHOICE:
            if arity % _FLOAT_LANES:
                raise ModelError(f"Learned wiring needs a multiple of {_FLOAT_LANES} candidates, not {arity}.")
            stage["kind"], quads, links = CHOOSE, outputs * arity // 4, outputs * (arity + 1)
        elif window:
            _check_rows(outputs * math.prod(window.output_size(*shape[1:])))
            for name, values in _image_maps(shape, adjacent, window).items():
                stage[name] = sum(map(len, maps))
                maps.append(values.astype(np.int32).ravel())
            leaves, limit = 2**window.depth, inputs * math.prod(window.kernel)
            quads, links = outputs * (leaves - 1), outputs * leaves
            stage.update(kind=TREES, pixels=len(maps[-4]), pool=math.prod(window.pool))
        shape, adjacent = (outputs, *(window.output_size(*shape[1:]) if window else ())), 1
        parameters = PARAMETERS.get(parametrization, 4)
        stage.update(
            outputs=math.prod(shape), leaves=leaves, quads=quads, limit=limit, parameters=parameters, hard=hard
        )
        stages.append(stage)
        sizes += [quads * parameters, outputs * leaves]
        gate, link = gate + quads, link + links
        work += math.prod(shape[1:]) * quads * stage.get("pool", 1)
    if groups:
        stages[-1]["outputs"] = groups
        shape = (groups,)
    rows = _place_rows(stages, backward=True)  # The larger layout sets the size for both passes.
    if not backward:
        _place_rows(stages, backward=False)
    records = np.array([tuple(stage.get(name, 0) for name in STAGE.names or ()) for stage in stages], STAGE)
    return MemoryPlan(
        stages=records,
        maps=np.concatenate(maps),
        sizes=sizes,
        tables=gate,
        links=link,
        rows=rows,
        shape=shape,
        work=work,
        levels=levels,
        groups=groups,
    )
