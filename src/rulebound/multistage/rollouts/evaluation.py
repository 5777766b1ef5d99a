"""Judging a policy stage by stage, as deployment runs it, and the two bounds to hold it against."""

import warnings
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np
import torch

from rulebound._runtime.threads import thread_count
from rulebound.errors import ModelError
from rulebound.multistage.model.arguments import SUM_TOLERANCE, finite_numbers
from rulebound.multistage.model.risk import MEAN, CVaR, check_risk
from rulebound.multistage.policies.policy import in_mode
from rulebound.multistage.problem import Problem, check_problem
from rulebound.multistage.rollouts.pilots import is_fixed
from rulebound.multistage.rollouts.ranks import Ranks
from rulebound.multistage.rollouts.simulation import Journey, plan_journey
from rulebound.programs.status import FEASIBLE

MAX_VIOLATION_SHARE = 0.05
_LINEAR_TOLERANCE, _CURVED_TOLERANCE = 1e-9, 1e-7  # Of a soft row's size: a smaller breach is the solver's.
_CHUNK_BYTES = 2**27
_MAX_CHUNK = 4096


@runtime_checkable
class Bound(Protocol):
    """A lower bound on the optimum, against which a report measures its gap."""

    def check(self, problem: Problem, risk: CVaR) -> None: ...

    def gap(
        self, scenarios: np.ndarray, states: np.ndarray, costs: np.ndarray, probabilities: np.ndarray | None
    ) -> tuple[float, float]: ...


