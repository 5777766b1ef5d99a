"""The linear system behind both a Newton step and a solution's sensitivity:

    ⎡ H + diag(stiffness of the variables)     Jᵀ                                 ⎤
    ⎣ J                                        −diag(1 / stiffness of the rows)   ⎦

A stiffness is multiplier over slack. Given variables do not move. The factors are those of a slightly regularised
matrix, so dependent rows and solutions that are not unique get a least-squares answer and never a singular one.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rulebound._runtime.jit import step
from rulebound.programs.smooth import Outputs
from rulebound.programs.tape import Tape
from rulebound.solvers.barrier.ldl import MAX_ENTRIES, Factors, add_solution, factor, make_factors
from rulebound.solvers.barrier.nlp import Nlp
from rulebound.solvers.sparsity import Pattern, analyse

REGULARISATION = 1e-8  # Without pivoting, a smaller one would cost more digits than it saves.
_FIRST_SHIFT, _LAST_SHIFT, _SHIFT_GROWTH = 1e-7, 1e12, 8.0
_RIGID = 1e300  # The pivot of a given variable: it keeps that still, and `factor` refuses infinity.
_RESIDUAL = 1e-12  # Relative to the right side: refinement stops here.


class Structure(NamedTuple):
    """An `Nlp` as kernels see it."""

    lower: np.ndarray
    upper: np.ndarray
    values: Tape
    derivatives: Tape
    pattern: Pattern
    couples: np.ndarray  # [2, entries]: the two unknowns that each entry of the Jacobian, then of the Hessian, joins.
    places: np.ndarray  # Where each goes in the factors, if it is off the diagonal.


@dataclass
class System:
    """One thread's copy of the system, at one point."""

    nlp: Structure
    point: np.ndarray
    outputs: np.ndarray
    at: Outputs  # Views of `outputs`, like the next.
    entries: np.ndarray  # The Jacobian's and then the Hessian's.
    registers: np.ndarray
    factors: Factors
    stiffness: np.ndarray  # [n + m]; infinite for given variables and equalities.
    diagonal: np.ndarray  # [n + m], apart from the Hessian's.
    right: np.ndarray
    solution: np.ndarray
    residual: np.ndarray
    shift: float = 0.0  # The last positive one that `factor_convex` needed.


def make_structure(nlp: Nlp) -> Structure:
    m, n = nlp.shape
    couples = np.hstack([nlp.functions.jacobian + np.array([[n], [0]]), nlp.functions.hessian])
    given = np.append(nlp.is_given, np.zeros(m, bool))
    kept = ~given[couples].any(0) & (couples[0] != couples[1])
    pattern, kept_places = analyse(
        n + m, couples[0, kept], couples[1, kept], MAX_ENTRIES, "use shorter or sparser windows"
    )
    places = np.full(len(kept), len(pattern.column_rows), np.int32)
    places[kept] = kept_places
    tapes = nlp.values, nlp.derivatives
    return Structure(nlp.lower, nlp.upper, *tapes, pattern, np.ascontiguousarray(couples, np.int32), places)


def make_system(nlp: Nlp, structure: Structure) -> System:
    size, outputs = sum(nlp.shape), np.zeros(nlp.functions.size)
    stiffness, diagonal, right, solution, residual = np.zeros((5, size))
    return System(
        nlp=structure,
        point=np.zeros(size + len(nlp.smooth.weights)),
        outputs=outputs,
        at=nlp.functions.split(outputs),
        entries=outputs[1 + size : 1 + size + len(structure.places)],
        registers=np.zeros(max(structure.values.registers, structure.derivatives.registers)),
        factors=make_factors(structure.pattern),
        stiffness=stiffness,
        diagonal=diagonal,
        right=right,
        solution=solution,
        residual=residual,
    )


@step
def _factor(system: System, shift: float) -> int:
    nlp, factors, n = system.nlp, system.factors, len(system.at.gradient)
    whole = system.residual
    for i in range(len(whole)):
        system.diagonal[i] = system.stiffness[i] + shift if i < n else -1 / system.stiffness[i]
        whole[i] = system.diagonal[i] + (REGULARISATION if i < n else -REGULARISATION)
    for e in range(len(factors.entries)):
        factors.entries[e] = 0.0
    for e in range(len(system.entries)):
        factors.entries[nlp.places[e]] += system.entries[e]
        if nlp.couples[0, e] == nlp.couples[1, e]:
            whole[nlp.couples[0, e]] += system.entries[e]
    for k in range(len(whole)):
        i = nlp.pattern.order[k]
        factors.diagonal[k] = _RIGID if i < n and nlp.lower[i] == nlp.upper[i] else whole[i]
    return factor(nlp.pattern, factors)


@step
def factor_convex(system: System) -> float:
    """Factor, with the Hessian shifted until the system is that of a minimum. Returns the shift, or infinity."""
    shift = 0.0
    while _factor(system, shift) != len(system.at.rows):
        shift = shift * _SHIFT_GROWTH if shift else max(_FIRST_SHIFT, system.shift / 3)
        if shift > _LAST_SHIFT:
            return np.inf
    system.shift = shift or system.shift
    return shift


@step
def find_residual(system: System) -> float:
    """Set `residual` to what `solution` leaves of `right`, and return its size outside the given variables."""
    nlp, residual, solution = system.nlp, system.residual, system.solution
    n = len(system.at.gradient)
    for i in range(len(residual)):
        given = i < n and nlp.lower[i] == nlp.upper[i]
        solution[i] = 0.0 if given else solution[i]
        residual[i] = system.right[i] - (0.0 if given else system.diagonal[i] * solution[i])
    for e in range(len(system.entries)):
        i, j = nlp.couples[0, e], nlp.couples[1, e]
        residual[i] -= system.entries[e] * solution[j]
        if i != j:
            residual[j] -= system.entries[e] * solution[i]
    size = 0.0
    for i in range(len(residual)):
        if i >= n or nlp.lower[i] < nlp.upper[i]:
            size = max(size, abs(residual[i]))
    return size


@step
def solve_refined(system: System, refinements: int) -> None:
    """Solve for `right`. Refinement removes the regularisation's bias wherever the answer is unique."""
    size = 0.0
    for i in range(len(system.right)):
        system.solution[i] = 0.0
        size = max(size, abs(system.right[i]))
    add_solution(system.nlp.pattern, system.factors, system.right, system.solution)
    for _ in range(refinements):
        if find_residual(system) <= _RESIDUAL * size:
            break
        add_solution(system.nlp.pattern, system.factors, system.residual, system.solution)
