"""A CVXPY problem as a model. CVXPY reduces it to cones, whose data are affine in the parameters."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cvxpy as cp
import numpy as np
from cvxpy import constraints as kinds
from cvxpy.reductions.solvers.conic_solvers.clarabel_conif import CLARABEL
from cvxpy.utilities.scopes import quad_form_dpp_scope
from scipy import sparse

from rulebound.errors import ModelError
from rulebound.modeling.expressions import Expression
from rulebound.modeling.formulas import Row
from rulebound.modeling.memberships import Membership
from rulebound.modeling.terms import Apply, Term, apply, weighted_sum
from rulebound.modeling.text import shorten
from rulebound.programs.cones import EXPONENTIAL, POWER
from rulebound.projection.model import DisjunctiveModel
from rulebound.projection.options import RESERVED_NAMES

_SYMMETRIC = ("symmetric", "PSD", "NSD")
_PACKED = (*_SYMMETRIC, "diag", "sparsity")  # CVXPY keeps only some entries of such a leaf.
_COMPARISONS = (kinds.Equality, kinds.Inequality, kinds.Zero, kinds.NonNeg)


class _Reader(CLARABEL):
    """The last step of CVXPY's reductions. It takes semidefinite cones too, so that they can be refused by name."""

    MIP_CAPABLE = REQUIRES_PARAM_TENSORS = True
    SUPPORTED_CONSTRAINTS = MI_SUPPORTED_CONSTRAINTS = [  # noqa: RUF012
        kind for kind in CLARABEL.SUPPORTED_CONSTRAINTS if kind is not kinds.PowConeND
    ]

    def name(self) -> str:
        return "RULEBOUND"

    def apply(self, problem: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        return {cp.settings.PARAM_PROB: problem}, {}


class Wanted(NamedTuple):
    """Where a variable's entries are: among the outputs from `first` on, or in the duals of the constraint `name`."""

    shape: tuple[int, ...]
    first: int = 0
    name: str | None = None


def read_problem(
    problem: cp.Problem, parameters: Sequence[cp.Parameter], variables: Sequence[cp.Variable], gp: bool
) -> tuple[DisjunctiveModel, list[Wanted], list[bool]]:
    """The model, where each of `variables` is, and which of its parameters are logarithms.

    With `gp`, all of its outputs are logarithms.
    """
    _check(problem, parameters, variables, gp)
    dense_copies = {v.id: cp.Variable(v.shape) for v in variables if _has(v, _PACKED)}
    ties = [dense_copies[v.id] == v for v in variables if v.id in dense_copies]
    with quad_form_dpp_scope():
        whole = cp.Problem(problem.objective, [*problem.constraints, *ties])
        reduced, chain, _ = whole.get_problem_data(_Reader(), gp=gp, enforce_dpp=True)
    program, columns, places = reduced[cp.settings.PARAM_PROB], chain.compose_var_id_map(), chain.compose_param_id_map()
    if program.cone_dims.psd:
        raise ModelError(
            "this problem needs a semidefinite cone (PSD, as from >>, log_det, lambda_max or a matrix norm). The cones "
            "that rulebound solves are linear, second-order, exponential and power cones."
        )
    firsts = {v.id: program.var_id_to_col.get(columns.get(v.id, [v.id])[0]) for v in whole.variables()}
    model = _model(program, _output_names(program.x.size, whole.variables(), firsts, gp))
    data = _data(model, program, parameters, places)
    _add_objective(model, program, data)
    owners, names = _owners(problem), {own.id: f"constraints[{k}]" for k, own in enumerate(problem.constraints)}
    _add_rows(model, program, data, names, {owners[v.id].id for v in variables if v.id in owners})
    is_logged = [gp and p.id in places for p in parameters]
    for parameter, name, own in zip(parameters, model.parameters, is_logged, strict=True):
        if not own:
            _require_sign(model, name, parameter)
    wanted = [
        Wanted(v.shape, name=names[owners[v.id].id]) if v.id in owners else Wanted(v.shape, firsts[v.id])
        for v in (dense_copies.get(v.id, v) for v in variables)
    ]
    return model, wanted, is_logged


def _owners(problem: cp.Problem) -> dict[int, Any]:
    """The constraint of each dual variable."""
    return {dual.id: constraint for constraint in problem.constraints for dual in constraint.dual_variables}


def _has(leaf: Any, attributes: Sequence[str]) -> bool:
    return any(leaf.attributes.get(name) is not None and leaf.attributes[name] is not False for name in attributes)


def _check(problem: cp.Problem, parameters: Sequence[Any], variables: Sequence[Any], gp: bool) -> None:
    if not isinstance(problem, cp.Problem) or not all(isinstance(own, list | tuple) for own in (parameters, variables)):
        raise ModelError("CvxpyLayer takes a cvxpy.Problem, a list of its parameters and a list of its variables")
    is_dpp: Any = problem.is_dpp
    if not (is_dpp("dgp") if gp else is_dpp(quad_form_dpp="qp")):
        raise ModelError("the problem must be DPP: convex by CVXPY's rules, with its parameters entering affinely")
    if sorted(getattr(p, "id", -1) for p in parameters) != sorted(p.id for p in problem.parameters()):
        known = shorten(", ".join(p.name() for p in problem.parameters())) or "none"
        raise ModelError(f"`parameters` must list each parameter of the problem once; they are: {known}")
    own, owners = {v.id for v in problem.variables()}, _owners(problem)
    for variable in variables:
        if (key := getattr(variable, "id", -1)) not in own and key not in owners:
            raise ModelError(f"{variable} is not a variable of the problem, nor the dual of one of its constraints")
        if key in owners and not isinstance(owners[key], _COMPARISONS):
            raise ModelError(
                f"the dual of a constraint of the kind {type(owners[key]).__name__} cannot be returned. Write it with "
                "<=, >= or ==, as in cp.norm(x) <= t."
            )
    for leaf in (*problem.parameters(), *problem.variables()):
        if leaf.is_complex():
            raise ModelError(f"{leaf.name()} is complex; write its real and imaginary parts apart")


def _output_names(count: int, variables: Sequence[Any], firsts: dict[int, int], gp: bool) -> list[str] | int:
    """Those of CVXPY's variables, for messages; or just their number, if names repeat."""
    names = [f"auxiliary[{j}]" for j in range(count)]
    for variable in variables:
        if (first := firsts[variable.id]) is not None and not _has(variable, _PACKED):
            indices = (str(list(index[::-1])) if index else "" for index in np.ndindex(variable.shape[::-1]))
            name = f"log {variable.name()}" if gp else variable.name()
            names[first : first + variable.size] = [name + index for index in indices]
    return names if len(set(names)) == count else count


def _model(program: Any, outputs: list[str] | int) -> DisjunctiveModel:
    binary = [int(np.ravel(index)[0]) for index in program.x.boolean_idx]
    whole = [int(np.ravel(index)[0]) for index in program.x.integer_idx]
    model = DisjunctiveModel(outputs, integer=binary + whole)
    lower, upper = model.lower.copy(), model.upper.copy()
    lower[binary], upper[binary] = 0.0, 1.0
    model.set_bounds(lower, upper)
    return model


def _add_objective(model: DisjunctiveModel, program: Any, data: list[Term]) -> None:
    x = model.outputs.terms.tolist()
    cost = _linear_terms(program.q, 1, x, data)[0]
    if program.P is not None:
        products = [left * right for left, right in zip(x, _linear_terms(program.P, len(x), x, data), strict=True)]
        cost += weighted_sum([0.5] * len(x), products)
    model.minimize(Expression(cost))


def _add_rows(model: DisjunctiveModel, program: Any, data: list[Term], names: dict[int, str], kept: set[int]) -> None:
    """Linear rows get the `names` of their constraints' ids. They may become bounds, unless `kept` for their duals."""
    x, dims, lower, upper = model.outputs.terms.tolist(), program.cone_dims, model.lower.copy(), model.upper.copy()
    m = program.A.shape[0] // (len(x) + 1) if program.A is not None else 0
    remaining, start = iter(_linear_terms(program.A, m, x, data) if m else []), 0
    groups: dict[str, list[Row]] = {}
    for constraint in program.constraints:
        if start == dims.zero + dims.nonneg:
            break
        terms = itertools.islice(remaining, constraint.size)
        if start < dims.zero:
            rows = [Row(term, "==") for term in terms]
        else:
            rows = []
            for term in terms:
                became_bound = constraint.id not in kept and _apply_as_bound(term, lower, upper)
                if not became_bound:
                    rows.append(Row(-term, "<=", flipped=True))
        rows = rows if constraint.id in kept else list(map(_upright, rows))
        groups.setdefault(names.get(constraint.id, "CVXPY's own rows"), []).extend(rows)
        start += constraint.size
    model.set_bounds(lower, upper)
    for name, rows in groups.items():
        model.add(rows, name=name)
    balls = [list(itertools.islice(remaining, size)) for size in dims.soc]
    model.add([Row(apply("norm", *entries) - tip, "<=") for tip, *entries in balls], name="second-order cones")
    for kind, power in [(EXPONENTIAL, 0.0)] * dims.exp + [(POWER, float(alpha)) for alpha in dims.p3d]:
        model._add_cone(Membership(kind, tuple(itertools.islice(remaining, 3)), power))
    assert next(remaining, None) is None, "CVXPY gave rows of a cone that was not asked for"


def _require_sign(model: DisjunctiveModel, name: str, parameter: cp.Parameter) -> None:
    """CVXPY's reductions rely on a parameter's declared sign. With the other one, they give another problem."""
    if parameter.is_nonneg() or parameter.is_nonpos():
        excess = -model.parameters[name] if parameter.is_nonneg() else model.parameters[name]
        model.add((excess.max() if parameter.size > 1 else excess) <= 0, name=f"the declared sign of {name}")


def _upright(row: Row) -> Row:
    """With a positive first coefficient when it is printed. That may change the sign of its dual."""
    is_negative = next((weight < 0 for atom, weight in row.term.coefficients.items() if atom.degree), False)
    return Row(-row.term, "==") if is_negative and row.sense == "==" else Row(row.term, row.sense, is_negative)


def _data(model: DisjunctiveModel, program: Any, parameters: Sequence[Any], places: dict[int, list[int]]) -> list[Term]:
    """Declare the parameters, and return a term for each entry of CVXPY's vector of them, whose last is one."""
    data = {program.total_param_size: Term({}, 1.0)}
    for k, parameter in enumerate(parameters):
        name = parameter.name()
        is_own = name.isidentifier() and not name.startswith(cp.settings.PARAM_PREFIX)
        is_free = name not in RESERVED_NAMES and name not in model.parameters and name not in model.names
        terms = model.parameter(name if is_own and is_free else f"parameters[{k}]", parameter.shape).terms
        place = places.get(parameter.id, [parameter.id])[0]
        for own in {place, parameter.id}.intersection(program.param_id_to_col):
            if program.param_id_to_size[own] == parameter.size:
                entries = terms.ravel("F").tolist()
            elif _has(parameter, _SYMMETRIC) and parameter.ndim == 2:
                entries = terms[np.triu_indices(len(terms))].tolist()
            else:
                raise ModelError(f"the parameter {parameter.name()} is diagonal or sparse; declare only its entries")
            if own != place:  # A geometric program has taken its logarithm, and also has it as an exponent.
                entries = [apply("exp", entry) for entry in entries]
            data |= dict(enumerate(entries, program.param_id_to_col[own]))
    return [data[k] for k in range(program.total_param_size + 1)]


def _linear_terms(tensor: Any, count: int, x: list[Term], data: list[Term]) -> list[Term]:
    """`count` terms. The tensor has a row for each of their coefficients, variable by variable with the constants
    last, and a column for each of `data`."""
    entries, factors = sparse.coo_array(tensor), [*x, Term({}, 1.0)]
    entries.sum_duplicates()
    coefficients: list[dict[Any, float]] = [{} for _ in range(count)]
    columns, rows = np.divmod(entries.row, count)
    for i, j, k, weight in zip(
        rows.tolist(), columns.tolist(), entries.col.tolist(), entries.data.tolist(), strict=True
    ):
        left, right = data[k], factors[j]
        if weight and left.coefficients and right.coefficients:
            coefficients[i][Apply("mul", (left, right))] = weight
        elif weight:
            coefficients[i][next(iter(left.coefficients or right.coefficients), None)] = weight
    constants = [own.pop(None, 0.0) for own in coefficients]
    return list(map(Term, coefficients, constants))


def _apply_as_bound(term: Term, lower: np.ndarray, upper: np.ndarray) -> bool:
    """If `term >= 0` is a plain bound that leaves its variable a value, apply it. Returns whether it was one."""
    if len(term.coefficients) != 1:
        return False
    ((atom, weight),) = term.coefficients.items()
    if isinstance(atom, Apply) or not atom.degree:
        return False
    j, limit = atom.index, -term.constant / weight + 0.0
    least, most = (max(lower[j], limit), upper[j]) if weight > 0 else (lower[j], min(upper[j], limit))
    if least <= most:
        lower[j], upper[j] = least, most
    return bool(least <= most)
