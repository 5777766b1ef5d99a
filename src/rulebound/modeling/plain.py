"""Formulas as plain lists of numbers and strings, and back. This is a stored format: extend it, but change nothing.

A formula is `["at_least", count, formulas]`, or `[kind, term, sense, flipped]` for a "row" or a "negated" one. Terms
are numbered in the order of a list of records, and so are atoms, after the symbols:

    ["term", constant, atoms, weights]
    ["data", constant, atoms, weights, last_step, depth]    where `last_step` is None or [operation, term, term]
    ["apply", operation, terms]                             an atom
"""

from collections.abc import Mapping, Sequence
from typing import Any

from rulebound.modeling.formulas import AtLeast, Formula, NegatedRow, Row
from rulebound.modeling.terms import Apply, Atom, DataTerm, Term


class FormulaWriter:
    """Writes formulas over `num_symbols` symbols, numbered by `places`. Their terms collect in `records`."""

    def __init__(self, places: Mapping[Atom, int], num_symbols: int) -> None:
        self.records: list[list[Any]] = []
        self._numbers: dict[Any, int] = dict(places)
        self._num_atoms, self._num_terms = num_symbols, 0

    def write(self, formula: Formula) -> list[Any]:
        if isinstance(formula, AtLeast):
            return ["at_least", formula.count, [self.write(child) for child in formula.children]]
        assert isinstance(formula, Row)
        kind = "negated" if isinstance(formula, NegatedRow) else "row"
        return [kind, self.write_term(formula.term), formula.sense, bool(formula.flipped)]

    def write_term(self, term: Term) -> int:
        """Its number."""
        stack: list[Any] = [term]
        while stack:  # Chains of any length are fine: nothing recurses.
            if waiting := [part for part in _parts(stack[-1]) if part not in self._numbers]:
                stack += waiting
            elif (item := stack.pop()) not in self._numbers:
                self._record(item)
        return self._numbers[term]

    def _record(self, item: Term | Apply) -> None:
        number = self._numbers.__getitem__
        if isinstance(item, Apply):
            self.records.append(["apply", item.op, list(map(number, item.args))])
            self._numbers[item], self._num_atoms = self._num_atoms, self._num_atoms + 1
            return
        fields = [
            float(item.constant),
            list(map(number, item.coefficients)),
            list(map(float, item.coefficients.values())),
        ]
        if isinstance(item, DataTerm):
            step = item.last_step and [item.last_step[0], *map(number, item.last_step[1:])]
            self.records.append(["data", *fields, step, item.depth])
        else:
            self.records.append(["term", *fields])
        self._numbers[item], self._num_terms = self._num_terms, self._num_terms + 1


def _parts(item: Term | Apply) -> Sequence[Any]:
    if isinstance(item, Apply):
        return item.args
    operands = item.last_step[1:] if isinstance(item, DataTerm) and item.last_step else ()
    return [*operands, *(atom for atom in item.coefficients if isinstance(atom, Apply))]


class FormulaReader:
    """Reads what a `FormulaWriter` wrote, over new symbols."""

    def __init__(self, symbols: Sequence[Atom], records: Sequence[Sequence[Any]]) -> None:
        atoms, self.terms = list(symbols), list[Term]()
        for kind, *fields in records:
            if kind == "apply":
                atoms.append(Apply(fields[0], tuple(self.terms[k] for k in fields[1])))
                continue
            term = Term({atoms[k]: weight for k, weight in zip(fields[1], fields[2], strict=True)}, fields[0])
            if kind == "data":
                step = fields[3] and (fields[3][0], self.terms[fields[3][1]], self.terms[fields[3][2]])
                term = DataTerm(term, step, fields[4])
            self.terms.append(term)

    def read(self, plain: Sequence[Any]) -> Formula:
        if plain[0] == "at_least":
            return AtLeast(plain[1], map(self.read, plain[2]))
        kind, term, sense, flipped = plain
        return (NegatedRow if kind == "negated" else Row)(self.terms[term], sense, flipped)
