"""The outside projection cases, as the benchmarks use them."""

import importlib
import sys

import numpy as np
import torch
from common import CASES, ROOT, report

sys.path.append(str(ROOT))
casefiles = importlib.import_module("tests.projection.casefiles")
disguises = importlib.import_module("tests.projection.disguises")
oracle = importlib.import_module("tests.projection.oracle")

SMALL = ["two_splits", "five_rules", "ten_rules", "slanted"]
LARGE = ["dense", "obstacles", "dispatch"]
BINARY, EQUALITY, INFINITY = 16, 5, 1e30  # As DAQP spells them.


def load(name, folder="bench"):
    path = CASES / "projection" / folder / f"{name}.json"
    if not path.exists():
        sys.exit(f"this benchmark needs the outside case {path}")
    return casefiles.load(path)


def batch_of(case, count):
    """The case's inputs, then new ones that take each coordinate from a random input; and parameters to match."""
    rng, inputs = np.random.default_rng(0), np.array(case["inputs"], float)
    picks = rng.integers(len(inputs), size=(count, case["n"]))
    picks[: len(inputs)] = np.arange(len(inputs))[:count, None]
    keywords = {name: values[picks[:, 0]] for name, values in casefiles.keywords(case).items()}
    return np.ascontiguousarray(np.take_along_axis(inputs, picks, 0)), keywords


def forward_backward(layer, inputs, keywords):
    """A function that runs one forward and backward pass."""
    x, weights = torch.tensor(inputs, requires_grad=True), torch.randn(inputs.shape, dtype=torch.float64)
    parameters = {name: torch.tensor(values) for name, values in keywords.items()}

    def call():
        x.grad = None
        layer(x, **parameters).backward(weights)

    return call


def compare(name, ours, peer, at_least=2, unit="us", capped="", note=""):
    """Report how many times quicker we are. If the peer was `capped` there is no ratio: our own time is reported,
    and its target is the share of the time that the peer took at least."""
    ours, peer = (seconds * {"us": 1e6, "ms": 1e3}[unit] for seconds in (ours, peer))
    note = f"; {note}" * bool(note)
    if capped:
        note = f"the peer took over {peer:,.0f} {unit}: {capped}{note}"
        report(name, ours, unit, at_most=float(f"{peer / at_least:.3g}"), note=note)
    else:
        times = (f"{time:,.0f}" if time >= 100 else f"{time:.3g}" for time in (ours, peer))
        report(name, peer / ours, "x", at_least=at_least, note=f"{' against '.join(times)} {unit}{note}")


def big_m(case, parameters):
    """DAQP's arguments over the outputs and the binaries: one for a rule of two disjuncts, else one a disjunct."""
    lower, upper = casefiles.bounds(case)
    n, count = case["n"], sum(len(rule) if len(rule) != 2 else 1 for rule in case["rules"])
    unit = np.eye(n + count)
    rows, first = [], n
    for row in case["constraints"]:
        b = casefiles.right_side(row, parameters)
        a = np.pad(casefiles.dense(case, row), (0, count))
        rows.append((a, -INFINITY if row["sense"] == "<=" else b, INFINITY if row["sense"] == ">=" else b))
    for rule in case["rules"]:
        for k, disjunct in enumerate(rule):
            for row in disjunct:
                for sign in {"<=": [1], ">=": [-1], "==": [1, -1]}[row["sense"]]:
                    a, b = sign * casefiles.dense(case, row), sign * casefiles.right_side(row, parameters)
                    big, a = max(np.maximum(a * lower, a * upper).sum() - b, 0), np.pad(a, (0, count))
                    is_complement = len(rule) == 2 and k == 1
                    switch = -unit[first] if is_complement else unit[first + k]
                    rows.append((a + big * switch, -INFINITY, b + big * (not is_complement)))
        if len(rule) != 2:
            rows.append((unit[first : first + len(rule)].sum(0), 1, 1))
        first += len(rule) if len(rule) != 2 else 1
    a, low, high = map(np.array, zip(*rows, strict=True))
    sense = np.r_[np.zeros(n), np.full(count, BINARY), EQUALITY * (low == high)].astype(np.int32)
    return a, np.r_[upper, np.ones(count), high], np.r_[lower, np.zeros(count), low], sense


def resident(field):
    """A memory figure of this process in MB, on Linux."""
    with open("/proc/self/status") as file:
        return next(int(line.split()[1]) / 1024 for line in file if line.startswith(field))
