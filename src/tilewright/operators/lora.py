"""`tilewright.nn.lora_linear`, and the same for several layers that have one input.

The adapters write their updates first, and each base product then adds itself to those. The backward does likewise.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.compat import below_view_tracking, is_any_autocast_enabled, native_apply
from tilewright.kernels.lora import hidden_width
from tilewright.operators import derivatives, saving
from tilewright.operators.checks import as_matrix, autocast, autocast_dtype, described, require_tensors
from tilewright.operators.define import Case, Declaration, Gradients, Output, Sampler, ScalarLike, TensorLike
from tilewright.operators.dropout_masks import draw_masks
from tilewright.operators.linear_weights import Weight, dense, saved_weights, set_packed_aside
from tilewright.operators.lora_operators import Adapters, LoraGradients, LoraUpdates, check_adapter, sample_adapters
from tilewright.operators.packed_linear import packed_project
from tilewright.operators.packed_weight import PackedWeight
from tilewright.operators.tape import recording

_SIZES: dict[str, Any] = {"tokens": (4096, 67), "in": (2048, 136), "out_0": (6144, 72), "unit": 8}
_MOST_PACKED_ROWS = 512  # up to here, decoding in the product beats unpacking first, as timed on an H100
_NO_TENSORS = dict.fromkeys(("x", "a", "b", "kept"))


def lora_linear(
    x: Tensor,
    weight: Tensor,
    lora_a: Tensor,
    lora_b: Tensor,
    bias: Tensor | None = None,
    *,
    scale: float = 1.0,
    dropout_p: float = 0.0,
) -> Tensor:
    """Compute `linear(x, weight, bias) + scale * linear(linear(dropout(x), lora_a), lora_b)`, in x's dtype.

    The backward keeps x, and one float32 for each token and unit of rank. No tensor may be float64.

    The two factors may be float32 beside a 16-bit x, as PEFT makes them. Their products and gradients then have
    float32's precision, and x is not copied. Under autocast they are rounded to its dtype, as a linear layer's are.

    Args:
        lora_a: `[rank, in]`.
        lora_b: `[out, rank]`.
        dropout_p: Less than 1; pass 0 to evaluate. The mask, and the generator's state afterwards, are those of
            `F.dropout(x.to(lora_a.dtype), dropout_p)`.

    Dropout:
        On an NVIDIA GPU and outside any graph, the kernels recompute the mask and store none, if x is contiguous and
        its width is a multiple of 8. The first such call waits for the device, to compare one mask with PyTorch's. In
        any other case PyTorch draws the mask, and the backward keeps a byte for each element.
    """
    require_tensors(x=x, weight=weight, lora_a=lora_a, lora_b=lora_b, bias=x if bias is None else bias)
    narrow, weight, bias = autocast(x), autocast(weight), autocast(bias)
    _check(narrow, weight, bias, lora_a, lora_b, scale, dropout_p)
    state, (kept,) = draw_masks(x, lora_a.dtype, [dropout_p])
    rows, kept = [t if t is None else as_matrix(t) for t in (narrow, kept)]
    options = scale, dropout_p, *state, autocast_dtype(lora_a), False
    result = LoraLinear.call(rows, weight, bias, lora_a, lora_b, kept, *options)[0]
    return result.view(*x.shape[:-1], weight.size(0))


def _check(x: Tensor, weight: Tensor, bias: Tensor | None, a: Tensor, b: Tensor, scale: Any, rate: Any) -> None:
    """All of it comes before a random number is drawn."""
    if not x.ndim or weight.ndim != 2 or weight.size(1) != x.size(-1):
        raise ValueError(f"x and weight must be [..., in] and [out, in], not {list(x.shape)} and {list(weight.shape)}")
    if not x.size(-1):
        raise ValueError(f"x must have at least one feature, and it is {list(x.shape)}")
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"bias must be [{weight.size(0)}], not {list(bias.shape)}")
    check_adapter(x, a, b, weight.size(0))
    for name, tensor, other, model in [("weight", weight, "x", x), ("bias", bias, "x", x), ("lora_b", b, "lora_a", a)]:
        if tensor is not None and tensor.dtype is not model.dtype:
            raise TypeError(
                f"{name} must have {other}'s dtype, and they are {described(tensor)} and {described(model)}"
            )
    if not isinstance(scale, int | float) or not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be a finite number, not {scale!r}")
    if not isinstance(rate, int | float) or not 0 <= rate < 1:
        raise ValueError(f"dropout_p must be at least 0 and less than 1, not {rate!r}")


class LoraLinear(Declaration, name="lora_linear"):
    x: TensorLike  # [rows, in]
    weight: TensorLike
    bias: TensorLike | None
    a: TensorLike
    b: TensorLike
    kept: TensorLike | None
    scale: float
    rate: float
    seed: ScalarLike
    offset: ScalarLike
    resident_blocks: int
    vector: int
    dtype: torch.dtype
    keep: bool  # also return `hidden`

    public = "tilewright.nn.lora_linear"
    cases = (
        Case("lora", **_SIZES, adapters_dtype=torch.float32, masks="computed"),
        Case("lora, a high rank", **_SIZES, rank=80, masks="given", has_bias=True),
    )

    def _adapters(self) -> Adapters:
        state = self.seed, self.offset, self.resident_blocks, self.vector
        return Adapters(self.x, [self.a], [self.b], [0], [self.scale], [self.rate], [self.kept], *state, self.dtype)

    def outputs(self) -> list[Output]:
        rows = self.x.shape[0]
        hidden = Output((rows, hidden_width([self.a.shape[0]])), torch.float32)
        return [Output((rows, self.weight.shape[0]), self.x.dtype), hidden][: 1 + self.keep]

    def run(self) -> list[Tensor]:
        update, hidden = LoraUpdates.call(*vars(self._adapters()).values(), [self.bias], None)
        return [update.addmm_(self.x, self.weight.mT), hidden][: 1 + self.keep]

    def save(self, result: Tensor, hidden: Tensor) -> Sequence[Tensor]:
        return (hidden,)

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        wanted = needs.x, needs.weight, needs.bias
        found = _backward(self._adapters(), [self.weight], grads[:1], saved[0], wanted)
        return dict(zip(("x", "weight", "bias", "a", "b"), found))

    def reference(self) -> list[Tensor]:
        update, _ = self._adapters().plain_updates(self.x, [self.a], [self.b])
        return [(F.linear(self.x, self.weight, self.bias) + update).to(self.x.dtype)]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        x, (a,), (b,), _, (scale,), (rate,), (kept,), *rest = sample_adapters(draw, [0])
        weight, bias = draw.weights("weight", b.size(0), x.size(1)), draw.maybe("bias", b.size(0))
        return cls(x, weight, bias, a, b, kept, scale, rate, *rest, False)  # type: ignore[call-arg]


def _backward(
    adapters: Adapters,
    weights: Sequence[Weight],
    grads: Sequence[Tensor],
    hidden: Tensor,
    wanted: Sequence[bool],
) -> list[Tensor | None]:
    """The gradients of x, the weights, the biases, each `a` and each `b`. `wanted` covers the first three kinds."""
    x, count = adapters.x, len(weights)
    found = LoraGradients.call(*vars(adapters).values(), list(grads[: adapters.layers[-1] + 1]), hidden, wanted[0])
    grad_x = found.pop() if wanted[0] else None
    if grad_x is not None:
        for grad, weight in zip(grads, weights):
            grad_x.addmm_(grad, dense(weight, grad.dtype))
    grad_weights = [grad.mT @ x if asked else None for grad, asked in zip(grads, wanted[1:])]
    grad_biases = [grad.sum(0) if asked else None for grad, asked in zip(grads, wanted[1 + count :])]
    return [grad_x, *grad_weights, *grad_biases, *found]


class Adapter(NamedTuple):
    a: Tensor
    b: Tensor
    scale: float
    dropout_p: float


class AdaptedLayer(NamedTuple):
    weight: Weight
    bias: Tensor | None
    adapters: Sequence[Adapter]


def joint_lora_linears(
    x: Tensor, layers: Sequence[AdaptedLayer], dropout_dtype: torch.dtype | None = None
) -> Sequence[Tensor]:
    """Each layer's result. All adapters have one dtype, there is at least one, and nothing is tracing.

    dropout_dtype: that of the tensor whose masks to draw, if it is not the adapters'.
    """
    if not all([layer.adapters for layer in layers]):
        order = sorted(range(len(layers)), key=lambda number: not layers[number].adapters)
        results = _joint(x, [layers[number] for number in order], dropout_dtype)
        return [results[order.index(number)] for number in range(len(layers))]
    return _joint(x, layers, dropout_dtype)


def _joint(x: Tensor, layers: Sequence[AdaptedLayer], dropout_dtype: torch.dtype | None) -> Sequence[Tensor]:
    """The layers that have adapters come first."""
    weights, biases, by_layer = zip(*layers)
    numbers = [number for number, adapters in enumerate(by_layer) for _ in adapters]
    all_a, all_b, scales, rates = map(list, zip(*[adapter for adapters in by_layer for adapter in adapters]))
    dtype = all_a[0].dtype
    state, kept = draw_masks(x, dropout_dtype or dtype, rates)
    if is_any_autocast_enabled():
        x, dtype = autocast(x), autocast_dtype(all_a[0])
        weights, biases = tuple(map(autocast, weights)), tuple(map(autocast, biases))
    kept = [t if t is None else t.reshape(-1, t.size(-1)) for t in kept]
    adapters = Adapters(x, all_a, all_b, numbers, scales, rates, kept, *state, dtype)
    if torch.is_grad_enabled():
        return _apply_joint(adapters, x, *weights, *biases, *all_a, *all_b)
    return _forward(adapters, weights, biases)[0]


def _forward(
    adapters: Adapters, weights: Sequence[Any], biases: Sequence[Tensor | None], hidden: Tensor | None = None
) -> tuple[list[Tensor], Tensor]:
    """Each layer's result, and `hidden`. It makes a matrix of `adapters.x`.

    Untracked views are quicker to make, and no hook could change a tracked one that an autograd function returned.
    """
    (*outer, width), adapted = adapters.x.shape, adapters.layers[-1] + 1
    with below_view_tracking():
        x = adapters.x = adapters.x.reshape(-1, width)
        results = LoraUpdates.call.without_gradient(*vars(adapters).values(), list(biases[:adapted]), hidden)
        hidden = results.pop() if hidden is None else hidden
        if type(weights[0]) is PackedWeight and x.shape[0] <= _MOST_PACKED_ROWS:
            results = packed_project(x, weights, [*results, *biases[adapted:]])
        else:
            for update, weight in zip(results, weights):
                update.addmm_(x, dense(weight, x.dtype).t())
            for weight, bias in zip(weights[adapted:], biases[adapted:]):
                results.append(F.linear(x, dense(weight, x.dtype), bias))
        return [y.view(*outer, y.shape[1]) for y in results], hidden


def _replayed(settings: dict[str, Any], x: Tensor, hidden: Tensor, *parameters: Any) -> list[Tensor]:
    """With `hidden` it needs no dropout, and no pass over x but the base products'."""
    adapters = Adapters(**settings)
    layers = len(parameters) // 2 - (count := len(adapters.layers))
    adapters.x, adapters.a, adapters.b = x, list(parameters[2 * layers : -count]), list(parameters[-count:])
    adapters.rates, adapters.kept = [0.0] * count, [None] * count
    return _forward(adapters, parameters[:layers], parameters[layers : 2 * layers], hidden)[0]


