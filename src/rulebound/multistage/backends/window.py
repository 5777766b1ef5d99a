"""What a solver must offer a rollout: a window of stages goes in; solutions, duals and their derivatives come out.

With `k` stages, `n` states and `W` uncertainties, a window's problem is

    minimise  Σ_j discount^j · (cost_j + Σ_i penalty_i · |miss_ji| + penalty_l2_i · miss_ji²)

where `miss_j` is stage `j`'s outgoing state minus its target, over the states that the stage steers, and each stage's
outgoing state is the next one's incoming state. Everything here is a float64 NumPy array, but for the
uncertainty, which keeps the dtype that it came in.
"""

import functools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from rulebound.modeling.form import size_of
from rulebound.modeling.precision import SINGLE, data_rounding, precision_of
from rulebound.multistage.model.form import StageForm
from rulebound.solvers.interface import WarmStart
from rulebound.solvers.rescaling import Rounding

_RARE = 1e-6  # Of an uncertainty's usual size.
_NONLINEAR_TOLERANCE = 1e-8  # Of a row's terms. Linear rows hold to the check's own 1e-10.


class Inputs(NamedTuple):
    """What varies from one solve of a window to the next."""

    incoming: np.ndarray  # [B, n]
    targets: np.ndarray  # [B, k, n]
    uncertainty: np.ndarray  # [B, k, W]

    def sample(self, index: int) -> "Inputs":
        """One sample, as a batch of one."""
        return Inputs(*(field[index : index + 1].copy() for field in self))


Inputs.__module__ = "rulebound.stored"


def _expected_uncertainty(form: StageForm) -> np.ndarray:
    """`[W]`: how large each would have to be to match the other terms in its rows, or one if it is in none."""
    sizes = dict.fromkeys(form.parameters[: sum(map(math.prod, form.uncertainty_shapes.values()))], 0.0)
    for row in form.rows:
        for symbol in sizes.keys() & row.term.coefficients.keys():
            sizes[symbol] = max(sizes[symbol], size_of(row.term, form.atom_sizes) / abs(row.term.coefficients[symbol]))
    return np.array([size or 1.0 for size in sizes.values()])


def _was_float32(values: np.ndarray) -> np.ndarray:
    """Whether each number is a fraction that fills the digits of a float32 and no more. States are kept in float64."""
    digits = np.frexp(values)[0]
    return (digits * 2**24 % 1 == 0) & (digits * 2**16 % 1 != 0) & (values % 1 != 0)


def passes(form: StageForm, values: np.ndarray, uncertainty: np.ndarray) -> np.ndarray:
    """`[B]`: whether the columns' `values` obey the stage as it was written."""
    precision = precision_of(uncertainty)
    return form.check.passes(values, uncertainty, form.sizes, precision, nonlinear_tolerance=_NONLINEAR_TOLERANCE)


@dataclass(frozen=True, eq=False)
class Window:
    """What stays the same. `nominal` is a typical batch of one, for scaling and for cold starts."""

    forms: tuple[StageForm, ...]
    discount: float
    penalty: np.ndarray  # [n]
    penalty_l2: np.ndarray  # [n]
    nominal: Inputs
    solver_options: Mapping[str, Any]
    integers: str = "fixed"  # In gradients they are "fixed" or "relaxed"; calibration may have them "ignored".
    is_sampled: bool = True  # Whether the sizes have seen the uncertainties, or only zeros in their place.

    def rounding(self, inputs: Inputs, amplification: np.ndarray, sample: int) -> Rounding | None:
        """How far a solver may move a sample's parameters `[p]`, which begin with its state, if nothing else helps.

        That is half of what the check allows. The state carries the rounding of all earlier uncertainties, or its own.
        Each other parameter carries `amplification` `[p]` times that of an uncertainty.
        """
        form, share = self.forms[0], data_rounding(precision_of(inputs.uncertainty)) / 2
        amounts, n = np.zeros(len(amplification)), form.state_size
        shares = np.maximum(share, _was_float32(inputs.incoming[sample]) * data_rounding(SINGLE) / 2)
        amounts[:n] = shares * np.maximum(form.sizes[:n], np.abs(inputs.incoming[sample])) * ~form.integer[n : 2 * n]
        return Rounding(share * amplification, amounts) if share or amounts.any() else None

    def is_unusual(self, inputs: Inputs, share: float) -> np.ndarray | None:
        """`[B]`: whether an uncertainty is so far below what the sizes expect that tolerances would swallow it.

        Without a sampler, that is `share` of its rows. None means that no sample has one.
        """
        magnitudes = np.abs(inputs.uncertainty)
        is_small = magnitudes < (self._rare if self.is_sampled else share * self._expected)
        if not np.count_nonzero(is_small):
            return None
        is_small &= magnitudes > 0
        return is_small.any((1, 2)) if np.count_nonzero(is_small) else None

    @functools.cached_property
    def _expected(self) -> np.ndarray:
        """`[k, W]`, from the rows alone."""
        return np.array([form.derive(_expected_uncertainty) for form in self.forms])

    @functools.cached_property
    def _rare(self) -> np.ndarray:
        """`[1, k, W]`, from the sampler's draws."""
        width = self.nominal.uncertainty.shape[2]
        sizes = [[form.atom_sizes[symbol] for symbol in form.parameters[:width]] for form in self.forms]
        return _RARE * np.array([sizes])

    def steered(self, j: int) -> np.ndarray:
        """The states whose misses are penalised in stage `j`."""
        return np.flatnonzero(self.forms[j].steered & (self.penalty + self.penalty_l2 > 0))


