"""`tilewright.nn.attention`, and the two operators behind it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from tilewright.compat import is_any_autocast_enabled
from tilewright.core import Planner, Spec
from tilewright.core.dtypes import FLOATS, INDEX_DTYPES, UP_TO_FLOAT32
from tilewright.kernels import attention as kernels
from tilewright.operators.checks import autocast, described, require_tensors
from tilewright.operators.define import Case, Declaration, Gradients, Output, Sampler, SymInt, TensorLike
from tilewright.operators.plain_attention import plain_attention


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
    sinks: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Compute `softmax(scale * q @ k.mT + mask) @ v`.

    The result is `[B, H, M, Dv]`, and lies in memory as `[B, M, H, Dv]`, ready for a projection. A query that sees no
    key gives zeros. Gradients repeat bit for bit, and a new length compiles nothing.

    Args:
        q: `[B, H, M, D]`, in float16, bfloat16 or float32, with any strides. Only 16-bit dtypes are tuned.
        k: `[B, G, N, D]`, where G divides H. Shared heads are read once. D is at most 576.
        v: `[B, G, N, Dv]`. Dv is at most 512.
        mask: Broadcasts to `[B, H, M, N]`. True shows a key, and a float is added to its score. It has no gradient.
        causal: The last query sees the last key, as a KV cache needs. PyTorch's `is_causal` aligns the first ones.
        window: A query sees only the keys less than this many positions from its own: behind it with `causal`, and
            on both sides without. The last query's position is the last key's.
        sinks: `[H]`, a score for each head that takes part in the softmax and has no value. It has a gradient.
        scale: None is `1 / sqrt(D)`.
        softcap: Each scaled score s becomes `softcap * tanh(s / softcap)` before the mask is added. Sinks are not
            capped. None or infinity is no cap.
        cu_seqlens_q: The boundaries of packed documents, where B is 1: int32 or int64 `[documents + 1]`, on q's
            device. A document sees only its own keys, and `causal` and `window` apply within it.
        cu_seqlens_k: The keys' boundaries, where they differ from the queries'.
        dropout_p: The chance that a weight is dropped. The others are scaled up. Pass 0 to evaluate.

    Example:
        ```python
        q, k, v = torch.randn(3, 1, 4, 30, 64, dtype=torch.bfloat16, device=device)
        boundaries = torch.tensor([0, 12, 17, 30], device=device)  # three documents
        out = tw.nn.attention(q, k, v, causal=True, window=8, cu_seqlens_q=boundaries)
        ```

    Packed documents:
        - The host never reads the boundaries, so a CUDA graph can replay the call with new ones.
        - A document may be empty. Tokens outside all documents give zeros and get zero gradients.
        - Each boundary is clamped to the length and raised to the highest before it, so none reaches out of bounds.
        - A NaN or an infinity in one document does not reach another.
        - The work follows the documents' own areas, in tiles of 64 or 128. A document's keys are not split over the
          chip, so decoding a few long ones is quicker without packing.

    Masks and large scores:
        - Hidden tiles are skipped where each query sees one unbroken run of keys. Otherwise a bool mask is quicker
          than a float one.
        - In a float mask, -65504 or less hides a key from any query that also sees a key with a bias of 0.
        - A NaN or an infinity in a hidden key or value may not reach the result, where PyTorch's would be NaN.
        - Results and gradients follow the formula at any finite score or bias. A query whose keys all carry
          `finfo.min` of bfloat16 or float32 attends to them evenly.
        - The backward makes one more pass for a query whose log-sum-exp is over 256 in magnitude, or 16 in float32.

    Dropout:
        The mask is a hash of each key's position and a seed that `torch.randint` draws for each query. So
        `torch.manual_seed` repeats a run, a checkpoint recomputes the same mask, and a CUDA graph draws a new one on
        each replay. It is not the mask of any of PyTorch's kernels.

    Head sizes:
        - A head is padded to a power of two. Above 128, q and k may be two parts, so 192 and 576 need no padding.
        - Heads over 256 are slow in float32, and on chips other than sm90.
        - With heads of 256 or more and H at least 4 G, the backward takes up to four float32 copies of the keys'
          gradients as scratch.
    """
    if is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    seeds = None if dropout_p == 0 else _draw_seeds(q, dropout_p)
    later = softcap, cu_seqlens_q, cu_seqlens_k, seeds, dropout_p
    return Attention.call(q, k, v, mask, sinks, causal, window, scale, False, *later)[0]


def _draw_seeds(q: Tensor, p: Any) -> Tensor:
    """PyTorch draws them, so a graph gets new ones on each run, and a checkpoint gets the same ones again."""
    require_tensors(q=q)
    if not isinstance(p, int | float) or not 0 <= p <= 1:
        raise ValueError(f"dropout_p must be a number from 0 to 1, not {p!r}")
    return torch.randint(-(2**31), 2**31 - 1, q.shape[:3], dtype=torch.int32, device=q.device)


