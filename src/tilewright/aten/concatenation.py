"""cat and stack. The kernel walks the output, so that its writes are whole however narrow the pieces are."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch
import triton
import triton.language as tl

from tilewright.aten.copies import convert
from tilewright.core import Decline, Multiple, Planner, Spec, cdiv, dtypes, op
from tilewright.core.layout import is_dense
from tilewright.core.spec import Shape
from tilewright.kernels.hints import INT32_REACH, is_wide, power_of_two
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.indexing import offset_of
from tilewright.kernels.movement import views
from tilewright.kernels.movement.views import as_bits, replaced, view
from tilewright.kernels.movement.walk import lanes, locate, plan_walk
from tilewright.kernels.pointwise.formula import output_for, require_dtypes

aten = torch.ops.aten

_PIECES_PER_LAUNCH = 8
# PyTorch takes dozens of pieces in a launch, so several of ours pay only if each has this much to move.
_BYTES_WORTH_A_LAUNCH = 2**25


@triton.jit
def tilewright_cat(
    out: tl.tensor,
    out_strides: tl.tuple,
    ruler: tl.tuple,  # grows along the joined dimension
    pieces: tl.tuple,
    sizes: tl.tuple,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    INDEX: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    wait_for_predecessor(PDL)
    coordinates, mask = locate(sizes, ROWS, INDEX)
    position = offset_of(coordinates, ruler)
    for i in tl.static_range(len(pieces)):
        piece, strides, shift, start = pieces[i]
        address = piece + (offset_of(coordinates, strides) - shift)
        if i == 0:  # noqa: SIM108 (Triton needs `source` to be defined before an expression names it)
            source = address
        else:
            source = tl.where(position >= start, address, source)
    source += lanes(COLUMNS)
    if COLUMNS > 1:  # newer versions of Triton forget the alignment of a chosen pointer
        SIZE: tl.constexpr = out.dtype.element_ty.primitive_bitwidth // 8
        source = tl.multiple_of(source, (SIZE, SIZE * COLUMNS))
    values = tl.load(source, mask)
    tl.store(out + offset_of(coordinates, out_strides) + lanes(COLUMNS), values, mask)


@op(aten.cat.default, aten.cat.out)
def cat(p: Planner, tensors: Sequence[Spec], dim: int, out: Spec | None = None) -> Spec:
    if not tensors:
        raise Decline("there is no tensor to join")
    # A 1-D empty tensor joins with any shape, but has its say in the dtype and the layout.
    shaped = [x for x in tensors if x.shape != (0,)] or tensors
    if not shaped[0].shape:
        raise Decline("a 0-d tensor cannot be joined")
    dim = views.wrap_dim(dim, len(shaped[0].shape))
    return _join(p, shaped, dim, _common_dtype(tensors), all(map(views.suggests_channels_last, tensors)), out)


@op(aten.stack.default, aten.stack.out)
def stack(p: Planner, tensors: Sequence[Spec], dim: int, out: Spec | None = None) -> Spec:
    if not tensors:
        raise Decline("there is no tensor to join")
    dim = views.wrap_dim(dim, len(tensors[0].shape) + 1)
    pieces = [view(x, (*x.shape[:dim], 1, *x.shape[dim:]), (*x.strides[:dim], 1, *x.strides[dim:])) for x in tensors]
    if all(map(views.suggests_channels_last, pieces if dim == len(tensors[0].shape) else tensors)):
        raise Decline("PyTorch stacks channels-last tensors as a view of their cat")
    return _join(p, pieces, dim, _common_dtype(tensors), False, out)


def _common_dtype(tensors: Sequence[Spec]) -> torch.dtype:
    found = {x.dtype for x in tensors}
    require_dtypes(tensors, dtypes.CASTABLE if len(found) == 1 else dtypes.ALL)
    return reduce(torch.promote_types, found)


def _join(
    p: Planner, tensors: Sequence[Spec], dim: int, dtype: torch.dtype, channels_last: bool, out: Spec | None
) -> Spec:
    first = tensors[0].shape
    before, after = first[:dim], first[dim + 1 :]
    length = 0
    for x in tensors:
        if len(x.shape) != len(first) or x.shape[:dim] != before or x.shape[dim + 1 :] != after:
            raise Decline("the shapes differ outside the joined dimension")
        length += x.shape[dim]
    shape = (*before, length, *after)
    strides = views.dense_strides(shape, channels_last)
    result = output_for(p, out, shape, dtype, strides)
    if result.dtype is not dtype:
        raise Decline("the output's dtype is not the result's")
    if 0 in shape:
        return result

    pieces = [x for x in tensors if x.shape[dim]]
    per_launch = _PIECES_PER_LAUNCH if all([x.dtype is dtype for x in pieces]) else 1
    if 1 < per_launch < len(pieces) and p.policy.mode == "fast":
        launches = cdiv(len(pieces), per_launch)
        if result.numel * dtype.itemsize < launches * _BYTES_WORTH_A_LAUNCH:
            raise Decline("PyTorch is faster at joining many small tensors")
    # Counting the faster dimensions too lets them merge with the joined one.
    ruler = tuple([step if d == dim or step < strides[dim] else 0 for d, step in enumerate(strides)])
    start = 0
    for i in range(0, len(pieces), per_launch):
        group = pieces[i : i + per_launch]
        size = sum([x.shape[dim] for x in group])
        part = result if size == length else result.narrow(dim, start, size)
        if len(group) == 1:
            convert(p, part, group[0])
        else:
            _launch(p, as_bits(part), group, dim, ruler)
        start += size
    return result


def _launch(p: Planner, out: Spec, group: Sequence[Spec], dim: int, ruler: Shape) -> None:
    pieces, shifts, starts, start = [], [], [], 0
    for x in group:
        # A piece of length one has a free stride, and the ruler's lets it merge.
        strides = x.strides if x.shape[dim] > 1 else replaced(x.strides, dim, ruler[dim])
        # The kernel chooses between pointers, so none may be addressed as a small buffer.
        pieces.append(Spec(x.slot, out.dtype, x.shape, strides, x.aligned, False, x.offset))
        shifts.append(start * strides[dim])
        starts.append(start * ruler[dim])
        start += x.shape[dim]
    walk = plan_walk(p, out.shape, [out, *pieces], [ruler], offsets=shifts)
    # PyTorch reads dense pieces in vectors even where it cannot write them so.
    if walk.misses_vectors and p.policy.mode == "fast" and all(map(is_dense, group)):
        raise Decline("PyTorch is faster at joining large dense tensors that do not split into vectors")
    described = list(zip(pieces, walk.strides[1:], [Multiple(shift, walk.width) for shift in shifts], starts))
    # Repeating the last piece up to a power of two saves a binary for each count.
    described += described[-1:] * (power_of_two(len(group)) - len(group))
    wide = is_wide(out, *group) or max(*shifts, start * ruler[dim]) > INT32_REACH
    walk.launch(p, tilewright_cat, out, walk.strides[0], walk.rulers[0], tuple(described), wide=wide)
