"""`Controller`: a trained policy in service, one stage at a time."""

import copy
from typing import Any

import numpy as np
import torch
from torch import nn

from rulebound._runtime.arguments import check_count
from rulebound.errors import ModelError
from rulebound.multistage.model.arguments import as_vector
from rulebound.multistage.problem import Problem
from rulebound.multistage.rollouts.evaluation import in_mode
from rulebound.multistage.rollouts.simulation import Walk
from rulebound.multistage.rollouts.subproblem import Subproblem
from rulebound.multistage.storage import check_format

_KIND, _VERSION = "rulebound controller state", 1


class Controller:
    """Asks the policy for a target and solves the stage, step by step, exactly as `evaluate` does.

    `stage` is the next stage and `state` its incoming state. `subproblem` is the last step's, with its cost.
    """

    def __init__(self, problem: Problem, policy: nn.Module) -> None:
        if not callable(policy):
            raise ModelError(f"a controller needs an nn.Module as its policy, but got {type(policy).__name__}")
        self.problem, self.policy = problem, policy
        self.reset()

    @property
    def stage(self) -> int:
        return self._walk.stage

    @property
    def state(self) -> np.ndarray:
        """`[n]`; NaN until it is measured, if the problem samples its initial state."""
        return self._walk.state[0].numpy().copy()

    def reset(self, state: Any = None) -> None:
        """Go back to stage 0 with an empty memory, in `state` or else the problem's initial one."""
        problem = self.problem
        initial = np.full(problem.state_size, np.nan) if callable(problem.initial_state) else problem.initial_state
        self._walk = Walk(problem, self.policy, (initial if state is None else self._measured(state, initial))[None])
        self.subproblem: Subproblem | None = None

    def step(self, uncertainty: Any = (), *, state: Any = None, stage: int | None = None) -> dict[str, Any]:
        """Decide the next stage, and return its decisions and outgoing states by name. A failed step changes nothing.

        Args:
            uncertainty: what has been revealed: a vector in the order of declaration, or a dictionary by name.
            state: the measured state, in place of the planned one. A dictionary may name only some states.
            stage: the stage to decide, in place of the next. Stage 0 starts with an empty memory.
        """
        problem, walk = self.problem, copy.copy(self._walk)
        revealed = as_vector(uncertainty, problem.uncertainty_shapes, "the uncertainty")
        walk.stage = walk.stage if stage is None else check_count(stage, "stage", 0)
        if walk.stage >= problem.horizon:
            raise ModelError(
                f"stage {walk.stage} is past the horizon, whose last stage is {problem.horizon - 1}; "
                "call reset(), or pass stage=, to start again"
            )
        if walk.stage == 0:
            walk.memory = walk.warm_start = None
        if state is not None:
            walk.state = walk.seen = torch.tensor(self._measured(state, self.state)[None])
        if walk.state.isnan().any():
            raise ModelError("the problem samples its initial state, so the first step needs the measured one: state=")
        walk.warm_start = {name: array.copy() for name, array in (walk.warm_start or {}).items()} or None
        with torch.no_grad(), in_mode(self.policy, training=False):
            step = walk.advance(revealed[None, None])
        self._walk, self.subproblem = walk, Subproblem(problem, step.first, 0, step.inputs, (step.solved, 0))
        return self.subproblem.values()

    def state_dict(self) -> dict[str, Any]:
        """All that another process needs, beside the problem and an untrained policy, to carry on from here."""
        walk = self._walk
        state = {
            "kind": _KIND,
            "version": _VERSION,
            "stage": walk.stage,
            "state": walk.state[0],
            "state_names": self.problem.state_names,
            "memory": walk.memory,
            "penalty": torch.tensor(self.problem.penalty),
            "penalty_l2": torch.tensor(self.problem.penalty_l2),
            "policy": self.policy.state_dict() if isinstance(self.policy, nn.Module) else {},
            "warm_start": {name: torch.tensor(array) for name, array in (walk.warm_start or {}).items()},
            "warm_start_of": walk.backend.fingerprint() if walk.backend else "",
        }
        return copy.deepcopy(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from `state`. Its weights go into the policy, and its penalties replace the problem's."""
        check_format(state, _KIND, _VERSION, "the state")
        if state["state_names"] != self.problem.state_names or state["stage"] > self.problem.horizon:
            raise ModelError("the state belongs to a controller of another problem, with other states or more stages")
        if isinstance(self.policy, nn.Module):
            self.policy.load_state_dict(state["policy"])
        self.problem = self.problem.with_penalty(state["penalty"], state["penalty_l2"])
        self._walk = walk = Walk(self.problem, self.policy, state["state"].cpu().numpy()[None])
        walk.stage, walk.memory, self.subproblem = state["stage"], copy.deepcopy(state["memory"]), None
        if state["warm_start"]:  # It settles ties between equally good decisions, and fits only the same stage.
            walk.backend = self.problem.backend(walk.stage - 1, 1)
            if walk.backend.fingerprint() == state["warm_start_of"]:
                walk.warm_start = {name: tensor.cpu().numpy().copy() for name, tensor in state["warm_start"].items()}

    def _measured(self, state: Any, planned: np.ndarray) -> np.ndarray:
        shapes = self.problem.state_shapes
        if isinstance(state, dict) and not np.isnan(planned).any():
            ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])
            state = dict(zip(shapes, np.split(planned, ends), strict=False)) | state
        return as_vector(state, shapes, "the state")