_DEPTHS = ((64, 64), (128, 128), (32, 32), (40, 24), (192, 128), (256, 256), (512, 512), (576, 512))
_STATIC = ("scale", "softcap", "dropout_p")
_SHORT: dict[str, Any] = {"kv_heads": 2, "queries": (512, 37), "keys": (512, 67)}
_HEADS: dict[str, Any] = {"kv_heads": (8, 2), "group": (4, 2), "depths": (128, 128)}


class Attention(Declaration, name="attention", static=_STATIC, accumulates=True):
    q: TensorLike
    k: TensorLike
    v: TensorLike
    mask: TensorLike | None
    sinks: TensorLike | None
    causal: bool
    window: SymInt | None
    scale: float | None
    keep: bool  # also return each query's log-sum-exp
    softcap: float | None = None
    cu_seqlens_q: TensorLike | None = None
    cu_seqlens_k: TensorLike | None = None
    seeds: TensorLike | None = None  # of the dropout, one for each query
    dropout_p: float = 0.0

    public, constants = "tilewright.nn.attention", ("mask",)
    cases = (
        Case("attention", **_HEADS, queries=(2048, 131), keys=(2048, 157), causal=True),
        Case("attention, decode", trains=False, **_HEADS, queries=1, keys=(8192, 4099), mask="bool"),
        Case("attention, biased", **_SHORT, mask="bias", has_sinks=True),
        Case("attention, capped", **_SHORT, softcap=50.0, window=5),
        Case("attention, packed", **_SHORT, packed=True, documents=5, causal=True, depths=(192, 128)),
        Case("attention, dropout", **_SHORT, mask="bool", dropout_p=0.1),
        Case("attention, wide", **_SHORT, group=4, causal=True, depths=(512, 512)),
        Case("attention, latent", trains=False, kv_heads=1, group=16, queries=1, keys=(8192, 131), depths=(576, 512)),
    )

    def problem(self) -> kernels.AttentionProblem:
        """Raises if the arguments do not go together."""
        q, k, window = self.q, self.k, self.window
        if fault := kernels.fault_in(q, k, self.v, self.mask):
            tensors = {"q": q, "k": k, "v": self.v, "mask": self.mask}
            given = [f"{name} is {described(x)}" for name, x in tensors.items() if x is not None]
            raise ValueError(f"{fault}; {', '.join(given)}")
        if window is not None and window < 1:
            raise ValueError(f"window must be at least 1, which is a query's own position, and it is {window}")
        check_softcap_and_sinks(self.softcap, self.sinks, q.shape[1])
        return kernels.AttentionProblem(
            q,
            k,
            self.v,
            self.mask,
            self.scale,
            self._ahead(),
            window,
            softcap=self.softcap,
            boundaries=self._boundaries(),
            dropout=self._dropout(),
        )

    def _dropout(self) -> tuple[Any, float] | None:
        if (seeds := self.seeds) is None:
            return None
        if seeds.dtype is not torch.int32 or seeds.shape != self.q.shape[:3]:
            raise ValueError(f"seeds must be int32 {list(self.q.shape[:3])}, not {described(seeds)}")
        return seeds, self.dropout_p

    def _boundaries(self) -> tuple[Any, Any] | None:
        for_q, for_k = self.cu_seqlens_q, self.cu_seqlens_k
        if for_q is None:
            if for_k is not None:
                raise ValueError("cu_seqlens_k needs cu_seqlens_q")
            return None
        for_k = for_q if for_k is None else for_k
        for name, x in (("cu_seqlens_q", for_q), ("cu_seqlens_k", for_k)):
            if x.dtype not in INDEX_DTYPES or len(x.shape) != 1 or x.shape[0] == 0:
                raise ValueError(f"{name} must be int32 or int64 [documents + 1], and it is {described(x)}")
        if for_q.shape[0] != for_k.shape[0]:
            counts = f"{for_q.shape[0] - 1} and {for_k.shape[0] - 1}"
            raise ValueError(f"cu_seqlens_q and cu_seqlens_k must hold as many documents, and they hold {counts}")
        if self.q.shape[0] != 1:
            raise ValueError(f"with cu_seqlens_q the documents lie in a batch of one, and q is {described(self.q)}")
        return for_q, for_k

    def _ahead(self) -> int | None:
        return self.k.shape[2] - self.q.shape[2] if self.causal else None

    def outputs(self) -> list[Output]:
        self.problem()
        rows = self.q.shape[:3]
        return [_by_token((*rows, self.v.shape[3]), self.q.dtype), Output(rows, torch.float32)][: 1 + self.keep]

    def plan(self, p: Planner, out: Spec, lse: Spec | None = None) -> None:
        kernels.forward(p, self.problem(), out, lse, self.sinks)

    def save(self, out: Tensor, lse: Tensor) -> Sequence[Tensor]:
        return out, lse

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        out, lse = saved
        arguments = self.q, self.k, self.v, self.mask, self.causal, self.window, self.scale, self.sinks
        later = self.softcap, self.cu_seqlens_q, self.cu_seqlens_k, self.seeds, self.dropout_p
        grad_q, grad_k, grad_v, by_query = AttentionBackward.call(grads[0], out, lse, *arguments, *later)
        grad_sinks = by_query.sum((0, 2)).to(self.sinks.dtype) if self.sinks is not None and needs.sinks else None
        return {"q": grad_q, "k": grad_k, "v": grad_v, "sinks": grad_sinks}

    def reference(self) -> list[Tensor]:
        options = self.mask, self.sinks, self._ahead(), self.window, self.scale, self.softcap
        return plain_attention(self.q, self.k, self.v, *options, self._boundaries(), self._dropout())[:1]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        draw.limit_dtypes(UP_TO_FLOAT32)
        is_packed = draw.flag("packed", usually=0.6)
        batch, kv_heads = 1 if is_packed else draw.size("batch", 2, least=1), draw.size("kv_heads", 2, least=1)
        heads, decodes = kv_heads * draw.size("group", 4), draw.flag("decodes", usually=0.5)
        hiding = draw.pick("mask", (None, "bool", "bias"), costly=True, usually=0.2)
        queries = 1 if decodes else draw.size("queries")
        keys = draw.size("keys", 8192 if decodes and draw.device != "cpu" else None, costly=bool(hiding))
        depth, v_depth = draw.pick("depths", _DEPTHS, costly=True)
        q = draw.heads("q", batch, heads, queries, depth, spread := draw.magnitude("scores"))
        k = draw.heads("k", batch, kv_heads, keys, depth, spread)
        v = draw.heads("v", batch, kv_heads, keys, v_depth, draw.magnitude("v"))
        shape = batch, draw.pick("mask_heads", (1, heads)), queries, keys
        mask = draw.view("mask", shape, torch.bool if hiding == "bool" else None) if hiding else None
        mask = draw.hiding("mask", mask) if mask is not None and hiding == "bias" else mask
        causal, scale = draw.pick("causal", (False, True)), draw.pick("scale", (None, 0.1, 0.25))
        window = draw.pick("window", (None, 1, 5, 100), usually=0 if causal else 0.5)
        softcap = draw.pick("softcap", (None, 50.0, 0.5, 1e4), costly=True, usually=0.6)
        boundaries = _sample_boundaries(draw, queries, keys) if is_packed else (None, None)
        rate = draw.pick("dropout_p", (0.0, 0.1, 0.5), costly=True, usually=0.7)
        seeds = draw.indices("seeds", q.shape[:3], -(2**31), 2**31 - 1).int() if rate else None
        later: Any = softcap, *boundaries, seeds, rate
        return cls(q, k, v, mask, draw.maybe("sinks", heads), causal, window, scale, False, *later)


