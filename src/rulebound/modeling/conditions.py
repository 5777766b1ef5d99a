"""What parameters alone decide, turned into features that are 0 or 1, so that no solver's tolerance touches it."""

import functools

from rulebound.modeling.formulas import AtLeast, Formula, NegatedRow, Row
from rulebound.modeling.recipe import CONSTANT_TOLERANCE, Rounded
from rulebound.modeling.terms import (
    Apply,
    Atom,
    DataTerm,
    Term,
    atoms_of,
    has_decisions,
    has_functions,
    is_plain_sum,
    substitute,
    weighted_sum,
)

_PARTIAL = ("div", "pow", "log", "sqrt", "asin", "acos")  # Functions that have no value for some finite arguments.
_FAILS = {"<=": "not_at_most", "<": "not_below", "==": "not_equal"}
_SHORT_SUM = 4  # Torch adds this many numbers in order. A longer sum is rounded once.


class Resolver:
    """Rewrites constraints and rules. Use one for a whole model, so that its formulas share their features.

    - A row on parameters alone becomes `flag <= 0`. In a rule, or if strict, it is judged as written, in the dtype of
      the parameters. As a constraint it holds within their rounding.
    - A function of parameters that may have no value counts as zero there, and its row is joined to `flag <= 0`.
    - A row on numbers alone becomes `0 <= 0` or `1 <= 0`.

    Every other row is kept as the same object, and the tree keeps its shape. `Features` evaluates the flags.
    """

    def __init__(self) -> None:
        self._rounded: dict[Term, Term] = {}
        self._guarded: dict[Atom, tuple[Term, tuple[Atom, ...]]] = {}  # What replaces an atom, and its flags.
        self._is_partial: dict[Atom, bool] = {}

    def __call__(self, formula: Formula, *, in_rule: bool = False) -> Formula:
        if isinstance(formula, Row):
            return self._row(formula, in_rule)
        assert isinstance(formula, AtLeast)
        if formula.depth == 1 and all([is_plain_sum(row.term) for row in formula.rows()]):
            return formula
        in_rule = in_rule or formula.count != len(formula.children)
        children = [self(child, in_rule=in_rule) for child in formula.children]
        is_same = all([new is old for new, old in zip(children, formula.children, strict=True)])
        return formula if is_same else AtLeast(formula.count, children)

    def _row(self, row: Row, in_rule: bool) -> Formula:
        if not has_decisions(row.term):
            return self._condition(row, is_exact=in_rule or row.sense == "<")
        return self._guarded_row(row, in_rule) if has_functions(row.term) else row

    def _condition(self, row: Row, is_exact: bool) -> Row:
        term, sense = row.term, row.sense
        if term.is_constant:
            miss = abs(term.constant) if sense == "==" else term.constant
            holds = miss < 0 if sense == "<" else miss <= (0 if is_exact else CONSTANT_TOLERANCE)
            return Row(Term({}, float(not holds)), "<=")
        if not is_exact:
            return Row(Term({Apply("far_from" if sense == "==" else "far_above", (term,)): 1.0}), "<=")
        if isinstance(row, NegatedRow):
            opposite = Apply(_FAILS["<" if sense == "<=" else "<="], (-self._as_written(term),))
            return Row(Term({opposite: -1.0}, 1.0), "<=")
        return Row(Term({Apply(_FAILS[sense], (self._as_written(term),)): 1.0}), "<=")

    def _as_written(self, whole: Term) -> Term:
        """`whole` as `Rounded` steps. Chains of any length are fine: nothing recurses."""
        stack = [whole]
        while stack:
            term = stack[-1]
            if waiting := [part for part in _operands(term) if part not in self._rounded]:
                stack += waiting
            elif stack.pop() not in self._rounded:
                self._rounded[term] = self._last_step(term)
        return self._rounded[whole]

    def _last_step(self, term: Term) -> Term:
        if isinstance(term, DataTerm) and term.last_step:
            op, left, right = term.last_step
            return _rounded(op, self._rounded[left], self._rounded[right])
        parts = [
            _rounded(atom.op, *(self._rounded[arg] for arg in atom.args)) if isinstance(atom, Apply) else _alone(atom)
            for atom in term.coefficients
        ]
        weights = term.coefficients.values()
        if len(parts) > _SHORT_SUM:
            parts = [weighted_sum(weights, parts)]
        else:
            pairs = zip(parts, weights, strict=True)
            parts = [part if weight == 1 else _rounded("mul", part, Term({}, weight)) for part, weight in pairs]
        if term.constant or not parts:
            parts.append(Term({}, term.constant))
        return functools.reduce(functools.partial(_rounded, "add"), parts)

    def _guarded_row(self, row: Row, in_rule: bool) -> Formula:
        unseen = Term({atom: 1.0 for atom in row.term.coefficients if atom not in self._is_partial})
        for atom in atoms_of([unseen]):
            if atom not in self._is_partial:
                self._is_partial[atom] = isinstance(atom, Apply) and self._may_lack_a_value(atom)
                if self._is_partial[atom]:
                    self._guarded[atom] = self._guard(atom)  # type: ignore[arg-type]
        term, flags = self._substitute(row.term)
        if not flags:
            return row
        kept = Row(term, row.sense, row.flipped)
        if in_rule and isinstance(row, NegatedRow):
            return AtLeast(1, [kept, *(Row(Term({flag: -1.0}, 1.0), "<=") for flag in flags)])
        return AtLeast(1 + len(flags), [kept, *(Row(_alone(flag), "<=") for flag in flags)])

    def _may_lack_a_value(self, atom: Apply) -> bool:
        """Whether parameters alone can leave `atom` without a value."""
        if any(self._is_partial[inner] for arg in atom.args for inner in arg.coefficients):
            return True
        last = atom.args[-1]
        if atom.op == "div":
            return not last.is_constant and not has_decisions(last)
        is_whole_power = atom.op == "pow" and last.is_constant and last.constant > 0 and last.constant.is_integer()
        return atom.op in _PARTIAL and not atom.degree and not is_whole_power

    def _guard(self, atom: Apply) -> tuple[Term, tuple[Atom, ...]]:
        if not atom.degree:
            return _alone(Apply("or_zero", (_alone(atom),))), (Apply("undefined", (_alone(atom),)),)
        op, args = atom.op, [self._substitute(arg) for arg in atom.args]
        if op == "div" and not has_decisions(atom.args[1]):
            op, args[1] = "mul", self._guard(Apply("div", (Term({}, 1.0), atom.args[1])))
        flags = dict.fromkeys(flag for _, own in args for flag in own)
        return _alone(Apply(op, tuple(arg for arg, _ in args))), tuple(flags)

    def _substitute(self, term: Term) -> tuple[Term, tuple[Atom, ...]]:
        guards = {atom: self._guarded[atom] for atom in term.coefficients if atom in self._guarded}
        if not guards:
            return term, ()
        flags = dict.fromkeys(flag for _, own in guards.values() for flag in own)
        return substitute(term, {atom: guarded for atom, (guarded, _) in guards.items()}), tuple(flags)


def _operands(term: Term) -> list[Term]:
    if isinstance(term, DataTerm) and term.last_step:
        return list(term.last_step[1:])
    return [arg for atom in term.coefficients if isinstance(atom, Apply) for arg in atom.args]


def _alone(atom: Atom) -> Term:
    return Term({atom: 1.0})


def _rounded(op: str, *args: Term) -> Term:
    return _alone(Rounded(op, args))
