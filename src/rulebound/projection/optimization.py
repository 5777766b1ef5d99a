"""A model with an objective as a module."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from rulebound.projection.binding import Binding
from rulebound.projection.calls import uncompiled
from rulebound.projection.layer import DisjunctiveProjectionLayer
from rulebound.projection.results import ProjectionResult
from rulebound.projection.tensors import no_prediction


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
        return self._binding.optimise(**parameters)

    def _own_forward(self) -> Callable[..., Tensor] | None:
        return self._binding.own_forward(Binding.optimise) if type(self).forward is OptimizationLayer.forward else None

    @uncompiled
    def solve(self, /, **parameters: Any) -> ProjectionResult:
        """As calling the layer, but returns each sample's status, objective and duals too, and does not warn."""
        return self.project(no_prediction(self._binding.outline(), parameters), **parameters)
