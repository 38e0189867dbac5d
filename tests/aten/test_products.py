"""ATen's matrix products."""

import itertools
import math
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, DryDevice, current_device, ours, randn, run_ours, served, standing_in
from support.calls import outcome
from support.compare import assert_same_layout, in_float64
from support.products import (
    FLOATS,
    LAYOUTS,
    K,
    M,
    N,
    assert_product,
    empty,
    float32_precision,
    fp8_dtype,
    schedule_of,
    watching,
)

import tilewright as tw
from tilewright.core import REGISTRY, Planner, Policy, Spec
from tilewright.targets import GFX942, SM90

SHAPES = {
    "mm": [(M, K), (K, N)],
    "addmm": [(M, N), (M, K), (K, N)],
    "bmm": [(2, M, K), (2, K, N)],
    "baddbmm": [(2, M, N), (2, M, K), (2, K, N)],
    "mv": [(M, K), (K,)],
    "addmv": [(M,), (M, K), (K,)],
}
ADDING = [name for name in SHAPES if "add" in name]
PATHS = [{"is_persistent": False, "split_k": 1}, {"is_persistent": False, "split_k": 2}]
PATHS += [{"realign": True, "split_k": 1}] * current_device().target.has_tma
paths = pytest.mark.parametrize(
    "pins", PATHS, ids=lambda pins: "tma" if "realign" in pins else f"split {pins['split_k']}"
)


def check(function, *args, **kwargs):
    actual = served(function, *args, **kwargs)
    assert_product(actual, function(*args, **kwargs), function(*in_float64(args), **kwargs))
    return actual


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", SHAPES)
def test_every_form(name, dtype):
    function, args = getattr(torch, name), [randn(*shape, dtype=dtype) for shape in SHAPES[name]]
    factors = {"beta": 0.5, "alpha": -2} if name in ADDING else {}
    result = check(function, *args, **factors)
    for out in (torch.empty_like(result), empty(0, dtype=dtype)):
        assert served(function, *args, **factors, out=out) is out and torch.equal(out, result)
        assert tw.report().ran == {f"{name}.out": 1}
    if name in ADDING:
        assert served(getattr(args[0], f"{name}_"), *args[1:], **factors) is args[0] and torch.equal(args[0], result)
        assert tw.report().ran == {f"{name}_": 1}


@paths
@pytest.mark.parametrize("layout", LAYOUTS)
def test_operands_in_any_layout(layout, pins):
    pairs = {(layout, "rows"), ("columns", layout), (layout, layout)}
    with tw.gemm.constraints(**pins):
        for left, right in sorted(pairs):
            x, w = LAYOUTS[left](M - 8, K, dtype=torch.bfloat16), LAYOUTS[right](K, N - 16, dtype=torch.bfloat16)
            check(torch.mm, x, w)


@paths
@pytest.mark.parametrize("dtype", FLOATS[1:], ids=str)
def test_batches_in_any_layout(dtype, pins):
    x, w = randn(24, 3, 40, dtype=dtype).transpose(0, 1), randn(3, 16, 40, dtype=dtype).mT
    fastest_batch = randn(24, 40, 3, dtype=dtype).permute(2, 0, 1)
    with tw.gemm.constraints(**pins):
        for left, right in [(x, w), (x[:1].expand_as(x), w), (x, w[:1].expand_as(w)), (fastest_batch, w)]:
            check(torch.bmm, left, right)


@paths
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 1), (1, 67, 33), (67, 1, 33), (3, 5, 1), (1, 8, 8), (8, 1, 8), (17, 9, 259)]
)
def test_odd_sizes_read_nothing_around_them(m, n, k, pins):
    def among_nans(rows, columns):
        return torch.full((rows + 2, 288), math.nan, device=DEVICE)[1:-1, 8 : 8 + columns].normal_()

    with tw.gemm.constraints(**pins):
        check(torch.mm, among_nans(m, k), among_nans(k, n))
        check(torch.mm, among_nans(k, m).t(), among_nans(n, k).t())


