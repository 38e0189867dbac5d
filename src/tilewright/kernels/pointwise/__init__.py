"""The pointwise template: an operator is defined by its scalar formula."""

from tilewright.kernels.pointwise.forms import EITHER_SIDE, binary, forms, pointwise
from tilewright.kernels.pointwise.formula import Destination, Fill, InPlace, Mask, Param, Promote, Value, formula
