import contextlib
import json
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import rulebound as rb
from rulebound import multistage as ms
from rulebound.multistage.policies.compiled import compile_policy
from rulebound.problems import hydro
from rulebound.problems._tables import read_table

TABLE = [[120.5, 80, 0.004], [1050, 7.25, 35]]


@pytest.mark.parametrize(
    "text",
    [
        "120.5,80,0.004\n1050,7.25,35\n",
        "\ufeff120.5,80,4E-03\r\n1050,7.25,35\r\n,,\r\n\r\n",
        "120,5;80;0,004\n1050;7,25;35",
        "sep=;\nInflows, in m3/s;;\n;;\nWet;Normal;Dry\n120,5;80;0,004;\n\n1050;7,25;35;\n",
        "Inflows 2024; Bolivia\n120.5\t80\t0.004\n1050\t7.25\t35",
        ',"120.5", "80",0.4%\r,1050 ,7.25,+35\r',
        '"120,5",80,"0,004"\n1050,"7,25",35',
    ],
)
def test_tables_read_as_spreadsheets_save_them(tmp_path, text):
    (tmp_path / "table.csv").write_bytes(text.encode())
    np.testing.assert_allclose(read_table(tmp_path / "table.csv"), TABLE)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no numbers"),
        (b"1,2\n3\n", "line 2, column 2: expected a number, but found an empty cell"),
        (b"1,2\n3,#N/A\n", "line 2, column 2: expected a number, but found '#N/A'"),
        (b"1,,2\n3,,4\n", "line 1, column 2: expected a number, but found an empty cell"),
        (b"Jan,2\nFeb,4\n", "line 1, column 1"),
        (b"1,2\nnan,4\n", "found 'nan'"),
        (b'"1,050",2\n', "thousands separator"),
        (b"1.050;2,5\n", "thousands separator"),
        (b"0,1,2\n5,6,9\n", "as a header does"),
        ("1,2".encode("utf-16"), "not UTF-8"),
    ],
)
def test_doubtful_tables_say_what_is_wrong(tmp_path, content, message):
    (tmp_path / "table.csv").write_bytes(content)
    with pytest.raises(rb.ModelError, match=message):
        read_table(tmp_path / "table.csv")


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(st.text('0123456789,,,;;.\n\n\t "e-%x\0', max_size=30))
def test_any_text_is_a_table_or_refused_cleanly(tmp_path_factory, text):
    file = tmp_path_factory.getbasetemp() / "table.csv"
    file.write_text(text)
    with contextlib.suppress(rb.ModelError):
        table = read_table(file)
        assert table.ndim == 2 and np.isfinite(table).all()


@pytest.fixture
def case3(cases, tmp_path):
    for name in ("hydro.json", "inflows.csv", "scenarioprobability.csv", "DCPPowerModel.mof.json"):
        shutil.copyfile(cases / "hydro" / "case3" / name, tmp_path / name)
    return tmp_path


def test_scenario_probabilities_and_letter_case(case3):
    (case3 / "inflows.csv").rename(case3 / "Inflows.CSV")
    problem = hydro.load(case3, stages=14)
    draws = problem.sample(100, seed=0, stratified=True)[..., 0]
    assert problem.initial_state == [0.18]
    assert [(draws[:, 13] == inflow).sum() for inflow in (105, 70, 35)] == [30, 40, 30]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("scenarioprobability.csv", "0.3,0.3,0.3", r"scenarioprobability\.csv: .*must sum to one"),
        ("scenarioprobability.csv", "0.5,0.5", "3 outcomes"),
        ("hydro.json", "{}", "Hydrogenerators"),
        ("hydro.json", json.dumps({"Hydrogenerators": [{"initial_volume": 0}] * 2}), "3 columns.*2 reservoirs"),
        ("inflows.csv", None, r"has no inflows\.csv"),
    ],
)
def test_a_wrong_case_names_its_file(case3, name, content, message):
    (case3 / name).write_text(content) if content else (case3 / name).unlink()
    with pytest.raises(rb.ModelError, match=message):
        hydro.load(case3)


def test_bolivia_s_inflows_and_a_policy_that_beats_the_myopic_one(cases):
    folder = cases / "hydro" / "bolivia"
    problem, table = hydro.load(folder, stages=50), np.loadtxt(folder / "inflows.csv", delimiter=",")
    scenarios = problem.sample(15, seed=0, stratified=True)
    assert sorted(scenarios[:, 49].tolist()) == sorted(table[1, k::15].tolist() for k in range(15))
    assert not problem.initial_state.any()

    torch.manual_seed(0)
    policy = hydro.make_policy(problem)
    ms.train(problem, policy, num_batches=80, batch_size=6)
    report, highs = ms.evaluate(problem, policy, scenarios), hydro.load(folder, stages=50, solver="highs")
    assert report.violation_share < 0.01 and report.cost < ms.myopic(problem, scenarios).mean()
    assert np.all(ms.perfect_foresight(problem, scenarios[:2]) <= report.costs[:2])
    np.testing.assert_allclose(ms.evaluate(highs, policy, scenarios[:2]).costs, report.costs[:2], rtol=1e-6)


def test_every_target_of_the_hydro_policy_can_be_met():
    problem = hydro.cascade(12)
    policy = hydro.make_policy(problem)
    torch.nn.init.normal_(policy.head.weight, std=0.3)
    assert ms.evaluate(problem, policy, problem.sample(50, seed=0)).violation_share < 1e-9


def test_the_hydro_policy_prefers_even_releases():
    policy, dry = hydro.make_policy(hydro.cascade(2)), torch.zeros(2, 2, 3, dtype=torch.float64)
    volumes = torch.zeros(2, 3, 3, dtype=torch.float64)
    volumes[..., 2] = torch.tensor([[20, 10, 0], [20, 0, 0]])
    even, sudden = policy.preference(dry, volumes)
    assert even > 0 and sudden == pytest.approx(2 * even)


def test_the_policy_decides_alike_in_torch_and_as_kernels():
    policy = hydro.make_policy(problem := hydro.cascade(6))
    torch.nn.init.normal_(policy.head.weight, std=0.2)
    with_gradient = ms.rollout(problem, policy, scenarios := problem.sample(20, seed=0))
    with torch.no_grad():
        without = ms.rollout(problem, policy, scenarios)
    assert compile_policy(policy, problem, gradient=False) and not compile_policy(policy, problem, gradient=True)
    torch.testing.assert_close([without.proposals, without.targets], [with_gradient.proposals, with_gradient.targets])
