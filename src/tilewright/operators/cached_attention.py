"""One new token's attention over a cache that a table locates. Only a replayed decode step calls it."""

from __future__ import annotations

from functools import partial
from typing import Any, Self, get_args

import torch
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import UP_TO_FLOAT32
from tilewright.kernels.attention import AttentionProblem, heads_inside
from tilewright.kernels.decode import attention as kernel
from tilewright.kernels.decode.cache import UNUSED_ROW, Cache, Table
from tilewright.kernels.decode.norm import norm_of
from tilewright.operators.define import Case, Declaration, Output, Sampler, TensorLike, Written
from tilewright.operators.plain_attention import plain_attention
from tilewright.operators.rms_norm import Cast, RmsNorm
from tilewright.operators.rope import Rotate

_DEPTHS = ((64, 64), (128, 128), (40, 24), (20, 12), (256, 256))
_DECODING: dict[str, Any] = {"trains": False, "past": (512, 77), "page": (64, 5)}
_GROUPED: dict[str, Any] = _DECODING | {"kv_heads": (8, 2), "group": (4, 2)}


class CachedAttention(Declaration, name="cached_attention", static=["scale", "softcap"], accumulates=True):
    """q is [B, H, 1, D], and k and v are [B, G, 1, size]. It stores those two, after k's norm and rotation.

    kernels/decode/cache.py describes `memory` to `chunk`. All of the cache but the new token is read before earlier
    kernels end, so none of those may write it.
    """

    q: TensorLike
    k: TensorLike
    v: TensorLike
    memory: Written
    mask: TensorLike
    table: TensorLike
    position: TensorLike
    spans: TensorLike
    window: int
    chunk: int
    scale: float
    softcap: float | None
    sinks: TensorLike | None
    rotary_q: TensorLike | None = None  # for latent attention: it meets v in the scores, and k is the values
    q_weight: TensorLike | None = None  # of an RMSNorm of each head. None is no norm
    k_weight: TensorLike | None = None
    eps: float = 0.0
    offset: float = 0.0
    cast: str = "before_weight"
    cos: TensorLike | None = None  # [B or 1, rotary_dim or half that]
    sin: TensorLike | None = None
    rotary_dim: int = 0
    interleaved: bool = False

    cases = (
        Case("cached attention", **_GROUPED, depths=(128, 128), has_norms=True, turned=1, first_1=5),
        Case("cached attention, capped", **_GROUPED, batch=(64, 3), softcap=50.0, has_sinks=True, window=9),
        Case("cached attention, latent", **_DECODING, kv_heads=1, group=(128, 20), latent=True),
    )

    def outputs(self) -> Output:
        shape = (*self.q.shape[:3], (self.v if self.rotary_q is None else self.k).shape[3])
        return Output(shape, self.q.dtype, heads_inside(shape))

    def plan(self, p: Planner, out: Spec) -> None:
        problem = AttentionProblem(self.q, self.k, self.v, None, self.scale, softcap=self.softcap)
        token = kernel.Token(self.q, self.k, self.v, self.rotary_q, self.q_weight, self.k_weight, self.cos, self.sin)
        norm = norm_of(self.eps, self.offset, self.cast, self.q.dtype)  # type: ignore[arg-type]
        cache = Cache(self.memory, self.mask, self.table, self.position, self.spans, self.window, self.chunk)
        kernel.launch(p, problem, token, norm, cache, out, self.sinks, (self.rotary_dim, self.interleaved))

    def reference(self) -> Tensor:
        q, k = self.q, self.k
        if self.q_weight is not None:
            options = None, self.eps, self.offset, self.cast
            q, k = (
                RmsNorm(q, self.q_weight, *options).reference()[0],
                RmsNorm(k, self.k_weight, *options).reference()[0],
            )
        if self.cos is not None and self.sin is not None:
            layout = "interleaved" if self.interleaved else "halves"
            q, k = Rotate(q, k, self.cos[:, None], self.sin[:, None], layout, self.rotary_dim, True).reference()

        table, position = self.table.tolist(), int(self.position)
        first, holes_end = self.spans.long().unbind(1)
        index, is_used = torch.arange(position + 1, device=q.device), first <= position
        keys, values = (
            self._stored(k, table[:6], table[12], is_used),
            self._stored(self.v, table[6:], table[12], is_used),
        )
        shown = index >= first[:, None]
        if self.window:
            shown &= index > position - self.window
        if self.chunk:
            shown &= (index - first[:, None]) // self.chunk == (position - first[:, None]) // self.chunk
        for row, end in enumerate(holes_end.tolist()):
            shown[row, :end] &= self.mask[table[13] + row * table[14] :][:end]
        if self.rotary_q is not None:
            q, keys, values = torch.cat([q, self.rotary_q], 3), torch.cat([keys, values], 3), keys
        mask = shown[:, None, None]
        return plain_attention(q, keys, values, mask, self.sinks, None, None, self.scale, self.softcap)[0]

    def _stored(self, new: Tensor, entries: list[int], page_start: int, is_used: Tensor) -> Tensor:
        """Stores the new token, and returns all."""
        (batch, heads, _, size), length = new.shape, int(self.position) + 1

        def tokens(offset: int, batch_stride: int, head_stride: int, start: int, end: int) -> Tensor:
            layout = (batch, heads, end - start, size), (batch_stride, head_stride, size, 1)
            return self.memory.as_strided(*layout, self.memory.storage_offset() + offset + start * size)

        past, page = tokens(*entries[:3], 0, page_start), tokens(*entries[3:6], page_start, length)  # type: ignore[call-arg]
        page[is_used, :, -1:] = new[is_used]
        return torch.cat([past, page], 2)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        draw.limit_dtypes(UP_TO_FLOAT32)
        batch, kv_heads = draw.size("batch", 3, least=1), draw.size("kv_heads", 2, least=1)
        heads, is_latent = kv_heads * draw.size("group", 20, least=1), draw.flag("latent", usually=0.6)
        latent_depths = (64, 16) if draw.dtype().itemsize > 2 else (512, 64)
        depths = latent_depths if is_latent else draw.pick("depths", _DEPTHS, costly=True)
        spread = draw.magnitude("scores")
        q = draw.heads("q", batch, heads, 1, depths[0], spread)
        k, v = [draw.heads(name, batch, kv_heads, 1, size) for name, size in zip("kv", depths)]
        cache = _sample_cache(draw, batch, kv_heads, depths)
        local = draw.pick("window", (0, 1, 9, 100)), draw.pick("chunk", (0, 1, 20), usually=0.5)
        scale, softcap = draw.pick("scale", (0.1, 0.25)), draw.pick("softcap", (None, 50.0, 0.5), costly=True)
        call = cls(q, k, v, *cache, *local, scale, softcap, draw.maybe("sinks", heads))
        if is_latent:
            call.rotary_q = draw.heads("rotary_q", batch, heads, 1, depths[1], spread)
            return call
        if draw.flag("has_norms"):
            call.q_weight, call.k_weight = [draw.view(f"{name}_weight", depths[:1]).clone() for name in "qk"]
            call.q_weight, call.k_weight = call.q_weight.contiguous(), call.k_weight.contiguous()
            call.eps, call.offset = draw.pick("eps", (1e-6, 0.5)), draw.pick("offset", (0.0, 1.0))
            call.cast = draw.pick("cast", get_args(Cast), costly=True)
        if turned := draw.pick("turned", (0, 1, 0.5), costly=True):
            call.rotary_dim, call.interleaved = int(depths[0] * turned), draw.flag("interleaved")
            shape = draw.pick("angles_batch", (batch, 1)), call.rotary_dim // draw.pick("sharing", (1, 2), costly=True)
            call.cos, call.sin = [draw.view(name, shape, draw.wide("angles")) for name in ("cos", "sin")]
        return call


def _sample_cache(draw: Sampler, batch: int, heads: int, depths: tuple[int, int]) -> tuple[Any, Any, Any, Any, Any]:
    past, page = draw.size("past", 150, costly=False), draw.size("page", 40, least=1, costly=False)
    entries, size = [], 0
    for depth in depths:
        for start, length in ((0, past), (past, page)):
            entries.append((size - start * depth, heads * length * depth, length * depth))
            size += batch * heads * length * depth
    memory = draw.view("memory", (size,)).clone(memory_format=torch.contiguous_format)
    mask = draw.view("mask", (batch * past + 1,), torch.bool).contiguous()
    firsts = [draw.pick(f"first_{row % 3}", (0, past // 3, past, UNUSED_ROW)) for row in range(batch)]
    spans = [(first, draw.pick("holes_end", (0, past))) for first in firsts]
    table = Table._make([*entries, past, (1, past)])
    new = partial(torch.tensor, device=memory.device)
    return memory, mask, new(table.flat()), new(past + page - 1), new(spans, dtype=torch.int32)
