"""Proofs of what a circuit does on all inputs of a kind, by a SAT solver."""
