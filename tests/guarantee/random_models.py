"""Seeded random models, each given to a projection, to a stage, and to an oracle that uses no solver.

A model is drawn with numbers near one, and the oracle solves it so: it lists every point where some of the planes meet.
The library gets it in other units, with loose limits, steep prices and perhaps float32 data.
"""

import itertools
import operator
from dataclasses import dataclass

import numpy as np
import torch

import rulebound as rb
from rulebound import multistage as ms

RIGHT, WRONG, UNANSWERED = "right", "wrong", "unanswered"
COMPARISONS = {"<=": operator.le, "<": operator.lt, "==": operator.eq}


@dataclass
class Model:
    """`a·x (sense) b` for each row. `always` lists rows, and each rule is a count and the rows of its branches."""

    a: np.ndarray
    b: np.ndarray
    senses: list
    always: list
    rules: list
    lower: np.ndarray
    upper: np.ndarray
    whole: np.ndarray
    target: np.ndarray
    weights: np.ndarray
    power: int
    units: np.ndarray
    row_units: np.ndarray
    dtype: torch.dtype | None  # Of the right-hand sides, if they are parameters.


def draw(seed):
    rng = np.random.default_rng(seed)
    n, dtype = rng.integers(2, 5), [None, torch.float64, torch.float32][rng.integers(3)]
    is_discrete = rng.random() < 0.65
    has_ties = dtype != torch.float32 and rng.random() < 0.5  # Whole data make rows touch and coincide.

    def numbers(*shape):
        return rng.integers(-3, 4, shape).astype(float) if has_ties else rng.normal(size=shape) * 2

    rows, centre = [], numbers(n) / 2

    def row(senses, may_touch=True):
        a = numbers(n) * (rng.random(n) < 0.7) if rng.random() < 0.6 else np.zeros(n)
        a[rng.integers(n)] += 0 if a.any() else rng.choice([-1, 1])
        sense = senses[rng.integers(len(senses))]
        rows.append(
            (
                a,
                a @ centre + numbers() * (sense != "==" or rng.random() < 0.5 or not may_touch) + (sense != "=="),
                sense,
            )
        )
        return len(rows) - 1

    always = [row(["<=", "<=", "<=", "=="]) for _ in range(rng.integers(0, 4))]
    equalities = [i for i in always if rows[i][2] == "=="]
    if len(equalities) == 2:  # Their sum is redundant, but for rounding.
        rows.append((*(sum(rows[i][k] for i in equalities) for k in (0, 1)), "=="))
        always.append(len(rows) - 1)
    rules, senses = [], ["<=", "<=", "<=", "==", "<=" if has_ties else "<"]
    may_touch = dtype != torch.float32  # Rounding would decide whether such a branch has a point.
    for _ in range(rng.integers(1, 3) * is_discrete):
        shared = [row(["<="])] * (rng.random() < 0.5)
        branches = [
            shared + [row(senses, may_touch) for _ in range(rng.integers(1, 3))] for _ in range(rng.integers(2, 4))
        ]
        rules.append((1 + (len(branches) > 2 and rng.random() < 0.3), branches))

    whole = is_discrete & (rng.random(n) < 0.15)
    lower, upper = -np.abs(numbers(n)) - 1, np.abs(numbers(n)) + 1
    for bounds in (lower, upper):
        loose = ~whole & (rng.random(n) < 0.25)
        bounds[loose] = np.sign(bounds[loose]) * (
            10.0 ** rng.integers(6, 11) if rules or rng.random() < 0.7 else np.inf
        )
    spread = rng.integers(3)
    units = np.where(whole, 1.0, 10.0 ** (rng.integers(-9, 10, n if spread == 2 else 1) * (spread > 0)))
    a, b, senses = zip(*rows, strict=True) if rows else ([], [], [])
    return Model(
        a=np.reshape(a, (-1, n)),
        b=np.array(b, float),
        senses=list(senses),
        always=always,
        rules=rules,
        lower=lower,
        upper=upper,
        whole=whole,
        target=numbers(n) * 1.5,
        weights=np.where(rng.random(n) < 0.15, 10.0 ** rng.integers(3, 10), 1.0),
        power=1 if is_discrete else int(rng.integers(1, 3)),
        units=units,
        row_units=10.0 ** (rng.integers(-9, 10, len(rows)) * (spread == 2)) * (units.max() if spread == 1 else 1),
        dtype=dtype,
    )


def obeys(model, points, tolerance):
    """`[P]`, whether each of the points `[P, n]` obeys the model, with each strict row closed."""
    gaps, room = points @ model.a.T - model.b, tolerance * (1 + np.abs(points) @ np.abs(model.a.T))
    holds = np.where(np.array(model.senses) == "==", np.abs(gaps), gaps) <= room if model.senses else gaps > 0
    result = holds[:, model.always].all(1) & (np.abs(points - points.round())[:, model.whole] <= 1e-9).all(1)
    for count, branches in model.rules:
        result &= sum(holds[:, branch].all(1).astype(int) for branch in branches) >= count
    return result & ((points >= model.lower - tolerance) & (points <= model.upper + tolerance)).all(1)


def cost(model, points):
    return np.abs(points - model.target) ** model.power @ model.weights


