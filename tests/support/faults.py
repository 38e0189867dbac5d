"""Child processes, and the faults that they suffer.

A child starts from a server that has imported Tilewright but has not loaded the native module or touched a GPU.
It works on CPU tensors, so these tests are the same on any machine.
"""

import ctypes
import faulthandler
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import traceback
from multiprocessing import forkserver
from pathlib import Path
from unittest import mock

import torch

import tilewright as tw
from tilewright.runtime.cuda import CudaDriver
from tilewright.runtime.device import DEVICES, Device
from tilewright.targets import SM90

PATIENCE = 600  # seconds, after which a child counts as hung
_NO_NEW_PRIVILEGES = 38
_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(["faults.preload"])
Barrier = _SERVER.Barrier


class Child:
    """Runs a function of an importable module. Keywords are environment variables."""

    def __init__(self, function, *args, **environment):
        with mock.patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
            forkserver.ensure_running()
        self._results, sender = _SERVER.Pipe(duplex=False)
        environment = os.environ | {name: str(value) for name, value in environment.items()}
        self._process = _SERVER.Process(target=_run, args=(sender, environment, function, args))
        self._process.start()
        sender.close()

    def result(self):
        failure, value = self._results.recv() if self._results.poll(PATIENCE) else ("it hung", None)
        assert self.exit_code() == 0 and not failure, failure
        return value

    def exit_code(self):
        self._process.join(PATIENCE)
        self._process.kill()
        assert self._results.poll(PATIENCE), "it hung, or a process that it forked lives on and holds its pipe"
        return self._process.exitcode


def _run(sender, environment, function, args):
    os.environ.clear()
    os.environ.update(environment)
    faulthandler.enable()
    torch.set_num_threads(1)
    try:
        sender.send((None, function(*args)))
    except Exception:
        sender.send((traceback.format_exc(), None))


def forked(check):
    """The exit code of a plain fork that runs `check`: 0 if it holds."""
    if (pid := os.fork()) == 0:
        signal.alarm(PATIENCE // 4)
        try:
            os._exit(0 if check() else 1)
        finally:
            traceback.print_exc()
            os._exit(2)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def obey_permissions():
    """Drops the capabilities that let root write anywhere. A uid of its own could not read root's Python."""
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0
    assert ctypes.CDLL(None).prctl(_NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0  # or a program that it starts gets them back


def fill_the_disk():
    """For this process and its children, a write fails once its file has 256 bytes."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (256, 256))


def build_fake_driver(folder):
    source = Path(__file__).parents[1] / "runtime/fake_cuda.c"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "fake_cuda.so"], check=True)
    return folder / "fake_cuda.so"


def compile_for_sm90(fake_driver, wait=True):
    """Has `neg` compiled and launched as on a GPU. Returns the list of the binaries that the driver gets."""
    fake, binaries = ctypes.CDLL(str(fake_driver)), []

    class Recording(CudaDriver):
        def launcher(self, kernel, *args):
            binaries.append(kernel.asm["cubin"])
            return super().launcher(kernel, *args)

    DEVICES["cpu", -1] = Device(SM90, 0, Recording(fake, fake))
    tw.enable("all", include="neg", device="cpu", wait=wait)
    return binaries
