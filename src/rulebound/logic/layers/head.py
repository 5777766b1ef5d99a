"""The sum that turns gates into scores."""

import math

from torch import Tensor

from rulebound._runtime.arguments import check_number, check_positive
from rulebound.errors import ModelError
from rulebound.logic.inputs import check_tensor
from rulebound.logic.kernels import formula
from rulebound.logic.layers.recorder import Recorder
from rulebound.logic.sizes import check_size
from rulebound.logic.state import SavedModule


class GroupSum(SavedModule):
    """Scores from equal consecutive groups of gates, `sum / tau + bias`: `[..., gates] -> [..., num_classes]`.

    Args:
        num_classes: the number of groups. With one, the score is a logit or a regression.
        tau: by default `sqrt(size / 2)` for groups of `size` gates, so that random gates give logits of about 1.
        bias: by default 0, but for a single group it puts a score of 0 at half of the gates.
    """

    __module__ = "rulebound.logic"

    def __init__(self, num_classes: int, tau: float | None = None, bias: float | None = None) -> None:
        super().__init__()
        self.num_classes = check_size("num_classes", num_classes)
        self.tau = None if tau is None else check_positive(tau, "tau")
        self.bias = None if bias is None else check_number(bias, "bias")

    def scale(self, gates: int) -> tuple[float, float]:
        """The tau and bias that apply to an input of `gates` gates."""
        if gates == 0 or gates % self.num_classes:
            raise ModelError(
                f"{gates} gates do not split into {self.num_classes} equal groups. "
                f"Make the last layer's width a multiple of {self.num_classes}."
            )
        tau = math.sqrt(gates / self.num_classes / 2) if self.tau is None else self.tau
        if self.bias is not None:
            return tau, self.bias
        bias = -(gates / 2) / tau if self.num_classes == 1 else 0.0
        return tau, bias

    def scores(self, sums: Tensor, gates: int) -> Tensor:
        """Scores from the groups' sums."""
        tau, bias = self.scale(gates)
        if self.bias is None and bias:
            return (sums - gates / 2) / tau  # Exactly 0 at a tie, which `sums / tau + bias` may miss.
        return sums / tau + bias if bias else sums / tau

    def forward(self, x: Tensor) -> Tensor:
        check_tensor(x)
        gates = x.shape[-1] if x.ndim else 0
        self.scale(gates)  # Checks the width.
        return self.scores(formula.group_sums(x, self.num_classes), gates)

    def harden(self, nodes: Tensor, recorder: Recorder) -> Tensor:
        if nodes.ndim != 2:
            raise ModelError(f"It is given the shape {list(nodes.shape[1:])}. Put an nn.Flatten() before it.")
        recorder.scale = self.scale(nodes.numel())
        return nodes.reshape(self.num_classes, -1)

    def _sizes(self) -> dict[str, tuple[int, ...]]:
        return {"num_classes": (self.num_classes,)}

    def _settings(self) -> list[float]:
        """Whether tau is given, tau, and the same for the bias."""
        return [self.tau is not None, self.tau or 1.0, self.bias is not None, self.bias or 0.0]

    def _settings_fit(self, values: list[float]) -> bool:
        return len(values) == 4 and all(map(math.isfinite, values)) and values[1] > 0

    def _restore(self, values: list[float]) -> None:
        has_tau, tau, has_bias, bias = values
        self.tau, self.bias = tau if has_tau else None, bias if has_bias else None

    def extra_repr(self) -> str:
        return f"num_classes={self.num_classes}, tau={self.tau}, bias={self.bias}"
