"""Smooth nonlinear programs: their functions, a batched barrier method, and the sensitivity of any solution."""
