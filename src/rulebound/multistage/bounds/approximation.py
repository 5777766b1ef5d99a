"""A problem's graph, with cuts for every fork and the solvers that use them."""

import copy
from collections.abc import Iterable, Mapping

import numpy as np

from rulebound.errors import ModelError
from rulebound.modeling.terms import Term
from rulebound.modeling.text import format_term, shorten
from rulebound.multistage.bounds.convexity import doubtful_part
from rulebound.multistage.bounds.fingerprint import fingerprint
from rulebound.multistage.bounds.forms import Bits, Box
from rulebound.multistage.bounds.linear import Rules, shared_units
from rulebound.multistage.bounds.pool import Pool
from rulebound.multistage.bounds.stages import FIRST_RADIUS, Models, Setting, StageSolver
from rulebound.multistage.model.form import StageForm
from rulebound.multistage.model.graph import Layer
from rulebound.multistage.problem import Problem
from rulebound.programs.recourse import Answers, Functions, Tasks
from rulebound.programs.status import INFEASIBLE, OPTIMAL

MAX_PRICE_RATIO = 1e12
_SLACK = 1e4  # Bounds so many units apart say nothing of where a state will be.
_INSIDE = 1e-4  # Of a state's unit: how far it is kept from a bound at which a slope may be infinite.
_TYPICAL = 64  # Outcomes of a form, from which its units are found.


