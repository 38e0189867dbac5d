"""`tilewright.nn.rope`: the rotary embedding of queries and keys, in one launch each way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.layout import strides_in_order
from tilewright.kernels import rope as kernel
from tilewright.operators.checks import require_floats
from tilewright.operators.define import Case, Declaration, Gradients, Output, Sampler, TensorLike, like

Layout = Literal["halves", "interleaved", "interleaved_to_halves"]
_CASE_SIZES: dict[str, Any] = {"q_heads": (8, 4), "k_heads": (8, 2), "positions": (512, 37), "half": (64, 32)}


def rope(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, *, interleaved: bool = False, rotary_dim: int | None = None
) -> tuple[Tensor, Any]:
    """Apply the rotary embedding, `x * cos + rotate_half(x) * sin`, to q and k in one launch.

    Each result keeps its input's memory order. The defaults pair feature i with i + D / 2, as Llama and Qwen do.

    Args:
        q: `[B, H, S, D]`, where D is even.
        k: `[B, Hkv, S, D]`. If it is None, so is the second result.
        cos: `[B or 1, S, rotary_dim]`, or half as wide with one value for each pair. It cannot require grad.
        sin: Like `cos`. For a complex table, pass `*torch.view_as_real(table).unbind(-1)` for the two.
        interleaved: Pair feature 2i with 2i + 1, as Cohere, Llama 4 and GPT-J do.
        rotary_dim: Rotate only this even number of leading features and copy the others, as Qwen3.5, GLM-4-MoE and
            GPT-J do. None is the whole head.
    """
    return rotate(q, k, cos, sin, layout="interleaved" if interleaved else "halves", rotary_dim=rotary_dim)


def rotate(
    q: Tensor,
    k: Tensor | None,
    cos: Tensor,
    sin: Tensor,
    *,
    layout: Layout = "halves",
    rotary_dim: int | None = None,
    keep_dtype: bool = False,
) -> tuple[Tensor, Any]:
    """`rope`, with the options that only patched models need.

    layout: "interleaved_to_halves" reads neighbours and writes halves, as DeepSeek does. Angles that are given for
        each feature follow the result's order.
    keep_dtype: each result has its input's dtype, however wide the angles are.
    """
    if layout == "halves" and rotary_dim is None and k is not None and not keep_dtype:
        return Rope.call(q, k, cos, sin)
    results = Rotate.call(q, k, cos, sin, layout, rotary_dim, keep_dtype)
    return results[0], None if k is None else results[1]


class Rotate(Declaration, name="rotate"):
    q: TensorLike
    k: TensorLike | None
    cos: TensorLike
    sin: TensorLike
    layout: str
    rotary_dim: int | None
    keep_dtype: bool

    public, constants = "tilewright.nn.rope", ("cos", "sin")
    cases = (
        Case("rope, partial", partial=True, copied_pairs=(96, 8), **_CASE_SIZES),
        Case("rope, interleaved", layout="interleaved", partial=True, copied_pairs=(32, 3), **_CASE_SIZES),
        Case("rope, to halves", layout="interleaved_to_halves", halves=1, **_CASE_SIZES),
        Case("rope, one tensor", lacks_k=True, keep_dtype=True, angles_dtype=torch.float32, **_CASE_SIZES),
    )

    def outputs(self) -> list[Output]:
        q, k = self.q, self.q if self.k is None else self.k
        require_floats(q=q, k=k, cos=self.cos, sin=self.sin)
        if self.layout not in kernel.NEIGHBOURS:
            raise ValueError(f"layout must be one of {', '.join(kernel.NEIGHBOURS)}, not {self.layout!r}")
        if len(q.shape) != 4 or len(k.shape) != 4 or (q.shape[0], *q.shape[2:]) != (k.shape[0], *k.shape[2:]):
            shapes = " and ".join([str(list(x.shape)) for x in self._heads()])
            raise ValueError(f"q must be [B, H, S, D] and k [B, Hkv, S, D], not {shapes}")
        (batch, _, length, head), size = q.shape, self._turned()
        if head % 2:
            raise ValueError(f"a head's size must be even, not {head}")
        if size % 2 or not 0 <= size <= head:
            raise ValueError(f"rotary_dim must be even and from 0 to the head's size, {head}, not {size}")
        for name, x in (("cos", self.cos), ("sin", self.sin)):
            if x.shape[1:] not in [(length, size), (length, size // 2)] or x.shape[0] not in (1, batch):
                raise ValueError(f"{name} must be [{batch} or 1, {length}, {size} or {size // 2}], not {list(x.shape)}")
        angles = torch.promote_types(self.cos.dtype, self.sin.dtype)
        return [like(x, None if self.keep_dtype else torch.promote_types(x.dtype, angles)) for x in self._heads()]

    def plan(self, p: Planner, *outputs: Spec) -> None:
        kernel.launch(p, outputs, self._heads(), self.cos, self.sin, self.layout, self._turned(), transposed=False)

    def _heads(self) -> list[Any]:
        return [self.q] if self.k is None else [self.q, self.k]

    def _turned(self) -> int:
        return self.q.shape[3] if self.rotary_dim is None else self.rotary_dim

    def save(self, *results: Tensor) -> None:
        _keep_only_layouts(self, self.q if self.k is None else self.k)

    def backward(self: Any, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        grad_q, grad_k = (*grads, None)[:2]
        grad_q = self.cos.new_zeros(self.shapes[0]) if grad_q is None else grad_q
        options = *self.dtypes, self.by_token, self.layout, self.rotary_dim
        found = RotateBackward.call(grad_q, grad_k if needs.k else None, self.cos, self.sin, *options)
        return {"q": found[0], "k": found[1] if found[1:] else None}

    def reference(self) -> list[Tensor]:
        size, interleaved = self._turned(), self.layout == "interleaved"

        def by_feature(x: Tensor) -> Tensor:
            return (x if x.shape[2] == size else x.repeat_interleave(2, -1) if interleaved else x.tile(2))[:, None]

        def rotated(head: Tensor) -> Tensor:
            x = head[..., :size]
            if self.layout == "interleaved_to_halves":
                x = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
            if interleaved:
                partners = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
            else:
                partners = torch.cat([-x[..., size // 2 :], x[..., : size // 2]], -1)
            result = x * by_feature(self.cos) + partners * by_feature(self.sin)
            result = result if self.rotary_dim is None else torch.cat([result, head[..., size:]], -1)
            return result.to(head.dtype) if self.keep_dtype else result

        return list(map(rotated, self._heads()))

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        partial = draw.flag("partial")
        q, k, cos, sin = _sample_tensors(draw, copied := 2 * draw.size("copied_pairs", 32) if partial else 0)
        options = draw.pick("layout", get_args(Layout), costly=True), q.shape[3] - copied if partial else None
        return cls(q, None if draw.flag("lacks_k") else k, cos, sin, *options, draw.flag("keep_dtype"))


class RotateBackward(Declaration, name="rotate_backward"):
    grad_q: TensorLike
    grad_k: TensorLike | None
    cos: TensorLike
    sin: TensorLike
    q_dtype: torch.dtype
    k_dtype: torch.dtype
    by_token: bool
    layout: str
    rotary_dim: int | None

    def outputs(self) -> list[Output]:
        """They are in q's memory order whatever the gradients' own, or autograd would copy them into that."""
        order = kernel.BY_TOKEN if self.by_token else (3, 2, 1, 0)
        shapes = [tuple(output.shape) for output in self._rotation().outputs()]
        return [Output(s, dtype, strides_in_order(s, order)) for s, dtype in zip(shapes, (self.q_dtype, self.k_dtype))]

    def plan(self, p: Planner, *outputs: Spec) -> None:
        call = self._rotation()
        kernel.launch(p, outputs, call._heads(), self.cos, self.sin, self.layout, call._turned(), transposed=True)

    def _rotation(self) -> Rotate:
        return Rotate(self.grad_q, self.grad_k, self.cos, self.sin, self.layout, self.rotary_dim, False)


class Rope(Declaration, name="rope"):
    """Rotate without its options. This released schema has exactly two results."""

    q: TensorLike
    k: TensorLike
    cos: TensorLike
    sin: TensorLike

    public, constants = Rotate.public, Rotate.constants
    cases = (Case("rope", **_CASE_SIZES),)

    def outputs(self) -> tuple[Output, Output]:
        q, k = self.general().outputs()
        return q, k

    def plan(self, p: Planner, *outputs: Spec) -> None:
        self.general().plan(p, *outputs)

    def general(self) -> Rotate:
        return Rotate(self.q, self.k, self.cos, self.sin, "halves", None, False)

    def save(self, *results: Tensor) -> None:
        _keep_only_layouts(self, self.k)

    def backward(self: Any, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        grads = [self.cos.new_zeros(shape) if grad is None else grad for grad, shape in zip(grads, self.shapes)]
        grad_q, grad_k = RopeBackward.call(*grads, self.cos, self.sin, *self.dtypes, self.by_token)
        return {"q": grad_q, "k": grad_k}

    def reference(self) -> tuple[Tensor, ...]:
        return tuple(self.general().reference())

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        return cls(*_sample_tensors(draw, 0))


class RopeBackward(Declaration, name="rope_backward"):
    grad_q: TensorLike
    grad_k: TensorLike
    cos: TensorLike
    sin: TensorLike
    q_dtype: torch.dtype
    k_dtype: torch.dtype
    by_token: bool

    def outputs(self) -> tuple[Output, Output]:
        q, k = self.general().outputs()
        return q, k

    def plan(self, p: Planner, *outputs: Spec) -> None:
        self.general().plan(p, *outputs)

    def general(self) -> RotateBackward:
        return RotateBackward(**vars(self), layout="halves", rotary_dim=None)


def _keep_only_layouts(call: Any, k: Tensor) -> None:
    call.shapes, call.dtypes = (call.q.shape, k.shape), (call.q.dtype, k.dtype)
    call.by_token = bool(call.q.stride(1) < call.q.stride(2))
    call.q = call.k = None


def _sample_tensors(draw: Sampler, copied: int) -> list[Tensor]:
    batch, length, half = draw.size("batch", 3), draw.size("positions"), draw.size("half", 64, least=1)
    heads = [
        draw.heads(x, batch, draw.size(f"{x}_heads", 8), length, 2 * half + copied, draw.magnitude(x)) for x in "qk"
    ]
    angles = draw.pick("angles_batch", (1, batch)), length, half * draw.pick("halves", (2, 1), costly=True)
    return heads + [draw.view(name, angles, draw.wide("angles")) for name in ("cos", "sin")]
