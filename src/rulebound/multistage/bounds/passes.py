"""The forward and backward passes of stochastic dual dynamic programming (Pereira and Pinto, 1991)."""

import itertools
import math
import time
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from rulebound.errors import InfeasibleError, SolverError
from rulebound.multistage.bounds.approximation import Approximation
from rulebound.multistage.bounds.lagrangian import plane_heights, tighten
from rulebound.multistage.bounds.stages import LAST_RADIUS, StageSolver
from rulebound.multistage.model.graph import Layer, spans
from rulebound.programs.recourse import Answers, Tasks
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN

_CURIOSITY = 0.05  # The share of paths that take every branch alike, so that rare outcomes are followed too.
_MOST_SIBLINGS = 64  # Forks that share one state's solves. Each of them gets a cut from those.
_FAR_OUT = 2.0**19  # Units of a state, at which the slope of 1 / x is within the simplex's tolerance.
_FAR_PATHS = 64  # Followed from a state far out, to see whether the cost is bounded there.
_EDGE = 0.1  # About so many of a survey's jumps end on each bound.
_ROUND_OFF = 1e-10  # A cut that gains less than this share of its height adds nothing.
_OUTSIDE = 1e-9  # A state this far from feasible, in its units, is cut off.


class Trial(NamedTuple):
    """States at which a layer is to get cuts."""

    layer: int
    forks: np.ndarray  # [P]
    states: np.ndarray  # [P, size]
    weights: np.ndarray  # [P], their chances times the discount so far.


@dataclass
class Findings:
    """What a backward pass did."""

    value: float = -np.inf  # At the initial state.
    gain: float = 0.0  # By how much the cuts rose along the paths, which estimates the gap that was left.
    shortfall: float = 0.0  # By how much they stay below integer optima there.
    tried: int = 0
    failed: int = 0  # Solves that ended without an answer, so that their states got no cut.
    complete: bool = True
    cuts: list[tuple[int, np.ndarray, np.ndarray, np.ndarray]] = field(default_factory=list)  # As `Pool.add` takes.

    @property
    def added(self) -> int:
        return sum(len(forks) for _, forks, _, _ in self.cuts)


