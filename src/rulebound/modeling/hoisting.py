"""The epigraph form of an objective: a part that no solver takes as it is becomes a column that bounds it above."""

from collections.abc import Callable

from rulebound.modeling.terms import Apply, Atom, Term, atoms_of, is_maximum, is_norm, maxima_are_convex, sum_of


def hoist(cost: Term, above: Callable[[Term], Term]) -> tuple[Term, list[Term]]:
    """`cost` with `above(part)` in place of each such part, and the factors that must not be negative.

    A part is a sum with norms or maxima in it that a parameter multiplies, as in `p * abs(y).sum()`; or what is
    squared in `maximum(y, 0) ** 2` or `abs(y) ** 2`.
    """
    parts, factors = [], []
    for atom, weight in cost.coefficients.items():
        part = Term({atom: weight})
        if isinstance(atom, Apply) and atom.op == "mul" and atom.degree and not all(arg.degree for arg in atom.args):
            factor, inner = sorted(atom.args, key=lambda arg: arg.degree)
            if _has_kinks(inner) and _rises_with_kinks(inner):
                factors.append(factor * weight)
                part = factors[-1] * above(inner)
            elif _has_kinks(inner) and _rises_with_kinks(-inner):
                factors.append(factor * -weight)
                part = factors[-1] * above(-inner)
            elif _has_kinks(inner) and _are_squared_hinges(inner):
                factors.append(factor * weight)
                part = factors[-1] * hoist(inner, above)[0]
        elif weight > 0 and _are_squared_hinges(part) and isinstance(atom, Apply):
            part = above(atom.args[0]) ** atom.args[1] * weight
        parts.append(part)
    return sum_of(parts) + cost.constant, factors


def _has_kinks(term: Term) -> bool:
    return any(map(is_norm, term.coefficients)) or any(map(is_maximum, atoms_of([term])))


def _rises_with_kinks(term: Term) -> bool:
    """Whether `term` is linear but for norms and maxima, which it rises with."""
    is_fine = [atom.degree <= 1 or (is_norm(atom) and weight > 0) for atom, weight in term.coefficients.items()]
    return all(is_fine) and maxima_are_convex(term)


def _are_squared_hinges(term: Term) -> bool:
    """Whether `term` rises with powers of convex maxima that are never negative, and with nothing else."""
    for atom, weight in term.coefficients.items():
        if weight < 0 or not isinstance(atom, Apply) or atom.op != "pow":
            return False
        base, exponent = atom.args
        if not (exponent.is_constant and exponent.constant > 1 and base.constant >= 0 and maxima_are_convex(base)):
            return False
        if not (base.coefficients and all(map(_is_hinge, base.coefficients))):
            return False
    return True


def _is_hinge(atom: Atom) -> bool:
    """Whether `atom` is an `abs`, or a maximum with a number that is not negative."""
    if not (isinstance(atom, Apply) and is_maximum(atom)):
        return False
    return any(term.is_constant and term.constant >= 0 for term in (*atom.args, atom.args[0] + atom.args[-1]))
