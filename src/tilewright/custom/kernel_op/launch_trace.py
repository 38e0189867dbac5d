"""The planner of a user's launch code: it runs the code on meta tensors, and records its allocations and launches."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from tilewright.compat import call_at_key, disable_torch_function, enable_torch_function, storage_id
from tilewright.core import Decline, Descriptor, Launch, Number, Planner, Spec
from tilewright.core.spec import ALIGNMENT, spec_of
from tilewright.custom.kernel_op.foreign import RunTimeFloat, Unsupported, launch_of
from tilewright.custom.kernel_op.interception import Interceptor, Invocation
from tilewright.kernels.hints import reach

# PyTorch's meta kernel for empty_like is in Python. It is slow, and gives other strides to dimensions of size 1.
_empty_like = partial(call_at_key, torch.ops.aten.empty_like.default, torch.DispatchKey.CompositeExplicitAutograd)
_LIKE_ANOTHER = {"empty_like", "new_empty", "new_empty_strided"}
_ALLOCATIONS = {"empty", "empty_strided", *_LIKE_ANOTHER}
# These read only what is in a plan's key. `storage_offset` and `requires_grad`, for example, are not.
_METADATA_QUERIES = {
    *("shape", "size", "stride", "numel", "nelement", "dim", "ndim", "ndimension", "__len__", "is_contiguous"),
    *("dtype", "element_size", "itemsize", "nbytes", "is_floating_point", "is_complex", "layout"),
    *("promote_types", "result_type"),
}
# Some of these may copy. The trace detects that by the result's new storage.
_VIEWS = {
    *("view", "view_as", "reshape", "reshape_as", "flatten", "unflatten", "ravel", "squeeze", "unsqueeze"),
    *("t", "T", "mT", "transpose", "permute", "movedim", "expand", "expand_as", "broadcast_to", "diagonal"),
    *("__getitem__", "narrow", "select", "split", "chunk", "unbind", "contiguous", "detach"),
    *("to", "float", "half", "bfloat16"),
}


class _NotReplayable(BaseException):
    """Ends the trace. It is not an Exception, because the user's code might catch that."""


