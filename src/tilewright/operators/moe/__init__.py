"""The operators of a mixture of experts."""
