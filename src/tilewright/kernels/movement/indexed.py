"""Reads from, writes to or adds to a table, at the places that index tensors name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Decline, Multiple, Planner, Scalar, Spec, dtypes
from tilewright.core.layout import contiguous_strides
from tilewright.core.spec import Shape
from tilewright.kernels.hints import is_wide
from tilewright.kernels.lang.casts import cast, round_to, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.indexing import offset_of
from tilewright.kernels.movement.views import as_bits, view
from tilewright.kernels.movement.walk import Walk, lanes, locate, plan_walk

INDEX_DTYPES = (torch.int64, torch.int32)
_ATOMIC_DTYPES = dtypes.FLOATS | {torch.int32, torch.int64}


@triton.jit
def follow(table: tl.tuple, coordinates: tl.tuple, mask: tl.tensor, WRAP: tl.constexpr) -> tl.tuple:
    """Each vector's address in the table, and whether its indices are all in range."""
    start, strides, indices, index_strides, extents, steps = table
    offset = offset_of(coordinates, strides)
    valid = mask
    for i in tl.static_range(len(indices)):
        index = tl.load(indices[i] + offset_of(coordinates, index_strides[i]), mask, other=0)
        if WRAP:
            index = tl.where(index < 0, index + extents[i], index)
        valid = valid & (index >= 0) & (index < extents[i])
        offset = offset + index.to(offset.dtype) * steps[i]
    return start + offset, valid


# `debug` keeps a kernel's assertions. They come last because each ends in a barrier.
@triton.jit(debug=True)
def tilewright_gather(
    table: tl.tuple,
    out: tl.tensor,
    out_strides: tl.tuple,
    sizes: tl.tuple,
    WRAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    coordinates, mask = locate(sizes, ROWS, INDEX)
    place, valid = follow(table, coordinates, mask, WRAP)
    values = tl.load(place + lanes(COLUMNS), valid)
    tl.store(out + offset_of(coordinates, out_strides) + lanes(COLUMNS), values, valid)
    tl.device_assert(valid == mask, "index out of bounds")


@triton.jit(debug=True)
def tilewright_scatter(
    table: tl.tuple,
    source: tl.tensor,  # a pointer, or the one value to write
    source_strides: tl.tuple,
    scale: tl.tensor,  # None to overwrite; otherwise `scale * source` is added
    sizes: tl.tuple,
    WRAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    DTYPE: tl.constexpr = table[0].dtype.element_ty
    coordinates, mask = locate(sizes, ROWS, INDEX)
    if source.dtype.is_ptr():
        values = tl.load(source + offset_of(coordinates, source_strides) + lanes(COLUMNS), mask)
    else:
        values = tl.broadcast_to(cast(source, DTYPE), (ROWS, COLUMNS))
    place, valid = follow(table, coordinates, mask, WRAP)
    if scale is None:
        tl.store(place + lanes(COLUMNS), values, valid)
    else:
        tl.atomic_add(place + lanes(COLUMNS), cast(widen(values) * round_to(scale, DTYPE), DTYPE), valid, sem="relaxed")
    tl.device_assert(valid == mask, "index out of bounds")


class Selection(NamedTuple):
    """Elements of a table, arranged in `shape`. Each index tensor picks along one of the table's `dims`."""

    table: Spec
    shape: Shape
    strides: Shape  # through the table along `shape`, and 0 where only the indices move
    dims: Sequence[int]
    indices: Sequence[Spec]  # with strides along `shape`
    wrap: bool = False  # a negative index counts from the end


def slices(table: Spec, dim: int, index: Spec) -> Selection:
    """The table with `dim` replaced by all of the index's dimensions."""
    before, after = (0,) * dim, (0,) * (len(table.shape) - dim - 1)
    shape = table.shape[:dim] + index.shape + table.shape[dim + 1 :]
    strides = table.strides[:dim] + (0,) * len(index.shape) + table.strides[dim + 1 :]
    spread = view(index, (1,) * dim + index.shape + (1,) * len(after), before + index.strides + after)
    return Selection(table, shape, strides, (dim,), (spread,))


def elements(table: Spec, dim: int, index: Spec) -> Selection:
    """One element for each of the index's, which gives its coordinate along `dim`."""
    if len(index.shape) != len(table.shape):
        raise Decline("the index's rank is not the tensor's")
    if any([d != dim and size > table.shape[d] for d, size in enumerate(index.shape)]):
        raise Decline("the index is larger than the tensor")
    return Selection(table, index.shape, (*table.strides[:dim], 0, *table.strides[dim + 1 :]), (dim,), (index,))


def gather(p: Planner, out: Spec, selection: Selection) -> None:
    """Plans `out[...] = selection`."""
    if has_work(selection):
        walk, table = _plan(p, selection, as_bits(selection.table), [out], out.strides)
        wide = is_wide(out, selection.table, *selection.indices)
        walk.launch(p, tilewright_gather, table, as_bits(out), walk.strides[1], wide=wide, WRAP=selection.wrap)


def scatter(p: Planner, selection: Selection, source: Spec | Scalar, scale: Scalar | None = None) -> None:
    """Plans `selection = source`, or with a scale `selection += scale * source`."""
    if not has_work(selection):
        return
    dtype = selection.table.dtype
    if scale is None:
        if p.policy.deterministic and isinstance(source, Spec) and any(source.strides):
            raise Decline("determinism is asked for, and writes to a repeated index race")
    elif dtype not in _ATOMIC_DTYPES or (dtype is torch.bfloat16 and p.target.interpreted):
        raise Decline(f"there is no atomic addition of {dtypes.short_name(dtype)}")
    elif p.policy.deterministic and dtype.is_floating_point:
        raise Decline("determinism is asked for, and atomic additions come in any order")

    destination, order, sources = selection.table, contiguous_strides(selection.shape), []
    if isinstance(source, Spec):
        if scale is None:
            destination, source = as_bits(destination), as_bits(source)
        sources = [source]
        order = order if 0 in source.strides else source.strides
    walk, table = _plan(p, selection, destination, sources, order)
    if scale is not None and dtype in dtypes.HALVES and walk.width == 1 and p.policy.mode == "fast":
        raise Decline("PyTorch is faster at adding single 16-bit floats, which it pads to pairs")
    walk.launch(
        p,
        tilewright_scatter,
        table,
        source,
        walk.strides[1] if sources else (),
        tl.constexpr(None) if scale is None else scale,
        wide=is_wide(destination, *sources, *selection.indices),
        WRAP=selection.wrap,
    )


def has_work(selection: Selection) -> bool:
    """Declines a selection whose indices no kernel can check."""
    for index in selection.indices:
        if index.dtype not in INDEX_DTYPES:
            raise Decline("an index is a mask, or is neither int64 nor int32")
    if 0 not in selection.shape and 0 not in selection.table.shape:
        return True
    if any([index.numel for index in selection.indices]):
        raise Decline("an empty tensor is indexed")
    return False


def _plan(p: Planner, selection: Selection, table: Spec, others: list[Spec], order: Shape) -> tuple[Walk, Any]:
    """The walk, and the `table` argument that `follow` takes."""
    _, shape, strides, dims, indices, _ = selection
    extents = tuple([table.shape[dim] for dim in dims])
    steps = tuple([table.strides[dim] for dim in dims])
    tensors = [view(table, shape, strides), *others]
    walk = plan_walk(p, shape, tensors, [x.strides for x in indices], offsets=steps, order=order, steady_rulers=True)
    return walk, (table, walk.strides[0], tuple(indices), walk.rulers, extents, Multiple(steps, walk.width))
