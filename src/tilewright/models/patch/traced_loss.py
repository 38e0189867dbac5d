"""The fused loss under torch.compile and torch.export, whose graphs cannot hold lazy logits.

It serves a forward that passes its head's result straight to transformers' causal loss.
"""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.models.patch.plain_layers import plain_linear
from tilewright.models.patch.probing.probe import ARITHMETIC, Mismatch, Probe
from tilewright.models.patch.probing.recognizer import Recognizer
from tilewright.models.patch.rewriting import flow, source
from tilewright.models.patch.serving import unserved
from tilewright.operators.cross_entropy import linear_cross_entropy

_NO_LOGITS = (
    "this compiled training step has no logits, because tilewright.patch fused them into the loss. "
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


def _find_form(probe: Probe) -> bool:
    probe.operators = ARITHMETIC | {"pad", "cross_entropy"}
    logits, labels = 8 * probe.random(2, 5, 7), torch.tensor([[1, 2, -100, 3, 6], [0, 0, 5, 4, 1]])

    def reference(logits: Tensor, labels: Tensor, size: int, **options: Any) -> Tensor:
        target, count = _target(labels, options.get("shift_labels"), -100), options.get("num_items_in_batch")
        loss = F.cross_entropy(logits.flatten(0, 1), target, reduction="sum" if count else "mean")
        return loss / (count or 1)

    cases: list[dict[str, Any]] = [{}, {"num_items_in_batch": 3}, {"shift_labels": labels}]
    if not all([probe.matches(reference, logits, labels, 7, **options) for options in cases]):
        raise Mismatch("it is not the causal loss")
    return True


_LOSS_FUNCTIONS = Recognizer(_find_form)


def traced_loss_for(model: Any, head_name: str) -> Callable[..., Any] | None:
    function = source.undecorated(type(model).forward)
    tree = source.tree_of(function) if function and head_name == "lm_head" else None
    if tree is None or not _only_passes_logits_on(tree) or not hasattr(model, "loss_function"):
        return None
    return None if isinstance(_LOSS_FUNCTIONS.learn(model.loss_function), str) else _traced_loss


def _only_passes_logits_on(tree: ast.FunctionDef) -> bool:
    """Whether the head's result goes to `self.loss_function` and to the output, and nowhere else."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    losses = [call for call in calls if ast.unparse(call.func) == "self.loss_function"]
    outputs = [node.value for node in ast.walk(tree) if isinstance(node, ast.Return) and node.value in calls]
    passed = [x.value for call in [*losses, *outputs] for x in call.keywords if x.arg == "logits"]
    passed += [x for call in losses for x in call.args[:1]]
    for statement in tree.body:
        match statement:
            case ast.Assign([ast.Name(name)], ast.Call(func)) if ast.unparse(func) == "self.lm_head":
                is_only_use = ast.unparse(tree).count("self.lm_head") == flow.written(tree).count(name) == 1
                return (
                    is_only_use and len(losses) == 1 and len(passed) == 2 and set(flow.reads(tree, name)) == set(passed)
                )
    return False


def _traced_loss(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Returns None if the stock forward must run."""
    head = plain_linear(self.lm_head)
    if head is None or unserved(*head) or kwargs.get("labels") is None:
        return None
    if isinstance(_LOSS_FUNCTIONS.form(self.loss_function), str):
        return None
    return_dict = kwargs.get("return_dict")
    output = type(self).forward(_HeadInTheLoss(self, *head), *args, **{**kwargs, "return_dict": True})
    output["logits"] = NoLogits()
    return output if (self.config.return_dict if return_dict is None else return_dict) else output.to_tuple()


def _target(labels: Tensor, shift_labels: Tensor | None, ignore_index: int) -> Tensor:
    return (F.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else shift_labels).flatten()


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
        target = _target(labels, shift_labels, ignore_index).to(hidden.device)
        return linear_cross_entropy(
            hidden, self._weight, target, self._bias, ignore_index=ignore_index, num_items=num_items_in_batch
        )
