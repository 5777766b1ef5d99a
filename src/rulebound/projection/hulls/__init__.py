"""The convex relaxations. All three are an intersection of blocks, each the hull of some rules' combined disjuncts.

blocks   which rules go together, and their disjuncts that are not empty
direct   blocks that can be written as rows on the outputs themselves
lifted   the others, with a copy of the outputs for each disjunct
solver   solving those
"""
