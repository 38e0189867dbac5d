"""Masks that are described, and built only if something other than our attention reads them.

A dense mask takes memory and time in the square of the length. A window, the padding and the boundaries of packed
documents say the same in linear space.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import product
from types import FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.models.patch.lazy import LazyTensor, Recipe, lazy_from
from tilewright.models.patch.probing.dependencies import home_of
from tilewright.models.patch.probing.probe import StandIn
from tilewright.models.patch.probing.recognizer import in_isolation
from tilewright.operators.tracing import is_traced
from tilewright.runtime.module_calls import note_fused, note_stock

HOME = "transformers.masking_utils"
_UNDERSTOOD = {"config", "inputs_embeds", "attention_mask", "position_ids"}
_UNDERSTOOD |= {"allow_is_causal_skip", "allow_is_bidirectional_skip"}
_OTHER_TOKENS = ("cache", "past_key_values", "encoder_hidden_states")  # with one of these the mask is not square
_PROBED_WINDOW = 3


class Visibility(NamedTuple):
    """What a mask hides, in the terms of `tilewright.nn.attention`."""

    causal: bool
    window: int | None
    padding: Tensor | None  # bool [batch, 1, 1, length]
    cu_seqlens: Tensor | None  # of the batch's rows, laid end to end


class _MaskRecipe(Recipe):
    def __init__(self, create: Callable[[], Tensor], like: Tensor, visibility: Visibility | None) -> None:
        super().__init__(lambda _: create(), [like])
        self.visibility = visibility
        self._as_built: Tensor | None = None

    def values(self, dtype: torch.dtype) -> Tensor:
        mask = super().values(dtype)
        if self._as_built is None:
            self._as_built = mask.clone()
        return mask

    def was_written(self) -> bool:
        """Values are compared, since a write through `data` or NumPy leaves no other trace."""
        return self.value is not None and self._as_built is not None and not torch.equal(self.value, self._as_built)


class LazyMask(LazyTensor):
    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.detach.default and type(recipe := args[0].recipe) is _MaskRecipe:
            return _lazy_like(recipe, args[0].shape, args[0].dtype)  # reentrant checkpointing detaches its inputs
        return super().__torch_dispatch__(function, types, args, kwargs)

    def visibility_for(self, q: Tensor, k: Tensor) -> Visibility | None:
        """None if attention must read the mask's values.

        A mask that has only been read keeps its description. Otherwise a checkpointed layer could recompute by another
        path than its forward took.
        """
        recipe = self.recipe
        fits = q.ndim == k.ndim == 4 and self.shape == (q.size(0), 1, q.size(2), k.size(2))
        return recipe.visibility if fits and isinstance(recipe, _MaskRecipe) and not recipe.was_written() else None


def _lazy_like(recipe: _MaskRecipe, shape: Sequence[int], dtype: torch.dtype) -> LazyMask:
    with torch.no_grad():
        return lazy_from(recipe, LazyMask, shape, dtype)


def creates_mask(function: Any) -> bool:
    """It only guides the rewriting. A probe decides when a mask is first needed."""
    is_transformers = isinstance(function, FunctionType) and function.__module__ == HOME
    return is_transformers and ("causal_mask" in function.__name__ or _is_bidirectional(function))


def _is_bidirectional(create: Any) -> bool:
    return getattr(create, "__name__", "").startswith("create_bidirectional")


def lazily(create: Any) -> Any:
    """What to call in the place of one of transformers' functions that create a mask."""
    return create if is_traced() else partial(_mask, create)


def _mask(create: Any, /, *args: Any, **kwargs: Any) -> Any:
    if any([kwargs.get(name) is not None for name in _OTHER_TOKENS]):
        return create(*args, **kwargs)
    found = "it was given positional arguments" if args else _lazy_mask(create, kwargs)
    if isinstance(found, LazyMask):
        note_fused()
        return found
    if found is None:  # given these, the stock code would wait for the device to find again that they hide nothing
        return create(**kwargs | {"attention_mask": None, "position_ids": None})
    mask = create(*args, **kwargs)
    if mask is not None and kwargs.get("attention_mask") is None:  # only then may it be packed
        note_stock("mask", found)
    return mask


