"""`tilewright.nn.rope`: the rotary embedding of queries and keys, in one launch each way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.layout import strides_in_order
from tilewright.kernels import rope as kernel
from tilewright.operators.checks import require_floats
from tilewright.operators.define import Case, Declaration, Gradients, Output, Sampler, TensorLike, like


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """`x * cos + rotate_half(x) * sin` for q [B, H, S, D] and for k [B, Hkv, S, D], each in its own memory order.

    cos, sin: [B or 1, S, D], or [B or 1, S, D / 2] where both halves of a head share them.
    """
    return Rope.call(q, k, cos, sin)


class Rope(Declaration, name="rope"):
    q: TensorLike
    k: TensorLike
    cos: TensorLike
    sin: TensorLike

    public, constants = "tilewright.nn.rope", ("cos", "sin")
    cases = (Case("rope", q_heads=(8, 4), k_heads=(8, 2), positions=(512, 37), half=(64, 32)),)

    def outputs(self) -> tuple[Output, Output]:
        q, k = self.q, self.k
        require_floats(q=q, k=k, cos=self.cos, sin=self.sin)
        if len(q.shape) != 4 or len(k.shape) != 4 or (q.shape[0], *q.shape[2:]) != (k.shape[0], *k.shape[2:]):
            raise ValueError(f"q must be [B, H, S, D] and k [B, Hkv, S, D], not {list(q.shape)} and {list(k.shape)}")
        batch, _, length, size = q.shape
        if size % 2:
            raise ValueError(f"a head's size must be even, not {size}")
        for name, x in (("cos", self.cos), ("sin", self.sin)):
            if x.shape[1:] not in [(length, size), (length, size // 2)] or x.shape[0] not in (1, batch):
                raise ValueError(f"{name} must be [{batch} or 1, {length}, {size} or {size // 2}], not {list(x.shape)}")
        angles = torch.promote_types(self.cos.dtype, self.sin.dtype)
        return like(q, torch.promote_types(q.dtype, angles)), like(k, torch.promote_types(k.dtype, angles))

    def plan(self, p: Planner, *outputs: Spec) -> None:
        kernel.launch(p, outputs, (self.q, self.k), self.cos, self.sin, transposed=False)

    def save(self, *results: Tensor) -> None:
        self.shapes, self.dtypes = (self.q.shape, self.k.shape), (self.q.dtype, self.k.dtype)
        self.by_token = bool(self.q.stride(1) < self.q.stride(2))
        self.q = self.k = None

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        grads = [self.cos.new_zeros(shape) if grad is None else grad for grad, shape in zip(grads, self.shapes)]
        grad_q, grad_k = RopeBackward.call(*grads, self.cos, self.sin, *self.dtypes, self.by_token)
        return {"q": grad_q, "k": grad_k}

    def reference(self) -> tuple[Tensor, ...]:
        cos, sin = [(x if x.shape[2] == self.q.shape[3] else x.tile(2))[:, None] for x in (self.cos, self.sin)]

        def rotated(x: Tensor) -> Tensor:
            low, high = x.tensor_split(2, -1)
            return x * cos + torch.cat([-high, low], -1) * sin

        return rotated(self.q), rotated(self.k)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        batch, length, half = draw.size("batch", 3), draw.size("positions"), draw.size("half", 64, least=1)
        q, k = [draw.heads(x, batch, draw.size(f"{x}_heads", 8), length, 2 * half, draw.magnitude(x)) for x in "qk"]
        angles = draw.pick("angles_batch", (1, batch)), length, half * draw.pick("halves", (2, 1), costly=True)
        return cls(q, k, *[draw.view(name, angles, draw.wide("angles")) for name in ("cos", "sin")])


class RopeBackward(Declaration, name="rope_backward"):
    grad_q: TensorLike
    grad_k: TensorLike
    cos: TensorLike
    sin: TensorLike
    q_dtype: torch.dtype
    k_dtype: torch.dtype
    by_token: bool

    def outputs(self) -> tuple[Output, Output]:
        """They are in q's memory order whatever the gradients' own, or autograd would copy them into that."""
        q, k, order = self.grad_q, self.grad_k, kernel.BY_TOKEN if self.by_token else (3, 2, 1, 0)
        Rope(q, k, self.cos, self.sin).outputs()
        return (
            Output(q.shape, self.q_dtype, strides_in_order(q.shape, order)),
            Output(k.shape, self.k_dtype, strides_in_order(k.shape, order)),
        )

    def plan(self, p: Planner, *outputs: Spec) -> None:
        kernel.launch(p, outputs, (self.grad_q, self.grad_k), self.cos, self.sin, transposed=True)
