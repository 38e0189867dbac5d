"""Linear layers, MLPs and experts whose products are in FP8, with their gradients. They save FP8 copies."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright.kernels.fp8.padding import PaddedSlots
from tilewright.operators import derivatives
from tilewright.operators.activations import GATED
from tilewright.operators.checks import as_matrix, autocast_dtype
from tilewright.operators.fp8 import layers
from tilewright.operators.fp8.layers import DENSE, Layers, Operand, quantized
from tilewright.operators.fp8.product import PadSlots
from tilewright.operators.fp8.quantize import BLOCK, Quantize, QuantizeActivation, QuantizeActivationBackward
from tilewright.operators.tape import recording

Layer = tuple[Tensor, Tensor | None]  # a weight [out, in] and a bias, or a batch of them
_OWNER = "a layer in FP8"


def linears(x: Tensor, each: Sequence[Layer], fnuz: bool) -> tuple[Tensor, ...]:
    """`F.linear(x, weight, bias)` for each layer."""
    found = _described(each, x.numel() // x.shape[-1], autocast_dtype(x), _gradient_dtype(x), fnuz)
    return _Linears.apply(found, x, *[t for layer in each for t in layer])


def mlp(x: Tensor, firsts: Sequence[Layer], down: Layer, activation: str, fnuz: bool) -> Tensor:
    """`down` of the activation of the first layers' results. One layer before a gate has its gates first."""
    return _mlp(x, None, DENSE, firsts, down, activation, False, fnuz)


def experts(
    x: Tensor, ids: Tensor, weights: Tensor, first: Layer, down: Layer, activation: str, interleaved: bool, fnuz: bool
) -> Tensor:
    """As `tilewright.moe.experts`."""
    count, bias = first[0].shape[0], down[1]
    routing = PaddedSlots(*PadSlots.call(ids, count))
    result = _mlp(x, weights, routing, [first], (down[0], None), activation, interleaved, fnuz)
    if bias is None:
        return result
    # The routing weights multiply the activations, so the last bias is weighted apart.
    is_chosen = ids[..., None] == torch.arange(count, device=ids.device)
    return result.addmm(weights[..., None].where(is_chosen, 0).sum(1).to(result.dtype), bias.to(result.dtype))


def _mlp(
    x: Tensor,
    factors: Tensor | None,
    routing: PaddedSlots,
    firsts: Sequence[Layer],
    down: Layer,
    activation: str,
    interleaved: bool,
    fnuz: bool,
) -> Tensor:
    has_halves = activation in GATED and len(firsts) == 1 and not interleaved
    if has_halves and down[0].shape[-1] % BLOCK:  # each half's gradient starts a tile, and so must its weights
        (weight, bias), has_halves = firsts[0], False
        firsts = list(zip(weight.chunk(2, -2), (None, None) if bias is None else bias.chunk(2, -1)))
    rows, dtype = x.numel() // x.shape[-1] if factors is None else routing.slots.shape[0], autocast_dtype(x)
    parameters = [t for layer in firsts for t in layer]
    is_deep = any([_gradient_dtype(t) for t in (x, factors, *parameters)])
    first = _described(firsts, rows, dtype, _gradient_dtype(x), fnuz)
    last = _described([down], rows, dtype, dtype if is_deep else None, fnuz)
    return _Mlp.apply((first, last, activation, has_halves), x, factors, *routing, *down, *parameters)


def _described(each: Sequence[Layer], rows: int, dtype: torch.dtype, x_dtype: Any, fnuz: bool) -> Layers:
    weight_dtypes, bias_dtypes = [[_gradient_dtype(layer[i]) for layer in each] for i in (0, 1)]
    widths = [weight.shape[-2] for weight, _ in each]
    return Layers(rows, each[0][0].shape[-1], widths, dtype, fnuz, x_dtype, weight_dtypes, bias_dtypes)


def _gradient_dtype(x: Tensor | None) -> torch.dtype | None:
    return x.dtype if x is not None and x.requires_grad else None


def _shaped_like(x: Tensor, result: Tensor) -> Tensor:
    """No hook could change a view once an autograd function had returned it."""
    return result.view(*x.shape[:-1], result.shape[-1]).detach()


Forward = tuple[list[Any], Callable[[], list[Tensor]]]  # the tensors to save, and what then computes the results


class _Replayed(dict[int, Any]):
    """A forward's results and then its saved tensors, by number. A checkpoint seldom needs the last products."""

    def __init__(self, forward: Callable[..., Forward], count: int, *args: Any) -> None:
        saved, self._finish = forward(*args)
        super().__init__(enumerate([x for x in saved if x is not None], count))

    def __missing__(self, number: int) -> Tensor:
        self.update(enumerate(self._finish()))
        return self[number]


def _run(ctx: Any, forward: Callable[..., Forward], *args: Any) -> list[Tensor]:
    saved, finish = forward(*args)
    results = finish()
    ctx.save_for_backward(*saved)
    if not is_dynamo_compiling() and (tape := recording.tape):
        tape.record(
            ctx, partial(_Replayed, forward, len(results)), args, [*results, *[x for x in saved if x is not None]]
        )
    return results


