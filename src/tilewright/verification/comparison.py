"""Compares what a call left behind with what PyTorch's kernel leaves, or with a reference."""

from __future__ import annotations

import torch
from torch import Tensor

from tilewright.core.tolerance import agreeing, layout_difference
from tilewright.kernels.pointwise.copying import SAME_WIDTH_INTEGER
from tilewright.kernels.random import matches_pytorch
from tilewright.runtime.device import device_for
from tilewright.verification.aten_references import with_stock_forward
from tilewright.verification.call import ObservedCall, Outcome, Unchecked
from tilewright.verification.message import first_wrong
from tilewright.verification.open_results import settled, without_unused
from tilewright.verification.references import difference_from_reference
from tilewright.verification.rounding import as_computed, exact_outcome, scales, sums


def difference(call: ObservedCall, ours: Outcome) -> str | None:
    """`call` has its tensors as they were before it ran. The cheap tests come first, and settle most calls."""
    if call.is_own:  # dtypes and strides are ours to choose, so only shapes and values count
        inputs = {name: x for name, x in call.tensors.items() if name in ours and name not in call.written}
        overwritten = _with_other_bits(inputs, ours)
        return f"it wrote to {overwritten[0]}" if overwritten else difference_from_reference(call, ours)
    try:
        is_backward = call.is_attention and call.op.family.endswith("_backward")
        stock = with_stock_forward(call).run() | call.tensors if is_backward else call.run()
        ours, stock = without_unused(call, ours), without_unused(call, stock)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        if call.policy.deterministic and "deterministic" in str(error):
            raise Unchecked("PyTorch has no deterministic kernel for them") from None
        if "_STATUS_NOT_SUPPORTED" in str(error):
            raise Unchecked("cuBLAS or cuDNN has no kernel for them") from None
        return f"PyTorch raises {type(error).__name__}: {error}"
    if found := next(filter(None, (_other_layout(name, ours[name], stock[name]) for name in ours)), None):
        return found
    if not (names := _with_other_bits(ours, stock)):
        return None
    if call.op.draws:
        return _other_numbers(call, ours, stock)
    if call.reference:
        if overwritten := [name for name in names if name in call.tensors and name not in call.written]:
            return f"it wrote to {overwritten[0]}"
        return difference_from_reference(call, settled(call, ours), settled(call, stock))

    ours, stock = as_computed(call, settled(call, ours), settled(call, stock))
    names = [name for name in _with_other_bits(ours, stock) if not agreeing(ours[name], *[stock[name]] * 2).all()]
    if not names:
        return None
    exact = exact_outcome(call)
    sizes = scales(call, stock, exact) if exact else {}
    for name in names:
        reference = (exact or stock)[name]
        wrong = ~agreeing(ours[name], stock[name], reference, sizes.get(name, 0.0), overall=sums(call))
        if wrong.any():
            return first_wrong(name, wrong, ours[name], stock[name], exact and reference)
    return None


def _other_numbers(call: ObservedCall, ours: Outcome, stock: Outcome) -> str | None:
    """Random numbers are PyTorch's bit for bit, or are from another stream."""
    if not matches_pytorch(device_for(call.device_type, next(iter(call.tensors.values())).get_device()).target):
        raise Unchecked("PyTorch draws other random numbers on this device, so only their layout was compared")
    for name, x in ours.items():
        if (wrong := (x != stock[name]) & ~(x.isnan() & stock[name].isnan())).any():
            return first_wrong(name, wrong, x, stock[name], None)
    return None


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
