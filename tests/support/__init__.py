"""What the tests share. The suite runs on the GPU if there is one, and through the interpreter if not."""

from contextlib import contextmanager

import torch

import tilewright as tw
import tilewright.aten
from tilewright.runtime import native
from tilewright.runtime.device import DEVICES, Device, device_for

ON_GPU = torch.cuda.is_available()
DEVICE = "cuda" if ON_GPU else "cpu"
INDEX = 0 if ON_GPU else -1


def ours(**settings):
    return tw.enabled(**{"mode": "all", "device": DEVICE, **settings})


def run_ours(function, *args, **kwargs):
    """The result under Tilewright, and the report of that call alone."""
    tw.report(reset=True)
    with ours():
        result = function(*args, **kwargs)
    return result, tw.report()


def served(function, *args, **kwargs):
    """The result under Tilewright, which must have run the call and declined nothing."""
    result, report = run_ours(function, *args, **kwargs)
    assert report.ran and not report.declined, report
    return result


def tensor(values, dtype=None):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape, device=DEVICE).to(dtype)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *tensors):
        return self.function(*tensors)


def current_device():
    return device_for(DEVICE, INDEX)


@contextmanager
def standing_in(device, key=(DEVICE, INDEX)):
    """Serves the tests' tensors with another Device."""
    previous = device_for(*key)
    DEVICES[key] = device
    native.load().clear_plans()
    try:
        yield device
    finally:
        DEVICES[key] = previous
        native.load().clear_plans()


def with_target(target):
    """The tests' device, planned for as `target`."""
    return standing_in(Device(target, max(INDEX, 0), current_device()._cuda_driver))


class DryDevice(Device):
    """Plans, allocates and records its launches, but runs nothing."""

    def __init__(self, target):
        super().__init__(target)
        self.launches = []

    def launcher(self, launch):
        self.launches.append(launch)
        return super().launcher(launch)

    def _load(self, variant):
        return native.load().python_launcher(lambda grid, words: None)
