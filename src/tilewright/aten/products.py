"""Matrix products: mm, bmm and mv, the forms that add to them, and the scaled products of fp8."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from tilewright.core import Decline, Planner, Scalar, Spec, cdiv, op
from tilewright.core.dtypes import FLOATS, HALVES, compute_dtype, limits
from tilewright.core.layout import broadcasts_to
from tilewright.kernels import gemm
from tilewright.kernels.gemm import activations
from tilewright.kernels.gemm.matrices import as_matrices, transposed
from tilewright.kernels.gemm.scaled import SCALE_BLOCK
from tilewright.kernels.pointwise import InPlace
from tilewright.kernels.pointwise.formula import Destination, require_dtypes, result_for

aten = torch.ops.aten
product_op = partial(op, accumulates=True, multiplies_matrices=True)

_PER_TENSOR, _PER_ROW, _PER_1X128, _PER_128X128 = 0, 1, 4, 5  # the values of `F.ScalingType`


def _result(p: Planner, ranks: tuple[int, int], x: Spec, w: Spec, dtype: torch.dtype, out: Destination) -> Spec:
    inner = max(len(w.shape) - 2, 0)
    if (len(x.shape), len(w.shape)) != ranks or x.shape[:-2] + x.shape[-1:] != w.shape[: inner + 1]:
        raise Decline("the shapes cannot be multiplied")
    return result_for(p, out, x.shape[:-1] + w.shape[inner + 1 :], dtype)


def _product(
    ranks: tuple[int, int],
    p: Planner,
    addend: Spec | None,
    x: Spec,
    w: Spec,
    beta: float = 1,
    alpha: float = 1,
    out: Destination = None,
    *,
    dtype: torch.dtype | None = None,
    activation: Any = None,
) -> Spec:
    """`activation(beta * addend + alpha * x @ w)`, where a term whose factor is 0 is not read, NaN or not."""
    require_dtypes([x], FLOATS)
    dtype = dtype or x.dtype
    if dtype not in (x.dtype, compute_dtype(x.dtype)):
        raise Decline("the result's dtype is neither the operands' nor the one that they are summed in")
    if w.dtype is not x.dtype or (addend and addend.dtype not in (x.dtype, dtype)):
        raise Decline("the tensors' dtypes differ")
    compute = compute_dtype(x.dtype)
    if not all([abs(factor) <= limits(compute)[1] for factor in (beta, alpha)]):
        raise Decline("a factor is not finite")
    result = _result(p, ranks, x, w, dtype, out)
    if addend and not broadcasts_to(addend.shape, result.shape):
        raise Decline("the addend does not broadcast to the result")

    factors = [] if alpha == 1 else [Scalar(float(alpha), compute)]
    bias: list[Spec | Scalar] = [as_matrices(addend)] if addend and beta != 0 else []
    if bias and beta != 1:
        bias.append(Scalar(float(beta), compute))
    # A vector goes on the left, where the tiles for a single row serve it.
    left, right = (
        (as_matrices(w), as_matrices(x)) if len(w.shape) == 1 else (as_matrices(x), transposed(as_matrices(w)))
    )
    if alpha == 0:
        left, right = left.narrow(2, 0, 0), right.narrow(2, 0, 0)
    gemm.launch(p, [as_matrices(result)], left, [right], gemm.Epilogue(gemm.affine, (factors, bias), activation))
    return result


def _plain(ranks: tuple[int, int], p: Planner, x: Spec, w: Spec, out: Spec | None = None) -> Spec:
    return _product(ranks, p, None, x, w, out=out)


def _in_place(ranks: tuple[int, int], p: Planner, addend: Spec, x: Spec, w: Spec, beta: float, alpha: float) -> Spec:
    return _product(ranks, p, addend, x, w, beta, alpha, InPlace(addend))


for _ranks, _alone, _added, _added_in_place in [
    ((2, 1), aten.mv, aten.addmv, aten.addmv_),
    ((2, 2), aten.mm, aten.addmm, aten.addmm_),
    ((3, 3), aten.bmm, aten.baddbmm, aten.baddbmm_),
]:
    product_op(_alone.default, _alone.out)(partial(_plain, _ranks))
    product_op(_added.default, _added.out, static=("beta", "alpha"))(partial(_product, _ranks))
    product_op(_added_in_place.default, static=("beta", "alpha"))(partial(_in_place, _ranks))


def _plain_as(
    ranks: tuple[int, int], p: Planner, x: Spec, w: Spec, dtype: torch.dtype, out: Spec | None = None
) -> Spec:
    return _product(ranks, p, None, x, w, out=out, dtype=dtype)


def _added_as(
    ranks: tuple[int, int], p: Planner, addend: Spec, x: Spec, w: Spec, dtype: torch.dtype, *rest: Any
) -> Spec:
    if ranks == (3, 3) and addend.shape != x.shape[:-1] + w.shape[-1:]:
        raise Decline("PyTorch does not broadcast the addend of a batch with `out_dtype`")
    return _product(ranks, p, addend, x, w, *rest, dtype=dtype)


for _ranks, _alone, _added in [((2, 2), aten.mm, aten.addmm), ((3, 3), aten.bmm, aten.baddbmm)]:
    product_op(_alone.dtype, _alone.dtype_out)(partial(_plain_as, _ranks))
    product_op(_added.dtype, _added.dtype_out, static=("beta", "alpha"))(partial(_added_as, _ranks))


@product_op(aten._addmm_activation.default, aten._addmm_activation.out, static=("beta", "alpha"))
def addmm_activation(
    p: Planner, addend: Spec, x: Spec, w: Spec, beta: float, alpha: float, use_gelu: bool, out: Spec | None = None
) -> Spec:
    if not x.numel:
        raise Decline("with an empty operand, PyTorch may skip the activation")
    gelu = activations.gelu if p.target.device_type == "cpu" else activations.gelu_tanh  # as in PyTorch
    return _product((2, 2), p, addend, x, w, beta, alpha, out, activation=gelu if use_gelu else activations.relu)


def _fp8_result(p: Planner, x: Spec, w: Spec, bias: Spec | None, dtype: torch.dtype | None, out: Spec | None) -> Spec:
    require_dtypes([x, w], p.target.gemm.fp8_dtypes)
    if dtype not in (*HALVES, torch.float32):
        raise Decline("only an unscaled result of 16 or 32 bits is served")
    result = _result(p, (2, 2), x, w, dtype, out)
    k, n = w.shape
    if bias and (bias.shape != (n,) or bias.dtype is not dtype or dtype not in HALVES):
        raise Decline("the bias is not a vector in the result's 16-bit dtype")
    refused_on_a_gpu = (
        k % 16 or n % 16 or (x.strides[1], w.strides[0]) != (1, 1) or x.dtype is w.dtype is torch.float8_e5m2
    )
    if not k or (refused_on_a_gpu and p.target.device_type != "cpu"):
        raise Decline("PyTorch refuses these fp8 operands")
    return result


def _scale_result(
    p: Planner, result: Spec, x: Spec, w: Spec, scales: Sequence[Spec], per_row: bool, bias: Spec | None, fast: bool
) -> Spec:
    """The scales do not change along K, so the epilogue applies them."""
    m, n = result.shape
    fits = [s.shape for s in scales] == [(m, 1), (1, n)] if per_row else all([s.numel == 1 for s in scales])
    if not (fits and all([s.dtype is torch.float32 for s in scales])):
        raise Decline("the scales are not float32, one for each tensor or for each row")
    factors = [as_matrices(scale if per_row else scale._replace(shape=(), strides=())) for scale in scales]
    epilogue = gemm.Epilogue(gemm.affine, (factors, [as_matrices(bias)] if bias else []))
    left, right = as_matrices(x), transposed(as_matrices(w))
    gemm.launch(p, [as_matrices(result)], left, [right], epilogue, fast_accumulation=fast)
    return result


def _scale_blocks(p: Planner, result: Spec, x: Spec, w: Spec, x_scales: Spec, w_scales: Spec) -> Spec:
    """The scales have cuBLAS's layout: both are column-major, and w's has rows up to a multiple of 4."""
    (m, n), (steps, rest) = result.shape, divmod(x.shape[1], SCALE_BLOCK.value)
    if rest or m % 4 or (x.strides[1], w.strides[0]) != (1, 1):
        raise Decline("K is not contiguous and in whole blocks, or the rows are no multiple of 4")
    for scales, shape in (x_scales, (m, steps)), (w_scales, (cdiv(steps, 4) * 4, cdiv(n, SCALE_BLOCK.value))):
        is_column_major = scales.strides == (1, shape[0]) or (shape[1] == 1 and scales.strides == (1, 1))
        if scales.shape != shape or scales.dtype is not torch.float32 or not is_column_major:
            raise Decline("the block scales are not float32 in cuBLAS's layout")
    left = gemm.Scaled(as_matrices(x), as_matrices(x_scales))
    right = gemm.Scaled(transposed(as_matrices(w)), transposed(as_matrices(w_scales.narrow(0, 0, steps))))
    gemm.launch(p, [as_matrices(result)], left, [right], gemm.PLAIN)
    return result


@product_op(aten._scaled_mm.default, aten._scaled_mm.out)
def scaled_mm(
    p: Planner,
    x: Spec,
    w: Spec,
    x_scale: Spec,
    w_scale: Spec,
    bias: Spec | None,
    result_scale: Spec | None,
    dtype: torch.dtype | None,
    fast_accumulation: bool,
    out: Spec | None = None,
) -> Spec:
    if result_scale:
        raise Decline("only an unscaled result of 16 or 32 bits is served")
    result, per_row = _fp8_result(p, x, w, bias, dtype, out), not x_scale.numel == w_scale.numel == 1
    return _scale_result(p, result, x, w, (x_scale, w_scale), per_row, bias, fast_accumulation)


@product_op(aten._scaled_mm_v2.default, aten._scaled_mm_v2.out)
def scaled_mm_by_recipe(
    p: Planner,
    x: Spec,
    w: Spec,
    x_scales: Sequence[Spec],
    x_recipes: Sequence[int],
    x_swizzles: Sequence[int],
    w_scales: Sequence[Spec],
    w_recipes: Sequence[int],
    w_swizzles: Sequence[int],
    bias: Spec | None,
    dtype: torch.dtype | None,
    contracted_dims: Sequence[int],
    fast_accumulation: bool,
    out: Spec | None = None,
) -> Spec:
    if (
        contracted_dims
        or any([*x_swizzles, *w_swizzles])
        or {*map(len, (x_scales, x_recipes, w_scales, w_recipes))} != {1}
    ):
        raise Decline("the scales are swizzled or have several levels, or K's dimensions are named")
    result = _fp8_result(p, x, w, bias, dtype, out)
    scales, recipes = (x_scales[0], w_scales[0]), (x_recipes[0], w_recipes[0])
    if recipes in ((_PER_TENSOR, _PER_TENSOR), (_PER_ROW, _PER_ROW)):
        return _scale_result(p, result, x, w, scales, recipes[0] == _PER_ROW, bias, fast_accumulation)
    if (
        recipes != (_PER_1X128, _PER_128X128)
        or bias
        or fast_accumulation
        or not x.dtype is w.dtype is torch.float8_e4m3fn
    ):
        raise Decline("the only block scales served are 1x128 by 128x128, on e4m3 with no bias or fast accumulation")
    return _scale_blocks(p, result, x, w, *scales)