def _pop_operands(saved: list[Any], count: int) -> list[Operand]:
    return [Operand(values=saved.pop(0), scales=saved.pop(0)) for _ in range(count)]


def _linears_forward(found: Layers, x: Tensor, *parameters: Any) -> Forward:
    copies = quantized(Quantize, [as_matrix(x)], *found.x_copies, None, 0)
    w, w_transposed = layers.quantized_weights(found, parameters[::2])

    def finish() -> list[Tensor]:
        return [_shaped_like(x, y) for y in layers.results(found, copies.upright, w, parameters[1::2])]

    return [*copies.transposed, *w_transposed], finish


class _Linears(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, found: Layers, x: Tensor, *parameters: Any) -> tuple[Tensor, ...]:
        ctx.found, ctx.shape = found, x.shape
        ctx.set_materialize_grads(False)  # an optimizer skips a layer that has no gradient, and not one with zeros
        return tuple(_run(ctx, _linears_forward, found, x, *parameters))

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        derivatives.refuse_second_derivative(_OWNER)
        found, saved, given = ctx.found, list(ctx.saved_tensors), [grad for grad in grads if grad is not None]
        if not given:
            return (None,) * (2 + 2 * len(grads))
        parts = [given[0].new_zeros(found.rows, n) if g is None else as_matrix(g) for g, n in zip(grads, found.widths)]
        grad = quantized(Quantize, parts, *found.grad_copies, None, 0)
        x, w = _pop_operands(saved, 2)
        grad_x = layers.x_gradient(found, grad, w)
        others = layers.parameter_gradients(found, grad, x)
        others = [None if grads[place // 2] is None else t for place, t in enumerate(others)]
        return None, None if grad_x is None else grad_x.view(ctx.shape), *others


_Form = tuple[Layers, Layers, str, bool]  # the first layers, the last, the activation, and whether a result has halves


def _mlp_forward(form: _Form, x: Tensor, factors: Any, ends: Any, slots: Any, rows: Any, *parameters: Any) -> Forward:
    (first, last, activation, has_halves), (down, down_bias, *firsts) = form, parameters
    copies = quantized(Quantize, [as_matrix(x)], *first.x_copies, slots, 0 if rows is None else rows.shape[1])
    w, w_transposed = layers.quantized_weights(first, firsts[::2])
    pre, saved = layers.results(first, copies.upright, w, firsts[1::2], ends), [*copies.transposed, *w_transposed]
    del copies, w  # to lower peak memory
    hidden = quantized(QuantizeActivation, _parts(pre, has_halves), *last.x_copies, slots, activation, factors)
    last_w, w_transposed = layers.quantized_weights(last, [down])

    def finish() -> list[Tensor]:
        return [_shaped_like(x, *layers.results(last, hidden.upright, last_w, [down_bias], ends, rows))]

    saved += [*hidden.transposed, *w_transposed]
    return [*saved, factors, ends, slots, rows, *(pre if last.x_dtype else ())], finish


def _parts(pre: Sequence[Tensor], has_halves: bool) -> Sequence[Tensor]:
    return pre[0].chunk(2, 1) if pre and has_halves else pre


class _Mlp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, form: _Form, x: Tensor, *tensors: Any) -> Tensor:
        ctx.form, ctx.shape = form, x.shape
        return _run(ctx, _mlp_forward, form, x, *tensors)[0]

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        """Each tensor is freed as soon as it can be, to lower peak memory."""
        derivatives.refuse_second_derivative(_OWNER)
        (first, last, activation, has_halves), saved = ctx.form, list(ctx.saved_tensors)
        if not is_dynamo_compiling():
            ctx.maybe_clear_saved_tensors()
        x, w, hidden, down = _pop_operands(saved, 4)
        factors, ends, slots, rows, *results = saved
        pre = _parts(results, has_halves)
        del saved, results

        grad = quantized(
            Quantize, [as_matrix(grad_out)], *last.grad_copies, slots, 0 if rows is None else rows.shape[1]
        )
        grads_last = layers.parameter_gradients(last, grad, hidden, ends)
        grad_hidden = layers.x_gradient(last, grad, down, ends)
        del grad, hidden, down
        if grad_hidden is None:
            return *[None] * 6, *grads_last, *[None] * (2 * len(first.widths))

        grad = quantized(QuantizeActivationBackward, pre, *first.grad_copies, slots, activation, factors, grad_hidden)
        del pre, grad_hidden
        # An empty slot's row is -1, and the last row is padding, whose terms are zero.
        grad_factors = None if factors is None else grad.rest[0].sum(0)[rows].to(factors.dtype)
        grad_x = layers.x_gradient(first, grad, w, ends, rows)
        grads_first = layers.parameter_gradients(first, grad, x, ends)
        grad_x = None if grad_x is None else grad_x.view(ctx.shape)
        return None, grad_x, grad_factors, None, None, None, *grads_last, *grads_first
