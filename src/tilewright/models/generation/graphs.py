"""The steps that each model keeps between calls."""

from __future__ import annotations

from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import nn

from tilewright.compat import storage_id
from tilewright.core.locks import fork_safe_lock
from tilewright.kernels.hints import next_power_of_2
from tilewright.models.generation import caches
from tilewright.models.generation.guard import ModelState, Watch, obstacle_in_modules
from tilewright.models.generation.inputs import StepInputs
from tilewright.models.generation.program import Unreplayable, UnreplayableForNow
from tilewright.models.generation.step import Step
from tilewright.operators.checks import ambient_autocast_dtype
from tilewright.runtime.switch import current_settings, expected_policy

_MAX_STEPS = 16
_STATE_BYTES = 2**30  # of recurrent states in idle steps, the latest apart

_lock = fork_safe_lock()


class Lease(NamedTuple):
    """One call has a step to itself, so two threads that generate at once each capture one."""

    key: tuple[Any, ...]
    step: Step | str  # or why there is none
    watch: Watch | None
    weight_bytes: int = 0


class _Kept:
    def __init__(self) -> None:
        self.idle: list[Lease] = []  # the latest is last
        self.checked: tuple[Any, str | None] = None, None  # a state's key, and its obstacle


_kept = WeakKeyDictionary[nn.Module, _Kept]()


def free(model: nn.Module) -> None:
    _kept.pop(model, None)


def obstacle_in_model(model: Any) -> str | None:
    if model.device.type == "meta":  # a dry run, which has no native module
        return obstacle_in_modules(model)
    state, kept = ModelState(model), _kept.setdefault(model, _Kept())
    key, obstacle = kept.checked
    if key != state.key or obstacle:  # a weight may have moved back without changing the key
        kept.checked = state.key, (obstacle := state.obstacle(model))
    return obstacle


def rows_for(batch: int) -> int:
    """1, 2, 4, 8, 16, 24, 32, 48, 64, 96 and so on. Rows up to 16 cost the tensor cores nothing."""
    rows = next_power_of_2(batch)
    return rows * 3 // 4 if rows > 16 and batch <= rows * 3 // 4 else rows


def take(model: Any, cache: Any, inputs: StepInputs, batch: int) -> Lease:
    if model.device.type == "meta":
        return Lease((), _new_step(model, cache, inputs, batch), None)
    state, rows, kept = ModelState(model), rows_for(batch), _kept.setdefault(model, _Kept())
    key = state.key, _ambient(model.device), rows, inputs.form(), caches.form_of(cache)
    with _lock:
        index = next((index for index, lease in enumerate(kept.idle) if lease.key == key), None)
        lease = None if index is None else kept.idle.pop(index)
    if lease and lease.watch and lease.watch.holds(state):
        return lease
    del lease  # before its successor takes memory
    if isinstance(step := _new_step(model, cache, inputs, rows), str):
        return Lease(key, step, Watch(state, ()))
    watch = Watch(state, step.externals)
    weights = {storage_id(x): x.nbytes for x in watch.tensors_in(state)}
    step.externals = {storage: x for storage, x in step.externals.items() if storage not in weights}
    return Lease(key, step, watch, sum(weights.values()))


def is_current(model: Any, lease: Lease) -> bool:
    if lease.watch is None:
        return True
    state = ModelState(model)
    return (state.key, _ambient(model.device)) == lease.key[:2] and lease.watch.holds(state)


def give_back(model: Any, lease: Lease) -> None:
    if isinstance(lease.step, Step) and lease.step.tokens.is_cuda:
        torch.cuda.current_stream().synchronize()  # a dropped step may still run, and any stream may use it next
    with _lock:
        if lease.watch and (kept := _kept.get(model)):
            kept.idle = [*kept.idle, lease][-_MAX_STEPS:]
            while sum(map(_state_bytes, kept.idle[:-1])) > _STATE_BYTES:
                del kept.idle[0]


def _state_bytes(lease: Lease) -> int:
    return sum([x.nbytes for x in lease.step.states]) if isinstance(lease.step, Step) else 0


def _ambient(device: torch.device) -> tuple[Any, ...]:
    return device, current_settings(), expected_policy(), ambient_autocast_dtype(device.type)


def _new_step(model: Any, cache: Any, inputs: StepInputs, rows: int) -> Step | str:
    """The buffers are written by later calls, which may not be in inference mode."""
    try:
        with torch.inference_mode(False), torch.no_grad():
            step = Step(model, cache, inputs, rows)
            step.capture()
    except UnreplayableForNow:
        raise
    except Unreplayable as refusal:
        return str(refusal)
    except torch.OutOfMemoryError:  # the forward needs less than a recording does
        raise UnreplayableForNow("there was no memory to record its decode step") from None
    except Exception as error:  # the model's code may raise anything on a stand-in cache
        return f"its decode step cannot be recorded ({type(error).__name__}: {' '.join(str(error).split())[:100]})"
    return step
