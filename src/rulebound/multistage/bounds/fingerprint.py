"""A digest of all that cuts depend on, so that they are never used for another problem."""

import hashlib
from typing import Any

from rulebound.modeling.formulas import AtLeast, Formula, Row
from rulebound.modeling.terms import Apply, Term, atoms_of
from rulebound.multistage.model.form import StageForm
from rulebound.multistage.model.graph import Graph
from rulebound.multistage.problem import Problem


def fingerprint(problem: Problem, graph: Graph) -> bytes:
    """It covers the stages as they were written, the outcomes and the discount, but not the initial state."""
    forms = problem.forms[: len(graph.layers)]
    digest, known = hashlib.sha256(repr((problem.discount, graph.cycle)).encode()), {}
    for form, layer in zip(forms, graph.layers, strict=True):
        if form not in known:
            known[form] = hashlib.sha256(_text(form).encode()).digest()
        digest.update(known[form])
        for array in (layer.outcomes, layer.leads_to, layer.chances.indptr, layer.chances.indices, layer.chances.data):
            digest.update(array.astype("<f8").tobytes())
    return digest.digest()


def _text(form: StageForm) -> str:
    formulas = [*form.rows, *(rule.formula for rule in form.rules)]
    numbers: dict[Any, int] = {symbol: k for k, symbol in enumerate([*form.columns, *form.parameters])}

    def of_term(term: Term) -> tuple:
        return float(term.constant), sorted((numbers[atom], float(value)) for atom, value in term.coefficients.items())

    def of_formula(formula: Formula) -> tuple:
        if isinstance(formula, Row):
            return formula.sense, of_term(formula.term)
        assert isinstance(formula, AtLeast)
        return formula.count, list(map(of_formula, formula.children))

    functions = []
    for atom in atoms_of([form.cost, *(row.term for formula in formulas for row in formula.rows())]):
        if isinstance(atom, Apply):
            functions.append((atom.op, list(map(of_term, atom.args))))
        numbers.setdefault(atom, len(numbers))
    domains = [array.tolist() for array in (form.lower, form.upper, form.integer)]
    return repr((form.state_size, domains, functions, of_term(form.cost), list(map(of_formula, formulas))))
