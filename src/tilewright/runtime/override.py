"""Puts an Op into the dispatcher, and answers the native module when it meets a new key."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.compat import dispatch_key_for_device, hide_from_dynamo, schema_of
from tilewright.compiler.build import ExceedsSharedMemory
from tilewright.core import REGISTRY, Decline, InapplicableConstraint, Op, Plan, Planner, Policy
from tilewright.kernels.lang.gluon import GluonUnavailable, without_gluon
from tilewright.runtime import native, readiness
from tilewright.runtime.ambient import policy_of
from tilewright.runtime.device import Device, device_for
from tilewright.runtime.failures import CompileFailure, is_transient
from tilewright.runtime.formats.workload import Call
from tilewright.runtime.general import General, generalise
from tilewright.runtime.recording import RECORDERS

# The dispatcher holds these enums as integers.
_LAYOUTS = {0: torch.strided}
_MEMORY_FORMATS = dict(
    enumerate([torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d])
)

_Answer = tuple[Plan | str, Sequence[Any], bool]


class Override:
    """One Op on one type of device. With `fall_back`, what we cannot serve goes to PyTorch; without, it raises."""

    def __init__(self, op: Op, device_type: str, *, fall_back: bool) -> None:
        self.op = op
        self._device_type = device_type
        self._fall_back = fall_back
        self._warned = False
        self.untraced: str | None = None  # why its planner last gave no general plan
        module, schema = native.load(), schema_of(op.overload)
        enums = {"ScalarType": dict(enumerate(module.dtypes)), "Layout": _LAYOUTS, "MemoryFormat": _MEMORY_FORMATS}
        self._enums = [
            (position, enums[name])
            for position, argument in enumerate(schema.arguments)
            if (name := str(argument.real_type).removeprefix("Optional[").removesuffix("]")) in enums
        ]
        key = dispatch_key_for_device(device_type)
        self._native = module.Override(
            schema.name, schema.overload_name, key, op, self._answer, self._general, fall_back
        )
        self.install: Callable[[], None] = self._native.install
        self.remove: Callable[[], None] = self._native.remove
        self.counts: Callable[[bool], tuple[int, dict[str, int]]] = self._native.counts  # ran, and declined by reason

    @hide_from_dynamo  # or torch.compile would trace it when an eager op runs inside a compiled region
    def _answer(self, ambient: tuple[Any, ...], tensor_count: int, args: Sequence[Any], readings: list[int]) -> _Answer:
        """Returns the plan or the reason to decline, the plan's launchers, and whether the answer may be cached."""
        try:
            device_index, *_ = ambient
            device = device_for(self._device_type, device_index)
            args = self.with_enums(args) if self._enums else args
            return self._plan(device, policy_of(ambient), tensor_count, args, readings)
        except (InapplicableConstraint, torch.OutOfMemoryError):
            raise
        except Decline as decline:
            return str(decline), (), not isinstance(decline.__cause__, MemoryError | OSError)
        except CompileFailure as failure:
            cause = failure.__cause__
            if not self.op.launch_code:
                reason = self._give_up("its kernel failed to compile", cause)
            else:  # Triton's own launcher takes the call, and reports any fault in the kernel
                reason = str(cause) if isinstance(cause, Decline) else "a kernel did not compile"
            return reason, (), not failure.transient
        except Exception as error:
            return self._give_up("its planner failed", error), (), not is_transient(error)

    def _plan(
        self,
        device: Device,
        policy: Policy,
        tensor_count: int,
        args: Sequence[Any],
        readings: list[int],
        attempt: int = 0,
    ) -> _Answer:
        p = Planner(device.target, policy, tensor_count, attempt, device.winners.get, iter(readings))
        try:
            plan = self.op.plan(p, args)
        except GluonUnavailable as error:
            device.target = without_gluon(device.target, error)
            return self._plan(device, policy, tensor_count, args, readings, attempt)
        finally:
            for recorder in RECORDERS:
                recorder.add(Call(self.op.name, tuple(args), policy, tuple(p.problems)))
        if missing := [key for key in map(device.missing_binary, plan.launches) if key]:
            call = Call(self.op.name, tuple(args), policy)
            # Only PyTorch's operators have another kernel to serve them meanwhile.
            if not readiness.request(call, missing, device, may_defer=self.op.name in REGISTRY):
                return readiness.NOT_COMPILED, (), False
        try:
            return plan, list(map(device.launcher, plan.launches)), True
        except CompileFailure as failure:
            if p.decisions and isinstance(failure.__cause__, ExceedsSharedMemory):
                return self._plan(device, policy, tensor_count, args, readings, attempt + 1)
            has_portable_kernels = self.op.launch_code is None
            if has_portable_kernels and not failure.transient and any([x.kernel.is_gluon() for x in plan.launches]):
                device.target = without_gluon(device.target, failure.__cause__)
                return self._plan(device, policy, tensor_count, args, readings, attempt)
            raise

    @hide_from_dynamo
    def _general(
        self, ambient: tuple[Any, ...], tensor_count: int, args: tuple[Any, ...], readings: list[int], exact: Plan | str
    ) -> General | None:
        if RECORDERS or self.op.launch_code:  # a workload holds every shape, and a user's launch code needs real sizes
            return None
        device = device_for(self._device_type, ambient[0])

        def plan_for(args: Sequence[Any], readings: list[int]) -> Plan:
            p = Planner(device.target, policy_of(ambient), tensor_count, 0, device.winners.get, iter(readings))
            return self.op.plan(p, self.with_enums(args))

        try:
            return generalise(self.op, plan_for, args, readings, exact)
        except Exception as error:  # each new shape is then planned in Python, which is only slower
            self.untraced = f"{type(error).__name__}: {error}"
            return None

    def with_enums(self, args: Sequence[Any]) -> list[Any]:
        values = list(args)
        for position, by_code in self._enums:
            if (code := values[position]) is not None:
                if code not in by_code:
                    raise Decline("only the strided layout is served")
                values[position] = by_code[code]
        return values

    def _give_up(self, reason: str, error: Any) -> str:
        if not self._fall_back:
            raise error
        if not self._warned:
            self._warned = True
            message = f"Tilewright leaves {self.op.name} to PyTorch where {reason}: {type(error).__name__}: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)
        return reason


# By overload name and device type. An override is kept after its removal, because it holds its counts, and because
# the native module would pass a second one's calls to the first, and back, without end.
OVERRIDES: dict[tuple[str, str], Override] = {}


def override_for(op: Op, device_type: str, *, fall_back: bool = True) -> Override:
    key = (op.overload.name(), device_type)
    if key not in OVERRIDES:
        OVERRIDES[key] = Override(op, device_type, fall_back=fall_back)
    return OVERRIDES[key]
