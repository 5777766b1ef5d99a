"""Linear stages from MathOptFormat, and files that are wrong."""

import contextlib
import copy
import gzip
import json
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rulebound as rb
from rulebound import multistage as ms


def affine(constant=0, **terms):
    terms = [{"coefficient": value, "variable": name} for name, value in terms.items()]
    return {"type": "ScalarAffineFunction", "terms": terms, "constant": constant}


def bound(name, kind, **fields):
    return {"function": {"type": "Variable", "name": name}, "set": {"type": kind, **fields}}


TWICE_SOLD = {"type": "ScalarNonlinearFunction", "root": {"type": "node", "index": 1}}
TWICE_SOLD["node_list"] = [{"type": "*", "args": [2, "sold"]}]
BALANCE = {
    "name": "balance",
    "function": affine(x_out=1, x_in=-1, w=-1, sold=1),
    "set": {"type": "LessThan", "upper": 0},
}
DOCUMENT = {
    "version": {"major": 1, "minor": 7},
    "variables": [{"name": name} for name in ("sold", "x_out", "w", "x_in")],
    "objective": {"sense": "max", "function": affine(1, sold=3, x_out=2)},
    "constraints": [
        bound("x_in", "EqualTo", value=99),
        bound("w", "Parameter", value=99),
        {"function": affine(w=2), "set": {"type": "EqualTo", "value": 99}},
        bound("x_out", "Interval", lower=0, upper=4),
        BALANCE,
        {"function": TWICE_SOLD, "set": {"type": "Interval", "lower": 0, "upper": 5}},
    ],
}
ROLES = {"states": {"x_in": "x_out"}, "uncertainties": ["w"]}


def read(folder, document, **roles):
    file = folder / "stage.mof.json"
    file.write_bytes(document if isinstance(document, bytes) else json.dumps(document).encode())
    return ms.Stage.from_mathoptformat(file, **ROLES | roles)


def test_a_stage_is_read_without_its_sample_values(tmp_path):
    text = json.dumps(DOCUMENT)
    (tmp_path / "stage.mof.json.gz").write_bytes(gzip.compress(text.encode()))
    stages = [read(tmp_path, text.encode(encoding)) for encoding in ("utf-8", "utf-8-sig", "utf-16")]
    for stage in [*stages, ms.Stage.from_mathoptformat(tmp_path / "stage.mof.json.gz", **ROLES)]:
        assert ms.myopic(ms.Problem([stage], [1]), [[[1]], [[3]], [[20]]]) == pytest.approx([-7, -11.5, -16.5])


def optimum(folder, cost, *constraints, names="xyz"):
    """Of a model whose variables lie from −5 to 5."""
    boxes = [bound(name, "Interval", lower=-5, upper=5) for name in names]
    document = DOCUMENT | {"variables": [{"name": name} for name in names], "constraints": [*boxes, *constraints]}
    stage = read(folder, document | {"objective": {"sense": "min", "function": cost}}, states={}, uncertainties=[])
    return ms.myopic(ms.Problem([stage]), np.zeros((1, 1, 0))).item()


def vector(kind, *outputs, **fields):
    """Each output is a variable's name or a number."""
    named = [(k, name) for k, name in enumerate(outputs, 1) if isinstance(name, str)]
    terms = [{"output_index": k, "scalar_term": {"coefficient": 1, "variable": name}} for k, name in named]
    constants = [0 if isinstance(output, str) else output for output in outputs]
    function = {"type": "VectorAffineFunction", "terms": terms, "constants": constants}
    return {"function": function, "set": {"type": kind, **fields}}


def call(operator, *args):
    return {"type": operator, "args": list(args)}


def nonlinear(root):
    return {"type": "ScalarNonlinearFunction", "root": root, "node_list": []}


BINARY, AT_MOST_ONE = bound("z", "ZeroOne"), {"type": "LessThan", "upper": 1}
SETS = {
    "one norm": (affine(x=-2, y=3), [vector("NormOneCone", 2, "x", "y", dimension=3)], -6),
    "max norm": (affine(x=-2, y=3), [vector("NormInfinityCone", 2, "x", "y", dimension=3)], -10),
    "exponential": (affine(x=-1), [vector("ExponentialCone", "x", 2, 3)], -2 * math.log(1.5)),
    "entropy": (affine(x=-1), [vector("ExponentialCone", "x", "y", 3)], -3 / math.e),
    "on one": (affine(x=-1, z=-6), [BINARY, vector("Indicator", "z", "x", set=AT_MOST_ONE, activate_on="one")], -7),
    "on zero": (affine(x=-1, z=3), [BINARY, vector("Indicator", "z", "x", set=AT_MOST_ONE, activate_on="zero")], -2),
    "semi": (affine(x=1), [bound("x", "Semicontinuous", lower=2.5, upper=4), bound("x", "GreaterThan", lower=1)], 2.5),
    "semi off": (affine(x=1), [bound("x", "Semicontinuous", lower=2.5, upper=4)], 0),
    "semi whole": (affine(x=-1), [bound("x", "Semiinteger", lower=2, upper=4.5)], -4),
    "sos1": (affine(x=1, y=-3, z=2), [vector("SOS1", *"xyz", weights=[1, 2, 3])], -15),
    "sos2": (affine(x=1, y=-3, z=2), [vector("SOS2", *"xyz", weights=[2, 1, 3])], -20),
    "box": (affine(x=1, y=-1), [vector("HyperRectangle", *"xy", lower=[-1, 0], upper=[1, 2])], -3),
    "parameter": (nonlinear(call("*", "x", "y")), [bound("y", "Parameter", value=3), bound("x", "Integer")], -15),
}


