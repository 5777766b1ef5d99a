"""`check_range` for input on a GPU, where reading a number on the host waits for all work that is queued.

A training loop sends batch after batch of one shape. Their extremes are copied in the background, and judged at the
next call. Any other input is judged at once, for a single wait.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from rulebound.errors import ModelError
from rulebound.logic.encoding.limits import Limits, check_range
from rulebound.logic.inputs import to_array


class _Batch(NamedTuple):
    x: Tensor
    limits: Tensor  # On the host, like the extremes, once `copied` has happened.
    extremes: Tensor
    copied: Any  # A CUDA event, or None.


class _LastCall(NamedTuple):
    form: tuple[torch.Size, torch.dtype]
    unjudged: _Batch | None


_last_calls = WeakTensorKeyDictionary()  # By an encoder's limits.


def _describe(x: Tensor, limits: Tensor) -> _Batch:
    extremes = x.new_empty(2)
    torch.aminmax(x, out=extremes.unbind())
    limits, extremes = (tensor.to("cpu", non_blocking=x.is_cuda) for tensor in (limits, extremes))
    return _Batch(x, limits, extremes, torch.cuda.current_stream(x.device).record_event() if x.is_cuda else None)


def _judge(batch: _Batch) -> None:
    if batch.copied:
        batch.copied.synchronize()
    allowed, (low, high) = Limits(*batch.limits.tolist()), batch.extremes.tolist()
    if not (allowed.low <= low and high <= allowed.high and (high > 1 or not allowed.bytes)):
        check_range(to_array(batch.x, "x"), allowed)  # Only a suspect input is copied from its device.


def check_on_device(x: Tensor, limits: Tensor, is_training: bool) -> None:
    """Raise if `[samples, features]`, or the training batch before it, holds NaN or is in other units."""
    last, form = _last_calls.pop(limits, None), (x.shape, x.dtype)
    if last and last.unjudged:
        try:
            _judge(last.unjudged)
        except ModelError as error:
            raise ModelError(f"The batch before this one was invalid. {error}") from None
    if not x.numel():
        return
    if is_training and last and last.form == form:
        _last_calls[limits] = _LastCall(form, _describe(x.clone(), limits))  # The caller may reuse its memory.
    else:
        _judge(_describe(x, limits))
        _last_calls[limits] = _LastCall(form, None)
