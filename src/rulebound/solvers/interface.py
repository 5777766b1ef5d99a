"""What every solver offers: solve a batch, give duals, and pull a gradient back."""

import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np

from rulebound.programs.affine import Affine
from rulebound.programs.program import Program
from rulebound.programs.scaling import Scaling
from rulebound.solvers.task import Task

DOUBTFUL = -1  # In place of a status: there is a point, but its duals do not show that it is the best.
_STILL = 1e-6  # In a solver's units: the most that an answer's error may add to the objective's slope in a cost.
_NEARLY_FLAT = 200  # Times the rounding. A response that meets more curvature has little in it that rounding made.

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


class Refinement(NamedTuple):
    """What the caller knows about a backward pass, for `Solver.refine`."""

    is_objective: bool = False  # The cotangents are the slopes of the objective in the program's own units.
    rounding: float = 0.0  # The share by which matrices in θ may be off.
    with_ties: Callable[[np.ndarray], np.ndarray] = np.asarray  # θ without the curvature that is due to that.


NOTHING_KNOWN = Refinement()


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
        from rulebound.solvers.pivoting import solve_adjoint_of_duals, without_barrier

        bounds, cost = np.full(solution.stiffness.shape, np.nan), np.full(solution.x.shape, np.nan)
        for b, (x, duals, stiffness) in enumerate(zip(solution.x, solution.duals, solution.stiffness, strict=True)):
            instance = self.task.instance(theta[b], x, duals)
            if found := solve_adjoint_of_duals(instance, without_barrier(instance, x, stiffness), weights[b]):
                bounds[b], cost[b] = found
        return Adjoint(bounds, cost)

    def refine(self, adjoint: Adjoint, theta: np.ndarray, *arrays: np.ndarray, known: Refinement) -> None:
        """Solve again for the rough samples of `adjoint`, from the points, duals, stiffness and cotangents."""
        x, duals, stiffness, cotangent = arrays
        if (is_rough := adjoint.is_rough) is None:
            return
        if known.is_objective:
            is_rough = is_rough | (np.abs(adjoint.cost).max(axis=1) > _STILL * self.task.scaling.objective)
        elif known.rounding:
            is_suspect = is_rough | self._is_flat(theta, -adjoint.cost, cotangent, _NEARLY_FLAT * known.rounding)
            if np.count_nonzero(is_suspect):
                given, theta = theta, theta.copy()
                theta[is_suspect] = known.with_ties(given[is_suspect])
                is_rough = is_rough | (theta != given).any(axis=1)
        if not np.count_nonzero(is_rough):
            return
        from rulebound.solvers.pivoting import solve_adjoint, without_barrier

        for b in np.flatnonzero(is_rough):
            instance = self.task.instance(theta[b], x[b], duals[b])
            firm = without_barrier(instance, x[b], stiffness[b])
            if found := solve_adjoint(instance, firm, cotangent[b], is_objective=known.is_objective):
                adjoint.bounds[b], adjoint.cost[b] = found
            else:
                warnings.warn("a gradient may be inexact: its linear system is singular", RuntimeWarning, stacklevel=2)

    def _is_flat(self, theta: np.ndarray, response: np.ndarray, cotangent: np.ndarray, share: float) -> np.ndarray:
        """`[B]`: whether the curvature along a response is below that `share` of what the Hessian's diagonal gives."""
        work = (response * cotangent).sum(axis=1)
        return work < share * (self._diagonal.at(theta) * response**2).sum(axis=1)

    @functools.cached_property
    def _diagonal(self) -> Affine:
        program = self.task.program
        assert program.hessian is not None
        rows, columns, entries = program.hessian
        return entries.scatter(np.where(rows == columns, rows, -1), program.shape[1])

    def fingerprint(self) -> str:
        """Equal for two solvers, in any process, only if the warm starts of one are safe in the other."""
        return f"{self.name} {self.task.program.shape}"
