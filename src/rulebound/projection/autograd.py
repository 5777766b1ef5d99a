"""The projection and `violation` as torch operators. The kernels run on the CPU in float64, whatever comes in."""

import functools
import secrets
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rulebound._runtime import ops
from rulebound._runtime.devices import move
from rulebound.errors import ModelError
from rulebound.modeling.precision import DOUBLE, UNIFORM
from rulebound.programs.status import Status
from rulebound.projection.numeric import NumericModel
from rulebound.projection.projector import Projector
from rulebound.projection.results import ProjectionResult
from rulebound.solvers.search.breach import pull_breach
from rulebound.solvers.search.solver import Projections

# A ticket's last bits: whether to warn of unproved answers, and whether the float64 parameters were Python's numbers.
_WARN, _PLAIN, _FLAG_BITS = 1, 2, 2
_PLAIN_TYPES = (float, int, list, tuple)
_traced: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_serials: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class Ticket(int):
    """An operator's static argument, which holds a projector or a model.

    Eager calls pass it as it is, so a backward pass can outlive the layer. A traced graph keeps only its number, which
    is random, since torch caches graphs on disk by their arguments.
    """

    subject: Any

    @staticmethod
    def pair(subject: Any, warn: bool = False) -> tuple["Ticket", "Ticket"]:
        """The tickets without `_PLAIN`, and with it."""
        if (serial := _serials.get(subject)) is None:
            serial = _serials[subject] = secrets.randbits(60)
            _traced[serial] = subject
        first, second = (Ticket(serial << _FLAG_BITS | _WARN * warn | plain) for plain in (0, _PLAIN))
        first.subject = second.subject = subject
        return first, second


def _subject(ticket: int) -> Any:
    return ticket.subject if type(ticket) is Ticket else _traced[int(ticket) >> _FLAG_BITS]


def _array(tensor: Tensor) -> np.ndarray:
    array = tensor.numpy(force=True) if tensor.dtype != torch.bfloat16 else tensor.float().numpy(force=True)
    return np.ascontiguousarray(array, np.float64)


