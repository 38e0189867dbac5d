"""The reduction template: an operator is its start value, combine step and finish."""

from tilewright.kernels.reduction.forms import Dims, reduced_dims, reduced_shape, require_elements, result
from tilewright.kernels.reduction.tiling import Reduction, launch

__all__ = ["Dims", "Reduction", "launch", "reduced_dims", "reduced_shape", "require_elements", "result"]
