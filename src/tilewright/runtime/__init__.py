"""Decide once in Python, replay in C++."""
