import subprocess
import sys

import pytest
from support import DEVICE, ON_GPU
from typer.testing import CliRunner

from tilewright.cli.main import app


def _invoke(*args):
    return CliRunner().invoke(app, args)


def _in_a_process(*args):
    return subprocess.run([sys.executable, "-m", "tilewright", *args], capture_output=True, text=True, check=False)


def test_demo():
    result = _invoke("demo")
    assert result.exit_code == 0, result.output
    assert ("interpreter" in result.output) != ON_GPU
    assert float(result.output.split("Relative difference: ")[1].split()[0]) < 0.02
    assert "Stock PyTorch" in result.output and "silu" in result.output and " 0 declined" in result.output


def test_demo_with_a_folder_that_holds_no_model(tmp_path):
    pytest.importorskip("transformers")
    result = _invoke("demo", "--model", str(tmp_path))
    assert result.exit_code == 1 and str(tmp_path) in result.output and "Traceback" not in result.output


def test_run_passes_arguments_and_the_exit_code_and_prints_the_report(tmp_path):
    (tmp_path / "beside.py").write_text("STEP = 2")
    script = tmp_path / "train.py"
    script.write_text(
        "import sys, torch, beside\n"
        f"print(__name__, sys.argv[1:], (torch.ones(1, device='{DEVICE}') + beside.STEP).item())\n"
        "sys.exit(3)"
    )
    result = _in_a_process("run", "--device", DEVICE, "--exclude", "add", str(script), "--mode", "x", "--help")
    assert (result.returncode, result.stdout) == (3, "__main__ ['--mode', 'x', '--help'] 3.0\n")
    assert "ones" in result.stderr and "add" not in result.stderr


def test_run_shows_a_scripts_error_and_waits_for_its_threads(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import threading, torch\n"
        f"threading.Timer(0.2, lambda: torch.zeros(1, device='{DEVICE}')).start()\n"
        "raise EOFError('Ran out of input')"
    )
    result = _in_a_process("run", "--device", DEVICE, str(script))
    assert result.returncode == 1 and "EOFError: Ran out of input" in result.stderr and "1 calls ran" in result.stderr


def test_run_refuses_a_misspelt_operator_before_the_script_starts(tmp_path):
    script = tmp_path / "train.py"
    script.write_text("print('started')")
    result = _invoke("run", "--include", "gellu", str(script))
    assert result.exit_code == 1 and "Did you mean 'gelu'" in result.output and "started" not in result.output


def test_info():
    result = _invoke("info")
    assert result.exit_code == 0
    assert all(word in result.output for word in ("target", "torch", "triton", "native core", "kernel cache"))


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["pointwize"], "choose from pointwise"),
        (["--peer", "other"], "choose from compile, flaggems"),
        (["--json", "missing/folder/out.json"], "there is no folder"),
        (["--chart", "out.doc"], ".png"),
        pytest.param([], "needs a GPU", marks=pytest.mark.skipif(ON_GPU, reason="there is one")),
    ],
)
def test_bench_checks_the_request_first(args, message):
    result = _invoke("bench", *args)
    assert result.exit_code == 1 and message in result.output
