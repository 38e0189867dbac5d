"""The activations that an epilogue can apply, in both directions, and their lookup by name.

They take tiles in the accumulator's dtype. A float32 one uses the chip's own exponential and division, which are a
few last places off: the tensor cores idle while an epilogue runs.
"""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.compat import CLAMP_HAS_GRADIENT_AT_BOUNDS
from tilewright.kernels.lang import math as tm

_PEAK_DENSITY = tl.constexpr(1 / math.sqrt(2 * math.pi))
# (1 + tanh(z)) / 2 is sigmoid(2z), so these are twice the usual coefficients.
_GELU_LINEAR = tl.constexpr(2 * math.sqrt(2 / math.pi))
_GELU_CUBIC = tl.constexpr(2 * math.sqrt(2 / math.pi) * 0.044715)
# The constants of gpt-oss's gate.
_CLAMP = tl.constexpr(7.0)
_INCLUDES_BOUND = tl.constexpr(CLAMP_HAS_GRADIENT_AT_BOUNDS)
_STEEPNESS = tl.constexpr(1.702)


class Activation(NamedTuple):
    forward: Any  # (x) -> y, or (gate, up) -> y
    backward: Any  # (grad, x) -> x's gradient, or (grad, gate, up) -> both gradients. A user's may have None

    @property
    def gated(self) -> bool:
        return len(self.forward.arg_names) == 2


@triton.jit
def _identity(x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def _identity_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return grad


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x <= 0, 0, x)


@triton.jit
def relu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(x <= 0, 0, grad)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    return x * tm.normal_cdf(x, x.dtype == tl.float32)


@triton.jit
def gelu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return grad * (tm.normal_cdf(x, x.dtype == tl.float32) + x * tl.exp(x * x * -0.5) * _PEAK_DENSITY)


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x * (x * x * _GELU_CUBIC + _GELU_LINEAR))


@triton.jit
def gelu_tanh_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    sigmoid = tl.sigmoid(x * (x * x * _GELU_CUBIC + _GELU_LINEAR))
    return grad * sigmoid * (1 + x * (1 - sigmoid) * (x * x * (3 * _GELU_CUBIC) + _GELU_LINEAR))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def silu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    sigmoid = tl.sigmoid(x)
    return grad * sigmoid * (1 + x * (1 - sigmoid))


@triton.jit
def reglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return relu(gate) * up


@triton.jit
def reglu_backward(grad: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    return relu_backward(grad * up, gate), grad * relu(gate)


@triton.jit
def geglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gelu(gate) * up


@triton.jit
def geglu_backward(grad: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    return gelu_backward(grad * up, gate), grad * gelu(gate)


@triton.jit
def geglu_tanh(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gelu_tanh(gate) * up


@triton.jit
def geglu_tanh_backward(grad: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    return gelu_tanh_backward(grad * up, gate), grad * gelu_tanh(gate)


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return silu(gate) * up


@triton.jit
def swiglu_backward(grad: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    return silu_backward(grad * up, gate), grad * silu(gate)


@triton.jit
def clamped_swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    clamped_gate, clamped_up = _clamped(gate, up)
    return clamped_gate * tl.sigmoid(clamped_gate * _STEEPNESS) * (clamped_up + 1)


@triton.jit
def clamped_swiglu_backward(grad: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    clamped_gate, clamped_up = _clamped(gate, up)
    grad_gate = silu_backward(grad * (clamped_up + 1), clamped_gate * _STEEPNESS)
    grad_up = grad * clamped_gate * tl.sigmoid(clamped_gate * _STEEPNESS)
    return tl.where(_has_gradient(gate), grad_gate, 0), tl.where(_has_gradient(tl.abs(up)), grad_up, 0)


@triton.jit
def _has_gradient(x: tl.tensor) -> tl.tensor:
    return x <= _CLAMP if _INCLUDES_BOUND else x < _CLAMP


@triton.jit
def _clamped(gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    """NaN stays NaN."""
    return tl.where(gate > _CLAMP, _CLAMP, gate), tl.where(up > _CLAMP, _CLAMP, tl.where(up < -_CLAMP, -_CLAMP, up))


IDENTITY = Activation(_identity, _identity_backward)
BUILT_IN = {
    "relu": Activation(relu, relu_backward),
    "gelu": Activation(gelu, gelu_backward),
    "gelu_tanh": Activation(gelu_tanh, gelu_tanh_backward),
    "silu": Activation(silu, silu_backward),
    "reglu": Activation(reglu, reglu_backward),
    "geglu": Activation(geglu, geglu_backward),
    "geglu_tanh": Activation(geglu_tanh, geglu_tanh_backward),
    "swiglu": Activation(swiglu, swiglu_backward),
    "clamped_swiglu": Activation(clamped_swiglu, clamped_swiglu_backward),
}
_by_name = dict(BUILT_IN)
_serials = itertools.count()


def named(name: str) -> Activation:
    if name not in _by_name:
        raise ValueError(f"there is no activation {name!r}; choose from {', '.join(BUILT_IN)}")
    return _by_name[name]


def register(activation: Activation) -> str:
    """A new name, by which an operator's argument can stand for a user's function.

    It holds the parameters because torch.compile's disk cache keeps the result's shape under it.
    """
    name = f"{activation.forward.__name__}({', '.join(activation.forward.arg_names)}) #{next(_serials)}"
    _by_name[name] = activation
    return name
