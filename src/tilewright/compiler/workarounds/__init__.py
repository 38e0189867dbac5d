"""Faults of Triton that we work around. Where a later version mends one, its module says so."""
