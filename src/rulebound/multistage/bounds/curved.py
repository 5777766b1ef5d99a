"""A convex stage with cuts, solved by the back end that rollouts use. A few rows take the cuts as parameters."""

from typing import NamedTuple

import numpy as np

from rulebound.modeling.declarations import Domain
from rulebound.modeling.terms import weighted_sum
from rulebound.multistage.backends.choice import choose_backend
from rulebound.multistage.backends.window import Backend, Inputs, Window
from rulebound.multistage.bounds.forms import Draft
from rulebound.multistage.model.form import StageForm
from rulebound.programs.recourse import DEPTH, Answers, Functions, Tasks
from rulebound.programs.status import FEASIBLE, OPTIMAL, UNBOUNDED, UNKNOWN

_MARGIN = 2e-8  # An interior point's cost is above the optimum, by less than this share of its size.
_VIOLATED = 1e-8  # In θ's unit. A cut that is broken by less is within an interior point's accuracy.
_FAR = 2.0**14  # Units of a state. An optimum beyond that, with no bound to hold it, is taken for none.
_ROUNDS = 8  # A solve that then still violates a cut is a relaxation, and so as valid as any.


class _Shape(NamedTuple):
    """What a back end is built for."""

    slots: int  # Rows that each take one cut as parameters.
    money: float  # The unit of θ.
    radius: float
    box: tuple[tuple[float, float], ...] | None  # Where the incoming state is free, if it is.


