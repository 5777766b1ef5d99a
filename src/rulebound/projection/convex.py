"""Linear models without rules that another solver takes faster than the search."""

import numpy as np

from rulebound.programs.table import EQUAL, Table
from rulebound.projection.general import ProgramRoute
from rulebound.projection.numeric import NumericModel
from rulebound.projection.options import Options
from rulebound.projection.routes import Route
from rulebound.solvers.search.solver import MAX_FACTOR_BYTES

# Sizes of the search's dense factorisation, in numbers. From `_LARGE` on, another solver is faster. Only the search
# keeps to a time limit and to its way of breaking the L1 norm's ties, so such models stay with it until `_TOO_LARGE`.
_LARGE, _TOO_LARGE = 1200, MAX_FACTOR_BYTES // 24


def convex_route(model: NumericModel, options: Options) -> Route | None:
    if not model.is_plain or model.has_choices or options.regularises_copies:
        return None
    least = _TOO_LARGE if options.norm == "l1" or options.max_seconds is not None else _LARGE
    table, n = model.table, model.num_outputs
    is_large = n * min(n, table.num_rows) >= least and _largest_factorisation(table, n) >= least
    return ProgramRoute(model, options) if is_large else None


def _largest_factorisation(table: Table, n: int) -> int:
    """Outputs times rank, over the parts that share no output. The search takes a part of one row without any."""
    from scipy import sparse
    from scipy.sparse.csgraph import connected_components

    counts, size = np.diff(table.start), n + table.num_rows
    graph = sparse.coo_array(
        (np.ones(len(table.column)), (n + table.owners().repeat(counts), table.column)), (size, size)
    )
    count, part = connected_components(graph, directed=False)
    outputs = np.bincount(part[:n], minlength=count)
    rows = np.bincount(part[n + table.owners()], (counts > 1) | (table.sense > EQUAL), count)
    return int((outputs * np.minimum(outputs, rows) * (rows > 1)).max())
