"""What every solver offers: solve a batch, give duals, and pull a gradient back."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rulebound.programs.program import Instance, Program
from rulebound.programs.scaling import Scaling
from rulebound.solvers.task import Task

DOUBTFUL = -1  # In place of a status: there is a point, but its duals do not show that it is the best.
_STILL = 1e-6  # In a solver's units: the most that an answer's error may add to the objective's slope in a cost.

# Arrays with one row for each sample, so that they can be stored.
WarmStart = dict[str, np.ndarray]


class Solution(NamedTuple):
    """A batch's answers. A sample with no point holds finite numbers of no meaning."""

    status: np.ndarray  # [B]
    x: np.ndarray  # [B, n]
    duals: np.ndarray  # [B, m], the derivatives of the optimum in the rows' bounds.
    stiffness: np.ndarray  # [B, n + m], multiplier over slack: in a vertex, infinite off the basis and zero in it.
    outputs: np.ndarray  # [B, outputs], as `Task.read` gives them.
    jacobian: np.ndarray | None  # [B, inputs, outputs], in the leading parameters; NaN for a sample that has none.
    messages: dict[int, str]  # A library's own words about a sample.
    start: WarmStart | None = None  # For the same samples' next solve.
    rescaled: Mapping[int, "Solver"] = {}  # The solvers of samples that were answered in units of their own.

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        """Those that every solver fills in."""
        return self.status, self.x, self.duals, self.stiffness, self.outputs

    def in_units(self, scaling: Scaling) -> "Solution":
        """The answers of a scaled program, as those of the program itself."""
        (units, objective), n = scaling, self.x.shape[1]
        prices, stiffness = objective / units, self.stiffness
        if stiffness.dtype == float:
            stiffness = stiffness * (prices / units)
        return Solution(self.status, self.x * units[:n], self.duals * prices[n:], stiffness, *self[4:])

    def take(self, samples: np.ndarray | list[int]) -> "Solution":
        messages = {k: self.messages[b] for k, b in enumerate(samples) if b in self.messages} if self.messages else {}
        status, x, duals, stiffness, outputs = (field[samples] for field in self.arrays)
        rescaled = {k: self.rescaled[b] for k, b in enumerate(samples) if b in self.rescaled} if self.rescaled else {}
        return Solution(status, x, duals, stiffness, outputs, None, messages, None, rescaled)


class Adjoint(NamedTuple):
    """The gradient of a function of the solutions, in the program's data."""

    bounds: np.ndarray  # [B, n + m], in a shift of both bounds of each variable and row.
    cost: np.ndarray  # [B, n]
    is_rough: np.ndarray | None = None  # [B], where the linear system's regularisation has not been refined away.


