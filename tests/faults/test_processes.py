"""Threads, forks, the interpreter's exit, and a GPU's memory running out."""

import subprocess
import sys

import pytest
import torch
from faults import scenes
from support import DEVICE, ON_GPU, faults, ours
from support.faults import Child

import tilewright as tw


def test_eight_threads_switch_during_backward(request):
    steps = 400 if request.config.getoption("--every-sample") else 60 if ON_GPU else 6
    Child(scenes.switch_during_backward, DEVICE, steps).result()


def test_a_fork_in_the_middle_of_other_threads_work(request):
    forks = 100 if request.config.getoption("--every-sample") else 4
    assert Child(scenes.fork_while_others_work, forks).result() == [0] * forks


_EXIT = """
import atexit, sys, threading, time, torch, tilewright as tw

x = torch.ones(64, device=sys.argv[1])

def show(moment, length):
    print(moment, (x[:length] + 1).sum().item(), flush=True)

def route():
    print(tw.moe.route(torch.eye(3, device=x.device), 1)[1].flatten().tolist())

class Last:
    def __del__(self, x=x):  # with dill installed, Python clears the globals first
        print("finalizer", (x[:5] + 1).sum().item(), flush=True)

atexit.register(show, "late handler", 4)
atexit.register(route)
tw.moe.route(x.view(8, 8), 1)
tw.enable(include="add", device=x.device)
atexit.register(show, "early handler", 3)
threading.Thread(target=lambda: (threading.main_thread().join(), show("thread", 2))).start()
scope, last = tw.enabled(include="add", device=x.device), Last()
scope.__enter__()
atexit.register(lambda: print(tw.report().ran["add.Tensor"]))
sys.exit(3)
"""


def test_new_calls_at_every_stage_of_exit():
    command = [sys.executable, "-c", _EXIT, DEVICE]
    result = subprocess.run(command, capture_output=True, text=True, timeout=faults.PATIENCE)
    expected = ["thread 4.0", "1", "early handler 6.0", "[0, 1, 2]", "late handler 8.0", "finalizer 10.0"]
    assert (result.returncode, result.stdout.splitlines(), result.stderr) == (3, expected, "")


@pytest.mark.gpu
def test_out_of_memory_is_catchable_and_leaks_nothing():
    """Nothing large is ever allocated: each call asks for more than any card has."""
    line = torch.ones(2**20, 1, device="cuda", dtype=torch.bfloat16)
    x = line[:4]
    calls = [
        lambda: line.new_zeros(2**40),
        lambda: line + line.T,
        lambda: tw.matmul(line.expand(-1, 16), line.T.expand(16, -1)),
    ]
    with ours():
        before = torch.cuda.memory_allocated()
        for call in calls * 2:  # planned, and then replayed
            with pytest.raises(torch.OutOfMemoryError):
                call()
        assert torch.cuda.memory_allocated() == before
        tw.report(reset=True)
        assert (x + x.T).tolist() == [[2] * 4] * 4
    assert tw.report().ran["add.Tensor"] == 1
