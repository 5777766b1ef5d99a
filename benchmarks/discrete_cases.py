"""Discrete projections as plain arrays: the field cases and generated kinds, each as a model and as HiGHS's MILP."""

import json
import time
from dataclasses import dataclass, field
from pathlib import Path

import highspy
import numpy as np
from scipy import sparse

import rulebound as rb


@dataclass
class Case:
    """`row_lower + P·p <= A·x <= row_upper + P·p`. The first variables are the outputs, and whole ones come next."""

    inputs: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    integer: np.ndarray
    a: sparse.csr_array
    row_lower: np.ndarray
    row_upper: np.ndarray
    rules: list = field(default_factory=list)  # Of disjuncts, of rows `[indices, coefficients, b]`.
    p: sparse.csr_array | None = None
    parameters: np.ndarray | None = None
    distance: np.ndarray | None = None
    norm: str = "l2"

    def keywords(self, samples):
        return ({} if self.norm == "l2" else {"norm": self.norm}) | (
            {} if self.p is None else {"p": self.parameters[samples]}
        )

    def model(self):
        n, size = self.inputs.shape[1], len(self.lower)
        is_whole = np.isin(np.arange(size), self.integer)
        model = rb.DisjunctiveModel(n, integer=np.flatnonzero(is_whole[:n]).tolist())
        model.set_bounds(self.lower[:n], self.upper[:n])
        x, cut = list(model.outputs), n + is_whole[n:].sum()
        for name, own in (("u", slice(n, cut)), ("v", slice(cut, size))):
            if count := own.stop - own.start:
                x += [
                    *model.variable(name, int(count), lower=self.lower[own], upper=self.upper[own], integer=name == "u")
                ]
        p = [] if self.p is None else list(model.parameter("p", self.p.shape[1]))

        def total(symbols, indices, weights):
            return sum(float(weight) * symbols[j] for j, weight in zip(indices, weights, strict=True))

        def row_of(matrix, r):
            return (part[matrix.indptr[r] : matrix.indptr[r + 1]] for part in (matrix.indices, matrix.data))

        for r, (low, high) in enumerate(zip(self.row_lower, self.row_upper, strict=True)):
            left = total(x, *row_of(self.a, r)) - (total(p, *row_of(self.p, r)) if p else 0)
            model.add(
                left == low if low == high else [left >= low] * int(low > -np.inf) + [left <= high] * int(high < np.inf)
            )
        for rule in self.rules:
            model.add(rb.any_of(*[rb.all_of(*[total(x, *row[:2]) <= row[2] for row in rows]) for rows in rule]))
        return model


def load(path: Path) -> Case:
    raw = dict(np.load(path))
    a, p = (
        sparse.csr_array(
            tuple(raw[f"{name}_{part}"] for part in ("data", "indices", "indptr")),
            (len(raw["row_lower"]), width),
            dtype=float,
        )
        for name, width in (("a", len(raw["lower"])), ("p", raw["parameters"].shape[1]))
    )
    plain = {name: raw[name] for name in ("inputs", "lower", "upper", "integer", "row_lower", "row_upper", "distance")}
    return Case(
        **plain, a=a, rules=json.loads(str(raw["rules"])), p=p if p.shape[1] else None, parameters=raw["parameters"]
    )


def binary_case(inputs, rows, low, high):
    n, a = inputs.shape[1], sparse.csr_array(rows, dtype=float)
    low, high = (np.broadcast_to(side, a.shape[0]).astype(float) for side in (low, high))
    return Case(inputs, np.zeros(n), np.ones(n), np.arange(n), a, low, high)


def colouring(rng, nodes, colours, degree, count):
    """Each node gets one colour, and neighbours differ."""
    hidden, pairs = (
        rng.integers(colours, size=nodes),
        np.argwhere(np.triu(rng.random((nodes, nodes)) < degree / nodes, 1)),
    )
    pairs = pairs[hidden[pairs[:, 0]] != hidden[pairs[:, 1]]]
    edges = sparse.csr_array((np.ones(pairs.size), pairs.ravel(), 2 * np.arange(len(pairs) + 1)), (len(pairs), nodes))
    rows = sparse.vstack(
        [sparse.kron(sparse.eye(nodes), np.ones((1, colours))), sparse.kron(edges, sparse.eye(colours))]
    )
    low = np.r_[np.ones(nodes), np.full(len(pairs) * colours, -np.inf)]
    return binary_case(rng.dirichlet(np.ones(colours), (count, nodes)).reshape(count, -1), rows, low, 1)


def facility_location(rng, sites, customers, count):
    """Each customer is served by one open site, within its capacity. The last outputs say which sites are open."""
    demand, each = rng.integers(5, 36, customers), sparse.eye(sites)
    served = sparse.kron(sparse.eye(customers), np.ones((1, sites)))
    needs_open = [sparse.eye(sites * customers), -sparse.kron(np.ones((customers, 1)), each)]
    capacity = [sparse.kron(demand[None], each), -np.ceil(3 * demand.sum() / sites) * each]
    rows = sparse.block_array([[served, None], needs_open, capacity])
    places = rng.random((2, count, customers + sites, 1))
    distances = np.hypot(*(places[:, :, :customers] - places[:, :, customers:].swapaxes(2, 3)))
    inputs = np.hstack([0.5 - distances.reshape(count, -1), -rng.uniform(0.2, 1, (count, sites))])
    sides = np.r_[np.ones(customers), np.zeros(rows.shape[0] - customers)]
    return binary_case(inputs, rows, np.where(sides, 1, -np.inf), sides)


