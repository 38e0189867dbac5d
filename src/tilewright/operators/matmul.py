"""`tilewright.matmul`: a product with its epilogue in one kernel, and its gradients."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.compat import is_any_autocast_enabled
from tilewright.kernels.gemm import GemmConfig
from tilewright.kernels.gemm.config import fields_of
from tilewright.operators.activations import UserFormula, activation_name
from tilewright.operators.checks import any_requires_grad, autocast, require_tensors
from tilewright.operators.exporting import serve_version_1
from tilewright.operators.matmul_operators import Matmul, MatmulOut, check_out
from tilewright.operators.moe.grouped import KEYWORDS, grouped_matmul
from tilewright.operators.moe.packed import Weights
from tilewright.operators.moe.sort import Routing
from tilewright.operators.pins import pins_as_text
from tilewright.operators.tracing import is_traced


def matmul(
    x: Tensor,
    w: Weights,
    bias: Tensor | None = None,
    *,
    activation: str | UserFormula | None = None,
    interleaved: bool = False,
    scale: float | None = None,
    x_scale: Tensor | None = None,
    w_scale: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    out: Tensor | None = None,
    groups: Routing | Tensor | None = None,
    config: GemmConfig | None = None,
    **pins: Any,
) -> Tensor:
    """`activation(scale * x_scale * w_scale * (x @ w) + bias)`, for x [..., K] and w [..., K, N].

    activation: a name, or a `@tilewright.pointwise` function. A gated one takes (gate, up) and halves the width.
    interleaved: gate and up alternate along N, instead of being its two halves.
    x_scale, w_scale: for fp8, in float32. One value, or one for each of x's rows and for each of w's columns.
    config, pins: a GemmConfig, or some of its fields, for the forward product.

    groups: from `tilewright.moe.sort`, or where each group ends. Each group of x's rows meets its own matrix of
        w [E, K, N], which may be packed, and its own row of bias [E, N]. A row in no group gives zeros.
        With w [K, N] the groups divide K, and the result is [E, M, N]. These keywords need `groups`:
    gather=True: x has a row for each token, instead of each sorted slot.
    scatter=True: so has the result, which sums each token's slots.
    row_scale: a factor after the activation, for each slot [T, K] of a routing, or else for each row.
    expected_tokens: rows in a group that has any. It changes only the speed.
    """
    if groups is not None:
        if scale is not None or x_scale is not None or w_scale is not None or out is not None:
            raise ValueError("scale, x_scale, w_scale and out do not go with groups; row_scale does")
        return grouped_matmul(x, w, bias, groups, activation, interleaved, out_dtype, config, **pins)
    if isinstance(w, tuple):
        raise ValueError("packed weights need groups=")
    if pins and (misplaced := [name for name in KEYWORDS if name in pins]):
        raise ValueError(f"{misplaced[0]} needs groups=")
    # Host time counts here, so the arguments are checked by the planner, once for each signature.
    if out is None and is_any_autocast_enabled():
        x, w, bias = autocast(x), autocast(w), autocast(bias)
    if config is not None:
        pins = fields_of(config, pins)
    name = None if activation is None else activation_name(activation)
    args = (x, w, bias, x_scale, w_scale, scale, name, interleaved, out_dtype, pins_as_text(pins) if pins else None)
    if out is None:
        return Matmul.call(*args, False)[0]
    require_tensors(out=out)
    if torch.is_grad_enabled() and any_requires_grad(x, w, bias, x_scale, w_scale, out):
        raise RuntimeError("tilewright.matmul(out=...) has no gradient, but one of its tensors requires grad")
    if not is_traced():
        MatmulOut.call(*args, [out])
        return out
    # A compiler may give `out` an input's memory, as when it is that input's clone.
    result = Matmul.call(*args, False)[0]
    check_out(out, result.shape, result.dtype)
    return out.copy_(result)


serve_version_1("matmul", lambda *args: Matmul.call(*args, False))
