"""The lifted form of a hull: `y = Σ v` and `Σ γ = 1`, where each piece's rows hold for its copy v, scaled by γ.

For L1, each piece also has its own bound on the distance, `t >= |v − γ·ŷ|`, as in the DisjunctiveNet paper.
Everything is in units of the outputs' scales, and measured from an origin, since far from it v and γ would be
nearly parallel. By default that is the point of the box nearest to zero.
The features are the model's, followed by the prediction.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from rulebound.programs.table import AT_MOST, EQUAL, Entry, Linear, Table, TableBuilder, combined, scaled
from rulebound.projection.hulls.blocks import HullBlock
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.solvers.interior.batch import LaneProgram

# An interior-point method ends in the middle of a tie, which with L1 may be between two disjuncts. Costs this small
# pick a vertex instead: the earlier disjunct, and then the same outputs each time.
_NUDGE = 1e-6
_GOLDEN = (math.sqrt(5) - 1) / 2


def _middle(lower: float, upper: float, scale: float) -> float:
    """Where `anchor_regularization` pulls an output. The cases with infinite bounds are DisjunctiveNet's."""
    if math.isfinite(lower):
        return (lower + upper) / 2 if math.isfinite(upper) else lower + scale
    return upper - scale if math.isfinite(upper) else 0.0


