"""Dense gate layers, what they share with convolutional ones, and the sum that turns gates into scores."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor, nn

from rulebound.errors import ModelError
from rulebound.logic import _formula
from rulebound.logic._backends import Layer, check_tensor, run_layers
from rulebound.logic._spec import Spec, Window, integer

# Residual initialisation starts each gate close to passing its first input through.
_RESIDUAL_ANGLE, _RESIDUAL_NOISE, _RESIDUAL_LOGIT, _FIRST_INPUT = 1.2, 0.25, 5.0, 3


class CheckpointError(ModelError, RuntimeError):
    """A `state_dict` does not fit. It is a `RuntimeError` too, like torch's own errors of that kind."""


class Gates(nn.Module):
    """Learned gates with fixed wiring: the base of the dense and convolutional layers."""

    wiring: Tensor

    def __init__(self, wiring: Tensor, limit: int, parametrization: str, init: str, straight_through: bool) -> None:
        super().__init__()
        if parametrization not in _formula.PARAMETERS:
            raise ModelError(f'parametrization must be "iwp" or "op", not {parametrization!r}.')
        if init not in ("residual", "gaussian"):
            raise ModelError(f'init must be "residual" or "gaussian", not {init!r}.')
        self.parametrization, self.init, self.straight_through = parametrization, init, straight_through
        self.wire_limit = limit  # Wires are numbers below this.
        self.weight = nn.Parameter(torch.empty(*self._gate_shape(wiring), _formula.PARAMETERS[parametrization]))
        self.register_buffer("wiring", wiring)
        self.reset_parameters()

    def _gate_shape(self, wiring: Tensor) -> tuple[int, ...]:
        return (len(wiring),)

    def _layer(self, inputs: int, outputs: int, window: Window | None) -> Layer:
        return (
            Spec(self.parametrization, bool(self.straight_through), inputs, outputs, window),
            self.weight,
            self.wiring,
        )

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw new weights. The wiring stays."""
        if self.init == "gaussian":
            self.weight.normal_()
        elif self.parametrization == "iwp":
            self.weight.normal_(_RESIDUAL_ANGLE, _RESIDUAL_NOISE)[..., :2].neg_()
        else:
            self.weight.zero_()[..., _FIRST_INPUT] = _RESIDUAL_LOGIT

    def tables(self) -> Tensor:
        """Each gate's soft output at inputs 00, 01, 10 and 11, as `[..., 4]`; differentiable."""
        return _formula.soft_tables(self.weight, self.parametrization)

    def truth_tables(self) -> Tensor:
        """Each gate's output at inputs 00, 01, 10 and 11 after hardening, as booleans `[..., 4]`."""
        return _formula.hard_tables(self.weight.detach(), self.parametrization)

    def check_state(self, state: dict[str, Any], prefix: str) -> None:
        """Refuse a checkpoint that does not fit. Torch would load its wiring, and only then reject its weights."""
        for name in ("weight", "wiring"):
            own, given = getattr(self, name), state.get(prefix + name)
            if isinstance(given, Tensor) and given.shape != own.shape:
                raise CheckpointError(
                    f'size mismatch for "{prefix}{name}": the checkpoint has {tuple(given.shape)} and this '
                    f"{self.parametrization.upper()} layer {tuple(own.shape)}. Build the layer with the checkpoint's "
                    "sizes and parametrization (IWP has 4 weights a gate, OP 16)."
                )
        wiring = state.get(prefix + "wiring")
        if (
            isinstance(wiring, Tensor)
            and not wiring.is_meta
            and not 0 <= wiring.min() <= wiring.max() < self.wire_limit
        ):
            raise CheckpointError(
                f'"{prefix}wiring" reads inputs {int(wiring.min())} to {int(wiring.max())}, but this layer has '
                f"{self.wire_limit}. Build the layer with the checkpoint's input size."
            )

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        self.check_state(state, prefix)
        super()._load_from_state_dict(state, prefix, *rest)


