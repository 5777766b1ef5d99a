"""One sample's rows in the search's coordinates: variables divided by their scale, and rows of length one."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound._runtime.structs import Flag
from rulebound.programs.margins import ACCURACY, DOUBLE_ROUNDING, compiled_strict_margin
from rulebound.programs.table import BELOW, EQUAL, NEXT_PIECE, Table, holds_at_zero

ROW_TOLERANCE = 1e-10  # An answer's rows must hold within this share of their terms.
_VANISHED = 1e-15  # A row whose coefficients are all zero holds within this.
FIRST_TOLERANCE = 1e-12  # Unless nothing else can be had, the part of that which grows with the answer is this.
_TIGHT = 0.1  # Of those, for a solve that is told to hold each row at its own size.
# Of `ROW_TOLERANCE`: the most that a row on several outputs gives way in float64. Over hundreds of rows, more would add
# up to a real change in the model. Beyond this the search's tolerance grows, which lets off only the rows in the way.
_SHARED_GIVE = 0.01
_RIVAL = 0.2  # Of a strict margin: the most that a row may be off, so that `y >= p` still contradicts `y < p`.
RIVAL_ROUNDING = _RIVAL * DOUBLE_ROUNDING
_LONG_ROW = 8  # Entries. A shorter row gains nothing from vector instructions.


class Rows(NamedTuple):
    """`low <= value·u + Σ max(pieces) <= high`, laid out as in `Table`, with columns counted within each part.

    A row on one variable has the value 1, and so is an interval. One that never holds has `high = -inf`.
    """

    start: np.ndarray
    column: np.ndarray
    sense: np.ndarray
    stop: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    leeway: np.ndarray  # The most that a row may be off, however large the rest of the point is.
    run: np.ndarray  # For a long row of consecutive columns, which vector instructions can take, the first; else -1.
    has_extras: Flag = Flag.ON  # As for the `Search`.


class Units(NamedTuple):
    """What the search knows of each output."""

    scale: np.ndarray
    size: np.ndarray  # Strict margins take it to be this large,
    floor: np.ndarray  # tolerances at least this large,
    close_floor: np.ndarray  # and those of a first answer at least this.
    finest: np.ndarray  # The change in it that weighs as much, in any of its rows, as the least of their terms.
    integer: np.ndarray
    leeway: np.ndarray  # The most that it may be off: a small share of its bounds, or of one if it is whole.
    lower: np.ndarray
    upper: np.ndarray


@dataclass
class Tolerances:
    """How closely one solve holds the rows. The defaults are for a first attempt."""

    rounding: float = DOUBLE_ROUNDING  # As for `strict_margin`.
    margin: float = 1.0  # Strict rows get this share of their margins.
    extent: float = 1.0  # They take the outputs to be this share of their sizes. The search sets it for each sample.
    is_tight: bool = False  # Whether each row must hold at its own size, however large the rest of the point is.
    grain: float = 0.0  # Any row may be off by this share of the least of the outputs' floors.
    forgiveness: float = 0.0  # Rows give way by this share of `ROW_TOLERANCE` and of their data's rounding,
    spares_exact: bool = False  # unless this is set and their data have none.

    @property
    def is_lenient(self) -> bool:
        return bool(self.grain or self.forgiveness)


class Sample(NamedTuple):
    """The rows as written, for the current sample, and as the search sees them."""

    table: Table
    units: Units
    tolerances: Tolerances
    has_strict_rows: bool
    has_leeway: bool  # Whether that of any output is finite.
    noise: np.ndarray  # For each feature, the share of itself by which it may be off.
    data: np.ndarray
    limit: np.ndarray  # Each right-hand side, less its margin if the row is strict.
    give: np.ndarray  # How far each row gives way,
    side_terms: np.ndarray  # how large the terms of its right-hand side are,
    side_noise: np.ndarray  # and how far their rounding may have moved it.
    rows: Rows
    scratch: np.ndarray  # Zero between uses.


def new_sample(table: Table, units: Units, column: np.ndarray, has_extras: bool = True) -> Sample:
    count = table.num_rows
    breaks = np.cumsum(np.diff(column.astype(np.int64), prepend=0) != 1)
    run, is_long = np.full(count, -1), np.diff(table.start) >= _LONG_ROW
    first, last = table.start[:-1][is_long], table.start[1:][is_long] - 1
    run[is_long] = np.where(breaks[first] == breaks[last], column[first].astype(np.int64), -1)
    rows = Rows(
        start=table.start,
        column=column,
        sense=table.sense,
        stop=table.stop,
        value=np.zeros(len(column)),
        low=np.zeros(count),
        high=np.zeros(count),
        leeway=np.zeros(count),
        run=run,
        has_extras=Flag(has_extras),
    )
    return Sample(
        table=table,
        units=units,
        tolerances=Tolerances(),
        has_strict_rows=BELOW in table.sense,
        has_leeway=bool(np.isfinite(units.leeway).any()),
        noise=np.zeros(table.feature.max(initial=-1) + 1),
        data=table.data.copy(),
        limit=np.zeros(count),
        give=np.zeros(count),
        side_terms=np.zeros(count),
        side_noise=np.zeros(count),
        rows=rows,
        scratch=np.zeros(len(units.scale)),
    )


@step
def _reach(sample: Sample, row: int, sizes: np.ndarray) -> float:
    """`Σ |a| · size` over a row and its pieces."""
    table, total = sample.table, 0.0
    for entry in range(table.start[row], table.start[table.stop[row]]):
        total += abs(sample.data[entry]) * sizes[table.column[entry]]
    return total


@step
def _finest_term(sample: Sample, row: int) -> float:
    """The least `|a| · size` in a row. If other rows pin the rest, this one output takes all of the row's error."""
    table, finest = sample.table, np.inf
    for entry in range(table.start[row], table.start[table.stop[row]]):
        if sample.data[entry]:
            finest = min(finest, abs(sample.data[entry]) * sample.units.size[table.column[entry]])
    return finest


