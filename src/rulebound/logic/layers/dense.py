"""Dense gate layers."""

import torch
from torch import Tensor, nn

from rulebound.errors import ModelError
from rulebound.logic.inputs import check_tensor
from rulebound.logic.kernels.choose import Layer, run_layers
from rulebound.logic.layers.gates import Gates, shuffled
from rulebound.logic.layers.recorder import Recorder
from rulebound.logic.sizes import check_size


def _random_wiring(gates: int, inputs: int) -> Tensor:
    """Use the inputs evenly, also as first inputs, which residual gates pass on. No gate reads one input twice."""
    first, second = shuffled(2 * gates, inputs).view(2, gates)
    other = (first + torch.randint(1, max(inputs, 2), (gates,))) % inputs
    return torch.stack([first, torch.where(first == second, other, second)], 1)


class GateLayer(Gates):
    """A dense layer of soft two-input gates: `[..., in_features] -> [..., num_gates]`.

    A gate with table ω and inputs p and q gives `ω00 (1-p)(1-q) + ω01 (1-p) q + ω10 p (1-q) + ω11 p q`.

    Args:
        num_gates: the output width.
        in_features: the input width, to which gates are wired at random under torch's seed. If None, the input is
            `2 * num_gates` wide and gate g reads columns 2g and 2g + 1.
        init: "residual" starts each gate near passing its first input on; "gaussian" draws standard normal weights.
        straight_through: compute with the hardened gates, and give the weights the gradient of the soft ones.
    """

    __module__ = "rulebound.logic"

    parametrization: str

    def __init__(
        self, num_gates: int, in_features: int | None = None, init: str = "residual", *, straight_through: bool = False
    ) -> None:
        if not hasattr(self, "parametrization"):
            raise ModelError("GateLayer is a base class. Use InputWiseGateLayer or OriginalParametrizationLayer.")
        gates = check_size("num_gates", num_gates)
        inputs = 2 * gates if in_features is None else check_size("in_features", in_features)
        wiring = torch.arange(inputs).view(gates, 2) if in_features is None else _random_wiring(gates, inputs)
        super().__init__(wiring, inputs, self.parametrization, init, straight_through)
        self.num_gates, self.in_features = gates, inputs

    def unpack(self) -> Layer:
        """The layer as the back ends take it."""
        return self._layer(self.in_features, self.num_gates, None)

    def forward(self, x: Tensor) -> Tensor:
        check_width(x, self.in_features, self)
        if x.ndim == 2:
            return run_layers(x, [self.unpack()])
        return run_layers(x.reshape(-1, self.in_features), [self.unpack()]).reshape(*x.shape[:-1], self.num_gates)

    def harden(self, nodes: Tensor, recorder: Recorder) -> Tensor:
        check_width(nodes, self.in_features, self)
        return recorder.gates(nodes.reshape(-1, self.in_features), *self._hardened()).view(*nodes.shape[:-1], -1)

    def _sizes(self) -> dict[str, tuple[int, ...]]:
        return {"in_features": (self.in_features,)}

    def extra_repr(self) -> str:
        return f"num_gates={self.num_gates}, in_features={self.in_features}"


class InputWiseGateLayer(GateLayer):
    """Gates with four weights each, one for each pair of inputs: `ω = 0.5 + 0.5 sin(weight)`. See `GateLayer`.

    >>> InputWiseGateLayer(num_gates=128)(torch.rand(5, 256)).shape
    torch.Size([5, 128])
    """

    __module__ = "rulebound.logic"

    parametrization = "iwp"


class OriginalParametrizationLayer(GateLayer):
    """Gates with a softmax over the 16 Boolean functions: `ω = softmax(weight) @ truth_tables`. See `GateLayer`.

    Function f has the number `8·f(00) + 4·f(01) + 2·f(10) + f(11)`.
    """

    __module__ = "rulebound.logic"

    parametrization = "op"


def check_width(x: Tensor, width: int, module: nn.Module) -> None:
    check_tensor(x)
    if x.ndim == 0 or x.shape[-1] != width:
        raise ModelError(
            f"{type(module).__name__} takes inputs of shape [..., {width}], not {list(x.shape)}. "
            "Flatten the features into the last axis, or set in_features to their number."
        )
