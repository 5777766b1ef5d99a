"""`Controller`: a trained policy in service, one stage at a time."""

import copy
import math
from typing import Any

import numpy as np
import torch
from torch import nn

from rulebound._runtime.arguments import check_count
from rulebound.errors import ModelError
from rulebound.modeling.precision import SINGLE, precision_of
from rulebound.multistage import storage
from rulebound.multistage.model.arguments import as_vector
from rulebound.multistage.policies.compiled import Watch
from rulebound.multistage.policies.policy import adapted, in_mode
from rulebound.multistage.problem import Problem, check_problem
from rulebound.multistage.rollouts.pilots import NetworkPilot, Pilot, choose_pilot
from rulebound.multistage.rollouts.simulation import warn_if_shorter
from rulebound.multistage.rollouts.subproblem import Subproblem, named_values
from rulebound.multistage.rollouts.walk import Step, Walk
from rulebound.programs.status import Status

_KIND = "rulebound controller state"
_REMADE = ("_walk", "_pilot", "_watch")


class Controller:
    """Asks the policy for a target and solves the stage, step by step, exactly as `evaluate` does.

    `stage` is the next stage and `state` its incoming state. `subproblem` is the last step's, with its cost. If
    `problem` is made of the policy's later stages alone, `first_stage` is the policy's number for the first of them.
    """

    __module__ = "rulebound.multistage"

    _stage: int
    _walk: Walk
    _is_measured: bool
    _last: Step | None
    _pilot: Pilot
    _watch: Watch | None  # Only for a pilot that holds the policy as kernels.

    def __init__(self, problem: Problem, policy: nn.Module, *, first_stage: int | None = None) -> None:
        check_problem(problem)
        if not callable(policy):
            raise ModelError(f"a controller needs an nn.Module as its policy, but got {type(policy).__name__}")
        if first_stage is None:
            warn_if_shorter(problem, policy)
        self.problem, self.policy = adapted(policy, problem), policy
        self._offset = check_count(first_stage or 0, "first_stage", 0)
        self.reset()

    @property
    def stage(self) -> int:
        return self._stage

    @property
    def state(self) -> np.ndarray:
        """`[n]`; NaN until it is measured, if the problem samples its initial state."""
        return self._walk.state[0].copy()

    @property
    def subproblem(self) -> Subproblem | None:
        step = self._last
        return None if step is None else Subproblem(self.problem, step.first, 0, step.inputs, (step.solved, 0))

    @property
    def status(self) -> Status | None:
        """The last step's: FEASIBLE if the solver reached a limit, so that a better action may exist, or OPTIMAL."""
        return None if self._last is None else Status(self._last.solved.status[0])

    def reset(self, state: Any = None) -> None:
        """Go back to stage 0 with an empty memory, in `state` or else the problem's initial one."""
        problem = self.problem
        initial = np.full(problem.state_size, np.nan) if callable(problem.initial_state) else problem.initial_state
        self._start(0, initial if state is None else self._measured(state, initial), None)

    def step(self, uncertainty: Any = (), *, state: Any = None, stage: int | None = None) -> dict[str, Any]:
        """Decide the next stage, and return its decisions and outgoing states by name. A failed step changes nothing.

        Args:
            uncertainty: what has been revealed: a vector in the order of declaration, or a dictionary by name.
            state: the measured state, in place of the planned one. A dictionary may name only some states.
            stage: the stage to decide, in place of the next. Stage 0 starts with an empty memory.
        """
        problem, walk, revealed = self.problem, self._walk, self._revealed(uncertainty)
        stage = self._stage if stage is None else check_count(stage, "stage", 0)
        if stage >= problem.horizon and problem.cycle is None:
            raise ModelError(
                f"stage {stage} is past the horizon, whose last stage is {problem.horizon - 1}; "
                "call reset(), or pass stage=, to start again"
            )
        if state is None and not self._is_measured:
            raise ModelError("the problem samples its initial state, so the first step needs the measured one: state=")
        if self._watch and self._watch.has_changed():
            self._choose_pilot(self._pilot.memory)
        pilot = self._pilot
        before = walk.state, walk.warm_start, pilot.memory
        if state is not None:
            walk.state = self._measured(state, walk.state[0])[None]
        if stage == 0:
            pilot.memory = walk.warm_start = None
        elif walk.warm_start:
            walk.warm_start = {name: array.copy() for name, array in walk.warm_start.items()}
        walk.stage = problem.position(stage)
        pilot.lag = stage - walk.stage
        try:
            if self._watch:
                step = pilot.advance(revealed)
            else:
                with torch.no_grad(), in_mode(self.policy, training=False):
                    step = pilot.advance(revealed)
        except BaseException:
            walk.state, walk.warm_start, pilot.memory = before
            raise
        self._stage, self._last, self._is_measured = stage + 1, step, True
        return named_values(problem.forms[step.first], step.solved, 0, 0)

    def state_dict(self) -> dict[str, Any]:
        """All that another process needs, beside the problem and an untrained policy, to carry on from here."""
        walk = self._walk
        state = {
            "stage": self._stage,
            "state": torch.tensor(walk.state[0]),
            "state_names": self.problem.state_names,
            "memory": self._pilot.memory,
            "penalty": torch.tensor(self.problem.penalty),
            "penalty_l2": torch.tensor(self.problem.penalty_l2),
            "policy": self.policy.state_dict() if isinstance(self.policy, nn.Module) else {},
            "warm_start": {name: torch.tensor(array) for name, array in (walk.warm_start or {}).items()},
            "warm_start_of": walk.backend.fingerprint() if walk.backend else "",
        }
        return storage.sealed(_KIND, self._owner(), copy.deepcopy(state))

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from `state`. Its weights go into the policy, and its penalties replace the problem's."""
        storage.check_seal(state, _KIND, "the state")
        remedy = "build the controller as it was built then"
        if found := storage.differences(state.get("owner", {}), self._owner()):
            raise ModelError(f"the state belongs to a controller of another problem or policy ({found}); {remedy}")
        is_past = state["stage"] > self.problem.horizon and self.problem.cycle is None
        if state["state_names"] != self.problem.state_names or is_past:
            raise ModelError("the state belongs to a controller of another problem, with other states or more stages")
        if isinstance(self.policy, nn.Module):
            storage.check_weights(state["policy"], self.policy, "the state", remedy)
            self.policy.load_state_dict(state["policy"])
        self.problem = self.problem.with_penalty(state["penalty"], state["penalty_l2"])
        self._start(state["stage"], state["state"].cpu().numpy(), copy.deepcopy(state["memory"]))
        arrays = {name: tensor.cpu().numpy().copy() for name, tensor in state["warm_start"].items()}
        self._restore_warm_start(arrays, state["warm_start_of"])

    def _restore_warm_start(self, warm_start: dict[str, np.ndarray], fingerprint: str) -> None:
        """A warm start settles ties between equally good decisions, and fits only the stage that it came from."""
        if warm_start:
            walk = self._walk
            walk.backend = self.problem.backend(self.problem.position(self._stage - 1), 1)
            walk.warm_start = warm_start if walk.backend.fingerprint() == fingerprint else None

    def _start(self, stage: int, state: np.ndarray, memory: Any) -> None:
        self._stage, self._last = stage, None
        self._walk = Walk(self.problem, state[None])
        self._is_measured = not np.isnan(state).any()
        self._choose_pilot(memory)

    def _choose_pilot(self, memory: Any) -> None:
        with torch.no_grad():
            self._pilot = choose_pilot(self._walk, self.policy)
        self._pilot.offset, self._pilot.memory = self._offset, memory
        self._watch = self._pilot.watch if isinstance(self._pilot, NetworkPilot) else None

    def _owner(self) -> storage.Owner:
        own = {"the first stage": str(self._offset)}
        return storage.problem_owner(self.problem) | storage.policy_owner(self.policy) | own

    def _revealed(self, uncertainty: Any) -> np.ndarray:
        """`[1, 1, W]`. It is float32 if it came so, since the stage allows for the rounding of its data."""
        is_vector = type(uncertainty) is np.ndarray and uncertainty.shape == (self.problem.uncertainty_size,)
        if is_vector and uncertainty.dtype.char in "df" and math.isfinite(sum(uncertainty.tolist())):
            return uncertainty[None, None].copy()
        vector = as_vector(uncertainty, self.problem.uncertainty_shapes, "the uncertainty")[None, None]
        if isinstance(uncertainty, dict):
            parts = list(uncertainty.values())
        else:
            parts = list(uncertainty) if isinstance(uncertainty, list | tuple) else [uncertainty]
        is_single = any(precision_of(part) == SINGLE for part in parts)
        return vector.astype(np.float32) if is_single and (vector.astype(np.float32) == vector).all() else vector

    def _measured(self, state: Any, planned: np.ndarray) -> np.ndarray:
        shapes = self.problem.state_shapes
        if hasattr(state, "keys") and set(state.keys()) <= set(shapes):
            state = dict(state)
        if isinstance(state, dict) and not np.isnan(planned).any():
            ends = np.cumsum([np.prod(shape, dtype=int) for shape in shapes.values()])
            state = dict(zip(shapes, np.split(planned, ends), strict=False)) | state
        return as_vector(state, shapes, "the state")

    def __getstate__(self) -> dict[str, Any]:
        """Neither the solver nor the pilot, which holds the addresses of the weights: a copy makes its own."""
        walk, own = self._walk, {name: value for name, value in vars(self).items() if name not in _REMADE}
        warm_start = walk.warm_start or {}, walk.backend.fingerprint() if walk.backend else ""
        return own | {"_resume": (walk.state[0], self._pilot.memory, warm_start)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        incoming, memory, warm_start = vars(self).pop("_resume")
        self._start(self._stage, incoming, memory)
        self._restore_warm_start(*warm_start)
        self._last = state["_last"]
