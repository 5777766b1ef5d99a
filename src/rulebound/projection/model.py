"""The rules that a network's outputs must obey, as the user writes them."""

from __future__ import annotations

import copy
import itertools
import math
import numbers
import uuid
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from rulebound._runtime.garbage import no_collections
from rulebound.errors import ModelError
from rulebound.modeling.cases import as_cases
from rulebound.modeling.declarations import Constraint, Domain, read_constraint, read_cost, read_domains
from rulebound.modeling.expressions import Expression, as_numbers, declare
from rulebound.modeling.formulas import (
    AtLeast,
    Comparisons,
    Condition,
    Formula,
    Row,
    as_formula,
    conjuncts,
    is_collection,
)
from rulebound.modeling.hoisting import hoist
from rulebound.modeling.memberships import Membership
from rulebound.modeling.terms import Atom, Symbol, Term, atoms_of
from rulebound.modeling.text import shorten
from rulebound.projection.breaches import Breaches
from rulebound.projection.calls import uncompiled, violation
from rulebound.projection.linear import LinearConstraint, check_maxima, check_row, compare
from rulebound.projection.numeric import NumericModel, compile_model
from rulebound.projection.options import RESERVED_NAMES, Options
from rulebound.projection.projector import Projector
from rulebound.projection.statement import ModelStatement, declare_outputs, symbols_of

MAX_OUTPUTS = 1_000_000
MAX_PARAMETERS = 1_000_000  # Numbers, over all parameters.
_CACHED_PROJECTORS = 8
_NO_OBJECTIVE = "this model has no objective; call model.minimize(...) first, or project onto it with rb.project"
_NO_DISTANCE = (
    "this model has an objective in place of the distance, so it takes no prediction; use rb.solve or "
    "rb.OptimizationLayer"
)


