"""What pointwise ops do not ask of a plan: several launches, scratch, and lists of tensors and numbers."""

import pytest
import torch
import triton
import triton.language as tl
from support import tensor

import tilewright as tw
from tilewright.core import Scalar
from tilewright.operators import library

pytestmark = pytest.mark.quick


@triton.jit
def _scale(out, x, factor, length, BLOCK: tl.constexpr):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < length) * factor, i < length)


def _plan(p, tensors, factors):
    results = []
    for x, factor in zip(tensors, factors, strict=True):
        scratch, result = p.empty(x.shape, x.dtype), p.empty(x.shape, x.dtype)
        p.launch(_scale, (1,), scratch, x, Scalar(factor, torch.float32), x.numel, BLOCK=8)
        p.launch(_scale, (1,), result, scratch, Scalar(-1.0, torch.float32), x.numel, BLOCK=8)
        results.append(result)
    return results


def test_launches_run_in_order_through_scratch():
    scale_all = library.Operator(
        "scale_all", "(Tensor[] xs, Scalar[] factors) -> Tensor[]", _plan, lambda xs, _: xs
    ).overload
    for factor in (2, 5):
        results = scale_all([tensor([1.0, 2.0]), tensor([3.0])], [factor, 0.5])
        assert [x.tolist() for x in results] == [[-factor, -2 * factor], [-1.5]]
    assert tw.report().ran == {"tilewright::scale_all": 2}
