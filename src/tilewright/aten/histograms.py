"""bincount and histc."""

from __future__ import annotations

import struct

import torch
import triton
import triton.language as tl

from tilewright.aten.copies import convert
from tilewright.aten.extremes import as_range, min_and_max
from tilewright.aten.fills import fill
from tilewright.core import Decline, Planner, Scalar, Spec, dtypes, op
from tilewright.core.dtypes import INDEX_DTYPES
from tilewright.core.layout import is_contiguous, is_dense
from tilewright.core.sizes import maximum
from tilewright.kernels import reduction
from tilewright.kernels.bounds import read_bound
from tilewright.kernels.hints import INT32_REACH
from tilewright.kernels.histogram import Bounds, launch_histogram
from tilewright.kernels.movement import indexed
from tilewright.kernels.pointwise.copying import contiguous
from tilewright.kernels.pointwise.formula import require_dtypes, result_for

aten = torch.ops.aten

_WIDE_FLOATS = frozenset({torch.float32, torch.float64})
_EXACT_IN_FLOAT32 = 2**24


@op(aten.bincount.default)
def bincount(p: Planner, ids: Spec, weights: Spec | None, minlength: int) -> Spec:
    require_dtypes([ids], dtypes.INTEGERS)
    if len(ids.shape) != 1 or minlength < 0 or (weights and weights.shape != ids.shape):
        raise Decline("the ids are not a vector, the weights are not one for each, or minlength is negative")
    if not ids.numel:
        return fill(p, p.empty((minlength,), torch.int64), 0)
    if weights:
        require_dtypes([weights], dtypes.ALL)
    _require_fast(p, p.target.has_ptx and not weights)
    bound = read_bound(p, ids)
    if bound is None:
        raise Decline("an id is negative")
    bins = maximum(bound, minlength)
    if not weights:
        return _count(p, p.empty((bins,), torch.int64), ids, ())
    dtype = torch.float32 if weights.dtype is torch.float32 else torch.float64
    sums = fill(p, p.empty((bins,), dtype), 0)
    if ids.dtype not in INDEX_DTYPES:
        ids = convert(p, p.empty(ids.shape, torch.int32), ids)
    if weights.dtype is not dtype:
        weights = convert(p, p.empty(ids.shape, dtype), weights)
    indexed.scatter(p, indexed.slices(sums, 0, ids), weights, Scalar(1, dtype))
    return sums


@op(aten.histc.default, aten.histc.out, static=["min", "max"], sizes=["bins"])
def histc(p: Planner, x: Spec, bins: int, low: float, high: float, out: Spec | None = None) -> Spec:
    # PyTorch's GPU kernel takes no 16-bit floats, and its CPU kernel no integers.
    require_dtypes([x], _WIDE_FLOATS if p.target.device_type == "cpu" else _WIDE_FLOATS | dtypes.INTEGERS)
    if bins <= 0:
        raise Decline("there are no bins")
    if p.policy.deterministic and x.dtype.is_floating_point:
        raise Decline("determinism is asked for, and PyTorch may refuse it for floats")
    _require_fast(p, p.target.has_ptx)
    bounds = _given_bounds(x, bins, low, high) if low != high else _bounds_of(p, x) if x.numel else ()
    return _count(p, result_for(p, out, (bins,), x.dtype), x, bounds)


def _require_fast(p: Planner, adds_in_shared_memory: bool) -> None:
    if p.policy.mode == "fast" and not adds_in_shared_memory:
        raise Decline("PyTorch adds in shared memory, and we would add in global memory")


def _count(p: Planner, out: Spec, x: Spec, bounds: Bounds | tuple[()]) -> Spec:
    if x.numel > INT32_REACH or out.numel > INT32_REACH:
        raise Decline("there are too many values or bins")
    adds_exactly = out.dtype.itemsize >= 4 and (out.dtype is not torch.float32 or x.numel <= _EXACT_IN_FLOAT32)
    counts = fill(p, out if adds_exactly and is_contiguous(out) else p.empty(out.shape, torch.int32), 0)
    launch_histogram(p, counts, x if is_dense(x) else contiguous(p, x), bounds)
    return out if counts is out else convert(p, out, counts)


def _given_bounds(x: Spec, bins: int, low: float, high: float) -> Bounds:
    lowest, highest = dtypes.limits(x.dtype)
    if isinstance(low, complex) or isinstance(high, complex) or not lowest <= low < high <= highest:
        raise Decline("the range is empty, or does not fit the dtype")
    dtype = x.dtype
    if not dtype.is_floating_point:
        low, high = int(low), int(high)
        is_narrow = max(-low, high) < 2**30 and (high - low) * bins < 2**31
        dtype = torch.int32 if is_narrow else torch.int64
    elif dtype is torch.float32:
        low, high = struct.unpack("2f", struct.pack("2f", low, high))
    if low == high:
        raise Decline("the range is empty, or does not fit the dtype")
    return Scalar(low, dtype), Scalar(high, dtype)


@triton.jit
def _checked_range(state: tl.tuple, params: tl.tuple) -> tl.tuple:
    low, high = state
    margin = (low == high).to(low.dtype)
    low, high = low - margin, high + margin
    return low, high, (low < high) & (low - low == high - high)  # the differences are NaN unless both are finite


def _bounds_of(p: Planner, x: Spec) -> Bounds:
    """The range of the values. The host waits to learn whether it is finite, since PyTorch raises if not."""
    dtype = x.dtype if x.dtype.is_floating_point else torch.int64
    lowest, highest = dtypes.value_range(dtype)
    low, high, is_valid = p.empty((), dtype), p.empty((), dtype), p.empty((), torch.int32)
    kind = reduction.Reduction(min_and_max, as_range, _checked_range)
    start = Scalar(highest, dtype), Scalar(lowest, dtype)
    reduction.launch(p, kind, [low, high, is_valid], [x], range(len(x.shape)), (dtype,), start, any_order=True)
    if not p.read(is_valid):
        raise Decline("the values' range is not finite")
    return low, high
