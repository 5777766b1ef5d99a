"""Convex projections as plain arrays, each as a model and as its peers take it."""

from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

import rulebound as rb

_DENSE_PEERS = 1000  # With more variables, the dense solvers are far behind.


@dataclass
class Case:
    """`row_lower + P·p <= A·x <= row_upper + P·p`. The first variables are the outputs."""

    inputs: np.ndarray
    parameters: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    a: sparse.csr_array
    p: sparse.csr_array
    row_lower: np.ndarray
    row_upper: np.ndarray
    distance: np.ndarray | None = None

    @staticmethod
    def load(path):
        raw = dict(np.load(path))
        a, p = (
            sparse.csr_array(tuple(raw[f"{name}_{part}"] for part in ("data", "indices", "indptr")), shape, dtype=float)
            for name, shape in (
                ("a", (len(raw["row_lower"]), len(raw["lower"]))),
                ("p", (len(raw["row_lower"]), raw["parameters"].shape[1])),
            )
        )
        return Case(a=a, p=p, **{name: raw[name] for name in Case.__annotations__ if name in raw})

    def batch(self, count):
        """So many samples, no two alike: the case's own, with noise on the predictions."""
        own = np.arange(count) % len(self.inputs)
        noise = np.random.default_rng(0).normal(size=(count, self.inputs.shape[1])) * self.inputs.std(0).mean() / 3
        noise[: len(self.inputs)] = 0.0
        return replace(self, inputs=self.inputs[own] + noise, parameters=self.parameters[own])

    def keywords(self, samples=slice(None)):
        return {"p": self.parameters[samples]} if self.p.shape[1] else {}

    def rows(self, levels):
        """The comparisons of `levels(rows)`, which is A·x − P·p."""
        equal = self.row_lower == self.row_upper
        below, above = (np.flatnonzero(~equal & np.isfinite(side)) for side in (self.row_lower, self.row_upper))
        equal = np.flatnonzero(equal)
        return [
            *([levels(equal) == self.row_lower[equal]] if len(equal) else []),
            *([levels(below) >= self.row_lower[below]] if len(below) else []),
            *([levels(above) <= self.row_upper[above]] if len(above) else []),
        ]

    def model(self):
        n, size = self.inputs.shape[1], len(self.lower)
        model = rb.DisjunctiveModel(n)
        model.set_bounds(self.lower[:n], self.upper[:n])
        parts = [(self.a[:, :n], model.outputs)]
        if size > n:
            parts.append((self.a[:, n:], model.variable("v", size - n, lower=self.lower[n:], upper=self.upper[n:])))
        if self.p.shape[1]:
            parts.append((-self.p, model.parameter("p", self.p.shape[1])))
        for rows in self.rows(lambda own: sum(matrix[own] @ symbols for matrix, symbols in parts)):
            model.add(rows)
        return model

    def cvxpy_layer(self):
        """It takes the predictions, and then any parameters."""
        import cvxpy as cp
        from cvxpylayers.torch import CvxpyLayer

        n = self.inputs.shape[1]
        x, given = cp.Variable(len(self.lower)), [cp.Parameter(size) for size in (n, self.p.shape[1]) if size]
        rows = self.rows(lambda own: self.a[own] @ x - (self.p[own] @ given[1] if given[1:] else 0))
        below, above = (np.flatnonzero(np.isfinite(side)) for side in (self.lower, self.upper))
        rows += [x[below] >= self.lower[below]] if len(below) else []
        rows += [x[above] <= self.upper[above]] if len(above) else []
        cost = 0.5 * cp.sum_squares(x[:n]) - given[0] @ x[:n]
        return CvxpyLayer(cp.Problem(cp.Minimize(cost), rows), given, [x], solver="MOREAU")

    def peers(self):
        """By name, solvers that are set up once, as functions from a sample's number to its outputs."""
        is_small, is_full = len(self.lower) <= _DENSE_PEERS, 10 * self.a.nnz > np.prod(self.a.shape)
        peers = {"PIQP": self._piqp(is_small and is_full)}
        if is_small and (is_full or len(self.lower) == self.inputs.shape[1]):
            peers |= {"DAQP": self._daqp(is_warm=False), "DAQP, warm": self._daqp(is_warm=True)}
        return peers

    def _data(self):
        n, size = self.inputs.shape[1], len(self.lower)
        costs, shifts = np.pad(-self.inputs, ((0, 0), (0, size - n))), self.parameters @ self.p.T
        return n, sparse.diags((np.arange(size) < n) * 1.0), costs, shifts, self.row_lower == self.row_upper

    def _piqp(self, is_dense):
        import piqp

        n, hessian, costs, shifts, equal = self._data()
        form = (lambda matrix: matrix.toarray(order="F")) if is_dense else sparse.csc_matrix
        lower, upper = self.row_lower + shifts, self.row_upper + shifts
        sides = [{"b": low[equal], "h_l": low[~equal], "h_u": up[~equal]} for low, up in zip(lower, upper, strict=True)]
        solver = piqp.DenseSolver() if is_dense else piqp.SparseSolver()
        matrices = {"P": form(hessian), "A": form(self.a[equal]), "G": form(self.a[~equal])}
        solver.setup(c=costs[0], x_l=self.lower, x_u=self.upper, **matrices, **sides[0])

        def solve(b):
            solver.update(c=costs[b], **(sides[b] if self.p.shape[1] else {}))
            solver.solve()
            return solver.result.x[:n]

        return solve

    def _daqp(self, is_warm):
        import daqp

        n, hessian, costs, shifts, equal = self._data()
        lower, upper = (
            np.clip(np.hstack([np.tile(own, (len(costs), 1)), rows + shifts]), -1e30, 1e30)
            for own, rows in ((self.lower, self.row_lower), (self.upper, self.row_upper))
        )
        sense, solver = np.append(np.zeros(len(self.lower)), 5 * equal).astype(np.int32), daqp.Model()
        solver.setup(hessian.toarray(), costs[0].copy(), self.a.toarray(), upper[0].copy(), lower[0].copy(), sense)

        def solve(b):
            solver.update(f=costs[b], bupper=upper[b], blower=lower[b], **({} if is_warm else {"sense": sense.copy()}))
            return solver.solve()[0][:n]

        return solve