def job_shop(rng, jobs, machines, count):
    """Start times: a job's steps keep their order, and a machine does one at a time. The distance is L1."""
    n, length = jobs * machines, rng.integers(1, 10, jobs * machines).astype(float)
    machine = np.concatenate([rng.permutation(machines) for _ in range(jobs)])
    earlier = np.flatnonzero(np.arange(n) % machines < machines - 1)
    a = sparse.csr_array(sparse.eye_array(n, format="csr")[earlier] - sparse.eye_array(n, format="csr")[earlier + 1])
    pairs = [(i, j) for i in range(n) for j in range(i) if machine[i] == machine[j]]
    rules = [[[[[i, j], [1, -1], -length[i]]], [[[j, i], [1, -1], -length[j]]]] for i, j in pairs]
    horizon = 6.0 * (jobs + machines)
    inputs = np.sort(rng.uniform(0, 0.8 * horizon, (count, jobs, machines))).reshape(count, n)
    bounds = np.zeros(n), np.full(n, 1.5 * horizon)
    return Case(
        inputs, *bounds, np.zeros(0, int), a, np.full(len(earlier), -np.inf), -length[earlier], rules, norm="l1"
    )


def hand_made(case, y):
    """The MILP that a user would write for one prediction: costs, their constant, rows, bounds and whole numbers."""
    n, rules = len(y), case.rules
    if not rules:  # Binaries, whose squared distance is linear.
        return 1 - 2 * y, y @ y, case.a, case.row_lower, case.row_upper, case.lower, case.upper, np.ones(n)
    if case.norm == "l2":  # Labels: each is at most 0.49 or at least 0.51, and a child needs its parent.
        off, on = (np.clip(y, 0, 0.49) - y) ** 2, (np.clip(y, 0.51, 1) - y) ** 2
        pairs = np.array([(low[0][0][0], high[0][0][0]) for low, high in rules if low[0][0] != high[0][0]])
        a = sparse.csr_array(
            (np.tile([1.0, -1.0], len(pairs)), pairs.ravel(), 2 * np.arange(len(pairs) + 1)), (len(pairs), n)
        )
        return (
            on - off,
            off.sum(),
            a,
            np.full(len(pairs), -np.inf),
            np.zeros(len(pairs)),
            case.lower,
            case.upper,
            np.zeros(n),
        )
    rows, count, eye = (
        [rows[0] for rule in rules for rows in rule],
        len(rules),
        sparse.eye_array(n),
    )  # Big-Ms, and |x − y|.
    a = sparse.csr_array(
        (np.ravel([row[1] for row in rows]), np.ravel([row[0] for row in rows]), 2 * np.arange(2 * count + 1)),
        (2 * count, n),
    )
    sides = np.array([row[2] for row in rows])
    big_m = case.upper.max() - sides
    switches = sparse.diags_array(big_m) @ sparse.kron(sparse.eye(count), np.array([[1.0], [-1.0]]))
    matrix = sparse.block_array(
        [[case.a, None, None, None], [a, switches, None, None], [eye, None, -eye, eye]], format="csr"
    )
    high = np.r_[case.row_upper, sides + big_m * np.tile([1, 0], count), y]
    kinds = np.repeat([0, 1, 2], [n, count, 2 * n])
    upper = np.r_[case.upper, np.ones(count), np.full(2 * n, np.inf)]
    return (
        1.0 * (kinds == 2),
        0.0,
        matrix,
        np.r_[case.row_lower, np.full(2 * count, -np.inf), y],
        high,
        0.0 * kinds,
        upper,
        kinds == 1,
    )


def by_highs(case, y, clock=time.perf_counter):
    """The distance, and the seconds of HiGHS's solve alone. An LP runs without presolve, which is quicker."""
    cost, constant, a, low, high, lower, upper, whole = hand_made(case, y)
    highs = highspy.Highs()
    for name, value in {
        "output_flag": False,
        "threads": 1,
        "time_limit": 20.0,
        "mip_rel_gap": 1e-9,
        "presolve": "on" if whole.any() else "off",
    }.items():
        highs.setOptionValue(name, value)
    highs.passModel(
        len(cost),
        len(low),
        a.nnz,
        2,
        1,
        constant,
        cost,
        lower,
        upper,
        low,
        high,
        a.indptr,
        a.indices,
        a.data,
        whole.astype(np.int32),
    )
    start = clock()
    highs.run()
    seconds, value = clock() - start, highs.getInfo().objective_function_value
    assert highs.getModelStatus() == highspy.HighsModelStatus.kOptimal
    return value if case.norm == "l1" else max(value, 0.0) ** 0.5, seconds
