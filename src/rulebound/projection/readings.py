"""A result's objective and duals as torch operators, so that they carry gradients."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rulebound._runtime import ops
from rulebound.programs.status import has_point
from rulebound.projection.batches import ProjectionBatch
from rulebound.projection.duals import Duals, shape_of_duals
from rulebound.projection.general import ProgramRoute
from rulebound.projection.in_turn import InTurn
from rulebound.projection.projector import Projector
from rulebound.projection.tensors import as_batch, as_doubles, as_gradients
from rulebound.projection.tickets import PLAIN, Ticket, subject_of
from rulebound.solvers.search.solver import Projections

_FOUND = 3  # Tensors after a projection's inputs: the statuses, the points and the faces.


class _Objective:
    def __init__(self, projector: Projector) -> None:
        self.projector, self.shape = projector, tuple[int, ...]()

    def values(self, batch: ProjectionBatch, found: Projections) -> np.ndarray:
        return self.projector.model.objective(found.points, *batch[:2], self.projector.options.norm)

    def pull_back(self, batch: ProjectionBatch, found: Projections, gradients: np.ndarray) -> Sequence[np.ndarray]:
        pulled, solved = [np.zeros(own.shape) for own in batch[:2]], np.flatnonzero(has_point(found.statuses))
        if len(solved):
            slopes = self._slopes(*batch.some(solved)[:2], Projections(*(field[solved] for field in found)))
            for total, own in zip(pulled, slopes, strict=True):
                total[solved] = gradients[solved] * own
        return pulled

    def _slopes(self, predictions: np.ndarray, features: np.ndarray, found: Projections) -> Sequence[np.ndarray]:
        """By the chain rule, with no `leak`. At a kink that holds the point, any slope gives the same sum."""
        projector = self.projector
        if isinstance(projector.solver, ProgramRoute | InTurn):
            return projector.solver.pull_back_objective(predictions, features, found)
        to_points, *direct = projector.model.objective_slopes(
            found.points, predictions, features, projector.options.norm
        )
        through = projector.pull_back_exactly(predictions, features, found, to_points, True)
        return [one + other for one, other in zip(direct, through, strict=True)]


class _Dual:
    def __init__(self, projector: Projector, name: str) -> None:
        self.projector, self.shape, self._name = projector, shape_of_duals(projector.model, name), name

    def values(self, batch: ProjectionBatch, found: Projections) -> np.ndarray:
        return Duals(self.projector, batch, found).of(self._name)

    def pull_back(self, batch: ProjectionBatch, found: Projections, gradients: np.ndarray) -> Sequence[np.ndarray]:
        return Duals(self.projector, batch, found).pull_back(self._name, gradients)


def read(projector: Projector, tensors: Sequence[Tensor], flags: int, name: str | None) -> Tensor:
    """`[B, ...]`: the duals of the constraint of that name, or with none the objective.

    `tensors` are a projection's inputs and what it found. Gradients are on, since a result keeps what it has read.
    """
    reading = _Objective(projector) if name is None else _Dual(projector, name)
    with torch.enable_grad():
        return _read(tensors, Ticket.of(reading, flags))[0].reshape(len(tensors[0]), *reading.shape)


def _arrays(reading: Any, tensors: Sequence[Tensor], ticket: int) -> tuple[ProjectionBatch, Projections]:
    statuses, points, faces = (np.ascontiguousarray(tensor.numpy(force=True)) for tensor in tensors[-_FOUND:])
    batch = as_batch(reading.projector.model, tensors[:-_FOUND], bool(ticket & PLAIN))
    return ProjectionBatch(*batch, False), Projections(points, points, faces, statuses)


def _forward(tensors: Sequence[Tensor], ticket: int) -> list[Tensor]:
    reading = subject_of(ticket)
    values = reading.values(*_arrays(reading, tensors, ticket))
    return [torch.from_numpy(values.reshape(len(values), math.prod(reading.shape))).to(tensors[0].device)]


def _backward(
    grads: Sequence[Tensor], tensors: Sequence[Tensor], outputs: Sequence[Tensor], ticket: int, needed: Sequence[bool]
) -> list[Tensor | None]:
    reading = subject_of(ticket)
    batch, found = _arrays(reading, tensors, ticket)
    pulled = reading.pull_back(batch, found, as_doubles(grads[0]))
    return as_gradients(reading.projector.model, tensors, needed[:-_FOUND], batch.features, *pulled) + [None] * _FOUND


def _fake(tensors: Sequence[Tensor], ticket: int) -> list[Tensor]:
    return [tensors[0].new_empty((len(tensors[0]), math.prod(subject_of(ticket).shape)), dtype=torch.float64)]


_read = ops.define("read", _forward, _backward, _fake, per_sample=None, saves_outputs=False)
