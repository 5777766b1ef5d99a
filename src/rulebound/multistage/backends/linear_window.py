"""A window of linear stages as one family of programs, with the states chained and the targets penalised."""

from collections.abc import Sequence

import numpy as np

from rulebound.multistage.backends.linear_stage import LinearStage, presolved
from rulebound.multistage.backends.window import Inputs, Window
from rulebound.programs.affine import Affine
from rulebound.programs.program import Hessian, Program, Readout

_ROUND_OFF = 1e-12  # Of a variable's size: well within the check's tolerance, and far below any strict margin.


class LinearWindow:
    """The parameters of `family` are the incoming state, the targets, and then each stage's own.

    Its columns are the incoming state, each stage's others, and the misses; its rows are each stage's, and then one for
    each target. `columns[j]` and `rows[j]` locate those of stage `j`'s family, and `readout` gives the `k · n` outgoing
    states followed by the `k` costs. Unless `reduce` is set, a stage's columns and rows are those of its form.
    `stage_of` gives the stage of every column and row, which is −1 for the incoming state.
    """

    def __init__(self, window: Window, *, reduce: bool = True) -> None:
        distinct = {form: presolved(form) if reduce else LinearStage(form, reduce=False) for form in set(window.forms)}
        self.stages = [distinct[form] for form in window.forms]
        n, k = window.forms[0].state_size, len(window.forms)
        self.inputs = n + k * n
        self.weights = window.discount ** np.arange(k)
        self.columns: list[np.ndarray] = []
        self.rows: list[np.ndarray] = []
        self.starts = np.cumsum([self.inputs] + [stage.width for stage in self.stages])
        width, height, incoming = n, 0, np.arange(n)
        for stage in self.stages:
            rows, columns = stage.family.shape
            self.columns.append(np.concatenate([incoming, width + np.arange(columns - n)]))
            self.rows.append(height + np.arange(rows))
            width, height = width + columns - n, height + rows
            incoming = self.columns[-1][n : 2 * n]
        self.outgoing = np.array([columns[n : 2 * n] for columns in self.columns]).reshape(k, n)
        self.readout = self._readout()
        self.family = self._with_targets(self._chain(width, height), window)
        self._uncertainties = window.nominal.uncertainty.shape[2]
        self._round_off = [_ROUND_OFF * form.sizes if form.integer.any() else None for form in window.forms]
        self.state_round_off = None
        if self.family.integer.any():
            self.state_round_off = np.array([np.zeros(n) if own is None else own[n : 2 * n] for own in self._round_off])
        steered = [window.steered(j) for j in range(k)]
        sizes: list[list[int]] = [
            [len(columns) - n for columns in self.columns],
            [len(states) + int(np.count_nonzero(window.penalty[states])) for states in steered],
            [len(rows) for rows in self.rows],
            [len(states) for states in steered],
        ]
        self.stage_of = np.concatenate([np.full(n, -1), *(np.repeat(np.arange(k), size) for size in sizes)])

    def parameters(self, inputs: Inputs, reaches: Sequence[np.ndarray] = ()) -> np.ndarray:
        """`[B, p]`. `reaches` has, for each stage, the parameters that its rules have added."""
        own = [stage.parameters(inputs.uncertainty[:, j], *reaches[j : j + 1]) for j, stage in enumerate(self.stages)]
        targets = inputs.targets.reshape(len(inputs.targets), self.outgoing.size)
        return np.concatenate([inputs.incoming, targets, *own], axis=1)

    def amplification(self, theta: np.ndarray) -> np.ndarray:
        """`[p]`: as `Parameters.amplification`, for one sample of the whole window."""
        inputs, *parts = np.split(theta, self.starts[:-1])
        pairs = zip(self.stages, parts, strict=True)
        own = [stage.parameters.amplification(part, self._uncertainties) for stage, part in pairs]
        return np.concatenate([0 * inputs, *own])

    def values(self, j: int, x: np.ndarray) -> np.ndarray:
        """`[B, columns]`: those of stage `j`'s form, from the family's."""
        return self.cleaned(self.stages[j].primal.apply(x, self.columns[j]), self._round_off[j])

    @staticmethod
    def cleaned(values: np.ndarray, round_off: np.ndarray | None) -> np.ndarray:
        """A unit that is off must read exactly zero, even where a balance rather than its switch has settled it."""
        return values if round_off is None else np.where(np.abs(values) <= round_off, 0.0, values)

    def _stacked(self, parts: list[Affine]) -> Affine:
        """One vector from each stage, end to end, in the window's parameters."""
        return Affine.stack([part._replace(parameter=part.parameter + self.starts[j]) for j, part in enumerate(parts)])

    def _readout(self) -> Readout:
        states = self.outgoing.size
        costs = self._stacked([stage.family.cost for stage in self.stages])
        used = costs.base != 0
        used[costs.index] = True
        stage_of = np.repeat(np.arange(len(self.stages)), [len(columns) for columns in self.columns])
        used_costs = costs.scatter(np.where(used, used.cumsum() - 1, -1), used.sum())
        return Readout(
            output=np.concatenate([np.arange(states), states + stage_of[used]]),
            column=np.concatenate([self.outgoing.ravel(), np.concatenate(self.columns)[used]]),
            weights=Affine.stack([Affine.of(np.ones(states)), used_costs]),
            offset=Affine.stack([Affine.of(np.zeros(states)), self._stacked([stage.offset for stage in self.stages])]),
        )

    def _chain(self, width: int, height: int) -> Program:
        families, n = [stage.family for stage in self.stages], self.outgoing.shape[1]
        lower, upper, integer = np.zeros(width + height), np.zeros(width + height), np.zeros(width, bool)
        sizes = np.zeros(width + height)
        places = [
            np.concatenate([columns, width + rows]) for columns, rows in zip(self.columns, self.rows, strict=True)
        ]
        for family, place, columns in zip(families, places, self.columns, strict=True):
            lower[place[n:]], upper[place[n:]] = family.lower[n:], family.upper[n:]
            integer[columns[n:]] = family.integer[n:]
            sizes[place] = np.where(sizes[place] > 0, sizes[place], family.sizes)
        incoming = Affine.of(np.zeros(n), [(i, i, 1.0) for i in range(n)])
        shift = Affine.stack([incoming, self._stacked([family.shift for family in families])])
        costs = self._stacked([family.cost.times(w) for family, w in zip(families, self.weights, strict=True)])
        return Program(
            rows=np.concatenate([rows[family.rows] for family, rows in zip(families, self.rows, strict=True)]),
            columns=np.concatenate([own[family.columns] for family, own in zip(families, self.columns, strict=True)]),
            entries=self._stacked([family.entries for family in families]),
            lower=lower,
            upper=upper,
            shift=shift.scatter(np.concatenate([np.arange(n), *places]), width + height),
            cost=costs.scatter(np.concatenate(self.columns), width),
            integer=integer,
            sizes=sizes,
        )

    def _with_targets(self, family: Program, window: Window) -> Program:
        """Add `outgoing − over + under == target`. A state with no L1 penalty has one free miss instead of the two."""
        (height, width), n = family.shape, self.outgoing.shape[1]
        pairs = [(j, i) for j in range(len(self.stages)) for i in window.steered(j)]
        misses: list[tuple[float, float, int, int]] = []
        cells, entries = [], []
        for row, (j, i) in enumerate(pairs, height):
            cells.append((row, self.outgoing[j, i]))
            entries.append(1.0)
            for sign in (-1.0, 1.0) if window.penalty[i] else (-1.0,):
                cells.append((row, width + len(misses)))
                entries.append(sign)
                misses.append((self.weights[j] * window.penalty[i], self.weights[j] * window.penalty_l2[i], i, j))
        rows, columns = np.array(cells, int).reshape(-1, 2).T
        linear, quadratic = np.array(misses).reshape(-1, 4).T[:2]
        state, stage = np.array(misses).reshape(-1, 4).T[2:].astype(int)
        added = width + np.arange(len(misses))
        targets = Affine.of(np.zeros(len(pairs)), [(row, n + j * n + i, 1.0) for row, (j, i) in enumerate(pairs)])
        old = np.concatenate([np.arange(width), width + len(misses) + np.arange(height)])

        def widened(bounds: np.ndarray, of_misses: np.ndarray) -> np.ndarray:
            return np.concatenate([bounds[:width], of_misses, bounds[width:], np.zeros(len(pairs))])

        assert family.sizes is not None
        return Program(
            rows=np.concatenate([family.rows, rows]),
            columns=np.concatenate([family.columns, columns]),
            entries=Affine.stack([family.entries, Affine.of(entries)]),
            lower=widened(family.lower, np.where(window.penalty[state] > 0, 0.0, -np.inf)),
            upper=widened(family.upper, np.full(len(misses), np.inf)),
            shift=Affine.stack([family.shift.scatter(old, len(old) + len(misses)), targets]),
            cost=Affine.stack([family.cost, Affine.of(linear)]),
            integer=np.concatenate([family.integer, np.zeros(len(misses), bool)]),
            hessian=Hessian(added, added, Affine.of(2 * quadratic)) if quadratic.any() else None,
            sizes=widened(family.sizes, family.sizes[self.outgoing[stage, state]]),
        )
