"""rms_norm against its eager formula."""

import pytest
import torch
from support import DEVICE, eager_layers, randn
from support.layers import assert_as_eager, launches

import tilewright as tw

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


@pytest.mark.parametrize(("dtype", "has_residual"), [(BF16, False), (FP32, True)])
def test_rms_norm_without_a_weight(dtype, has_residual):
    x = randn(3, 2, 24, dtype=dtype)
    x[0] = 0
    assert_as_eager("rms_norm", {"x": x, "weight": None, "residual": x.flip(1) if has_residual else None})
    assert set(tw.report().ran) == {"tilewright::unweighted_rms_norm", "tilewright::unweighted_rms_norm_backward"}


@pytest.mark.parametrize("has_weight", [False, True])
def test_heads_of_a_joint_projection_are_normalised_with_no_copy(has_weight):
    q = randn(2, 3, 6, 16, dtype=BF16)[:, :, 1:4].transpose(1, 2)
    given = {"x": q, "weight": randn(16, dtype=BF16) if has_weight else None}
    assert_as_eager("rms_norm", given)
    assert len(launches("rms_norm", given)) == 1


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


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.nn.rms_norm(x, x[0, :3]), r"weight \[width\], not \[2, 4\] and \[3\]"),
        (lambda x: tw.nn.rms_norm(x, x[0], residual=x[0]), "residual must have the shape of x"),
        (lambda x: tw.nn.rms_norm(x, x[0], cast="late"), "not 'late'"),
        (lambda x: tw.nn.rms_norm(x, x[0].double()), "all must be"),
        (lambda x: tw.nn.rms_norm(x, 1.0), "weight must be a tensor, not float"),
        (lambda x: tw.nn.rms_norm(x, None, offset=1.0), "the weight cannot be None"),
        (lambda x: tw.nn.rms_norm(x[0, 0], None), "not a 0-d tensor"),
        (lambda x: tw.nn.rms_norm(x.int(), x[0]), "x must be a float"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call(randn(2, 4))
