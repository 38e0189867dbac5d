"""Convolution and its gradients, as an implicit GEMM or, for a filter on each channel, by a direct kernel."""
