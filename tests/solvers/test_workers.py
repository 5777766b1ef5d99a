import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import rulebound as rb
from rulebound.solvers.libraries import workers

ROOT = Path(__file__).parents[2]


class Caller:
    """Stands in for a solver."""

    def solve(self, function, *args):
        return function(*args)


@pytest.fixture
def spread(monkeypatch):
    monkeypatch.setattr(workers, "thread_count", lambda: 2)
    yield workers.Spread(Caller(), seconds=1.0)
    workers.close_workers()


def is_running(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    stat = Path(f"/proc/{pid}/stat")  # An orphan that nobody has reaped has ended all the same.
    return not stat.exists() or ") Z " not in stat.read_text()


def assert_they_end(pids):
    for _ in range(3000):
        if not any(map(is_running, pids)):
            return
        time.sleep(0.02)
    pytest.fail("a worker is still running")


def test_results_come_in_order_from_other_processes_that_are_used_again(spread):
    assert spread.solve_all([(pow, k, 2) for k in range(20)]) == [k**2 for k in range(20)]
    first = {worker.process.pid for worker in workers._idle}
    assert len(first) == 2 and set(spread.solve_all([(os.getpid,)] * 9)) <= first
    assert spread.solve_all([(print, "this must not get among the replies")] * 2) == [None, None]


def test_little_work_stays_at_home(spread):
    spread.seconds = 0.01
    assert spread.solve_all([(os.getpid,)] * 4) == [os.getpid()] * 4


def test_errors_and_deaths_are_reported_and_leave_the_pool_usable(spread):
    with pytest.raises(ZeroDivisionError):
        spread.solve_all([(divmod, 1, 0), (time.sleep, 100)])
    with pytest.raises(rb.SolverError, match="ended with code 7"):
        spread.solve_all([(time.sleep, 100), (os._exit, 7)])
    assert spread.solve_all([(abs, -1), (abs, -2)]) == [1, 2]


SCRIPT = """
import os, sys, time
from rulebound.solvers.libraries import workers
from tests.solvers.test_workers import Caller
workers.thread_count = lambda: 2
spread = workers.Spread(Caller(), 1.0)
spread.solve_all([(abs, 1)] * 2)
try:
    print(*(worker.process.pid for worker in workers._idle), flush=True)
    spread.solve_all([(exec, "import sys, time; print('busy', file=sys.stderr, flush=True); time.sleep(100)")] * 2)
except KeyboardInterrupt:
    print(spread.solve_all([(abs, -1), (abs, -2)]))
"""


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize("sent", ["SIGINT", "SIGKILL"])
def test_a_script_without_a_main_guard_takes_its_busy_workers_with_it(sent, tmp_path):
    (tmp_path / "script.py").write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})\n{SCRIPT}")
    with subprocess.Popen(
        [sys.executable, tmp_path / "script.py"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell's background job ignores it.
    ) as script:
        pids = list(map(int, script.stdout.readline().split()))
        assert len(pids) == 2 and "busy" in script.stderr.readline()
        os.killpg(script.pid, getattr(signal, sent))  # As a terminal sends Ctrl-C: to the script's whole group.
        assert script.stdout.read() == ("[1, 2]\n" if sent == "SIGINT" else "")
    assert_they_end(pids)
