"""What a replay needs of transformers' cache: its form, its recurrent states, and a stand-in to record a step with."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, cache_utils

from tilewright.models.generation.program import Unreplayable
from tilewright.operators.checks import autocast_dtype

_LAYERS = {
    *("DynamicLayer", "DynamicSlidingWindowLayer", "DummyLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
}
_STATES = ("conv_states", "recurrent_states")
_FLAGS = ("sliding_window", "has_previous_state", "is_conv_states_initialized", "is_recurrent_states_initialized")


def obstacle_in_cache(cache: Any) -> str | None:
    if type(cache) is not DynamicCache:
        return "it has no cache" if cache is None else f"its cache is a {type(cache).__name__}"
    if cache.offloading:
        return "its cache is offloaded"
    for layer in cache.layers:
        if type(layer).__name__ not in _LAYERS or type(layer).__module__ != cache_utils.__name__:
            return f"its cache has a {type(layer).__name__}"
        if getattr(layer, "record_past", False):
            return "its cache records the past, as an assistant's does"
    return None


def has_tokens(layer: Any) -> bool:
    return getattr(layer, "keys", None) is not None and layer.keys.ndim == 4


def narrow(cache: Any, dtype: torch.dtype) -> None:
    """For autocast to `dtype`, under which a float32 model's keys are float32. Attention rounds them alike.

    Its values are computed in `dtype`, and transformers 5.17 widens them to the keys'.
    """
    for layer in filter(has_tokens, cache.layers):
        if layer.keys.dtype is torch.float32:
            layer.keys, layer.values = layer.keys.to(dtype), layer.values.to(dtype)


def state_slots(cache: Any) -> Iterator[tuple[dict[Any, Any], Any]]:
    """Where the tensors are that a step updates in place. Each has a row for each sequence, or is one number."""
    for state in [layer.__dict__ for layer in cache.layers]:
        if "conv_states" in state:
            yield from [(state[name], index) for name in _STATES for index, x in state[name].items() if x is not None]
            yield from [(state, name) for name, x in state.items() if "length" in name and isinstance(x, Tensor)]


def states_of(cache: Any) -> list[Tensor]:
    return [holder[key] for holder, key in state_slots(cache)]


def form_of(cache: Any) -> tuple[Any, ...]:
    """All that a recorded step depends on. It holds no length and no batch size."""
    layers = [(type(x), repr([getattr(x, name, None) for name in _FLAGS])) for x in cache.layers]
    tensors = [x for layer in cache.layers if has_tokens(layer) for x in (layer.keys, layer.values)]
    heads = [(x.dtype, x.size(1), x.size(3)) for x in tensors]
    return *layers, *heads, *[(x.dtype, x.device, x.shape[1:]) for x in states_of(cache)]


class LayerStandIn:
    """One layer's keys and values. Every token of them is the same made-up one, so they take no memory."""

    def __init__(self, index: int, layer: Any, rows: int, length: int, position: Tensor) -> None:
        self.index, self.window = index, getattr(layer, "sliding_window", 0)
        self.keys, self.values = [_made_up(x, rows, length) for x in (layer.keys, layer.values)]
        self.new: tuple[Tensor, Tensor] | None = None
        self.is_attended = False
        self._position = position

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if keys.dtype is torch.float32 and autocast_dtype(keys) is self.keys.dtype:  # see `narrow`
            keys = keys.to(self.keys.dtype)
        fits = all([(x.shape, x.dtype) == (y[:, :, :1].shape, y.dtype) for x, y in zip((keys, values), self.pair)])
        if self.new or not fits:
            raise Unreplayable("its decode step does not add exactly one token to each layer of its cache")
        self.new = keys.detach(), values.detach()
        return self.pair

    @property
    def pair(self) -> tuple[Tensor, Tensor]:
        return self.keys, self.values

    def get_seq_length(self) -> Tensor:
        return self._position + 1 if self.new else self._position

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.keys.size(2), 0


def stand_in_for(cache: Any, rows: int, length: int, position: Tensor) -> tuple[Any, list[LayerStandIn]]:
    """A cache of `length` tokens with the new one. Its states are new tensors of `rows` rows."""
    twin, stand_ins = copy.copy(cache), list[LayerStandIn]()
    twin.layers = [copy.copy(layer) for layer in cache.layers]
    for layer in twin.layers:
        state = vars(layer)
        state |= {name: dict(x) for name, x in state.items() if type(x) is dict}
        if has_tokens(layer):
            stand_ins.append(stand_in := LayerStandIn(len(stand_ins), layer, rows, length, position))
            shared = "keys", "values", "update", "get_seq_length", "get_mask_sizes"
            state |= {name: getattr(stand_in, name) for name in shared}
        # transformers then builds a mask without reading the padding on the host.
        state["is_compileable"] = True
    for holder, key in list(state_slots(twin)):
        x = holder[key]
        holder[key] = x.new_zeros((rows, *x.shape[1:]) if x.ndim else ())
    if len({x.dtype for layer in stand_ins for x in layer.pair}) > 1:
        raise Unreplayable("its cache has several dtypes")
    return twin, stand_ins


def _made_up(like: Tensor, rows: int, length: int) -> Tensor:
    """Its values all differ, and come from no generator."""
    _, heads, _, size = like.shape
    token = torch.arange(heads * size, device="cpu").square().sin().view(1, heads, 1, size)
    return token.to(like.device, like.dtype).expand(rows, -1, length, -1)
