"""A warm-started dual simplex and a branch and bound on it, for batches of small programs."""
