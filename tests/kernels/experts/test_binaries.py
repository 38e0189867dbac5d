"""The experts layer and the grouped product compile for each target, fit it, and need few binaries."""

import pytest
import torch
from support import DEVICE, DryDevice, standing_in
from support.experts import both_ways
from support.products import empty

import tilewright as tw
from tilewright.compiler.build import compile_variant
from tilewright.compiler.variant import Variant
from tilewright.targets import GFX942, SM90


def layer(tokens, hidden=256, inner=128, experts=8):
    return {
        "x": empty(tokens, hidden),
        "gate_up": empty(experts, 2 * inner, hidden),
        "down": empty(experts, hidden, inner),
        "down_bias": empty(experts, hidden),
        "ids": torch.zeros(tokens, 2, dtype=torch.int64, device=DEVICE),
        "weights": empty(tokens, 2),
    }


def compiled(device):
    return [compile_variant(Variant(launch), device.target) for launch in device.launches]


@pytest.mark.parametrize(
    "target", [pytest.param(SM90, marks=pytest.mark.quick), GFX942], ids=lambda target: target.name
)
@pytest.mark.share(1)
def test_every_kernel_cross_compiles(target):
    given = layer(64)
    product = {"x": given["x"], "w": given["gate_up"].mT, "row_scale": empty(64), "groups": given["ids"][:8, 0]}
    with standing_in(DryDevice(target)) as device, tw.gemm.constraints(block_m=16, block_n=64, block_k=32, split_k=1):
        both_ways(tw.moe.experts, given, given["x"])
        both_ways(tw.matmul, product, given["x"], frozen=["x", "w"])
    assert len(device.launches) >= 15
    assert all(kernel.asm["cubin" if target is SM90 else "hsaco"].startswith(b"\x7fELF") for kernel in compiled(device))


def test_many_token_counts_share_a_few_binaries():
    with standing_in(DryDevice(SM90)) as device:
        for tokens in [*range(1, 40), *range(40, 3000, 61)]:
            tw.moe.experts(**layer(tokens))
    binaries = {(v.kernel, v.num_warps, repr((v.options, v.parameters))) for v in map(Variant, device.launches)}
    assert len(binaries) <= 20


@pytest.mark.parametrize("fused", [False, True])
def test_the_persistent_kernel_scatters_and_keeps_its_pre_activations(fused):
    given = layer(1024)
    options = {"gather": True, "scatter": True, "activation": "swiglu", "row_scale": given["weights"]}
    with standing_in(DryDevice(SM90)) as device, tw.gemm.constraints(is_persistent=True, fused_scatter=fused):
        tw.matmul(given["x"].requires_grad_(), given["gate_up"].mT, groups=tw.moe.sort(given["ids"], 8), **options)
    assert any("wgmma.mma_async" in kernel.asm["ptx"] for kernel in compiled(device))


@pytest.mark.parametrize(("dtype", "out_dtype"), [(torch.float32, torch.float64), (torch.float64, torch.float32)])
def test_row_scales_gradient_compiles_when_the_result_has_another_width(dtype, out_dtype):
    given = {"x": empty(8, 32, dtype=dtype), "w": empty(2, 32, 64, dtype=dtype), "row_scale": empty(8)}
    given |= {"groups": empty(2, dtype=torch.int32), "activation": "swiglu", "interleaved": True}
    with standing_in(DryDevice(SM90)) as device:
        both_ways(tw.matmul, given | {"out_dtype": out_dtype}, given["x"], frozen=["x", "w"])
    assert compiled(device)


@pytest.mark.parametrize(
    ("tokens", "inner", "tile_by_tile"), [(8192, 4096, True), (8192, 256, False), (64, 4096, False)]
)
def test_a_long_product_of_many_tiles_gets_a_program_for_each(tokens, inner, tile_by_tile):
    with standing_in(DryDevice(SM90)) as device:
        tw.moe.experts(**layer(tokens, 2048, inner))
    down = [launch for launch in device.launches if "TILING" in launch.constants][-1]
    assert (down.grid[0] > 8 * SM90.cores) == tile_by_tile
