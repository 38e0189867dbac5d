"""Runs the cases that our own operators declare, at a model's sizes or at small awkward ones."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright.core.tolerance import is_float
from tilewright.operators import define_operators
from tilewright.operators.cases import Case, Sampler
from tilewright.operators.define import DECLARED, Declaration

T = TypeVar("T")

define_operators()
CASES = {case.name: (op.declaration, case) for op in DECLARED.values() for case in op.declaration.cases}


class Preset(Sampler):
    """Makes a Case's choices. Values are made on the host, so that only our kernels run on the GPU."""

    def __init__(self, case: Case, device: str, fp8: torch.dtype | None = torch.float8_e4m3fn) -> None:
        self.device, self.trains, self.fp8, self._choices = device, case.trains, fp8, case.choices

    def pick(self, name: str, options: Sequence[T], *, costly: bool = False, usually: float = 0) -> T:
        return self._choices.get(name, options[0])

    def size(self, name: str, most: float | None = None, *, least: int = 0, costly: bool = True) -> Any:
        size = self._choices.get(name, 2)
        return size[self.device != "meta"] if isinstance(size, tuple) else size

    def shape(self, least_rank: int = 0) -> torch.Size:
        return torch.Size(self.size("shape") if "shape" in self._choices else (2, 2))

    def view(self, name: str, shape: Sequence[int], dtype: torch.dtype | None = None, *, spread: float = 1) -> Tensor:
        values = torch.randn(tuple(shape), device="meta" if self.device == "meta" else "cpu") * spread
        return (values > 0 if dtype is torch.bool else values).to(dtype or self.dtype()).to(self.device)

    def indices(self, name: str, shape: Sequence[int], low: int, high: int, *, narrow: bool = True) -> Tensor:
        return torch.randint(low, high, tuple(shape), device="meta" if self.device == "meta" else "cpu").to(self.device)


def differentiable(call: Declaration) -> list[str]:
    """The names of the arguments that have a gradient."""
    names = call.call.tensor_names if call.has("backward") else []
    return [name for name in names if is_float(getattr(call, name)) and name not in call.constants]


def train(function: Callable[..., Any], *inputs: Tensor) -> Sequence[Tensor]:
    with torch.enable_grad():
        results = [x for x in tree_leaves(function(*[x.requires_grad_() for x in inputs])) if x.requires_grad]
        grads = [torch.empty_like(x) if x.is_meta else torch.rand(x.shape).to(x.dtype).to(x.device) for x in results]
        return torch.autograd.grad(results, inputs, grads)


def prepared(name: str, device: str, fp8: torch.dtype | None = torch.float8_e4m3fn) -> Callable[[], object]:
    """The case as a function, with its arguments made beforehand."""
    declaration, case = CASES[name]
    call = declaration.sample(Preset(case, device, fp8))
    leaves = [getattr(call, name) for name in differentiable(call)] if case.trains else []

    def forward(*_: Tensor) -> Any:
        return call.call(*call.call.arguments_of(call))

    def run() -> object:
        with tw.gemm.constraints(**case.pins):
            return train(forward, *leaves) if leaves else forward()

    return run
