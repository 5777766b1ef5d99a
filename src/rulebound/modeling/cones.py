"""Norms that a term rises with, as second-order cones over columns."""

import numpy as np

from rulebound.modeling.declarations import Domain
from rulebound.modeling.form import FormBuilder, Origin, size_of
from rulebound.modeling.formulas import Row
from rulebound.modeling.terms import Apply, Atom, Symbol, Term, is_norm, sole_atom, substitute, sum_of


class ConeWriter:
    """Adds to `builder`. `cones` are as in `Smooth.cones`. The first `reserved` columns are never their members."""

    def __init__(self, builder: FormBuilder, reserved: int) -> None:
        self.builder, self._reserved = builder, reserved
        self.cones: list[tuple[int, np.ndarray]] = []
        self._bounds: dict[Atom, Term] = {}

    def with_cones(self, term: Term, origin: Origin | None) -> Term:
        """`term` with a bound from above in place of each norm that it rises with."""
        norms = [atom for atom, weight in term.coefficients.items() if is_norm(atom) and weight > 0]
        for atom in norms:
            if isinstance(atom, Apply) and atom not in self._bounds:
                self._bounds[atom] = self._add_cone(atom, origin)
        return substitute(term, {atom: self._bounds[atom] for atom in norms}) if norms else term

    def _add_cone(self, norm: Apply, origin: Origin | None) -> Term:
        builder = self.builder
        size = max(size_of(part, builder.sizes) for part in norm.args)
        members = [builder.column("norm", Domain(lower=0.0), size)]
        origin = origin or Origin(None, Row(Term({norm: 1.0}) - members[0], "<="))
        for part in norm.args:
            if self._is_plain_variable(part):
                members.append(part)
            else:
                members.append(builder.column("entry", Domain(), size))
                builder.append(Row(part - members[-1], "=="), origin)
        places = [builder.position[symbol] for member in members for symbol in member.coefficients]  # type: ignore[index]
        self.cones.append((len(builder.rows), np.array(places)))
        squares = sum_of([member**2 for member in members[1:]])
        builder.append(Row(squares / members[0] - members[0], "<="), origin)
        return members[0]

    def _is_plain_variable(self, term: Term) -> bool:
        atom = sole_atom(term)
        return isinstance(atom, Symbol) and self.builder.position.get(atom, -1) >= self._reserved
