"""Calls that between them launch every kernel of PyTorch's operators, for the target matrix and the sanitizers."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from tilewright.imports import import_submodules

_GENERATOR = np.random.default_rng(0)


class Maker(NamedTuple):
    """Makes a case's tensors. Values come from the host, so that only our kernels run on the GPU."""

    device: str

    def __call__(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        if self.device == "meta":
            return torch.empty(shape, dtype=dtype, device="meta")
        return torch.rand(shape).to(dtype).to(self.device)

    def ids(self, below: int, *shape: int) -> torch.Tensor:
        if self.device == "meta":
            return self(*shape, dtype=torch.int64)
        # NumPy's, because a dry run on the CPU would leave PyTorch's numbers unwritten, and some cases read theirs.
        return torch.from_numpy(_GENERATOR.integers(below, size=shape)).to(self.device)


Case = Callable[[Maker], object]
CASES: dict[str, Case] = {}


def case(function: Case) -> Case:
    """Its sizes should be small and awkward, since it also runs interpreted and under the sanitizers."""
    CASES[function.__name__.replace("_", " ")] = function
    return function


import_submodules(__name__)
