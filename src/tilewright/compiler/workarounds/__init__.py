"""Faults of Triton that we work around. Each module says which version ends it."""
