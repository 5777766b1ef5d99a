"""HiGHS, for linear and mixed-integer programs of any size."""

import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import highspy
import numpy as np

from rulebound.errors import ModelError
from rulebound.programs.program import AT_LOWER, AT_UPPER, BASIC, FREE, Instance, Vertex
from rulebound.programs.status import INFEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN

_DEFAULTS = {
    "output_flag": False,
    "mip_rel_gap": 1e-9,  # HiGHS's own default stops 0.01% short of the optimum.
    "mip_abs_gap": 1e-9,
    "mip_feasibility_tolerance": 1e-9,  # A big-M multiplies what is left of an integer that is nearly whole.
    "small_matrix_value": 1e-12,  # The least it allows; it drops smaller entries.
}
_MODEL = highspy.HighsModelStatus
_STATUSES = {_MODEL.kOptimal: OPTIMAL, _MODEL.kInfeasible: INFEASIBLE, _MODEL.kUnbounded: UNBOUNDED}
_BASIS = highspy.HighsBasisStatus
_SIDES = np.array([_BASIS.kBasic, _BASIS.kLower, _BASIS.kZero, _BASIS.kLower, _BASIS.kUpper], object)  # By side.
_PRICING = "simplex_dual_edge_weight_strategy"
_CHOOSE, _DEVEX = -1, 1  # From a given basis, steepest edge spends longer on its first weights than on the solve.


class Highs:
    """HiGHS with fixed options. Each thread has an instance of its own, and no solve depends on an earlier one."""

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self._options = {**_DEFAULTS, **(options or {})}
        self._local = threading.local()
        self._instance()

    def solve(self, program: Instance, start: np.ndarray | None = None) -> Vertex:
        """Solve from the basis `start`, the `sides` of a program of the same shape.

        An integer program is solved again with its integers fixed, which makes them exact and gives duals.
        """
        m, n = program.shape
        x, duals, sides = np.zeros(n), np.zeros(m), np.repeat(np.array([AT_LOWER, BASIC], np.int8), [n, m])
        if np.any(program.lower > program.upper):
            return Vertex(INFEASIBLE, x, duals, sides)
        if n == 0:  # HiGHS calls such a model empty, whatever its rows say.
            feasible = np.all((program.lower <= 0) & (program.upper >= 0))
            return Vertex(OPTIMAL if feasible else INFEASIBLE, x, duals, sides)
        highs = self._instance()
        if not self._load(program):
            return Vertex(UNKNOWN, x, duals, sides, "HiGHS refuses the data; look for values beyond 1e15")
        self._prepare(start if program.integer is None else None, n)
        highs.run()
        outcome = highs.getModelStatus()
        status = _STATUSES.get(outcome, UNKNOWN)
        if outcome in (_MODEL.kUnboundedOrInfeasible, _MODEL.kInfeasible) and program.cost.any():
            # Presolve drops points that are not optimal, so it may call an unbounded program infeasible.
            status = self.solve(program._replace(cost=np.zeros(n))).status
            status = UNBOUNDED if status == OPTIMAL else status
        if status == UNKNOWN and start is not None and program.integer is None:
            return self.solve(program)
        if status == OPTIMAL:
            solution = highs.getSolution()
            x = np.clip(solution.col_value, program.lower[:n], program.upper[:n])
            if program.integer is not None:
                return self._solve_fixed(program, np.flatnonzero(program.integer), x)
            duals = np.array(solution.row_dual)
            sides = self._sides(program, x)
        return Vertex(status, x, duals, sides, f"HiGHS: {highs.modelStatusToString(outcome)}")

    def _solve_fixed(self, program: Instance, integers: np.ndarray, x: np.ndarray) -> Vertex:
        lower, upper = program.lower.copy(), program.upper.copy()
        lower[integers] = upper[integers] = np.round(x[integers]) + 0.0
        answer = self.solve(program._replace(lower=lower, upper=upper, integer=None))
        if answer.status != OPTIMAL:
            return answer._replace(status=UNKNOWN, message="HiGHS's integers do not survive rounding; tighten bounds")
        return answer

    def write(self, program: Instance, names: Sequence[str], file: str | Path) -> None:
        """Write an `.lp` or `.mps` file. `names` lists the variables and then the rows."""
        highs, n = self._instance(), len(program.cost)
        self._load(program)
        if program.hessian is not None:
            lower = program.hessian[0] >= program.hessian[1]
            order = np.argsort(program.hessian[1][lower], kind="stable")
            rows, columns, values = (part[lower][order] for part in program.hessian)
            starts = np.searchsorted(columns, np.arange(n + 1))
            highs.passHessian(n, len(values), int(highspy.HessianFormat.kTriangular), starts, rows, values)
        for index, name in enumerate(names):
            highs.passColName(index, name) if index < n else highs.passRowName(index - n, name)
        Path(file).touch()  # HiGHS does not say why it cannot open a file.
        if highs.writeModel(str(file)) == highspy.HighsStatus.kError:
            raise OSError(f"HiGHS could not write {file}")

    def _instance(self) -> Any:
        if not hasattr(self._local, "highs"):
            highs = highspy.Highs()
            for name, value in self._options.items():
                if highs.setOptionValue(name, value) == highspy.HighsStatus.kError:
                    raise ModelError(f"HiGHS has no option {name}={value!r}; check solver_options")
            self._local.highs = highs
        return self._local.highs

    def _load(self, program: Instance) -> bool:
        m, n = program.shape
        status = self._instance().passModel(
            *(n, m, len(program.entries), int(highspy.MatrixFormat.kRowwise), int(highspy.ObjSense.kMinimize), 0.0),
            *(program.cost, program.lower[:n], program.upper[:n], program.lower[n:], program.upper[n:]),
            *(np.searchsorted(program.rows, np.arange(m + 1)), program.columns, program.entries),
            np.zeros(n, np.int32) if program.integer is None else program.integer.astype(np.int32),
        )
        return status != highspy.HighsStatus.kError

    def _prepare(self, start: np.ndarray | None, n: int) -> None:
        highs = self._instance()
        if "time_limit" in self._options:  # HiGHS's clock runs on from one solve to the next.
            highs.setOptionValue("time_limit", highs.getRunTime() + float(self._options["time_limit"]))
        highs.setOptionValue(_PRICING, self._options.get(_PRICING, _CHOOSE if start is None else _DEVEX))
        if start is not None:
            basis, statuses = highspy.HighsBasis(), _SIDES[start].tolist()
            basis.col_status, basis.row_status, basis.alien = statuses[:n], statuses[n:], False
            highs.setBasis(basis)

    def _sides(self, program: Instance, x: np.ndarray) -> np.ndarray:
        """The final basis. HiGHS's own list of it takes longer to convert than a warm solve takes."""
        highs, (m, n) = self._instance(), program.shape
        values = np.concatenate([x, np.bincount(program.rows, program.entries * x[program.columns], m)])
        below, above = values - program.lower, program.upper - values
        sides = np.where(above < below, AT_UPPER, np.where(below < np.inf, AT_LOWER, FREE)).astype(np.int8)
        if highs.getNumNz() == 0:  # HiGHS solves these without a factorisation.
            sides[n:] = BASIC
            return sides
        status, basic = highs.getBasicVariables()
        if status == highspy.HighsStatus.kError:
            raise ModelError("HiGHS left no basis, which gradients need; keep its crossover on in solver_options")
        sides[np.where(basic >= 0, basic, n - 1 - basic)] = BASIC  # It lists row r as −1 − r.
        return sides
