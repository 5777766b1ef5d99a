"""From a CSV file to a Verilog module that is proved monotone, and simulated on held-out rows.

Without a file it makes up a table of loans. Needs pandas and python-sat, and Icarus Verilog to simulate.
"""

import argparse
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd

from rulebound import logic


def write_loans(file, rows=4000):
    rng = np.random.default_rng(0)
    loans = pd.DataFrame(
        {
            "income": rng.lognormal(10.5, 0.5, rows).round(),
            "debts": rng.integers(6, size=rows),
            "years_employed": np.where(rng.random(rows) < 0.1, np.nan, rng.integers(30, size=rows)),
            "purpose": rng.choice(["car", "home", "travel"], rows),
        }
    )
    room = (
        loans.income - 8000 * loans.debts + 400 * loans.years_employed.fillna(0) - 15_000 * (loans.purpose == "travel")
    )
    loans.assign(label=np.where(room + rng.normal(0, 3000, rows) > 15_000, "grant", "deny")).to_csv(file, index=False)


def main(file=None, label="label", increasing=("income",), max_luts=150, output=Path("output")):
    output.mkdir(parents=True, exist_ok=True)
    if file is None:
        write_loans(file := output / "loans.csv")
    table = pd.read_csv(file).sample(frac=1, random_state=0)
    labels, split = table.pop(label), len(table) * 3 // 4
    circuit = logic.fit(table[:split], labels[:split], max_luts=max_luts, increasing=increasing, seed=0)
    results = {"accuracy": (circuit.predict(table[split:]) == labels[split:]).mean()}
    print(f"{circuit.summary()}\nTest accuracy: {results['accuracy']:.2%}")

    for column in increasing:
        results[column] = logic.prove_monotone(circuit, column).holds
        print(f"Proved that more {column} never moves a prediction away from {circuit.labels[1]!r}: {results[column]}")
    radius = 0.02 * table.select_dtypes("number").std()
    robust = sum(bool(logic.prove_robust(circuit, row, radius)) for _, row in table[split:][:50].iterrows())
    print(f"{robust} of the first 50 test rows keep their label while every number moves by 2% of its spread.")

    module = circuit.to_verilog(output / "decision.v", pipeline=3)
    circuit.to_testbench(output / "decision_testbench.v", module, table[split:])
    if shutil.which("iverilog"):
        subprocess.run(["iverilog", "-o", "decision", "decision.v", "decision_testbench.v"], cwd=output, check=True)
        simulation = subprocess.run(["vvp", "decision"], cwd=output, check=True, capture_output=True, text=True)
        results["simulation"] = simulation.stdout.strip()
    print(f"Wrote {output / 'decision.v'} and its test bench. {results.get('simulation', 'Icarus is not installed.')}")
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="a CSV file with two classes")
    parser.add_argument("--label", default="label", help="the column with the classes")
    parser.add_argument("--increasing", nargs="*", default=["income"], help="columns to be monotone in")
    parser.add_argument("--max-luts", type=int, default=150)
    parser.add_argument("--output", type=Path, default=Path("output"), help="where the exported files go")
    main(**vars(parser.parse_args()))