def _like(array: np.ndarray, tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float32:  # NumPy converts small arrays faster, and some devices have no float64.
        array = array.astype(np.float32, copy=False)
    result = torch.from_numpy(array)
    return result if tensor.is_cpu and result.dtype == tensor.dtype else move(result, tensor.device, tensor.dtype)


def _as_arrays(model: NumericModel, inputs: Sequence[Tensor], ticket: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An operator's inputs as points, features and the parameters' precision."""
    points, values = _array(inputs[0]), inputs[1:]
    if not model.parameters.width:
        return points, np.empty((len(points), 0)), UNIFORM[DOUBLE]
    precision = model.parameters.precision(values, [bool(ticket & _PLAIN)] * len(values))
    return points, model.parameters.evaluate([_array(value) for value in values], len(points), precision), precision


def _gradients(
    model: NumericModel, inputs: Sequence[Tensor], needed: Sequence[bool], features: np.ndarray, *pulled: np.ndarray
) -> list[Tensor | None]:
    parts = [pulled[0], *(model.parameters.pull_back(features, pulled[1]) if any(needed[1:]) else ())]
    return [_like(parts[k], inputs[k]) if need else None for k, need in enumerate(needed)]


def _project_forward(inputs: Sequence[Tensor], ticket: int) -> list[Tensor]:
    projector, is_single = _subject(ticket), inputs[0].dtype == torch.float32
    solution = projector.solve(*_as_arrays(projector.model, inputs, ticket), is_single, bool(ticket & _WARN))
    y = _like(solution.rounded if is_single else solution.points.copy(), inputs[0])
    return [y, *map(torch.from_numpy, (solution.statuses, solution.points, solution.faces))]


def _project_backward(
    grads: Sequence[Tensor], inputs: Sequence[Tensor], outputs: Sequence[Tensor], ticket: int, needed: Sequence[bool]
) -> list[Tensor | None]:
    projector = _subject(ticket)
    predictions, features, _ = _as_arrays(projector.model, inputs, ticket)
    statuses, points, faces = (np.ascontiguousarray(output.numpy()) for output in outputs)
    solution = Projections(points, points, faces, statuses)
    pulled = projector.pull_back(predictions, features, solution, _array(grads[0]), any(needed[1:]))
    return _gradients(projector.model, inputs, needed, features, *pulled)


def _project_fake(inputs: Sequence[Tensor], ticket: int) -> list[Tensor]:
    shape = (inputs[0].shape[0], _subject(ticket).model.num_columns)
    face = torch.from_numpy(np.empty(0, _subject(ticket).solver.face_dtype)).dtype
    kept = ((shape[:1], torch.int8), (shape, torch.float64), ((shape[0], *_subject(ticket).solver.face_shape), face))
    return [inputs[0].new_empty(shape), *(inputs[0].new_empty(size, dtype=dtype) for size, dtype in kept)]


def _breach_forward(inputs: Sequence[Tensor], ticket: int) -> list[Tensor]:
    worst, culprits, _ = _subject(ticket).measure(*_as_arrays(_subject(ticket), inputs, ticket)[:2])
    return [_like(worst, inputs[0]), torch.from_numpy(culprits)]


def _breach_backward(
    grads: Sequence[Tensor], inputs: Sequence[Tensor], outputs: Sequence[Tensor], ticket: int, needed: Sequence[bool]
) -> list[Tensor | None]:
    model = _subject(ticket)
    points, features, _ = _as_arrays(model, inputs, ticket)
    pulled = np.zeros(points.shape), np.zeros(features.shape)
    pull_breach(model.table, points, features, np.ascontiguousarray(outputs[0].numpy()), _array(grads[0]), *pulled)
    return _gradients(model, inputs, needed, features, *pulled)


def _breach_fake(inputs: Sequence[Tensor], ticket: int) -> list[Tensor]:
    return [inputs[0].new_empty(len(inputs[0])), inputs[0].new_empty(len(inputs[0]), dtype=torch.int64)]


_project = ops.define(
    "project", _project_forward, _project_backward, _project_fake, per_sample=None, saves_outputs=False
)
_breach = ops.define("breach", _breach_forward, _breach_backward, _breach_fake, per_sample=None, saves_outputs=False)


def _as_tensor(value: Any, what: str, is_parameter: bool = False) -> Tensor:
    if not isinstance(value, Tensor):
        try:
            if (
                is_parameter
                and not isinstance(value, _PLAIN_TYPES)
                and np.asarray(value).dtype in (np.float32, np.float16)
            ):
                return torch.tensor(np.array(value))  # Its dtype says how its conditions are judged.
            value = torch.tensor(value, dtype=torch.float64)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ModelError(f"{what} must hold real numbers: {error}") from None
    if value.is_complex():
        raise ModelError(f"{what} must hold real numbers, but is complex")
    return value


def _flatten(model: NumericModel, y: Tensor, parameters: Mapping[str, Any]) -> list[Tensor]:
    """An operator's inputs. Half precision becomes float32, since it cannot hold a bound."""
    model.check_width(y.shape)
    if y.dtype not in (torch.float32, torch.float64):
        y = y.float()
    model.parameters.check_names(parameters)
    values = {name: _as_tensor(value, f'parameter "{name}"', True) for name, value in parameters.items()}
    aligned = model.parameters.align(values, tuple(y.shape[:-1]), torch)
    return [y if y.ndim == 2 else y.reshape(-1, y.shape[-1]), *aligned]


def _choose_ticket(tickets: Sequence[int], parameters: Mapping[str, Any]) -> int:
    """Python's numbers take the precision of what they meet, unless some parameter really is in float64."""
    for value in parameters.values():
        if isinstance(value, Tensor):
            if value.dtype == torch.float64:
                return tickets[0]
        elif not isinstance(value, _PLAIN_TYPES) and np.asarray(value).dtype == np.float64:
            return tickets[0]
    return tickets[1]


def project(projector: Projector, yhat: Any, parameters: Mapping[str, Any]) -> ProjectionResult:
    y, statuses, found, inputs, ticket = run(Ticket.pair(projector), projector.model, yhat, parameters)
    statuses = statuses.reshape(y.shape[:-1]).to(y.device)
    is_one = not statuses.ndim and not torch._C._are_functorch_transforms_active()
    kept = [value.detach().clone() for value in inputs]
    arrays = functools.partial(_result_arrays, projector.model, found, kept, ticket)
    return ProjectionResult(y, Status(statuses) if is_one else statuses, projector, arrays)


def _result_arrays(
    model: NumericModel, found: Sequence[Tensor], inputs: Sequence[Tensor], ticket: int
) -> tuple[Any, ...]:
    return found[0].numpy(), *_as_arrays(model, inputs, ticket), found[1].numpy()


def run(tickets: Sequence[int], model: NumericModel, yhat: Any, parameters: Mapping[str, Any]) -> tuple[Any, ...]:
    yhat = _as_tensor(yhat, "the prediction")
    inputs, ticket = _flatten(model, yhat, parameters), _choose_ticket(tickets, parameters)
    y, statuses, *found = _project(inputs, ticket)
    return y if yhat.ndim == 2 else y.reshape(*yhat.shape[:-1], y.shape[1]), statuses, found, inputs, ticket


def violation(model: NumericModel, y: Any, parameters: Mapping[str, Any]) -> Tensor:
    y = _as_tensor(y, "y")
    inputs = _flatten(model, y, parameters)
    worst = _breach(inputs, _choose_ticket(Ticket.pair(model), parameters))[0]
    if model.units.integer.any():
        whole = inputs[0][:, model.units.integer.nonzero()[0]]
        worst = torch.maximum(worst, (whole - whole.round()).abs().amax(1))
    return worst.reshape(y.shape[:-1])
