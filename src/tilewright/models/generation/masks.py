"""Finds which keys a model's mask shows to a new token, by comparing it with our forms on a made-up batch."""

from __future__ import annotations

from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.models.generation.program import Unreplayable
from tilewright.operators.projections import FEW_ROWS

_PADDING, _HOLE = 2, -2
_LONGEST_WINDOW = 2**20
_HIDDEN = -1e4  # a bias this low leaves a key no weight


class Locality(NamedTuple):
    window: int = 0  # 0 is none
    chunk: int = 0


class MaskProbe:
    """The made-up sequences are longer than any window or chunk in the config, and have left padding and a hole."""

    def __init__(self, config: Any, rows: int, device: torch.device) -> None:
        settings = [(name, x) for name, x in vars(config).items() if type(x) is int and 0 < x <= _LONGEST_WINDOW]
        windows = [x + extra for name, x in settings if "window" in name for extra in (0, 1)]
        chunks = [x for name, x in settings if "chunk" in name and "attention" in name]
        self._forms = [Locality(), *[Locality(window=x) for x in windows], *[Locality(chunk=x) for x in chunks]]
        # At the end of a chunk, it would look like a window.
        lengths = count(max([FEW_ROWS, *windows, *chunks]) + 2 * _PADDING)
        self.length = next(n for n in lengths if all([(n - _PADDING) % chunk for chunk in chunks if chunk > 1]))
        self._padding = torch.ones(self.length, dtype=torch.bool, device="cpu")
        self._padding[:_PADDING] = self._padding[_HOLE] = False
        self.padding = self._padding.to(device).repeat(rows, 1)
        self._found: dict[Any, Locality] = {}

    def locality_of(self, mask: Tensor | None) -> Locality:
        if mask is None or mask.shape[1:] != (1, 1, self.length):
            raise Unreplayable("its attention has no mask for padding, or one for each head")
        if mask.is_meta:  # a dry run, where any form needs the same binaries
            return Locality()
        if (key := mask.data_ptr()) not in self._found:
            self._found[key] = self._match(mask[0, 0, 0].cpu())
        return self._found[key]

    def _match(self, mask: Tensor) -> Locality:
        shown = mask if mask.dtype is torch.bool else mask == 0
        if mask.dtype is torch.bool or (mask[~shown] <= _HIDDEN).all():
            index = torch.arange(self.length, device="cpu") - _PADDING
            for window, chunk in self._forms:
                is_near = index > index[-1] - (window or self.length)
                in_chunk = index // (chunk or self.length) == index[-1] // (chunk or self.length)
                if torch.equal(shown, self._padding & is_near & in_chunk):
                    return Locality(window, chunk)
        raise Unreplayable("its attention mask is more than padding, a window or chunks")
