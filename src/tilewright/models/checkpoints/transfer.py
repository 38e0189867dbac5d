"""Moves packed weights from a checkpoint into a model, and back."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from tilewright.models.checkpoints.codecs.base import Pieces
from tilewright.models.checkpoints.codecs.nf4 import without_outer_scales
from tilewright.models.checkpoints.layers import PackedLinear, frozen
from tilewright.models.checkpoints.packed_experts import PackedExperts, adopt
from tilewright.models.checkpoints.plans import LoadPlan
from tilewright.models.checkpoints.stacks import Stack, stacked
from tilewright.models.checkpoints.stored import Stored
from tilewright.models.checkpoints.survey import Source
from tilewright.models.experts import is_experts, weight_names
from tilewright.operators.packed_weight import PackedWeight

ROOM = "_tilewright_room"
# A piece's temporaries take up to 24 bytes a weight, so they stay under a twentieth of the packed size.
_PACKED_BYTES_PER_PIECE_WEIGHT = 512
_LEAST_PIECE, _LARGEST_PIECE = 2**16, 2**24


def reserve(model: nn.Module, plan: LoadPlan) -> None:
    """Swaps each weight of a meta model for as many bytes as it will take. transformers then gives those a device."""
    for source in plan.sources():
        module = model.get_submodule(source.module)
        weight = module._parameters.pop(source.attribute)
        vars(module)[source.attribute] = weight  # the model's initialisation may look for it
        room = torch.empty(plan.bytes_of(source), dtype=torch.uint8, device="meta")
        module.register_parameter(source.attribute + ROOM, frozen(room))


class Reader:
    def __init__(self, model: Any, plan: LoadPlan, dtype: torch.dtype) -> None:
        self._model, self._plan, self._dtype = model, plan, dtype
        self._orders: dict[str, list[Tensor]] = {}  # by parent module
        size = sum(map(plan.bytes_of, plan.sources())) // _PACKED_BYTES_PER_PIECE_WEIGHT
        size = min(max(size, _LEAST_PIECE), _LARGEST_PIECE)
        self._pieces = {source.name: Pieces(self._free_room(source), size) for source in plan.sources()}

    def _free_room(self, source: Source) -> torch.device:
        room: Any = self._model.get_submodule(source.module)._parameters.pop(source.attribute + ROOM)
        return room.device

    def fill(self) -> None:
        for source in self._plan.unpacked:
            self._unpack(source)
        if self._plan.unpacked:  # transformers tied their placeholders
            self._model.tie_weights(recompute_mapping=False)
        for name, sources in self._plan.packed.items():
            plain: Any = self._model.get_submodule(name)
            if is_experts(plain):
                up, down = map(self._stack, sources)
                replace(self._model, name, PackedExperts(plain, up, down, self._dtype))
            else:
                (weight,) = self._matrices(sources[0])
                replace(self._model, name, PackedLinear(self._sharing_order(name, weight), plain.bias, self._dtype))

    def _matrices(self, source: Source) -> Iterator[PackedWeight]:
        pieces, packer = self._pieces[source.name], self._plan.packer
        for stored in source.in_order():
            if packer is None:
                yield self._plan.codecs[stored.name].read(stored, pieces)
            else:
                weight = stored.oriented(stored.tensors[""])
                for matrix in weight if weight.ndim == 3 else [weight]:
                    yield _checked(packer.pack(matrix, pieces), stored)
            stored.release()

    def _stack(self, source: Source) -> Stack:
        if source.each:
            return stacked(self._matrices(source), len(source.stored) // source.each, source.each, source.name)
        if self._plan.packer:
            return stacked(self._matrices(source), source.in_order()[0].shape[0], 1, source.name)
        (weight,) = self._matrices(source)
        return Stack(without_outer_scales(weight))

    def _sharing_order(self, name: str, weight: PackedWeight) -> PackedWeight:
        """Layers whose order is one tensor share the gather of their input."""
        if (order := weight.order) is None:
            return weight
        siblings = self._orders.setdefault(name.rpartition(".")[0], [])
        if (shared := next((x for x in siblings if x.device == order.device and x.equal(order)), None)) is None:
            siblings.append(shared := frozen(order))
        return weight._replace(order=shared)

    def _unpack(self, source: Source) -> None:
        module, (stored,) = self._model.get_submodule(source.module), source.in_order()
        dtype = vars(module).pop(source.attribute).dtype
        (packed,) = self._matrices(source)
        weight = packed.dequantize(dtype).flatten()[: prod(stored.shape)].view(stored.shape)
        module.register_parameter(source.attribute, nn.Parameter(stored.oriented(weight).contiguous()))


def _checked(weight: PackedWeight, stored: Stored) -> PackedWeight:
    """An infinity or a NaN among the weights shows in the scales, where MXFP4 writes it as 255."""
    scales = weight.scales if weight.outer_scales is None else weight.outer_scales
    if not bool((scales.isfinite() if scales.is_floating_point() else scales != 255).all()):
        raise ValueError(f"{stored.name} holds an infinity or a NaN, so it cannot be quantised")
    return weight


def replace(model: nn.Module, name: str, new: nn.Module) -> None:
    old = model.get_submodule(name)
    model.set_submodule(name, new.train(old.training))
    if hook := getattr(old, "_hf_hook", None):  # it moves the inputs to this module's device
        from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

        add_hook_to_module(new, hook)


def written(model: nn.Module, plan: LoadPlan, state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The packed weights of a state dict in the checkpoint's format, on the CPU, by their names there."""
    tensors = dict(plan.unused)
    for name, sources in plan.packed.items():
        module = model.get_submodule(name)
        if not isinstance(module, PackedLinear | PackedExperts):
            raise ValueError(
                f"{name} was loaded packed, and is now a {type(module).__name__}, so the model cannot be saved in its "
                "format. Save adapters with the PEFT model's save_pretrained"
            )
        if not (parameters := module.parameters_from(state, name + ".")):
            continue
        for source in sources:
            for stored, weight in zip(source.in_order(), _as_stored(module.holding(parameters), source)):
                parts = plan.codecs[stored.name].write(weight, stored, Pieces(weight.values.device, _LARGEST_PIECE))
                tensors |= {stored.key(part): x.detach().contiguous().to("cpu", copy=True) for part, x in parts.items()}
    return tensors


def _as_stored(module: PackedLinear | PackedExperts, source: Source) -> Iterator[PackedWeight]:
    if isinstance(module, PackedLinear):
        return iter([module.packed])
    stack = module.stack(source.attribute)
    return stack.matrices(source.each) if source.each else iter([stack.weight])


def unpacked(module: PackedLinear | PackedExperts, dtype: torch.dtype, as_conv1d: bool) -> nn.Module:
    """The module that it replaced, with its weights in floats."""
    if isinstance(module, PackedLinear):
        weight = module.packed.dequantize(dtype)
        with torch.device("meta"):
            plain: Any = (Conv1D if as_conv1d else nn.Linear)(*(weight.shape if as_conv1d else weight.shape[::-1]))
        plain.weight, plain.bias = nn.Parameter(weight.T.contiguous() if as_conv1d else weight), module.bias
        return plain
    plain = object.__new__(module.family)
    nn.Module.__init__(plain)
    adopt(plain, module, module.held_names() | {"family", "up_name", "dtype", "_scale_dtypes"})
    for name in weight_names(module):
        setattr(plain, name, nn.Parameter(module.unpacked(name).to(dtype)))
    return plain
