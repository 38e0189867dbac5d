"""Kernels on CPU memory, through Triton's interpreter."""
