"""Tables of numbers, as programs and spreadsheets save them."""

import csv
import re
from pathlib import Path

import numpy as np

from rulebound import ModelError

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*%?", re.ASCII)
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")  # 1,234 is a thousand in one country and just over one in another.


def read_table(file: Path) -> np.ndarray:
    """`[rows, columns]` from a file separated by commas, semicolons or tabs.

    Empty rows, empty margins, and lines of text above the numbers are passed over. Decimal commas are understood.
    """
    try:
        lines = file.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise ModelError(f"{file} is not UTF-8 text; save it as CSV UTF-8") from None
    sample = "".join(line for line in lines if not re.search("[A-DF-Za-df-z]", line))
    delimiter = next((mark for mark in ";\t" if mark in sample), ",")
    try:
        cells = [
            [cell.strip() for cell in row] for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        ]
    except csv.Error as error:
        raise ModelError(f"{file} cannot be read as CSV: {error}") from None
    rows = [(line, row) for line, row in enumerate(cells, 1) if any(row)]
    while rows and not any(map(_NUMBER.fullmatch, rows[0][1])):
        del rows[0]
    if not rows:
        raise ModelError(f"{file} holds no numbers separated by commas, semicolons or tabs")
    filled = [column for _, row in rows for column, cell in enumerate(row) if cell]
    used = range(min(filled), max(filled) + 1)
    with_comma = [cell for _, row in rows for cell in row if "," in cell]
    decimal_comma = not all(map(_GROUPED.fullmatch, with_comma))

    def number(line: int, row: list[str], column: int) -> float:
        cell, place = row[column] if column < len(row) else "", f"{file}, line {line}, column {column + 1}"
        if not _NUMBER.fullmatch(cell) or np.isinf(_value(cell)):
            raise ModelError(f"{place}: expected a number, but found {repr(cell[:40]) if cell else 'an empty cell'}")
        if ("," in cell and not decimal_comma) or ("." in cell and decimal_comma):
            raise ModelError(f"{place}: {cell} may have a thousands separator; save the numbers with only a point")
        return _value(cell)

    table = np.array([[number(line, row, column) for column in used] for line, row in rows])
    if len(used) > 2 and table[0, 0] in (0, 1) and np.all(np.diff(table[0]) == 1):
        raise ModelError(f"{file}, line {rows[0][0]}: this counts the columns, as a header does; remove it")
    return table


def _value(cell: str) -> float:
    return float(cell.rstrip("%").replace(",", ".")) / (100 if "%" in cell else 1)
