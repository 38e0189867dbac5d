"""Every kernel family compiles for sm90 and gfx942, with no GPU. Nothing here runs a binary."""

import random
from dataclasses import replace

import pytest
import torch
from support import DEVICE, DryDevice, ours, standing_in
from support.calls import POINTWISE, calls, invoke, out_count, outcome, tensor_arguments

import tilewright as tw
from tilewright.compiler.build import compile_variant
from tilewright.compiler.variant import Variant
from tilewright.core import REGISTRY, dtypes
from tilewright.targets import GFX942, SM90

targets = pytest.mark.parametrize("target", [SM90, GFX942], ids=lambda target: target.name)
FAMILIES = sorted({REGISTRY[name].family for name in POINTWISE})


def _launches(target, functions):
    with standing_in(DryDevice(target)) as device, ours():
        for function in functions:
            function()
    return device.launches


def _compile(target, launch):
    kernel = compile_variant(Variant(launch), target)
    assert kernel.asm["cubin" if target is SM90 else "hsaco"].startswith(b"\x7fELF")
    return kernel


def _empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_formula(family, request):
    """Each formula and static choice, in a seeded one of its dtypes or in all of them."""
    functions = [
        lambda call=call: outcome(call)
        for name in POINTWISE
        if REGISTRY[name].family == family and not out_count(name)
        for dtype in sorted(dtypes.ALL, key=str)
        for arguments in calls(name, [torch.ones(4, dtype=dtype, device=DEVICE) for _ in tensor_arguments(name)])
        for call in [invoke(name, arguments)]
    ]
    for target in (SM90, GFX942):
        kinds = {}
        for launch in _launches(target, functions):
            statics = [x.value for x in launch.args[4] if not isinstance(x.value, torch.dtype)]
            floating = any(dtype.is_floating_point for dtype in launch.constants["DTYPES"])
            kinds.setdefault(repr((launch.constants["FORMULA"], statics, floating)), []).append(launch)
        assert kinds
        for kind, launches in kinds.items():
            every = request.config.getoption("--every-sample")
            for launch in launches if every else [random.Random(kind + target.name).choice(launches)]:
                _compile(target, launch)


WALKS = {
    "flat": lambda: _empty(1001) + _empty(1001),
    "row broadcast": lambda: _empty(64, 64) + _empty(64),
    "column broadcast": lambda: _empty(3, 64, 64) * _empty(64, 1),
    "transposed": lambda: _empty(2, 512, 512).mT.contiguous(),
    "64-bit": lambda: _empty(2**16, 2**15 + 8, dtype=torch.int8)[:: 2**15 + 2**14 + 2**13 + 8191].neg(),
    "fp8": lambda: _empty(64, dtype=torch.float8_e4m3fn).to(torch.float8_e5m2fnuz),
    "full": lambda: torch.full((64,), 1.5, device=DEVICE),
    "arange": lambda: torch.arange(64, device=DEVICE),
}


@pytest.mark.quick
@targets
@pytest.mark.parametrize("walk", WALKS)
def test_every_walk_stores_whole_vectors(target, walk):
    (launch,) = _launches(target, [WALKS[walk]])
    kernel = _compile(target, launch)
    if walk != "64-bit":
        assert "st.global.v" in kernel.asm["ptx"] if target is SM90 else "store_dwordx4" in kernel.asm["amdgcn"]
    else:
        assert launch.constants["INDEX"] is torch.int64


@pytest.mark.quick
@targets
def test_the_loop_over_tiles(target):
    (launch,) = _launches(replace(target, max_grid=(12, 1, 1)), [lambda: _empty(10**6).neg()])
    assert launch.grid == (12,) and launch.constants["LOOP"]
    _compile(target, launch)


def test_a_kernel_that_exceeds_shared_memory_is_refused():
    (launch,) = _launches(SM90, [WALKS["transposed"]])
    with pytest.raises(RuntimeError, match="bytes of shared memory, and sm90 has 64"):
        compile_variant(Variant(launch), replace(SM90, shared_bytes=64))
    assert tw.report().ran
