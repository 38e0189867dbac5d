"""What the operators that move elements share: a walk over vectors, and kernels that follow indices."""
