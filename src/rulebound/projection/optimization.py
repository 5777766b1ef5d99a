"""A model with an objective as a module."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rulebound.projection.calls import uncompiled
from rulebound.projection.layer import DisjunctiveProjectionLayer
from rulebound.projection.results import ProjectionResult
from rulebound.projection.tensors import Outline


class OptimizationLayer(DisjunctiveProjectionLayer):
    """Maps the parameters of a model with an objective to its best outputs `[..., n]`. It has no weights.

    Each parameter is shared or per sample, and gradients reach them all. It keeps a snapshot of the model.

    >>> import torch, rulebound as rb
    >>> model = rb.DisjunctiveModel(2)
    >>> model.add(model.outputs.sum() == 1)
    >>> model.minimize(model.outputs @ model.outputs + model.parameter("c", 2) @ model.outputs)
    >>> OptimizationLayer(model)(c=torch.tensor([1.0, 0.0]))
    tensor([0.2500, 0.7500])
    """

    __module__ = "rulebound"
    _has_objective = True

    def forward(self, /, **parameters: Any) -> Tensor:  # type: ignore[override]
        return super().forward(no_prediction(self._binding.outline(), parameters), **parameters)

    @uncompiled
    def solve(self, /, **parameters: Any) -> ProjectionResult:
        """As calling the layer, but returns each sample's status, objective and duals too, and does not warn."""
        return self.project(no_prediction(self._binding.outline(), parameters), **parameters)


def no_prediction(outline: Outline, parameters: Mapping[str, Any]) -> Tensor:
    """Zeros with the batch, the dtype and the device that the parameters imply."""
    outline.check_names(parameters)
    tensors = [value for value in parameters.values() if isinstance(value, Tensor)]
    dtypes = [tensor.dtype for tensor in tensors if tensor.is_floating_point()]
    dtype = torch.float32 if dtypes and torch.float64 not in dtypes else torch.float64
    shape = (*outline.batch_of(parameters), outline.num_outputs)
    return torch.zeros(shape, dtype=dtype, device=tensors[0].device if tensors else None)
