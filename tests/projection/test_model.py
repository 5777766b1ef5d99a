"""Building a model, and the errors for wrong ones."""

import numpy as np
import pytest
import torch

import rulebound as rb


def test_every_spelling_gives_the_same_model():
    explicit, symbolic = rb.DisjunctiveModel(2), rb.DisjunctiveModel(2)
    explicit.set_bounds(lower=[0, 0], upper=[1, 1])
    explicit.add_linear_constraint([1, 1], ">=", 0.8)
    explicit.add_disjunction(
        [rb.LinearConstraint([1, 0], "<=", 0.25)], [rb.LinearConstraint([1, 0], ">=", 0.75)], name="x_split"
    )
    y = symbolic.outputs
    symbolic.set_bounds(0, 1)
    symbolic.add_linear_constraint(y.sum() >= 0.8)
    symbolic.add((y[0] <= 0.25) | rb.LinearConstraint(torch.tensor([1.0, 0]), ">=", 0.75), name="x_split")
    assert repr(explicit.numeric()) == repr(symbolic.numeric())
    result = rb.project(symbolic, [0.5, 0.1])
    np.testing.assert_allclose([*result.y, result.distance], [0.75, 0.1, 0.25])
    assert result.choices.tolist() == [1]


def test_a_matrix_of_constraints():
    model = rb.DisjunctiveModel(2)
    model.add_linear_constraint(np.eye(2), "<=", [1, 2])
    model.add_linear_constraint([[1, 1], [0, 1]], ">=", model.parameter("least", 2))
    np.testing.assert_allclose(rb.project(model, [[5, 5], [0, -5]], least=[0, -1]).y, [[1, 2], [1, -1]])


def test_names_scales_and_integers(capsys):
    model = rb.DisjunctiveModel(["age", "income"], scale=[10, 2e4], integer=["age"])
    y = model.outputs
    model.set_bounds(lower={"age": 0, "income": 0}, upper={"age": 100})
    model.add(rb.implies(y["age"] < 18, y["income"] <= 5000), name="minors")
    out = rb.project(model, [[15.2, 50_000], [10.6, 6000], [17.4, 4000]]).y
    assert out.tolist() == [[18, 50_000], [11, 5000], [17, 4000]]
    rb.print_model(model)
    text = capsys.readouterr().out
    assert "0 <= age <= 100, integer, scale 10" in text and "minors: (age >= 18) | (income <= 5000)" in text


def test_pandas_is_read_by_name():
    table = pytest.importorskip("pandas").DataFrame({"b": [1.0, 5.0], "a": [10.0, 50.0]})
    model = rb.DisjunctiveModel(["a", "b"], scale=table.max())
    assert model.scale.tolist() == [50, 5]
    with pytest.raises(rb.ModelError, match="columns"):
        rb.project(model, table)
    with pytest.raises(rb.ModelError, match="index"):
        model.add(table.min() <= model.outputs)
    assert rb.project(model, table[list(model.names)]).y.tolist() == [[10, 1], [50, 5]]


def test_violation_refuses_columns_out_of_order_in_a_nonlinear_model():
    table = pytest.importorskip("pandas").DataFrame({"b": [1.0], "a": [3.0]})
    model = rb.DisjunctiveModel(["a", "b"])
    model.add(model.outputs["a"] ** 2 <= 4)
    with pytest.raises(rb.ModelError, match="columns"):
        model.violation(table)
    assert model.violation(table[["a", "b"]]).tolist() == [5]


def test_strict_conditions_on_large_whole_numbers():
    model = rb.DisjunctiveModel(3, integer=True)
    model.add([model.outputs[0] < 5_000_000, model.outputs[1] < model.outputs[2]])
    assert rb.project(model, [6e6, 7e6 + 0.2, 7e6 + 0.4]).y.tolist() == [4_999_999, 7e6, 7e6 + 1]


