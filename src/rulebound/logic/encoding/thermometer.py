"""Thermometer encoding: a real feature becomes one bit for each threshold that it exceeds."""

import functools
import json
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from rulebound._runtime import ops, simd
from rulebound._runtime.devices import move
from rulebound._runtime.jit import kernel
from rulebound.errors import ModelError
from rulebound.logic.encoding.columns import (
    Column,
    columns_from_json,
    describe_columns,
    encode_columns,
    is_frame,
    is_named,
)
from rulebound.logic.encoding.device_check import check_on_device
from rulebound.logic.encoding.domains import are_domains, find_domains
from rulebound.logic.encoding.limits import UNIFORM_LIMITS, Limits, check_range, limits_for, limits_for_data
from rulebound.logic.encoding.thresholds import fit_thresholds
from rulebound.logic.inputs import batch_shape, check_tensor, finite_range, to_array
from rulebound.logic.sizes import check_size
from rulebound.logic.state import SavedModule, StateDictError

MAX_THRESHOLDS = 2**16  # For each feature: enough to tell all 16-bit values apart.
# Inputs that the kernels compare exactly in float32 or float64.
KERNEL_DTYPES = (torch.float32, torch.float64, torch.uint8, torch.int8, torch.int16, torch.bool)


def _checked_levels(inputs: Sequence[Tensor], is_training: int) -> list[Tensor]:
    x, thresholds, limits = inputs
    if thresholds.device != x.device:
        raise ModelError(f"The input is on {x.device} and the encoder is on {thresholds.device}. Move one with .to().")
    if x.is_cpu:
        check_range((x.float() if x.dtype == torch.bfloat16 else x).numpy(), Limits(*limits.tolist()))
    else:
        check_on_device(x, limits, bool(is_training))
    return _levels(inputs, 0)


def _levels(inputs: Sequence[Tensor], _: int) -> list[Tensor]:
    """`in_dtype` for tensors on any device."""
    x, thresholds = inputs[:2]
    return [thresholds.to(x.dtype, copy=True) if x.is_floating_point() else thresholds.floor()]


@kernel
def _write_bits(x: np.ndarray, levels: np.ndarray, shared: bool, count: int, out: np.ndarray) -> None:
    """Fill flat `out`. A store may run into the next feature's bits, so `levels` and `out` end in a spare vector."""
    zero, one, place = simd.splat(out, 0), simd.splat(out, 1), 0
    for sample in range(x.shape[0]):
        for feature in range(x.shape[1]):
            value, first = simd.splat(out, x[sample, feature]), 0 if shared else feature * count
            for level in range(0, count, simd.lanes(out)):
                simd.store_at(out, place + level, simd.where(value > simd.load_at(levels, first + level), one, zero))
            place += count


def _uniform(count: int) -> Tensor:
    return torch.arange(1, count + 1, dtype=torch.float64) / (count + 1)


def _on_device(tensor: Tensor, device: torch.device) -> Tensor:
    return move(tensor, device, torch.float32 if device.type == "mps" else torch.float64)  # mps has no float64.


