"""Gather, scatter and scatters that reduce. The tensor that is indexed is called the table."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Decline, Multiple, Planner, Scalar, Spec, dtypes
from tilewright.core.layout import contiguous_strides
from tilewright.core.spec import Shape
from tilewright.kernels.hints import needs_int64
from tilewright.kernels.lang.casts import cast, round_to, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import nth_tile, program_tiles
from tilewright.kernels.lang.indexing import offset_of
from tilewright.kernels.movement import atomics
from tilewright.kernels.movement.walk import Walk, lanes, locate, plan_walk
from tilewright.kernels.pointwise.copying import as_bits
from tilewright.kernels.views import replaced, view

_ATOMIC_DTYPES = dtypes.FLOATS | {torch.int32, torch.int64}


class _Table(NamedTuple):
    """A Selection as the kernels take it. The last four fields have one item for each index tensor."""

    base: Any
    strides: Any  # along the walk
    indices: Any
    index_strides: Any  # along the walk
    dim_sizes: Any  # of the dimension that the index selects along
    dim_strides: Any


@triton.jit
def _addresses(table: _Table, coordinates: tl.tuple, mask: tl.tensor, WRAP: tl.constexpr) -> tl.tuple:
    """Returns each vector's address in the table, and `mask` without the vectors that have an index out of range."""
    offset = offset_of(coordinates, table.strides)
    valid = mask
    for i in tl.static_range(len(table.indices)):
        index = tl.load(table.indices[i] + offset_of(coordinates, table.index_strides[i]), mask, other=0)
        if WRAP:
            index = tl.where(index < 0, index + table.dim_sizes[i], index)
        valid = valid & (index >= 0) & (index < table.dim_sizes[i])
        offset = offset + index.to(offset.dtype) * table.dim_strides[i]
    return table.base + offset, valid


