"""Finds which of a checkpoint's tensors make up each weight of a model, by transformers' own table of names."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from tilewright.models.checkpoints.stored import Stored, stem_and_part
from tilewright.models.experts import is_experts, weight_names

# Scales of activations and of the KV cache. We quantise neither, and keep these only to save them again.
_UNUSED = re.compile(r"[._]((input|output|activation|[qkv]|kv)_(scale|zero_point)|input_scale_ub)$")
_SEPARATE_EXPERT = re.compile(r"(.+)\.\d+\.(gate|up|down)_proj\.weight")
_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


@dataclass
class Source:
    """Where one parameter of the model comes from."""

    module: str
    attribute: str
    stored: dict[tuple[int, int], Stored] = field(default_factory=dict)  # by expert and matrix, or all under (0, 0)
    each: int = 0  # the matrices of each expert, if they are stored apart
    obstacle: str | None = None  # why only transformers can assemble it

    @property
    def name(self) -> str:
        return f"{self.module}.{self.attribute}"

    @property
    def is_packed(self) -> bool:
        return any([x.is_packed for x in self.stored.values()])

    def in_order(self) -> list[Stored]:
        return [self.stored[place] for place in sorted(self.stored)]


class Survey:
    """sources: the model's matrices and stacks of them. unused: the tensors that only saving needs."""

    def __init__(self, model: Any, tensors: Mapping[str, Tensor], conversions: Sequence[Any]) -> None:
        self._model, self._modules, self._state = model, dict(model.named_modules()), model.state_dict()
        self._renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
        self._converters = [x for x in conversions if isinstance(x, WeightConverter)]
        self.sources: dict[str, Source] = {}
        self.unused: dict[str, Tensor] = {}
        weights = self._grouped(tensors)
        for stored in weights.values():
            self._place(stored)
        self._refuse_strangers(weights)

    def _renamed(self, key: str) -> tuple[str, str | None]:
        prefix = self._model.base_model_prefix
        name, pattern = rename_source_key(key, self._renamings, self._converters, prefix, self._state)
        return (key, None) if name not in self._state and key in self._state else (name, pattern)

    def _grouped(self, tensors: Mapping[str, Tensor]) -> dict[str, Stored]:
        weights: dict[str, Stored] = {}
        for key, x in tensors.items():
            stem, part = stem_and_part(key)
            is_unused = _UNUSED.search(key)
            if (part or is_unused) and self._renamed(key)[0] in self._state:  # the model's own, such as `layer_scale`
                stem, part = key, ""
            elif is_unused:
                self.unused[key] = x.clone()
                continue
            weights.setdefault(stem, Stored(stem)).tensors[part] = x
        return weights

    def _place(self, stored: Stored) -> None:
        name, pattern = self._renamed(stored.name)
        converter = next((x for x in self._converters if pattern in x.source_patterns), None)
        steps = [type(x).__name__ for x in converter.operations] if converter else []
        apart = None  # which of each expert's matrices it is, and how many those are
        if converter and pattern and steps in _STACKING:
            apart = converter.source_patterns.index(pattern), len(converter.source_patterns)
        if name not in self._state and (found := self._as_separate_expert(name)):
            name, apart = found
        module, _, attribute = name.rpartition(".")
        target = self._state.get(name)
        if target is not None and not target.is_floating_point():  # a table of ids
            return
        if target is not None and target.ndim in (2, 3):
            source = self.sources.setdefault(name, Source(module, attribute))
            self._add(source, stored, apart, converter.operations if converter else [])
        elif stored.is_packed and module in self._modules:
            raise ValueError(f"the model has no place for {stored.key(max(stored.tensors))}")

    def _as_separate_expert(self, name: str) -> tuple[str, tuple[int, int]] | None:
        """Quantisers also split the experts of families whose own checkpoints hold them merged."""
        if not (match := _SEPARATE_EXPERT.fullmatch(name)):
            return None
        module: Any = self._modules.get(match[1])
        if module is None or not (is_experts(module) and module.is_concatenated):
            return None
        up, down = weight_names(module)
        if match[2] == "down" or not module.has_gate:
            return f"{match[1]}.{down if match[2] == 'down' else up}", (0, 1)
        return f"{match[1]}.{up}", (int(match[2] == "up"), 2)

    def _add(self, source: Source, stored: Stored, apart: tuple[int, int] | None, steps: Sequence[Any]) -> None:
        module, shape = self._modules[source.module], tuple(self._state[source.name].shape)
        stored.transposed = isinstance(module, Conv1D) or (len(shape) == 3 and getattr(module, "is_transposed", False))
        stored.shape, place = stored.oriented_shape(shape), (0, 0)
        if apart and is_experts(module):
            matrix, source.each = apart
            place = int(re.findall(r"\.(\d+)\.", stored.name)[-1]), matrix
            stored.shape, stored.transposed = (stored.shape[1] // source.each, stored.shape[2]), False
        elif [type(x).__name__ for x in steps] == ["Transpose"] and steps[0].dim0 + steps[0].dim1 == 2 * len(shape) - 3:
            is_kept = steps[0].check_dims and "" in stored.tensors and tuple(stored.tensors[""].shape) == shape
            stored.transposed ^= not is_kept
        elif steps:
            source.obstacle = f"transformers builds it by {' and '.join([type(x).__name__ for x in steps])}"
            place = 0, len(source.stored)
        source.stored[place] = stored

    def _refuse_strangers(self, weights: Mapping[str, Stored]) -> None:
        """An unknown tensor beside a packed weight may change what that means. GPTQ's packers add biases of zeros."""
        packed = [x.name for source in self.sources.values() for x in source.stored.values() if x.is_packed]
        layers = {name.removesuffix(".weight") for name in packed if name.endswith(".weight")}
        for name, stored in weights.items():
            layer, _, last = name.rpartition(".")
            if layer not in layers or last == "weight" or self._renamed(name)[0] in self._state:
                continue
            key = stored.key(max(stored.tensors))
            if last == "bias" and any([x.any() for x in stored.tensors.values()]):
                raise ValueError(f"the checkpoint's {key} is not zero, and the model's layer has no bias")
            if last != "bias":
                raise ValueError(f"the checkpoint has {key}, which is no part of its config's scheme")


def check_complete(source: Source, module: nn.Module) -> None:
    """Raises if an expert's matrix is missing or spare."""
    if not source.each:
        return
    count = len(getattr(module, source.attribute))
    if odd := sorted(source.stored.keys() ^ {(e, i) for e in range(count) for i in range(source.each)}):
        problem = "has too many: it also has" if odd[0] in source.stored else "lacks"
        raise ValueError(
            f"{source.name} has {count} experts, and the checkpoint {problem} a matrix of expert {odd[0][0]}"
        )
