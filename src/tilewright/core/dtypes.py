"""Sets of dtypes, and PyTorch's type promotion over specs."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

import torch

from tilewright.core.spec import Number, Spec

if TYPE_CHECKING:
    from tilewright.core.planner import Planner

BOOL = frozenset({torch.bool})
INTEGERS = frozenset({torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
HALVES = frozenset({torch.float16, torch.bfloat16})
UP_TO_FLOAT32 = HALVES | {torch.float32}
FLOATS = UP_TO_FLOAT32 | {torch.float64}
INTEGRAL = BOOL | INTEGERS
NUMERIC = INTEGERS | FLOATS
ALL = BOOL | NUMERIC
INDEX_DTYPES = (torch.int32, torch.int64)

# PyTorch casts and fills these, but has next to no arithmetic for them.
WIDE_UNSIGNED = frozenset({torch.uint16, torch.uint32, torch.uint64})
FP8 = frozenset({torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz})
CASTABLE = ALL | WIDE_UNSIGNED | FP8


def short_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALVES else dtype


@cache
def argument_dtype(dtype: torch.dtype) -> torch.dtype:
    """The width at which a number must reach a kernel to become `dtype` as it does in PyTorch."""
    if dtype in (torch.bool, torch.float64):
        return dtype
    return torch.float32 if dtype.is_floating_point else torch.int64


def promote(operands: Iterable[Spec | Number], default_dtype: torch.dtype) -> torch.dtype:
    """`torch.result_type`: 0-d tensors, and below them Python numbers, count only by being of a higher kind."""
    ranks: dict[int, torch.dtype] = {}
    for operand in operands:
        dtype = operand.dtype
        if isinstance(operand, Spec):
            rank = 0 if operand.shape else 1
        else:
            rank = 2 if operand.wrapped else 1
            if operand.wrapped and dtype.is_floating_point:
                dtype = default_dtype
        ranks[rank] = torch.promote_types(ranks.get(rank, dtype), dtype)
    return max((ranks[rank] for rank in sorted(ranks)), key=_kind)


def can_cast(source: torch.dtype, destination: torch.dtype) -> bool:
    """`torch.can_cast`: whether a result may be written to an `out=` tensor of that dtype."""
    return _kind(source) <= _kind(destination)


@cache
def limits(dtype: torch.dtype) -> tuple[float, float]:
    """The lowest and highest doubles that `dtype` holds."""
    if dtype.is_floating_point:
        return torch.finfo(dtype).min, torch.finfo(dtype).max
    if dtype is torch.bool:
        return 0, 1
    info = torch.iinfo(dtype)
    return info.min, info.max if info.bits < 64 else math.nextafter(info.max, 0)


def value_range(dtype: torch.dtype) -> tuple[float, float]:
    """The values from which a maximum and a minimum start. Unlike `limits`, they are exact, and infinite for floats."""
    return (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


@cache
def always_fits(source: torch.dtype, destination: torch.dtype) -> bool:
    """Whether no value of `source` overflows `destination`."""
    if source not in CASTABLE or destination not in CASTABLE:
        return False
    if destination is torch.bool:
        return True
    if source.is_floating_point and (destination in FP8 or not destination.is_floating_point):
        return False
    (low, high), (lowest, highest) = limits(source), limits(destination)
    return lowest <= low and high <= highest


def require_fit(p: Planner, number: Number, dtype: torch.dtype) -> None:
    """Leaves a number that overflows `dtype` to PyTorch, which raises for some ops and wraps for others."""
    if not always_fits(number.dtype, dtype):
        p.require(number, *limits(dtype), allow_nonfinite=dtype in FLOATS)


def _kind(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else 0 if dtype is torch.bool else 1
