"""Which models have rules or whole numbers that are too tightly coupled for the search alone."""

import itertools

import numpy as np

from rulebound.programs.components import connected
from rulebound.programs.table import FIRST_PIECE
from rulebound.programs.tree import Node, conjunction
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.projection.routes import Route

# A part with fewer variables that make a choice, or fewer rows and rules that couple them, takes the search no time.
_LEAST_CHOICES, _LEAST_COUPLINGS = 24, 10
_LEAST_KNAPSACK_ROWS = 3  # On binaries alone, with constant weights, the simplex wins sooner.
_LEAST_RULES = 60  # Rules whose rows are on several variables are choices too, but each is a weaker one.


def discrete_route(model: NumericModel, options: Options) -> Route | None:
    is_taken = options.searches and not (model.curved or model.statement.soft) and FIRST_PIECE not in model.table.sense
    if not (is_taken and _is_tightly_coupled(model)):
        return None
    from rulebound.projection.discrete_route import DiscreteRoute

    return DiscreteRoute.of(model, options)


def _is_tightly_coupled(model: NumericModel) -> bool:
    root, integer = conjunction([model.everything]), model.units.integer
    if len(integer) < _LEAST_CHOICES and len(root.children) < _LEAST_RULES:
        return False
    if not (root.children or integer.any()):
        return False
    start, column = model.table.start.tolist(), model.table.column.tolist()
    choices, supports, is_slanted = set(np.flatnonzero(integer).tolist()), [], []
    for rule in [*(Node([row]) for row in root.rows if start[row + 1] - start[row] > 1), *root.children]:
        rows = [column[start[row] : start[row + 1]] for row in rule.all_rows()]
        if rule.need:
            choices.update(row[0] for row in rows if len(row) == 1)
        if len(support := set(itertools.chain(*rows))) > 1:
            supports.append(support)
            is_slanted.append(bool(rule.need) and max(map(len, rows)) > 1)
    is_knapsack = (integer & (model.upper - model.lower == 1)).all() and not (model.table.slot < len(column)).any()
    least_couplings = _LEAST_KNAPSACK_ROWS if is_knapsack else _LEAST_COUPLINGS
    for part in connected(supports):
        num_choices = len(choices.intersection(itertools.chain(*(supports[k] for k in part))))
        is_large = num_choices >= _LEAST_CHOICES or sum(is_slanted[k] for k in part) >= _LEAST_RULES
        if is_large and (len(part) >= least_couplings or not model.is_plain):
            return True
    return False
