"""A well-scaled random problem, written as users would: in other units, far from zero, with loose limits and with
float32 data. Its answers are still those that the oracle gives for the plain problem."""

import dataclasses
import operator
import zlib

import numpy as np

import rulebound as rb
from tests.projection import oracle

KINDS = ("unit", "scales", "offset", "loose", "float32", "strict", "unscaled")
MARGIN = 1e-6  # For the oracle, whose own tolerance is far less.
STRICT = {"<=": operator.lt, ">=": operator.gt, "==": operator.eq}


@dataclasses.dataclass
class Disguise:
    """The user's outputs are `unit * y + offset`. `metric` is the unit of the user's distance."""

    problem: oracle.Problem
    kinds: set
    unit: np.ndarray
    offset: np.ndarray
    scale: np.ndarray
    metric: float
    rng: np.random.Generator
    sides: list = dataclasses.field(default_factory=list)

    def model(self):
        problem, rng = self.problem, self.rng
        model = rb.DisjunctiveModel(problem.n, scale=self.scale, integer=problem.integer)
        lower, upper = (bound * self.unit + self.offset for bound in (problem.lower, problem.upper))
        if "loose" in self.kinds:
            far = 10.0 ** rng.integers(7, 16) * self.unit
            lower, upper = np.maximum(lower, self.offset - far), np.minimum(upper, self.offset + far)
            model.add((model.outputs / self.unit).sum() <= 10.0 ** rng.integers(12, 21))
        model.set_bounds(lower, upper)
        for formula in problem.formulas:
            model.add(self.express(formula, model))
        return model

    def express(self, formula, model):
        if formula[0] == "count":
            return rb.at_least(formula[1], [self.express(part, model) for part in formula[2]])
        factor, side = 10 ** self.rng.uniform(-6, 6), formula[3]
        if "float32" in self.kinds:
            factor = 2.0 ** round(np.log2(factor))
            self.sides.append(np.float32(side * factor))
        side = model.parameter(f"p{len(self.sides) - 1}") if "float32" in self.kinds else side * factor
        weights = formula[1] * factor / self.unit
        if formula[0] == "abs":
            return weights @ abs(model.outputs - (formula[2] * self.unit + self.offset)) <= side
        return (STRICT if self.is_strict(formula) else oracle.COMPARE)[formula[2]](
            weights @ (model.outputs - self.offset), side
        )

    def is_strict(self, formula):
        """Half of the inequalities, chosen by their data."""
        is_inequality = formula[0] == "row" and formula[2] != "==" and formula[1].any()
        return "strict" in self.kinds and is_inequality and zlib.crc32(repr(formula).encode()) % 2

    def with_margins(self, formula):
        if formula[0] == "count":
            return *formula[:2], [self.with_margins(part) for part in formula[2]]
        if not self.is_strict(formula):
            return formula
        return *formula[:3], formula[3] + (MARGIN if formula[2] == ">=" else -MARGIN)


def in_float32(formula):
    if formula[0] == "count":
        return *formula[:2], [in_float32(part) for part in formula[2]]
    return *formula[:3], float(np.float32(formula[3]))


def disguise(rng):
    kinds = {kind for kind in KINDS if rng.random() < (0.5 if kind == "unit" else 0.25)}
    is_generic = "offset" in kinds  # The rounding of an offset would open or close ties.
    make = rng.choice([oracle.random_problem] * 4 + [oracle.random_fleet] * (not is_generic))
    problem = oracle.random_problem(rng, generic=is_generic) if make is oracle.random_problem else make(rng)
    if "float32" in kinds:
        problem.formulas = [in_float32(formula) for formula in problem.formulas]
    n, metric = problem.n, 10.0 ** rng.integers(-9, 10) if "unit" in kinds and not problem.integer.any() else 1.0
    unit = np.full(n, metric)
    if kinds & {"scales", "unscaled"}:
        unit, metric = np.where(problem.integer, 1.0, 10.0 ** rng.integers(-9, 10, n)), 1.0
    offset = np.round(10 ** rng.uniform(3, 9) * rng.choice([-1, 0, 1], n)) * unit * ("offset" in kinds)
    scale = np.ones(n) if "unscaled" in kinds else problem.scale * unit / metric
    return Disguise(problem, kinds, unit, offset, scale, metric, rng)


def verdicts(seed, norm="l2"):
    """For each of a few points: "right", "unanswered", "within tolerance", or what is wrong.

    Without scales the oracle's distance is another one, and so goes unjudged.
    """
    rng = np.random.default_rng(seed)
    case = disguise(rng)
    problem = case.problem
    if problem.count_pieces() > 300:
        return []
    model, points = case.model(), oracle.random_points(rng, problem.n)
    parameters = {f"p{k}": side for k, side in enumerate(case.sides)}
    result = rb.project(model, points * case.unit + case.offset, norm=norm, **parameters)
    blur = 1e-8 + 3e-12 * np.abs(case.offset / case.unit).max() + 1e-5 * ("float32" in case.kinds)
    if "strict" in case.kinds and case.kinds & {"offset", "loose"}:  # Then only a `scale` would tell an output's size.
        blur += 1e-9 * np.minimum(case.scale / case.unit, np.abs(case.offset / case.unit).max() + 1e4).max()
    # A tiny output with no scale counts as 1 in the tolerance that is promised, which is then wider than `blur`.
    promised = 1e-10 * (case.scale / case.unit).sum() * ("unscaled" in case.kinds)
    closed = dataclasses.replace(problem, formulas=[case.with_margins(formula) for formula in problem.formulas])
    found, truths, slack = [], closed.distances(points, norm), 1e3 * MARGIN * ("strict" in case.kinds)
    for y, status, distance, truth in zip(result.y, result.status, result.distance, truths, strict=True):
        plain = (y - case.offset) / case.unit
        if status in (rb.Status.FEASIBLE, rb.Status.UNKNOWN):
            found.append("unanswered")
        elif status == rb.Status.OPTIMAL and blur * max(1, np.abs(plain).max()) < problem.breach(plain) <= promised:
            found.append("within tolerance")
        elif (status == rb.Status.INFEASIBLE) != (truth == np.inf):
            found.append(f"{rb.Status(status).name}, but the distance is {truth}")
        elif truth == np.inf:
            found.append("right")
        elif problem.breach(np.where(problem.integer, np.rint(plain), plain)) > blur * max(1, np.abs(plain).max()):
            found.append(f"breach {problem.breach(plain)}")
        elif "unscaled" not in case.kinds and abs(distance / case.metric - truth) > 1e-6 * truth + 10 * blur + slack:
            found.append(f"distance {distance / case.metric}, not {truth}")
        else:
            found.append("right")
    return found
