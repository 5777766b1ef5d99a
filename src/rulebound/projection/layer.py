"""The projection as a module, alone or after a network."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rulebound.errors import ModelError
from rulebound.modeling.formulas import Condition
from rulebound.projection import autograd
from rulebound.projection.model import DisjunctiveModel
from rulebound.projection.options import parse_options
from rulebound.projection.projector import ProjectionResult, uncompiled


class DisjunctiveProjectionLayer(nn.Module):
    """Maps predictions `[..., n]` to the nearest points that obey `model`. It has no weights.

    It takes any `Options` by keyword, and keeps a snapshot of the model. Call it with the model's parameters by
    keyword, shared or per sample; gradients reach them too.

    >>> model = DisjunctiveModel(2)
    >>> model.add(model.outputs.sum() == model.parameter("total"))
    >>> DisjunctiveProjectionLayer(model)(torch.zeros(2), total=1.0)
    tensor([0.5000, 0.5000])
    """

    def __init__(self, model: DisjunctiveModel, **options: Any) -> None:
        super().__init__()
        if not isinstance(model, DisjunctiveModel):
            raise ModelError(f"a projection layer needs a DisjunctiveModel, but got {type(model).__name__}")
        self.options = parse_options(options)
        self.model = model.numeric()
        self._attach(autograd.Handle.of(model.projector(self.options), warn=True))

    def _attach(self, handle: autograd.Handle) -> None:
        self._handle, self._key = handle, str(handle)  # `torch.compile` takes only the plain string.

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._attach(self._handle)

    def forward(self, yhat: Tensor, /, **parameters: Any) -> Tensor:
        key = self._key if torch.compiler.is_compiling() else self._handle
        return autograd.run(key, self.model, yhat, parameters)[0]

    @uncompiled
    def project(self, yhat: Any, /, **parameters: Any) -> ProjectionResult:
        """As calling the layer, but returns each sample's status, distance and choices too, and does not warn."""
        return self._handle.subject.project(yhat, parameters)

    def extra_repr(self) -> str:
        return f"outputs={self.model.num_outputs}, rules={len(self.model.rules)}, {self.options!r}"


class ConstrainedModel(nn.Module):
    """`layer(backbone(*inputs), **parameters)`."""

    def __init__(self, backbone: nn.Module, layer: DisjunctiveProjectionLayer) -> None:
        super().__init__()
        self.backbone, self.layer = backbone, layer

    def forward(self, /, *inputs: Any, **parameters: Any) -> Tensor:
        return self.layer(self.backbone(*inputs), **parameters)


def constrained_model(
    backbone: nn.Module,
    model: DisjunctiveModel | None = None,
    *,
    example_input: Any = None,
    rules: Callable[[DisjunctiveModel], object] | None = None,
    **options: Any,
) -> ConstrainedModel:
    """`backbone` followed by a projection layer with any `Options`.

    Give either `model`, or `example_input` (a tuple if the backbone takes several) and `rules`, a function that is
    called with an empty model of the backbone's width and adds to it.
    """
    if (model is None) == (rules is None) or (rules is None) != (example_input is None):
        raise ModelError("constrained_model takes either a model, or both example_input and rules")
    if not isinstance(backbone, nn.Module):
        raise ModelError(
            f"the backbone must be an nn.Module, not {type(backbone).__name__}; a layer follows any function"
        )
    if rules is not None:
        model = DisjunctiveModel(_output_width(backbone, example_input))
        returned = rules(model)
        if any(
            isinstance(item, Condition) for item in (returned if isinstance(returned, list | tuple) else [returned])
        ):
            raise ModelError("`rules` returned a constraint, which would be lost; it must call model.add(...) instead")
    assert model is not None
    return ConstrainedModel(backbone, DisjunctiveProjectionLayer(model, **options))


def _output_width(backbone: nn.Module, example: Any) -> int:
    """Runs the backbone once in evaluation mode, so that batch statistics and the random state stay as they are."""
    modes = {module: module.training for module in backbone.modules()}
    try:
        with torch.no_grad():
            output = backbone.eval()(*(example if isinstance(example, tuple) else (example,)))
    finally:
        for module, mode in modes.items():
            module.training = mode
    if not isinstance(output, Tensor) or not output.ndim:
        raise ModelError("the backbone must return a tensor whose last axis holds the outputs")
    return output.shape[-1]
