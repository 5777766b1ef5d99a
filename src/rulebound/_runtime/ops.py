"""Kernels as torch operators that work under autograd, `torch.compile` and `torch.func`.

`torch.library.custom_op` would do this in fewer lines, but it gives zero for forward-mode derivatives, fails under
`torch.func.grad`, imports dynamo and costs tens of microseconds a call.

Three shortcuts use private names of torch, which are looked for once. Without them eager calls go through the
dispatcher, `torch.compile` breaks its graph at an operator, and torch's older vmap says that it has no rule for one.
"""

from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

Forward = Callable[[Sequence[Tensor], Any], Sequence[Tensor]]
Backward = Callable[
    [Sequence[Tensor], Sequence[Tensor], Sequence[Tensor], Any, Sequence[bool]], Sequence[Tensor | None]
]

_library = torch.library.Library("rulebound", "FRAGMENT")
PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))


def _can_skip_dispatcher() -> bool:
    try:
        torch._C._are_functorch_transforms_active()
        torch._C._len_torch_dispatch_stack()
        torch._C._get_tracing_state()
        torch._C._has_storage(torch.empty(0))
        return isinstance(forward_ad._current_level, int) and hasattr(torch._C._FunctionBase, "apply")
    except (AttributeError, TypeError):
        return False


_CAN_SKIP_DISPATCHER = _can_skip_dispatcher()
_HAS_OLDER_VMAP = (
    hasattr(getattr(torch._C, "_functorch", None), "is_legacy_batchedtensor")
    and hasattr(torch, "_add_batch_dim")
    and hasattr(torch, "_remove_batch_dim")
)


