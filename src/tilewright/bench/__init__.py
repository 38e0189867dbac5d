"""Benchmarks against stock PyTorch in the same run."""
