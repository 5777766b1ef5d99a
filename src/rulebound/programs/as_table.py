"""Between a `Program` and the `Table` in which the search and the interior-point method keep their rows."""

from typing import NamedTuple

import numpy as np

from rulebound.programs.affine import Affine
from rulebound.programs.program import Program
from rulebound.programs.table import AT_MOST, EQUAL, Entry, Table, TableBuilder, combined, scaled


class Sides(NamedTuple):
    """Row `row[k]` of a table is a bound of the variable or row `place[k]`, times `sign[k]`."""

    row: np.ndarray
    place: np.ndarray
    sign: np.ndarray


def entries_of(vector: Affine) -> list[Entry]:
    entries: list[Entry] = vector.base.tolist()
    for index, parameter, slope in zip(*(field.tolist() for field in vector[1:]), strict=True):
        entries[index] = combined([entries[index], (0.0, {parameter: slope})])
    return entries


def add_sides(program: Program, builder: TableBuilder) -> Sides:
    """Add a row for each equality, and for each other finite bound of a variable or row."""
    m, n = program.shape
    terms: list[dict[int, Entry]] = [{place: 1.0} if place < n else {} for place in range(n + m)]
    for i, j, entry in zip(program.rows.tolist(), program.columns.tolist(), entries_of(program.entries), strict=True):
        terms[n + i][j] = entry
    found = []
    bounds = zip(program.lower.tolist(), program.upper.tolist(), entries_of(program.shift), strict=True)
    for place, (lower, upper, shift) in enumerate(bounds):
        for sign, bound in [(1.0, upper)] if lower == upper else [(-1.0, lower), (1.0, upper)]:
            if abs(bound) < np.inf:
                left = {j: scaled(entry, sign) for j, entry in terms[place].items()}
                row = builder.add((left, scaled(combined([bound, shift]), sign)), EQUAL if lower == upper else AT_MOST)
                found.append((row, place, sign))
    return Sides(*np.array(found, np.int64).reshape(-1, 3).T)


def program_of(table: Table, width: int) -> Program:
    """The linear program over `width` free variables whose cost is row 0 of a table without maxima."""
    count, first = len(table.column), table.start[1]
    data = Affine(table.data, table.slot, table.feature, table.weight)
    slots, is_equal = np.arange(len(table.data)), table.sense[1:] == EQUAL
    sides = data.scatter(np.where(slots > count, width + slots - count - 1, -1), width + len(is_equal))
    free, limits = np.full(width, np.inf), sides.base[width:]
    return Program(
        rows=np.repeat(np.arange(len(is_equal)), np.diff(table.start[1:])),
        columns=table.column[first:].astype(np.int64),
        entries=data.scatter(np.where(slots < count, slots - first, -1), count - first),
        lower=np.append(-free, np.where(is_equal, limits, -np.inf)),
        upper=np.append(free, limits),
        shift=sides._replace(base=np.zeros(len(sides.base))),
        cost=data.scatter(np.append(table.column[:first].astype(np.int64), np.full(len(slots) - first, -1)), width),
        integer=np.zeros(width, bool),
    )
