"""The library solvers under limits, interrupts, forks and bad options."""

import os
import signal
import subprocess
import sys
import threading
import time

import highspy
import numpy as np
import pytest
from scipy import sparse

from rulebound._runtime.tasks import share_out
from rulebound.errors import ModelError
from rulebound.programs.affine import Affine
from rulebound.programs.program import Instance, Program
from rulebound.programs.recourse import Functions, Recourse, Tasks
from rulebound.programs.status import FEASIBLE, OPTIMAL, UNKNOWN
from rulebound.solvers.libraries import piqp, workers
from rulebound.solvers.libraries.clarabel import Clarabel
from rulebound.solvers.libraries.cut_highs import CutHighs
from rulebound.solvers.libraries.highs import Highs


def market_split(m, n):
    """Cornuéjols and Dawande's instances: a point is found at once, and with 6 rows a proof takes hours."""
    weights = np.random.default_rng(0).integers(1, 100, (m, n)).astype(float)
    matrix, half = np.hstack([weights, np.eye(m), -np.eye(m)]), weights.sum(1) // 2
    rows, columns = np.nonzero(matrix)
    lower, upper = np.r_[np.zeros(n + 2 * m), half], np.r_[np.ones(n), np.full(2 * m, np.inf), half]
    is_choice = np.arange(n + 2 * m) < n
    return Instance(rows, columns, matrix[rows, columns], lower, upper, 1.0 * ~is_choice, is_choice), matrix, half


