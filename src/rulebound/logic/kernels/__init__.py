"""How soft gates are computed: the plain formula, fused kernels for the CPU, and Triton for CUDA."""