class CurvedSolver:
    """Has the interface of a `LinearModel` and of its solver, but takes no rewards. `units` are `[n + 1]`."""

    def __init__(
        self,
        form: StageForm,
        typical: np.ndarray,
        state: np.ndarray,
        weight: float,
        units: np.ndarray,
        library: str | None,
    ) -> None:
        self._form, self._typical, self._state = form, typical[len(typical) // 2], state
        self._weight, self._units, self._library = weight, units, library
        self._backends: dict[_Shape, tuple[Backend, np.ndarray]] = {}

    def solver(self, library: str | None) -> "CurvedSolver":
        return self

    def settle(self, functions: Functions, tasks: Tasks) -> None:
        """Nothing to do: these solves keep no warm starts, so no answer depends on an earlier one."""

    def solve(self, functions: Functions, tasks: Tasks) -> Answers:
        answers = Answers.zeros(*tasks.lower.shape)
        for function in np.unique(tasks.function):
            places = np.flatnonzero(tasks.function == function)
            cuts = self._cuts(functions, function, tasks.radius)
            if self._weight and not cuts[:, -1].any():
                answers.status[places] = UNBOUNDED
            else:
                answers.put(places, self._solve_with_cuts(cuts, tasks.take(places)))
        return answers

    def _cuts(self, functions: Functions, function: int, radius: float) -> np.ndarray:
        """`[N, n + 2]`, with the floor as the first, over states in their units."""
        n, floor = len(self._state), functions.floors[function]
        cuts = functions.table[function, :, : functions.sizes[function]].T * np.append(self._units[:n], [1, 1])
        floor = floor if np.isfinite(floor) else -DEPTH * radius * self._units[n]
        cuts = np.vstack([np.append(np.zeros(n), [floor, 1]), cuts]) if np.isfinite(floor) else cuts
        return cuts if self._weight else cuts[cuts[:, -1] == 0]

    def _solve_with_cuts(self, cuts: np.ndarray, tasks: Tasks) -> Answers:
        (count, n), priced = tasks.lower.shape, cuts[:, -1] > 0
        steepness = np.abs(cuts[priced, :n]).max(1, initial=0.0)
        money = self._units[n]
        if steepness.any():  # Rounded to a power of 16, since each unit needs a back end of its own.
            money = 16 ** np.round(np.log2(np.median(steepness[steepness > 0])) / 4)
        free = (tasks.lower != tasks.upper).any()
        box = tuple(zip(tasks.lower[0], tasks.upper[0], strict=True)) if free else None
        shape = _Shape(slots=1 if len(cuts) <= 1 else max(12, 3 * (n + 1)), money=money, radius=tasks.radius, box=box)
        backend, links = self._backend(shape)
        cuts = np.column_stack([cuts[:, : n + 1] / np.where(priced, money, 1.0)[:, None], priced])
        incoming = np.tile(self._state, (count, 1)) if free else tasks.lower

        def heights(states: np.ndarray) -> np.ndarray:
            return states / self._units[:n] @ cuts[:, :n].T + cuts[:, n]

        # θ counts from its value at the incoming state, so that tolerances apply to what decisions can change.
        at_start = heights(incoming)
        base = at_start[:, priced].max(1) if self._weight else np.zeros(count)
        chosen = np.argsort(base[:, None] * priced - at_start)[:, : shape.slots]
        answers, pending = Answers.zeros(count, n), np.arange(count)
        for _ in range(_ROUNDS):
            slots = np.tile(np.append(np.zeros(n), [-1.0, 0.0]), (len(pending), shape.slots, 1))
            slots[:, : chosen.shape[1]] = cuts[chosen]
            slots[:, :, n] -= base[pending, None] * slots[:, :, n + 1]
            slots /= np.maximum(np.abs(slots[:, :, :n]).max(2, initial=0.0, keepdims=True), 1.0)
            parameters = np.hstack([tasks.parameters[pending], slots.reshape(len(pending), -1)])
            solved = backend.solve(Inputs(incoming[pending], incoming[pending, None], parameters[:, None]), None, False)
            outgoing, cost = solved.states[:, 0], solved.cost[:, 0]
            value = cost + self._weight * money * base[pending] - _MARGIN * (np.abs(cost) + money * steepness.any())
            status = np.where(solved.status == FEASIBLE, UNKNOWN, solved.status)  # Only an optimum gives a cut.
            if box is not None:  # A least cost that is reached only far out may be a slow fall that never ends.
                chosen_states = solved.values(0, self._copies(backend))
                status[((np.abs(chosen_states) > _FAR * self._units[:n]) & np.isinf(box).any(1)).any(1)] = UNBOUNDED
            answers.put(pending, Answers(status, value, solved.duals(0, links), incoming[pending], outgoing))

            excess = heights(outgoing)
            loaded = np.where(priced[chosen], np.take_along_axis(excess, chosen, 1), -np.inf)
            if self._weight:
                excess -= np.nan_to_num(loaded.max(1, keepdims=True), neginf=0.0) * priced
            again = (solved.status == OPTIMAL) & (excess.max(1, initial=0.0) > _VIOLATED)
            if len(cuts) <= shape.slots or not again.any():
                break
            pending, chosen = pending[again], _renewed(chosen[again], excess[again])
        return answers

    def _copies(self, backend: Backend) -> np.ndarray:
        """The columns that were the stage's own incoming state."""
        return np.array([backend.window.forms[0].position[s] for s in self._form.columns[: len(self._state)]], int)

    def _backend(self, shape: _Shape) -> tuple[Backend, np.ndarray]:
        """The back end, and the rows whose duals are the slopes in the incoming state."""
        if shape not in self._backends:
            draft, n = Draft(self._form), len(self._state)
            copies = draft.detach()
            stand_ins = [draft.like(copy) for copy in copies] if shape.box else copies
            links = [draft.require(copy - given, "==") for copy, given in zip(stand_ins, draft.incoming, strict=True)]
            for copy, limits in zip(copies, shape.box or (), strict=False):
                draft.limit(copy, *limits)
            for i, state in enumerate(draft.outgoing):
                limits = self._form.lower[n + i], self._form.upper[n + i]
                far = shape.radius * self._units[i]
                draft.limit(state, *np.where(np.isinf(limits), (-far, far), limits))
            height = draft.column("future", Domain() if self._weight else Domain(0.0, 0.0), 1.0)
            for _ in range(shape.slots):
                parts = [draft.parameter() * state for state in draft.outgoing]
                row = weighted_sum(1 / self._units[:n], parts) + draft.parameter() - draft.parameter() * height
                draft.require(row, "<=")
            draft.cost += height * (self._weight * shape.money)
            forms = (draft.finish(),)
            typical = np.append(self._typical, np.tile(np.append(np.ones(n), [-1.0, 1.0]), shape.slots))
            nominal = Inputs(self._state[None], self._state[None, None], typical[None, None])
            window = Window(
                forms, discount=1.0, penalty=np.zeros(n), penalty_l2=np.zeros(n), nominal=nominal, solver_options={}
            )
            self._backends[shape] = choose_backend(forms, self._library, l2=False)(window), np.array(links, int)
        return self._backends[shape]


def _renewed(chosen: np.ndarray, excess: np.ndarray) -> np.ndarray:
    """Keep the half of the `chosen` cuts that are nearest to binding, and fill up with the most violated others."""
    slots = chosen.shape[1]
    nearest = np.argsort(-np.take_along_axis(excess, chosen, 1))[:, : slots // 2]
    np.put_along_axis(excess, np.take_along_axis(chosen, nearest, 1), np.inf, 1)
    return np.argpartition(-excess, slots, axis=1)[:, :slots]
