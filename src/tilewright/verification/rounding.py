"""How far rounding alone can move a call's results, measured by running it in float64."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from tilewright.core.dtypes import FLOATS
from tilewright.core.tolerance import FLOAT32_EPS, in_float64, is_float
from tilewright.verification.call import Call, Outcome, is_number
from tilewright.verification.open_results import settled

_NUDGE = 2.0**-16  # where a result jumps, as floor's does, this forgives a few hundredths of the jump
_TRIALS = 3  # the nudges of a sum's terms can cancel by chance
_LONGEST_RUN = 4096  # a longer sum is split, or its drift is worth reporting
_TF32_EPS = 2.0**-10
_FINEST_EPS = 2.0**-15  # leaves room for a float32 sum to drift

# These can be -1e9, where a nudge changes which key attention sees.
_NOT_TERMS = {"mask", "log_sums"}
# These round each partial sum to the result's dtype, in an order that changes from run to run.
_ATOMIC = {"scatter_add", "index_add", "index_put", "_index_put_impl", "embedding_dense_backward"}
# These take nearly 1 from 1 inside their formula, and multiply what is left by their first argument and a factor.
_CANCELLING = {"gelu": 1, "gelu_backward": 16, "silu_backward": 16, "mish_backward": 16, "glu_backward": 16}
# So do these results of our own operators, with the argument that is named.
_CANCELLING_TWINS = {
    ("tilewright::route_backward", "the result"): "grad",
    ("tilewright::cross_entropy", "the result"): "logits",
    ("tilewright::cross_entropy", "logits"): "factors",
}
_HUGE = 2.0**60  # sums of its squares overflow float32


def sums(call: Call) -> bool:
    return call.op.accumulates or call.op.family in _ATOMIC


def as_computed(call: Call, ours: Outcome, stock: Outcome) -> tuple[Outcome, Outcome]:
    """A result that was rounded to an input's dtype, and only then cast to a wider `out=`, has that dtype's error."""
    name, arguments = "the result", call.op.overload._schema.arguments
    if not (arguments[-1].is_out and is_float(stock.get(name))):
        return ours, stock
    given = {x.dtype if x.is_floating_point() else call.policy.default_dtype for x in call.tensors.values()}
    for dtype in sorted(given & FLOATS, key=lambda dtype: -torch.finfo(dtype).eps):
        both = ours[name], stock[name]
        if dtype.itemsize < stock[name].itemsize and all(((x.to(dtype) == x) | x.isnan()).all() for x in both):
            return ours | {name: ours[name].to(dtype)}, stock | {name: stock[name].to(dtype)}
    return ours, stock


def exact_outcome(call: Call) -> Outcome | None:
    """None if PyTorch has no such kernel. For attention only a CPU has, and every device is held to one rule."""
    if call.is_attention:
        return None
    try:
        return settled(call, widened(call).run())
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):
        return None


def scales(call: Call, stock: Outcome, exact: Outcome | None) -> dict[str, Any]:
    """For each float, the size of the terms that make it: the `scale` of `core.tolerance.agreeing`."""
    floats = {name: x for name, x in stock.items() if is_float(x) and x.numel()}
    if exact is None:
        return _from_results(call, floats)

    terms = {name: torch.zeros_like(exact[name]) for name in floats}
    for nudged in _nudged_outcomes(call):
        for name in floats:
            terms[name] += (nudged[name] - exact[name]).abs().nan_to_num(0, 0, 0) / _NUDGE
    inputs = list(filter(is_float, call.tensors.values()))
    if factor := _CANCELLING.get(call.op.family):
        return {name: x + factor * _largest(inputs[0]) for name, x in terms.items()}
    if not inputs:  # as in arange, whose terms are numbers
        return {name: _largest(exact[name]) for name in floats}
    if not sums(call):
        return terms
    # Equal terms all round the same way, so a run of additions can drift in proportion to its length.
    growth = 2 + min(max(max(x.shape, default=1) for x in inputs), _LONGEST_RUN) / 32
    return {
        name: (_largest(terms[name]) + _largest(exact[name])) * max(growth, _eps_of_terms(call, x) / FLOAT32_EPS)
        for name, x in floats.items()
    }


def _from_results(call: Call, floats: dict[str, torch.Tensor]) -> dict[str, Any]:
    """With no float64 kernel, a result's size stands in for its terms', which are rounded to the narrowest dtype."""
    sizes = {name: _largest(x) for name, x in floats.items() if name not in call.tensors}
    if call.op.family.endswith("_backward"):  # one gradient may cancel to nothing, but seldom all
        sizes = dict.fromkeys(sizes, max(sizes.values(), default=0))
    eps = _coarsest_eps(call, floats)
    return {name: size * eps / FLOAT32_EPS for name, size in sizes.items()}


def twin_scales(call: Call, ours: Outcome, exact: Outcome, cancelling: bool) -> dict[str, Any]:
    """As `scales`, for our own operators. `cancelling` adds the terms' sizes, which costs several runs of the twin."""
    eps, sizes = _coarsest_eps(call, ours), {}
    for name, x in exact.items():
        if is_float(x):
            # Below its smallest normal number a dtype loses places, and float16's gradients often lie there.
            largest = _largest(x) + 16 * torch.finfo(ours[name].dtype).tiny
            is_product = call.op.multiplies_matrices or call.is_attention
            sizes[name] = (largest * eps if is_product else x.abs() * eps / 2 + largest * _FINEST_EPS) / FLOAT32_EPS
            if (term := call.tensors.get(_CANCELLING_TWINS.get((call.op.name, name), ""))) is not None:
                sizes[name] = sizes[name] + _largest(term)
    # Attention rounds each weight and its gradient before it sums them.
    factor = eps / FLOAT32_EPS / 32 if call.is_attention else 1
    for nudged in _nudged_outcomes(call) if cancelling else ():
        sizes = {name: x + _largest(nudged[name] - exact[name]) / _NUDGE * factor for name, x in sizes.items()}
    return sizes


