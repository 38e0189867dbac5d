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
        self._options: dict[str, Any] = {} if config.do_sample else {"temperature": 0.0}
        self._bans: list[tuple[int, Tensor]] = []  # below a length, these tokens cannot be chosen
        self._unpenalized: int | None = None  # how many tokens the penalty skips, if there is one
        self._called = processors if asked[0] else self._absorb(LogitsProcessorList(processors), config, vocabulary)

    def _absorb(self, processors: Any, config: Any, vocabulary: int) -> Any:
        """Returns the leading processors that must still be called."""
        for cls, name in reversed(_WARPERS.items()) if config.do_sample else ():
            if processors and type(last := processors[-1]) is cls and _has_defaults(last):
                self._options[name] = getattr(processors.pop(), name)
        penalties = [x for x in processors if type(x) is _PENALTY]
        minimums = [x for x in processors if type(x) in _MINIMUM_LENGTHS]
        if penalties[1:] or len(penalties + minimums) < len(processors):
            return processors
        for penalty in penalties:
            self._options["repetition_penalty"], self._unpenalized = penalty.penalty, penalty.prompt_ignore_length or 0
        for x in minimums:
            length = x.min_length if hasattr(x, "min_length") else x.prompt_length_to_skip + x.min_new_tokens
            self._bans.append((length, x.eos_token_id[(x.eos_token_id >= 0) & (x.eos_token_id < vocabulary)].long()))
        return []

    def __call__(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        if self._called or self.scores is not None or self.logits is not None:
            logits = logits.to(torch.float32, copy=True)
            if self.logits is not None:
                self.logits += (logits,)
            logits = self._called(input_ids, logits) if self._called else logits
            if self.scores is not None:
                self.scores += (logits,)
        for length, tokens in self._bans:
            if input_ids.size(1) < length:
                logits = logits.index_fill(1, tokens.to(logits.device), -inf)
        previous = None if self._unpenalized is None else input_ids[:, self._unpenalized :]
        return sample(logits, previous_tokens=previous, **self._options)


def _has_defaults(warper: Any) -> bool:
    return getattr(warper, "filter_value", -inf) == -inf and getattr(warper, "min_tokens_to_keep", 1) == 1
