"""The examples at a small size."""

import doctest
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import rulebound as rb
from rulebound.cvxpy import CvxpyLayer

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs an example, and returns its variables and its lines of output."""

    def run(name, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend(EXAMPLES)
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        return runpy.run_path(f"{EXAMPLES}/{name}.py", run_name="__main__"), capsys.readouterr().out.splitlines()

    return run


def figures(lines):
    return [float(line.rsplit(": ", 1)[1]) for line in lines if ": " in line]


@pytest.mark.parametrize(
    "documented",
    [rb.DisjunctiveModel, rb.project, rb.DisjunctiveProjectionLayer, rb.solve, rb.OptimizationLayer, CvxpyLayer],
)
def test_docstrings(documented):
    names = {
        name: getattr(rb, name)
        for name in ("DisjunctiveModel", "project", "DisjunctiveProjectionLayer", "solve", "OptimizationLayer")
    }
    (example,) = doctest.DocTestFinder(recurse=False).find(
        documented, globs=names | {"torch": torch, "CvxpyLayer": CvxpyLayer}
    )
    assert example.examples and not doctest.DocTestRunner().run(example).failed


def test_basic(run, tmp_path):
    _, lines = run("projection_basic")
    assert lines[-3:-1] == [
        "dnf    y = [0.6 0.2], rules broken by 0.150",
        "exact  y = [0.75 0.1 ], rules broken by 0.000",
    ]
    assert (tmp_path / "projection.png").read_bytes().startswith(b"\x89PNG")


def test_the_picture_points_at_both_projections(run):
    figure = rb.plots.projection(run("projection_basic")[0]["model"], [0.5, 0.1], hull="cnf")
    np.testing.assert_allclose(
        [line.get_xydata()[0] for line in figure.axes[0].lines], [[0.6, 0.2], [0.75, 0.1], [0.5, 0.1]]
    )


def test_midsize(run):
    lines = run("projection_midsize")[1][-6:]
    distances = [float(line.split("distance ")[1].split(",")[0]) for line in lines]
    assert distances == sorted(distances) and distances[0] < distances[-2] and " 0% break" in lines[-1]


def test_large(run):
    breaches = [float(line.split()[-1]) for line in run("projection_large", "--points", 8)[1] if "broken" in line]
    assert breaches[0] > 0 == breaches[-1]


def test_training(run):
    lines = run("projection_training", "--steps", 60)[1]
    assert [" 0% break" in line for line in lines] == [False, False, False, True]
    assert all(float(line.split()[3].rstrip(",")) < 0.06 for line in lines)


@pytest.mark.parametrize(("name", "low", "high"), [("cooling", 0, 0.15), ("cell_typing", 0.5, 1)])
def test_studies(run, name, low, high):
    cells = run(name, "--sizes", 30, "--seeds", 1, "--steps", 40)[1][-1].strip("| ").split(" | ")[1:]
    assert all(low < float(cell.split()[0]) < high for cell in cells)
    assert cells[-1].endswith("100%") and not cells[0].endswith("100%")


@pytest.mark.filterwarnings("error:the search hit max_nodes")
def test_portfolio(run):
    before, after, held, breach = figures(run("portfolio", "--steps", 30)[1])
    assert after > before and held == 10 and breach < 1e-6


def test_shortest_path(run):
    for line in run("shortest_path", "--seeds", 2, "--steps", 60)[1]:
        plain, focused = (float(word[:-1]) for word in line.split() if word.endswith("%"))
        assert 0 < focused < plain


def test_table_generator(run):
    names, lines = run("table_generator", "--steps", 150)
    before, after, _ = figures(lines)
    age, children, hours, income = names["rows"].T
    assert after < before / 5 and torch.equal(age, age.round()) and torch.equal(children, children.round())
    assert ((age >= 16) | (income == 0)).all() and ((hours == 0) | (hours >= 10)).all()


def test_projected_policy(run):
    before, after, breach = figures(run("projected_policy", "--batches", 100)[1])
    assert after < 0.9 * before and breach < 1e-6


def test_projected_circuit(run):
    _, constant, error, raw_breach, breach = figures(run("projected_circuit", "--steps", 300)[1])
    assert error < constant / 4 and breach < 1e-6 < raw_breach


def test_ac_proxy(run):
    optimum, _, before, _, share, after, breach = figures(run("ac_proxy", "--steps", 30)[1])
    assert optimum == 2178.1  # PGLib's published figure.
    assert share == 1 and -1e-3 < after < before / 10 and breach < 1e-7


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_obstacle_filter(run):
    before, after, clearance, difference = figures(run("obstacle_filter", "--steps", 25)[1])
    assert after < before / 4 and abs(clearance) < 1e-12 and difference < 1e-9


def test_dc_power_flow(run, tmp_path):
    """A ring of 12 buses whose lines cannot carry all that the cheapest unit could make."""
    tables = {
        "bus": [[10 + k, 1 + 2 * (k == 0), 50] for k in range(12)],
        "gen": [[10 + 3 * k, 0, 0, 0, 0, 1, 100, 1, 400, 10] for k in range(4)],
        "gencost": [[2, 0, 0, 3, 0.01 * (k == 1), 10 + 10 * k, 0] for k in range(4)],
        "branch": [[10 + k, 10 + (k + 1) % 12, 0.01, 0.1, 0, 120, 0, 0, 0, 0, 1] for k in range(12)],
    }
    rows = {name: "\n".join(" ".join(map(str, row)) + "; % a note" for row in own) for name, own in tables.items()}
    (tmp_path / "ring.m").write_text("".join(f"mpc.{name} = [\n{text}\n];\n" for name, text in rows.items()))
    buses, before, after, worst, breach = figures(run("dc_power_flow", "ring.m", "--steps", 200, "--samples", 8)[1])
    assert buses == 12 and before > 10 and -1e-3 < after <= worst < 1 and breach < 1e-6
