"""Int4 with groups: GPTQ, AWQ and compressed-tensors. A weight is (nibble - zero point) * scale in all three."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd

import torch
from torch import Tensor
from torch.nn.functional import pad

from tilewright.core import cdiv
from tilewright.core.dtypes import INDEX_DTYPES, UP_TO_FLOAT32
from tilewright.models.checkpoints.codecs.base import Pieces, regrid
from tilewright.models.checkpoints.stored import Stored
from tilewright.operators.packed_weight import LEAST_GROUP, PackedWeight, blocking_of

_WORDS = [torch.int32]
_MIDDLE = 8
_ONE_IN_EACH_NIBBLE = 0x11111111
# Where each of a word's eight weights lies, counted in nibbles from the lowest.
_IN_ORDER, _AWQ_PLACES = (0, 1, 2, 3, 4, 5, 6, 7), (0, 4, 1, 5, 2, 6, 3, 7)


def _nibbles(words: Tensor, places: Sequence[int] = _IN_ORDER) -> Tensor:
    shifts = words.new_tensor(places) * 4
    return (words[..., None] >> shifts).bitwise_and_(15).flatten(-2)


def _words(nibbles: Tensor, places: Sequence[int] = _IN_ORDER) -> Tensor:
    nibbles = pad(nibbles, (0, -nibbles.size(-1) % 8)) if nibbles.size(-1) % 8 else nibbles
    shifts = nibbles.new_tensor(places) * 4
    return (nibbles.unflatten(-1, (-1, 8)) << shifts).sum(-1, dtype=torch.int32)


def _reordered(values: Tensor, order: Tensor | None, pieces: Pieces) -> Tensor:
    """Column i of the result is column order[i]."""
    if order is None and values.is_contiguous():
        return pieces.copy(values)
    index = None if order is None else order.to(pieces.device)

    def convert(words: Tensor) -> list[Tensor]:
        return [words if index is None else _words(_nibbles(words).index_select(-1, index))]

    return pieces.map(convert, values, values.size(-1) * 8)[0]


@dataclass(frozen=True)
class _Grouped:
    group_size: int  # 0 stands for a whole row
    symmetric: bool

    def _group_of(self, stored: Stored) -> int:
        return min(self.group_size or stored.shape[-1], stored.shape[-1])

    def _count_groups(self, stored: Stored) -> int:
        k, group = stored.shape[-1], self._group_of(stored)
        if gcd(k, group) % LEAST_GROUP:
            raise ValueError(f"{stored.name} has {k} columns in groups of {group}. Both must be multiples of 32")
        return cdiv(k, group)

    def _check_group_index(self, stored: Stored, part: str) -> None:
        if (index := self._group_index(stored, part)) is None:
            return
        k, group = stored.shape[-1], self._group_of(stored)
        stored.require(part, INDEX_DTYPES, (k,))
        if not torch.equal(index.sort().values.long(), torch.arange(k, device=index.device) // group):
            raise ValueError(f"{stored.key(part)} does not put {group} columns in each group")

    def _group_index(self, stored: Stored, part: str) -> Tensor | None:
        """Each column's group. compressed-tensors fills one that it does not use with -1."""
        index = stored.tensors.get(part)
        return None if index is None or bool((index == -1).all()) else index

    def _order(self, stored: Stored, part: str) -> Tensor | None:
        index = self._group_index(stored, part)
        return None if index is None or bool((index.diff() >= 0).all()) else index.argsort(stable=True).int()

    def _assembled(
        self, stored: Stored, values: Tensor, scales: Tensor, zeros: Tensor | None, order: Tensor | None
    ) -> PackedWeight:
        """The kernels take equal groups, so a shorter last one splits all."""
        group = self._group_of(stored)
        blocks = (1, group), (1, gcd(group, stored.shape[-1]))
        scales = regrid(scales, stored.shape, *blocks)
        if zeros is not None and not (self.symmetric and bool((zeros == _MIDDLE).all())):
            scales = torch.stack([scales, regrid(zeros, stored.shape, *blocks).to(scales.dtype)], -1)
        scales = scales.contiguous().to(values.device, copy=True)
        return PackedWeight(values, scales, None, None if order is None else order.to(values.device))

    def _taken_apart(self, weight: PackedWeight, stored: Stored, pieces: Pieces) -> tuple[Tensor, ...]:
        """The values in the model's order of columns, the scales, the zero points, and each column's group."""
        held, group = blocking_of(weight.values, weight.scales), self._group_of(stored)
        both = weight.scales.unbind(-1) if held.has_zeros else (weight.scales, torch.full_like(weight.scales, _MIDDLE))
        scales, zeros = [regrid(x, stored.shape, (1, held.columns), (1, group)) for x in both]
        places = None if weight.order is None else weight.order.argsort()
        index = (torch.arange(stored.shape[-1]) if places is None else places) // group
        return _reordered(weight.values, places, pieces), scales, zeros.int(), index.int()


