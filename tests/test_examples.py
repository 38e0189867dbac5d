"""Each script in examples/ runs, here on a tiny model."""

import runpy
import sys
from pathlib import Path

import pytest
import torch
from support import DEVICE
from support.families import layers_that_ran, stock_model
from support.moe_models import save_packed_gpt_oss

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:Tilewright found no accelerator")
EXAMPLES = Path(__file__).parent.parent / "examples"


@pytest.fixture
def run(monkeypatch):
    def run(name, *args):
        monkeypatch.setattr(sys, "argv", [name, *map(str, args)])
        return runpy.run_path(str(EXAMPLES / name), run_name="__main__")

    return run


def test_generate(run, tmp_path, capsys):
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(64)}, unk_token="w1"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    model = stock_model().bfloat16()
    model.save_pretrained(tmp_path)
    expected = model(torch.tensor([[5, 9]], device=DEVICE)).logits[0, -1].argmax()

    run("generate.py", "w5 w9", "--model", tmp_path, "--tokens", 1)
    assert capsys.readouterr().out.splitlines()[-1] == f"w{expected}"
    assert "attention" in layers_that_ran()


def test_finetune_moe(run, tmp_path):
    pytest.importorskip("accelerate")
    before = stock_model("qwen3_moe").cpu()
    before.save_pretrained(tmp_path / "in")
    sizes = ("--steps", 1, "--batch", 1, "--length", 4)
    run("finetune_moe.py", "--model", tmp_path / "in", "--output", tmp_path / "out", *sizes)
    assert {"experts", "cross_entropy"} <= layers_that_ran()
    after = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").state_dict()
    assert not any(torch.equal(after[name], weight) for name, weight in before.state_dict().items())


@pytest.mark.parametrize(
    ("name", "sizes", "operator"),
    [
        ("sft_lora.py", ["--batch", 2], "lora_gradients"),
        ("dpo.py", ["--batch", 1], "attention_backward"),
        ("grpo.py", ["--rollouts", 2, "--tokens", 2], "attention_backward"),
    ],
)
def test_trl(name, sizes, operator, run, tmp_path):
    pytest.importorskip("trl", "1.16")
    from support.words import number_tokenizer

    for each in (stock_model(), number_tokenizer()):
        each.save_pretrained(tmp_path / "in")
    run(name, "--model", tmp_path / "in", "--output", tmp_path / "out", "--steps", 1, *sizes)
    assert {"summarize_logits", "rms_norm", operator} <= layers_that_ran() and any(
        (tmp_path / "out").glob("*.safetensors")
    )


def test_adapt_packed_experts(run, tmp_path):
    pytest.importorskip("peft")
    paths = ("--model", save_packed_gpt_oss(tmp_path), "--output", tmp_path / "out")
    names = run("adapt_packed_experts.py", *paths, "--steps", 2, "--length", 6, "--learning-rate", 0.01)
    assert {"experts", "attention", "cross_entropy"} <= layers_that_ran()
    assert names["losses"][1] < names["losses"][0] and (tmp_path / "out" / "adapter_model.safetensors").exists()
    assert any(weight.dtype is torch.uint8 for weight in names["model"].parameters())
