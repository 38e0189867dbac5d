"""The kernels of a replayed decode step. Each starts its successor at once, and loads what it can before it waits."""
