"""A problem's scales, read off a few scenarios that are solved with perfect foresight and with none."""

import math
from typing import Any, NamedTuple, Protocol

import numpy as np

from rulebound.multistage.backends.window import Backend, Inputs
from rulebound.multistage.model.form import StageForm
from rulebound.programs.status import FEASIBLE

_SEED = 20_240_523  # Any that users are unlikely to evaluate on.
_MAX_PATHS = 64
_COLUMN_BUDGET = 60_000  # Over all foresight solves: well under a second for linear stages.
_NONLINEAR_WEIGHT = 10  # What a column counts for where a stage is not a linear program.
_MAX_WINDOW_COLUMNS = 25_000  # A longer horizon is cut into windows, so that the time grows linearly.
_MAX_CHOICES = 40  # With more integers and alternatives than this over the horizon, foresight solves the relaxation.
_UNCERTAINTY_PATHS = 64
_MARGIN = 2.0  # The penalty over the largest marginal value seen; a few paths miss the rare ones.
_POLE = 10.0  # Times foresight's largest price. Myopia may end where a curved cost has no slope, as `log` at 0.
_FLOOR = 0.05  # A step in any state is priced at this share, at least, of a step in the most valuable one.
_ORDINARY = 2.0  # A marginal value up to this many times the median is no extreme.
_JUMPS = 10.0  # With integers, a value up to this many times the ordinary one may be that of a set-up cost.
_BLIND_SHARE = 0.5  # Of the movement of a state on the mean path, which counts where foresight moves it less.
_JITTER = 0.05  # In steps. It moves targets on the mean path off the kinks where they tend to lie.
_STEEPEST = 3.0  # Times a state's worth. A steeper slope is that of a cliff, which a trained policy keeps away from.
_MAX_FAILED = 0.25  # The mean path is given up at the stage in which a larger share of its scenarios fails.
_ROUND_OFF = 1e-9  # A move, a spread or a price below this share of its scale counts as none.
_UNEVENNESS = 0.02  # Unequal penalties settle which state gives way when not all targets can be met.


class Calibrated(Protocol):
    """What calibration needs of an `ms.Problem`."""

    forms: tuple[StageForm, ...]
    horizon: int
    state_size: int
    state_bounds: np.ndarray
    discount: float
    sampler: Any
    solver_options: dict[str, Any]
    integer_gradients: str

    @property
    def penalty(self) -> np.ndarray: ...

    def with_penalty(self, penalty: Any) -> "Calibrated": ...

    def sample(self, count: int, seed: Any, *, stratified: bool) -> np.ndarray: ...

    def sample_initial_states(self, count: int, seed: Any) -> np.ndarray: ...

    def backend(self, first: int, length: int) -> Backend: ...


class Calibration(NamedTuple):
    """What the default penalty and `TargetPolicy` take from a problem."""

    scenarios: np.ndarray  # [S, T, W], those that perfect foresight solved.
    states: np.ndarray  # [S, T + 1, n], its states.
    uncertainty_mean: np.ndarray  # [W]
    uncertainty_spread: np.ndarray  # [W], positive like the other scales.
    state_mean: np.ndarray  # [n]
    state_spread: np.ndarray  # [n]
    drift: np.ndarray  # [T, n], the mean change in each stage.
    step: np.ndarray  # [n], the typical size of a change.
    penalty: np.ndarray  # [n]
    worth: np.ndarray  # [n], the same without the rare, extreme marginal values.
    cost_so_far: np.ndarray  # [T], the mean discounted cost before each stage.
    cost_spread: float  # How much that varies between paths.
    expected: np.ndarray | float = 0.0  # [T, W], the mean uncertainty in each stage.
    is_myopic_near: bool = False  # Whether with integers the myopic policy is much better than the mean path.
    slope: np.ndarray | float = 0.0  # [n], the usual slope of the total cost in a target, if the stages are linear.


Calibration.__module__ = "rulebound.stored"


class _Runs(NamedTuple):
    solved: np.ndarray  # [S]
    states: np.ndarray  # [S, T + 1, n]
    prices: np.ndarray  # [S, T, n]
    cost: np.ndarray  # [S, T]
    is_proved: bool  # False if a solver reached a limit.


