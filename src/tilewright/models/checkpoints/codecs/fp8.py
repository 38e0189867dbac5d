"""FP8 with block, channel or tensor scales: transformers' "fp8", fbgemm's and compressed-tensors'."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.core import cdiv
from tilewright.core.dtypes import FLOATS
from tilewright.models.checkpoints.codecs.base import Block, Pieces, regrid
from tilewright.models.checkpoints.stored import Stored
from tilewright.operators.moe.packed import BlockFP8
from tilewright.operators.packed_weight import FP8_BLOCK, LEAST_GROUP, PackedWeight, blocking_of

PER_TENSOR, PER_CHANNEL = (0, 0), (1, 0)


@dataclass(frozen=True)
class Fp8:
    """A weight is its value times its scale, even where that is called `weight_scale_inv`."""

    block: Block  # 0 stands for all rows or all columns
    scale_part: str = "_scale"

    def check(self, stored: Stored) -> None:
        *batch, n, k = stored.shape
        rows, columns = self._block_of(stored)
        grid = (*batch, cdiv(n, rows), cdiv(k, columns))
        shapes = [stored.oriented_shape(grid)]
        if not self.block[1]:
            shapes += [grid[:-1]] if self.block[0] else [grid[:-1], grid[:-2]]
        stored.require("", [torch.float8_e4m3fn], stored.oriented_shape(stored.shape))
        stored.require(self._part_of(stored), [*FLOATS, torch.float8_e8m0fnu], *shapes)
        stored.allow_only("", self._part_of(stored), "_zero_point")
        if "_zero_point" in stored.tensors and stored.tensors["_zero_point"].float().any():
            raise ValueError(f"{stored.key('_zero_point')} is not zero, and FP8 weights have no zero point")
        if columns not in (k, FP8_BLOCK) and (columns % LEAST_GROUP or k % LEAST_GROUP):
            raise ValueError(f"{stored.name} has {k} columns in blocks of {columns}. Both must be multiples of 32")

    def read(self, stored: Stored, pieces: Pieces) -> PackedWeight:
        *batch, n, k = stored.shape
        rows, columns = self._block_of(stored)
        grid = stored.oriented_shape((*batch, cdiv(n, rows), cdiv(k, columns)))
        scales = stored.oriented(stored.tensors[self._part_of(stored)].float().reshape(grid))
        served = rows if rows in (n, FP8_BLOCK) else 1, columns if columns in (k, FP8_BLOCK) else LEAST_GROUP
        scales = regrid(scales, stored.shape, (rows, columns), served)
        return PackedWeight(pieces.copy(stored.oriented(stored.tensors[""])), pieces.copy(scales))

    def write(self, weight: PackedWeight, stored: Stored, pieces: Pieces) -> dict[str, Tensor]:
        held, part = blocking_of(weight.values, weight.scales), self._part_of(stored)
        scales = stored.oriented(regrid(weight.scales, stored.shape, (held.rows, held.columns), self._block_of(stored)))
        if (was := stored.tensors.get(part)) is not None:
            scales = scales.reshape(was.shape).to(was.dtype)
        return {"": stored.oriented(weight.values), part: scales}

    def pack(self, weight: Tensor, pieces: Pieces) -> PackedWeight:
        def convert(rows: Tensor) -> tuple[Tensor, Tensor]:
            values, scales = BlockFP8.quantize(rows[None])
            return values[0], scales[0].repeat_interleave(FP8_BLOCK, 0)[: len(rows)]

        values, scales = pieces.map(convert, weight, weight.size(1), FP8_BLOCK)
        return PackedWeight(values, scales[::FP8_BLOCK].clone(memory_format=torch.contiguous_format))

    def _block_of(self, stored: Stored) -> Block:
        rows, columns = [min(side or size, size) for side, size in zip(self.block, stored.shape[-2:])]
        return rows, columns

    def _part_of(self, stored: Stored) -> str:
        return next((part for part in ("_scale_inv", "_scale") if part in stored.tensors), self.scale_part)
