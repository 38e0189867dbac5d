"""The Gluon product on a Hopper GPU. With few SMs, each program takes many tiles."""

import random
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from support import current_device, ours, randn, tensor
from support.compare import in_float64
from support.products import LAYOUTS, assert_product, float32_precision, watching

import tilewright as tw
from tilewright.kernels.gemm.heuristics.hopper_costs import FITS, Use

pytestmark = pytest.mark.skipif(not current_device().target.has_warpgroups, reason="needs a Hopper GPU")

BF16 = torch.bfloat16
WIDE, TALL, SWAPPED = [{"block_m": m, "block_n": n} for m, n in ((128, 256), (192, 192), (208, 128))]


def name(pins):
    return f"{pins['block_m']}x{pins['block_n']}"


def on_gluon(function, *args, cores=5, **pins):
    with watching(cores=cores) as device, ours(), tw.gemm.constraints(warp_specialized=True, **pins):
        result = function(*args)
    assert any(launch.kernel.is_gluon() for launch in device.launches) and not device.products
    return result


def on_portable(function, *args):
    with ours(batch_invariant=True), tw.gemm.constraints(warp_specialized=False):
        return function(*args)


def assert_right(function, *args, **pins):
    found = on_gluon(function, *args, **pins)
    assert_product(found, function(*args), function(*in_float64(args)))
    return found


def operands(m, n, k, layouts=("rows", "columns"), dtype=BF16):
    return LAYOUTS[layouts[0]](m, k, dtype=dtype), LAYOUTS[layouts[1]](k, n, dtype=dtype)


@pytest.mark.parametrize("tile", FITS, ids=str)
def test_every_tile_gives_the_portable_kernels_bits(tile):
    pins = {"block_m": tile.rows, "block_n": tile.columns, "stream_k": False}
    for m, n, k in [(701, 1000, 520), (65, 328, 72), (9, 16, 8), (640, 640, 1024)]:
        tensors = randn(n, dtype=BF16), *operands(m, n, k)
        assert torch.equal(assert_right(torch.addmm, *tensors, **pins), on_portable(torch.addmm, *tensors))


@pytest.mark.parametrize("pins", [WIDE, SWAPPED], ids=name)
@pytest.mark.parametrize("layouts", [("rows", "rows"), ("columns", "rows"), ("columns", "columns")], ids=str)
def test_layouts_and_batches(pins, layouts):
    x, w = operands(328, 520, 200, layouts, torch.float16)
    assert_right(torch.mm, x, w, **pins, stream_k=False)
    assert_right(
        torch.bmm, LAYOUTS[layouts[0]](7, 328, 200, dtype=x.dtype), w.expand(7, -1, -1), **pins, stream_k=False
    )


@pytest.mark.parametrize("pins", [WIDE, SWAPPED], ids=name)
def test_an_addend_is_added_once_in_place_and_nothing_else_is_written(pins):
    def add_inside(around, x, w):
        around = around.clone()
        around[8:-8, 8:-8].addmm_(x, w, beta=2, alpha=3)
        return around

    around = randn(349, 536, dtype=BF16)
    found = assert_right(add_inside, around, *operands(333, 520, 264), **pins, stream_k=True)
    found[8:-8, 8:-8] = around[8:-8, 8:-8]
    assert torch.equal(found, around)


@pytest.mark.parametrize("tile", [tile for tile, fit in FITS.items() if Use.SHARED in fit.use], ids=str)
def test_stream_k(tile):
    seeded = random.Random(str(tile))
    for _ in range(12):
        sizes = seeded.randint(2, 900), 8 * seeded.randint(2, 150), 8 * round(2 ** seeded.uniform(1, 10))
        pins = {"block_m": tile.rows, "block_n": tile.columns, "cores": seeded.choice([3, 14, 132])}
        assert_right(torch.mm, *operands(*sizes), stream_k=True, **pins)


GATES = {"gelu": F.gelu, "swiglu": lambda gate, up: F.silu(gate) * up, "reglu": lambda gate, up: gate.relu() * up}


@pytest.mark.parametrize(
    ("activation", "pins"), [("gelu", SWAPPED), ("swiglu", WIDE), ("swiglu", TALL), ("reglu", TALL)]
)
def test_activations_in_training(activation, pins):
    interleaved = activation == "reglu"

    def stock(x, w, bias):
        y = torch.addmm(bias, x, w)
        parts = [y] if activation == "gelu" else y.unflatten(1, (-1, 2)).unbind(2) if interleaved else y.chunk(2, 1)
        return GATES[activation](*parts)

    def fused(x, w, bias):
        return tw.matmul(x, w, bias, activation=activation, interleaved=interleaved, warp_specialized=True, **pins)

    def train(function, *tensors):
        leaves = [x.detach().requires_grad_() for x in tensors]
        y = function(*leaves)
        return y, *torch.autograd.grad(y, leaves, torch.ones_like(y))

    x, w = operands(333, 1040, 264)
    tensors = x / 16, w, randn(1040, dtype=BF16)
    with watching(cores=5) as device:
        found = train(fused, *tensors)
    assert device.launches[0].kernel.is_gluon()
    assert_product(found, train(stock, *tensors), train(stock, *in_float64(tensors)))


