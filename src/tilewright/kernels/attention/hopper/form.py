"""What the Gluon kernels are told of a call. It imports no Gluon."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from tilewright.kernels.attention.problem import Sizes
from tilewright.kernels.attention.schedule import Schedule


@dataclass(frozen=True)
class Form:
    rows: int
    keys: int
    packed: bool
    owns_keys: bool  # a program has a tile of keys and loops over queries
    stages: int = 2
    registers: tuple[int, int] = (240, 24)  # of a consumer's thread, and of any other


form_for = cache(Form)  # constants are told apart by identity


class Problem(NamedTuple):
    sizes: Sizes
    low: Any  # query i sees keys i + low to i + high
    high: Any
    scale: Any
    splits: Any  # programs that share a tile of keys, each with some of its group of heads


class KeyPass(NamedTuple):
    """The arguments that both backward kernels take."""

    of_keys: Any  # descriptors of k and v
    of_queries: Any  # descriptors of q, the result's gradient and the rows' statistics
    problem: Problem
    grads: Any  # Views of the gradients of k and v
    schedule: Schedule