# `debug=True` keeps a kernel's assertions. They come last because each one ends in a barrier.
@triton.jit(debug=True)
def tilewright_gather(
    table: _Table,
    out: tl.tensor,
    out_strides: tl.tuple,
    sizes: tl.tuple,
    tiles: tl.tensor,
    WRAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        coordinates, mask = locate(tile, sizes, ROWS, INDEX)
        address, valid = _addresses(table, coordinates, mask, WRAP)
        values = tl.load(address + lanes(COLUMNS), valid)
        tl.store(out + offset_of(coordinates, out_strides) + lanes(COLUMNS), values, valid)
        tl.device_assert(valid == mask, "index out of bounds")


@triton.jit(debug=True)
def tilewright_scatter(
    table: _Table,
    source: tl.tensor,  # a pointer, or the one value to write
    source_strides: tl.tuple,
    scale: tl.tensor,  # unless None, `scale * source` is added
    sizes: tl.tuple,
    tiles: tl.tensor,
    ATOMIC: tl.constexpr,  # unless None, the function of movement/atomics.py that updates the table
    WRAP: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        DTYPE: tl.constexpr = table.base.dtype.element_ty
        coordinates, mask = locate(tile, sizes, ROWS, INDEX)
        if source.dtype.is_ptr():
            values = tl.load(source + offset_of(coordinates, source_strides) + lanes(COLUMNS), mask)
        else:
            values = tl.broadcast_to(cast(source, DTYPE), (ROWS, COLUMNS))
        address, valid = _addresses(table, coordinates, mask, WRAP)
        address += lanes(COLUMNS)
        if ATOMIC is not None:
            ATOMIC(address, values, tl.broadcast_to(valid, values.shape), table.base)
        elif scale is not None:
            tl.atomic_add(address, cast(widen(values) * round_to(scale, DTYPE), DTYPE), valid, sem="relaxed")
        else:
            tl.store(address, values, valid)
        tl.device_assert(valid == mask, "index out of bounds")


class Selection(NamedTuple):
    """Elements of a table, arranged in `shape`. Each index tensor picks along one of the table's `dims`."""

    table: Spec
    shape: Shape
    strides: Shape  # of the table along `shape`; 0 in the dimensions that come from the indices
    dims: Sequence[int]
    indices: Sequence[Spec]  # with strides along `shape`
    wrap: bool = False  # a negative index counts from the end


def slices(table: Spec, dim: int, index: Spec) -> Selection:
    """Selects as `index_select` and `embedding` do: the index's dimensions take the place of `dim`."""
    before, after = (0,) * dim, (0,) * (len(table.shape) - dim - 1)
    shape = table.shape[:dim] + index.shape + table.shape[dim + 1 :]
    strides = table.strides[:dim] + (0,) * len(index.shape) + table.strides[dim + 1 :]
    expanded = view(index, (1,) * dim + index.shape + (1,) * len(after), before + index.strides + after)
    return Selection(table, shape, strides, (dim,), (expanded,))


def elements(table: Spec, dim: int, index: Spec) -> Selection:
    """Selects as `gather` does: each index element gives one table element's coordinate along `dim`."""
    if len(index.shape) != len(table.shape):
        raise Decline("the index's rank is not the tensor's")
    if any([d != dim and size > table.shape[d] for d, size in enumerate(index.shape)]):
        raise Decline("the index is larger than the tensor")
    return Selection(table, index.shape, replaced(table.strides, dim, 0), (dim,), (index,))


def gather(p: Planner, out: Spec, selection: Selection) -> None:
    """Plans `out[...] = selection`."""
    if has_work(selection):
        walk, table, out_strides = _plan(p, selection, as_bits(selection.table), [out], out.strides)
        wide = needs_int64(out, selection.table, *selection.indices)
        walk.launch(p, tilewright_gather, table, as_bits(out), out_strides, wide=wide, WRAP=selection.wrap)


def scatter(
    p: Planner, selection: Selection, source: Spec | Scalar, scale: Scalar | None = None, *, distinct: bool = False
) -> None:
    """Plans `selection = source`, or with a scale `selection += scale * source`. `distinct` says no index repeats."""
    if not has_work(selection):
        return
    dtype = selection.table.dtype
    if scale is None:
        if p.policy.deterministic and not distinct and isinstance(source, Spec) and any(source.strides):
            raise Decline("determinism is asked for, and writes to a repeated index race")
    elif dtype not in _ATOMIC_DTYPES or (dtype is torch.bfloat16 and p.target.interpreted):
        raise Decline(f"there is no atomic addition of {dtypes.short_name(dtype)}")
    elif p.policy.deterministic and dtype.is_floating_point:
        raise Decline("determinism is asked for, and atomic additions come in any order")
    _launch_scatter(p, selection, source, scale, None)


def scatter_by(p: Planner, selection: Selection, source: Spec | Scalar, reduction: str) -> None:
    """Plans `selection = reduction(selection, source)`, for "amax", "amin" or "prod"."""
    if not has_work(selection):
        return
    dtype = selection.table.dtype
    if dtype not in _ATOMIC_DTYPES:
        raise Decline(f"there is no atomic update of {dtypes.short_name(dtype)}")
    if p.policy.deterministic and reduction == "prod":
        raise Decline("determinism is asked for, and atomic products come in any order")
    if p.policy.mode == "fast" and (reduction == "prod" or dtype in dtypes.HALVES):
        raise Decline("PyTorch repeats a compare-and-swap for one thread, and we for a whole tile")
    _launch_scatter(p, selection, source, None, getattr(atomics, reduction))


def _launch_scatter(p: Planner, selection: Selection, source: Spec | Scalar, scale: Scalar | None, atomic: Any) -> None:
    destination, order, sources = selection.table, contiguous_strides(selection.shape), []
    dtype = destination.dtype
    if atomic:  # these have no vector form. They select between pointers, which AMD's buffer operations cannot do
        destination = destination._replace(aligned=False, small_storage=False)
    if isinstance(source, Spec):
        if scale is None and not atomic:
            destination, source = as_bits(destination), as_bits(source)
        sources = [source]
        order = order if 0 in source.strides else source.strides
    walk, table, source_strides = _plan(p, selection, destination, sources, order)
    if scale is not None and dtype in dtypes.HALVES and walk.width == 1 and p.policy.mode == "fast":
        raise Decline("PyTorch is faster at adding single 16-bit floats, which it pads to pairs")
    args = (table, source, source_strides, tl.constexpr(None) if scale is None else scale)
    wide = needs_int64(destination, *sources, *selection.indices)
    walk.launch(p, tilewright_scatter, *args, wide=wide, ATOMIC=atomic, WRAP=selection.wrap)


def has_work(selection: Selection) -> bool:
    """Whether anything is selected. Declines bad index dtypes, and indices that no launch would bounds-check."""
    for index in selection.indices:
        if index.dtype not in dtypes.INDEX_DTYPES:
            raise Decline("an index is a mask, or is neither int64 nor int32")
    if 0 not in selection.shape and 0 not in selection.table.shape:
        return True
    if any([index.numel for index in selection.indices]):
        raise Decline("an empty tensor is indexed")
    return False


def _plan(p: Planner, selection: Selection, table: Spec, other: list[Spec], order: Shape) -> tuple[Walk, _Table, Any]:
    """`other` holds the output or the source, unless that is a scalar. Its strides are the last result."""
    _, shape, strides, dims, indices, _ = selection
    sizes, steps = tuple([table.shape[dim] for dim in dims]), tuple([table.strides[dim] for dim in dims])
    tensors = [view(table, shape, strides), *other]
    walk = plan_walk(p, shape, tensors, [x.strides for x in indices], offsets=steps, order=order, uniform_extras=True)
    table_strides, other_strides = walk.strides if other else (*walk.strides, ())
    argument = _Table(table, table_strides, tuple(indices), walk.extra_strides, sizes, Multiple(steps, walk.width))
    return walk, argument, other_strides
