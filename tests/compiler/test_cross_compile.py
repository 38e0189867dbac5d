"""Every kernel family compiles for sm90 and gfx942, with no GPU. Nothing here runs a binary."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DryDevice, current_device, ours, standing_in
from support.calls import POINTWISE, calls, invoke, out_count, outcome, tensor_arguments

import tilewright as tw
from tilewright.compiler.build import compile_variant
from tilewright.compiler.variant import Variant
from tilewright.core import REGISTRY, Planner, Policy, Spec, dtypes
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
@pytest.mark.share(24)
def test_every_formula(family, request):
    """Each formula and static choice, for a seeded dtype and target or for all of them."""
    functions = [
        lambda call=call: outcome(call)
        for name in POINTWISE
        if REGISTRY[name].family == family and not out_count(name)
        for dtype in sorted(dtypes.ALL, key=str)
        for arguments in calls(name, [torch.ones(4, dtype=dtype, device=DEVICE) for _ in tensor_arguments(name)])
        for call in [invoke(name, arguments)]
    ]
    every = request.config.getoption("--every-sample")
    targets = [SM90, GFX942]
    for target in targets if every else [random.Random(family).choice(targets)]:
        kinds = {}
        for launch in _launches(target, functions):
            statics = [x.value for x in launch.args[4] if not isinstance(x.value, torch.dtype)]
            floating = any(dtype.is_floating_point for dtype in launch.constants["DTYPES"])
            kinds.setdefault(repr((launch.constants["FORMULA"], statics, floating)), []).append(launch)
        assert kinds
        for kind, launches in kinds.items():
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


def _backward(function, *inputs):
    y = function(*(x.requires_grad_() for x in inputs))
    y.backward(torch.empty_like(y))


def _rms_norm_both_ways():
    """PyTorch fuses it only on a GPU, so these are planned without the dispatcher."""
    x, weight = Spec(0, torch.bfloat16, (64, 512), (512, 1)), Spec(1, torch.bfloat16, (512,), (1,))
    p = Planner(current_device().target, Policy(), 2)
    _, rstd = REGISTRY["_fused_rms_norm"].planner(p, x, (512,), weight, None)
    REGISTRY["_fused_rms_norm_backward"].planner(p, x, x, (512,), rstd, weight, (True, True))
    current_device().launches += p.withdraw_launches()


TRAINING = {
    "split sum": lambda: _empty(2**22 + 1).sum(),
    "outer mean": lambda: _empty(4096, 64).mean(0),
    "prod, all": lambda: (_empty(9, 7, dtype=torch.int8).prod(1), _empty(9, 64, dtype=torch.bool).all()),
    "extremes": lambda: (_empty(64, 2048).max(1), _empty(5, 6).t().argmin(), _empty(8, 8, dtype=torch.float64).amin()),
    "statistics": lambda: (_empty(64, 64).std(1), _empty(64, 64).norm(3), _empty(64, 64).logsumexp(0)),
    "softmax": lambda: [_backward(lambda x: x.softmax(1), _empty(*shape)) for shape in [(64, 512), (4, 77, 64)]],
    "log_softmax": lambda: [_backward(lambda x: x.log_softmax(1), _empty(rows, 70_000)) for rows in (2, 600)],
    "layer_norm": lambda: [
        _backward(lambda x, w: F.layer_norm(x, w.shape, w, w), _empty(rows, 512), _empty(512)) for rows in (64, 2**14)
    ],
    "rms_norm": _rms_norm_both_ways,
    "group_norm": lambda: _backward(lambda x, w: F.group_norm(x, 2, w, w), _empty(2, 8, 64), _empty(8)),
    "nll_loss": lambda: _backward(lambda x: F.nll_loss(x, _empty(8, dtype=torch.int64)), _empty(8, 5)),
    "mse_loss": lambda: _backward(F.mse_loss, _empty(8, 8), _empty(8, 8)),
    "foreach": lambda: (torch._foreach_lerp([_empty(9)], [_empty(9)], 0.1), torch._foreach_norm([_empty(9)])),
}


@targets
@pytest.mark.parametrize("name", TRAINING)
@pytest.mark.share(6)
def test_reductions_rows_and_batches(target, name, request):
    if target is not random.Random(name).choice([SM90, GFX942]):
        request.getfixturevalue("slow")
    launches = _launches(target, [TRAINING[name]])
    assert launches and not tw.report().declined
    for launch in launches:
        _compile(target, launch)
