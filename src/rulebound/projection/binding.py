"""A layer's forward pass. How the graph names the model depends on where the graph will run.

eagerly, or under `torch.func`   by a ticket, which is a number in this process
under `torch.compile`            by a tensor that holds that number, so that one graph serves any number of layers
in an exported program           by the whole model, as text
"""

import contextlib
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from inspect import Parameter, Signature
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rulebound._runtime import ops
from rulebound.errors import ModelError
from rulebound.modeling.labels import check_order, labels_in
from rulebound.projection import autograd
from rulebound.projection.export.operator import stored_layer
from rulebound.projection.export.text import write_text
from rulebound.projection.projector import Projector
from rulebound.projection.results import ProjectionResult
from rulebound.projection.single import project_one
from rulebound.projection.tensors import Outline, are_doubles_plain, as_tensor, like, no_prediction
from rulebound.projection.tickets import PLAIN, WARN, Ticket, subject_of

_HANDLE = 3  # Tensors after an operator's inputs: the ticket, and empty ones that are shaped like a point and a face.


def _empty(*shape: int) -> Tensor:
    return torch.from_numpy(np.empty((0, *shape)))


def _from_array(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    if torch.compiler.is_exporting():
        raise ModelError("a strict export loses the numbers of a NumPy array; pass the parameter as a tensor")
    return torch.as_tensor(value)


class _TicketArray(np.ndarray):
    """The memory of a ticket's tensor. It keeps the projector alive, so a backward pass can outlive the layer."""

    subject: Projector


class Binding:
    """A projector, for torch. `torch.compile` compiles again for each new number that it reads, but not for each new
    size of a tensor. So the model's shapes are also kept as those of empty tensors."""

    def __init__(self, projector: Projector) -> None:
        model = projector.model
        self.projector, self._outline = projector, Outline(model.num_outputs, model.parameters.shapes)
        self._tickets = Ticket.of(projector, WARN), Ticket.of(projector, WARN | PLAIN)
        self._number = int(self._tickets[0])
        ticket = np.array([self._number], np.int64).view(_TicketArray)
        ticket.subject = projector
        with torch.inference_mode(False):  # A backward pass could not keep tensors that were made in that mode.
            self._handle = [torch.from_numpy(ticket), _empty(model.num_columns), autograd.empty_face(projector)]
        self._like_prediction = _empty(model.num_outputs)
        self._like_parameters = {name: _empty(*shape) for name, shape in model.parameters.shapes.items()}

    def outline(self) -> Outline:
        if not torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting():
            return self._outline
        shapes = {name: tuple(empty.shape[1:]) for name, empty in self._like_parameters.items()}
        return Outline(self._like_prediction.shape[1], shapes)

    def forward(self, yhat: Any, /, **parameters: Any) -> Tensor:
        y = self._forward_one(yhat, parameters)
        return self.forward_batch(yhat, parameters) if y is None else y

    def optimise(self, /, *unnamed: Any, **parameters: Any) -> Tensor:
        if unnamed:
            listed = ", ".join(f"{name}=..." for name in self._like_parameters)
            raise ModelError(f"an OptimizationLayer takes its parameters by keyword: layer({listed})")
        return self.forward(no_prediction(self.outline(), parameters), **parameters)

    def own_forward(self, method: Callable[..., Tensor]) -> Callable[..., Tensor]:
        """`method`, in a function that only layers with the same graph share. Torch allows a function eight graphs."""
        empties = [*self._handle, self._like_prediction, *self._like_parameters.values()]
        kinds = [(empty.dtype, *(min(size, 2) for size in empty.shape)) for empty in empties]
        return MethodType(_copy_of(method, tuple(self._like_parameters), *kinds), self)

    def forward_batch(self, yhat: Any, parameters: Mapping[str, Any]) -> Tensor:
        if not isinstance(yhat, Tensor) and (labels := labels_in(yhat, 1)):
            check_order(labels, self.projector.model.names, "the prediction")
        yhat = as_tensor(yhat)
        if torch.compiler.is_dynamo_compiling():  # It cannot read an array's dtype.
            parameters = {name: _from_array(value) for name, value in parameters.items()}
        inputs, is_plain = self.outline().flatten(yhat, parameters), are_doubles_plain(parameters)
        if torch.compiler.is_exporting() or torch.jit.is_tracing():
            y = stored_layer(inputs, _text(self._number), is_plain)
        elif torch.compiler.is_compiling():
            y = _by_handle([*inputs, *self._handle], PLAIN * is_plain)[0][:, : yhat.shape[-1]].contiguous()
        else:
            y = autograd.project_op(inputs, self._tickets[is_plain])[0]
            y = y if y.shape[1] == yhat.shape[-1] else y[:, : yhat.shape[-1]].contiguous()
        return y if yhat.ndim == 2 else y.reshape(yhat.shape)

    def _forward_one(self, yhat: Any, parameters: Mapping[str, Any]) -> Tensor | None:
        """One sample goes by way of NumPy, which is several times quicker than an operator."""
        if not ops.is_eager() or type(yhat) not in ops.PLAIN_TYPES or yhat.shape not in self.projector.rooms:
            return None
        arrays, learning = {**parameters, "": yhat}, {}
        try:
            for name, value in arrays.items():
                if type(value) in ops.PLAIN_TYPES:
                    if value.requires_grad:
                        learning[name], value = value, value.detach()
                    arrays[name] = value.numpy()
                elif type(value) is not float:
                    return None
        except (TypeError, RuntimeError):  # On another device, or of a kind that NumPy lacks.
            return None
        if (result := project_one(self.projector, arrays.pop(""), arrays, True)) is None:
            return None
        if learning and torch.is_grad_enabled():
            return _apply_one((self, result, arrays, tuple(learning)), *learning.values())
        return torch.from_numpy(result.y)


@functools.cache
def _copy_of(method: Callable[..., Tensor], names: tuple[str, ...], *kinds: Hashable) -> FunctionType:
    """Its signature names the parameters if Python can, since `dynamic_shapes` cannot describe `**parameters`."""
    code = method.__code__
    function: Any = FunctionType(code.replace(), globals())
    with contextlib.suppress(ValueError):
        listed = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in code.co_varnames[: code.co_argcount]]
        function.__signature__ = Signature([*listed, *(Parameter(name, Parameter.KEYWORD_ONLY) for name in names)])
    return function


