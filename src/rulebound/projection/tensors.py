"""From what a user passes to an operator's inputs, from those to the kernels' arrays, and back."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rulebound._runtime.devices import move
from rulebound.errors import ModelError
from rulebound.modeling.precision import DOUBLE, UNIFORM
from rulebound.projection.numeric import NumericModel
from rulebound.projection.parameters import ParameterLayout

_PLAIN_TYPES = (float, int, list, tuple)
_FULL_FLOATS = (torch.float32, torch.float64)


class Outline(ParameterLayout):
    """The shapes of a model's inputs, and no more. While torch traces, they may be symbols."""

    def __init__(self, num_outputs: int, shapes: Mapping[str, tuple[int, ...]]) -> None:
        self.num_outputs, self.shapes = num_outputs, dict(shapes)

    def flatten(self, y: Tensor, parameters: Mapping[str, Any]) -> list[Tensor]:
        """An operator's inputs, with one axis of samples. Half precision becomes float32, as it cannot hold a bound."""
        if not y.ndim or y.shape[-1] != self.num_outputs:
            raise ModelError(
                f"the input has shape {tuple(y.shape)}, but its last axis must hold the {self.num_outputs} outputs"
            )
        self.check_names(parameters)
        inputs, batch = [y if y.dtype in _FULL_FLOATS else y.float()], tuple(y.shape[:-1])
        is_aligned = len(batch) == 1
        for name, shape in self.shapes.items():
            # Ranks go first: comparing a traced batch's size with another axis would forbid the two to be equal.
            value, full = as_tensor(parameters[name], name), (*batch, *shape)
            if batch and value.ndim == len(shape) and value.shape == shape:
                value = value.expand(full)
            inputs.append(value)
            is_aligned = is_aligned and value.ndim == len(full) and value.shape == full
        if is_aligned:
            return inputs
        aligned = self.align(dict(zip(self.shapes, inputs[1:], strict=True)), batch, torch)
        return [inputs[0] if len(batch) == 1 else inputs[0].reshape(-1, y.shape[-1]), *aligned]

    def check_inputs(self, inputs: Sequence[Tensor]) -> None:
        """Refuse what `flatten` would not have given."""
        sizes = [self.num_outputs, *map(math.prod, self.shapes.values())]
        found = [(*value.shape[:1], math.prod(value.shape[1:])) for value in inputs]
        if not inputs or inputs[0].ndim != 2 or found != [(len(inputs[0]), size) for size in sizes]:
            shapes = [tuple(value.shape) for value in inputs]
            raise ModelError(
                f"this layer takes inputs with {sizes} numbers for each sample, but got the shapes {shapes}"
            )


def no_prediction(outline: Outline, parameters: Mapping[str, Any]) -> Tensor:
    """Zeros with the batch, the dtype and the device that the parameters imply."""
    outline.check_names(parameters)
    tensors = [value for value in parameters.values() if isinstance(value, Tensor)]
    dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    dtype = torch.float32 if dtypes and torch.float64 not in dtypes else torch.float64
    shape = (*outline.batch_of(parameters), outline.num_outputs)
    return torch.zeros(shape, dtype=dtype, device=tensors[0].device if tensors else None)


def as_tensor(value: Any, parameter: str | None = None) -> Tensor:
    """The prediction, or the parameter of that name."""
    if isinstance(value, Tensor) and not value.dtype.is_complex:
        return value if value.layout == torch.strided else value.to_dense()
    what = "the prediction" if parameter is None else f'parameter "{parameter}"'
    if isinstance(value, Tensor):
        raise ModelError(f"{what} must hold real numbers, but is complex")
    if type(value) is float and torch.compiler.is_dynamo_compiling():  # `torch.tensor` needs a graph for each value.
        return torch.ones((), dtype=torch.float64) * value
    value = value.toarray() if hasattr(value, "toarray") else value  # A parameter has every entry, even from SciPy.
    value = value.to_numpy() if hasattr(value, "to_numpy") else value
    try:
        if isinstance(value, list | tuple) and _holds_tensor(value):  # `torch.tensor` would drop their gradients.
            return torch.stack([as_tensor(item, parameter) for item in value])
        if parameter and not _is_plain(value) and np.asarray(value).dtype in (np.float32, np.float16):
            return torch.tensor(np.array(value))  # Its dtype says how its conditions are judged.
        return torch.tensor(value, dtype=torch.float64)
    except (TypeError, ValueError, RuntimeError) as error:
        raise ModelError(f"{what} must hold real numbers: {error}") from None


def _holds_tensor(value: Any) -> bool:
    """Or a series, which torch would index by label."""
    if isinstance(value, list | tuple):
        return any(map(_holds_tensor, value))
    return isinstance(value, Tensor) or hasattr(value, "to_numpy")


def _is_plain(value: Any) -> bool:
    """Whether it is one of Python's own numbers, or a list that starts with one."""
    if isinstance(value, list | tuple):
        return not value or _is_plain(value[0])
    return isinstance(value, float | int)


def are_doubles_plain(parameters: Mapping[str, Any]) -> bool:
    """Python's numbers take the precision of what they meet, unless some parameter really is in float64."""
    for value in parameters.values():
        if isinstance(value, Tensor):
            if value.dtype == torch.float64:
                return False
        elif not isinstance(value, _PLAIN_TYPES) and np.asarray(value).dtype == np.float64:
            return False
    return True


def as_array(tensor: Tensor) -> np.ndarray:
    """With the same numbers, and if it can in the same memory."""
    return tensor.numpy(force=True) if tensor.dtype != torch.bfloat16 else tensor.float().numpy(force=True)


def as_doubles(tensor: Tensor) -> np.ndarray:
    return np.ascontiguousarray(as_array(tensor), np.float64)


def like(array: np.ndarray, tensor: Tensor) -> Tensor:
    if tensor.dtype == torch.float32:  # NumPy converts small arrays faster, and some devices have no float64.
        array = array.astype(np.float32, copy=False)
    result = torch.from_numpy(array)
    return result if tensor.is_cpu and result.dtype == tensor.dtype else move(result, tensor.device, tensor.dtype)


def as_batch(
    model: NumericModel, inputs: Sequence[Tensor], is_plain: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """An operator's inputs as points, features and the parameters' precision."""
    points, layout = as_doubles(inputs[0]), model.parameters
    if not layout.width:
        return points, np.empty((len(points), 0)), UNIFORM[DOUBLE]
    precision = layout.precision(inputs[1:], [is_plain] * len(layout.shapes))
    values = [as_array(value).reshape(len(points), size) for value, size in zip(inputs[1:], layout.sizes, strict=True)]
    return points, layout.evaluate(values, len(points), precision), precision


def as_gradients(
    model: NumericModel, inputs: Sequence[Tensor], needed: Sequence[bool], features: np.ndarray, *pulled: np.ndarray
) -> list[Tensor | None]:
    """Those in the inputs, from those in the points and in the features."""
    parts = [pulled[0], *(model.parameters.pull_back(features, pulled[1]) if any(needed[1:]) else ())]
    return [like(parts[k].reshape(inputs[k].shape), inputs[k]) if need else None for k, need in enumerate(needed)]
