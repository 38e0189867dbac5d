"""Compares what a call left behind with what PyTorch's kernel leaves, or the twin of one of our own operators."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.core.tolerance import agreeing, layout_difference
from tilewright.kernels.pointwise.copying import SAME_WIDTH_INTEGER
from tilewright.verification.call import Call, Outcome
from tilewright.verification.open_results import settled, without_unused
from tilewright.verification.rounding import (
    as_computed,
    exact_outcome,
    may_overflow,
    scales,
    sums,
    twin_scales,
    widened,
)


class Unchecked(Exception):
    """The reason why a call cannot be compared."""


def difference(call: Call, ours: Outcome) -> str | None:
    """`call` has its tensors as they were before it ran. The cheap tests come first, and settle most calls."""
    if call.twin:
        return _difference_from_twin(call, ours)
    try:
        ours, stock = without_unused(call, ours), without_unused(call, call.run())
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        if call.policy.deterministic and "deterministic" in str(error):
            raise Unchecked("PyTorch has no deterministic kernel for them") from None
        return f"PyTorch raises {type(error).__name__}: {error}"
    if found := next(filter(None, (_other_layout(name, ours[name], stock[name]) for name in ours)), None):
        return found
    if not _with_other_bits(ours, stock):
        return None

    ours, stock = as_computed(call, settled(call, ours), settled(call, stock))
    names = [name for name in _with_other_bits(ours, stock) if not agreeing(ours[name], *[stock[name]] * 2).all()]
    if not names:
        return None
    exact = exact_outcome(call)
    sizes = scales(call, stock, exact)
    for name in names:
        reference = (exact or stock)[name]
        wrong = ~agreeing(ours[name], stock[name], reference, sizes.get(name, 0.0), overall=sums(call))
        if wrong.any():
            return _first_of(name, wrong, ours[name], stock[name], exact and reference)
    return None


def _difference_from_twin(call: Call, ours: Outcome) -> str | None:
    """Dtypes and strides are ours to choose, so only shapes and values count."""
    inputs = {name: x for name, x in call.tensors.items() if name not in call.written}
    if overwritten := _with_other_bits(inputs, ours):
        return f"it wrote to {overwritten[0]}"
    try:
        exact = {name: x for name, x in widened(call).run().items() if name not in inputs}
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        raise Unchecked(f"the formula of {call.op.name} raised {type(error).__name__}: {error}") from None
    for name, x in exact.items():
        if ours[name].shape != x.shape:
            return f"{name} has shape {list(ours[name].shape)}, not {list(x.shape)}"

    for cancelling in (False, True):
        sizes = twin_scales(call, ours, exact, cancelling)
        masks = {
            name: ~(agreeing(ours[name], x.to(ours[name].dtype), x, sizes.get(name, 0.0)) | x.isnan())
            for name, x in exact.items()
        }
        if not (failed := [name for name, wrong in masks.items() if wrong.any()]):
            return None
    name = failed[0]
    if may_overflow(call, ours[name][masks[name]]):
        raise Unchecked("a NaN or a huge number came in, or float16 may have overflowed on the way")
    return _first_of(name, masks[name], ours[name], exact[name].to(ours[name].dtype), exact[name])


def _first_of(name: str, wrong: Tensor, ours: Tensor, stock: Tensor, exact: Any) -> str:
    index = tuple(map(int, torch.unravel_index(wrong.flatten().byte().argmax(), wrong.shape)))
    return (
        f"{name} differs in {wrong.sum().item():,} of {wrong.numel():,} elements. "
        f"At {list(index)} it is {ours[index].item()}, and PyTorch's is {stock[index].item()}"
        + (f" ({exact[index].item()} in float64)" if exact is not None and exact.is_floating_point() else "")
    )


def _other_layout(name: str, actual: object, expected: object) -> str | None:
    if isinstance(actual, Tensor) and isinstance(expected, Tensor):
        found = layout_difference(actual, expected)
        return found and f"{name} has {found}"
    same = type(actual) is type(expected) and actual == expected
    return None if same else f"{name} is {actual}, and PyTorch's is {expected}"


def _with_other_bits(ours: Outcome, stock: Outcome) -> list[str]:
    """It waits for the device once."""
    flags = {name: (_bits(x) != _bits(stock[name])).any() for name, x in ours.items() if isinstance(x, Tensor)}
    on_device = {name: flag for name, flag in flags.items() if not flag.is_cpu}
    if on_device:
        flags |= zip(on_device, torch.stack(list(on_device.values())).tolist())
    return [name for name, differs in flags.items() if differs]


def _bits(x: Tensor) -> Tensor:
    return x.view(SAME_WIDTH_INTEGER.get(x.itemsize, x.dtype))
