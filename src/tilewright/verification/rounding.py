"""How far rounding alone can move a call's results, measured by running it in float64."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

from tilewright.compat import schema_of, tree_map, tree_map_only
from tilewright.core.dtypes import FLOATS
from tilewright.core.tolerance import FLOAT32_EPS, is_float
from tilewright.verification.call import ObservedCall, Outcome, is_number
from tilewright.verification.open_results import settled

_NUDGE = 2.0**-16  # where a result jumps, as floor's does, this forgives a few hundredths of the jump
_TRIALS = 3  # the nudges of a sum's terms can cancel by chance
_LONGEST_RUN = 4096  # a longer sum is split, or its drift is worth reporting
_TF32_EPS = 2.0**-10

MASKS = ("mask", "attn_mask", "attn_bias")  # they can be -1e9, where a nudge changes which key attention sees
# An optimizer's kernels read these as float32, whatever the parameters' dtype.
_OPTIMIZER_SCALARS = ("state_steps", "lr", "grad_scale", "inv_scale", "found_inf")
# These round each partial sum to the result's dtype, in an order that changes from run to run.
_ATOMIC = {"scatter_add", "index_add", "index_put", "_index_put_impl", "embedding_dense_backward"}
_ATOMIC |= {"scatter", "scatter_reduce", "bincount"}
# These take nearly 1 from 1 inside their formula, and multiply what is left by their first argument and a factor.
_CANCELLING = {"gelu": 1, "gelu_backward": 16, "silu_backward": 16, "mish_backward": 16, "glu_backward": 16}

# A probability of 1 may only move down, or PyTorch's kernel fails a device-side assertion.
_OF_PROBABILITIES = ("binary_cross_entropy", "binary_cross_entropy_backward", "bernoulli")


def sums(call: ObservedCall) -> bool:
    return call.op.accumulates or call.op.family in _ATOMIC


def as_computed(call: ObservedCall, ours: Outcome, stock: Outcome) -> tuple[Outcome, Outcome]:
    """A result that was rounded to an input's dtype, and only then cast to a wider `out=`, has that dtype's error."""
    name, arguments = "the result", schema_of(call.op.overload).arguments
    if not (arguments[-1].is_out and is_float(stock.get(name))):
        return ours, stock
    given = {x.dtype if x.is_floating_point() else call.policy.default_dtype for x in call.tensors.values()}
    for dtype in sorted(given & FLOATS, key=lambda dtype: -torch.finfo(dtype).eps):
        both = ours[name], stock[name]
        if dtype.itemsize < stock[name].itemsize and all(((x.to(dtype) == x) | x.isnan()).all() for x in both):
            return ours | {name: ours[name].to(dtype)}, stock | {name: stock[name].to(dtype)}
    return ours, stock


def exact_outcome(call: ObservedCall) -> Outcome | None:
    """None if PyTorch has no such kernel."""
    try:
        return settled(call, widened(call).run())
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):
        return None


def scales(call: ObservedCall, stock: Outcome, exact: Outcome) -> dict[str, Any]:
    """For each float, the size of the terms that make it: the `scale` of `core.tolerance.agreeing`."""
    floats = {name: x for name, x in stock.items() if is_float(x) and x.numel()}
    terms = {name: torch.zeros_like(exact[name]) for name in floats}
    for moved in _nudged_outcomes(call):
        for name in floats:
            terms[name] += (moved[name] - exact[name]).abs().nan_to_num(0, 0, 0) / _NUDGE
    inputs = list(filter(is_float, call.tensors.values()))
    if factor := _CANCELLING.get(call.op.family):
        return {name: x + factor * largest(inputs[0]) for name, x in terms.items()}
    if not inputs or call.op.family == "linspace":  # as in arange, whose terms are numbers
        return {name: largest(exact[name]) for name in floats}
    if not sums(call):
        return terms
    return {
        name: (largest(terms[name]) + largest(exact[name])) * max(drift(call), _eps_of_terms(call, x) / FLOAT32_EPS)
        for name, x in floats.items()
    }


def _eps_of_terms(call: ObservedCall, result: torch.Tensor) -> float:
    if call.op.family in _ATOMIC:
        return torch.finfo(result.dtype).eps
    return _TF32_EPS if call.policy.tf32 and result.dtype is torch.float32 else FLOAT32_EPS


def drift(call: ObservedCall) -> float:
    """The ulps by which a sum may drift. Equal terms all round the same way, so it grows with the sum's length."""
    longest = max([size for x in call.tensors.values() if is_float(x) for size in x.shape], default=1)
    return 2 + min(longest, _LONGEST_RUN) / 32


def _nudged_outcomes(call: ObservedCall) -> Iterator[Outcome]:
    """With each float argument in turn moved by a share of itself. A result then moves by that share of its terms."""
    wide = widened(call)
    names = {name.partition("[")[0] for name, x in call.tensors.items() if x.is_floating_point()}
    for argument in schema_of(call.op.overload).arguments:
        if argument.name in names and not argument.is_out and argument.name not in _OPTIMIZER_SCALARS:
            for seed in range(_TRIALS if sums(call) else 1):
                yield settled(call, nudged(wide, _NUDGE, seed, only=argument.name).run())


def nudged(call: ObservedCall, share: float, seed: int, only: str | None = None) -> ObservedCall:
    """Each element of its float tensors moves by one to two times this share of itself, up or down."""
    generator = torch.Generator(next(iter(call.tensors.values())).device).manual_seed(seed)

    def nudge(x: torch.Tensor) -> torch.Tensor:
        if x.dtype not in FLOATS:
            return x
        noise = torch.empty(x.shape, dtype=torch.float64, device=generator.device).uniform_(-1, 1, generator=generator)
        change = share * (noise + noise.sign()).to(x.device)
        return x.clone().mul_(1 - change.abs() if call.op.family in _OF_PROBABILITIES else 1 + change)

    names = [only] if only else [name for name in call.arguments if name not in MASKS]
    moved = {name: tree_map_only(torch.Tensor, nudge, call.arguments[name]) for name in names}
    return call._replace(arguments=call.arguments | moved)


def widened(call: ObservedCall, dtype: torch.dtype = torch.float64) -> ObservedCall:
    def widen(x: Any) -> Any:
        if isinstance(x, torch.dtype):
            return dtype if x.is_floating_point and x.itemsize < dtype.itemsize else x
        return x.to(widen(x.dtype)) if is_float(x) and not is_number(x) else x

    arguments = {name: x if name in _OPTIMIZER_SCALARS else tree_map(widen, x) for name, x in call.arguments.items()}
    if "half_to_float" in arguments:
        arguments["half_to_float"] = False
    return call._replace(arguments=arguments)


def largest(x: torch.Tensor) -> Any:
    return x.double().abs().nan_to_num(0, 0, 0).max() if x.numel() else 0.0