def _lazy_mask(create: Any, kwargs: dict[str, Any]) -> LazyMask | str | None:
    """Or why the stock code must run. None is for no padding, packing or window, where sdpa may need no mask."""
    if other := next((name for name, x in kwargs.items() if x is not None and name not in _UNDERSTOOD), None):
        return f"it was given `{other}`"
    config, embeddings = kwargs.get("config"), kwargs.get("inputs_embeds")
    padding, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    implementation = getattr(config, "_attn_implementation", "")
    causal = not _is_bidirectional(create)
    if causal and (implementation not in ("sdpa", "eager") or not getattr(config, "is_causal", True)):
        return "its attention is not causal, or neither sdpa nor eager"
    if not causal and implementation != "sdpa":
        return "it is an encoder's, and not for sdpa"
    if not causal and padding is None and positions is not None:  # only some releases find documents in them
        return "it is an encoder's, and may be packed"
    if not isinstance(embeddings, Tensor) or embeddings.ndim != 3 or not embeddings.numel():
        return "its embeddings are not [batch, length, width]"
    batch, length, _ = embeddings.shape
    given, shapes = (positions, [(batch, length), (1, length)]) if padding is None else (padding, [(batch, length)])
    if given is not None and (type(given) is not Tensor or given.shape not in shapes):
        return "its padding or its positions are not [batch, length]"
    if padding is not None and implementation == "eager":  # a query that sees no key then attends to all of them
        return "it is padded, under eager attention"
    if embeddings.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a graph is being captured"
    if isinstance(is_windowed := _form(create, implementation), str):
        return is_windowed
    window = getattr(config, "sliding_window", None) if is_windowed else None
    if is_windowed and type(window) is not int:
        return "it has no sliding window"
    window = _window(causal, window)

    given = None if given is None else given.to(embeddings.device, copy=True)  # the caller may reuse its own
    padding, positions = (None, given) if padding is None else (given, None)
    if not (visibility := _visibility(implementation, causal, batch, length, window, padding, positions)):
        return None
    # Only the embeddings' sizes are read, and their memory should not be held.
    stand_in = embeddings.new_empty(()).expand(embeddings.shape)
    kwargs = kwargs | {"inputs_embeds": stand_in, "attention_mask": padding, "position_ids": positions}
    dtype = torch.bool if implementation == "sdpa" else embeddings.dtype
    is_empty = window is not None and window <= 0  # Qwen2-MoE makes such a mask, which no layer uses
    recipe = _MaskRecipe(partial(create, **kwargs), stand_in, None if is_empty else visibility)
    return _lazy_like(recipe, (batch, 1, length, length), dtype)


def _window(causal: bool, sliding_window: int | None) -> int | None:
    """transformers' bidirectional window includes the keys at exactly that distance, and ours does not."""
    return sliding_window if causal or sliding_window is None else sliding_window + 1


def _visibility(
    implementation: str, causal: bool, batch: int, length: int, window: int | None, padding: Any, positions: Any
) -> Visibility | None:
    """Like the stock code, it waits for the device to tell whether there is any padding or packing."""
    cu_seqlens = None
    if padding is not None:
        padding = None if (shown := padding.bool()).all() else shown[:, None, None]
    elif positions is not None:
        is_start = F.pad(positions.diff() != 1, (1, 0), value=True).expand(batch, length)
        starts = F.pad(is_start.flatten(), (0, 1), value=True).nonzero()[:, 0]
        cu_seqlens = starts if len(starts) > batch + 1 else None
    window = window if window and 0 < window < length else None
    is_plain = window is None and padding is None and cu_seqlens is None
    return None if is_plain and implementation == "sdpa" else Visibility(causal, window, padding, cu_seqlens)


def _form(create: Any, implementation: str) -> bool | str:
    """Whether its mask has a window, or why it is none of ours."""
    namespace = vars(sys.modules[HOME])
    builder = namespace["ALL_MASK_ATTENTION_FUNCTIONS"][implementation]
    return _probed_form(create, implementation, builder, *[x for x in namespace.values() if type(x) is FunctionType])


@lru_cache(maxsize=64)
def _probed_form(create: Any, implementation: str, *helpers: Any) -> bool | str:
    """A user's function may depend on a length or on a setting that no probe tries."""
    homes = {home_of(x).partition(".")[0] for each in (create, *helpers) for x in (each, inspect.unwrap(each))}
    if not homes <= {"transformers", "torch", *sys.stdlib_module_names}:
        return "one of transformers' mask functions was replaced"
    matches = [x for x in (False, True) if in_isolation(_matches, create, implementation, x)]
    return matches[0] if matches else "it is more than padding, a window and packed documents"


def _matches(create: Callable[..., Any], implementation: str, is_windowed: bool) -> bool:
    packed = torch.tensor([[0, 1, 2, 3, 4, 0, 0, 1], [7, 8, 9, 9, 10, 11, 12, 14]])
    holes = torch.tensor([[0, 0, 1, 1, 0, 1, 1, 1], [1, 1, 1, 1, 1, 1, 0, 0]])
    cache = next((x for x in ("cache", "past_key_values") if x in inspect.signature(create).parameters), "cache")
    config = StandIn(_attn_implementation=implementation, is_causal=True, sliding_window=_PROBED_WINDOW)
    fixed = {"config": config, "inputs_embeds": torch.empty(2, 8, 1, dtype=torch.float32), cache: None}
    causal = not _is_bidirectional(create)
    window = _window(causal, _PROBED_WINDOW if is_windowed else None)
    for padding, positions in product([None, holes, holes | 1], [None, packed, packed[:1], torch.arange(8)[None]]):
        if not causal and padding is None and positions is not None:
            continue
        if visibility := _visibility(implementation, causal, 2, 8, window, padding, positions):
            expected = _dense(visibility, 2, 8)
            if implementation == "eager":
                expected = torch.where(expected, 0, torch.finfo(torch.float32).min).float()
            try:
                mask = create(**fixed, attention_mask=padding, position_ids=positions)
            except Exception:
                return False
            if not (isinstance(mask, Tensor) and mask.dtype is expected.dtype and torch.equal(mask, expected)):
                return False
    return True


def _dense(visibility: Visibility, batch: int, length: int) -> Tensor:
    causal, window, padding, cu_seqlens = visibility
    behind = torch.arange(length)[:, None] - torch.arange(length)
    mask = (behind.abs() < (window or length)).expand(batch, 1, length, length)
    if causal:
        mask = mask & (behind >= 0)
    if cu_seqlens is not None:
        document = torch.searchsorted(cu_seqlens, torch.arange(batch * length), right=True).view(batch, 1, length, 1)
        mask = mask & (document == document.mT)
    return mask if padding is None else mask & padding
