"""What dense and convolutional gate layers share."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from rulebound._runtime.arguments import check_choice
from rulebound.errors import ModelError
from rulebound.logic.kernels import formula
from rulebound.logic.sizes import ConvWindow, LayerSpec
from rulebound.logic.state import SavedModule, StateDictError

# Residual initialisation starts each gate close to passing its first input through.
_RESIDUAL_ANGLE, _RESIDUAL_NOISE = 1.2, 0.25  # For IWP: the mean size of a weight, and its standard deviation.
_FIRST_INPUT, _RESIDUAL_LOGIT = 3, 5.0  # For OP: the number of that function, and its weight.


class Gates(SavedModule):
    """Learned gates: the base of the dense and convolutional layers, which add the wiring."""

    wiring: Tensor
    inputs = 2  # Of each gate.

    def __init__(
        self, shape: tuple[int, ...], inputs: int, limit: int, parametrization: str, init: str, straight_through: bool
    ) -> None:
        super().__init__()
        check_choice(parametrization, "parametrization", formula.PARAMETERS)
        check_choice(init, "init", ("residual", "gaussian"))
        if inputs > 2 and parametrization == "op":
            raise ModelError(
                f'OP gates have two inputs, not {inputs}, which would take {2**2**inputs:,} weights each. Use "iwp".'
            )
        self.parametrization, self.init, self.straight_through = parametrization, init, straight_through
        self.inputs, self.wire_limit = inputs, limit  # Wires are numbers below the limit.
        self.weight = nn.Parameter(torch.empty(*shape, formula.PARAMETERS[parametrization] << (inputs - 2)))
        self.reset_parameters()

    def _spec(self, features: int, outputs: int, window: ConvWindow | None = None) -> LayerSpec:
        return LayerSpec(self.parametrization, bool(self.straight_through), features, outputs, window, self.inputs)

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Draw new weights. The wiring stays."""
        if self.init == "gaussian":
            self.weight.normal_()
        elif self.parametrization == "iwp":
            self.weight.normal_(_RESIDUAL_ANGLE, _RESIDUAL_NOISE)
            self.weight[..., : 2 ** (self.inputs - 1)].neg_()  # The entries where the first input is 0.
        else:
            self.weight.zero_()
            self.weight[..., _FIRST_INPUT] = _RESIDUAL_LOGIT

    def tables(self) -> Tensor:
        """Each gate's soft output at inputs 00, 01, 10, 11 and so on, as `[..., 2**inputs]`; differentiable."""
        return formula.soft_tables(self.weight, self.parametrization)

    def truth_tables(self) -> Tensor:
        """`tables` after hardening, as booleans."""
        return formula.hard_tables(self.weight.detach(), self.parametrization)

    def _hardened(self) -> tuple[Tensor, Tensor]:
        """The truth tables and the wiring, checked and on the CPU."""
        if not all(math.isfinite(end) for weight in {self.weight, *self.parameters()} for end in weight.aminmax()):
            raise ModelError("Its weights are NaN or infinite. Train again with a lower learning rate.")
        wiring = self.wiring.cpu().long()
        least, most = map(int, wiring.aminmax())
        if least < 0 or most >= self.wire_limit:
            raise ModelError(f"Its wiring must hold input numbers from 0 to {self.wire_limit - 1}.")
        return self.truth_tables().cpu(), wiring

    def _settings(self) -> list[float]:
        return [bool(self.straight_through)]

    def _settings_fit(self, values: list[float]) -> bool:
        return values in ([0], [1])

    def _restore(self, values: list[float]) -> None:
        self.straight_through = bool(values[0])

    def _check_tensors(self, state: dict[str, Any], prefix: str) -> None:
        own_tensors = dict(self.named_parameters(recurse=False)) | dict(self.named_buffers(recurse=False))
        for name in ("weight", "wiring", "candidates", "preferences"):
            own, given = own_tensors.get(name), state.get(prefix + name)
            if not isinstance(given, Tensor):
                continue
            if own is None and name != "weight":
                kind = "random" if name == "wiring" else "learned"
                raise StateDictError(f'The checkpoint has "{prefix}{name}". Build the layer with wiring="{kind}".')
            if own is not None and given.shape != own.shape:
                raise StateDictError(
                    f'size mismatch for "{prefix}{name}": the checkpoint has {tuple(given.shape)} and this '
                    f"{self.parametrization.upper()} layer {tuple(own.shape)}. Build the layer with the checkpoint's "
                    "sizes, inputs and parametrization (IWP has 4 weights a two-input gate, OP 16)."
                )
            is_wires = name in ("wiring", "candidates") and not given.is_meta
            if is_wires and not 0 <= given.min() <= given.max() < self.wire_limit:
                raise StateDictError(
                    f'"{prefix}{name}" reads inputs {int(given.min())} to {int(given.max())}, but this layer has '
                    f"{self.wire_limit}. Build the layer with the checkpoint's input size."
                )
