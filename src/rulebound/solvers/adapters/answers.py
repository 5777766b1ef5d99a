"""A library's answers, one for each sample, as a `Solution`."""

from collections.abc import Sequence

import numpy as np

from rulebound.programs.cones import are_on_same_parts
from rulebound.programs.program import Answer, Instance
from rulebound.programs.status import FEASIBLE, OPTIMAL
from rulebound.solvers.interface import DOUBTFUL, Solution
from rulebound.solvers.task import Task

_NEWTON_STEPS, _SETTLED = 5, 1e-8  # After a step this short, the next would be lost in rounding.


def verified(task: Task, answer: Answer, instance: Instance) -> Answer:
    """`answer`, which is DOUBTFUL unless its duals bear out that it is OPTIMAL."""
    if answer.status == OPTIMAL and not task.error(instance, answer.x, answer.duals) <= task.tolerance:
        return answer._replace(status=DOUBTFUL)
    return answer


def on_cones(task: Task, theta: np.ndarray, answer: Answer) -> Answer:
    """`answer`, polished onto its face and its cones' surfaces by Newton's method, if that converges."""
    from rulebound.solvers.faces import polish

    if answer.status != OPTIMAL:
        return answer
    last = answer
    for _ in range(_NEWTON_STEPS):
        better = polish(task.instance(theta, last.x, last.duals), last)
        if better is None or not are_on_same_parts(task.program.cones, last.x, better.x):
            break
        if (np.abs(better.x - last.x) <= _SETTLED * (np.abs(last.x) + _SETTLED**0.5)).all():
            return better
        last = better
    return answer


def gather(task: Task, theta: np.ndarray, answers: Sequence[Answer], instances: Sequence[Instance] = ()) -> Solution:
    """With their `instances` the answers are verified here."""
    (m, n), count = task.program.shape, len(answers)
    if instances and task.program.smooth is None:
        answers = [verified(task, *pair) for pair in zip(answers, instances, strict=True)]
    x, duals = np.zeros((count, n)), np.zeros((count, m))
    stiffness = np.zeros((count, n + m), float if task.program.is_curved else np.float32)
    for b, answer in enumerate(answers):
        if answer.status <= FEASIBLE:
            x[b], duals[b], stiffness[b] = answer.x, answer.duals, answer.stiffness
    status = np.array([answer.status for answer in answers], np.int64)
    if task.program.smooth is None:
        outputs = task.readout.at(theta, x)
    else:
        at = task.nlp.evaluate(task.nlp.points(x, duals))
        status[(status == OPTIMAL) & ~(task.nlp.errors(x, duals, at) <= task.tolerance)] = DOUBTFUL
        outputs = at.notes.copy()
    outputs[status > FEASIBLE] = 0.0
    return Solution(status, x, duals, stiffness, outputs, None, {b: answer.message for b, answer in enumerate(answers)})
