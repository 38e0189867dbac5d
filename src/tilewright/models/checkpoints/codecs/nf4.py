"""bitsandbytes' NF4. Its blocks run through the flattened weight, and its settings are JSON in a tensor of bytes."""

from __future__ import annotations

import json
from dataclasses import dataclass
from math import gcd, prod
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewright.core import cdiv
from tilewright.core.dtypes import FLOATS, short_name
from tilewright.kernels.gemm.formats import NF4_VALUES, OUTER_GROUP, OUTER_HEADER
from tilewright.models.checkpoints.codecs.base import Pieces
from tilewright.models.checkpoints.stored import Stored
from tilewright.operators.packed_weight import LEAST_GROUP, PackedWeight, blocking_of, inner_scales

_STATE = ".quant_state.bitsandbytes__nf4"
_BLOCK = 64
_BYTES, _FLOAT32 = [torch.uint8], [torch.float32]
_TINY = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class Nf4:
    dtype: torch.dtype  # what bitsandbytes is told to unpack to

    def check(self, stored: Stored) -> None:
        state, count = _state_of(stored), prod(stored.shape)
        if state["shape"] != list(stored.shape):
            raise ValueError(f"{stored.key(_STATE)} says {state['shape']}, and the model needs {list(stored.shape)}")
        values = stored.require("", [*_BYTES, *FLOATS])  # `quant_storage` gives the same bytes another dtype
        stored.require("", [values.dtype], (cdiv(count, 2) // values.itemsize, 1))
        if not torch.allclose(stored.require(".quant_map", _FLOAT32, (16,)), _levels("cpu")):
            raise ValueError(f"{stored.key('.quant_map')} does not hold NF4's values")
        blocks, is_nested = cdiv(count, state["blocksize"]), "nested_offset" in state
        stored.require(".absmax", _BYTES if is_nested else _FLOAT32, (blocks,))
        if is_nested:
            stored.require(".nested_absmax", _FLOAT32, (cdiv(blocks, OUTER_GROUP),))
            stored.require(".nested_quant_map", _FLOAT32, (256,))
        stored.allow_only("", ".quant_map", ".absmax", _STATE, *[".nested_absmax", ".nested_quant_map"] * is_nested)

    def read(self, stored: Stored, pieces: Pieces) -> PackedWeight:
        """If rows are no multiple of 32, the result has a row for each block, and is only good for unpacking."""
        state, tensors, (*rows, k) = _state_of(stored), stored.tensors, stored.shape
        values, scales, outer = tensors[""].flatten().view(torch.uint8), tensors[".absmax"], None
        if "nested_offset" in state:
            offset = torch.tensor([state["nested_offset"]], dtype=torch.float32, device="cpu")
            outer = torch.cat([tensors[".nested_quant_map"], offset, tensors[".nested_absmax"]])
        block = state["blocksize"]
        if k % LEAST_GROUP:
            values, rows = pad(values, (0, -len(values) % (block // 2))), [len(scales)]
        elif (group := gcd(k, block)) != block:
            scales = scales if outer is None else inner_scales(scales, outer)
            scales, outer = scales.repeat_interleave(block // group)[: prod(rows) * k // group], None
        values, scales = [pieces.copy(x.view(*rows, -1)) for x in (values, scales)]
        return PackedWeight(values, scales, None if outer is None else pieces.copy(outer))

    def write(self, weight: PackedWeight, stored: Stored, pieces: Pieces) -> dict[str, Tensor]:
        storage = stored.tensors[""].dtype if _STATE in stored.tensors else torch.uint8
        parts = {"": weight.values.flatten().view(storage)[:, None], ".absmax": weight.scales.flatten()}
        parts[".quant_map"] = _levels("cpu")
        state = {"quant_type": "nf4", "blocksize": blocking_of(*weight.parts).columns}
        state |= {"dtype": short_name(self.dtype), "shape": stored.shape}
        if (outer := weight.outer_scales) is not None:
            parts |= {".nested_absmax": outer[OUTER_HEADER:], ".nested_quant_map": outer[: OUTER_HEADER - 1]}
            offset = outer[OUTER_HEADER - 1].item()
            state |= {"nested_blocksize": OUTER_GROUP, "nested_dtype": "float32", "nested_offset": offset}
        return parts | {_STATE: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)}

    def pack(self, weight: Tensor, pieces: Pieces) -> PackedWeight:
        levels = _levels(pieces.device)

        def convert(rows: Tensor) -> tuple[Tensor, Tensor]:
            codes, peaks = _nearest(rows.float().unflatten(1, (-1, gcd(rows.size(1), _BLOCK))), levels)
            return (codes[..., 0::2] << 4 | codes[..., 1::2]).flatten(1), peaks

        values, scales = pieces.map(convert, weight, weight.size(1))
        offset, levels = scales.mean(), _dynamic_levels().to(pieces.device)
        centred = pad((scales - offset).flatten(), (0, -scales.numel() % OUTER_GROUP))
        codes, factors = _nearest(centred.view(-1, OUTER_GROUP), levels)
        codes = codes.flatten()[: scales.numel()].view(scales.shape).clone()
        return PackedWeight(values, codes, torch.cat([levels, offset[None], factors]))


def without_outer_scales(weight: PackedWeight) -> PackedWeight:
    if weight.outer_scales is None:
        return weight
    return weight._replace(scales=inner_scales(weight.scales, weight.outer_scales), outer_scales=None)


def _state_of(stored: Stored) -> dict[str, Any]:
    text = bytes(stored.require(_STATE, _BYTES).flatten().tolist())
    try:
        state = dict(json.loads(text))
        is_known = state["quant_type"] == "nf4" and state["blocksize"] > 0 and state["blocksize"] % LEAST_GROUP == 0
        is_known &= "shape" in state and state.get("nested_blocksize", OUTER_GROUP) == OUTER_GROUP
    except (ValueError, KeyError, TypeError):
        is_known = False
    if not is_known:
        raise ValueError(f"{stored.key(_STATE)} does not describe NF4 in blocks that we know: {text[:200]!r}")
    return state


def _nearest(blocks: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """The code of each value, as a share of its block's peak, and the peaks."""
    peaks = blocks.abs().amax(-1)
    shares = (blocks / peaks.clamp(min=_TINY)[..., None]).contiguous()
    return torch.bucketize(shares, (levels[:-1] + levels[1:]) / 2, out_int32=True).to(torch.uint8), peaks


def _levels(device: torch.device | str) -> Tensor:
    return torch.tensor(NF4_VALUES, dtype=torch.float32, device=device)


def _dynamic_levels() -> Tensor:
    """bitsandbytes' 8-bit type. Each of seven decades has twice the levels of the one below, and 0 and 1 are exact."""
    edges = [torch.linspace(0.1, 1, 2**decade + 1, dtype=torch.float32, device="cpu") for decade in range(7)]
    positive = torch.cat([(x[:-1] + x[1:]) / 2 * 10 ** (decade - 6) for decade, x in enumerate(edges)])
    return torch.cat([-positive.flip(0), positive.new_zeros(1), positive, positive.new_ones(1)])
