"""Files, argument checks, devices and batches."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from rulebound._runtime.arguments import check_choice, check_count, check_number, check_positive
from rulebound._runtime.batches import run_batch
from rulebound._runtime.devices import move
from rulebound._runtime.files import write_file
from rulebound._runtime.tasks import share_out
from rulebound._runtime.threads import Spares, run_apart
from rulebound.errors import ModelError


@pytest.mark.filterwarnings("ignore:.*fork")
def test_killed_writes_keep_the_earlier_file_and_do_not_pile_up(tmp_path):
    file = tmp_path / "run[1].pt"
    write_file(file, b"old")
    for _ in range(3):
        if (child := os.fork()) == 0:
            os.fsync = lambda _: os._exit(0)
            write_file(file, b"new")
        os.waitpid(child, 0)
        assert file.read_bytes() == b"old" and len(os.listdir(tmp_path)) == 2
    write_file(file, b"new")
    assert file.read_bytes() == b"new" and os.listdir(tmp_path) == [file.name]


def test_writers_of_one_file_do_not_fail_or_mix(tmp_path):
    file, contents = tmp_path / ("é" * 120), [bytes([k]) * 100_000 for k in range(24)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda data: write_file(file, data), contents))
    assert file.read_bytes() in contents and os.listdir(tmp_path) == [file.name]


@pytest.mark.parametrize(
    ("check", "limits", "good", "bad"),
    [
        (check_count, (2, 5), [2, np.int8(5)], [1, 6, 3.0, True, "3", None]),
        (check_number, (0, 1), [0, np.float32(0.5), 1], [-0.1, 2, np.nan, True, "1"]),
        (check_positive, (), [1e-300, 7], [0, np.inf, np.nan, True, None]),
        (check_choice, (("a", None),), ["a", None], ["A", np.zeros(2), []]),
    ],
)
def test_arguments_are_returned_or_refused_by_name(check, limits, good, bad):
    assert [check(value, "size", *limits) for value in good] == good
    for value in bad:
        with pytest.raises(ModelError, match=r"^size must be"):
            check(value, "size", *limits)


def test_a_tensor_leaves_mps_before_it_is_widened():
    steps = []

    class OnMps:
        is_mps = True

        def to(self, *arguments):
            steps.append(arguments)
            return torch.ones(2)

    assert move(OnMps(), "cpu", torch.float64).dtype == torch.float64 and steps == [("cpu",)]


@pytest.mark.parametrize(("count", "seconds", "lanes"), [(0, 1, 1), (5, 0, 8), (1000, 1e-5, 8), (7, 1, 1)])
def test_a_batch_covers_each_sample_once_and_shares_no_workspace(monkeypatch, count, seconds, lanes):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    visits, spares, made = np.zeros(count), Spares(), []

    def call(lock, samples):
        assert lock.acquire(blocking=False) and samples.start % lanes == 0
        time.sleep(1e-3)
        visits[samples] += 1
        lock.release()

    for _ in range(2):
        run_batch(call, count, spares, lambda: made.append(1) or threading.Lock(), seconds=seconds, lanes=lanes)
    assert (visits == 2).all() and len(made) == (3 if count * seconds > 1e-3 else 1)


def test_ctrl_c_stops_the_solves_of_every_thread():
    stops, started = [threading.Event() for _ in range(3)], threading.Barrier(3)

    def solve(index):
        if started.wait() == 0:
            time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGINT)
        stops[index].wait(20)

    with pytest.raises(KeyboardInterrupt):
        share_out(lambda _, index: run_apart(lambda: solve(index), stops[index].set), 3, 3)
    assert all(stop.is_set() for stop in stops)
