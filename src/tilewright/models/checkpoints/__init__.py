"""Loads checkpoints whose weights stay packed."""
