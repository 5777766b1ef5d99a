"""Reads the MATPOWER files of PGLib-OPF, for the examples on power flow."""

import re
from pathlib import Path

import numpy as np


def read_case(path):
    """The base power, and the buses, generators, three cost coefficients and branches that are in service."""
    text = Path(path).read_text()

    def table(name):
        rows = re.search(rf"mpc\.{name} = \[(.*?)\]", text, re.DOTALL)[1].replace(";", "").splitlines()
        return np.loadtxt(rows, comments="%", ndmin=2)

    buses, units, costs, lines = map(table, ("bus", "gen", "gencost", "branch"))
    if (costs[:, 0] != 2).any() or (costs[:, 3] != 3).any():
        raise SystemExit(f"{path}: each cost must be a polynomial with three coefficients")
    base, is_on = re.search(r"baseMVA = ([\d.]+)", text), units[:, 7] > 0
    return float(base[1]) if base else 100.0, buses, units[is_on], costs[is_on, 4:], lines[lines[:, 10] > 0]
