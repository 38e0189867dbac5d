"""Decides when each sequence ends. The end tokens and the length are tested on the host, which launches nothing."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria, StoppingCriteriaList


class Stopper:
    def __init__(self, criteria: list[Any], pad_token: Tensor | None, input_ids: Tensor) -> None:
        self._limits = [x for x in criteria if type(x) is MaxLengthCriteria]
        ends = [x.eos_token_id.cpu().flatten().tolist() for x in criteria if type(x) is EosTokenCriteria]
        self._ends = {token for tokens in ends for token in tokens}
        self._called = StoppingCriteriaList(
            [x for x in criteria if type(x) not in (MaxLengthCriteria, EosTokenCriteria)]
        )
        self._pad_token = pad_token if any([hasattr(x, "eos_token_id") for x in criteria]) else None
        self._finished = [False] * len(input_ids)
        self._finished_on_device: Tensor | None = None  # while none has
        self._readback = _Readback(input_ids)

    @property
    def max_length(self) -> int:
        return min([x.max_length for x in self._limits], default=sys.maxsize)

    def padded(self, tokens: Tensor) -> Tensor:
        if self._finished_on_device is None or self._pad_token is None:
            return tokens
        return torch.where(self._finished_on_device, self._pad_token, tokens)

    def start(self, input_ids: Tensor, tokens: Tensor, scores: Any) -> None:
        """Returns without waiting for the device."""
        self._readback.start(torch.cat([tokens, self._called(input_ids, scores)]) if self._called else tokens)

    def finish(self, input_ids: Tensor) -> tuple[Tensor, bool]:
        """Returns the last tokens on the host, and whether every sequence has ended."""
        batch, found = len(input_ids), self._readback.finish()
        values = found.tolist()
        stopped = values[batch:] or [False] * batch
        finished = [was or bool(stop) or x in self._ends for was, stop, x in zip(self._finished, stopped, values)]
        if all(finished) or input_ids.size(1) >= self.max_length:
            for limit in self._limits:
                limit(input_ids, None)  # it warns if the model's own maximum was passed
            return found[:batch], True
        if finished != self._finished:
            self._finished = finished
            self._finished_on_device = torch.tensor(finished, device="cpu").to(input_ids.device, non_blocking=True)
        return found[:batch], False


class _Readback:
    """Copies a tensor to the host. Waiting for it does not wait for work that was queued later."""

    def __init__(self, like: Tensor) -> None:
        self._event = torch.cuda.Event() if like.is_cuda else None

    def start(self, x: Tensor) -> None:
        self._copy = x.to("cpu", non_blocking=self._event is not None)
        if self._event:
            self._event.record()

    def finish(self) -> Tensor:
        if self._event:
            self._event.synchronize()
            return self._copy.clone()  # a streamer may keep it, and pinned memory is scarce
        return self._copy
