"""Compile workers build the binaries of neighbouring sizes, and never outlive or disturb the program."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
import triton
from support.compiling import compiling_for_sm90, eventually

import tilewright as tw
from tilewright.aot.server import Backlog
from tilewright.compiler import binaries
from tilewright.runtime import readiness, workers
from tilewright.runtime.workers import Progress, Task


@pytest.fixture
def one_worker(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_COMPILE_WORKERS", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(readiness, "_tickets", {})
    with compiling_for_sm90():
        yield
    workers.stop()


def wait_until_idle():
    ticket = workers.submit(Task(workers.LAST, "builtins:list", ()))
    eventually(lambda: workers.is_done(ticket))


def test_a_call_is_deferred_until_its_binary_is_built_and_its_neighbours_follow(one_worker, monkeypatch):
    monkeypatch.setattr(binaries, "compile_variant", lambda *args: pytest.fail("the program itself compiled"))
    x, before = torch.ones(2**20), workers.current().progress().built
    with tw.enabled(device="cpu", include="neg", wait=False):
        assert (x.neg() == -1).all()
        assert tw.report().reasons == {"neg": {"its kernel is still being compiled": 1}}
        eventually(lambda: (x.neg(), tw.report().ran)[1])
    wait_until_idle()
    with tw.enabled(device="cpu", include="neg"):
        torch.empty(2**23).neg()  # each thread takes more vectors, which is another binary
    assert (workers.current().progress().built - before, tw.report().compiles) == (2, 2)


def test_calls_compile_their_own_binaries_once_the_workers_are_killed(one_worker):
    with tw.enabled(device="cpu", include="neg", wait=False):
        torch.ones(8).neg()
        os.killpg(workers.current()._server.pid, signal.SIGKILL)
        eventually(workers.current().was_killed)
        torch.ones(8).neg()
    assert (tw.report().ran, tw.report().compiles) == ({"neg": 1}, 1)


SCRIPT = """
import os, sys
with open(sys.argv[1], "a") as runs:
    runs.write("ran\\n")
from tilewright.runtime import workers
workers.submit(workers.Task(0, "time:sleep", (600,)))
print(workers.current()._server.pid, flush=True)
input()
"""


@pytest.mark.parametrize("ending", ["exits", "is killed"])
def test_workers_end_with_their_parent_and_run_none_of_its_code(tmp_path, ending):
    (tmp_path / "job.py").write_text(SCRIPT)  # it has no `if __name__ == "__main__"`
    environment = os.environ | {"TILEWRIGHT_COMPILE_WORKERS": "2"}
    command = [sys.executable, tmp_path / "job.py", tmp_path / "runs"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment, text=True) as job:
        server = psutil.Process(int(job.stdout.readline()))
        family = [server, *eventually(lambda: len(server.children()) == 2 and server.children())]
        assert server.environ()["CUDA_VISIBLE_DEVICES"] == "" and server.nice() > psutil.Process().nice()
        if ending == "is killed":
            job.kill()
        job.communicate("\n", timeout=120)
    eventually(lambda: not any(x.is_running() and x.status() != psutil.STATUS_ZOMBIE for x in family), 30)
    assert Path(tmp_path, "runs").read_text() == "ran\n"


@pytest.mark.parametrize(("cores", "ranks", "expected"), [(1, "", 1), (16, "", 15), (200, "", 16), (200, "8", 2)])
def test_the_ranks_on_a_machine_share_a_bounded_number_of_workers(monkeypatch, cores, ranks, expected):
    monkeypatch.delenv("TILEWRIGHT_COMPILE_WORKERS")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(cores))
    assert workers.count() == expected


def test_workers_import_the_same_libraries_and_nothing_from_the_scripts_folder(monkeypatch):
    home = str(Path(triton.__file__).parents[1])
    monkeypatch.setattr(sys, "path", [home, "/others"])
    assert workers._import_folders()[:2] == [home, "/others"]
    monkeypatch.setattr(sys, "path", ["/script", home])
    assert workers._import_folders()[0] == home


def test_a_bad_count_is_named(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_COMPILE_WORKERS", "many")
    with pytest.raises(ValueError, match=r"TILEWRIGHT_COMPILE_WORKERS must be a number.*'many'"):
        tw.enable(device="cpu")


def test_a_binary_is_built_once_at_its_most_urgent_priority():
    backlog = Backlog(Progress())
    backlog.add([Task(2, "a", (), "key"), Task(1, "b", ()), Task(0, "c", (), "key")])
    assert [task.function for task in iter(backlog.take, None)] == ["c", "b"]
    assert backlog.progress.binaries == 1
