"""searchsorted, bucketize and isin."""

from __future__ import annotations

from math import prod

import torch
import triton
import triton.language as tl

from tilewright.aten.comparison import eq, ne
from tilewright.aten.copies import convert
from tilewright.core import Decline, Number, Planner, Scalar, Spec, dtypes, op
from tilewright.core.layout import is_contiguous
from tilewright.kernels.bounds import read_bound
from tilewright.kernels.lang.casts import widen
from tilewright.kernels.movement import indexed
from tilewright.kernels.pointwise import Value, tiling
from tilewright.kernels.pointwise.formula import require_dtypes, result_for
from tilewright.kernels.search import bisect, launch_search
from tilewright.kernels.sort import MAX_LENGTH, sort_along
from tilewright.kernels.views import flattened, scalar_for

aten = torch.ops.aten

_MANY = 2**16  # fast mode declines a call whose values and table entries both pass this
_MAX_SCANNED = 32  # test elements that isin compares one by one. It sorts and searches any more


@op(aten.searchsorted.Tensor, aten.searchsorted.Tensor_out, aten.searchsorted.Scalar, aten.searchsorted.Scalar_out)
def searchsorted(
    p: Planner,
    tables: Spec,
    values: Spec | Number,
    out_int32: bool,
    right: bool,
    side: str | None,
    sorter: Spec | None,
    out: Spec | None = None,
) -> Spec:
    shape = values.shape if isinstance(values, Spec) else ()
    if side not in (None, "left", "right") or (right and side == "left"):
        raise Decline("the side is unknown, or contradicts `right`")
    if len(tables.shape) != 1 and not (len(tables.shape) == len(shape) > 0 and tables.shape[:-1] == shape[:-1]):
        raise Decline("there is neither one table nor one for each row")
    if out_int32 and tables.shape[-1] >= 2**31 - 1:
        raise Decline("the places do not fit int32")
    require_dtypes([tables, values], dtypes.ALL)
    dtype = dtypes.promote([tables, values], p.policy.default_dtype)
    if dtype is torch.bool:
        raise Decline("bool is not served")
    if p.policy.mode == "fast" and min(prod(shape), tables.shape[-1]) > _MANY:
        raise Decline("PyTorch is a little quicker at many searches of a table that does not stay in L1")
    source = values if isinstance(values, Spec) else scalar_for(p, values, dtype)
    if sorter:
        tables = _in_order(p, tables, sorter)
    result = result_for(p, out, shape, torch.int32 if out_int32 else torch.int64)
    if result.numel:
        launch_search(p, result, source, _dense(p, tables, dtype), right or side == "right")
    return result


def _in_order(p: Planner, tables: Spec, sorter: Spec) -> Spec:
    if sorter.shape != tables.shape or sorter.dtype is not torch.int64:
        raise Decline("the sorter is not one int64 for each entry")
    if not sorter.numel:
        return tables
    bound = read_bound(p, sorter)
    if bound is None or bound > tables.shape[-1]:
        raise Decline("the sorter is out of range")
    ordered = p.empty(tables.shape, tables.dtype)
    indexed.gather(p, ordered, indexed.elements(tables, len(tables.shape) - 1, sorter))
    return ordered


def _dense(p: Planner, x: Spec, dtype: torch.dtype) -> Spec:
    return x if x.dtype is dtype and is_contiguous(x) else convert(p, p.empty(x.shape, dtype), x)


@op(aten.bucketize.Tensor, aten.bucketize.Tensor_out, aten.bucketize.Scalar)
def bucketize(
    p: Planner, values: Spec | Number, boundaries: Spec, out_int32: bool, right: bool, out: Spec | None = None
) -> Spec:
    if len(boundaries.shape) != 1:
        raise Decline("the boundaries are not a vector")
    return searchsorted(p, boundaries, values, out_int32, right, None, None, out)


@triton.jit
def _is_less(entry: tl.tensor, x: tl.tensor) -> tl.tensor:
    return entry < x


@triton.jit
def is_among(x: Value, table: tl.tensor, length: tl.tensor, SORTED: tl.constexpr, INVERT: tl.constexpr) -> Value:
    if SORTED:
        place = bisect(table, length, x, tl.full(x.shape, True, tl.int1), _is_less)
        found = widen(tl.load(table + tl.minimum(place, length - 1))) == x
    else:
        found = tl.full(x.shape, False, tl.int1)
        for entry in range(length):
            found |= widen(tl.load(table + entry)) == x
    return ~found if INVERT else found


@op(aten.isin.Tensor_Tensor, aten.isin.Tensor_Tensor_out)
def isin(p: Planner, x: Spec, tests: Spec, _assume_unique: bool, invert: bool, out: Spec | None = None) -> Spec:
    require_dtypes([x, tests], dtypes.NUMERIC)
    dtype, length = torch.promote_types(x.dtype, tests.dtype), tests.numel
    if p.target.device_type == "cpu" and dtype is not dtypes.promote([x, tests], p.policy.default_dtype):
        raise Decline("PyTorch's CPU kernel ranks a 0-d tensor's dtype lower than its GPU kernel does")
    if length > MAX_LENGTH:
        raise Decline("there are too many test elements")
    result = result_for(p, out, x.shape, torch.bool)
    if x.numel:
        table, is_long = flattened(_dense(p, tests, dtype)), length > _MAX_SCANNED
        if is_long:
            unsorted, table = table, p.empty((length,), dtype)
            sort_along(p, unsorted, 0, table, p.empty((length,), torch.int32), descending=False)
        statics = (table, length, tl.constexpr(is_long), tl.constexpr(invert))
        tiling.launch(p, is_among, [result], [x], (torch.bool, dtype), statics)
    return result


@op(aten.isin.Tensor_Scalar, aten.isin.Tensor_Scalar_out)
def isin_number(p: Planner, x: Spec, test: Number, _assume_unique: bool, invert: bool, out: Spec | None = None) -> Spec:
    require_dtypes([x, test], dtypes.NUMERIC)
    return (ne if invert else eq)(p, x, test, out=result_for(p, out, x.shape, torch.bool))


@op(aten.isin.Scalar_Tensor, aten.isin.Scalar_Tensor_out)
def number_isin(p: Planner, x: Number, tests: Spec, unique: bool, invert: bool, out: Spec | None = None) -> Spec:
    """On a GPU, PyTorch compares in the number's own 64 bits, as if it were a tensor."""
    require_dtypes([x], dtypes.NUMERIC)
    return isin(p, convert(p, p.empty((), x.dtype), Scalar(x, x.dtype)), tests, unique, invert, out)
