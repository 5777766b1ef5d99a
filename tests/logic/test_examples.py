import doctest
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from rulebound import logic
from rulebound.problems import images

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("documented", [logic.thermometer_encode, logic.InputWiseGateLayer, logic.LogicNet])
def test_docstring_examples(documented):
    (example,) = doctest.DocTestFinder(recurse=False).find(documented, globs=vars(logic) | {"torch": torch})
    assert example.examples and not doctest.DocTestRunner().run(example).failed


def test_tabular_circuit(tmp_path):
    accuracies = runpy.run_path(ROOT / "examples" / "tabular_circuit.py")["main"](tmp_path, steps=600)
    assert accuracies["circuit"] > 0.95 > 0.7 > accuracies["commonest class"]


@pytest.mark.skipif(not shutil.which("iverilog"), reason="Icarus Verilog is not installed")
def test_proved_circuit(tmp_path):
    results = runpy.run_path(ROOT / "examples" / "proved_circuit.py")["main"](output=tmp_path)
    assert results.pop("accuracy") > 0.9 and results == {"income": True, "simulation": "PASS: 1000 samples"}


@pytest.mark.skipif(not images.FASHION_MNIST_FOLDER.is_dir(), reason="dataset-fashion-mnist is not installed")
@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_fashion_mnist(tmp_path):
    accuracies = runpy.run_path(ROOT / "examples" / "fashion_mnist.py")["main"](None, tmp_path, width=1000, steps=500)
    assert accuracies["C program"] == accuracies["circuit"] > 0.7


def test_parametrizations_benchmark_on_files_in_cifar_format(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("common.RESULTS", tmp_path)
    options = "--steps 400 --batch-size 8 --lr 5 --gates 200 --thresholds 3 --device cpu"
    monkeypatch.setattr(
        sys, "argv", ["run", "--data", str(tmp_path), "--plot", f"{tmp_path}/loss.png", *options.split()]
    )
    main = runpy.run_path(ROOT / "benchmarks" / "parametrizations.py")["main"]
    with pytest.raises(SystemExit, match="--download"):
        main()
    records = np.zeros((2, 3073), np.uint8)
    records[1] = 3, *[255] * 3072  # A black image is of class 0, and a white one of class 3.
    for name in (*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"):
        records.tofile(tmp_path / f"{name}.bin")
    main()
    rows = dict(line.split("  ", 1) for line in capsys.readouterr().out.splitlines() if "  " in line)
    assert [rows[f"{name}: parameters"].strip() for name in ("IWP", "OP")] == ["800", "3,200"]
    assert [rows[f"{name}: soft test accuracy"].strip() for name in ("IWP", "OP")] == ["100 %"] * 2
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")
