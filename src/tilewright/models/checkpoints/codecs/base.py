"""What the codecs share: their interface, conversion in pieces, and grids of scales."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tilewright.models.checkpoints.stored import Stored
from tilewright.operators.packed_weight import PackedWeight

Block = tuple[int, int]  # the rows and columns that share a scale


class Pieces(NamedTuple):
    """Converts a few rows at a time on the device, because temporaries are many times the size of packed weights."""

    device: torch.device
    size: int  # weights in a piece

    def copy(self, x: Tensor) -> Tensor:
        """Always a copy, so that no weight maps a file which saving may overwrite."""
        return x.contiguous().to(self.device, copy=True)

    def map(
        self, convert: Callable[[Tensor], Sequence[Tensor]], source: Tensor, width: int, multiple: int = 1
    ) -> list[Tensor]:
        """Each of `convert`'s results for all rows of `source`, where a row stands for `width` weights.

        multiple: the rows that must be converted together.
        """
        step = max(self.size // (width * multiple), 1) * multiple
        results: list[Tensor] = []
        for start in range(0, len(source), step):
            pieces = convert(source[start : start + step].to(self.device))
            if not results:
                results = [x.new_empty(len(source), *x.shape[1:]) for x in pieces]
            for result, piece in zip(results, pieces):
                result[start : start + step] = piece
        return results


class Codec(Protocol):
    def check(self, stored: Stored) -> None:
        """Raises, with the name of the tensor at fault, unless `read` can read it."""

    def read(self, stored: Stored, pieces: Pieces) -> PackedWeight: ...

    def write(self, weight: PackedWeight, stored: Stored, pieces: Pieces) -> dict[str, Tensor]:
        """The tensors by part. `stored` tells what the checkpoint had, where the format leaves a choice."""


class Packer(Codec, Protocol):
    def pack(self, weight: Tensor, pieces: Pieces) -> PackedWeight:
        """Rounds a matrix [N, K] to the nearest values of the format."""


def regrid(scales: Tensor, shape: Sequence[int], old: Block, new: Block) -> Tensor:
    """The scales of a weight for other blocks. Each new block must lie within weights that have one scale."""
    for dim, was, now in zip((-2, -1), old, new):
        if was != now:
            scales = scales.index_select(dim, torch.arange(0, shape[dim], now, device=scales.device) // was)
    return scales
