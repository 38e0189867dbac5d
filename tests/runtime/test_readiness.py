"""`enable(wait=False)` leaves calls to PyTorch until the native module and our kernels are ready."""

import os
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from support import DEVICE
from support.compiling import eventually
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

import tilewright as tw
from tilewright.aot.resizing import Axis
from tilewright.core import Policy
from tilewright.models import rehearsal
from tilewright.runtime import native, readiness, workers
from tilewright.targets import SM90

# Stands for the compiler. It waits for the test's word, and then copies the module that the tests have built.
COMPILER = """#!/bin/sh
echo $$ > {folder}/pid.tmp && mv {folder}/pid.tmp {folder}/pid
until [ -e {folder}/go ]; do sleep 0.05; done
[ -e {folder}/fail ] && exit 1
for last; do :; done
cp {library} "$last"
"""

SCRIPT = """
import sys, time, warnings
from pathlib import Path
import torch, tilewright as tw

folder, ending, seen = Path(sys.argv[1]), sys.argv[2], []
warnings.showwarning = lambda message, *rest: seen.append(message)
tw.enable(device="cpu", wait=False)
assert torch.ones(3).neg().sum() == -3 and not tw.report().ran
while not (folder / "pid").exists():
    time.sleep(0.05)
if ending != "exit":
    (folder / ending).touch(), (folder / "go").touch()
    while not (seen or tw.report().ran):
        assert torch.ones(3).neg().sum() == -3
    print(seen, bool(tw.report().ran))
"""


@pytest.mark.parametrize(("ending", "said"), [("succeed", "[] True"), ("fail", "did not build"), ("exit", "")])
def test_the_native_module_is_built_in_the_background(tmp_path, ending, said):
    compiler = tmp_path / "compiler"
    compiler.write_text(COMPILER.format(folder=tmp_path, library=native.build()))
    compiler.chmod(0o755)
    environment = os.environ | {"CXX": str(compiler), "TILEWRIGHT_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", SCRIPT, tmp_path, ending]
    assert said in subprocess.check_output(command, env=environment, text=True, timeout=240)
    eventually(lambda: not psutil.pid_exists(int((tmp_path / "pid").read_text())), 30)


def test_a_background_build_reports_any_error_even_after_the_main_thread_ends(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "'g++")
    monkeypatch.setattr(native, "_background", None)
    monkeypatch.setattr(threading.main_thread(), "is_alive", lambda: False)
    with pytest.raises(ValueError, match="quotation"):
        native.build_in_background().result(10)


def test_it_is_refused_with_batch_invariance():
    with pytest.raises(ValueError, match="cannot go with batch_invariant"):
        tw.enable(device=DEVICE, batch_invariant=True, wait=False)


@pytest.fixture
def unready(monkeypatch):
    """A patched model whose kernels the workers are still compiling. Appending to the list finishes them."""
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", vocab_size=8, **sizes)).to(DEVICE)
    tw.patch(model)
    done = []
    monkeypatch.setattr(readiness, "_model_ticket", 1)
    monkeypatch.setattr(readiness, "_mid_step", False)
    monkeypatch.setattr(workers, "is_done", lambda ticket: ticket is None or bool(done))
    with tw.enabled(device=DEVICE, include=[], wait=False):
        yield model, torch.ones(1, 3, dtype=torch.int64, device=DEVICE), done


def test_patched_modules_run_their_stock_forward_meanwhile(unready):
    model, ids, done = unready
    seen = []
    model.lm_head.register_forward_hook(lambda *args: seen.append(torch.backends.cuda.cudnn_sdp_enabled()))
    with torch.no_grad():
        stock = model(ids).logits
        assert seen == [False] and torch.backends.cuda.cudnn_sdp_enabled()
        report = tw.report(reset=True)
        assert not report.ran and list(report.modules["model.norm"].reasons) == ["its kernel is still being compiled"]
        done.append(True)
        torch.testing.assert_close(model(ids).logits, stock)
    assert "tilewright::attention" in tw.report().ran and not tw.report().declined


def test_a_checkpointed_step_ends_on_the_kernels_that_it_began_on(unready):
    model, ids, done = unready
    model.train().gradient_checkpointing_enable({"use_reentrant": False})
    loss = model(ids, labels=ids).loss
    done.append(True)
    loss.backward()
    assert not tw.report().ran
    torch.optim.SGD(model.parameters()).step()
    loss = model(ids, labels=ids).loss
    done.clear()
    readiness._model_ticket = 2  # another model is patched
    loss.backward()
    assert "tilewright::attention" in tw.report().ran


def test_inference_with_gradients_on_changes_over_unless_it_is_checkpointed(unready):
    model, _, done = unready
    norm, x = model.eval().model.norm, torch.ones(1, 16, device=DEVICE)
    norm(x)
    done.append(True)
    norm(x)
    assert tw.report(reset=True).ran
    done.clear()
    readiness._changed_over.clear()
    readiness._model_ticket = 1
    y = checkpoint(norm, x, use_reentrant=False)
    done.append(True)
    y.sum().backward()
    assert not tw.report().ran


def test_a_dry_run_follows_the_fused_forward_meanwhile(unready):
    """Otherwise `warm` would build the stock forward's kernels, and mark the model as prepared."""
    model, _, _ = unready
    run = rehearsal.Run(Axis(2, []), Axis(5, []), padded=False, training=True)
    calls = rehearsal.trace(rehearsal.meta_twin(model), run, SM90, Policy())
    assert "tilewright::attention" in [call.op for call in calls]
    assert not tw.report().declined and not readiness._mid_step
