"""Fused layers and attention, with their gradients."""

from tilewright.operators.attention import attention
from tilewright.operators.cross_entropy import linear_cross_entropy
from tilewright.operators.exporting import exportable
from tilewright.operators.glu import geglu, swiglu
from tilewright.operators.rms_norm import rms_norm
from tilewright.operators.rope import rope

__all__ = ["attention", "geglu", "linear_cross_entropy", "rms_norm", "rope", "swiglu"]

attention = exportable(attention)
geglu = exportable(geglu)
linear_cross_entropy = exportable(linear_cross_entropy)
rms_norm = exportable(rms_norm)
rope = exportable(rope)
swiglu = exportable(swiglu)

for _name in __all__:
    globals()[_name].__module__ = __name__  # where pickle will find the wrapper