def may_overflow(call: Call, wrong: torch.Tensor) -> bool:
    """Whether a twin's wider range could be why these values of ours are not its own."""
    floats = [x for name, x in call.tensors.items() if is_float(x) and name not in (*_NOT_TERMS, "out[0]")]
    if any(x.dtype is torch.float16 for x in floats) and not wrong.isfinite().any():
        return True
    return any((x.float().nan_to_num(torch.inf, neginf=0).abs() > _HUGE).any() for x in floats)


def _coarsest_eps(call: Call, outcome: Outcome) -> float:
    eps = max((torch.finfo(x.dtype).eps for x in filter(is_float, outcome.values())), default=0)
    return min(max(eps, _TF32_EPS if call.policy.tf32 else _FINEST_EPS), torch.finfo(torch.bfloat16).eps)


def _eps_of_terms(call: Call, result: torch.Tensor) -> float:
    if call.op.family in _ATOMIC:
        return torch.finfo(result.dtype).eps
    return _TF32_EPS if call.policy.tf32 and result.dtype is torch.float32 else FLOAT32_EPS


def _nudged_outcomes(call: Call) -> Iterator[Outcome]:
    """With each float argument in turn moved by a share of itself. A result then moves by that share of its terms."""
    wide = widened(call)
    generator = torch.Generator(next(iter(call.tensors.values())).device).manual_seed(0) if call.tensors else None

    def nudge(x: torch.Tensor) -> torch.Tensor:
        if not x.is_floating_point() or generator is None:
            return x
        noise = torch.empty(x.shape, dtype=x.dtype, device=generator.device).uniform_(-1, 1, generator=generator)
        return x.clone().mul_(1 + _NUDGE * (noise + noise.sign()).to(x.device))

    names = {name.partition("[")[0] for name, x in call.tensors.items() if x.is_floating_point()}
    for argument in call.op.overload._schema.arguments:
        if argument.name in names - _NOT_TERMS and not argument.is_out:
            for _ in range(_TRIALS if sums(call) else 1):
                nudged = tree_map_only(torch.Tensor, nudge, wide.arguments[argument.name])
                yield settled(call, wide._replace(arguments=wide.arguments | {argument.name: nudged}).run())


def widened(call: Call) -> Call:
    arguments = {
        name: x if isinstance(x, torch.Tensor) and is_number(x) else in_float64(x) for name, x in call.arguments.items()
    }
    if "half_to_float" in arguments:
        arguments["half_to_float"] = False
    return call._replace(arguments=arguments)


def _largest(x: torch.Tensor) -> Any:
    return x.double().abs().nan_to_num(0, 0, 0).max() if x.numel() else 0.0
