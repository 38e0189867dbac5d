"""Matrix products: mm, bmm and mv, the forms that add to them, and fp8's _scaled_mm."""

from __future__ import annotations

from functools import partial

import torch

from tilewright.core import Decline, Planner, Scalar, Spec, op
from tilewright.core.dtypes import FLOATS, HALVES, compute_dtype, limits
from tilewright.core.layout import broadcasts_to
from tilewright.kernels import gemm
from tilewright.kernels.gemm.matrices import as_matrices, transposed
from tilewright.kernels.pointwise import InPlace
from tilewright.kernels.pointwise.formula import Destination, require_dtypes, result_for

aten = torch.ops.aten
product_op = partial(op, accumulates=True, multiplies_matrices=True)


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
) -> Spec:
    """`beta * addend + alpha * x @ w`, where a term whose factor is 0 is not read, NaN or not."""
    require_dtypes([x], FLOATS)
    if w.dtype is not x.dtype or (addend and addend.dtype is not x.dtype):
        raise Decline("the tensors' dtypes differ")
    compute = compute_dtype(x.dtype)
    if not all([abs(factor) <= limits(compute)[1] for factor in (beta, alpha)]):
        raise Decline("a factor is not finite")
    result = _result(p, ranks, x, w, x.dtype, out)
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
    gemm.launch(p, [as_matrices(result)], left, [right], gemm.Epilogue(gemm.affine, (factors, bias)))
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
    require_dtypes([x, w], p.target.gemm.fp8_dtypes)
    if dtype not in (*HALVES, torch.float32) or result_scale:
        raise Decline("only an unscaled result of 16 or 32 bits is served")
    result = _result(p, (2, 2), x, w, dtype, out)
    (m, n), k = result.shape, x.shape[1]
    per_row = (x_scale.shape, w_scale.shape) == ((m, 1), (1, n)) and not x_scale.numel == w_scale.numel == 1
    if not x_scale.dtype is w_scale.dtype is torch.float32 or not (per_row or x_scale.numel == w_scale.numel == 1):
        raise Decline("the scales are not float32, one for each tensor or for each row")
    if bias and (bias.shape != (n,) or bias.dtype is not dtype or dtype not in HALVES):
        raise Decline("the bias is not a vector in the result's 16-bit dtype")
    refused_on_a_gpu = (
        k % 16 or n % 16 or (x.strides[1], w.strides[0]) != (1, 1) or x.dtype is w.dtype is torch.float8_e5m2
    )
    if not k or (refused_on_a_gpu and p.target.device_type != "cpu"):
        raise Decline("PyTorch refuses these fp8 operands")

    scales = [as_matrices(scale if per_row else scale._replace(shape=(), strides=())) for scale in (x_scale, w_scale)]
    epilogue = gemm.Epilogue(gemm.affine, (scales, [as_matrices(bias)] if bias else []))
    left, right = as_matrices(x), transposed(as_matrices(w))
    gemm.launch(p, [as_matrices(result)], left, [right], epilogue, fast_accumulation=fast_accumulation)
    return result
