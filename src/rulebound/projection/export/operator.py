"""The operators in an exported program. Their names and signatures are a stored format.

They take the model as text, and keep nothing between the forward and the backward pass, which solves again. A program
thus depends on no solver's inner workings, and runs under later releases.
"""

from typing import Any

import torch
from torch import Tensor

from rulebound.projection.autograd import project_backward, project_forward
from rulebound.projection.export.text import read_text
from rulebound.projection.tensors import Outline
from rulebound.projection.tickets import PLAIN, WARN, Ticket

_library = torch.library.Library("rulebound", "FRAGMENT")
_library.define("layer(Tensor[] inputs, str model, bool is_plain) -> Tensor")
_library.define("layer_backward(Tensor grad, Tensor[] inputs, str model, bool is_plain) -> Tensor[]")


def _ticket(inputs: list[Tensor], text: str, flags: int) -> Ticket:
    """A program may be run on other shapes than it was made for, and the kernels must never see those."""
    projector = read_text(text)
    Outline(projector.model.num_outputs, projector.model.parameters.shapes).check_inputs(inputs)
    return Ticket.of(projector, flags)


def _forward(inputs: list[Tensor], text: str, is_plain: bool) -> Tensor:
    with torch.no_grad():
        columns = project_forward(inputs, _ticket(inputs, text, WARN | PLAIN * is_plain))[0]
        return columns[:, : inputs[0].shape[1]].contiguous()


def _backward(grad: Tensor, inputs: list[Tensor], text: str, is_plain: bool) -> list[Tensor]:
    with torch.no_grad():
        ticket = _ticket(inputs, text, PLAIN * is_plain)
        columns, *kept = project_forward(inputs, ticket)
        grad = torch.nn.functional.pad(grad, (0, columns.shape[1] - grad.shape[1]))
        gradients: Any = project_backward([grad], inputs, kept, ticket, [True] * len(inputs))
        return [gradient.contiguous() for gradient in gradients]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[0])
    ctx.rest = inputs[1:]


@torch.autograd.function.once_differentiable
def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
    return tuple(torch.ops.rulebound.layer_backward(grad, ctx.saved_tensors, *ctx.rest))


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    pairs = zip(_gradients(ctx, grad), ctx.needs_input_grad[0], strict=True)
    return [gradient if is_needed else None for gradient, is_needed in pairs], None, None


def _mapped(info: Any, axes: Any, inputs: list[Tensor], *rest: Any) -> tuple[Tensor, int]:
    """Under `torch.vmap`, the mapped axis joins that of the samples."""
    pairs = zip(inputs, axes[0], strict=True)
    stacks = [x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0) for x, axis in pairs]
    return stored_layer([stack.flatten(0, 1) for stack in stacks], *rest).reshape(stacks[0].shape), 0


_library.impl("layer", _forward, "CompositeExplicitAutograd")
_library.impl("layer", lambda inputs, *rest: inputs[0].new_empty(inputs[0].shape), "Meta")
_library.impl("layer_backward", _backward, "CompositeExplicitAutograd")
_library.impl("layer_backward", lambda grad, inputs, *rest: [value.new_empty(value.shape) for value in inputs], "Meta")
torch.library.register_autograd("rulebound::layer", _differentiate, setup_context=_save, lib=_library)
torch.library.register_vmap("rulebound::layer", _mapped, lib=_library)

stored_layer = torch.ops.rulebound.layer.default
