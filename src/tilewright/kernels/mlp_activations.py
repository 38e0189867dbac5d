"""The activations of an MLP's own launch: those of a GEMM's epilogue, and two that no product fuses."""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.gemm.activations import BUILT_IN, Activation, relu, relu_backward, silu_backward

_QUICK_GELU_SLOPE = tl.constexpr(1.702)


@triton.jit
def relu2(x: tl.tensor) -> tl.tensor:
    return relu(x) * relu(x)


@triton.jit
def relu2_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return relu_backward(grad * (2 * x), x)


@triton.jit
def quick_gelu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x * _QUICK_GELU_SLOPE)


@triton.jit
def quick_gelu_backward(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return silu_backward(grad, x * _QUICK_GELU_SLOPE)


BY_NAME = BUILT_IN | {
    "relu2": Activation(relu2, relu2_backward),
    "quick_gelu": Activation(quick_gelu, quick_gelu_backward),
}
