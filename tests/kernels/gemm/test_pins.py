"""Pinned fields reach the launch, and leave the result right."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace

import pytest
import torch
from support import DEVICE, DryDevice, current_device, ours, randn, served, standing_in
from support.compare import in_float64
from support.products import LAYOUTS, K, M, N, assert_product, empty, schedule_of, watching

import tilewright as tw
from tilewright.compiler.build import ExceedsSharedMemory, compile_variant
from tilewright.gemm import GemmConfig
from tilewright.kernels.gemm.kernel import tilewright_gemm_sum
from tilewright.kernels.gemm.loads import TmaOperand
from tilewright.targets import SM90

TARGET = current_device().target
CORES = 5
BASE = GemmConfig(block_m=32, block_n=32, block_k=64)
OPTION = next(((name, values[-1]) for name, values in TARGET.gemm.compiler_options.items()), ("maxnreg", 255))

CHANGES = [
    {"block_m": 64},
    {"block_n": 64},
    {"block_k": 16},
    {"block_m": 1, "block_k": 256},
    {"num_warps": 2},
    {"num_stages": 1},
    {"group_m": 1},
    {"group_m": 2, "block_m": 16},
    {"xcd_swizzle": 8},
    {"xcd_swizzle": 5, "split_k": 2},
    {"w_cache_modifier": ".cg"},
    {"split_k": 2},
    {"split_k": 11, "block_m": 64, "block_n": 128},
    {"epilogue_subtile": 2},
    {"block_m": 16, "block_n": 64},
    {"compiler_options": (OPTION,)},
    {"is_persistent": True},
    {"is_persistent": True, "block_m": 16, "block_n": 128},
    {"is_persistent": True, "epilogue_subtile": 4},
    {"is_persistent": True, "epilogue_subtile": 8},
    {"is_persistent": True, "split_k": 4, "xcd_swizzle": 2},
    {"is_persistent": True, "idle_sms": 2},
    {"is_persistent": True, "realign": True},
]


def test_every_field_that_a_dense_product_has_is_pinned_below():
    elsewhere = {"fused_scatter", "warp_specialized", "stream_k"}
    assert {field.name for field in fields(GemmConfig)} - {name for x in CHANGES for name in x} == elsewhere


@pytest.mark.quick
@pytest.mark.parametrize("changes", CHANGES, ids=lambda changes: str(replace(BASE, **changes)))
def test_the_launch_honours_the_config(changes):
    config = replace(BASE, **changes)
    if config.is_persistent and not TARGET.has_tma:
        pytest.skip("needs TMA")
    x = LAYOUTS["offset" if config.realign else "rows"](M, K, dtype=torch.bfloat16)
    args = randn(N, dtype=torch.bfloat16), x, randn(K, N, dtype=torch.bfloat16)
    units = replace(TARGET.gemm, compiler_options={OPTION[0]: OPTION[1:]})
    with watching(cores=CORES, gemm=units) as device, tw.gemm.constraints(config):
        actual = served(torch.addmm, *args)
    assert_product(actual, torch.addmm(*args), torch.addmm(*in_float64(args)))

    (launch,) = device.products
    tiling, (tiles, splits, group_m) = launch.constants["TILING"], schedule_of(launch)
    row_tiles = -(-M // config.block_m)
    assert (tiling.block_m, tiling.block_n, tiling.block_k) == (config.block_m, config.block_n, config.block_k)
    assert (launch.num_warps, launch.options) == (
        config.num_warps,
        (("num_stages", config.num_stages), *config.compiler_options),
    )
    xcds = launch.constants["ORDER"].xcds
    assert (group_m, splits, xcds) == (min(config.group_m, row_tiles), config.split_k, config.xcd_swizzle)
    assert (tiling.subtiles, tiling.w_cache_modifier) == (config.epilogue_subtile, config.w_cache_modifier or "")
    assert tiling.swapped == (config.block_m < TARGET.gemm.instruction_rows <= config.block_n)
    assert tiling.persistent == config.is_persistent == isinstance(launch.arguments["x"], TmaOperand)
    assert (device.launches[-1].kernel is tilewright_gemm_sum) == (config.split_k > 1)
    assert (device.launches[0] is not launch) == config.realign
    if config.idle_sms:
        assert launch.grid == (CORES - config.idle_sms,)
    elif not config.is_persistent:
        assert launch.grid == (tiles,)


def _rows(device):
    return [launch.constants["TILING"].block_m for launch in device.products]


def test_plan_foretells_the_portable_kernels_launch():
    with standing_in(DryDevice(SM90)) as device, tw.gemm.constraints(warp_specialized=False):
        for m, n, k in [(1, 4096, 4096), (300, 1000, 77), (4096, 4096, 512)]:
            for layout, w in [("row-major", empty(k, n)), ("column-major", empty(n, k).t())]:
                for activation in (None, "swiglu"):
                    config = tw.gemm.plan(m, n, k, w.dtype, target=SM90, w_layout=layout, gated=bool(activation))
                    plans = []
                    for given in (None, config):
                        device.launches.clear()
                        tw.matmul(empty(m, k), w, activation=activation, config=given)
                        plans.append([(x.grid, x.constants, x.num_warps, x.options) for x in device.launches])
                    assert plans[0] == plans[1] != []


def test_scopes_nest_and_keywords_win():
    x = randn(8, 8)
    with watching() as device, tw.gemm.constraints(block_m=16, block_k=16):
        with pytest.raises(KeyError), tw.gemm.constraints(block_m=32):
            tw.matmul(x, x), tw.matmul(x, x, block_m=64)
            raise KeyError
        tw.matmul(x, x)
    assert _rows(device) == [32, 64, 16]
    assert {launch.constants["TILING"].block_k for launch in device.products} == {16}


@pytest.mark.parametrize("product", [torch.mm, tw.matmul])
def test_pins_follow_a_backward_pass(product):
    x, w = randn(8, 24).requires_grad_(), randn(24, 16).requires_grad_()
    y = served(product, x, w).sum()
    with watching() as device, ours(), tw.gemm.constraints(block_m=256, block_n=16, block_k=16):
        y.backward()
    assert _rows(device) == [256, 256]


def test_pins_stay_in_their_thread():
    x, all_inside = randn(8, 8), threading.Barrier(3)

    def multiply(pins):
        with tw.gemm.constraints(**pins):
            all_inside.wait()
            tw.matmul(x, x)
            config = tw.gemm.plan(8, 8, 8, x.dtype)
            all_inside.wait()
        return config.split_k

    with watching() as device, tw.gemm.constraints(split_k=7), ThreadPoolExecutor(3) as pool:
        assert list(pool.map(multiply, [{"split_k": 2}, {"split_k": 3}, {}])) == [2, 3, 1]
    assert sorted(schedule_of(launch)[1] for launch in device.products) == [1, 2, 3]


def test_a_pin_that_cannot_apply_raises_and_is_not_left_to_pytorch():
    x = randn(9, 9)
    with (
        ours(),
        tw.gemm.constraints(is_persistent=True),
        pytest.raises(tw.InapplicableConstraint, match="is_persistent"),
    ):
        x @ x
    assert not tw.report().declined


class Crowded(DryDevice):
    """The first kernels that it compiles find less shared memory than the planner was told of."""

    def __init__(self, failures):
        super().__init__(SM90)
        self.failures = failures

    def _load(self, variant):
        if self.failures and variant.kernel.__name__ == "gemm":
            self.failures -= 1
            if self.failures == 0:
                compile_variant(variant, replace(SM90, shared_bytes=64))
            raise ExceedsSharedMemory
        return super()._load(variant)


def test_a_kernel_that_exceeds_shared_memory_steps_down():
    x = empty(1024, 1024)
    with standing_in(Crowded(2)) as device:
        served(torch.mm, x, x)
    tried = [(x.constants["TILING"], x.num_warps, x.options) for x in device.launches if "TILING" in x.constants]
    assert device.failures == 0 and tried[-1] not in tried[:-1]


def test_when_no_config_is_left():
    x = empty(64, 64)
    with standing_in(Crowded(10**6)), ours():
        x @ x
        with pytest.raises(tw.InapplicableConstraint, match="exceeds sm90's shared memory"):
            tw.matmul(x, x, config=BASE)
    assert "shared memory" in str(tw.report().reasons["mm"])


@pytest.mark.parametrize(("name", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_pytorchs_setting_forbids_split_k_for_its_own_dtype(name, dtype, request):
    setting, other = f"allow_{name}_reduced_precision_reduction", ({torch.bfloat16, torch.float16} - {dtype}).pop()
    request.addfinalizer(lambda: setattr(torch.backends.cuda.matmul, setting, True))
    x = torch.ones(16, 2**14, dtype=dtype, device=DEVICE)

    def splits(x):
        """Of the planner's pick, and of the plan that each of two calls makes, if it makes one."""
        before = len(device.launches)
        torch.mm(x, x.t()), tw.matmul(x, x.t())
        planned = [launch for launch in device.launches[before:] if "TILING" in launch.constants]
        pick = tw.gemm.plan(16, 16, 2**14, x.dtype, target=SM90, w_layout="column-major")
        return [pick.split_k > 1, *[launch.constants["ORDER"].split for launch in planned]]

    with standing_in(DryDevice(SM90)) as device, ours():
        assert splits(x) == [True] * 3
        setattr(torch.backends.cuda.matmul, setting, (False, True))
        assert splits(x) == [True]
        setattr(torch.backends.cuda.matmul, setting, (False, False))
        assert splits(x) == [False] * 3
        assert splits(x.to(other)) == [True] * 3
        with pytest.raises(tw.InapplicableConstraint, match=r"split_k=2 is forbidden .*\(False, False\)"):
            tw.matmul(x, x.t(), split_k=2)
