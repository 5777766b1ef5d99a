"""How large each variable, and each function of them, is likely to be. Margins, scaling and the check use this."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from rulebound.modeling.declarations import Domain
from rulebound.modeling.form import size_of, size_of_data
from rulebound.modeling.formulas import Row
from rulebound.modeling.terms import FUNCTIONS, Apply, Atom, Symbol, Term, atoms_of, has_functions
from rulebound.programs.program import INFINITE, Instance
from rulebound.programs.sizes import find_sizes


class _Expansion(NamedTuple):
    """A term at typical parameters, up to its squares. `is_whole` is false if it has other parts too."""

    constant: float
    slopes: dict[int, float]
    squares: dict[int, float]
    is_whole: bool = True


_UNKNOWN = _Expansion(0.0, {}, {}, is_whole=False)


def find_atom_sizes(
    domains: Mapping[Symbol, Domain], rows: Sequence[Row], cost: Term, typical: Mapping[Symbol, float], states: int
) -> dict[Atom, float]:
    """A positive size for every atom. `domains` begins with `states` incoming states, and then as many outgoing ones.

    `typical` has values for the uncertainties and the incoming states.
    """
    reader = _Reader(domains, typical)
    atoms = list(atoms_of([cost, *(row.term for row in rows)]))
    with np.errstate(all="ignore"):
        for atom in atoms:
            if isinstance(atom, Apply):
                reader.known[atom] = reader.apply(atom)
    for row in rows:
        reader.add_row(reader.expand(row.term), row.sense == "==")
    seen = [typical.get(symbol, domain.start) for symbol, domain in domains.items()]
    seen += [np.nan] * (len(reader.domains) - len(seen))
    alike = [(i, states + i) for i in range(states) if not reader.domains[states + i].integer]
    found = find_sizes(reader.instance(reader.expand(cost)), alike, np.array(seen))
    found[:states] = found[states : 2 * states]

    sizes: dict[Atom, float] = {symbol: abs(value) or 1.0 for symbol, value in typical.items()}
    sizes.update(zip(domains, found.tolist(), strict=False))
    for atom in atoms:
        if isinstance(atom, Apply):
            size = _size_of_function(atom, sizes) if atom.degree else abs(reader.known[atom].constant)
            sizes[atom] = size if 0 < size < math.inf else 1.0
    return sizes


def with_functions(sizes: Mapping[Atom, float], terms: Iterable[Term]) -> dict[Atom, float]:
    """The decisions' `sizes`, and from them those of their functions in `terms`. A parameter counts as one."""
    known = dict(sizes)
    for atom in atoms_of(filter(has_functions, terms)):
        if isinstance(atom, Apply) and atom.degree:
            size = _size_of_function(atom, known)
            known[atom] = size if 0 < size < math.inf else 1.0
    return known


def _size_of_function(atom: Apply, sizes: Mapping[Atom, float]) -> float:
    args = [size_of(arg, sizes) or size_of_data(arg, sizes) for arg in atom.args]
    if atom.op in ("max", "norm"):
        return max(size_of(arg, sizes) for arg in atom.args)
    if atom.op == "pow":
        args[1] = atom.args[1].constant
    with np.errstate(all="ignore"):
        return float(FUNCTIONS[atom.op](*args)) if atom.op in ("mul", "div", "pow", "sqrt") else 1.0


