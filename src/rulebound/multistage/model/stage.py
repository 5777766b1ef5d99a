"""`Stage`: one step's optimisation problem, as the user writes it."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from rulebound.errors import ModelError
from rulebound.modeling.declarations import Constraint, Domain, read_constraint, read_cost, read_domains
from rulebound.modeling.expressions import Expression, as_expression, as_numbers, declare
from rulebound.modeling.formulas import as_formula, format_formula
from rulebound.modeling.terms import Symbol, Term, atoms_of, is_maximum, maxima_are_convex
from rulebound.modeling.text import shorten
from rulebound.multistage.io.mathoptformat import read_stage

Shape = int | tuple[int, ...]

MAX_SYMBOLS = 1_000_000  # In one stage. Each is a Python object, so many more would exhaust memory.


@dataclass(frozen=True, repr=False, eq=False)
class State:
    """What one stage hands to the next. `incoming` is known when the stage is solved, and `outgoing` is decided."""

    __module__ = "rulebound.stored"

    name: str
    incoming: Expression
    outgoing: Expression
    target: bool

    def __repr__(self) -> str:
        return f'the state "{self.name}", whose values are .incoming and .outgoing'

    def _refuse(self, *_: Any) -> NoReturn:
        raise ModelError(f'the state "{self.name}" has two values in a stage; write its .incoming or its .outgoing')

    def __eq__(self, other: Any) -> bool:
        return self is other if isinstance(other, State) or other is None else self._refuse()

    __hash__ = object.__hash__
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __pow__ = _refuse
    __matmul__ = __neg__ = __abs__ = __le__ = __ge__ = __lt__ = __gt__ = _refuse


class Stage:
    """Given the incoming state and the uncertainty, choose the decisions and the outgoing state at least cost.

    >>> stage = Stage()
    >>> stock = stage.state("stock", lower=0, upper=100)
    >>> demand, order = stage.uncertainty("demand"), stage.variable("order", lower=0)
    >>> stage.add(stock.outgoing == stock.incoming + order - demand, name="balance")
    >>> stage.minimize(2 * order + 0.1 * stock.outgoing)
    """

    __module__ = "rulebound.multistage"

    def __init__(self) -> None:
        self.states: dict[str, State] = {}
        self.uncertainties: dict[str, Expression] = {}
        self.variables: dict[str, Expression] = {}
        self.constraints: list[Constraint] = []
        self.domains: dict[Symbol, Domain] = {}
        self.cost = Term({})
        self._owner = object()
        self._parameters = 0
        self._constraint_names: set[str] = set()

    @staticmethod
    def from_mathoptformat(
        path: str | os.PathLike, states: Mapping[str, str] | None = None, uncertainties: Sequence[str] = ()
    ) -> "Stage":
        """Read a `.mof.json` file. `states` maps each incoming variable's name to the outgoing one's.

        Constraints on an incoming state or an uncertainty alone, which fix it to a sample value, are dropped.
        """
        stage = Stage()
        read_stage(stage, path, states or {}, uncertainties)
        return stage

    def state(
        self,
        name: str,
        shape: Shape = (),
        *,
        lower: Any = None,
        upper: Any = None,
        integer: Any = False,
        start: Any = None,
        target: bool = True,
    ) -> State:
        """Declare a state. Bounds apply to `.outgoing`. With `target=False` it is seen but not steered."""
        self._check_new(name, shape)
        outgoing = self._decisions(name, shape, lower, upper, integer, start)
        incoming = self._decisions(f"{name}.incoming", shape, None, None, False, None)
        self.states[name] = State(name, incoming, outgoing, bool(target))
        return self.states[name]

    def variable(
        self,
        name: str,
        shape: Shape = (),
        *,
        lower: Any = None,
        upper: Any = None,
        integer: Any = False,
        start: Any = None,
    ) -> Expression:
        """Declare a decision. A bound is a number, an array, or an expression such as an uncertain capacity."""
        self._check_new(name, shape)
        self.variables[name] = self._decisions(name, shape, lower, upper, integer, start)
        return self.variables[name]

    def uncertainty(self, name: str, shape: Shape = ()) -> Expression:
        """Declare a random quantity, which the policy and the stage both see before deciding."""
        self._check_new(name, shape)
        self.uncertainties[name], symbols = declare(name, shape, self._owner, self._parameters, decision=False)
        self._parameters += len(symbols)
        return self.uncertainties[name]

    def feature(self, name: str, shape: Shape = ()) -> None:
        """Declare an input for the policy alone, such as a forecast. It takes its place among the uncertainties."""
        self.uncertainty(name, shape)

    def add(self, constraint: Any, name: str | None = None, *, soft: Any = None) -> None:
        """Require a comparison, a rule, or a list of them. A name gives access to duals and shows up in messages.

        With `soft=price` the constraint may be broken, at that cost for each unit of breach.
        """
        formula = as_formula(constraint)
        if name is not None and (not isinstance(name, str) or name in self._constraint_names):
            raise ModelError(f"a constraint's name must be a string that the stage has not used, but is {name!r}")
        for row in formula.rows():
            self._check_term(row.term, row, equality=row.sense == "==")
        if soft is not None:
            name = name or shorten(format_formula(formula))
        self.constraints.append(read_constraint(constraint, formula, name, soft))
        if name is not None:
            self._constraint_names.add(name)

    def minimize(self, cost: Any) -> None:
        """Set the stage's cost, in place of any earlier one."""
        term = read_cost(cost)
        self._check_term(term, Expression(term))
        self.cost = term

    def maximize(self, reward: Any) -> None:
        """Set the stage's cost to minus `reward`."""
        self.minimize(-as_expression(reward))

    def __getitem__(self, name: str) -> Any:
        """The variable, uncertainty or state of that name, as when it was declared."""
        for kind in (self.variables, self.uncertainties, self.states):
            if name in kind:
                return kind[name]
        known = shorten(", ".join([*self.states, *self.uncertainties, *self.variables]))
        raise ModelError(f"the stage has nothing named {name!r}; it has {known}")

    def __repr__(self) -> str:
        return (
            f"Stage(states={list(self.states)}, uncertainties={list(self.uncertainties)}, "
            f"{len(self.variables)} variables, {len(self.constraints)} constraints)"
        )

    def _check_new(self, name: str, shape: Shape) -> None:
        if name in self.states or name in self.uncertainties or name in self.variables:
            raise ModelError(f'the stage already has something named "{name}"; choose another name')
        if len(self.domains) + self._parameters + as_numbers(shape, f'the shape of "{name}"').prod() > MAX_SYMBOLS:
            raise ModelError(f'"{name}" of shape {shape} would take the stage past its {MAX_SYMBOLS:,} scalars')

    def _decisions(self, name: str, shape: Shape, lower: Any, upper: Any, integer: Any, start: Any) -> Expression:
        expression, symbols = declare(name, shape, self._owner, len(self.domains), decision=True)
        domains = read_domains(name, expression, lower, upper, integer, start)
        self.domains.update(zip(symbols, domains, strict=True))
        if isinstance(lower, Expression):
            self.add(expression >= lower)
        if isinstance(upper, Expression):
            self.add(expression <= upper)
        return expression

    def _check_term(self, term: Term, whole: object, *, equality: bool = False) -> None:
        atoms = list(atoms_of([term]))
        for atom in atoms:
            if isinstance(atom, Symbol) and atom.owner is not self._owner:
                raise ModelError(
                    f'"{atom.name}" in {shorten(repr(whole))} belongs to another stage or model. Declare it on this '
                    "stage; only states pass from one stage to the next."
                )
        if any(map(is_maximum, atoms)) and (equality or not maxima_are_convex(term)):
            raise ModelError(
                f"{shorten(repr(whole))} is not convex. `abs` and `maximum` of decisions may be minimised or bounded "
                "from above, with a positive constant weight: move any other factor inside, or write a rule with `|`."
            )
