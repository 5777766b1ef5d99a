"""The policy that acts by a bound's cuts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rulebound.errors import ModelError, SolverError
from rulebound.multistage.bounds.approximation import Approximation
from rulebound.multistage.bounds.nodes import SAME, nearest
from rulebound.multistage.bounds.prices import duals_with_cuts
from rulebound.multistage.policies.policy import Policy
from rulebound.multistage.problem import Problem
from rulebound.multistage.rollouts.walk import Step
from rulebound.programs.recourse import Tasks
from rulebound.programs.status import FEASIBLE, UNKNOWN

# The penalty on a miss, as a multiple of the cuts' steepest slope. Above one, no miss can gain more than it loses by
# the cuts. A feasibility cut has no price to go by.
_FIRMNESS, _FIRMNESS_OF_LIMITS = 2.0, 1000.0


class CutPolicy(Policy):
    """Solves each stage with cuts for the rest, and proposes the outgoing state as its target. See `Bound.policy`.

    Its memory is where each scenario is in the graph of outcomes. An outcome that the sampler does not have is taken as
    it is for its own stage, and for the nearest node as to what follows.
    """

    __module__ = "rulebound.multistage"

    def __init__(self, model: Approximation) -> None:
        super().__init__()
        self._model = model
        self._adapted: tuple[Problem, Problem] | None = None

    def adapt(self, problem: Problem) -> Problem:
        """`problem` with every state steered, and penalties under which the stages follow the cuts."""
        own, model = self._model.problem, self._model
        if _outline(problem) != _outline(own):
            raise ModelError(f"the cuts are those of {own}, and do not fit {problem}")
        if self._adapted is None or all(problem is not known for known in self._adapted):
            cuts = np.concatenate([pool.listed()[2] for pool in model.pools])
            slopes = np.abs(cuts[cuts[:, -1] > 0, :-2]).max(0, initial=0.0)
            n = own.state_size
            slopes = slopes[:n] + np.bincount(model.bits.owner, slopes[n:], n)
            firmness = _FIRMNESS if cuts[:, -1].all() else _FIRMNESS_OF_LIMITS
            self._adapted = problem, problem.steering(firmness * np.maximum(slopes, model.money / model.units[:n]))
        return self._adapted[1]

    def forward(self, inputs: Tensor, stage: int = 0, memory: Any = None) -> tuple[Tensor, Any]:
        model, numbers = self._model, inputs.detach().to("cpu", torch.float64).numpy()
        seen, states = np.split(numbers, [model.problem.uncertainty_size], axis=1)
        is_next = memory is not None and len(seen) and memory[0, 0] == stage
        forks, parameters = self._locate(stage, seen, memory[:, 1].cpu().numpy().astype(np.int64) if is_next else None)
        answers = model.decide(stage, Tasks.at(parameters, forks, model.bits.spelled(states), True))
        if (answers.status == UNKNOWN).any():
            raise SolverError(f"stage {stage} with its cuts was not solved; check the scale of the data")
        # Where no decision is feasible for ever, the stage itself says whether it still has one.
        targets = np.where(answers.status[:, None] <= FEASIBLE, answers.outgoing[:, : states.shape[1]], states)
        memory = np.column_stack([np.full(len(forks), model.graph.after(stage) or 0), forks])
        return torch.from_numpy(targets).to(inputs), torch.from_numpy(memory)

    def duals_with_cuts(self, steps: Sequence[Step], offset: int) -> list[np.ndarray]:
        """For each stage of a rollout, the duals `[B, rows]` with the cuts in place of the penalty on its targets."""
        model, forks, duals = self._model, None, []
        for step in steps:
            incoming = np.concatenate([step.inputs.incoming[:, None], step.states], axis=1)
            for j, form in enumerate(step.forms):
                stage, outcomes = model.problem.position(offset + step.first + j), step.inputs.uncertainty[:, j]
                forks = self._locate(stage, outcomes.astype(float), forks)[0]
                duals.append(duals_with_cuts(model, form, stage, forks, incoming[:, j], outcomes))
        return duals

    def _locate(self, stage: int, seen: np.ndarray, forks: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """The forks that the outcomes `seen` lead to, from `forks` if those are known, and the stage's parameters."""
        model, layer = self._model, self._model.graph.layers[stage]
        if forks is None:
            forks = np.full(len(seen), -1 if stage else 0)  # Paths start at fork 0; later, any fork may be the one.
        nodes, distance, _ = nearest(layer, forks, seen)
        parameters = model.data[stage][nodes]
        if len(lost := np.flatnonzero(distance > SAME)):
            nodes[lost] = nearest(layer, np.full(len(lost), -1), seen[lost]).nodes
            parameters[lost] = model.parameters(stage, seen[lost])
        return layer.leads_to[nodes], parameters

    def get_extra_state(self) -> dict[str, Tensor]:
        return {name: torch.from_numpy(array) for name, array in self._model.arrays().items()}

    def set_extra_state(self, state: dict[str, Tensor]) -> None:
        self._model.load({name: tensor.cpu().numpy() for name, tensor in state.items()}, "the state_dict")
        self._adapted = None

    def __getstate__(self) -> dict[str, Any]:
        fresh = {"_model": self._model.problem, "_adapted": None}
        return vars(self) | fresh | {"cuts": self._model.arrays()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        cuts = state.pop("cuts")
        super().__setstate__(state | {"_model": Approximation(state["_model"])})
        self._model.load(cuts, "the stored policy")


def _outline(problem: Problem) -> tuple[int | None, ...]:
    return problem.state_size, problem.uncertainty_size, problem.cycle, problem.period
