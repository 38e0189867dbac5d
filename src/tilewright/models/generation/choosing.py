"""Turns logits into tokens. The processors that our sampler has become its options, and the others are called."""

from __future__ import annotations

from math import inf
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import LogitsProcessorList

from tilewright.operators.sample import sample

# In the order in which both `generate` and our sampler apply them.
_WARPERS = {
    transformers.TemperatureLogitsWarper: "temperature",
    transformers.TopKLogitsWarper: "top_k",
    transformers.TopPLogitsWarper: "top_p",
    transformers.MinPLogitsWarper: "min_p",
}
_PENALTY = transformers.RepetitionPenaltyLogitsProcessor
_MINIMUM_LENGTHS = (transformers.MinLengthLogitsProcessor, transformers.MinNewTokensLengthLogitsProcessor)


class Chooser:
    """scores, logits: those of each step so far, or None if they were not asked for."""

    def __init__(self, processors: Any, config: Any, vocabulary: int) -> None:
        asked = [config.return_dict_in_generate and flag for flag in (config.output_scores, config.output_logits)]
        self.scores, self.logits = [() if flag else None for flag in asked]  # type: Any, Any
        self._greedy: dict[str, Any] = {} if config.do_sample else {"temperature": 0.0}
        self._warpers: dict[str, Any] = {}  # by their option. It is read at each step, since a user may change it
        self._penalty: Any = None
        self._bans: list[tuple[Any, Tensor]] = []  # each minimum length, and the tokens that it holds back
        self._called = processors if asked[0] else self._absorb(LogitsProcessorList(processors), vocabulary)

    def _absorb(self, processors: Any, vocabulary: int) -> Any:
        """Returns the leading processors that must still be called."""
        for cls, name in () if self._greedy else reversed(_WARPERS.items()):
            if processors and type(last := processors[-1]) is cls and _is_usual(last, name):
                self._warpers[name] = processors.pop()
        penalties = [x for x in processors if type(x) is _PENALTY and _is_usual(x, "penalty")]
        minimums = [x for x in processors if type(x) in _MINIMUM_LENGTHS]
        if penalties[1:] or len(penalties + minimums) < len(processors):
            return processors
        self._penalty = next(iter(penalties), None)
        self._bans = [(x, x.eos_token_id[(x.eos_token_id >= 0) & (x.eos_token_id < vocabulary)]) for x in minimums]
        return []

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        if self._called or self.scores is not None or self.logits is not None:
            wide = logits.to(torch.float32, copy=True)
            if self.logits is not None:
                self.logits += (wide,)
            if self._called:  # otherwise the sampler reads the model's dtype, for which it is likely to be compiled
                logits = wide = self._called(input_ids, wide)
            if self.scores is not None:
                self.scores += (wide,)
        for x, tokens in self._bans:
            length = x.min_length if hasattr(x, "min_length") else x.prompt_length_to_skip + x.min_new_tokens
            if input_ids.size(1) < length:
                logits = logits.index_fill(1, tokens.to(logits.device, torch.int64), -inf)
        options = self._greedy | {name: getattr(warper, name) for name, warper in self._warpers.items()}
        if penalty := self._penalty:
            previous = _penalised(input_ids.long(), penalty.prompt_ignore_length, logits.size(1))
            options |= {"repetition_penalty": penalty.penalty, "previous_tokens": previous}
        return sample(logits.float() if logits.dtype is torch.float64 else logits, **options)


def _penalised(input_ids: Tensor, skipped: int | Tensor | None, vocabulary: int) -> Tensor:
    """A tensor gives each row's padding. The sampler ignores a token beyond the vocabulary."""
    if not isinstance(skipped, Tensor):
        return input_ids[:, skipped:]
    is_skipped = torch.arange(input_ids.size(1), device=input_ids.device) < skipped.to(input_ids.device)[:, None]
    return input_ids.masked_fill(is_skipped, vocabulary)


def _is_usual(processor: Any, option: str) -> bool:
    has_defaults = getattr(processor, "filter_value", -inf) == -inf and getattr(processor, "min_tokens_to_keep", 1) == 1
    return has_defaults and getattr(processor, option) < inf
