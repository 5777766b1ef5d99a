"""`Path`: what happened in a rollout."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rulebound.errors import ModelError
from rulebound.modeling.text import shorten
from rulebound.multistage.backends.window import Backend, Inputs, Solved
from rulebound.multistage.problem import Problem
from rulebound.multistage.rollouts.subproblem import Subproblem

_ROUND_OFF = (
    1e-12  # A miss this small, relative to the target and the state before, is the solver's and not the policy's.
)


class Step(NamedTuple):
    """One solved window, from stage `first`. The tensors are `[B, n]`, three of `[B, k · n]`, and `[B, k]`."""

    first: int
    backend: Backend
    inputs: Inputs
    solved: Solved
    incoming: Tensor
    proposals: Tensor
    targets: Tensor
    states: Tensor
    cost: Tensor


def first_order(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Make a `backward` that works in NumPy refuse to be differentiated, where it would pass for a constant."""

    @functools.wraps(backward)
    def guarded(*args: Any) -> Any:
        if torch.is_grad_enabled():
            raise RuntimeError("a rollout has first derivatives only; leave out create_graph=True")
        return backward(*args)

    return guarded


class _Values(torch.autograd.Function):
    """Some columns `[B, T, size]` of each stage's solution. `places[t]` lists them, or is None."""

    @staticmethod
    def forward(ctx: Any, steps: Sequence[Step], places: Sequence[np.ndarray | None], size: int, *_: Tensor) -> Tensor:
        ctx.windows = [(step.first, step.backend.window.forms, step.solved) for step in steps]
        ctx.places = places
        return torch.from_numpy(_collect(steps, places, size, "values"))

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        results: list[Tensor | None] = [None] * 3
        for first, forms, solved in ctx.windows:
            values = {}
            for j, form in enumerate(forms):
                if ctx.places[first + j] is not None and gradient[:, first + j].any():
                    values[j] = np.zeros((len(gradient), len(form.columns)))
                    values[j][:, ctx.places[first + j].ravel()] = gradient[:, first + j].numpy()
            if values and any(ctx.needs_input_grad[len(results) : len(results) + 2]):
                incoming, targets = solved.pull_back(np.zeros_like(solved.states), np.zeros_like(solved.cost), values)
                results += [torch.from_numpy(incoming), torch.from_numpy(targets).flatten(1)]
            else:
                results += [None, None]
        return tuple(results)


def _collect(steps: Sequence[Step], places: Sequence[np.ndarray | None], size: int, method: str) -> np.ndarray:
    result = np.full((len(steps[0].cost), len(places), size), np.nan)
    for step in steps:
        for j in range(step.cost.shape[1]):
            if (place := places[step.first + j]) is not None:
                result[:, step.first + j] = getattr(step.solved, method)(j, place.ravel())
    return result


