"""Describes a tensor to the kernels, as the Views that access.py reads."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import triton.language as tl

from tilewright.core import Multiple, Spec, are_multiples
from tilewright.core.spec import ALIGNMENT, Shape
from tilewright.kernels.attention.access import View
from tilewright.kernels.attention.tiles import padded, pieces_of
from tilewright.kernels.hints import ONE, needs_int64


def broadcast_strides(x: Spec, rank: int) -> Shape:
    """Strides that broadcast. That of a dimension of one could be anything, and must not choose a binary."""
    return (0,) * (rank - len(x.shape)) + tuple([stride if size > 1 else 0 for size, stride in zip(x.shape, x.strides)])


@cache
def _constants(wide: bool, head_dim: int) -> tuple[Any, Any, Any]:
    return tl.constexpr(torch.int64 if wide else torch.int32), tl.constexpr(head_dim), tl.constexpr(padded(head_dim))


def view_of(x: Spec, strides: Any = None, head_dim: int = 1) -> View:
    return View(x, strides or broadcast_strides(x, len(x.shape)), *_constants(needs_int64(x), int(head_dim)))


def rows_view(x: Spec) -> View:
    strides, vector = broadcast_strides(x, 4), ALIGNMENT // x.dtype.itemsize
    in_vectors = x.aligned and x.strides[3] == 1 and are_multiples(vector, *strides[:3])
    return view_of(x, Multiple((*strides[:3], ONE), vector) if in_vectors else strides, x.shape[3])


def pieces(x: Spec) -> list[Spec]:
    first, *rest = pieces_of(int(x.shape[3]))
    return [x.narrow(3, 0, first), x.narrow(3, first, *rest)] if rest else [x]


def piece_views(x: Spec) -> tuple[View, ...]:
    return tuple(map(rows_view, pieces(x)))