class AttentionBackward(Declaration, name="attention_backward", static=_STATIC):
    """Returns the three gradients, and each query's share of its sink's gradient or, without sinks, its delta."""

    grad: TensorLike
    out: TensorLike
    lse: TensorLike
    q: TensorLike
    k: TensorLike
    v: TensorLike
    mask: TensorLike | None
    causal: bool
    window: SymInt | None
    scale: float | None
    sinks: TensorLike | None = None
    softcap: float | None = None
    cu_seqlens_q: TensorLike | None = None
    cu_seqlens_k: TensorLike | None = None
    seeds: TensorLike | None = None
    dropout_p: float = 0.0

    def outputs(self) -> tuple[Output, Output, Output, Output]:
        q, k, v = [_by_token(x.shape, x.dtype) for x in (self.q, self.k, self.v)]
        return q, k, v, Output(self.lse.shape, torch.float32)

    def plan(self, p: Planner, *grads: Spec) -> None:
        options = self.causal, self.window, self.scale, True, self.softcap, self.cu_seqlens_q, self.cu_seqlens_k
        forward = Attention(self.q, self.k, self.v, self.mask, self.sinks, *options, self.seeds, self.dropout_p)
        if not kernels.fits_backward(problem := forward.problem(), self.grad, self.out, self.lse):
            raise ValueError(f"the gradient is {described(self.grad)}, and the result was {described(self.out)}")
        kernels.backward(p, problem, self.grad, self.out, self.lse, grads, self.sinks)


def check_softcap_and_sinks(softcap: float | None, sinks: Any, heads: int) -> None:
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap must be positive or None, not {softcap}")
    if sinks is not None and (tuple(sinks.shape) != (heads,) or sinks.dtype not in FLOATS):
        raise ValueError(f"sinks must hold a float for each of the {heads} heads, and it is {described(sinks)}")


def _sample_boundaries(draw: Sampler, queries: int, keys: int) -> tuple[Tensor, Tensor | None]:
    """They are out of order and may be out of range, which leaves some documents empty."""
    shape = (draw.size("documents", 5, costly=False) + 1,)
    for_q = draw.indices("cu_seqlens_q", shape, -1, queries + 2)
    return for_q, None if draw.flag("shares_boundaries") else draw.indices("cu_seqlens_k", shape, -1, keys + 2)


def _by_token(shape: Any, dtype: torch.dtype) -> Output:
    return Output(shape, dtype, kernels.heads_inside(shape))
