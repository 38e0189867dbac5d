"""Installs a fused forward on one module instance, and removes it. No class or config is changed."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable
from functools import cache, lru_cache
from types import CodeType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from tilewright.compat import compile_only_inlined, is_intercepted, is_transformed
from tilewright.models.patch import gradient_checkpoints
from tilewright.models.patch.rewriting.source import with_inner
from tilewright.runtime import readiness
from tilewright.runtime.ambient import without_cudnn_attention
from tilewright.runtime.module_calls import NO_FUSED_PART, Counts, outcome, verifying

Fused = Callable[..., Any]  # takes the module, and the stock forward's arguments

_PATCHED = "_tilewright_patched"


class WeakMethod:
    """A bound method for a module's own `__dict__`. A real one would make a cycle, and `del model` would free nothing.

    As with a real one, a deep copy binds it to the copy, and a pickle stores only its name and so loads as stock.
    """

    __slots__ = ("__dict__", "__func__", "__weakref__", "_module")  # `functools.wraps` must find nothing to copy

    def __init__(self, function: Any, module: nn.Module) -> None:
        self.__func__, self._module = function, weakref.ref(module)

    @compile_only_inlined
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if (module := self._module()) is None:
            raise ReferenceError("this forward's module was freed. Keep the patched module, and not only its forward")
        return self.__func__(module, *args, **kwargs)

    @property
    def __self__(self) -> Any:
        return self._module()

    @property
    def __signature__(self) -> inspect.Signature:
        """`generate` and Trainer read it to choose which arguments to pass."""
        return inspect.signature(getattr(type(self.__self__), self.__func__.__name__).__get__(self.__self__))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__func__, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> WeakMethod:
        return type(self)(self.__func__, copy.deepcopy(self.__self__, memo))

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self.__self__, self.__func__.__name__)


class _KeepableMethod(WeakMethod):
    """A caller may keep `model.generate` and drop the model, as it may with a real bound method.

    This holds the model's `__dict__`, and leaves it when the model dies. So no cycle outlives the model, and a caller's
    reference keeps all that is needed to put it together again.
    """

    __slots__ = ("_class", "_revived", "_state")

    def __init__(self, function: Any, module: nn.Module) -> None:
        state, name = vars(module), function.__name__
        self.__func__, self._class, self._state = function, type(module), state
        self._module = weakref.ref(module, lambda _: state.pop(name, None))

    @compile_only_inlined
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)

    @property
    def __self__(self) -> Any:
        if (module := self._module()) is None:
            module = self._revived = object.__new__(self._class)
            ours = {name: x for name, x in self._state.items() if isinstance(x, WeakMethod)}
            vars(module).update(self._state | {name: type(x)(x.__func__, module) for name, x in ours.items()})
            self._module = weakref.ref(module)
        return module


def obstacle(module: nn.Module) -> str | None:
    forward = getattr(module, _slot(module))
    is_stock = getattr(forward, "__func__", None) is type(module).forward
    return None if is_stock or _holds_ours(forward) else "its forward was replaced"


def install(module: nn.Module, fused: Fused, counts: Counts) -> None:
    state, slot = vars(module), _slot(module)
    forward = state[_PATCHED] = _forward(type(module).forward, fused, counts)
    if _is_ours(state.get(slot)) or not _holds_ours(state.get(slot)):
        state[slot] = WeakMethod(forward, module)
    state.update({method.__name__: WeakMethod(method, module) for method in _COPYING})
    gradient_checkpoints.swap(state, gradient_checkpoints.STOCK, gradient_checkpoints.OURS)


def reinstall(module: nn.Module) -> None:
    """If it is patched, and another library has reset its forward to its class's, or its checkpoint to PyTorch's."""
    if not is_patched(module):
        return
    if getattr(getattr(module, _slot(module)), "__func__", None) is type(module).forward:
        vars(module)[_slot(module)] = WeakMethod(vars(module)[_PATCHED], module)
    gradient_checkpoints.swap(vars(module), gradient_checkpoints.STOCK, gradient_checkpoints.OURS)


def remove(module: nn.Module) -> None:
    """If another library has wrapped our forward, it stays in place, and passes every call to the stock forward."""
    state, slot = vars(module), _slot(module)
    methods = [name for name, x in state.items() if type(x) is _KeepableMethod]
    for name in (_PATCHED, *methods, *[method.__name__ for method in _COPYING]):
        state.pop(name, None)
    gradient_checkpoints.swap(state, gradient_checkpoints.OURS, gradient_checkpoints.STOCK)
    if _is_ours(state.get(slot)):
        del state[slot]
        if slot != "forward":
            state[slot] = type(module).forward.__get__(module)


def install_methods(module: nn.Module, methods: Iterable[Any]) -> None:
    """Overrides those that its class has, except where the user has done so. A pickle loads with the class's."""
    for method in methods:
        stock = getattr(type(module), name := method.__name__, None)
        if stock and getattr(getattr(module, name), "__func__", None) is stock:
            vars(module)[name] = _KeepableMethod(method, module)
            vars(module).update({each.__name__: WeakMethod(each, module) for each in _COPYING})


