"""Runs a user's launch code as Python: on a device, in the interpreter, or on fake tensors for its shapes alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from tilewright.compat import tree_leaves
from tilewright.compiler.interpreter.run import interpret
from tilewright.compiler.variant import Variant
from tilewright.core import Descriptor, Multiple, Scalar, Spec
from tilewright.core.spec import spec_of
from tilewright.custom.kernel_op.foreign import for_back_end, launch_of, scratch_memory_on
from tilewright.custom.kernel_op.interception import Interceptor, Invocation
from tilewright.custom.kernel_op.launch_trace import extent, name_of
from tilewright.runtime import native
from tilewright.runtime.device import device_for


def run(function: Callable[[], Any], device: torch.device, read_only: Sequence[torch.Tensor]) -> Any:
    if device.type == "cpu":
        with Interceptor(_interpret):
            return function()
    backend = device_for(device.type, device.index).target.backend
    launches = Interceptor(lambda launch: for_back_end(launch, backend).run(), partial(_autotune, read_only))
    with torch.accelerator.device_index(device.index), scratch_memory_on(device), launches:
        return function()


def run_without_launches(function: Callable[[], Any]) -> Any:
    """For fake tensors, which have no address."""
    with Interceptor(_skip, _skip_autotuner, _skip), FixedAnswers(data_ptr=0):
        return function()


class FixedAnswers(TorchFunctionMode):
    """Makes the named methods and properties of every tensor return the given values."""

    def __init__(self, **answers: Any) -> None:
        super().__init__()
        self._answers = answers

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = name_of(function)
        return self._answers[name] if name in self._answers else function(*args, **kwargs or {})


def span_of(x: torch.Tensor) -> torch.Tensor:
    """A flat view of the memory from the first element of `x` to its last."""
    return x.as_strided((extent(spec_of(x)) // x.itemsize,), (1,))


def _autotune(read_only: Sequence[torch.Tensor], launch: Invocation) -> None:
    """Runs Triton's autotuner, but undoes what its trial runs write."""
    if launch.run_if_tuned():
        return
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        launch.run_first_config()
        return
    given = [getattr(x, "base", x) for x in tree_leaves((launch.args, launch.kwargs))]  # a descriptor's tensor
    safe = {x.untyped_storage().data_ptr() for x in read_only}
    writable = [x for x in given if isinstance(x, torch.Tensor) and x.untyped_storage().data_ptr() not in safe]
    spans = [span_of(x.data) for x in writable]
    backups = [span.clone() for span in spans]
    try:
        launch.run()
    finally:
        for span, backup in zip(spans, backups):
            span.copy_(backup)
    native.load().clear_plans()  # the calls that waited for this autotuner were declined
    launch.run()


def _interpret(invocation: Invocation) -> None:
    launch = launch_of(invocation, "interpreter", _at_its_address)
    variant, (x, y, z) = Variant(launch), (*launch.grid, 1, 1)[:3]
    interpret(variant, (x, y, z), variant.pack(_values(launch.args)))


def _at_its_address(tensor: torch.Tensor) -> Spec:
    if not tensor.is_cpu:
        raise ValueError(f"a kernel on CPU tensors was also given one on {tensor.device}")
    return spec_of(tensor)._replace(aligned=False, offset=tensor.data_ptr())


def _values(argument: Any) -> Iterator[Any]:
    """Yields the run-time values, in the order of native/convert.h."""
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


def _skip(launch: Invocation) -> None:
    pass


def _skip_autotuner(launch: Invocation) -> None:
    vars(launch.kernel).setdefault("best_config", launch.kernel.configs[0])  # launch code may read it
