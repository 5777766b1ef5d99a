"""`Problem`: stages in a row, where they start, and how their uncertainties are drawn."""

import copy
import functools
import math
import os
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from rulebound._runtime.arguments import check_callable, check_choice, check_count, check_positive
from rulebound.errors import ModelError
from rulebound.modeling.labels import labels_in
from rulebound.modeling.precision import HALF, SINGLE, precision_of
from rulebound.multistage.backends.choice import choose_backend
from rulebound.multistage.backends.window import Backend, Inputs, Window
from rulebound.multistage.calibration import Calibration, calibrate
from rulebound.multistage.model.arguments import as_vector, check_labels, describe, finite_numbers
from rulebound.multistage.model.form import StageForm, compile_stage, shapes_of
from rulebound.multistage.model.graph import Graph
from rulebound.multistage.model.samplers import Sampler, graph_of, is_built_in, unrolled
from rulebound.multistage.model.stage import Stage
from rulebound.multistage.stochoptformat.reader import read_problem
from rulebound.solvers.simplex.batch import MAX_ROWS

MAX_STAGES = 100_000
MAX_NUMBERS = 2**28  # In one batch's scenarios and states: 2 GB of them.
_CYCLE_TAIL, _CYCLE_STAGES = 1e-6, 10_000  # A cycle's scenarios end at this discount, or after so many stages.
_COARSE_DTYPES = {HALF: np.float16, SINGLE: np.float32}  # A stage allows for their rounding.
_CENTRAL_PATHS, _CENTRAL_NUMBERS = 64, 2**20  # The most that are drawn to find the mean scenario.
_TYPICAL_DRAWS = 16  # Stages that are sampled, at least, to see how large the uncertainties are.


