"""`tilewright.compile` and its command. The tests share a few small kernels, to spare compiles."""

import os
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, DryDevice, ours, standing_in
from support.commands import fails, succeeds

import tilewright as tw
from tilewright import targets
from tilewright.aot import dry_run
from tilewright.aot.crosscompile import trace
from tilewright.compiler import amd, parallel
from tilewright.compiler.build import ExceedsSharedMemory, binary_key
from tilewright.compiler.variant import Variant
from tilewright.runtime.formats import workload
from tilewright.targets import GFX942, SM90

TILE = {"block_m": 64, "block_n": 64, "block_k": 32, "num_stages": 2, "is_persistent": False, "split_k": 1}


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def product(x):
    return tw.matmul(x, x, **TILE)


@pytest.fixture
def script(tmp_path):
    path = tmp_path / "model.py"
    path.write_text("import torch\n\ndef step():\n    torch.empty(4096, dtype=torch.bfloat16).neg()\n")
    return path


@pytest.mark.quick
@pytest.mark.parametrize(
    ("target", "last_stages", "instruction"),
    [("h100", ["ptx", "cubin"], "wgmma.mma_async"), ("gfx942", ["amdgcn", "hsaco"], "v_mfma")],
)
def test_a_kernel_of_our_own_operator(target, last_stages, instruction):
    (kernel,) = tw.compile(product, meta(128, 128), target=target)
    assert list(kernel.stages) == ["ttir", "ttgir", "llir", *last_stages]
    assert kernel.name in kernel.stages["ttir"] and kernel.matrix_instruction.startswith(instruction)
    assert kernel.binary == kernel.stages[last_stages[-1]] and kernel.binary.startswith(b"\x7fELF")
    assert kernel.shared_bytes > 0 and 16 <= kernel.registers <= 256 and kernel.spills == 0
    assert 0 < kernel.occupancy <= 1
    assert not tw.report().ran


def _one_row(packed, **pins):
    def multiply(x, ends, *w):
        return tw.matmul(x, tw.moe.MXFP4(*w) if packed else w[0].mT, groups=ends, **pins)

    w = [meta(2, 64, 32, *rest, dtype=torch.uint8) for rest in ([16], [])] if packed else [meta(2, 64, 1024)]
    return tw.compile(multiply, meta(1, 1024), meta(2, dtype=torch.int32), *w, target="sm90")[-1]


@pytest.mark.parametrize("packed", [False, True])
def test_a_single_row_takes_a_cache_modifier(packed):
    assert "ld.global.cg" in _one_row(packed, block_m=1, w_cache_modifier=".cg").stages["ptx"]


def test_a_register_budget_shrinks_to_what_a_core_has_for_the_warps():
    kernel = _one_row(True, block_m=16, block_n=64, num_warps=32, split_k=1)
    assert ".maxnreg 64" in kernel.stages["ptx"] and kernel.registers <= 64


def test_a_reductions_register_budget_follows_the_warps_that_it_gets():
    (kernel,) = tw.compile(lambda x: x.argmax(1), meta(4096, 4096), target=SM90.changed(max_warps=1), mode="all")
    assert kernel.spills == 0


def test_a_modules_training_step_needs_the_kernels_that_a_real_one_launches():
    class Model(torch.nn.Linear):
        def forward(self, x):
            y = tw.matmul(super().forward(x[:, 1:]) * 2, self.weight, activation="silu")
            with tw.gemm.constraints(block_m=32):
                weights, _ = tw.moe.route((y @ self.weight).float(), 2)
            torch.autograd.grad(weights.sum(), self.weight)

    model, x = Model(64, 64, device=DEVICE).bfloat16(), torch.empty(32, 65, dtype=torch.bfloat16, device=DEVICE)
    plans = [dry_run.plan(call, SM90).plan for call in trace(model, (x,), SM90, "all")]
    with standing_in(DryDevice(SM90)) as device, ours():
        model(x)
    traced = {binary_key(Variant(launch), SM90) for plan in plans if plan for launch in plan.launches}
    assert len(traced) > 8 and traced == {binary_key(Variant(launch), SM90) for launch in device.launches}


def test_rms_norm_keeps_its_backward():
    x = meta(8, 64).requires_grad_()
    calls = trace(lambda x: F.rms_norm(x, [64]).sum().backward(), (x,), SM90, "all")
    assert {"_fused_rms_norm", "_fused_rms_norm_backward"} <= {call.op for call in calls}


def test_captured_tensors_are_not_written():
    captured = torch.ones(4096, dtype=torch.bfloat16)
    assert len(tw.compile(lambda: captured.neg_(), target="gfx942")) == 1
    assert captured.eq(1).all()


