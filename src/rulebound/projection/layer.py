"""The projection as a module, alone or after a network."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rulebound._runtime.files import PathLike
from rulebound.errors import ModelError
from rulebound.modeling.formulas import Condition
from rulebound.projection.binding import Binding
from rulebound.projection.calls import project_with, uncompiled
from rulebound.projection.model import DisjunctiveModel
from rulebound.projection.options import parse_options
from rulebound.projection.projector import Projector
from rulebound.projection.results import ProjectionResult
from rulebound.projection.statement import check_version

# The true derivative is zero across an output that is switched off, on a bound or whole, so it would never learn.
TRAINING_LEAK = 0.1
_COMPILED = ("model", "options", "_binding")


class DisjunctiveProjectionLayer(nn.Module):
    """Maps predictions `[..., n]` to the nearest points that obey `model`. It has no weights.

    It takes any `Options` by keyword, and keeps a snapshot of the model. Call it with the model's parameters by
    keyword, shared or per sample; gradients reach them too.

    >>> model = DisjunctiveModel(2)
    >>> model.add(model.outputs.sum() == model.parameter("total"))
    >>> DisjunctiveProjectionLayer(model)(torch.zeros(2), total=1.0)
    tensor([0.5000, 0.5000])
    """

    __module__ = "rulebound"
    _has_objective = False

    def __init__(self, model: DisjunctiveModel, **options: Any) -> None:
        super().__init__()
        if not isinstance(model, DisjunctiveModel):
            raise ModelError(f"a projection layer needs a DisjunctiveModel, but got {type(model).__name__}")
        self._attach(model.projector(parse_options(options), self._has_objective))

    def _attach(self, projector: Projector) -> None:
        self.model, self.options = projector.model, projector.options
        self._binding = Binding(projector)
        if forward := self._own_forward():
            vars(self).setdefault("forward", forward)

    def _own_forward(self) -> Callable[..., Tensor] | None:
        """None if a subclass has its own."""
        is_plain = type(self).forward is DisjunctiveProjectionLayer.forward
        return self._binding.own_forward(Binding.forward) if is_plain else None

    def __getstate__(self) -> dict[str, Any]:
        """A module's usual state, and under "projection" the model and the options as versioned plain data."""
        state = {name: value for name, value in super().__getstate__().items() if name not in _COMPILED}
        if getattr(state.get("forward"), "__self__", None) is self._binding:
            del state["forward"]
        return state | {"projection": self._binding.projector.to_plain()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        check_version(state.get("projection", {}))
        super().__setstate__({name: value for name, value in state.items() if name != "projection"})
        self._attach(Projector.from_plain(state["projection"]))

    def __deepcopy__(self, memo: dict[int, Any]) -> "DisjunctiveProjectionLayer":
        """A copy shares the compiled projection."""
        other = memo[id(self)] = object.__new__(type(self))
        state = super().__getstate__()
        memo.update({id(state[name]): state[name] for name in _COMPILED})
        vars(other).update(copy.deepcopy(state, memo))
        return other

    def forward(self, yhat: Tensor, /, **parameters: Any) -> Tensor:
        return self._binding.forward(yhat, **parameters)

    @uncompiled
    def project(self, yhat: Any, /, **parameters: Any) -> ProjectionResult:
        """As calling the layer, but returns each sample's status, distance and choices too, and does not warn."""
        return project_with(self._binding.projector, yhat, parameters)

    def to_object(self, path: PathLike, name: str | None = None, target: str | None = None) -> str:
        """Write an object file and its C header, which project with no Python, and return their functions' prefix.

        Args:
            path: the object file. The header goes beside it, with the suffix ".h".
            name: the prefix, as in `name_project`. By default it is made from the file's name.
            target: an LLVM triple. By default the file runs on any processor of this machine's architecture.
        """
        from rulebound.projection.export.objects import export_object

        return export_object(self._binding.projector, path, name, target)

    def extra_repr(self) -> str:
        return f"outputs={self.model.num_outputs}, rules={len(self.model.rules)}, {self.options!r}"


class ConstrainedModel(nn.Module):
    """`layer(backbone(*inputs), **parameters)`."""

    __module__ = "rulebound"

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
    """`backbone` followed by a projection layer with any `Options`. Here `leak` is 0.1 by default, so that it trains.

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
        items = returned if isinstance(returned, list | tuple) else [returned]
        if any(isinstance(item, Condition) for item in items):
            raise ModelError("`rules` returned a constraint, which would be lost; it must call model.add(...) instead")
    assert model is not None
    return ConstrainedModel(backbone, DisjunctiveProjectionLayer(model, **{"leak": TRAINING_LEAK} | options))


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
