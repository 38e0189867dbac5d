"""Runs one call of our own functions, and holds its results and gradients to the plain formula's.

`verify` checks each operator on the arguments that it got, which leaves out the Python between the operators.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from support.layers import own_calls
from torch.utils._pytree import tree_leaves, tree_map_only

import tilewright as tw
from fuzzing.conditions import Margins, Result, policy
from fuzzing.draw import MOST_ELEMENTS, Draw
from fuzzing.own_calls import FUNCTIONS, WITHOUT_GRADIENTS, for_training
from fuzzing.shapes import Arguments
from tilewright.core.tolerance import in_float64, is_float

Outcome = dict[str, torch.Tensor]

_DTYPES = (*[torch.bfloat16] * 4, torch.float16, torch.float16, torch.float32, torch.float32, torch.float64)
_CONSTANTS = ("cos", "sin", "mask")
_OTHER_SAMPLES = 8
# Of a tensor's largest element. 16-bit floats are rounded a few times on the way, and a wider sum drifts.
_SHARES = {torch.bfloat16: 2.0**-6, torch.float16: 2.0**-9, torch.float32: 2.0**-14, torch.float64: 2.0**-40}
_TF32_SHARE = 2.0**-7  # tensor cores cut each operand short, so the errors of a chain of products add up


def run(d: Draw) -> Result:
    function = FUNCTIONS[d.pair.family]
    arguments, leaves = _arguments(d)
    with policy(d, True, function.multiplies_matrices, trains=bool(leaves)) as switch:
        margins, calls = Margins([arguments.get("out")]), own_calls()
        try:
            with tw.enabled(include=(), **switch):
                ours = _outcome(d, function.ours, arguments, leaves)
        except tw.InapplicableConstraint:
            return Result(0)
        except Exception as error:
            return Result(0, f"{d.pair.family} raises {error!r}: {d.choices}")
        fault = "it wrote outside its output" if margins.were_written() else _difference(d, ours, arguments, leaves)
    return Result(0, f"{d.pair.family}: {fault}\n{d.choices}") if fault else Result(own_calls() > calls)


def _arguments(d: Draw) -> tuple[Arguments, list[str]]:
    """And the names of those whose gradients are wanted."""
    d.dtypes = _DTYPES
    if d.device != "cpu":
        d.elements = MOST_ELEMENTS  # there are few themes, and a small one would leave most tiles unmet
    arguments = FUNCTIONS[d.pair.family].arguments(d)
    if d.pair.family in WITHOUT_GRADIENTS or not d.pick("gradients", (True, False)):
        return arguments, []
    arguments = for_training(arguments)
    names = [name for name, x in arguments.items() if is_float(x) and name not in _CONSTANTS]
    frozen = d.pick("frozen", [None, *names[1:]], costly=True, usually=0.6)
    return arguments, [name for name in names if name != frozen]


def _outcome(d: Draw, function: Callable[..., Any], arguments: Arguments, leaves: list[str]) -> Outcome:
    inputs = {name: arguments[name].detach().requires_grad_() for name in leaves}
    outcome = {f"result {place}": x for place, x in enumerate(tree_leaves(function(**arguments | inputs)))}
    if roots := {name: x for name, x in outcome.items() if x.requires_grad}:
        incoming = [d.view(f"{name}'s gradient", x.shape, shared=False).to(x.dtype) for name, x in roots.items()]
        gradients = torch.autograd.grad(list(roots.values()), list(inputs.values()), incoming, materialize_grads=True)
        outcome |= {f"{name}'s gradient": x for name, x in zip(leaves, gradients)}
    return {name: x.detach() for name, x in outcome.items()}


def _references(d: Draw, arguments: Arguments, leaves: list[str]) -> tuple[Outcome, Outcome, Outcome]:
    """The formula's outcome, that in float64, and the error that each of our tensors may have."""
    plain = FUNCTIONS[d.pair.family].plain
    # PyTorch's own handling of odd layouts is not on trial.
    arguments = tree_map_only(torch.Tensor, lambda x: x.clone(memory_format=torch.contiguous_format), arguments)
    wide = {name: x if isinstance(x, tuple) else in_float64(x) for name, x in arguments.items()}  # but packed weights
    stock, exact = (_outcome(d, plain, given, leaves) for given in (arguments, wide))
    dtypes = {x.dtype for x in (*arguments.values(), *stock.values()) if is_float(x)}
    share = max(_SHARES.get(dtype, 0) for dtype in dtypes)
    if torch.backends.cuda.matmul.fp32_precision == "tf32" and d.dtype() is torch.float32:
        share = max(share, _TF32_SHARE)
    # A tensor may be zero only because its terms cancel, as k's gradient is when there is one key.
    terms = torch.stack([_largest(x).double() * ("gradient" in name) for name, x in exact.items()]).max().clamp(min=1)
    least = min(share, _SHARES[torch.float32]) * terms
    allowed = {name: 2 * _largest(stock[name] - x) + share * _largest(x) + least for name, x in exact.items()}
    allowed = {name: x * exact[name].is_floating_point() for name, x in allowed.items()}
    return stock, exact, allowed


def _difference(d: Draw, ours: Outcome, arguments: Arguments, leaves: list[str]) -> str | None:
    """The formula runs after us, and so it also shows an input that we overwrote."""
    stock, exact, allowed = _references(d, arguments, leaves)
    found, expected = ({name: (x.dtype, list(x.shape)) for name, x in outcome.items()} for outcome in (ours, stock))
    if found != expected:
        return f"it gives {found}, and the formula {expected}"

    def wrong(name: str) -> torch.Tensor:
        return ~((ours[name] - exact[name]).abs() <= allowed[name]) & ~(ours[name].isnan() & exact[name].isnan())

    # In a small tensor the sums may cancel, and the formula's errors vanish, by chance. Other values show their size.
    for sample in range(1, _OTHER_SAMPLES + 1):
        if not torch.stack([wrong(name).any() for name in ours]).any():
            return None
        other = Draw(d.pair, d.device, d.twist, sample)
        allowed = {name: x.maximum(allowed[name]) for name, x in _references(other, *_arguments(other))[2].items()}
    for name in ours:
        if len(places := wrong(name).nonzero()):
            got, baseline, reference = (outcome[name][tuple(places[0])].item() for outcome in (ours, stock, exact))
            return (
                f"{name} differs by over {allowed[name]:.2g} in {len(places):,} of {ours[name].numel():,} elements. "
                f"At {places[0].tolist()} it is {got}, and the formula's is {baseline} ({reference} in float64)"
            )
    return None


def _largest(x: torch.Tensor) -> torch.Tensor:
    return x.abs().nan_to_num(0, 0, 0).max() if x.numel() else x.new_zeros(())
