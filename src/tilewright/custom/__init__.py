"""The decorators that make operators of users' own Triton code."""
