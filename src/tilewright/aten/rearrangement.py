"""constant_pad_nd, flip, roll, repeat, tril and triu."""

from __future__ import annotations

import torch

from tilewright.aten.copies import convert
from tilewright.core import Decline, Multiple, Number, Planner, Spec, op
from tilewright.core.layout import contiguous_strides, dense_strides, is_dense, like_strides, suggests_channels_last
from tilewright.core.spec import Shape
from tilewright.kernels import views
from tilewright.kernels.hints import INT32_REACH, needs_int64
from tilewright.kernels.movement.masked_copy import tilewright_roll, tilewright_triangle, tilewright_window
from tilewright.kernels.movement.walk import plan_walk
from tilewright.kernels.pointwise.copying import as_bits, contiguous
from tilewright.kernels.pointwise.formula import Destination, InPlace, result_for
from tilewright.kernels.views import replaced, view

aten = torch.ops.aten


@op(aten.constant_pad_nd.default)
def constant_pad_nd(p: Planner, x: Spec, pad: Shape, value: Number) -> Spec:
    if len(pad) % 2 or len(pad) > 2 * len(x.shape):
        raise Decline("the padding does not suit the tensor's rank")
    kept, shape, margins = x, x.shape, {}
    for dim, before, after in zip(range(len(shape) - 1, -1, -1), pad[::2], pad[1::2]):
        length = shape[dim] + min(before, 0) + min(after, 0)
        if length < 0 or shape[dim] + before + after <= 0:
            raise Decline("the padding removes a whole dimension")
        if length < shape[dim]:
            kept = kept.narrow(dim, max(-before, 0), length)
        if before > 0 or after > 0:
            margins[dim] = max(before, 0)
        shape = replaced(shape, dim, shape[dim] + before + after)
    if not margins:
        return convert(p, result_for(p, None, shape, x.dtype, like_strides(kept)), kept)

    out = result_for(p, None, shape, x.dtype, dense_strides(shape, suggests_channels_last(x)))
    fill = views.scalar_for(p, value, x.dtype)
    if 0 in kept.shape:
        return convert(p, out, fill)
    position_strides = [replaced((0,) * len(shape), dim, 1) for dim in margins]
    bounds = tuple([(before, before + kept.shape[dim]) for dim, before in margins.items()])
    edges = [edge * kept.strides[dim] for dim, pair in zip(margins, bounds) for edge in pair]
    shift = -sum(edges[::2])
    walk = plan_walk(p, shape, [out, kept], position_strides, offsets=edges)
    slow = walk.misses_vectors and p.policy.mode == "fast"
    if slow and is_dense(kept) and is_dense(view(out, kept.shape, out.strides)):
        raise Decline("PyTorch is faster at padding around one large block that does not split into vectors")
    args = (out, kept, tuple(walk.strides), Multiple(shift, walk.width), walk.extra_strides, bounds, fill)
    walk.launch(p, tilewright_window, *args, wide=needs_int64(out, kept) or -shift > INT32_REACH)
    return out


@op(aten.flip.default)
def flip(p: Planner, x: Spec, dims: Shape) -> Spec:
    flipped = {views.wrap_dim(dim, len(x.shape)) for dim in dims}
    if len(flipped) < len(dims):
        raise Decline("a dimension is named twice")
    out = result_for(p, None, x.shape, x.dtype, like_strides(x))
    if 0 in x.shape:
        return out
    strides = tuple([-step if dim in flipped else step for dim, step in enumerate(x.strides)])
    shift = sum([(size - 1) * -step for size, step in zip(x.shape, strides) if step < 0])
    # AMD's buffer loads for small storages take unsigned offsets, and these strides may be negative.
    source = as_bits(x._replace(strides=strides, small_storage=False))
    walk = plan_walk(p, x.shape, [out, source], offsets=[shift])
    args = (as_bits(out), source, tuple(walk.strides), Multiple(shift, walk.width), (), (), 0)
    walk.launch(p, tilewright_window, *args, wide=needs_int64(out, x))
    return out


@op(aten.roll.default)
def roll(p: Planner, x: Spec, shifts: Shape, dims: Shape) -> Spec:
    if len(shifts) != (len(dims) or 1) or (dims and not x.shape):
        raise Decline("the shifts are not one for each dimension")
    rolled = [views.wrap_dim(dim, len(x.shape)) for dim in dims]
    if dims and p.target.device_type == "cpu" and suggests_channels_last(x):
        raise Decline("PyTorch's CPU kernel may keep a channels-last layout")
    out = result = result_for(p, None, x.shape, x.dtype)
    if 0 in x.shape:
        return result
    if not dims:
        x, out, rolled = views.flattened(contiguous(p, x)), views.flattened(out), [0]
    net = dict.fromkeys(rolled, 0)
    for dim, shift in zip(rolled, shifts):
        net[dim] = (net[dim] + shift) % x.shape[dim]
    position_strides = [replaced((0,) * len(x.shape), dim, 1) for dim in net]
    jumps = tuple([((x.shape[dim] - shift) * x.strides[dim], -shift * x.strides[dim]) for dim, shift in net.items()])
    walk = plan_walk(p, x.shape, [out, x], position_strides, offsets=[jump for pair in jumps for jump in pair])
    # AMD's buffer loads for small storages take unsigned offsets, and a jump may be negative.
    source = as_bits(x._replace(small_storage=False))
    args = (as_bits(out), source, tuple(walk.strides), walk.extra_strides, tuple(net.values()), jumps)
    walk.launch(p, tilewright_roll, *args, wide=needs_int64(out, x))
    return result


@op(aten.repeat.default)
def repeat(p: Planner, x: Spec, repeats: Shape) -> Spec:
    missing = len(repeats) - len(x.shape)
    if missing < 0 or min(repeats, default=0) < 0:
        raise Decline("the repeats are too few, or negative")
    sizes, steps = (1,) * missing + x.shape, (0,) * missing + x.strides
    out = result_for(p, None, tuple([times * size for times, size in zip(repeats, sizes)]), x.dtype)
    # View each output dimension as (repeats, size), and broadcast the input over the repeats.
    split = tuple([size for pair in zip(repeats, sizes) for size in pair])
    strides = tuple([stride for step in steps for stride in (0, step)])
    convert(p, view(out, split, contiguous_strides(split)), view(x, split, strides))
    return out


def _triangle(p: Planner, x: Spec, diagonal: int, side: int, out: Destination) -> Spec:
    """Keeps the elements where `side * (column - row - diagonal) <= 0`."""
    if len(x.shape) < 2:
        raise Decline("the tensor is not a matrix")
    result = result_for(p, out, x.shape, x.dtype)
    if 0 not in x.shape:
        rows, columns = x.shape[-2:]
        walk = plan_walk(p, x.shape, [result, x], [(0,) * (len(x.shape) - 2) + (-side, side)])
        last_kept = side * max(-rows, min(diagonal, columns))
        args = (as_bits(result), as_bits(x), tuple(walk.strides), *walk.extra_strides, last_kept)
        walk.launch(p, tilewright_triangle, *args, wide=needs_int64(result, x), IN_PLACE=type(out) is InPlace)
    return result


def _declare_triangle(name: str, side: int) -> None:
    packet, in_place = getattr(aten, name), getattr(aten, f"{name}_")
    op(packet.default, packet.out)(lambda p, x, diagonal, out=None: _triangle(p, x, diagonal, side, out))
    op(in_place.default)(lambda p, x, diagonal: _triangle(p, x, diagonal, side, InPlace(x)))


_declare_triangle("tril", 1)
_declare_triangle("triu", -1)
