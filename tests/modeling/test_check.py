"""Features, conditions and the check, against torch and plain Python."""

import copy
import operator
import pickle

import numpy as np
import pytest
import torch

import rulebound as rb
from rulebound.modeling.check import DOMAIN, NOTHING, Check
from rulebound.modeling.conditions import Resolver
from rulebound.modeling.expressions import declare
from rulebound.modeling.features import Features
from rulebound.modeling.formulas import as_formula
from rulebound.modeling.precision import DOUBLE, EXACT, SINGLE, precision_of
from rulebound.programs.margins import ACCURACY, DOUBLE_ROUNDING, SINGLE_ROUNDING, strict_margin

y, DECISIONS = declare("y", 3, None, 0, decision=True)
p, PARAMETERS = declare("p", 3, None, 0, decision=False)
FREE = np.full(3, np.inf)


def check_of(*conditions, lower=-FREE, upper=FREE, integer=(False,) * 3):
    return Check(DECISIONS, PARAMETERS, [as_formula(c) for c in conditions], lower, upper, np.array(integer))


def passes(condition, point, parameters=(0, 0, 0), size=1.0, **options):
    batch = np.array([point], float), np.array([parameters], float)
    return check_of(condition).passes(*batch, np.full(3, size), **options)[0]


def functions(lib, x):
    maximum = rb.maximum if lib is rb else torch.maximum
    smooth = [
        getattr(lib, name)(x[0] * x[1])
        for name in ["exp", "log", "sqrt", "sin", "cos", "tan", "tanh", "asin", "acos", "atan"]
    ]
    return [*smooth, x[0] / x[1] + 2, x[0] ** x[2], 2 ** x[1], abs(x[0] - x[1]), maximum(x[0], x[2]), lib.norm(x), x[1]]


def test_features_and_their_gradients_match_torch():
    values = torch.rand(20, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_()
    expected = torch.stack([torch.stack(functions(torch, row)) for row in values])
    features = pickle.loads(pickle.dumps(Features(PARAMETERS, [f.terms.item() for f in functions(rb, p)])))
    np.testing.assert_allclose(features.evaluate(values.detach().numpy()), expected.detach(), rtol=1e-14)
    seed = torch.randn_like(expected)
    pulled = features.pull_back(values.detach().numpy(), seed.numpy())
    np.testing.assert_allclose(pulled, torch.autograd.grad(expected, values, seed)[0], rtol=1e-11)


def test_a_function_with_no_gradient_adds_none_where_its_slope_is_infinite():
    features = Features(PARAMETERS, [rb.sqrt(p[0]).terms.item(), PARAMETERS[0]])
    assert features.pull_back(np.zeros((1, 3)), np.array([[0.0, 2.0]])).tolist() == [[2, 0, 0]]


SIDES = [
    lambda x: (x[0], 0.1),
    lambda x: (x[0] + 0.2, 0.3),
    lambda x: (x[0] + x[1], x[2]),
    lambda x: (0.7 - x[0], x[1] + x[2]),
    lambda x: ((x[0] + 0.1) * 3, 0.9),
    lambda x: (x[0] / 3, 0.1),
    lambda x: (0.1 * x[0], x[1] * x[2]),
    lambda x: (abs(x[0] - x[1]), 0.3),
    lambda x: (x[0] ** 2, 0.09),
]


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16, torch.bfloat16])
def test_conditions_are_judged_as_torch_judges_them(dtype):
    grid = torch.cartesian_prod(*[torch.arange(10, dtype=torch.float64) / 10] * 3).to(dtype)
    values = grid.double().numpy()
    for sides in SIDES:
        for compare in (operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne):
            check = check_of(rb.implies(compare(*sides(p)), y[0] >= 1))
            found = check.passes(np.zeros((1000, 3)), values, np.ones(3), precision_of(grid))
            np.testing.assert_array_equal(~found, compare(*sides(grid.T)))


def test_a_python_number_takes_the_precision_of_what_it_meets():
    rule, values = (p[0] <= p[1]) | (y[0] >= 1), [np.float32(0.1), 0.1, 0]
    assert passes(rule, [0, 0, 0], values, precision=np.array([SINGLE, EXACT, EXACT], np.int8))
    assert not passes(rule, [0, 0, 0], values, precision=np.array([SINGLE, DOUBLE, EXACT], np.int8))


@pytest.mark.parametrize("row", [rb.log(p[0]) >= 0, y[1] <= rb.sqrt(p[0]), y[1] / (p[0] + 1) <= 1])
def test_a_row_with_no_value_does_not_hold(row):
    assert passes(row, [0, 0, 0], [2, 0, 0]) and not passes(row, [0, 0, 0], [-1, 0, 0])
    assert [passes(row | (y[0] >= 5), [first, 0, 0], [-1, 0, 0]) for first in (0, 5)] == [False, True]
    assert [passes(rb.implies(row, y[0] >= 5), [0, 0, 0], [value, 0, 0]) for value in (-1, 2)] == [True, False]


