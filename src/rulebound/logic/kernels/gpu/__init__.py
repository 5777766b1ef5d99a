"""Triton kernels for CUDA: one layer a launch, on gate-major activations."""
