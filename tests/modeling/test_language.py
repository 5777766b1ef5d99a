"""Expressions against NumPy on the same numbers, and formulas against Python's own logic."""

import copy
import itertools
import operator
import pickle

import casadi
import numpy as np
import pytest
import torch

import rulebound as rb
from rulebound.modeling.expressions import as_expression, declare
from rulebound.modeling.formulas import MAX_DEPTH, Row, as_formula
from rulebound.modeling.lowering import to_casadi
from rulebound.modeling.terms import linear_form, maxima_are_convex

y, Y = declare("y", 4, None, 0, decision=True)
p, P = declare("p", 2, None, 0, decision=False)
A = np.arange(12.0).reshape(3, 4) - 5


def evaluate(terms, outputs, parameters=(0.7, -1.3)):
    values = {symbol: casadi.SX(value) for symbol, value in zip(Y + P, [*outputs, *parameters], strict=True)}
    return casadi.evalf(to_casadi(terms, values)).full().ravel()


def holds(formula, outputs):
    if isinstance(formula, Row):
        compare = {"<=": operator.le, "<": operator.lt, "==": operator.eq}[formula.sense]
        return compare(evaluate([formula.term], outputs)[0], 0)
    return sum(holds(child, outputs) for child in formula.children) >= formula.count


@pytest.mark.parametrize(
    "build",
    [
        lambda y, p: A @ y + 1,
        lambda y, p: y @ A.T / 4,
        lambda y, p: 2 - y[::-1] * A,
        lambda y, p: sum(y) + y.sum() - y.mean() + np.sum(y),
        lambda y, p: y.reshape(2, 2).T.sum(axis=0) * p,
        lambda y, p: y.reshape(2, 2) @ y.reshape(2, 2) @ p,
        lambda y, p: np.concatenate([y[[0, 3]], p, [1.0]]).cumsum(),
        lambda y, p: np.diff(y) ** 2 / p[0],
        lambda y, p: np.exp(p[0]) * abs(y) + np.maximum(y, 0.1) + np.arctan(y) + 2**y,
        lambda y, p: np.float64(3) * y[1] - np.dot(A[0], y) + np.stack([y, -y]).mean(axis=1),
        lambda y, p: y[np.array([True, False, True, False])] + [p[0], 2],
    ],
)
def test_expressions_follow_numpy(build):
    point = np.array([0.3, -0.8, 1.5, 0.05])
    expected, expression = build(point, np.array([0.7, -1.3])), build(y, p)
    assert expression.shape == expected.shape
    np.testing.assert_allclose(evaluate(expression.terms.flat, point), expected.ravel(), atol=1e-12)


@pytest.mark.parametrize("convert", [np.array, torch.tensor, list])
def test_arrays_work_on_either_side(convert):
    weights = convert([1.0, 2.0, 0.0, -1.0])
    assert repr(weights @ y <= 1) == repr(y @ weights <= 1) == "y[0] + 2*y[1] - y[3] <= 1"
    assert repr((weights * y + weights - (weights + y))[1]) == "y[1]"
    for condition in (weights <= y, y >= weights):
        assert holds(as_formula(condition), [1, 2, 0, -1])
        assert not holds(as_formula(condition), [1, 2, -0.1, 5])


