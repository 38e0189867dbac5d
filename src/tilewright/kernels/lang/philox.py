"""The random numbers of PyTorch's CUDA kernels, each computed from its element's linear index.

Those kernels run a grid-stride loop. Thread t owns subsequence t of Philox4x32-10, and the four words of each counter
go to four successive steps of its loop. This holds for every dtype but float64, whose elements take two words.
Dropout's kernel instead gives them to four neighbouring elements.
"""

from __future__ import annotations

from bisect import bisect_left
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.core import Scalar, cdiv
from tilewright.core.sizes import minimum

BLOCK = 256  # threads
WORDS = 4  # of one counter
_MULTIPLIER_0, _MULTIPLIER_1 = tl.constexpr(0xD2511F53), tl.constexpr(0xCD9E8D57)
_KEY_STEP_0, _KEY_STEP_1 = tl.constexpr(0x9E3779B9), tl.constexpr(0xBB67AE85)
_ROUNDS = tl.constexpr(10)


class PhiloxState(NamedTuple):
    """What one of PyTorch's launches draws from."""

    seed: Any  # int64, with the bits of the unsigned seed
    offset: Any  # likewise. It counts the words that each subsequence has given, and is a multiple of 4
    threads: Any  # int32: those in PyTorch's grid


class DropoutDraw(NamedTuple):
    state: PhiloxState
    skipped: Any  # int64: the counters that earlier draws have taken since that state
    doubled: Any  # 1 if a thread takes eight elements in each step, and 0 if four
    threshold: Any  # int64: an element is kept if its word is below this


def grid_threads(count: int, resident_blocks: int) -> int:
    """`resident_blocks` is how many of PyTorch's blocks the whole GPU holds at once."""
    return minimum(cdiv(count, BLOCK), resident_blocks) * BLOCK


def dropout_draw(
    seed: Any, offset: Any, resident_blocks: int, vector: int, count: int, earlier: int, p: float
) -> DropoutDraw:
    """Describes to a kernel a dropout of `count` elements, which follows so many `earlier` ones of that size."""
    threads = grid_threads(count, resident_blocks)
    state = PhiloxState(Scalar(seed, torch.int64), Scalar(offset, torch.int64), threads)
    skipped, threshold = (
        earlier * cdiv(count, threads * WORDS),
        Scalar(words_below(float(np.float32(1 - p))), torch.int64),
    )
    return DropoutDraw(state, skipped, int(vector > WORDS), threshold)


@lru_cache
def words_below(bound: float) -> int:
    """How many words have a `uniform` below the bound. Comparing words saves a slow conversion for each element."""
    return bisect_left(range(2**32), bound, key=lambda x: float(np.float32(x) * 2.0**-32 + np.float32(2.0**-33)))


@triton.jit
def philox(key: tl.tensor, subsequence: tl.tensor, counter: tl.tensor) -> tl.tuple:
    """Philox4x32-10's four uint32 words. The arguments are uint64, and `counter` is the low half of its 128 bits."""
    k0, k1 = _halves(key)
    x0, x1 = _halves(counter)
    x2, x3 = _halves(subsequence)
    for _ in tl.static_range(_ROUNDS):
        low0, high0 = _halves(x0.to(tl.uint64) * _MULTIPLIER_0)
        low1, high1 = _halves(x2.to(tl.uint64) * _MULTIPLIER_1)
        x0, x1, x2, x3 = high1 ^ x1 ^ k0, low1, high0 ^ x3 ^ k1, low0
        k0, k1 = k0 + _KEY_STEP_0, k1 + _KEY_STEP_1
    return x0, x1, x2, x3


@triton.jit
def _halves(x: tl.tensor) -> tl.tuple:
    return x.to(tl.uint32), (x >> 32).to(tl.uint32)


@triton.jit
def random_word(state: PhiloxState, index: tl.tensor) -> tl.tensor:
    """The uint32 that PyTorch draws for the element at `index`, which is below 2**32."""
    index, threads = index.to(tl.uint32), state.threads.to(tl.uint32)
    step = index // threads
    counter = (state.offset.to(tl.uint64) >> 2) + (step >> 2).to(tl.uint64)
    x0, x1, x2, x3 = philox(state.seed.to(tl.uint64), (index - step * threads).to(tl.uint64), counter)
    is_even = (step & 1) == 0
    return tl.where((step & 2) == 0, tl.where(is_even, x0, x1), tl.where(is_even, x2, x3))


@triton.jit
def dropout_kept(draw: DropoutDraw, quad: tl.tensor) -> tl.tensor:
    """The mask [rows, 4 * columns] of the elements from `4 * quad` on, for uint32 `quad` [rows, columns]."""
    state, doubled = draw.state, tl.cast(draw.doubled, tl.uint32)
    vector, threads = quad >> doubled, tl.cast(state.threads, tl.uint32)
    step = vector // threads
    first = (state.offset.to(tl.uint64) >> 2) + tl.cast(draw.skipped, tl.uint64)
    counter = first + ((step << doubled) + (quad & doubled)).to(tl.uint64)
    x0, x1, x2, x3 = philox(state.seed.to(tl.uint64), (vector - step * threads).to(tl.uint64), counter)
    words = tl.join(tl.join(x0, x2), tl.join(x1, x3)).reshape(quad.shape[0], 4 * quad.shape[1])
    return words < draw.threshold.to(tl.uint32)


@triton.jit
def uniform(word: tl.tensor) -> tl.tensor:
    """cuRAND's float32 in (0, 1]."""
    return word.to(tl.float32) * 2.0**-32 + 2.0**-33


@triton.jit
def exponential(word: tl.tensor, FAST_LOG: tl.constexpr) -> tl.tensor:
    """The float32 of `exponential_(1)`."""
    return negative_log(uniform(word), FAST_LOG)


@triton.jit
def negative_log(u: tl.tensor, FAST_LOG: tl.constexpr) -> tl.tensor:
    """Returns -log(u) for a uniform number `u`. The result is never zero.

    PyTorch takes CUDA's approximate logarithm, whose relative error is large near 1. So only FAST_LOG gives its values.
    """
    half_eps = tl.full((), 2.0**-24 if u.dtype == tl.float32 else 2.0**-53, u.dtype)
    log = libdevice.fast_logf(u) if FAST_LOG and u.dtype == tl.float32 else libdevice.log(u)
    return tl.where(u >= 1 - half_eps, half_eps, -log)
