"""Benchmarks of whole models. They need transformers."""
