"""What happens to a tile of products: a function of them and of other tensors, and then the stores.

A kernel's `results` are ((M, N), outputs, groups of operands). A tensor among these is (pointer, *strides over
batch, rows and columns), and then an index if its rows are reached through one.
An output by TMA is (descriptor,), and a number is (number,).
"""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import Multiple, Scalar, Spec
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels.gemm.loads import ragged_place, through
from tilewright.kernels.gemm.matrices import Indexed, descriptor, moving_strides
from tilewright.kernels.hints import ONE, ZERO
from tilewright.kernels.lang.casts import cast, widen


@triton.jit
def as_accumulated(products: tl.tuple, groups: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tuple:
    return products


@triton.jit
def affine(products: tl.tuple, groups: tl.tuple, ACTIVATION: tl.constexpr) -> tl.tuple:
    """The activation, and then what it was given. Each product has two groups: its factors, and its bias's.

    One more group may follow, of factors for the activation.
    """
    values = ()  # type: tl.tuple
    for i in tl.static_range(len(products)):
        value = _times(products[i], groups[2 * i])
        if len(groups[2 * i + 1]) > 0:
            value = value + _times(groups[2 * i + 1][0], groups[2 * i + 1][1:])
        values = values + (value,)
    if ACTIVATION is not None:
        values = (ACTIVATION(*values),) + values
    if len(groups) > 2 * len(products):
        values = (_times(values[0], groups[2 * len(products)]),) + values[1:]
    return values


@triton.jit
def _times(value: tl.tensor, factors: tl.tuple) -> tl.tensor:
    for i in tl.static_range(len(factors)):
        value = value * factors[i]
    return value


class Epilogue(NamedTuple):
    function: Any = as_accumulated  # (products, the groups' values, ACTIVATION) -> a value for each output, or more
    groups: Sequence[
        Sequence[Spec | Indexed | Scalar]
    ] = ()  # a tensor has three dimensions, and broadcasts to the outputs
    activation: Any = None


PLAIN = Epilogue(affine, ((), ()))


def describe(
    outputs: Sequence[Spec | Indexed], epilogue: Epilogue, block: tuple[int, int] | None = None, ragged: bool = False
) -> tuple[Any, ...]:
    """A kernel's `results`. With a `block`, the outputs that allow it are stored by TMA."""
    first = outputs[0].tensor if isinstance(outputs[0], Indexed) else outputs[0]
    _, m, n = first.shape
    stores = [
        (descriptor(out, *block, ragged=ragged),)
        if block and isinstance(out, Spec) and _takes_tma(out, block[1], ragged)
        else _tensor(out, broadcast=False)
        for out in outputs
    ]
    groups = [tuple([(x,) if isinstance(x, Scalar) else _tensor(x) for x in group]) for group in epilogue.groups]
    vector = ALIGNMENT // first.dtype.itemsize
    return (m, Multiple(n, 1 if n % vector else vector)), tuple(stores), tuple(groups)


def in_vectors(x: Spec) -> bool:
    batch, row, column = moving_strides(x)
    return x.aligned and column == 1 and gcd(batch, row, x.shape[2]) * x.dtype.itemsize % ALIGNMENT == 0


def _takes_tma(out: Spec, columns: int, ragged: bool) -> bool:
    return in_vectors(out) and columns * out.dtype.itemsize >= ALIGNMENT and not (ragged and out.shape[0] > 1)


def _tensor(x: Spec | Indexed, broadcast: bool = True) -> tuple[Any, ...]:
    if isinstance(x, Indexed):
        return *_tensor(x.tensor, broadcast), x.places
    batch, row, column = moving_strides(x)
    if in_vectors(x):
        vector = ALIGNMENT // x.dtype.itemsize
        return x, Multiple(batch, vector), ZERO if broadcast and not row else Multiple(row, vector), ONE
    hints: dict[int, Any] = {0: ZERO, 1: ONE} if broadcast else {1: ONE}
    return x, batch, hints.get(row, row), hints.get(column, column)


@triton.jit
def finish(
    products: tl.tuple,
    results: tl.tuple,
    batch: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    span: tl.tuple,  # of ragged rows, or empty
    EPILOGUE: tl.constexpr,
    ACTIVATION: tl.constexpr,
    SUBTILES: tl.constexpr,
    INDEX: tl.constexpr,
) -> None:
    """Subtiles leave one by one, so that they need less shared memory on the way."""
    if SUBTILES > 1:
        left, right = (), ()  # type: tl.tuple, tl.tuple
        for i in tl.static_range(len(products)):
            halves = tl.split(products[i].reshape(products[i].shape[0], 2, products[i].shape[1] // 2).permute(0, 2, 1))
            left, right = left + (halves[0],), right + (halves[1],)
        finish(left, results, batch, row, column, span, EPILOGUE, ACTIVATION, SUBTILES // 2, INDEX)
        finish(right, results, batch, row, column + left[0].shape[1], span, EPILOGUE, ACTIVATION, SUBTILES // 2, INDEX)
    else:
        sizes, outputs = results[0], results[1]
        rows = row.to(INDEX) + tl.arange(0, products[0].shape[0])
        columns = column.to(INDEX) + tl.arange(0, products[0].shape[1])
        in_rows = rows < (span[1] if len(span) > 0 else sizes[0])
        place = (batch.to(INDEX), rows + span[0] if len(span) > 0 else rows, columns, in_rows, columns < sizes[1])
        groups = ()  # type: tl.tuple
        for i in tl.static_range(len(results[2])):
            group = ()  # type: tl.tuple
            for j in tl.static_range(len(results[2][i])):
                group = group + (_read(results[2][i][j], place),)
            groups = groups + (group,)
        values = EPILOGUE(products, groups, ACTIVATION)
        for i in tl.static_range(len(outputs)):
            if len(outputs[i]) == 1:
                block = cast(values[i], outputs[i][0].dtype).reshape(outputs[i][0].block_shape)
                if len(span) > 0:
                    slid = ragged_place(span, row)
                    outputs[i][0].store([slid[0], slid[1], slid[2], column], block)
                else:
                    outputs[i][0].store([batch, row, column], block)
            else:
                target, inside = _tile_of(results[1][i], place)
                tl.store(target, cast(values[i], target.dtype.element_ty), inside)


@triton.jit
def _tile_of(x: tl.tuple, place: tl.tuple) -> tl.tuple:
    batch, rows, columns, in_rows, in_columns = place
    if len(x) > 4:
        rows = through(x[4], rows, in_rows)
    return x[0] + (batch * x[1] + rows[:, None] * x[2] + columns[None, :] * x[3]), in_rows[:, None] & in_columns[
        None, :
    ]


@triton.jit
def _read(x: tl.tuple, place: tl.tuple) -> tl.tensor:
    """A vector is loaded with one dimension. With two, the products would leave their layout for the load's."""
    batch, rows, columns, in_rows, in_columns = place
    if len(x) == 1:
        value = x[0]
    elif isinstance(x[2], tl.tensor) or x[2] != 0:
        if isinstance(x[3], tl.tensor) or x[3] != 0:
            value = tl.load(*_tile_of(x, place))
        else:
            if len(x) > 4:
                rows = through(x[4], rows, in_rows)
            value = tl.load(x[0] + batch * x[1] + rows * x[2], in_rows)[:, None]
    elif isinstance(x[3], tl.tensor) or x[3] != 0:
        value = tl.load(x[0] + batch * x[1] + columns * x[3], in_columns)[None, :]
    else:
        value = tl.load(x[0] + batch * x[1])
    return widen(value)
