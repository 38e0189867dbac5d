"""Batch norm in both directions: two sums over each channel, and then a map of its elements."""
