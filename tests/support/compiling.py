"""CPU tensors, planned and compiled for sm90 as on a GPU. A launch does nothing."""

import time
from contextlib import contextmanager

import pytest
import triton

from support import standing_in
from tilewright.runtime import native
from tilewright.runtime.device import Device
from tilewright.targets import SM90


class CompilingDevice(Device):
    def _load(self, variant):
        self._kernel(variant)
        return native.load().python_launcher(lambda grid, words: None)


@contextmanager
def compiling_for_sm90():
    with standing_in(CompilingDevice(SM90), ("cpu", -1)) as device:
        yield device


def eventually(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return result


spills_on_later_tritons = pytest.mark.xfail(
    not triton.__version__.startswith("3.6."), reason="it was tuned on Triton 3.6, and spills on 3.9"
)
