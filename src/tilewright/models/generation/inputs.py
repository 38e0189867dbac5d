"""What `generate` would pass to the forward in each decode step, sorted by how it changes from step to step."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor
from transformers import GenerationMixin

from tilewright.compat import tree_leaves
from tilewright.models.generation.program import Unreplayable
from tilewright.models.patch.probing.dependencies import is_constant


class StepInputs(NamedTuple):
    cache_name: str
    mask: Tensor | None  # it includes the new token
    positions: Tensor | None  # [..., batch or 1, 1]
    token_types: dict[str, Tensor]  # each is [batch, 1], and the same in every step
    constants: dict[str, Any]
    unread: dict[str, Any]  # such as the shapes of the prompt's images. A step that reads one is not replayed

    def form(self) -> tuple[Any, ...]:
        positions = None if self.positions is None else self.positions.shape[:-2]
        return self.cache_name, positions, *self.token_types, *self.constants.items(), *self.unread


def step_inputs(model: Any, input_ids: Tensor, cache: Any, model_kwargs: dict[str, Any], last: int) -> StepInputs:
    """`last` is the greatest length that the sequences may reach."""
    found = _sorted(model.prepare_inputs_for_generation(input_ids, next_sequence_length=1, **model_kwargs), cache)
    if type(model).prepare_inputs_for_generation is not GenerationMixin.prepare_inputs_for_generation:
        longest = input_ids[:, -1:].expand(-1, last)  # Phi-3, for one, drops its cache at a certain length
        later = model.prepare_inputs_for_generation(longest, next_sequence_length=1, **model_kwargs)
        if _sorted(later, cache).form() != found.form():
            raise Unreplayable("the inputs of its decode step depend on the length")
    return found


def _sorted(inputs: dict[str, Any], cache: Any) -> StepInputs:
    given = {name: x for name, x in inputs.items() if x is not None}
    cache_name = next((name for name, x in given.items() if x is cache), None)
    ids, mask, positions = [given.pop(name, None) for name in ("input_ids", "attention_mask", "position_ids")]
    if cache_name is None:
        raise Unreplayable("its decode step may not get the cache")
    if ids is None or ids.shape[1:] != (1,) or not (mask is None or (type(mask) is Tensor and mask.ndim == 2)):
        raise Unreplayable("its decode step takes more than one token and a mask for padding")
    if positions is not None and (positions.ndim < 2 or positions.size(-1) != 1 or positions.is_floating_point()):
        raise Unreplayable("its decode step takes positions of an unusual form")
    del given[cache_name]
    token_types = {name: x for name, x in given.items() if name.endswith("token_type_ids") and x.shape == ids.shape}
    constants = {name: x for name, x in given.items() if is_constant(x)}
    unread = {name: x for name, x in given.items() if name not in token_types and name not in constants}
    for name, value in unread.items():
        if not all([isinstance(x, Tensor | None) for x in tree_leaves(value)]):
            raise Unreplayable(f"its decode step takes `{name}`, which may change")
    return StepInputs(cache_name, mask, positions, token_types, constants, unread)