def calibrate(problem: Calibrated) -> Calibration:
    """Paths that fail count only up to their failure, which is left for a rollout to report."""
    free, generator = problem.with_penalty(0.0), np.random.default_rng(_SEED)
    columns = sum(len(form.columns) for form in problem.forms) + 1
    is_lp = all(form.is_linear and not form.is_discrete for form in set(problem.forms))
    count = int(np.clip(_COLUMN_BUDGET // (columns * (1 if is_lp else _NONLINEAR_WEIGHT)), 1, _MAX_PATHS))
    drawn = problem.sample(_UNCERTAINTY_PATHS, generator, stratified=hasattr(problem.sampler, "stratified"))
    scenarios, initial = drawn[:count], problem.sample_initial_states(count, generator)
    if problem.solver_options and count > 1 and not _run(free, scenarios[:1], initial[:1], 1).is_proved:
        count, scenarios, initial = 1, scenarios[:1], initial[:1]  # Every solve may take its whole limit.
    windows = math.ceil(columns / _MAX_WINDOW_COLUMNS)
    myopic = _run(free, scenarios, initial, 1)
    choices = sum(form.integer.sum() + sum(rule.formula.size - 1 for rule in form.rules) for form in problem.forms)
    if choices > _MAX_CHOICES:
        free = free.with_penalty(0.0)
        free.integer_gradients = "ignored"
    foresight = _run(free, scenarios, initial, math.ceil(problem.horizon / windows))

    states = foresight.states[foresight.solved] if foresight.solved.any() else myopic.states
    changes = np.diff(states, axis=1)
    step = _step(problem, changes, np.diff(myopic.states, axis=1), states)
    prices = _largest_marginal_values(problem, foresight, myopic, step, has_choices=choices > 0)
    costs = (foresight if foresight.solved.any() else myopic).cost * problem.discount ** np.arange(problem.horizon)
    penalty = _MARGIN * prices * (1 + _UNEVENNESS * np.arange(len(step)) / max(len(step), 1))
    state_spread, slope = states.std((0, 1)), np.zeros_like(step)
    if is_lp and count > 1:
        # Foresight needs no buffers, so a state that is one hardly moves. It does where the mean path is followed.
        aims = states.mean(0)[1:] + _JITTER * step * generator.standard_normal((count, problem.horizon, len(step)))
        blind, slope = _follow(free.with_penalty(penalty), scenarios, initial, aims)
        step = np.maximum(step, _BLIND_SHARE * np.sqrt(np.square(np.diff(blind, axis=1)).mean((0, 1))))
        state_spread = np.maximum(state_spread, _BLIND_SHARE * blind.std((0, 1)))
    worth = _ordinary(foresight.prices[:, 1:], prices)
    if choices:
        worth = np.minimum(_JUMPS * np.maximum(worth, foresight.cost.std() / step / len(step)), prices)
    is_myopic_near = False
    if choices and myopic.solved.all() and foresight.solved.all():
        is_myopic_near = _is_myopic_near(problem.with_penalty(penalty), scenarios, initial, foresight, myopic)
    return Calibration(
        scenarios=scenarios[foresight.solved],
        states=foresight.states[foresight.solved],
        uncertainty_mean=drawn.mean((0, 1)),
        uncertainty_spread=_uncertainty_spread(drawn),
        state_mean=states.mean((0, 1)),
        state_spread=np.maximum(state_spread, step),
        drift=changes.mean(0),
        step=step,
        penalty=penalty,
        worth=_MARGIN * worth,
        cost_so_far=(costs.cumsum(1) - costs).mean(0),
        cost_spread=float(_first_positive(max(costs.cumsum(1).std(0).max(), np.abs(costs).mean() / 10), 1.0)),
        expected=drawn.mean(0),
        is_myopic_near=is_myopic_near,
        slope=np.minimum(slope, _STEEPEST * _MARGIN * worth),
    )


def _largest_marginal_values(
    problem: Calibrated, foresight: _Runs, myopic: _Runs, step: np.ndarray, *, has_choices: bool
) -> np.ndarray:
    """`[n]`, all positive. The first stage's incoming state is given, so no target has to defend it."""
    prices = np.abs(np.concatenate([foresight.prices, myopic.prices])[:, 1:]).max((0, 1), initial=0.0)
    if not all(form.is_linear for form in set(problem.forms)):
        foreseen = np.abs(foresight.prices[:, 1:]).max((0, 1), initial=0.0)
        prices = np.minimum(prices, _first_positive(_POLE * foreseen, prices))
    if has_choices:  # Duals miss the jumps in cost that a step in the state can cause.
        prices = np.maximum(prices, max(foresight.cost.std(), myopic.cost.std()) / step / len(step))
    largest = np.max(prices * step, initial=0.0)
    return np.maximum(prices, _FLOOR * largest / step) if largest else np.full_like(step, _largest_price(problem))


def _is_myopic_near(
    problem: Calibrated, scenarios: np.ndarray, initial: np.ndarray, foresight: _Runs, myopic: _Runs
) -> bool:
    """Whether the myopic policy's cost is nearer to foresight's than to that of following foresight's mean path."""
    mean_path = np.broadcast_to(foresight.states.mean(0)[1:], foresight.states[:, 1:].shape)
    blind = _run(problem, scenarios, initial, 1, mean_path)
    weights = problem.discount ** np.arange(problem.horizon)
    least, myopic_cost, blind_cost = ((run.cost @ weights).mean() for run in (foresight, myopic, blind))
    return bool(blind.solved.all() and blind_cost - myopic_cost > myopic_cost - least)


def _uncertainty_spread(drawn: np.ndarray) -> np.ndarray:
    """`[W]`. For an uncertainty that never varies, its size stands in."""
    spread, size = drawn.std((0, 1)), np.abs(drawn).max((0, 1))
    return _first_positive(spread * (spread > _ROUND_OFF * size), size, 1.0)


def _run(
    problem: Calibrated, scenarios: np.ndarray, initial: np.ndarray, window: int, targets: np.ndarray | None = None
) -> _Runs:
    """Solve for `targets` `[S, T, n]`, or without any. A path that fails keeps its state, at no price and no cost."""
    (count, horizon, _), n = scenarios.shape, problem.state_size
    solved_all, states = np.ones(count, bool), np.repeat(initial[:, None], horizon + 1, axis=1)
    prices, cost = np.zeros((count, horizon, n)), np.zeros((count, horizon))
    is_proved = True
    aims = np.zeros((count, horizon, n)) if targets is None else np.array(targets)
    for first in range(0, horizon, window):
        last = min(first + window, horizon)
        states[:, first + 1 : last + 1] = states[:, first, None]
        alive = np.flatnonzero(solved_all)
        if not len(alive):
            continue
        inputs = Inputs(states[alive, first], aims[alive, first:last], scenarios[alive, first:last])
        solved = problem.backend(first, last - first).solve(inputs, None, False)
        solved_all[alive] = good = solved.status <= FEASIBLE
        is_proved &= not (solved.status == FEASIBLE).any()
        states[alive[good], first + 1 : last + 1] = solved.states[good]
        prices[alive[good], first:last] = solved.state_prices()[good]
        cost[alive[good], first:last] = solved.cost[good]
    return _Runs(solved_all, states, prices, cost, is_proved)


def _follow(
    problem: Calibrated, scenarios: np.ndarray, initial: np.ndarray, targets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The states `[S, ≤ T + 1, n]` under `targets`, and the median `[n]` of the cost's nonzero slopes in them."""
    states, solves = [initial], []
    for t in range(problem.horizon):
        solved = problem.backend(t, 1).solve(Inputs(states[-1], targets[:, t, None], scenarios[:, t, None]), None, True)
        solved.take_warm_start()
        states.append(np.where(solved.status[:, None] <= FEASIBLE, solved.states[:, 0], states[-1]))
        solves.append(solved)
        if np.mean(solved.status > FEASIBLE) > _MAX_FAILED:  # Failures are slow, and the path has led nowhere.
            break
    later, slopes = np.zeros_like(initial), []
    for solved in reversed(solves):
        later, by_target = solved.pull_back(problem.discount * later[:, None], np.ones_like(solved.cost))
        slopes.append(np.abs(by_target[:, 0]))
    by_state = zip(np.concatenate(slopes).T, problem.penalty, strict=True)
    sizes = [size[size > _ROUND_OFF * penalty] for size, penalty in by_state]
    return np.stack(states, 1), np.array([np.median(size) if len(size) else 0.0 for size in sizes])


def _step(problem: Calibrated, changes: np.ndarray, myopic_changes: np.ndarray, states: np.ndarray) -> np.ndarray:
    """The root mean square of the changes. For a state that never moved, its bounds, size or neighbours stand in."""
    size = np.abs(states).max((0, 1))
    moves = [np.sqrt(np.square(sample).mean((0, 1))) for sample in (changes, myopic_changes)]
    step = _first_positive(*(move * (move > _ROUND_OFF * size) for move in moves), 0.0)
    room = (problem.state_bounds[1] - problem.state_bounds[0]).max(0)
    others = np.median(step[step > 0]) if step.any() else np.inf
    guess = np.minimum(np.where(room > 0, room / 4, np.inf), others)
    return _first_positive(step, np.nan_to_num(guess, posinf=0.0), size / 4, 1.0)


def _ordinary(seen: np.ndarray, largest: np.ndarray) -> np.ndarray:
    """`largest` `[n]`, cut down to a few times the median of the nonzero prices `seen` `[..., n]`."""
    shares = np.abs(seen) / largest
    medians = [np.median(share[share > _ROUND_OFF]) if np.any(share > _ROUND_OFF) else 0.0 for share in shares.T]
    return largest * np.minimum(1.0, _ORDINARY * _first_positive(np.array(medians), max(medians, default=0.0), 1.0))


def _largest_price(problem: Calibrated) -> float:
    return max((abs(price) for form in set(problem.forms) for price in form.cost.coefficients.values()), default=1.0)


def _first_positive(*candidates: np.ndarray | float) -> np.ndarray:
    """Element by element, the first candidate that is positive, or else the last."""
    result = np.asarray(candidates[-1])
    for candidate in reversed(candidates[:-1]):
        result = np.where(np.greater(candidate, 0), candidate, result)
    return result
