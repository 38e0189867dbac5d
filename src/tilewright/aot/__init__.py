"""Ahead of time: dry runs, and compiling for any target. Nothing here needs a GPU."""
