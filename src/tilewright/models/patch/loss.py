"""The fused forward of causal language models: it computes a training loss without materialising the logits."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.loss.loss_utils import ForCausalLMLoss

from tilewright.models.patch.linears import plain_linear, served
from tilewright.operators.cross_entropy import linear_cross_entropy

_NO_LOGITS = (
    "this training step has no logits, because tilewright.patch fused them into the loss. "
    "Use tilewright.patch(model, fuse_loss=False), or call the model without labels, or in eval mode"
)


@dataclass(eq=False)
class NoLogits:
    """A placeholder for the logits. ModelOutput would drop a None, which would shift the entries after it."""

    def __repr__(self) -> str:
        return f"<{_NO_LOGITS}>"

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(_NO_LOGITS)

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(_NO_LOGITS)

    __getitem__ = __len__ = __add__ = __sub__ = __mul__ = __truediv__ = _refuse
    __torch_function__ = classmethod(_refuse)  # type: ignore[arg-type, var-annotated]


torch.export.register_dataclass(NoLogits, serialized_type_name="tilewright.NoLogits")  # so that a graph may return it


def causal_lm(self: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("labels") is None or not (self.training and torch.is_grad_enabled()):
        return None
    head = plain_linear(self.lm_head)
    if head is None or not served(head[0]) or self.loss_function is not ForCausalLMLoss:
        return None
    return_dict = kwargs.pop("return_dict", None)
    output = type(self).forward(_HeadInTheLoss(self, *head), *args, return_dict=True, **kwargs)
    output["logits"] = NoLogits()
    return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


class _HeadInTheLoss:
    """A proxy for the model, whose `lm_head` passes the hidden states on to a fused `loss_function`.

    The stock forward runs on it, so all else, such as the routers' auxiliary loss, is still transformers' code.
    """

    def __init__(self, model: Any, weight: Tensor, bias: Tensor | None) -> None:
        self._model, self._weight, self._bias = model, weight, bias

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def lm_head(self, hidden: Tensor) -> Tensor:
        return hidden

    def loss_function(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **unused: Any,
    ) -> Tensor:
        hidden = logits.flatten(0, -2)
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        target = shift_labels.flatten().to(hidden.device)
        return linear_cross_entropy(
            hidden, self._weight, target, self._bias, ignore_index=ignore_index, num_items=num_items_in_batch
        )