@step
def least_limit(sample: Sample) -> float:
    """The least right-hand side that is not zero, as a share of its row's outputs at their sizes; or zero."""
    table, least = sample.table, np.inf
    for row in range(len(table.sense)):
        side, reach = abs(sample.data[len(table.column) + row]), _reach(sample, row, sample.units.size)
        if side and reach:
            least = min(least, side / reach)
    return least if least < np.inf else 0.0


@step
def has_whole_sum(sample: Sample, row: int) -> bool:
    """Whether a row's left side is always a whole number."""
    table = sample.table
    for entry in range(table.start[row], table.start[row + 1]):
        if not sample.units.integer[table.column[entry]] or sample.data[entry] != np.rint(sample.data[entry]):
            return False
    return table.stop[row] == row + 1


@step
def margin_for(sample: Sample, row: int, terms: float) -> float:
    """The margin of a strict row whose terms, at the answer, are at least that large in all."""
    table, side = sample.table, sample.data[len(sample.table.column) + row]
    if has_whole_sum(sample, row):
        return side - (np.ceil(side) - 1)
    tolerances, rounding = sample.tolerances, DOUBLE_ROUNDING  # Whole numbers are the same in float32.
    if not tolerances.margin:
        return 0.0
    for entry in range(table.start[row], table.start[table.stop[row]]):
        if not sample.units.integer[table.column[entry]]:
            rounding = max(rounding, tolerances.margin * tolerances.rounding)
    reach = tolerances.extent * _reach(sample, row, sample.units.size)
    terms = max(terms, 2 * abs(side), 0.0 if is_interval(sample.rows, row) else reach)
    margin = compiled_strict_margin(reach, terms, rounding, tolerances.margin * ACCURACY)
    if tolerances.forgiveness or tolerances.grain:  # `y < p` must still contradict `y >= p`, which now gives way.
        floors = _reach(sample, row, sample.units.floor)
        given = sample.side_noise[row] + ROW_TOLERANCE * (sample.side_terms[row] + terms + floors)
        margin += 2 * (tolerances.forgiveness * given + tolerances.grain * floors)
    return margin


@step(forceinline=True)
def rival_accuracy(sample: Sample) -> float:
    """The share of their sizes within which rows must hold, so that none is taken to agree with a strict rival."""
    tolerances = sample.tolerances
    is_needed = sample.has_strict_rows and tolerances.margin and not (tolerances.forgiveness or tolerances.grain)
    return _RIVAL * tolerances.margin * tolerances.extent * ACCURACY if is_needed else 0.0