@pytest.mark.parametrize("name", SETS)
def test_sets_mean_what_they_do_in_jump(tmp_path, name):
    cost, constraints, expected = SETS[name]
    assert optimum(tmp_path, cost, *constraints) == pytest.approx(expected, abs=1e-6)
    stage = ms.Stage.from_mathoptformat(tmp_path / "stage.mof.json")
    assert ms.lower_bound(ms.Problem([stage])).value == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(("x", "y"), [(0.5, 2.0), (0.5, -2.0), (3.0, 0.0)])
def test_functions_mean_what_they_do_in_jump(tmp_path, x, y):
    values = {"log10": math.log10(x), "log2": math.log2(x), "log1p": math.log1p(x), "inv": 1 / x, "exp2": 2**x}
    values |= {"expm1": math.expm1(x), "sinh": math.sinh(x), "cosh": math.cosh(x), "deg2rad": math.radians(x)}
    parts = [call(name, "x") for name in values] + [call("atan", "x", "y"), call("atan", call("-", "x"), -1)]
    expected = [*values.values(), math.atan2(x, y), math.atan2(-x, -1)]
    cost = nonlinear(call("-", 1, *(call("*", k, part) for k, part in enumerate(parts, 1))))
    found = optimum(tmp_path, cost, bound("x", "EqualTo", value=x), bound("y", "EqualTo", value=y))
    assert found == pytest.approx(1 - np.arange(1, len(parts) + 1) @ expected)


def test_a_cone_is_written_as_a_cone(tmp_path):
    stage = ms.Stage()
    x, radius = stage.variable("x", 2), stage.uncertainty("radius")
    stage.add([2 * rb.norm(x) <= radius, x[0] <= radius])
    stage.minimize(rb.norm(x - [6, 8]))
    path = ms.rollout(ms.Problem([stage]), np.zeros((1, 1, 0)), [[[4]]])
    path.subproblems(0)[0].write(file := tmp_path / "cone.mof.json")
    rows = [row for row in json.loads(file.read_text())["constraints"] if row["function"]["type"] != "Variable"]
    assert [(row["function"]["type"], row["set"]["type"]) for row in rows] == [
        ("VectorAffineFunction", "SecondOrderCone"),
        ("ScalarAffineFunction", "LessThan"),
        ("VectorAffineFunction", "SecondOrderCone"),
    ]
    assert ms.myopic(ms.Problem([ms.Stage.from_mathoptformat(file)]), np.zeros((1, 1, 0))) == pytest.approx([8])


def with_constraint(constraint):
    return DOCUMENT | {"constraints": [constraint]}


@pytest.mark.parametrize(
    ("document", "roles", "message"),
    [
        (b"", {}, "is not JSON"),
        (b"[" * 100_000, {}, "is not JSON"),
        ([], {}, "not valid MathOptFormat"),
        (DOCUMENT | {"version": {"major": 2}}, {}, "only version 1"),
        ({"version": {"major": 1}}, {}, "the field 'variables' is missing"),
        (DOCUMENT, {"states": {"x_in": "x_end"}}, 'no variable "x_end"; there are sold, x_out'),
        (DOCUMENT, {"uncertainties": ["x_in"]}, '"x_in" is given more than once'),
        (DOCUMENT, {"uncertainties": "w"}, "uncertainties="),
        (with_constraint(bound("sold", "AllDifferent", dimension=1)), {}, "constraint 1: the set AllDifferent"),
        (with_constraint(bound("sold", "Interval", lower=2, upper=1)), {}, '"sold" has no value between'),
        (with_constraint(BALANCE | {"function": affine(y=1)}), {}, "\"balance\": 'y' is not among"),
        (with_constraint(BALANCE | {"function": affine(sold="1")}), {}, "expected a number"),
        (
            with_constraint(BALANCE | {"function": TWICE_SOLD | {"node_list": [TWICE_SOLD["root"]]}}),
            {},
            "refers to itself",
        ),
        (with_constraint(BALANCE | {"function": TWICE_SOLD | {"node_list": [{"type": "erf"}]}}), {}, '"erf" is not'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_taken_says_why(tmp_path, document, roles, message):
    with pytest.raises(rb.ModelError, match=message):
        read(tmp_path, document, **roles)


def places(value):
    for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


WORDS = st.sampled_from(
    ["sold", "w", "x_in", "Variable", "node", "^", "/", "abs", "ZeroOne", "Zeros", "VectorOfVariables"]
)
JUNK = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), WORDS, st.just(10**400), st.lists(WORDS), st.just({})
)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 200), st.booleans(), JUNK), min_size=1, max_size=3))
def test_a_damaged_file_is_read_or_refused_cleanly(tmp_path_factory, damage):
    document = copy.deepcopy(DOCUMENT)
    for position, remove, junk in damage:
        spots = list(places(document))
        parent, key = spots[position % len(spots)]
        parent.pop(key) if remove else parent.__setitem__(key, copy.copy(junk))
    with contextlib.suppress(rb.ModelError, rb.SolverError):
        stage = read(tmp_path_factory.getbasetemp(), document)
        assert list(stage.states) == ["x_out"]
        ms.Problem([stage], [1])
