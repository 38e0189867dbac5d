"""The negative log likelihood of images [N, C, H, W], with a target class for each pixel.

An image has far more pixels than a batch has rows. So the forward sums each tile's losses before it stores anything,
and the backward writes the whole gradient once, instead of zeros and then scattered elements.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl

from tilewright.core import Multiple, Planner, Scalar, Spec, cdiv
from tilewright.core.dtypes import compute_dtype
from tilewright.kernels.hints import index_dtype
from tilewright.kernels.lang import math as tm
from tilewright.kernels.lang.casts import cast, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import capped_grid
from tilewright.kernels.lang.indexing import offset_of, unravel
from tilewright.kernels.pointwise.copying import contiguous

_PIXELS = tl.constexpr(512)  # in a tile of the forward
_CLASSES = tl.constexpr(32)  # in a tile of the backward, to amortise the loads of its targets


class Labels(NamedTuple):
    targets: Any  # contiguous
    weights: Any  # a pointer to one weight for each class, or a scalar
    weight_stride: Any
    pixels: Any  # of all images
    classes: Any
    ignore_index: Any


@triton.jit
def _look_up(labels: Labels, pixel: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Returns the pixels' classes and weights, which pixels count, and whether each target is allowed."""
    target = tl.load(labels.targets + pixel, mask)
    wanted = mask & (target != labels.ignore_index)
    counts = wanted & (target >= 0) & (target < labels.classes)
    weight = labels.weights
    if weight.dtype.is_ptr():
        weight = widen(tl.load(weight + target * labels.weight_stride, counts))
    return target.to(pixel.dtype), tl.where(counts, weight, 0), counts, counts == wanted


@triton.jit(debug=True)
def tilewright_pixel_loss(
    outputs: tl.tuple,  # each pixel's loss, or each tile's sums of losses and of weights
    x: tl.tensor,
    sizes: tl.tuple,  # W, H and N
    strides: tl.tuple,  # along those, and then C
    labels: Labels,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for tile in range(tl.program_id(0), tl.cdiv(labels.pixels, _PIXELS), tl.num_programs(0)):
        pixel = tl.cast(tile, INDEX) * _PIXELS + tl.arange(0, _PIXELS)
        target, weight, counts, is_allowed = _look_up(labels, pixel, pixel < labels.pixels)
        chosen = widen(tl.load(x + offset_of(unravel(pixel, sizes) + (target,), strides), counts))
        loss = tl.where(counts, tm.negate(weight) * chosen, 0)
        if len(outputs) == 1:
            tl.store(outputs[0] + pixel, cast(loss, outputs[0].dtype.element_ty), pixel < labels.pixels)
        else:
            tl.store(outputs[0] + tile, tl.sum(loss))
            tl.store(outputs[1] + tile, tl.sum(weight))
        tl.device_assert(is_allowed, "target out of bounds")


@triton.jit(debug=True)
def tilewright_pixel_loss_backward(
    out: tl.tensor,  # contiguous
    grads: tl.tensor,
    total_weight: tl.tensor,  # or None
    area: tl.tensor,  # H * W
    tiles: tl.tuple,  # over the pixels and over the classes
    labels: Labels,
    PER_PIXEL: tl.constexpr,  # `grads` is contiguous, and otherwise 0-d
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    for tile in range(tl.program_id(0), tiles[0] * tiles[1], tl.num_programs(0)):
        block, group = unravel(tl.cast(tile, INDEX), tiles)
        first, lane = (block * ROWS + tl.arange(0, ROWS)[:, None]) * COLUMNS, tl.arange(0, COLUMNS)[None, :]
        mask = tl.broadcast_to(first < labels.pixels, (ROWS, COLUMNS))
        target, weight, counts, is_allowed = _look_up(labels, first + lane, mask)
        grad = widen(tl.load(grads + first + lane, mask) if PER_PIXEL else tl.load(grads))
        if total_weight is not None:
            grad = tm.divide(grad, widen(tl.load(total_weight)))
        value = cast(tl.where(counts, weight * tm.negate(grad), 0), out.dtype.element_ty)
        pointers = out + (first + first // area * (labels.classes - 1) * area + lane)
        for label in range(group * _CLASSES, tl.minimum(group * _CLASSES + _CLASSES, labels.classes)):
            tl.store(pointers + label * area, tl.where(target == label, value, tl.zeros_like(value)), mask)
        tl.device_assert(is_allowed, "target out of bounds")


def labels_for(p: Planner, x: Spec, target: Spec, weight: Spec | None, ignore_index: int) -> Labels:
    weights, stride = (weight, weight.strides[0]) if weight else (Scalar(1, compute_dtype(x.dtype)), 0)
    return Labels(contiguous(p, target), weights, stride, target.numel, x.shape[1], ignore_index)


def tile_count(labels: Labels) -> int:
    return cdiv(labels.pixels, _PIXELS.value)


def launch_forward(p: Planner, outputs: tuple[Spec, ...], x: Spec, labels: Labels) -> None:
    (n, _, h, w), (by_image, by_class, by_row, by_column) = x.shape, x.strides
    grid, strides = capped_grid(p, tile_count(labels)), (by_column, by_row, by_image, by_class)
    p.launch(tilewright_pixel_loss, grid, outputs, x, (w, h, n), strides, labels, INDEX=index_dtype(labels.pixels, [x]))


def launch_backward(p: Planner, out: Spec, grad: Spec, total_weight: Spec | None, labels: Labels) -> None:
    area, width = out.shape[2] * out.shape[3], p.target.vector_bytes // out.dtype.itemsize
    columns = 1 if area % width else width
    rows, warps = p.target.pointwise.fit(p.target.pointwise.warps * p.target.warp_size, columns)
    tiles = cdiv(labels.pixels, rows * columns), cdiv(labels.classes, _CLASSES.value)
    p.launch(
        tilewright_pixel_loss_backward,
        capped_grid(p, tiles[0] * tiles[1]),
        out,
        contiguous(p, grad),
        total_weight or tl.constexpr(None),
        Multiple(area, columns),
        tiles,
        labels,
        PER_PIXEL=bool(grad.shape),
        ROWS=rows,
        COLUMNS=columns,
        INDEX=index_dtype(labels.pixels, [out]),
        num_warps=warps,
    )
