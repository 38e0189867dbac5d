import inspect
import re
import runpy
from pathlib import Path

import pytest
import torch
from support.families import stock_model, twins
from support.moe_models import tokens

import tilewright as tw
from tilewright.operators import piecewise_activations

DOCS = Path(__file__).parent.parent / "docs"
EXAMPLES = {
    f"{page}-{number}": example
    for page in ("usage", "gemm", "experts", "attention", "layers", "models", "compiling", "kernels", "distributed")
    for number, example in enumerate(re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL))
}


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_the_manuals_examples_run(example, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(example)
    names = runpy.run_path(str(script))
    assert names["kernel"].binary if "tw.compile(" in example else tw.report().ran


def fragment(page, fence):
    """One that needs names from the text around it."""
    (found,) = re.findall(rf"```{fence}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    return found


@pytest.mark.filterwarnings("ignore:Tilewright found no accelerator")
def test_the_readmes_three_lines_run():
    model = stock_model()
    exec(fragment("../README.md", "python"), {"model": model})
    model(tokens())
    assert "tilewright::attention" in tw.report().ran


def test_the_targets_page_names_a_target():
    assert eval(fragment("targets.md", "python")).vendor == "amd"


def test_the_sample_operator_is_the_real_one():
    assert fragment("adding-an-operator.md", "py") in inspect.getsource(piecewise_activations)


@pytest.mark.gpu
def test_the_captured_decode_step_follows_generate():
    from transformers import StaticCache

    model, stock = twins()
    names = {"torch": torch, "StaticCache": StaticCache, "model": model.eval(), "prompt": tokens()}
    exec(fragment("models.md", "py"), names)
    assert names["token"].item() == stock.eval().generate(tokens(), max_new_tokens=3, do_sample=False)[0, -1].item()
