"""Gives the logits after each new token: by replaying a step where it can, and by the model's forward where not."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from tilewright.models.generation import caches, graphs
from tilewright.models.generation.guard import autocast_dtype_of
from tilewright.models.generation.inputs import StepInputs, step_inputs
from tilewright.models.generation.pages import Pages
from tilewright.models.generation.program import Unreplayable
from tilewright.models.generation.step import Step


class Decoder:
    """A step counts only once it is accepted. `reason` is why some step ran the forward, if one did."""

    def __init__(self, model: Any, model_kwargs: dict[str, Any], max_length: int, keeps_cache: bool) -> None:
        """`model_kwargs` are those after the prefill. `keeps_cache` says whether the cache may be needed again."""
        self.model_kwargs, self.reason = model_kwargs, None  # type: dict[str, Any], str | None
        self._model, self._max_length, self._keeps_cache = model, max_length, keeps_cache
        self._replay: _Replay | None = None

    def may_run_ahead(self) -> bool:
        """Whether a step can be dropped. A recurrent state cannot be restored, and a table of positions has an end."""
        replay = self._replay
        return replay is not None and not (self._keeps_cache and replay.step.states) and replay.steps < replay.room

    def logits_after(self, input_ids: Tensor) -> Tensor:
        if self._replay is None and self.reason is None:
            try:
                self._replay = _Replay(self._model, input_ids, self.model_kwargs, self._max_length, self._keeps_cache)
            except Unreplayable as refusal:
                self.reason = str(refusal)
        return self._replay.logits_after(input_ids) if self._replay else self._forward(input_ids)

    def accept(self) -> None:
        if replay := self._replay:
            replay.pages.filled += 1
            replay.steps += 1

    def is_stale(self, length: int) -> bool:
        """Call it after user code. If that changed what the step depends on, the forward runs from now on."""
        if not (replay := self._replay):
            return False
        if length < self._max_length and replay.pages.is_current() and graphs.is_current(self._model, replay.lease):
            return False
        self._keeps_cache = True
        self.reason = "the model, its cache, its maximum length or the switch changed during the call"
        self.close()
        for _ in range(replay.steps):
            self.model_kwargs = self._model._update_model_kwargs_for_generation({}, self.model_kwargs)
        return True

    def close(self) -> None:
        replay, self._replay = self._replay, None
        if replay:
            try:
                if self._keeps_cache:
                    replay.write_back()
            finally:
                graphs.give_back(self._model, replay.lease)

    def _forward(self, input_ids: Tensor) -> Tensor:
        model = self._model
        inputs = model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **self.model_kwargs)
        outputs = model(**inputs, return_dict=True)
        self.model_kwargs = model._update_model_kwargs_for_generation(outputs, self.model_kwargs)
        return outputs.logits[:, -1]


class _Replay:
    def __init__(
        self, model: Any, input_ids: Tensor, model_kwargs: dict[str, Any], max_length: int, keeps_cache: bool
    ) -> None:
        self._cache, (batch, length), self.steps = cache_in(model_kwargs), input_ids.shape, 0
        if reason := caches.obstacle_in_cache(self._cache):
            raise Unreplayable(reason)
        if not keeps_cache and (dtype := autocast_dtype_of(model)):
            caches.narrow(self._cache, dtype)
        inputs = step_inputs(model, input_ids, self._cache, model_kwargs, max_length - 1)
        self.lease = graphs.take(model, self._cache, inputs, batch)
        try:
            self._load(inputs, batch, max_length - length)
        except Unreplayable:
            graphs.give_back(model, self.lease)
            raise
        limit = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None) or sys.maxsize
        position = self.step.locator.position if inputs.positions is None else inputs.positions.max()
        self.room = limit - int(position)  # in steps

    def _load(self, inputs: StepInputs, batch: int, steps: int) -> None:
        if isinstance(step := self.lease.step, str):
            raise Unreplayable(step)
        self.pages = Pages(self._cache, inputs.mask, step.locator, steps, self.lease.weight_bytes)
        self.step: Step = step
        self._tokens, self._states = step.tokens[:batch], [x[:batch] if x.ndim else x for x in step.states]
        if inputs.positions is not None:
            step.positions[..., batch:, :] = 0
            step.positions[..., :batch, :] = inputs.positions
        if not step.holds_for(steps):
            raise Unreplayable("its positions may reach a length at which its decode step changes")
        for name, types in inputs.token_types.items():
            step.token_types[name][:batch] = types
        for ours, theirs in zip(self._states, caches.states_of(self._cache)):
            ours.copy_(theirs)

    def logits_after(self, input_ids: Tensor) -> Tensor:
        self.pages.make_room()
        self._tokens.copy_(input_ids[:, -1:])
        return self.step.run()[: len(input_ids)]

    def write_back(self) -> None:
        self.pages.flush()
        for ours, theirs in zip(self._states, caches.states_of(self._cache)):
            theirs.copy_(ours)


def cache_in(model_kwargs: dict[str, Any]) -> Any:
    """Its name depends on the model, and on the release of transformers."""
    found = [model_kwargs.get(name) for name in ("cache", "past_key_values", "cache_params")]
    return next((cache for cache in found if cache is not None), None)
