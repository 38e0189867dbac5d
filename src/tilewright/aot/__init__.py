"""Ahead of time: dry runs, compiling for any target, and writing bundles. Nothing here needs a GPU."""
