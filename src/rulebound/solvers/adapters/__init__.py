"""One adapter for each solver, behind `interface.Solver`. `choose.SOLVERS` lists them."""
