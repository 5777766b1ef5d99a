"""The interior-point method's Python driver."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rulebound._runtime.batches import run_batch
from rulebound._runtime.structs import Struct
from rulebound._runtime.threads import Spares
from rulebound.programs.table import EQUAL
from rulebound.solvers.interior.batch import LaneProgram, LaneWorkspace, Places, pull_batch, solve_batch
from rulebound.solvers.interior.ldl import LANES, analyse
from rulebound.solvers.interior.method import ACCEPTABLE, ATTEMPTS, new_system

_SECONDS_A_PRODUCT = 2e-8  # One sample's solve, for each multiplication of one factorisation.


class InteriorMethod:
    """Solves `program` for batches of features and group sizes, and differentiates its leading `width` variables."""

    def __init__(self, program: LaneProgram, width: int) -> None:
        self.program, self._width = program, width
        table, count = program.table, len(program.group)
        # Row 0 is the cost, so the unknown of row r comes at `count − 1 + r`, after the variables.
        rows = count - 1 + np.repeat(np.arange(table.num_rows), np.diff(table.start))[table.start[1] :]
        is_off = program.hessian_row != program.hessian_column
        pairs = (
            np.r_[rows, program.hessian_row[is_off]],
            np.r_[table.column[table.start[1] :], program.hessian_column[is_off]],
        )
        self.size = count + table.num_rows - 1
        self._pattern, position, entry = analyse(self.size, *pairs)
        hessian = np.zeros(len(is_off), np.int64)
        hessian[is_off] = entry[len(rows) :]
        entries = np.r_[np.zeros(table.start[1], np.int64), entry[: len(rows)]]
        self._places = Places(variable=position[:count], row=position[count - 1 :], entry=entries, hessian=hessian)
        work = self.size + int(np.square(np.diff(self._pattern.lower.column_starts), dtype=float).sum())
        self.seconds = _SECONDS_A_PRODUCT * work
        self._spaces: Spares[Struct] = Spares()

    def solve(
        self, samples: np.ndarray, features: np.ndarray, sizes: np.ndarray, states: np.ndarray, multipliers: np.ndarray
    ) -> tuple[Any, ...]:
        """The points `[B, width]` of the listed samples, and which of all samples converged. Fills in `states`,
        and `multipliers` `[B, rows]` unless its width is zero."""
        points, errors = np.zeros((len(features), self._width)), np.full(len(features), np.inf)
        for attempt in ATTEMPTS:

            def call(space: Struct, some: np.ndarray, attempt: tuple[float, float] = attempt) -> None:
                solve_batch(space, some, features, sizes, points, states, multipliers, errors, *attempt)

            self._spread(samples, call)
            samples = samples[~(errors[samples] < ACCEPTABLE)]
            if not len(samples):
                break
        return points, errors < ACCEPTABLE

    def pull_back(
        self, samples: np.ndarray, features: np.ndarray, sizes: np.ndarray, states: np.ndarray, gradients: np.ndarray
    ) -> np.ndarray:
        """The gradient in the features, zero but for the listed samples."""
        result = np.zeros(features.shape)
        self._spread(samples, lambda space, some: pull_batch(space, some, features, sizes, states, gradients, result))
        return result

    def _spread(self, samples: np.ndarray, call: Callable[[Struct, np.ndarray], None]) -> None:
        def work(space: Struct, some: slice) -> None:
            call(space, samples[some])

        run_batch(work, len(samples), self._spaces, self._new_space, seconds=self.seconds, lanes=LANES)

    def _new_space(self) -> Struct:
        table, sign = self.program.table, np.full(self.size, -1.0)
        sign[self._places.variable] = 1.0
        system = new_system(self._pattern, sign, np.sort(self._places.row[1:][table.sense[1:] != EQUAL]))
        space = LaneWorkspace(
            program=self.program,
            places=self._places,
            system=system,
            data=table.data.copy(),
            data_gradient=np.zeros(len(table.data)),
            row_scale=np.zeros((LANES, table.num_rows)),
            spread=np.zeros(LANES),
        )
        return Struct(space)
