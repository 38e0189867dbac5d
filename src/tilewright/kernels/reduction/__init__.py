"""The reduction template: an operator is a start state, a combine function and a finish function."""

from tilewright.kernels.reduction.dims import Dims, reduced_dims, reduced_shape, require_elements
from tilewright.kernels.reduction.tiling import Reduction, launch, sum_partials