@pytest.mark.parametrize(("m", "n", "k"), [(0, 3, 4), (3, 0, 4), (2, 1, 0), (32, 32, 0), (0, 0, 0)])
def test_empty_operands(m, n, k):
    assert not check(torch.mm, randn(m, k), randn(k, n)).any()
    check(torch.addmm, randn(n), randn(m, k), randn(k, n), beta=2)
    check(torch.baddbmm, randn(1, n), randn(m, 2, k), randn(m, k, n))
    check(torch.mv, randn(m, k), randn(k))


@pytest.mark.parametrize("name", ADDING)
def test_a_term_whose_factor_is_zero_is_not_read(name):
    function, (addend, x, w) = getattr(torch, name), [randn(*shape) for shape in SHAPES[name]]
    assert check(function, addend * math.nan, x, w, beta=0).isfinite().all()
    assert torch.equal(served(function, addend, x * math.nan, w, alpha=0), addend)


def test_a_nan_alpha_does_not_reach_an_empty_product():
    addend, x, w = randn(4, 4), randn(4, 0), randn(0, 4)
    with ours():
        result = torch.addmm(addend, x, w, alpha=math.nan)
    torch.testing.assert_close(result, torch.addmm(addend, x, w, alpha=math.nan), equal_nan=True)


@paths
def test_addends_of_every_shape(pins):
    x, w = randn(24, 40), randn(40, 16)
    addends = [randn(*shape) for shape in [(), (1,), (16,), (24, 1), (1, 16)]]
    addends += [make(24, 16, dtype=torch.float32) for make in LAYOUTS.values()]
    with tw.gemm.constraints(**pins):
        for addend in addends:
            check(torch.addmm, addend, x, w, beta=-1.5)
        check(torch.baddbmm, randn(2, 1, 16), x.expand(2, -1, -1), w.expand(2, -1, -1))


@pytest.mark.quick
@paths
def test_a_strided_out_is_written_and_nothing_around_it(pins):
    x, w = randn(24, 40), randn(40, 16)
    for view in [lambda t: t[4:28, 8:24], lambda t: t[1:25, 1:17], lambda t: t[:24, :32:2], lambda t: t[:16, :24].t()]:
        actual, expected = torch.zeros(2, 32, 48, device=DEVICE)
        with tw.gemm.constraints(**pins):
            served(torch.mm, x, w, out=view(actual))
        view(expected).copy_(x @ w)
        torch.testing.assert_close(actual, expected)


def test_tf32_only_when_pytorch_allows_it():
    x, identity = torch.full((64, 64), 1 + 2**-11 + 2**-12, device=DEVICE), torch.eye(64, device=DEVICE)
    rounded = 1 + 2**-10 if current_device().target.gemm.has_tf32 else x[0, 0]
    for precision, expected in [("ieee", x[0, 0]), ("tf32", rounded), ("ieee", x[0, 0])]:
        with float32_precision(precision):
            assert (served(torch.mm, x, identity) == expected).all()
            assert (tw.matmul(x, identity) == expected).all()
            assert torch.equal(served(torch.mm, x.double(), identity.double()), x.double())


@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_values_that_are_not_finite(precision):
    x = torch.ones(4, 40, device=DEVICE)
    x[:3, 7] = torch.tensor([math.nan, math.inf, -math.inf])
    with float32_precision(precision):
        check(torch.mm, x, torch.ones(40, 3, device=DEVICE))


