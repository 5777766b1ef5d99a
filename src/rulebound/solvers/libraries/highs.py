"""HiGHS, for linear and mixed-integer programs of any size."""

import functools
import threading
from collections.abc import Mapping, Sequence
from concurrent import futures
from pathlib import Path
from typing import Any

import highspy
import numpy as np

from rulebound._runtime.threads import Spares, run_apart
from rulebound.errors import ModelError
from rulebound.programs.program import AT_LOWER, AT_UPPER, BASIC, FREE, Instance, Vertex
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN
from rulebound.solvers.libraries.whole_numbers import solve_whole

_DEFAULTS = {
    "output_flag": False,
    "mip_rel_gap": 1e-9,  # HiGHS's own default stops 0.01% short of the optimum.
    "mip_abs_gap": 1e-9,
    "mip_feasibility_tolerance": 1e-9,  # A big-M multiplies what is left of an integer that is nearly whole.
    "small_matrix_value": 1e-12,  # The least it allows; it drops smaller entries.
    "threads": 1,  # Samples are spread over the threads instead.
}
_MODEL = highspy.HighsModelStatus
_STATUSES = {_MODEL.kOptimal: OPTIMAL, _MODEL.kInfeasible: INFEASIBLE, _MODEL.kUnbounded: UNBOUNDED}
_LIMITS = (
    _MODEL.kTimeLimit,
    _MODEL.kIterationLimit,
    _MODEL.kSolutionLimit,
    _MODEL.kObjectiveBound,
    _MODEL.kObjectiveTarget,
)
_PROVED_GAP = 1e-6  # Relative. A search that the user's own `mip_rel_gap` ends with more has proved nothing.
_GRACE = 1.12  # Of its time limit: a `search` that takes longer is left behind.
_BRIEF_SIZE = 10_000  # A linear program with no more entries, rows and columns takes well under a second.
_REFUSED = "HiGHS refuses the data; look for values beyond 1e15"
_BASIS = highspy.HighsBasisStatus
_SIDES = np.array([_BASIS.kBasic, _BASIS.kLower, _BASIS.kZero, _BASIS.kLower, _BASIS.kUpper], object)  # By side.
_PRICING = "simplex_dual_edge_weight_strategy"
_CHOOSE, _DEVEX = -1, 1  # From a given basis, steepest edge spends longer on its first weights than on the solve.

_scheduler = threading.local()  # HiGHS keeps one for each calling thread, with the thread count of its first solve.


