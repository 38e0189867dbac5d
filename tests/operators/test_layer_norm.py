"""layer_norm against PyTorch's own."""

from dataclasses import replace

import pytest
import torch
from support import DEVICE, current_device, eager_layers, randn, with_target
from support.layers import assert_as_eager, both_ways, launches

import tilewright as tw

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


def arguments(shape, *dtypes):
    shapes = {"x": shape, "weight": shape[-1:], "bias": shape[-1:], "residual": shape}
    return {name: dtype and randn(*shapes[name], dtype=dtype) for name, dtype in zip(shapes, dtypes)}


@pytest.mark.parametrize(
    ("shape", "dtypes"),
    [
        pytest.param((2, 3, 40), (BF16, BF16, BF16, BF16), marks=pytest.mark.quick),
        ((5, 37), (FP16, None, FP16, FP16)),
        ((5, 24), (BF16, FP32)),
        ((5, 24), (BF16,)),
        ((5, 24), (BF16, FP32, FP32, FP32)),
        ((24,), (FP64, FP64, FP64, FP64)),
        ((0, 8), (FP32, FP32, FP32, FP32)),
        ((2, 0), (FP32, FP32)),
    ],
)
def test_layer_norm(shape, dtypes):
    given = arguments(shape, *dtypes)
    results = assert_as_eager("layer_norm", given)
    if "residual" in given:
        assert torch.equal(results[1], given["x"] + given["residual"])


@pytest.mark.parametrize("shape", [(2, 20_001), (1, 70_000)])
def test_the_parts_of_a_long_row_have_unlike_means(shape):
    given = arguments(shape, FP32, FP32, FP32, FP32)
    given["x"] += torch.linspace(-20, 50, shape[1], device=DEVICE)
    assert_as_eager("layer_norm", given, around=lambda f: lambda **given: f(**given)[0].square())


@pytest.mark.parametrize("frozen", [[], ["weight"], ["bias"], ["x", "residual"]])
@pytest.mark.parametrize("tokens", [3, 130], ids=["few rows", "summed by the row kernel"])
def test_frozen_inputs(tokens, frozen):
    target = current_device().target
    with with_target(replace(target, cores=1, rows=replace(target.rows, summing_threads_per_core=1))):
        assert_as_eager("layer_norm", arguments((tokens, 64), FP32, FP32, FP32, FP32), frozen)


@pytest.mark.parametrize("view", [lambda x: x.transpose(0, 1), lambda x: x.mT, lambda x: x[:1].expand(3, -1, -1)])
def test_it_takes_any_strides(view):
    x = view(randn(3, 4, 16))
    given = {"x": x, "weight": randn(2 * x.shape[-1])[::2], "residual": randn(*x.shape)}
    assert assert_as_eager("layer_norm", given)[0].stride() == torch.empty_like(x).stride()


@pytest.mark.parametrize("used", [0, 1])
def test_one_result_unused(used):
    given = arguments((3, 8), FP32, FP32, FP32, FP32)
    assert_as_eager("layer_norm", given, ["weight", "bias"], lambda f: lambda **given: f(**given)[used].square())


def test_constant_distant_and_spoilt_rows():
    x = randn(5, 100)
    x[0], x[1], x[2] = 1234.567, 3e38, x[2] + 1e4
    x[3, 7] = torch.inf
    ours = both_ways(tw.nn.layer_norm, {"x": x})
    exact = both_ways(eager_layers.layer_norm, {"x": x.double()})
    assert not ours[0][:2].any() and all(found[3].isnan().all() for found in ours)
    torch.testing.assert_close(*[[t[[0, 2, 4]].float() for t in each] for each in (ours, exact)], atol=2e-3, rtol=1e-4)
    assert ours[1][1].isfinite().all()


def test_a_post_norm_writes_its_sum_only_for_a_backward():
    given = arguments((2, 3, 24), BF16, BF16, BF16, BF16) | {"eps": 1e-12}
    assert_as_eager("add_layer_norm", given)
    assert_as_eager("add_layer_norm", given, ["x", "residual"])
    assert [launch.constants["OUTPUTS"] for launch in launches("add_layer_norm", given)] == [1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: tw.nn.layer_norm(x, None, x[0, :3]), r"bias \[width\], not \[2, 4\] and \[3\]"),
        (lambda x: tw.nn.layer_norm(x, (4,)), "weight must be a tensor, not tuple"),
        (lambda x: tw.nn.layer_norm(x, residual=x[0]), "residual must have the shape of x"),
        (lambda x: tw.nn.layer_norm(x, x[0].double()), "all must be"),
        (lambda x: tw.nn.layer_norm(x.int()), "x must be a float"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(randn(2, 4))
