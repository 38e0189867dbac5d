"""Traces and plans calls for any target without running them. It needs no GPU, compiler or native module."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, NamedTuple

import torch

import tilewright.aten  # noqa: F401 (fills the registry)
from tilewright.aot.gpu_fusions import GpuFusions
from tilewright.compat import (
    OpOverload,
    TorchDispatchMode,
    call_at_key,
    convolves_in_tf32,
    enable_torch_function,
    has_kernel_for_key,
    schema_of,
    tree_map_only,
)
from tilewright.core import REGISTRY, Decline, Launch, Number, Op, Plan, Planner, Policy
from tilewright.core.op import OWN_OPS, is_view
from tilewright.core.spec import spec_of, specs_in
from tilewright.custom.kernel_op.foreign import launch_of
from tilewright.custom.kernel_op.interception import Interceptor, Invocation
from tilewright.custom.kernel_op.launch_code import FixedAnswers
from tilewright.kernels.gemm import Problem, Ranking
from tilewright.kernels.lang.gluon import GluonUnavailable, without_gluon
from tilewright.runtime.formats.store import Winners
from tilewright.runtime.formats.workload import Call
from tilewright.runtime.readiness import never_deferring
from tilewright.targets import Target

_NUMBER_DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}


class PlanResult(NamedTuple):
    plan: Plan | None
    declined: str | None  # the reason, where there is no plan
    problems: list[Problem]
    rankings: list[Ranking]


def calls_of(function: Callable[[], object], target: Target, policy: Policy | Callable[[], Policy]) -> list[Call]:
    """Returns the operator calls that a function of meta tensors makes, served or not, except views and allocations.

    If the function may change the policy, pass a callable, which is then evaluated at each call.
    """
    fusions = nullcontext() if target.device_type == "cpu" else GpuFusions(target)
    tracer = _Tracer(target, policy)
    launches = tracer.recording_launches("a direct launch")
    with torch.device("meta"), torch.no_grad(), never_deferring(), fusions, tracer, launches:
        function()
    return tracer.calls


def plan(call: Call, target: Target, winners: Winners | None = None, attempt: int = 0) -> PlanResult:
    """Raises InapplicableConstraint as the call itself would. `attempt` is how many top-ranked configs to skip."""
    if is_user_launch(call):
        return PlanResult(Plan([], [], list(call.args), ()), None, [], [])
    op = op_named(call.op)
    if op is None:
        if call.op.startswith(("tilewright::", "tilewright_user::")):
            return PlanResult(None, "only the program that recorded it defines this operator", [], [])
        return PlanResult(None, "Tilewright does not serve this overload", [], [])
    policy = (
        call.policy if op.multiplies_matrices else replace(call.policy, tf32=op.convolves and call.policy.tf32, pins=())
    )
    tensor_count = len(list(specs_in(call.args)))
    p = Planner(target, policy, tensor_count, attempt, winners.get if winners else lambda problem: None)
    try:
        return PlanResult(op.plan(p, call.args), None, p.problems, p.decisions)
    except Decline as decline:
        return PlanResult(None, str(decline), p.problems, p.decisions)
    except GluonUnavailable as error:
        return plan(call, without_gluon(target, error), winners, attempt)


def is_user_launch(call: Call) -> bool:
    """Whether the call is a launch of a user's kernel. Its arguments are then a Launch for each autotuner config."""
    return bool(call.args) and type(call.args[0]) is Launch


