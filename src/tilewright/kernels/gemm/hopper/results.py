"""A warpgroup's epilogue. It works on chunks of its sums, so that some can be stored during the next tile's steps."""

from __future__ import annotations

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tilewright.kernels.gemm.epilogue import Elements, results_at
from tilewright.kernels.gemm.loads import ragged_cursor
from tilewright.kernels.lang import hopper
from tilewright.kernels.lang.casts import cast
from tilewright.kernels.lang.hopper import WARPGROUP_ROWS


class Corner(NamedTuple):
    """Where a warpgroup's part of the outputs starts."""

    batch: Any
    row: Any  # counted from the span's start
    column: Any
    span: Any  # the group's rows, or all


@gluon.jit
def new_staging(outputs: gl.tuple, FORM: gl.constexpr) -> gl.tuple:
    """A warpgroup's buffers for each width of chunk."""
    staging = ()  # type: gl.tuple
    for kind in gl.static_range(len(outputs)):
        staging = staging + (hopper.slots_for(outputs[kind][0], FORM.slots[kind]),)
    return staging


@gluon.jit
def chunks_of(
    sums: gl.tuple,
    epilogue: gl.tuple,
    corner: Corner,
    DTYPE: gl.constexpr,
    EPILOGUE: gl.constexpr,
    ACTIVATION: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tuple:
    """For each chunk, each output's values as [rows, columns]."""
    INDEX: gl.constexpr = gl.int64 if FORM.wide_index else gl.int32
    products, chunks = _products(sums, FORM), ()  # type: gl.tuple, gl.tuple
    for i in gl.static_range(len(products[0])):
        tiles = [product[i].permute(1, 0) if FORM.swapped else product[i] for product in products]
        row, column = _corner_of_chunk(corner, i, FORM)
        rows = row.to(INDEX) + gl.arange(0, tiles[0].shape[0], gl.SliceLayout(1, tiles[0].type.layout))
        columns = column.to(INDEX) + gl.arange(0, tiles[0].shape[1], gl.SliceLayout(0, tiles[0].type.layout))
        in_rows, in_columns = rows < corner.span.size, columns < epilogue.n
        at = Elements(corner.batch.to(INDEX), rows + corner.span.start, columns, in_rows, in_columns)
        values = results_at(tiles, epilogue, at, EPILOGUE, ACTIVATION)
        chunks = chunks + ([cast(value, DTYPE) for value in values[: len(FORM.stores[i])]],)
    return chunks


@gluon.jit
def _products(sums: gl.tuple, FORM: gl.constexpr) -> gl.tuple:
    """The chunks of the product, or those of a gate and of its other half."""
    first, second = (), ()  # type: gl.tuple, gl.tuple
    for i in gl.static_range(len(sums)):
        if FORM.gate == "":
            first = first + _in_chunks(sums[i], FORM)
        else:
            if FORM.gate == "halves":
                gate, up = _halves(sums[i])
            elif FORM.gate == "left":
                pairs = sums[i].reshape([4, 2, 8, sums[i].shape[1]]).permute(0, 2, 3, 1)
                gate, up = pairs.reshape([WARPGROUP_ROWS // 2, sums[i].shape[1], 2]).split()
            else:
                gate, up = sums[i].reshape([WARPGROUP_ROWS, sums[i].shape[1] // 2, 2]).split()
            first, second = first + _in_chunks(gate, FORM), second + _in_chunks(up, FORM)
    return (first,) if FORM.gate == "" else (first, second)


@gluon.jit
def _in_chunks(tile: gl.tensor, FORM: gl.constexpr) -> gl.tuple:
    if tile.shape[1] <= FORM.chunk_widths[-1]:
        return (tile,)
    else:
        left, right = _halves(tile)
        return _in_chunks(left, FORM) + _in_chunks(right, FORM)


@gluon.jit
def _halves(tile: gl.tensor) -> gl.tuple:
    return tile.reshape([tile.shape[0], 2, tile.shape[1] // 2]).permute(0, 2, 1).split()


@gluon.jit
def _corner_of_chunk(corner: Corner, CHUNK: gl.constexpr, FORM: gl.constexpr) -> gl.tuple:
    OFFSET: gl.constexpr = FORM.chunk_offsets[CHUNK]
    return (corner.row + OFFSET, corner.column) if FORM.swapped else (corner.row, corner.column + OFFSET)


@gluon.jit
def store_chunks(
    chunks: gl.tuple,
    FIRST: gl.constexpr,  # the number of the first among the tile's
    begin: gl.tensor,
    end: gl.tensor,
    outputs: gl.tuple,
    staging: gl.tuple,
    corner: Corner,
    FORM: gl.constexpr,
) -> None:
    """Stores `chunks[begin:end]`."""
    for i in gl.static_range(len(chunks)):
        if (i >= begin) & (i < end):
            row, column = _corner_of_chunk(corner, FIRST + i, FORM)
            if len(outputs[0][0].block_shape) == 4:
                cursor = ragged_cursor(corner.span, row, False)
                at = cursor.outer + (cursor.line, column)
            else:
                at = (corner.batch, row, column)
            for j in gl.static_range(len(chunks[i])):
                _store(chunks[i][j], outputs, staging, at, j, gl.constexpr(FORM.stores[FIRST + i][j]))


@gluon.jit
def _store(
    tile: gl.tensor, outputs: gl.tuple, staging: gl.tuple, at: gl.tuple, OUTPUT: gl.constexpr, STORE: gl.constexpr
) -> None:
    buffer = staging[STORE.kind].index(STORE.slot)
    tma.store_wait(STORE.pending)
    hopper.barrier()
    hopper.as_matrix(buffer).store(tile)
    fence_async_shared()
    hopper.barrier()
    hopper.async_store(outputs[STORE.kind][OUTPUT], at, buffer)
