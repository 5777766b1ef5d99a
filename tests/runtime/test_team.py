import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rulebound._runtime import team
from rulebound._runtime.jit import kernel, step


@step
def _mark(index, count, calls):
    if calls[index] < 0:
        raise IndexError("negative")
    calls[index] += count


_mark_all = team.spread(_mark)


@kernel
def mark(members, calls):
    _mark_all(members, calls)


@pytest.fixture(params=["openmp", "no library", "no symbols"])
def pool_calls(request, monkeypatch):
    """The calls that reach the pool in the team's place, or None where there must be none."""
    calls, run_threads = [], team.run_threads
    monkeypatch.setattr(team, "_openmp", None)
    if request.param == "openmp":
        if sys.platform != "linux":
            pytest.skip("torch has GNU OpenMP on Linux only")
        monkeypatch.setattr(team, "run_threads", lambda *_: pytest.fail("the tasks did not run on OpenMP"))
        return None
    file = "/no/such/library.so" if request.param == "no library" else np.random.mtrand.__file__
    monkeypatch.setattr(team, "sys", SimpleNamespace(modules={"torch._C": SimpleNamespace(__file__=file)}))
    monkeypatch.setattr(team, "run_threads", lambda task, count: calls.append(count) or run_threads(task, count))
    return calls


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("count", [1, 2, 7])
def test_each_task_runs_once_and_a_failure_is_raised(monkeypatch, pool_calls, threads, count):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    calls = np.zeros(9, np.int64)
    team.run_team(mark, count, calls)
    assert calls.tolist() == [count] * count + [0] * (9 - count)
    assert pool_calls is None or pool_calls == [count] * (count > 1)
    calls[count - 1] = -1
    with pytest.raises((IndexError, RuntimeError)):
        team.run_team(mark, count, calls)
