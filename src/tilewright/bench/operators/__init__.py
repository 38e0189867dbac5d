"""Benchmarks of single operators and layers."""
