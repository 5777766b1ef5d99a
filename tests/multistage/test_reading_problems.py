"""Problems from StochOptFormat."""

import contextlib
import copy
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rulebound as rb
from rulebound import multistage as ms
from tests.multistage.test_reading_stages import JUNK, affine, bound, places


def subproblem(price, capacity=4, efficiency=1):
    """Meet the demand `d` from stock, or buy at `price`."""
    rows = [bound("out", "Interval", lower=0, upper=capacity), bound("x", "GreaterThan", lower=0)]
    rows.append({"function": affine(out=1, into=-1, x=-efficiency, d=1), "set": {"type": "EqualTo", "value": 0}})
    model = {"version": {"major": 1, "minor": 7}, "variables": [{"name": name} for name in ("into", "out", "x", "d")]}
    model |= {"objective": {"sense": "max", "function": affine(x=-price)}, "constraints": rows}
    return {"state_variables": {"x": {"in": "into", "out": "out"}}, "random_variables": ["d"], "subproblem": model}


def node(name, demands, **successors):
    realizations = [{"support": {"d": demand}, "probability": 1 / len(demands)} for demand in demands]
    return {"subproblem": name, "realizations": realizations, "successors": successors}


SUBPROBLEMS = {"cheap": subproblem(1), "dear": subproblem(5, capacity=2), "lossy": subproblem(2, efficiency=0.5)}


def document(first, **nodes):
    root = {"state_variables": {"x": 0}, "successors": first}
    return {"version": {"major": 1, "minor": 0}, "root": root, "nodes": nodes, "subproblems": SUBPROBLEMS}


def read(folder, content):
    (folder / "problem.sof.json").write_text(json.dumps(content))
    return ms.Problem.from_stochoptformat(folder / "problem.sof.json")


def by_dynamic_programming(content):
    """Whole stocks suffice, since demands and capacities are whole."""
    prices, capacities = {"cheap": 1, "dear": 5, "lossy": 4}, {"cheap": 4, "dear": 2, "lossy": 4}
    values = {name: [0.0] * 5 for name in content["nodes"]}

    def ahead(item, stock):
        return sum(chance * values[name][stock] for name, chance in item["successors"].items())

    def best(item, stock, demand):
        kept = range(max(stock - demand, 0), capacities[item["subproblem"]] + 1)
        return min(prices[item["subproblem"]] * (out + demand - stock) + ahead(item, out) for out in kept)

    for _ in range(200):
        values = {
            name: [
                sum(r["probability"] * best(item, s, r["support"]["d"]) for r in item["realizations"]) for s in range(5)
            ]
            for name, item in content["nodes"].items()
        }
    return ahead(content["root"], 0)


GRAPHS = {
    "line": document({"a": 1}, a=node("cheap", [1], b=0.9), b=node("dear", [2, 3], c=0.5), c=node("lossy", [1, 4])),
    "markov": document(
        {"a": 0.4, "b": 0.6},
        a=node("cheap", [1, 2], c=0.9, d=0.1),
        b=node("cheap", [1, 2], c=0.05, d=0.95),
        c=node("dear", [2, 4]),
        d=node("lossy", [0]),
    ),
    "early end": document(
        {"a": 0.8}, a=node("cheap", [1], b=0.5, c=0.5), b=node("lossy", [1], c=0.7), c=node("dear", [2])
    ),
    "one cycle": document(
        {"a": 1}, a=node("lossy", [1], b=1), b=node("cheap", [0, 2], c=1), c=node("dear", [2, 3], b=0.8)
    ),
    "two cycles": document({"a": 1}, a=node("cheap", [1, 2], a=0.3, b=0.5), b=node("dear", [2, 3], a=0.2, b=0.5)),
}


@pytest.mark.parametrize("name", GRAPHS)
def test_a_graph_has_the_optimum_that_its_arcs_give(tmp_path, name):
    value = ms.lower_bound(read(tmp_path, GRAPHS[name])).value
    assert value == pytest.approx(by_dynamic_programming(GRAPHS[name]), rel=2e-6)


@pytest.mark.parametrize(("name", "optimum"), [("news_vendor", -5), ("electric", 381.85333)])
def test_the_published_files_have_their_optima(cases, name, optimum):
    problem = ms.Problem.from_stochoptformat(cases / "stochoptformat" / f"{name}.sof.json")
    assert ms.lower_bound(problem).value == pytest.approx(optimum)


def test_nodes_become_outcomes_that_say_which_they_are(tmp_path):
    problem = read(tmp_path, GRAPHS["markov"])
    assert list(problem.uncertainty_shapes) == ["d", "node", "subproblem[0]", "subproblem[1]"]
    assert ms.myopic(problem, [[[2, 0, 1, 0], [4, 0, 1, 0]], [[1, 1, 1, 0], [3, 1, 0, 1]]]) == pytest.approx([22, 13])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GRAPHS["line"] | {"version": {"major": 2}}, "only version 1"),
        (SUBPROBLEMS["cheap"]["subproblem"], "the field 'root' is missing"),
        (document({}), "the root has no successor"),
        (document({"a": 1}, a=node("cheap", [1], z=1)), 'node "a": its successor "z" is not among'),
        (document({"a": 1}, a=node("cheap", [1], a=1)), "never ends"),
        (document({"a": 1}, a=node("cheap", [1], a=1.5)), "sum to 1.5"),
        (document({"a": 1}, a=node("free", [1])), "there is no subproblem 'free'"),
        (document({"a": 1}, a=node("cheap", [])), r"each realization must give \['d'\]"),
        (GRAPHS["line"] | {"root": {"state_variables": {"y": 0}, "successors": {"a": 1}}}, "are not the root's"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_cannot_be_taken_says_why(tmp_path, content, message):
    with pytest.raises(rb.ModelError, match=message):
        read(tmp_path, content)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 400), st.booleans(), JUNK), min_size=1, max_size=2))
def test_a_damaged_file_is_read_or_refused_cleanly(tmp_path_factory, damage):
    content = copy.deepcopy(GRAPHS["markov"])
    for position, remove, junk in damage:
        spots = list(places(content))
        parent, key = spots[position % len(spots)]
        parent.pop(key) if remove else parent.__setitem__(key, copy.copy(junk))
    with contextlib.suppress(rb.ModelError):
        assert read(tmp_path_factory.getbasetemp(), content).state_names == ["x"]


def test_a_limit_on_an_incoming_state_is_a_constraint(tmp_path):
    content = copy.deepcopy(document({"a": 1}, a=node("cheap", [1], b=1), b=node("dear", [3])))
    content["subproblems"]["dear"]["subproblem"]["constraints"].append(bound("into", "LessThan", upper=1))
    assert ms.lower_bound(read(tmp_path, content)).value == pytest.approx(2 * 1 + 2 * 5)
