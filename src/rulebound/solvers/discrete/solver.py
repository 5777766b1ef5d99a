"""The one entry to this package: a table and its rules, and the solvers that suit them."""

import functools

import numpy as np

from rulebound.programs.table import Table
from rulebound.programs.tree import Node
from rulebound.solvers.discrete.budget import Budget, Limits
from rulebound.solvers.discrete.decomposition import decompose
from rulebound.solvers.discrete.encoding import Encoding, Variables
from rulebound.solvers.discrete.lagrangian import BlockSolver
from rulebound.solvers.discrete.polish import Polisher
from rulebound.solvers.discrete.problem import Outcome, Samples
from rulebound.solvers.discrete.rule_rows import Unsuitable
from rulebound.solvers.discrete.whole import WholeSolver

_LONG = 4  # Measured variables in the average block.


class DiscreteSolver:
    """Raises `Unsuitable` if a rule needs a bound that a variable lacks. Threads may share one.

    A linear problem is solved exactly. One with squares gets a point and a bound if it falls into blocks, and else only
    a point.
    """

    def __init__(self, table: Table, rules: Node, variables: Variables, *, is_l1: bool, rounding: float) -> None:
        self.encoding = Encoding(table, rules, variables, is_l1=is_l1, rounding=rounding)
        self.problem = problem = self.encoding.problem
        self.is_linear, self.blocks, self.has_long_blocks = problem.is_linear, None, False
        self.num_linking = problem.on_variables.shape[0]
        is_endless = np.isinf(problem.cell_high - problem.cell_low)
        is_split = problem.is_linked & (np.diff(problem.first_cell) > 1)
        self._has_linear_form = not (is_endless & is_split[problem.owner]).any()
        may_be_unbounded = (is_endless & (problem.has_slope & ~problem.is_linked)[problem.owner]).any()
        if may_be_unbounded or (self.is_linear and not self._has_linear_form):
            raise Unsuitable
        self.is_quick = self.is_linear and self._whole.is_quick
        is_smooth = not (self.is_linear or (problem.integer & problem.is_linked).any())
        if is_smooth and (parts := decompose(problem)) is not None:
            self.blocks = BlockSolver(problem, parts, self._polisher)
            self.has_long_blocks = int(np.count_nonzero(problem.weight)) >= _LONG * len(parts.diagram_of)
            self.num_linking = len(parts.linking)

    def prepare(self, samples: Samples) -> None:
        """Load the kernels and workspaces, by solves of a batch of one that are given no time."""
        limits = Limits(seconds=0.0)
        if self.is_quick:
            self.solve_quickly(samples, limits)
        if self.blocks is not None:
            self.blocks.solve(samples.at(0), Budget(limits), 0.0)
        else:
            self.solve_linear(samples.at(0), Budget(limits))

    def solve_quickly(self, samples: Samples, limits: Limits) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """If `is_quick`: a batch's optimal points and cells, and which samples have them after little work."""
        linear = self._whole.form.load(samples)
        z, is_solved = self._whole.solve_quickly(linear, limits)
        return *self._whole.form.read(z, linear), is_solved & (samples.lower <= samples.upper).all(axis=1)

    def solve_linear(self, sample: Samples, budget: Budget) -> Outcome:
        """Solve the `LinearForm`. If that is not exact, its point is polished, and only an infinite bound is kept."""
        if (sample.lower > sample.upper).any():
            return Outcome(bound=np.inf)
        if not self._has_linear_form:
            return Outcome()
        linear = self._whole.form.load(Samples(*(field[None] for field in sample)))
        found = self._whole.solve(linear, budget)
        if found.x is None:
            return found if self.is_linear or found.bound == np.inf else Outcome()
        x, cell = self._whole.form.read(found.x, linear.at(0))
        if self.is_linear:
            return found._replace(x=x, cell=cell)
        rough = Outcome(x, cell, float(self.problem.costs(x, sample).sum()))
        return rough.merged(self._polisher.solve(sample, cell, x, np.inf, budget))

    @functools.cached_property
    def _whole(self) -> WholeSolver:
        return WholeSolver(self.problem)

    @functools.cached_property
    def _polisher(self) -> Polisher:
        return Polisher(self.problem)