class Highs:
    """HiGHS with fixed options. Calls from several threads are safe, and no solve depends on an earlier one.

    Solves run on the library's own threads. So they never meet the scheduler of the user's own highspy, nor one whose
    threads a fork has left behind, and the caller is free to see Ctrl-C.
    """

    def __init__(self, options: Mapping[str, Any] | None = None) -> None:
        self._options = {**_DEFAULTS, **(options or {})}
        self._spares = Spares[Any]()
        self._spares.give_back(self._new_instance())

    def solve(self, program: Instance, start: np.ndarray | None = None) -> Vertex:
        """Solve from the basis `start`, the `sides` of a program of the same shape.

        An integer program is solved again with its integers fixed, which makes them exact and gives duals. At a limit
        that the options set, the best point so far is FEASIBLE; with none, the status is UNKNOWN.
        """
        if program.integer is None:
            return self._solve(program, start)
        return solve_whole(program, self._solve, self._unlimited.solve)

    def search(
        self, program: Instance, offset: float, start: np.ndarray | None, limits: Mapping[str, Any]
    ) -> tuple[int, np.ndarray, float]:
        """One run, from the point `start`, under further options: the status, the point, and the proved bound.

        Whole numbers are only nearly whole. `offset` is added to the cost, so that a relative gap means what it should.
        """
        highs = self._new_instance(limits)
        if not pass_model(highs, program):
            return UNKNOWN, np.zeros(len(program.cost)), -np.inf
        highs.changeObjectiveOffset(offset)
        if start is not None:
            solution = highspy.HighsSolution()
            solution.col_value = start
            highs.setSolution(solution)
        seen = [(UNKNOWN, np.zeros(len(program.cost)), -np.inf)]
        highs.cbMipImprovingSolution.subscribe(
            lambda event: seen.append((FEASIBLE, np.array(event.data_out.mip_solution), event.data_out.mip_dual_bound))
        )
        try:
            outcome = self._run(highs, program, _GRACE * limits.get("time_limit", np.inf))
        except futures.TimeoutError:  # HiGHS looks at its clock only now and then.
            return seen[-1]
        status, info = _status(highs, outcome, is_integer=program.integer is not None), highs.getInfo()
        x = np.array(highs.getSolution().col_value) if status <= FEASIBLE else np.zeros(len(program.cost))
        if program.integer is not None and (status <= FEASIBLE or outcome in _LIMITS):
            return status, x, info.mip_dual_bound
        return status, x, {OPTIMAL: info.objective_function_value, INFEASIBLE: np.inf}.get(status, -np.inf)

    def _solve(self, program: Instance, start: np.ndarray | None = None) -> Vertex:
        m, n = program.shape
        if np.any(program.lower > program.upper):
            return _without_point(INFEASIBLE, m, n)
        if n == 0:  # HiGHS calls such a model empty, whatever its rows say.
            tolerance = self._options.get("primal_feasibility_tolerance", 1e-7)
            feasible = np.all((program.lower <= tolerance) & (program.upper >= -tolerance))
            return _without_point(OPTIMAL if feasible else INFEASIBLE, m, n)
        # An instance's clock runs on from one linear solve to the next, so a time limit needs a new one.
        spares = Spares[Any]() if "time_limit" in self._options else self._spares
        with spares.borrow(self._new_instance) as (highs,):
            if not pass_model(highs, program):
                return _without_point(UNKNOWN, m, n, _REFUSED)
            self._start_from(highs, start, n)
            outcome = self._run(highs, program)
            answer = _read(highs, program, outcome)
        if outcome in (_MODEL.kUnboundedOrInfeasible, _MODEL.kInfeasible) and program.cost.any():
            # Presolve drops points that are not optimal, so it may call an unbounded program infeasible.
            status = self._solve(program._replace(cost=np.zeros(n))).status
            return answer._replace(status=UNBOUNDED if status in (OPTIMAL, FEASIBLE) else status)
        if answer.status == UNKNOWN and start is not None and outcome not in _LIMITS:
            return self._solve(program)
        return answer

    @functools.cached_property
    def _unlimited(self) -> "Highs":
        """A limit must not cost the point that was found within it."""
        return Highs(
            {name: value for name, value in self._options.items() if not name.endswith(("_limit", "_bound", "_nodes"))}
        )

    def write(self, program: Instance, names: Sequence[str], file: str | Path) -> None:
        """Write an `.lp` or `.mps` file. `names` lists the variables and then the rows."""
        highs, n = self._new_instance(), len(program.cost)
        if not pass_model(highs, program):
            raise ModelError(f"{file} was not written: {_REFUSED}")
        if program.hessian is not None:
            lower = program.hessian[0] >= program.hessian[1]
            order = np.argsort(program.hessian[1][lower], kind="stable")
            rows, columns, values = (part[lower][order] for part in program.hessian)
            starts = np.searchsorted(columns, np.arange(n + 1))
            highs.passHessian(n, len(values), int(highspy.HessianFormat.kTriangular), starts, rows, values)
        for index, name in enumerate(names):
            if index < n:
                highs.passColName(index, name)
            else:
                highs.passRowName(index - n, name)
        Path(file).touch()  # HiGHS does not say why it cannot open a file.
        if highs.writeModel(str(file)) == highspy.HighsStatus.kError:
            raise OSError(f"HiGHS could not write {file}")

    def _new_instance(self, further: Mapping[str, Any] | None = None) -> Any:
        highs = highspy.Highs()
        for name, value in {**self._options, **(further or {})}.items():
            try:
                is_taken = highs.setOptionValue(name, value) != highspy.HighsStatus.kError
            except TypeError:
                is_taken = False
            if not is_taken:
                raise ModelError(f"HiGHS has no option {name}={value!r}; check solver_options")
        return highs

    def _start_from(self, highs: Any, start: np.ndarray | None, n: int) -> None:
        highs.setOptionValue(_PRICING, self._options.get(_PRICING, _CHOOSE if start is None else _DEVEX))
        if start is not None:
            basis, statuses = highspy.HighsBasis(), _SIDES[start].tolist()
            basis.col_status, basis.row_status, basis.alien = statuses[:n], statuses[n:], False
            highs.setBasis(basis)

    def _run(self, highs: Any, program: Instance, seconds: float = np.inf) -> Any:
        """The model status after a solve. After `seconds` this raises, and leaves HiGHS to end by itself."""
        run = functools.partial(run_here, highs, self._options["threads"])

        def run_in_time() -> Any:
            helper = futures.ThreadPoolExecutor(1, "rulebound-highs")
            future = helper.submit(run)
            helper.shutdown(wait=False)
            return future.result(seconds)

        is_brief = program.integer is None and len(program.entries) + len(program.lower) <= _BRIEF_SIZE
        outcome = run_apart(run if seconds == np.inf else run_in_time, lambda: stop(highs), is_brief=is_brief)
        return _MODEL.kSolveError if outcome == highspy.HighsStatus.kError else highs.getModelStatus()


