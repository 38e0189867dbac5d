"""A user's launch code, run as Python: for real, or for its shapes alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.compat import tree_leaves
from tilewright.compiler.interpreter.run import interpret
from tilewright.compiler.variant import Variant
from tilewright.core import Descriptor, Multiple, Scalar, Spec
from tilewright.core.spec import spec_of
from tilewright.custom.kernel_op.dry_launches import name_of
from tilewright.custom.kernel_op.foreign import for_back_end, launch_of, scratch_memory_on
from tilewright.custom.kernel_op.interception import Interceptor, Invocation
from tilewright.custom.kernel_op.launch_trace import extent
from tilewright.runtime import native
from tilewright.runtime.device import device_for


def run(function: Callable[[], Any], device: torch.device, read_only: Sequence[torch.Tensor]) -> Any:
    if device.type == "cpu":
        with _Interpreted():
            return function()
    backend = device_for(device.type, device.index).target.backend
    with torch.accelerator.device_index(device.index), scratch_memory_on(device), OnDevice(backend, read_only):
        return function()


def shapes_of(function: Callable[[], Any]) -> Any:
    """Runs it on fake tensors, and skips its launches."""
    with _Skipped(), _NoAddresses():
        return function()


class OnDevice(Interceptor):
    """Triton's own launches, except that timing an autotuner's configs leaves no trace in the tensors."""

    def __init__(self, backend: str, read_only: Sequence[torch.Tensor]) -> None:
        self._backend = backend
        self._read_only = read_only

    def on_kernel(self, launch: Invocation) -> Any:
        return for_back_end(launch, self._backend).run()

    def on_autotuner(self, launch: Invocation) -> None:
        if launch.run_if_settled():
            return
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():  # nothing can be timed
            next(launch.candidates()).run()
            return
        with _restoring(self._may_be_written(launch)):
            launch.run()
        native.load().clear_plans()  # the calls that waited for this autotuner were declined
        launch.run()

    def _may_be_written(self, launch: Invocation) -> list[torch.Tensor]:
        given = [x.base if isinstance(x, TensorDescriptor) else x for x in tree_leaves((launch.args, launch.kwargs))]
        safe = {x.untyped_storage().data_ptr() for x in self._read_only}
        return [x for x in given if isinstance(x, torch.Tensor) and x.untyped_storage().data_ptr() not in safe]


@contextmanager
def _restoring(tensors: list[torch.Tensor]) -> Iterator[None]:
    spans = [x.data.as_strided((extent(spec_of(x)) // x.itemsize,), (1,)) for x in tensors]
    copies = [span.clone() for span in spans]
    try:
        yield
    finally:
        for span, copy in zip(spans, copies):
            span.copy_(copy)


class _Interpreted(Interceptor):
    def on_kernel(self, invocation: Invocation) -> None:
        launch = launch_of(invocation, "interpreter", _at_its_address)
        variant, (x, y, z) = Variant(launch), (*launch.grid, 1, 1)[:3]
        interpret(variant, (x, y, z), variant.pack(_values(launch.args)))

    def on_autotuner(self, launch: Invocation) -> None:
        next(launch.candidates()).run()


def _at_its_address(tensor: torch.Tensor) -> Spec:
    if not tensor.is_cpu:
        raise ValueError(f"a kernel on CPU tensors was also given one on {tensor.device}")
    return spec_of(tensor)._replace(aligned=False, offset=tensor.data_ptr())


def _values(argument: Any) -> Iterator[Any]:
    """The run-time values, in the order of native/convert.h."""
    match argument:
        case Spec():
            yield argument.offset
        case Descriptor():
            yield from _values((argument.base, argument.shape, argument.strides))
        case Scalar(source=value) | Multiple(value=value):
            yield from _values(value)
        case tuple():
            for item in argument:
                yield from _values(item)
        case int() | float():
            yield argument


class _Skipped(Interceptor):
    def on_kernel(self, launch: Invocation) -> None:
        pass

    def on_autotuner(self, launch: Invocation) -> None:
        vars(launch.kernel).setdefault("best_config", launch.kernel.configs[0])

    on_heuristics = on_kernel


class _NoAddresses(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return 0 if name_of(function) == "data_ptr" else function(*args, **kwargs or {})
