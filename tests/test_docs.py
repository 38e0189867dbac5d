"""The examples in the docs and docstrings run. A `python` block runs after its page's earlier ones, and a `py` block
is a fragment with a test of its own. The strict build of the site checks the links between its pages."""

import inspect
import re
import runpy
import textwrap
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from released.surface import public_objects
from support import DEVICE, ON_GPU
from support.docs import PAGES, ROOT, fragment, fragments
from support.families import stock_model, twins
from support.moe_models import save_packed_gpt_oss, tokens
from support.quantised import save_quantised, small_model

import tilewright as tw
from tilewright.aten import piecewise_activations
from tilewright.operators import glu
from tilewright.tuning import shape_list

PUBLIC = {name: x for name, x in public_objects().items() if not inspect.ismodule(x)}
DOCSTRING_EXAMPLES = {
    name: textwrap.dedent(found[1])
    for name, x in PUBLIC.items()
    if (found := re.search(r"```python\n(.*?) *```", x.__doc__ or "", re.DOTALL))
}
PREAMBLE_PAGE = "docs/reference/api/switch.md"
# Each page that has examples, and operators that they must have run on our kernels.
RUNS = {
    "README.md": {"tilewright::attention"},
    "docs/guides/debugging.md": {"mul.Tensor", "_softmax"},
    "docs/guides/fine-tuning.md": {"tilewright::lora_gradients", "tilewright::attention", "_fused_adamw_"},
    "docs/guides/generation.md": {"tilewright::cached_attention", "tilewright::paged_attention"},
    "docs/guides/kernels.md": {"tilewright::matmul", "tilewright_user::scale"},
    "docs/guides/quantised.md": {"tilewright::cached_attention", "tilewright::lora_gradients"},
    "docs/guides/start-up.md": set(),
    "docs/guides/vision.md": {"max_pool2d_with_indices_backward"},
    "docs/reference/patching.md": {"tilewright::experts"},
}


def run(example, names, folder):
    """From a file, because Triton reads a kernel's source."""
    script = folder / f"example_{len(list(folder.glob('example_*')))}.py"
    script.write_text(example)
    return runpy.run_path(str(script), names)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Tiny models, in folders with the names that the docs load from the Hub."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    monkeypatch.chdir(tmp_path)
    Path("Qwen").mkdir()
    packed, plain = save_quantised(tmp_path, "fp8, blocks", small_model("qwen3"))
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(64)}, unk_token="w5"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(plain)
    packed.rename("Qwen/Qwen3-8B-FP8"), plain.rename("Qwen/Qwen3-8B")
    Path("Qwen/Qwen3-1.7B").symlink_to("Qwen3-8B")
    save_packed_gpt_oss(Path("openai/gpt-oss-20b"))


def made_small(example):
    """For this machine's device, with two new tokens and a cache of a few pages."""
    example = example if "is_available" in example else example.replace('"cuda"', repr(DEVICE))
    example = example.replace("(prompts, ", "(prompts, continuous_batching_config=few_pages, ")
    return example.replace("max_new_tokens=100", "max_new_tokens=2")


@pytest.mark.parametrize("page", RUNS)
def test_a_pages_examples_run(page, tmp_path, request):
    names, examples = {}, fragments(page, "python")
    settings = {"device": DEVICE}
    if "transformers" in "".join(examples):
        from transformers import ContinuousBatchingConfig

        request.getfixturevalue("hub")
        names["few_pages"] = ContinuousBatchingConfig(num_blocks=4, max_batch_tokens=16)
        if not ON_GPU:  # interpreting every operator of a model's loading and generation is slow
            settings["include"] = "_fused_adamw_"
    if page == "README.md":
        names["model"] = stock_model()
    with mock.patch.multiple(tw, enable=partial(tw.enable, **settings), verify=partial(tw.verify, **settings)):
        for example in examples:
            if "BitsAndBytesConfig" not in example:  # that one has its own test, since the package is optional
                names = run(made_small(example), names, tmp_path)
    if page == "README.md":
        names["model"](tokens())
    report = tw.report()
    ran = {re.sub(r"_\d+$", "", name) for name in report.ran}  # another test may have taken a user operator's name
    assert RUNS[page] <= ran and (report.ran or report.declined)
    assert not any(calls.stock for name, calls in report.modules.items() if name == "generate")