@step
def weigh_data(sample: Sample, features: np.ndarray) -> None:
    """Set `side_terms` and `side_noise` for one sample."""
    table, first_side = sample.table, len(sample.table.column)
    for row in range(len(table.sense)):
        sample.side_terms[row], sample.side_noise[row] = abs(table.data[first_side + row]), 0.0
    for k in range(len(table.slot)):
        if table.slot[k] >= first_side:
            term = abs(table.weight[k] * features[table.feature[k]])
            sample.side_terms[table.slot[k] - first_side] += term
            sample.side_noise[table.slot[k] - first_side] += term * sample.noise[table.feature[k]]


@step
def _give(sample: Sample, row: int) -> float:
    """How far a row gives way. Bounds never do, nor does a row like `y >= 0`."""
    table, units, forgiveness = sample.table, sample.units, sample.tolerances.forgiveness
    terms, noise = sample.side_terms[row] + 0.5 * _reach(sample, row, units.floor), sample.side_noise[row]
    for piece in range(row + 1, table.stop[row]):
        noise += 0.5 * sample.side_noise[piece]  # Only one of a maximum's pieces counts, and `abs` has two.
    if sample.tolerances.spares_exact and not noise:
        return 0.0
    if not is_interval(sample.rows, row):
        return forgiveness * noise + min(forgiveness, _SHARED_GIVE) * ROW_TOLERANCE * terms
    weight, side = sample.data[table.start[row]], table.data[len(table.column) + row]
    bound = (units.upper if weight > 0 else units.lower)[table.column[table.start[row]]]
    if sample.side_terms[row] == abs(side) and (side == 0 or side / weight == bound):
        return 0.0
    return forgiveness * (noise + ROW_TOLERANCE * terms)


@step(fastmath={"reassoc"}, forceinline=True)
def _length(sample: Sample, row: int) -> float:
    """The row's length, or with maxima a bound on it whichever pieces are highest."""
    table, total = sample.table, 0.0
    first, last = table.start[row], table.start[table.stop[row]]
    if table.stop[row] == row + 1:
        for entry in range(first, last):
            total += (sample.data[entry] * sample.units.scale[table.column[entry]]) ** 2
        return math.sqrt(total)
    for entry in range(first, last):
        sample.scratch[table.column[entry]] += abs(sample.data[entry])
    for entry in range(first, last):
        column = table.column[entry]
        total += (sample.scratch[column] * sample.units.scale[column]) ** 2
        sample.scratch[column] = 0.0
    return math.sqrt(total)


@step(fastmath={"reassoc"})
def _leeway(sample: Sample, row: int) -> float:
    """Outputs of very different sizes may share a part, and a row on the small ones must hold at their size."""
    table, total, finest = sample.table, 0.0, np.inf
    for entry in range(table.start[row], table.start[table.stop[row]]):
        if sample.data[entry]:
            own = abs(sample.data[entry]) * sample.units.leeway[table.column[entry]]
            total += own
            finest = min(finest, own) if sample.units.integer[table.column[entry]] else finest
    return min(total or np.inf, finest)


