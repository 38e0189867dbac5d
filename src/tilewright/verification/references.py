"""Compares a call's results with its reference: a formula in plain PyTorch that starts from the caller's inputs.

The reference runs in float64, which gives the truth, and in the call's own dtypes, which gives the error to allow.
"""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

from tilewright.core.dtypes import FLOATS, FP8
from tilewright.core.tolerance import FLOAT32_EPS, is_float
from tilewright.verification.call import ObservedCall, Outcome, Unchecked
from tilewright.verification.message import first_wrong
from tilewright.verification.open_results import settled
from tilewright.verification.rounding import MASKS, drift, largest, nudged, widened

_LAYER_ULPS = 3  # a layer computes in float32, and rounds up to three times as the model's own code does
_OTHER_INPUTS, _FEW_ELEMENTS = 8, 512  # in a small result the reference's errors can vanish by chance
_TF32_SHARE, _FP8_SHARE = 2.0**-9, 2.0**-11  # matrix units cut TF32 operands short, and add fp8 products in 14 bits


def difference_from_reference(call: ObservedCall, ours: Outcome, stock: Outcome | None = None) -> str | None:
    """Returns how `ours` is wrong, or None.

    A product, attention or a gradient may be twice the reference's worst error away from float64, or from `stock`.
    """
    exact = _run(widened(call))
    if other := next((name for name, x in exact.items() if ours[name].shape != x.shape), None):
        return f"{other} has shape {list(ours[other].shape)}, not {list(exact[other].shape)}"
    sums = call.op.accumulates or bool(call.gradients_of)
    baseline = call if sums else widened(call, torch.float32)
    plain = _run(baseline)
    share = 0 if sums else _LAYER_ULPS * _coarsest_eps(call)
    for allowed in _allowances(baseline, plain, exact):
        masks = {}
        for name, x in exact.items():
            masks[name] = ~_close(ours[name], x, allowed[name], share) & ~x.isnan()
            masks[name] &= ~_close(ours[name], (stock or plain)[name], allowed[name] if stock else 0)
        if not (failed := [name for name, wrong in masks.items() if wrong.any()]):
            return None
    plain = plain if sums else _run(call)
    inputs = [x.float() for name, x in call.tensors.items() if is_float(x) and name not in (*MASKS, *call.written)]
    overflows = [(exact[name].isfinite() & ~x.isfinite()).any() for name, x in plain.items()]
    if any(overflows) or not all(x.isfinite().all() for x in inputs):
        raise Unchecked("a NaN or an infinity came in, or the plain formula overflows")
    for name in failed:  # a layer may also match its formula in the call's own dtypes, subnormals and all
        if (wrong := masks[name] if sums else masks[name] & ~_close(ours[name], plain[name], 0)).any():
            return first_wrong(name, wrong, ours[name], (stock or plain)[name], exact[name])
    return None


def _run(call: ObservedCall) -> Outcome:
    try:
        return settled(call, call.run_reference())
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError, IndexError) as error:
        raise Unchecked(f"the formula of {call.op.name} raised {type(error).__name__}: {error}") from None


def _allowances(call: ObservedCall, plain: Outcome, exact: Outcome) -> Iterator[Outcome]:
    """Ever larger errors that rounding can explain. Each costs more runs of the reference, and most calls need one."""
    errors = _distances(plain, exact)
    yield {name: 2 * error for name, error in errors.items()}

    # Sums in another order move each term a little, which may also carry a value across an activation's kink.
    share, wide = _share_of_terms(call), widened(call)
    moved = [_distances(_run(nudged(wide, sign * share, seed=0)), exact) for sign in (1, -1)]
    floors = {name: max(each[name] for each in moved) + share * largest(x) for name, x in exact.items()}
    yield {name: 2 * errors[name] + floors[name] for name in exact}

    small = [name for name, x in exact.items() if x.count_nonzero() < _FEW_ELEMENTS]
    for seed in range(1, _OTHER_INPUTS + 1) if small else ():
        other = nudged(call, 4 * _coarsest_eps(call), seed)
        others = _distances(_run(other), _run(widened(other)))
        errors |= {name: max(others[name], errors[name]) for name in small}
        yield {name: 2 * errors[name] + floors[name] for name in exact}


def _share_of_terms(call: ObservedCall) -> float:
    dtypes = {each.dtype for each in call.tensors.values() if is_float(each)}
    x = next(iter(call.tensors.values()))  # packed weights are decoded to its dtype, whatever their scales'
    if x.dtype in FP8:
        return _FP8_SHARE
    if call.policy.tf32 and x.dtype is torch.float32:
        return _TF32_SHARE
    return 4 * drift(call) * (torch.finfo(torch.float64).eps if dtypes == {torch.float64} else FLOAT32_EPS)


def _coarsest_eps(call: ObservedCall) -> float:
    return max((torch.finfo(x.dtype).eps for x in call.tensors.values() if x.dtype in FLOATS), default=0)


def _distances(outcome: Outcome, exact: Outcome) -> dict[str, float]:
    return {name: float(largest(outcome[name].double() - x)) for name, x in exact.items()}


def _close(ours: Tensor, other: Tensor, allowed: float, share: float = 0) -> Tensor:
    """An infinity counts as the largest finite number, which is as near as rounding can bring it."""
    if not ours.is_floating_point():
        return ours == other
    info = torch.finfo(ours.dtype)
    ours, other = (x.double().clamp(-info.max, info.max) for x in (ours, other))
    near = (ours - other).abs() <= allowed + max(share, info.eps) * other.abs().clamp(min=info.tiny)
    return near | (ours.isnan() & other.isnan())
