"""What happens to a tile of products: scaling, bias and activation, and then the stores."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import Multiple, Scalar, Spec
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels.gemm.loads import gather_row_index, ragged_cursor
from tilewright.kernels.gemm.matrices import Indexed, descriptor, in_vectors, moving_strides
from tilewright.kernels.hints import ONE, ZERO
from tilewright.kernels.lang.casts import cast, widen


class Terms(NamedTuple):
    """One product's part of the epilogue: `product * prod(factors) + prod(bias)`. Either may be empty."""

    factors: Any
    bias: Any


class EpilogueTensor(NamedTuple):
    pointer: Any
    batch_stride: Any
    row_stride: Any
    column_stride: Any
    row_index: Any  # see `gather_row_index`. Never None: Triton 3.6 fails in `len` or `is` on a tuple that holds one


class EpilogueArguments(NamedTuple):
    terms: Any  # Terms of numbers and EpilogueTensors, for each product
    outputs: Any  # EpilogueTensors, or descriptors to store by TMA
    row_scale: Any
    m: Any
    n: Any


class Elements(NamedTuple):
    """A tile's coordinates, and their masks."""

    batch: Any
    rows: Any
    columns: Any
    in_rows: Any
    in_columns: Any


@triton.jit
def affine(products: tl.tuple, terms: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The activation's result, if there is an activation, and then its inputs."""
    values = ()  # type: tl.tuple
    for i in tl.static_range(len(products)):
        value = _times(products[i], terms[i].factors)
        if len(terms[i].bias) > 0:
            value = value + _times(terms[i].bias[0], terms[i].bias[1:])
        values = values + (value,)
    return values if ACTIVATION is None else (ACTIVATION(*values),) + values


@triton.jit
def _times(value: tl.tensor, factors: tl.tuple) -> tl.tensor:
    for i in tl.static_range(len(factors)):
        value = value * factors[i]
    return value


class Epilogue(NamedTuple):
    """Its tensors have three dimensions, and broadcast to the outputs."""

    function: Any  # (products, their Terms, ACTIVATION) -> at least a value for each output
    terms: Sequence[Sequence[Spec | Scalar]]  # the fields of each product's Terms, in turn
    activation: Any = None
    row_scale: Spec | Indexed | None = None  # multiplies the first output last


PLAIN = Epilogue(affine, Terms((), ()))


def epilogue_arguments(
    outputs: Sequence[Spec | Indexed], epilogue: Epilogue, block: tuple[int, int] | None = None, ragged: bool = False
) -> EpilogueArguments:
    """With a `block`, the outputs that allow it are stored by TMA."""
    first = outputs[0].tensor if isinstance(outputs[0], Indexed) else outputs[0]
    (_, m, n), vector = first.shape, ALIGNMENT // first.dtype.itemsize
    stores = [
        descriptor(out, *block, ragged=ragged)
        if block and isinstance(out, Spec) and _takes_tma(out, block[1], ragged)
        else _tensor(out, broadcast=False)
        for out in outputs
    ]
    fields = iter([tuple([x if isinstance(x, Scalar) else _tensor(x) for x in term]) for term in epilogue.terms])
    terms, row_scale = tuple(map(Terms, fields, fields)), epilogue.row_scale and _tensor(epilogue.row_scale)
    return EpilogueArguments(terms, tuple(stores), row_scale, m, Multiple(n, 1 if n % vector else vector))


def _takes_tma(out: Spec, columns: int, ragged: bool) -> bool:
    return in_vectors(out) and columns * out.dtype.itemsize >= ALIGNMENT and not (ragged and out.shape[0] > 1)


def _tensor(tensor: Spec | Indexed, broadcast: bool = True) -> EpilogueTensor:
    x, index = tensor if isinstance(tensor, Indexed) else (tensor, ONE)
    batch, row, column = moving_strides(x)
    if in_vectors(x):
        vector = ALIGNMENT // x.dtype.itemsize
        row_stride = ZERO if broadcast and not row else Multiple(row, vector)
        return EpilogueTensor(x, Multiple(batch, vector), row_stride, ONE, index)
    row, column = [ONE if stride == 1 else ZERO if broadcast and not stride else stride for stride in (row, column)]
    return EpilogueTensor(x, batch, row, column, index)


@triton.jit
def finish(
    products: tl.tuple,
    epilogue: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    span: tl.tuple,  # of ragged rows, or None
    EPILOGUE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SUBTILES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Subtiles are stored one at a time, so that staging them takes less shared memory."""
    ROWS: tl.constexpr = products[0].shape[0]
    COLUMNS: tl.constexpr = products[0].shape[1]
    if SUBTILES > 1:
        halves = [tl.split(product.reshape(ROWS, 2, COLUMNS // 2).permute(0, 2, 1)) for product in products]
        for side in tl.static_range(2):
            subtile, start = [pair[side] for pair in halves], column + side * (COLUMNS // 2)
            finish(subtile, epilogue, batch, row, start, span, EPILOGUE, ACTIVATION, SUBTILES // 2, INDEX)
    else:
        rows, columns = row.to(INDEX) + tl.arange(0, ROWS), column.to(INDEX) + tl.arange(0, COLUMNS)
        in_rows = rows < (epilogue.m if span is None else span.size)
        at = Elements(
            batch.to(INDEX), rows if span is None else rows + span.start, columns, in_rows, columns < epilogue.n
        )
        values = results_at(products, epilogue, at, EPILOGUE, ACTIVATION)
        for i in tl.static_range(len(epilogue.outputs)):
            if isinstance(epilogue.outputs[i], tl.tensor_descriptor):
                _store_by_tma(epilogue.outputs[i], values[i], batch, row, column, span)
            else:
                pointers, inside = _pointers(epilogue.outputs[i], at)
                tl.store(pointers, cast(values[i], pointers.dtype.element_ty), inside)


@triton.jit
def results_at(
    products: tl.tuple, epilogue: tl.tuple, at: Elements, EPILOGUE: tl.constexpr, ACTIVATION: tl.constexpr
) -> tl.tuple:
    """At least a tile for each output, not yet rounded."""
    terms = [Terms([_read(x, at) for x in t.factors], [_read(x, at) for x in t.bias]) for t in epilogue.terms]
    row_scale = None if epilogue.row_scale is None else _read(epilogue.row_scale, at)
    values = EPILOGUE(products, terms, ACTIVATION)
    return values if row_scale is None else (values[0] * row_scale,) + values[1:]


@triton.jit
def _store_by_tma(
    out: tl.tensor_descriptor, value: tl.tensor, batch: tl.tensor, row: tl.tensor, column: tl.tensor, span: tl.tuple
) -> None:
    block = cast(value, out.dtype).reshape(out.block_shape)
    if span is None:
        out.store([batch, row, column], block)
    else:
        cursor = ragged_cursor(span, row, False)
        out.store(cursor.outer + (cursor.line, column), block)


@triton.jit
def _pointers(x: tl.tuple, at: tl.tuple) -> tl.tuple:
    """A tile's pointers, and their mask."""
    rows = gather_row_index(x.row_index, at.rows, at.in_rows)
    offsets = at.batch * x.batch_stride + rows[:, None] * x.row_stride + at.columns[None, :] * x.column_stride
    return x.pointer + offsets, at.in_rows[:, None] & at.in_columns[None, :]


@triton.jit
def _read(x: tl.tuple, at: tl.tuple) -> tl.tensor:
    """A vector is loaded with one dimension. With two, Triton would convert the products to the load's layout."""
    if isinstance(x, tl.tensor):
        value = x
    elif isinstance(x.row_stride, tl.tensor) or x.row_stride != 0:
        if isinstance(x.column_stride, tl.tensor) or x.column_stride != 0:
            value = tl.load(*_pointers(x, at))
        else:
            rows = gather_row_index(x.row_index, at.rows, at.in_rows)
            value = tl.load(x.pointer + at.batch * x.batch_stride + rows * x.row_stride, at.in_rows)[:, None]
    elif isinstance(x.column_stride, tl.tensor) or x.column_stride != 0:
        value = tl.load(x.pointer + at.batch * x.batch_stride + at.columns * x.column_stride, at.in_columns)[None, :]
    else:
        value = tl.load(x.pointer + at.batch * x.batch_stride)
    return widen(value)
