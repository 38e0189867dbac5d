"""The docs' examples run, and their links lead somewhere. A `python` block stands alone, and a `py` block cannot."""

import inspect
import re
import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
from support import DEVICE
from support.docs import PAGES, ROOT, fragment, fragments
from support.families import stock_model, twins
from support.moe_models import our_kernels_ran, save_packed_gpt_oss, tokens
from support.quantised import save_quantised, small_model

import tilewright as tw
from tilewright.aten import piecewise_activations
from tilewright.operators import glu
from tilewright.tuning import shape_list

EXAMPLES = {
    f"{Path(page).stem}-{number}": example
    for page in sorted(PAGES.keys() - {"README.md", "targets.md"})
    for number, example in enumerate(fragments(page, "python"))
}


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_the_manuals_examples_run(example, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(example)
    names = runpy.run_path(str(script))
    assert names["kernel"].binary if "tw.compile(" in example else tw.report().ran


def test_each_page_that_has_a_fragment_has_a_test_of_it_below():
    tested = {"quantised.md", "adding-an-operator.md", "continuous-batching.md", "experts.md", "models.md"}
    assert {page for page in PAGES if fragments(page, "py")} == tested | {"fine-tuning.md"}


@pytest.mark.filterwarnings("ignore:Tilewright found no accelerator")
def test_the_readmes_three_lines_run():
    model = stock_model()
    exec(fragment("README.md", "python"), {"model": model})
    model(tokens())
    assert "tilewright::attention" in tw.report().ran


@pytest.mark.filterwarnings("ignore:Tilewright found no accelerator")
def test_a_batch_is_generated():
    from transformers import ContinuousBatchingConfig

    model, small = stock_model(), ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=16)
    model.generate_batch = partial(model.generate_batch, continuous_batching_config=small)
    example = fragment("continuous-batching.md", "py").replace("=200", "=2")
    exec(example, names := {"tw": tw, "model": model, "prompts": [[5, 9]]})
    assert len(names["results"]["req_0"].generated_tokens) == 2 and "tilewright::paged_attention" in tw.report().ran


def test_the_targets_page_names_a_target():
    assert eval(fragment("targets.md", "python")).vendor == "amd"


def test_the_sample_operator_is_the_real_one():
    formula, declaration = fragments("adding-an-operator.md", "py")
    assert formula in inspect.getsource(piecewise_activations)
    assert all(line.partition("  #")[0] in inspect.getsource(glu) for line in declaration.splitlines())


def test_the_table_of_changes_is_the_one_that_is_printed():
    exec(fragment("models.md", "python").partition("patched =")[0], names := {})
    assert f"```\n{names['changes']}\n```" in PAGES["models.md"]


def test_gpt_oss_loads_trains_and_saves(tmp_path, monkeypatch):
    """A folder with the model's name stands in for the Hub."""
    monkeypatch.chdir(tmp_path)
    save_packed_gpt_oss(Path("openai/gpt-oss-20b"))
    exec(fragment("experts.md", "py"), names := {"tw": tw, "input_ids": tokens()})
    assert our_kernels_ran() and names["model"].lm_head.weight.grad.any()
    assert Path("tuned/model.safetensors").exists()


def test_quantised_checkpoints_generate_take_adapters_and_merge_them(tmp_path, monkeypatch):
    """Folders with the models' names stand in for the Hub."""
    names = {"tw": tw, "peft": pytest.importorskip("peft"), "input_ids": tokens()}
    monkeypatch.chdir(tmp_path)
    Path("Qwen").mkdir()
    packed, plain = save_quantised(tmp_path, "fp8, blocks", small_model("qwen3"))
    packed.rename("Qwen/Qwen3-8B-FP8"), plain.rename("Qwen/Qwen3-8B")
    for example in fragments("quantised.md", "py"):
        exec(example.replace("cuda", DEVICE).replace("=100", "=1"), names)
    assert our_kernels_ran() and type(names["merged"].model.layers[0].mlp.up_proj).__name__ == "Linear"


@pytest.mark.filterwarnings("ignore:Tilewright found no accelerator")
def test_a_qlora_script_is_patched(tmp_path):
    pytest.importorskip("bitsandbytes")
    small_model("qwen3").save_pretrained(tmp_path)
    names = {"tw": tw, "torch": torch}
    exec("from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training", names)
    exec("from transformers import AutoModelForCausalLM, BitsAndBytesConfig", names)
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes' kernels for the CPU use torch.compile
        exec(fragment("fine-tuning.md", "py").replace("Qwen/Qwen3-8B", str(tmp_path)), names)
        names["model"].train()(tokens(), labels=tokens()).loss.backward()
    assert "tilewright::lora_gradients" in tw.report().ran


def test_the_sample_shape_list_is_read():
    assert len(shape_list.parse(fragment("tuning.md", "csv"), "bf16").calls) == 2


@pytest.mark.parametrize("page", PAGES)
def test_links_and_paths_lead_somewhere(page):
    folder = ROOT if page == "README.md" else ROOT / "docs"
    for file, heading in re.findall(r"\]\((?!\.\.\.)([\w./-]*)#?([\w-]*)\)", PAGES[page]):
        path = folder / (file or page)
        assert path.exists()
        if heading:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
    for name in re.findall(r"`((?:\w+/)+\w+\.(?:py|sh))`", PAGES[page]):
        assert (ROOT / name).exists() or (ROOT / "src/tilewright" / name).exists()


@pytest.mark.gpu
def test_the_captured_decode_step_follows_generate():
    from transformers import StaticCache

    model, stock = twins()
    names = {"torch": torch, "StaticCache": StaticCache, "model": model.eval(), "prompt": tokens()}
    exec(fragment("models.md", "py"), names)
    assert names["token"].item() == stock.eval().generate(tokens(), max_new_tokens=3, do_sample=False)[0, -1].item()
