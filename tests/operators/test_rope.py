"""rope against its eager formula."""

from functools import partial
from importlib import import_module

import pytest
import torch
from support import randn
from support.layers import assert_as_eager, both_ways, launches

import tilewright as tw
from tilewright.operators.rope import rotate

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


every_layout = pytest.mark.parametrize("layout", ["halves", "interleaved", "interleaved_to_halves"])


@every_layout
@pytest.mark.parametrize(
    ("size", "rotary_dim", "angles", "dtype", "angle_dtype", "keep_dtype"),
    [
        pytest.param(48, 32, (2, 3, 32), BF16, BF16, False, marks=pytest.mark.quick),
        (32, 16, (1, 3, 8), BF16, FP32, False),
        (16, None, (1, 3, 16), FP16, FP32, True),
        (10, 6, (2, 3, 3), FP64, FP64, False),
        (4, 2, (1, 3, 2), FP32, FP32, False),
        (8, 0, (1, 3, 0), FP32, FP32, False),
    ],
)
def test_layouts_and_partial_rotation(size, rotary_dim, angles, dtype, angle_dtype, keep_dtype, layout):
    given = {"q": heads(5, size, dtype), "k": heads(2, size, dtype), "layout": layout, "rotary_dim": rotary_dim}
    given |= {name: randn(*angles, dtype=angle_dtype) for name in ("cos", "sin")} | {"keep_dtype": keep_dtype}
    assert all(x.transpose(1, 2).is_contiguous() for x in assert_as_eager("rotate", given))
    assert len(launches("rotate", given)) == 1


@every_layout
@pytest.mark.parametrize("view", [lambda x: x[..., 1:9], lambda x: x[..., ::2], lambda x: x[:, :, :0]])
def test_one_strided_tensor(view, layout):
    q = view(randn(2, 3, 5, 16))
    cos, sin = randn(1, q.shape[2], 2, 2).unbind(-1)
    given = {"q": q, "k": None, "cos": cos, "sin": sin, "layout": layout, "rotary_dim": 4}
    assert_as_eager("rotate", given)
    assert rotate(**given)[1] is None


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_value_that_is_not_finite_reaches_only_its_partner(interleaved):
    q, angles = heads(1, 16, BF16, 1, 1), randn(1, 1, 4, dtype=BF16)
    q[..., 2], q[..., 9], q[..., 10], q[..., 11] = torch.nan, torch.inf, torch.nan, -0.0
    q.requires_grad_()
    result = tw.nn.rope(q, None, angles, angles, interleaved=interleaved, rotary_dim=8)[0]
    for found in (result, *torch.autograd.grad(result, q, q.detach())):
        assert (~found.flatten().isfinite()).nonzero().flatten().tolist() == [2, 3 if interleaved else 6, 9, 10]
        assert found[..., 9].isinf() and found[..., 11].signbit()


@pytest.mark.parametrize("used", ["q", "k"])
def test_a_partial_rotation_with_one_result_unused(used):
    given = {"q": heads(3, 8, FP32), "k": heads(2, 8, FP32), "cos": randn(1, 3, 4), "sin": randn(1, 3, 4)}
    frozen, place = ({"q", "k"} - {used}), "qk".index(used)
    assert_as_eager("rotate", given | {"rotary_dim": 4}, frozen, lambda f: lambda **given: f(**given)[place])


@pytest.mark.parametrize(
    ("family", "function", "options"),
    [
        ("glm4_moe", "apply_rotary_pos_emb", {"rotary_dim": 8}),
        ("cohere", "apply_rotary_pos_emb", {"layout": "interleaved", "keep_dtype": True}),
        ("deepseek_v3", "apply_rotary_pos_emb_interleave", {"layout": "interleaved_to_halves"}),
        ("deepseek_v2", "apply_rotary_emb", {"layout": "interleaved", "keep_dtype": True}),
    ],
)
def test_as_transformers(family, function, options):
    stock = getattr(import_module(f"transformers.models.{family}.modeling_{family}"), function)
    dtype, angles = BF16 if "keep_dtype" in options else FP32, randn(2, 3, options.get("rotary_dim", 16) // 2)
    table = torch.polar(torch.ones_like(angles), angles)
    cos, sin = torch.view_as_real(table).unbind(-1)
    if family != "deepseek_v2":
        cos, sin = (x.repeat_interleave(2, -1) if family == "cohere" else x.tile(2) for x in (cos, sin))
    given = {"q": heads(3, 16, dtype), "k": heads(1, 16, dtype)}
    expected = both_ways(lambda q, k: stock(q, k, *([table] if family == "deepseek_v2" else [cos, sin])), given)
    torch.testing.assert_close(both_ways(partial(rotate, cos=cos, sin=sin, **options), given), expected)
    assert tw.report().ran == {"tilewright::rotate": 1, "tilewright::rotate_backward": 1}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.nn.rope(x[None, None], None, x, x, rotary_dim=6), "the head's size, 4, not 6"),
        (lambda x: tw.nn.rope(x[None, None], None, x, x, rotary_dim=3), "rotary_dim must be even"),
        (lambda x: tw.nn.rope(x[None, None], None, x[None], x[None], rotary_dim=2), r"2 or 1\], not \[1, 2, 4\]"),
        (lambda x: rotate(x, x, x, x, layout="pairs"), "not 'pairs'"),
        (lambda x: tw.nn.rope(x, x, x, x), r"q must be \[B, H, S, D\]"),
        (lambda x: tw.nn.rope(x[None, None], x[None, None], x, x), r"cos must be \[1 or 1, 2, 4 or 2\]"),
        (lambda x: tw.nn.rope(*[x[None, None, :, :3]] * 2, x, x), "must be even, not 3"),
        (lambda x: tw.nn.rope(x[None, None], x[None, None], x[None], x[None].requires_grad_()), "for cos and sin"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call(randn(2, 4))
