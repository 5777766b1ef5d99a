"""The projection and `violation` as torch operators. The kernels run on the CPU in float64, whatever comes in."""

from __future__ import annotations

import functools
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rulebound._runtime import ops
from rulebound.errors import ModelError
from rulebound.programs.status import Status
from rulebound.projection.numeric import NumericModel
from rulebound.projection.projector import check_width
from rulebound.solvers.search.breach import pull_breach
from rulebound.solvers.search.solver import Solution

_subjects: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
_names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


class Handle(str):
    """Names a projector or a model to an operator, which takes only tensors and strings.

    It also holds its subject, so that a backward pass can outlive the layer.
    """

    subject: Any
    warn: bool

    @classmethod
    def of(cls, subject: Any, warn: bool = False) -> Handle:
        name = _names.get(subject) or _names.setdefault(subject, uuid.uuid4().hex)  # An id could come round again.
        handle = cls(name + "!" * warn)
        handle.subject, handle.warn = subject, warn
        _subjects[str(handle)] = subject
        return handle

    def __reduce__(self) -> tuple[Any, ...]:
        return Handle.of, (self.subject, self.warn)


def _array(tensor: Tensor) -> np.ndarray:
    array = tensor.numpy(force=True) if tensor.dtype != torch.bfloat16 else tensor.float().numpy(force=True)
    return np.ascontiguousarray(array, np.float64)


