"""PIQP and Clarabel as solvers."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np

from rulebound.programs.cones import EXPONENTIAL, POWER, SECOND_ORDER, Cone
from rulebound.programs.program import Program
from rulebound.solvers.adapters.answers import gather, on_cones
from rulebound.solvers.interface import Solution, Solver, WarmStart
from rulebound.solvers.libraries.workers import Spread
from rulebound.solvers.task import Task

_SECONDS_AN_ENTRY = 3e-6


class _InteriorLibrary(Solver):
    is_library = True
    set_up_seconds: float

    def __init__(self, task: Task, options: Mapping[str, Any]) -> None:
        super().__init__(task, options)
        example = task.instance(task.nominal)
        self.seconds = self.set_up_seconds + _SECONDS_AN_ENTRY * (len(example.entries) + len(example.lower))
        self._library = Spread(self.library(options), self.seconds)

    @abstractmethod
    def library(self, options: Mapping[str, Any]) -> Any: ...

    def solve(self, theta: np.ndarray, start: WarmStart | None = None, inputs: int = 0) -> Solution:
        instances = self.task.instances(theta)
        answers = self._library.solve_all([(instance,) for instance in instances])
        if not self.task.program.is_curved:  # Those of a linear program say only what is held.
            answers = [answer._replace(stiffness=np.where(answer.stiffness > 1, np.inf, 0.0)) for answer in answers]
        if self.task.program.cones:
            answers = [on_cones(self.task, *pair) for pair in zip(theta, answers, strict=True)]
            instances = [self.task.instance(own, *answer[1:3]) for own, answer in zip(theta, answers, strict=True)]
        return gather(self.task, theta, answers, instances)


class PiqpSolver(_InteriorLibrary):
    """For convex quadratic programs."""

    name, set_up_seconds = "piqp", 5e-4

    @staticmethod
    def takes(program: Program) -> bool:
        return program.is_curved and _is_convex(program, ("quadratic",))

    def library(self, options: Mapping[str, Any]) -> Any:
        from rulebound.solvers.libraries.piqp import Piqp

        return Piqp(self.task.instance(self.task.nominal), options)


class ClarabelSolver(_InteriorLibrary):
    """For linear, convex quadratic and conic programs."""

    name, set_up_seconds = "clarabel", 1e-3
    cone_kinds = SECOND_ORDER, EXPONENTIAL, POWER

    @staticmethod
    def takes(program: Program) -> bool:
        return _is_convex(program, ("quadratic", "conic"))

    def library(self, options: Mapping[str, Any]) -> Any:
        from rulebound.solvers.libraries.clarabel import Clarabel

        if (smooth := self.task.program.smooth) is None:
            return Clarabel(self.task.program.cones, options)
        return Clarabel([Cone(SECOND_ORDER, *cone) for cone in smooth.cones], options, is_smooth=True)


def _is_convex(program: Program, kinds: tuple[str, ...]) -> bool:
    is_discrete = program.rules is not None or program.integer.any()
    return not is_discrete and (program.smooth is None or program.smooth.kind in kinds)