def optimum(model):
    """The best point, or None."""
    n, axes = len(model.target), np.eye(len(model.target))
    planes = list(zip(model.a, model.b, strict=True))
    for j in range(n):
        values = [bound for bound in (model.lower[j], model.upper[j]) if abs(bound) < 1e6]
        if model.whole[j]:
            values = np.arange(np.ceil(model.lower[j]), np.floor(model.upper[j]) + 1)
        planes += [(axes[j], value) for value in [*values, *[model.target[j]] * (model.power == 1)]]
    normals, sides = (np.array(part) for part in zip(*planes, strict=True)) if planes else (np.zeros((0, n)), [])
    points = [model.target[None]]
    for count in range(n if model.power == 1 else 1, min(n, len(planes)) + 1):
        picks = np.array(list(itertools.combinations(range(len(planes)), count)))
        grams = normals[picks] @ normals[picks].swapaxes(1, 2)
        picks = picks[np.linalg.det(grams) > 1e-13 * np.diagonal(grams, 0, 1, 2).prod(1)]
        system = np.zeros((len(picks), n + count, n + count))
        system[:, :n, :n], system[:, n:, :n] = np.diag(model.weights), normals[picks]
        system[:, :n, n:] = normals[picks].swapaxes(1, 2)
        right = np.hstack([np.zeros((len(picks), n)), sides[picks] - normals[picks] @ model.target])[..., None]
        if count == n:
            points.append(np.linalg.solve(normals[picks], sides[picks][..., None])[..., 0])
        else:
            moves = np.linalg.solve(system, right)
            moves += np.linalg.solve(system, right - system @ moves)
            points.append(model.target + moves[:, :n, 0])
    points = np.vstack(points)
    points = points[obeys(model, points, 1e-11)]
    return points[cost(model, points).argmin()] if len(points) else None


def conditions(model, x, sides):
    """The constraints and rules, on variables in the model's units."""

    def row(i):
        return COMPARISONS[model.senses[i]]((model.a[i] * model.row_units[i] / model.units) @ x, sides[i])

    rules = [
        rb.at_least(count, [rb.all_of([row(i) for i in rows]) for rows in branches]) for count, branches in model.rules
    ]
    return [row(i) for i in model.always] + rules


def project(model):
    """The projection's point, None if it is infeasible, or UNANSWERED."""
    scale = model.units / model.weights ** (1 / model.power)
    written = rb.DisjunctiveModel(len(scale), scale=scale, integer=model.whole)
    written.set_bounds(model.lower * model.units, model.upper * model.units)
    sides, given = model.b * model.row_units, {}
    if model.dtype and len(sides):
        sides, given = written.parameter("b", len(sides)), {"b": torch.tensor(sides, dtype=model.dtype)}
    for condition in conditions(model, written.outputs, sides):
        written.add(condition)
    result = rb.project(written, torch.tensor(model.target * model.units), norm=f"l{model.power}", **given)
    return {rb.Status.OPTIMAL: result.y.numpy(), rb.Status.INFEASIBLE: None}.get(result.status, UNANSWERED)


def solve_objective(model):
    """The same with an objective in place of the distance, and with the last variable outside the outputs."""
    written = rb.DisjunctiveModel(len(model.units) - 1, scale=model.units[:-1], integer=model.whole[:-1])
    lower, upper = model.lower * model.units, model.upper * model.units
    written.set_bounds(lower[:-1], upper[:-1])
    last = written.variable("last", 1, lower=lower[-1], upper=upper[-1], integer=model.whole[-1])
    x, sides, given = np.concatenate([written.outputs, last]), model.b * model.row_units, {}
    if model.dtype and len(sides):
        sides, given = written.parameter("b", len(sides)), {"b": torch.tensor(sides, dtype=model.dtype)}
    for condition in conditions(model, x, sides):
        written.add(condition)
    misses = x / model.units - written.parameter("target", len(x))
    written.minimize(model.weights @ (abs(misses) if model.power == 1 else misses**2))
    result = rb.solve(written, target=torch.tensor(model.target), **given)
    point = torch.cat([result.y, result.value("last")]).numpy()
    return {rb.Status.OPTIMAL: point, rb.Status.INFEASIBLE: None}.get(result.status, UNANSWERED)


def solve_stage(model, **options):
    """The same for the stage."""
    stage, sides, scenario = ms.Stage(), model.b * model.row_units, np.zeros((1, 1, 0))
    bounds = {"lower": model.lower * model.units, "upper": model.upper * model.units}
    x = stage.variable("x", len(model.units), integer=model.whole, **bounds)
    if model.dtype and len(sides):
        sides, scenario = stage.uncertainty("b", len(sides)), torch.tensor(sides, dtype=model.dtype)[None, None]
    for condition in conditions(model, x, sides):
        stage.add(condition)
    misses = x / model.units - model.target
    stage.minimize(model.weights @ (abs(misses) if model.power == 1 else misses**2))
    try:
        path = ms.rollout(ms.Problem([stage], **options), np.zeros((1, 1, 0)), scenario, on_failure="raise")
    except rb.InfeasibleError:
        return None
    except rb.SolverError:
        return UNANSWERED
    return path.value("x")[0, 0].numpy()


def judge(model, best, answer):
    """RIGHT, WRONG or UNANSWERED. Each variable's own cost counts, however steep the price of another."""
    if answer is UNANSWERED:
        return UNANSWERED
    if answer is None or best is None:
        return RIGHT if answer is best else WRONG
    point, is_single = answer / model.units, model.dtype == torch.float32
    # A strict margin, float32's rounding or a solver's tolerance moves each variable by about this.
    move = (1e-4 if is_single or "<" in model.senses else 1e-8 if model.power == 1 else 1e-6) * (1 + np.abs(best).max())
    allowed = model.weights @ (
        (np.abs(best - model.target) + move) ** model.power - np.abs(best - model.target) ** model.power
    )
    is_best = cost(model, point) <= cost(model, best) + allowed
    if model.power == 2 and not (model.rules or model.whole.any()):  # The optimum is unique.
        is_best &= np.abs(point - best).max() <= max(move, 1e-5)
    return RIGHT if is_best and obeys(model, point[None], 2e-6 if is_single else 2e-9)[0] else WRONG
