"""Random multistage programs as plain matrices: once in the modelling language, and once as an extensive form."""

import itertools

import cvxpy
import numpy as np

from rulebound import multistage as ms
from rulebound import norm


class RandomTree:
    """Each stage has `A·[incoming, outgoing, others] >= b`, and outcomes move `b`, one cost and one coefficient.

    `hard` leaves out the slack that makes every state feasible, and `free` the upper bounds on states. `whole` is the
    largest value of integer states, and `curved` the weight of a square in the cost, or if `conic` of a norm. Units
    differ by up to `spread` powers of ten.
    """

    def __init__(
        self, seed, sampler="joint", *, hard=False, free=False, whole=0, curved=0.0, conic=False, spread=0, stages=3
    ):
        generator = np.random.default_rng(seed)
        self.n = n = int(generator.integers(1, 4))
        self.rows, self.width = 3, 2 * n + 3
        self.whole, self.curved, self.slack_price = whole, curved, None if hard else 20.0
        self.discount = generator.choice([1.0, 0.9])
        self.initial = generator.integers(0, (whole or 3) + 1, n).astype(float)
        self.lower = np.append(np.zeros(n), np.zeros(3))
        self.upper = np.append(np.full(n, np.inf if free else whole or 5.0), np.full(3, 4.0))
        shape = stages, self.rows, self.width
        self.matrices = generator.normal(size=shape).round(1) * (generator.random(shape) < 0.7)
        self.costs = generator.normal(0.5, 1, (stages, self.width)).round(2)
        if free:  # A state that is cheap to buy now is worth nothing in the end, so only far cuts bound the cost.
            self.costs[-1, n : 2 * n] = 0
        self.outcomes = [
            generator.normal(size=(generator.integers(1, 4), self.rows + 2)).round(2) for _ in range(stages)
        ]
        self.outcomes = [vectors - np.append(np.full(self.rows, 1.5 * hard), [0, 0]) for vectors in self.outcomes]
        sizes = [1, *map(len, self.outcomes)]
        self.transitions = [
            generator.dirichlet(np.ones(after), 1 if sampler == "joint" else before)
            for before, after in itertools.pairwise(sizes)
        ]
        self.kind, self.conic = sampler, conic
        self.units = 10.0 ** generator.integers(-spread, spread + 1, self.width + self.rows + 1)
        self.units[:n] = self.units[n : 2 * n] = 1.0 if whole else self.units[:n]
        self.units[2 * n] = 1.0 if whole else self.units[2 * n]
        self.money = self.units[-1]

    def paths(self):
        """Every scenario `[N, T, W]`, and its chance."""
        runs = [((), 0, 1.0)]
        for vectors, matrix in zip(self.outcomes, self.transitions, strict=True):
            runs = [
                ((*run, vectors[k]), k, chance * matrix[node % len(matrix), k])
                for run, node, chance in runs
                for k in range(len(vectors))
            ]
        return np.array([run for run, _, _ in runs]), np.array([chance for _, _, chance in runs])

    def problem(self, **options):
        sampler = {
            "joint": lambda: ms.JointSampler(self.outcomes, [matrix[0] for matrix in self.transitions]),
            "markov": lambda: ms.MarkovSampler(self.outcomes, self.transitions),
            "paths": lambda: ms.TrajectorySampler(*self.paths()),
        }[self.kind]()
        stages = [self._stage(t) for t in range(len(self.costs))]
        return ms.Problem(stages, self.initial * self.units[: self.n], sampler, discount=self.discount, **options)

    def _stage(self, t):
        stage, n, units = ms.Stage(), self.n, self.units[: self.width]
        lower, upper = self.lower * units[n:], self.upper * units[n:]
        x, w = (
            stage.state("x", n, lower=lower[:n], upper=upper[:n], integer=bool(self.whole)),
            stage.uncertainty("w", 5),
        )
        others = stage.variable("u", 3, lower=lower[n:], upper=upper[n:], integer=[bool(self.whole), False, False])
        z = np.concatenate([x.incoming, x.outgoing, others]) * (1 / units)
        slack = stage.variable("slack", self.rows, lower=0, upper=None if self.slack_price else 0)
        sides = self.matrices[t] @ z + slack + np.eye(self.rows)[0] * (0.2 * w[3] * z[0])
        stage.add(sides * self.units[self.width : -1] >= w[:3] * self.units[self.width : -1])
        cost = self.costs[t] @ z + w[4] * z[-1] + (self.slack_price or 0) * slack.sum()
        stage.minimize(
            self.money * (cost + self.curved * (norm(z[n:] - z[:-n]) if self.conic else ((z[n:] - z[:-n]) ** 2).sum()))
        )
        return stage

    def optimum(self, first=0, state=None):
        """From stage `first` on, which must not depend on the past. It is infinite if infeasible or unbounded."""
        n, constraints, total = self.n, [], 0
        frontier = [(self.initial if state is None else state, 0, 1.0)]
        for t in range(first, len(self.costs)):
            following = []
            for incoming, node, chance in frontier:
                for k, w in enumerate(self.outcomes[t]):
                    share = chance * self.transitions[t][node % len(self.transitions[t]), k]
                    own = cvxpy.hstack([cvxpy.Variable(n + 1, integer=bool(self.whole)), cvxpy.Variable(2)])
                    z, slack = cvxpy.hstack([incoming, own]), cvxpy.Variable(self.rows, nonneg=True)
                    finite = np.isfinite(self.lower)
                    constraints += [own[finite] >= self.lower[finite], own[finite] <= self.upper[finite]]
                    constraints.append(self.matrices[t] @ z + slack + np.eye(self.rows)[0] * 0.2 * w[3] * z[0] >= w[:3])
                    constraints += [] if self.slack_price else [slack == 0]
                    cost = self.costs[t] @ z + w[4] * z[-1] + (self.slack_price or 0) * cvxpy.sum(slack)
                    cost += (
                        self.curved * (cvxpy.norm if self.conic else cvxpy.sum_squares)(z[n:] - z[:-n])
                        if self.curved
                        else 0
                    )
                    total += share * self.discount ** (t - first) * cost
                    following.append((own[:n], k, share))
            frontier = following
        options = {"solver": "CLARABEL"} if self.curved else {"solver": "HIGHS", "mip_rel_gap": 1e-9}
        return self.money * cvxpy.Problem(cvxpy.Minimize(total), constraints).solve(**options)
