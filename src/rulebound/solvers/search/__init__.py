"""The exact projection: lazy branch and bound over a dual active-set solver.

plan, symmetry          built once: independent parts, one-variable rules as domains, interchangeable variables
units, rows, domains    how large each output is, and the problem for one sample
face, qr                one node's problem and its factorisation
active_set, knapsack    solving it
proofs                  checking a node's Farkas combination, and its optimality conditions
state, branching        what a node has decided, and which broken rule to decide next
separable, subproblems  which rules a Lagrangian bound can use, and what is left once the rest is dualised
lagrangian              that bound, for many on/off choices under a few coupling rows
fixing                  reduced-cost fixing, and branching by reduced costs
nodes, answer           the search loop, and writing down its best point
batch, solver           the kernel over samples, and its Python driver
gradient                the backward pass
precise, precise_node   a slow search in many digits, for the samples that float64 cannot resolve
breach                  how far given points are from obeying the rules
feasibility             which of a hull's disjuncts are empty
"""
