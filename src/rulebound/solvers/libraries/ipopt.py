"""Ipopt, through CasADi, for any `Nlp`. Its answers are local: so are its verdicts of infeasibility."""

import contextlib
import signal
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import casadi
import numpy as np

from rulebound.errors import ModelError
from rulebound.programs.program import Answer
from rulebound.programs.status import INFEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN
from rulebound.solvers.barrier.nlp import Nlp
from rulebound.solvers.libraries.certificates import descent_direction

_RELAXED = 1e-12  # Ipopt widens each bound by this share, so that an interior exists. It is well within the check.
_DEFAULTS = {
    "print_level": 0,
    "sb": "yes",  # No banner.
    "option_file_name": "",  # Otherwise a stray ipopt.opt in the working folder would change the answers.
    "tol": 1e-9,
    "constr_viol_tol": 1e-8,
    "compl_inf_tol": 1e-11,  # Ipopt scales `tol` by the multipliers, which leaves flat variables short of optimal.
    "acceptable_tol": 1e-7,
    "acceptable_constr_viol_tol": 1e-7,  # By default a point that breaks a row by 0.01 is "acceptable".
    "acceptable_compl_inf_tol": 1e-6,
    "bound_relax_factor": _RELAXED,
    "diverging_iterates_tol": 1e15,
    "max_iter": 1000,
}
_WARM = {"warm_start_init_point": "yes", "mu_init": 1e-4, "max_iter": 100}
_WARM |= {f"warm_start_{name}": 1e-4 for name in ("bound_push", "slack_bound_push", "mult_bound_push")}
_STATUSES = {"Solve_Succeeded": OPTIMAL, "Solved_To_Acceptable_Level": OPTIMAL, "Feasible_Point_Found": OPTIMAL}
_STATUSES |= {"Infeasible_Problem_Detected": INFEASIBLE, "Diverging_Iterates": UNBOUNDED}
_STILL_FEASIBLE = 1e-6  # Of the size of a point that has run off.
_LAST_BARRIER = 1e-12  # About the product of multiplier and gap with which Ipopt ends.

_lock = threading.Lock()  # A CasADi solver keeps one record of its last solve, and MUMPS is not re-entrant.


@contextlib.contextmanager
def _interruptible() -> Iterator[None]:
    """CasADi swallows what the handler of Ctrl-C raises, and then reports a failed solve. This raises it again."""
    handler, raised = signal.getsignal(signal.SIGINT), []
    if not callable(handler) or threading.current_thread() is not threading.main_thread():
        yield
        return

    def noting(*args: Any) -> None:
        try:
            handler(*args)
        except BaseException as error:
            raised.append(error)
            raise

    signal.signal(signal.SIGINT, noting)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if raised:
            raise raised[0] from None


