"""What the multistage benchmarks compare against: HiGHS and cvxpylayers on the very programs that a rollout met."""

import os

import highspy
import numpy as np
import torch
from common import best_time
from scipy import sparse

from rulebound import multistage as ms
from rulebound.multistage.backends.linear_window import LinearWindow
from rulebound.multistage.backends.window import Inputs


def use_one_core():
    """Moreau has a thread pool of its own, which only the processor affinity holds back."""
    torch.set_num_threads(1)
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})


def training_pass(problem, policy, scenarios, window=1):
    ms.rollout(problem, policy, scenarios, window).objective.mean().backward()


class Peers:
    """A problem that repeats one stage, in windows that divide its horizon. Peers get the stage as written."""

    def __init__(self, problem, policy, scenarios, window=1):
        path = ms.rollout(problem, policy, scenarios, window)
        linear = LinearWindow(problem.backend(0, window).window, reduce=False)
        states, targets = path.states.detach().numpy(), path.targets.detach().numpy()
        steps = [
            Inputs(states[:, t], targets[:, t : t + window], scenarios[:, t : t + window])
            for t in range(0, problem.horizon, window)
        ]
        self.theta = np.stack([linear.parameters(inputs) for inputs in steps], axis=1)
        self.optima = (path.cost + path.penalty).detach().view(len(scenarios), -1, window).sum(2).numpy()
        self.family, self.outgoing, self.window = linear.family, linear.outgoing[-1], window
        self.program = self.family.at(self.theta[0, 0])

    def highs_solves(self, paths):
        """For each window of the first paths, a function that updates one HiGHS model and solves it warm."""
        program, family, n, highs = self.program, self.family, len(self.program.cost), highspy.Highs()
        highs.setOptionValue("output_flag", False)
        highs.addCols(n, program.cost, program.lower[:n], program.upper[:n], 0, [], [], [])
        starts = np.searchsorted(program.rows, np.arange(program.shape[0]))
        matrix = len(program.entries), starts, program.columns, program.entries
        highs.addRows(len(starts), program.lower[n:], program.upper[n:], *matrix)
        moved, priced, varied = (np.unique(part.index) for part in (family.shift, family.cost, family.entries))
        columns, rows = moved[moved < n], moved[moved >= n]

        def prepared(at):
            of_columns = len(columns), columns.astype(np.int32), at.lower[columns], at.upper[columns]
            of_rows = len(rows), (rows - n).astype(np.int32), at.lower[rows], at.upper[rows]
            costs = len(priced), priced.astype(np.int32), at.cost[priced]
            entries = [(int(at.rows[e]), int(at.columns[e]), float(at.entries[e])) for e in varied]

            def solve():
                highs.changeColsBounds(*of_columns)
                highs.changeRowsBounds(*of_rows)
                if len(priced):
                    highs.changeColsCost(*costs)
                for entry in entries:
                    highs.changeCoeff(*entry)
                highs.run()
                return highs

            return solve

        return [prepared(family.at(theta)) for path in self.theta[:paths] for theta in path]

    def highs(self, paths=10):
        """Seconds a stage, forward alone and without reading the solution."""
        solves = self.highs_solves(paths)
        optima = [solve().getObjectiveValue() for solve in solves]
        np.testing.assert_allclose(optima, self.optima[:paths].ravel(), rtol=1e-5, atol=1e-5)
        return best_time(lambda: [solve() for solve in solves], 0.2) / len(solves) / self.window

    def cvxpylayers(self):
        """Seconds a stage, forward and backward with Moreau, over one window of the batch. Only equalities move."""
        import cvxpy as cp
        from cvxpylayers.torch import CvxpyLayer

        program, shift = self.family.at(np.zeros(self.theta.shape[2])), self.family.shift
        x, theta = cp.Variable(len(program.cost)), cp.Parameter(self.theta.shape[2])
        matrix = sparse.csr_array((program.entries, (program.rows, program.columns)), program.shape)
        rows = sparse.vstack([sparse.eye_array(x.size), matrix]).tocsr()
        moved = sparse.csr_array((shift.slope, (shift.index, shift.parameter)), (len(shift.base), theta.size))
        equal = program.lower == program.upper
        below, above = (np.isfinite(bound) & ~equal for bound in (program.lower, program.upper))
        constraints = [
            rows[equal] @ x == program.lower[equal] + moved[equal] @ theta,
            rows[below] @ x >= program.lower[below],
            rows[above] @ x <= program.upper[above],
        ]
        objective = program.cost @ x
        if program.hessian is not None:
            objective += program.hessian[2] / 2 @ cp.square(x[program.hessian[0]])
        layer = CvxpyLayer(cp.Problem(cp.Minimize(objective), constraints), [theta], [x], solver="MOREAU")
        given = torch.tensor(self.theta[:, self.theta.shape[1] // 3], requires_grad=True)

        def run():
            (solution,) = layer(given)
            ((solution @ torch.tensor(program.cost)).sum() + solution[:, self.outgoing].sum()).backward()

        return best_time(run, 0.2) / len(given) / self.window
