"""A form with smooth functions of any kind as a `Program`. Importing this module loads CasADi."""

import functools
from dataclasses import replace
from typing import Any

import casadi
import numpy as np

from rulebound.modeling.cones import ConeWriter
from rulebound.modeling.declarations import Domain
from rulebound.modeling.form import FormBuilder, Origin, size_of
from rulebound.modeling.formulas import Row
from rulebound.modeling.linear_program import Places
from rulebound.modeling.lowering import to_casadi
from rulebound.modeling.memberships import Membership
from rulebound.modeling.terms import Apply, Atom, Term, apply, atoms_of
from rulebound.programs.affine import Affine
from rulebound.programs.cones import EXPONENTIAL
from rulebound.programs.program import INFINITE, Program
from rulebound.programs.smooth import NONLINEAR, Block, Functions, Placed, Smooth
from rulebound.programs.status import FEASIBLE, INFEASIBLE, UNKNOWN
from rulebound.projection.forms import ModelForm
from rulebound.projection.numeric import NumericModel
from rulebound.solvers.barrier.nlp import uneven
from rulebound.solvers.case import Checker
from rulebound.solvers.chain import Chain
from rulebound.solvers.interface import Solution
from rulebound.solvers.task import sample_sizes

_LOOSE = 1e3  # Bounds that are further apart than this many sizes say nothing of an output.


def smooth_program(model: NumericModel, form: ModelForm, places: Places, num_predictions: int) -> Program:
    """Its variables are the form's columns, those of its cones, and θ. Each output starts at its prediction."""
    writer = ConeWriter(FormBuilder(form), 0)
    cost = writer.with_cones(form.cost, None)
    for i, row in enumerate(form.rows):
        if row.sense == "<=":
            writer.builder.rows[i] = Row(writer.with_cones(row.term, form.origins[i]), "<=")
    for cone in model.statement.cones:
        _add_surface(writer.builder, cone)
    form = writer.builder.build(ModelForm, cost=cost)
    sides = {
        symbol: int(side) for symbol, side in zip(form.parameters, model.parameters.open_sides, strict=False) if side
    }
    flags: dict[Atom, Term] = {
        symbol: Term({Apply("not_at_most", (Term({symbol: float(side)}, -INFINITE),)): 1.0})
        for symbol, side in sides.items()
    }
    terms = [form.cost, *(_unless_infinite(row.term, flags, form.atom_sizes) for row in form.rows)]
    inner = [arg for atom in atoms_of(terms) if isinstance(atom, Apply) and atom.degree for arg in atom.args]
    used = sorted({places[atom] for term in terms + inner for atom in term.coefficients if not atom.degree})
    (m, n), atoms = (len(form.rows), len(form.columns)), list(places)

    x, y, weight = casadi.SX.sym("x", n + len(used)), casadi.SX.sym("y", m), casadi.SX.sym("weight")
    entries = x.nonzeros()
    values = {symbol: entries[j] for symbol, j in form.position.items()}
    values |= {atoms[place]: entries[n + k] for k, place in enumerate(used)}  # type: ignore[misc]
    lowered = to_casadi(terms, values)
    block = Block(x, y, weight, len(entries), weight * lowered[0], lowered[1:, 0], casadi.SX(0, 1))

    width, given, outputs = n + len(used), np.zeros(len(used)), np.arange(num_predictions)
    start = np.append(form.start, given)
    start[outputs] = 0.0
    return Program(
        rows=np.zeros(0, np.int64),
        columns=np.zeros(0, np.int64),
        entries=Affine.of([]),
        lower=np.concatenate([form.lower, given, [0.0 if row.sense == "==" else -np.inf for row in form.rows]]),
        upper=np.concatenate([form.upper, given, np.zeros(m)]),
        shift=Affine(np.zeros(width + m), np.arange(n, width), np.array(used, np.int64), np.ones(len(used))),
        cost=Affine.of(np.zeros(width)),
        integer=np.zeros(width, bool),
        sizes=np.concatenate([form.sizes, np.ones(len(used)), np.zeros(m)]),
        smooth=Smooth(
            functions=Functions([Placed(block, np.arange(width), np.arange(m), np.arange(1))], (m, width)),
            weights=np.ones(1),
            start=Affine(start, outputs, len(form.parameters) - num_predictions + outputs, np.ones(num_predictions)),
            cones=writer.cones,
            kind=NONLINEAR,
            is_curved=np.array([row.term.degree > 1 for row in form.rows], bool),
            is_penalty=np.isin(np.arange(width), [j for columns in form.breaches.values() for j in columns]),
            units=np.ones(width + m),
        ),
    )