def _like(array: np.ndarray, tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float32:  # NumPy converts small arrays faster, and some devices have no float64.
        array = array.astype(np.float32, copy=False)
    return torch.from_numpy(array).to(tensor)


def as_arrays(model: NumericModel, inputs: Sequence[Tensor]) -> tuple[np.ndarray, np.ndarray]:
    """An operator's inputs as points and features."""
    return _array(inputs[0]), model.features.evaluate([_array(value) for value in inputs[1:]], len(inputs[0]))


def _gradients(
    model: NumericModel, inputs: Sequence[Tensor], needed: Sequence[bool], features: np.ndarray, *pulled: np.ndarray
) -> list[Tensor | None]:
    parts = [pulled[0], *(model.features.pull_back(features, pulled[1]) if any(needed[1:]) else ())]
    return [_like(parts[k], inputs[k]) if need else None for k, need in enumerate(needed)]


def _project_forward(inputs: Sequence[Tensor], key: str) -> list[Tensor]:
    projector, is_single = _subjects[key], inputs[0].dtype == torch.float32
    solution = projector.solve(*as_arrays(projector.model, inputs), round_too=is_single, warn=key.endswith("!"))
    y = _like(solution.rounded if is_single else solution.points.copy(), inputs[0])
    return [y, *map(torch.from_numpy, (solution.statuses, solution.points, solution.faces))]


def _project_backward(
    grads: Sequence[Tensor], inputs: Sequence[Tensor], outputs: Sequence[Tensor], key: str, needed: Sequence[bool]
) -> list[Tensor | None]:
    projector = _subjects[key]
    predictions, features = as_arrays(projector.model, inputs)
    statuses, points, faces = (np.ascontiguousarray(output.numpy()) for output in outputs)
    solution = Solution(points, points, faces, statuses)
    pulled = projector.pull_back(predictions, features, solution, _array(grads[0]), any(needed[1:]))
    return _gradients(projector.model, inputs, needed, features, *pulled)


def _project_fake(inputs: Sequence[Tensor], key: str) -> list[Tensor]:
    shape, face = inputs[0].shape, torch.from_numpy(np.empty(0, _subjects[key].solver.face_dtype)).dtype
    kept = ((shape[:1], torch.int8), (shape, torch.float64), ((shape[0], *_subjects[key].solver.face_shape), face))
    return [inputs[0].new_empty(shape), *(inputs[0].new_empty(size, dtype=dtype) for size, dtype in kept)]


def _breach_forward(inputs: Sequence[Tensor], key: str) -> list[Tensor]:
    worst, culprits, _ = _subjects[key].measure(*as_arrays(_subjects[key], inputs))
    return [_like(worst, inputs[0]), torch.from_numpy(culprits)]


def _breach_backward(
    grads: Sequence[Tensor], inputs: Sequence[Tensor], outputs: Sequence[Tensor], key: str, needed: Sequence[bool]
) -> list[Tensor | None]:
    model = _subjects[key]
    points, features = as_arrays(model, inputs)
    pulled = np.zeros(points.shape), np.zeros(features.shape)
    pull_breach(model.table, points, features, np.ascontiguousarray(outputs[0].numpy()), _array(grads[0]), *pulled)
    return _gradients(model, inputs, needed, features, *pulled)


def _breach_fake(inputs: Sequence[Tensor], key: str) -> list[Tensor]:
    return [inputs[0].new_empty(len(inputs[0])), inputs[0].new_empty(len(inputs[0]), dtype=torch.int64)]


_project = ops.define(
    "project", _project_forward, _project_backward, _project_fake, static=str, per_sample=None, saves_outputs=False
)
_breach = ops.define(
    "breach", _breach_forward, _breach_backward, _breach_fake, static=str, per_sample=None, saves_outputs=False
)


def _as_tensor(value: Any, what: str) -> Tensor:
    if not isinstance(value, Tensor):
        try:
            value = torch.tensor(value, dtype=torch.float64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ModelError(f"{what} must hold real numbers: {error}") from None
    if value.is_complex():
        raise ModelError(f"{what} must hold real numbers, but is complex")
    return value


def _flatten(model: NumericModel, y: Tensor, parameters: Mapping[str, Any]) -> list[Tensor]:
    """An operator's inputs. Half precision becomes float32, since it cannot hold a bound."""
    check_width(model, y.shape)
    if y.dtype not in (torch.float32, torch.float64):
        y = y.float()
    model.features.check_names(parameters)
    values = {name: _as_tensor(value, f'parameter "{name}"') for name, value in parameters.items()}
    aligned = model.features.align(values, tuple(y.shape[:-1]), torch)
    return [y if y.ndim == 2 else y.reshape(-1, y.shape[-1]), *aligned]


def project(handle: Handle, yhat: Any, parameters: Mapping[str, Any]) -> tuple[Tensor, Any, Callable[[], Any]]:
    """The first fields of a `ProjectionResult`, and its arrays. Under `torch.func`, tensors hold no data to read."""
    model = handle.subject.model
    y, statuses, points, inputs = run(handle, model, yhat, parameters)
    statuses = statuses.reshape(y.shape[:-1]).to(y.device)
    is_one = not statuses.ndim and not torch._C._are_functorch_transforms_active()
    kept = [value.detach().clone() for value in inputs]
    return y, Status(statuses) if is_one else statuses, functools.partial(_result_arrays, model, points, kept)


def _result_arrays(model: NumericModel, points: Tensor, inputs: Sequence[Tensor]) -> tuple[np.ndarray, ...]:
    return points.numpy(), *as_arrays(model, inputs)


def run(key: str, model: NumericModel, yhat: Any, parameters: Mapping[str, Any]) -> tuple[Any, ...]:
    yhat = _as_tensor(yhat, "the prediction")
    inputs = _flatten(model, yhat, parameters)
    y, statuses, points, _ = _project(inputs, key)
    return y if yhat.ndim == 2 else y.reshape(yhat.shape), statuses, points, inputs


def violation(model: NumericModel, y: Any, parameters: Mapping[str, Any]) -> Tensor:
    y = _as_tensor(y, "y")
    inputs = _flatten(model, y, parameters)
    worst = _breach(inputs, Handle.of(model))[0]
    if model.units.integer.any():
        whole = inputs[0][:, model.units.integer.nonzero()[0]]
        worst = torch.maximum(worst, (whole - whole.round()).abs().amax(1))
    return worst.reshape(y.shape[:-1])