def on_meta(tensor: torch.Tensor) -> torch.Tensor:
    """Copies a tensor to the meta device. It keeps the storage offset and size, which binaries are specialised on."""
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        raise TypeError("only dense tensors can be planned for, and not sparse, nested or quantised ones")
    storage = torch.empty(tensor.untyped_storage().nbytes() // tensor.itemsize, dtype=tensor.dtype, device="meta")
    view = storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    return view.detach().requires_grad_(tensor.requires_grad)


def op_named(name: str) -> Op | None:
    return REGISTRY.get(name) or OWN_OPS.get(name)


class _Tracer(TorchDispatchMode):
    def __init__(self, target: Target, policy: Policy | Callable[[], Policy]) -> None:
        super().__init__()
        self._target = target
        self.calls: list[Call] = []
        self._policy = policy if callable(policy) else lambda: policy

    def recording_launches(self, name: str) -> Interceptor:
        return _recording_launches(self._target.backend, partial(self._add, name))

    def _add(self, name: str, args: tuple[Any, ...]) -> None:
        policy = self._policy()
        if (op := op_named(name)) and op.convolves:
            policy = replace(policy, tf32=self._target.device_type == "cuda" and convolves_in_tf32())
        self.calls.append(Call(name, args, policy))

    def __torch_dispatch__(self, overload: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = overload.name().removeprefix("aten::")
        moves_no_data = is_view(overload) or name == "_unsafe_view"
        if not moves_no_data and not name.startswith(("empty", "new_empty")):
            # The function may have captured real tensors, which must be neither computed on nor written.
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x if x.is_meta else on_meta(x), (args, kwargs))
            if name in OWN_OPS and (code := OWN_OPS[name].launch_code):
                # Launch code asks whether its tensors are on a GPU. Their `device` stays meta, for it to allocate on.
                device_type = self._target.device_type
                on_device = FixedAnswers(is_cpu=device_type == "cpu", is_cuda=device_type == "cuda")
                with self, enable_torch_function(), on_device, self.recording_launches(name):
                    return code(*args, **kwargs or {})
            if name not in REGISTRY and (key := _forwarding_kernel(overload)):
                before = len(self.calls)
                with self, suppress(NotImplementedError):  # raised by convolution, which has no back end for meta
                    return call_at_key(overload, key, *args, **kwargs or {})
                del self.calls[before:]
            self._add(name, _arguments(name, overload, args, kwargs or {}))
            if name in REGISTRY and not schema_of(overload).returns:  # the fused optimizers lack meta kernels
                with suppress(NotImplementedError):
                    overload(*args, **kwargs or {})
                return None
            if name in REGISTRY and REGISTRY[name].convolves:
                return self._in_devices_layout(self.calls[-1], overload(*args, **kwargs or {}))
        return overload(*args, **kwargs or {})

    def _in_devices_layout(self, call: Call, results: Any) -> Any:
        """A convolution of meta tensors is always contiguous. Our plan has the layout that the device's would have."""
        planned = plan(call.in_mode("all"), self._target).plan
        if planned is None:
            return results
        specs = specs_in(planned.results)
        return tree_map_only(torch.Tensor, lambda x: x.new_empty_strided(x.shape, next(specs).strides), results)


def _recording_launches(backend: str, record: Callable[[tuple[Launch, ...]], None]) -> Interceptor:
    """Records each launch of a user's kernel, with every config that an autotuner would compile."""

    def on_kernel(invocation: Invocation) -> None:
        launch = launch_of(invocation, backend, spec_of)
        if 0 not in launch.grid:
            record((launch,))

    def on_autotuner(invocation: Invocation) -> None:
        configs: list[Launch] = []
        with _recording_launches(backend, configs.extend):
            for candidate in invocation.candidates():
                candidate.run()
        if configs:
            record(tuple(configs))

    return Interceptor(on_kernel, on_autotuner)


def _forwarding_kernel(overload: OpOverload) -> torch.DispatchKey | None:
    """The dispatch key at which an ATen overload only calls others that we may serve, as `sort` calls `sort.stable`."""
    has_kernel = partial(has_kernel_for_key, overload.name())
    if overload.namespace != "aten" or has_kernel("CPU"):
        return None
    keys = (torch.DispatchKey.CompositeExplicitAutograd, torch.DispatchKey.CompositeImplicitAutograd)
    return next(filter(has_kernel, keys), None)


def _arguments(name: str, overload: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """The arguments that the native module would pass to the planner (see native/call.h)."""
    run_time = op.run_time_arguments if (op := op_named(name)) else ()
    parameters = schema_of(overload).arguments
    given = dict(zip([parameter.name for parameter in parameters], args)) | kwargs
    tensor_slots, number_slots = count(), count()
    described = []
    for parameter in parameters:
        value = given.get(parameter.name, parameter.default_value)
        described.append(_describe(value, tensor_slots, number_slots if parameter.name in run_time else None))
    return tuple(described)


def _describe(value: Any, tensor_slots: Iterator[int], number_slots: Iterator[int] | None) -> Any:
    if isinstance(value, torch.Tensor):
        return spec_of(value, next(tensor_slots))
    if isinstance(value, list | tuple):
        return tuple([_describe(item, tensor_slots, number_slots) for item in value])
    if number_slots and type(value) in _NUMBER_DTYPES:
        return Number(next(number_slots), _NUMBER_DTYPES[type(value)])
    return None if isinstance(value, torch.device | torch.Generator) else value