class Lifter:
    """Builds the program. Columns are in group 0, or for piece k in group 2k + 1 (its copy) and 2k + 2 (its weight)."""

    def __init__(self, model: NumericModel, options: Options, origin: np.ndarray | None = None) -> None:
        self._model, self._options, self._scale = model, options, model.units.scale.tolist()
        self._varying = set(model.table.varying_rows().tolist())
        self.origin = np.clip(0.0, model.lower, model.upper) if origin is None else origin
        self.width = np.where(model.upper > model.lower, (model.upper - model.lower) / model.units.scale, np.inf)
        self._rows: list[tuple[Linear, int]] = []
        self._group: list[int] = []
        self._cap: list[float] = []
        self._nudge: list[float] = []
        self._hessian: dict[tuple[int, int], float] = defaultdict(float)
        self._cost: dict[int, Entry] = {}
        self._num_pieces = 0
        self._outputs = {i: self._column(0, self.width[i]) for i in range(model.num_outputs)}
        self._distance: dict[int, int] = {}
        for i in self._outputs:
            if options.norm == "l1":
                self._distance[i] = self._column(0, self.width[i], _NUDGE * (i * _GOLDEN % 1))
                self._cost[self._distance[i]] = 1.0
            else:
                self._hessian[i, i], self._cost[i] = 1.0, self._prediction(i, -1.0)

    def add_rows(self, table: Table, rows: Iterable[int]) -> None:
        """Rows on the outputs themselves."""
        for row in rows:
            self._add_copy(table, row, self._outputs, None, 0)

    def add_block(self, block: HullBlock) -> None:
        sums = [{self._outputs[i]: -1.0} for i in block.outputs]
        distances = [{self._distance[i]: -1.0} for i in block.outputs if self._distance]
        weights = {}
        for position, piece in enumerate(block.pieces):
            group = 2 * self._num_pieces + 1
            self._num_pieces += 1
            copy = {i: self._column(group, self.width[i]) for i in block.outputs}
            weight = self._column(group + 1, 1.0, _NUDGE * math.log2(1 + position) if self._distance else 0.0)
            weights[weight] = 1.0
            self._rows.append((({weight: -1.0}, 0.0), AT_MOST))
            self._add_piece(block.always + piece, copy, weight, group)
            self._regularise(copy, weight)
            for k, i in enumerate(block.outputs):
                sums[k][copy[i]] = 1.0
                if self._distance:
                    distances[k][self._bound_distance(i, copy[i], self._column(group, self.width[i]), weight)] = 1.0
        self._rows += [((total, 0.0), EQUAL) for total in sums] + [((total, 0.0), AT_MOST) for total in distances]
        self._rows.append(((weights, 1.0), EQUAL))

    def build(self, covered: set[int]) -> LaneProgram:
        """`covered` are the outputs that some block copies."""
        for i in self._distance.keys() - covered:
            self._bound_distance(i, self._outputs[i], self._distance[i], None)
        builder = TableBuilder()
        for linear, sense in [((self._cost, 0.0), AT_MOST), *self._rows]:
            builder.add(linear, sense)
        rows, columns = np.array(list(self._hessian), np.int64).reshape(-1, 2).T
        values = np.array(list(self._hessian.values()), float)
        return LaneProgram(
            table=builder.build(),
            group=np.array(self._group),
            cap=np.array(self._cap),
            hessian_row=rows.copy(),
            hessian_column=columns.copy(),
            hessian_value=values,
            nudge=np.array(self._nudge),
        )

    def _column(self, group: int, cap: float, nudge: float = 0.0) -> int:
        self._cap.append(cap)
        self._group.append(group)
        self._nudge.append(nudge)
        return len(self._group) - 1

    def _prediction(self, i: int, factor: float) -> Entry:
        """`factor` times the prediction for output i, measured from the origin."""
        feature, scale = self._model.parameters.width + i, self._scale[i]
        return -factor * float(self.origin[i]) / scale, {feature: factor / scale}

    def _add_homogeneous(self, terms: dict[int, Entry], side: Entry, sense: int, weight: int | None) -> None:
        """`terms (sense) side·γ`, where γ is the column `weight`, or one."""
        if weight is not None and side != 0:
            terms[weight], side = scaled(side, -1.0), 0.0
        self._rows.append(((terms, side), sense))

    def _bound_distance(self, i: int, copy: int, distance: int, weight: int | None) -> int:
        for sign in (1.0, -1.0):
            self._add_homogeneous({copy: sign, distance: -1.0}, self._prediction(i, sign), AT_MOST, weight)
        return distance

    def _add_copy(self, table: Table, row: int, copy: Mapping[int, int], weight: int | None, group: int) -> None:
        """Each maximum gets a column that bounds its pieces. A row on parameters alone is settled beforehand."""

        def add(part: int, sense: int, extra: dict[int, Entry]) -> None:
            terms, side = table.linear(part)
            side = combined([side, *(scaled(a, -float(self.origin[i])) for i, a in terms.items() if self.origin[i])])
            self._add_homogeneous(
                {copy[i]: scaled(a, self._scale[i]) for i, a in terms.items()} | extra, side, sense, weight
            )

        if not table.columns_of(row):
            return
        bounds: dict[int, Entry] = {}
        for pieces in table.maxima(row):
            entries = slice(table.start[pieces[0]], table.start[pieces[-1] + 1])
            size = np.abs(table.data[entries] * self._model.units.scale[table.column[entries]]).max(initial=0) or 1.0
            bound = self._column(group, self.width[table.column[entries]].max(initial=0) or np.inf)
            bounds[bound] = float(size)
            for piece in pieces:
                add(piece, AT_MOST, {bound: -float(size)})
        add(row, EQUAL if table.sense[row] == EQUAL else AT_MOST, bounds)

    def _add_piece(self, rows: Sequence[int], copy: Mapping[int, int], weight: int, group: int) -> None:
        """Constant bounds on one output are merged, which saves rows and turns `y <= 0` with `y >= 0` into `y == 0`."""
        table = self._model.table
        box: dict[int, tuple[float, float]] = {}
        for row in rows:
            interval = None if row in self._varying else table.interval(row)
            if interval is None:
                self._add_copy(table, row, copy, weight, group)
            else:
                i, low, high = interval
                box[i] = (max(low, box[i][0]), min(high, box[i][1])) if i in box else (low, high)
        for i, (low, high) in box.items():
            for sign, bound in [(1.0, low)] if low >= high else [(-1.0, low), (1.0, high)]:
                if math.isfinite(bound):
                    self._add_homogeneous(
                        {copy[i]: sign * self._scale[i]},
                        sign * float(bound - self.origin[i]),
                        EQUAL if low >= high else AT_MOST,
                        weight,
                    )

    def _regularise(self, copy: Mapping[int, int], weight: int) -> None:
        """The objective is divided by `1 + y_regularization`, which goes into the prediction instead."""
        options, model = self._options, self._model
        share = 1 / (1 + options.y_regularization)
        if options.gamma_regularization:
            self._hessian[weight, weight] += share * options.gamma_regularization
        for i, column in copy.items():
            middle = _middle(float(model.lower[i]), float(model.upper[i]), self._scale[i])
            for strength, centre in ((options.ycopy_regularization, 0.0), (options.anchor_regularization, middle)):
                offset = (centre - self.origin[i]) / self._scale[i]  # The term is strength·(v − γ·offset)².
                if strength:
                    self._hessian[column, column] += share * strength
                if strength and offset:
                    self._hessian[column, weight] -= share * strength * offset
                    self._hessian[weight, weight] += share * strength * offset**2