class _Joint(torch.autograd.Function):
    """A Declaration has no gradients for lists. After x come the weights, the biases, each `a` and each `b`."""

    @staticmethod
    def forward(ctx: Any, adapters: Adapters, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        layers = len(parameters) // 2 - len(adapters.layers)
        results, hidden = _forward(adapters, weights := parameters[:layers], parameters[layers : 2 * layers])
        ctx.settings = vars(adapters) | _NO_TENSORS
        if tape := recording.tape:
            tape.record(ctx, _replayed, (ctx.settings, x, hidden, *parameters), results)
        saving.save(ctx, [x, hidden, *set_packed_aside(ctx, weights), *adapters.a, *adapters.b, *adapters.kept])
        ctx.set_materialize_grads(False)  # an optimizer skips a layer that has no gradient, and not one with zeros
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        derivatives.refuse_second_derivative(LoraLinear.public)
        adapters, (x, hidden, *tensors) = Adapters(**ctx.settings), saving.saved(ctx)
        layers, count, shape = len(grads), len(adapters.layers), x.shape
        weights, adapters.a = saved_weights(ctx, tensors[:layers]), tensors[layers : layers + count]
        adapters.b, adapters.kept = tensors[layers + count : -count], tensors[-count:]
        with below_view_tracking():
            x = adapters.x = x.reshape(-1, shape[-1])
            sizes = [(x.shape[0], weight.shape[0]) for weight in weights]
            given = [x.new_zeros(size) if grad is None else grad.reshape(*size) for grad, size in zip(grads, sizes)]
            grad_x, *found = _backward(adapters, weights, given, hidden, ctx.needs_input_grad[1:])
            grad_x = None if grad_x is None else grad_x.view(*shape)
        owners = [*range(layers)] * 2 + adapters.layers * 2
        return None, grad_x, *[None if grads[layer] is None else gradient for gradient, layer in zip(found, owners)]


_apply_joint = native_apply(_Joint)
