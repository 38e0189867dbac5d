"""Every command in the docs runs, but for those in ONLY_PARSED, which must still be accepted by their own parser."""

import argparse
import re
import shlex
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from unittest import mock

import pytest
import typer
from support import DEVICE
from support.commands import fails, succeeds
from support.docs import PAGES, ROOT, fragment, fragments
from torch.distributed.run import parse_args as parse_torchrun

from tilewright.cli.main import app

ONLY_PARSED = {
    "needs a GPU": r"tilewright (bench|tune)|TILEWRIGHT_BUNDLE|compute-sanitizer|python scripts/sanitize_kernels",
    "needs Unsloth": r"python scripts/time_unsloth",
    "needs eight GPUs": r".*torchrun",
    "takes long": r"python scripts/(fuzz|target_matrix|sanitize_native)|TILEWRIGHT_TARGET|tilewright warm",
    "writes to the checkout": r"\./dev|python scripts/(op|model|scoreboard)_table",
}
FILES = {
    "model.py": "import torch\ndef step(): torch.empty(64).neg()",
    "train.py": f"import torch, tilewright as tw\nx = torch.ones(16, 16, device='{DEVICE}')\ntw.matmul(x, x)",
    "launch.py": "import subprocess, sys\nsubprocess.run([sys.executable, 'train.py'], check=True)",
    "acme.toml": fragments("docs/guides/new-chip.md", "toml")[0],
    "calls.json": fragment("docs/reference/files.md", "json").replace('"fast"', '"all"'),
}
SUBCOMMANDS = typer.main.get_command(app).commands

LINES = [line for page in PAGES for block in fragments(page, "sh") for line in block.splitlines()]
MENTIONS = [
    mention
    for text in PAGES.values()
    for mention in re.findall(r"`((?:tilewright |python scripts/|compute-sanitizer )[^`]+)`", text)
]
# The other mentions only name a command or one of its options, or have a placeholder.
WHOLE = [mention for mention in MENTIONS if not re.search(r"^tilewright \w+( --\S+)?$|[A-Z]{2}", mention)]
COMMANDS = sorted({shlex.join(shlex.split(line, comments=True)) for line in LINES + WHOLE} - {""})


def why_only_parsed(command):
    return next((reason for reason, pattern in ONLY_PARSED.items() if re.match(pattern, command)), None)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    return tmp_path


@pytest.mark.parametrize("command", [command for command in COMMANDS if not why_only_parsed(command)])
def test_it_runs(command, folder):
    program, *args = shlex.split(command)
    assert program == "tilewright"
    if args[0] in ("run", "verify"):  # they take over their process
        result = subprocess.run([sys.executable, "-m", program, *args], capture_output=True, text=True, check=False)
        assert result.returncode == 0 and "Tilewright: " in result.stderr, result.stderr
    else:
        assert succeeds(*args)
    for option in {"--record", "--stages", "--bundle"} & set(args):
        written = Path(args[args.index(option) + 1])
        assert any(written.iterdir()) if written.is_dir() else "tilewright::matmul" in written.read_text()


class Parsed(Exception):
    pass


def parse(words):
    match words:
        case [setting, *rest] if "=" in setting:
            name = setting.partition("=")[0]
            assert any(f'"{name}"' in path.read_text() for path in (ROOT / "src").rglob("*.py"))
            parse(rest)
        case ["torchrun", *rest]:
            given = parse_torchrun(rest)
            parse([given.training_script, *given.training_script_args] if given.module else ["python", rest[-1]])
        case ["compute-sanitizer", *rest]:
            parse(rest[rest.index("python") :])
        case ["./dev", "test" | "docs", *_]:
            pass  # pytest and MkDocs, which CI runs
        case ["tilewright", "bench", *rest]:  # it checks the groups and peers before it looks for a GPU
            with mock.patch("tilewright.cli.bench.find_spec"), mock.patch("torch.cuda.is_available", lambda: False):
                assert "bench needs a GPU" in fails("bench", *rest)
        case ["tilewright" | "./dev", name, *rest]:
            SUBCOMMANDS[name].make_context(name, rest)
        case ["python", script]:
            assert script in FILES or (ROOT / script).exists()
        case ["python", script, *rest]:
            module, real = import_module(Path(script).stem), argparse.ArgumentParser.parse_args

            def parse_and_stop(parser, argv=None):
                raise Parsed(real(parser, rest))

            with mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_stop), pytest.raises(Parsed):
                module.main()
        case _:
            pytest.fail(f"nothing here parses {words}")


@pytest.mark.parametrize(
    "command", list(filter(why_only_parsed, COMMANDS)), ids=lambda command: f"{why_only_parsed(command)}: {command}"
)
def test_it_is_only_parsed(command, folder):
    parse(shlex.split(command))


def test_each_mention_names_a_real_command_and_its_options():
    for program, name, *_ in (mentions := [mention.split() for mention in MENTIONS]):
        assert program != "tilewright" or name in SUBCOMMANDS
    for name, command in SUBCOMMANDS.items():
        text = " ".join(word for words in mentions if words[:2] == ["tilewright", name] for word in words)
        flags = {flag for x in command.params for flag in (*x.opts, *x.secondary_opts)}
        assert set(re.findall(r"--[a-z-]+", text)) <= flags, name
