"""A window's linear program in the user's own names: why it failed, and as a file."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from rulebound.errors import ModelError
from rulebound.multistage.backends.linear_window import LinearWindow
from rulebound.multistage.backends.window import Inputs, Window
from rulebound.multistage.model.form import StageForm
from rulebound.programs.status import INFEASIBLE, UNBOUNDED
from rulebound.solvers.libraries.certificates import conflict, descent_direction
from rulebound.solvers.libraries.highs import Highs
from rulebound.solvers.task import Task

_MAX_LISTED = 12


def explain_linear(
    window: Window, inputs: Inputs, status: int, first_stage: int, reaches: Sequence[np.ndarray] = ()
) -> str:
    """One sentence on the constraints that conflict, or on the variables that run off."""
    linear, theta = _unreduced(window, inputs, reaches)
    family = replace(linear.family, hessian=None) if status == INFEASIBLE else linear.family
    program = Task(family, theta, drop_far_bounds=False).instance(theta)
    n, width = window.forms[0].state_size, len(program.cost)
    places = stage_suffixes(len(window.forms), first_stage)
    if status == INFEASIBLE:
        needed = conflict(program, kept=n)
        rows = [np.logical_or(*needed[:, width + rows]) for rows in linear.rows]
        return describe_conflict(window.forms, rows, [needed[:, columns] for columns in linear.columns], places)
    if status == UNBOUNDED:
        direction = descent_direction(program)
        return describe_descent(window.forms, [direction[columns] for columns in linear.columns], places)
    return ""


def stage_suffixes(length: int, first_stage: int) -> list[str]:
    return [f" in stage {first_stage + j}" if length > 1 else "" for j in range(length)]


def describe_conflict(
    forms: Sequence[StageForm], rows: list[np.ndarray], bounds: list[np.ndarray], places: list[str]
) -> str:
    """For each stage, `rows` marks those in conflict, and `bounds` `[2, columns]` the lower and upper bounds."""
    named, limits = [], []
    for form, own_rows, own_bounds, place in zip(forms, rows, bounds, places, strict=True):
        named += [f"{form.origins[i]}{place}" for i in np.flatnonzero(own_rows[: len(form.rows)])]
        for side, column in np.argwhere(own_bounds):
            if column >= form.state_size and form.columns[column].owner is not None:  # Not one that the library added.
                sense, limit = ("<=", form.upper[column]) if side else (">=", form.lower[column])
                limits.append(f"the bound {form.columns[column].name} {sense} {limit:.10g}{place}")
    whole = ", with whole numbers where they are required" if any(form.integer.any() for form in forms) else ""
    return f"These cannot hold together{whole}: {_listed([*dict.fromkeys(named), *limits])}."


def describe_descent(forms: Sequence[StageForm], directions: list[np.ndarray], places: list[str]) -> str:
    """`directions` has, for each stage, the move of its columns."""
    moves = [
        f"{form.columns[column].name} {'rises' if direction[column] > 0 else 'falls'}{place}"
        for form, direction, place in zip(forms, directions, places, strict=True)
        for column in form.state_size + np.flatnonzero(direction[form.state_size :])
    ]
    return f"The cost falls without limit as {_listed(moves)}." if moves else ""


def write_linear(window: Window, inputs: Inputs, file: str | os.PathLike, reaches: Sequence[np.ndarray] = ()) -> None:
    """Write an `.lp` or `.mps` file. The cost's constant part is left out."""
    if Path(file).suffix not in (".lp", ".mps"):
        raise ModelError(f"a subproblem's file must end in .lp or .mps, but is {file}")
    linear, theta = _unreduced(window, inputs, reaches)
    program = linear.family.at(theta)
    height, width = program.shape
    names = ["miss"] * width + ["target"] * height
    for j, form in reversed(list(enumerate(window.forms))):
        for column, symbol in zip(linear.columns[j], form.columns, strict=True):
            names[column] = symbol.name
        for row, origin in zip(linear.rows[j], form.origins, strict=True):
            names[width + row] = origin.name or "row"
    # Both formats restrict names, and the LP format reads a leading digit, "e" or "inf" as a number.
    safe = [
        f"{'x' if k < width else 'r'}{k}_{re.sub('[^A-Za-z0-9]+', '_', name)[:200]}" for k, name in enumerate(names)
    ]
    Highs().write(program, safe, Path(file))


def _unreduced(window: Window, inputs: Inputs, reaches: Sequence[np.ndarray]) -> tuple[LinearWindow, np.ndarray]:
    linear = LinearWindow(window, reduce=False)
    return linear, linear.parameters(inputs, reaches)[0]


def _listed(items: list[str]) -> str:
    more = f"; and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return "; ".join(items[:_MAX_LISTED]) + more
