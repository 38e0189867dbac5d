"""The native CUDA launch, with real sm90 binaries and CPU tensors, against a recording fake of the driver."""

import ctypes
import errno
import re
import signal
import struct
import subprocess
import warnings
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from gallery import arguments, descriptors
from support import standing_in
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

import tilewright as tw
from tilewright.compiler.build import compile_variant
from tilewright.core import Launch, Planner, Spec
from tilewright.runtime import native
from tilewright.runtime.cuda import CudaDriver
from tilewright.runtime.device import Device
from tilewright.runtime.failures import CompileFailure
from tilewright.targets import SM90

pytestmark = pytest.mark.quick


class Record(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("count", "function")),
        ("grid", ctypes.c_uint64 * 3),
        *((name, ctypes.c_uint64) for name in ("threads", "shared_bytes", "stream", "context", "attribute")),
        ("words", ctypes.c_uint64 * 64),
        ("map_flags", ctypes.c_uint64),
    )


class TensorMap(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("dtype", "rank", "address")),
        *((name, ctypes.c_uint64 * size) for name, size in (("shape", 3), ("strides", 2), ("box", 3))),
        ("swizzle", ctypes.c_uint64),
    )


@pytest.fixture
def fake(tmp_path):
    library = tmp_path / "fake_cuda.so"
    subprocess.run(["cc", "-shared", "-fPIC", Path(__file__).with_name("fake_cuda.c"), "-o", library], check=True)
    fake = ctypes.CDLL(str(library))
    fake.record = Record.in_dll(fake, "last")

    fake.kernels = []

    class Recording(CudaDriver):
        def launcher(self, kernel, variant, *args):
            # The store keeps only the binary, and Triton's cache also has the PTX that it came from.
            fake.kernels.append(kernel if "ptx" in kernel.asm else compile_variant(variant, fake.target))
            declared = re.findall(r"\.param \.\w+ .*_param_\d+", fake.kernels[-1].asm["ptx"])
            ctypes.c_int.in_dll(fake, "word_count").value = len(declared)
            return super().launcher(kernel, variant, *args)

    def as_target(target):
        fake.target = target
        return standing_in(Device(target, 1, Recording(fake, fake)), ("cpu", -1))

    fake.as_target = as_target
    with as_target(SM90), tw.enabled(device="cpu", include=["mul", "sum"]):
        yield fake


def test_the_driver_gets_every_parameter_that_the_binary_declares(fake):
    x = torch.empty(100_000)
    for factor, stream in [(0.5, 0), (-3.0, 0x57)]:
        ctypes.c_void_p.in_dll(fake, "stream").value = stream
        result = x * factor
        record, (bits,) = fake.record, struct.unpack("I", struct.pack("f", factor))
        tiles = record.grid[0]
        expected = [result.data_ptr(), x.data_ptr(), bits, 100_000, tiles, 0, 0]
        assert record.words[: ctypes.c_int.in_dll(fake, "word_count").value] == expected
        assert (record.function, record.stream, record.grid[1:]) == (0xF0, stream, [1, 1])
        assert record.threads == 32 * fake.kernels[0].metadata.num_warps
    assert (record.count, tw.report().ran, tw.report().compiles) == (2, {"mul.Tensor": 2}, 1)


def test_a_dependent_launch_waits_before_it_touches_memory(fake):
    torch.empty(2**22).sum()
    first, second = (kernel.asm["ptx"] for kernel in fake.kernels)
    assert fake.record.attribute == 6
    assert all(ptx.index("griddepcontrol.wait") < ptx.index("ld.global") for ptx in (first, second))
    assert "launch_dependents" in first and "launch_dependents" not in second


def test_shared_memory_is_passed(fake):
    x = torch.empty(512, 512)
    x * x.t()
    assert fake.record.shared_bytes == fake.kernels[0].metadata.shared > 0


def test_a_launch_is_in_its_devices_context_and_keeps_another(fake):
    x, green = torch.empty(8), 0x61  # a second context on the tensors' device

    def launch(context_before):
        fake.cuCtxSetCurrent(ctypes.c_void_p(context_before))
        x * x
        after = ctypes.c_void_p()
        fake.cuCtxGetCurrent(ctypes.byref(after))
        return fake.record.context, after.value

    with ThreadPoolExecutor(1) as thread:
        assert list(thread.map(launch, [None, 0xC0, green])) == [(0xC1, 0xC1), (0xC1, 0xC0), (green, green)]


def test_a_failed_launch_raises(fake):
    ctypes.c_int.in_dll(fake, "launch_error").value = 700
    with pytest.raises(RuntimeError, match="CUDA error: the fake driver refused"):
        torch.empty(8) * 2


