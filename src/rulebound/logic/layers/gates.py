"""What dense and convolutional gate layers share."""

from typing import Any

import torch
from torch import Tensor, nn

from rulebound._runtime.arguments import check_choice
from rulebound.errors import ModelError
from rulebound.logic.kernels import formula
from rulebound.logic.kernels.choose import Layer
from rulebound.logic.sizes import ConvWindow, LayerSpec
from rulebound.logic.state import SavedModule, StateDictError

# Residual initialisation starts each gate close to passing its first input through.
_RESIDUAL_ANGLE, _RESIDUAL_NOISE, _RESIDUAL_LOGIT, _FIRST_INPUT = 1.2, 0.25, 5.0, 3


class Gates(SavedModule):
    """Learned gates with fixed wiring: the base of the dense and convolutional layers."""

    wiring: Tensor

    def __init__(self, wiring: Tensor, limit: int, parametrization: str, init: str, straight_through: bool) -> None:
        super().__init__()
        check_choice(parametrization, "parametrization", formula.PARAMETERS)
        check_choice(init, "init", ("residual", "gaussian"))
        self.parametrization, self.init, self.straight_through = parametrization, init, straight_through
        self.wire_limit = limit  # Wires are numbers below this.
        self.weight = nn.Parameter(torch.empty(*self._gate_shape(wiring), formula.PARAMETERS[parametrization]))
        self.register_buffer("wiring", wiring)
        self.reset_parameters()

    def _gate_shape(self, wiring: Tensor) -> tuple[int, ...]:
        return (len(wiring),)

    def _layer(self, inputs: int, outputs: int, window: ConvWindow | None) -> Layer:
        return (
            LayerSpec(self.parametrization, bool(self.straight_through), inputs, outputs, window),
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
        return formula.soft_tables(self.weight, self.parametrization)

    def truth_tables(self) -> Tensor:
        """Each gate's output at inputs 00, 01, 10 and 11 after hardening, as booleans `[..., 4]`."""
        return formula.hard_tables(self.weight.detach(), self.parametrization)

    def _hardened(self) -> tuple[Tensor, Tensor]:
        """The truth tables and the wiring, checked and on the CPU."""
        if not self.weight.isfinite().all():
            raise ModelError("Its weights are NaN or infinite. Train again with a lower learning rate.")
        wiring = self.wiring.cpu().long()
        if not 0 <= wiring.min() <= wiring.max() < self.wire_limit:
            raise ModelError(f"Its wiring must hold input numbers from 0 to {self.wire_limit - 1}.")
        return self.truth_tables().cpu(), wiring

    def _settings(self) -> list[float]:
        return [bool(self.straight_through)]

    def _settings_fit(self, values: list[float]) -> bool:
        return values in ([0], [1])

    def _restore(self, values: list[float]) -> None:
        self.straight_through = bool(values[0])

    def _check_tensors(self, state: dict[str, Any], prefix: str) -> None:
        for name in ("weight", "wiring"):
            own, given = getattr(self, name), state.get(prefix + name)
            if isinstance(given, Tensor) and given.shape != own.shape:
                raise StateDictError(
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
            raise StateDictError(
                f'"{prefix}wiring" reads inputs {int(wiring.min())} to {int(wiring.max())}, but this layer has '
                f"{self.wire_limit}. Build the layer with the checkpoint's input size."
            )


def shuffled(count: int, inputs: int) -> Tensor:
    """`count` input numbers in random order, in which none comes again before all have come."""
    if count <= inputs:
        return torch.randperm(inputs)[:count]
    return torch.rand(-(-count // inputs), inputs, dtype=torch.float64).argsort(1).flatten()[:count]
