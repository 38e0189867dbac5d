"""Names that operators/moe imports until it is ported to define.py."""

from tilewright.operators.activations import UserFormula, activation_name, require_backward  # noqa: F401
from tilewright.operators.checks import any_requires_grad, autocast, described, in_places  # noqa: F401
from tilewright.operators.define import PRODUCT as PRODUCT_TRAITS  # noqa: F401
from tilewright.operators.pins import pins_as_text, pins_from_text  # noqa: F401