def test_a_refused_list_adds_nothing():
    model = rb.DisjunctiveModel(2)
    y = model.outputs
    with pytest.raises(rb.ModelError):
        model.add([y[0] <= 1, (y[0] == 0) | (y[1] == 0), (y[0] * y[1] <= 1) | (y[0] == 1)])
    assert not model.constraints and not model.rules


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda m, y: m.add_linear_constraint([1, 1, 1], "<=", 1), "3 coefficients, for 2 outputs"),
        (lambda m, y: m.add_linear_constraint([1, 1], "=<", 1), "sense"),
        (lambda m, y: m.add_linear_constraint([1, np.nan], "<=", 1), "NaN"),
        (lambda m, y: m.add_linear_constraint([1, 1], "<=", np.nan), "NaN"),
        (lambda m, y: m.add_linear_constraint([1, np.inf], "<=", 1), "infinite"),
        (lambda m, y: m.add_linear_constraint(np.eye(2), "<=", [1, 2, 3]), "shape"),
        (lambda m, y: m.set_bounds([0, 0, 0]), "shape"),
        (lambda m, y: m.set_bounds(np.nan), "NaN"),
        (lambda m, y: m.set_bounds(1, [2, 0]), r"y\[1\] has no value"),
        (lambda m, y: m.set_bounds(upper=m.parameter("p")), r"model\.add"),
        (lambda m, y: m.add((y[0] * y[1] <= 1) | (y[0] == 5)), r"y\[0\]\*y\[1\] <= 1 is nonlinear"),
        (lambda m, y: [m.add(rb.norm(y) <= 1, "ball"), m.add(y[0] != 0), rb.project(m, [1, 2])], '"ball".*is not so'),
        (lambda m, y: m.add(abs(y[0]) >= 1, soft=1.0), "not convex"),
        (lambda m, y: m.add(abs(y[0]) * y[1] <= 1), "not convex"),
        (lambda m, y: m.add((y[0] <= 0) | (y[0] >= 1), soft=1.0), "cannot be soft"),
        (lambda m, y: m.add(y <= 1, soft=-1.0), "positive"),
        (lambda m, y: [m.parameter("p"), m.variable("p")], "already has"),
        (lambda m, y: m.variable("v", lower=1, upper=0), "no value between"),
        (lambda m, y: m.minimize(y), "scalar"),
        (lambda m, y: rb.quad_form(y, np.eye(3)), "square matrix"),
        (lambda m, y: rb.project(m, [1, 2]).value("v"), "no variable"),
        (lambda m, y: [m.variable("v"), m.add(y[0] != 0), rb.project(m, [1, 2], formulation="cnf")], "hulls are"),
        (lambda m, y: m.add(y[0] + 1), "expected a constraint"),
        (lambda m, y: m.add(rb.DisjunctiveModel(2).outputs[0] <= 1), "another model"),
        (lambda m, y: m.add(y[0] <= rb.DisjunctiveModel(2).parameter("p")), "another model"),
        (lambda m, y: m.add((y[0] >= 1) != (y[1] >= 1)), "iff"),
        (lambda m, y: m.add((y[0] >= 1) == (y[1] >= 1)), "iff"),
        (lambda m, y: m.add(sum(y >= 1) <= 1), "at_most"),
        (lambda m, y: m.add_disjunction([[y[0] <= 0], [y[0] >= 1]]), "argument of its own"),
        (lambda m, y: rb.project(m, [1, 2], formulaton="dnf"), 'unknown parameter "formulaton"'),
        (lambda m, y: m.add_disjunction(), "at least one"),
        (lambda m, y: [m.add(y[0] <= 1, name="a"), m.add(y[1] <= 1, name="a")], "already taken"),
        (lambda m, y: [m.parameter("p", 2), m.parameter("p", 3)], "declared with shape"),
        (lambda m, y: m.parameter("norm"), "choose another"),
        (lambda m, y: m.parameter("p", (10**5, 10**5)), "limit"),
        (lambda m, y: y["age"], "no output is named"),
        (lambda m, y: rb.DisjunctiveModel(0), "outputs"),
        (lambda m, y: rb.DisjunctiveModel(10**9), "outputs"),
        (lambda m, y: rb.DisjunctiveModel(["a", "a"]), "share a name"),
        (lambda m, y: rb.DisjunctiveModel(2, scale=[1, 0]), "positive"),
        (lambda m, y: rb.DisjunctiveModel(["a"], integer=["b"]), "no output 'b'"),
        (lambda m, y: rb.DisjunctiveModel(2, integer=None), "integer takes names"),
        (lambda m, y: rb.project(m, [1, 2, 3]), "2 outputs"),
        (lambda m, y: rb.project(m, ["a", "b"]), "real numbers"),
        (lambda m, y: rb.project(m, [1, 2], heat=3), 'unknown parameter "heat"'),
        (lambda m, y: [m.parameter("heat"), rb.project(m, [1, 2])], 'missing parameter "heat"'),
        (lambda m, y: [m.parameter("heat"), rb.project(m, np.ones((3, 2)), heat=[1, 2])], r"needs \(\).*\(3,\)"),
        (lambda m, y: rb.DisjunctiveProjectionLayer(m)(torch.ones(2, 3)), "2 outputs"),
        (lambda m, y: rb.DisjunctiveProjectionLayer(m, leak=1.5), "from 0 to 1"),
        (lambda m, y: rb.DisjunctiveProjectionLayer(m, formulation="hull"), "one of"),
        (lambda m, y: rb.DisjunctiveProjectionLayer(m, max_nodes=0), "1 or more"),
        (lambda m, y: rb.DisjunctiveProjectionLayer(m, leek=0.1), 'unknown option "leek"'),
    ],
)
def test_mistakes_are_named(mistake, message):
    model = rb.DisjunctiveModel(2)
    with pytest.raises(rb.ModelError, match=message):
        mistake(model, model.outputs)


