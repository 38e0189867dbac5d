"""Describes a tensor to the kernels, as the Views that access.py reads."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
import triton.language as tl

from tilewright.core import Spec
from tilewright.kernels.attention.access import View
from tilewright.kernels.attention.tiles import padded, pieces_of
from tilewright.kernels.hints import moving_strides, needs_int64, row_strides


@cache
def _constants(wide: bool, head_dim: int) -> tuple[Any, Any, Any]:
    return tl.constexpr(torch.int64 if wide else torch.int32), tl.constexpr(head_dim), tl.constexpr(padded(head_dim))


def view_of(x: Spec, strides: Any = None, head_dim: int = 1) -> View:
    return View(x, strides or moving_strides(x), *_constants(needs_int64(x), int(head_dim)))


def rows_view(x: Spec) -> View:
    return view_of(x, row_strides(x), x.shape[3])


def index_view(x: Spec) -> View:
    """Hides the alignment of a small table of integers, which must not choose a binary."""
    return view_of(x._replace(aligned=False))


def pieces(x: Spec) -> list[Spec]:
    first, *rest = pieces_of(int(x.shape[3]))
    return [x.narrow(3, 0, first), x.narrow(3, first, *rest)] if rest else [x]


def piece_views(x: Spec) -> tuple[View, ...]:
    return tuple(map(rows_view, pieces(x)))