def plan(p: Planner, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    trace = _Trace(p)
    try:
        placeholders = {name: trace.placeholder(value) for name, value in arguments.items()}
        with enable_torch_function(), trace, Interceptor(trace.on_kernel, trace.on_autotuner):
            result = function(**placeholders)
        return trace.finish(result)
    except (_NotReplayable, Unsupported) as reason:
        raise Decline(str(reason)) from None
    except Exception as error:  # if the fault is real, running the code as Python raises it again
        raise Decline(f"it raises {type(error).__name__} on tensors that have no values") from error


def _refusing(reason: str) -> Callable[[type], Any]:
    """Makes every numeric operation on an instance end the trace, except those that its class defines."""

    def refuse(*args: Any) -> NoReturn:
        raise _NotReplayable(reason)

    def decorate(kind: type) -> type:
        for name in {*vars(int), *vars(float)} - {*vars(kind), "__new__", "__getattribute__"}:
            if callable(getattr(int, name, None) or getattr(float, name)):
                setattr(kind, name, refuse)
        return kind

    return decorate


@_refusing("it computes with a float argument on the host")
class _Float(RunTimeFloat):
    __class__ = float  # type: ignore[assignment]  # for isinstance


@_refusing("it uses a tensor's address")
class _Address:
    def __init__(self, aligned: bool) -> None:
        self._aligned = aligned

    def __mod__(self, divisor: int) -> int:
        return 0 if self._aligned and ALIGNMENT % divisor == 0 else int(self)  # type: ignore[call-overload]


class _Trace(TorchFunctionMode):
    def __init__(self, p: Planner) -> None:
        super().__init__()
        self.p = p
        self.launches: list[Launch] = []
        on_an_accelerator = p.target.device_type != "cpu" and torch.accelerator.is_available()
        index = torch.accelerator.current_device_index() if on_an_accelerator else 0
        self._device = torch.device("cpu") if p.target.interpreted else torch.device(p.target.device_type, index)
        self._bases: dict[int, tuple[Spec, torch.Tensor]] = {}  # by storage, in the order of their slots
        self._input_count = 0

    def placeholder(self, value: Any) -> Any:
        if type(value) is Spec:
            self._input_count += 1
            tensor = torch.empty_strided(value.shape, value.strides, dtype=value.dtype, device="meta")
            self._bases[storage_id(tensor)] = value, tensor
            return tensor
        if type(value) is tuple:
            return list(map(self.placeholder, value))
        return _Float(value) if type(value) is Number else value

    def spec_of(self, tensor: torch.Tensor) -> Spec:
        with disable_torch_function():
            if storage_id(tensor) not in self._bases:
                raise _NotReplayable("it uses a tensor that is not one of its arguments")
            base, _ = self._bases[storage_id(tensor)]
            view, offset = spec_of(tensor, base.slot), tensor.storage_offset() * tensor.itemsize
        if offset % ALIGNMENT and not base.aligned:
            raise _NotReplayable("it takes a view of a tensor that is not aligned")
        aligned = view.aligned and base.aligned
        return view._replace(aligned=aligned, small_storage=base.small_storage, offset=int(offset))

    def on_kernel(self, invocation: Invocation) -> None:
        target = self.p.target
        launch = launch_of(invocation, target.backend, self.spec_of)
        if _has_descriptor(launch.args) and not (target.has_tma or target.interpreted):
            raise _NotReplayable("it passes a descriptor, and the chip has no TMA")
        self.launches.append(launch)

    def on_autotuner(self, invocation: Invocation) -> None:
        if self.p.target.interpreted:
            invocation.run_first_config()
        elif not invocation.run_if_tuned():
            raise _NotReplayable("an autotuner has yet to time its configs")

    def finish(self, result: Any) -> Any:
        """Writes the plan. A buffer that is returned as a view is allocated with the view's layout."""
        buffers = {spec.slot: spec for spec, _ in list(self._bases.values())[self._input_count :]}
        unreturned = dict(buffers)

        def returned(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(returned, value))
            if not isinstance(value, torch.Tensor):
                raise _NotReplayable("it returns something other than tensors")
            spec = self.spec_of(value)
            if not (base := unreturned.pop(spec.slot, None)) or spec.offset or extent(spec) != extent(base):
                raise _NotReplayable("it returns part of a tensor")
            buffers[spec.slot] = spec
            return spec

        results = tuple(map(returned, result if isinstance(result, tuple) else () if result is None else (result,)))
        for buffer in buffers.values():
            self.p.empty(buffer.shape, buffer.dtype, buffer.strides)
        for launch in self.launches:
            self.p.launch(launch.kernel, launch.grid, *launch.args, num_warps=launch.num_warps, options=launch.options)
        return results

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in _METADATA_QUERIES:
            return function(*args, **kwargs)
        if name in _ALLOCATIONS:
            return self._allocate(name, function, args, kwargs)
        if name == "data_ptr":
            return _Address(self.spec_of(args[0]).aligned)
        if name == "device":
            return self._device
        if name in ("is_cpu", "is_cuda", "is_meta"):
            return name == f"is_{self._device.type}"
        if name not in _VIEWS:
            raise _NotReplayable(f"it calls {name}")
        result = function(*args, **kwargs)
        if any([storage_id(view) not in self._bases for view in (result if type(result) is tuple else [result])]):
            raise _NotReplayable(f"{name} makes a copy")
        return result

    def _allocate(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> torch.Tensor:
        device = kwargs.get("device", self._device if name in _LIKE_ANOTHER else None)
        if device is None or torch.device(device) not in (self._device, torch.device(self._device.type)):
            raise _NotReplayable("it allocates without naming its arguments' device")
        if kwargs.keys() - {"size", "stride", "dtype", "device", "memory_format"}:
            raise _NotReplayable(f"it gives {name} an unusual argument")
        tensor = (_empty_like if name == "empty_like" else function)(*args, **{**kwargs, "device": "meta"})
        self._bases[storage_id(tensor)] = spec_of(tensor, len(self._bases)), tensor
        return tensor


def name_of(function: Any) -> str:
    """The name of the function, method or property that a TorchFunctionMode is given."""
    name = getattr(function, "__name__", "")
    return function.__self__.__name__ if name == "__get__" else name


def extent(x: Spec) -> int:
    """The bytes from the first element of `x` to the end of its last."""
    return (reach(x) + 1) * x.dtype.itemsize if x.numel else 0


def _has_descriptor(value: Any) -> bool:
    return type(value) is Descriptor or (isinstance(value, tuple) and any(map(_has_descriptor, value)))
