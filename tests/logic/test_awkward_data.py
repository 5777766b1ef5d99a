"""Features and columns as they come from real files."""

import datetime

import numpy as np
import pytest

from rulebound import ModelError, logic

pd = pytest.importorskip("pandas")
U, V = np.random.default_rng(0).random((2, 300))


def fit(x, labels):
    return logic.fit(x, labels, max_luts=100, seed=0, progress=False)


def test_a_radius_is_measured_from_a_value_below_the_least_seen():
    pytest.importorskip("pysat")
    frame = pd.DataFrame({"a": np.where(V < 0.1, np.nan, np.floor(U * 10) + 50)})
    circuit = fit(frame, frame.a > 52)
    assert logic.prove_robust(circuit, {"a": 0.0}, 52).holds
    assert logic.prove_robust(circuit, {"a": 0.0}, 53).counterexample == {"a": 53.0}


@pytest.mark.parametrize(
    ("x", "kind"),
    [
        (20_000_000 + (U * 8).astype(int), "double"),
        (48.858 + U * 1e-5, "double"),
        (U, "float"),
        (U * 255 // 1, "float"),
    ],
)
def test_c_takes_double_where_float_would_round_across_a_threshold(tmp_path, x, kind):
    fit(x[:, None], U > 0.5).to_c(tmp_path / "m.c")
    assert f"typedef {kind} m_feature;" in (tmp_path / "m.c").read_text()


@pytest.mark.parametrize("offset", [2**23, 2**25, -(2**24)])
def test_large_float32_values_get_the_same_answers_in_float64(offset):
    x = (offset + U * 40).astype(np.float32)[:, None]
    labels = x[:, 0] >= np.float32(offset + 16)
    circuit = fit(x, labels)
    assert np.array_equal(circuit.predict(x), labels)
    assert np.array_equal(circuit.predict(x.astype(np.float64)), labels)


@pytest.mark.parametrize("fill", [1e15, 9.97e36, -3.4e38])
def test_a_huge_fill_value_is_told_apart_and_leaves_the_other_thresholds(fill):
    x = np.where(V < 0.05, fill, U)[:, None]
    labels = U > 0.5
    labels[V < 0.05] = fill < 0
    assert (fit(x, labels).predict(x) == labels).mean() > 0.97


@pytest.mark.parametrize(
    "times",
    [
        pd.to_datetime(U * 1e9, unit="s", utc=True),
        pd.period_range("2020", periods=len(U), freq="D"),
        [datetime.date(2020, 1, 1 + k % 28) for k in range(len(U))],
    ],
)
def test_dates_of_every_kind_are_refused(times):
    with pytest.raises(ModelError, match="dates or times"):
        fit(pd.DataFrame({"t": times, "u": U}), U > 0.5)


def test_a_column_that_has_changed_its_type_is_refused():
    frame = pd.DataFrame({"kids": np.array(["0", "1", "2", "3+"])[(U * 4).astype(int)], "owner": V > 0.5})
    circuit = fit(frame, frame.kids == "1")
    assert circuit.predict(pd.DataFrame({"kids": ["1", None], "owner": [1, 0]}))[0]
    with pytest.raises(ModelError, match="held text"):
        circuit.predict(pd.DataFrame({"kids": [0, 1], "owner": True}))
    with pytest.raises(ModelError, match="True and False"):
        circuit.predict({"kids": "1", "owner": 0.5})


@pytest.mark.parametrize("form", [np.asarray, pd.DataFrame])
def test_a_wide_table_is_not_taken_for_pixels(form):
    x = np.column_stack([np.random.default_rng(1).random((len(U), 70)) < 0.2, np.where(V < 0.2, U, U * 200)])
    small = form(x[x[:, -1] < 1][:1])
    assert fit(form(x), x[:, -1] > 50).predict(small).tolist() == [False]


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_the_estimator_reads_an_array_as_it_reads_the_frame():
    pytest.importorskip("sklearn")
    frame = pd.DataFrame({"a": np.where(V < 0.2, np.nan, U * 10 + 5)})
    model = logic.CircuitClassifier(30, random_state=0).fit(frame, frame.a.isna())
    assert model.predict(np.array([[0.0], [np.nan], [7.0]])).tolist() == [False, True, False]


@pytest.mark.parametrize("is_rare", [lambda value: value > 3.1, lambda value: abs(value - 0.7) < 0.004])
def test_a_rare_class_between_quantiles_is_found(is_rare):
    x = np.random.default_rng(0).normal(size=(20_000, 3))
    labels = np.where(is_rare(x[:, 1]), 2, x[:, 0] > 0)
    assert (fit(x, labels).predict(x)[labels == 2] == 2).mean() > 0.95


def test_a_tiny_budget_keeps_every_class():
    x = np.random.default_rng(0).integers(256, size=(3000, 8))
    labels = np.digitize(x[:, 0], [85, 170])
    circuit = logic.fit(x, labels, max_luts=16, seed=0, progress=False)
    assert circuit.summary().luts <= 16 and (circuit.predict(x) == labels).mean() > 0.95


def test_the_largest_floats_are_features_too():
    x = np.column_stack([np.where(U > 0.5, 1.7e308, -1.7e308), V])
    assert (fit(x, U > 0.5).predict(x) == (U > 0.5)).all()
