"""Bundles, built by the command in another process and launched against the fake driver."""

import ctypes
import json
import os
import runpy
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from support import standing_in
from support.commands import fails, succeeds

import tilewright as tw
from tilewright import files
from tilewright.aot import dry_run
from tilewright.aot.build import build_kernels
from tilewright.aot.crosscompile import trace
from tilewright.compiler import driver
from tilewright.compiler.build import ExceedsSharedMemory
from tilewright.compiler.fingerprint import fingerprint
from tilewright.compiler.variant import Variant
from tilewright.runtime import cuda, switch
from tilewright.runtime.device import DEVICES, Device
from tilewright.runtime.formats.bundle import Bundle, write
from tilewright.targets import GFX942, SM90

pytestmark = pytest.mark.quick

SCRIPT = """
import torch
import tilewright as tw

def scale():
    return torch.empty(100_000) * 0.5

def step():
    x = torch.empty(128, 256, dtype=torch.bfloat16)
    tile = tw.gemm.GemmConfig(block_m=64, block_n=64, block_k=64, is_persistent=True)
    return scale(), tw.matmul(x, x.t(), activation="silu", config=tile)
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("bundles")
    (home / "model.py").write_text(SCRIPT)
    command = ["compile", "model.py:step", "--target", "h100", "--bundle", "built"]
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    environment = {**os.environ, "PYTHONPATH": search_path}
    subprocess.run([sys.executable, "-m", "tilewright", *command], cwd=home, env=environment, check=True)
    source = Path(__file__).parents[1] / "runtime/fake_cuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", home / "fake_cuda.so"], check=True)
    return home


@pytest.fixture
def folder(home, tmp_path):
    return shutil.copytree(home / "built", tmp_path / "copied")


@contextmanager
def starting_from(folder, home):
    """Yields the fake driver's count of launches."""
    fake = ctypes.CDLL(str(home / "fake_cuda.so"))
    launches = ctypes.c_uint64.in_dll(fake, "last")
    launches.value = 0
    device = Device(SM90, 0, cuda.CudaDriver(fake, fake), bundle=Bundle(folder, SM90))
    with standing_in(device, ("cpu", -1)), tw.enabled(device="cpu", include="mul"):
        yield launches, device


def edit_manifest(folder, **changes):
    manifest = folder / "bundle.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))


def test_a_copied_bundle_launches_with_no_compile(home, folder, monkeypatch):
    monkeypatch.delattr(triton, "compile")
    with starting_from(folder, home) as (launches, device):
        runpy.run_path(str(home / "model.py"))["step"]()
    assert (launches.value, device.compiles, tw.report().declined) == (2, 0, {})
    assert {path.suffix for path in folder.iterdir()} == {".json", ".cubin"}


def test_a_kernel_that_it_lacks_is_compiled_with_a_warning(home, folder):
    edit_manifest(folder, kernels={})
    with (
        starting_from(folder, home) as (launches, device),
        pytest.warns(RuntimeWarning, match="compiles a pointwise kernel"),
    ):
        torch.empty(100_000) * 0.5
    assert (launches.value, device.compiles) == (1, 1)


def test_an_amd_bundle_and_its_oversized_kernels(tmp_path, monkeypatch):
    calls = trace(torch.neg, (torch.empty(4096, dtype=torch.bfloat16),), GFX942, "all")
    build = build_kernels(calls, GFX942, None, {})
    variant = Variant(dry_run.plan(calls[0], GFX942).plan.launches[0])
    monkeypatch.delattr(triton, "compile")
    write(tmp_path, GFX942, build.kernels, build.oversized)
    assert [Bundle(tmp_path, GFX942).kernel(variant).kernel] == [kernel.binary for kernel in build.kernels.values()]
    write(tmp_path, GFX942, {}, list(build.kernels))
    with pytest.raises(ExceedsSharedMemory):
        Bundle(tmp_path, GFX942).kernel(variant)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"target": "sm80"}, "compiled for target sm80, and this is target sm90"),
        ({"triton": "3.1.0"}, f"compiled for triton 3.1.0, and this is triton {triton.__version__}"),
        ({"version": 2}, "it has version 2"),
        ({"shared_bytes": 2**20}, "bytes of shared memory"),
        ({"kernels": {"key": {"metadata": "../model.py"}}}, "not the name of a kernel's file"),
    ],
)
def test_a_bundle_for_something_else_is_refused_by_name(folder, changes, message):
    edit_manifest(folder, **changes)
    with pytest.raises(ValueError, match=message):
        Bundle(folder, SM90)


def test_a_damaged_copy_is_refused(folder):
    next(folder.glob("*.cubin")).write_bytes(b"\x7fELF")
    with pytest.raises(ValueError, match="missing or damaged"):
        Bundle(folder, SM90)


def test_the_switch_refuses_the_environments_bundle(folder, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_BUNDLE", str(folder))
    monkeypatch.setattr(switch, "_device_type", lambda device: "cuda")
    monkeypatch.setattr(driver, "detect", lambda device: GFX942)
    accelerator = SimpleNamespace(current_device_index=lambda: 7, device_index=nullcontext)
    monkeypatch.setattr(torch, "accelerator", accelerator)
    with pytest.raises(ValueError, match="compiled for target sm90, and this is target gfx942"):
        tw.enable()
    assert ("cuda", 7) not in DEVICES


def test_a_failed_write_leaves_what_was_there(folder, tmp_path, monkeypatch):
    def full_disk(path, content):
        raise OSError("no space left")

    before = sorted(tmp_path.rglob("*"))
    monkeypatch.setattr(files, "write_atomically", full_disk)
    for destination in (folder, tmp_path / "new"):
        with pytest.raises(OSError, match="no space"):
            write(destination, SM90, {})
    assert sorted(tmp_path.rglob("*")) == before


def test_only_a_bundle_is_written_over(home, folder):
    command = ["compile", f"{home / 'model.py'}:scale", "--target", "sm90", "--bundle"]
    assert "holds something else" in fails(*command, home)
    succeeds(*command, folder)
    assert len(list(folder.glob("*.cubin"))) == 1


def test_a_key_covers_what_a_function_calls():
    def caller_of(factor):
        @triton.jit
        def callee(x):
            return x * factor

        @triton.jit
        def caller(x):
            return callee(x)

        return caller

    first, same, other = (fingerprint((caller_of(tl.constexpr(factor)),)) for factor in (2, 2, 3))
    assert first == same != other