class Ipopt:
    """No solve depends on an earlier one. It pickles, and builds its solvers again when they are first needed."""

    def __init__(self, nlp: Nlp, options: Mapping[str, Any] | None = None) -> None:
        (self._m, self._n), self._calls, self._options = nlp.shape, nlp.functions.values, dict(options or {})
        self._point_factors, self._output_factors = nlp.point_factors, nlp.output_factors[: 1 + self._m]
        self._lower, self._upper, n = nlp.lower, nlp.upper, self._n
        self._free = np.flatnonzero(nlp.lower[:n] < nlp.upper[:n])
        self._given = np.append(
            np.flatnonzero(nlp.lower[:n] == nlp.upper[:n]), n + self._m + np.arange(len(nlp.smooth.weights))
        )
        self._solvers: dict[str, Any] = {}
        if self._options:
            self._check_options()

    def solve(self, start: np.ndarray, warm: np.ndarray | None = None) -> tuple[Answer, np.ndarray]:
        """Solve from the point `start`, or first from `warm`. Also returns the `warm` `[2, n + m]` for the next."""
        n, free, lower, upper = self._n, self._free, self._lower.copy(), self._upper
        if np.sum(lower[n:] == 0) > len(free):  # Ipopt refuses more equalities than variables, even redundant ones.
            lower[n:] = np.minimum(lower[n:], -_RELAXED)
        data = {"p": start[self._given], "lbx": lower[free], "ubx": upper[free], "lbg": lower[n:], "ubg": upper[n:]}
        outcome = ""
        if warm is not None:
            guess = {"x0": warm[0, free], "lam_x0": warm[1, free], "lam_g0": warm[1, n:]}
            result, outcome = self._run("warm", data | guess)
        if _STATUSES.get(outcome) != OPTIMAL:
            result, outcome = self._run("cold", data | {"x0": start[free]})
        levels, multipliers = np.append(start[:n], result["g"]), np.append(np.zeros(n), result["lam_g"])
        levels[free], multipliers[free] = np.clip(result["x"], lower[free], upper[free]), result["lam_x"]
        # Ipopt reports no gaps, and those that follow from `levels` drown in round-off where a bound is active.
        gaps = np.minimum(levels - lower, upper - levels)
        with np.errstate(all="ignore"):
            size = np.abs(multipliers)
            stiffness = np.where(size > gaps, size**2 / _LAST_BARRIER, size / gaps)
        stiffness = np.where(self._lower == upper, np.inf, np.fmax(stiffness, 1e-30))
        status = _STATUSES.get(outcome, UNKNOWN)
        if status == UNBOUNDED and not gaps.min() >= -_STILL_FEASIBLE * np.abs(levels[:n]).max():
            status = UNKNOWN  # Iterates can also diverge while they look for a feasible point.
        answer = Answer(status, levels[:n], -multipliers[n:], stiffness, f"Ipopt: {outcome}")
        return answer, np.stack([levels, multipliers])

    def conflict(self, start: np.ndarray, hard: np.ndarray) -> np.ndarray:
        """`[n + m]`: the multipliers where the rows, apart from `hard` ones, are broken least, or zeros if none is.

        They are negative for lower bounds, and nonzero only for the bounds and rows that take part in the conflict.
        """
        (m, n), free, multipliers = (self._m, self._n), self._free, np.zeros(self._n + self._m)
        room = np.full(m, np.inf)
        room[hard] = 0
        data = {
            "x0": np.append(start[free], np.ones(2 * m)),
            "p": start[self._given],
            "lbx": np.append(self._lower[free], np.zeros(2 * m)),
            "ubx": np.concatenate([self._upper[free], room, room]),
        }
        result, outcome = self._run("elastic", data | {"lbg": self._lower[n:], "ubg": self._upper[n:]})
        if _STATUSES.get(outcome) == OPTIMAL and result["f"][0] > _DEFAULTS["constr_viol_tol"]:
            multipliers[free], multipliers[n:] = result["lam_x"][: len(free)], result["lam_g"]
        return multipliers

    def _run(self, kind: str, data: dict[str, np.ndarray]) -> tuple[dict[str, np.ndarray], str]:
        with _lock, _interruptible():
            if kind not in self._solvers:
                self._solvers[kind] = self._build(self._problem(kind == "elastic"), _WARM if kind == "warm" else {})
            result = self._solvers[kind](**data)
            outcome = self._solvers[kind].stats()["return_status"]
            return {name: value.full().ravel() for name, value in result.items()}, outcome

    def _problem(self, elastic: bool) -> dict[str, Any]:
        point = casadi.SX.sym("point", len(self._free) + len(self._given) + self._m)
        f, g = casadi.SX(0), casadi.SX.zeros(self._m)
        for function, gather, scatter in self._calls:
            outputs = function(point[gather.tolist()] * self._point_factors[gather]) * self._output_factors[scatter]
            f += outputs[0]
            g[(scatter[1:] - 1).tolist(), 0] = outputs[1:, 0]
        x, p = point[self._free.tolist(), 0], point[self._given.tolist(), 0]
        if not elastic:
            return {"x": x, "p": p, "f": f, "g": g}
        over, under = casadi.SX.sym("over", self._m), casadi.SX.sym("under", self._m)
        return {
            "x": casadi.vertcat(x, over, under),
            "p": p,
            "f": casadi.densify(casadi.sum1(over + under)),
            "g": g - over + under,
        }

    def _build(self, problem: dict[str, Any], extra: Mapping[str, Any]) -> Any:
        quiet = {"print_time": False, "show_eval_warnings": False, "error_on_fail": False, "calc_lam_p": False}
        options = {**quiet, "no_nlp_grad": True, "ipopt": {**_DEFAULTS, **extra, **self._options}}
        return casadi.nlpsol("window", "ipopt", problem, options)

    def _check_options(self) -> None:
        x = casadi.SX.sym("x")
        try:
            self._build({"x": x, "f": x * x}, {})
        except (RuntimeError, NotImplementedError):
            raise ModelError(f"Ipopt does not take all of the options {self._options}; check solver_options") from None

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_solvers": {}}


def linear_descent(nlp: Nlp, point: np.ndarray) -> np.ndarray:
    """`[n]`: a direction in which the cost falls for ever, among the variables that nothing curves in, or zeros."""
    instance = nlp.instance(point)
    if not (np.isfinite(instance.entries).all() and np.isfinite(instance.cost).all()):
        return np.zeros(nlp.shape[1])
    instance.lower[nlp.functions.hessian] = instance.upper[nlp.functions.hessian] = 0
    return descent_direction(instance)
