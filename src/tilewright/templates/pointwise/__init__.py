"""The pointwise generator: an operator is its scalar formula."""

from tilewright.templates.pointwise.forms import forms, pointwise
from tilewright.templates.pointwise.formula import (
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
    "Destination",
    "Fill",
    "Formula",
    "InPlace",
    "Mask",
    "Param",
    "Promote",
    "Value",
    "forms",
    "formula",
    "pointwise",
]
