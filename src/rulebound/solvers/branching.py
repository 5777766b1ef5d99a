"""Branch and bound for a convex quadratic program with rules and whole numbers. It needs no bounds and no big-M.

A node is the relaxation at parameters of its own, which put some of the rules' rows in force and narrow the whole
numbers. Several nodes are solved as one batch, and an answer is the node in which every choice is made.
"""

import functools
import heapq
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from rulebound._runtime import clock
from rulebound.programs.affine import Affine
from rulebound.programs.program import INFINITE, NO_HESSIAN, Instance, Program
from rulebound.programs.status import FEASIBLE, INFEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN
from rulebound.programs.table import EQUAL, TableBuilder
from rulebound.programs.tree import Node, conjunction
from rulebound.solvers.case import Checker
from rulebound.solvers.chain import Chain
from rulebound.solvers.interface import Solution, Solver
from rulebound.solvers.libraries.highs import Highs
from rulebound.solvers.rescaling import Rounding
from rulebound.solvers.task import sample_sizes

_ABSENT = 1e50
_REFUTED = -2  # In place of a status.
_WAVE = 8  # Nodes in one batch.
_HOLDS, _WHOLE = 1e-9, 1e-7  # Of a row's terms, and of one.
_OBEYS = 1e-8  # Of a row's terms, at a node's point.
_UNUSUAL = 2.0**-14  # A sample with a parameter that is this far below its nominal value gets units of its own.
_PROOF_GAP, _NODE_ERROR = 1e-11, 1e-7  # Of the cost's terms, and of what a step of one unit changes it by.
_LAST_DIGITS = 1e-2  # Of the proof's gap: the share that a point's distance from zero has in it.
_DEFAULT_SECONDS, _SECONDS_A_NODE = 3.0, 4e-4  # The default limit is a count of nodes that takes about this long.
_LONGER_FOR_A_POINT = 3


class Limits(NamedTuple):
    """For each sample. `gap` is a share of the cost."""

    nodes: int | None = None
    seconds: float | None = None
    gap: float | None = None


class _Node(NamedTuple):
    bound: float
    switches: np.ndarray  # For each rule's row 0 or `_ABSENT`, and then the whole numbers' tops and minus their floors.
    undecided: tuple[Node, ...]


def relax(program: Program, width: int) -> Program:
    """`program` without choices. Its further rows are the rules' rows, those of their equalities again from below,
    and two for each whole number. Parameters from `width` on are the switches of a `_Node`."""
    (m, n), table = program.shape, program.rules.table if program.rules else TableBuilder().build()
    whole, equal, count = np.flatnonzero(program.integer), np.flatnonzero(table.sense == EQUAL), table.num_rows
    data, owner = (
        Affine(table.data, table.slot, table.feature, table.weight),
        np.arange(count).repeat(np.diff(table.start)),
    )
    doubled, slots = np.flatnonzero(table.sense[owner] == EQUAL), len(owner) + np.arange(count)

    def part(chosen: np.ndarray, sign: float) -> Affine:
        places = np.full(len(table.data), -1)
        places[chosen] = np.arange(len(chosen))
        return data.scatter(places, len(chosen)).times(sign)

    signs, added = np.repeat([1.0, -1.0], len(whole)), count + len(equal) + 2 * len(whole)
    sides = Affine.stack([part(slots, 1.0), part(slots[equal], -1.0), Affine.of(0 * signs)])
    switches = width + np.concatenate([np.arange(count), equal, count + np.arange(len(signs))])
    moves = [np.append(*pair) for pair in zip(sides[1:], (np.arange(added), switches, np.ones(added)), strict=True)]
    rows = [owner, count + equal.searchsorted(owner[doubled]), np.arange(added - len(signs), added)]
    return replace(
        program,
        rows=np.append(program.rows, m + np.concatenate(rows)),
        columns=np.concatenate([program.columns, table.column, table.column[doubled], whole, whole]).astype(np.int64),
        entries=Affine.stack(
            [program.entries, part(np.arange(len(owner)), 1.0), part(doubled, -1.0), Affine.of(signs)]
        ),
        lower=np.append(program.lower, np.full(added, -np.inf)),
        upper=np.append(program.upper, sides.base),
        shift=Affine.stack([program.shift, Affine(np.zeros(added), *moves)]),
        integer=np.zeros(n, bool),
        rules=None,
    )


