"""Kernels that serve whole families of operators."""
