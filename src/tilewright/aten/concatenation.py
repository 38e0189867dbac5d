"""cat and stack."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch

from tilewright.aten.copies import convert
from tilewright.core import Decline, Planner, Spec, cdiv, dtypes, op
from tilewright.core.layout import dense_strides, suggests_channels_last
from tilewright.kernels import views
from tilewright.kernels.movement.cat import launch_cat
from tilewright.kernels.pointwise.copying import as_bits
from tilewright.kernels.pointwise.formula import output_for, require_dtypes
from tilewright.kernels.views import view

aten = torch.ops.aten

_PIECES_PER_LAUNCH = 8
# PyTorch joins dozens of tensors in one launch, so several launches of ours pay only if each moves this much.
_MIN_BYTES_PER_LAUNCH = 2**25


@op(aten.cat.default, aten.cat.out)
def cat(p: Planner, tensors: Sequence[Spec], dim: int, out: Spec | None = None) -> Spec:
    if not tensors:
        raise Decline("there is no tensor to join")
    # A 1-D empty tensor joins with any shape, but still affects the result's dtype and layout.
    shaped = [x for x in tensors if x.shape != (0,)] or tensors
    if not shaped[0].shape:
        raise Decline("a 0-d tensor cannot be joined")
    dim = views.wrap_dim(dim, len(shaped[0].shape))
    return _join(p, shaped, dim, _common_dtype(tensors), all(map(suggests_channels_last, tensors)), out)


@op(aten.stack.default, aten.stack.out)
def stack(p: Planner, tensors: Sequence[Spec], dim: int, out: Spec | None = None) -> Spec:
    if not tensors:
        raise Decline("there is no tensor to join")
    dim = views.wrap_dim(dim, len(tensors[0].shape) + 1)
    pieces = [view(x, (*x.shape[:dim], 1, *x.shape[dim:]), (*x.strides[:dim], 1, *x.strides[dim:])) for x in tensors]
    if all(map(suggests_channels_last, pieces if dim == len(tensors[0].shape) else tensors)):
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
    strides = dense_strides(shape, channels_last)
    result = output_for(p, out, shape, dtype, strides)
    if result.dtype is not dtype:
        raise Decline("the output's dtype is not the result's")
    if 0 in shape:
        return result

    pieces = [x for x in tensors if x.shape[dim]]
    per_launch = _PIECES_PER_LAUNCH if all([x.dtype is dtype for x in pieces]) else 1
    if 1 < per_launch < len(pieces) and p.policy.mode == "fast":
        launches = cdiv(len(pieces), per_launch)
        if result.numel * dtype.itemsize < launches * _MIN_BYTES_PER_LAUNCH:
            raise Decline("PyTorch is faster at joining many small tensors")
    # The kernel's position includes the faster dimensions, so that they can merge with the joined one.
    position_strides = tuple([step if d == dim or step < strides[dim] else 0 for d, step in enumerate(strides)])
    start = 0
    for i in range(0, len(pieces), per_launch):
        group = pieces[i : i + per_launch]
        size = sum([x.shape[dim] for x in group])
        part = result if size == length else result.narrow(dim, start, size)
        if len(group) == 1:
            convert(p, part, group[0])
        else:
            launch_cat(p, as_bits(part), group, dim, position_strides)
        start += size
    return result