@pytest.mark.skipif(not fp8_dtype(), reason="needs fp8")
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize(("dtype", "fast"), [(torch.bfloat16, False), (torch.float16, True), (torch.float32, False)])
def test_scaled_mm(dtype, fast, per_row):
    """Small integers, whose sums the matrix unit's short accumulator holds exactly."""
    x, w = (randn(rows, K).round().to(fp8_dtype()) for rows in (M, N))
    scales = (randn(M, 1), randn(1, N)) if per_row else (randn(), randn())
    bias = None if dtype is torch.float32 else randn(N, dtype=dtype)
    arguments = {"bias": bias, "out_dtype": dtype, "use_fast_accum": fast}
    result = served(torch._scaled_mm, x, w.t(), *scales, **arguments)
    exact = x.double() @ w.t().double() * scales[0] * scales[1] + (0 if bias is None else bias)
    assert_product(result, exact.to(dtype), exact)
    out = torch.empty_like(result)
    assert served(torch._scaled_mm, x, w.t(), *scales, **arguments, out=out) is out and torch.equal(out, result)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.mm(x, x),
        lambda x: torch.mm(x, x.t().double()),
        lambda x: torch.mm(x[0], x.t()),
        lambda x: torch.bmm(x.expand(2, 3, 4), x.t().expand(3, 4, 3)),
        lambda x: torch.mv(x, x[:, 0]),
        lambda x: torch.addmm(x, x, x.t()),
        lambda x: x[0, :3].clone().addmm_(x, x.t()),
        lambda x: torch.mm(x, x.t(), out=empty(3, 3)),
    ],
)
def test_bad_input_gets_pytorchs_error(call):
    x = randn(3, 4)
    stock, (error, report) = outcome(lambda: call(x)), run_ours(outcome, lambda: call(x))
    assert isinstance(stock, RuntimeError) and str(error) == str(stock) and report.declined


def test_a_stride_0_gradient():
    x, w = torch.ones(128, 256, device=DEVICE).bfloat16(), randn(256, 256, dtype=torch.bfloat16).requires_grad_()
    served(lambda: F.linear(x, w).sum().backward())
    assert (w.grad == 128).all() and tw.report().ran["mm"] == 2


@pytest.mark.gpu
def test_graph_capture_with_a_broadcast_bias():
    bias, x, w = (randn(*shape, dtype=torch.bfloat16) for shape in [(N,), (M, K), (K, N)])
    for pins in PATHS:
        with tw.gemm.constraints(**pins):
            served(torch.addmm, bias, x, w)
            with ours(include="addmm"), torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                y = torch.addmm(bias, x, w)
            assert tw.report().ran["addmm"] == 2
            x.normal_(), bias.normal_()
            graph.replay()
            assert torch.equal(y, check(torch.addmm, bias, x, w))


def test_four_threads_make_the_same_first_call():
    x, w, start = randn(24, 40), randn(40, 16), threading.Barrier(4)

    def multiply(_):
        start.wait()
        return x @ w

    with watching(), ours(include="mm"), ThreadPoolExecutor(4) as pool:
        results = list(pool.map(multiply, range(4)))
    assert tw.report().ran == {"mm": 4}
    assert_product(results, [x @ w] * 4, [x.double() @ w.double()] * 4)


def _plan(target, name, *tensors):
    specs = [Spec(slot, x.dtype, tuple(x.shape), x.stride(), True, x.nbytes < 2**31) for slot, x in enumerate(tensors)]
    p = Planner(target, Policy("all"), len(specs))
    return p.finish(REGISTRY[name].planner(p, *specs))


@pytest.mark.parametrize("target", [SM90, GFX942], ids=lambda target: target.name)
def test_only_offsets_past_2_31_are_planned_in_64_bits(target):
    def index(m, n, k):
        x, w = (torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in [(m, k), (k, n)])
        return _plan(replace(target, has_warpgroups=False), "mm", x, w).launches[0].constants["INDEX"]

    assert index(4096, 4096, 4096) is torch.int32
    assert {index(*sizes) for sizes in set(itertools.permutations((2**16, 2**15 + 64, 64)))} == {torch.int64}


