"""One sample for each row: the class whose probability over an exponential number is the largest."""

from __future__ import annotations

import torch
import triton
import triton.language as tl

from tilewright.aten.copies import empty_like
from tilewright.aten.extremes import value_and_position
from tilewright.core import Decline, Planner, Spec, op
from tilewright.core.dtypes import FLOATS
from tilewright.core.layout import is_contiguous
from tilewright.kernels import random
from tilewright.kernels.lang.casts import round_to
from tilewright.kernels.lang.math import divide
from tilewright.kernels.lang.philox import negative_log
from tilewright.kernels.pointwise.formula import require_dtypes, result_for
from tilewright.kernels.random import Distribution, sources, winners

aten = torch.ops.aten
_MOST_CLASSES = 2**24


@triton.jit
def multinomial(u: tl.tensor, inputs: tl.tuple, params: tl.tuple, DTYPE: tl.constexpr, CUDA: tl.constexpr) -> tl.tuple:
    """A probability of zero scores -1, which tells a row of zeros from one whose quotients underflow."""
    (probability,) = inputs
    is_valid = (probability >= 0) & (probability < float("inf"))
    tl.device_assert(is_valid, "probability tensor contains either `inf`, `nan` or element < 0")
    return (tl.where(probability > 0, divide(probability, round_to(negative_log(u, CUDA), DTYPE)), -1),)


@op(aten.multinomial.default, aten.multinomial.out, draws=True)
def sample(p: Planner, x: Spec, count: int, replacement: bool, _generator: None, out: Spec | None = None) -> Spec:
    require_dtypes([x], FLOATS)
    if len(x.shape) not in (1, 2) or x.shape[-1] > _MOST_CLASSES:
        raise Decline("the probabilities are not one or two dimensions of up to 2**24 classes")
    if count != 1:
        raise Decline("several samples are asked for")
    scores = empty_like(p, x, None)
    source = sources.wide_uniforms if x.dtype is torch.float64 else sources.uniforms
    random.fill(p, Distribution(source, multinomial), scores, [x])
    result = result_for(p, out, (*x.shape[:-1], 1), torch.int64)
    if not is_contiguous(result):
        raise Decline("the output is not contiguous")
    best = p.empty(result.shape, x.dtype, result.strides)
    value_and_position(True, p, scores, -1, True, best, result)
    winners.check(p, result, best)
    return result
