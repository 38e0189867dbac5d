"""Puts an operator that PyTorch lacks into the dispatcher, served by the same native kernel as ATen's."""

from __future__ import annotations

import inspect
import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright.compat import below_autograd, dispatch_key_for_device, schema_of, tree_map_only
from tilewright.core import Op
from tilewright.core.locks import fork_safe_lock
from tilewright.core.op import OWN_OPS, PlannerFunction
from tilewright.operators.derivatives import refuse_tangents
from tilewright.operators.tracing import is_traced
from tilewright.runtime import native
from tilewright.runtime.override import override_for

_library = torch.library.Library("tilewright", "FRAGMENT")
_users_library = torch.library.Library("tilewright_user", "FRAGMENT")  # so that a user's `matmul` cannot take our name
_lock = fork_safe_lock()


class Operator:
    """One overload in `torch.ops`, numbered if `name` is taken.

    Calling this object skips `torch.ops` where nothing is tracing. Both ways reach the same autograd rule, so a
    recorded graph keeps its gradient.

    fake: the shape function for torch.compile.
    differentiate: takes the calls that need a gradient.
    composite: Python that computes it from other operators, in the place of a planner.
    options: Op's other fields.
    """

    def __init__(
        self,
        name: str,
        schema: str,
        planner: PlannerFunction,
        fake: Callable[..., Any],
        differentiate: Callable[..., Any] | None = None,
        composite: Callable[..., Any] | None = None,
        **options: Any,
    ) -> None:
        library = _users_library if "launch_code" in options else _library
        namespace = getattr(torch.ops, library.ns)
        stem = re.sub(r"\W", "x", name, flags=re.ASCII).strip("_") or "op"
        with _lock:
            candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
            self.name = name = next(c for c in candidates if not hasattr(namespace, c))
            library.define(name + schema)
        self.overload = getattr(namespace, name).default
        self.op = Op(self.overload, planner, **options)
        self.shortcut: Callable[..., Any] = lambda args, kwargs: NotImplemented  # see native/shortcut.h
        self._fake, self._composite = fake, composite
        self._differentiate = self._differentiate_eagerly = differentiate or self._refuse_gradient
        self._installed: set[str] = set()
        if not composite:
            OWN_OPS[self.op.name] = self.op
        resolve_lazy_views(library, name)
        library.impl(name, self._autograd, "Autograd")
        library.impl(name, composite or self._first_call, "CompositeExplicitAutograd")
        library.impl(name, self._refuse_vmap, "FuncTorchBatched")
        register_fake(library, self.overload, self._shapes)

    def __call__(self, *args: Any) -> Any:
        if not is_dynamo_compiling():
            result = self.shortcut(args, None)
            if result is ...:
                return self._differentiate_eagerly(*args)
            if result is not NotImplemented:
                return result
        self.check_types(args)
        return self.overload(*args) if is_traced() else self._autograd(*args)

    def check_types(self, args: tuple[Any, ...]) -> None:
        """Raises for a wrong type that `torch.ops` would accept."""

    def without_gradient(self, *args: Any) -> Any:
        """For the forward of an autograd.Function."""
        result = self.shortcut(args, None)
        return self._redispatch(*args) if result is NotImplemented else result

    def _autograd(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in([*args, *kwargs.values()])
        refuse_tangents(self.op.name, tensors)
        if torch.is_grad_enabled() and any([x.requires_grad for x in tensors]):
            return self._differentiate(*args, **kwargs)
        return self._redispatch(*args, **kwargs)

    def _redispatch(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._composite and not is_traced():  # so that a flop counter or a checkpoint policy sees its products
            return self._composite(*args, **kwargs)
        with below_autograd():
            return self.overload(*args, **kwargs)

    def _first_call(self, /, *args: Any, **kwargs: Any) -> Any:
        """The native module is built and installed when a device first needs it, not when a module is imported."""
        op, tensors = self.op, tensors_in([*args, *kwargs.values()])
        if any(x.layout is not torch.strided or x.is_nested or x.is_quantized for x in tensors):
            raise TypeError(f"{op.name} takes dense tensors, and not sparse, nested or quantised ones")
        if not tensors:
            raise TypeError(f"{op.name} needs a tensor, which tells the device to run on")
        device_type = next((x.device.type for x in tensors if not x.is_cpu), "cpu")
        if op.without_plan and device_type in self._installed:  # the native kernel has declined the call
            return op.without_plan(*args, **kwargs)
        with _lock:
            if device_type not in self._installed:
                override_for(op, device_type, fall_back=bool(op.without_plan)).install()
                shortcut = native.load().Shortcut(self.overload.name())
                shortcut.serve_autograd(dispatch_key_for_device(device_type))
                self.shortcut = shortcut.call
                self._installed.add(device_type)
        return self.overload(*args, **kwargs)

    def _shapes(self, /, *args: Any, **kwargs: Any) -> Any:
        """One meta tensor, such as a weight that was never loaded, brings a call here. Its result would be garbage."""
        tensors = tensors_in([*args, *kwargs.values()])
        others = [x.device for x in tensors if x.device.type != "meta" and x.ndim]
        if others and any([x.device.type == "meta" for x in tensors]):
            raise RuntimeError(f"{self.op.name} needs its tensors on one device, and they are on meta and {others[0]}")
        return self._fake(*args, **kwargs)

    def _refuse_vmap(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        """A mapped tensor hides that it requires grad, so PyTorch's loop over the batch would lose the gradient."""
        raise RuntimeError(f"{self.op.name} does not work under torch.vmap; give it the whole batch, or loop over it")

    def _refuse_gradient(self, /, *args: Any, **kwargs: Any) -> NoReturn:
        raise RuntimeError(f"{self.op.name} has no gradient, but one of its tensors requires grad")


def register_fake(library: torch.library.Library, overload: Any, fake: Callable[..., Any]) -> None:
    """PyTorch asks `inspect` for its caller's module, and `inspect` would search every loaded module for this file."""
    inspect.modulesbyfile[__file__] = __name__
    torch.library.register_fake(overload, fake, lib=library)


def resolve_lazy_views(library: torch.library.Library, name: str) -> None:
    """For negated and conjugated views. PyTorch's own fallback can abort unless an operator returns what it writes."""
    overload = getattr(getattr(torch.ops, library.ns), name).default
    parameters = schema_of(overload).arguments

    def resolved(*args: Any, **kwargs: Any) -> Any:
        given = dict(zip([x.name for x in parameters], args)) | kwargs
        plain = tree_map_only(Tensor, lambda x: x.resolve_conj().resolve_neg(), given)
        result = overload(**plain)
        for written in [x.name for x in parameters if x.is_write and x.name in given]:
            for view, copy in zip(tensors_in([given[written]]), tensors_in([plain[written]])):
                if view.is_neg() or view.is_conj():
                    view.copy_(copy)
        return result

    library.impl(name, resolved, "Negative")
    library.impl(name, resolved, "Conjugate")


def tensors_in(values: Iterable[Any]) -> list[Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += tensors_in(value)
    return tensors
