"""`tilewright.nn.linear_cross_entropy`: a language model's last layer and its loss, without all the logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Self

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import compute_dtype
from tilewright.kernels.pointwise import tiling as pointwise
from tilewright.operators.checks import any_requires_grad, autocast_dtype, described, in_places
from tilewright.operators.cross_entropy_chunks import Chunks, plain_losses
from tilewright.operators.define import Case, Declaration, Gradients, Output, Sampler, SymInt, TensorLike, like
from tilewright.operators.head_inputs import check_tensors, checked_cap, rows_of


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
    logit_scale: float | None = None,
    skip_ignored: bool = False,
) -> Tensor:
    """Compute `cross_entropy(linear(x, weight, bias).float(), target)` while holding about 1 GiB of logits at most.

    The forward pass turns each chunk of logits into its share of the gradients, so a step takes the same three matrix
    products as eager code. Evaluate under `torch.no_grad()`, or the gradients are computed for nothing.

    Args:
        x: `[..., H]`.
        weight: `[V, H]`.
        target: int64 `[...]`, which is not shifted. A value outside `[0, V)` that is not ignored fails a device-side
            assertion, as in PyTorch.
        bias: `[V]`.
        ignore_index: Such a target adds nothing. If all are ignored, the mean is NaN and the gradients are zero.
        label_smoothing: As in PyTorch.
        softcap: Each logit z becomes `softcap * tanh(z / softcap)`.
        reduction: `"none"` gives a loss in the target's shape.
        num_items: Divides the sum in place of the number of targets, as Trainer's `num_items_in_batch` does.
        logit_scale: Multiplies the logits, before any `softcap`.
        skip_ignored: Compute no logits for ignored targets. The host then waits for the device to count them. It has
            no effect in a graph.

    Example:
        ```python
        x, head = torch.randn(2, 5, 32, device=device), torch.randn(100, 32, device=device, requires_grad=True)
        tw.nn.linear_cross_entropy(x, head, torch.randint(100, (2, 5), device=device)).backward()
        ```

    Time and memory:
        - With `reduction="none"` or float16, the backward computes the logits again, which is a fourth product. It
          then knows a `GradScaler`'s scale, so float16 underflows and overflows only where eager code does.
        - A frozen weight gets no gradient buffer, and its chunks are half as large.
        - Past eight chunks, a 16-bit weight's gradient is summed in an extra float32 buffer.
    """
    check_tensors(x, weight, target, bias)
    _check_options(label_smoothing, reduction, num_items)
    cap = checked_cap(softcap, logit_scale, ignore_index)
    rows = rows_of(x, target, ignore_index, skip_ignored)
    divisor = _divisor(rows.x, rows.target, ignore_index, reduction, num_items)
    options = ignore_index, cap, label_smoothing or None, logit_scale, autocast_dtype(x)
    (loss,) = LinearLoss.call(rows.x, weight, bias, rows.target, divisor, *options, [])
    return rows.scattered(loss) if divisor is None else loss


class LinearLoss(Declaration, name="linear_loss"):
    """The forward forms the gradients while it has the logits, and the backward only scales them.

    That cannot serve a loss for each token, nor float16, whose range needs the scale that comes with the backward.
    Those compute the logits again.
    """

    x: TensorLike
    weight: TensorLike
    bias: TensorLike | None
    target: TensorLike
    divisor: TensorLike | None  # of the losses' sum. None gives a loss for each token
    ignored: SymInt
    softcap: float | None
    label_smoothing: float | None
    logit_scale: float | None
    dtype: torch.dtype  # of the products, which autocast may narrow
    keep: list[int]  # 1 to return x's, weight's and bias's gradient too. torch.jit.trace cannot record a list of bools

    public, constants = "tilewright.nn.linear_cross_entropy", ("divisor",)
    cases = (
        Case("linear loss", tokens=(8, 37), width=(64, 72), classes=(2**17, 1031)),
        Case("linear loss, scaled", tokens=(8, 37), width=(64, 72), classes=(1024, 131), logit_scale=0.0625),
    )

    def outputs(self) -> list[Output]:
        loss = Output(self.target.shape if self.divisor is None else (), compute_dtype(self.dtype))
        return [loss, *[Output(x.shape, self.dtype) for x, kept in zip(self._operands(), self.keep) if kept]]

    def run(self) -> list[Tensor]:
        divisor = self.divisor
        factors = divisor.reciprocal().expand(self.target.shape) if divisor is not None and self.keep else None
        losses, *gradients = self._chunks(factors, list(map(bool, self.keep or [0] * 3)))
        return [losses if divisor is None else losses.sum() / divisor, *gradients]

    def keeps(self) -> list[int]:
        recomputes = self.divisor is None or self.dtype is torch.float16
        return [] if recomputes else [int(any_requires_grad(x)) for x in self._operands()]

    def save(self, loss: Tensor, *gradients: Tensor) -> Sequence[Tensor]:
        if gradients:
            self.dtypes = [x.dtype for x in self._operands() if any_requires_grad(x)]
            self.x = self.weight = self.bias = self.target = self.divisor = None
        return gradients

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        grad, wanted = grads[0], [needs.x, needs.weight, needs.bias]
        if saved:
            found = [Scaled.call(gradient, grad, dtype) for gradient, dtype in zip(saved, self.dtypes)]
        else:
            factors = grad if self.divisor is None else (grad / self.divisor).expand(self.target.shape)
            found = self._chunks(factors, wanted)[1:]
        return dict(zip(("x", "weight", "bias"), in_places(found, wanted)))

    def _operands(self) -> tuple[Any, ...]:
        return self.x, self.weight, self.bias

    def _options(self) -> tuple[int, float | None, float | None]:
        return self.ignored, self.softcap, self.label_smoothing

    def _narrowed(self) -> list[Any]:
        return [None if x is None else x.to(self.dtype) for x in self._operands()]

    def _chunks(self, factors: Tensor | None, wanted: list[bool]) -> list[Tensor]:
        return Chunks.call(*self._narrowed(), self.target, factors, *self._options(), wanted, self.logit_scale)

    def reference(self) -> list[Tensor]:
        logits = F.linear(*self._narrowed())
        logits = logits if self.logit_scale is None else logits * self.logit_scale
        losses = plain_losses(logits, self.target, *self._options())
        return [losses if self.divisor is None else losses.sum() / self.divisor]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        tokens, classes, width = draw.size("tokens"), draw.size("classes", least=1), draw.side("width")
        x, weight = draw.view("x", (tokens, width), spread=draw.magnitude("x")), draw.weights("weight", classes, width)
        bias, target = draw.maybe("bias", classes), draw.indices("target", (tokens,), 0, classes, narrow=False)
        if bias is not None and draw.pick("bans_classes", (False, True), usually=0.6):
            bias = bias.masked_fill(bias > 1, torch.finfo(bias.dtype).min / 2**12)
        ignored = draw.pick("ignored", (-100, 0))
        divisor = _divisor(x, target, ignored, draw.pick("reduction", ("mean", "sum", "none")), None)
        cap = draw.pick("cap", (2.0, 30.0)) if draw.flag("capped") else None
        smoothing = draw.pick("smoothing", (0.1, 0.5)) if draw.flag("smoothed") else None
        logit_scale = draw.pick("logit_scale", (None, 0.0625, 1.7), costly=True, usually=0.5)
        return cls(x, weight, bias, target, divisor, ignored, cap, smoothing, logit_scale, x.dtype, [])


@triton.jit
def scale(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    return x * factor


class Scaled(Declaration, name="scaled"):
    """PyTorch's product would round the factor to x's dtype."""

    x: TensorLike
    factor: TensorLike
    dtype: torch.dtype

    def outputs(self) -> Output:
        if self.factor.shape:
            raise ValueError(f"the factor must be a 0-d tensor, not {list(self.factor.shape)}")
        return like(self.x, self.dtype)

    def plan(self, p: Planner, out: Spec) -> None:
        pointwise.launch(p, scale, [out], [self.x, self.factor], (compute_dtype(self.x.dtype),) * 3)

    def reference(self) -> Tensor:
        return (self.x.to(self.factor.dtype) * self.factor).to(self.dtype)


def _divisor(x: Tensor, target: Tensor, ignored: int, reduction: str, num_items: int | Tensor | None) -> Tensor | None:
    """Of the losses' sum, if they are summed."""
    dtype = compute_dtype(x.dtype)
    if isinstance(num_items, Tensor):
        # Only a copy to the host has to be waited for.
        return num_items.reshape(()).to(x.device, dtype, non_blocking=not x.is_cpu)
    if num_items is not None or reduction == "sum":
        return x.new_full((), 1 if num_items is None else num_items, dtype=dtype)
    return None if reduction == "none" else (target != ignored).sum().to(dtype)


def _check_options(smoothing: float, reduction: str, num_items: int | Tensor | None) -> None:
    if smoothing is None or isinstance(smoothing, str) or not 0 <= smoothing <= 1:
        raise ValueError(f"label_smoothing must be from 0 to 1, not {smoothing!r}")
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    if num_items is not None and reduction == "none":
        raise ValueError("num_items divides a sum, so it does not go with reduction='none'")
    if isinstance(num_items, Tensor) and (num_items.numel() != 1 or num_items.requires_grad):
        raise ValueError(f"num_items must be one count that needs no gradient, and is {described(num_items)}")
