"""One attention call, as `tw.nn.attention` and the SDPA operators describe it."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tilewright.core import Spec
from tilewright.core.dtypes import FLOATS, UP_TO_FLOAT32, short_name
from tilewright.core.layout import broadcasts_to
from tilewright.core.sizes import minimum
from tilewright.core.spec import Shape

LARGEST_DEPTH = 512
_LARGEST_KEY_DEPTH = 576  # MLA's absorbed keys: its 512 values and 64 more for the position
# Between these, both the cap and the scale divided by it are normal float32 numbers.
_LEAST_CAP, _NO_CAP = 2.0**-60, 2.0**100


class Sizes(NamedTuple):
    batch: int
    kv_heads: int
    group: int  # query heads for each KV head
    q_len: int
    kv_len: int


class AttentionProblem(NamedTuple):
    q: Spec
    k: Spec
    v: Spec
    mask: Spec | None
    scale: float | None
    ahead: int | None = None  # query i sees no key past i + ahead
    # With `ahead`, it sees only so many keys up to that one. Without, it sees those less than this far from its own
    # position, where the last query's position is the last key's.
    window: int | None = None
    hidden_bias: float = -torch.inf  # a bias this low, or lower, counts as -inf
    softcap: float | None = None
    boundaries: tuple[Spec, Spec] | None = None  # of packed documents: the queries' and the keys' cumulative lengths
    dropout: tuple[Spec, float] | None = None  # each query's seed, and the rate

    @property
    def sizes(self) -> Sizes:
        (batch, heads, q_len, _), (_, kv_heads, kv_len, _) = self.q.shape, self.k.shape
        return Sizes(batch, kv_heads, heads // kv_heads, q_len, kv_len)

    @property
    def band(self) -> tuple[int, int]:
        """Query i sees keys i + low to i + high. A packed document adds its last key less its last query to both."""
        q_len, kv_len = self.q.shape[2], self.k.shape[2]
        own = 0 if self.boundaries else kv_len - q_len if self.ahead is None else self.ahead
        reach = q_len + kv_len if self.window is None else minimum(self.window - 1, q_len + kv_len)
        return own - reach, own + reach if self.ahead is None else own

    @property
    def softmax_scale(self) -> float:
        return self.q.shape[3] ** -0.5 if self.scale is None else self.scale

    @property
    def scales(self) -> tuple[float, float | None]:
        """The kernels' `scale` and `cap_scale`."""
        if self.softcap is None or self.softcap >= _NO_CAP:
            return self.softmax_scale, None
        cap = max(self.softcap, _LEAST_CAP)
        return cap, self.softmax_scale / cap


def fault_in(q: Any, k: Any, v: Any, mask: Any) -> str | None:
    """Return why the kernels cannot take these tensors or Specs, or None. Declines are counted by it, so no sizes."""
    if any([len(x.shape) != 4 for x in (q, k, v)]):
        return "q, k and v must be [batch, heads, length, head size]"
    if q.dtype not in UP_TO_FLOAT32 or k.dtype != q.dtype or v.dtype != q.dtype:
        return f"q, k and v must share a dtype of {', '.join(sorted(map(short_name, UP_TO_FLOAT32)))}"
    if k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3] or k.shape[:3] != v.shape[:3]:
        return "k must have q's batch and head size, and v's batch, heads and length"
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        return "q's heads must be a multiple of k's"
    if not (0 < q.shape[3] <= _LARGEST_KEY_DEPTH and 0 < v.shape[3] <= LARGEST_DEPTH):
        return f"a head's size must be from 1 to {LARGEST_DEPTH}, or to {_LARGEST_KEY_DEPTH} for q and k"
    if mask is not None:
        if mask.dtype is not torch.bool and mask.dtype not in FLOATS:
            return "the mask must be bool or floating point"
        if not broadcasts_to(mask.shape, (*q.shape[:3], k.shape[2])):
            return "the mask must broadcast to [batch, heads, queries, keys]"
    return None


def fits_backward(problem: AttentionProblem, grad: Spec, out: Spec, lse: Spec) -> bool:
    q = problem.q
    result = ((*q.shape[:3], problem.v.shape[3]), q.dtype)
    saved = (lse.shape, lse.dtype) == (q.shape[:3], torch.float32)
    return saved and (grad.shape, grad.dtype) == (out.shape, out.dtype) == result


def heads_inside(shape: Shape) -> Shape:
    """The strides of [batch, heads, length, head_dim] stored token by token, as a projection leaves it."""
    _, heads, length, head_dim = shape
    return length * heads * head_dim, head_dim, heads * head_dim, 1
