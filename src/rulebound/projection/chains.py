"""Which solvers a lowered model gets, and within which limits."""

from typing import TYPE_CHECKING, Any

import numpy as np

from rulebound.modeling.precision import DOUBLE, UNIFORM
from rulebound.programs.program import Program
from rulebound.projection.options import Options

if TYPE_CHECKING:
    from rulebound.projection.lowered import Lowered

_DEFAULT_SECONDS = 5.0  # For HiGHS's search, which counts no work.
_MOST_HIGHS_NODES = 2**31 - 1  # Its options are 32-bit integers.


def needs_branching(program: Program) -> bool:
    """Whether it has choices that HiGHS cannot make."""
    return program.rules is not None or (program.is_curved and bool(program.integer.any()))


def new_chain(lowered: "Lowered", options: Options, inputs: np.ndarray) -> Any:
    """A `Chain`, or what stands in for one, for samples near `inputs`: the parameters and then any predictions."""
    from rulebound.solvers.chain import Chain

    model, program, given = lowered.model, lowered.program, lowered.num_given
    if program.smooth is not None and len(inputs) > given:
        from rulebound.projection.nonlinear import typical_outputs

        inputs = np.append(inputs[:given], typical_outputs(model, inputs[given:]))
    nominal = lowered.theta(inputs[None, given:].copy(), inputs[None, :given], UNIFORM[DOUBLE])[0]
    nominal = np.nan_to_num(nominal, nan=1.0, posinf=1.0, neginf=-1.0)
    if needs_branching(program):
        return _branching(lowered, options, nominal)
    if program.smooth is not None:
        from rulebound.projection.nonlinear import TwoStarts, sized

        program = sized(program, nominal)
        if model.statement.cones:
            return Chain(program, nominal, solver="barrier")
        if model.statement.objective is None:
            return TwoStarts(program, nominal, nominal[given : lowered.num_inputs])
    if program.integer.any():
        return Chain(program, nominal, solver="highs", options=_highs_limits(options))
    return Chain(program, nominal)


def _branching(lowered: "Lowered", options: Options, nominal: np.ndarray) -> Any:
    from rulebound.solvers.branching import Branching, Limits

    gap = options.max_gap
    if gap and lowered.model.statement.objective is None and options.norm == "l2":
        gap = 1 - (1 - gap) ** 2  # The user's gap is in the distance, and the program minimises its square.
    limits = Limits(options.max_nodes, options.max_seconds, gap)
    return Branching(lowered.program, nominal, limits, lowered.model.units.floor)


def _highs_limits(options: Options) -> dict[str, Any]:
    limits: dict[str, Any] = {}
    if options.max_nodes:
        limits["mip_max_nodes"] = int(min(options.max_nodes, _MOST_HIGHS_NODES))
    if options.max_seconds or options.has_default_limits:
        limits["time_limit"] = float(options.max_seconds or _DEFAULT_SECONDS)
    if options.max_gap:
        limits["mip_rel_gap"] = float(options.max_gap)
    return limits
