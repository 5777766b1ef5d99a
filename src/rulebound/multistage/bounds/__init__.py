"""Lower bounds by stochastic dual dynamic programming."""