class Approximation:
    """Cuts below the expected cost from each fork on. States here are the problem's, followed by any bits.

    Attributes:
        pools: for each layer, the cuts in its incoming state.
        data: for each layer, its nodes' parameters `[K, p]`: their outcomes, and what the stage's rules add.
        solvers, distances: for each layer, what solves its stage, and what finds how far that is from feasible.
    """

    def __init__(self, problem: Problem) -> None:
        if callable(problem.initial_state):
            raise ModelError("a bound needs one initial state, but the problem samples it; give a fixed initial_state")
        graph = problem.graph()
        self.problem, self.fingerprint = problem, fingerprint(problem, graph)
        self.graph = graph._replace(layers=list(map(_in_order, graph.layers)))
        layers, forms = self.graph.layers, problem.forms[: len(self.graph.layers)]
        self.boxes = [Box.around(problem.initial_state) | Box.after(forms[0]), *map(Box.after, forms[:-1])]
        if self.graph.cycle is not None:
            self.boxes[self.graph.cycle] |= Box.after(forms[-1])
        groups: dict[StageForm, list[int]] = {}
        for t, form in enumerate(forms):
            groups.setdefault(form, []).append(t)

        _check_prices(groups)
        self.rules: dict[StageForm, Rules] = {}
        plain, typical = {}, {}
        for form, members in groups.items():
            outcomes = np.unique(np.concatenate([layers[t].outcomes for t in members]), axis=0)
            box = Box.union([self.boxes[t] for t in members])
            if not form.is_linear and (part := doubtful_part(form, outcomes, box)):
                raise ModelError(
                    f"a bound needs stages that are convex in their states and decisions together, but in stage "
                    f"{members[0]} {part} is not known to be. Bound a convex relaxation of the problem instead."
                )
            if form.rules:
                self.rules[form] = Rules(form, box)
            plain[form] = self.rules[form].form if form.rules else form
            typical[form] = self.parameters(members[0], outcomes[:: 1 + len(outcomes) // _TYPICAL])
        self.data = [self.parameters(t, layer.outcomes) for t, layer in enumerate(layers)]

        self.bits = Bits(Box.union(list(map(Box.after, groups))))
        units = shared_units({plain[form]: typical[form] for form in groups})
        self.setting = Setting(problem.initial_state, units, self.bits, problem.discount, problem.solver)
        shared = {form: Models(plain[form], typical[form], self.setting) for form in groups}
        self._models = [shared[form] for form in forms]
        self.size = problem.state_size + self.bits.count
        self.units, self.money = np.append(units[:-1], np.ones(self.bits.count)), units[-1]
        self.pools = [Pool(layer.chances.shape[0], self.size) for layer in layers]
        self._end, self.radius = Pool(1, self.size, 0.0), FIRST_RADIUS
        self._make_solvers()

    def parameters(self, layer: int, outcomes: np.ndarray) -> np.ndarray:
        form = self.problem.forms[layer]
        return self.rules[form].complete(outcomes) if form.rules else outcomes

    def future(self, layer: int) -> Functions:
        """The cuts in the outgoing state of `layer`."""
        after = self.graph.after(layer)
        return (self._end if after is None else self.pools[after]).functions

    def extent(self, layer: int) -> tuple[np.ndarray, np.ndarray]:
        """Finite limits `[n]` on the incoming state: its bounds, or else some way from where most cuts were made."""
        n, (lower, upper, _) = self.problem.state_size, self.boxes[layer]
        is_slack = ~(upper - lower < _SLACK * self.units[:n])
        if not is_slack.any():
            return lower, upper
        seen = np.vstack([self.pools[layer].listed()[1][:, :n], self.problem.initial_state])
        middle, reach = np.clip(np.median(seen, 0), lower, upper), 2 * self.units[:n]
        reach = np.where(is_slack, reach, np.inf)
        return np.maximum(lower, middle - reach), np.minimum(upper, middle + reach)

    def inside(self, layer: int, states: np.ndarray) -> np.ndarray:
        """`states`, moved just off their bounds if the stage may have no finite slope there."""
        if not self._models[layer].has_poles:
            return states
        lower, upper, _ = self.boxes[layer]
        margin = _INSIDE * np.minimum(upper - lower, self.units)
        return np.clip(states, lower + margin, upper - margin)

    def tasks(self, layer: int, nodes: np.ndarray, states: np.ndarray, whole: bool) -> Tasks:
        return Tasks.at(self.data[layer][nodes], self.graph.layers[layer].leads_to[nodes], states, whole)

    def solve(self, layer: int, nodes: np.ndarray, states: np.ndarray, whole: bool = True) -> Answers:
        """The stage at each of `nodes` `[B]` from `states` `[B, size]`, with cuts for the rest."""
        return self.solvers[layer].solve(self.future(layer), self.tasks(layer, nodes, states, whole), self.radius)

    def decide(self, layer: int, tasks: Tasks) -> Answers:
        """As the cuts' policy does: ties fall one way whatever was solved before. The cuts must stay as they are."""
        solver, future = self.solvers[layer], self.future(layer)
        if layer not in self._settled:
            points = self.pools[layer].listed()[1]
            typical = points[-1:] if len(points) else self.bits.spelled(self.problem.initial_state[None])
            solver.given.settle(future, self.tasks(layer, np.array([len(self.data[layer]) // 2]), typical, False))
            self._settled.add(layer)
        return solver.solve(future, tasks, self.radius)

    def find_floors(self) -> None:
        """Bound each fork's cost by letting every stage choose the incoming state that suits it best."""
        last = len(self.pools) - 1
        if (cycle := self.graph.cycle) is not None:
            cheapest = [
                self._least_costs(t, Pool(len(self.future(t).sizes), self.size, 0.0).functions)
                for t in range(cycle, last + 1)
            ]
            if (least := np.concatenate(cheapest).min()) == -np.inf:
                raise ModelError(
                    "on a cycle a bound needs each stage's cost to have a lower limit over all incoming states, and "
                    "one has none. Declare the states with bounds that they never need to pass."
                )
            self.pools[cycle].functions.floors[:] = least / (1 - self.problem.discount) if least < np.inf else 0.0
        for t in range(last, -1, -1):
            means = self.graph.layers[t].chances @ self._least_costs(t, self.future(t))
            self.pools[t].functions.floors[:] = np.nan_to_num(means, nan=-np.inf, posinf=0.0, neginf=-np.inf)

    def _least_costs(self, layer: int, future: Functions) -> np.ndarray:
        """`[K]`: each node's least cost at any incoming state, which is infinite if none is feasible."""
        solver, leads_to = self.solvers[layer], self.graph.layers[layer].leads_to
        if np.isinf(future.floors).all():
            return np.full(len(leads_to), -np.inf)
        answers = solver.given.solve(future, Tasks.within(self.data[layer], leads_to, *solver.box[:2]))
        return np.select([answers.status == OPTIMAL, answers.status == INFEASIBLE], [answers.value, np.inf], -np.inf)

    def warm_up(self) -> None:
        """Compile or load the kernels, so that no clock counts that."""
        states, first = self.bits.spelled(self.problem.initial_state[None]), np.zeros(1, np.int64)
        self.solve(0, first, states, False)
        Pool(1, self.size).add(first, states, np.ones((1, self.size + 2)), np.zeros(1))

    def arrays(self) -> dict[str, np.ndarray]:
        """All that has been learned."""
        listed = [pool.listed() for pool in self.pools]
        forks, states, cuts = map(np.concatenate, zip(*listed, strict=True))
        return {
            "fingerprint": np.frombuffer(self.fingerprint, np.uint8).copy(),
            "floors": np.concatenate([pool.functions.floors for pool in self.pools]),
            "counts": np.array([len(part[0]) for part in listed]),
            "forks": forks,
            "states": states,
            "cuts": cuts,
            "radius": np.array(self.radius),
        }

    def load(self, arrays: Mapping[str, np.ndarray], source: object) -> None:
        """Take `arrays` in place of the present cuts."""
        if arrays["fingerprint"].tobytes() != self.fingerprint:
            raise ModelError(f"the cuts of {source} are those of a problem with other stages, outcomes or discount")
        sizes, ends = [len(pool.functions.sizes) for pool in self.pools], arrays["counts"].cumsum()[:-1]
        parts = [np.split(arrays[name], ends) for name in ("forks", "states", "cuts")]
        floors = np.split(arrays["floors"], np.cumsum(sizes)[:-1])
        self.pools = [Pool.of(*fields) for fields in zip(floors, *parts, strict=True)]
        self.radius = float(arrays["radius"])
        self._make_solvers()

    def copy(self) -> "Approximation":
        """One with cuts and solvers of its own."""
        other = object.__new__(Approximation)
        vars(other).update(vars(self), pools=copy.deepcopy(self.pools))
        other._make_solvers()
        return other

    def _make_solvers(self) -> None:
        self._settled: set[int] = set()  # The layers whose solvers `decide` has settled.
        pairs = list(zip(self._models, self.boxes, strict=True))
        self.solvers = [StageSolver(*pair) for pair in pairs]
        self.distances = [StageSolver(*pair, distance=True) for pair in pairs]


def _check_prices(forms: Iterable[StageForm]) -> None:
    """A cut adds up the prices of all later stages in one number, in which the least must not be lost."""
    parts = [
        (atom, abs(price) * form.atom_sizes.get(atom, 0.0))
        for form in forms
        for atom, price in form.cost.coefficients.items()
    ]
    parts = sorted((part for part in parts if part[0].degree and part[1]), key=lambda part: part[1])
    if parts and parts[-1][1] > MAX_PRICE_RATIO * parts[0][1]:
        least, most = (shorten(format_term(Term({atom: 1.0}))) for atom, _ in (parts[0], parts[-1]))
        raise ModelError(
            f"a bound cannot be proved in floating point with prices over {MAX_PRICE_RATIO:.0e} times apart, and at "
            f"their usual sizes {most} costs {parts[-1][1] / parts[0][1]:.0e} times as much as {least}. Lower the "
            "steep price, whose bound then holds for this problem too, or drop the small one."
        )


def _in_order(layer: Layer) -> Layer:
    """With each fork's branches from the least outcome to the largest, so that one's basis nearly suits the next."""
    chances = layer.chances.copy()
    order = np.lexsort((layer.outcomes.sum(1)[chances.indices], chances.tocoo().row))
    chances.indices, chances.data, chances.has_sorted_indices = chances.indices[order], chances.data[order], False
    return layer._replace(chances=chances)
