"""The Gluon product is planned and compiled without a GPU."""

import random
import sys
from collections import Counter
from dataclasses import replace
from functools import partial

import pytest
import torch
from support import DryDevice, ours, standing_in
from support.products import empty, float32_precision

import tilewright as tw
from tilewright.aot import build, dry_run
from tilewright.aot.resizing import fine_ladder
from tilewright.compiler.build import compile_variant
from tilewright.compiler.kernel import describe
from tilewright.compiler.parallel import Failure
from tilewright.compiler.variant import Variant
from tilewright.core import Policy
from tilewright.gemm import GemmConfig, plan
from tilewright.kernels.gemm import Problem, hopper, rank
from tilewright.kernels.gemm.heuristics.hopper_costs import FITS
from tilewright.kernels.gemm.heuristics.ranking import against_winner
from tilewright.kernels.gemm.hopper.form import form_for
from tilewright.kernels.gemm.hopper.geometry import geometry_of, shares_for
from tilewright.operators.fp8.product import Product
from tilewright.operators.packed_linear import packed_linear
from tilewright.operators.packed_weight import PackedWeight
from tilewright.targets import SM90

BF16, FP8 = torch.bfloat16, torch.float8_e4m3fn
on_sm90 = partial(plan, target=SM90, warp_specialized=True)


@tw.pointwise
def doubled(x):
    return 2 * x


def launches(function, target=SM90, **pins):
    with standing_in(DryDevice(target)) as device, ours(), tw.gemm.constraints(**pins), torch.enable_grad():
        function()
    return [launch for launch in device.launches if launch.kernel.is_gluon()]


def linear(m=1000, n=2304, k=2048, dtype=BF16, **options):
    return lambda: tw.matmul(empty(m, k, dtype=dtype), empty(n, k, dtype=dtype).t(), **options)


def test_a_tall_product_with_an_activation_keeps_its_kernel_up_to_a_power_of_two():
    """`patch` fuses these in fast mode, where each further tile would stall a job for seconds to compile."""
    configs = set()
    for m in range(8200, 16384, 250):
        (call,) = dry_run.calls_of(linear(m, 3072, 768, activation="gelu"), SM90, Policy("fast"))
        configs.add(dry_run.plan(call, SM90).rankings[0].candidates[0].config)
    assert len(configs) == 1


def experts():
    tensors = [empty(*shape).requires_grad_() for shape in ((4096, 2048), (8, 1536, 2048), (8, 2048, 768))]
    y = tw.moe.experts(*tensors, empty(4096, 2, dtype=torch.int64), empty(4096, 2))
    torch.autograd.grad(y, tensors, torch.empty_like(y))


def tf32():
    with float32_precision("tf32"):
        empty(1000, 512, dtype=torch.float32) @ empty(512, 1000, dtype=torch.float32)


def packed_experts():
    shapes = (8, 1536, 64), (8, 2048, 24)
    weights = [tw.moe.MXFP4(empty(*shape, 16, dtype=torch.uint8), empty(*shape, dtype=torch.uint8)) for shape in shapes]
    tw.moe.experts(empty(4096, 2048), *weights, empty(4096, 2, dtype=torch.int64), empty(4096, 2))


def packed(values, *scales):
    return lambda: packed_linear(empty(100, 2048), PackedWeight(values, *scales))


def block_scaled():
    x, w = empty(1024, 2048, dtype=FP8), empty(2304, 2048, dtype=FP8)
    scales = empty(16, 1024, dtype=torch.float32).T, empty(18, 16, dtype=torch.float32)
    Product.call(x, scales[0], w, scales[1], None, None, None, BF16)


NIBBLES, NESTED = empty(2304, 1024, dtype=torch.uint8), empty(257 + 288, dtype=torch.float32)
SCALES = {"x_scale": empty(1000, 1, dtype=torch.float32), "w_scale": empty(2304, dtype=torch.float32)}
FORMS = {
    "shared": (linear(bias=empty(2304)), {"block_m": 128, "block_n": 192, "stream_k": True}),
    "swapped": (lambda: empty(3, 512, 200).mT @ empty(3, 512, 640), {"block_m": 208, "block_n": 128}),
    "interleaved": (linear(activation="geglu", interleaved=True), {"block_m": 128, "block_n": 256}),
    "experts": (experts, {"block_m": 192, "block_n": 192}),
    "tf32": (tf32, {"block_m": 256, "block_n": 128}),
    "fp8": (linear(dtype=FP8, **SCALES), {"block_m": 128, "block_n": 256}),
    "block scales": (block_scaled, {"block_m": 128, "block_n": 256}),
    "packed experts": (packed_experts, {"block_m": 256, "block_n": 128}),
    "packed fp8": (packed(empty(2304, 2048, dtype=FP8), empty(18, 16, dtype=torch.float32)), {"stream_k": True}),
    "packed nf4": (packed(NIBBLES, empty(2304, 32, dtype=torch.uint8), NESTED), {"block_m": 64, "block_n": 192}),
}