@pytest.mark.gpu
@paths
def test_offsets_past_2_31(pins):
    if torch.cuda.mem_get_info()[0] < 6 * 2**30:
        pytest.skip("needs 6 GiB")
    storage = empty(2**31 + 2**26)
    x, out = (storage.as_strided((66, 64), (2**25, 1), offset) for offset in (0, 64))
    w, small = randn(64, 64, dtype=torch.bfloat16), x.normal_().contiguous()
    with tw.gemm.constraints(**pins):
        for function in (
            lambda x: x @ w,
            lambda x: w @ x.t(),
            lambda x: x.t() @ x,
            lambda x: x[:, None].bmm(w.expand(66, -1, -1)),
        ):
            actual, stock = served(function, x), function(small)
            torch.testing.assert_close(actual, stock, atol=0.05, rtol=0.02)
        assert torch.equal(served(torch.mm, small, w, out=out), served(torch.mm, small, w))


def test_a_batch_of_70_000():
    x, w = randn(70_000, 2, 8), randn(70_000, 8, 3)
    if ON_GPU:
        check(torch.bmm, x, w)
    for target in (SM90, GFX942):
        (launch,) = _plan(target, "bmm", x, w).launches
        assert len(launch.grid) == 1 and schedule_of(launch)[0] >= 70_000


@paths
def test_a_grid_smaller_than_the_tiles(pins):
    with watching(max_grid=(3, 1, 1), cores=8) as device, tw.gemm.constraints(block_m=32, block_n=32, **pins):
        check(torch.baddbmm, randn(72), randn(2, 40, 64), randn(2, 64, 72))
    assert {launch.grid for launch in device.launches} == {(3,)}


@pytest.mark.parametrize(("pins", "most"), [({"warp_specialized": False}, 16), ({}, 26)])
def test_every_batch_size_needs_few_kernels(pins, most):
    x, w = empty(4096, 4096), empty(4096, 4096)
    with standing_in(DryDevice(SM90)) as device, ours(include="mm"), tw.gemm.constraints(**pins):
        for m in [*range(1, 70), *range(70, 4096, 61), 4096]:
            x[:m] @ w.t()
        assert 0 < device.compiles <= most


@pytest.mark.parametrize("dtype", [*FLOATS, "tf32", *filter(None, [fp8_dtype()])], ids=str)
def test_batch_invariance(dtype):
    precision, dtype = ("tf32", torch.float32) if dtype == "tf32" else ("ieee", dtype)
    sizes, n, k = ([1, 2, 15, 16, 17, 64, 65, 200, 1000, 2049, 4096], 1024, 4096) if ON_GPU else ([1, 17, 130], 32, 272)
    x, w, bias = randn(sizes[-1], k, dtype=dtype), randn(n, k, dtype=dtype).t(), randn(n)
    functions = [lambda x: tw.matmul(x, w, bias, activation="swiglu")]
    if dtype in FLOATS:
        own_bias = bias.to(dtype)
        functions += [lambda x: F.linear(x, w.t(), own_bias)]
    with float32_precision(precision), ours(batch_invariant=True):
        for function in functions:
            whole = function(x)
            for m in sizes[:-1]:
                assert torch.equal(function(x[-m:]), whole[-m:]), m
    assert sum(tw.report().ran.get(name, 0) for name in ("addmm", "tilewright::matmul")) == len(functions) * len(sizes)
    assert not tw.report().declined


def test_batch_invariance_reaches_matmul_with_no_operator_switched_on():
    x = randn(8, 64)
    with ours(include=[], batch_invariant=True), pytest.raises(tw.InapplicableConstraint, match="batch_invariant"):
        tw.matmul(x, x.t(), split_k=2)
    assert_same_layout(tw.matmul(x, x.t(), split_k=2), x @ x.t())


def test_a_product_that_cannot_be_batch_invariant_says_so():
    x = randn(4, 4, dtype=torch.complex64)
    with ours(batch_invariant=True), pytest.warns(UserWarning, match="aten::mm batch invariant.*complex64"):
        x @ x
    with ours(), warnings.catch_warnings(action="error"):
        x @ x
    assert tw.report().declined["mm"] == 2
