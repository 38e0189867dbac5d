"""The pointwise generator: an operator is its scalar formula."""

from tilewright.kernels.pointwise.forms import EITHER_SIDE, binary, forms, pointwise
from tilewright.kernels.pointwise.formula import (
    Destination,
    Fill,
    Formula,
    InPlace,
    Mask,
    Param,
    Promote,
    Value,
    formula,
)

__all__ = [
    "EITHER_SIDE",
    "Destination",
    "Fill",
    "Formula",
    "InPlace",
    "Mask",
    "Param",
    "Promote",
    "Value",
    "binary",
    "forms",
    "formula",
    "pointwise",
]
