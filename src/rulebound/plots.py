"""Pictures. They need the `plot` extra, and return a Matplotlib figure, which they also save if given a `file`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

import rulebound as rb
from rulebound import ModelError

File = str | os.PathLike | None

_MAX_PANELS = 24
_PIXELS = 300
_LEVELS = 101  # Of a state, at which its marginal value is shown.


def projection(model: Any, predictions: Any, *, hull: str | None = "dnf", file: File = None, **keywords: Any) -> Any:
    """A two-output model: its feasible set, the hull of a formulation, and arrows from `predictions` to both.

    `keywords` are the model's parameters, one value each, and options for the hull.
    """
    points = np.array(predictions.tolist() if hasattr(predictions, "tolist") else predictions, float, ndmin=2)
    if model.num_outputs != 2:
        raise ModelError(f"a picture needs a model with two outputs, not {model.num_outputs}")
    parameters = {name: np.asarray(value) for name, value in keywords.items() if name in model.parameters}
    exact = parameters | {"norm": keywords.get("norm", "l2")}
    sets = [("feasible set", "C0", exact)]
    if hull is not None:
        sets.insert(0, (f"{hull} hull", "C1", keywords | parameters | {"formulation": hull}))
    ends = [rb.project(model, points, on_failure="raise", **options).y for _, _, options in sets]
    seen = np.vstack([points, *ends, *(np.where(np.isfinite(b), b, points[0]) for b in (model.lower, model.upper))])
    margin = 0.08 * np.where(np.ptp(seen, axis=0) > 0, np.ptp(seen, axis=0), 1.0)
    ticks = np.linspace(seen.min(0) - margin, seen.max(0) + margin, _PIXELS)
    grid = np.stack(np.meshgrid(*ticks.T), -1)
    figure, (axes,) = _panels(1, 1, (5.6, 5.0))
    for (label, color, options), end in zip(sets, ends, strict=True):
        # Within a pixel counts as inside, so that lines and points show too.
        is_inside = (np.abs(rb.project(model, grid, **options).y - grid) <= ticks[1] - ticks[0]).all(-1)
        axes.contourf(*ticks.T, is_inside, [0.5, 1.5], colors=color, alpha=0.25 if color == "C1" else 0.5)
        axes.quiver(*points.T, *(end - points).T, color=color, angles="xy", scale_units="xy", scale=1, width=0.005)
        axes.plot(*end.T, "o", color=color, markersize=4, label=f"on the {label}")
    axes.plot(*points.T, "kx", label="prediction")
    axes.set_xlabel(model.names[0], parse_math=False)
    axes.set_ylabel(model.names[1], parse_math=False)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return _finish(figure, file)


def training_curve(history: Any, evaluation: Any = None, *, file: File = None) -> Any:
    """The cost of each batch in an `ms.History` with its running mean, and the costs of an `ms.RolloutEvaluation`."""
    if not len(history):
        raise ModelError("the history has no batches to plot")
    figure, (axes,) = _panels(1, 1, (6.4, 4.0))
    batches, span = np.arange(1, len(history) + 1), max(1, len(history) // 50)
    axes.plot(batches, history.cost, color="C0", alpha=0.25, linewidth=0.6, label="batch")
    axes.plot(batches[span - 1 :], _running_mean(history.cost, span), color="C0", label=f"mean of {span}")
    if evaluation is not None:
        axes.plot(evaluation.iterations, evaluation.costs, "o-", color="C1", markersize=3, label="held-out scenarios")
    axes.set(xlabel="batch", ylabel="operating cost")
    axes.legend()
    return _finish(figure, file)


def state_quantiles(report: Any, states: Sequence[str] | None = None, *, file: File = None) -> Any:
    """For each state in an `ms.Report` or `ms.Path`, or each one named: its median and middle 50% and 90%, by stage."""
    names = _chosen(report.state_names, states)
    values = report.states.detach().cpu().numpy() if hasattr(report.states, "detach") else report.states
    figure, panels = _panels(len(names), min(len(names), 3), (3.6, 2.5))
    for name, axes in zip(names, panels, strict=True):
        bands = np.nanquantile(values[:, :, report.state_names.index(name)], (0.05, 0.25, 0.5, 0.75, 0.95), axis=0)
        stages = np.arange(bands.shape[1])
        axes.fill_between(stages, bands[0], bands[4], color="C0", alpha=0.2, linewidth=0, label="90%")
        axes.fill_between(stages, bands[1], bands[3], color="C0", alpha=0.4, linewidth=0, label="50%")
        axes.plot(stages, bands[2], color="C0", label="median")
        axes.set_title(name, parse_math=False)
        axes.set_xlabel("stage")
    panels[0].legend()
    return _finish(figure, file)


def risk_frontier(reports: Mapping[str, Any], risk: Any, *, file: File = None) -> Any:
    """Mean cost against the measure `risk`, such as `ms.CVaR(0.95)`: one labelled point for each `ms.Report`."""
    figure, (axes,) = _panels(1, 1, (6.4, 4.0))
    points = [(report.mean, risk(report.costs[~np.isnan(report.costs)])) for report in reports.values()]
    axes.plot(*np.transpose(sorted(points)), "o-")
    for label, point in zip(reports, points, strict=True):
        axes.annotate(label, point, xytext=(5, 5), textcoords="offset points", parse_math=False)
    axes.set(xlabel="mean cost", ylabel=f"mean of the worst {100 * (1 - risk.level):.3g}%")
    axes.margins(0.15)
    return _finish(figure, file)


def water_values(
    bound: Any,
    stages: int | Sequence[int] = 0,
    states: Sequence[str] | None = None,
    *,
    at: Any = None,
    node: int | None = None,
    file: File = None,
) -> Any:
    """An `ms.Bound`'s marginal value of each state, or each one named, against its level: a line for each of `stages`.

    The other states are held `at` a vector, by default the initial state. `node` is that of `Bound.marginal_values`.
    """
    problem, listed = bound.problem, np.atleast_1d(stages).tolist()
    names = _chosen(problem.state_names, states)
    held = np.asarray(problem.initial_state if at is None else at, float).ravel()
    if len(held) != problem.state_size:
        raise ModelError(f"at must be a vector of {problem.state_size} states, but has {len(held)} numbers")
    figure, panels = _panels(len(names), min(len(names), 3), (3.6, 2.5))
    for name, axes in zip(names, panels, strict=True):
        i = problem.state_names.index(name)
        for stage in listed:
            levels = bound.levels(stage, i, _LEVELS)
            points = np.where(np.arange(len(held)) == i, levels[:, None], held)
            axes.plot(levels, bound.marginal_values(stage, points, node=node)[:, i], label=f"stage {stage}")
        axes.set_xlabel(name, parse_math=False)
        axes.set_ylabel("marginal value")
    panels[0].legend()
    return _finish(figure, file)


def bound_curve(bound: Any, history: Any = None, evaluation: Any = None, *, file: File = None) -> Any:
    """An `ms.Bound` as it rose, under the cost of a policy as it trained, each against its own time.

    The cost is that of an `ms.RolloutEvaluation` if one is given, and else the running mean of the `ms.History`.
    """
    if evaluation is not None and history is None:
        raise ModelError("an evaluation's times are in the history of its training; pass that too")
    figure, (axes,) = _panels(1, 1, (6.4, 4.0))
    axes.plot(bound.seconds, bound.values, color="C0", drawstyle="steps-post", label="lower bound")
    axes.axhline(bound.value, color="C0", linewidth=0.6, linestyle=":")
    if evaluation is not None and evaluation.costs:
        seconds = np.array(history.seconds)[np.array(evaluation.iterations, int) - 1]
        axes.plot(seconds, evaluation.costs, "o-", color="C1", markersize=3, label="policy, on held-out scenarios")
    elif history:
        span = max(1, len(history) // 10)
        running = _running_mean(history.cost, span)
        axes.plot(history.seconds[span - 1 :], running, color="C1", label=f"policy, mean of {span} batches")
    axes.set(xlabel="seconds", ylabel="expected cost")
    axes.legend()
    return _finish(figure, file)


def _running_mean(values: Sequence[float], span: int) -> np.ndarray:
    return np.convolve(values, np.full(span, 1 / span), "valid")


def _chosen(known: list[str], states: Sequence[str] | None) -> list[str]:
    names = list(known if states is None else states)
    if unknown := [name for name in names if name not in known]:
        raise ModelError(f"there is no state {unknown[0]!r}; there are {', '.join(known)}")
    if not 0 < len(names) <= _MAX_PANELS:
        raise ModelError(f"a figure shows 1 to {_MAX_PANELS} states, not {len(names)}; name some in states=")
    return names


def _panels(count: int, columns: int, size: tuple[float, float]) -> tuple[Any, list[Any]]:
    """A figure that pyplot does not know of, so it needs no display and no closing."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise ImportError("plots need Matplotlib: pip install 'rulebound[plot]'") from None
    rows = -(-count // columns)
    figure = Figure(figsize=(size[0] * columns, size[1] * rows), layout="constrained")
    return figure, [figure.add_subplot(rows, columns, index + 1) for index in range(count)]


def _finish(figure: Any, file: File) -> Any:
    if file is not None:
        figure.savefig(file, dpi=130)
    return figure
