"""Gives TRL's trainers our log-probabilities for a patched model.

They call the backbone themselves, and then one autograd function of their own. Its name in their module is the only way
in, so a stand-in takes that name, and passes on every call that is not for a patched model.
"""

from __future__ import annotations

import inspect
import sys
from functools import cache, cached_property
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.imports import after_import
from tilewright.models.patch.installation import is_patched
from tilewright.models.patch.probing.probe import agree
from tilewright.models.patch.probing.recognizer import in_isolation
from tilewright.models.patch.serving import unserved
from tilewright.operators.checks import autocast_dtype
from tilewright.runtime import readiness
from tilewright.runtime.module_calls import counts_for

_NAME = "_ChunkedLogProbFunction"
_RESULTS = {"log_probs": 0, "entropy": 1, "log_sum_sq_probs": 3, "mean_logits": 2, "is_top1": 4}  # places in a Summary
_TENSORS = ("hidden", "weight", "targets", "bias")
_NUMBERS = ("temperature", "final_logit_softcapping", "logit_scale")
_UNDERSTOOD = {"ctx", *_TENSORS, *_NUMBERS, "chunk_size", "outputs"}


@cache
def serve_trl() -> None:
    after_import("trl.trainer.utils", _install)


def _install(utils: ModuleType) -> None:
    if hasattr(utils, _NAME):
        setattr(utils, _NAME, _LogProbs(getattr(utils, _NAME)))


class _LogProbs:
    def __init__(self, stock: Any) -> None:
        self._stock, self._signature = stock, inspect.signature(stock.forward)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stock, name)

    def apply(self, *args: Any) -> Any:
        model = None if torch.compiler.is_compiling() else sys._getframe(1).f_locals.get("self")
        if not (isinstance(model, nn.Module) and any(map(is_patched, [model, *model.children()]))):
            return self._stock.apply(*args)
        bound = self._signature.bind(None, *args)
        bound.apply_defaults()
        reason = readiness.defers_module(model) or self._obstacle(bound.arguments)
        counts_for("log_probs", "TRL's log-probabilities")[reason] += 1
        return self._stock.apply(*args) if reason else self._ours(bound.arguments)

    def _obstacle(self, given: dict[str, Any]) -> str | None:
        if not self._result_count:
            return "this release of TRL computes them in another way"
        if other := next((name for name, x in given.items() if name not in _UNDERSTOOD and x is not None), None):
            return f"it was given `{other}`"
        if hasattr(given["weight"], "ds_id"):
            return "DeepSpeed shards the head"
        return unserved(given["hidden"], given["weight"], given["bias"])

    def _ours(self, given: dict[str, Any]) -> tuple[Tensor | None, ...]:
        from tilewright.operators.log_probs import summarize  # every `patch` imports this file, and few users have TRL

        hidden, weight, targets, bias = map(given.__getitem__, _TENSORS)
        dtype = autocast_dtype(hidden)
        weight, bias = weight.to(dtype), None if bias is None else bias.to(dtype)
        summary = summarize(hidden, weight, targets, bias, *map(given.__getitem__, _NUMBERS))
        wanted = {"log_probs", *given["outputs"]}
        results = [summary[place] if name in wanted else None for name, place in _RESULTS.items()]
        return *results, *[None] * (self._result_count - len(results))

    @cached_property
    def _result_count(self) -> int:
        """Of TRL's function, or 0 if it does not give our results. Later releases have more, which are then None."""
        try:
            return in_isolation(self._probe)
        except Exception:
            return 0

    def _probe(self) -> int:
        from tilewright.operators.log_probs import plain_summary, transform_of

        hidden, weight, bias = [torch.arange(float(n)).square().sin() for n in (12, 28, 7)]
        hidden, weight = hidden.view(3, 4), weight.view(7, 4)
        logits = hidden @ weight.T + bias
        targets, numbers = torch.stack([logits[0].argmax(), *logits[1:].argmin(1)]), (0.7, 1.5, 2.0)
        given = dict(zip(_TENSORS + _NUMBERS, (hidden, weight, targets, bias, *numbers)))
        bound = self._signature.bind(None, **given, chunk_size=4, outputs=tuple(_RESULTS))
        results = self._stock.apply(*bound.args[1:])
        summary = plain_summary(logits, targets, -100, transform_of(*numbers))
        expected = [*[summary[place] for place in _RESULTS.values()], *[None] * (len(results) - len(_RESULTS))]
        return len(results) if agree(results, expected, slack=10) else 0
