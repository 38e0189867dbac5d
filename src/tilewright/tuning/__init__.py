"""The GEMM tuner, the lists of shapes that it reads, and the ways to time a call."""