@functools.lru_cache(maxsize=16)
def _uniform_buffers(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    with torch.device("cpu"):
        return _on_device(_uniform(count).unsqueeze(0), device), torch.tensor(UNIFORM_LIMITS)


def _bit_dtype(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else torch.get_default_dtype()


def _gate_major_bits(x: Tensor, levels: Tensor) -> Tensor:
    """Each bit's samples are adjacent in memory, as gate layers on a GPU read them."""
    bits = x.T.unsqueeze(1) > levels.unsqueeze(-1)
    return bits.to(_bit_dtype(x), memory_format=torch.contiguous_format).flatten(0, 1).T


def _bits(inputs: Sequence[Tensor], count: int) -> list[Tensor]:
    """Encode `[samples, features]` with `count` thresholds: an encoder's two buffers if they follow, else uniform."""
    x, dtype = inputs[0], _bit_dtype(inputs[0])
    (levels,) = _checked_levels([x, *(inputs[1:] or _uniform_buffers(count, x.device))], 0)
    if not (x.is_cpu and x.dtype in KERNEL_DTYPES and dtype in KERNEL_DTYPES):
        return [(x.unsqueeze(-1) > levels).flatten(1).to(dtype).contiguous()]
    out = torch.empty(x.numel() * count + simd.BYTES, dtype=dtype, device=x.device)
    bits = out.numpy()
    padded = np.zeros(levels.numel() + simd.BYTES, bits.dtype)
    padded[: -simd.BYTES] = levels.numpy().ravel()
    _write_bits(np.ascontiguousarray(x.numpy(), bits.dtype), padded, levels.shape[0] == 1, count, bits)
    return [out.resize_(x.shape[0], x.shape[1] * count)]


def _fake_bits(inputs: Sequence[Tensor], count: int) -> list[Tensor]:
    x = inputs[0]
    return [x.new_empty((x.shape[0], x.shape[1] * count), dtype=_bit_dtype(x))]


def _read_settings(values: list[float]) -> tuple[tuple[Column, ...], np.ndarray]:
    end = 1 + int(values[0])
    return columns_from_json(json.loads(bytes(map(int, values[1:end])))), np.reshape(values[end:], (-1, 3))


_levels_op = ops.define("thermometer_levels", _checked_levels, None, _levels)
_bits_op = ops.define("thermometer_bits", _bits, None, _fake_bits, per_sample=1)


def thermometer_encode(x: Tensor, num_thresholds: int = 15) -> Tensor:
    """Bits `x > i / (k + 1)` for i = 1..k: `[B, ...] -> [B, features·k]`, with a feature's bits adjacent.

    `x` is meant to lie in 0..1; values outside -1..2, such as pixels in 0..255, are an error.

    >>> thermometer_encode(torch.tensor([[0.7]]), num_thresholds=4)
    tensor([[1., 1., 1., 0.]])
    """
    check_tensor(x)
    count = check_size("num_thresholds", num_thresholds, 1, MAX_THRESHOLDS)
    (bits,) = _bits_op([x.detach().reshape(*x.shape[:1] or (1,), math.prod(x.shape[1:]))], count)
    return bits if x.ndim else bits[0]


class ThermometerEncoder(SavedModule):
    """Thermometer encoding with its thresholds in the `state_dict`: `[..., features] -> [..., features·k]`.

    Samples may also have several axes, as images do. With thresholds for each feature, they are the last axes
    that hold that many features. With shared thresholds, they are all axes after the first.

    Args:
        num_thresholds: that many uniform thresholds for values in 0..1, as in `thermometer_encode`. 15 by default.
        thresholds: instead, `[k]` thresholds for all features, or `[features, k]`.
        check_range: refuse input that is plainly in other units than the thresholds. NaN is always refused.
    """

    __module__ = "rulebound.logic"

    thresholds: Tensor  # [k] or [features, k]. Stays float64, so that casting a model cannot move a threshold.
    limits: Tensor
    domains: Tensor | None = None  # What `fit` saw of the features, for the exports: see `find_domains`. On the CPU.
    columns: tuple[Column, ...] = ()  # If it was fitted on a data frame.
    distinct: Tensor | None = None  # Then, on the CPU, the bits that it gives of the `features·k`.

    def __init__(self, num_thresholds: Any = None, *, thresholds: Any = None, check_range: bool = True) -> None:
        super().__init__()
        if num_thresholds is not None and thresholds is not None:
            raise ModelError("Give num_thresholds or thresholds, not both.")
        if num_thresholds is not None and not isinstance(num_thresholds, numbers.Number):
            thresholds = num_thresholds
        if thresholds is None:
            count = check_size("num_thresholds", 15 if num_thresholds is None else num_thresholds, 1, MAX_THRESHOLDS)
            values, limits = _uniform(count), UNIFORM_LIMITS
        else:
            array = to_array(thresholds, "thresholds").astype(np.float64)
            if array.ndim not in (1, 2) or array.size == 0 or not np.isfinite(array).all():
                raise ModelError(f"thresholds must be finite, of shape [k] or [features, k]; got shape {array.shape}.")
            check_size("The number of thresholds", array.shape[-1], 1, MAX_THRESHOLDS)
            values, limits = torch.tensor(array).contiguous(), limits_for(array.min(), array.max())
        self.register_buffer("thresholds", values)
        self.register_buffer("limits", torch.tensor(limits if check_range else Limits(), dtype=torch.float64))

    @classmethod
    def fit(cls, x: Any, num_thresholds: int = 15, *, per_feature: bool = True, check_range: bool = True) -> Self:
        """An encoder whose thresholds cut the training data `[samples, ...]` into bins of nearly equal size.

        A value that fills more than a bin, like an image's background, gets one bin, and the rest share the others.
        With `per_feature=False` all features share their thresholds, which suits convolutions.

        A data frame may also hold flags, categories, text and missing values. The encoder then matches columns by name,
        and gives each only as many bits as it has distinct thresholds.
        """
        count = check_size("num_thresholds", num_thresholds, 1, MAX_THRESHOLDS)
        columns = describe_columns(x) if is_frame(x) else ()
        data = encode_columns(columns, x) if columns else to_array(x, "x")
        if data.ndim == 0 or data.size == 0:
            raise ModelError(f"fit needs data of shape [samples, ...], not {list(data.shape)}.")
        data = data.reshape(len(data), -1)
        low, high = finite_range(data)
        thresholds = np.array([fit_thresholds(column, count) for column in (data.T if per_feature else [data])])
        encoder = cls(thresholds=thresholds if per_feature else thresholds[0], check_range=False)
        encoder.domains = torch.from_numpy(find_domains(data if per_feature else data.reshape(-1, 1)))
        encoder._name_columns(columns)
        if check_range:
            encoder.limits.copy_(torch.tensor(limits_for_data(data, low, high, is_table=bool(columns))))
        return encoder

    def _name_columns(self, columns: tuple[Column, ...]) -> None:
        self.columns, self.distinct = columns, None
        if columns and self.thresholds.ndim == 2:
            self.distinct = torch.from_numpy(np.flatnonzero(np.diff(self.thresholds.numpy(force=True), prepend=np.nan)))

    def num_bits(self, features: int) -> int:
        """The output's width for that many features."""
        return features * self.num_thresholds if self.distinct is None else len(self.distinct)

    def features(self, x: Any) -> Tensor:
        """A data frame as the float64 features that the encoder also takes, for a training loop to index."""
        if not self.columns or not is_named(x):
            check_tensor(x)
            return x
        return _on_device(torch.from_numpy(encode_columns(self.columns, x)), self.thresholds.device)

    @property
    def num_thresholds(self) -> int:
        return self.thresholds.shape[-1]

    @property
    def num_features(self) -> int | None:
        """The number of features, or None if they share their thresholds."""
        return self.thresholds.shape[0] if self.thresholds.ndim == 2 else None

    def levels(self, x: Tensor) -> Tensor:
        """Check `[samples, features]`, and return the thresholds `[1 or features, k]` as it is compared with them."""
        is_training = self.training and torch.is_grad_enabled()
        return _levels_op([x.detach(), torch.atleast_2d(self.thresholds), self.limits], int(is_training))[0]

    def forward(self, x: Any) -> Tensor:
        if not isinstance(x, Tensor):
            return self.forward(self.features(x)).to(torch.get_default_dtype())
        check_tensor(x)
        if self.num_features is None:
            batch = tuple(x.shape[:1]) if x.ndim > 1 else ()
        else:
            batch = batch_shape(tuple(x.shape), self.num_features, "This ThermometerEncoder")
        features = math.prod(x.shape[len(batch) :])
        x = x.detach().reshape(math.prod(batch), features)
        if x.is_cpu:
            (bits,) = _bits_op([x, torch.atleast_2d(self.thresholds), self.limits], self.num_thresholds)
        else:
            bits = _gate_major_bits(x, self.levels(x))
        if self.distinct is not None:
            bits = bits.index_select(1, self.distinct.to(bits.device, non_blocking=bits.is_cuda))
        return bits.reshape(*batch, self.num_bits(features))

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def apply(tensor: Tensor) -> Tensor:
            device = function(tensor.new_empty(0, dtype=torch.float32)).device
            if device.type != "mps" and not tensor.is_mps and (moved := function(tensor)).dtype == tensor.dtype:
                return moved
            return _on_device(tensor, device)

        return super()._apply(apply, recurse)

    def _settings(self) -> list[float]:
        """The length of the columns' JSON, its bytes, and the domains."""
        text = json.dumps(self.columns).encode("ascii")
        return [len(text), *text, *([] if self.domains is None else self.domains.flatten().tolist())]

    def _settings_fit(self, values: list[float]) -> bool:
        try:
            return are_domains(_read_settings(values)[1])
        except (ValueError, TypeError, IndexError, OverflowError):
            return False

    def _restore(self, values: list[float]) -> None:
        columns, domains = _read_settings(values)
        self.domains = torch.from_numpy(domains) if len(domains) else None
        self._name_columns(columns)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"columns": json.dumps(self.columns)}  # A pickle names no private class.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"columns": columns_from_json(json.loads(state.get("columns", "[]")))})

    def _check_tensors(self, state: dict[str, Any], prefix: str) -> None:
        """Shared thresholds may replace those for each feature, and the reverse."""
        given, own = state.get(prefix + "thresholds"), self.thresholds
        if not isinstance(given, Tensor) or given.shape == own.shape:
            return
        if given.ndim not in (1, 2) or given.ndim == own.ndim or given.shape[-1] != self.num_thresholds:
            raise StateDictError(
                f'size mismatch for "{prefix}thresholds": the checkpoint has {tuple(given.shape)} and this encoder '
                f"{tuple(own.shape)}. Build the encoder with the checkpoint's sizes."
            )

    def _make_room(self, state: dict[str, Any], prefix: str) -> None:
        """Take the checkpoint's shape, so that `ThermometerEncoder(k)` can load fitted thresholds."""
        if isinstance(given := state.get(prefix + "thresholds"), Tensor):
            if given.shape != self.thresholds.shape:
                self.thresholds = self.thresholds.new_empty(given.shape)
            self.domains, self.columns = None, ()  # They belong to the old thresholds.
        for key in (prefix + "thresholds", prefix + "limits"):
            if isinstance(state.get(key), Tensor) and state[key].is_mps:
                state[key] = state[key].cpu()  # Torch would copy it to float64 in one step.

    def extra_repr(self) -> str:
        return f"num_thresholds={self.num_thresholds}, num_features={self.num_features}"
