"""The fused forward of language models: a training step computes its loss without holding the logits."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tilewright.compat import saved_tensor_hooks
from tilewright.models.patch.installation import Fused
from tilewright.models.patch.logits import Logits, lazy_logits
from tilewright.models.patch.plain_layers import is_linear, plain_linear
from tilewright.models.patch.probing.dependencies import codes_in, home_of
from tilewright.models.patch.serving import unserved
from tilewright.models.patch.traced_loss import NoLogits as NoLogits  # where stored pickles look for it
from tilewright.models.patch.traced_loss import traced_loss_for
from tilewright.operators.tracing import is_traced
from tilewright.runtime.module_calls import note_fused, note_stock

_LOSSES = {"loss_function", "cross_entropy", "CrossEntropyLoss"}


def head_of(model: nn.Module) -> str | None:
    """The name of the layer whose results the forward may turn into a loss. A wrong guess costs only speed."""
    code = getattr(inspect.unwrap(type(model).forward), "__code__", None)
    names = {name for inner in codes_in(code) for name in inner.co_names} if code else set()
    criteria = {name for name, child in model.named_children() if isinstance(child, nn.CrossEntropyLoss)}
    if not names & (_LOSSES | criteria):
        return None
    if hasattr(model, "get_output_embeddings"):
        head = model.get_output_embeddings()  # type: ignore[operator]
    else:
        widening = [x for x in model.children() if isinstance(x, nn.Linear) and x.out_features > x.in_features]
        head = max(widening, key=lambda x: x.out_features, default=None)
    return next((name for name, module in model.named_modules() if module is head and is_linear(head)), None)


def with_fused_loss(forward: Callable[..., Any], model: nn.Module, head_name: str) -> Fused:
    parameters = list(inspect.signature(type(model).forward).parameters)[1:]
    labels_index = parameters.index("labels") if "labels" in parameters else None
    traced = traced_loss_for(model, head_name)

    def fused(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        has_labels = labels_index is None or kwargs.get("labels") is not None or len(args) > labels_index
        if not (has_labels and torch.is_grad_enabled()):
            note_stock("loss", "the call is not a training step with labels")
        elif not self.training:
            note_stock("loss", "the model is in eval mode, where the logits are kept; call model.train()")
        elif is_traced():
            if traced and (output := traced(self, args, kwargs)) is not None:
                return output
            note_stock("loss", "it was being traced")
        elif plain_linear(head := self.get_submodule(head_name)) is None:
            note_stock("loss", "the head has a hook or an adapter, or is not an nn.Linear")
        elif home_of(F.cross_entropy) != F.__name__:
            note_stock("loss", "F.cross_entropy was replaced")
        else:
            return _with_lazy_head(head, lambda: forward(self, *args, **kwargs))
        return forward(self, *args, **kwargs)

    return fused


def _with_lazy_head(head: Any, run: Callable[[], Any]) -> Any:
    """Another thread that calls the head meanwhile gets lazy logits too, which have the same values."""
    made: list[Logits] = []
    hooks = saved_tensor_hooks()

    def forward(input: Any) -> Tensor:
        is_checkpointed = saved_tensor_hooks() != hooks  # the backward would then run the stock head in its place
        if unserved(input, head.weight, head.bias) or input.ndim < 2 or not torch.is_grad_enabled() or is_checkpointed:
            return type(head).forward(head, input)
        made.append(lazy_logits(input, head.weight, head.bias))
        return made[-1]

    vars(head)["forward"] = forward
    try:
        output = run()
    finally:
        vars(head).pop("forward", None)
    if made and all([logits.formula.head.is_fused and logits.formula.head.value is None for logits in made]):
        note_fused()
    else:
        note_stock("loss", "the model needs its logits for more than a scale, a cap and a cross-entropy")
    return output
