import subprocess
import sys
import threading

import pytest
import torch
from support import DEVICE, ON_GPU
from typer.testing import CliRunner

from tilewright.cli.demo_generation import show_generation
from tilewright.cli.main import app


def _invoke(*args):
    return CliRunner().invoke(app, args)


def _in_a_process(*args, folder):
    command = [sys.executable, "-m", "tilewright", *args]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_demo():
    pytest.importorskip("transformers")
    result = _invoke("demo")
    assert result.exit_code == 0, result.output
    assert ("interpreter" in result.output) != ON_GPU
    assert float(result.output.split("Relative difference: ")[1].split()[0]) < 0.02
    assert "Stock PyTorch" in result.output and "silu" in result.output
    assert " 0 declined" in result.output or (ON_GPU and "a small call on integers" in result.output)

    generation = result.output.partition("Generating after tw.patch")[2]
    assert "LlamaAttention" in generation and "recorded its decode step once" in generation
    assert 0 < float(generation.split(" tokens: ")[1].split()[0]) < 0.05
    assert ("ms a token" in generation) == ON_GPU


@pytest.mark.parametrize("version", [None, "5.16.0"])
def test_demo_says_how_to_get_the_transformers_that_it_lacks(version, monkeypatch, capsys):
    if version:
        pytest.importorskip("transformers.models.llama.modeling_llama")
        monkeypatch.setattr(sys.modules["transformers"], "__version__", version)
    else:
        monkeypatch.setitem(sys.modules, "transformers", None)
    show_generation(torch.device(DEVICE))
    assert 'pip install "transformers>=5.17"' in capsys.readouterr().out


def test_demo_with_a_folder_that_holds_no_model(tmp_path):
    pytest.importorskip("transformers")
    result = _invoke("demo", "--model", str(tmp_path))
    assert result.exit_code == 1 and str(tmp_path) in result.output and "Traceback" not in result.output


def test_run_passes_a_module_its_arguments_and_the_exit_code_and_prints_the_report(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/beside.py").write_text("STEP = 2")
    (tmp_path / "project/train.py").write_text(
        "import sys, torch\nfrom . import beside\n"
        f"print(__name__, sys.argv[1:], (torch.ones(1, device='{DEVICE}') + beside.STEP).item())\n"
        f"torch.empty(1, device='{DEVICE}').digamma()\n"
        "sys.exit(3)"
    )
    ours, theirs = ["--device", DEVICE, "--exclude", "add", "--count-unserved", "-m"], ["--mode", "x", "--help"]
    result = _in_a_process("run", *ours, "project.train", *theirs, folder=tmp_path)
    assert (result.returncode, result.stdout) == (3, "__main__ ['--mode', 'x', '--help'] 3.0\n")
    assert "ones" in result.stderr and "add" not in result.stderr and result.stderr.split()[-2:] == ["digamma", "1"]


def test_run_treats_a_failing_script_and_its_threads_as_python_does(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project/beside.py").touch()
    (script := tmp_path / "project/train.py").write_text(
        "import atexit, pickle, sys, threading, torch, beside\n"
        "class Checkpoint: step: int\n"
        "atexit.register(lambda: print(bool(pickle.dumps(Checkpoint())), Checkpoint.__annotations__['step']))\n"
        "sys.excepthook = lambda *error: (print(__file__), sys.__excepthook__(*error))\n"
        f"threading.Timer(0.2, lambda: torch.zeros(1, device='{DEVICE}')).start()\n"
        "raise EOFError('Ran out of input')"
    )
    result = _in_a_process("run", "--device", DEVICE, "project/train.py", folder=tmp_path)
    assert result.stdout.splitlines() == [str(script), "True <class 'int'>"] and result.stderr.count("  File ") == 1
    assert result.returncode == 1 and "EOFError: Ran out of input" in result.stderr and "1 calls ran" in result.stderr


def test_run_refuses_a_misspelt_operator_before_the_script_starts(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("print('started')")
    result = _invoke("run", "--include", "gellu", str(script))
    assert result.exit_code == 1 and "Did you mean 'gelu'" in result.output and "started" not in result.output


def test_an_interrupted_script_shows_where_it_was(tmp_path, monkeypatch):
    for name in ("argv", "path"):
        monkeypatch.setattr(sys, name, list(getattr(sys, name)))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(threading, "_shutdown", lambda: None)
    (script := tmp_path / "train.py").write_text("raise KeyboardInterrupt")
    result = _invoke("verify", "--device", DEVICE, str(script))
    assert result.exit_code == 130 and f'File "{script}", line 1' in result.output


def test_a_missing_script_is_named():
    result = _invoke("verify", "project.train")
    assert result.exit_code == 2 and "there is no file project.train" in result.output


def test_info():
    result = _invoke("info")
    assert result.exit_code == 0
    assert all(word in result.output for word in ("target", "torch", "triton", "native module", "kernel cache"))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["pointwize"], "choose from pointwise"),
        (["--peer", "other"], "choose from compile, fla, flaggems"),
        (["--json", "missing/folder/out.json"], "there is no folder"),
        (["--chart", "out.doc"], ".png"),
        (["pointwise", "--only", "add"], "--only chooses"),
        pytest.param([], "needs a GPU", marks=pytest.mark.skipif(ON_GPU, reason="there is one")),
    ],
)
def test_bench_checks_the_request_first(args, message):
    result = _invoke("bench", *args)
    assert result.exit_code == 1 and message in result.output
