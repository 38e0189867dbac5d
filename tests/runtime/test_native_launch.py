"""The native CUDA launch, with real sm90 binaries and CPU tensors, against a recording fake of the driver."""

import ctypes
import re
import struct
import subprocess
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest
import torch
from gallery import arguments, descriptors
from support import standing_in

import tilewright as tw
from tilewright.runtime import native
from tilewright.runtime.cuda import CudaDriver
from tilewright.runtime.device import Device
from tilewright.targets import SM90

pytestmark = pytest.mark.quick


class Record(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("count", "function")),
        ("grid", ctypes.c_uint64 * 3),
        *((name, ctypes.c_uint64) for name in ("threads", "shared_bytes", "stream", "context", "attribute")),
        ("words", ctypes.c_uint64 * 64),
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
        def launcher(self, kernel, *args):
            fake.kernels.append(kernel)
            declared = re.findall(r"\.param \.\w+ .*_param_\d+", kernel.asm["ptx"])
            ctypes.c_int.in_dll(fake, "word_count").value = len(declared)
            return super().launcher(kernel, *args)

    with (
        standing_in(Device(SM90, 1, Recording(fake, fake)), ("cpu", -1)),
        tw.enabled(device="cpu", include=["mul", "sum"]),
    ):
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
    x = torch.empty(8)

    def launch(context_before):
        fake.cuCtxSetCurrent(ctypes.c_void_p(context_before))
        x * x
        after = ctypes.c_void_p()
        fake.cuCtxGetCurrent(ctypes.byref(after))
        return fake.record.context, after.value

    with ThreadPoolExecutor(1) as thread:
        assert list(thread.map(launch, [None, 0xC0])) == [(0xC1, 0xC1), (0xC1, 0xC0)]


def test_a_failed_launch_raises(fake):
    ctypes.c_int.in_dll(fake, "launch_error").value = 700
    with pytest.raises(RuntimeError, match="CUDA error: the fake driver refused"):
        torch.empty(8) * 2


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