class Solved(ABC):
    """A batch of solves. Samples with no point hold finite numbers of no meaning, and get no gradient."""

    status: np.ndarray  # [B]. Those that are OPTIMAL or FEASIBLE have points, which have passed the check.
    states: np.ndarray  # [B, k, n], outgoing, within their bounds, and whole where they are integer.
    cost: np.ndarray  # [B, k], neither discounted nor penalised.
    warm_start: WarmStart | None = None  # For the same samples' next solve on the same back end.

    @abstractmethod
    def values(self, j: int, columns: np.ndarray) -> np.ndarray:
        """`[B, len(columns)]`: the solution at these columns of stage `j`'s form."""

    @abstractmethod
    def duals(self, j: int, rows: np.ndarray) -> np.ndarray:
        """`[B, len(rows)]`: how the optimum, in stage `j`'s money, moves with `b` in each row `term <= b` or `== b`."""

    @abstractmethod
    def state_prices(self) -> np.ndarray:
        """`[B, k, n]`: how the optimum, in each stage's money, moves with a gift to that stage's incoming state."""

    @abstractmethod
    def pull_back(
        self, states: np.ndarray, cost: np.ndarray, values: Mapping[int, np.ndarray] | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """From gradients in `states`, `cost` and, for some `j`, all columns of stage `j`, those in the inputs.

        Returns `[B, n]` for the incoming state and `[B, k, n]` for the targets.
        """

    def take_warm_start(self) -> WarmStart | None:
        """`warm_start`, which is then forgotten: a long rollout must not keep every basis."""
        warm_start, self.warm_start = self.warm_start, None
        return warm_start

    def message(self, sample: int) -> str:
        """The solver's own words about a failure."""
        return ""


class Backend(ABC):
    """Solves one window for batch after batch. No sample's result may depend on the others, or on earlier calls."""

    seconds: float  # A rough time for one solve, from the window's size alone. Default batch sizes follow it.
    is_global = True  # Whether an OPTIMAL answer is the best of all, and not only of those near it.
    suffix = ".lp"  # Of a file that `write` can write.

    def __init__(self, window: Window) -> None:
        self.window = window

    @abstractmethod
    def solve(self, inputs: Inputs, warm_start: WarmStart | None, gradient: bool) -> Solved:
        """Solve each sample. `warm_start` may be overwritten, and `pull_back` is called only if `gradient` is set."""

    def adopt(self, other: "Backend", warm_start: WarmStart) -> WarmStart | None:
        """A warm start made from that of `other`, which it may overwrite; or None if that is of no use here."""
        return None

    def start_near(self, centre: Inputs) -> None:  # noqa: B027
        """Later solves lie around this one sample, and may start from its solution."""

    @abstractmethod
    def fingerprint(self) -> str:
        """Equal for two back ends, in any process, only if the warm starts of one are safe in the other."""

    @abstractmethod
    def explain(self, inputs: Inputs, status: int, first_stage: int) -> str:
        """For one sample, the constraints that conflict if it is infeasible, or what runs off if it is unbounded."""

    @abstractmethod
    def write(self, inputs: Inputs, file: str | os.PathLike) -> None:
        """Write one sample's problem to a file."""
