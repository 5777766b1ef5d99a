"""Fused CPU kernels: a tile of samples, one to a vector lane, goes through the whole network in cache."""
