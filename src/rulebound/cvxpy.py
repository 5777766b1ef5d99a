"""`CvxpyLayer`: the torch layer of cvxpylayers, solved by rulebound. It needs `pip install "rulebound[cvxpy]"`."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rulebound.errors import ModelError
from rulebound.projection.optimization import OptimizationLayer

try:
    from rulebound.projection.from_cvxpy import read_problem
except ImportError as error:
    raise ImportError(f'rulebound.cvxpy needs a recent CVXPY: pip install "rulebound[cvxpy]" ({error})') from error

__all__ = ["CvxpyLayer"]


class CvxpyLayer(nn.Module):
    """Maps the `parameters` of a DPP problem to the optimal values of its `variables`, with gradients.

    The problem may have linear, quadratic, second-order, exponential and power cones; or integer variables, where the
    rest is linear or quadratic. With `gp=True` it is a geometric program. `options` are those of `rb.Options`.

    `solver`, `verbose`, `canon_backend`, `solver_args` and `warm_start` are taken so that calls written for cvxpylayers
    run as they are. They have no effect: the solver follows from the problem, and solves to full accuracy.

    >>> import cvxpy as cp
    >>> x, target = cp.Variable(2), cp.Parameter(2)
    >>> problem = cp.Problem(cp.Minimize(cp.sum_squares(x - target)), [x >= 0])
    >>> CvxpyLayer(problem, parameters=[target], variables=[x])(torch.tensor([2.0, -1.0]))
    (tensor([2., 0.]),)
    """

    def __init__(
        self,
        problem: Any,
        parameters: Sequence[Any],
        variables: Sequence[Any],
        solver: Any = None,
        gp: bool = False,
        verbose: bool = False,
        canon_backend: str | None = None,
        solver_args: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        model, self._firsts, self._is_logged = read_problem(problem, parameters, variables, gp)
        self.layer, self._gp = OptimizationLayer(model, **options), gp
        self._names, self._shapes = list(model.parameters), [tuple(own.shape) for own in variables]

    def forward(
        self, *params: Tensor, solver_args: Mapping[str, Any] | None = None, warm_start: bool = False
    ) -> tuple[Tensor, ...]:
        """Each parameter has its own shape, or a batch's axes before that. So has each variable that is returned."""
        if len(params) != len(self._names):
            raise ModelError(
                f"the layer takes a tensor for each of its {len(self._names)} parameters, not {len(params)}"
            )
        values = [
            torch.log(value) if is_logged else value for value, is_logged in zip(params, self._is_logged, strict=True)
        ]
        x = self.layer(**dict(zip(self._names, values, strict=True)))
        parts = [_unpacked(x, first, shape) for first, shape in zip(self._firsts, self._shapes, strict=True)]
        return tuple(part.exp() for part in parts) if self._gp else tuple(parts)


def _unpacked(x: Tensor, first: int, shape: tuple[int, ...]) -> Tensor:
    """CVXPY lays a variable out with its first axis fastest."""
    lead = x.ndim - 1
    entries = x[..., first : first + torch.Size(shape).numel()].reshape((*x.shape[:-1], *shape[::-1]))
    return entries.permute([*range(lead), *range(entries.ndim - 1, lead - 1, -1)]).contiguous()