def test_rewriting_keeps_other_rows_and_takes_long_chains():
    rule = as_formula((y[0] <= p[0]) | (abs(y[1]) * rb.exp(p[1]) <= 1))
    assert Resolver()(rule) is rule
    total = p[0]
    for _ in range(3000):
        total = rb.tanh(total) + 1
    assert passes((total >= 1.9) | (y[0] >= 1), [0, 0, 0])
    assert len(copy.deepcopy(sum([p[0]] * 3000)).terms.item().coefficients) == 1


@pytest.mark.parametrize("unit", [1e-9, 1, 1e9])
def test_a_row_holds_within_its_share_of_its_terms_in_any_units(unit):
    for row in (y[0] + y[1] <= unit, p[0] * y[0] + p[0] * y[1] == p[1], abs(y[0]) + abs(y[1]) <= unit):
        found = [passes(row, [unit * (1 + off), 0, 0], [1, unit, 0], unit) for off in (1e-10, 1e-9)]
        assert found == [True, False]
    assert [passes(y[0] > 0, [value * unit, 0, 0], size=unit) for value in (0, 1e-30)] == [False, True]


def test_rows_allow_for_rounding_only_where_there_was_some():
    single = [np.float32(0.1), 0, 0]
    for row in (y[0] == p[0], p[0] <= 0.1):
        assert passes(row, [0.1, 0, 0], single, precision=SINGLE) and not passes(row, [0.1, 0, 0], single)
        assert not passes(row, [0.1, 0, 0], [0.100001, 0, 0], precision=SINGLE)
    assert passes(y[0] == 0.1, single, rounding=2.0**-24) and not passes(y[0] == 0.1, single)
    for row in (p[0] >= 0, p[1] * y[0] <= p[0]):
        assert [passes(row, [1, 0, 0], [value, 0, 0]) for value in (-5e-17, -1e-14)] == [True, False]
    assert [passes(0 * y[0] <= value, [0, 0, 0]) for value in (-5e-17, -1e-14)] == [True, False]


def test_nonlinear_rows():
    loose = {"nonlinear_tolerance": 1e-6}
    for row in (rb.norm(y) <= 1, y[0] * y[0] + y[1] ** 2 == 1, rb.exp(y[0] - 1) <= 1, 1 / y[0] >= 1):
        assert passes(row, [1, 0, 0]) and not passes(row, [1 + 1e-7, 0, 0])
        assert passes(row, [1 + 1e-7, 0, 0], **loose) and not passes(row, [1 + 1e-4, 0, 0], **loose)
    assert not passes(y[0] <= 1, [1 + 1e-7, 0, 0], **loose)
    assert passes(y[0] * y[1] == 0, [1e-4, 1e-4, 0], **loose)
    assert not passes(1 / y[0] <= 5, [1e-12, 0, 0]) and not passes(rb.sqrt(y[0]) >= 1, [1e-30, 0, 0])
    assert not passes(rb.maximum(rb.log(y[0]), 0) <= 1, [-1, 0, 0]) and not passes(rb.exp(y[0]) <= 1, [1e4, 0, 0])


def test_rules_bounds_and_whole_numbers_match_plain_python():
    rng = np.random.default_rng(0)
    points, values = rng.integers(-2, 7, (1003, 3)) / 2, rng.integers(0, 3, (1003, 3)).astype(float)
    points[0, 2] = np.nan
    rules = [rb.at_least(2, [y[0] > 0, y[1] <= p[0], y[2] != 1, p[1] * y[0] >= 1]), rb.iff(y[0] >= 1, y[1] >= y[2])]
    check = copy.deepcopy(check_of(*rules, lower=np.full(3, -0.5), upper=np.full(3, 2.5), integer=[False, True, False]))
    (a, b, c), culprits = points.T, np.empty(1003, np.int64)
    counted = np.sum([a > 0, b <= values[:, 0], c != 1, values[:, 1] * a >= 1], 0) >= 2
    inside = ((points >= -0.5) & (points <= 2.5)).all(1) & (b % 1 == 0)
    expected = np.select([~inside, ~counted, (a >= 1) != (b >= c)], [DOMAIN, 0, 1], NOTHING)
    np.testing.assert_array_equal(check.passes(points, values, np.ones(3), culprits=culprits), expected == NOTHING)
    np.testing.assert_array_equal(culprits, expected)


def test_a_strict_margin_survives_rounding_and_is_no_larger_than_that_needs():
    for dtype, rounding in ((np.float64, DOUBLE_ROUNDING), (np.float32, SINGLE_ROUNDING)):
        margin = strict_margin(2.0, 2 * 1.7e9, rounding, ACCURACY)
        assert dtype(1.7e9 + margin) > dtype(1.7e9) and margin < 64 * np.spacing(dtype(1.7e9))