@pytest.mark.parametrize(
    ("formula", "truth"),
    [
        ((y[0] >= 1) | ~((y[1] < 1) & (y[2] == 0)), lambda v: v[0] >= 1 or not (v[1] < 1 and v[2] == 0)),
        (rb.implies(y[0] > 0, y[1:3] != 1), lambda v: v[0] <= 0 or (v[1] != 1 and v[2] != 1)),
        (rb.iff(y[0] == 1, y[1] <= y[2]), lambda v: (v[0] == 1) == (v[1] <= v[2])),
        (rb.any_of(y >= 2), lambda v: max(v) >= 2),
        (rb.any_of([y[0] >= 1, y[1] >= 1], y[2] == 2), lambda v: min(v[:2]) >= 1 or v[2] == 2),
        (rb.all_of(y[:2] == 0) | (y[2:] >= 1), lambda v: max(v[:2]) == 0 or min(v[2:]) >= 1),
        (rb.at_most(2, y >= 1), lambda v: sum(x >= 1 for x in v) <= 2),
        (rb.at_least(3, (y > 0) & (y < 2)), lambda v: sum(x == 1 for x in v) >= 3),
        (rb.exactly(1, (x == 2 for x in y)), lambda v: sum(x == 2 for x in v) == 1),
        (rb.at_least(5, y >= 0) | rb.any_of([]) | False, lambda v: False),
    ],
)
def test_formulas_and_their_negations_follow_python(formula, truth):
    formula = as_formula(formula)
    for point in itertools.product([0, 1, 2], repeat=4):
        assert holds(formula, point) == truth(point)
        assert holds(~formula, point) != truth(point)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: (y[0] <= 0) or (y[1] >= 1), r"\(a\) \| \(b\)"),
        (lambda: 0 <= y[0] <= 1, "chained"),
        (lambda: y[0] <= 0 | y[1] >= 1, "brackets"),
        (lambda: (y == 0) | (y >= 0.02), r"all_of\(w == 0\).*for x in w"),
        (lambda: (y == 0) | ((y >= 0.02) & (y <= 1)), "ambiguous"),
        (lambda: ~(y == 0), "all_of.*for x in w"),
        (lambda: rb.implies(y >= 1, y[0] == 0), "vector"),
        (lambda: y[0] <= float("nan"), "NaN"),
        (lambda: np.array([1, np.nan, 0, 0]) @ y, "NaN"),
        (lambda: np.inf * y[0] <= 1, "infinite"),
        (lambda: y + np.ones(3), "broadcast"),
        (lambda: A.T @ y, "do not fit"),
        (lambda: y <= "1", "numeric"),
        (lambda: y[0] / 0, "zero"),
        (lambda: y <= torch.ones(4, requires_grad=True), "gradient"),
        (lambda: rb.at_most(1.5, y >= 0), "whole number"),
        (lambda: rb.any_of(y), "expected a constraint"),
        (lambda: y[:0].max(), "at least one value"),
    ],
)
def test_mistakes_are_named(build, message):
    with pytest.raises(rb.ModelError, match=message):
        build()


def test_the_extreme_of_one_number_is_that_number():
    extremes = [rb.maximum([3.0]), rb.minimum(2.0), (0 * y[:1] - 4).max()]
    assert evaluate([extreme.terms.item() for extreme in extremes], np.zeros(4)).tolist() == [3, 2, -4]


@pytest.mark.parametrize("build", [lambda y: (-y[0]) ** 2, lambda y: (-2) ** y[1], lambda y: -(y[0] ** 2) * -y[1]])
def test_an_expression_prints_as_python_that_means_the_same(build):
    point = [3.0, 2.0]
    assert eval(repr(build(y)), {"y": point}) == build(point)


def test_nesting_is_limited_to_what_can_be_copied():
    formula = y[0] <= 0
    for level in range(MAX_DEPTH):
        formula = formula | (y[1] >= level) if level % 2 else formula & (y[2] <= level)
    assert repr(pickle.loads(pickle.dumps(copy.deepcopy(formula)))) == repr(formula)
    with pytest.raises(rb.ModelError, match="levels"):
        formula & (y[3] <= 0)


def test_a_formula_that_doubles_at_each_level_is_refused_by_size():
    formula = y[0] <= 0
    with pytest.raises(rb.ModelError, match="rows"):
        for level in range(30):
            formula = rb.iff(formula, y[1] >= level)


def test_linear_form_of_a_long_chain():
    state = y[0]
    for step in range(1500):
        state = state / (1 + p[0] ** 2) + rb.sin(p[1]) * (y[step % 4] - p[0])
    columns, offset = linear_form(state.terms.item())
    point = [0.3, -0.8, 1.5, 0.05]
    assert all(term.degree == 0 for term in [offset, *columns.values()])
    rebuilt = evaluate([columns[symbol] for symbol in Y], point) @ point + evaluate([offset], point)
    np.testing.assert_allclose(rebuilt, evaluate([state.terms.item()], point))


@pytest.mark.parametrize(
    ("expression", "convex"),
    [
        (abs(y - p[0]).sum() + rb.maximum(abs(y[0]), y[1]), True),
        (-abs(p[0]) * y[0] - rb.minimum(y), True),
        (-abs(y[0]), False),
        (abs(abs(y[0]) - 1), False),
        (p[0] * abs(y[0]), False),
    ],
)
def test_convexity_of_maxima(expression, convex):
    assert maxima_are_convex(as_expression(expression).terms.item()) == convex
