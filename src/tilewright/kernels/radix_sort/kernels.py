"""The radix sort's kernels.

The lanes past a line's end hold the highest key. They are counted like any other and sort last, so only the first
pass's loads and the last one's stores need masks. Between those, `length` and `kept` are None.
"""

from __future__ import annotations

import triton
import triton.language as tl

from tilewright.kernels.lang import shared_memory as shared
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import nth_tile, program_tiles
from tilewright.kernels.lang.indexing import unravel
from tilewright.kernels.lang.ordering import sort_key
from tilewright.kernels.lines import LineView, address
from tilewright.kernels.radix_sort.tile import (
    DIGIT_BITS,
    DIGITS,
    WARP,
    arrays_in,
    digit_of,
    exchange,
    first_places,
    rank,
)
from tilewright.kernels.sorting_network import Sorted


@triton.jit
def tilewright_radix_sort_lines(
    x: LineView,
    subset: tl.tuple,  # a LineView of the positions to sort, in ascending order, or empty to sort them all
    out: Sorted,
    sizes: tl.tuple,
    length: tl.tensor,
    kept: tl.tensor,  # how many of the first results to store
    bits: tl.tensor,  # of the keys. Any higher ones are the same in all keys
    buffer: tl.tensor,
    tiles: tl.tensor,
    DESCENDING: tl.constexpr,
    THREADS: tl.constexpr,
    ITEMS: tl.constexpr,
    BYTES: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each line is one tile."""
    wait_for_predecessor(PDL)
    PTX: tl.constexpr = buffer is None
    memory, first = shared.allocate(buffer, BYTES), first_places(THREADS, ITEMS)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        line = unravel(tl.cast(tile, INDEX), sizes)
        slots = _consecutive(first, ITEMS)
        if len(subset) > 0:
            values = _gather(x, line, _load(subset, line, first, length, ITEMS), first, length)
        else:
            values = _load(x, line, first, length, ITEMS)
        keys = _keys_of(values, first, length, DESCENDING)
        arrays, positions = arrays_in(memory, keys, tl.uint16), slots
        for low_bit in range(0, bits, DIGIT_BITS):
            places, _ = rank(keys, tl.cast(low_bit, tl.int32), arrays, PTX)
            keys, positions = exchange(keys, positions, places, arrays, PTX)
        if len(subset) > 0:
            positions = _gather(subset, line, positions, first, length)
        _store(out, line, slots, _values_of(keys, positions, x, line, slots, kept, DESCENDING), positions, kept)


@triton.jit
def tilewright_radix_count(
    source: LineView,
    counts: tl.tensor,  # [lines, runs, DIGITS]
    sizes: tl.tuple,
    length: tl.tensor,
    runs: tl.tensor,  # tiles in a line
    low_bit: tl.tensor,
    tiles: tl.tensor,
    DESCENDING: tl.constexpr,
    PTX: tl.constexpr,
    THREADS: tl.constexpr,
    ITEMS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    digits = tl.arange(0, DIGITS)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        index = unravel(tl.cast(tile, INDEX), (runs,) + sizes)
        first = index[0].to(tl.int32) * (THREADS * ITEMS) + first_places(THREADS, ITEMS)
        keys = _keys_of(_load(source, index[1:], first, length, ITEMS), first, length, DESCENDING)
        histogram = tl.zeros((DIGITS,), tl.int32)
        if PTX:  # `tl.histogram` takes some 70 instructions for a key
            counters = shared.allocate(None, 4 * DIGITS).to(tl.pointer_type(tl.int32))
            shared.write(counters + digits, histogram, True, PTX)
            tl.debug_barrier()
            for item in tl.static_range(ITEMS):
                shared.increment(counters + digit_of(keys[item], low_bit))
            tl.debug_barrier()
            histogram = shared.read(counters + digits, PTX)
            tl.debug_barrier()
        else:
            for item in tl.static_range(ITEMS):
                histogram += tl.histogram(digit_of(keys[item], low_bit), DIGITS)
        tl.store(counts + tl.cast(tile, INDEX) * DIGITS + digits, histogram)


@triton.jit
def tilewright_radix_sum_counts(
    counts: tl.tensor,
    runs: tl.tensor,
    tiles: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A cumulative sum over each line's runs, in place. A program takes COLUMNS digits."""
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        part, line = unravel(tl.cast(tile, INDEX), (tl.cast(DIGITS // COLUMNS, INDEX), 1))
        columns = counts + line * runs * DIGITS + part * COLUMNS + tl.arange(0, COLUMNS)[None, :]
        carry = tl.zeros((1, COLUMNS), tl.int32)
        for start in range(0, runs, ROWS):
            run = start + tl.arange(0, ROWS)[:, None]
            block = tl.load(columns + run * DIGITS, run < runs, other=0)
            tl.store(columns + run * DIGITS, carry + tl.cumsum(block, 0), run < runs)
            carry += tl.sum(block, 0, keep_dims=True)


@triton.jit
def tilewright_radix_scatter(
    source: LineView,
    source_positions: tl.tuple,  # a LineView, or empty in the first pass, where `source` holds values and not keys
    x: tl.tuple,  # in the last pass, the LineView that is being sorted. Before that it is empty, and `out` gets keys
    out: Sorted,
    counts: tl.tensor,
    sizes: tl.tuple,
    length: tl.tensor,
    kept: tl.tensor,
    runs: tl.tensor,
    low_bit: tl.tensor,
    buffer: tl.tensor,
    tiles: tl.tensor,
    DESCENDING: tl.constexpr,
    FEW_RUNS: tl.constexpr,  # the counts of so many runs have not been summed
    THREADS: tl.constexpr,
    ITEMS: tl.constexpr,
    BYTES: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Sorts each tile first, so that the keys with one digit are stored side by side."""
    wait_for_predecessor(PDL)
    PTX: tl.constexpr = buffer is None
    FIRST_PASS: tl.constexpr = len(source_positions) == 0
    memory, first_place = shared.allocate(buffer, BYTES), first_places(THREADS, ITEMS)
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        index = unravel(tl.cast(tile, INDEX), (runs,) + sizes)
        run, line = index[0].to(tl.int32), index[1:]
        first = run * (THREADS * ITEMS) + first_place
        keys = _load(source, line, first, length if FIRST_PASS else None, ITEMS)
        keys = _keys_of(keys, first, length if FIRST_PASS else None, DESCENDING and FIRST_PASS)
        ends_in_line = _ends_in_line(counts + (tl.cast(tile, INDEX) - run) * DIGITS, run, runs, FEW_RUNS)
        arrays = arrays_in(memory, keys, tl.int32)
        places, ends = rank(keys, low_bit, arrays, PTX)
        positions = _consecutive(first, ITEMS) if FIRST_PASS else _load(source_positions, line, first, None, ITEMS)
        shared.write(arrays.shifts + tl.arange(0, DIGITS), ends_in_line - ends, True, PTX)
        keys, positions = exchange(keys, positions, places, arrays, PTX)
        slots = ()  # type: tl.tuple
        for item in tl.static_range(ITEMS):
            shift = shared.read(arrays.shifts + digit_of(keys[item], low_bit), PTX)
            slots = slots + (first_place + item * WARP + shift,)
        if len(x) > 0:
            keys = _values_of(keys, positions, x, line, slots, kept, DESCENDING)
        _store(out, line, slots, keys, positions, kept)


@triton.jit
def _ends_in_line(counts: tl.tensor, run: tl.tensor, runs: tl.tensor, FEW_RUNS: tl.constexpr) -> tl.tensor:
    """For each digit, the place in the sorted line after the last such key of this run."""
    columns = counts + tl.arange(0, DIGITS)
    if runs > FEW_RUNS:
        so_far, totals = tl.load(columns + run * DIGITS), tl.load(columns + (runs - 1) * DIGITS)
    else:
        so_far, totals = tl.zeros((DIGITS,), tl.int32), tl.zeros((DIGITS,), tl.int32)
        for other in tl.static_range(FEW_RUNS):
            count = tl.load(columns + other * DIGITS, other < runs, other=0)
            so_far, totals = so_far + tl.where(other <= run, count, 0), totals + count
    return tl.cumsum(totals, 0) - totals + so_far


@triton.jit
def _is_below(first: tl.tensor, ITEM: tl.constexpr, length: tl.tensor) -> tl.tensor:
    return tl.full(first.shape, True, tl.int1) if length is None else length - first > ITEM * WARP


@triton.jit
def _consecutive(first: tl.tensor, ITEMS: tl.constexpr) -> tl.tuple:
    places = ()  # type: tl.tuple
    for item in tl.static_range(ITEMS):
        places = places + (first + item * WARP,)
    return places


@triton.jit
def _load(x: LineView, line: tl.tuple, first: tl.tensor, length: tl.tensor, ITEMS: tl.constexpr) -> tl.tuple:
    pointers, step = address(x, line, first), tl.cast(WARP, line[0].dtype) * x.step
    items = ()  # type: tl.tuple
    for item in tl.static_range(ITEMS):
        items = items + (tl.load(pointers + item * step, _is_below(first, item, length)),)
    return items


@triton.jit
def _gather(x: LineView, line: tl.tuple, positions: tl.tuple, first: tl.tensor, length: tl.tensor) -> tl.tuple:
    items = ()  # type: tl.tuple
    for item in tl.static_range(len(positions)):
        items = items + (tl.load(address(x, line, positions[item]), _is_below(first, item, length)),)
    return items


@triton.jit
def _keys_of(values: tl.tuple, first: tl.tensor, length: tl.tensor, DESCENDING: tl.constexpr) -> tl.tuple:
    keys = ()  # type: tl.tuple
    for item in tl.static_range(len(values)):
        keys = keys + (sort_key(values[item], _is_below(first, item, length), DESCENDING),)
    return keys


@triton.jit
def _values_of(
    keys: tl.tuple,
    positions: tl.tuple,
    x: LineView,
    line: tl.tuple,
    slots: tl.tuple,
    kept: tl.tensor,
    DESCENDING: tl.constexpr,
) -> tl.tuple:
    """Inverts `sort_key`. Zeros and NaN are read from `x` again, since their keys drop the sign and the payload."""
    DTYPE: tl.constexpr = x.base.dtype.element_ty
    BITS: tl.constexpr = DTYPE.primitive_bitwidth
    KEY: tl.constexpr = keys[0].dtype
    RAW: tl.constexpr = tl.uint8 if BITS == 8 else tl.uint16 if BITS == 16 else KEY
    sign = tl.full((), 1 << (BITS - 1), KEY)
    values = ()  # type: tl.tuple
    for item in tl.static_range(len(keys)):
        key = keys[item]
        if DTYPE.is_floating():
            infinity = tl.full((), (1 << (BITS - 1)) - (1 << DTYPE.fp_mantissa_width), KEY)
            magnitude = tl.where(key < sign, sign - key, key - sign)
            raw = magnitude | (key if DESCENDING else key ^ sign) & sign
            lost = (magnitude - 1 >= infinity) & (slots[item] < kept)
            value = tl.load(address(x, line, positions[item]), lost, other=raw.to(RAW).to(DTYPE, bitcast=True))
        else:
            raw = key ^ sign if DTYPE.is_int_signed() else key
            value = (raw ^ (sign | sign - 1) if DESCENDING else raw).to(DTYPE)
        values = values + (value,)
    return values


@triton.jit
def _store(
    out: Sorted, line: tl.tuple, slots: tl.tuple, elements: tl.tuple, positions: tl.tuple, kept: tl.tensor
) -> None:
    start = tl.cast(0, line[0].dtype)
    element_line, index_line = address(out.elements, line, start), address(out.indices, line, start)
    for item in tl.static_range(len(slots)):
        slot, mask = slots[item].to(start.dtype), _is_below(slots[item], 0, kept)
        tl.store(element_line + slot * out.elements.step, elements[item], mask)
        tl.store(index_line + slot * out.indices.step, positions[item], mask)
