"""The operators behind `tilewright.matmul`: their planners, and their shapes for torch.compile.

These have no PyTorch kernel to fall back on, so a planner raises for bad input and may name sizes.
"""

from __future__ import annotations

from typing import Any

import torch

from tilewright.core import Planner, Scalar, Spec
from tilewright.core.dtypes import FP8, short_name
from tilewright.core.layout import may_overlap_itself
from tilewright.kernels import gemm
from tilewright.kernels.gemm import activations, gates
from tilewright.kernels.gemm.folding import fold
from tilewright.kernels.gemm.matrices import transposed
from tilewright.kernels.pointwise.copying import copy_bits
from tilewright.operators import library
from tilewright.operators.matmul_arguments import SCHEMA, Arguments
from tilewright.operators.product_calls import PRODUCT_TRAITS, pins_from_text


def _plan_new(p: Planner, *args: Any) -> list[Spec]:
    """The result and, if they are to be kept, the pre-activations: gates first, whatever `interleaved` says."""
    call, keep = Arguments(*args[:-1]), args[-1]
    dtype, (product, result) = call.result_dtype(), call.shapes()
    outputs = [p.empty(shape, dtype) for shape in ([result, product] if keep else [result])]
    _launch(p, call, *outputs)
    return outputs


def _fake_new(*args: Any) -> list[torch.Tensor]:
    call, keep = Arguments(*args[:-1]), args[-1]
    dtype, (product, result) = call.result_dtype(), call.shapes()
    return [call.x.new_empty(shape, dtype=dtype) for shape in ([result, product] if keep else [result])]


def _plan_into(p: Planner, *args: Any) -> None:
    call, (out,) = Arguments(*args[:-1]), args[-1]
    call.check_out(out)
    if may_overlap_itself(out):
        raise ValueError(f"out's elements overlap each other: it is {list(out.shape)} with strides {out.strides}")
    _launch(p, call, out)


def _fake_into(*args: Any) -> None:
    Arguments(*args[:-1]).check_out(*args[-1])


def _launch(p: Planner, call: Arguments, result: Spec, kept: Spec | None = None) -> None:
    p.never_decline_for_speed()
    pins = gemm.as_pins(None, pins_from_text(call.pins))
    for operand in (call.x, call.w):
        if operand.dtype in FP8 - p.target.gemm.fp8_dtypes:
            raise ValueError(f"{p.target.name} cannot multiply {short_name(operand.dtype)}")
    if not result.numel:
        return

    w = call.w if len(call.x.shape) == 1 else _unsqueezed(call.w, -2)  # the same matrix for each of x's rows
    extras = [x and (x if x.shape else _unsqueezed(x, 0)) for x in (call.bias, call.x_scale, call.w_scale)]
    folding = fold(result.shape[:-1], w, [result, call.x, *filter(None, extras)])
    x, w = folding.read(p, call.x), folding.read_matrices(p, w)
    bias, *scales = [extra and folding.read(p, extra) for extra in extras]
    factors: list[Spec | Scalar] = list(filter(None, scales))
    if call.scale:
        factors.append(Scalar(call.scale, torch.float64 if x.dtype is torch.float64 else torch.float32))

    groups = gates.group_parts([factors, [bias] if bias else []], call.gated, call.interleaved)
    weights = gates.weight_parts(transposed(w), call.gated, call.interleaved)
    epilogue = gemm.Epilogue(gemm.affine, groups, call.activation and activations.named(call.activation).forward)

    destination = result if folding.view(result) else p.empty(result.shape, result.dtype)
    outputs = [folding.read(p, destination), *(gates.parts(folding.read(p, kept), call.gated) if kept else ())]
    gemm.launch(p, outputs, x, weights, epilogue, pins=pins)
    if destination is not result:
        copy_bits(p, result, destination)


def _unsqueezed(x: Spec, dim: int) -> Spec:
    return x._replace(shape=(*x.shape[:dim], 1, *x.shape[dim:]), strides=(*x.strides[:dim], 0, *x.strides[dim:]))


def _plan_activation_backward(
    p: Planner, grad: Spec, kept: Spec, name: str, interleaved: bool, dtype: torch.dtype
) -> Spec:
    activation = activations.named(name)
    if grad.shape != (shape := gates.parts(kept, activation.gated)[0].shape):
        raise ValueError(f"the gradient is {list(grad.shape)}, and the result was {list(shape)}")
    return gates.pre_activation_gradient(p, activation, grad, kept, interleaved, dtype)


def _fake_activation_backward(
    grad: torch.Tensor, kept: torch.Tensor, name: str, interleaved: bool, dtype: torch.dtype
) -> torch.Tensor:
    return kept.new_empty(kept.shape, dtype=dtype)


new = library.define("matmul", f"({SCHEMA}, bool keep) -> Tensor[]", _plan_new, _fake_new, **PRODUCT_TRAITS)
# A list of one, because the native core counts writes to those for autograd, and nothing does for a single tensor.
into = library.define("matmul_out", f"({SCHEMA}, Tensor(a!)[] out) -> ()", _plan_into, _fake_into, **PRODUCT_TRAITS)
activation_backward = library.define(
    "activation_backward",
    "(Tensor grad, Tensor kept, str activation, bool interleaved, ScalarType dtype) -> Tensor",
    _plan_activation_backward,
    _fake_activation_backward,
)
