"""All that the choice of a GEMM's config depends on, apart from the target and the pins."""

from __future__ import annotations

from enum import StrEnum
from typing import Any, NamedTuple

import torch

from tilewright.core import Spec, cdiv
from tilewright.core.dtypes import FP8, short_name
from tilewright.core.sizes import Size


class Layout(StrEnum):
    """Which way an operand runs in whole, aligned vectors. Its lines are x's rows, or w's columns."""

    K_MAJOR = "k-major"
    LINE_MAJOR = "line-major"
    UNALIGNED = "unaligned"


class Grouping(StrEnum):
    """How a product falls into groups whose bounds are on the device. The kernels know these by value."""

    NONE = "none"
    ROWS = "ragged rows"  # each range of x's rows has its own weights
    CHOSEN = "chosen"  # each of x's rows names its weights
    DEPTH = "ragged depth"  # each range of K gives its own result


class Groups(NamedTuple):
    grouping: Grouping
    table: Spec  # 1-D: where each group ends or, if CHOSEN, each row's group
    expected: int = 0  # rows in a group that has any; 0 is an even share


class WeightFormat(StrEnum):
    NONE = "none"
    MXFP4 = "mxfp4"
    FP8 = "block fp8"  # stored tuning entries have this name
    INT4 = "int4"
    NF4 = "nf4"

    @property
    def bits(self) -> int:
        return 8 if self is WeightFormat.FP8 else 4


class Problem(NamedTuple):
    m: int
    n: int  # of the weights: a gate's two halves both count
    k: int
    dtype: torch.dtype
    out_dtype: torch.dtype
    batch: int = 1
    x: Layout = Layout.K_MAJOR
    w: Layout = Layout.K_MAJOR
    out_aligned: bool = True
    gated: bool = False
    low_precision: bool = False  # TF32 for float32, or fast accumulation for fp8
    grouping: Grouping = Grouping.NONE  # the ragged side, m or k, then counts all groups together
    groups: int = 0
    expected: int = 0  # rows in a group that has any; 0 is an even share
    gathered: bool = False  # x's rows come through an index
    scattered: int = 0  # rows of the product that are summed into each row of the result
    packing: WeightFormat = WeightFormat.NONE  # of the weights
    block_scaled: bool = False  # the operands are `Scaled`

    @property
    def is_packed(self) -> bool:
        return self.packing is not WeightFormat.NONE

    @property
    def aligned(self) -> bool:
        return Layout.UNALIGNED not in (self.x, self.w)

    @property
    def has_ragged_rows(self) -> bool:
        return self.grouping in (Grouping.ROWS, Grouping.CHOSEN)

    @property
    def is_exact_fp8(self) -> bool:
        return self.dtype.itemsize == 1 and not self.low_precision

    @property
    def weight_bytes(self) -> float:
        """The bytes of one weight, with about its share of a scale."""
        return (self.packing.bits + 0.25) / 8 if self.is_packed else self.dtype.itemsize

    @property
    def accumulator(self) -> torch.dtype:
        return torch.float64 if self.dtype is torch.float64 else torch.float32

    def bucket(self) -> Problem:
        """The problem that stands for all with as many tiles, so that a growing size is seldom ranked anew."""
        m = self.m if self.has_ragged_rows and self.m < 64 else _rounded(self.m)
        fields: tuple[Any, ...] = (m, _rounded(self.n), _rounded(self.k), *self[3:])
        return Problem._make([int(x) if type(x) is Size else x for x in fields])  # a general plan serves one bucket

    def __str__(self) -> str:
        sizes = f"{self.batch} of " * (self.batch > 1) + f"{self.m}x{self.n}x{self.k}"
        traits = [f"x {self.x}", f"w {self.w}", *["gated"] * self.gated, *["low precision"] * self.low_precision]
        traits += [f"{self.grouping} in {self.groups} groups"] * bool(self.groups) + ["gathered"] * self.gathered
        traits += ["scattered"] * bool(self.scattered) + [self.packing] * self.is_packed
        traits += ["block scales"] * self.block_scaled
        return f"{sizes} {short_name(self.dtype)} ({', '.join(traits)})"


def default_out_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype in FP8 else dtype


def _rounded(size: int) -> int:
    step = 16 if size <= 256 else 64
    return size if size == 1 else cdiv(size, step) * step
