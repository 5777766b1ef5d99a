"""The duals of answers, whichever route found them."""

import dataclasses
import functools
from collections.abc import Iterator

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.formulas import AtLeast, Formula
from rulebound.modeling.text import shorten
from rulebound.programs.status import has_point
from rulebound.programs.table import BELOW, EQUAL, residuals
from rulebound.programs.tree import Node
from rulebound.projection.batches import ProjectionBatch
from rulebound.projection.general import ProgramRoute
from rulebound.projection.in_turn import InTurn
from rulebound.projection.numeric import NumericModel, compile_model, row_of
from rulebound.projection.options import Options
from rulebound.projection.projector import Projector
from rulebound.solvers.search.solver import Projections

_HOLDS = 1e-9  # Of a row's terms.

_Group = tuple[ProgramRoute, np.ndarray, ProjectionBatch, Projections]  # Some samples, their inputs and their answers.


def shape_of_duals(model: NumericModel, name: str) -> tuple[int, ...]:
    written = model.statement
    if name not in written.constraints and name not in written.soft:
        problem = "is a rule, which has no dual" if name in written.rules else "names no constraint"
        known = shorten(", ".join([*written.constraints, *written.soft])) or "none"
        raise ModelError(f"{name!r} {problem}; the constraints are: {known}")
    return written.constraint(name).shape


class Duals:
    """Those of one batch. Where its route has kept none, the samples are solved again with their choices fixed."""

    def __init__(self, projector: Projector, batch: ProjectionBatch, found: Projections) -> None:
        self._projector, self._model, self._batch, self._found = projector, projector.model, batch, found
        if projector.options.formulation != "exact" and (self._model.rules or projector.options.y_regularization):
            raise ModelError('a hull has rows of its own, so there are duals only with formulation="exact"')
        self._is_convex = not (self._model.rules or self._model.units.integer.any())

    def of(self, name: str) -> np.ndarray:
        """`[B, *shape]`, NaN where there is no point."""
        duals = np.full((len(self._found.statuses), *shape_of_duals(self._model, name)), np.nan)
        for route, samples, batch, found in self._kept() or self._solved_again:
            is_solved = has_point(found.statuses)
            duals[samples[is_solved]] = route.duals(name, batch.predictions, batch.features, found)[is_solved]
        return duals

    def pull_back(self, name: str, gradients: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The gradients in the predictions and in the features, given that `[B, rows]` in a constraint's duals."""
        to_predictions, to_features = np.zeros(self._batch.predictions.shape), np.zeros(self._batch.features.shape)
        given = self._model.parameters.num_given
        for route, samples, batch, found in (self._is_convex and self._kept()) or self._solved_again:
            if has_point(found.statuses).any():
                pulled = route.pull_back_duals(name, batch, found, gradients[samples])
                to_predictions[samples], to_features[samples, :given] = pulled[0], pulled[1][:, :given]
        return to_predictions, to_features

    def _kept(self) -> list[_Group]:
        route, samples = self._projector.solver, np.arange(len(self._found.statuses))
        if isinstance(route, InTurn):
            return [(one, own, self._batch.some(own), found) for one, own, found in route.parts(self._found)]
        return [(route, samples, self._batch, self._found)] if isinstance(route, ProgramRoute) else []

    @functools.cached_property
    def _solved_again(self) -> list[_Group]:
        model, batch, points, groups = self._model, self._batch, self._found.points, []
        choices: dict[tuple[bytes, tuple[int, ...]], list[int]] = {}
        for b in np.flatnonzero(has_point(self._found.statuses)).tolist():
            rows = tuple(_rows_in_force(model, points[b], batch.features[b], batch.noise().max(initial=0.0)))
            choices.setdefault((points[b, model.units.integer].tobytes(), rows), []).append(b)
        for (whole, rows), own in choices.items():
            if self._is_convex:
                route = self._projector.program_route
            else:
                route = _fixed(model, self._projector.options, np.frombuffer(whole), rows)
            some = batch.some(np.array(own))._replace(is_single=False)
            groups.append((route, np.array(own), some, route.solve(*some)[0]))
        return groups


def _rows_in_force(model: NumericModel, point: np.ndarray, features: np.ndarray, noise: float) -> Iterator[int]:
    """For each rule, the rows of the alternatives that the point is nearest to meeting, the earliest first."""
    if not model.rules:
        return
    table, rows = model.table, np.arange(model.table.num_rows)
    off = residuals(table, rows, point[None].copy(), features[None].copy())[0, 0]
    sizes = residuals(table, rows, (np.abs(point) + model.units.floor)[None], features[None].copy())[1, 0]
    shares = np.where(table.sense == EQUAL, np.abs(off), off) / np.where(sizes > 0, sizes, 1.0)
    breaches = np.where(table.sense == BELOW, off >= 0, np.where(shares > _HOLDS + noise, shares, 0.0))

    def nearest(node: Node) -> tuple[float, list[int]]:
        chosen = sorted(map(nearest, node.children), key=lambda pair: pair[0])[: node.need]
        own = [*node.rows, *(row for _, rows in chosen for row in rows)]
        return breaches[own].max(initial=0.0) if node.need <= len(node.children) else np.inf, own

    for rule in model.rules.values():
        yield from (row for row in nearest(rule)[1] if table.columns_of(row))


def _fixed(model: NumericModel, options: Options, whole: np.ndarray, rows: tuple[int, ...]) -> ProgramRoute:
    written, lower, upper = model.statement, model.lower.copy(), model.upper.copy()
    lower[written.integer] = upper[written.integer] = whole
    chosen: list[Formula] = [row_of(model.table, row, written.columns, model.parameters.terms) for row in rows]
    constraints = {**written.constraints, "": AtLeast(len(chosen), chosen)}
    changes = {"lower": lower, "upper": upper, "integer": np.zeros(len(lower), bool), "rules": {}}
    return ProgramRoute(compile_model(dataclasses.replace(written, constraints=constraints, **changes)), options)  # type: ignore[arg-type]