@pytest.mark.quick
@pytest.mark.parametrize(("storage_bytes", "loads_by_buffer"), [(2**31 - 2, True), (2**31, False)])
def test_buffer_ops_follow_the_whole_storage(storage_bytes, loads_by_buffer):
    (kernel,) = tw.compile(torch.neg, meta(storage_bytes // 2)[:4096], target="gfx942")
    assembly = kernel.stages["amdgcn"]
    assert ("buffer_load" in assembly, "global_load" in assembly) == (loads_by_buffer, not loads_by_buffer)
    assert "buffer_store" in assembly  # the result is small either way


def test_it_steps_down_a_ranking(monkeypatch):
    compile_variant, tried = parallel.compile_variant, []

    def crowded(variant, target):
        tried.append(binary_key(variant, target))
        if len(tried) < 3:
            raise ExceedsSharedMemory("too large")
        return compile_variant(variant, target)

    monkeypatch.setattr(parallel, "compile_variant", crowded)
    x = meta(32, 64)
    (kernel,) = tw.compile(torch.mm, x, x.t(), target="gfx942", mode="all")
    (call,) = trace(torch.mm, (x, x.t()), GFX942, "all")
    assert tried == [
        binary_key(Variant(dry_run.plan(call, GFX942, None, n).plan.launches[0]), GFX942) for n in range(3)
    ]
    assert "gemm" in kernel.name


def test_a_kernel_that_does_not_fit_is_an_error(script, tmp_path, monkeypatch):
    cramped = replace(SM90, shared_bytes=64)
    with pytest.raises(RuntimeError, match=r"clone: \w+ needs \d+ bytes of shared memory, and sm90 has 64"):
        tw.compile(lambda x: x.mT.contiguous(), meta(2, 512, 512), target=cramped)
    monkeypatch.setattr(targets, "named", lambda name: cramped)
    script.write_text("import torch\ndef step():\n    torch.empty(2, 512, 512, dtype=torch.bfloat16).mT.contiguous()\n")
    output = fails("compile", f"{script}:step", "--target", "sm90", "--bundle", tmp_path / "bundle")
    assert "sm90 has 64" in output and not (tmp_path / "bundle").exists()


@pytest.mark.quick
def test_other_processes_compile_and_the_stages_are_written(script, tmp_path, monkeypatch):
    describe = parallel.describe
    monkeypatch.setattr(parallel, "describe", lambda *args: replace(describe(*args), name=f"by{os.getpid()}"))
    script.write_text(script.read_text() + "    torch.empty(2**30, dtype=torch.bfloat16)[:4096].neg()\n")
    output = succeeds("compile", f"{script}:step", "--target", "mi300x", "--jobs", 2, "--stages", tmp_path / "stages")
    assert "kernels for gfx942" in output and f"by{os.getpid()}-" not in output
    assert {path.suffix for path in (tmp_path / "stages").iterdir()} == {
        ".ttir",
        ".ttgir",
        ".llir",
        ".amdgcn",
        ".hsaco",
    }


def test_a_workload(tmp_path):
    calls = trace(product, (meta(128, 128),), GFX942, "fast")
    calls.append(calls[0]._replace(op="unheard_of"))
    path = tmp_path / "calls.json"
    path.write_text(workload.document(map(workload.encode, calls)))
    output = succeeds("compile", path, "--target", "gfx942")
    assert "v_mfma" in output and "No kernel for unheard_of" in output and "1 kernel for gfx942" in output
    path.write_text(workload.document([workload.encode(calls[0]._replace(op="mm", args=()))]))
    assert "mm cannot be planned" in fails("compile", path, "--target", "gfx942")


def test_bad_input_names_its_cause(script, tmp_path):
    assert "has no function 'other'" in fails("compile", f"{script}:other", "--target", "sm90")
    assert "name a function" in fails("compile", script, "--target", "sm90")
    assert "No such file" in fails("compile", tmp_path / "absent.json", "--target", "sm90")
    assert "does not go with --bundle" in fails(
        "compile", "demo", "--target", "gfx942", "--option", "kpack=2", "--bundle", tmp_path / "bundle"
    )
    with pytest.raises(RuntimeError, match="run --record"):
        tw.compile(lambda x: x.sum().item(), meta(8), target="sm90")
    with pytest.raises(ValueError, match="cannot compile for interpreter"):
        tw.compile(torch.neg, meta(8), target=targets.INTERPRETER)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        ("gfx950", {"kpack": 2}, "kpack=2 does not apply to gfx950"),
        ("gfx1100", {"matrix_instr_nonkdim": 16}, "gfx1100 has no option 'matrix_instr_nonkdim'"),
        ("gfx1201", {"warp_size": 64}, r"takes \[32\]"),
        ("gfx942", {"num_ctas": 2}, "num_ctas=2"),
        ("gfx942", {"waves_per_eu": True}, "waves_per_eu=True"),
        ("gfx90a", {"default_dot_input_precision": "tf32"}, "'tf32' does not apply"),
        ("gfx942", {"instrumentation_mode": "consan"}, "'consan' does not apply"),
        ("sm90", {"kpack": 1}, "for AMD targets"),
    ],
)
def test_an_option_is_checked_for_the_architecture(target, options, message):
    with pytest.raises(ValueError, match=message):
        tw.compile(torch.neg, meta(8), target=target, options=options)


@pytest.mark.quick
def test_options_reach_the_compiler():
    assert amd.allowed_values(GFX942).keys() == amd.AmdOptions.__annotations__.keys()
    (kernel,) = tw.compile(torch.neg, meta(4096), target="gfx942", options={"waves_per_eu": 3, "warp_size": 64})
    assert '"amdgpu-waves-per-eu"="3' in kernel.stages["llir"]


@pytest.mark.quick
def test_info_shows_the_features_that_apply():
    def facts(target):
        return " ".join(succeeds("info", "--target", target).split())

    assert "ping-pong schedule yes" in facts("mi300x") and "ping-pong schedule no" in facts("gfx90a")
    assert "TMA yes" in facts("h100")


@pytest.mark.parametrize(
    ("function", "dtype", "length", "mode", "served"),
    [
        (torch.neg, torch.int64, 100, "fast", False),
        (torch.all, torch.bool, 100, "fast", False),
        (torch.neg, torch.int64, 100, "all", True),
        (torch.neg, torch.int64, 2**21, "fast", True),
        (torch.Tensor.float, torch.int64, 100, "fast", True),
        (torch.sort, torch.int64, 100, "fast", True),
    ],
)
def test_fast_mode_spends_no_binary_on_a_few_integers(function, dtype, length, mode, served):
    (call,) = trace(function, (torch.empty(length, dtype=dtype, device="meta"),), SM90, mode)
    assert bool(dry_run.plan(call, SM90).plan) == served