def num_switches(program: Program) -> int:
    return (program.rules.table.num_rows if program.rules else 0) + 2 * int(program.integer.sum())


class Branching:
    """Has the interface of a `Chain`, for programs whose rules have no maxima and no strict rows.

    A solution's duals and stiffness are those of the relaxation. Its outputs are its node's switches, and then how far
    its cost may be above the least. `floors` are the least sizes that the check counts the first variables as.
    """

    def __init__(self, program: Program, nominal: np.ndarray, limits: Limits, floors: np.ndarray) -> None:
        self.floors, self._nominal = floors, nominal
        self.source, self.limits, self.whole = program, limits, np.flatnonzero(program.integer)
        self.table = program.rules.table if program.rules else TableBuilder().build()
        self.program, self.highs = relax(program, len(nominal)), Highs({"primal_feasibility_tolerance": 1e-9})
        reach = np.append(program.upper[self.whole], -program.lower[self.whole])
        self.start = np.append(np.full(self.table.num_rows, _ABSENT), np.minimum(reach, _ABSENT))
        self._typical = np.append(np.zeros(self.table.num_rows), np.where(reach < np.inf, reach, 1.0))
        self.chain = self._chain_for(nominal)

    def _chain_for(self, theta: np.ndarray) -> Chain:
        nominal = np.append(np.where(np.abs(theta) < INFINITE, theta, self._nominal), self._typical)
        sizes = sample_sizes(replace(self.program, integer=self.source.integer), nominal)
        program = replace(self.program, sizes=np.pad(sizes, (0, self.program.shape[0])))
        return Chain(program, nominal, solver=None if program.is_curved else "highs")

    def solve(
        self,
        theta: np.ndarray,
        check: Checker,
        rounding: Callable[[int], Rounding | None],
        whole_cost: Callable[[int, np.ndarray], float],
    ) -> Solution:
        """`whole_cost` is that of a sample's point with the constant that the program lacks. Gaps are shares of it."""
        (m, n), count = self.program.shape, len(theta)
        solution = Solution(
            status=np.zeros(count, np.int64),
            x=np.zeros((count, n)),
            duals=np.zeros((count, m)),
            stiffness=np.zeros((count, n + m)),
            outputs=np.zeros((count, len(self.start) + 1)),
            jacobian=None,
            messages={},
        )
        rescaled: dict[int, Solver] = {}
        for b in range(count):
            given = theta[b], functools.partial(_one, check, b), rounding(b), functools.partial(whole_cost, b)
            is_unusual = ((theta[b] != 0) & (np.abs(theta[b]) < _UNUSUAL * np.abs(self._nominal))).any()
            search = _Search(self, self._chain_for(theta[b]) if is_unusual else self.chain, *given)
            solution.status[b] = search.run()
            if search.is_in_doubt and not is_unusual:
                again = _Search(self, self._chain_for(theta[b]), *given)
                if (status := again.run()) < solution.status[b] and (again.best or not search.best):
                    search, solution.status[b] = again, status
            if search.best is not None and solution.status[b] <= FEASIBLE:
                found, switches = search.best
                solution.x[b], solution.duals[b], solution.stiffness[b] = found.x[0], found.duals[0], found.stiffness[0]
                solution.outputs[b] = np.append(switches, max(search.cost - search.lowest(), 0.0))
                if found.rescaled or search.chain is not self.chain:
                    rescaled[b] = found.rescaled.get(0, search.chain.first)
        return solution._replace(rescaled=rescaled)

    def pull_back_to_parameters(
        self, theta: np.ndarray, solution: Solution, cotangent: np.ndarray, is_objective: bool = False
    ) -> np.ndarray:
        inputs = np.hstack([theta, solution.outputs[:, :-1]])
        return self.chain.pull_back_to_parameters(inputs, solution, cotangent, is_objective)[:, : theta.shape[1]]


def _one(check: Checker, sample: int, _: object, x: np.ndarray) -> np.ndarray:
    return check([sample], x)