def define(
    name: str,
    forward: Forward,
    backward: Backward | None,
    fake: Forward,
    *,
    static: type = int,
    differentiable: int = 1,
    per_sample: int | None = 0,
    saves_outputs: bool = True,
) -> Callable[[Sequence[Tensor], Any], Sequence[Tensor]]:
    """Register an operator, and return the function `(inputs, static) -> outputs` that calls it.

    The three functions get plain tensors, with gradients off, so `.numpy()` works on them. They may raise and warn.
    They must not change their inputs, nor return one or a view of one. Forward mode and second derivatives raise.

    Args:
        name: unique in the library.
        forward: `(inputs, static) -> outputs`, two sequences of tensors.
        backward: `(grads, inputs, outputs, static, needed) -> gradients`, or None if nothing is differentiable.
            `grads` has a tensor, of any strides, for each differentiable output. The result has an entry for each
            input: a tensor of its shape and dtype where `needed` is true, and None elsewhere.
        fake: like `forward`, but returns empty tensors of the right shapes, dtypes and strides and reads no data.
        static: `int` or `str`, the type of the one argument that is not a tensor.
        differentiable: how many of the outputs, from the first, carry gradients.
        per_sample: how many of the inputs, from the first, have independent samples along axis 0, as all outputs then
            do; None for all, or a negative number for all but the last so many. `vmap` folds its axis into that one
            where it can, and otherwise loops.
        saves_outputs: if false, `backward` gets only the outputs without gradients; users may change the rest in place.
    """
    differentiable = differentiable if backward else 0
    forward_op = _register_forward(name, forward, fake, static, per_sample)
    traced_backward = _register_backward(name, backward, static, per_sample) if backward else None

    def save(context: Any, argument: Any, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        context.argument = argument
        context.save_for_backward(*inputs, *(outputs if saves_outputs else outputs[differentiable:]))
        if len(outputs) > differentiable:
            context.mark_non_differentiable(*outputs[differentiable:])

    def differentiate(ctx: Any, *grads: Any) -> Any:
        assert backward and traced_backward
        needed, saved, grads = ctx.needs_input_grad[1:], ctx.saved_tensors, grads[:differentiable]
        count = len(needed)
        if all(map(is_first_order, grads)):
            return None, *backward(grads, saved[:count], saved[count:], ctx.argument, needed)
        return None, *traced_backward(grads, saved[:count], saved[count:], ctx.argument, needed)

    class Traced(torch.autograd.Function):
        generate_vmap_rule = True
        backward = staticmethod(differentiate)

        @staticmethod
        def forward(argument: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
            return tuple(forward_op(inputs, argument))

        @staticmethod
        def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
            save(ctx, inputs[0], inputs[1:], output)

    class Eager(torch.autograd.Function):
        backward = staticmethod(differentiate)

        @staticmethod
        def forward(ctx: Any, argument: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
            outputs = tuple(forward(inputs, argument))
            save(ctx, argument, inputs, outputs)
            return outputs

    if hasattr(Eager, "_backward_cls"):
        Eager._backward_cls.__name__ = f"{name}_backward"  # What a tensor's `grad_fn` shows.
    apply_eagerly = eager_apply(Eager)

    def apply_traced(argument: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        return Traced.apply(argument, *inputs)

    def call(inputs: Sequence[Tensor], argument: Any) -> Sequence[Tensor]:
        if _is_plain(inputs):
            if torch.is_grad_enabled() or forward_ad._current_level >= 0:
                return apply_eagerly(argument, *inputs)
            return forward(inputs, argument)
        if torch.compiler.is_dynamo_compiling():  # Dynamo mistraces a `Function` under `torch.func` or `no_grad`.
            if hasattr(torch._dynamo, "nonstrict_trace"):
                return torch._dynamo.nonstrict_trace(apply_traced)(argument, *inputs)
            return torch.compiler.disable(apply_traced)(argument, *inputs)
        return apply_traced(argument, *inputs)

    return call


def _nothing_traces() -> bool:
    return _CAN_SKIP_DISPATCHER and not (
        torch.compiler.is_compiling()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
    )


def _is_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether the tensors hold data and nothing is tracing them, so that the dispatcher can be skipped."""
    return _nothing_traces() and PLAIN_TYPES.issuperset(map(type, tensors)) and not tensors[0].is_meta


def is_eager() -> bool:
    """Whether nothing traces this call, and no tensor has a tangent."""
    return _nothing_traces() and forward_ad._current_level < 0


def is_first_order(grad: Tensor) -> bool:
    """Whether a backward pass was given one plain gradient, and need not itself be differentiable."""
    return _is_plain((grad,)) and not torch.is_grad_enabled() and torch._C._has_storage(grad)


def eager_apply(function: Any) -> Callable[..., Any]:
    """`function.apply` for plain tensors, without the checks for `torch.func` that were made to know that."""
    return super(torch.autograd.Function, function).apply if _CAN_SKIP_DISPATCHER else function.apply


def _register(name: str, schema: str, real: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    def run(*arguments: Any) -> list[Tensor]:
        with torch.no_grad():
            return list(real(*arguments))

    _library.define(f"{name}{schema} -> Tensor[]")
    _library.impl(name, run, "CompositeExplicitAutograd")
    # Fake tensors use the kernel for the meta device. `register_fake` adds only a slow search for the caller's source.
    _library.impl(name, lambda *arguments: list(fake(*arguments)), "Meta")
    return getattr(torch.ops.rulebound, name).default


def _register_forward(name: str, forward: Forward, fake: Forward, static: type, per_sample: int | None) -> Any:
    op = _register(name, f"(Tensor[] inputs, {static.__name__} argument)", forward, fake)

    def mapped(info: Any, axes: Any, inputs: list[Tensor], argument: Any) -> tuple[list[Tensor], list[int]]:
        sampled = _sampled(len(inputs), per_sample)
        return _map(lambda tensors: op(tensors, argument), inputs, axes[0], sampled, info.batch_size)

    torch.library.register_vmap(op, mapped, lib=_library)
    return op


def _register_backward(name: str, backward: Backward, static: type, per_sample: int | None) -> Backward:
    """`backward` as an operator whose own derivative raises. Its tensors are the inputs, the outputs and `grads`."""

    def real(tensors: list[Tensor], argument: Any, needed: list[bool], grad_count: int) -> list[Tensor]:
        count = len(needed)
        gradients = backward(tensors[-grad_count:], tensors[:count], tensors[count:-grad_count], argument, needed)
        wanted = [gradient for gradient, need in zip(gradients, needed, strict=True) if need and gradient is not None]
        return [  # Compiled code relies on the strides that `fake` promised.
            gradient if gradient.stride() == promised.stride() else promised.copy_(gradient)
            for gradient, promised in zip(wanted, fake(tensors, argument, needed, grad_count), strict=True)
        ]

    def fake(tensors: list[Tensor], argument: Any, needed: list[bool], grad_count: int) -> list[Tensor]:
        return [torch.empty_like(tensor) for tensor, need in zip(tensors, needed, strict=False) if need]

    schema = f"(Tensor[] tensors, {static.__name__} argument, bool[] needed, int grad_count)"
    op = _register(f"{name}_backward", schema, real, fake)

    def mapped(info: Any, axes: Any, tensors: list[Tensor], *rest: Any) -> tuple[list[Tensor], list[int]]:
        needed = rest[1]
        sampled = _sampled(len(needed), per_sample)
        # A shared input's gradient is a sum over the samples, so folding would add up what vmap must keep apart.
        folds = all(own or not need for own, need in zip(sampled, needed, strict=True))
        sampled = sampled + [True] * (len(tensors) - len(needed)) if folds else [False] * len(tensors)
        return _map(lambda parts: op(parts, *rest), tensors, axes[0], sampled, info.batch_size)

    def batched(tensors: list[Tensor], *rest: Any) -> list[Tensor]:
        """`is_grads_batched=True` and `jacobian(vectorize=True)` use torch's older vmap, one level deep."""
        axes = [0 if torch._C._functorch.is_legacy_batchedtensor(tensor) else None for tensor in tensors]
        stacks = [
            tensor if axis is None else torch._remove_batch_dim(tensor, 1, 0, 0)
            for tensor, axis in zip(tensors, axes, strict=True)
        ]
        results, _ = mapped(SimpleNamespace(batch_size=len(stacks[axes.index(0)])), [axes], stacks, *rest)
        return [torch._add_batch_dim(result, 0, 1) for result in results]

    torch.library.register_vmap(op, mapped, lib=_library)
    if _HAS_OLDER_VMAP:
        _library.impl(op, batched, "Batched")

    class Once(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(rest: Callable[[], tuple[Any, ...]], *tensors: Tensor) -> tuple[Tensor, ...]:
            return tuple(op(tensors, *rest()))

        @staticmethod
        def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
            pass

        @staticmethod
        def backward(ctx: Any, *grads: Tensor) -> None:
            raise NotImplementedError(f"rulebound's {name} has first derivatives only; it was differentiated twice.")

    def traced(
        grads: Sequence[Tensor],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        argument: Any,
        needed: Sequence[bool],
    ) -> list[Tensor | None]:
        tensors, rest = [*inputs, *outputs, *grads], (argument, list(needed), len(grads))
        # `torch.func` would look for tensors inside a tuple, so `rest` travels in a closure.
        found = list(Once.apply(lambda: rest, *tensors))
        return [found.pop(0) if need else None for need in needed]

    return traced


def _sampled(count: int, per_sample: int | None) -> list[bool]:
    """Which of `count` inputs have a sample axis. See `define`."""
    return [index in range(count)[:per_sample] for index in range(count)]


def _map(
    op: Callable[[list[Tensor]], list[Tensor]],
    tensors: list[Tensor],
    axes: list[int | None],
    sampled: list[bool],
    size: int,
) -> tuple[list[Tensor], list[int]]:
    """Apply `op` along `axes`: in one call if only tensors with a sample axis are mapped, and else in `size` calls."""
    stacks = [
        tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        for tensor, axis in zip(tensors, axes, strict=True)
    ]
    if all(own or axis is None for own, axis in zip(sampled, axes, strict=True)):
        samples = stacks[0].shape[1]
        folded = [stack.flatten(0, 1) if sampled[index] else tensors[index] for index, stack in enumerate(stacks)]
        results = [result.unflatten(0, (size, samples)) for result in op(folded)]
    else:
        calls = [op([stack[index] for stack in stacks]) for index in range(size)]
        results = [torch.stack(parts) for parts in zip(*calls, strict=True)]
    return results, [0] * len(results)