class _Reader:
    """Collects the linear rows that a stage's numbers amount to."""

    def __init__(self, domains: Mapping[Symbol, Domain], typical: Mapping[Symbol, float]) -> None:
        self.domains = list(domains.values())
        self.known: dict[Atom, _Expansion] = {symbol: _Expansion(value, {}, {}) for symbol, value in typical.items()}
        self._places: dict[Atom, int] = {symbol: j for j, symbol in enumerate(domains)}
        self._rows: list[tuple[dict[int, float], float, float]] = []

    def expand(self, term: Term) -> _Expansion:
        constant, is_whole = term.constant, True
        slopes: dict[int, float] = {}
        squares: dict[int, float] = {}
        for atom, weight in term.coefficients.items():
            if (place := self._places.get(atom)) is not None:
                slopes[place] = slopes.get(place, 0.0) + weight
                continue
            inner = self.known[atom]
            constant, is_whole = constant + weight * inner.constant, is_whole and inner.is_whole
            _add(slopes, weight, inner.slopes)
            _add(squares, weight, inner.squares)
        return _Expansion(constant, slopes, squares, is_whole)

    def apply(self, atom: Apply) -> _Expansion:
        args = [self.expand(arg) for arg in atom.args]
        if not atom.degree:
            value = float(FUNCTIONS[atom.op](*(arg.constant for arg in args)))
            return _Expansion(value if math.isfinite(value) else 0.0, {}, {})
        if atom.op in ("max", "norm"):  # Each is about as large as its arguments.
            own = {len(self.domains): 1.0}
            self.domains.append(Domain())
            for arg in args:
                self.add_row(arg._replace(slopes=arg.slopes | {len(self.domains) - 1: -1.0}), is_equality=True)
            return _Expansion(0.0, own, {})
        if atom.op == "div" and not atom.args[1].degree and args[1].constant:
            return _product(args[0], _Expansion(1 / args[1].constant, {}, {}))
        if atom.op == "pow" and atom.args[1].is_constant and atom.args[1].constant == 2:
            return _product(args[0], args[0])
        return _product(*args) if atom.op == "mul" else _UNKNOWN

    def add_row(self, row: _Expansion, is_equality: bool) -> None:
        if not row.is_whole or not abs(row.constant) < INFINITE:
            return
        if not row.squares:
            self._rows.append((row.slopes, -row.constant if is_equality else -math.inf, -row.constant))
        for j, square in row.squares.items():
            if square and not row.slopes:  # A ball, or the outside of one.
                radius = math.sqrt(abs(row.constant / square))
                self._rows.append(({j: 1.0}, radius if is_equality or row.constant > 0 else -math.inf, radius))

    def instance(self, cost: _Expansion) -> Instance:
        n = len(self.domains)
        lower, upper, integer, _ = np.array(self.domains, float).reshape(n, 4).T
        curved = np.array(list(cost.squares), np.int64)
        return Instance(
            rows=np.repeat(np.arange(len(self._rows)), [len(slopes) for slopes, _, _ in self._rows]),
            columns=np.array([j for slopes, _, _ in self._rows for j in slopes], np.int64),
            entries=np.array([slope for slopes, _, _ in self._rows for slope in slopes.values()], float),
            lower=np.append(lower, [low for _, low, _ in self._rows]),
            upper=np.append(upper, [high for _, _, high in self._rows]),
            cost=np.bincount(np.array(list(cost.slopes), np.int64), list(cost.slopes.values()), n).astype(float),
            integer=integer > 0,
            hessian=(curved, curved, 2 * np.array(list(cost.squares.values()), float)),
        )


def _add(total: dict[int, float], factor: float, parts: Mapping[int, float]) -> None:
    if factor:
        for j, value in parts.items():
            total[j] = total.get(j, 0.0) + factor * value


def _product(left: _Expansion, right: _Expansion) -> _Expansion:
    if (left.squares and right.slopes | right.squares) or (right.squares and left.slopes):
        return _UNKNOWN
    slopes: dict[int, float] = {}
    squares: dict[int, float] = {}
    for one, other in ((left, right), (right, left)):
        _add(slopes, other.constant, one.slopes)
        _add(squares, other.constant, one.squares)
    fewer, more = sorted((left.slopes, right.slopes), key=len)
    _add(squares, 1.0, {j: slope * more.get(j, 0.0) for j, slope in fewer.items()})
    return _Expansion(left.constant * right.constant, slopes, squares, left.is_whole and right.is_whole)
