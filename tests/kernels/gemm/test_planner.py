"""`tilewright.gemm.plan`, for every target that has a name."""

import random
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import ON_GPU, current_device
from support.products import FLOATS, float32_precision

import tilewright as tw
from tilewright.gemm import GemmConfig, InapplicableConstraint, constraints, plan
from tilewright.kernels.gemm import Problem
from tilewright.kernels.gemm.heuristics.resources import shared_bytes, step_count, tile_count
from tilewright.kernels.gemm.hopper.geometry import geometry_of
from tilewright.targets import NAMED, SM90

BF16 = torch.bfloat16
TARGETS = list(dict.fromkeys(NAMED.values()))
AMD = [target for target in TARGETS if target.backend == "hip"]
SIZES = [0, 1, 7, 16, 64, 100, 512, 1000, 4096, 11008, 50257, 2**20]
PINS = {
    "block_m": [16, 64, 128, 256],
    "block_n": [16, 64, 256],
    "block_k": [32, 64, 256],
    "num_warps": [2, 4, 8],
    "num_stages": [1, 2, 5],
    "group_m": [1, 16],
    "xcd_swizzle": [1, 4],
    "w_cache_modifier": [None, ".cg"],
    "split_k": [1, 3, 16],
    "is_persistent": [False, True],
    "fused_scatter": [False],
    "idle_sms": [0, 8],
    "epilogue_subtile": [1, 2, 4],
    "realign": [False, True],
}


def each(targets):
    return pytest.mark.parametrize("target", targets, ids=lambda target: target.name)


@each(TARGETS)
def test_a_plan_satisfies_its_pins_and_fits(target):
    seeded, planned = random.Random(target.name), 0
    for _ in range(120):
        dtype = seeded.choice([*FLOATS, *sorted(target.gemm.fp8_dtypes, key=str)])
        m, n, k = seeded.choices(SIZES, k=3)
        traits = {"batch": seeded.choice([1, 1, 12]), "gated": n % 2 == 0 and seeded.random() < 0.3}
        problem = Problem(m, n, k, dtype, seeded.choice(FLOATS[:3]), **traits)
        traits |= {"out_dtype": problem.out_dtype, "batch_invariant": seeded.random() < 0.2, "target": target}
        traits |= {name: seeded.choice(["row-major", "column-major", "unaligned"]) for name in ("x_layout", "w_layout")}
        pins = {name: seeded.choice(PINS[name]) for name in seeded.sample(list(PINS), seeded.randrange(4))}
        try:
            config = plan(m, n, k, dtype, **traits, **pins)
        except InapplicableConstraint as error:
            assert any(name in str(error) for name in pins), (problem, traits, error)
            continue
        planned += 1
        assert {name: getattr(config, name) for name in pins} == pins
        needed = (
            geometry_of(problem, config).shared_bytes
            if config.warp_specialized
            else shared_bytes(problem, config, target)
        )
        assert needed <= target.shared_bytes
        assert config.num_warps * target.warp_size <= 1024
        assert config.is_persistent <= target.has_tma and (config.split_k == 1 or not traits["batch_invariant"])
        assert config.is_persistent or not (config.idle_sms or config.realign)
        assert not (config.is_persistent and config.w_cache_modifier)
        assert "split_k" in pins or config.split_k <= step_count(problem.bucket(), config)
        assert plan(m, n, k, dtype, **traits, config=config) == config
    assert planned > 80


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ({"fused_scatter": True, "split_k": 2}, "cannot go with split_k=2"),
        ({"fused_scatter": True}, "scatters its rows"),
        ({"split_k": 2, "batch_invariant": True}, "order of a row's sum"),
        ({"is_persistent": False, "idle_sms": 4}, "idle_sms needs is_persistent=True"),
        ({"is_persistent": False, "realign": True}, "realign needs is_persistent=True"),
        ({"is_persistent": True, "target": "a100"}, "TMA, which sm80 lacks"),
        ({"idle_sms": 4, "target": "gfx942"}, "TMA, which gfx942 lacks"),
        ({"is_persistent": True, "k": 0}, "K is 0"),
        ({"is_persistent": True, "k": 1023}, "16-byte boundaries, and x's do not"),
        ({"is_persistent": True, "w_layout": "unaligned"}, "w's do not"),
        ({"is_persistent": True, "w_cache_modifier": ".cg"}, "pointer loads"),
        ({"idle_sms": 132}, "leaves none"),
        ({"compiler_options": {"waves_per_eu": 2}}, "sm90 has the options"),
        ({"compiler_options": {"kpack": 2}, "target": "gfx950"}, r"takes kpack in \[1\]"),
        ({"compiler_options": 3}, "must map names to integers"),
        ({"block_m": 128, "block_k": 512, "num_stages": 8}, "bytes of shared memory"),
        ({"block_m": 128, "block_n": 128, "num_warps": 1}, "registers"),
        ({"num_warps": 32, "target": "gfx942"}, "1024 threads"),
        ({"is_persistent": True, "block_m": 16, "block_n": 16, "block_k": 512}, "the most that TMA moves"),
        ({"dtype": torch.float8_e4m3fn, "block_k": 16}, "fp8 matrix instruction"),
        ({"gated": True, "block_n": 16}, "narrower than a matrix instruction"),
        ({"block_m": 1, "batch_invariant": True}, "another order"),
        ({"block_m": 1, "block_n": 16, "block_k": 64, "is_persistent": True}, "read by pointer"),
        ({"block_m": 1, "block_n": 2, "epilogue_subtile": 4}, "fewer columns than subtiles"),
        ({"block_m": 40}, "block_m=40 is not one of"),
        ({"split_k": 0}, "an integer from 1"),
        ({"split_k": True}, "an integer from 1"),
        ({"is_persistent": 1}, "is not one of"),
    ],
)
def test_a_pin_that_cannot_apply_says_why(arguments, reason):
    with pytest.raises(tw.InapplicableConstraint, match=reason):
        plan(**{"m": 1024, "n": 1024, "k": 1024, "dtype": BF16, "target": SM90, **arguments})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"m": -1}, "m must be"),
        ({"k": 1.5}, "k must be"),
        ({"dtype": torch.int8}, "cannot multiply int8"),
        ({"dtype": torch.float8_e4m3fn, "target": "a100"}, "sm80 cannot multiply float8_e4m3fn"),
        ({"out_dtype": torch.int8}, "not int8"),
        ({"n": 7, "gated": True}, "even n"),
        ({"w_layout": "transposed"}, "a layout is one of"),
        ({"target": "h900"}, "no target 'h900'"),
    ],
)
def test_a_bad_problem_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        plan(**{"m": 8, "n": 8, "k": 8, "dtype": BF16, **arguments})


