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
    """Compute `activation(scale * x_scale * w_scale * (x @ w) + bias)` with the rest fused into the product.

    It needs no `enable`, and follows autocast as `F.linear` does. It sums in float32, or in float64 for float64, and
    repeats bit for bit. `x`, `w`, `bias` and `row_scale` have gradients, and the pre-activations are stored only when
    one is needed.

    Args:
        x: `[..., K]`, with any strides. `x` and `w` share one float dtype of 16 to 64 bits, or both are fp8.
        w: `[..., K, N]`. Batch dimensions broadcast as in `torch.matmul`. An operand is copied only if one stride
            cannot walk its batch.
        bias: Broadcasts to the product. It has x's dtype, the result's, or float32.
        activation: `"relu"`, `"gelu"`, `"gelu_tanh"` or `"silu"`; or a gate, which halves the width: `"swiglu"`,
            `"geglu"`, `"geglu_tanh"`, `"reglu"` or `"clamped_swiglu"`. The last is gpt-oss's
            `(up + 1) * gate * sigmoid(1.702 * gate)`, with the gate capped at 7 and up held between -7 and 7. A
            `pointwise` function of `(x)` or `(gate, up)` without constants also works, and gets the unrounded sums.
        interleaved: Gate and up alternate along N, the gate first. Otherwise the gate is the first half.
        scale: A number. A new value compiles nothing.
        x_scale: For fp8, in float32: one value, or `[..., M, 1]` for x's rows.
        w_scale: For fp8, in float32: one value, or `[N]` or `[..., 1, N]` for w's columns.
        out_dtype: None is x's dtype, or bfloat16 for fp8.
        out: A tensor of the result's shape and dtype that overlaps no input. It is never resized, and has no gradient.
        groups: A `Routing` from `tw.moe.sort`, or an int32 or int64 tensor of where each of up to 4096 groups ends.
            Each end is held between the one before it and the last row.
        config: Pins every field of the forward product's config.
        **pins: Fields of `GemmConfig` to pin, and the keywords of grouped products.

    Example:
        ```python
        gate_up, x = torch.nn.Linear(32, 2 * 48, device=device), torch.randn(2, 5, 32, device=device)
        y = tw.matmul(x, gate_up.weight.t(), gate_up.bias, activation="swiglu")

        gate, up = gate_up(x).chunk(2, -1)
        torch.testing.assert_close(y, torch.nn.functional.silu(gate) * up)

        x, w = torch.randn(5, 32, device=device), torch.randn(3, 32, 16, device=device)
        y = tw.matmul(x, w, groups=torch.tensor([2, 2, 5], device=device))
        torch.testing.assert_close(y, torch.cat([x[:2] @ w[0], x[2:] @ w[2]]))
        ```

    Grouped products:
        Each group of the rows of `x` `[rows, K]` meets its own matrix of `w` `[E, K, N]` and its own row of `bias`
        `[E, N]`. Packed weights are stored as `[E, N, K]`. A row in no group gives zeros. The groups' bounds stay on
        the device. `scale`, fp8 operands and `out` are not supported. There are four more keywords:

        - `gather=True`: `x` has a row for each token, instead of each sorted slot. It needs a `Routing`.
        - `scatter=True`: the result has a row for each token, which sums its slots. It needs a `Routing`.
        - `row_scale`: a factor after the activation. It has the shape of a `Routing`'s ids, or else is `[rows]`.
        - `expected_tokens`: a hint of the rows in a group that has any. It only steers the choice of config.

        With a 2-D `w`, the groups divide K, as a weight gradient needs: `[M, K]` and `[K, N]` give `[E, M, N]`. That
        form takes no bias, activation, `row_scale`, `gather` or `scatter`.

    Limits:
        These raise: a gradient for an fp8 operand or its scale, `create_graph=True` with an activation or groups,
        forward-mode derivatives, and `torch.func` transforms.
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