def sized(program: Program, nominal: np.ndarray) -> Program:
    """`program` with the sizes that its data imply. A breach keeps that of its row, since no linear row tells it."""
    assert program.smooth is not None and program.sizes is not None
    given, guesses = program.shift, program.sizes.copy()
    guesses[given.index] = np.where(nominal[given.parameter] != 0, np.abs(nominal[given.parameter]), 1.0)
    sizes, is_kept = sample_sizes(replace(program, sizes=guesses), nominal), program.smooth.is_penalty.copy()
    is_kept[given.index] = True
    guesses[: len(sizes)] = np.where(is_kept, guesses[: len(sizes)], sizes)
    return replace(program, sizes=guesses)


def _add_surface(builder: FormBuilder, cone: Membership) -> None:
    """Add the smooth rows that a cone comes to, with a bound on each member that they divide by or take a root of."""

    def require(term: Term, sense: str) -> None:
        builder.append(Row(term, sense), Origin(None, Row(term, sense)))

    def copy(member: Term, domain: Domain) -> Term:
        column = builder.column("member", domain, 1.0)
        require(member - column, "==")
        return column

    def positive(member: Term) -> Term:
        return member if member.is_constant and member.constant > 0 else copy(member, Domain(lower=0.0, start=1.0))

    x, y, z = cone.members
    if cone.kind == EXPONENTIAL and y.is_constant and y.constant > 0:
        exponent = x / y if len(x.coefficients) <= 1 else copy(x / y, Domain())  # That keeps the Hessian diagonal.
        require(apply("exp", exponent) * y - z, "<=")
    elif cone.kind == EXPONENTIAL:
        y, z = positive(y), positive(z)
        require(x + y * (apply("log", y) - apply("log", z)), "<=")
    else:
        mean = positive(x) ** cone.power * positive(y) ** (1 - cone.power)
        require(z - mean, "<=")
        require(-z - mean, "<=")


class TwoStarts(Chain):
    """A prediction may lie where a function has no value, or lead to no point. Then `typical` outputs are the start."""

    def __init__(self, program: Program, nominal: np.ndarray, typical: np.ndarray) -> None:
        super().__init__(program, nominal)
        self._typical = typical

    def solve(self, theta: np.ndarray, check: Checker, *args: Any, **keywords: Any) -> Solution:
        solution = super().solve(theta, check, *args, **keywords)
        rescaled = dict(solution.rescaled)
        for b in np.flatnonzero(np.isin(solution.status, (INFEASIBLE, UNKNOWN))).tolist():
            other = self._second.solve(theta[b : b + 1], lambda _, x, b=b: check([b], x))  # type: ignore[misc]
            if other.status[0] <= FEASIBLE or solution.status[b] == UNKNOWN:
                for field, new in zip(solution.arrays, other.arrays, strict=True):
                    field[b] = new[0]
                rescaled[b] = other.rescaled.get(0, self._second.first)
        return solution._replace(rescaled=rescaled)

    @functools.cached_property
    def _second(self) -> Chain:
        smooth = self.program.smooth
        assert smooth is not None
        start = Affine.of(np.append(self._typical, smooth.start.base[len(self._typical) :]))
        return Chain(replace(self.program, smooth=smooth._replace(start=start)), self.first.task.nominal)


def typical_outputs(model: NumericModel, sizes: np.ndarray) -> np.ndarray:
    """A point of these sizes, or within the bounds, for the rows' units to be read at.

    It has no pattern: where all outputs are alike, as at a grid's flat start, rows look flatter than they are.
    """
    lower, upper, shares = model.lower[: len(sizes)], model.upper[: len(sizes)], 0.25 + uneven(len(sizes)) / 2
    is_boxed = upper - lower <= _LOOSE * sizes
    return np.where(is_boxed, lower, 0.0) + shares * np.where(is_boxed, upper - lower, 2 * sizes)


def _unless_infinite(term: Term, flags: dict[Atom, Term], sizes: dict[Atom, float]) -> Term:
    """`term`, but minus its size wherever a flag says that a limit is infinite. No barrier crosses such room."""
    limits = {atom: weight for atom, weight in term.coefficients.items() if atom in flags}
    if not limits:
        return term
    is_absent = apply("max", *(flags[atom] for atom in limits))
    is_present = -is_absent + 1.0
    return (term - Term(limits)) * is_present + Term(limits) * is_present - is_absent * size_of(term, sizes)
