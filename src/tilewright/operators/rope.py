"""`tilewright.nn.rope`: the rotary embedding of queries and keys, in one launch each way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.aten.copies import empty_like
from tilewright.core import Planner, Spec, cdiv
from tilewright.core.layout import strides_in_order
from tilewright.kernels.hints import index_dtype, vector_strides
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.pointwise.kernel import by_vectors, evaluate
from tilewright.operators import library
from tilewright.operators.derivatives import refuse_second_derivative
from tilewright.operators.layer_calls import needs_gradient, require_floats

# Of [batch, heads, positions, size], fastest first. This is a projection's own order, and its heads share angles.
_BY_TOKEN = (3, 1, 2, 0)


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for q [B, H, S, D] and for k [B, Hkv, S, D], each in its own memory order.

    cos, sin: [B or 1, S, D], or [B or 1, S, D / 2] where both halves of a head share them.
    """
    if not needs_gradient("rope", q, k, cos, sin):
        return _forward(q, k, cos, sin)
    if cos.requires_grad or sin.requires_grad:
        raise RuntimeError("tilewright.nn.rope has no gradient for cos and sin; detach them")
    return _Differentiable.apply(q, k, cos, sin)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        results = _forward(q, k, cos, sin)
        ctx.save_for_backward(cos, sin)
        ctx.dtypes = q.dtype, k.dtype
        ctx.by_token = True if q.stride(1) < q.stride(2) else False  # noqa: SIM210 (bool() stays symbolic)
        return results

    @staticmethod
    def backward(ctx: Any, for_q: Tensor, for_k: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("tilewright.nn.rope")
        return *_backward(for_q, for_k, *ctx.saved_tensors, *ctx.dtypes, ctx.by_token), None, None


@triton.jit
def _rotated(
    low: tl.tensor, high: tl.tensor, cos_low: tl.tensor, cos_high: tl.tensor, sin_low: tl.tensor, sin_high: tl.tensor
) -> tl.tuple:
    # The compiler might fuse either product, and choose differently for another layout.
    return tl.fma(low, cos_low, high * sin_low * -1.0), tl.fma(high, cos_high, low * sin_high)


@triton.jit
def tilewright_rope(
    jobs: tl.tuple,  # q's and k's: (operands, strides, sizes, first tile, tiles), as the pointwise kernel takes them
    tiles: tl.tensor,
    DTYPES: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        for i in tl.static_range(2):
            operands, strides, sizes, first, count = jobs[i]
            if (tile >= first) & (tile < first + count):
                coordinates, mask = by_vectors(tl.cast(tile - first, INDEX), sizes, ROWS, COLUMNS)
                evaluate(operands, strides, coordinates, mask, (), _rotated, DTYPES, 2)


def _halves(x: Spec, half: int) -> list[Spec]:
    return [x.narrow(3, start, half) for start in (0, x.shape[3] - half)]


def _strides(x: Spec, width: int) -> tuple[Any, bool]:
    """In the kernel's order, and whether they allow vectors. A dimension of one element is broadcast."""
    plain = tuple([x.strides[dim] if x.shape[dim] > 1 else 0 for dim in _BY_TOKEN])
    hinted = vector_strides(x, plain, (), width) if x.shape[3] % width == 0 else None
    return (hinted[0], True) if hinted else (plain, False)


def _launch(p: Planner, outputs: Sequence[Spec], inputs: Sequence[Spec], cos: Spec, sin: Spec, step: int) -> None:
    """A `step` of -1 swaps the halves of all but sin, which transposes the rotation."""
    half, tiling = inputs[0].shape[3] // 2, p.target.pointwise
    cos, sin = (x._replace(shape=(x.shape[0], 1, *x.shape[1:]), strides=(x.strides[0], *x.strides)) for x in (cos, sin))
    angles = [*_halves(cos, half)[::step], *_halves(sin, half)]
    heads = [[*_halves(out, half)[::step], *_halves(x, half)[::step]] for out, x in zip(outputs, inputs)]
    tensors = [*heads[0], *heads[1], *angles]
    width, threads = (
        p.target.vector_bytes // max([x.dtype.itemsize for x in tensors]),
        tiling.warps * p.target.warp_size,
    )
    # The angles have no say: they stay in the cache, and gpt-oss has them transposed.
    columns = width if all([_strides(x, width)[1] for x in heads[0] + heads[1]]) else 1
    rows, warps = tiling.fit(threads if columns > 1 else threads * tiling.scalars_per_thread, columns)

    jobs, tiles = [], 0
    for own in heads:
        operands, count = (*own, *angles), cdiv(own[0].numel, rows * columns)
        strides = tuple([_strides(x, width)[0] for x in operands])
        jobs.append((operands, strides, tuple([own[0].shape[dim] for dim in _BY_TOKEN]), tiles, count))
        tiles += count
    p.launch(
        tilewright_rope,
        (min(tiles, p.target.max_grid[0]),),
        tuple(jobs),
        tiles,
        DTYPES=(torch.float64 if any([x.dtype is torch.float64 for x in tensors]) else torch.float32,) * 8,
        ROWS=rows,
        COLUMNS=columns,
        INDEX=index_dtype(max([x.numel for x in outputs]), tensors),
        num_warps=warps,
    )


def _result_dtypes(q: Any, k: Any, cos: Any, sin: Any) -> list[torch.dtype]:
    require_floats(q=q, k=k, cos=cos, sin=sin)
    if len(q.shape) != 4 or len(k.shape) != 4 or (q.shape[0], *q.shape[2:]) != (k.shape[0], *k.shape[2:]):
        raise ValueError(f"q must be [B, H, S, D] and k [B, Hkv, S, D], not {list(q.shape)} and {list(k.shape)}")
    batch, _, positions, size = q.shape
    if size % 2:
        raise ValueError(f"a head's size must be even, not {size}")
    for name, x in (("cos", cos), ("sin", sin)):
        if x.shape[1:] not in [(positions, size), (positions, size // 2)] or x.shape[0] not in (1, batch):
            raise ValueError(f"{name} must be [{batch} or 1, {positions}, {size} or {size // 2}], not {list(x.shape)}")
    return [torch.promote_types(x.dtype, torch.promote_types(cos.dtype, sin.dtype)) for x in (q, k)]


def _plan_forward(p: Planner, q: Spec, k: Spec, cos: Spec, sin: Spec) -> tuple[Spec, ...]:
    outputs = tuple([empty_like(p, x, dtype) for x, dtype in zip((q, k), _result_dtypes(q, k, cos, sin))])
    _launch(p, outputs, (q, k), cos, sin, 1)
    return outputs


def _fake_forward(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, ...]:
    return tuple([torch.empty_like(x, dtype=dtype) for x, dtype in zip((q, k), _result_dtypes(q, k, cos, sin))])


def _gradient_strides(grad: Any, by_token: bool) -> tuple[int, ...]:
    """In q's order whatever the gradient's own, or autograd would copy it into that."""
    return strides_in_order(grad.shape, _BY_TOKEN if by_token else (3, 2, 1, 0))


def _plan_backward(
    p: Planner, q: Spec, k: Spec, cos: Spec, sin: Spec, q_dtype: torch.dtype, k_dtype: torch.dtype, by_token: bool
) -> tuple[Spec, ...]:
    _result_dtypes(q, k, cos, sin)
    pairs = ((q, q_dtype), (k, k_dtype))
    outputs = tuple([p.empty(x.shape, dtype, _gradient_strides(x, by_token)) for x, dtype in pairs])
    _launch(p, outputs, (q, k), cos, sin, -1)
    return outputs


def _fake_backward(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, q_dtype: torch.dtype, k_dtype: torch.dtype, by_token: bool
) -> tuple[Tensor, ...]:
    pairs = ((q, q_dtype), (k, k_dtype))
    return tuple([x.new_empty_strided(x.shape, _gradient_strides(x, by_token), dtype=dtype) for x, dtype in pairs])


_forward = library.define(
    "rope", "(Tensor q, Tensor k, Tensor cos, Tensor sin) -> (Tensor, Tensor)", _plan_forward, _fake_forward
)
_backward = library.define(
    "rope_backward",
    "(Tensor for_q, Tensor for_k, Tensor cos, Tensor sin, ScalarType q_dtype, ScalarType k_dtype, bool by_token)"
    " -> (Tensor, Tensor)",
    _plan_backward,
    _fake_backward,
)
