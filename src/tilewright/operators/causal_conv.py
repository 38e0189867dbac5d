"""`tilewright.nn.causal_conv1d`, and its step for decoding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.compat import is_any_autocast_enabled
from tilewright.core import Planner, Spec
from tilewright.core.dtypes import INDEX_DTYPES, compute_dtype
from tilewright.kernels import causal_conv as kernels
from tilewright.operators.checks import (
    autocast,
    described,
    in_places,
    require_floats,
    require_one_compute_dtype,
    require_same_shape,
)
from tilewright.operators.define import Case, Declaration, Gradients, Output, Sampler, TensorLike, Written, like
from tilewright.operators.documents import document_ids, require_cu_seqlens, sample_cu_seqlens

_MAX_KEPT = 32  # the update holds a channel's whole state in registers
_QWEN: dict[str, Any] = {"channels": (6144, 136), "activation": "silu"}


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Literal["silu"] | None = None,
    initial_state: Tensor | None = None,
    cu_seqlens: Tensor | None = None,
    seq_idx: Tensor | None = None,
) -> Tensor:
    """Convolve each channel of x with its own short causal filter. The result has x's dtype and memory order.

    Args:
        x: `[B, C, T]`. A transposed view of `[B, T, C]` is read in place. A layout that keeps a channel's tokens
            together costs a copy each way.
        weight: `[C, taps]`, with at most 8 taps. The last is the current token's.
        bias: `[C]`.
        activation: Applied to the result.
        initial_state: `[B, C, at least taps - 1]`, the inputs before x. It has a gradient. None is zero.
        cu_seqlens: `[documents + 1]`, where B is 1. No token sees an earlier document. Its values are not checked.
        seq_idx: `[B, T]`, the same in the form that transformers' collator gives. A document starts where it changes.
    """
    if is_any_autocast_enabled():
        x = autocast(x)
    return CausalConv.call(x, weight, bias, activation, initial_state, cu_seqlens, seq_idx)


def causal_conv1d_update(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """`causal_conv1d` of a few tokens after `state`, which then shifts in place to end with them. No gradient."""
    return CausalConvUpdate.call(x, state, weight, bias, activation)


class _Arguments(Declaration):
    x: TensorLike
    weight: TensorLike
    bias: TensorLike | None
    activation: str | None
    initial_state: TensorLike | None
    cu_seqlens: TensorLike | None
    seq_idx: TensorLike | None

    def problem(self) -> kernels.ConvProblem:
        """Raises if the arguments do not go together."""
        x, weight, bias, state, ids = self.x, self.weight, self.bias, self.initial_state, self.seq_idx
        require_floats(x=x, weight=weight, bias=bias, initial_state=state)
        require_one_compute_dtype(x=x, weight=weight, bias=bias, initial_state=state)
        if len(x.shape) != 3 or len(weight.shape) != 2 or weight.shape[0] != x.shape[1]:
            given = f"{list(x.shape)} and {list(weight.shape)}"
            raise ValueError(f"x must be [batch, channels, length] and weight [channels, taps], not {given}")
        (batch, channels, length), taps = x.shape, weight.shape[1]
        if not 1 <= taps <= kernels.MAX_TAPS:
            raise ValueError(f"weight must have from 1 to {kernels.MAX_TAPS} taps, not {taps}")
        if bias is not None and tuple(bias.shape) != (channels,):
            raise ValueError(f"bias must be [{channels}], one for each channel, not {list(bias.shape)}")
        if self.activation not in (None, "silu"):
            raise ValueError(f"activation must be None or 'silu', not {self.activation!r}")
        if state is not None and (len(state.shape) != 3 or state.shape[:2] != x.shape[:2] or state.shape[2] < taps - 1):
            raise ValueError(f"the state must be [{batch}, {channels}, at least {taps - 1}], not {list(state.shape)}")
        if ids is not None and self.cu_seqlens is not None:
            raise ValueError("give cu_seqlens or seq_idx, not both")
        if ids is not None and (ids.dtype not in INDEX_DTYPES or tuple(ids.shape) != (batch, length)):
            raise ValueError(f"seq_idx must be int32 or int64 [{batch}, {length}], not {described(ids)}")
        require_cu_seqlens(self.cu_seqlens, batch)
        return kernels.ConvProblem(x, weight, bias, self.activation == "silu", state, self.cu_seqlens, ids)


class CausalConv(_Arguments, name="causal_conv1d", accumulates=True):
    public = "tilewright.nn.causal_conv1d"
    cases = (
        Case("causal conv", **_QWEN, length=(4096, 131)),
        Case("causal conv, packed", **_QWEN, length=(8192, 131), packing="cu_seqlens", has_bias=True),
    )

    def outputs(self) -> Output:
        self.problem()
        return like(self.x)

    def plan(self, p: Planner, out: Spec) -> None:
        kernels.forward(p, self.problem(), out)

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        wanted = True, needs.initial_state, needs.weight or needs.bias
        results = CausalConvBackward.call(*self.call.arguments_of(self), grads[0], *wanted[1:])
        grad_x, grad_before, sums = in_places(results, wanted)
        found = {"x": grad_x, "weight": sums}
        if sums is not None and self.bias is not None:
            found |= {"weight": sums[:, :-1], "bias": sums[:, -1]}
        if grad_before is not None and self.initial_state is not None:
            found["initial_state"] = F.pad(grad_before, (self.initial_state.shape[2] - grad_before.shape[2], 0))
        return found

    def reference(self) -> Tensor:
        x, weight, state, wide = self.x, self.weight, self.initial_state, compute_dtype(self.x.dtype)
        length, lag = x.shape[2], weight.shape[1] - 1
        before = x.new_zeros(*x.shape[:2], lag) if state is None else state[:, :, state.shape[2] - lag :]
        padded = torch.cat([before.to(wide), x.to(wide)], 2)
        ids = self.seq_idx if self.cu_seqlens is None else document_ids(self.cu_seqlens, length)
        # Numbered again, since an id may come back in a later document.
        ids = None if ids is None else F.pad(ids.diff(dim=1, prepend=ids[:, :1]).ne(0).cumsum(1), (lag, 0))[:, None]
        total = 0 if self.bias is None else self.bias.to(wide)[:, None]
        for tap, factor in enumerate(weight.to(wide).unbind(1)):
            seen = padded[:, :, tap : tap + length]
            seen = seen if ids is None else seen.where(ids[:, :, tap : tap + length] == ids[:, :, lag:], 0)
            total = total + seen * factor[:, None]
        result = torch.as_tensor(total).to(torch.promote_types(x.dtype, weight.dtype))
        return (F.silu(result) if self.activation else result).to(x.dtype)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        packing = draw.pick("packing", (None, "cu_seqlens", "seq_idx"), costly=True)
        batch, length = 1 if packing == "cu_seqlens" else draw.size("batch", 3), draw.size("length", 255)
        x, weight, bias, activation = _sample(draw, batch, length)
        state = draw.maybe("initial_state", *x.shape[:2], weight.shape[1] - draw.pick("unused", (1, 0), costly=True))
        cu_seqlens = sample_cu_seqlens(draw, length) if packing == "cu_seqlens" else None
        seq_idx = draw.indices("seq_idx", (batch, length), 0, 2) if packing == "seq_idx" else None
        return cls(x, weight, bias, activation, state, cu_seqlens, seq_idx)


def _sample(draw: Sampler, batch: int, length: int) -> tuple[Tensor, Tensor, Tensor | None, str | None]:
    channels, taps = draw.side("channels"), draw.pick("taps", (4, 3, 1, 2, 8), costly=True, usually=0.5)
    x = draw.view("x", (batch, length, channels), spread=draw.magnitude("x")).mT
    weight = draw.weights("weight", channels, taps, dtype=draw.wide("weight"))
    return x, weight, draw.maybe("bias", channels), draw.pick("activation", ("silu", None), costly=True)


class CausalConvBackward(_Arguments, name="causal_conv1d_backward"):
    """Returns x's gradient, and if asked those of the state's last tokens, and of the weight and bias side by side."""

    grad: TensorLike
    needs_state: bool
    needs_weights: bool

    def outputs(self) -> list[Output]:
        self.problem()
        require_same_shape(x=self.x, grad=self.grad)
        x, (channels, taps), dtype = self.x, self.weight.shape, self.weight.dtype
        state = x if self.initial_state is None else self.initial_state
        before = [Output((*x.shape[:2], taps - 1), state.dtype)] * self.needs_state
        if self.bias is not None:
            taps, dtype = taps + 1, torch.promote_types(dtype, self.bias.dtype)
        return [like(x), *before, *[Output((channels, taps), dtype)] * self.needs_weights]

    def plan(self, p: Planner, grad_x: Spec, *others: Spec) -> None:
        grad_before, sums = others[0] if self.needs_state else None, others[-1] if self.needs_weights else None
        kernels.backward(p, self.problem(), self.grad, grad_x, grad_before, sums)


class CausalConvUpdate(Declaration, name="causal_conv1d_update", accumulates=True):
    x: TensorLike
    state: Written
    weight: TensorLike
    bias: TensorLike | None
    activation: str | None

    cases = (Case("causal conv, decode", trains=False, **_QWEN, length=1),)

    def _without_update(self) -> CausalConv:
        return CausalConv(self.x, self.weight, self.bias, self.activation, self.state, None, None)

    def outputs(self) -> Output:
        out = self._without_update().outputs()
        if self.state.shape[2] > _MAX_KEPT:
            raise ValueError(f"the state may keep at most {_MAX_KEPT} tokens, not {self.state.shape[2]}")
        return out

    def plan(self, p: Planner, out: Spec) -> None:
        kernels.update(p, self._without_update().problem(), self.state, out)

    def reference(self) -> Tensor:
        out = self._without_update().reference()
        self.state.copy_(torch.cat([self.state, self.x.to(self.state.dtype)], 2)[:, :, self.x.shape[2] :])
        return out

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        x, weight, bias, activation = _sample(draw, draw.size("batch", 3), draw.size("length", 7))
        kept = weight.shape[1] - draw.pick("unused", (0, 1), costly=True)
        return cls(x, draw.output("state", (*x.shape[:2], kept), x.dtype), weight, bias, activation)