class Problem:
    """A multistage stochastic program. Later changes to its stages do not affect it.

    Args:
        stages: one for each step. All declare the same states and uncertainties; a repeated one is compiled once.
        initial_state: a vector in the order of declaration, a dictionary by name, or a sampler of `[count, n]`.
        sampler: `(count, numpy_generator) -> scenarios [count, T, W]`.
        penalty, penalty_l2: the price of a miss and of its square: a number, a vector or a dictionary by name. If
            neither is given, `penalty` is derived from the states' marginal values.
        discount: stage `t`, counted from 0, has the weight `discount ** t`.
        cycle: after the last stage comes this one, for ever. The sampler describes the listed stages, of which there
            are `period`. Scenarios have `horizon` stages: so many that the rest weigh a millionth, up to 10,000.
        solver, solver_options: a solver's name and its own options. By default the stages' structure decides.
        integer_gradients: a rollout's gradients hold integers and rules "fixed", or come from the "relaxed" stage.
    """

    __module__ = "rulebound.multistage"
    _original: "Problem | None" = None  # The one that `with_horizon` began from, whose default penalty this one has.

    def __init__(
        self,
        stages: Sequence[Stage],
        initial_state: Any = (),
        sampler: Sampler | None = None,
        *,
        penalty: Any = None,
        penalty_l2: Any = None,
        discount: float = 1.0,
        cycle: int | None = None,
        solver: str | None = None,
        solver_options: Mapping[str, Any] | None = None,
        integer_gradients: str = "fixed",
    ) -> None:
        _check_stages(stages)
        self.period = len(stages)
        self.state_shapes, self.uncertainty_shapes = shapes_of(stages[0])
        self.state_size, self.uncertainty_size = (sum(map(math.prod, own.values())) for own in shapes_of(stages[0]))
        self.discount = check_positive(discount, "discount")
        if self.discount > 1:
            raise ModelError(f"discount is a factor such as 0.95, so at most 1, but is {discount}")
        if sampler is not None:
            if not callable(sampler):
                raise ModelError("sampler must be callable; wrap an array of paths in ms.TrajectorySampler")
            check_callable(sampler, "sampler", "count", "generator")
        if is_built_in(sampler):
            check_labels(sampler.labels, self.uncertainty_shapes, "a table of the sampler")
        self.sampler, self._is_sampled = sampler, sampler is not None
        self.cycle = None if cycle is None else check_count(cycle, "cycle", 0, self.period - 1)
        self._one_round = None if cycle is None else sampler  # On a cycle, `sampler` becomes that of all the rounds.
        if self.cycle is None:
            self._set_horizon(self.period)
        elif self.discount == 1:
            raise ModelError("a cycle never ends, so its total cost needs a discount below 1, such as discount=0.95")
        else:
            tail = math.ceil(math.log(_CYCLE_TAIL) / math.log(self.discount))
            self._set_horizon(self.period + min(tail, _CYCLE_STAGES))
        self.initial_state = initial_state
        if not callable(initial_state):
            self.initial_state = as_vector(initial_state, self.state_shapes, "initial_state")
        if solver_options and solver in (None, "simplex", "barrier"):
            raise ModelError('solver_options belong to one library solver; name it too, as in solver="highs"')
        self.solver, self.solver_options = solver, dict(solver_options or {})
        check_choice(integer_gradients, "integer_gradients", ("fixed", "relaxed"))
        self.integer_gradients = integer_gradients
        self._shared: dict[str, Calibration] = {}  # Also seen by the copies that `with_penalty` makes.
        self._compile(stages)
        self._set_penalty(penalty, penalty_l2)

    @classmethod
    def from_stochoptformat(cls, path: str | os.PathLike, **options: Any) -> "Problem":
        """Read a `.sof.json` file, as SDDP.jl writes. A maximised objective is negated. `options` are `Problem`'s."""
        return cls(**read_problem(path) | options)

    @property
    def penalty(self) -> np.ndarray:
        """`[n]`: the price of missing each state's target by one unit."""
        if self._penalty is None and self.sampler is None and self.uncertainty_size:
            raise ModelError("the default penalty is derived from sampled scenarios; pass sampler= or penalty=")
        return (self._original or self).calibration.penalty if self._penalty is None else self._penalty

    @property
    def calibration(self) -> Calibration:
        """The problem's scales, from a few solves with perfect foresight. They are made on first use."""
        if not self._shared:
            self._shared["calibration"] = calibrate(self)
        return self._shared["calibration"]

    def with_penalty(self, penalty: Any = None, penalty_l2: Any = None) -> "Problem":
        """The same problem with other penalties."""
        problem = copy.copy(self)
        problem._set_penalty(penalty, penalty_l2)
        return problem

    def with_horizon(self, horizon: int) -> "Problem":
        """The same cyclic problem, with the same penalties and with scenarios of `horizon` stages."""
        if self.cycle is None:
            raise ModelError("only a problem with a cycle can change its horizon; list other stages instead")
        problem = copy.copy(self)
        problem._unroll(check_count(horizon, "horizon", self.period, MAX_STAGES))
        problem._shared, problem._original = {}, self._original or self
        return problem

    def fitted(self, scenarios: Any) -> "Problem":
        """This problem, or on a cycle the one whose horizon is that of `scenarios` `[B, T, W]`."""
        shape: tuple[int, ...] = np.shape(scenarios) if self.cycle is not None else ()
        return self.with_horizon(shape[1]) if len(shape) == 3 and shape[1] != self.horizon else self

    def steering(self, penalty: np.ndarray) -> "Problem":
        """The same problem with a target for every state, and `penalty` `[n]` on their misses."""
        problem, everywhere = copy.copy(self), np.ones(self.state_size, bool)
        forms = {form: form if form.steered.all() else form.variant(steered=everywhere) for form in set(self._listed)}
        problem._listed = tuple(forms[form] for form in self._listed)
        problem._typical = {forms[form]: typical for form, typical in self._typical.items()}
        problem._unroll(self.horizon)
        problem._set_penalty(penalty, None)
        return problem

    def position(self, stage: int) -> int:
        """The place in the list of stages that `stage` has come to, which differs from it only on a cycle."""
        if stage < self.period or self.cycle is None:
            return stage
        return self.cycle + (stage - self.cycle) % (self.period - self.cycle)

    def graph(self) -> Graph:
        """Every outcome of every listed stage, with its chance. Only built-in samplers show theirs."""
        return graph_of(self._one_round or self.sampler, self.period, self.uncertainty_size, self.cycle)

    def sample(self, count: int, seed: Any = None, *, stratified: bool = False) -> np.ndarray:
        """Scenarios `[count, T, W]`. `seed` is a number or a NumPy generator.

        `stratified` uses the sampler's method of that name, as the built-in ones have: means then vary less than
        their standard errors say.
        """
        count = check_count(count, "count", least=0)
        self.check_size(count)
        if self.sampler is None:
            if self.uncertainty_size:
                raise ModelError(f"the problem has no sampler for {describe(self.uncertainty_shapes)}; pass sampler=")
            return np.zeros((count, self.horizon, 0))
        if stratified and not hasattr(self.sampler, "stratified"):
            raise ModelError("the sampler has no method stratified(count, generator); leave stratified out")
        draw = self.sampler.stratified if stratified else self.sampler  # type: ignore[attr-defined]
        return self.check_scenarios(draw(count, np.random.default_rng(seed)), "the sampler's scenarios", count)

    def sample_initial_states(self, count: int, seed: Any = None) -> np.ndarray:
        """Initial states `[count, n]`, all the same unless the problem samples them."""
        if not callable(self.initial_state):
            return np.tile(self.initial_state, (count, 1))
        drawn = self.initial_state(count, np.random.default_rng(seed))
        check_labels(labels_in(drawn, 1), self.state_shapes, "the table of sampled initial states")
        states = finite_numbers(drawn, "a sampled initial state")
        if states.shape[:1] != (count,) or states.size != count * self.state_size:
            raise ModelError(
                f"the sampler of initial states must return [{count}, {self.state_size}], for "
                f"{describe(self.state_shapes)}, but returned shape {list(states.shape)}"
            )
        return states.reshape(count, self.state_size)

    def initial_states(self, scenarios: np.ndarray, given: Any = None) -> np.ndarray:
        """`[B, n]` for these scenarios: `given` (one state or one each), or else the problem's own.

        Sampled ones are seeded by the scenarios, so that policies and bounds compared on them start alike.
        """
        count = len(scenarios)
        if given is None:
            seed = zlib.crc32(scenarios.tobytes()) if callable(self.initial_state) else 0
            return self.sample_initial_states(count, seed)
        if not isinstance(given, Mapping) and np.shape(given) == (count, self.state_size):
            check_labels(labels_in(given, 1), self.state_shapes, "initial_state")
            return finite_numbers(given, "initial_state")
        return np.tile(as_vector(given, self.state_shapes, "initial_state"), (count, 1))

    def check_scenarios(self, scenarios: Any, what: str = "scenarios", count: int | None = None) -> np.ndarray:
        """`scenarios` as an array `[B, T, W]`: in float64, or in the coarser dtype that they came in."""
        if getattr(scenarios, "requires_grad", False):
            raise ModelError("a rollout has no gradient in its scenarios; detach them")
        if hasattr(scenarios, "shape") and len(scenarios.shape) == 3:
            self.check_size(scenarios.shape[0])
        check_labels(labels_in(scenarios, 2), self.uncertainty_shapes, f"a table in {what}")
        numbers = finite_numbers(scenarios, f"a value in {what}")
        if numbers.shape[1:] != (self.horizon, self.uncertainty_size) or count not in (None, len(numbers)):
            raise ModelError(
                f"{what} must have shape [{'B' if count is None else count}, {self.horizon}, {self.uncertainty_size}] "
                f"(scenarios, stages, uncertainties: {describe(self.uncertainty_shapes)}), not {list(numbers.shape)}"
            )
        return numbers.astype(_COARSE_DTYPES.get(precision_of(scenarios), float), copy=False)

    def check_size(self, count: int) -> None:
        if count * self.horizon * (self.uncertainty_size + self.state_size + 1) > MAX_NUMBERS:
            raise ModelError(
                f"{count:,} scenarios of {self.horizon:,} stages are more than the {MAX_NUMBERS:,} numbers that one "
                "call may hold; work through them in parts"
            )

    def bytes_per_scenario(self, window: int) -> int:
        """About what a rollout holds, the policy aside: every solution and Jacobian, and one dense basis."""
        length, n = min(window, self.horizon), self.state_size
        rows = min(length * (self._most_rows + n), MAX_ROWS)
        return 8 * (1 + 3 * self._columns + self.horizon * (n + 1) * (min(length * n, MAX_ROWS) + n) + rows**2)

    def backend(self, first: int, length: int) -> Backend:
        """The solver of the window that starts at stage `first`. Windows of the same stages share one."""
        forms = self.forms[first : first + length]
        if forms not in self._backends:
            targets = np.tile(self._typical_state, (1, len(forms), 1))
            nominal = Inputs(self._typical_state, targets, np.array([[self._typical[form] for form in forms]]))
            window = Window(
                forms=forms,
                discount=self.discount,
                penalty=self.penalty,
                penalty_l2=self.penalty_l2,
                nominal=nominal,
                solver_options=self.solver_options,
                integers=self.integer_gradients,
                is_sampled=self._is_sampled,
            )
            self._backends[forms] = choose_backend(forms, self.solver, l2=any(self.penalty_l2))(window)
        return self._backends[forms]

    @functools.cached_property
    def foreseen(self) -> "Problem":
        """This problem without penalties, whose solves over the whole horizon start from that of the mean scenario."""
        free = self.with_penalty(0.0)
        if self.sampler is not None:
            generator, targets = np.random.default_rng(0), np.zeros((1, self.horizon, self.state_size))
            count = max(min(_CENTRAL_PATHS, _CENTRAL_NUMBERS // (self.horizon * (self.uncertainty_size + 1))), 1)
            mean = self.sample(count, generator).mean(0, dtype=float)[None]
            initial = self.sample_initial_states(count, generator).mean(0)[None]
            free.backend(0, self.horizon).start_near(Inputs(initial, targets, mean))
        return free

    def _compile(self, stages: Sequence[Stage]) -> None:
        """Make the stages' forms, whose sizes follow a few draws of the uncertainties and the initial state."""
        generator = np.random.default_rng(0)
        if self._is_sampled:
            draws = [self.sample(1, generator) for _ in range(1 + _TYPICAL_DRAWS // self.horizon)]
            drawn = np.vstack(draws, dtype=float)
        else:
            drawn = np.zeros((1, self.horizon, self.uncertainty_size))
        self._typical_state = self.sample_initial_states(1, generator)
        outcomes = drawn.reshape(len(drawn) * self.horizon, self.uncertainty_size)
        usual = [_usual(own) for own in outcomes.T]
        forms = {stage: compile_stage(stage, self._typical_state[0], usual) for stage in dict.fromkeys(stages)}
        self._listed = tuple(forms[stage] for stage in stages)
        self._unroll(self.horizon)
        n = self.state_size
        self.state_names = [symbol.name for symbol in self.forms[0].columns[n : 2 * n]]
        self._typical = dict(zip(reversed(self.forms), drawn[0, ::-1], strict=True))  # From each form's first stage.

    def _set_horizon(self, horizon: int) -> None:
        self.horizon = horizon
        if self._one_round is not None and self.cycle is not None:
            self.sampler = unrolled(self._one_round, self.period, self.cycle, horizon)

    def _unroll(self, horizon: int) -> None:
        self._set_horizon(horizon)
        self.forms = tuple(self._listed[self.position(t)] for t in range(horizon))
        self.steered = np.array([form.steered for form in self.forms])
        outgoing = slice(self.state_size, 2 * self.state_size)
        bounds = np.array([(form.lower[outgoing], form.upper[outgoing]) for form in self.forms])
        self.state_bounds = bounds.swapaxes(0, 1)
        self._columns = sum(len(form.columns) for form in self.forms)
        self._most_rows = max(len(form.rows) for form in self.forms)

    def _set_penalty(self, penalty: Any, penalty_l2: Any) -> None:
        prices = [
            as_vector(0.0 if value is None else value, self.state_shapes, name, broadcast=True)
            for name, value in (("penalty", penalty), ("penalty_l2", penalty_l2))
        ]
        if np.any(np.less(prices, 0)):
            raise ModelError(f"a penalty must not be negative, but penalty={penalty} and penalty_l2={penalty_l2}")
        is_derived = penalty is None and penalty_l2 is None and self.steered.any()
        self._penalty = None if is_derived else prices[0]
        self.penalty_l2 = prices[1]
        self._backends: dict[tuple[StageForm, ...], Backend] = {}
        choose_backend(list(dict.fromkeys(self.forms)), self.solver, l2=any(self.penalty_l2))  # It may refuse them.

    def __getstate__(self) -> dict[str, Any]:
        """Solvers do not pickle, and are rebuilt when needed. A copy, which may be changed, gets its own too."""
        return {name: value for name, value in vars(self).items() if name != "foreseen"} | {"_backends": {}}

    def __repr__(self) -> str:
        states, uncertainties = describe(self.state_shapes), describe(self.uncertainty_shapes)
        again = "" if self.cycle is None else f", then again from stage {self.cycle}"
        return f"Problem({self.period} stages{again}; states: {states}; uncertainties: {uncertainties})"


def check_problem(problem: Any) -> Problem:
    if not isinstance(problem, Problem):
        raise ModelError(
            f"the first argument must be an ms.Problem, but is a {type(problem).__name__}; "
            "ms.Problem(stages, initial_state, sampler) makes one"
        )
    return problem


def _usual(values: np.ndarray) -> float:
    """The lower quartile in size of the values that are not zero. Sizes that are too small are the safer mistake."""
    nonzero = values[values != 0]
    return float(nonzero[np.argsort(np.abs(nonzero))[(len(nonzero) - 1) // 4]]) if len(nonzero) else 0.0


def _check_stages(stages: Sequence[Stage]) -> None:
    if not isinstance(stages, Sequence) or not 0 < len(stages) <= MAX_STAGES:
        raise ModelError(f"stages must be a list of 1 to {MAX_STAGES:,} stages, such as [stage] * 12")
    for t, stage in enumerate(stages):
        if not isinstance(stage, Stage):
            raise ModelError(f"stage {t} must be an ms.Stage, but is {type(stage).__name__}")
        if t == 0 or stage is stages[t - 1]:
            continue
        for kind, own, first in zip(("states", "uncertainties"), shapes_of(stage), shapes_of(stages[0]), strict=True):
            if list(own.items()) != list(first.items()):
                raise ModelError(
                    f"stage {t} has the {kind} ({describe(own)}), but stage 0 has ({describe(first)}). Every stage "
                    f"must declare the same {kind}, in the same order and shapes, even those it does not use."
                )
