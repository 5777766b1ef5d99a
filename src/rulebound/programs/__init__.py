"""What a solver is given: programs as plain arrays, with their rule trees, presolve and scaling."""
