"""Random packed weights, for the operators' samples."""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

import torch

from tilewright.core import cdiv
from tilewright.kernels.gemm.formats import OUTER_GROUP, OUTER_HEADER
from tilewright.operators.define import Sampler
from tilewright.operators.packed_weight import FP8_BLOCK, LEAST_GROUP, PackedWeight

FORMAT_UNITS = {"MXFP4": LEAST_GROUP, "BlockFP8": 0, "INT4": LEAST_GROUP, "NF4": LEAST_GROUP}  # of K


def sample_packed(draw: Sampler, name: str, form: str, shape: Sequence[int], *, may_nest: bool = False) -> PackedWeight:
    """Scaled so that a product's values are about as large as its input's."""
    *batch, n, k = shape
    spread = max(k, 1) ** -0.5

    def codes(*sizes: int) -> torch.Tensor:
        return draw.indices(name, (*batch, n, *sizes), 0, 256).to(torch.uint8, memory_format=torch.contiguous_format)

    def scales(mean: float, *sizes: int) -> torch.Tensor:
        return (draw.view(f"{name}_scales", (*batch, *sizes), torch.float32).nan_to_num(0, 0, 0).tanh() / 2 + 1) * mean

    if form == "BlockFP8":
        down, across = cdiv(n, FP8_BLOCK), cdiv(k, FP8_BLOCK)
        sizes = draw.pick("blocks", ((down, across), (n, 1), (1, 1), (n, across)), costly=True)
        return PackedWeight(draw.view(name, shape, torch.float32).to(torch.float8_e4m3fn), scales(spread, *sizes))
    if form == "MXFP4":
        powers = scales(spread / 3, n, k // LEAST_GROUP).log2().round() + 127
        return PackedWeight(codes(k // LEAST_GROUP, LEAST_GROUP // 2), powers.to(torch.uint8))
    groups = k // gcd(k, draw.pick("group", (128, 64, 32, 96, k or 32), costly=True))
    if form == "INT4":
        dtype = draw.pick("scale_dtype", (draw.dtype(), torch.float16, torch.float32), costly=True)
        found = scales(spread / 5, n, groups)
        if draw.flag("has_zeros"):
            found = torch.stack([found, draw.indices(f"{name}_zeros", found.shape, 0, 17).float()], -1)
        return PackedWeight(codes(k // 8, 4).view(torch.int32).squeeze(-1), found.to(dtype))
    if not (may_nest and draw.flag("nested")):
        return PackedWeight(codes(k // 2), scales(2 * spread, n, groups))
    outer = scales(spread**0.5, OUTER_HEADER + cdiv(n * groups, OUTER_GROUP))
    outer[OUTER_HEADER - 1] = spread
    return PackedWeight(codes(k // 2), codes(groups), outer)
