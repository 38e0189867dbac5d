"""TILEWRIGHT_ENABLE. distributed/test_torchrun.py has `tilewright run` reaching real workers."""

import os
import subprocess
import sys

import pytest
from support import DEVICE, randn

import tilewright as tw
from tilewright import startup
from tilewright.runtime import switch


@pytest.fixture(autouse=True)
def own_environment(monkeypatch):
    for name in ("TILEWRIGHT_ENABLE", "PYTHONPATH"):
        monkeypatch.setenv(name, os.environ.get(name, ""))


def _python(script):
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


@pytest.mark.parametrize(
    ("value", "calls"),
    [
        *[(off, []) for off in ("", "0", " False ")],
        *[(on, [{}]) for on in ("1", "TRUE")],
        ("all batch_invariant", [{"mode": "all", "batch_invariant": True}]),
        ("Mode=ALL device=cpu", [{"mode": "all", "device": "cpu"}]),
        ("exclude=add.Tensor,mm exclude=sum", [{"exclude": ["add.Tensor", "mm", "sum"]}]),
    ],
)
def test_the_value_gives_enables_arguments(monkeypatch, value, calls):
    made = []
    monkeypatch.setattr(switch, "enable", lambda **arguments: made.append(arguments))
    os.environ["TILEWRIGHT_ENABLE"] = value
    startup.enable_if_asked()
    assert made == calls


@pytest.mark.parametrize(("value", "cause"), [("quick", "'quick' is none of"), ("include=sillu", "mean 'silu'")])
def test_a_bad_value_is_named(value, cause):
    os.environ["TILEWRIGHT_ENABLE"] = value
    with pytest.raises(ValueError, match=f"TILEWRIGHT_ENABLE='{value}'.*{cause}"):
        startup.enable_if_asked()


def test_the_commands_forget_it_so_that_their_baselines_are_stock():
    x = randn(2)
    startup.enable_in_workers("all", ["neg", "add"], ["add"], DEVICE)
    startup.enable_if_asked()
    x.neg() + x
    startup.forget()
    x.neg()
    assert tw.report().ran == {"neg": 1} and "TILEWRIGHT_ENABLE" not in os.environ


def test_without_it_the_import_is_free_of_torch():
    assert _python("import sys, tilewright; print('torch' in sys.modules)") == ["False"]


def test_a_worker_without_torch_pays_nothing_and_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    os.environ["PYTHONPATH"] = str(tmp_path)
    startup.enable_in_workers("fast", [], [], None)
    script = "import sys; print('torch' in sys.modules or 'tilewright' in sys.modules, sys.path[1])"
    assert _python(script) == ["own", "False", str(tmp_path)]


@pytest.mark.gpu
def test_it_leaves_a_process_free_to_fork_and_to_choose_its_gpu():
    os.environ["TILEWRIGHT_ENABLE"] = "1"
    script = """
import os, warnings, tilewright, torch
warnings.simplefilter("ignore", DeprecationWarning)
if os.fork() == 0:
    print((torch.ones(1, device="cuda") + 1).item(), "add.Tensor" in tilewright.report().ran, flush=True)
    os._exit(0)
os.wait()
os.environ["CUDA_VISIBLE_DEVICES"] = ""
print(torch.cuda.is_available())
"""
    assert _python(script) == ["2.0", "True", "False"]