class DisjunctiveModel:
    """Bounds, constraints and logical rules on a vector of outputs, and on any further variables.

    Args:
        outputs: how many there are, or their names.
        scale: the unit in which each output's distance is measured: a number, a vector, or a dict by name.
        integer: the outputs that are whole numbers: names, positions, a mask, or True for all.

    >>> model = DisjunctiveModel(2)
    >>> model.set_bounds(lower=0, upper=1)
    >>> y = model.outputs
    >>> model.add(y[0] + y[1] >= 0.8)
    >>> model.add((y[0] <= 0.25) | (y[0] >= 0.75), name="split")
    """

    __module__ = "rulebound"

    def __init__(self, outputs: int | Sequence[str], *, scale: Any = 1.0, integer: Any = ()) -> None:
        owner, names = uuid.uuid4().hex, _output_names(outputs)
        self._set_outputs(owner, names, declare_outputs(names, owner), not isinstance(outputs, numbers.Integral))
        self.scale = self._per_output(scale, np.ones(self.num_outputs), "scale")
        if not (np.isfinite(self.scale) & (self.scale > 0)).all():
            raise ModelError(f"every scale must be positive and finite, but got {shorten(repr(scale))}")
        self.integer = self._mask(integer)
        self.lower = self._per_output(-np.inf, self.scale, "lower")
        self.upper = self._per_output(np.inf, self.scale, "upper")
        self.parameters: dict[str, Expression] = {}
        self.constraints: dict[str, Formula] = {}
        self.rules: dict[str, Formula] = {}
        self.variables: dict[str, Expression] = {}
        self._domains: list[Domain] = []  # Of the variables' entries.
        self._soft: dict[str, tuple[Formula, np.ndarray]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._objective: Term | None = None
        self._maximizes = False
        self._cones: list[Membership] = []
        self._parameter_symbols: dict[Atom, None] = {}
        self._numeric: NumericModel | None = None
        self._breaches: Breaches | None = None
        self._projectors: dict[Options | None, Projector] = {}

    def _set_outputs(self, owner: str, names: tuple[str, ...], symbols: Mapping[Atom, int], is_named: bool) -> None:
        self._owner, self.names, self.num_outputs, self._is_named = owner, names, len(names), is_named
        self._output_symbols = dict(symbols)  # It gains any others that stand for the same columns.
        terms = [Term({symbol: 1.0}) for symbol in itertools.islice(symbols, len(names))]
        self.outputs = Expression(np.array(terms), names if is_named else ())

    def set_bounds(self, lower: Any = None, upper: Any = None) -> None:
        """Replace the lower bounds, the upper bounds or both: a number, a vector or a dict by name."""
        new_lower = self.lower if lower is None else self._per_output(lower, self.lower, "lower")
        new_upper = self.upper if upper is None else self._per_output(upper, self.upper, "upper")
        is_empty = (new_lower > new_upper) | (new_lower == np.inf) | (new_upper == -np.inf)
        if is_empty.any():
            i = is_empty.argmax()
            raise ModelError(f"{self.names[i]} has no value between its bounds, {new_lower[i]} and {new_upper[i]}")
        self.lower, self.upper = new_lower, new_upper
        self._forget()

    def parameter(self, name: str, shape: int | tuple[int, ...] | None = None) -> Expression:
        """A value that comes with each sample, by keyword. A scalar by default; the same name gives the same one."""
        if name in self.parameters:
            known = self.parameters[name]
            if shape is not None and tuple(np.atleast_1d(shape)) != known.shape:
                raise ModelError(f'parameter "{name}" was declared with shape {known.shape}, and now with {shape}')
            return known
        _check_not_reserved(name)
        self._check_new(name)
        shape, start = () if shape is None else shape, len(self._parameter_symbols)
        if start + np.prod(shape, dtype=float) > MAX_PARAMETERS:
            raise ModelError(f'parameter "{name}" of shape {shape} passes the limit of {MAX_PARAMETERS:,} numbers')
        self.parameters[name], symbols = declare(name, shape, self._owner, start, decision=False)
        self._parameter_symbols |= dict.fromkeys(symbols)
        self._forget()
        return self.parameters[name]

    def variable(
        self,
        name: str,
        shape: int | tuple[int, ...] = (),
        *,
        lower: Any = None,
        upper: Any = None,
        integer: Any = False,
        start: Any = None,
    ) -> Expression:
        """A decision that is not an output: it has no prediction, and lies outside the distance.

        A bound is a number, an array or an expression. A nonlinear solver sets out from `start`.
        """
        self._check_new(name)
        first = self.num_outputs + len(self._domains)
        if first + as_numbers(shape, f'the shape of "{name}"').prod() > MAX_OUTPUTS:
            raise ModelError(f'"{name}" of shape {shape} passes the limit of {MAX_OUTPUTS:,} outputs and variables')
        declared, symbols = declare(name, shape, self._owner, first, decision=True)
        domains = read_domains(name, declared, lower, upper, integer, start)
        limits = [declared >= lower] if isinstance(lower, Expression) else []
        limits += [declared <= upper] if isinstance(upper, Expression) else []
        for limit in (value for value in (lower, upper) if isinstance(value, Expression)):
            self._check_symbols(limit.terms.flat, limit)
        self.variables[name] = declared
        self._domains += domains
        self._output_symbols |= {symbol: symbol.index for symbol in symbols}
        self._forget()
        self.add(limits)
        return declared

    def add(self, condition: Any, name: str | None = None, *, soft: Any = None) -> None:
        """Require a comparison, a logical formula, or each of a list of them.

        Comparisons, and "and"s of them, are constraints. Anything else is one rule. In a list, the rule at position i
        is named `name[i]`. With `soft=price` a constraint may be broken, at that cost for each unit of breach.
        """
        is_list = is_collection(condition)
        written = list(map(as_formula, condition)) if is_list else [as_formula(condition)]
        if soft is not None:
            self._add_soft(read_constraint(condition, as_formula(written), name, soft))
            return
        is_plain = self._are_plain(written)
        members = written if is_plain else [as_cases(member) for member in written]
        if not is_list and members[0] is not written[0] and not _is_choice(written[0]):
            members = list(map(as_cases, conjuncts(written[0])))  # As in `abs(y) >= 1`, each entry is a rule.
            is_list = not isinstance(written[0], Row)
        if is_list:
            self._add_list(members, name, is_plain)
        else:
            self._add_one(condition, members[0], name, is_plain)

    def minimize(self, cost: Any) -> None:
        """Put `cost` in place of the distance, and of any earlier objective. `rb.solve` then solves the model."""
        self._set_objective(read_cost(cost), maximizes=False)

    def maximize(self, reward: Any) -> None:
        """As `minimize`, for something to be made large. The prices of soft constraints are taken off it."""
        self._set_objective(read_cost(reward), maximizes=True)

    def add_linear_constraint(self, a: Any, sense: str | None = None, b: Any = None, name: str | None = None) -> None:
        """Require `a·y (sense) b`, where `a` may be a matrix; or, given one argument, that constraint."""
        if sense is None and b is None:
            self.add(a, name)
        elif getattr(a, "ndim", None) == 2 or (isinstance(a, list) and a and isinstance(a[0], list)):
            self.add(compare(Expression(self.outputs.terms).__rmatmul__(a), sense, b), name)
        else:
            self.add(LinearConstraint(a, sense, b), name)

    def add_disjunction(self, *disjuncts: Any, name: str | None = None) -> None:
        """Require one of `disjuncts`, each a list of constraints that hold together."""
        if not disjuncts:
            raise ModelError("a disjunction needs at least one disjunct")
        if len(disjuncts) == 1 and isinstance(disjuncts[0], list | tuple) and any(map(is_collection, disjuncts[0])):
            raise ModelError(
                "each disjunct is an argument of its own; for a list of them write add_disjunction(*lists)"
            )
        self._include([(name, as_cases(AtLeast(1, map(as_formula, disjuncts))), True)])

    @uncompiled
    def violation(self, y: Any, /, **parameters: Any) -> Any:
        """The worst breach of any bound, constraint or rule, for each sample of `y[..., n]`, in that row's units.

        A rule's breach is that of its nearest alternative. Tensors give a tensor with gradients, fit for a penalty.
        Any variables come by keyword, like the parameters. Soft constraints do not count.
        """
        numeric = self.numeric()
        if not (self.variables or numeric.curved):
            return violation(numeric, y, parameters)
        self._breaches = self._breaches or Breaches(numeric)
        return self._breaches.worst(y, parameters)

    def statement(self) -> ModelStatement:
        """A snapshot of the model as written."""
        lower, upper, integer, starts = np.array(self._domains, float).reshape(-1, 4).T
        return ModelStatement(
            owner=self._owner,
            names=self.names,
            is_named=self._is_named,
            scale=np.append(self.scale, np.ones(len(lower))),
            integer=np.append(self.integer, integer > 0),
            lower=np.append(self.lower, lower),
            upper=np.append(self.upper, upper),
            outputs=dict(self._output_symbols),
            parameters=dict(self.parameters),
            constraints=dict(self.constraints),
            rules=dict(self.rules),
            variables=dict(self.variables),
            soft=dict(self._soft),
            shapes=dict(self._shapes),
            starts={self.num_outputs + j: start for j, start in enumerate(starts.tolist()) if not math.isnan(start)},
            objective=self._objective,
            maximizes=self._maximizes,
            cones=tuple(self._cones),
        )

    def numeric(self) -> NumericModel:
        """A snapshot of the model as arrays."""
        if self._numeric is None:
            self._numeric = compile_model(self.statement())
        return self._numeric

    def projector(self, options: Options | None, has_objective: bool = False) -> Projector:
        """The compiled projection for `options`, kept until the model changes. The caller says what it expects.

        None stands for the defaults of `project`, and is quicker to look up.
        """
        if has_objective != (self._objective is not None):
            raise ModelError(_NO_OBJECTIVE if has_objective else _NO_DISTANCE)
        projector = self._projectors.get(options)
        if projector is None:
            for name in self.parameters:  # A stored model may be older than an option.
                _check_not_reserved(name)
            if len(self._projectors) == _CACHED_PROJECTORS:
                del self._projectors[next(iter(self._projectors))]
            with no_collections():
                projector = self._projectors[options] = Projector(self.numeric(), options or Options(on_failure="nan"))
        return projector

    def __getstate__(self) -> dict[str, Any]:
        return self.statement().to_plain()

    def __setstate__(self, state: dict[str, Any]) -> None:
        written = ModelStatement.from_plain(state)
        self._set_outputs(written.owner, written.names, written.outputs, written.is_named)
        n, columns = self.num_outputs, (written.lower, written.upper, written.integer)
        self.scale, self.lower, self.upper, self.integer = (values[:n].copy() for values in (written.scale, *columns))
        starts = [written.starts.get(column, np.nan) for column in range(n, len(written.lower))]
        self._domains = list(map(Domain, *(values[n:].tolist() for values in columns), starts))
        self.variables, self._soft, self._shapes = dict(written.variables), dict(written.soft), dict(written.shapes)
        self._objective, self._maximizes, self._cones = written.objective, written.maximizes, list(written.cones)
        self.scale.flags.writeable = self.lower.flags.writeable = self.upper.flags.writeable = False
        self.parameters = dict(written.parameters)
        self.constraints, self.rules = dict(written.constraints), dict(written.rules)
        self._parameter_symbols = dict.fromkeys(symbols_of(self.parameters))
        self._forget()

    def __deepcopy__(self, memo: dict[int, Any]) -> DisjunctiveModel:
        """Unlike a pickle, a copy shares its symbols with any expressions that are copied along with it."""
        other = memo[id(self)] = object.__new__(type(self))
        vars(other).update(copy.deepcopy(vars(self) | {"_numeric": None, "_breaches": None, "_projectors": {}}, memo))
        return other

    def __repr__(self) -> str:
        counts = f"{self.num_outputs} outputs, {len(self.constraints)} constraints, {len(self.rules)} rules"
        return f"DisjunctiveModel({counts})"

    def _forget(self) -> None:
        self._numeric, self._breaches, self._projectors = None, None, {}

    def _check_new(self, name: str) -> None:
        if name in self.variables or name in self.parameters:
            raise ModelError(f'the model already has something named "{name}"; choose another name')

    def _set_objective(self, term: Term, *, maximizes: bool) -> None:
        self._check_symbols([term], Expression(term))
        stand_in = Term({Symbol("", None, 0, decision=True): 1.0})
        check_maxima(hoist(-term if maximizes else term, lambda part: stand_in)[0], Expression(term))
        self._objective, self._maximizes = term, maximizes
        self._forget()

    def _add_cone(self, cone: Membership) -> None:
        self._cones.append(cone)
        self._forget()

    def _add_one(self, condition: Any, formula: Formula, name: str | None, is_plain: bool) -> None:
        is_rule = _is_choice(formula)
        (name,) = self._include([(name, formula, is_rule)], is_plain)
        if not is_rule and isinstance(condition, Comparisons) and condition.items.ndim > 1:
            self._shapes[name] = read_constraint(condition, formula, name, None).shape

    def _add_list(self, members: Sequence[Formula], name: str | None, is_plain: bool) -> None:
        """The comparisons become one constraint, and each other member a rule."""
        choices = list(map(_is_choice, members))
        plain = [member for member, is_choice in zip(members, choices, strict=True) if not is_choice]
        rules = [(name and f"{name}[{i}]", member, True) for i, member in enumerate(members) if choices[i]]
        self._include([(name, as_formula(plain), False), *rules] if plain else rules, is_plain)

    def _add_soft(self, constraint: Constraint) -> None:
        assert constraint.prices is not None
        formula = constraint.parts[0] if not constraint.shape else AtLeast(len(constraint.parts), constraint.parts)
        self._check_name(constraint.name)
        self._check_rows(formula, is_rule=False)
        name = self._name(constraint.name, "constraint", len(self.constraints) + len(self._soft))
        self._soft[name], self._shapes[name] = (formula, constraint.prices), constraint.shape
        self._forget()

    def _include(self, statements: Sequence[tuple[str | None, Formula, bool]], are_plain: bool = False) -> list[str]:
        """Add formulas, each a rule or not, and return their names. If one is refused, none is added."""
        for name, formula, is_rule in statements:
            self._check_name(name)
            if not are_plain:
                self._check_rows(formula, is_rule)
        names = []
        for name, formula, is_rule in statements:
            kind, home = ("rule", self.rules) if is_rule else ("constraint", self.constraints)
            names.append(self._name(name, kind, len(home)))
            home[names[-1]] = formula
        self._forget()
        return names

    def _is_taken(self, name: str) -> bool:
        return name in self.rules or name in self.constraints or name in self._soft

    def _name(self, name: str | None, kind: str, number: int) -> str:
        while not name or self._is_taken(name):
            name, number = f"{kind}_{number}", number + 1
        return name

    def _check_name(self, name: str | None) -> None:
        if isinstance(name, Condition):
            raise ModelError("the second argument of `add` is a name; for several conditions write model.add([a, b])")
        if name is not None and (not isinstance(name, str) or self._is_taken(name)):
            raise ModelError(f"the name {name!r} is already taken, or is not a string; each needs its own")

    def _are_plain(self, formulas: Iterable[Formula]) -> bool:
        """Whether all rows are sums of this model's own symbols, which need no closer look."""
        rows = [row for formula in formulas for row in formula.rows()]
        atoms = itertools.chain.from_iterable([row.term.coefficients for row in rows])
        others = itertools.filterfalse(self._output_symbols.__contains__, atoms)
        return all(map(self._parameter_symbols.__contains__, others)) and {Row}.issuperset(map(type, rows))

    def _check_rows(self, formula: Formula, is_rule: bool) -> None:
        for row in formula.rows():
            if isinstance(row, LinearConstraint) and row.width != self.num_outputs:
                raise ModelError(f"a LinearConstraint has {row.width} coefficients, for {self.num_outputs} outputs")
            if not self._check_symbols([row.term], row):
                check_row(row, is_rule)

    def _check_symbols(self, terms: Iterable[Term], whole: object) -> bool:
        """Refuse another model's symbols. Returns whether the terms are plain sums of symbols."""
        columns, parameters = self._output_symbols, self._parameter_symbols
        atoms = itertools.chain.from_iterable(term.coefficients for term in terms)
        others = dict.fromkeys(
            itertools.filterfalse(columns.__contains__, itertools.filterfalse(parameters.__contains__, atoms)), 1.0
        )
        for atom in atoms_of([Term(others)]) if others else ():
            if isinstance(atom, Symbol) and atom not in columns and atom not in parameters:
                if not (atom.degree and atom.owner in (self._owner, None) and atom.index < self.num_outputs):
                    raise ModelError(f"{atom.name} in {shorten(repr(whole))} belongs to another model")
                columns[atom] = atom.index
        return all([type(atom) is Symbol for atom in others])

    def _position(self, key: Any) -> int:
        if isinstance(key, str) and key in self.names:
            return self.names.index(key)
        if isinstance(key, numbers.Integral) and -self.num_outputs <= int(key) < self.num_outputs:
            return int(key)
        raise ModelError(f"there is no output {key!r}; the outputs are {shorten(', '.join(self.names))}")

    def _per_output(self, value: Any, current: np.ndarray, what: str) -> np.ndarray:
        """A read-only vector from a number, a vector, or a dict that changes some entries of `current`."""
        result = current.copy()
        if isinstance(value, Expression):
            raise ModelError(f"{what} takes numbers; for a bound that is a parameter, write model.add(y <= limit)")
        if hasattr(value, "keys"):  # A dict, or a pandas series.
            named = dict(value)
            result[[self._position(key) for key in named]] = as_numbers(list(named.values()), what)
        elif (given := as_numbers(value, what)).shape in ((), result.shape):
            result[:] = given
        else:
            raise ModelError(f"{what} has shape {given.shape}, but the model has {self.num_outputs} outputs")
        result.flags.writeable = False
        return result

    def _mask(self, integer: Any) -> np.ndarray:
        items = integer.tolist() if hasattr(integer, "tolist") else integer
        if isinstance(items, bool):
            return np.full(self.num_outputs, items)
        if not isinstance(items, int | Iterable):
            raise ModelError(f"integer takes names, positions, a mask or True, not {shorten(repr(integer))}")
        items = [items] if isinstance(items, str | int) else list(items)
        if items and all(isinstance(item, bool | np.bool_) for item in items):
            return self._per_output(items, self.scale, "integer") > 0
        mask = np.zeros(self.num_outputs, bool)
        mask[[self._position(item) for item in items]] = True
        return mask


def _check_not_reserved(name: str) -> None:
    if name in RESERVED_NAMES:
        raise ModelError(f'"{name}" is an argument of `project`, so it cannot name a parameter; choose another')


def _is_choice(formula: Formula) -> bool:
    return isinstance(formula, AtLeast) and (
        formula.count != len(formula.children) or (formula.depth > 1 and any(map(_is_choice, formula.children)))
    )


def _output_names(outputs: Any) -> tuple[str, ...]:
    if isinstance(outputs, numbers.Integral) and not isinstance(outputs, bool) and 0 < int(outputs) <= MAX_OUTPUTS:
        return tuple(f"y[{index}]" for index in range(int(outputs)))
    names = tuple(outputs) if hasattr(outputs, "__iter__") and not isinstance(outputs, str) else ()
    if not 0 < len(names) <= MAX_OUTPUTS or not all(isinstance(name, str) for name in names):
        raise ModelError(f"a model needs 1 to {MAX_OUTPUTS:,} outputs, or their names, not {shorten(repr(outputs))}")
    if len(set(names)) < len(names):
        raise ModelError(f"two outputs share a name in {shorten(repr(list(names)))}")
    return tuple(map(str, names))
