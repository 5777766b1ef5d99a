"""Linear rows that are not convex in their `abs` or `maximum`, written out as rules: one case for each piece."""

from collections import Counter

from rulebound.errors import ModelError
from rulebound.modeling.formulas import MAX_DEPTH, AtLeast, Formula, Row
from rulebound.modeling.terms import Apply, Atom, Symbol, Term, apply, atoms_of, has_functions, is_maximum, substitute
from rulebound.modeling.text import shorten

MAX_CASES = 10_000  # For one row.


def as_cases(formula: Formula) -> Formula:
    """A formula that holds at the same points, and whose linear rows are convex. It is `formula` if they were."""
    if isinstance(formula, AtLeast):
        children = list(map(as_cases, formula.children))
        is_same = all([new is old for new, old in zip(children, formula.children, strict=True)])
        return formula if is_same else AtLeast(formula.count, children)
    assert isinstance(formula, Row)
    if not has_functions(formula.term) or formula.term.degree != 1:
        return formula
    return _split(formula, formula, 1, 0)


def _split(row: Row, written: Row, cases: int, depth: int) -> Formula:
    """`row` as an "or" over the pieces of each offending maximum. `cases` counts those of the splits above it."""
    atom, any_piece_suffices = _offender(row)
    if atom is None:
        return row
    cases *= len(atom.args)
    if cases > max(MAX_CASES, len(atom.args)) or 2 * depth >= MAX_DEPTH:
        raise ModelError(
            f"{shorten(repr(written))} is not convex in its `abs` or `maximum`, and has over {MAX_CASES:,} cases. Let "
            "a model.variable stand for each of those, as in model.add(v == abs(y))."
        )
    alternatives = []
    for piece in atom.args:
        rows = [type(row)(_replace(row.term, atom, piece), row.sense, row.flipped)]
        if not any_piece_suffices:  # Then a piece that is not the largest could pass where the maximum does not.
            rows += [Row(other - piece, "<=") for other in atom.args if other is not piece]
        parts = [_split(own, written, cases, depth + 1) for own in rows]
        alternatives.append(parts[0] if len(parts) == 1 else AtLeast(len(parts), parts))
    return AtLeast(1, alternatives)


def _offender(row: Row) -> tuple[Apply | None, bool]:
    """An outermost maximum that the row is not convex in, and whether the row holds once it does for any one piece.

    That is so in an inequality that only subtracts the maximum, as `1 - max(a, b) <= 0` does.
    """
    functions = [atom for atom in atoms_of([row.term]) if isinstance(atom, Apply) and atom.degree]
    inside = Counter(inner for atom in functions for arg in atom.args for inner in arg.coefficients)
    is_convex: dict[Atom, bool] = {
        atom: weight > 0 and row.sense != "==" for atom, weight in row.term.coefficients.items()
    }
    for atom in reversed(functions):
        if is_maximum(atom) and not is_convex[atom]:
            return atom, row.sense != "==" and not inside[atom]
        for arg in atom.args:
            for inner, weight in arg.coefficients.items():
                is_convex[inner] = is_convex.get(inner, True) and is_maximum(atom) and weight > 0
    return None, False


def _replace(term: Term, old: Atom, new: Term) -> Term:
    changed = {old: new}

    def rewritten(whole: Term) -> Term:
        return whole if changed.keys().isdisjoint(whole.coefficients) else substitute(whole, changed)

    for atom in atoms_of([term]):
        if not isinstance(atom, Symbol) and atom is not old:
            args = list(map(rewritten, atom.args))
            if any(one is not other for one, other in zip(args, atom.args, strict=True)):
                changed[atom] = args[0] * args[1] if atom.op == "mul" else apply(atom.op, *args)
    return rewritten(term)