class Path:
    """`B` scenarios through `T` stages. The numeric fields are float64 tensors that carry gradients.

    Attributes:
        objective: `[B]`, the sum of `cost` and `penalty`.
        cost, penalty: `[B, T]`, each stage's operating cost and target penalty, both discounted.
        targets: `[B, T, n]`. `proposals` are the same before `Policy.restrict`.
        states: `[B, T + 1, n]`, from the initial state on, in the order of `state_names`.
        failed: `[B]`, the scenarios that were skipped. Their costs, values and duals are NaN.
    """

    def __init__(self, problem: Problem, steps: list[Step], failed: np.ndarray, numbers: range) -> None:
        self._problem, self._steps, self._numbers = problem, steps, numbers
        count, horizon, n = len(failed), problem.horizon, problem.state_size
        self.state_names = problem.state_names
        self.failed = torch.from_numpy(failed)
        self.targets = torch.cat([step.targets for step in steps], 1).view(count, horizon, n)
        self.states = torch.cat([steps[0].incoming, *(step.states for step in steps)], 1).view(count, horizon + 1, n)
        weights = torch.from_numpy(problem.discount ** np.arange(horizon))
        miss = self.states[:, 1:] - self.targets
        size = self.targets.detach().abs() + self.states.detach()[:, :-1].abs()
        miss = miss * ((miss.abs() > _ROUND_OFF * size) & torch.from_numpy(problem.steered))
        penalty = miss.abs() @ torch.from_numpy(problem.penalty)
        if problem.penalty_l2.any():
            penalty = penalty + miss.square() @ torch.from_numpy(problem.penalty_l2)
        self.cost = self._masked(torch.cat([step.cost for step in steps], 1) * weights)
        self.penalty = self._masked(penalty * weights)
        self.objective = (self.cost + self.penalty).sum(1)

    @property
    def proposals(self) -> Tensor:
        return torch.cat([step.proposals for step in self._steps], 1).view_as(self.targets).to(self.targets.device)

    def value(self, name: str) -> Tensor:
        """`[B, T, ...]`: a variable, or a state's outgoing value. It is NaN in stages that lack it."""
        places, shape = self._find(name, "variables", "variable or state")
        return self._values(places, int(np.prod(shape))).reshape(*self.cost.shape, *shape)

    def breach(self, name: str) -> Tensor:
        """`[B, T]`: by how much a soft constraint is broken, summed over its rows; zero in stages that lack it."""
        forms = self._problem.forms
        self._check_known(name, "breaches", "soft constraint")
        total = torch.zeros_like(self.cost)
        for size in {len(form.breaches[name]) for form in forms if name in form.breaches}:
            places = [
                np.array(form.breaches[name]) if len(form.breaches.get(name, ())) == size else None for form in forms
            ]
            total = total + self._values(places, size).nan_to_num().sum(2)
        return self._masked(total)

    def dual(self, name: str) -> Tensor:
        """`[B, T, ...]`: how much the stage's own optimum rises for each unit added to the constraint's right side.

        That optimum includes the target penalty and is not discounted. Duals have no gradient.
        """
        places, shape = self._find(name, "constraints", "named comparison")
        duals = _collect(self._steps, places, int(np.prod(shape)), "duals")
        for t, (form, place) in enumerate(zip(self._problem.forms, places, strict=True)):
            if place is not None:
                duals[:, t] *= [-1 if form.rows[i].flipped else 1 for i in place.flat]
        return self._masked(torch.from_numpy(duals + 0.0).reshape(*self.cost.shape, *shape))

    def subproblems(self, sample: int) -> list[Subproblem]:
        """One scenario's solved windows, in order."""
        return [
            Subproblem(
                self._problem, step.first, self._numbers[sample], step.inputs.sample(sample), (step.solved, sample)
            )
            for step in self._steps
        ]

    def to(self, device: torch.device) -> "Path":
        """Move the fields to `device`."""
        for name in ("failed", "targets", "states", "cost", "penalty", "objective"):
            setattr(self, name, getattr(self, name).to(device))
        return self

    def _values(self, places: Sequence[np.ndarray | None], size: int) -> Tensor:
        inputs = [tensor for step in self._steps for tensor in (step.incoming, step.targets)]
        return self._masked(_Values.apply(self._steps, places, size, *inputs))

    def _masked(self, field: Tensor) -> Tensor:
        field = field.to(self.failed.device)
        if not self.failed.any():
            return field
        return field.masked_fill(self.failed.view(-1, *[1] * (field.ndim - 1)), torch.nan)

    def _check_known(self, name: str, table: str, kind: str) -> None:
        forms = dict.fromkeys(self._problem.forms)
        if not any(name in getattr(form, table) for form in forms):
            known = shorten(", ".join({key: None for form in forms for key in getattr(form, table)})) or "none"
            raise ModelError(f"no stage has a {kind} called {name!r}; there are: {known}")

    def _find(self, name: str, table: str, kind: str) -> tuple[list[np.ndarray | None], tuple[int, ...]]:
        self._check_known(name, table, kind)
        places = [getattr(form, table).get(name) for form in self._problem.forms]
        shapes = {place.shape for place in places if place is not None}
        if len(shapes) > 1:
            raise ModelError(f"{name!r} has the shapes {sorted(shapes)} in different stages; name each shape apart")
        return places, shapes.pop()
