"""Autograd for a twin, which runs below the program's own autograd and must leave no trace in it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor


def gradients(function: Callable[..., Any], inputs: Sequence[Tensor | None], grads: Any) -> list[Any]:
    """Of `function(*inputs)`. An input that is None has None."""
    with (
        torch.inference_mode(False),  # which lets autograd's dispatch keys in again, and turns gradients on
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),  # a checkpoint counts what is saved
        torch.autograd.set_multithreading_enabled(False),  # only this thread's operators go to PyTorch's kernels
    ):
        leaves = [None if x is None else x.detach().requires_grad_() for x in inputs]
        found = iter(torch.autograd.grad(function(*leaves), [x for x in leaves if x is not None], grads))
    return [None if x is None else next(found) for x in inputs]
