"""`torch.utils.checkpoint` in its default, non-reentrant form, with less work for the host.

PyTorch's takes longer over each saved tensor than a launch takes, and a small model's step is bound by the host. Here
the first run can also leave small results for the recomputation, which then does not compute them again.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_dynamo_compiling
from torch.utils import checkpoint as stock

from tilewright import compat

_DEVICE_TYPES = ("cpu", "cuda")


def checkpoint(function: Callable[..., Any], /, *args: Any, use_reentrant: bool, **options: Any) -> Any:
    """Leaves every unusual call to PyTorch's, whose results are the same."""
    if is_dynamo_compiling() or use_reentrant or options or not (device := _device_of_usual_call(args)):
        return stock.checkpoint(function, *args, use_reentrant=use_reentrant, **options)
    frame = _Frame(function, args, device)
    with _running(frame.stash, True), saved_tensors_hooks(frame.pack, frame.unpack):
        return function(*args)


def is_checkpointed() -> bool:
    """In either run of a function under our checkpoint or PyTorch's, unless that is reentrant."""
    hooks = compat.saved_tensor_hooks()
    return hooks is not None and getattr(hooks[1], "__module__", None) in (__name__, stock.__name__)


def stash(key: Hashable, value: Any) -> None:
    """In a first run, leaves the value for `stashed` to find at the same point of the recomputation."""
    if _current.is_first:
        _current.stash.setdefault(key, []).append(value)


def stashed(key: Hashable) -> Any:
    """None, except in a recomputation."""
    values = None if _current.is_first else _current.stash.get(key)
    return values.pop() if values else None


def _device_of_usual_call(args: tuple[Any, ...]) -> torch.device | None:
    """Outer hooks, such as those that offload activations, must get the inputs. PyTorch's gives them those."""
    if not torch.is_grad_enabled() or compat.saved_tensor_hooks() or compat.has_checkpoint_overrides():
        return None
    if compat.has_dispatch_modes() or compat.is_torch_function_mode_enabled() or compat.is_transformed():
        return None
    devices = {x.device for x in compat.tree_leaves(args) if isinstance(x, Tensor)}
    return device if len(devices) == 1 and (device := devices.pop()).type in _DEVICE_TYPES else None


class _Current(threading.local):
    def __init__(self) -> None:
        self.stash: dict[Hashable, list[Any]] = {}
        self.is_first = False


_current = _Current()


@contextmanager
def _running(values: dict[Hashable, list[Any]], is_first: bool) -> Iterator[None]:
    outer = _current.stash, _current.is_first
    _current.stash, _current.is_first = values, is_first
    try:
        yield
    finally:
        _current.stash, _current.is_first = outer


class _Recomputed(Exception):
    """Ends a recomputation that has all that the first run saved."""


class _Frame:
    """One call. The nodes that saved a tensor hold it, so it is freed with the last of them."""

    def __init__(self, function: Callable[..., Any], args: tuple[Any, ...], device: torch.device) -> None:
        self._function, self._args, self._writes = function, args, _write_counts(args)
        self._generators = [torch.default_generator]
        self._generators += [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        self._random_states = [generator.get_state() for generator in self._generators]
        self._autocasts = _autocast_settings()
        self._signatures: list[tuple[torch.Size, torch.dtype]] = []
        self._tensors: list[Tensor | None] = []
        self._backward: int | None = None  # the pass for which `_tensors` were computed
        self.stash: dict[Hashable, list[Any]] = {}

    @compat.hide_from_dynamo
    def pack(self, x: Tensor) -> int:
        self._signatures.append((x.shape, x.dtype))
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
        tensors, count = list[Tensor](), len(self._signatures)

        @compat.hide_from_dynamo
        def pack(x: Tensor) -> Tensor:
            tensors.append(x := x.detach())
            if len(tensors) == count:
                raise _Recomputed
            return x

        values = {key: each[::-1] for key, each in self.stash.items()}
        with self._as_in_first_run(), _running(values, False), saved_tensors_hooks(pack, _same), suppress(_Recomputed):
            self._function(*self._args)
        if [(x.shape, x.dtype) for x in tensors] != self._signatures:
            raise stock.CheckpointError("a checkpointed function saved other tensors when it was run again")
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
