"""Integer quotients and remainders, against Python's unbounded integers."""

import random

import pytest
import torch
from support import served, tensor


def _truncated(x, y):
    return abs(x) // abs(y) * (1 if (x < 0) == (y < 0) else -1)


OPERATORS = {
    "floor_divide": (torch.floor_divide, lambda x, y: x // y),
    "div, floor": (lambda x, y: torch.div(x, y, rounding_mode="floor"), lambda x, y: x // y),
    "div, trunc": (lambda x, y: torch.div(x, y, rounding_mode="trunc"), _truncated),
    "remainder": (torch.remainder, lambda x, y: x % y),
    "fmod": (torch.fmod, lambda x, y: x - _truncated(x, y) * y),
}


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32], ids=str)
@pytest.mark.parametrize("name", OPERATORS)
def test_by_a_number_and_by_a_tensor(name, dtype):
    (function, reference), info, draw = OPERATORS[name], torch.iinfo(dtype), random.Random(0)
    half = 2 ** (info.bits // 2)
    for y in (1, -1, 2, 7, -7, half, half + 1, -half + 1, info.max // 3, info.max, info.min):
        near_multiples = [n * y + step for n in (0, 1, -1, info.max // y, info.min // y) for step in (-1, 0, 1)]
        drawn = [draw.randint(info.min, info.max) >> shift for shift in range(0, info.bits, 3)]
        lowest = info.min + (y == -1)  # that quotient would overflow
        values = [x for x in (info.min, info.max, *near_multiples, *drawn) if lowest <= x <= info.max]
        x, expected = tensor(values, dtype), [reference(value, y) for value in values]
        for divisor in (y, tensor(y, dtype), torch.full_like(x, y)):
            assert served(function, x, divisor).tolist() == expected, divisor


def test_a_number_divided_by_a_tensor():
    divisors = [1, -1, 7, -7, 2**40, -(2**63)]
    assert served(torch.remainder, 2**62 + 3, tensor(divisors)).tolist() == [(2**62 + 3) % y for y in divisors]