def quadratic(n):
    rng = np.random.default_rng(0)
    matrix = sparse.coo_matrix((rng.random(8 * n), (np.arange(8 * n) // 8, rng.integers(n, size=8 * n))), (n, n))
    matrix, identity, bound = matrix.tocsr().tocoo(), (np.arange(n), np.arange(n), np.ones(n)), np.full(2 * n, 0.1)
    return Instance(matrix.row, matrix.col, matrix.data, -bound, bound, rng.normal(size=n), None, identity)


@pytest.mark.parametrize("options", [{"time_limit": 0.2}, {"mip_max_nodes": 3}, {"mip_abs_gap": 1e4}])
def test_a_limit_gives_the_best_point_so_far(options):
    program, matrix, half = market_split(6, 50)
    answer = Highs(options).solve(program)
    assert answer.status == FEASIBLE and set(answer.x[:50]) <= {0, 1} and answer.x.min() >= 0
    np.testing.assert_allclose(matrix @ answer.x, half)


def test_every_solve_has_the_same_time_limit(monkeypatch):
    seen, run = [], highspy.Highs.run
    monkeypatch.setattr(
        highspy.Highs, "run", lambda h: seen.append((h.getOptionValue("time_limit")[1], h.getRunTime())) or run(h)
    )
    highs = Highs({"time_limit": 0.05})
    for _ in range(3):
        highs.solve(market_split(6, 50)[0])
    assert [item for item in seen if item[0] < np.inf] == [(0.05, 0.0)] * 3


def test_an_error_of_run_is_no_answer(monkeypatch):
    run = highspy.Highs.run
    monkeypatch.setattr(highspy.Highs, "run", lambda highs: (run(highs), highspy.HighsStatus.kError)[1])
    assert Highs().solve(market_split(1, 5)[0]).status == UNKNOWN


FORK = """
import os, signal, highspy
from rulebound.solvers.libraries.highs import Highs, pass_model
from tests.solvers.test_libraries import market_split, with_cuts
program = market_split(2, 14)[0]

def users_own():
    highs = highspy.Highs()
    highs.setOptionValue("output_flag", False), highs.setOptionValue("threads", 4), pass_model(highs, program)
    assert highs.run() == highspy.HighsStatus.kOk
    return round(highs.getObjectiveValue())

def ours(options):
    answer = Highs(options).solve(program)
    assert answer.status == 0, answer.message
    return round(program.cost @ answer.x)

def ours_with_cuts():
    solver, *posed = with_cuts(program)
    answers = solver.solve(*posed)
    assert answers.status[0] == 0
    return round(answers.value[0])

assert len({ours_with_cuts(), users_own(), ours({}), ours({"threads": 3}), ours({"threads": 2}), users_own()}) == 1
if os.fork() == 0:
    signal.alarm(60)
    os._exit(ours({}) != ours({"threads": 3}) or ours({}) != ours_with_cuts())
assert os.wait()[1] == 0
"""


def test_highs_works_beside_the_users_own_and_after_a_fork(request):
    done = subprocess.run([sys.executable, "-c", FORK], cwd=request.config.rootpath, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", ["highs", "highs on threads", "clarabel", "piqp"])
def test_ctrl_c_ends_a_solve_that_would_take_minutes(name, monkeypatch):
    monkeypatch.setattr(piqp, "_HUGE_SIZE", 10_000)
    integer, endless = market_split(6, 50)[0], quadratic(2000 if name == "clarabel" else 8000)
    solve = {
        "highs": lambda: Highs().solve(integer),
        "highs on threads": lambda: share_out(lambda *_: Highs().solve(integer), 4, 2),
        "clarabel": lambda: [Clarabel([]).solve(endless) for _ in range(1000)],
        "piqp": lambda: piqp.Piqp(endless).solve(endless),
    }[name]
    timer = threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        solve()
    for _ in range(200):  # The solve must not go on in the background.
        before = time.process_time()
        time.sleep(0.1)
        if time.process_time() - before < 0.01:
            return
    pytest.fail("the solve is still running")


def test_a_slow_program_gets_the_same_answer_from_a_worker(monkeypatch):
    program = quadratic(40)
    here = piqp.Piqp(program).solve(program)
    monkeypatch.setattr(piqp, "_BRIEF_SIZE", 0)
    monkeypatch.setattr(piqp, "_SLOW_ITERATION", 0)
    there = piqp.Piqp(program).solve(program)
    assert workers._idle and there.status == OPTIMAL and np.array_equal(here.x, there.x)
    workers.close_workers()


@pytest.mark.parametrize(
    "attempt",
    [
        lambda: Clarabel([], {"direct_solve_method": "magic"}),
        lambda: Clarabel([], {"max_iter": -1}),
        lambda: Highs({"time_limit": None}),
        lambda: piqp.Piqp(quadratic(9), {"eps_abs": -1.0}).solve(quadratic(9)),
    ],
)
def test_a_bad_option_is_a_model_error(attempt):
    with pytest.raises(ModelError, match="check solver_options"):
        attempt()


def test_data_that_highs_refuses_are_not_written_as_an_empty_model(tmp_path):
    program, file = market_split(1, 2)[0], tmp_path / "kept.lp"
    program.entries[0] = 1e16
    file.write_text("an earlier model")
    with pytest.raises(ModelError, match="beyond 1e15"):
        Highs().write(program, list("abcdr"), file)
    assert file.read_text() == "an earlier model"


def with_cuts(program):
    """A solver of `program` as a stage with no state and no cuts, and the arguments of its `solve`."""
    n, bounds = len(program.cost), (program.lower, program.upper)
    lower, upper = (np.insert(own, n, end) for own, end in zip(bounds, (0.0, np.inf), strict=True))
    stage = Program(
        *(program.rows, program.columns, Affine.of(program.entries), lower, upper, Affine.of(np.zeros(len(lower)))),
        *(Affine.of([*program.cost, 1.0]), np.append(program.integer, False)),
    )
    functions = Functions(table=np.zeros((1, 2, 0)), sizes=np.zeros(1, int), floors=np.zeros(1))
    tasks = Tasks.at(np.zeros((1, 0)), np.zeros(1, int), np.zeros((1, 0)), whole=True)
    return CutHighs(Recourse(stage, np.ones(1))), functions, tasks


def test_a_stage_with_cuts_is_solved_again_after_ctrl_c():
    program = market_split(6, 50)[0]
    solver, functions, tasks = with_cuts(program)
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    with pytest.raises(KeyboardInterrupt):
        solver.solve(functions, tasks)
    answers = solver.solve(functions, tasks._replace(whole=False))
    relaxed = Highs().solve(program._replace(integer=None))
    assert answers.status[0] == OPTIMAL and answers.value[0] == pytest.approx(program.cost @ relaxed.x)
