"""`torch.utils.checkpoint` in its default, non-reentrant form, with less work for the host.

A small model's step is bound by the host, where PyTorch's takes longer over each saved tensor than a launch takes. Ours
also replays a tape where it can, in the place of running the function again.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import checkpoint as stock

from tilewright import compat
from tilewright.operators.library import tensors_in
from tilewright.operators.tape import Tape, recording
from tilewright.runtime.module_calls import counts_for

_DEVICE_TYPES = ("cpu", "cuda")
_ROW = "checkpoint", "gradient checkpointing"  # in the report


def checkpoint(function: Callable[..., Any], /, *args: Any, obstacle: str | None = None) -> Any:
    """`obstacle` is why only running the function again is safe, if the caller knows of one."""
    if not torch.is_grad_enabled():
        return function(*args)
    devices = {x.device for x in tensors_in(args)}
    if _needs_pytorchs(devices):
        counts_for(*_ROW)["PyTorch's ran, for an outer hook, a mode or the inputs' devices"] += 1
        return stock.checkpoint(function, *args, use_reentrant=False)
    frame = _Frame(function, args, devices.pop(), obstacle)
    try:
        with frame.running(frame.pack, frame.unpack, None if obstacle else frame.tape):
            return function(*args)
    finally:
        frame.tape.end()


def is_checkpointed() -> bool:
    """In either run of a function under our checkpoint or PyTorch's, unless that is reentrant."""
    hooks = compat.saved_tensor_hooks()
    return hooks is not None and getattr(hooks[1], "__module__", None) in (__name__, stock.__name__)


def _needs_pytorchs(devices: set[torch.device]) -> bool:
    """Outer hooks, such as those that offload activations, must get the inputs. PyTorch's gives them those."""
    if compat.saved_tensor_hooks() or compat.has_checkpoint_overrides():
        return True
    if compat.has_dispatch_modes() or compat.is_torch_function_mode_enabled() or compat.is_transformed():
        return True
    return len(devices) != 1 or next(iter(devices)).type not in _DEVICE_TYPES


class _Recomputed(Exception):
    """Ends a recomputation that has all that the first run saved."""


class _Frame:
    """One call. The nodes that saved a tensor hold it, so it is freed with the last of them."""

    def __init__(
        self, function: Callable[..., Any], args: tuple[Any, ...], device: torch.device, obstacle: str | None
    ) -> None:
        self._function, self._args, self._writes = function, args, _write_counts(args)
        self._generators = [torch.default_generator]
        self._generators += [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        self._random_states = [generator.get_state() for generator in self._generators]
        self._autocasts = _autocast_settings()
        self._signatures: list[tuple[torch.Size, torch.dtype]] = []
        self._tensors: list[Tensor | None] = []
        self._backward: int | None = None  # the pass for which `_tensors` were computed
        self._is_trusted = not obstacle
        self.tape = Tape([x for x in args if isinstance(x, Tensor)], obstacle)

    @contextmanager
    def running(self, pack: Callable[..., Any], unpack: Callable[..., Any], tape: Tape | None) -> Iterator[None]:
        outer = recording.tape, recording.trusted_pack
        try:
            recording.tape, recording.trusted_pack = tape, pack if self._is_trusted else None
            with saved_tensors_hooks(pack, unpack):
                yield
        finally:
            recording.tape, recording.trusted_pack = outer

    @compat.hide_from_dynamo
    def pack(self, x: Tensor) -> int:
        self._signatures.append((x.shape, x.dtype))
        if not self.tape.obstacle:
            self.tape.save(x)
        return len(self._signatures) - 1

    def unpack(self, index: int) -> Tensor:
        """Each tensor is handed over once, so that the backward can free it."""
        tensors, backward = self._tensors, compat.current_backward_id()
        if backward != self._backward or index >= len(tensors) or tensors[index] is None:
            tensors = self._tensors = self._recompute()
            self._backward = backward
        x, tensors[index] = tensors[index], None
        return x  # type: ignore[return-value]

    def _recompute(self) -> list[Any]:
        if _write_counts(self._args) != self._writes:
            raise RuntimeError("an input of a checkpointed function has been modified by an inplace operation")
        tensors = self.tape.replay()
        counts_for(*_ROW)[self.tape.obstacle and f"it ran again in Python, since {self.tape.obstacle}"] += 1
        return self._run_again() if tensors is None else tensors

    def _run_again(self) -> list[Tensor]:
        tensors, count = list[Tensor](), len(self._signatures)

        @compat.hide_from_dynamo
        def pack(x: Tensor) -> Tensor:
            tensors.append(x := x.detach())
            if len(tensors) == count:
                raise _Recomputed
            return x

        with self._as_in_first_run(), self.running(pack, _same, None), suppress(_Recomputed):
            self._function(*self._args)
        if [(x.shape, x.dtype) for x in tensors] != self._signatures:
            raise stock.CheckpointError(
                "a checkpointed function saved other tensors when it was run again. A patched layer does so if its "
                "hooks, its parameters, a mode or the patch changed between the forward and the backward"
            )
        return tensors

    @contextmanager
    def _as_in_first_run(self) -> Iterator[None]:
        with ExitStack() as stack:
            for generator, state in zip(self._generators, self._random_states):
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            for wanted, present in zip(self._autocasts, _autocast_settings()):
                if wanted != present:
                    stack.enter_context(torch.autocast(*wanted))
            stack.enter_context(torch.enable_grad())
            yield


def _same(x: Tensor) -> Tensor:
    return x


def _write_counts(args: tuple[Any, ...]) -> list[int]:
    return [compat.write_count(x) for x in args if isinstance(x, Tensor)]


def _autocast_settings() -> list[tuple[Any, ...]]:
    caches = torch.is_autocast_cache_enabled()
    return [(x, torch.get_autocast_dtype(x), torch.is_autocast_enabled(x), caches) for x in _DEVICE_TYPES]
