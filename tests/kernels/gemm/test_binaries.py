"""The GEMM compiles on each path, in each dtype and with each epilogue, to the target's matrix instruction."""

import re
from dataclasses import replace

import pytest
import torch
from support import DryDevice, ours, standing_in
from support.products import empty, float32_precision

import tilewright as tw
from tilewright.compiler.build import compile_variant
from tilewright.compiler.variant import Variant
from tilewright.kernels.gemm.activations import BUILT_IN
from tilewright.targets import GFX942, SM90, named

BASE = tw.gemm.GemmConfig(block_m=64, block_n=64, block_k=32, num_stages=2)
targets = pytest.mark.parametrize("target", [SM90, GFX942], ids=lambda target: target.name)


def compiled(target, function, config=BASE):
    """The assembly of the GEMMs that the function launches. Its other kernels are compiled too."""
    with standing_in(DryDevice(target)) as device, ours(), tw.gemm.constraints(config):
        function()
    assert not tw.report().declined
    kernels = [(launch, compile_variant(Variant(launch), target)) for launch in device.launches]
    language = "ptx" if target.backend == "cuda" else "amdgcn"
    products = [kernel.asm[language] for launch, kernel in kernels if "TILING" in launch.constants]
    assert products
    return "\n".join(products)


def instruction(target):
    return "wgmma.mma_async" if target is SM90 else "v_mfma"


def linear(dtype=torch.bfloat16, k=256, **options):
    x, w = empty(128, k, dtype=dtype), empty(128, k, dtype=dtype).t()
    return lambda: tw.matmul(x, w, empty(128, dtype=torch.float32), **options)


POINTER_PATHS = {
    "pointer": {},
    "split": {"split_k": 2},
    "thin": {"block_m": 16, "w_cache_modifier": ".cg"},
    "subtiles and swizzle": {"epilogue_subtile": 2, "xcd_swizzle": 8},
}
TMA_PATHS = {
    "persistent": {},
    "split": {"split_k": 2},
    "swapped": {"block_m": 16},
    "subtiles": {"epilogue_subtile": 4},
    "realigned": {"realign": True},
}


@pytest.mark.quick
@targets
@pytest.mark.parametrize("path", POINTER_PATHS)
def test_pointer_paths(target, path):
    text = compiled(target, linear(), replace(BASE, **POINTER_PATHS[path]))
    assert instruction(target) in text
    assert re.search(r"cp\.async\.c[ag]" if target is SM90 else "load_dwordx4", text)


@pytest.mark.quick
@pytest.mark.parametrize("path", TMA_PATHS)
def test_tma_paths(path):
    function = linear(k=255 if path == "realigned" else 256)
    text = compiled(SM90, function, replace(BASE, is_persistent=True, **TMA_PATHS[path]))
    assert instruction(SM90) in text and "cp.async.bulk.tensor.3d.shared" in text
    assert "cp.async.bulk.tensor.3d.global" in text


@targets
@pytest.mark.parametrize("dtype", ["float16", "float32", "tf32", "float64", "fp8"])
@pytest.mark.share(5)
def test_dtypes(target, dtype):
    special = {"tf32": torch.float32, "fp8": min(target.gemm.fp8_dtypes, key=str)}
    scales = {"x_scale": empty(128, 1, dtype=torch.float32), "w_scale": empty(128, dtype=torch.float32)}
    function = linear(special.get(dtype) or getattr(torch, dtype), **(scales if dtype == "fp8" else {}))
    on_nvidia = {"float16": "wgmma.*f16", "tf32": "wgmma.*tf32", "float64": "mma.sync.*f64", "fp8": "wgmma.*e4m3"}
    on_amd = {"float16": "f16", "float32": r"\d_?f32", "tf32": "xf32", "float64": "f64", "fp8": "fp8"}
    for persistent in {False, target.has_tma}:
        with float32_precision("tf32" if dtype == "tf32" else "ieee"):
            text = compiled(target, function, replace(BASE, block_k=16 << (dtype == "fp8"), is_persistent=persistent))
        if target is GFX942:
            assert re.search(rf"v_mfma_\w*{on_amd[dtype]}", text)
        else:  # NVIDIA has no matrix instruction for whole float32
            assert re.search(on_nvidia[dtype], text) if dtype != "float32" else "mma" not in text.replace("gemm", "")


@pytest.mark.parametrize("activation", BUILT_IN)
@pytest.mark.share(4)
def test_epilogues_in_training(activation, request):
    place = list(BUILT_IN).index(activation)
    for target in (SM90, GFX942) if place % 3 == 0 or request.config.getoption("--every-sample") else (SM90,):
        interleaved = BUILT_IN[activation].gated and place % 2 == 0

        def train(interleaved=interleaved):
            bias = empty(128).requires_grad_()
            y = tw.matmul(empty(128, 256), empty(256, 128), bias, activation=activation, interleaved=interleaved)
            torch.autograd.grad(y, bias, torch.empty_like(y))

        assert instruction(target) in compiled(target, train, replace(BASE, is_persistent=target.has_tma and place < 6))


OTHERS = {
    "matrix addend": lambda: torch.baddbmm(empty(64, 64), empty(2, 64, 64).mT, empty(2, 64, 64), beta=2, alpha=3),
    "unaligned": lambda: torch.addmm(empty(63, 1), empty(63, 65), empty(65, 67), out=empty(67, 63).t()),
    "vector": lambda: torch.mv(empty(64, 64), empty(64)),
    "64-bit": lambda: empty(2**16, 2**15 + 64)[::1025, :64] @ empty(64, 64),
}


@targets
@pytest.mark.parametrize("name", OTHERS)
def test_atens_forms(target, name):
    assert instruction(target) in compiled(target, OTHERS[name])


def test_a_target_without_fp8_refuses_it():
    with pytest.raises(ValueError, match="sm80 cannot multiply float8_e4m3fn"):
        compiled(named("sm80"), linear(torch.float8_e4m3fn))


@pytest.mark.quick
def test_two_accumulators_keep_their_matrix_instructions_in_flight():
    config = replace(BASE, block_m=128, block_n=256, block_k=64, num_warps=8, is_persistent=True)
    with standing_in(DryDevice(SM90)) as device:
        linear(activation="swiglu", config=config)()
    sass = compile_variant(Variant(device.launches[0]), SM90).asm["sass"]
    assert 0 < sass.count("WARPGROUP.DEPBAR") < sass.count("HGMMA")
