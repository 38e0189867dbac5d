"""Turns the four words of one Philox counter into numbers, as cuRAND does. A 64-bit number takes two words.

With CUDA, each uses the very instructions that cuRAND does. Some are approximate, so no others give its bits.
"""

from __future__ import annotations

import math

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.kernels.lang.math import PI, sqrt
from tilewright.kernels.lang.philox import uniform

_RADIANS_PER_WORD = tl.constexpr(float(np.float32(2 * math.pi)) * 2.0**-32)


@triton.jit
def words(drawn: tl.tuple, CUDA: tl.constexpr) -> tl.tuple:
    return drawn


@triton.jit
def wide_words(drawn: tl.tuple, CUDA: tl.constexpr) -> tl.tuple:
    return drawn[0].to(tl.uint64) << 32 | drawn[1], drawn[2].to(tl.uint64) << 32 | drawn[3]


@triton.jit
def uniforms(drawn: tl.tuple, CUDA: tl.constexpr) -> tl.tuple:
    return [uniform(word) for word in drawn]


@triton.jit
def wide_uniforms(drawn: tl.tuple, CUDA: tl.constexpr) -> tl.tuple:
    return _wide_uniform(drawn[0], drawn[1]), _wide_uniform(drawn[2], drawn[3])


@triton.jit
def _wide_uniform(low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return (high.to(tl.uint64) << 21 ^ low).to(tl.float64) * 2.0**-53 + 2.0**-54


@triton.jit
def normals(drawn: tl.tuple, CUDA: tl.constexpr) -> tl.tuple:
    return _box_muller(drawn[0], drawn[1], CUDA) + _box_muller(drawn[2], drawn[3], CUDA)


@triton.jit
def _box_muller(first: tl.tensor, second: tl.tensor, CUDA: tl.constexpr) -> tl.tuple:
    radius = sqrt(-2.0 * libdevice.log(uniform(first)))
    angle = second.to(tl.float32) * _RADIANS_PER_WORD + _RADIANS_PER_WORD / 2
    if CUDA:
        return libdevice.fast_sinf(angle) * radius, libdevice.fast_cosf(angle) * radius
    else:
        return tl.sin(angle) * radius, tl.cos(angle) * radius


@triton.jit
def wide_normals(drawn: tl.tuple, CUDA: tl.constexpr) -> tl.tuple:
    u, turns = wide_uniforms(drawn, CUDA)
    radius = sqrt(-2.0 * libdevice.log(u))
    if CUDA:
        return libdevice.sinpi(2 * turns) * radius, libdevice.cospi(2 * turns) * radius
    else:
        angle = 2 * turns * tl.full((), PI, tl.float64)
        return tl.sin(angle) * radius, tl.cos(angle) * radius


WIDE = (wide_words, wide_uniforms, wide_normals)