@pytest.mark.parametrize("pins", [WIDE, SWAPPED], ids=name)
@pytest.mark.parametrize("layouts", [("rows", "columns"), ("columns", "rows")], ids=str)
def test_tf32_rounds_to_nearest(pins, layouts):
    x, w = operands(332, 520, 264, layouts, torch.float32)
    with float32_precision("tf32"):
        assert_right(torch.mm, x, w, **pins, stream_k=False)
        x.fill_(1 + 2**-10 - 2**-13), w.fill_(1)
        x[1, 0], x[2, 0], x[3, 0] = torch.inf, torch.nan, torch.tensor(0x7F800001, dtype=torch.int32).view(x.dtype)
        found = on_gluon(lambda: torch.mm(x, w), **pins, stream_k=False)
    assert (found[0] == 264 * (1 + 2**-10)).all() and found[1].isinf().all() and found[2:4].isnan().all()


@pytest.mark.parametrize(("pins", "fast"), [(WIDE, False), (SWAPPED, False), (WIDE, True)])
def test_fp8(pins, fast):
    x, w = (t.abs().to(torch.float8_e4m3fn) for t in operands(336, 528, 8208))
    scales = randn(336, 1).abs(), randn(1, 528).abs()
    call = lambda: torch._scaled_mm(x, w, *scales, out_dtype=BF16, use_fast_accum=fast)  # noqa: E731
    exact = x.double() @ w.double() * scales[0] * scales[1]
    errors = [(y / exact - 1).abs().max() for y in (on_gluon(call, **pins), call())]
    assert errors[0] <= 1.5 * errors[1]


@pytest.mark.parametrize("pins", [WIDE, TALL], ids=name)
def test_a_group_sees_and_writes_nothing_of_its_neighbours(pins):
    ends = [0, 70, 70, 71, 400, 528, 529, 1000]
    x, w, left = randn(1100, 264, dtype=BF16), randn(8, 264, 328, dtype=BF16), randn(1100, 200, dtype=BF16)
    x[70] = x[1000:] = torch.nan
    spans = [slice(*pair) for pair in pairwise([0, *ends])]

    def by_rows(x, w):
        return torch.cat([*[x[rows] @ matrix for rows, matrix in zip(spans, w)], x.new_zeros(100, 328)])

    def by_depth(left, x):
        return torch.stack([left[rows].t() @ x[rows] for rows in spans])

    for formula, tensors, given in [(by_rows, (x, w), (x, w)), (by_depth, (left, x), (left.t(), x))]:
        found = on_gluon(lambda a, b: tw.matmul(a, b, groups=tensor(ends)), *given, **pins)
        assert_product(found, formula(*tensors), formula(*in_float64(tensors)))


@pytest.mark.parametrize("pins", [WIDE, TALL], ids=name)
@pytest.mark.parametrize("realign", [False, True])
def test_experts_give_the_portable_kernels_bits(pins, realign):
    ids, weights = torch.randint(-1, 9, (700, 3)).to("cuda"), randn(700, 3, dtype=BF16)
    tensors = [
        randn(*shape, dtype=BF16) / 8 for shape in ((700, 264), (8, 656, 264), (8, 264, 328), (8, 656), (8, 264))
    ]

    def train():
        x, gate_up, down, *biases = leaves = [x.detach().requires_grad_() for x in tensors]
        y = tw.moe.experts(x, gate_up, down, ids, weights, gate_up_bias=biases[0], down_bias=biases[1])
        return y, *torch.autograd.grad(y, leaves, tensors[0])

    torch.testing.assert_close(on_gluon(train, realign=realign, **pins), on_portable(train), rtol=0, atol=0)


def test_a_row_has_the_same_bits_in_any_batch():
    x, w = operands(4000, 3072, 1024)
    with watching() as device, ours(batch_invariant=True):
        whole = x @ w
        assert all(torch.equal(x[:rows] @ w, whole[:rows]) for rows in (1, 17, 100, 276, 1024))
    assert {launch.kernel.is_gluon() for launch in device.launches} == {False, True}


@pytest.mark.parametrize("case", ["stream-K", "gathered groups"])
def test_it_repeats_bit_for_bit_under_load_and_in_a_graph(case):
    (x, w), load, beside = operands(1000, 1280, 4096), randn(2048, 2048, dtype=BF16), torch.cuda.Stream()
    options = {"stream_k": True, **WIDE}
    if case != "stream-K":
        routing = tw.moe.sort(torch.randint(8, (1000, 2)).to("cuda"), 8)
        w, options = randn(8, 4096, 512, dtype=BF16), {"groups": routing, "gather": True, "realign": False, **WIDE}
    with watching() as device:
        first, differences = tw.matmul(x, w, warp_specialized=True, **options), 0
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            replayed = tw.matmul(x, w, warp_specialized=True, **options)
        for _ in range(5000):
            with torch.cuda.stream(beside):
                load @ load
            x.neg_(), first.neg_()  # so that sums left from the last turn would show
            graph.replay()
            differences += (tw.matmul(x, w, warp_specialized=True, **options) != first).any() | (
                replayed != first
            ).any()
    assert not differences and any(launch.kernel.is_gluon() for launch in device.launches)
