"""Version 1 of each stored format, as release 0.1.0 wrote it, is still read."""

import json
import shutil

import pytest
import torch
import triton
from support import DryDevice, standing_in

import tilewright as tw
from released import FROZEN, calls
from tilewright import operators
from tilewright.aot import dry_run
from tilewright.aot.build import build_kernels
from tilewright.aot.crosscompile import trace
from tilewright.bench import output, runner
from tilewright.compiler.build import binary_key
from tilewright.compiler.variant import Variant
from tilewright.runtime.formats import workload
from tilewright.runtime.formats.bundle import Bundle
from tilewright.runtime.formats.store import Store
from tilewright.targets import SM90
from tilewright.tuning import shape_list

RECORDING = (FROZEN / "own-operators-v1.json").read_text()
OWN_OPERATORS = sorted({call["op"] for call in json.loads(RECORDING)["calls"] if "::" in call["op"]})


@pytest.mark.parametrize("name", OWN_OPERATORS)
def test_each_recorded_call_of_our_own_operators_is_planned(name):
    operators.define_operators()
    recorded = [call for call in workload.parse(RECORDING) if call.op == name]
    assert recorded
    for call in recorded:
        outcome = dry_run.plan(call, SM90)
        assert outcome.plan and outcome.plan.launches, outcome.declined


def test_a_workload_of_aten_calls_is_planned():
    *aten, unknown = workload.parse((FROZEN / "workload-v1.json").read_text())
    assert [bool(dry_run.plan(call, SM90).plan) for call in aten] == [True] * 4
    assert unknown.problems[0].gated and unknown.problems[0].n == 64


def test_a_tuning_entry(tmp_path):
    shutil.copy(FROZEN / "entry-v1.json", tmp_path)
    (entry,), skipped = Store(tmp_path).read()
    assert not skipped and (entry.scope.card, entry.winner.problem.m) == ("NVIDIA H200", 100)
    assert entry.winner.config == tw.gemm.GemmConfig(block_m=32, block_n=64, block_k=32, group_m=3, split_k=2)


def test_a_shape_list():
    rows = shape_list.parse((FROZEN / "shapes-v1.csv").read_text(), "bf16").calls.values()
    problems = [dry_run.plan(call, SM90).problems[0] for call in rows]
    assert [(x.batch, x.m, x.dtype) for x in problems] == [
        (1, 1, torch.bfloat16),
        (8, 512, torch.float16),
        (1, 256, torch.float32),
        (1, 128, torch.float8_e4m3fn),
    ]


def test_a_target_profile():
    target = tw.target(FROZEN / "profile-v1.toml")
    assert (target.name, target.max_grid, target.shared_bytes) == ("acme-1", (12, 1, 1), 49152)


def launched_variants():
    with standing_in(DryDevice(SM90), ("cpu", -1)) as device, tw.enabled(device="cpu", include="neg"):
        calls.bundled()
    return list(map(Variant, device.launches))


def test_a_bundle_of_the_same_function_still_holds_every_kernel_that_it_launches():
    build = build_kernels(trace(calls.bundled, (), SM90, "fast"), SM90, None, {}, jobs=1)
    assert [binary_key(variant, SM90) for variant in launched_variants()] == list(build.kernels)


def test_a_bundle_opens_and_its_outdated_kernels_are_compiled_with_one_warning():
    if triton.__version__ != "3.6.0":
        with pytest.raises(ValueError, match=r"compiled for triton 3\.6\.0"):
            Bundle(FROZEN / "bundle-v1", SM90)
        return
    bundle = Bundle(FROZEN / "bundle-v1", SM90)
    binaries = [path.read_bytes() for path in (FROZEN / "bundle-v1").glob("*.cubin")]
    with pytest.warns(RuntimeWarning, match="any other that the bundle .* lacks") as caught:
        kernels = [bundle.kernel(variant).kernel for variant in launched_variants()]
    assert len(caught) == 1 and len(kernels) == 2 and not set(kernels) & set(binaries)


def test_benchmark_json_keeps_its_keys(tmp_path):
    """Tilewright only writes it, for others' scripts to read."""
    old = json.loads((FROZEN / "benchmarks-v1.json").read_text())
    row = runner.Row("group", "name", 4.0, 2.0, True, 0.5, 64, 32, {"compile": 3.0}, {"error": (0.5, 0.25)})
    output.write_json(tmp_path / "new.json", {key: old[key] for key in ("card", "mode", "versions", "ceilings")}, [row])
    new = json.loads((tmp_path / "new.json").read_text())
    assert old.pop("rows")[0].items() <= new["rows"][0].items() and old.items() <= new.items()
