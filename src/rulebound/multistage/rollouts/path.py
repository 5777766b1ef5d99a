"""`Path`: what happened in a rollout."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rulebound.errors import ModelError
from rulebound.modeling.text import shorten
from rulebound.multistage.rollouts.subproblem import Subproblem
from rulebound.multistage.rollouts.walk import Step, Walk
from rulebound.programs.status import FEASIBLE

# A miss this small, relative to the target and the state before, is the solver's and not the policy's.
_ROUND_OFF = 1e-12


class Fields(NamedTuple):
    """The tensors of a walk: `[B, T, n]`, `[B, T, n]`, `[B, T + 1, n]`, and the costs `[B, T]`, not discounted."""

    proposals: Tensor
    targets: Tensor
    states: Tensor
    cost: Tensor


Fields.__module__ = "rulebound.stored"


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
        ctx.steps, ctx.places = steps, places
        return torch.from_numpy(_collect(steps, places, size, "values"))

    @staticmethod
    @first_order
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (count, horizon, _), n = gradient.shape, ctx.steps[0].states.shape[2]
        states, targets = np.zeros((count, horizon + 1, n)), np.zeros((count, horizon, n))
        for step in ctx.steps:
            first, values = step.first - ctx.steps[0].first, {}
            for j, form in enumerate(step.forms):
                if ctx.places[first + j] is not None and gradient[:, first + j].any():
                    values[j] = np.zeros((count, len(form.columns)))
                    values[j][:, ctx.places[first + j].ravel()] = gradient[:, first + j].numpy()
            if values and step.has_gradient:
                found = step.pull_back(np.zeros_like(step.states), np.zeros_like(step.cost), values)
                states[:, first], targets[:, first : first + step.cost.shape[1]] = found
        return None, None, None, torch.from_numpy(states), torch.from_numpy(targets)


def _collect(steps: Sequence[Step], places: Sequence[np.ndarray | None], size: int, method: str) -> np.ndarray:
    result = np.full((len(steps[0].cost), len(places), size), np.nan)
    for step in steps:
        first = step.first - steps[0].first
        for j in range(step.cost.shape[1]):
            if (place := places[first + j]) is not None:
                result[:, first + j] = getattr(step.solved, method)(j, place.ravel())
    return result


class Path:
    """`B` scenarios through `T` stages. The numeric fields are float64 tensors that carry gradients.

    Attributes:
        objective: `[B]`, the sum of `cost` and `penalty`.
        cost, penalty: `[B, T]`, each stage's operating cost and target penalty, both discounted.
        targets: `[B, T, n]`. `proposals` are the same before `Policy.restrict`.
        states: `[B, T + 1, n]`, from the initial state on, in the order of `state_names`.
        status: `[B]`: OPTIMAL, FEASIBLE if a solver reached a limit before it proved an action best, or a failure.
        failed: `[B]`, the scenarios that were skipped. Their costs, values and duals are NaN.
        failure: the error of the first of them, or None.
    """

    __module__ = "rulebound.multistage"

    pricer: Callable[[Sequence[Step]], list[np.ndarray]] | None = None  # Gives each stage's duals, if a policy can.

    def __init__(self, walk: Walk, steps: list[Step], fields: Fields) -> None:
        self._problem, self._forms, self._numbers = walk.problem, walk.problem.forms[walk.first :], walk.numbers
        self._steps, self._fields, self._has_gradient = steps, fields, torch.is_grad_enabled()
        self.state_names, self.failure = walk.problem.state_names, walk.failure
        self.status, self.failed = torch.from_numpy(walk.status), torch.from_numpy(walk.status > FEASIBLE)
        self._any_failed = walk.failure is not None
        self.proposals, self.targets, self.states = fields[:3]
        self._weights = torch.from_numpy(walk.problem.discount ** np.arange(len(self._forms)))
        self.cost = self._masked(fields.cost * self._weights)

    @functools.cached_property
    def penalty(self) -> Tensor:
        problem, (_, targets, states, _) = self._problem, self._fields
        with torch.set_grad_enabled(self._has_gradient):
            miss, size = states[:, 1:] - targets, targets.detach().abs() + states.detach()[:, :-1].abs()
            miss = miss * ((miss.abs() > _ROUND_OFF * size) & torch.from_numpy(problem.steered[-len(self._forms) :]))
            penalty = miss.abs() @ torch.from_numpy(problem.penalty)
            if problem.penalty_l2.any():
                penalty = penalty + miss.square() @ torch.from_numpy(problem.penalty_l2)
            return self._masked(penalty * self._weights)

    @functools.cached_property
    def objective(self) -> Tensor:
        with torch.set_grad_enabled(self._has_gradient):
            return (self.cost + self.penalty).sum(1)

    def value(self, name: str) -> Tensor:
        """`[B, T, ...]`: a variable, or a state's outgoing value. It is NaN in stages that lack it."""
        places, shape = self._find(name, "variables", "variable or state")
        return self._values(places, int(np.prod(shape))).reshape(*self.cost.shape, *shape)

    def breach(self, name: str) -> Tensor:
        """`[B, T]`: by how much a soft constraint is broken, summed over its rows; zero in stages that lack it."""
        forms = self._forms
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

        That optimum is not discounted. It includes the target penalty, or under a bound's policy the cuts' value of
        the future. Duals have no gradient.
        """
        places, shape = self._find(name, "constraints", "named comparison")
        unpriced = [None] * len(places) if self._priced else places
        duals = _collect(self._steps, unpriced, int(np.prod(shape)), "duals")
        for t, priced in enumerate(self._priced):
            if (place := places[t]) is not None:
                duals[:, t] = priced[:, place.ravel()]
        for t, (form, place) in enumerate(zip(self._forms, places, strict=True)):
            if place is not None:
                duals[:, t] *= [-1 if form.rows[i].flipped else 1 for i in place.flat]
        return self._masked(torch.from_numpy(duals + 0.0).reshape(*self.cost.shape, *shape))

    @functools.cached_property
    def _priced(self) -> list[np.ndarray]:
        return self.pricer(self._steps) if self.pricer else []

    def subproblems(self, sample: int) -> list[Subproblem]:
        """One scenario's solved windows, in order, up to the first that failed."""
        return [
            Subproblem(
                self._problem, step.first, self._numbers[sample], step.inputs.sample(sample), (step.solved, sample)
            )
            for step in self._steps
            if step.failed is None or not step.failed[sample]
        ]

    def to(self, device: torch.device) -> "Path":
        """Move the fields to `device`."""
        for name in ("penalty", "objective", "status", "failed", "proposals", "targets", "states", "cost"):
            setattr(self, name, getattr(self, name).to(device))
        return self

    def _values(self, places: Sequence[np.ndarray | None], size: int) -> Tensor:
        return self._masked(_Values.apply(self._steps, places, size, self._fields.states, self._fields.targets))

    def _masked(self, field: Tensor) -> Tensor:
        field = field.to(self.failed.device)
        if not self._any_failed:
            return field
        return field.masked_fill(self.failed.view(-1, *[1] * (field.ndim - 1)), torch.nan)

    def _check_known(self, name: str, table: str, kind: str) -> None:
        forms = dict.fromkeys(self._forms)
        if not any(name in getattr(form, table) for form in forms):
            known = shorten(", ".join({key: None for form in forms for key in getattr(form, table)})) or "none"
            raise ModelError(f"no stage has a {kind} called {name!r}; there are: {known}")

    def _find(self, name: str, table: str, kind: str) -> tuple[list[np.ndarray | None], tuple[int, ...]]:
        self._check_known(name, table, kind)
        places = [getattr(form, table).get(name) for form in self._forms]
        shapes = {place.shape for place in places if place is not None}
        if len(shapes) > 1:
            raise ModelError(f"{name!r} has the shapes {sorted(shapes)} in different stages; name each shape apart")
        return places, shapes.pop()
