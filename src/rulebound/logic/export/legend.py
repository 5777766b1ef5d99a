"""The comment that tells how columns become features, and which label each class has."""

from typing import Any

from rulebound._runtime.names import quoted
from rulebound.logic.circuits.netlist import Interface
from rulebound.logic.encoding.columns import FLAG, Column, plain


def _quoted(value: Any) -> str:
    return quoted(plain(value))


def _column_lines(index: int, column: Column) -> list[str]:
    start = f"Feature {index} is the column {_quoted(column.name)}"
    if column.categories:
        names = ["missing, or any other" if value is None else _quoted(value) for value in column.categories]
        return [f"{start}:", *(f"  {code} for {name}" for code, name in enumerate(names))]
    if column.kind == FLAG:
        start += ": 0 for false and 1 for true"
    if column.missing is None:
        return [f"{start}."]
    return [f"{start}. Raise it to at least {column.least!r}, and give {column.missing!r} if it is missing."]


def legend(interface: Interface, prefix: str) -> str:
    """Whole lines that start with `prefix`."""
    lines = [line for index, column in enumerate(interface.columns) for line in _column_lines(index, column)]
    labels = () if interface.labels is None else interface.labels
    lines += [f"Class {index} is the label {_quoted(label)}." for index, label in enumerate(labels)]
    return "".join(f"{prefix} {line}".rstrip() + "\n" for line in (["", *lines] if lines else ()))
