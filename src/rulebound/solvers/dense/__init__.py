"""The nearest point of a small dense polytope, as in a safety filter: a dual active-set method in explicit vectors.

It gives an answer only where it can prove it optimal. All else, infeasibility included, is left to the search.

rows      the polytope for one sample, eight rows to a vector, and which row a point breaks worst
basis     the active rows' orthonormal basis
method    the iteration, and the proof
answer    the point in the user's units, with its face as the search writes it
"""
