"""The derivatives of references, and those that our functions lack, which must raise and not be zero in silence."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.compat import is_forward_ad_active


def reference_gradients(function: Callable[..., Any], inputs: Sequence[Tensor], grads: Sequence[Any]) -> Sequence[Any]:
    """Of `function(*inputs)`, given its results' gradients or None. The program's own autograd does not notice."""
    with (
        torch.inference_mode(False),  # which lets autograd's dispatch keys in again, and turns gradients on
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),  # a checkpoint counts what is saved
        torch.autograd.set_multithreading_enabled(False),  # only this thread's operators go to PyTorch's kernels
    ):
        leaves = [x.detach().requires_grad_() for x in inputs]
        results = function(*leaves)
        pairs = zip([results] if isinstance(results, Tensor) else results, grads)
        roots, given = zip(*[(x, grad.to(x.dtype)) for x, grad in pairs if grad is not None and x.requires_grad])
        return torch.autograd.grad(roots, leaves, given, materialize_grads=True)


def refuse_tangents(owner: str, arguments: Iterable[Any]) -> None:
    if is_forward_ad_active() and any(map(_has_tangent, arguments)):
        raise RuntimeError(f"{owner} has no forward-mode derivative")


def refuse_second_derivative(owner: str) -> None:
    """For a backward, where gradients are on only under `create_graph`."""
    if torch.is_grad_enabled():
        raise RuntimeError(f"{owner} has no second derivative, so no create_graph=True")


def _has_tangent(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and forward_ad.unpack_dual(x).tangent is not None
