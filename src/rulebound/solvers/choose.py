"""The one place where solvers are chosen.

A projection's first attempt goes straight to the kernel of "search", or for a lifted hull of "interior", since a
`Chain` costs more than a small sample's solve. A convex sample that they leave open comes here.
"""

import pkgutil
from collections.abc import Iterator

from rulebound.programs.program import Program
from rulebound.solvers.interface import Solver

# In order of preference. Each is loaded only once a program needs it, since some libraries take long to import.
SOLVERS = {
    "simplex": "rulebound.solvers.simplex.batch:SimplexSolver",
    "highs": "rulebound.solvers.libraries.highs_solver:HighsSolver",
    "search": "rulebound.solvers.search.adapter:SearchSolver",
    "barrier": "rulebound.solvers.barrier.solver:BarrierSolver",
    "piqp": "rulebound.solvers.libraries.interior_solvers:PiqpSolver",
    "interior": "rulebound.solvers.interior.adapter:InteriorSolver",
    "clarabel": "rulebound.solvers.libraries.interior_solvers:ClarabelSolver",
    "ipopt": "rulebound.solvers.libraries.ipopt_solver:IpoptSolver",
}


def choose(program: Program, first: str | None = None) -> Iterator[type[Solver]]:
    """The solvers that take `program`: the one called `first`, and then the others, fastest first."""
    for name in sorted(SOLVERS, key=lambda name: name != first):
        kind = pkgutil.resolve_name(SOLVERS[name])
        if kind.takes(program):
            yield kind
