"""The Gluon product of packed weights and of block scales, on a Hopper GPU. With few SMs, programs take many tiles."""

import pytest
import torch
import torch.nn.functional as F
from support import current_device, randn, tensor
from support.packed_weights import FORMATS, assert_within_twice, fp8, int4, mxfp4
from support.products import watching

import tilewright as tw
from tilewright.kernels.gemm.heuristics.hopper_costs import PACKED_FITS, SCALED_TILES, Use
from tilewright.operators.fp8.product import Product
from tilewright.operators.packed_linear import packed_linear

pytestmark = pytest.mark.skipif(not current_device().target.has_warpgroups, reason="needs a Hopper GPU")

BF16 = torch.bfloat16


def pins_of(tile):
    return {"block_m": tile.rows, "block_n": tile.columns, "stream_k": False}


def on_gluon(function, *args, cores=5, **pins):
    with watching(cores=cores) as device, tw.gemm.constraints(warp_specialized=True, **pins):
        result = function(*args)
    assert any(launch.kernel.is_gluon() for launch in device.launches) and not device.products
    return result


def assert_linear(made, rows, dtype=BF16, **pins):
    weight, exact = made
    x, bias = randn(rows, exact.shape[1], dtype=dtype), randn(len(exact), dtype=dtype)
    found = on_gluon(packed_linear, x, weight, bias, **pins)
    assert_within_twice(found, F.linear(x, exact.to(dtype), bias), F.linear(x.double(), exact, bias.double()))


@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize(("rows", "columns", "dtype"), [(256, 128, BF16), (64, 192, torch.float16)], ids=str)
def test_every_format(form, rows, columns, dtype):
    assert_linear(FORMATS[form]((328, 1344)), 333, dtype, block_m=rows, block_n=columns, stream_k=False)


@pytest.mark.parametrize("form", FORMATS)
def test_every_weight_is_decoded_exactly(form):
    weight, _ = FORMATS[form]((328, 384))
    found = on_gluon(packed_linear, torch.eye(384).to("cuda", BF16), weight, block_m=128, block_n=128, stream_k=False)
    assert torch.equal(found.T, weight.dequantize(BF16))


@pytest.mark.parametrize("tile", [tile for tile, fit in PACKED_FITS.items() if Use.SHARED in fit.use], ids=str)
def test_stream_k(tile):
    for rows, n, k, cores in [(7, 520, 4160, 132), (150, 1000, 2880, 14), (300, 72, 96, 3)]:
        assert_linear(mxfp4((n, k)), rows, cores=cores, **pins_of(tile) | {"stream_k": True})


@pytest.mark.parametrize("tile", [tile for tile, fit in PACKED_FITS.items() if Use.FUSED in fit.use], ids=str)
@pytest.mark.parametrize(("make", "interleaved"), [(mxfp4, True), (int4, False), (fp8, False)])
def test_experts_and_their_gradients(tile, make, interleaved):
    (gate_up, exact_up), (down, exact_down) = make((6, 640, 448)), make((6, 448, 320))
    ids = torch.multinomial(tensor([1.0, 0, 9, 0.05, 3, 5, 1]).expand(700, -1), 2)  # the last is an empty slot
    x, weights, bias = randn(700, 448, dtype=BF16), randn(700, 2, dtype=BF16), randn(6, 640, dtype=BF16)

    def formula(x):
        total = 0
        for expert in range(6):
            pre = F.linear(x, exact_up[expert].to(x), bias[expert].to(x))
            gate, up = pre.unflatten(1, (-1, 2)).unbind(2) if interleaved else pre.chunk(2, 1)
            total += F.linear(F.silu(gate) * up, exact_down[expert].to(x)) * (weights * (ids == expert)).sum(1, True)
        return total

    def ours(x):
        options = {"gate_up_bias": bias, "interleaved": interleaved}
        return on_gluon(lambda: tw.moe.experts(x, gate_up, down, ids, weights, **options), **pins_of(tile))

    def both_ways(function, x):
        y = function(leaf := x.detach().requires_grad_())
        return y, *torch.autograd.grad(y, leaf, x)

    plain, exact = both_ways(formula, x), both_ways(formula, x.double())
    for each in [*zip(both_ways(ours, x), plain, exact), (ours(x), plain[0], exact[0])]:
        assert_within_twice(*each)


@pytest.mark.parametrize("tile", SCALED_TILES, ids=str)
@pytest.mark.parametrize("form", ["dense", "by rows", "by depth"])
def test_block_scales(tile, form):
    (x, exact_x), (w, exact_w) = fp8((640, 1024), rows=1), fp8((3, 328, 1024) if form == "by rows" else (328, 1024))
    ends, spans = tensor([128, 512, 640]).int(), [slice(0, 128), slice(128, 512), slice(512, 640)]
    if form == "dense":
        ends, exact = None, exact_x @ exact_w.T
    elif form == "by rows":
        exact = torch.cat([exact_x[span] @ matrix.T for span, matrix in zip(spans, exact_w)])
    else:
        exact = torch.stack([exact_x[:, span] @ exact_w[:, span].T for span in spans])
    found = on_gluon(Product.call, *x[:2], *w[:2], None, ends, None, BF16, **pins_of(tile))
    assert_within_twice(found, exact.to(BF16), exact)


@pytest.mark.parametrize("rows", [16, 600])
def test_it_repeats_bit_for_bit_under_load(rows):
    (weight, _), x = mxfp4((5760, 2880)), randn(rows, 2880, dtype=BF16)
    load, beside, differences = randn(2048, 2048, dtype=BF16), torch.cuda.Stream(), 0
    with tw.gemm.constraints(warp_specialized=True):
        first = packed_linear(x, weight)
        for _ in range(3000):
            with torch.cuda.stream(beside):
                load @ load
            differences += (packed_linear(x, weight) != first).any()
    assert not differences
