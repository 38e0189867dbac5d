"""`@tilewright.kernel_op`: a user's launch code is traced into a plan or, failing that, run as Python."""
