"""`tilewright.moe.route`, and the two operators behind it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Self

import torch
from torch import Tensor

from tilewright.core import Planner, Scalar, Spec
from tilewright.core.dtypes import FLOATS, compute_dtype, short_name
from tilewright.kernels.experts import group_router, router
from tilewright.operators.checks import as_matrix, require_floats, require_same_shape
from tilewright.operators.define import Case, Declaration, Gradients, Output, Sampler, TensorLike
from tilewright.operators.exporting import serve_version_1

_GROUPED_CASE: dict[str, Any] = {"tokens": (4096, 131), "group_size": (32, 5), "k": (8, 3)}


def route(
    logits: Tensor,
    k: int,
    *,
    scores: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = True,
    out_dtype: torch.dtype | None = None,
    selection_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int | None = None,
    group_score: Literal["top2", "max"] = "top2",
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """Choose each token's k best experts, and return their weights and int64 ids, both `[..., k]`.

    The best expert comes first, and a tie goes to the lower id. Arithmetic is in float32, or float64 for float64
    logits, and a token gets the same bits in any batch. A NaN logit counts as the largest; its token still gets k
    distinct ids. There is no second or forward-mode derivative.

    The defaults are the router of Mixtral, gpt-oss, and Qwen3-MoE with `norm_topk_prob`. DeepSeek-V3's is
    `scores="sigmoid", selection_bias=bias, groups=8, top_groups=4, scale=2.5`, and DeepSeek-V2's is
    `renormalize=False, groups=8, top_groups=3, group_score="max", scale=16.0`.

    With a bias or groups, renormalisation adds 1e-20 to the sum, as DeepSeek's does, so scores that all underflow give
    weights of 0. The backward then reads the ids, so do not overwrite them.

    Args:
        logits: `[..., E]`, with E up to 1024.
        k: The number of experts for each token.
        scores: A softmax over all E logits, or each logit's sigmoid.
        renormalize: Scale the k weights to sum to 1. For a softmax, that equals taking it after the top-k.
        out_dtype: That of the weights. None is the logits' dtype.
        selection_bias: `[E]`, added to the scores to choose and order the experts, but not to the weights. It gets no
            gradient, and may change before the backward.
        groups: The experts form this many equal runs.
        top_groups: A token chooses only within this many of its best groups, which must hold at least k experts.
        group_score: Rank a group by the sum of its best two biased scores, or by its best. Ties go to the lower group.
        scale: Multiplies the weights last.
    """
    if group_score not in ("top2", "max"):
        raise ValueError(f"group_score must be 'top2' or 'max', not {group_score!r}")
    if isinstance(selection_bias, Tensor) and selection_bias.requires_grad:
        selection_bias = selection_bias.detach()
    factor = None if isinstance(scale, (int, float)) and scale == 1 else scale
    options = k, scores, renormalize, out_dtype, selection_bias, groups, top_groups, group_score == "max", factor
    if isinstance(logits, Tensor) and logits.ndim not in (0, 2):
        weights, ids = Route.call(as_matrix(logits), *options)
        return weights.view(*logits.shape[:-1], k), ids.view(*logits.shape[:-1], k)
    return Route.call(logits, *options)


serve_version_1("route", route)


class Route(Declaration, name="route"):
    logits: TensorLike
    k: int
    scores: str
    renormalize: bool
    out_dtype: torch.dtype | None
    selection_bias: TensorLike | None = None
    groups: int = 1
    top_groups: int | None = None
    groups_by_max: bool = False
    scale: float | None = None

    public, constants = "tilewright.moe.route", ("selection_bias",)
    cases: ClassVar[tuple[Case, ...]] = (
        Case("route", tokens=(4096, 131), experts=(32, 11), k=(4, 3)),
        Case("route, biased", scores="sigmoid", has_bias=True, groups=8, scale=2.5, **_GROUPED_CASE),
        Case("route, by max", unnormalized=True, groups=3, groups_by_max=True, **_GROUPED_CASE),
    )

    def outputs(self) -> tuple[Output, Output]:
        require_floats(logits=self.logits, selection_bias=self.selection_bias)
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
        if self.selection_bias is not None and self.selection_bias.shape != (experts,):
            raise ValueError(f"selection_bias must be [{experts}], not {list(self.selection_bias.shape)}")
        if self.groups != 1 or self.top_groups not in (None, 1):
            self._check_groups(experts)
        return Output((tokens, self.k), dtype), Output((tokens, self.k), torch.int64)

    def _check_groups(self, experts: int) -> None:
        groups, kept = self.groups, self.top_groups
        if groups < 1 or experts % groups:
            raise ValueError(f"groups must divide the number of experts, {experts}, and is {groups}")
        if kept is None or not 1 <= kept <= groups:
            raise ValueError(f"top_groups must be from 1 to the number of groups, {groups}, not {kept}")
        size = experts // groups
        if size < 2 and not self.groups_by_max:
            raise ValueError(f"group_score='top2' needs at least two experts in a group, not {size}")
        if self.k > kept * size:
            raise ValueError(f"k is {self.k}, but the best {kept} of {groups} groups hold only {kept * size} experts")

    def _chooses_by_scores(self) -> bool:
        """Otherwise the logits decide, since scores rise with them."""
        return self.selection_bias is not None or self.groups > 1

    def plan(self, p: Planner, weights: Spec, ids: Spec) -> None:
        if not self.k:
            return
        tensors, scale, form = (self.logits, weights, ids), _scale(self), _form(self)
        if not self._chooses_by_scores():
            return router.launch(p, router.tilewright_route, tensors, self.k, scale, **form)
        number = 1 if self.top_groups == self.groups else self.groups
        groups = group_router.Groups(number, self.logits.shape[1] // number, self.top_groups or 1)
        group_router.launch(p, tensors, self.selection_bias, groups, self.groups_by_max and number > 1, scale, **form)

    def differentiable_results(self) -> int:
        return 1

    def save(self, weights: Tensor, ids: Tensor) -> Sequence[Tensor]:
        saved, self.selection_bias = (ids,) if self._chooses_by_scores() else (), None
        return saved

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        ids = saved[0] if saved else None
        return {"logits": RouteBackward.call(grads[0], self.logits, self.scores, self.renormalize, ids, self.scale)}

    def reference(self) -> tuple[Tensor, Tensor]:
        wide = self.logits.to(compute_dtype(self.logits.dtype))
        scores = wide.softmax(-1) if self.scores == "softmax" else wide.sigmoid()
        ids = _best(self._reference_choice(scores) if self._chooses_by_scores() else wide, self.k)
        weights = scores.gather(-1, ids)
        if self.renormalize:
            weights = weights / (weights.sum(-1, keepdim=True) + group_router.SUM_EPS * self._chooses_by_scores())
        weights = weights if self.scale is None else weights * self.scale
        return weights.to(self.out_dtype or self.logits.dtype), ids

    def _reference_choice(self, scores: Tensor) -> Tensor:
        choice = scores if self.selection_bias is None else scores + self.selection_bias.to(scores.dtype)
        if self.groups == 1:
            return choice
        members = choice.unflatten(-1, (self.groups, -1))
        merit = members.topk(1 if self.groups_by_max else 2).values.sum(-1)
        kept = torch.zeros_like(merit, dtype=torch.bool).scatter(-1, _best(merit, self.top_groups or 1), True)
        return members.where(kept[..., None], -torch.inf).flatten(-2)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        groups = draw.pick("groups", (1, 3, 8), costly=True, usually=0.4)
        size = draw.size("experts", least=1) if groups == 1 else draw.size("group_size", 40, least=2)
        kept = min(draw.size("top_groups", 8, least=1), groups)
        logits, k = draw.view("logits", (draw.size("tokens"), groups * size)), min(draw.size("k", 8), kept * size)
        form = draw.pick("scores", ("softmax", "sigmoid"), costly=True), not draw.flag("unnormalized"), None
        bias, scale = draw.maybe("bias", groups * size, dtype=draw.wide("bias")), draw.pick("scale", (None, 2.5))
        return cls(logits, k, *form, bias, groups, kept, draw.flag("groups_by_max"), scale)


class RouteBackward(Declaration, name="route_backward"):
    grad: TensorLike
    logits: TensorLike
    scores: str
    renormalize: bool
    ids: TensorLike | None = None  # given if a bias or groups took part in the choice
    scale: float | None = None

    def outputs(self) -> Output:
        weights, _ = Route(self.logits, self.grad.shape[-1], self.scores, self.renormalize, self.grad.dtype).outputs()
        if tuple(self.grad.shape) != weights.shape:
            raise ValueError(f"the gradient is {list(self.grad.shape)}, and the logits were {list(self.logits.shape)}")
        require_same_shape(grad=self.grad, ids=self.ids)
        return Output(self.logits.shape, self.logits.dtype)

    def plan(self, p: Planner, out: Spec) -> None:
        logits, grad, scale, form = self.logits, self.grad, _scale(self), _form(self)
        if self.ids and self.ids.numel:
            group_router.launch_backward(p, (logits, self.ids, grad, out), scale, **form)
        elif out.numel:
            router.launch(p, router.tilewright_route_backward, (logits, grad, out), grad.shape[1], scale, **form)


def _form(call: Route | RouteBackward) -> dict[str, bool]:
    return {"SIGMOID": call.scores == "sigmoid", "RENORMALIZE": call.renormalize}


def _scale(call: Route | RouteBackward) -> Scalar | None:
    return None if call.scale is None else Scalar(call.scale, compute_dtype(call.logits.dtype))


def _best(values: Tensor, count: int) -> Tensor:
    return values.sort(dim=-1, descending=True, stable=True).indices[..., :count].contiguous()
