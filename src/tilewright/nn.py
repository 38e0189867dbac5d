"""Fused layers and attention, with their gradients. None needs `tw.enable()`.

CPU tensors run in Triton's interpreter, which is quick enough only for tests. Unless a function says otherwise:

- It takes floats of 16 to 64 bits with any strides, and computes in float32, or in float64 for float64. Dtypes promote
  as in the eager formula.
- It overwrites no input or incoming gradient, and does not wait for the device.
- It works under autocast, gradient checkpointing, CUDA graphs and `torch.compile(fullgraph=True, dynamic=True)`.
- It has no second or forward-mode derivative, and no rule for `torch.func`. A number such as `eps` has no gradient.
"""

from tilewright.operators import exporting as _exporting
from tilewright.operators.attention import attention
from tilewright.operators.causal_conv import causal_conv1d
from tilewright.operators.cross_entropy import linear_cross_entropy
from tilewright.operators.delta_rule import gated_delta_rule
from tilewright.operators.glu import geglu, swiglu
from tilewright.operators.layer_norm import layer_norm
from tilewright.operators.log_probs import token_log_probs
from tilewright.operators.lora import lora_linear
from tilewright.operators.rms_norm import rms_norm
from tilewright.operators.rope import rope
from tilewright.operators.sample import sample

__all__ = [
    "attention",
    "causal_conv1d",
    "gated_delta_rule",
    "geglu",
    "layer_norm",
    "linear_cross_entropy",
    "lora_linear",
    "rms_norm",
    "rope",
    "sample",
    "swiglu",
    "token_log_probs",
]

for _name in __all__:
    globals()[_name].__module__ = __name__  # so that a pickle holds the public name

for _function in (attention, geglu, linear_cross_entropy, rms_norm, rope, swiglu):
    _exporting.serve_version_1(_function.__name__, _function)
