"""`CvxpyLayer`: the torch layer of cvxpylayers, solved by rulebound. It needs `pip install "rulebound[cvxpy]"`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rulebound.errors import ModelError
from rulebound.projection.calls import uncompiled
from rulebound.projection.failures import warn_if_unproved
from rulebound.projection.optimization import OptimizationLayer

try:
    from rulebound.projection.from_cvxpy import Wanted, read_problem
except ImportError as error:
    raise ImportError(f'rulebound.cvxpy needs a recent CVXPY: pip install "rulebound[cvxpy]" ({error})') from error

__all__ = ["CvxpyLayer"]


class CvxpyLayer(nn.Module):
    """Maps the `parameters` of a DPP problem to the optimal values of its `variables`, with gradients.

    The problem may have linear, quadratic, second-order, exponential and power cones; or integer variables, where the
    constraints are linear. With `gp=True` it is a geometric program. `options` are those of `rb.Options`.
    Among the `variables` may be `constraint.dual_variables[0]`, for a constraint written with <=, >= or ==.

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
        model, self._wanted, self._is_logged = read_problem(problem, parameters, variables, gp)
        self.layer, self._gp = OptimizationLayer(model, **options), gp
        self._names = list(model.parameters)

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
        given = dict(zip(self._names, values, strict=True))
        if any(own.name for own in self._wanted):
            return self._with_duals(given)
        x = self.layer(**given)
        return tuple(self._primal(x, own) for own in self._wanted)

    def _primal(self, x: Tensor, own: Wanted) -> Tensor:
        part = _unpacked(x, own.first, own.shape)
        return part.exp() if self._gp else part

    @uncompiled
    def _with_duals(self, given: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        result = self.layer.solve(**given)
        if self.layer.options.max_gap is None:
            warn_if_unproved(np.array(torch.as_tensor(result.status).tolist()))

        def dual(name: str, shape: tuple[int, ...]) -> Tensor:
            entries = result.dual(name).reshape(*result.y.shape[:-1], math.prod(shape))
            return _unpacked(entries, 0, shape).to(result.y.dtype)

        return tuple(dual(own.name, own.shape) if own.name else self._primal(result.y, own) for own in self._wanted)


def _unpacked(x: Tensor, first: int, shape: tuple[int, ...]) -> Tensor:
    """CVXPY lays a variable out with its first axis fastest."""
    lead = x.ndim - 1
    entries = x[..., first : first + torch.Size(shape).numel()].reshape((*x.shape[:-1], *shape[::-1]))
    return entries.permute([*range(lead), *range(entries.ndim - 1, lead - 1, -1)]).contiguous()
