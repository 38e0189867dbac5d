"""rms_norm, rope and the gated activations against their eager formulas."""

import pytest
import torch
from support import DEVICE, randn
from support.layers import assert_as_eager, layer

import tilewright as tw
from tilewright.verification import eager_layers

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


@pytest.mark.parametrize(
    ("shape", "dtypes", "options"),
    [
        pytest.param((2, 3, 40), (BF16, BF16, BF16), {}, marks=pytest.mark.quick),
        ((2, 3, 4, 16), (BF16, BF16), {"eps": 0.5}),
        ((5, 37), (FP16, FP16, FP16), {"offset": 1.0, "cast": "after_weight"}),
        ((5, 24), (BF16, FP32), {}),
        ((5, 24), (BF16, FP32), {"cast": "after_weight"}),
        ((5, 24), (BF16, FP32, FP32), {}),
        ((24,), (FP64, FP64, FP64), {"offset": 0.1}),
        ((3, 1), (FP32, FP32, FP32), {"eps": 1.0}),
        ((1, 70_000), (FP32, FP32, FP32), {}),
        ((0, 8), (FP32, FP32, FP32), {}),
        ((2, 0), (FP32, FP32), {}),
    ],
)
def test_rms_norm(shape, dtypes, options):
    shapes = {"x": shape, "weight": shape[-1:], "residual": shape}
    given = {name: randn(*shapes[name], dtype=dtype) for name, dtype in zip(shapes, dtypes)}
    results = assert_as_eager("rms_norm", given | options)
    if "residual" in given:
        assert torch.equal(results[1], given["x"] + given["residual"])


@pytest.mark.parametrize("cast", ["before_weight", "after_weight"])
def test_rms_norm_rounds_where_the_model_does(cast):
    x, weight, residual = randn(4, 256, dtype=BF16), randn(256, dtype=BF16), randn(4, 256, dtype=BF16)
    ours, stock = (f(x, weight, residual=residual, cast=cast)[0] for f in (tw.nn.rms_norm, eager_layers.rms_norm))
    assert (ours != stock).sum() <= 2  # the other order differs in a quarter of them


@pytest.mark.parametrize(
    "view", [lambda x: x.transpose(0, 1), lambda x: x.mT, lambda x: x[..., 1::2], lambda x: x[:1].expand(3, -1, -1)]
)
def test_rms_norm_takes_any_strides(view):
    x = view(randn(3, 4, 16))
    given = {"x": x, "weight": randn(2 * x.shape[-1])[::2], "residual": randn(*x.shape)}
    assert assert_as_eager("rms_norm", given)[0].stride() == torch.empty_like(x).stride()


@pytest.mark.parametrize("frozen", [["weight"], ["x", "residual"], ["x"]])
def test_rms_norm_with_frozen_inputs(frozen):
    assert_as_eager("rms_norm", {"x": randn(3, 8), "weight": randn(8), "residual": randn(3, 8)}, frozen)


@pytest.mark.parametrize("used", [0, 1])
def test_rms_norm_with_one_result_unused(used):
    given = {"x": randn(3, 8), "weight": randn(8), "residual": randn(3, 8)}
    assert_as_eager("rms_norm", given, ["weight"], lambda f: lambda **given: f(**given)[used].sum())


def test_rms_norm_leaves_a_shared_gradient_alone():
    x, grad = torch.ones(2, 8, device=DEVICE, requires_grad=True), torch.full((2, 8), 3.0, device=DEVICE)
    (x + tw.nn.rms_norm(x, torch.ones(8, device=DEVICE), 0.0)).backward(grad)
    assert (x.grad == 3).all() and (grad == 3).all()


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


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (FP32, FP32), (FP16, FP32), (FP64, FP64)])
@pytest.mark.parametrize(("name", "options"), [("swiglu", {}), ("geglu", {}), ("geglu", {"approximate": "tanh"})])
def test_gated_activations(name, options, dtypes):
    gate, up = 3 * randn(5, 48, dtype=dtypes[0])[:, :24], randn(24, 5, dtype=dtypes[1]).T
    assert_as_eager(name, {"gate": gate, "up": up} | options)


@pytest.mark.parametrize(
    ("rows", "activation", "frozen"),
    [((2, 3), "swiglu", []), ((), "geglu", ["weight"]), ((4,), "geglu_tanh", ["gate", "bias"]), ((0,), "swiglu", [])],
)
def test_glu_linear(rows, activation, frozen):
    given = {"gate": randn(*rows, 16), "up": randn(*rows, 16), "weight": randn(5, 16), "bias": randn(5)}
    assert_as_eager("glu_linear", given | {"activation": activation}, frozen)


def test_glu_linear_saves_only_its_inputs():
    inputs, saved = [randn(4, 16).requires_grad_() for _ in range(3)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), lambda x: x):
        layer("glu_linear")(*inputs, None, "swiglu")
    assert saved == [x.data_ptr() for x in inputs]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.nn.rms_norm(x, x[0, :3]), r"weight \[width\], not \[2, 4\] and \[3\]"),
        (lambda x: tw.nn.rms_norm(x, x[0], residual=x[0]), "residual must have the shape of x"),
        (lambda x: tw.nn.rms_norm(x, x[0], cast="late"), "not 'late'"),
        (lambda x: tw.nn.rms_norm(x, x[0].double()), "all must be"),
        (lambda x: tw.nn.rms_norm(x, None), "weight must be a tensor, not None"),
        (lambda x: tw.nn.rms_norm(x.int(), x[0]), "x must be a float"),
        (lambda x: tw.nn.rope(x, x, x, x), r"q must be \[B, H, S, D\]"),
        (lambda x: tw.nn.rope(x[None, None], x[None, None], x, x), r"cos must be \[1 or 1, 2, 4 or 2\]"),
        (lambda x: tw.nn.rope(*[x[None, None, :, :3]] * 2, x, x), "must be even, not 3"),
        (lambda x: tw.nn.rope(x[None, None], x[None, None], x[None], x[None].requires_grad_()), "for cos and sin"),
        (lambda x: tw.nn.swiglu(x, x[0]), "up must have the shape of gate"),
        (lambda x: tw.nn.geglu(x, x, "fast"), "not 'fast'"),
        (lambda x: layer("glu_linear")(x, x, x, None, "silu"), "not a gated activation"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call(randn(2, 4))