def is_patched(module: nn.Module) -> bool:
    return _PATCHED in module.__dict__


def patched_forward(module: nn.Module) -> Any:
    """None for a module that is not patched. A deep copy of a module has the same one."""
    return module.__dict__.get(_PATCHED)


def bare_forward(module: Any) -> Any:
    """Our forward of a module, if calling the module would run nothing else, so that its parent may do its work."""
    state: dict[str, Any] = getattr(module, "__dict__", {})
    if _PATCHED not in state or is_dynamo_compiling() or is_intercepted(module):
        return None
    forward: Any = state.get("forward")
    is_bare = type(forward) is WeakMethod and type(module).__call__ is nn.Module.__call__
    return forward.__func__ if is_bare and forward.__func__.stock is type(module).forward else None


def callee(module: Any) -> Any:
    """What to call in the place of a module. `nn.Module.__call__` takes as long as a kernel's launch."""
    forward = bare_forward(module)
    return module if forward is None else MethodType(forward, module)


def _is_ours(forward: Any) -> bool:
    """A wrapper does not count, although `functools.wraps` copies our attributes to it."""
    function = getattr(forward, "__func__", None)
    return hasattr(function, "fused") and not hasattr(function, "__wrapped__")


def _holds_ours(forward: Any) -> bool:
    """Whether it is ours, or a wrapper around ours, such as Trainer's for mixed precision."""
    return hasattr(inspect.unwrap(forward), "fused")


def _slot(module: nn.Module) -> str:
    """accelerate wraps the forward to move tensors between devices, and ours goes inside its wrapper."""
    return "_old_forward" if {"_hf_hook", "_old_forward"} <= vars(module).keys() else "forward"


def _forward(stock: Callable[..., Any], fused: Fused, counts: Counts) -> Callable[..., Any]:
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        current = type(self).forward
        if _PATCHED not in self.__dict__:
            return current(self, *args, **kwargs)
        if is_dynamo_compiling():
            return (fused if current is stock else current)(self, *args, **kwargs)
        run = fused if current is stock else _rewrapped(current, stock, fused)
        if run is None:
            counts["its class's forward was replaced after the patch"] += 1
            return current(self, *args, **kwargs)
        if is_transformed():
            counts["it ran under torch.func, torch.jit.trace or forward-mode autograd"] += 1
            return current(self, *args, **kwargs)
        if reason := readiness.defers_module(self):
            counts[reason] += 1
            with without_cudnn_attention():
                return current(self, *args, **kwargs)
        outer, outcome.reason = outcome.reason, NO_FUSED_PART
        try:
            if verifying.verification:
                from tilewright.models.patch.checking import checked_call

                result = checked_call(verifying.verification, self, run, args, kwargs)
            else:
                result = run(self, *args, **kwargs)
            counts[outcome.reason] += 1  # not after an exception, by which checkpointing ends a recomputation early
            return result
        finally:
            outcome.reason = outer

    forward.__code__ = _code_for(getattr(stock, "__qualname__", ""), forward.__code__)
    vars(forward).update(fused=fused, stock=stock, counts=counts, __signature__=inspect.signature(stock))
    return forward


@lru_cache(maxsize=256)
def _rewrapped(current: Any, stock: Any, fused: Fused) -> Fused | None:
    """FSDP2 gives a layer a subclass, for which transformers applies the forward's outer decorator once more."""
    is_same_decorator = inspect.isfunction(current) and current.__code__ is getattr(stock, "__code__", None)
    return with_inner(current, fused) if is_same_decorator and getattr(current, "__wrapped__", None) is stock else None


@cache
def _code_for(name: str, code: CodeType) -> CodeType:
    """torch.compile limits how often one code object is compiled, so each class has its own."""
    return code.replace(co_qualname=f"{name}, patched")


def _replicate_for_data_parallel(module: nn.Module) -> nn.Module:
    """A replica shares the original's `__dict__` entries, and would call the original on the wrong GPU."""
    replica = type(module)._replicate_for_data_parallel(module)
    remove(replica)
    return replica


class _StockState(dict[str, Any]):
    """A shallow copy would call the original's forward, so only a deep copy gets our entries."""

    def __init__(self, state: dict[str, Any]) -> None:
        is_ours = {name for name, x in state.items() if name == _PATCHED or isinstance(x, WeakMethod)}
        is_ours.discard("_old_forward")
        super().__init__({name: x for name, x in state.items() if name not in is_ours})
        gradient_checkpoints.swap(self, gradient_checkpoints.OURS, gradient_checkpoints.STOCK)
        self._whole = state

    def __deepcopy__(self, memo: dict[int, Any]) -> dict[str, Any]:
        return copy.deepcopy(self._whole, memo)

    def __reduce__(self) -> tuple[Any, ...]:
        return OrderedDict, (), None, None, iter(self.items())


def __getstate__(module: nn.Module) -> Any:
    state = type(module).__getstate__(module)
    return _StockState(state) if type(state) is dict else state


_COPYING = (_replicate_for_data_parallel, __getstate__)