class Solver(ABC):
    """One way to solve a `Task`, in its units. No sample's result may depend on the others, or on earlier calls.

    To add one, write a subclass and list it in `choose.SOLVERS`.
    """

    name: ClassVar[str]
    is_library: ClassVar[bool] = False
    gives_verdicts: ClassVar[bool] = True  # Whether it can say INFEASIBLE or UNBOUNDED.
    cone_kinds: ClassVar[tuple[str, ...]] = ()  # Those that it takes among a program's `cones`.
    seconds: float  # A rough time for one solve, from the program's size alone.

    def __init__(self, task: Task, options: Mapping[str, Any]) -> None:
        self.task = task

    @staticmethod
    @abstractmethod
    def takes(program: Program) -> bool: ...

    @staticmethod
    def is_slow_on(program: Program) -> bool:
        """Whether a sample that the first solver leaves open should meet all others before this one."""
        return False

    @abstractmethod
    def solve(self, theta: np.ndarray, start: WarmStart | None = None, inputs: int = 0) -> Solution:
        """Solve at each row of `theta` `[B, p]`. `start` may be overwritten.

        A solver may return the Jacobian of its outputs in the first `inputs` parameters, where that is cheap. It calls
        a point OPTIMAL only if its duals show that, and else DOUBTFUL; FEASIBLE means that a limit was reached.
        """

    def pull_back(self, theta: np.ndarray, solution: Solution, cotangent: np.ndarray) -> Adjoint:
        """The gradient of `cotangent · x`, for samples that have points. Another solver may have found them."""
        from rulebound.solvers.sensitivity import pull_back

        return Adjoint(*pull_back(self.task, theta, solution.x, solution.duals, solution.stiffness, cotangent))

    def pull_back_duals(self, theta: np.ndarray, solution: Solution, weights: np.ndarray) -> Adjoint:
        """The gradient of `weights · duals`, for samples that have points. It is NaN where there is none."""
        from rulebound.solvers.pivoting import solve_adjoint_of_duals

        bounds, cost = np.full(solution.stiffness.shape, np.nan), np.full(solution.x.shape, np.nan)
        for b, (x, duals, stiffness) in enumerate(zip(solution.x, solution.duals, solution.stiffness, strict=True)):
            if found := solve_adjoint_of_duals(*self._without_barrier(theta[b], x, duals, stiffness), weights[b]):
                bounds[b], cost[b] = found
        return Adjoint(bounds, cost)

    def refine(self, adjoint: Adjoint, theta: np.ndarray, *arrays: np.ndarray, is_objective: bool = False) -> None:
        """Solve again for the samples of `adjoint` that need it, from the points, duals, stiffness and cotangents.

        With `is_objective`, the cotangents are the slopes of what is minimised, in the program's own units.
        """
        (x, duals, stiffness, cotangent), task = arrays, self.task
        if (is_rough := adjoint.is_rough) is None:
            return
        is_suspect = is_rough
        if is_objective:
            against_duals = -adjoint.bounds[:, x.shape[1] :] * np.sign(duals)  # Rows that depend on one another may be.
            errors = np.maximum(np.abs(adjoint.cost).max(axis=1), against_duals.max(axis=1, initial=0.0))
            is_suspect = is_rough | (errors > _STILL * task.scaling.objective)
        elif task.program.hessian_varies:
            is_suspect = is_rough | task.may_meet_noise(theta, -adjoint.cost, cotangent)
        if not np.count_nonzero(is_suspect):
            return
        from rulebound.programs.low_rank import with_exact_rank
        from rulebound.solvers.pivoting import solve_adjoint, solve_adjoint_of_objective

        for b in np.flatnonzero(is_suspect):
            instance, firm = self._without_barrier(theta[b], x[b], duals[b], stiffness[b])
            if is_objective:
                found = solve_adjoint_of_objective(instance, x[b], duals[b], firm, cotangent[b])
            else:
                exact = with_exact_rank(instance) if task.is_rounded(theta[b : b + 1])[0] else instance
                if exact is not instance:
                    firm[firm < 1] = 0.0  # The noise has pushed the answer near these limits, but they do not hold it.
                elif not is_rough[b]:
                    continue
                found = solve_adjoint(exact, firm, cotangent[b])
            if found:
                adjoint.bounds[b], adjoint.cost[b] = found
            else:
                warnings.warn("a gradient may be inexact: its linear system is singular", RuntimeWarning, stacklevel=2)

    def _without_barrier(
        self, theta: np.ndarray, x: np.ndarray, duals: np.ndarray, stiffness: np.ndarray
    ) -> tuple[Instance, np.ndarray]:
        """One answer's instance and stiffness, to which the limits that it is clear of add no curvature."""
        from rulebound.solvers.pivoting import without_barrier

        instance = self.task.instance(theta, x, duals)
        firm = without_barrier(instance, x, stiffness)
        is_idle = (firm[len(x) :] == 0) & (duals != 0)
        if self.task.program.smooth is not None and is_idle.any():
            instance = self.task.instance(theta, x, np.where(is_idle, 0.0, duals))
        return instance, firm

    def fingerprint(self) -> str:
        """Equal for two solvers, in any process, only if the warm starts of one are safe in the other."""
        return f"{self.name} {self.task.program.shape}"
