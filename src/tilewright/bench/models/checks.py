"""What the model benchmarks share: the ways to run a model on our kernels, and the check of its result."""

from __future__ import annotations

import copy
import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from tilewright.bench.models.subjects import LLAMA, Subject
from tilewright.bench.runner import GIB, Bench, WrongResult, peak_bytes
from tilewright.compat import tree_leaves
from tilewright.models.patch import patch
from tilewright.runtime.ambient import without_cudnn_attention
from tilewright.runtime.report import report
from tilewright.runtime.switch import enabled

Way = Literal["enable", "patch and enable", "batch-invariant"]

_BF16_EPS = 2**-7  # stock's error in a single number, such as a loss, may be zero by chance
_NORM_TOLERANCE = 0.05


def ways_for(subject: Subject) -> list[Way]:
    patched: list[Way] = ["patch and enable", "batch-invariant"]
    return ["enable", *patched] if subject is LLAMA else patched


@contextmanager
def on_our_kernels(bench: Bench, model: Any, way: Way) -> Iterator[None]:
    changes = None if way == "enable" else patch(model)
    try:
        with enabled(bench.mode, batch_invariant=way == "batch-invariant", device=bench.device):
            yield
    finally:
        if changes:
            changes.undo()


def check_model(bench: Bench, name: str, model: Any, run: Callable[[Any], Any], way: Way) -> Reference:
    """Raises unless `run(model)` is about as accurate with our kernels as without."""
    reference = Reference(run(model), in_float32(model, run))
    with on_our_kernels(bench, model, way):
        report(reset=True)
        reference.check(name, run(model))
        if not report().ran:
            raise RuntimeError(f"{name} ran none of our kernels")
    return reference


def require_replay() -> None:
    """Raises if a patched `generate` has run transformers' own loop since the report was reset."""
    if (calls := report().modules.get("generate")) and calls.reasons:
        raise RuntimeError(f"generate was not replayed: {next(iter(calls.reasons))}")


class Reference(NamedTuple):
    stock: Any
    float32: Any

    def check(self, name: str, actual: Any) -> None:
        """Allows twice stock's error. It also compares the norms, which show a wrong scale that noise would hide."""
        for ours, stock, exact in zip(*map(tree_leaves, (actual, self.stock, self.float32)), strict=True):
            size = exact.norm()
            error, stock_error = (((x.float() - exact).norm() / size).item() for x in (ours, stock))
            drift, stock_drift = (abs(x.float().norm() / size - 1).item() for x in (ours, stock))
            if not (error <= 2 * stock_error + _BF16_EPS and drift <= 2 * stock_drift + _NORM_TOLERANCE):
                errors = f"{error:.1%}, and stock's by {stock_error:.1%}"
                raise WrongResult(f"{name}: our result of {list(exact.shape)} differs from float32 by {errors}")


def loss_and_gradients(model: Any, forward: Callable[[], Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Dropout draws the same masks on each call, and the model is left without gradients."""
    torch.manual_seed(0)
    model.zero_grad()  # an earlier step or a failed rival may have left some
    (loss := forward()).backward()
    gradients = [x.grad for x in model.parameters() if x.grad is not None]
    model.zero_grad()
    return loss.detach(), gradients


def loss_and_gradient_norm(model: Any, forward: Callable[[], Tensor]) -> Tensor:
    loss, gradients = loss_and_gradients(model, forward)
    norms = [torch.linalg.vector_norm(x, dtype=torch.float32) for x in gradients]
    return torch.stack([loss.float(), torch.stack(norms).norm()])


def check_step(name: str, actual: Tensor, expected: Tensor, tolerance: float = _NORM_TOLERANCE) -> None:
    """Compares two results of `loss_and_gradient_norm`."""
    if not torch.allclose(actual, expected, rtol=tolerance):
        raise WrongResult(f"{name}: the loss and the gradient's norm are {actual.tolist()}, not {expected.tolist()}")


def peak_gib(step: Callable[[], Any], device: str) -> float:
    """The peak of all allocated memory, weights included. PyTorch does not track it on a CPU."""
    return float("nan") if device == "cpu" else (torch.cuda.memory_allocated() + peak_bytes(step)) / GIB


def float32_reference(model: Any, run: Callable[[Any], Any]) -> Reference:
    """For inference. It copies no model, so it also serves one that fills the card."""
    with without_cudnn_attention():
        stock = run(model)
        with _widened(model):
            return Reference(stock, run(model))


@contextmanager
def _widened(model: Any) -> Iterator[None]:
    """A module's weights are float32 while it runs."""

    def set_weights(weights: dict[str, Tensor], dtype: torch.dtype | None, module: Any, *_: Any) -> None:
        for name, weight in weights.items():
            module.get_parameter(name).data = weight.to(dtype)

    with ExitStack() as stack:
        stack.callback(model.set_experts_implementation, model.get_experts_implementation())
        model.set_experts_implementation("eager")
        for module in model.modules():
            if weights := {name: x.data for name, x in module.named_parameters(recurse=False)}:
                stack.enter_context(module.register_forward_pre_hook(partial(set_weights, weights, torch.float32)))
                stack.enter_context(module.register_forward_hook(partial(set_weights, weights, None), always_call=True))
        yield


def in_float32(model: Any, run: Callable[[Any], Any]) -> Any:
    """`run` on a float32 copy of the model."""
    twin = copy.deepcopy(model).float()
    twin.set_experts_implementation("eager")
    if twin.training and twin.supports_gradient_checkpointing:  # float32 attention would keep every layer's scores
        twin.gradient_checkpointing_enable()
    result = run(twin)
    del twin
    gc.collect()  # otherwise the copy could count in the peak memory
    return result