@dataclass(frozen=True, eq=False)
class Report:
    """How a policy did on `B` scenarios. Costs are discounted totals, and skipped scenarios are NaN in the arrays."""

    __module__ = "rulebound.multistage"

    costs: np.ndarray  # [B], without the target penalty and with the price of breaches.
    penalties: np.ndarray  # [B]
    states: np.ndarray  # [B, T + 1, n]
    breaches: dict[str, np.ndarray]  # For each soft constraint, its size of breach in each scenario and stage [B, T].
    state_names: list[str]
    risk: CVaR = MEAN
    status: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int8))  # [B], as in a `Path`.
    probabilities: np.ndarray | None = None  # [B]; None where the scenarios are equally likely.
    breach_tolerances: dict[str, float] = field(default_factory=dict)
    gap: float | None = None  # How far, at most, the cost is above the optimum, as a share.
    gap_stderr: float | None = None

    @property
    def cost(self) -> float:
        """The mean of `costs`, or the risk measure of them if one was given."""
        return self.risk(*self._solved(self.costs))

    @property
    def stderr(self) -> float:
        """The standard error of `cost`, if the scenarios are independent."""
        return self.risk.stderr(*self._solved(self.costs))

    @property
    def mean(self) -> float:
        return MEAN(*self._solved(self.costs))

    @property
    def penalty(self) -> float:
        return MEAN(*self._solved(self.penalties))

    @property
    def violation_share(self) -> float:
        return violation_share(self.mean, self.penalty)

    @property
    def breach_counts(self) -> dict[str, int]:
        """For each soft constraint, the number of scenarios that break it in some stage."""
        return {
            name: int((sizes > self.breach_tolerances.get(name, 0.0)).any(1).sum())
            for name, sizes in self.breaches.items()
        }

    @property
    def skipped(self) -> int:
        return int(np.isnan(self.costs).sum())

    @property
    def unproved(self) -> int:
        """The number of scenarios in which a solver reached a limit, so that an action is not proved best."""
        return int((self.status == FEASIBLE).sum())

    def _solved(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
        kept = ~np.isnan(self.costs)
        return values[kept], None if self.probabilities is None else self.probabilities[kept]

    def __repr__(self) -> str:
        measure = "mean" if self.risk == MEAN else f"mean {self.mean:,.7g}, {self.risk}"
        error = f" ± {self.stderr:.2g}" if self.probabilities is None else ""
        lines = [
            f"{measure} cost {self.cost:,.7g}{error} over {len(self.costs) - self.skipped:,} scenarios; "
            f"violation share {self.violation_share:.2g}"
        ]
        if self.gap is not None:
            lines.append(f"That is at most {self.gap:.3%} ± {self.gap_stderr:.3%} above the optimum.")
        if self.violation_share > MAX_VIOLATION_SHARE:
            lines.append("The targets are not being followed, so the cost holds only under these penalties.")
        for name, count in self.breach_counts.items():
            largest = np.nanmax(self.breaches[name])
            lines.append(
                f'"{name}" is breached in {count:,} scenarios' + (f", by up to {largest:.4g}." if count else ".")
            )
        if self.unproved:
            lines.append(
                f"In {self.unproved:,} scenarios a solver reached a limit: actions are feasible, not proved best."
            )
        if self.skipped:
            lines.append(f"{self.skipped:,} scenarios could not be solved, and are left out.")
        return "\n".join(lines)


def violation_share(cost: float, penalty: float) -> float:
    return penalty / (abs(cost) + penalty) if penalty else 0.0


def evaluate(
    problem: Problem,
    policy: Any,
    scenarios: Any,
    policy_state: str = "realized",
    *,
    probabilities: Any = None,
    risk: CVaR | None = None,
    initial_state: Any = None,
    first_stage: int | None = None,
    bound: Bound | None = None,
    on_failure: str = "raise",
    distributed: bool = True,
) -> Report:
    """Run `policy`, in evaluation mode, one stage at a time through `scenarios` `[B, T, W]`.

    Args:
        probabilities: `[B]`, of the scenarios, as for a whole tree. By default they are equally likely.
        risk: makes the report's `cost` that measure in place of the mean.
        bound: a lower bound of this problem, for the report's `gap`.
        distributed: whether the ranks of a process group share the work. All must then pass the same scenarios.

    The other arguments are those of `rollout`.
    """
    measure, ranks = check_risk(risk), Ranks(distributed)
    if bound is not None:
        if not isinstance(bound, Bound):
            raise ModelError(f"bound must be what ms.lower_bound returns, but is a {type(bound).__name__}")
        if first_stage:
            raise ModelError("a bound holds from the problem's first stage; leave out bound or first_stage")
        bound.check(problem, measure)

    def checked() -> tuple[Journey, np.ndarray | None]:
        journey = plan_journey(problem, policy, scenarios, initial_state, first_stage, policy_state, on_failure)
        return journey, _check_probabilities(probabilities, len(journey.scenarios))

    remedy = "pass the same ones on every rank, or distributed=False to judge each rank's own"
    journey, chances = ranks.agree(checked, lambda found: (found[0].scenarios, found[0].initial, found[1]), remedy)
    report, failure = simulate(journey, policy, 1, ranks)
    if failure and np.isnan(report.costs if chances is None else report.costs[chances > 0]).all():
        raise failure
    report = replace(report, risk=measure, probabilities=chances)
    if bound is not None:
        gap, stderr = bound.gap(journey.scenarios, report.states, report.costs, chances)
        report = replace(report, gap=gap, gap_stderr=stderr)
    return report


def perfect_foresight(problem: Problem, scenarios: Any, *, initial_state: Any = None) -> np.ndarray:
    """`[B]`: each scenario's least cost if it were known from the start. No policy can do better.

    It warns where that is not proved: if a solver reached a limit, or the stages are not convex.
    """
    journey = plan_journey(problem, None, scenarios, initial_state)
    free = journey.problem.foreseen
    report = without_targets(journey._replace(problem=free), free.horizon, Ranks(shared=False))
    if report.unproved:
        cause = f"the solver reached a limit in {report.unproved:,} scenarios"
    elif not free.backend(0, free.horizon).is_global:
        cause = "the stages are not known to be convex, and their optimum is a local one"
    else:
        return report.costs
    warnings.warn(f"these costs can be reached with foresight, but are no lower bound: {cause}", stacklevel=2)
    return report.costs


def myopic(problem: Problem, scenarios: Any, *, initial_state: Any = None) -> np.ndarray:
    """`[B]`: each scenario's cost if every stage minds only its own. A good policy does better on average."""
    journey = plan_journey(check_problem(problem).with_penalty(0.0), None, scenarios, initial_state)
    report = without_targets(journey, 1, Ranks(shared=False))
    if report.unproved:
        warnings.warn(
            f"the solver reached a limit in {report.unproved:,} scenarios: their actions are feasible, not proved best",
            stacklevel=2,
        )
    return report.costs


def without_targets(journey: Journey, window: int, ranks: Ranks) -> Report:
    """The report of a `journey` whose problem has no penalties."""
    targets = torch.zeros((), dtype=torch.float64).expand(*journey.scenarios.shape[:2], journey.problem.state_size)
    return simulate(journey, targets, window, ranks)[0]


def simulate(journey: Journey, policy: Any, window: int, ranks: Ranks) -> tuple[Report, Exception | None]:
    """The report, computed a part of the scenarios at a time, and the first failure that was skipped."""
    problem, count = journey.problem, len(journey.scenarios)
    if not count:
        raise ModelError("there are no scenarios to take a cost over")
    if is_fixed(policy) and len(policy) != count:
        raise ModelError(f"there are targets for {len(policy)} scenarios, but {count} scenarios")
    chunk = int(np.clip(_CHUNK_BYTES // problem.bytes_per_scenario(window), min(thread_count(), count), _MAX_CHUNK))
    soft = list({name: None for form in dict.fromkeys(problem.forms[journey.stage :]) for name in form.breaches})
    mine = ranks.share(count)

    @torch.no_grad()
    def run(samples: range) -> tuple[list[np.ndarray], Exception | None]:
        path = journey.run(policy[samples.start : samples.stop] if is_fixed(policy) else policy, window, samples)
        states = path.states.masked_fill(path.failed[:, None, None], torch.nan)
        fields = [path.cost.sum(1), path.penalty.sum(1), states, path.status, *map(path.breach, soft)]
        return [tensor.numpy() for tensor in fields], path.failure

    with in_mode(policy, training=False):
        gathered = ranks.gather(lambda: [run(mine[start : start + chunk]) for start in range(0, len(mine), chunk)])
    parts, failures = zip(*(result for results in gathered for result in results), strict=True)
    costs, penalties, states, status, *sizes = map(np.concatenate, zip(*parts, strict=True))
    report = Report(
        costs=costs,
        penalties=penalties,
        states=states,
        breaches=dict(zip(soft, sizes, strict=True)),
        state_names=problem.state_names,
        status=status,
        breach_tolerances=_breach_tolerances(problem),
    )
    return report, next(filter(None, failures), None)


def _breach_tolerances(problem: Problem) -> dict[str, float]:
    tolerances: dict[str, float] = {}
    for form in set(problem.forms):
        share = _LINEAR_TOLERANCE if form.is_linear and not problem.penalty_l2.any() else _CURVED_TOLERANCE
        for name, columns in form.breaches.items():
            tolerances[name] = max(tolerances.get(name, 0.0), share * float(form.sizes[columns].sum()))
    return tolerances


def _check_probabilities(probabilities: Any, count: int) -> np.ndarray | None:
    if probabilities is None:
        return None
    chances = finite_numbers(probabilities, "a probability")
    if chances.shape != (count,):
        raise ModelError(f"there are {count} scenarios, but probabilities of shape {list(chances.shape)}")
    if chances.min(initial=0) < 0 or abs(chances.sum() - 1) > SUM_TOLERANCE:
        raise ModelError(
            f"probabilities must not be negative and must sum to one, but the least is {chances.min(initial=1):.10g} "
            f"and they sum to {chances.sum():.10g}"
        )
    return chances
