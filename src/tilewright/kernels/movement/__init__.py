"""Kernels that move data: gathers, scatters, concatenation, padding and triangles."""
