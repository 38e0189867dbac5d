"""Causal attention for many requests whose keys and values lie in a paged cache, which it also extends."""

from __future__ import annotations

from itertools import pairwise
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core import Planner, Spec, cdiv
from tilewright.core.dtypes import INDEX_DTYPES, UP_TO_FLOAT32
from tilewright.kernels import attention as kernels
from tilewright.operators.attention import check_softcap_and_sinks
from tilewright.operators.checks import described
from tilewright.operators.define import Case, Declaration, Output, Sampler, TensorLike, WrittenList
from tilewright.operators.plain_attention import plain_attention

_QWEN: dict[str, Any] = {"kv_heads": (8, 2), "group": (4, 2), "depth": 128, "cached": (1024, 150), "trains": False}
_MIXED: dict[str, Any] = {"mixed": True, "requests": (64, 3), "tokens": (2048, 83)}


class PagedAttention(Declaration, name="paged_attention", static=["scale", "softcap"], accumulates=True):
    """Writes each new token's k and v into its request's pages, and attends over that request's keys.

    A token that belongs to no request, or to one of length 0, is padding. It writes nothing and gives zeros.
    """

    q: TensorLike  # [1, H, tokens, D]
    k: TensorLike  # [1, G, tokens, D]
    v: TensorLike
    # K and V, as two tensors of [1, pages, page_size, G, D] or, where they interleave in memory, as one of [2, ...]
    cache: WrittenList
    table: TensorLike  # [entries]: the requests' pages, end to end
    table_starts: TensorLike  # [requests]: each one's first entry
    lengths: TensorLike  # [requests]: each one's count of keys, the new ones included
    cu_seqlens: TensorLike | None  # [requests + 1], from 0: each one's new tokens. None gives request i token i
    sinks: TensorLike | None
    window: int | None  # the pages then form a ring, in which position p has the slot p % window
    scale: float | None
    softcap: float | None

    cases = (
        Case("paged attention", **_QWEN, **_MIXED),
        Case("paged attention, decode", **_QWEN, requests=(256, 70)),
        Case("paged attention, few requests", **_QWEN, requests=2, interleaved=True),
        Case("paged attention, ring", **_QWEN, **_MIXED, window=40, page_size=12, has_sinks=True, softcap=50.0),
    )

    def outputs(self) -> Output:
        q, k, v, cache = self.q, self.k, self.v, self.cache
        if fault := fault_in(q, k, v):
            raise ValueError(f"{fault}; q is {described(q)}, k is {described(k)}, v is {described(v)}")
        is_paged = [len(x.shape) == 5 and x.shape[0] * len(cache) == 2 and 0 not in x.shape for x in cache]
        if not (cache and all(is_paged) and cache[0].shape == cache[-1].shape):
            raise ValueError(f"the cache must hold pages of K and of V; it is {', '.join(map(described, cache))}")
        if any([(x.dtype, *x.shape[3:]) != (k.dtype, k.shape[1], k.shape[3]) for x in cache]):
            raise ValueError(f"the cache must have k's dtype and heads; it is {described(cache[0])}")
        self._check_indices()
        if self.window is not None and not 0 < self.window < 2**30:
            raise ValueError(f"window must be from 1 to 2**30, not {self.window}")
        check_softcap_and_sinks(self.softcap, self.sinks, q.shape[1])
        return Output(q.shape, q.dtype, kernels.heads_inside(q.shape))

    def _check_indices(self) -> None:
        for name in ("table", "table_starts", "lengths", "cu_seqlens"):
            if (x := getattr(self, name)) is not None and (x.dtype not in INDEX_DTYPES or len(x.shape) != 1):
                raise ValueError(f"{name} must be a vector of int32 or int64; it is {described(x)}")
        requests = self.q.shape[2] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1
        if self.lengths.shape[0] != requests or self.table_starts.shape[0] != requests or self.table.shape[0] == 0:
            raise ValueError(f"lengths and table_starts need an item for each of {requests} requests, and table a page")

    def plan(self, p: Planner, out: Spec) -> None:
        keys, values = _side(self.cache[0], 0), _side(self.cache[-1], 2 - len(self.cache))
        attention = kernels.AttentionProblem(self.q, keys, values, None, self.scale, 0, self.window)
        indices = self.table, self.table_starts, self.lengths, self.cu_seqlens
        problem = kernels.PagedProblem(attention._replace(softcap=self.softcap), self.k, self.v, *indices)
        kernels.paged_forward(p, problem, out, self.sinks)

    def reference(self) -> Tensor:
        out, window, page_size = torch.zeros_like(self.q), self.window, self.cache[0].shape[2]
        boundaries = range(out.shape[2] + 1) if self.cu_seqlens is None else self.cu_seqlens.tolist()
        for (begin, end), length, entry in zip(pairwise(boundaries), self.lengths.tolist(), self.table_starts.tolist()):
            if length == 0 or begin == end:
                continue
            count, reach = end - begin, window or length
            positions = torch.arange(max(length - count - reach + 1, 0), length, device=out.device)
            page, row = self.table[entry + positions % reach // page_size], positions % reach % page_size
            seen, kept = [], min(count, reach)
            for cache, given in ((self.cache[0][0], self.k), (self.cache[-1][-1], self.v)):
                new = given[0, :, begin:end].transpose(0, 1)
                seen.append(torch.cat([cache[page[:-count], row[:-count]], new]).transpose(0, 1)[None])
                cache[page[-kept:], row[-kept:]] = new[-kept:]
            options = self.sinks, len(positions) - count, window, self.scale, self.softcap
            out[:, :, begin:end] = plain_attention(self.q[:, :, begin:end], seen[0], seen[1], None, *options)[0]
        return out

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        draw.limit_dtypes(UP_TO_FLOAT32)
        requests, kv_heads = draw.size("requests", 5, least=1), draw.size("kv_heads", 2, least=1)
        heads, is_mixed = kv_heads * draw.size("group", 4, least=1), draw.flag("mixed")
        tokens, most_cached = draw.size("tokens", 150) if is_mixed else requests, draw.size("cached", 300, costly=False)
        depth = draw.pick("depth", (64, 128, 40, 192, 256), costly=True)
        page_size = draw.pick("page_size", (256, 64, 12), costly=True)
        window = draw.pick("window", (None, 1, 40, 128), costly=True, usually=0.4)
        q = draw.heads("q", 1, heads, tokens, depth, spread := draw.magnitude("scores"))
        k, v = draw.heads("k", 1, kv_heads, tokens, depth, spread), draw.heads("v", 1, kv_heads, tokens, depth)
        each = cdiv(window or most_cached + (tokens if is_mixed else 0) + 1, page_size)
        shape = requests * each, page_size, kv_heads, depth
        if draw.flag("interleaved"):
            cache = [draw.output("cache", (shape[0], 2, *shape[1:]), q.dtype).transpose(0, 1)]
        else:
            cache = [draw.output(name, (1, *shape), q.dtype) for name in ("k_cache", "v_cache")]
        indices = _sample_indices(draw, requests, each, most_cached, tokens if is_mixed else None)
        scale = draw.pick("scale", (None, 0.1))
        softcap = draw.pick("softcap", (None, 50.0, 0.5), costly=True, usually=0.6)
        return cls(q, k, v, cache, *indices, draw.maybe("sinks", heads), window, scale, softcap)


def fault_in(q: Any, k: Any, v: Any) -> str | None:
    """Return why the kernels cannot take these new tokens, or None."""
    if fault := kernels.fault_in(q, k, v, None):
        return fault
    if q.shape[0] != 1 or q.shape[2] != k.shape[2]:
        return "q, k and v must hold the same tokens, in a batch of one"
    if q.shape[3] != v.shape[3] or q.shape[3] > kernels.LARGEST_PAGED_HEAD:
        return f"the heads of q, k and v must have one size, of at most {kernels.LARGEST_PAGED_HEAD}"
    return None


def _side(cache: Spec, index: int) -> Spec:
    """`cache[index]`, as [pages, G, page_size, D]."""
    x, order = cache.narrow(0, index, 1), (1, 3, 2, 4)
    return x._replace(shape=tuple([x.shape[dim] for dim in order]), strides=tuple([x.strides[dim] for dim in order]))


def _sample_indices(
    draw: Sampler, requests: int, pages_each: int, most_cached: int, tokens: int | None
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The pages are shuffled, and some tokens are padding. They are made on the host, for the sanitizers' sake."""

    def drawn(name: str, count: int, high: int) -> Tensor:
        x = draw.indices(name, (count,), 0, high)
        return x if x.is_meta else x.cpu()

    table, lengths = drawn("table", requests * pages_each, 2**20).argsort(), drawn("lengths", requests, most_cached + 2)
    starts, cu_seqlens = torch.arange(requests, device=table.device) * pages_each, None
    if tokens is not None:
        cu_seqlens = F.pad(drawn("cu_seqlens", requests, tokens + 1).sort().values, (1, 0))
        lengths, cu_seqlens = lengths + cu_seqlens.diff(), cu_seqlens.to(draw.device)
    return table.to(draw.device, torch.int32), starts.to(draw.device), lengths.to(draw.device), cu_seqlens
