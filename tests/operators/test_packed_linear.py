"""Every format, through every kernel that decodes it, against float64."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, randn, tensor
from support.packed_weights import FOR_EXPERTS, FORMATS, assert_within_twice, fp8, int4, mxfp4, nf4
from support.products import watching

import tilewright as tw
from tilewright.kernels.gemm.unpack import tilewright_unpack
from tilewright.operators.packed_linear import packed_linear, packed_project, unpack
from tilewright.operators.packed_weight import PackedWeight
from tilewright.operators.row_product import NO_NORM, PackedFewRowsProduct, PackedRowProduct

BF16 = torch.bfloat16
N, K = (328 if ON_GPU else 136), 1152
formats = pytest.mark.parametrize("form", FORMATS)


def ran():
    return {name.removeprefix("tilewright::") for name in tw.report(reset=True).ran}


def both_ways(function, x, bias):
    x, bias = x.detach().requires_grad_(), bias.detach().requires_grad_()
    y = function(x, bias)
    return y, *torch.autograd.grad(y, (x, bias), torch.arange(y.numel(), device=DEVICE).view_as(y).remainder(5).to(y))


def assert_linear(weight, exact, rows, dtype=BF16):
    x, bias = randn(rows, exact.shape[1], dtype=dtype), randn(len(exact), dtype=dtype)
    with watching() as device:
        found = both_ways(lambda x, bias: packed_linear(x, weight, bias), x, bias)
    assert "packed_product" in ran()
    plain = both_ways(lambda x, bias: F.linear(x, exact.to(dtype), bias), x, bias)
    for each in zip(found, plain, both_ways(lambda x, bias: F.linear(x, exact, bias), x.double(), bias.double())):
        assert_within_twice(*each)
    return device.launches


@formats
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
def test_unpacking_rounds_each_weight_once(form, dtype):
    weight, exact = FORMATS[form]((N, K))
    found = unpack(weight, dtype)
    assert ran() == {"unpack"} and torch.equal(found, weight.dequantize(dtype))
    torch.testing.assert_close(found.double(), exact, rtol=torch.finfo(dtype).eps / 2 + 2e-6, atol=1e-7)


@formats
@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.share(8)
def test_a_linear_layer_and_its_gradients(form, rows):
    assert_linear(*FORMATS[form]((N, K)), rows)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("make", [fp8, int4, nf4, mxfp4])
@pytest.mark.share(2)
def test_other_dtypes(make, dtype):
    assert_linear(*make((N, K)), 1, dtype)


def test_many_rows_unpack_first():
    launches = assert_linear(*int4((N, K)), 4100 if ON_GPU else 260)
    assert [launch.kernel for launch in launches].count(tilewright_unpack) == 2


def test_fp8_of_any_size_and_layout():
    weight, exact = fp8((37, 131))
    assert_linear(weight._replace(values=weight.values.T.contiguous().T), exact, 3)


def test_an_order_of_columns():
    (weight, exact), order = int4((N, K)), torch.randperm(K, device=DEVICE)
    weight, exact = weight._replace(order=order.int()), torch.empty_like(exact).index_copy(1, order, exact)
    assert_linear(weight, exact, 3)
    assert torch.equal(unpack(weight, BF16), exact.to(BF16))


@pytest.mark.parametrize("make", [fp8, int4, nf4, mxfp4])
@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.share(3)
def test_an_infinity_or_a_nan_stays_in_its_row_and_column(make, rows):
    weight, exact = make((N, K))
    x, grad = randn(rows, K, dtype=BF16), randn(rows, N, dtype=BF16)
    x[0, 70], grad[-1, 5] = torch.inf, torch.nan
    y = packed_linear(x.requires_grad_(), weight)
    for found, expected in [(y, x.double() @ exact.T), (*torch.autograd.grad(y, x, grad), grad.double() @ exact)]:
        torch.testing.assert_close(found.double(), expected, rtol=0.02, atol=0.03, equal_nan=True)


@pytest.mark.parametrize("rows", [1, 4])
def test_a_gate_of_two_formats(rows):
    (gate, exact_gate), (up, exact_up), x = int4((N, K)), fp8((N, K)), randn(rows, K, dtype=BF16)
    (found,) = packed_project(x, [gate, up], [None, None], "swiglu")
    plain, exact = [F.silu(y @ exact_gate.T.to(y)) * (y @ exact_up.T.to(y)) for y in (x, x.double())]
    assert_within_twice(found, plain, exact)


@formats
def test_layers_of_a_decode_step(form):
    weights, exact = zip(*[FORMATS[form]((n, K)) for n in (N, 40, 7)])
    x, residual, norm = randn(1, K, dtype=BF16), randn(1, K, dtype=BF16), randn(K, dtype=BF16)
    parts = [list(each) for each in zip(*weights)][:3]
    *found, summed = PackedRowProduct.call(
        x, residual, None, norm, 1e-6, 0.0, "before_weight", *parts, [None] * 3, None
    )
    assert ran() == {"packed_row_product"} and torch.equal(summed, x + residual)
    plain, exact = [F.rms_norm(y, (K,), norm.to(y), 1e-6) @ torch.cat(exact).T.to(y) for y in (summed, summed.double())]
    assert_within_twice(torch.cat(found, 1), plain, exact)


@formats
@pytest.mark.parametrize("rows", [3, 19])
def test_layers_of_a_batched_decode_step(form, rows):
    weights, exact = zip(*[FORMATS[form]((n, K)) for n in (40, 7)])
    x, residuals = randn(rows, K, dtype=BF16), [randn(rows, len(w), dtype=BF16) for w in exact]
    found = PackedFewRowsProduct.call(x, *[list(each) for each in zip(*weights)][:3], residuals, None)
    assert ran() == {"packed_few_rows_product"}
    plain, exact = [torch.addmm(torch.cat(residuals, 1).to(y), y, torch.cat(exact).T.to(y)) for y in (x, x.double())]
    assert_within_twice(torch.cat(found, 1), plain, exact)


@pytest.mark.parametrize("make", [fp8, int4, nf4, mxfp4])
@pytest.mark.parametrize("splits", [1, 2])
def test_one_row_in_unrolled_steps(make, splits):
    (weight, exact), x = make((37, K)), randn(1, K, dtype=BF16)
    with watching() as device, tw.gemm.constraints(block_m=1, block_n=8, block_k=1024, split_k=splits):
        found = packed_linear(x, weight)
    assert device.products[0].constants["TILING"].depth == K
    assert_within_twice(found, x @ exact.T.to(BF16), x.double() @ exact.T)


def test_a_decode_steps_launch_takes_weights_that_are_alike():
    parts = [list(each) for each in zip(fp8((256, K))[0], fp8((256, K), rows=1)[0])][:3]
    with pytest.raises(ValueError, match="alike"):
        PackedRowProduct.call(randn(1, K, dtype=BF16), *NO_NORM, *parts, [None] * 2, None)


def test_a_decode_steps_launch_refuses_a_residual_beside_a_bias():
    parts = [[x, x] for x in int4((8, K))[0].parts]
    with pytest.raises(ValueError, match="addends alike"):
        PackedFewRowsProduct.call(
            randn(2, K, dtype=BF16), *parts, [randn(2, 8, dtype=BF16), randn(8, dtype=BF16)], None
        )


@pytest.mark.parametrize("form", FOR_EXPERTS)
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.share(4)
def test_experts(form, tokens):
    (gate_up, exact_up), (down, exact_down) = [FORMATS[form](shape) for shape in ((3, 384, 192), (3, 192, 192))]
    ids, x = torch.rand(tokens, 3, device=DEVICE).topk(2).indices, randn(tokens, 192, dtype=BF16)

    def formula(x, weights):
        gate, up = torch.einsum("th,tknh->tkn", x, exact_up.to(x)[ids]).chunk(2, -1)
        return (torch.einsum("tki,tkhi->tkh", F.silu(gate) * up, exact_down.to(x)[ids]) * weights[..., None]).sum(1)

    weights = randn(tokens, 2, dtype=BF16)
    found = both_ways(lambda x, weights: tw.moe.experts(x, gate_up, down, ids, weights), x, weights)
    inferred = tw.moe.experts(x, gate_up, down, ids, weights)
    assert "experts" in ran()
    plain, exact = both_ways(formula, x, weights), both_ways(formula, x.double(), weights.double())
    for each in [*zip(found[:2], plain, exact), (inferred, plain[0], exact[0])]:
        assert_within_twice(*each)
    torch.testing.assert_close(found[2].double(), exact[2], rtol=0.03, atol=0.03 * exact[2].abs().max().item() + 0.1)


def zeros(*shape, dtype=torch.float32):
    return torch.zeros(shape, dtype=dtype, device=DEVICE)


WORDS, BYTES = zeros(8, 16, dtype=torch.int32), zeros(8, 64, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ((WORDS, zeros(7, 1)), "scales for each row"),
        ((WORDS, zeros(8, 8)), "multiples of 32"),
        ((WORDS, zeros(8, 2, dtype=torch.int32)), "float16 or bfloat16 or float32 scales"),
        ((WORDS.long(), zeros(8, 2)), "float8_e4m3fn, int32 or uint8"),
        ((BYTES, BYTES[:, :2]), "Outer scales"),
        ((BYTES, BYTES[:, :2], zeros(257)), r"float32 \[258\]"),
        ((WORDS[None], zeros(1, 8, 2)), "one matrix"),
    ],
)
def test_bad_weights_are_refused(parts, message):
    with pytest.raises(ValueError, match=message):
        packed_linear(randn(2, 128), PackedWeight(*parts))


def test_bad_input_is_refused():
    weight = PackedWeight(WORDS, zeros(8, 2))
    with pytest.raises(RuntimeError, match=r"\[8, 128\] cannot take float32 \[2, 96\]"):
        packed_linear(randn(2, 96), weight)
    with pytest.raises(ValueError, match="not float64"):
        packed_linear(randn(2, 128, dtype=torch.float64), weight)
    with pytest.raises(RuntimeError, match="no gradient for"):
        packed_linear(randn(2, 128), weight._replace(scales=zeros(8, 2).requires_grad_()))
    with pytest.raises(ValueError, match="experts cannot have"):
        tw.matmul(randn(2, 128), weight._replace(order=WORDS[0]), groups=tensor([2]))