def run_here(highs: Any, threads: int) -> Any:
    """`highs.run()`, on one of the library's own threads, for an instance that is set to so many `threads`."""
    if getattr(_scheduler, "threads", threads) != threads:
        highspy.Highs.resetGlobalScheduler(True)  # Despite its name, only this thread's.
    _scheduler.threads = threads
    return highs.run()


def stop(highs: Any) -> None:
    """End its running solve and all later ones, from any thread."""
    highs.setOptionValue("time_limit", 0.0)  # HiGHS looks at it in more places than it calls back from.


def _without_point(status: int, m: int, n: int, message: str = "") -> Vertex:
    return Vertex(status, np.zeros(n), np.zeros(m), np.repeat(np.array([AT_LOWER, BASIC], np.int8), [n, m]), message)


def pass_model(highs: Any, program: Instance) -> bool:
    """Load all of `program` but its Hessian. Returns whether HiGHS took it."""
    m, n = program.shape
    status = highs.passModel(
        *(n, m, len(program.entries), int(highspy.MatrixFormat.kRowwise), int(highspy.ObjSense.kMinimize), 0.0),
        *(program.cost, program.lower[:n], program.upper[:n], program.lower[n:], program.upper[n:]),
        *(np.searchsorted(program.rows, np.arange(m + 1)), program.columns, program.entries),
        np.zeros(n, np.int32) if program.integer is None else program.integer.astype(np.int32),
    )
    return status != highspy.HighsStatus.kError


def _read(highs: Any, program: Instance, outcome: Any) -> Vertex:
    """The answer after a solve. That of an integer program has no duals and no basis."""
    (m, n), status = program.shape, _status(highs, outcome, is_integer=program.integer is not None)
    answer = _without_point(status, m, n, f"HiGHS: {highs.modelStatusToString(outcome)}")
    if status not in (OPTIMAL, FEASIBLE):
        return answer
    solution = highs.getSolution()
    x = np.clip(solution.col_value, program.lower[:n], program.upper[:n])
    if program.integer is not None:
        return answer._replace(x=x)
    return answer._replace(x=x, duals=np.array(solution.row_dual), sides=_sides(highs, program, x))


def _status(highs: Any, outcome: Any, *, is_integer: bool) -> int:
    if outcome in _LIMITS:
        info = highs.getInfo()
        has_point = info.primal_solution_status == highspy.kSolutionStatusFeasible
        return FEASIBLE if has_point and (is_integer or info.basis_validity) else UNKNOWN
    if outcome == _MODEL.kOptimal and is_integer:
        info = highs.getInfo()
        best = info.objective_function_value
        return FEASIBLE if best - info.mip_dual_bound > _PROVED_GAP * max(abs(best), 1.0) else OPTIMAL
    return _STATUSES.get(outcome, UNKNOWN)


def _sides(highs: Any, program: Instance, x: np.ndarray) -> np.ndarray:
    """The final basis. HiGHS's own list of it takes longer to convert than a warm solve takes."""
    n = len(x)
    values = program.levels(x)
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