def shuffled(count: int, inputs: int) -> Tensor:
    """`count` input numbers in random order, in which none comes again before all have come."""
    if count <= inputs:
        return torch.randperm(inputs)[:count]
    return torch.rand(-(-count // inputs), inputs, dtype=torch.float64).argsort(1).flatten()[:count]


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

    parametrization: str

    def __init__(
        self, num_gates: int, in_features: int | None = None, init: str = "residual", *, straight_through: bool = False
    ) -> None:
        if not hasattr(self, "parametrization"):
            raise ModelError("GateLayer is a base class. Use InputWiseGateLayer or OriginalParametrizationLayer.")
        gates = integer("num_gates", num_gates)
        inputs = 2 * gates if in_features is None else integer("in_features", in_features)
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

    def extra_repr(self) -> str:
        return f"num_gates={self.num_gates}, in_features={self.in_features}"


class InputWiseGateLayer(GateLayer):
    """Gates with four weights each, one for each pair of inputs: `ω = 0.5 + 0.5 sin(weight)`. See `GateLayer`.

    >>> InputWiseGateLayer(num_gates=128)(torch.rand(5, 256)).shape
    torch.Size([5, 128])
    """

    parametrization = "iwp"


class OriginalParametrizationLayer(GateLayer):
    """Gates with a softmax over the 16 Boolean functions: `ω = softmax(weight) @ truth_tables`. See `GateLayer`.

    Function f has the number `8·f(00) + 4·f(01) + 2·f(10) + f(11)`.
    """

    parametrization = "op"


def check_width(x: Tensor, width: int, module: nn.Module) -> None:
    check_tensor(x)
    if x.ndim == 0 or x.shape[-1] != width:
        raise ModelError(
            f"{type(module).__name__} takes inputs of shape [..., {width}], not {list(x.shape)}. "
            "Flatten the features into the last axis, or set in_features to their number."
        )


class GroupSum(nn.Module):
    """Scores from equal consecutive groups of gates, `sum / tau + bias`: `[..., gates] -> [..., num_classes]`.

    Args:
        num_classes: the number of groups. With one, the score is a logit or a regression.
        tau: by default `sqrt(size / 2)` for groups of `size` gates, so that random gates give logits of about 1.
        bias: by default 0, but for a single group it puts a score of 0 at half of the gates.
    """

    def __init__(self, num_classes: int, tau: float | None = None, bias: float | None = None) -> None:
        super().__init__()
        self.num_classes = integer("num_classes", num_classes)
        if tau is not None and not (isinstance(tau, numbers.Real) and 0 < float(tau) < math.inf):
            raise ModelError(f"tau must be a positive number, not {tau!r}.")
        if bias is not None and not (isinstance(bias, numbers.Real) and math.isfinite(bias)):
            raise ModelError(f"bias must be a finite number, not {bias!r}.")
        self.tau, self.bias = (None if value is None else float(value) for value in (tau, bias))

    def scale(self, gates: int) -> tuple[float, float]:
        """The tau and bias that apply to an input of `gates` gates."""
        if gates == 0 or gates % self.num_classes:
            raise ModelError(
                f"{gates} gates do not split into {self.num_classes} equal groups. "
                f"Make the last layer's width a multiple of {self.num_classes}."
            )
        tau = math.sqrt(gates / self.num_classes / 2) if self.tau is None else self.tau
        if self.bias is None:
            return tau, -(gates / 2) / tau if self.num_classes == 1 else 0.0
        return tau, self.bias

    def scores(self, sums: Tensor, gates: int) -> Tensor:
        """Scores from the groups' sums."""
        tau, bias = self.scale(gates)
        if self.bias is None and bias:
            return (sums - gates / 2) / tau  # Exactly 0 at a tie, which `sums / tau + bias` may miss.
        return sums / tau + bias if bias else sums / tau

    def forward(self, x: Tensor) -> Tensor:
        check_tensor(x)
        self.scale(gates := x.shape[-1] if x.ndim else 0)
        return self.scores(_formula.group_sums(x, self.num_classes), gates)

    def extra_repr(self) -> str:
        return f"num_classes={self.num_classes}, tau={self.tau}, bias={self.bias}"