@pytest.mark.parametrize("name", ["sum", "mean", "max", "min", "cumsum"])
@pytest.mark.parametrize("where", [{}, {"axis": 0}, {"axis": -1}, {"dim": 1}], ids=str)
def test_reductions_follow_numpy(name, where):
    values, model = np.random.default_rng(0).normal(size=(2, 3, 2)), rb.DisjunctiveModel(12)
    expected, table = getattr(np, name)(abs(values), *where.values()), model.parameter("p", values.shape).abs()
    reduced = getattr(table, name)(**where) if "dim" in where else getattr(np, name)(table, **where)
    assert reduced.shape == expected.shape == getattr(table, name)(**where).shape
    model.add(model.outputs[: reduced.size] == getattr(table, name)(**where).flatten())
    np.testing.assert_allclose(rb.project(model, np.zeros(12), p=values).y[: reduced.size], expected.ravel())


def test_any_and_all_of_a_vector_comparison():
    model = rb.DisjunctiveModel(3)
    model.add([(model.outputs >= 1).any(), (model.outputs <= 2).all()])
    assert rb.project(model, [[0, 0.5, -1], [3, 0, 3]]).y.tolist() == [[0, 1, -1], [2, 0, 2]]


def test_a_newcomers_slips_are_named():
    model = rb.DisjunctiveModel(2)
    y, layer = model.outputs, rb.DisjunctiveProjectionLayer(model)
    model.add(y <= model.parameter("top"))
    for slip, remedy in [
        (lambda: model.add(y[0] <= 1, y[1] <= 1), r"model.add\(\[a, b\]\)"),
        (lambda: y % 10, "integer=True"),
        (lambda: max(y), "rb.maximum"),
        (lambda: rb.project([0, 0], model), "and then a prediction"),
        (lambda: layer.project([0, 0], top=1), "before it was made"),
    ]:
        with pytest.raises(rb.ModelError, match=remedy):
            slip()
