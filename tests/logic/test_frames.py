"""Data frames, from fitting to the exports."""

import pickle

import numpy as np
import pytest
import torch

from rulebound import ModelError, logic
from tests.logic.helpers import hard_counts
from tests.logic.test_export import build, run

pd = pytest.importorskip("pandas")
HOSTILE = "x */ int y; /* ??/\n`define größe \\"


@pytest.fixture(scope="module")
def table():
    rng, count = np.random.default_rng(0), 1200
    frame = pd.DataFrame(
        {
            "age": rng.integers(18, 90, count),
            "income": np.where(rng.random(count) < 0.2, np.nan, rng.lognormal(10, 1, count)),
            "owner": rng.random(count) < 0.5,
            HOSTILE: rng.choice(np.array(["a", HOSTILE, "c", "d", None], object), count),
            "size": pd.Categorical(rng.choice(["S", "M", "L"], count), ["S", "M", "L"], ordered=True),
            7: pd.array(rng.choice(np.array([1, 2, None], object), count), "Int64"),
        }
    )
    votes = (
        (frame.age > 50) * 1
        + frame.income.isna()
        + frame.owner
        + frame[HOSTILE].isin(["a", "d"])
        + (frame["size"] == "L")
    )
    return frame, np.where(votes >= 3, "take */", "leave")


@pytest.fixture(scope="module")
def circuit(table):
    frame, labels = table
    return logic.fit(
        frame[:900], labels[:900], max_luts=60, seed=0, increasing=["age", "size", "owner"], progress=False
    )


def test_every_kind_of_column_is_learned_and_matched_by_name(tmp_path, table, circuit):
    frame, labels = table
    found = circuit.predict(frame)
    assert (found == labels)[900:].mean() > 0.97
    circuit.save(tmp_path / "model.circuit")
    for other in (logic.Circuit.load(tmp_path / "model.circuit"), pickle.loads(pickle.dumps(circuit))):
        for x in (frame.iloc[:, ::-1].assign(extra="?"), frame.to_numpy(), circuit.encode(frame)):
            np.testing.assert_array_equal(other.predict(x), found)
    assert circuit.predict(frame.iloc[5]) == circuit.predict(dict(frame.iloc[5])) == found[5]
    unknown, missing = frame.copy(), frame.copy()
    unknown[HOSTILE], missing[HOSTILE] = "new", None
    np.testing.assert_array_equal(circuit.counts(unknown), circuit.counts(missing))
    assert (circuit.encode(frame.assign(income=-1e9))[:, 1] == frame.income[:900].min()).all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda frame: frame.drop(columns="owner"), "lacks the columns 'owner'"),
        (lambda frame: frame.assign(age=np.nan), "'age' is missing"),
        (lambda frame: frame.assign(age="old"), "'age' held numbers"),
        (lambda frame: pd.concat([frame, frame.age], axis=1), "2 columns named 'age'"),
    ],
)
def test_wrong_frames_are_refused(table, circuit, change, message):
    with pytest.raises(ModelError, match=message):
        circuit.predict(change(table[0]))


def test_exports_say_how_to_encode_and_keep_names_as_text(tmp_path, table, circuit):
    frame, features = table[0][:50], circuit.encode(table[0][:50])
    text = "\n".join(" ".join(map(repr, row)) for row in features.tolist())
    found = np.loadtxt(run(build(circuit, tmp_path, "-DMODEL_MAIN"), input=text).splitlines(), int)
    np.testing.assert_array_equal(found[:, 1:], circuit.counts(frame))
    for pipeline in (0, 2):
        module = circuit.to_verilog(tmp_path / "model.v", pipeline=pipeline)
        circuit.to_testbench(tmp_path / "bench.v", module, frame)
        run("iverilog", "-Wall", "-o", "bench", "model.v", "bench.v", cwd=tmp_path)
        assert "PASS: 50 samples" in run("vvp", "bench", cwd=tmp_path)
    assert [module.formats[feature].bits for feature in (0, 2, 3, 4)] == [7, 1, 3, 2]
    rounded = [
        [form.encode(value) / form.divisor for form, value in zip(module.formats, row, strict=True)] for row in features
    ]
    np.testing.assert_array_equal(circuit.counts(np.array(rounded)), circuit.counts(frame))
    for source in ("model.c", "model.v"):
        assert all(
            line in (tmp_path / source).read_text() for line in ('is the column "age"', '3 for "L"', 'label "leave"')
        )


