"""Runs a patched model on packed requests, with its attention layers reading a paged cache. No config is changed."""

from __future__ import annotations

from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from tilewright.compat import TorchDispatchMode, tree_leaves
from tilewright.models.generation.program import COPIES, reads_values
from tilewright.models.patch.attention import ATTENTION_FUNCTIONS, PAGED
from tilewright.models.patch.serving import unserved
from tilewright.operators.paged_attention import PagedAttention, fault_in
from tilewright.runtime.module_calls import note_fused
from tilewright.runtime.readiness import never_deferring

_SURVEYED_TOKENS = 2


class Unserved(RuntimeError):
    """The model's attention cannot read the paged cache."""


class LayerCache(NamedTuple):
    tensors: list[Tensor]  # as PagedAttention takes them
    group: int  # the layers of a group share their table of pages
    window: int | None


class Requests(NamedTuple):
    """One step's arguments of PagedAttention."""

    table: Tensor
    table_starts: list[Tensor]  # for each group of layers
    lengths: Tensor
    cu_seqlens: Tensor | None


class PagedForward:
    """One forward pass. Each attention layer hands its call to `attend`. Without requests, they give zeros."""

    def __init__(self, layers: dict[int, LayerCache], requests: Requests | None = None) -> None:
        self._layers, self._requests = layers, requests
        self._attended: list[int] = []
        self.heads: set[tuple[int, int]] = set()  # the counts and sizes of the KV heads that were met

    def __call__(self, model: Any, input_ids: Tensor, position_ids: Tensor, **options: Any) -> Any:
        # transformers passes on a 4-D mask as it is, and any attention but ours fails on an empty one.
        self._mask = torch.empty((1, 1, 0, 0), dtype=model.dtype, device=input_ids.device)
        options |= {"attention_mask": self._mask, "use_cache": False, PAGED: self}
        with never_deferring():
            output = model(input_ids=input_ids, position_ids=position_ids, **options)
        if sorted(self._attended) != list(range(model.config.get_text_config().num_hidden_layers)):
            raise Unserved("not every layer calls Tilewright's attention once")
        return output

    def __deepcopy__(self, memo: dict[int, Any]) -> NoReturn:
        """So `verify` checks the operators, and does not repeat a module's call on stock code."""
        raise TypeError("a step of continuous batching cannot be copied")

    def attend(self, function: Any, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Tensor, None]:
        q, k, v = args[:3]
        form = ATTENTION_FUNCTIONS.form(function, module)
        if isinstance(form, str):
            raise Unserved(f"its attention function: {form}")
        if len(args) > 4 or (args[3] if len(args) == 4 else kwargs.get("attention_mask")) is not self._mask:
            raise Unserved("its attention has a mask of its own")
        if reason := form.obstacle(None, kwargs):
            raise Unserved(f"its attention: {reason}")
        _, sinks, scale, softcap = form.options(module, q, self._mask, kwargs).values()
        self._attended.append(module.layer_idx)
        note_fused()
        if self._requests is None:
            if reason := unserved(q, k, v, sinks) or fault_in(q, k, v):
                raise Unserved(f"its attention: {reason}")
            if isinstance(scale, Tensor) or isinstance(softcap, Tensor) or k.dtype != self._mask.dtype:
                raise Unserved("its attention's scale, cap or keys are not of the usual types")
            self.heads.add((k.size(1), k.size(3)))
            return q.new_zeros(q.transpose(1, 2).shape), None
        (cache, group, window), (table, starts, *lengths) = self._layers[module.layer_idx], self._requests
        result = PagedAttention.call(q, k, v, cache, table, starts[group], *lengths, sinks, window, scale, softcap)
        return result.transpose(1, 2), None


def survey(model: Any) -> bool:
    """Runs a few tokens, and returns whether a graph could capture that. Raises Unserved."""
    forward, config = PagedForward({}), model.config.get_text_config()
    positions = torch.arange(_SURVEYED_TOKENS, dtype=torch.int32, device=model.device)[None]
    try:
        with _HostReads() as reads:
            forward(model, torch.zeros_like(positions), positions)
    except (Unserved, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the model's code may raise anything
        raise Unserved(f"its layers do not all run Tilewright's attention ({type(error).__name__})") from error
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    if forward.heads != {(heads, head_dim)} or getattr(config, "kv_lora_rank", None):
        raise Unserved("its cache does not hold plain keys and values of one shape")
    return not reads.found


class _HostReads(TorchDispatchMode):
    """Notices the operators that wait for the device. One of them in a capture could leave CUDA unusable."""

    found = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        self.found |= reads_values(func, args)
        copies = func in COPIES
        tensors = [x for x in tree_leaves((args, result)) if isinstance(x, Tensor) and (x.ndim or copies)]
        is_literal = func is torch.ops.aten.lift_fresh.default and not result.is_cpu  # torch.tensor(..., device=...)
        self.found |= is_literal or len({x.device for x in tensors}) > 1
        return result


def groups_and_layers(cache: Any) -> tuple[list[Any], dict[int, LayerCache]]:
    """The allocator of each group of layers in transformers' cache, and a view of each layer's pages."""
    layers = {}
    if hasattr(cache, "cache_allocators"):  # a block holds a page of K and one of V for each layer of its group
        groups = list(cache.cache_allocators.values())
        for number, group in enumerate(groups):
            blocks = group.cache_tensor.view(
                -1, len(group.layer_indices), 2, group.tokens_per_page, group.num_key_value_heads, group.head_dim
            )
            for place, layer in enumerate(group.layer_indices):
                layers[layer] = LayerCache([blocks[:, place].transpose(0, 1)], number, _window(group))
        return groups, layers
    groups = cache.group_cache_managers  # transformers 5.17
    for layer, (number, place) in cache.layer_index_to_group_indices.items():
        pages = [x[place].unflatten(0, (1, -1, cache.block_size)) for x in (cache.key_cache, cache.value_cache)]
        layers[layer] = LayerCache(pages, number, _window(groups[number]))
    return groups, layers


def _window(group: Any) -> int | None:
    return getattr(group, "sliding_window", None)
