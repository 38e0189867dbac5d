"""tw.matmul with groups."""

from functools import partial

import pytest
import torch
from support import DEVICE, ON_GPU, randn, tensor
from support.experts import assert_matches, both_ways, matrices, on_path, plain_grouped, random_ids
from support.products import watching

import tilewright as tw

E = 3
T, K, N = (300, 272, 352) if ON_GPU else (11, 48, 32)


def grouped(x, w, ids=None, ends=None, **options):
    return tw.matmul(x, w, groups=ends if ids is None else tw.moe.sort(ids, E), **options)


check = partial(assert_matches, grouped, plain_grouped, operator="grouped_matmul")


def routed(gather=False, per_token=2, dtype=torch.bfloat16, scaled=True, **options):
    ids = random_ids(T, per_token, E)
    ids[1, 0], ids[4] = -1, E
    x, w = randn(T if gather else ids.numel(), K, dtype=dtype), matrices(E, N, K, dtype).mT
    scale = {"row_scale": randn(T, per_token)} if scaled else {}
    return {"x": x, "w": w, "bias": randn(E, N, dtype=dtype), "ids": ids, "gather": gather, **scale, **options}


@pytest.mark.parametrize(
    ("gather", "scatter", "options"),
    [
        (False, False, {"dtype": torch.float16}),
        (False, True, {"scaled": False, "dtype": torch.float32}),
        pytest.param(True, False, {"activation": "swiglu"}, marks=pytest.mark.quick),
        (True, True, {"activation": "geglu", "interleaved": True, "scaled": False}),
        (False, True, {"activation": "reglu", "interleaved": True}),
    ],
)
def test_a_routing(gather, scatter, options):
    check(routed(gather, scatter=scatter, **options))


@pytest.mark.parametrize(
    ("path", "per_token"), [("persistent", 2), ("split", 2), ("fused scatter", 1), ("fused scatter", 2)]
)
def test_pinned_paths(path, per_token):
    with on_path(path):
        check(routed(True, per_token, scatter=True, activation="swiglu"))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_ends_with_an_empty_group_and_rows_in_none(dtype):
    arguments = {"x": randn(T, K), "w": randn(E, K, N), "bias": randn(E, N), "row_scale": randn(T)}
    grad = randn(T, N)
    before = grad.clone()
    y, for_x, for_w, _, for_scale = check(
        arguments | {"ends": tensor([3, 3, T - 2], dtype), "activation": "silu"}, grad
    )
    assert not (y[-2:].any() or for_x[-2:].any() or for_scale[-2:].any() or for_w[1].any())
    assert torch.equal(grad, before)


@pytest.mark.parametrize("path", ["pointer", "realigned", "split"])
def test_ragged_depth(path):
    arguments = {"x": randn(T, K, dtype=torch.bfloat16), "w": randn(K, N, dtype=torch.bfloat16)}
    with on_path(path):
        y, *_ = check(arguments | {"ends": tensor([5, 5, K - 3])})
    assert y.shape == (E, T, N) and not y[1].any()


@pytest.mark.parametrize(("ends", "meaning"), [([9, 2, 5], [9, 9, 9]), ([-4, 3, 2**40], [0, 3, T]), ([0] * 3, [0] * 3)])
def test_bad_ends_are_clamped_and_never_go_backwards(ends, meaning):
    x, w = randn(T, K), matrices(E, K, N, torch.float32)
    torch.testing.assert_close(grouped(x, w, ends=tensor(ends)), plain_grouped(x, w, ends=tensor(meaning)))


@pytest.mark.parametrize(("rows", "k", "n"), [(0, 8, 8), (5, 0, 8), (5, 8, 0)])
def test_empty_operands(rows, k, n):
    arguments = {"x": randn(rows, k), "w": randn(E, k, n), "bias": randn(E, n), "row_scale": randn(rows)}
    check(arguments | {"ends": tensor([0, rows, rows])})


def test_packed_weights():
    arguments, packed = routed(True, scatter=True), tw.moe.MXFP4.quantize(matrices(E, N, 64, torch.float32))
    arguments |= {"x": randn(T, 64, dtype=torch.bfloat16), "w": packed.dequantize().mT}
    ours = lambda w, **rest: grouped(w=packed, **rest)  # noqa: E731
    assert_matches(ours, plain_grouped, arguments, frozen=["w"], operator="grouped_matmul")


@pytest.mark.quick
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_mxfp4_compiles_for_an_x_that_is_stored_by_columns(batch_invariant):
    def product(x, blocks, scales, ends):
        return tw.matmul(x.t(), tw.moe.MXFP4(blocks, scales), groups=ends)

    x, w = randn(256, 8, dtype=torch.bfloat16), tw.moe.MXFP4.quantize(randn(2, 128, 256))
    kernels = tw.compile(product, x, *w, tensor([3, 8]), target="sm90", batch_invariant=batch_invariant)
    assert any("gemm" in kernel.name for kernel in kernels)


def test_autocast_and_out_dtype():
    arguments = routed(True, dtype=torch.float32, activation="swiglu")
    with torch.autocast(DEVICE, torch.bfloat16):
        assert grouped(**arguments).dtype is torch.bfloat16
        found = both_ways(partial(grouped, out_dtype=torch.float32), arguments, grad := randn(2 * T, N // 2))
    for ours, stock in zip(found, both_ways(plain_grouped, arguments, grad), strict=True):
        torch.testing.assert_close(ours, stock, atol=0.03 * stock.abs().max().item(), rtol=0)


def test_pins_reach_the_kernel_and_the_plan():
    with watching() as device:
        grouped(**routed(True, scatter=True), block_m=32, expected_tokens=4)
    assert [launch.constants["TILING"].block_m for launch in device.products] == [32]
    plan = partial(tw.gemm.plan, 512, 256, 256, torch.bfloat16, target="h100")
    assert plan(groups=8, scatter=2, fused_scatter=True).fused_scatter
    assert plan(groups=64, gather=True).block_m < tw.gemm.plan(2**16, 4096, 4096, torch.bfloat16, groups=8).block_m
    with pytest.raises(tw.InapplicableConstraint, match="scatters its rows"):
        grouped(**routed(), fused_scatter=True)
    with pytest.raises(ValueError, match="need groups"):
        plan(scatter=2)


ERRORS = {
    r"needs a row for each token of ids": lambda: {"gather": True},
    rf"has {E} of depth 8": lambda: {"w": randn(E, 8, N, dtype=torch.bfloat16)},
    r"w must be packed, or": lambda: {"w": randn(E, K, N)},
    rf"bias is \w+ \[{N}\]; it must be \[{E}, {N}\]": lambda: {"bias": randn(N)},
    rf"row_scale is \w+ \[{T}\]": lambda: {"row_scale": randn(T)},
    r"packed, which needs x in bfloat16": lambda: {
        "x": randn(T * 2, 64, dtype=torch.float64),
        "w": tw.moe.MXFP4.quantize(randn(E, N, 64)),
    },
    r"only ends": lambda: {"ids": None, "ends": tensor([1, 2, 3]), "scatter": True},
    r"int32 or int64 ends": lambda: {"ids": None, "ends": randn(E)},
    r"takes no bias": lambda: {"w": randn(K, N, dtype=torch.bfloat16)},
    r"do not go with groups": lambda: {"scale": 2.0},
    r"gather needs groups": lambda: {"ids": None},
    r"needs a gated activation": lambda: {"interleaved": True},
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises(ValueError, match=message):
        grouped(**routed() | ERRORS[message]())
