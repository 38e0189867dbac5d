"""Depthwise convolution and its weight's gradient, with no matrix instruction.

A tile has a row for each thread, which holds a vector of channels. A thread takes a strip of outputs along one axis.
Where they are neighbours their windows overlap, so each input that it loads serves several taps.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import nth_tile, program_tiles
from tilewright.kernels.lang.indexing import offset_of, unravel


@dataclass(frozen=True)
class Strip:
    outputs: int
    spacing: int  # between them
    taps: int
    stride: int
    dilation: int
    vector: int  # channels
    threads: int

    @property
    def columns(self) -> tuple[int, ...]:
        """The inputs that it reads, counted from the first."""
        return tuple(sorted({self.column(j, tap) for j in range(self.outputs) for tap in range(self.taps)}))

    @property
    def reads(self) -> tuple[int, ...]:
        """For each output and then each tap, its place in `columns`."""
        columns = self.columns
        return tuple([columns.index(self.column(j, tap)) for j in range(self.outputs) for tap in range(self.taps)])

    def column(self, output: int, tap: int) -> int:
        return output * self.spacing * self.stride + tap * self.dilation


class Walk(NamedTuple):
    """Coordinates, fastest first, and linear functions of them. Each function is a factor for each coordinate."""

    total: Any
    sizes: Any
    functions: Any


class Frame(NamedTuple):
    origins: Any  # of the functions
    strides: Any  # along the strip, of x, y and w
    bounds: Any  # of the positions


# The functions: offsets in x, y, w and the bias, positions along the strip in x and y, and then other positions in x.
_X, _Y, _W, _CHANNEL, _X_COLUMN, _Y_COLUMN, _OTHERS = map(tl.constexpr, range(7))


@triton.jit
def tilewright_depthwise(
    y: tl.tensor,
    x: tl.tensor,
    w: tl.tensor,
    bias: tl.tensor,  # contiguous, or None
    threads: Walk,
    loop: Walk,  # over the taps of the other axes
    frame: Frame,
    tiles: tl.tensor,
    STRIP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    OUTPUTS: tl.constexpr = STRIP.outputs
    TAPS: tl.constexpr = STRIP.taps
    SUM: tl.constexpr = tl.float64 if y.dtype.element_ty == tl.float64 else tl.float32
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        start, exists = _start(tile, threads, frame, STRIP)
        total = tl.zeros(start[_X].shape, SUM)
        if bias is not None:
            total += widen(tl.load(bias + start[_CHANNEL]))
        sums = _repeated(total, OUTPUTS)
        for step in range(loop.total):
            at, inside = _advance(start, exists, step, loop, frame)
            inputs, weights = _load_inputs(x, at, inside, frame, STRIP), ()  # type: tl.tuple, tl.tuple
            for tap in tl.static_range(TAPS):
                weights = weights + (widen(tl.load(_along(w + at[_W], tap, frame.strides[_W]))),)
            added = ()  # type: tl.tuple
            for j in tl.static_range(OUTPUTS):
                output = sums[j]
                for tap in tl.static_range(TAPS):
                    output = tl.fma(inputs[STRIP.reads[j * TAPS + tap]], weights[tap], output)
                added = added + (output,)
            sums = added
        for j in tl.static_range(OUTPUTS):
            pointers, is_output = _output(y, start, exists, j * STRIP.spacing, frame)
            tl.store(pointers, cast(sums[j], y.dtype.element_ty), is_output)


@triton.jit
def tilewright_depthwise_weight_gradient(
    y: tl.tensor,  # the output's gradient
    x: tl.tensor,
    partials: tl.tensor,  # a sum for each thread and tap
    threads: Walk,
    loop: Walk,  # over strips and images
    frame: Frame,
    tiles: tl.tensor,
    STRIP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    OUTPUTS: tl.constexpr = STRIP.outputs
    TAPS: tl.constexpr = STRIP.taps
    for n in range(program_tiles(tiles)):
        tile = nth_tile(n)
        start, exists = _start(tile, threads, frame, STRIP)
        sums = _repeated(tl.zeros(start[_X].shape, partials.dtype.element_ty), TAPS)
        for step in range(loop.total):
            at, inside = _advance(start, exists, step, loop, frame)
            inputs = _load_inputs(x, at, inside, frame, STRIP)
            grads, are_outputs, added = (), (), ()  # type: tl.tuple, tl.tuple, tl.tuple
            for j in tl.static_range(OUTPUTS):
                pointers, is_output = _output(y, at, inside, j * STRIP.spacing, frame)
                grads, are_outputs = grads + (_widen(tl.load(pointers, is_output, 0)),), are_outputs + (is_output,)
            for tap in tl.static_range(TAPS):
                total = sums[tap]
                for j in tl.static_range(OUTPUTS):
                    # Past the last output the gradient is zero, but an infinite input would still make NaN.
                    summed = tl.fma(inputs[STRIP.reads[j * TAPS + tap]], grads[j], total)
                    total = tl.where(are_outputs[j], summed, total)
                added = added + (total,)
            sums = added
        for tap in tl.static_range(TAPS):
            tl.store(_along(partials + start[_W], tap, frame.strides[_W]), sums[tap], exists)


@triton.jit
def _repeated(x: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    return (x,) if COUNT == 1 else (x,) + _repeated(x, COUNT - 1)


@triton.jit
def _start(tile: tl.tensor, threads: Walk, frame: Frame, STRIP: tl.constexpr) -> tl.tuple:
    """The functions' values for each thread, and whether it has work. One that has none takes the last one's."""
    thread = tile * STRIP.threads + tl.arange(0, STRIP.threads)[:, None]
    coordinates, values = unravel(tl.minimum(thread, threads.total - 1), threads.sizes), ()  # type: tl.tuple, tl.tuple
    for i in tl.static_range(len(threads.functions)):
        value = offset_of(coordinates, threads.functions[i]) + frame.origins[i] + tl.zeros_like(thread)
        values = values + (value + tl.arange(0, STRIP.vector)[None, :] if i <= _CHANNEL else value,)
    return values, thread < threads.total


@triton.jit
def _advance(start: tl.tuple, exists: tl.tensor, step: tl.tensor, loop: Walk, frame: Frame) -> tl.tuple:
    """Their values at a step of the loop, and whether the strip then lies inside `x`."""
    coordinates, values = unravel(tl.cast(step, tl.int32), loop.sizes), ()  # type: tl.tuple, tl.tuple
    for i in tl.static_range(len(start)):
        values = values + (start[i] + offset_of(coordinates, loop.functions[i]),)
        if i >= _OTHERS:
            exists &= _within(values[i], frame.bounds[i - _X_COLUMN])
    return values, exists


@triton.jit
def _load_inputs(x: tl.tensor, at: tl.tuple, inside: tl.tensor, frame: Frame, STRIP: tl.constexpr) -> tl.tuple:
    COLUMNS: tl.constexpr = STRIP.columns
    inputs, width = (), tl.where(inside, frame.bounds[0], 0)  # type: tl.tuple, tl.tensor
    for i in tl.static_range(len(COLUMNS)):
        is_input = _within(at[_X_COLUMN] + COLUMNS[i], width)
        inputs = inputs + (tl.load(_along(x + at[_X], COLUMNS[i], frame.strides[_X]), is_input, 0),)
    return [_widen(each) for each in inputs]


@triton.jit
def _output(y: tl.tensor, at: tl.tuple, inside: tl.tensor, COLUMN: tl.constexpr, frame: Frame) -> tl.tuple:
    return _along(y + at[_Y], COLUMN, frame.strides[_Y]), tl.where(inside, frame.bounds[1] - at[_Y_COLUMN], 0) > COLUMN


@triton.jit
def _along(pointers: tl.tensor, COLUMN: tl.constexpr, stride: tl.tensor) -> tl.tensor:
    """In 64 bits the distance is computed once for all threads, and not extended for each."""
    return pointers + COLUMN * tl.cast(stride, tl.int64)


@triton.jit
def _widen(x: tl.tensor) -> tl.tensor:
    """A shift takes one instruction for the upper bfloat16 of a word, where a conversion takes two."""
    if x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return widen(x)


@triton.jit
def _within(position: tl.tensor, bound: tl.tensor) -> tl.tensor:
    return position.to(tl.uint32) < tl.cast(bound, tl.uint32)  # so a negative one fails too