@pytest.mark.quick
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.share(3)
def test_it_compiles_with_its_products_in_flight(form):
    function, pins = FORMS[form]
    found = launches(function, warp_specialized=True, **pins)
    assert found
    for launch in found:
        compiled = compile_variant(Variant(launch), SM90)
        kernel, sass = describe(compiled, SM90), compiled.asm["sass"]
        assert kernel.matrix_instruction.startswith("wgmma") and kernel.spills <= 16
        assert 0 < 2 * sass.count("WARPGROUP.DEPBAR") < sass.count("GMMA"), "ptxas has serialised them"
        assert any(getattr(x, "rounds_to_tf32", False) for x in Variant(launch).arguments) == (form == "tf32")


def test_every_listed_tile_fits():
    for tile in FITS:
        config = on_sm90(
            4096,
            4096,
            4096,
            BF16,
            block_m=tile.rows,
            block_n=tile.columns,
            num_stages=tile.stages,
            block_k=tile.depth // 2,
        )
        assert geometry_of(Problem(1, 1, 1, BF16, BF16), config).shared_bytes <= SM90.shared_bytes


def test_the_planner_fills_the_chip():
    exact = on_sm90(1024, 3072, 9216, BF16)
    assert exact.warp_specialized and 1024 * 3072 // (exact.block_m * exact.block_n) == 128
    assert on_sm90(2048, 576, 49152, BF16).stream_k
    assert not on_sm90(2048, 576, 49152, BF16, batch_invariant=True).stream_k
    assert not on_sm90(2048, 576, 49152, BF16, split_k=1).stream_k, "that pin has always meant one run over K"


def test_other_products_and_chips_keep_the_portable_kernel():
    assert launches(linear()) and launches(experts) and launches(tf32)
    two_matrices = lambda: tw.matmul(empty(4096, 2048), empty(2048, 8192), activation="swiglu")  # noqa: E731
    for function in (
        linear(m=64),
        linear(k=16),
        linear(k=2047),
        linear(n=2303),
        linear(dtype=torch.float32),
        two_matrices,
    ):
        assert not launches(function)
    assert not launches(linear(activation=doubled)) and not launches(linear(), tw.target("sm100"))
    assert not launches(linear(), warp_specialized=False) and not launches(linear(), split_k=2)


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"warp_specialized": True, "target": "b200"}, "Hopper's warpgroups"),
        ({"block_n": 192, "dtype": torch.float64}, "only 16-bit floats"),
        ({"block_n": 192, "warp_specialized": False}, "no power of two"),
        ({"warp_specialized": True, "k": 1023}, "16-byte boundaries"),
        ({"warp_specialized": True, "is_persistent": False}, "needs is_persistent=True"),
        ({"warp_specialized": True, "split_k": 2}, "split_k is for the portable kernel"),
        ({"warp_specialized": True, "num_stages": 1}, "at least 2 stages"),
        ({"block_m": 80, "block_n": 80}, "one side of"),
        ({"block_m": 192, "block_n": 320}, "registers"),
        ({"stream_k": True, "warp_specialized": False}, "needs warp_specialized=True"),
        ({"stream_k": True, "batch_invariant": True}, "without stream_k"),
        ({"stream_k": True, "groups": 4}, "no groups"),
    ],
)
def test_a_pin_that_cannot_apply_says_why(arguments, reason):
    with pytest.raises(tw.InapplicableConstraint, match=reason):
        plan(**{"m": 1024, "n": 1024, "k": 1024, "dtype": BF16, "target": SM90, **arguments})


def test_plan_gives_a_config_that_serves_any_call_unless_gluon_is_asked_for():
    config = plan(1024, 3072, 9216, BF16, target=SM90)
    assert not config.warp_specialized and not launches(
        linear(activation=doubled, config=replace(config, is_persistent=False))
    )
    with pytest.raises(
        tw.InapplicableConstraint, match=r"block_n=192 needs warp_specialized=True, which .* activation"
    ):
        launches(linear(activation=doubled, block_n=192))


