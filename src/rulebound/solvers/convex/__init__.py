"""Convex quadratic programs with second-order cones, solved exactly on their faces: a dense and a sparse method."""