class _Search:
    """One sample's. It dives until it has a point, and then takes the lowest bounds first.

    Costs are counted from that of the first node's point, so that an offset takes none of their digits.
    """

    def __init__(
        self,
        owner: Branching,
        chain: Chain,
        theta: np.ndarray,
        check: Checker,
        rounding: Rounding | None,
        whole_cost: Callable[[np.ndarray], float],
    ) -> None:
        self.chain, self._whole_cost, self._gap = chain, whole_cost, 0.0
        self._origin: np.ndarray | None = None
        self._owner, self._theta, self._check, table = owner, theta, check, owner.table
        self._rounding = rounding and Rounding(*(np.pad(part, (0, len(owner.start))) for part in rounding))
        self._instance, data, n = owner.source.at(theta), table.at(theta), owner.program.shape[1]
        self._matrix = sparse.csr_array((data[: len(table.column)], table.column, table.start), (table.num_rows, n))
        self._sides, self._is_equal = data[len(table.column) :], table.sense == EQUAL
        self._magnitudes, self._units = abs(self._matrix), chain.first.task.scaling.units[:n].copy()
        self._units[: len(owner.floors)] = np.minimum(self._units[: len(owner.floors)], owner.floors)
        rows, columns, entries = self._instance[:3]
        self._always = sparse.csr_array((entries, (rows, columns)), self._instance.shape)
        first, second, values = self._instance.hessian or NO_HESSIAN
        self._hessian = sparse.csr_array((values, (first, second)), (n, n))
        self._is_empty = self._magnitudes @ self._units == 0
        self._is_false = self._is_empty & np.where(self._is_equal, self._sides != 0, self._sides < 0)
        self._open: list[tuple[float, int, _Node]] = []
        self._serial, self._count = itertools.count(), 0
        self.best: tuple[Solution, np.ndarray] | None = None
        self.cost = self._unexplored = np.inf  # The second is the least bound of the nodes that were given up.
        self._slack, self._is_unbounded = 0.0, False

    def run(self) -> int:
        limits, rules = self._owner.limits, self._owner.source.rules
        deadline, most = clock.now() + (limits.seconds or math.inf), limits.nodes or math.inf
        if limits.nodes is None and limits.seconds is None:
            most = _DEFAULT_SECONDS / (_SECONDS_A_NODE + self.chain.first.seconds)
        self._push(self._enforce(_Node(-np.inf, self._owner.start, ()), [rules.root] if rules else []))
        while self._open and not self._is_unbounded and not self._is_content(self._open[0][0]):
            is_diving = self.best is None
            if self._count >= most * (_LONGER_FOR_A_POINT if is_diving else 1) or clock.now() > deadline:
                break
            wave = [heapq.heappop(self._open)[2] for _ in range(min(2 if is_diving else _WAVE, len(self._open)))]
            self._explore([node for node in wave if node.bound < self.cost - self._slack][::-1])
        if self._is_unbounded:
            return UNBOUNDED
        if self.best is None:
            return INFEASIBLE if not self._open and self._unexplored == np.inf else UNKNOWN
        return OPTIMAL if self.lowest() >= self.cost - self._slack else FEASIBLE

    @property
    def is_in_doubt(self) -> bool:
        """Whether it has ended before its limits, with a node that no solver could settle."""
        return self._unexplored < self.cost - self._slack and (not self._open or self._is_content(self._open[0][0]))

    def lowest(self) -> float:
        """A lower bound on the cost, once there is a point."""
        return min(self._unexplored, self._open[0][0] if self._open else np.inf)

    def _is_content(self, bound: float) -> bool:
        return self.best is not None and bound >= self.cost - max(self._slack, self._gap)

    def _push(self, node: _Node | None) -> None:
        if node is not None:
            heapq.heappush(self._open, (0.0 if self.best is None else node.bound, -next(self._serial), node))

    def _explore(self, nodes: list[_Node]) -> None:
        if not nodes:
            return
        self._count += len(nodes)
        solver, inputs = self.chain.first, np.array([np.append(self._theta, node.switches) for node in nodes])
        found = solver.solve(inputs)
        points = found.x * solver.task.scaling.units[: found.x.shape[1]]
        is_trusted = ~solver.task.is_far(found.x) & ((found.status > FEASIBLE) | self._obey(inputs, points))
        statuses = np.where(is_trusted, found.status, UNKNOWN)
        if not solver.gives_verdicts and len(failed := np.flatnonzero(statuses == UNKNOWN)):
            shares = np.full(len(failed), self._rounding.shares.max() if self._rounding else 0.0)
            statuses[failed[self.chain.refutes(inputs[failed], shares)]] = _REFUTED
        for node, own, status, x in zip(nodes, inputs, statuses, points, strict=True):
            if status == _REFUTED:
                continue
            if status != OPTIMAL:
                status, x = self._solve_with_care(own)
            if status == OPTIMAL:
                self._settle(node._replace(bound=max(node.bound, self._value(x)[0])), x)
            elif status == FEASIBLE:
                self._settle(node, x)
            elif status == UNBOUNDED:
                self._follow_ray(node, own)
            elif status != INFEASIBLE:
                self._unexplored = min(self._unexplored, node.bound)

    def _solve_with_care(self, inputs: np.ndarray) -> tuple[int, np.ndarray]:
        """The first solver has found no point. Most often there is none, which the simplex method soon confirms."""
        instance = self.chain.first.task.instance(inputs)
        if self._rounding is None and self._has_point(instance) == INFEASIBLE:
            return INFEASIBLE, np.zeros(len(instance.cost))
        found = self.chain.solve(inputs[None], lambda _, x: self._obey(inputs[None], x), rounding=self._room)
        return found.status[0], found.x[0]

    def _obey(self, inputs: np.ndarray, x: np.ndarray) -> np.ndarray:
        """`[B]`: whether points obey their nodes. A solver that takes an absent row for a far one may end on it."""
        lower, upper, n = self._instance.lower, self._instance.upper, x.shape[1]
        sizes, whole = np.maximum(np.abs(x), self._units), x[:, self._owner.whole]
        share = _OBEYS + (2 * self._rounding.shares.max() if self._rounding else 0.0)
        levels = np.hstack([x, (self._always @ x.T).T])
        room = share * np.hstack(
            [sizes, (abs(self._always) @ sizes.T).T + np.abs(np.clip(levels[:, n:], lower[n:], upper[n:]))]
        )
        off = (self._matrix @ x.T).T - self._sides
        chosen = np.hstack([np.where(self._is_equal, np.abs(off), off), whole, -whole]) - inputs[:, len(self._theta) :]
        terms = np.hstack([(self._magnitudes @ sizes.T).T + np.abs(self._sides), np.tile(np.abs(whole) + 1, 2)])
        is_inside = ((levels >= lower - room) & (levels <= upper + room)).all(axis=1)
        return is_inside & (chosen <= share * terms).all(axis=1) & (np.abs(x).max(axis=1) < _ABSENT**0.5)

    def _room(self, sample: int) -> Rounding | None:
        return self._rounding

    def _has_point(self, instance: Instance) -> int:
        return self._owner.highs.solve(instance._replace(cost=0 * instance.cost, hessian=None)).status

    def _follow_ray(self, node: _Node, inputs: np.ndarray) -> None:
        """Any rule may cut the ray. With none left, a ray of the relaxation is one of the whole points too."""
        if node.undecided:
            for child in self._alternatives(node, node.undecided[0], list(node.undecided[0].children)):
                self._push(child)
            return
        status = self._has_point(self._owner.program.at(inputs)._replace(integer=self._instance.integer))
        self._is_unbounded |= status == OPTIMAL
        if status not in (OPTIMAL, INFEASIBLE):
            self._unexplored = -np.inf

    def _value(self, x: np.ndarray) -> tuple[float, float]:
        """The cost, and the size of its terms."""
        if self._origin is None:
            self._origin, self._slopes = x, self._instance.cost + self._hessian @ x
        move = x - self._origin
        linear, square = self._slopes * move, 0.5 * move @ (self._hessian @ move)
        digits = _LAST_DIGITS * np.abs(self._slopes) @ np.maximum(np.abs(x), self._units)
        return linear.sum() + square, np.abs(linear).sum() + square + digits

    def _settle(self, node: _Node, x: np.ndarray) -> None:
        """Branch on what `x` breaks most. If that is next to nothing, first try it with all choices made."""
        if node.bound >= self.cost - self._slack:
            return
        off = self._matrix @ x - self._sides
        terms = self._magnitudes @ np.maximum(np.abs(x), self._units) + np.abs(self._sides) + self._is_empty
        shares = np.where(self._is_false, np.inf, np.maximum(np.where(self._is_equal, np.abs(off), off), 0.0) / terms)
        breaches, whole = np.where(node.switches[: len(shares)] == 0, 0.0, shares).tolist(), x[self._owner.whole]
        broken, fractions = [_breach(rule, breaches) for rule in node.undecided], np.abs(whole - np.rint(whole))
        worst, farthest = max(broken, default=0.0), fractions.max(initial=0.0)
        if worst <= _HOLDS and farthest <= _WHOLE:
            steps = np.abs(self._instance.cost + self._hessian @ x) + self._hessian.diagonal() * self._units
            if (
                self._finish(node, np.rint(whole), breaches)
                <= node.bound + _NODE_ERROR * steps @ self._units + self._slack
            ):
                return
        if worst > _HOLDS or (worst and farthest <= _WHOLE):
            rule = node.undecided[broken.index(worst)]
            scores = [_breach(child, breaches) for child in rule.children]
            ranked = [rule.children[k] for k in np.argsort(scores, kind="stable") if scores[k] > 0]
            children = list(self._alternatives(node, rule, ranked))
        else:
            children = self._halves(node, whole, fractions)
        for child in reversed(children):
            self._push(child)

    def _halves(self, node: _Node, whole: np.ndarray, fractions: np.ndarray) -> list[_Node | None]:
        """The nearer side first."""
        first = self._owner.table.num_rows
        tops, floors = node.switches[first:].reshape(2, -1) * [[1], [-1]]
        if not (fractions * (floors < tops)).any():
            self._unexplored = min(self._unexplored, node.bound)
            return []
        k = (fractions * (floors < tops)).argmax()
        below, down, up = (
            np.clip(np.floor(whole[k]), floors[k], tops[k] - 1),
            node.switches.copy(),
            node.switches.copy(),
        )
        down[first + k], up[first + len(whole) + k] = below, -below - 1
        return [node._replace(switches=own) for own in ((down, up) if whole[k] - below <= 0.5 else (up, down))]

    def _alternatives(self, node: _Node, rule: Node, candidates: list[Node]) -> Iterator[_Node | None]:
        """One of the rule's `candidates` must hold. In each alternative, one is the first that does."""
        rest, others = node._replace(undecided=tuple(own for own in node.undecided if own is not rule)), rule.children
        for child in candidates:
            others = [other for other in others if other is not child]
            yield self._enforce(rest, [child, Node((), rule.need - 1, others)])

    def _enforce(self, node: _Node, rules: list[Node]) -> _Node | None:
        """None if the rules plainly cannot hold."""
        joined = conjunction(rules)
        rows = np.array(joined.rows, np.int64)
        if self._is_false[rows].any() or any(rule.need > len(rule.children) for rule in joined.children):
            return None
        switches = node.switches.copy()
        switches[rows[~self._is_empty[rows]]] = 0.0
        return _Node(node.bound, switches, (*node.undecided, *joined.children))

    def _finish(self, node: _Node, whole: np.ndarray, breaches: list[float]) -> float:
        """Solve the node with the nearest choices made, and return the cost."""
        chosen = self._enforce(node, [Node(list(_nearest_rows(rule, breaches))) for rule in node.undecided])
        if chosen is None:
            return np.inf
        chosen.switches[len(breaches) :] = np.append(whole, -whole)
        found = self.chain.solve(np.append(self._theta, chosen.switches)[None], self._check, rounding=self._room)
        if found.status[0] > FEASIBLE:
            return np.inf
        cost, terms = self._value(found.x[0])
        if cost < self.cost:
            if self.best is None:
                self._open = sorted((own.bound, serial, own) for _, serial, own in self._open)
            self.best, self.cost, self._slack = (found, chosen.switches), cost, _PROOF_GAP * terms
            if gap := self._owner.limits.gap:
                self._gap = gap * abs(self._whole_cost(found.x[0]))
        return cost


def _breach(rule: Node, breaches: list[float]) -> float:
    worst = max([breaches[row] for row in rule.rows], default=0.0)
    if rule.need > len(rule.children):
        return math.inf
    return (
        max(worst, sorted([_breach(child, breaches) for child in rule.children])[rule.need - 1]) if rule.need else worst
    )


def _nearest_rows(rule: Node, breaches: list[float]) -> Iterator[int]:
    yield from rule.rows
    for child in sorted(rule.children, key=lambda child: _breach(child, breaches))[: rule.need]:
        yield from _nearest_rows(child, breaches)
