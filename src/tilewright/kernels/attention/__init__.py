"""Fused attention, forward and backward. The scores stay on chip, a tile at a time."""

from tilewright.kernels.attention.paged_planning import LARGEST_PAGED_HEAD, PagedProblem, paged_forward
from tilewright.kernels.attention.planning import backward, forward
from tilewright.kernels.attention.problem import AttentionProblem, fault_in, fits_backward, heads_inside
