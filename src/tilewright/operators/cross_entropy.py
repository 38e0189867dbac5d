"""`tilewright.nn.linear_cross_entropy`: a language model's last layer and its loss, without all the logits."""

from __future__ import annotations

from typing import Any, Literal

import torch
from torch import Tensor

from tilewright.core.dtypes import compute_dtype
from tilewright.operators.cross_entropy_chunks import losses_and_gradients
from tilewright.operators.cross_entropy_operators import scaled
from tilewright.operators.derivatives import refuse_second_derivative
from tilewright.operators.layer_calls import constant, needs_gradient, require_floats
from tilewright.operators.product_calls import autocast, described, in_places

_NO_GRADIENTS = (False, False, False)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    reduction: Literal["mean", "sum", "none"] = "mean",
    num_items: int | Tensor | None = None,
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias).float(), target)`, for x [..., H], weight [V, H] and int64 target [...].

    softcap: each logit z becomes `softcap * tanh(z / softcap)`.
    num_items: divides the sum of the losses, in the place of the number of targets that count.
    """
    _check_shapes(x, weight, target, bias)
    _check_options(label_smoothing, softcap, reduction, num_items)
    x, target, shape = x.unsqueeze(0).flatten(0, -2), target.flatten(), target.shape
    divisor = _divisor(x, target, ignore_index, reduction, num_items)
    cap, smoothing = constant("softcap", softcap), constant("label_smoothing", label_smoothing or None)
    if needs_gradient("linear_cross_entropy", x, weight, bias):
        loss = _Differentiable.apply(x, weight, bias, target, divisor, ignore_index, cap, smoothing)
    else:
        operands = _operands(x, weight, bias)
        losses = losses_and_gradients(*operands, target, None, ignore_index, cap, smoothing, _NO_GRADIENTS)[0]
        loss = _reduced(losses, divisor)
    return loss.view(shape) if divisor is None else loss


class _Differentiable(torch.autograd.Function):
    """The forward forms the gradients while it has the logits, and the backward only scales them.

    That cannot serve a loss for each token, nor float16, whose range needs the scale that comes with the backward.
    Those compute the logits again.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        target: Tensor,
        divisor: Tensor | None,
        ignored: int,
        cap: float | None,
        smoothing: float | None,
    ) -> Tensor:
        operands = _operands(x, weight, bias)
        ctx.wanted = x.requires_grad, weight.requires_grad, bias is not None and bias.requires_grad
        ctx.dtypes = [tensor.dtype for tensor in (x, weight, bias) if tensor is not None and tensor.requires_grad]
        if divisor is None or operands[0].dtype is torch.float16:
            ctx.options = ignored, cap, smoothing
            results = losses_and_gradients(*operands, target, None, ignored, cap, smoothing, _NO_GRADIENTS)
            ctx.save_for_backward(*operands, target, divisor)
        else:
            ctx.options, factors = None, divisor.reciprocal().expand(target.shape)
            results = losses_and_gradients(*operands, target, factors, ignored, cap, smoothing, ctx.wanted)
            ctx.save_for_backward(*results[1:])
        return _reduced(results[0], divisor)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("tilewright.nn.linear_cross_entropy")
        if ctx.options is None:
            found = [scaled(gradient, grad, dtype) for gradient, dtype in zip(ctx.saved_tensors, ctx.dtypes)]
        else:
            *operands, target, divisor = ctx.saved_tensors
            factors = grad if divisor is None else (grad / divisor).expand(target.shape)
            found = losses_and_gradients(*operands, target, factors, *ctx.options, ctx.wanted)[1:]
        return *in_places(found, ctx.wanted), None, None, None, None, None


def _divisor(x: Tensor, target: Tensor, ignored: int, reduction: str, num_items: int | Tensor | None) -> Tensor | None:
    """Of the losses' sum, if they are summed."""
    dtype = compute_dtype(x.dtype)
    if isinstance(num_items, Tensor):
        # Only a copy to the host has to be waited for.
        return num_items.reshape(()).to(x.device, dtype, non_blocking=not x.is_cpu)
    if num_items is not None or reduction == "sum":
        return x.new_full((), 1 if num_items is None else num_items, dtype=dtype)
    return None if reduction == "none" else (target != ignored).sum().to(dtype)


def _operands(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    x, weight, bias = autocast(x), autocast(weight), None if bias is None else autocast(bias)
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and other.dtype is not x.dtype:
            raise TypeError(f"{name} must have x's dtype, and they are {described(other)} and {described(x)}")
    return x, weight, bias


def _reduced(losses: Tensor, divisor: Tensor | None) -> Tensor:
    return losses if divisor is None else losses.sum() / divisor


def _check_shapes(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None) -> None:
    require_floats("bias", x=x, weight=weight, bias=bias)
    if weight.ndim != 2 or x.shape != (*target.shape, weight.shape[1]) or weight.shape[0] == 0:
        shapes = f"x {list(x.shape)}, weight {list(weight.shape)} and target {list(target.shape)}"
        raise ValueError(f"{shapes} must be [..., H], [V, H] and [...], with at least one class")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be [{weight.shape[0]}], not {list(bias.shape)}")
    if target.dtype is not torch.int64:
        raise TypeError(f"target must be int64, and is {described(target)}")


def _check_options(smoothing: float, cap: float | None, reduction: str, num_items: int | Tensor | None) -> None:
    if not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {smoothing}")
    if cap is not None and not cap > 0:
        raise ValueError(f"softcap must be positive or None, not {cap}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if num_items is not None and reduction == "none":
        raise ValueError("num_items divides a sum, so it does not go with reduction='none'")
    if isinstance(num_items, Tensor) and (num_items.numel() != 1 or num_items.requires_grad):
        raise ValueError(f"num_items must be one count that needs no gradient, and is {described(num_items)}")
