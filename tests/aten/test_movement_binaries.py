"""The kernels that move elements compile for sm90 and gfx942, and move whole vectors where they can."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DryDevice, ours, standing_in

from tilewright.compiler.build import compile_variant
from tilewright.compiler.variant import Variant
from tilewright.targets import GFX942, SM90

aten = torch.ops.aten


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def ids(*shape):
    return empty(*shape, dtype=torch.int64)


IN_VECTORS = {
    "KV cache": lambda: torch.cat([empty(8, 32, 2047, 64), empty(8, 1, 32, 64).transpose(1, 2)], -2),
    "rotary": lambda: torch.cat(empty(2, 9, 4, 64).transpose(1, 2).chunk(2, -1)[::-1], -1),
    "stack": lambda: torch.stack([empty(9, 64)] * 5, 1),
    "embedding": lambda: F.embedding(ids(16384), empty(320, 4096)),
    "embedding gradient": lambda: aten.embedding_dense_backward(empty(99, 2048), ids(99), 320, -1, False),
    "index_put_": lambda: aten.index_put_(empty(2, 9, 9, 64), [None, ids(3), ids(3)], empty(3, 64)),
    "index_add_": lambda: empty(9, 64).index_add_(0, ids(3), empty(3, 64)),
    "pad": lambda: F.pad(empty(9, 64), (8, 8, 1, 0)),
    "flip": lambda: empty(9, 64).flip(0),
    "tril": lambda: empty(2, 9, 64).tril(),
}
ONE_BY_ONE = {
    "interleave": lambda: torch.stack([empty(9, 5)] * 2, -1),
    "gather": lambda: empty(9, 64).gather(1, ids(9, 3)),
    "scatter_": lambda: empty(9, 64, dtype=torch.bool).scatter_(1, ids(9, 3), True),
    "scatter_add_": lambda: ids(9, 64).scatter_add_(1, ids(9, 3), ids(9, 3)),
    "sum of rows": lambda: empty(2**27).index_put_([ids(20)], empty(20), accumulate=True),
    "pad a mask": lambda: F.pad(empty(9, 5, dtype=torch.bool), (1, 0), value=True),
    "triu_": lambda: empty(9, 5).triu_(),
    "64-bit": lambda: empty(2049, 2**20, dtype=torch.int8)[:, :3].index_select(0, ids(5).int()),
}


@pytest.mark.quick
@pytest.mark.parametrize("target", [SM90, GFX942], ids=lambda target: target.name)
@pytest.mark.parametrize("case", [*IN_VECTORS, *ONE_BY_ONE])
@pytest.mark.share(5)
def test_compiles(target, case):
    with standing_in(DryDevice(target)) as device, ours():
        (IN_VECTORS | ONE_BY_ONE)[case]()
    launches = [launch for launch in device.launches if launch.kernel.__name__ != "pointwise"]
    assert len(launches) == {"embedding gradient": 3, "sum of rows": 2}.get(case, 1)
    for launch in launches:
        kernel = compile_variant(Variant(launch), target)
        if target is SM90:
            assert ("__assertfail" in kernel.asm["ptx"]) == bool(launch.kernel.debug)
    if case in IN_VECTORS:
        assert "ld.global.v4.b32" in kernel.asm["ptx"] if target is SM90 else "load_dwordx4" in kernel.asm["amdgcn"]
        assert target is GFX942 or kernel.metadata.shared == 0
