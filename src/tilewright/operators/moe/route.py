"""`tilewright.moe.route`, and the two operators behind it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import FLOATS, compute_dtype, short_name
from tilewright.kernels.experts import router
from tilewright.operators.checks import require_floats
from tilewright.operators.define import Case, Declaration, Gradients, Output, Sampler, TensorLike
from tilewright.operators.exporting import serve_version_1


def route(
    logits: Tensor,
    k: int,
    *,
    scores: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = True,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The weights and int64 ids [..., k] of each token's best experts, from logits [..., E].

    The best comes first, and a tie goes to the lower id.

    scores: a softmax over all E logits, or each logit's sigmoid.
    renormalize: scale the k weights to sum to 1. For a softmax, that equals taking it after the top-k.
    out_dtype: of the weights. None is the logits' dtype.
    """
    if isinstance(logits, Tensor) and logits.ndim not in (0, 2):
        weights, ids = Route.call(logits.unsqueeze(0).flatten(0, -2), k, scores, renormalize, out_dtype)
        return weights.view(*logits.shape[:-1], k), ids.view(*logits.shape[:-1], k)
    return Route.call(logits, k, scores, renormalize, out_dtype)


serve_version_1("route", route)


class Route(Declaration, name="route"):
    logits: TensorLike
    k: int
    scores: str
    renormalize: bool
    out_dtype: torch.dtype | None

    public = "tilewright.moe.route"
    cases = (Case("route", tokens=(4096, 131), experts=(32, 11), k=(4, 3)),)

    def outputs(self) -> tuple[Output, Output]:
        require_floats(logits=self.logits)
        if (dtype := self.out_dtype or self.logits.dtype) not in FLOATS:
            raise TypeError(f"out_dtype must be a float of 16 to 64 bits, not {short_name(dtype)}")
        if self.scores not in ("softmax", "sigmoid"):
            raise ValueError(f"scores must be 'softmax' or 'sigmoid', not {self.scores!r}")
        if len(self.logits.shape) != 2:
            raise ValueError(f"logits must be [..., experts], not a {len(self.logits.shape)}-d tensor")
        tokens, experts = self.logits.shape
        if experts > router.MOST_EXPERTS:
            raise ValueError(f"route takes up to {router.MOST_EXPERTS} experts, and the logits have {experts}")
        if not 0 <= self.k <= experts:
            raise ValueError(f"k must be from 0 to the number of experts, {experts}, not {self.k}")
        return Output((tokens, self.k), dtype), Output((tokens, self.k), torch.int64)

    def plan(self, p: Planner, weights: Spec, ids: Spec) -> None:
        if self.k:
            router.launch(p, router.route, self.logits, self.k, self.scores, self.renormalize, weights, ids)

    def differentiable_results(self) -> int:
        return 1

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        return {"logits": RouteBackward.call(grads[0], self.logits, self.scores, self.renormalize)}

    def reference(self) -> tuple[Tensor, Tensor]:
        wide = self.logits.to(compute_dtype(self.logits.dtype))
        ids = wide.sort(dim=-1, descending=True, stable=True).indices[..., : self.k].contiguous()
        weights = (wide.softmax(-1) if self.scores == "softmax" else wide.sigmoid()).gather(-1, ids)
        weights = weights / weights.sum(-1, keepdim=True) if self.renormalize else weights
        return weights.to(self.out_dtype or self.logits.dtype), ids

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        logits = draw.view("logits", (draw.size("tokens"), experts := draw.size("experts", least=1)))
        scores = draw.pick("scores", ("softmax", "sigmoid"), costly=True)
        return cls(logits, min(draw.size("k", 8), experts), scores, not draw.flag("unnormalized"), None)


class RouteBackward(Declaration, name="route_backward"):
    grad: TensorLike
    logits: TensorLike
    scores: str
    renormalize: bool

    def outputs(self) -> Output:
        weights, _ = Route(self.logits, self.grad.shape[-1], self.scores, self.renormalize, self.grad.dtype).outputs()
        if tuple(self.grad.shape) != weights.shape:
            raise ValueError(f"the gradient is {list(self.grad.shape)}, and the logits were {list(self.logits.shape)}")
        return Output(self.logits.shape, self.logits.dtype)

    def plan(self, p: Planner, out: Spec) -> None:
        if out.numel:
            k = self.grad.shape[1]
            router.launch(p, router.route_backward, self.logits, k, self.scores, self.renormalize, self.grad, out)
