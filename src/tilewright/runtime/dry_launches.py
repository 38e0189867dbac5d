"""Follows a user's launch code on meta tensors, for the kernels that it would compile."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tilewright.compiler.foreign import SpecOf, launch_of
from tilewright.compiler.interception import Interceptor, Invocation
from tilewright.core import Launch
from tilewright.targets import Target

Listener = Callable[[tuple[Launch, ...]], None]


@contextmanager
def following_launches(target: Target, spec_of: SpecOf, tell: Listener) -> Iterator[None]:
    """Tells of each launch, with every config that an autotuner would compile."""
    with torch._C._EnableTorchFunction(), _AsOnDevice(target.device_type), _Launches(target.backend, spec_of, tell):
        yield


def name_of(function: Any) -> str:
    """Of what a TorchFunctionMode is given: a function, a method or a property."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


def where_it_is(question: str, device: torch.device) -> Any:
    """What a tensor on `device` would answer, or None to any other question."""
    if question in ("is_cpu", "is_cuda", "is_meta"):
        return question == f"is_{device.type}"
    return device if question == "device" else None


class _AsOnDevice(TorchFunctionMode):
    """Launch code asks whether its tensors are on a GPU. Their `device` stays meta, for it to allocate on."""

    def __init__(self, device_type: str) -> None:
        super().__init__()
        self._device = torch.device(device_type)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (name := name_of(function)) in ("is_cpu", "is_cuda"):
            return where_it_is(name, self._device)
        return function(*args, **kwargs or {})


class _Launches(Interceptor):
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
        with _Launches(self._backend, self._spec_of, configs.extend):
            for candidate in launch.candidates():
                candidate.run()
        if configs:
            self._tell(tuple(configs))