def test_rounding_the_rows_up_does_not_let_an_unfit_call_in():
    def layer(tokens):
        weights = empty(32, 2880, 5760), empty(32, 2880, 2880)
        routing = empty(tokens, 4, dtype=torch.int64), empty(tokens, 4)
        tw.moe.experts(empty(tokens, 2880), *weights, *routing, transposed=True)

    found = [launch for tokens in range(510, 522) for launch in launches(partial(layer, tokens))]
    assert found and not any(launch.constants["FORM"].gate for launch in found)


def test_a_stored_winner_does_not_share_a_k_that_is_pinned_whole():
    problem = Problem(2048, 576, 49152, BF16, BF16)
    shared = rank(problem, SM90).candidates[0].config
    assert shared.stream_k and not against_winner(shared, rank(problem, SM90))
    assert "split_k=1" in against_winner(shared, rank(problem, SM90, (("split_k", 1),)))


def test_where_gluon_cannot_be_imported_the_portable_kernel_runs(monkeypatch):
    monkeypatch.delattr(hopper, "kernel", raising=False)
    monkeypatch.setitem(sys.modules, f"{hopper.__name__}.kernel", None)
    with pytest.warns(RuntimeWarning, match="one in Gluon failed"):
        assert not launches(linear())
    assert tw.report().ran == {"tilewright::matmul": 1}
    with pytest.warns(RuntimeWarning, match="one in Gluon failed"):
        assert "hopper" not in tw.compile(linear(), target="sm90")[0].name


def test_where_it_cannot_compile_the_portable_kernel_is_built(monkeypatch):
    def compile_all(variants, target, jobs):
        for key, variant in variants.items():
            yield key, Failure("a later Gluon lacks a name", False) if variant.kernel.is_gluon() else variant.kernel

    monkeypatch.setattr(build, "compile_all", compile_all)
    with pytest.warns(RuntimeWarning, match="lacks a name"):
        assert [kernel.is_gluon() for kernel in tw.compile(linear(), target="sm90")] == [False]


def test_shares_cover_each_step_once_with_the_programs_that_there_are():
    seeded, seen = random.Random(0), Counter()
    for _ in range(3000):
        tile, sms = seeded.choice(list(FITS)), seeded.choice([1, 3, 114, 132])
        config = GemmConfig(block_m=tile.rows, block_n=tile.columns, block_k=tile.depth // 2)
        tiles, steps = (round(2 ** seeded.uniform(0, 10)) for _ in range(2))
        x = shares_for(tiles, steps, config, 2, sms)
        assert x.whole_tiles % sms == 0 and x.whole_tiles + x.tiles == tiles
        assert (x.parts - 1) * x.steps + x.last_steps + x.tail == steps
        assert x.last_steps > 0 and (x.steps > 0 or x.parts == 1), "a job of no steps would end its program"
        assert (x.tail > 0) == (x.helpers > 0) and x.helpers <= x.tiles and x.helpers + x.tiles * x.parts <= sms
        seen[x.parts > 1, x.helpers > 0] += 1
    assert len(seen) == 4


@pytest.mark.parametrize(("outputs", "gated"), [(1, False), (2, False), (3, True)])
def test_a_staging_buffer_is_not_written_while_a_store_may_read_it(outputs, gated):
    known = dict.fromkeys(["stages", "depth", "bits", "shifted", "gate", "left_k_major", "right_k_major", "wide_index"])
    for tile in FITS:
        config = GemmConfig(block_m=tile.rows, block_n=tile.columns, block_k=64)
        for spare in (0, 1):
            form = form_for(geometry_of(Problem(1, 1, 1, BF16, BF16, gated=gated), config), outputs, 2, spare, **known)
            in_flight = []
            for store in [store for chunk in form.stores for store in chunk] * 2:
                in_flight = in_flight[len(in_flight) - store.pending :] if store.pending < len(in_flight) else in_flight
                assert (store.kind, store.slot) not in in_flight and store.slot < form.slots[store.kind]
                in_flight.append((store.kind, store.slot))


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (576, 1536)])
def test_warming_meets_every_tile(n, k):
    def tiles(rows):
        return {rank(Problem(m, n, k, BF16, BF16), SM90).candidates[0].config for m in rows}

    assert tiles(range(65, 6000, 23)) <= tiles(fine_ladder(1, 8192))


def test_an_addend_past_2_31_is_indexed_in_64_bits():
    def is_wide(m):
        x, w, addend = (torch.empty(shape, dtype=BF16, device="meta") for shape in [(m, 512), (512, 4096), (m, 4096)])
        (call,) = dry_run.calls_of(lambda: torch.addmm(addend, x, w), SM90, Policy("all"))
        return dry_run.plan(call, SM90).plan.launches[0].constants["FORM"].wide_index

    assert is_wide(2**19 + 64) and not is_wide(2**18)
