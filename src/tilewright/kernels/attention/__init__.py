"""Fused attention, forward and backward. The scores stay on chip, a tile at a time."""

from tilewright.kernels.attention.planning import backward, forward
from tilewright.kernels.attention.problem import Problem, fault_in, fits_backward, heads_inside

__all__ = ["Problem", "backward", "fault_in", "fits_backward", "forward", "heads_inside"]
