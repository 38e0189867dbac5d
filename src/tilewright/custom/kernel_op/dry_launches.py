"""Follows a user's launch code on meta tensors, for the kernels that it would compile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.overrides import TorchFunctionMode

from tilewright.core import Launch
from tilewright.custom.kernel_op.foreign import SpecOf, launch_of
from tilewright.custom.kernel_op.interception import Interceptor, Invocation

Listener = Callable[[tuple[Launch, ...]], None]


def name_of(function: Any) -> str:
    """Of what a TorchFunctionMode is given: a function, a method or a property."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


class AsOnDevice(TorchFunctionMode):
    """Launch code asks whether its tensors are on a GPU. Their `device` stays meta, for it to allocate on."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device_type = device_type

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := name_of(function)) in ("is_cpu", "is_cuda"):
            return name == f"is_{self._device_type}"
        return function(*args, **kwargs or {})


class DryLaunches(Interceptor):
    """Tells of each launch, with every config that an autotuner would compile."""

    def __init__(self, backend: str, spec_of: SpecOf, tell: Listener) -> None:
        self._backend = backend
        self._spec_of = spec_of
        self._tell = tell

    def on_kernel(self, invocation: Invocation) -> None:
        launch = launch_of(invocation, self._backend, self._spec_of)
        if 0 not in launch.grid:
            self._tell((launch,))

    def on_autotuner(self, launch: Invocation) -> None:
        configs: list[Launch] = []
        with DryLaunches(self._backend, self._spec_of, configs.extend):
            for candidate in launch.candidates():
                candidate.run()
        if configs:
            self._tell(tuple(configs))
