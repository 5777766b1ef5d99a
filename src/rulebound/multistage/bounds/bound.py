"""`Bound`: a lower bound on a problem's expected cost, and what its cuts say about states and policies."""

import io
import zipfile
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from rulebound._runtime.arguments import check_count
from rulebound._runtime.files import PathLike, write_file
from rulebound.errors import ModelError, SolverError
from rulebound.modeling.labels import labels_in
from rulebound.multistage.bounds.approximation import Approximation
from rulebound.multistage.bounds.fingerprint import fingerprint
from rulebound.multistage.bounds.gap import SOLVES_AT_ONCE, drawn_steps, luck, tail
from rulebound.multistage.bounds.policy import CutPolicy
from rulebound.multistage.model.arguments import as_vector, check_labels, describe, finite_numbers
from rulebound.multistage.model.risk import MEAN, CVaR
from rulebound.multistage.problem import Problem
from rulebound.programs.status import INFEASIBLE, OPTIMAL, UNKNOWN

_KIND, _VERSION = "rulebound lower bound", 1
_PAST_KINK, _DIFFERENCE = 1e-6, 1e-4  # In a state's units: enough to pass a kink, and for a difference of costs.


class Bound:
    """What `lower_bound` returns.

    Attributes:
        value: no policy has a lower expected cost.
        seconds, values, paths: after each iteration, the time, the bound and the number of paths so far.
        stopped: "converged", "stalled" (cuts can do no better), "max_seconds", "max_iterations" or "interrupt".
    """

    __module__ = "rulebound.multistage"

    def __init__(self, model: Approximation) -> None:
        self._model, self.value, self.stopped = model, -np.inf, ""
        self.seconds: list[float] = []
        self.values: list[float] = []
        self.paths: list[int] = []

    @property
    def problem(self) -> Problem:
        return self._model.problem

    @property
    def cuts(self) -> int:
        """How many are kept, over all stages."""
        return sum(int(pool.functions.sizes.sum()) for pool in self._model.pools)

    def cost_to_go(self, stage: int, states: Any, *, node: int | None = None) -> np.ndarray:
        """`[B]`: a lower bound on the expected cost from `stage` on, in that stage's money, before its outcome.

        It solves that stage from each of `states` `[B, n]`, with cuts for the rest, and is infinite where that is
        infeasible. With Markov outcomes, `node` is that of the stage before; by default it is not known.
        """
        return self._expected(stage, self._states(states), node)[0]

    def marginal_values(self, stage: int, states: Any, *, node: int | None = None) -> np.ndarray:
        """`[B, n]`: how much `cost_to_go` falls for each unit added to each state. For a reservoir, its water value.

        Where no more of a state is feasible it is the value of the last unit, and where the state is infeasible, NaN.
        """
        numbers, model = self._states(states), self._model
        costs, slopes = self._expected(stage, numbers, node)
        if stage == self._last_stage:
            return np.zeros_like(numbers)
        place = self.problem.position(stage)
        box, is_discrete = model.boxes[place], model.solvers[place].is_discrete
        for i, unit in enumerate(model.units[: numbers.shape[1]]):
            moved = numbers.copy()
            if not is_discrete:
                moved[:, i] += _PAST_KINK * unit
                beyond = self._expected(stage, moved, node)
                slopes[:, i] = np.where(np.isfinite(beyond[0]), beyond[1][:, i], slopes[:, i])
                continue
            # With integers, duals are no slopes. A forward difference stands in, or else a backward one.
            step = 1.0 if box.whole[i] else _DIFFERENCE * unit
            slopes[:, i] = np.nan
            for change in (step, -step):
                moved[:, i] = numbers[:, i] + change
                left = np.isfinite(costs) & ~np.isfinite(slopes[:, i])
                left &= moved[:, i] <= box.upper[i] if change > 0 else moved[:, i] >= box.lower[i]
                slopes[left, i] = (self._expected(stage, moved[left], node)[0] - costs[left]) / change
        return np.where(np.isfinite(costs)[:, None], 0.0 - slopes, np.nan)

    def levels(self, stage: int, state: int, count: int) -> np.ndarray:
        """Up to `count` even values of one state before `stage`: between its bounds, or else around its cuts."""
        place = self.problem.position(check_count(stage, "stage", 0, self._last_stage - 1))
        (lower, upper), box = self._model.extent(place), self._model.boxes[place]
        levels = np.linspace(lower[state], upper[state], count)
        return np.unique(levels.round() if box.whole[state] else levels)

    def policy(self) -> CutPolicy:
        """The policy that takes each stage's best decision by the cuts, for `evaluate`, `rollout` and `Controller`."""
        return CutPolicy(self._model.copy())

    def check(self, problem: Problem, risk: CVaR = MEAN) -> None:
        """Raise unless this bounds the cost of `problem` under `risk`."""
        check_mean(risk)
        if problem is not self.problem and fingerprint(problem, problem.graph()) != self._model.fingerprint:
            raise ModelError("the bound is that of a problem with other stages, outcomes or discount")

    def gap(
        self, scenarios: np.ndarray, states: np.ndarray, costs: np.ndarray, probabilities: np.ndarray | None = None
    ) -> tuple[float, float]:
        """By what share of the bound a policy's expected cost is above it, and the standard error of that.

        The arrays are those of the policy's `Report`. With `probabilities` the scenarios are all that there are, so the
        error is zero. Both figures are NaN if a scenario was skipped.
        """
        weights = np.full(len(costs), 1 / len(costs)) if probabilities is None else probabilities
        scenarios, states, costs, weights = (field[weights > 0] for field in (scenarios, states, costs, weights))
        if np.isnan(costs).any():
            return np.nan, np.nan
        least = np.full(len(costs), self.value)
        if (states[:, 0] != self.problem.initial_state).any():
            starts, start = np.unique(states[:, 0], axis=0, return_inverse=True)
            least = self.cost_to_go(0, starts)[start.ravel()]
        steps, error = drawn_steps(self._model, scenarios), 0.0
        excess = costs + tail(self._model, steps, states) - least
        if probabilities is None:
            excess -= luck(self._model, steps, states)
            error = MEAN.stderr(excess)
        size = abs(weights @ least) or abs(weights @ costs) or 1.0
        return float(weights @ excess / size), float(error / size)

    def save(self, file: PathLike) -> None:
        """Write the cuts, as NumPy's `.npz`. `Bound.load` reads them, and `lower_bound(checkpoint=file)` goes on."""
        buffer = io.BytesIO()
        np.savez(buffer, **self._arrays())
        write_file(file, buffer.getvalue())

    @staticmethod
    def load(file: PathLike, problem: Problem) -> "Bound":
        """Read a bound of `problem`, whose initial state may have changed since."""
        with open(file, "rb") as stream:
            try:
                arrays = dict(np.load(stream, allow_pickle=False))
            except (ValueError, TypeError, EOFError, OSError, zipfile.BadZipFile, zlib.error) as error:
                raise ModelError(f"{file} is not a {_KIND}, or is damaged") from error
        return Bound(Approximation(problem))._restore(arrays, file)

    @property
    def _last_stage(self) -> float:
        """The one after the problem's last, from which nothing is left to pay."""
        return self.problem.period if self.problem.cycle is None else np.inf

    def _arrays(self) -> dict[str, Any]:
        history = {name: np.array(getattr(self, name)) for name in ("seconds", "values", "paths", "stopped")}
        header = {"kind": np.array(_KIND), "version": np.array(_VERSION), "initial": self.problem.initial_state}
        return header | history | self._model.arrays()

    def _restore(self, arrays: Mapping[str, np.ndarray], source: object) -> "Bound":
        if str(arrays.get("kind")) != _KIND:
            raise ModelError(f"{source} is not a {_KIND}")
        if arrays["version"] != _VERSION:
            raise ModelError(f"{source} has format {arrays['version']}, and this release reads {_VERSION}; upgrade")
        self._model.load(arrays, source)
        if np.array_equal(arrays["initial"], self.problem.initial_state):
            self.seconds, self.values, self.paths = (arrays[name].tolist() for name in ("seconds", "values", "paths"))
            self.value, self.stopped = max(self.values, default=-np.inf), str(arrays["stopped"])
        else:
            self.value = float(self.cost_to_go(0, self.problem.initial_state)[0])
        return self

    def _states(self, states: Any) -> np.ndarray:
        shapes, n = self.problem.state_shapes, self.problem.state_size
        if isinstance(states, Mapping) or (hasattr(states, "keys") and np.shape(states) == (n,)):
            return as_vector(states, shapes, "states")[None]
        check_labels(labels_in(states, 1), shapes, "states")
        numbers = finite_numbers(states, "a value in states")
        if numbers.ndim < 2 and (n == 1 or numbers.size == n):
            return numbers.reshape(numbers.size if n == 1 else 1, n)
        if numbers.shape[1:] != (n,):
            raise ModelError(f"states must have shape [B, {n}], for {describe(shapes)}, not {list(numbers.shape)}")
        return numbers

    def _expected(self, stage: int, states: np.ndarray, node: int | None) -> tuple[np.ndarray, np.ndarray]:
        """The mean of the stage's optimum `[B]`, and of its slopes `[B, n]`."""
        model, problem, (count, n) = self._model, self.problem, states.shape
        stage = check_count(stage, "stage", 0, self._last_stage)
        costs, slopes = np.zeros(count), np.zeros((count, n))
        if stage == self._last_stage:
            return costs, slopes
        place = problem.position(stage)
        box, chances = model.boxes[place], self._chances(stage, node)
        if problem.forms[place].rules and ((states < box.lower) | (states > box.upper)).any():
            raise ModelError(f"stage {stage} has rules, so its states must lie from {box.lower} to {box.upper}")
        nodes = np.flatnonzero(chances)
        for part in np.array_split(np.arange(count), 1 + count * len(nodes) // SOLVES_AT_ONCE):
            incoming = model.bits.spelled(states[part]).repeat(len(nodes), 0)
            answers = model.solve(place, np.tile(nodes, len(part)), incoming)
            if (answers.status == UNKNOWN).any():
                raise SolverError(f"stage {stage} with its cuts was not solved; check the scale of the states")
            status, values = answers.status.reshape(-1, len(nodes)), answers.value.reshape(-1, len(nodes))
            means = np.where(status == OPTIMAL, values, -np.inf) @ chances[nodes]
            costs[part] = np.where((status == INFEASIBLE).any(1), np.inf, means)
            slopes[part] = chances[nodes] @ answers.slopes[:, :n].reshape(len(part), len(nodes), n)
        return costs, slopes

    def _chances(self, stage: int, node: int | None) -> np.ndarray:
        """`[K]`, of the stage's nodes."""
        graph, position = self._model.graph, self.problem.position
        if node is None:
            return graph.marginal(stage) @ graph.layers[position(stage)].chances
        if stage == 0:
            raise ModelError("node is that of the stage before, and stage 0 has none; leave it out")
        leads_to = graph.layers[position(stage - 1)].leads_to
        fork = leads_to[check_count(node, "node", 0, len(leads_to) - 1)]
        return graph.layers[position(stage)].chances[[fork]].toarray()[0]

    def __getstate__(self) -> dict[str, Any]:
        return {"problem": self.problem, "arrays": self._arrays()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Bound.__init__(self, Approximation(state["problem"]))
        self._restore(state["arrays"], "the stored bound")

    def __repr__(self) -> str:
        work = f", after {self.paths[-1]:,} paths in {self.seconds[-1]:.1f} s: {self.stopped}" if self.paths else ""
        return f"Bound({self.value:,.9g} from {self.cuts:,} cuts{work})"


def check_mean(risk: CVaR) -> None:
    if not risk.is_mean:
        raise ModelError(
            f"the cuts bound the mean cost, which says little about {risk}: that measure of the total cost does not "
            "split into stages. Leave out risk."
        )
