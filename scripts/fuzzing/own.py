"""Runs a sample of one of our own operators, forward and backward, under `tilewright.verify`."""

from __future__ import annotations

import torch
from declared_cases import DECLARED, differentiable
from torch.utils._pytree import tree_leaves

import tilewright as tw
from fuzzing.conditions import Margins, Result, policy
from fuzzing.draw import MOST_ELEMENTS, Draw
from tilewright.operators.define import Declaration

FUNCTIONS = {f"tw.{op.name}": op for op in DECLARED.values() if op.declaration.has("sample")}
_DTYPES = (*[torch.bfloat16] * 4, torch.float16, torch.float16, torch.float32, torch.float32, torch.float64)


def run(d: Draw) -> Result:
    operator, d.dtypes = FUNCTIONS[d.pair.family], _DTYPES
    if d.device != "cpu":
        d.elements = MOST_ELEMENTS  # there are few themes, and a small one would leave most tiles unmet
    d.trains = operator.declaration.has("backward") and d.pick("gradients", (True, False))
    call = operator.declaration.sample(d)
    margins = Margins([getattr(call, name) for name, kind in operator.types.items() if "!" in kind])
    with policy(d, True, operator.op.multiplies_matrices, trains=d.trains) as switch:
        try:
            with tw.verify(include=(), **switch) as verification:
                _forward_and_backward(d, call)
        except tw.InapplicableConstraint:
            return Result(0)
        except Exception as error:
            return Result(0, f"{verification.mismatch or f'{d.pair.family} raises {error!r}'}\n{d.choices}")
    if margins.were_written():
        return Result(0, f"{d.pair.family} wrote outside its output: {d.choices}")
    if broken := [reason for reason in verification.unchecked if "overflows" not in reason]:
        return Result(0, f"{d.pair.family} is not checked: {broken[0]}\n{d.choices}")
    return Result(bool(verification.agreed))


def _forward_and_backward(d: Draw, call: Declaration) -> None:
    names = differentiable(call) if d.trains else []
    frozen = d.pick("frozen", [None, *names[1:]], costly=True, usually=0.6)
    leaves = {name: getattr(call, name).detach().requires_grad_() for name in names if name != frozen}
    results = tree_leaves(call.call(*(vars(call) | leaves).values()))
    if roots := [x for x in results if x is not None and x.requires_grad]:
        grads = [d.view(f"gradient {place}", x.shape, shared=False).to(x.dtype) for place, x in enumerate(roots)]
        torch.autograd.grad(roots, list(leaves.values()), grads, allow_unused=True)
