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
    "simplex": "rulebound.solvers.adapters.simplex:SimplexSolver",
    "highs": "rulebound.solvers.adapters.highs:HighsSolver",
    "convex": "rulebound.solvers.adapters.convex:ConvexSolver",
    "search": "rulebound.solvers.adapters.search:SearchSolver",
    "barrier": "rulebound.solvers.adapters.barrier:BarrierSolver",
    "piqp": "rulebound.solvers.adapters.convex_libraries:PiqpSolver",
    "interior": "rulebound.solvers.adapters.interior:InteriorSolver",
    "clarabel": "rulebound.solvers.adapters.convex_libraries:ClarabelSolver",
    "ipopt": "rulebound.solvers.adapters.ipopt:IpoptSolver",
}


def choose(program: Program, first: str | None = None) -> Iterator[type[Solver]]:
    """The solvers that take `program`: the one called `first`, and then the others, fastest first."""
    for name in sorted(SOLVERS, key=lambda name: name != first):
        kind = pkgutil.resolve_name(SOLVERS[name])
        if all(cone.kind in kind.cone_kinds for cone in program.cones) and kind.takes(program):
            yield kind