def test_proofs_speak_in_columns(table, circuit):
    frame = table[0]
    assert all(logic.prove_monotone(circuit, name).holds for name in ("age", "size", "owner"))
    for name in ("age", "size", "owner"):
        pair = logic.prove_monotone(circuit, name, decreasing=True).counterexample
        assert (
            circuit.predict(pair).tolist() == ["leave", "take */"]
            and len(pair.drop(columns=name).drop_duplicates()) == 1
        )
    with pytest.raises(ModelError, match="no order"):
        logic.prove_monotone(circuit, HOSTILE)
    row = int(np.argmax(circuit.predict(frame.assign(age=18)) != circuit.predict(frame.assign(age=89))))
    for x in (frame.iloc[[row]], frame.iloc[row], dict(frame.iloc[row]), frame.to_numpy()[row]):
        assert logic.prove_robust(circuit, x, 0).holds
        moved = logic.prove_robust(circuit, x, {"age": 80}).counterexample
        assert type(moved) is type(x) and circuit.predict(moved) != circuit.predict(x)
        assert (circuit.encode(moved) != circuit.encode(x)).reshape(-1).tolist() == [True] + [False] * 5


def test_an_encoder_gives_each_column_the_bits_it_needs(table):
    frame = table[0]
    encoder = logic.ThermometerEncoder.fit(frame, 31)
    assert encoder(frame).shape == (1200, 31 + 31 + 1 + 4 + 2 + 2)
    net = logic.LogicNet(6, [90, 30], 3, encoder=encoder, init="gaussian", straight_through=True)
    fresh = logic.LogicNet(
        6, [90, 30], 3, encoder=logic.ThermometerEncoder.fit(frame[::-1].assign(age=frame.age + 1), 31)
    )
    fresh.load_state_dict(net.state_dict())
    expected = hard_counts(torch.nn.Sequential(*net.steps()[1:]), encoder(encoder.features(frame)))
    for model in (net, fresh, pickle.loads(pickle.dumps(net))):
        np.testing.assert_array_equal(logic.to_circuit(model).counts(frame.iloc[:, ::-1]), expected)
        torch.testing.assert_close(
            model(frame.iloc[:, ::-1]), logic.to_circuit(net).scores(encoder.features(frame)).float()
        )


def test_the_estimator_takes_frames(table):
    pytest.importorskip("sklearn")
    frame, labels = table[0].drop(columns=7)[:240], table[1][:240]
    model = logic.CircuitClassifier(50, random_state=0).fit(frame, labels)
    assert model.score(frame.iloc[:, ::-1], labels) > 0.9 and list(model.feature_names_in_) == list(frame)


def test_a_module_packs_no_sample_whose_features_could_be_misread(tmp_path):
    frame = pd.DataFrame({"a": [0, 1, 2, 3], "b": [3, 2, 0, 1]})
    circuit = logic.to_circuit(logic.LogicNet(2, [4], 2, encoder=logic.ThermometerEncoder.fit(frame, 3)))
    module, reordered = circuit.to_verilog(tmp_path / "model.v"), frame.iloc[1, ::-1]
    assert module.pack(circuit.encode(reordered)) == 1 + (2 << module.offsets[1])
    for sample, message in (reordered, "not by name"), ([1, 2, 3], "2 features"), ([1, np.nan], "Feature 1 is NaN"):
        with pytest.raises(ModelError, match=message):
            module.pack(sample)
