"""The Triton kernels as torch operators. Triton itself is imported on first use."""

from collections.abc import Sequence

import torch
from torch import Tensor

from rulebound._runtime import ops

_BLOCK = 1024  # Gates times samples in a block: with four warps, eight elements for each thread.
_MAX_SAMPLES = 128  # In a block. A gate's row is then read 512 bytes at a time.


def _blocks(samples: int, gates: int) -> tuple[int, int, dict[str, int]]:
    """How many blocks there are along the gates and along the samples, and their shape."""
    across = min(_MAX_SAMPLES, 1 << (samples - 1).bit_length())
    down = _BLOCK // across
    return -(-gates // down), -(-samples // across), {"GATES": down, "SAMPLES": across}


def _fake(inputs: Sequence[Tensor], _: int) -> list[Tensor]:
    x, table = inputs[:2]
    return [x.new_empty_strided((x.shape[0], table.shape[0]), (1, x.shape[0]))]


def _arguments(inputs: Sequence[Tensor]) -> tuple[Tensor | int, ...]:
    x, table, wiring = inputs
    return x.T.contiguous(), table.contiguous(), wiring.contiguous(), *x.shape, len(table)


def _forward(inputs: Sequence[Tensor], argument: int) -> list[Tensor]:
    from rulebound.logic.kernels.gpu import kernels

    (out,) = _fake(inputs, argument)
    if out.numel():
        down, across, shape = _blocks(*out.shape)
        with torch.cuda.device_of(out):
            kernels.forward[(down * across,)](*_arguments(inputs), out, INPUTS=inputs[2].shape[1], **shape)
    return [out]


def _backward(
    grads: Sequence[Tensor], inputs: Sequence[Tensor], _: Sequence[Tensor], argument: int, needed: Sequence[bool]
) -> list[Tensor | None]:
    from rulebound.logic.kernels.gpu import kernels

    x, grad = inputs[0], grads[0]
    down, across, shape = _blocks(*grad.shape)
    by_input = x.new_zeros((x.shape[1], x.shape[0]) if needed[0] else (1, 1))
    by_table = x.new_empty((across, *inputs[1].shape))
    if grad.numel():
        with torch.cuda.device_of(x):
            kernels.backward[(down * across,)](
                *_arguments(inputs),
                grad.T.contiguous(),
                by_input,
                by_table,
                TO_INPUT=needed[0],
                INPUTS=inputs[2].shape[1],
                **shape,
            )
    by_table = by_table[0] if across == 1 else by_table.sum(0)
    return [by_input.T if needed[0] else None, by_table if needed[1] else None, None]


def _zeros(inputs: Sequence[Tensor], argument: int) -> list[Tensor]:
    return [_fake(inputs, argument)[0].zero_()]


def _correlate(
    grads: Sequence[Tensor], inputs: Sequence[Tensor], _: Sequence[Tensor], argument: int, needed: Sequence[bool]
) -> list[Tensor | None]:
    from rulebound.logic.kernels.gpu import kernels

    (x, shares, candidates), grad = inputs, grads[0]
    down, across, shape = _blocks(len(x), shares.numel())
    by_share = x.new_empty((across, *shares.shape))
    if grad.numel():
        with torch.cuda.device_of(x):
            kernels.correlate[(down * across,)](
                x.T.contiguous(),
                candidates.contiguous(),
                *x.shape,
                *shares.shape,
                grad.T.contiguous(),
                by_share,
                **shape,
            )
    return [None, by_share.sum(0), None]


_mixture = ops.define("triton_mixture_gradient", _zeros, _correlate, _fake, per_sample=1, saves_outputs=False)
_gates = ops.define("triton_gates", _forward, _backward, _fake, per_sample=1, saves_outputs=False)


def triton_gates(x: Tensor, table: Tensor, wiring: Tensor) -> Tensor:
    """`formula.gates` on a CUDA device."""
    return _gates([x, table, wiring], 0)[0]


def triton_mixture_gradient(x: Tensor, shares: Tensor, candidates: Tensor) -> Tensor:
    """`formula.mixture_gradient` on a CUDA device, without a copy of every candidate's values."""
    return _mixture([x, shares, candidates], 0)[0]
