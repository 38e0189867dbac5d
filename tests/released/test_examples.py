"""The docs' examples and examples/, as release 0.1.0 had them, still run.

Each Python block runs every time. A command or a script is slow, so it is skipped while today's has the identical text,
which the tests of today's docs and examples run. `--every-sample` skips none.
"""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import test_docs_commands as todays_commands
import test_examples as todays_scripts
import torch
from support.docs import ROOT
from support.families import stock_model, twins
from support.moe_models import our_kernels_ran, save_packed_gpt_oss, tokens

import tilewright as tw
from released import FROZEN
from tilewright.tuning import shape_list

PAGES = {path.stem: path.read_text() for path in sorted((FROZEN / "docs").iterdir())}


def blocks(page, fence):
    return re.findall(rf"```{fence}\n(.*?)```", PAGES[page], re.DOTALL)


EXAMPLES = {
    f"{page}-{number}": example
    for page in sorted(PAGES.keys() - {"README", "targets"})
    for number, example in enumerate(blocks(page, "python"))
}
FILES = {
    "acme.toml": blocks("adding-a-target", "toml")[0],
    "calls.json": blocks("tuning", "json")[0].replace('"fast"', '"all"'),
}
LINES = [line for page in PAGES for block in blocks(page, "sh") for line in block.splitlines()]
MENTIONS = re.findall(r"^`([^`]+)`$", "\n".join(PAGES.values()), re.MULTILINE)
WHOLE = [mention for mention in MENTIONS if not re.search(r"^tilewright \w+$|\[|[A-Z]{2}", mention)]
COMMANDS = sorted({shlex.join(shlex.split(line, comments=True)) for line in LINES + WHOLE} - {""})


@pytest.fixture
def skip_if(request):
    def skip_if(unchanged):
        if unchanged and not request.config.getoption("--every-sample"):
            pytest.skip("today's text is identical, and its own test runs it")

    return skip_if


def are_unchanged(pattern):
    paths = [(path, ROOT / path.relative_to(FROZEN)) for path in FROZEN.glob(pattern)]
    return all(new.exists() and new.read_bytes() == old.read_bytes() for old, new in paths)


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_a_block_that_stands_alone(example, tmp_path):
    (script := tmp_path / "example.py").write_text(example)
    names = runpy.run_path(str(script))
    assert names["kernel"].binary if "tw.compile(" in example else tw.report().ran


@pytest.mark.filterwarnings("ignore:Tilewright found no accelerator")
def test_the_fragments(tmp_path, monkeypatch):
    assert eval(blocks("targets", "python")[0]).vendor == "amd"
    assert len(shape_list.parse(blocks("tuning", "csv")[0], "bf16").calls) == 2

    monkeypatch.chdir(tmp_path)
    save_packed_gpt_oss(Path("openai/gpt-oss-20b"))  # stands in for the Hub
    exec(blocks("experts", "py")[0], {"tw": tw, "input_ids": tokens()})
    assert our_kernels_ran() and Path("tuned/model.safetensors").exists()

    exec(blocks("README", "python")[0], {"model": (model := stock_model())})
    model(tokens())
    assert "tilewright::attention" in tw.report().ran


@pytest.mark.gpu
def test_the_captured_decode_step():
    from transformers import StaticCache

    model, stock = twins()
    names = {"torch": torch, "StaticCache": StaticCache, "model": model.eval(), "prompt": tokens()}
    exec(blocks("models", "py")[0], names)
    assert names["token"].item() == stock.eval().generate(tokens(), max_new_tokens=3, do_sample=False)[0, -1].item()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_command(command, skip_if, tmp_path, monkeypatch):
    for name, text in (todays_commands.FILES | FILES).items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    if todays_commands.why_only_parsed(command):
        todays_commands.parse(shlex.split(command))
    else:
        skip_if(command in todays_commands.COMMANDS and FILES.items() <= todays_commands.FILES.items())
        todays_commands.test_it_runs(command, tmp_path)


@pytest.mark.filterwarnings("ignore:Tilewright found no accelerator")
@pytest.mark.parametrize("name", sorted(path.stem for path in FROZEN.glob("examples/*.py")))
def test_a_script(name, skip_if, tmp_path, monkeypatch, capsys):
    def run(script, *args):
        monkeypatch.setattr(sys, "argv", [script, *map(str, args)])
        return runpy.run_path(str(FROZEN / "examples" / script), run_name="__main__")

    skip_if(are_unchanged(f"examples/{name}.py"))
    getattr(todays_scripts, f"test_{name}")(run, tmp_path, *[capsys] * (name == "generate"))


def test_the_gallery(skip_if):
    """In a process of its own, because today's gallery has the same module names."""
    skip_if(are_unchanged("examples/gallery/*.py"))
    test = "tests/custom/kernel_op/test_gallery.py::test_it_agrees_with_its_reference_and_is_replayed_if_plain"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-o",
        f"pythonpath=tests {FROZEN.relative_to(ROOT)}/examples",
        test,
    ]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