def test_each_page_that_has_python_is_tested():
    assert {page for page in PAGES if fragments(page, "python")} == RUNS.keys() | {PREAMBLE_PAGE}
    with_fragments = {"docs/development/extending.md", "docs/reference/generation.md"}
    assert {page for page in PAGES if fragments(page, "py")} == with_fragments


def test_a_qlora_script_is_patched(hub):
    pytest.importorskip("bitsandbytes")
    first, *others = fragments("docs/guides/fine-tuning.md", "python")
    (example,) = [x for x in others if "BitsAndBytesConfig" in x]
    exec(first.partition("\n\n")[0], names := {})  # its imports
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes' kernels for the CPU use torch.compile
        exec(example, names)
        names["model"].train()(tokens(), labels=tokens()).loss.backward()
    assert "tilewright::lora_gradients" in tw.report().ran


@pytest.mark.parametrize("name", DOCSTRING_EXAMPLES)
def test_a_docstrings_example_runs(name, tmp_path):
    run(fragment(PREAMBLE_PAGE, "python") + DOCSTRING_EXAMPLES[name], {}, tmp_path)
    assert tw.report().ran or name in ("tilewright.compile", "tilewright.target")  # those two run no kernel


def test_each_public_name_is_in_the_reference():
    listed = set(re.findall(r"^::: (\S+)", "\n".join(PAGES.values()), re.MULTILINE))
    assert PUBLIC.keys() - listed == {"tilewright.gemm.InapplicableConstraint"}  # it is listed under its other name


def test_each_environment_variable_is_in_the_reference():
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    documented = re.findall(r"^\| `(TILEWRIGHT_\w+)`", PAGES["docs/reference/environment.md"], re.MULTILINE)
    assert set(re.findall(r'"(TILEWRIGHT_\w+)"', source)) == set(documented)


def test_the_sample_operator_is_the_real_one():
    formula, declaration = fragments("docs/development/extending.md", "py")
    assert formula in inspect.getsource(piecewise_activations)
    assert all(line.partition("  #")[0] in inspect.getsource(glu) for line in declaration.splitlines())


def test_the_sample_report_is_the_one_that_is_printed(capsys):
    page = "docs/guides/debugging.md"
    with mock.patch.object(tw, "enable", partial(tw.enable, device=DEVICE)):
        exec(made_small(fragments(page, "python")[0]), {})
    table = capsys.readouterr().out.partition("\n")[2]  # the first line counts compiles, which other tests change
    assert "mul.Tensor" in table and fragments(page, "text")[0].endswith(table)


def test_the_sample_shape_list_is_read():
    assert len(shape_list.parse(fragment("docs/reference/files.md", "csv"), "bf16").calls) == 2


@pytest.mark.parametrize("page", PAGES)
def test_the_files_that_a_page_names_exist(page):
    for file in re.findall(r"\]\((?!\.\.\.)([\w./-]+)[#)]", PAGES[page]):
        assert ((ROOT / page).parent / file).exists()
    for name in re.findall(r"`((?:\w+/)+\w+\.(?:py|sh))`", PAGES[page]):
        assert (ROOT / name).exists() or (ROOT / "src/tilewright" / name).exists()


@pytest.mark.gpu
def test_the_captured_decode_step_follows_generate():
    from transformers import StaticCache

    model, stock = twins()
    names = {"torch": torch, "StaticCache": StaticCache, "model": model.eval(), "prompt": tokens()}
    exec(fragment("docs/reference/generation.md", "py"), names)
    assert names["token"].item() == stock.eval().generate(tokens(), max_new_tokens=3, do_sample=False)[0, -1].item()
