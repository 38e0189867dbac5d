"""One attention call, as both of its front ends describe it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tilewright.core import Spec
from tilewright.core.dtypes import FLOATS, HALVES, short_name
from tilewright.core.spec import Shape

LARGEST_DEPTH = 256
_DTYPES = HALVES | {torch.float32}
_MOST_LINES = 2**28  # sums of a few positions must fit 32 bits


class Problem(NamedTuple):
    q: Spec
    k: Spec
    v: Spec
    mask: Spec | None
    scale: float | None
    ahead: int | None = None  # query i sees no key past i + ahead
    window: int | None = None  # and only so many keys up to that one

    @property
    def sizes(self) -> tuple[int, int, int, int, int]:
        """The batch, key heads, query heads for each of them, queries and keys."""
        (batch, heads, queries, _), (_, key_heads, keys, _) = self.q.shape, self.k.shape
        return batch, key_heads, heads // key_heads, queries, keys

    @property
    def band(self) -> tuple[int, int]:
        """Query i sees keys i + low to i + high."""
        queries, keys = self.q.shape[2], self.k.shape[2]
        high = keys if self.ahead is None else self.ahead
        return -queries if self.window is None else max(high - self.window + 1, -queries), high

    @property
    def factor(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale

    @property
    def flops(self) -> int:
        """Of the forward pass, roughly."""
        batch, heads, queries, depth = self.q.shape
        keys = self.k.shape[2]
        seen = keys if self.ahead is None else min(max(self.ahead + queries // 2, 1), keys)
        return 2 * batch * heads * queries * seen * (depth + self.v.shape[3])


def fault_in(q: Any, k: Any, v: Any, mask: Any) -> str | None:
    """Why the kernels cannot take these tensors or Specs. It names no size, since declines are counted by it."""
    if any([len(x.shape) != 4 for x in (q, k, v)]):
        return "q, k and v must be [batch, heads, length, head size]"
    if q.dtype not in _DTYPES or k.dtype != q.dtype or v.dtype != q.dtype:
        return f"q, k and v must share a dtype of {', '.join(sorted(map(short_name, _DTYPES)))}"
    if k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3] or k.shape[:3] != v.shape[:3]:
        return "k must have q's batch and head size, and v's batch, heads and length"
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        return "q's heads must be a multiple of k's"
    if not (0 < q.shape[3] <= LARGEST_DEPTH and 0 < v.shape[3] <= LARGEST_DEPTH):
        return f"a head's size must be from 1 to {LARGEST_DEPTH}"
    if mask is not None:
        if mask.dtype is not torch.bool and mask.dtype not in FLOATS:
            return "the mask must be bool or floating point"
        scores = (*q.shape[:3], k.shape[2])
        if len(mask.shape) > 4 or any([a != 1 and a != b for a, b in zip(mask.shape[::-1], scores[::-1])]):
            return "the mask must broadcast to [batch, heads, queries, keys]"
    return None


def is_too_long(problem: Problem) -> bool:
    batch, heads, queries, _ = problem.q.shape
    return batch * heads * queries > 4 * _MOST_LINES or max(heads * queries, problem.k.shape[2]) > _MOST_LINES


def fits_backward(problem: Problem, grad: Spec, out: Spec, log_sums: Spec) -> bool:
    q = problem.q
    result = ((*q.shape[:3], problem.v.shape[3]), q.dtype)
    saved = (log_sums.shape, log_sums.dtype) == (q.shape[:3], torch.float32)
    return saved and (grad.shape, grad.dtype) == (out.shape, out.dtype) == result


def heads_inside(shape: Shape) -> Shape:
    """The strides of [batch, heads, length, depth] where it lies as a projection made it, a token at a time."""
    _, heads, length, depth = shape
    return length * heads * depth, depth, heads * depth, 1
