"""Blocks as rows on the outputs themselves, which the exact search's solver handles in microseconds."""

import numpy as np

from rulebound.programs.table import AT_MOST, BELOW, EQUAL, Table, TableBuilder
from rulebound.projection.hulls.blocks import HullBlock
from rulebound.projection.numeric import NumericModel
from rulebound.solvers.facets import MAX_DIMENSION, Halfspaces, hull_facets


def copy_closed(table: Table, row: int, builder: TableBuilder) -> int:
    """Add a row's closure. A strict condition on parameters alone stays as it is."""
    is_open = table.sense[row] == BELOW and bool(table.columns_of(row))
    maxima = [list(map(table.linear, pieces)) for pieces in table.maxima(row)]
    return builder.add(table.linear(row), AT_MOST if is_open else table.sense[row], maxima)


def add_directly(model: NumericModel, block: HullBlock, varying: set[int], builder: TableBuilder) -> list[int] | None:
    """Add rows that describe the block, given the bounds and constraints; or return None if it must be lifted."""
    if not block.pieces:
        return [builder.add(({}, -1.0), AT_MOST)]
    if len(block.pieces) == 1:
        return [copy_closed(model.table, row, builder) for row in block.pieces[0]]
    facets = _facets(model, block, varying)
    if facets is None:
        return None
    return [
        builder.add(
            ({i: a for i, a in zip(block.outputs, normal, strict=True) if a}, limit), EQUAL if is_equal else AT_MOST
        )
        for normal, limit, is_equal in zip(*(part.tolist() for part in facets), strict=True)
    ]


def _facets(model: NumericModel, block: HullBlock, varying: set[int]) -> Halfspaces | None:
    table, outputs = model.table, list(block.outputs)
    rows = sorted(set(block.always).union(*block.pieces))
    if not 0 < len(outputs) <= MAX_DIMENSION or any(row in varying or table.maxima(row) for row in rows):
        return None
    normals = np.array([[table.linear(row)[0].get(output, 0.0) for output in outputs] for row in rows])
    halfspaces = Halfspaces(normals, table.data[len(table.column) :][rows], table.sense[rows] == EQUAL)
    position = {row: k for k, row in enumerate(rows)}
    lower, upper = np.full((2, len(outputs)), [[-np.inf], [np.inf]])
    for output, low, high in filter(None, map(table.interval, block.always)):
        i = outputs.index(output)
        lower[i], upper[i] = max(lower[i], low), min(upper[i], high)
    if not np.isfinite([lower, upper]).all():
        return None
    return hull_facets(
        lower, upper, halfspaces, [[position[row] for row in block.always + piece] for piece in block.pieces]
    )
