"""Solvers for programs whose rules or whole numbers are many and tightly coupled."""