@pytest.mark.parametrize("name", ["dtype", "out_dtype"])
@pytest.mark.parametrize("value", ["bf16", float, [BF16], 0])
def test_a_dtype_must_be_one(name, value):
    with pytest.raises(TypeError, match=f"^{name} must be a torch.dtype"):
        plan(8, 8, 8, **{"dtype": BF16, name: value})


@pytest.mark.parametrize("error", [TypeError, ValueError])
def test_an_unknown_name_is_refused_before_the_block_is_entered(error):
    with pytest.raises(error, match="Did you mean 'split_k'"):
        constraints(splitk=2)
    with pytest.raises(error, match="The fields are block_m"):
        plan(8, 8, 8, BF16, colour="red")


def test_plan_follows_the_enclosing_scopes():
    free, whole = plan(512, 512, 512, BF16), GemmConfig(block_m=32, block_n=16, block_k=16, group_m=3)
    with constraints(whole):
        with constraints(block_m=16, split_k=2):
            assert plan(512, 512, 512, BF16, split_k=5) == replace(whole, block_m=16, split_k=5)
        assert plan(512, 512, 512, BF16) == whole
    assert (
        plan(512, 512, 512, BF16)
        == free
        == plan(512, 512, 512, BF16, target=current_device().target if ON_GPU else "H100")
    )


def test_plan_needs_no_native_core_and_the_package_stays_lazy():
    script = """
import sys, tilewright as tw
assert "torch" not in sys.modules
import tilewright.gemm, torch
assert isinstance(tw.gemm.plan(64, 64, 64, torch.float16), tw.gemm.GemmConfig)
assert tw.InapplicableConstraint is tw.gemm.InapplicableConstraint
assert not tilewright.runtime.native.is_loaded()
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


@each(TARGETS)
@pytest.mark.parametrize("precision", ["ieee", "tf32"])
def test_an_invariant_plan_keeps_one_order_of_sums(target, precision):
    for dtype in [*FLOATS, *target.gemm.fp8_dtypes]:
        with float32_precision(precision):
            configs = {plan(m, 4096, 4096, dtype, target=target, batch_invariant=True) for m in (1, 100, 4096)}
        assert {config.split_k for config in configs} == {1}
        assert len(configs) == 1 or (dtype.itemsize == 2 and target.gemm.tiles_agree)


@each(AMD)
def test_amds_published_rules_without_their_weak_spots(target):
    def planned(m, n, k, **traits):
        config = plan(m, n, k, BF16, target=target, **traits)
        return config, tile_count(Problem(m, n, k, BF16, BF16, traits.get("batch", 1)), config)

    large, _ = planned(8192, 8192, 8192)
    assert (large.block_m, large.block_k) == (256 if target.name == "gfx950" else 128, 64)
    assert (large.num_stages, large.group_m, large.split_k, large.xcd_swizzle) == (2, 4, 1, target.gemm.chiplets)
    assert planned(16, 4096, 4096)[0].w_cache_modifier == ".cg"

    assert planned(16, 16, 64)[0].split_k == 1, "one step along K cannot be split"
    assert planned(1024, 1024, 1024)[0].split_k == 1, "smaller tiles fill the chip"
    assert planned(16, 64, 8192)[0].split_k > 1 == planned(16, 64, 8192, batch=1024)[0].split_k, "the batch counts"
    assert planned(16, 4096, 4096, batch_invariant=True)[1] >= 64


def test_a_tile_that_only_streams_is_not_stacked():
    few, more = (tw.gemm.plan(m, n, 14336, torch.bfloat16, target="h200") for m, n in ((32, 14336), (128, 4096)))
    assert (few.block_m, few.block_n) == (32, 128) and (more.block_m, more.block_n) == (64, 64)
