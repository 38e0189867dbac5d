"""Our own operators, `torch.ops.tilewright.*`, served by the same native kernel as ATen's."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable
from typing import Any, NoReturn

import torch
from torch._ops import OpOverload
from torch.utils._pytree import tree_map_only

from tilewright.core import Op
from tilewright.core.locks import fork_safe_lock
from tilewright.core.op import OWN_OPS, PlannerFunction
from tilewright.runtime.override import override_for

_library = torch.library.Library("tilewright", "FRAGMENT")
_users_library = torch.library.Library("tilewright_user", "FRAGMENT")  # so that a user's `matmul` cannot take our name
_lock = fork_safe_lock()


def define(name: str, schema: str, planner: PlannerFunction, fake: Callable[..., Any], **options: Any) -> OpOverload:
    """Defines an operator, numbered if `name` is taken. `fake` is its shape function for torch.compile."""
    library = _users_library if "launch_code" in options else _library
    namespace = getattr(torch.ops, library.ns)
    stem = re.sub(r"\W", "x", name, flags=re.ASCII).strip("_") or "op"
    with _lock:
        candidates = itertools.chain([stem], (f"{stem}_{number}" for number in itertools.count(2)))
        name = next(c for c in candidates if not hasattr(namespace, c))
        library.define(name + schema)
    overload = getattr(namespace, name).default
    op = Op(overload, planner, **options)
    OWN_OPS[op.name] = op
    installed: set[str] = set()

    def first_call(*args: Any, **kwargs: Any) -> Any:
        """The native core is built and installed when a device first needs it, not when a module is imported."""
        tensors = tensors_in([*args, *kwargs.values()])
        if any(x.layout is not torch.strided or x.is_nested or x.is_quantized for x in tensors):
            raise TypeError(f"{op.name} takes dense tensors, and not sparse, nested or quantised ones")
        if not tensors:
            raise TypeError(f"{op.name} needs a tensor, which tells the device to run on")
        device_type = next((x.device.type for x in tensors if not x.is_cpu), "cpu")
        if op.without_plan and device_type in installed:  # the native core falls back to the kernel that it replaced
            return op.without_plan(*args, **kwargs)
        with _lock:
            override_for(op, device_type, fall_back=bool(op.without_plan)).install()
            installed.add(device_type)
        return overload(*args, **kwargs)

    def shapes(*args: Any, **kwargs: Any) -> Any:
        """One meta tensor, such as a weight that was never loaded, brings a call here. Its result would be garbage."""
        tensors = tensors_in([*args, *kwargs.values()])
        others = [x.device for x in tensors if x.device.type != "meta" and x.ndim]
        if others and any([x.device.type == "meta" for x in tensors]):
            raise RuntimeError(f"{op.name} needs its tensors on one device, and they are on meta and {others[0]}")
        return fake(*args, **kwargs)

    def under_vmap(*args: Any, **kwargs: Any) -> NoReturn:
        """A mapped tensor hides that it requires grad, so PyTorch's loop over the batch would lose the gradient."""
        raise RuntimeError(f"{op.name} does not work under torch.vmap; give it the whole batch, or loop over it")

    def resolved(*args: Any, **kwargs: Any) -> Any:
        """For negated and conjugated views. PyTorch's fallback expects an operator to return what it writes."""
        given = dict(zip([x.name for x in overload._schema.arguments], args)) | kwargs
        plain = tree_map_only(torch.Tensor, lambda x: x.resolve_conj().resolve_neg(), given)
        result = overload(**plain)
        for written in [x.name for x in overload._schema.arguments if x.is_write and x.name in given]:
            for view, copy in zip(tensors_in([given[written]]), tensors_in([plain[written]])):
                if view.is_neg() or view.is_conj():
                    view.copy_(copy)
        return result

    library.impl(name, resolved, "Negative")
    library.impl(name, resolved, "Conjugate")
    library.impl(name, first_call, "CompositeExplicitAutograd")
    library.impl(name, under_vmap, "FuncTorchBatched")
    torch.library.register_fake(overload, shapes, lib=library)
    return overload


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += tensors_in(value)
    return tensors


class Decorated:
    """Stands for a user's function. Like one, it is pickled by name, and a copy of a module holds the same one."""

    __qualname__: str

    def __reduce__(self) -> str:
        return self.__qualname__


def distinct(*values: Any) -> list[Any]:
    """For an autograd.Function, which torch.compile cannot give one tensor twice. A repeat becomes a view."""
    if not torch.compiler.is_dynamo_compiling():
        return list(values)
    return [
        x.view_as(x) if isinstance(x, torch.Tensor) and any([x is earlier for earlier in values[:place]]) else x
        for place, x in enumerate(values)
    ]
