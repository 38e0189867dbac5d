"""`@tilewright.kernel_op`: a user's launch code is traced into a plan, or run as Python where it cannot be."""
