"""`verify` compares each patched module with its own stock forward, and `run --patch` patches what a script loads."""

import subprocess
import sys

import pytest
import torch
from support import DEVICE
from support.families import assert_close, generated_logits, stock_model, twins
from support.moe_models import tokens

import tilewright as tw
from tilewright.models.patch import mlps

pytest.importorskip("transformers")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_each_patched_module_agrees_and_no_state_changes_twice(dtype):
    model = twins("qwen3_moe", attention_dropout=0.5, attn_implementation="eager")[0].to(dtype)
    torch.manual_seed(0)
    expected = model(tokens(), labels=tokens()).loss, generated_logits(model, input_ids=tokens())
    torch.manual_seed(0)
    with tw.verify(include=[], device=DEVICE) as verification:
        actual = model.train()(tokens(), labels=tokens()).loss, generated_logits(model, input_ids=tokens())
    assert_close(actual, expected)
    parts = "ForCausalLM", "DecoderLayer", "Attention", "RMSNorm", "TopKRouter", "Experts"
    assert all(verification.agreed[f"patched Qwen3Moe{part}"] for part in parts) and not verification.unchecked


def test_attention_with_our_own_dropout_is_checked_only_as_an_operator():
    with tw.verify(include=[], device=DEVICE) as verification:
        twins(attention_dropout=0.5)[0](tokens())
    assert verification.agreed["tilewright::attention"] and verification.agreed["patched LlamaMLP"]
    assert not verification.agreed["patched LlamaAttention"] and "dropout" in str(verification.unchecked)


def test_the_stock_forward_runs_under_the_callers_autocast():
    model = twins()[0]
    with torch.autocast(DEVICE, torch.bfloat16), tw.verify(include=[], device=DEVICE) as verification:
        model(tokens())
        model.model.layers[0].mlp(torch.ones(1, model.config.hidden_size, dtype=torch.bfloat16, device=DEVICE))
    assert verification.agreed["patched LlamaMLP"] and not verification.unchecked


def test_a_right_kernel_in_the_wrong_place_is_found(monkeypatch):
    model = twins()[0]
    monkeypatch.setattr(mlps, "_name", lambda *args, **kwargs: mlps.note_fused() or "geglu")
    with pytest.raises(AssertionError, match="patched LlamaMLP disagrees"), tw.verify(include=[], device=DEVICE):
        model(tokens())


def test_a_hook_does_not_run_twice():
    model, seen = twins()[0], []
    model.model.layers[0].mlp.register_forward_hook(lambda *args: seen.append(1))
    with tw.verify(include=[], device=DEVICE) as verification:
        model(tokens())
    assert seen == [1] and verification.agreed["patched LlamaMLP"] and "hooks inside" in str(verification)


def test_run_patches_what_a_script_loads_or_builds(tmp_path, slow):
    stock_model().save_pretrained(tmp_path)
    (script := tmp_path / "script.py").write_text(f"""
import torch, transformers
loaded = transformers.AutoModelForCausalLM.from_pretrained({str(tmp_path)!r})
for model in (loaded, type(loaded)(loaded.config)):
    model.to({DEVICE!r})(torch.tensor([[1, 2]], device={DEVICE!r}))
""")
    command = [sys.executable, "-m", "tilewright", "run", "--patch", "--include=neg", f"--device={DEVICE}", script]
    report = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "LlamaAttention 2 0" in " ".join(report.split())