@pytest.mark.parametrize("step", ["load_error", "launch_error"])
@pytest.mark.parametrize(
    "call",
    [lambda x: x * 2, lambda x: tw.nn.swiglu(x, x), lambda x: arguments.affine(x, None, 0.5)],
    ids=["aten", "ours", "a user's"],
)
def test_running_out_of_memory_raises_and_the_next_call_tries_again(fake, step, call):
    error, x = ctypes.c_int.in_dll(fake, step), torch.empty(32)
    error.value = 2
    for _ in range(3):
        with pytest.raises(torch.OutOfMemoryError):
            call(x)
    error.value = fake.record.count = 0
    call(x)
    assert fake.record.count == 1 and not tw.report().declined


def test_a_load_that_failed_is_tried_again_less_and_less_often(fake):
    error, x = ctypes.c_int.in_dll(fake, "load_error"), torch.ones(2)
    error.value = 999
    with warnings.catch_warnings(action="ignore"):
        assert [(x * 2).tolist() for _ in range(7)] == [[2, 2]] * 7
    assert len(fake.kernels) == 3
    error.value = 0
    x * 2
    assert fake.record.count == 1 and tw.report().declined == {"mul.Tensor": 7}


@pytest.mark.parametrize(
    ("error", "transient"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), True),
        (MemoryError(), True),
        (subprocess.CalledProcessError(-signal.SIGKILL, "ptxas"), True),
        (subprocess.CalledProcessError(255, "ptxas"), False),
        (TypeError("a fault in the kernel"), False),
    ],
    ids=repr,
)
def test_only_a_failure_that_lies_in_the_code_is_remembered(fake, error, transient):
    def fail(*args, **kwargs):
        raise RuntimeError("as Triton wraps it") from error

    x = torch.ones(2)
    with mock.patch("triton.compile", fail), warnings.catch_warnings(action="ignore"):
        assert (x * 2).tolist() == [2, 2]
    x * 2
    assert fake.record.count == transient


def test_a_planner_that_ran_out_of_memory_is_asked_again(fake):
    x = torch.ones(2)
    with mock.patch.object(Planner, "finish", side_effect=MemoryError), warnings.catch_warnings(action="ignore"):
        assert (x * 2).tolist() == [2, 2]
    x * 2
    assert fake.record.count == 1


@pytest.mark.parametrize(
    ("dtype", "code"), [(torch.float16, 6), (torch.float32, 7), (torch.float64, 8), (torch.bfloat16, 9)]
)
def test_descriptors_are_encoded_for_each_calls_tensors(fake, dtype, code):
    """`code` is the driver's CUtensorMapDataType. It wants the fastest dimension first, and strides in bytes."""
    size, maps = dtype.itemsize, (TensorMap * 8).in_dll(fake, "maps")
    line = 128 // size  # elements in the widest swizzle, whose code is 3
    config = tw.gemm.GemmConfig(block_m=64, block_n=64, block_k=line, is_persistent=True)
    w = torch.empty(256, 96, dtype=dtype)
    for call, storage in enumerate([torch.empty(2, 100, 512, dtype=dtype) for _ in range(2)]):
        x = storage[:, :70, 16:272]
        y = tw.matmul(x, w, config=config)
        encoded = maps[3 * call : 3 * call + 3]
        assert [(m.address, m.shape[:], m.strides[0], m.box[:]) for m in encoded] == [
            (x.data_ptr(), [256, 70, 2], 512 * size, [line, 64, 1]),
            (w.data_ptr(), [96, 256, 1], 96 * size, [line, line, 1]),
            (y.data_ptr(), [96, 70, 2], 96 * size, [line, 64, 1]),
        ]
        assert [m.strides[1] for m in encoded[::2]] == [100 * 512 * size, 70 * 96 * size]
        assert {(m.dtype, m.rank, m.swizzle) for m in encoded} == {(code, 3, 3)}
        parameters = re.findall(r"\.param \.\w+ .*_param_\d+(\[128\])?", fake.kernels[0].asm["ptx"])
        assert [word for word, is_map in zip(fake.record.words, parameters) if is_map] == [m.address for m in encoded]
    assert (fake.record.count, tw.report().compiles) == (2, 1)


@pytest.mark.parametrize(("version", "rows", "cleared"), [(13010, 128, True), (13010, 129, False), (13020, 128, False)])
def test_the_bit_that_faults_on_blackwell_is_cleared_for_a_small_tensor(fake, version, rows, cleared):
    """A row is 1 KiB after the one before, so 129 of them span 128 KiB and more."""
    ctypes.c_int.in_dll(fake, "driver_version").value = version
    x, w = torch.empty(rows, 512, dtype=torch.float16)[:, :64], torch.empty(64, 64, dtype=torch.float16)
    with fake.as_target(SM90):
        tw.matmul(x, w, config=tw.gemm.GemmConfig(block_m=64, block_n=64, block_k=64, is_persistent=True))
    assert fake.record.map_flags == 2**64 - 1 - cleared * 2**21