class Passes:
    """Improves `model` in place. Integers are relaxed until `whole` is set, and a cut must gain `least` to be kept."""

    def __init__(self, model: Approximation, generator: np.random.Generator) -> None:
        self.model, self._generator = model, generator
        self.whole, self.least = False, 0.0
        self._siblings = [_siblings(layer) for layer in model.graph.layers]
        self._mixer = np.random.default_rng(0).uniform(1, 2, model.size + 1)
        self._impossible: int | None = None  # The last stage that is known to be infeasible from every state.

    def root(self) -> Trial:
        states = self.model.bits.spelled(self.model.problem.initial_state[None])
        return Trial(0, np.zeros(1, np.int64), states, np.ones(1))

    def forward(
        self, start: Trial, width: int, length: int, deadline: float, policy: Approximation | None = None
    ) -> tuple[list[Trial], bool]:
        """Follow `width` paths for `length` stages. Also returns whether those were all the paths that there are.

        `policy` is a copy of the model that decides in its place.
        """
        model, trials, exhaustive = self.model, [start], True
        while len(trials) < length:
            if time.perf_counter() > deadline:
                return trials, False
            place, forks, states, weights = trials[-1]
            layer, after = model.graph.layers[place], model.graph.after(place)
            if after is None:
                break
            owner, nodes, chances = layer.branches(forks)
            if len(nodes) > width:
                shares = weights[owner] * ((1 - _CURIOSITY) * chances + _CURIOSITY / np.bincount(owner)[owner])
                edges = shares.cumsum()
                drawn = edges[:-1].searchsorted((np.arange(width) + self._generator.random(width)) * edges[-1] / width)
                owner, nodes, weights = owner[drawn], nodes[drawn], np.full(width, edges[-1] / width)
                exhaustive = False
            else:
                weights = weights[owner] * chances
            if policy is None:
                answers = model.solve(place, nodes, states[owner], self.whole)
            else:
                answers = policy.decide(place, model.tasks(place, nodes, states[owner], True))
            alive = answers.status <= FEASIBLE
            if not alive.any():
                return trials, False
            weights = weights[alive] * model.problem.discount
            forks, states = layer.leads_to[nodes[alive]], model.inside(after, answers.outgoing[alive])
            trials.append(self.merged(Trial(after, forks, states, weights)))
        return trials, exhaustive

    def merged(self, trial: Trial) -> Trial:
        """Without repeated states."""
        if len(trial.forks) == 1:
            return trial
        keys = (trial.states / self.model.units).round(9) @ self._mixer[1:] + trial.forks * self._mixer[0]
        _, first, group = np.unique(keys, return_index=True, return_inverse=True)
        return Trial(trial.layer, trial.forks[first], trial.states[first], np.bincount(group, trial.weights))

    def survey(self, width: int, length: int, deadline: float) -> list[Trial]:
        """Paths that keep jumping to other states, so that marginal values are right away from the best ones too."""
        trials = [self.root()]
        while len(trials) < length:
            step, _ = self.forward(trials[-1], width, 2, deadline)
            if len(step) < 2:
                break
            place, forks, states, _ = step[1]
            lower, upper = self.model.extent(place)
            drawn = self._generator.integers(len(forks), size=width)
            shares, choices = self._generator.random((2, width, len(lower)))
            anywhere = lower + (upper - lower) * np.clip((1 + 2 * _EDGE) * shares - _EDGE, 0, 1)
            # A jump moves a random share of the state's entries, and at least one.
            least = choices.min(1, keepdims=True, initial=1.0)
            moved = choices <= np.maximum(least, self._generator.random((width, 1)))
            jumps = self.model.inside(place, np.where(moved, anywhere, states[drawn]))
            forks, states = np.append(forks, forks[drawn]), np.vstack([states, jumps])
            trials.append(self.merged(Trial(place, forks, states, np.full(len(forks), 1 / len(forks)))))
        return trials

    def around(self, trial: Trial, count: int) -> Trial:
        """Whole states near those of `trial`: about `count` more, or all within reach if that is fewer."""
        n, box = self.model.problem.state_size, self.model.boxes[trial.layer]
        forks, first = np.unique(trial.forks, return_index=True)
        sides = np.minimum(np.floor(box.upper) - np.ceil(box.lower) + 1, count).astype(np.int64)
        while math.prod(sides.tolist()) * len(forks) > count and sides.max() > 1:
            sides[np.argmax(sides + self._generator.random(n))] -= 1 + sides.max() // 16
        corners = np.clip(trial.states[first, :n].round() - sides // 2, np.ceil(box.lower), box.upper - sides + 1)
        steps = np.array(list(itertools.product(*map(range, sides))))
        states = self.model.bits.spelled((corners[:, None] + steps).reshape(-1, n))
        added = forks.repeat(len(steps)), states, np.zeros(len(states))
        return self.merged(Trial(trial.layer, *(np.concatenate(pair) for pair in zip(trial[1:], added, strict=True))))

    def backward(self, trials: list[Trial], deadline: float, *, hasty: bool = False) -> Findings:
        """Add cuts at `trials`, last first. The first is the root, which is solved even after the deadline.

        With `hasty`, integer stages get no Lagrangian cuts.
        """
        findings, stack, added_before = Findings(), list(trials), -1
        while stack:
            if len(stack) > 1 and time.perf_counter() > deadline:
                findings.complete, stack = False, stack[:1]
            trial = stack.pop()
            further = self._cut(trial, findings, -np.inf if hasty else deadline, is_root=not stack)
            if further is None or not findings.complete:
                continue
            # The cuts let the cost fall without limit. Paths from far out that way will show whether it does.
            if findings.added == added_before:
                self.model.radius *= 8
            if self.model.radius > LAST_RADIUS or self._has_run_off(further):
                raise SolverError(
                    f"the problem is unbounded: the expected cost from stage {trial.layer} on keeps falling as "
                    "its outgoing state grows. Give the states bounds, or add the constraint that is missing."
                )
            stack += [trial, *self.forward(further, _FAR_PATHS, len(self.model.pools), deadline)[0]]
            added_before = findings.added
        return findings

    def _has_run_off(self, trial: Trial) -> bool:
        """Whether a cost that is no quadratic still falls so far out that its slope would soon pass for zero."""
        forms = set(self.model.problem.forms[: len(self.model.pools)])
        may_creep = any(max(form.cost.degree, form.constraint_degree) > 2 for form in forms)
        return may_creep and bool((np.abs(trial.states) > _FAR_OUT * self.model.units).any())

    def _cut(self, trial: Trial, findings: Findings, deadline: float, *, is_root: bool) -> Trial | None:
        """Solve all branches at each state, and add their mean as a cut. Returns states that need cuts first."""
        model, place = self.model, trial.layer
        layer, solver = model.graph.layers[place], model.solvers[place]
        owner, nodes, chances = layer.branches(trial.forks)
        tasks = model.tasks(place, nodes, trial.states[owner], False)
        needed = place > 0 or model.graph.cycle == 0
        answers, planes = self._planes(solver, place, tasks, deadline if needed else -np.inf)
        findings.tried += len(trial.forks)
        usable = np.ones(len(trial.forks), bool)
        if answers.status.any():
            usable[owner[answers.status != OPTIMAL]] = False
            if ((answers.status != OPTIMAL) & (answers.status != UNKNOWN)).any():
                findings.gain = np.inf  # A state is infeasible or not yet bounded, so there is no limit to the gap.
            findings.failed += int((answers.status == UNKNOWN).sum())
            self._check(trial, answers.status, is_root)
            if len(outside := np.flatnonzero(answers.status == INFEASIBLE)):
                self._cut_off(place, trial.forks[owner[outside]], tasks.take(outside), findings, deadline)
        if is_root and usable[0]:
            findings.value = float(chances @ answers.value)
        if usable.any():
            for plane in planes:
                self._add_means(trial, np.flatnonzero(usable), owner, plane, findings)
            if len(planes) > 1 and needed:
                missed = answers.value - plane_heights(planes[-1], tasks.lower)
                findings.shortfall += float(trial.weights[owner] * chances @ np.where(usable[owner], missed, 0.0))
        loose = np.flatnonzero(answers.status == FEASIBLE)
        if not len(loose):
            return None
        forks, first = np.unique(tasks.function[loose], return_index=True)
        after = model.graph.after(place)
        assert after is not None
        return Trial(after, forks, answers.outgoing[loose[first]], np.ones(len(forks)))

    def _planes(
        self, solver: StageSolver, place: int, tasks: Tasks, deadline: float
    ) -> tuple[Answers, list[np.ndarray]]:
        """The tasks' answers, and one or more sets of planes `[B, size + 1]` that lie below their optima."""
        future = self.model.future(place)
        answers = solver.solve(future, tasks, self.model.radius)
        planes = np.column_stack([answers.slopes, answers.value - np.einsum("bi,bi->b", answers.slopes, tasks.lower)])
        if not (self.whole and solver.is_discrete and (answers.status == OPTIMAL).any()):
            return answers, [planes]
        solved = np.flatnonzero(answers.status == OPTIMAL)
        exact = solver.solve(future, tasks.take(solved)._replace(whole=True), self.model.radius)
        known = exact.status != UNKNOWN  # Elsewhere the relaxation's bound stands.
        answers.put(solved[known], Answers(*(part[known] for part in exact)))
        solved = solved[exact.status == OPTIMAL]
        tighter = tighten(solver, future, tasks.take(solved), planes[solved], answers.value[solved], deadline)
        sets = [planes.copy() for _ in tighter]
        for whole_set, part in zip(sets, tighter, strict=True):
            whole_set[solved] = part
        return answers, sets

    def _add_means(
        self, trial: Trial, points: np.ndarray, owner: np.ndarray, planes: np.ndarray, findings: Findings
    ) -> None:
        """Each point's branches give a cut to its fork, and to all others that have the same branches."""
        chances, (starts, members, family) = self.model.graph.layers[trial.layer].chances, self._siblings[trial.layer]
        source, places = spans(starts, family[trial.forks[points]])
        points, forks = points[source], members[places]
        cut, places = spans(chances.indptr, forks)
        samples = places + (owner.searchsorted(points) - chances.indptr[forks])[cut]
        cuts = np.ones((len(forks), planes.shape[1] + 1))
        cuts[:, :-1] = np.add.reduceat(
            planes[samples] * chances.data[places, None], cut.searchsorted(np.arange(len(forks)))
        )
        states = trial.states[points]
        least = np.maximum(_ROUND_OFF * np.abs(plane_heights(cuts[:, :-1], states)), self.least)
        gains = self._add(trial.layer, forks, states, cuts, least, findings)
        own = (forks == trial.forks[points]) & (gains > 0) & (trial.weights[points] > 0)
        findings.gain += float(trial.weights[points[own]] @ gains[own])

    def _cut_off(self, place: int, forks: np.ndarray, tasks: Tasks, findings: Findings, deadline: float) -> None:
        """Feasibility cuts: the distance to a feasible state is at least its plane, and must be zero."""
        answers, sets = self._planes(self.model.distances[place], place, tasks, deadline)
        if (hopeless := answers.status == INFEASIBLE).any():
            self._impossible = max(place, self._impossible or 0)
        for planes in sets:
            planes[hopeless] = np.append(np.zeros(self.model.size), 1.0)
            depth = plane_heights(planes, tasks.lower)
            order = np.argsort(-depth)
            order = order[(hopeless | (answers.status == OPTIMAL))[order]]
            cuts = np.column_stack([planes[order], np.zeros(len(order))])
            self._add(place, forks[order], tasks.lower[order], cuts, np.full(len(order), _OUTSIDE), findings)

    def _add(
        self, place: int, forks: np.ndarray, states: np.ndarray, cuts: np.ndarray, least: np.ndarray, findings: Findings
    ) -> np.ndarray:
        gains = self.model.pools[place].add(forks, states, cuts, least)
        kept = gains > least
        findings.cuts.append((place, forks[kept], states[kept], cuts[kept]))
        return gains

    def _check(self, trial: Trial, status: np.ndarray, is_root: bool) -> None:
        if (status == UNBOUNDED).any() or ((status == FEASIBLE).any() and self.model.graph.after(trial.layer) is None):
            raise SolverError(
                f"stage {trial.layer} is unbounded. Give the variables bounds, or add the constraint that is missing."
            )
        if is_root and (status == INFEASIBLE).any():
            where = "from the initial state, some run of outcomes leads to an infeasible stage whatever is decided"
            if self._impossible is not None:
                where = f"some outcome of stage {self._impossible} cannot be met from any state"
            raise InfeasibleError(
                f"no policy is feasible: {where}. Make a constraint soft with stage.add(..., soft=price)."
            )


def _siblings(layer: Layer) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Group the forks that have the same branches into families. Returns `starts`, `members` and each fork's family.

    The forks of family `f` are `members[starts[f] : starts[f + 1]]`.
    """
    chances, family = layer.chances, []
    open_family: dict[bytes, int] = {}  # For each set of branches, the family that still takes members.
    sizes: list[int] = []
    for start, stop in zip(chances.indptr[:-1], chances.indptr[1:], strict=True):
        key = chances.indices[start:stop].tobytes()
        if key not in open_family or sizes[open_family[key]] == _MOST_SIBLINGS:
            open_family[key] = len(sizes)
            sizes.append(0)
        family.append(open_family[key])
        sizes[family[-1]] += 1
    return np.cumsum([0, *sizes]), np.argsort(family, kind="stable"), np.array(family)
