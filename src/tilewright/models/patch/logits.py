"""Lazy logits. They stay lazy through a scale, a soft cap, a cast and a reshape, and their cross-entropy is fused.

The model's own code runs on them, so whatever else it does gets the real values.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.compat import (
    after_backward,
    disable_autocast,
    disable_subclass_torch_function,
    is_any_autocast_enabled,
    shares_storage,
)
from tilewright.models.patch.lazy import LazyTensor, Recipe, lazy_from, meta_like
from tilewright.operators.checks import autocast_dtype
from tilewright.operators.cross_entropy import linear_cross_entropy

_CASTS = ("float", "to", "type", "cuda", "cpu")
_RESHAPES = ("view", "reshape", "flatten", "contiguous", "__getitem__")
_PRODUCTS, _QUOTIENTS = ("mul", "__mul__", "__rmul__"), ("div", "true_divide", "__truediv__")

_heads: weakref.WeakSet[Head] = weakref.WeakSet()


class Head(Recipe):
    """The product of the hidden states with a linear layer."""

    def __init__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self.dtype = autocast_dtype(hidden)
        super().__init__(partial(_linear, self.dtype), [hidden, weight] if bias is None else [hidden, weight, bias])
        self.is_autocast = self.dtype is not hidden.dtype or self.dtype is not weight.dtype
        self.is_fused = False  # a loss has been computed without these values
        _heads.add(self)

    def gradients(self, grad: Tensor, needs: Sequence[bool]) -> Sequence[Tensor | None]:
        hidden, weight = [x.to(self.dtype) for x in self.current_inputs()[:2]]
        rows = grad.reshape(-1, grad.size(-1))
        grad_weight = rows.mT @ hidden.reshape(-1, hidden.size(-1)) if needs[1] else None
        return [grad @ weight if needs[0] else None, grad_weight, *[rows.sum(0) if x else None for x in needs[2:]]]


class Formula(NamedTuple):
    """`scale * linear(hidden)`, or `cap * tanh(scale * linear(hidden))`."""

    head: Head
    hidden: Tensor
    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> Formula:
        return self._replace(scale=self.scale * factor) if self.cap is None else self._replace(cap=self.cap * factor)


class Logits(LazyTensor):
    formula: Any = None  # a Formula, unless it is a view that splits rows

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with disable_subclass_torch_function():
            result = None
            if args and isinstance(args[0], Logits) and args[0].formula and args[0].formula.head.value is None:
                result = _without_values(function, args[0], args[1:], kwargs)
            return function(*args, **kwargs) if result is None else result


def lazy_logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Logits:
    head = Head(hidden, weight, bias)
    logits = lazy_from(head, Logits, (*hidden.shape[:-1], weight.size(0)), head.dtype)
    logits.formula = Formula(head, hidden)
    return logits


def _linear(dtype: torch.dtype, *tensors: Tensor) -> Tensor:
    return F.linear(*[x.to(dtype) for x in tensors])


def _without_values(function: Any, logits: Logits, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Returns None if the call needs the values."""
    name, formula = function.__name__, logits.formula
    if function is F.cross_entropy:
        return _cross_entropy(logits, *args, **kwargs)
    if name == "retain_grad" and formula.head.is_fused:
        raise RuntimeError(
            "the loss's gradient does not pass through these logits; use tilewright.patch(fuse_loss=False)"
        )
    if name in ("register_hook", "retain_grad") and not formula.head.is_fused:
        logits._values()  # so that the loss is not fused, and its gradient comes this way
    if not torch.is_grad_enabled() or any([isinstance(x, Tensor) for x in (*args, *kwargs.values())]):
        return None

    def step(x: Tensor) -> Tensor:
        return function(x, *args, **kwargs)

    factor = args[0] if len(args) == 1 and type(args[0]) in (int, float) and args[0] > 0 and not kwargs else None
    if factor and name in _PRODUCTS + _QUOTIENTS:
        return _derived(logits, step, formula.times(factor if name in _PRODUCTS else 1 / factor), logits.dtype)
    if name == "tanh" and formula.cap is None:
        return _derived(logits, step, formula._replace(cap=1.0), logits.dtype)
    if name in _CASTS and isinstance(cast := step(formula.hidden.new_empty(0, dtype=logits.dtype)), Tensor):
        is_widening = cast.device == logits.device and cast.dtype is torch.float32 is not logits.dtype
        return _derived(logits, step, formula, cast.dtype) if is_widening else None  # any other returns it, or a copy
    return _reshaped(logits, name, step, args) if name in _RESHAPES else None


def _reshaped(logits: Logits, name: str, step: Callable[[Tensor], Tensor], args: Sequence[Any]) -> Tensor | None:
    """Returns None unless the step leaves each row whole."""
    hidden, index = logits.formula.hidden, args[0] if args and isinstance(args[0], tuple) else tuple(args)
    if name == "__getitem__" and not all([x is ... or (type(x) is slice and x.step is None) for x in index]):
        return None
    after = step(before := meta_like(logits))
    if after.shape[-1:] != logits.shape[-1:] or after.dtype is not logits.dtype or not after.numel():
        return None
    if name == "__getitem__":
        slices_classes = index and index[-1] is not ... and (... in index or len(index) == logits.ndim)
        hidden = hidden[(*index[:-1], slice(None)) if slices_classes else index]
    else:
        hidden = hidden.reshape(*after.shape[:-1], hidden.size(-1))
    formula = logits.formula._replace(hidden=hidden)
    if not shares_storage(after, before):
        return _derived(logits, step, formula, logits.dtype) if after.is_contiguous() else None
    if isinstance(view := step(logits), Logits):
        view.formula = formula
    return view


def _derived(logits: Logits, step: Callable[[Tensor], Tensor], formula: Formula, dtype: torch.dtype) -> Logits:
    result = lazy_from(Recipe(step, [logits]), Logits, (*formula.hidden.shape[:-1], logits.size(-1)), dtype)
    result.formula = formula
    return result


def _cross_entropy(
    logits: Logits, target: Any, *, ignore_index: int, reduction: str, label_smoothing: float, **others: Any
) -> Tensor | None:
    head, hidden, scale, cap = logits.formula
    if type(target) is not Tensor or target.dtype is not torch.int64 or target.device != hidden.device:
        return None
    if logits.ndim != 2 or target.shape != logits.shape[:1] or any([x is not None for x in others.values()]):
        return None
    head.current_inputs()  # raises if they have changed
    weight, bias = head.inputs[1], head.inputs[2] if head.inputs[2:] else None
    scale *= cap or 1
    with torch.autocast(hidden.device.type, head.dtype) if head.is_autocast else disable_autocast():
        options: dict[str, Any] = {"softcap": cap, "logit_scale": None if scale == 1 else scale, "reduction": reduction}
        options |= {"ignore_index": ignore_index, "label_smoothing": label_smoothing, "skip_ignored": True}
        loss = linear_cross_entropy(hidden, weight, target, bias, **options)
    head.is_fused = True
    if loss.requires_grad:
        loss.register_hook(partial(_copy_weights_after_backward, id(weight)))
    return loss if is_any_autocast_enabled() else loss.to(logits.dtype)


def _copy_weights_after_backward(weight_id: int, grad: Tensor) -> None:
    """An optimizer's step comes next. Logits that are still held may be read after it, and must not change."""

    def copy_weights() -> None:
        for head in [x for x in _heads if x.value is None and id(x.inputs[1]) == weight_id]:
            for index, x in enumerate(head.inputs):
                if index and x.requires_grad and x.untyped_storage().size():  # FSDP may have freed it
                    head.keep_copy(index)

    after_backward(copy_weights)