@step
def normalise(sample: Sample, row: int, terms: float) -> None:
    """Update one row from `sample.data`. `terms` is the size of its terms at the answer, where known, and else 0."""
    table, rows, data, tolerances = sample.table, sample.rows, sample.data, sample.tolerances
    sides = data[len(table.column) :]
    length, limit, sense = _length(sample, row), sides[row], table.sense[row]
    leeway = _leeway(sample, row) if sample.has_leeway else np.inf
    give = 0.0
    if length == 0 and table.stop[row] == row + 1:
        holds = holds_at_zero(sense, limit) or (sense != BELOW and abs(limit) <= _VANISHED)
        rows.low[row], rows.high[row] = -np.inf, np.inf if holds else -np.inf
        length = 1.0
    else:
        if tolerances.is_tight:
            allowed = FIRST_TOLERANCE * abs(limit) + ROW_TOLERANCE * _reach(sample, row, sample.units.close_floor)
            leeway = min(leeway, _TIGHT * allowed)
        if rows.has_extras and rival_accuracy(sample):
            leeway = min(leeway, rival_accuracy(sample) * _finest_term(sample, row))
        if rows.has_extras and sense == BELOW:
            limit -= margin_for(sample, row, terms)
        elif tolerances.forgiveness:
            give = _give(sample, row)
        length = length or 1.0
        rows.high[row] = (limit + give) / length
        rows.low[row] = (limit - give) / length if sense == EQUAL else -np.inf
        if is_interval(rows, row) and data[table.start[row]] < 0:
            rows.low[row], rows.high[row], length = -rows.high[row], -rows.low[row], -length
    sample.limit[row], sample.give[row] = limit, give
    factor = 1 / length
    rows.leeway[row] = leeway * abs(factor)
    for entry in range(table.start[row], table.start[table.stop[row]]):
        rows.value[entry] = data[entry] * sample.units.scale[table.column[entry]] * factor
    if is_interval(rows, row):
        rows.value[table.start[row]] = np.sign(rows.value[table.start[row]])
    for piece in range(row + 1, table.stop[row]):
        rows.high[piece] = sides[piece] / length


@step(forceinline=True)
def bound_leeway(sample: Sample, output: int) -> float:
    """The most that an output may be past a bound before it is put back on it, in the search's units."""
    leeway = sample.units.leeway[output]
    if sample.tolerances.is_tight:
        leeway = min(leeway, _TIGHT * ROW_TOLERANCE * sample.units.size[output])
    if rival_accuracy(sample):
        leeway = min(leeway, rival_accuracy(sample) * sample.units.finest[output])
    return leeway / sample.units.scale[output]


@step(forceinline=True)
def is_interval(rows: Rows, row: int) -> bool:
    return rows.start[row + 1] - rows.start[row] == 1 and rows.stop[row] == row + 1


@step(fastmath={"reassoc", "contract"})
def _dense_product(rows: Rows, row: int, point: np.ndarray) -> tuple[float, float]:
    value = size = 0.0
    values, part = rows.value[rows.start[row] : rows.start[row + 1]], point[rows.run[row] :]
    for k in range(len(values)):
        value += values[k] * part[k]
        size += abs(values[k] * part[k])
    return value, size


@step(forceinline=True)
def _product(rows: Rows, row: int, point: np.ndarray) -> tuple[float, float]:
    if rows.has_extras and rows.run[row] >= 0:
        return _dense_product(rows, row, point)
    value = size = 0.0
    for entry in range(rows.start[row], rows.start[row + 1]):
        term = rows.value[entry] * point[rows.column[entry]]
        value += term
        size += abs(term)
    return value, size


@step(forceinline=True)
def add_to(vector: np.ndarray, rows: Rows, row: int, factor: float) -> None:
    """`vector += factor * a`, without the row's maxima."""
    for entry in range(rows.start[row], rows.start[row + 1]):
        vector[rows.column[entry]] += factor * rows.value[entry]


@step
def add_maxima(rows: Rows, row: int, point: np.ndarray, normal: np.ndarray) -> tuple[float, float]:
    """The sum of a row's maxima at `point`, and its size.

    Given a `normal` that is not empty, adds their highest pieces to it, and sums only those pieces' constants.
    """
    total = total_size = 0.0
    piece, stop = row + 1, rows.stop[row]
    while piece < stop:
        best, highest, best_size = -1, -np.inf, 0.0
        while best < 0 or (piece < stop and rows.sense[piece] == NEXT_PIECE):
            value, size = _product(rows, piece, point)
            if best < 0 or value - rows.high[piece] > highest:
                best, highest, best_size = piece, value - rows.high[piece], size + abs(rows.high[piece])
            piece += 1
        if len(normal):
            add_to(normal, rows, best, 1.0)
            highest = -rows.high[best]
        total, total_size = total + highest, total_size + best_size
    return total, total_size


@step(forceinline=True)
def activity(rows: Rows, row: int, point: np.ndarray) -> tuple[float, float]:
    """The row's left side at `point`, and the sum of its terms' sizes."""
    value, size = _product(rows, row, point)
    if rows.has_extras and rows.stop[row] > row + 1:
        extra, extra_size = add_maxima(rows, row, point, point[:0])
        return value + extra, size + extra_size
    return value, size
