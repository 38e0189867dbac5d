"""rope against its eager formula."""

import pytest
import torch
from support import randn
from support.layers import assert_as_eager

import tilewright as tw

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def heads(count, size, dtype, batch=2, positions=3):
    return randn(batch, positions, count, size, dtype=dtype).transpose(1, 2)


@pytest.mark.parametrize(
    ("size", "angles", "dtype", "angle_dtype"),
    [
        pytest.param(32, (2, 3, 32), BF16, BF16, marks=pytest.mark.quick),
        (48, (1, 3, 24), FP16, FP16),
        (16, (1, 3, 16), BF16, FP32),
        (6, (2, 3, 6), FP64, FP64),
        (2, (2, 3, 1), FP32, BF16),
    ],
)
def test_rope_keeps_the_order_of_projections(size, angles, dtype, angle_dtype):
    given = {"q": heads(5, size, dtype), "k": heads(2, size, dtype)}
    given |= {name: randn(*angles, dtype=angle_dtype) for name in ("cos", "sin")}
    assert all(x.transpose(1, 2).is_contiguous() for x in assert_as_eager("rope", given))


@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x[..., 1:9], lambda x: x[..., ::2], lambda x: x[:, :, :0], lambda x: x[:, :0]]
)
def test_rope_takes_any_strides_and_empty_inputs(view):
    q = view(randn(2, 3, 5, 16))
    k, (cos, sin) = randn(2, 1, *q.shape[2:]), randn(2, 1, q.shape[3], q.shape[2]).mT
    assert all(x.is_contiguous() for x in assert_as_eager("rope", {"q": q, "k": k, "cos": cos, "sin": sin}))


def test_an_unused_result_has_a_gradient_of_zero():
    given = {"q": heads(3, 8, FP32), "k": heads(2, 8, FP32), "cos": randn(1, 3, 8), "sin": randn(1, 3, 8)}
    assert_as_eager("rope", given, ["k"], lambda f: lambda **given: f(**given)[0])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.nn.rope(x, x, x, x), r"q must be \[B, H, S, D\]"),
        (lambda x: tw.nn.rope(x[None, None], x[None, None], x, x), r"cos must be \[1 or 1, 2, 4 or 2\]"),
        (lambda x: tw.nn.rope(*[x[None, None, :, :3]] * 2, x, x), "must be even, not 3"),
        (lambda x: tw.nn.rope(x[None, None], x[None, None], x[None], x[None].requires_grad_()), "for cos and sin"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call(randn(2, 4))
