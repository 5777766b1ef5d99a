"""The projection and `violation` as torch operators. The kernels run on the CPU in float64, whatever comes in."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rulebound._runtime import ops
from rulebound.errors import ModelError
from rulebound.modeling.labels import check_order, labels_in
from rulebound.programs.status import Status
from rulebound.projection.numeric import NumericModel
from rulebound.projection.projector import Projector
from rulebound.projection.readings import read
from rulebound.projection.results import ProjectionResult
from rulebound.projection.tensors import (
    Outline,
    are_doubles_plain,
    as_batch,
    as_doubles,
    as_gradients,
    as_tensor,
    like,
)
from rulebound.projection.tickets import PLAIN, WARN, Ticket, subject_of
from rulebound.solvers.search.breach import pull_breach
from rulebound.solvers.search.solver import Projections


def project_forward(inputs: Sequence[Tensor], ticket: int) -> list[Tensor]:
    """The columns, and what is kept for the backward pass: the statuses, the points in float64, and the faces."""
    projector, is_single = subject_of(ticket), inputs[0].dtype == torch.float32
    arrays = as_batch(projector.model, inputs, bool(ticket & PLAIN))
    solution = projector.solve(*arrays, is_single, bool(ticket & WARN))
    y = like(solution.rounded if is_single else solution.points.copy(), inputs[0])
    return [y, *map(torch.from_numpy, (solution.statuses, solution.points, solution.faces))]


def project_backward(
    grads: Sequence[Tensor], inputs: Sequence[Tensor], outputs: Sequence[Tensor], ticket: int, needed: Sequence[bool]
) -> list[Tensor | None]:
    projector = subject_of(ticket)
    predictions, features, _ = as_batch(projector.model, inputs, bool(ticket & PLAIN))
    statuses, points, faces = (np.ascontiguousarray(output.numpy()) for output in outputs)
    solution = Projections(points, points, faces, statuses)
    pulled = projector.pull_back(predictions, features, solution, as_doubles(grads[0]), any(needed[1:]))
    return as_gradients(projector.model, inputs, needed, features, *pulled)


def empty_face(projector: Projector) -> Tensor:
    """`[0, ...]`, with the shape and the dtype of the projector's faces."""
    return torch.from_numpy(np.empty((0, *projector.solver.face_shape), projector.solver.face_dtype))


def empty_outputs(yhat: Tensor, num_columns: int, face_shape: Sequence[int], face_dtype: torch.dtype) -> list[Tensor]:
    shape = (yhat.shape[0], num_columns)
    kept = ((shape[:1], torch.int8), (shape, torch.float64), ((shape[0], *face_shape), face_dtype))
    return [yhat.new_empty(shape), *(yhat.new_empty(size, dtype=dtype) for size, dtype in kept)]


def _project_fake(inputs: Sequence[Tensor], ticket: int) -> list[Tensor]:
    face = empty_face(subject_of(ticket))
    return empty_outputs(inputs[0], subject_of(ticket).model.num_columns, face.shape[1:], face.dtype)


def _breach_forward(inputs: Sequence[Tensor], ticket: int) -> list[Tensor]:
    worst, culprits, _ = subject_of(ticket).measure(*as_batch(subject_of(ticket), inputs, bool(ticket & PLAIN))[:2])
    return [like(worst, inputs[0]), torch.from_numpy(culprits)]


def _breach_backward(
    grads: Sequence[Tensor], inputs: Sequence[Tensor], outputs: Sequence[Tensor], ticket: int, needed: Sequence[bool]
) -> list[Tensor | None]:
    model = subject_of(ticket)
    points, features, _ = as_batch(model, inputs, bool(ticket & PLAIN))
    pulled = np.zeros(points.shape), np.zeros(features.shape)
    pull_breach(model.table, points, features, np.ascontiguousarray(outputs[0].numpy()), as_doubles(grads[0]), *pulled)
    return as_gradients(model, inputs, needed, features, *pulled)


def _breach_fake(inputs: Sequence[Tensor], ticket: int) -> list[Tensor]:
    return [inputs[0].new_empty(len(inputs[0])), inputs[0].new_empty(len(inputs[0]), dtype=torch.int64)]


project_op = ops.define(
    "project", project_forward, project_backward, _project_fake, per_sample=None, saves_outputs=False
)
_breach = ops.define("breach", _breach_forward, _breach_backward, _breach_fake, per_sample=None, saves_outputs=False)


def _prepare(subject: Any, model: NumericModel, y: Tensor, parameters: Mapping[str, Any]) -> tuple[list[Tensor], int]:
    if torch.compiler.is_exporting():
        raise ModelError(
            "`project`, `solve` and `violation` cannot be part of an exported program, which would not run in another "
            'process. Call a layer instead; with on_failure="nan", NaN marks a sample that has no point.'
        )
    inputs = Outline(model.num_outputs, model.parameters.shapes).flatten(y, parameters)
    return inputs, Ticket.of(subject, PLAIN if are_doubles_plain(parameters) else 0)


def project(projector: Projector, yhat: Any, parameters: Mapping[str, Any]) -> ProjectionResult:
    check_order(labels_in(yhat, 1), projector.model.names, "the prediction")
    yhat = as_tensor(yhat)
    inputs, ticket = _prepare(projector, projector.model, yhat, parameters)
    y, *found = project_op(inputs, ticket)
    y = y.reshape(*yhat.shape[:-1], y.shape[1])
    statuses = found[0].reshape(yhat.shape[:-1]).to(y.device)
    is_transformed = torch._C._are_functorch_transforms_active()
    kept = [value.clone() for value in inputs]  # The result is read later, when the user may have changed them.
    arrays = functools.partial(_result_arrays, projector.model, found[1:], kept, ticket)
    status = statuses if statuses.ndim or is_transformed else Status(int(statuses))
    reader = functools.partial(read, projector, [*kept, *found], ticket & PLAIN)
    return ProjectionResult(y, status, projector, arrays, reader if y.requires_grad or is_transformed else None)


def _result_arrays(
    model: NumericModel, found: Sequence[Tensor], inputs: Sequence[Tensor], ticket: int
) -> tuple[Any, ...]:
    return found[0].numpy(), *as_batch(model, inputs, bool(ticket & PLAIN)), found[1].numpy()


def violation(model: NumericModel, y: Any, parameters: Mapping[str, Any]) -> Tensor:
    check_order(labels_in(y, 1), model.names, "y")
    y = as_tensor(y)
    inputs, ticket = _prepare(model, model, y, parameters)
    worst = _breach(inputs, ticket)[0]
    if model.units.integer.any():
        whole = inputs[0][:, model.units.integer.nonzero()[0]]
        worst = torch.maximum(worst, (whole - whole.round()).abs().amax(1))
    return worst.reshape(y.shape[:-1])
