"""Accuracy of `logic.fit` against LUTs as Yosys counts them, and the time that proofs about its circuits take."""

import argparse
import itertools
import json
import math
import re
import statistics
import subprocess
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import CASES, RESULTS, report

from rulebound import logic
from rulebound.problems import images


class Row(NamedTuple):
    data: str
    luts: int
    seconds: float
    accuracy: float | None = None  # For a table, the target is one point below gradient boosting.


ROWS = {
    "mnist-250": Row("mnist", 250, 240),
    "mnist": Row("mnist", 1000, 240, 98.2),
    "fashion-250": Row("fashion", 250, 240),
    "fashion": Row("fashion", 1000, 240, 88),
    "fashion-5000": Row("fashion", 5000, 480, 90),
    "adult": Row("adult", 250, 90),
    "satellite": Row("satellite", 1000, 90),
}
IMAGES = "mnist", "fashion"
PANELS = {"mnist": "MNIST", "fashion": "Fashion-MNIST", "adult": "Adult"}
OTHERS = {"mnist": [("DWN", 2092, 97.8)], "adult": [("TreeLUT", 454, 86.35)]}  # Their LUTs and accuracy.
RADII = [1, 2, 4, 8]  # In the features' own units.


def load(name):
    """Training features and labels, and test features and labels. A table is tested on a random quarter."""
    if name in IMAGES:
        data = images.load_mnist(CASES / "mnist") if name == "mnist" else images.load_fashion_mnist()
        return [part.numpy() for part in (data.train_images, data.train_labels, data.test_images, data.test_labels)]
    import pandas

    table = pandas.read_csv(CASES / "tables" / f"{name}.csv.gz").sample(frac=1, random_state=0)
    table = table.astype({column: "category" for column in table.select_dtypes(exclude="number")})
    parts = table[: len(table) * 3 // 4], table[len(table) * 3 // 4 :]
    return [item for part in parts for item in (part.drop(columns="label"), np.asarray(part["label"]))]


def yosys_luts(circuit, file: Path) -> int:
    circuit.to_verilog(file)
    script = f"read_verilog {file.name}; synth_xilinx -flatten -noiopad -nowidelut"
    log = subprocess.run(["yosys", "-p", script], cwd=file.parent, check=True, capture_output=True, text=True).stdout
    cells = [line.split() for line in log.rpartition("Printing statistics")[2].splitlines()]
    return sum(
        int(word)
        for cell in cells
        if len(cell) == 2 and re.search(r"LUT\d", "".join(cell))
        for word in cell
        if word.isdigit()
    )


def timed(function, *arguments):
    start = time.process_time()
    return function(*arguments), time.process_time() - start


def time_proofs(name, circuit, x):
    for radius in RADII:
        proofs, seconds = zip(
            *(timed(logic.prove_robust, circuit, x.iloc[row], radius) for row in range(25)), strict=True
        )
        note = f"longest {max(seconds):.2g} s; {sum(map(bool, proofs))} of {len(proofs)} hold"
        report(
            f"{name}: median proof of robustness, radius {radius}",
            statistics.median(seconds),
            "s",
            at_most=1,
            note=note,
        )
    if circuit.num_classes == 2:
        questions = itertools.product(x.select_dtypes("number"), [False, True])
        seconds = [timed(logic.prove_monotone, circuit, *question)[1] for question in questions]
        report(f"{name}: longest proof of monotonicity", max(seconds), "s", at_most=60)


def run(name, row, seed):
    x, labels, test_x, test_labels = load(row.data)
    start = time.perf_counter()
    circuit, cpu = timed(lambda: logic.fit(x, labels, max_luts=row.luts, seed=seed))
    report(
        f"{name}: time to fit", time.perf_counter() - start, "s", at_most=row.seconds, note=f"{cpu:.0f} s of CPU time"
    )
    circuit.save(RESULTS / f"{name}.circuit")
    target, note = row.accuracy, ""
    if row.data not in IMAGES:
        from sklearn.ensemble import HistGradientBoostingClassifier

        peer = 100 * HistGradientBoostingClassifier(random_state=seed).fit(x, labels).score(test_x, test_labels)
        target, note = math.ceil(100 * peer - 100) / 100, f"; gradient boosting {peer:.2f}"
    accuracy = 100 * np.mean(circuit.predict(test_x) == test_labels)
    report(f"{name}: accuracy", accuracy, "%", at_least=target, note=f"{accuracy:.2f}{note}")
    counted, estimate = yosys_luts(circuit, RESULTS / f"{name}.v"), circuit.summary().luts
    report(f"{name}: LUTs", counted, "", at_most=row.luts)
    note = f"{estimate:,}: {estimate.comparators:,} comparators, {estimate.logic:,} logic, {estimate.head:,} head"
    report(f"{name}: error of summary().luts", 100 * abs(estimate / counted - 1), "%", at_most=10, note=note)
    point = {"data": row.data, "luts": counted, "accuracy": accuracy}
    (RESULTS / f"{name}.point").write_text(json.dumps(point))
    if row.data not in IMAGES:
        time_proofs(name, circuit, test_x)


def plot(file):
    """The latest result of each row that has been run."""
    from matplotlib.figure import Figure

    points = sorted((json.loads(path.read_text()) for path in RESULTS.glob("*.point")), key=lambda point: point["luts"])
    figure = Figure(figsize=(9, 2.8), layout="constrained")
    for axes, (data, title) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        own = [point for point in points if point["data"] == data]
        axes.plot([point["luts"] for point in own], [point["accuracy"] for point in own], "o-", label="logic.fit")
        for name, luts, accuracy in OTHERS.get(data, ()):
            axes.plot(luts, accuracy, "s", label=f"{name}, published")
        axes.set(title=title, xscale="log", xlim=(100, 10_000), xlabel="LUTs", ylabel="Test accuracy, %")
        axes.margins(y=0.3)
        axes.legend(loc="upper right" if data == "adult" else "lower right", fontsize="small")
    figure.savefig(file, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="*", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", help="a picture to write")
    options = parser.parse_args()
    RESULTS.mkdir(parents=True, exist_ok=True)
    for name in options.rows:
        run(name, ROWS[name], options.seed)
    if options.plot:
        plot(options.plot)


if __name__ == "__main__":
    main()
