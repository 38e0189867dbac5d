"""An operand that is the sliding windows of an image, read where they lie: a convolution's implicit im2col matrix.

Its lines and its K are each a flattened block of coordinates. A coordinate moves the address by a stride, and may move
the position along an axis of the image by a step. An element whose position is outside the image reads as zero.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from tilewright.core import Multiple, Scalar, Spec, are_multiples
from tilewright.core.spec import ALIGNMENT, Shape
from tilewright.kernels.hints import ONE
from tilewright.kernels.lang.indexing import offset_of

_LONG_RUN = 64  # a whole step along K, whose coordinates are then the same in every thread


class Coordinate(NamedTuple):
    size: int
    stride: int
    step: int = 0


class Block(NamedTuple):
    """Coordinates, fastest first. The first counts runs of elements, each of which needs one division."""

    total: Any
    divisors: Any  # (size, multiplier, shift) for each but the last
    strides: Any
    steps: Any  # for each axis of the image
    first_axis: Any  # the coordinate that moves along it
    run: Any
    run_stride: Any


class WindowOperand(NamedTuple):
    pointer: Any
    batch_stride: Any
    origin: Any  # the offset of the first window's corner, which may lie in the padding
    lines: Block
    ks: Block
    starts: Any  # that corner's position
    bounds: Any
    kind: Any = tl.constexpr("windows")


class WindowCursor(NamedTuple):
    offsets: Any
    in_lines: Any
    positions: Any


class Windows(NamedTuple):
    """The planner's view of a WindowOperand. It stands for a Spec of [batch, lines, K]."""

    tensor: Spec
    batch: Coordinate
    taps: Sequence[Coordinate]  # the channel, whose stride is 1, and then each axis of the image
    others: Sequence[Coordinate]  # the axes of the image first, if it has bounds
    k_major: bool  # the taps are K
    starts: Shape = ()
    bounds: Shape = ()
    origin: int = 0

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    @property
    def shape(self) -> Shape:
        taps, others = [prod([x.size for x in side]) for side in (self.taps, self.others)]
        return (self.batch.size, others, taps) if self.k_major else (self.batch.size, taps, others)

    @property
    def vector(self) -> int:
        """How many channels one load may take."""
        strides = [x.stride for x in (self.batch, *self.taps[1:], *self.others)]
        vector = ALIGNMENT // self.dtype.itemsize if self.tensor.aligned else 1
        while not are_multiples(vector, self.taps[0].size, self.origin, *strides):
            vector //= 2
        return vector

    def argument(self) -> WindowOperand:
        vector, axes = self.vector, len(self.bounds)
        inner = block(self.taps, vector, _run(self.taps[0], vector), slice(1, 1 + axes))
        outer = block(self.others, vector, 1 if axes else _run(self.others[0], 1), slice(0, axes))
        offsets = [Multiple(x, vector) for x in (self.batch.stride, self.origin)]
        sides = (outer, inner) if self.k_major else (inner, outer)
        return WindowOperand(self.tensor, offsets[0], offsets[1], *sides, self.starts, self.bounds)


def _run(first: Coordinate, otherwise: int) -> int:
    return _LONG_RUN if are_multiples(_LONG_RUN, first.size) else otherwise


def block(coordinates: Sequence[Coordinate], vector: int = 1, run: int = 1, axes: slice = slice(0, 0)) -> Block:
    """`vector` divides each stride but that of the channel, which is 1."""
    first, *others = coordinates
    sizes, strides, steps = zip(first._replace(size=first.size // run, stride=first.stride * run), *others)
    return Block(
        Multiple(prod(sizes) * run, run),
        tuple(map(_divisor, sizes[:-1])),
        Multiple(strides, vector),
        steps[axes],
        tl.constexpr(axes.start),
        tl.constexpr(run),
        ONE if run == 1 or first.stride == 1 else Multiple(first.stride, vector),
    )


def _divisor(size: int) -> tuple[Any, ...]:
    """`x // size` is `x * multiplier >> shift` for any x below 2**31, by Granlund and Montgomery's method."""
    shift = 31 + (size - 1).bit_length()
    return size, Scalar((2**shift + size - 1) // size, torch.int64), shift


@triton.jit
def place(side: Block, index: tl.tensor) -> tl.tuple:
    """Each index's offset, and its positions."""
    RUN: tl.constexpr = side.run
    rest, coordinates = index // RUN if RUN > 1 else index, ()  # type: Any, tl.tuple
    for i in tl.static_range(len(side.divisors)):
        size, multiplier, shift = side.divisors[i]
        # Unlike `umulhi`, this leaves Triton its knowledge that a vector's elements have one quotient.
        wide = rest.to(tl.uint32).to(tl.uint64) * multiplier.to(tl.uint32).to(tl.uint64)
        quotient = ((wide >> 31).to(tl.uint32) >> (shift - 31)).to(tl.int32)
        rest, coordinates = quotient, coordinates + (rest - quotient * size,)
    coordinates = coordinates + (rest,)
    positions = ()  # type: tl.tuple
    for axis in tl.static_range(len(side.steps)):
        positions = positions + (coordinates[side.first_axis + axis] * side.steps[axis],)
    offset = offset_of(coordinates, side.strides)
    return offset + index % RUN * side.run_stride if RUN > 1 else offset, positions


@triton.jit
def window_cursor(matrix: WindowOperand, batch: tl.tensor, first: tl.tensor, LINES: tl.constexpr) -> tl.tuple:
    lines = tl.multiple_of(first, LINES) + tl.arange(0, LINES)
    offsets, positions = place(matrix.lines, lines)
    started = ()  # type: tl.tuple
    for axis in tl.static_range(len(positions)):
        started = started + (positions[axis] + matrix.starts[axis],)
    return WindowCursor(offsets + (batch * matrix.batch_stride + matrix.origin), lines < matrix.lines.total, started)


@triton.jit
def load_windows(
    matrix: WindowOperand, cursor: WindowCursor, k: tl.tensor, BLOCK_K: tl.constexpr, K_AXIS: tl.constexpr
) -> tl.tensor:
    ks = k + tl.arange(0, BLOCK_K)
    offsets, positions = place(matrix.ks, ks)
    inside = cursor.in_lines.expand_dims(K_AXIS) & (ks < matrix.ks.total).expand_dims(1 - K_AXIS)
    for axis in tl.static_range(len(positions)):
        position = cursor.positions[axis].expand_dims(K_AXIS) + positions[axis].expand_dims(1 - K_AXIS)
        inside &= position.to(tl.uint32) < tl.cast(matrix.bounds[axis], tl.uint32)  # so a negative one fails too
    pointers = matrix.pointer + (cursor.offsets.expand_dims(K_AXIS) + offsets.expand_dims(1 - K_AXIS))
    return tl.load(pointers, inside, other=0.0)
