"""How a `TargetPolicy` tells the time: inputs for the stage, the season and the nearness of the end."""

import numpy as np

from rulebound.multistage.problem import Problem

_KNOTS = 25  # Up to this horizon every stage has an input of its own; beyond it, neighbours share them.
_SEASON_KNOTS = 12  # Of those, so many at most go round a season, if the problem has one.
_LEAST_SEASONS = 3
_LONGEST_SEASON = 400
_EXPLAINED = 0.7  # A season accounts for at least this share of how the mean uncertainties vary with the stage.
_LEAST_VARIANCE = 0.01  # In the uncertainties' own variance. Means that vary less with the stage have no season.
_NEARLY_BEST = 0.97  # A season's multiples fit as well as it does, so the shortest within this share of the best wins.
_COUNTDOWN = (1.0, 4.0, 16.0)  # Stages over which the inputs that announce the end fade in.


def clock_of(problem: Problem) -> np.ndarray:
    """`[T, F]`: zeros where the cost so far goes, a ramp, hats along the horizon and the season, and a countdown."""
    horizon, knots = problem.period, min(problem.period, _KNOTS)
    stages = np.arange(horizon)[:, None]
    season = _season(problem) if horizon > _KNOTS else 0
    elapsed, round_knots = stages / max(horizon - 1, 1), min(season, _SEASON_KNOTS)
    along = np.abs(elapsed * (knots - round_knots - 1) - np.arange(knots - round_knots))
    around = np.abs(stages % max(season, 1) * round_knots / max(season, 1) - np.arange(round_knots))
    bumps = np.maximum(0.0, 1 - np.hstack([along, np.minimum(around, round_knots - around)]))
    countdown = np.exp((stages + 1 - horizon) / np.array(_COUNTDOWN)) * (problem.cycle is None)
    return np.hstack([0 * elapsed, 2 * elapsed - 1, 2 * bumps, 2 * countdown])


def drift_of(problem: Problem, clock: np.ndarray) -> np.ndarray:
    """`[T, n]`: the mean change under foresight, without the noise of its few paths that no input could undo."""
    drift, changes = problem.calibration.drift[: len(clock)], np.diff(problem.calibration.states, axis=1)
    if len(clock) <= _KNOTS or len(changes) < 2:
        return drift
    rough = drift - clock @ np.linalg.lstsq(clock, drift)[0]
    noise, total = changes.var(0, ddof=1).mean(0) / len(changes), np.square(rough).mean(0)
    return drift - rough * np.minimum(2 * noise / np.where(total > 0, total, 1.0), 1.0)


def _season(problem: Problem) -> int:
    """The number of stages after which the stages, or else the mean uncertainties, repeat; or 0."""
    inner = problem.forms[1 : problem.period - 1]  # The first and the last often differ.
    lengths = range(2, min(problem.period // _LEAST_SEASONS, _LONGEST_SEASON) + 1)
    if len(set(inner)) > 1 and (found := [length for length in lengths if inner[length:] == inner[:-length]]):
        return found[0]
    means = np.asarray(problem.calibration.expected)[1 : problem.period]
    means = (means - means.mean(0)) / problem.calibration.uncertainty_spread
    if (total := np.square(means).sum()) < _LEAST_VARIANCE * len(means):
        return 0
    shares = np.array(
        [1 - np.square(means[k:] - means[:-k]).sum() / (2 * total) * len(means) / (len(means) - k) for k in lengths]
    )
    # A slow trend also resembles itself a few stages on, so a season begins only after the likeness has been lost.
    shares[: np.argmax(np.append(shares < _EXPLAINED / 2, True))] = 0
    return lengths[np.argmax(shares >= _NEARLY_BEST * shares.max())] if shares.max() >= _EXPLAINED else 0
