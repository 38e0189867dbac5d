import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, current_device, ours, randn
from support.commands import fails

from tilewright.aot import dry_run
from tilewright.core import Decline, Number, Policy, Spec
from tilewright.kernels.gemm import Problem, tiling
from tilewright.runtime import override
from tilewright.runtime.ambient import pinned
from tilewright.runtime.formats import workload
from tilewright.runtime.recording import Recorder
from tilewright.targets import SM90

SAMPLE = Path(__file__).parent / "samples/workload-v1.json"


@pytest.fixture
def recorded(tmp_path, monkeypatch):
    """A function that ends the recording and reads its file."""
    recorder = Recorder(tmp_path / "calls.json")
    monkeypatch.setattr(override, "RECORDERS", [recorder])

    def calls():
        recorder.close()
        return workload.parse(recorder.path.read_text())

    return calls


def test_the_sample_of_version_1_opens_and_plans():
    *calls, own = workload.parse(SAMPLE.read_text())
    assert [call.op for call in calls] == ["mm", "add.Tensor", "_to_copy", "linalg_vector_norm"]
    assert calls[0].policy == Policy("all", pins=(("split_k", 1),))
    assert calls[1].args[:2] == (Spec(0, torch.float32, (8,), (1,), aligned=False), Number(0, torch.float64))
    assert all(dry_run.plan(call, SM90).plan.launches for call in calls)
    assert own.problems == (Problem(5, 64, 32, torch.float16, torch.float16, gated=True),)


def test_recorded_calls_are_those_that_a_dry_run_gives(recorded):
    def model(x, w):
        y = F.linear(x, w, w[:, 0].contiguous()).softmax(-1) * 2.5
        y = torch.cat([y, y + 1], 1)[:, 1:].to(torch.float16, memory_format=torch.contiguous_format)
        return F.gelu(y, approximate="tanh").sum(0), torch.linalg.vector_norm(x, torch.inf), y.topk(2)

    x, w = randn(3, 16), randn(8, 16)
    on_meta = x.to("meta"), w.to("meta")
    with ours():
        model(x, w), model(x, w)
    calls = recorded()
    assert [call[:3] for call in calls] == [
        call[:3] for call in dry_run.calls_of(lambda: model(*on_meta), current_device().target, Policy("all"))
    ]
    assert all(tuple(dry_run.plan(call, current_device().target).problems) == call.problems for call in calls)


def test_a_declined_product_is_recorded_with_its_policy_and_exact_sizes(recorded, monkeypatch):
    def decline(*args):
        raise Decline("PyTorch is quicker")

    monkeypatch.setattr(tiling, "_choose", decline)
    x, w, pins = randn(3, 20), randn(20, 5), (("block_m", 16), ("compiler_options", (("maxnreg", 64),)))
    with ours(mode="fast", include="mm"), pinned(pins):
        x @ w
    (call,) = recorded()
    assert call.policy == Policy("fast", pins=pins) and call.problems[0][:3] == (3, 5, 20)


def test_recording_stops_at_the_size_that_can_be_read(tmp_path, monkeypatch):
    monkeypatch.setattr(workload, "MOST_BYTES", 2000)
    recorder = Recorder(tmp_path / "calls.json")
    for size in range(100):
        recorder.add(workload.Call("ones", ((size,),), Policy()))
    assert 0 < recorder.close() < 100 and recorder.full and recorder.path.stat().st_size <= 2000


_KILLED = "while not os.path.exists(record): time.sleep(0.05)\nos.kill(os.getpid(), 9)"


@pytest.mark.parametrize(("ending", "code"), [("raise KeyError", 1), (_KILLED, -signal.SIGKILL)], ids=["error", "kill"])
def test_run_writes_the_workload_however_the_script_ends(tmp_path, ending, code):
    (tmp_path / "train.py").write_text(
        "import os, time, torch\nrecord = os.path.abspath('calls.json')\nos.chdir('cache')\n"
        f"torch.ones(4, device='{DEVICE}')\n{ending}"
    )
    command = [sys.executable, "-m", "tilewright", "run", "--device", DEVICE, "--record", "calls.json", "train.py"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == code, result.stderr
    assert [call.op for call in workload.parse((tmp_path / "calls.json").read_text())] == ["ones"]


@pytest.mark.parametrize(
    ("name", "message"), [("missing/calls.json", "no folder"), (".", "not a file"), ("train.py", "would overwrite")]
)
def test_run_refuses_a_bad_path_before_the_script_starts(tmp_path, name, message):
    (script := tmp_path / "train.py").write_text("print('started')")
    output = fails("run", "--device", DEVICE, "--record", tmp_path / name, script)
    assert message in output and "started" not in output and script.read_text() == "print('started')"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"version": 1', '"version": 2', "has version 2, and this Tilewright reads up to version 1"),
        ("tilewright workload", "other", 'lacks "format"'),
        ('"add.Tensor",', '"add.Tensor"', "line 3: not valid JSON"),
        ('"m": 5', '"m": -5', "line 6: m must be from 1"),
        ('"split_k": 1', '"split_k": "1"', "line 2: split_k='1' is not"),
        ('"strides": [1], "aligned"', '"strides": [], "aligned"', "line 3: a tensor's shape and strides differ"),
        ('"aligned"', '"alined"', "line 3: a tensor has no field 'alined'"),
        ('"products"', '"product"', "line 2: a call has no field 'product'"),
        ('"m": 5', '"m": 5, "M": 6', "has 'm' twice"),
        ('"shape": [8]', f'"shape": {[1] * 65}', "line 3: shape has 65 items, and the limit is 64"),
        ('"op": "mm",', "", "call 1: op is missing"),
    ],
)
def test_a_bad_workload_is_refused_by_line_and_cause(tmp_path, old, new, message):
    (path := tmp_path / "calls.json").write_text(SAMPLE.read_text().replace(old, new))
    assert message in fails("tune", path, "--device", DEVICE)