@dataclass(frozen=True)
class Gptq(_Grouped):
    """Words run along K. Version 1 stores each zero point less one."""

    version: int
    has_order: bool
    borrows: bool  # GPTQModel subtracts those ones from a whole word, so a zero point of 0 borrows from the next

    def check(self, stored: Stored) -> None:
        (n, k), groups = stored.shape[-2:], self._count_groups(stored)
        stored.require("qweight", _WORDS, (k // 8, n))
        stored.require("scales", UP_TO_FLOAT32, (groups, n))
        stored.require("qzeros", _WORDS, (groups, cdiv(n, 8)))
        if self.has_order:
            stored.require("g_idx", INDEX_DTYPES, (k,))
        self._check_group_index(stored, "g_idx")
        stored.allow_only("qweight", "scales", "qzeros", "g_idx")

    def read(self, stored: Stored, pieces: Pieces) -> PackedWeight:
        order, zeros = self._order(stored, "g_idx"), _nibbles(self._shifted(stored.tensors["qzeros"], 1))
        values = _reordered(stored.tensors["qweight"].T, order, pieces)
        return self._assembled(stored, values, stored.tensors["scales"].T, zeros.T[: len(values)], order)

    def write(self, weight: PackedWeight, stored: Stored, pieces: Pieces) -> dict[str, Tensor]:
        values, scales, zeros, index = self._taken_apart(weight, stored, pieces)
        return {"qweight": values.T, "scales": scales.T, "qzeros": self._shifted(_words(zeros.T), -1), "g_idx": index}

    def _shifted(self, zeros: Tensor, by: int) -> Tensor:
        if self.version == 2:
            return zeros
        return zeros + by * _ONE_IN_EACH_NIBBLE if self.borrows else _words((_nibbles(zeros) + by) & 15)


@dataclass(frozen=True)
class Awq(_Grouped):
    """Its "gemm" layout, whose words run along N."""

    def check(self, stored: Stored) -> None:
        (n, k), groups = stored.shape[-2:], self._count_groups(stored)
        if n % 8:
            raise ValueError(f"{stored.name} has {n} rows, and AWQ needs a multiple of 8")
        stored.require("qweight", _WORDS, (k, n // 8))
        stored.require("scales", UP_TO_FLOAT32, (groups, n))
        stored.require("qzeros", _WORDS, (groups, n // 8))
        stored.allow_only("qweight", "scales", "qzeros")

    def read(self, stored: Stored, pieces: Pieces) -> PackedWeight:
        def convert(words: Tensor) -> list[Tensor]:
            return [_words(_nibbles(words[..., None], _AWQ_PLACES).mT)]

        values = pieces.map(convert, stored.tensors["qweight"].T, stored.shape[-1] * 8)[0].flatten(0, 1)
        zeros = _nibbles(stored.tensors["qzeros"], _AWQ_PLACES)
        return self._assembled(stored, values, stored.tensors["scales"].T, zeros.T, None)

    def write(self, weight: PackedWeight, stored: Stored, pieces: Pieces) -> dict[str, Tensor]:
        def convert(eight_rows: Tensor) -> list[Tensor]:
            return [_words(_nibbles(eight_rows).mT, _AWQ_PLACES)[..., 0]]

        values, scales, zeros, _ = self._taken_apart(weight, stored, pieces)
        (values,) = pieces.map(convert, values.unflatten(0, (-1, 8)), stored.shape[-1] * 8)
        return {"qweight": values.T, "scales": scales.T, "qzeros": _words(zeros.T, _AWQ_PLACES)}


@dataclass(frozen=True)
class CompressedInt4(_Grouped):
    """compressed-tensors' "pack-quantized". Zero points are words along N, or signed bytes in its early releases."""

    has_order: bool = False
    scale_dtype: torch.dtype = torch.bfloat16  # for `pack`

    def check(self, stored: Stored) -> None:
        (*batch, n, k), groups = stored.shape, self._count_groups(stored)
        stored.require("_packed", _WORDS, (*batch, n, k // 8))
        stored.require("_scale", UP_TO_FLOAT32, (*batch, n, groups))
        if "_shape" in stored.tensors and (shape := stored.tensors["_shape"].tolist()) != list(stored.shape):
            raise ValueError(f"{stored.key('_shape')} says {shape}, and the model needs {list(stored.shape)}")
        if self._has_byte_zeros(stored):
            stored.require("_zero_point", [torch.int8], (*batch, n, groups))
        elif "_zero_point" in stored.tensors or not self.symmetric:
            stored.require("_zero_point", _WORDS, (*batch, cdiv(n, 8), groups))
        if self.has_order:
            stored.require("_g_idx", INDEX_DTYPES, (k,))
        self._check_group_index(stored, "_g_idx")
        stored.allow_only("_packed", "_scale", "_shape", "_zero_point", *([] if batch else ["_g_idx"]))

    def read(self, stored: Stored, pieces: Pieces) -> PackedWeight:
        order, zeros = self._order(stored, "_g_idx"), stored.tensors.get("_zero_point")
        if zeros is not None:
            zeros = zeros + _MIDDLE if self._has_byte_zeros(stored) else _nibbles(zeros.mT)[..., : stored.shape[-2]].mT
        values = _reordered(stored.tensors["_packed"], order, pieces)
        return self._assembled(stored, values, stored.tensors["_scale"], zeros, order)

    def write(self, weight: PackedWeight, stored: Stored, pieces: Pieces) -> dict[str, Tensor]:
        values, scales, zeros, index = self._taken_apart(weight, stored, pieces)
        parts = {"_packed": values, "_scale": scales, "_shape": torch.tensor(stored.shape)}
        if "_zero_point" in stored.tensors:
            as_bytes = self._has_byte_zeros(stored)
            parts["_zero_point"] = (zeros - _MIDDLE).to(torch.int8) if as_bytes else _words(zeros.mT).mT
        return parts | ({"_g_idx": index} if "_g_idx" in stored.tensors else {})

    def pack(self, weight: Tensor, pieces: Pieces) -> PackedWeight:
        def convert(rows: Tensor) -> tuple[Tensor, Tensor]:
            groups = rows.float().unflatten(1, (-1, self.group_size))
            scales = (groups.abs().amax(-1) / 7.5).clamp(min=torch.finfo(self.scale_dtype).tiny).to(self.scale_dtype)
            steps = (groups / scales[..., None]).round_().clamp_(-_MIDDLE, _MIDDLE - 1)
            return _words(steps.add_(_MIDDLE).int().flatten(1)), scales

        values, scales = pieces.map(convert, weight, weight.size(1))
        return PackedWeight(values, scales)

    def _has_byte_zeros(self, stored: Stored) -> bool:
        return "_zero_point" in stored.tensors and stored.tensors["_zero_point"].dtype is torch.int8
