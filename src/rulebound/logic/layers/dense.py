"""Dense gate layers."""

import torch
from torch import Tensor, nn

from rulebound._runtime.arguments import check_choice
from rulebound.errors import ModelError
from rulebound.logic.inputs import check_tensor
from rulebound.logic.kernels import formula
from rulebound.logic.kernels.choose import Layer, run_layers
from rulebound.logic.layers.gates import Gates
from rulebound.logic.layers.recorder import Recorder
from rulebound.logic.layers.wiring import random_candidates, random_wiring
from rulebound.logic.sizes import CHOICE, MAX_INPUTS, LayerSpec, check_size

_CANDIDATES = 32  # For each learned input: a whole number of vectors. A step's time grows with it.
_PREFERENCE_NOISE = 0.1


class GateLayer(Gates):
    """A dense layer of soft gates: `[..., in_features] -> [..., num_gates]`.

    A gate with table ω and inputs p and q gives `ω00 (1-p)(1-q) + ω01 (1-p) q + ω10 p (1-q) + ω11 p q`, and one with
    more inputs interpolates its table in the same way.

    Args:
        num_gates: the output width.
        in_features: the input width, to which gates are wired at random under torch's seed. If None, the input is
            `inputs * num_gates` wide and each gate reads the next `inputs` columns.
        init: "residual" starts each gate near passing its first input on; "gaussian" draws standard normal weights.
        inputs: of each gate, from 2 to 6. More than two is for IWP alone.
        wiring: "random" stays as it is. With "learned", each input of a gate is the most preferred of 32 random
            candidates, and the `preferences` get the gradient that a softmax over the candidates would have.
        straight_through: compute with the hardened gates, and give the weights the gradient of the soft ones.
    """

    __module__ = "rulebound.logic"

    parametrization: str
    learns_wiring = False
    candidates: Tensor

    def __init__(
        self,
        num_gates: int,
        in_features: int | None = None,
        init: str = "residual",
        *,
        inputs: int = 2,
        wiring: str = "random",
        straight_through: bool = False,
    ) -> None:
        if not hasattr(self, "parametrization"):
            raise ModelError("GateLayer is a base class. Use InputWiseGateLayer or OriginalParametrizationLayer.")
        gates, inputs = check_size("num_gates", num_gates), check_size("inputs", inputs, 2, MAX_INPUTS)
        features = inputs * gates if in_features is None else check_size("in_features", in_features)
        is_learned = check_choice(wiring, "wiring", ("random", "learned")) == "learned"
        check_size("num_gates times 2**inputs / 4", gates << (inputs - 2))
        if is_learned:
            check_size(f"num_gates times inputs times {_CANDIDATES} candidates", gates * inputs * _CANDIDATES)
        if in_features is None:
            wires = torch.arange(features).view(gates, inputs)
        else:
            wires = random_wiring(gates, features, inputs)
        super().__init__((gates,), inputs, features, self.parametrization, init, straight_through)
        self.num_gates, self.in_features = gates, features
        if is_learned:
            preferences = -_PREFERENCE_NOISE * torch.rand(gates, inputs, _CANDIDATES)
            preferences[..., 0] = 0  # The first candidate, which is that of `wires`, starts ahead.
            self.preferences = nn.Parameter(preferences)
            self.register_buffer("candidates", random_candidates(wires, features, _CANDIDATES))
            self.learns_wiring = True
        else:
            self.register_buffer("wiring", wires)

    @property
    def wiring(self) -> Tensor:  # type: ignore[override]
        """`[num_gates, inputs]`. Learned wiring is the present choice, and editing it has no effect."""
        if self.learns_wiring:
            return formula.chosen(self.preferences, self.candidates)
        return self.__getattr__("wiring")  # type: ignore[return-value]

    def unpack(self) -> list[Layer]:
        """The layer as the back ends take it."""
        if not self.learns_wiring:
            return [(self._spec(self.in_features, self.num_gates), self.weight, self.wiring)]
        pins = self.num_gates * self.inputs
        choice = LayerSpec(CHOICE, False, self.in_features, pins, window=None, arity=self.candidates.shape[-1])
        in_order = torch.arange(pins, device=self.candidates.device).view(self.num_gates, self.inputs)
        return [(choice, self.preferences, self.candidates), (self._spec(pins, self.num_gates), self.weight, in_order)]

    def forward(self, x: Tensor) -> Tensor:
        check_width(x, self.in_features, self)
        if x.ndim == 2:
            return run_layers(x, self.unpack())
        return run_layers(x.reshape(-1, self.in_features), self.unpack()).reshape(*x.shape[:-1], self.num_gates)

    def harden(self, nodes: Tensor, recorder: Recorder) -> Tensor:
        check_width(nodes, self.in_features, self)
        return recorder.gates(nodes.reshape(-1, self.in_features), *self._hardened()).view(*nodes.shape[:-1], -1)

    def _sizes(self) -> dict[str, tuple[int, ...]]:
        return {"in_features": (self.in_features,)}

    def extra_repr(self) -> str:
        wiring = "learned" if self.learns_wiring else "random"
        return f"num_gates={self.num_gates}, in_features={self.in_features}, inputs={self.inputs}, wiring={wiring!r}"


class InputWiseGateLayer(GateLayer):
    """Gates with a weight for each entry of their table: `ω = 0.5 + 0.5 sin(weight)`. See `GateLayer`.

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
