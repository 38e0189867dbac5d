"""A user's Gluon kernels. Without a Hopper GPU they can only be planned and compiled."""

from contextlib import suppress

import pytest
import torch
import triton
from support import DryDevice, current_device, randn, standing_in
from torch import Tensor
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor
from triton.runtime import jit

import tilewright as tw
from tilewright.targets import SM90

pytestmark = pytest.mark.quick
on_hopper = pytest.mark.skipif(not current_device().target.has_warpgroups, reason="needs a Hopper GPU")

# Triton 3.6 has only the second of each pair of names.
async_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
async_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
TILE_IN_REGISTERS = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])


@gluon.jit
def scale_kernel(x, out, n, factor, BLOCK: gl.constexpr, LAYOUT: gl.constexpr):
    offsets = gl.program_id(0) * BLOCK + gl.arange(0, BLOCK, LAYOUT)
    gl.store(out + offsets, gl.load(x + offsets, offsets < n) * factor, offsets < n)


@tw.kernel_op
def scale(x: Tensor, factor: float, per_thread: int = 4) -> Tensor:
    out, layout = torch.empty_like(x), gl.BlockedLayout([per_thread], [32], [4], [0])
    scale_kernel[(triton.cdiv(x.numel(), 512),)](x, out, x.numel(), factor, BLOCK=512, LAYOUT=layout)
    return out


@gluon.jit
def negate_kernel(x, out, LAYOUT: gl.constexpr):
    row, column = gl.program_id(0) * 64, gl.program_id(1) * 64
    tile = gl.allocate_shared_memory(x.dtype, x.block_type.shape, x.layout)
    arrived = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(arrived, count=1)
    mbarrier.expect(arrived, x.block_type.nbytes)
    async_load(x, [row, column], arrived, tile)
    mbarrier.wait(arrived, 0)
    mbarrier.invalidate(arrived)
    tile.store(-tile.load(LAYOUT))
    fence_async_shared()
    async_store(out, [row, column], tile)
    tma.store_wait(0)


@tw.kernel_op
def negate(x: Tensor, swizzle: int) -> Tensor:
    out, layout = torch.empty_like(x), gl.NVMMASharedLayout(swizzle, 16, 2)
    source, destination = (TensorDescriptor.from_tensor(tensor, [64, 64], layout) for tensor in (x, out))
    negate_kernel[(triton.cdiv(x.size(0), 64), triton.cdiv(x.size(1), 64))](source, destination, TILE_IN_REGISTERS)
    return out


def tritons_own_ptx(kernel, *args, **constants):
    """Compiles by the steps of `kernel[grid](...)`, which itself needs a GPU."""
    target = GPUTarget("cuda", 90, 32)
    backend = make_backend(target)
    bound, specialization, options = jit.create_function_from_signature(kernel.signature, kernel.params, backend)(
        *args, **constants
    )
    _, signature, constexprs, attributes = kernel._pack_args(backend, constants, bound, specialization, options)
    source = gluon._runtime.GluonASTSource(kernel, signature, constexprs, attributes)
    return triton.compile(source, target=target).asm["ptx"]


def test_it_compiles_as_triton_would():
    x = torch.empty(1024)
    (kernel,) = tw.compile(lambda x: scale(x, 0.5), x, target="sm90")
    layout = gl.BlockedLayout([4], [32], [4], [0])
    assert kernel.stages["ptx"] == tritons_own_ptx(scale_kernel, x, x, 1024, 0.5, BLOCK=512, LAYOUT=layout)


@pytest.mark.parametrize("swizzle", [32, 128])
def test_a_descriptor_keeps_its_layout(swizzle):
    x = torch.empty(100, 200, dtype=torch.float16)
    (kernel,) = tw.compile(lambda x: negate(x, swizzle), x, target="sm90")
    given = TensorDescriptor.from_tensor(x, [64, 64], gl.NVMMASharedLayout(swizzle, 16, 2))
    assert kernel.stages["ptx"] == tritons_own_ptx(negate_kernel, given, given, TILE_IN_REGISTERS)
    assert f"swizzlingByteWidth = {swizzle}" in kernel.stages["ttgir"]


def test_only_layouts_that_differ_need_another_binary():
    with standing_in(DryDevice(SM90)) as device:
        for length, per_thread in [(1024, 4), (2048, 4), (2048, 2)]:
            scale(randn(length), 0.5, per_thread)
        assert len(device._variants) == 2
        for rows, swizzle in [(64, 128), (100, 128), (100, 64)]:
            negate(randn(rows, 64).half(), swizzle)
        assert len(device._variants) == 4
    assert list(tw.report().ran.values()) == [3, 3] and not tw.report().declined


def test_the_interpreter_refuses_it():
    with pytest.raises(NotImplementedError, match="runs only on its GPU"):
        scale(torch.ones(8), 2.0)


@on_hopper
def test_a_replay_gives_pytorchs_answer():
    for rows, swizzle in [(1, 128), (100, 128), (100, 32)]:
        x = randn(rows, 200).half()
        assert torch.equal(negate(x, swizzle), -x) and torch.equal(scale(x.float(), 0.5), x.float() * 0.5)
    assert list(tw.report().ran.values()) == [3, 3] and not tw.report().declined


def test_one_that_does_not_compile_is_left_to_triton_and_our_gluon_kernels_stay_on():
    class Failing(DryDevice):
        def _load(self, variant):
            raise RuntimeError("a fault in the kernel")

    with standing_in(Failing(SM90)) as device, suppress(NotImplementedError):  # which the interpreter raises
        scale(randn(8), 2.0)
    assert list(tw.report().reasons.values()) == [{"a kernel did not compile": 1}] and device.target.has_warpgroups
