"""Converts a user's `kernel[grid](...)` to a Launch, specialised as Triton's own launcher would specialise it."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from functools import cache
from importlib import import_module
from typing import Any

import torch
import triton
import triton.language as tl
from triton.backends import backends
from triton.runtime import _allocation
from triton.runtime.jit import JITCallable, KernelParam
from triton.tools.tensor_descriptor import TensorDescriptor

from tilewright.compiler.variant import FOREIGN
from tilewright.core import Descriptor, Launch, Multiple, Number, Scalar, Spec
from tilewright.core.plan import map_items
from tilewright.core.spec import ALIGNMENT
from tilewright.custom.kernel_op import gluon_types
from tilewright.custom.kernel_op.interception import Invocation

_SpecOf = Callable[[torch.Tensor], Spec]

_SCALAR_DTYPES = {
    "u1": torch.bool,
    "fp32": torch.float32,
    "fp64": torch.float64,
    **{f"i{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_OPTION_CLASSES = {"cuda": ("nvidia", "CUDAOptions"), "hip": ("amd", "HIPOptions")}


class Unsupported(NotImplementedError):
    """Only Triton's own launcher can make this launch."""


class RunTimeFloat:
    """A placeholder for a float argument in a trace. It can only be passed to a kernel."""

    def __init__(self, number: Number) -> None:
        self.number = number


def launch_of(invocation: Invocation, backend: str, spec_of: _SpecOf) -> Launch:
    kernel, grid, args, kwargs = invocation
    if kernel.is_gluon() and backend == "interpreter":
        raise Unsupported("a Gluon kernel runs only on its GPU")
    for hook in kernel.pre_run_hooks:
        hook(*args, **kwargs)
    bound = kernel.signature.bind(*args, **{name: x for name, x in kwargs.items() if name in kernel.arg_names})
    bound.apply_defaults()
    options = {name: x for name, x in for_back_end(invocation, backend).kwargs.items() if name not in kernel.arg_names}
    if unknown := options.keys() - _all_options() if backend in (*_OPTION_CLASSES, "interpreter") else ():
        raise TypeError(f"{kernel.__name__} has no parameter {min(unknown)}, and Triton has no such option")
    options["debug"] = bool(options.get("debug", kernel.debug) or triton.knobs.runtime.debug)
    if mode := triton.knobs.compilation.instrumentation_mode:
        options["instrumentation_mode"] = mode
    programs = tuple(map(operator.index, grid(dict(bound.arguments)) if callable(grid) else grid))
    if not 1 <= len(programs) <= 3 or min(programs) < 0:
        raise ValueError(f"the grid of {kernel.__name__} must be one to three sizes, none negative")
    arguments = tuple([_argument(bound.arguments[p.name], p, p.annotation_type, spec_of) for p in kernel.params])
    num_warps = options.pop("num_warps", 4)
    return Launch(kernel, programs, arguments, {}, num_warps, (*sorted(options.items()), (FOREIGN, True)))


def for_back_end(invocation: Invocation, backend: str) -> Invocation:
    """Drops the options that only another back end has, such as `waves_per_eu` on NVIDIA."""
    inapplicable = (invocation.kwargs.keys() & _options_of_others(backend)).difference(invocation.kernel.arg_names)
    if not inapplicable:
        return invocation
    return invocation._replace(kwargs={name: x for name, x in invocation.kwargs.items() if name not in inapplicable})


@contextmanager
def scratch_memory_on(device: torch.device) -> Iterator[None]:
    """Gives Triton an allocator, unless the user has set one. A kernel that makes TMA descriptors needs it."""
    if not isinstance(_allocation._allocator.get(), _allocation.NullAllocator):
        yield
        return
    token = _allocation._allocator.set(lambda size, *_: torch.empty(size, dtype=torch.int8, device=device))
    try:
        yield
    finally:
        _allocation._allocator.reset(token)


def _argument(value: Any, parameter: KernelParam, declared: str, spec_of: _SpecOf) -> Any:
    if parameter.is_constexpr or value is None or isinstance(value, tl.constexpr | JITCallable):
        return tl.constexpr(_constant(value))
    by_value = not parameter.do_not_specialize
    by_alignment = by_value and not parameter.do_not_specialize_on_alignment
    if isinstance(value, torch.Tensor):
        spec = spec_of(value)
        if declared and declared.lstrip("*k") != triton.runtime.jit.mangle_type(value).lstrip("*"):
            raise Unsupported("a kernel's annotation changes a pointer's type")
        return spec._replace(aligned=spec.aligned and by_alignment, small_storage=spec.small_storage and by_value)
    if type(value) is TensorDescriptor or gluon_types.is_descriptor(type(value)):
        if value.padding != "zero" or getattr(value, "round_f32_to_tf32", False):
            raise Unsupported("a descriptor pads with NaN or rounds to TF32")
        layout = "" if type(value) is TensorDescriptor else repr(value.layout)
        return Descriptor(
            spec_of(value.base), tuple(value.shape), tuple(value.strides), tuple(value.block_shape), layout
        )
    if isinstance(value, tuple):
        return map_items(lambda item: _argument(item, parameter, "", spec_of), value)
    if declared and declared not in _SCALAR_DTYPES:
        raise Unsupported(f"a kernel takes a number as {declared}")
    dtype = _SCALAR_DTYPES.get(declared)
    if isinstance(value, RunTimeFloat | float) and (dtype is None or dtype.is_floating_point):
        return Scalar(value.number if isinstance(value, RunTimeFloat) else float(value), dtype or torch.float32)
    if not isinstance(value, int) or not -(2**63) <= value < 2**63:
        raise Unsupported(f"a kernel takes an argument of type {value.__class__.__name__} that is not served")
    if dtype is torch.bool or (dtype and dtype.is_floating_point) or isinstance(value, bool):
        return Scalar(value, dtype or torch.bool)
    if value == 1 and by_value and dtype is None:
        return tl.constexpr(1)
    number = int(value) if dtype is None else Scalar(int(value), dtype)
    return Multiple(number, ALIGNMENT) if by_alignment and value % ALIGNMENT == 0 else number


def _constant(value: Any) -> Any:
    if isinstance(value, tl.constexpr):
        return _constant(value.value)
    if isinstance(value, RunTimeFloat):
        raise Unsupported("a float argument is a kernel's constexpr")
    if gluon_types.is_layout(type(value)):
        return gluon_types.interned(value)
    return map_items(_constant, value) if isinstance(value, tuple | list) else value


@cache
def _options_of(backend: str) -> set[str]:
    package, name = _OPTION_CLASSES[backend]
    if package not in backends:
        return set()
    return {field.name for field in fields(getattr(import_module(f"triton.backends.{package}.compiler"), name))}


@cache
def _all_options() -> set[str]:
    return set().union(*map(_options_of, _OPTION_CLASSES))


@cache
def _options_of_others(backend: str) -> set[str]:
    return _all_options() - _options_of(backend) if backend in _OPTION_CLASSES else set()