class _One(torch.autograd.Function):
    """Gives a sample that is already solved its gradient, in the inputs of the given names; "" is the prediction."""

    @staticmethod
    def forward(ctx: Any, solved: tuple[Binding, ProjectionResult, Any, Sequence[str]], *inputs: Tensor) -> Tensor:
        ctx.solved = solved
        ctx.save_for_backward(*inputs)
        return torch.from_numpy(solved[1].y)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        binding, result, arrays, names = ctx.solved
        (batch, found), layout, inputs = result.as_batch(), binding.projector.model.parameters, ctx.saved_tensors
        if ops.is_first_order(grad):
            seed, to_features = np.zeros(found.points.shape), names != ("",)
            seed[0, : grad.numel()] = grad.numpy(force=True)
            pulled = binding.projector.pull_back(batch.predictions, batch.features, found, seed, to_features)
            parts = [pulled[0], *(layout.pull_back(batch.features, pulled[1]) if to_features else ())]
            by_name = dict(zip(("", *layout.shapes), parts, strict=False))
            return None, *(like(by_name[name].reshape(x.shape), x) for name, x in zip(names, inputs, strict=True))
        # Batched gradients and second derivatives are the operator's business. The user may have reused the arrays.
        values: dict[str, Any] = {"": torch.from_numpy(batch.predictions.reshape(grad.shape).astype(result.y.dtype))}
        for name, value in layout.describe(batch.features[0]).items():
            values[name] = arrays[name] if type(arrays[name]) is float else value.astype(arrays[name].dtype)
        with torch.enable_grad():
            views = [x.view_as(x) for x in inputs]
            values |= dict(zip(names, views, strict=True))
            y = binding.forward_batch(values.pop(""), values)
        return None, *torch.autograd.grad(y, views, grad, create_graph=torch.is_grad_enabled())


_apply_one = ops.eager_apply(_One)


def _text(number: int) -> str:
    return write_text(subject_of(number))


# This is all that `torch.compiler.assume_constant_result` does, apart from taking seconds to import dynamo.
_text._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _forward(inputs: Sequence[Tensor], flags: int) -> list[Tensor]:
    return autograd.project_forward(inputs[:-_HANDLE], int(inputs[-_HANDLE]) | flags)


def _backward(
    grads: Sequence[Tensor], inputs: Sequence[Tensor], outputs: Sequence[Tensor], flags: int, needed: Sequence[bool]
) -> list[Tensor | None]:
    ticket = int(inputs[-_HANDLE]) | flags
    return autograd.project_backward(grads, inputs[:-_HANDLE], outputs, ticket, needed[:-_HANDLE]) + [None] * _HANDLE


def _fake(inputs: Sequence[Tensor], flags: int) -> list[Tensor]:
    return autograd.empty_outputs(inputs[0], inputs[-2].shape[1], inputs[-1].shape[1:], inputs[-1].dtype)


_by_handle = ops.define("project_by_handle", _forward, _backward, _fake, per_sample=-_HANDLE, saves_outputs=False)
