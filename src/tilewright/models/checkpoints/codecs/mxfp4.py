"""MXFP4. gpt-oss and compressed-tensors store the same bytes, under other names and shapes."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.models.checkpoints.codecs.base import Pieces
from tilewright.models.checkpoints.stored import Stored
from tilewright.operators.moe.packed import MXFP4
from tilewright.operators.packed_weight import PackedWeight


@dataclass(frozen=True)
class Mxfp4:
    values_part: str
    scales_part: str
    has_block_axis: bool  # values are [N, K / 32, 16], and not [N, K / 2]

    def check(self, stored: Stored) -> None:
        *rows, k = stored.shape
        if k % 32:
            raise ValueError(f"{stored.name} has {k} columns, and MXFP4 needs a multiple of 32")
        stored.require(
            self.values_part, [torch.uint8], (*rows, k // 32, 16) if self.has_block_axis else (*rows, k // 2)
        )
        stored.require(self.scales_part, [torch.uint8], (*rows, k // 32))
        stored.allow_only(self.values_part, self.scales_part)

    def read(self, stored: Stored, pieces: Pieces) -> PackedWeight:
        values, scales = stored.tensors[self.values_part], stored.tensors[self.scales_part]
        return PackedWeight(pieces.copy(values.reshape(*scales.shape, 16)), pieces.copy(scales))

    def write(self, weight: PackedWeight, stored: Stored, pieces: Pieces) -> dict[str, Tensor]:
        values = weight.values if self.has_block_axis else weight.values.flatten(-2)
        return {self.values_part: values, self.scales_part: weight.scales}

    def pack(self, weight: Tensor, pieces: Pieces) -> PackedWeight:
        values, scales = pieces.map(lambda rows: [x[0] for x in MXFP4.quantize(rows[None])], weight, weight.size(1))
        return PackedWeight(values, scales)


GPT_OSS_MXFP4, COMPRESSED_MXFP4 = Mxfp4("_blocks", "_scales", True), Mxfp4("_packed", "_scale", False)
