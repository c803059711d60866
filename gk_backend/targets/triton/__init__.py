"""Triton kernels, launched on a GPU or interpreted on a CPU."""
