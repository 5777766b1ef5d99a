"""Triton kernels for CUDA: one launch for all tables, then one for each layer, on gate-major activations."""
