"""Where we plug into other libraries. Each of them is optional."""