@triton.jit
def fp8_times_fp4(w, x, scales, out):
    rows = tl.arange(0, 128)[:, None]
    scales += rows * 4 + tl.arange(0, 4)
    total = tl.zeros((128, 128), tl.float32)
    for k in range(w.shape[1] // 64):
        x_scale, w_scale = tl.load(scales + k), tl.load(scales + k + 512)
        total = tl.dot_scaled(x.load([0, k * 128]), x_scale, "e4m3", w.load([0, k * 64]).T, w_scale, "e2m1", total)
    tl.store(out + rows * 128 + tl.arange(0, 128), total)


def test_a_padded_fp4_descriptor_counts_values_and_not_bytes(fake):
    @tw.kernel_op(mutates="out")
    def product(w: Tensor, x: Tensor, scales: Tensor, out: Tensor) -> None:
        w, x = TensorDescriptor.from_tensor(w, [128, 64]), TensorDescriptor.from_tensor(x, [128, 128])
        fp8_times_fp4[(1,)](w, x, scales, out)

    w, x = torch.empty(128, 192, dtype=torch.uint8), torch.empty(128, 384, dtype=torch.float8_e4m3fn)
    with fake.as_target(tw.target("sm100")):
        for _ in range(2):
            product(w, x, torch.empty(128, 4, dtype=torch.uint8), torch.empty(128, 128))
    assert [layout["fp4_padded"] for layout in fake.kernels[0].metadata.tensordesc_meta] == [True, False]
    assert [m.shape[0] for m in (TensorMap * 8).in_dll(fake, "maps")[:4]] == [384] * 4
    assert fake.record.words[1:3] == [128, 384]


@triton.jit
def three_wide_products(x, out):
    at = tl.arange(0, 128)[:, None] * 256 + tl.arange(0, 256)
    a, b = tl.load(x + tl.arange(0, 128)[:, None] * 16 + tl.arange(0, 16)), tl.arange(0, 16)[:, None] * 256
    first = tl.zeros((128, 256), tl.float32)
    second, third = first + 1, first + 2
    for k in range(4):
        w = tl.load(x + k + b + tl.arange(0, 256))
        first, second, third = tl.dot(a, w, first), tl.dot(a, -w, second), tl.dot(a, w + w, third)
    tl.store(out + at, first * second * third)


def test_a_kernel_with_too_much_tensor_memory_is_not_loaded(fake):
    x, out = Spec(0, torch.float16, (2**16,), (1,)), Spec(1, torch.float32, (2**16,), (1,))
    with fake.as_target(tw.target("sm100")) as device, pytest.raises(CompileFailure) as failure:
        device.launcher(Launch(three_wide_products, (1,), (x, out), {}, 8))
    assert "columns of tensor memory, and sm100 has 512" in str(failure.value.__cause__) and not fake.kernels


def test_a_users_launch_passes_what_triton_would(fake):
    x = torch.empty(32)
    result = arguments.affine(x, None, 0.5, negate=True)  # None and a stride of 1 are not parameters
    count = ctypes.c_int.in_dll(fake, "word_count").value
    assert fake.record.words[:count] == [x.data_ptr(), result.data_ptr(), 32, 0x3F000000, 1, 0, 0]

    descriptors.negate_host_1d(x)
    encoded = (TensorMap * 8).in_dll(fake, "maps")[0]
    assert (encoded.address, encoded.rank, encoded.shape[0], encoded.box[0]) == (x.data_ptr(), 1, 32, 128)

    descriptors.negate_device_1d(x)
    assert fake.record.count == 2 and "needs scratch memory" in str(tw.report())


def test_threads_launch_while_plans_are_dropped_and_the_switch_turns(fake):
    """Hits, misses, declines and errors all at once. scripts/sanitize_native.py looks for races in this."""
    x, z = torch.empty(4096), torch.ones(2, dtype=torch.complex64)
    x * 2
    ctypes.c_int.in_dll(fake, "word_count").value = 0
    tw.report(reset=True)
    ran = 0

    def work(first):
        for step in range(200):
            assert (x[: 64 + (first + step) % 50] * 2).shape == (64 + (first + step) % 50,)
            assert (z * z).tolist() == [1, 1]
            with pytest.raises(RuntimeError, match="must match"):
                x * x[:3]

    with ThreadPoolExecutor(4) as threads:
        results = [threads.submit(work, first) for first in range(4)]
        while wait(results, timeout=0.002).not_done:
            native.load().clear_plans()
            with tw.enabled("all", include=["mul", "neg"], device="cpu"):
                ran += tw.report(reset=True).ran.get("mul.Tensor", 0)
    assert [result.result() for result in results] == [None] * 4
    assert ran + tw.report().ran.get("mul.Tensor", 0) == 4 * 200
