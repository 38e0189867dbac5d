"""A plan: buffers and a straight list of launches, with no branch, callback or tensor in it.

runtime/native/records.h declares the same fields for the native module.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple

import torch

from tilewright.core.dtypes import short_name
from tilewright.core.spec import Number, Shape, Spec

Result = Spec | list[Spec] | int | None  # None is an undefined tensor


class Drawn(NamedTuple):
    """One of the three words that say where a call's random numbers start. See runtime/native/generator.h."""

    part: int


class Scalar(NamedTuple):
    """A kernel argument of a declared width. No kernel is specialised on its value."""

    source: Number | Drawn | float
    dtype: torch.dtype  # bool, int32, int64, float32 or float64


class Multiple(NamedTuple):
    """An int, or the ints in a tuple of arguments, that the compiler may take to be multiples of `of`."""

    value: int | tuple[Any, ...]
    of: int  # a power of two


class Descriptor(NamedTuple):
    """A tensor that the kernel reads or writes by TMA, a block at a time. What lies outside it reads as zero."""

    base: Spec  # aligned
    shape: Shape  # each size in [1, 2**31)
    strides: Shape  # the last is 1, and the others are multiples of 16 bytes
    block: Shape
    layout: str = ""  # of a block in shared memory, as Gluon spells it, where it is not the default
    rounds_to_tf32: bool = False  # as it loads float32


class Bound(NamedTuple):
    """The values of a number that the plan serves. Any other sends that one call to PyTorch."""

    number: Number
    low: float
    high: float
    allow_nonfinite: bool


class Launch(NamedTuple):
    """One Triton kernel.

    An argument is a Spec (a pointer), a Scalar, an int (32 bits if it fits, and never specialised), a Multiple,
    a Descriptor, a `tl.constexpr`, None, or a tuple or NamedTuple of these. `constants` are the kernel's constexpr
    parameters by name, where a torch dtype stands for Triton's. Constants other than numbers, strings and
    tuples are told apart by identity.

    A kernel may read, unpack and build a NamedTuple, pass it to a function, return it and carry it through a loop.
    Triton sets these limits:
    - There are no methods or properties, not even `_replace`, and no field may be named `type` or `values`.
    - Assigning or returning one turns its constexpr numbers into tensors, and fails on a string, dtype or function.
      Pass such a record straight to a call, and read a field with `BLOCK: tl.constexpr = tile.block`.
    - Triton 3.6 cannot return one that holds None, or pass on a tuple that is nested in one of `constants`.
    - A device function is specialised on its arguments' types but not on their field names. Within one kernel, never
      give one parameter two classes that put a name at different positions.
    """

    kernel: Any
    grid: tuple[int, ...]
    args: tuple[Any, ...]
    constants: dict[str, Any]
    num_warps: int
    options: tuple[tuple[str, int], ...] = ()  # for Triton's back end, such as num_stages
    # Dependent launch. With "release" the next kernel's programs may be scheduled once this one's have waited, and with
    # "early" once they have started. That is safe only where the next kernel is known to wait: inside one plan, or
    # inside a graph of ours.
    pdl: Literal["off", "wait", "release", "early"] = "off"

    @property
    def arguments(self) -> dict[str, Any]:
        """`args` by the names of the kernel's parameters."""
        return dict(zip(self.kernel.arg_names, self.args))


class Plan(NamedTuple):
    buffers: list[Spec]  # to allocate or, where the slot is an empty `out=` tensor's, to resize
    bounds: list[Bound]
    launches: list[Launch]
    results: tuple[Result, ...]  # one for each return of the schema
    random_words: int = 0  # that it takes from each of the generator's subsequences
    awaited: Spec | None = None  # an integer that the host reads, for the planner to plan the next stage with

    def __str__(self) -> str:
        lines = [f"require {b.low} <= {_show(b.number)} <= {b.high}" for b in self.bounds]
        lines += [f"{_show(s)} = empty({_show(s.dtype)}{list(s.shape)}, strides={s.strides})" for s in self.buffers]
        for launch in self.launches:
            settings = {**launch.constants, "num_warps": launch.num_warps, **dict(launch.options)}
            words = [*map(_show, launch.args), *(f"{name}={_show(value)}" for name, value in settings.items())]
            lines.append(f"{launch.kernel.__name__}{list(launch.grid)}({', '.join(words)})")
        end = f"read {_show(self.awaited)}" if self.awaited else f"return {_show(self.results)}"
        return "\n".join([*lines, end])


def map_items(function: Callable[[Any], Any], items: Iterable[Any]) -> tuple[Any, ...]:
    """The results as a tuple, or as a named tuple of the same class as `items`."""
    results = map(function, items)
    return items._make(results) if hasattr(items, "_make") else tuple(results)


def dtypes_in(value: Any) -> Iterator[torch.dtype]:
    """Every dtype that a launch's arguments or constants have or name."""
    match value:
        case torch.dtype():
            yield value
        case Spec() | Scalar():
            yield value.dtype
        case Descriptor():
            yield value.base.dtype
        case tuple():
            for item in value:
                yield from dtypes_in(item)
        case int() if not -(2**31) <= value < 2**31:
            yield torch.int64
        case object(value=constant):  # a tl.constexpr
            yield from dtypes_in(constant)


def _show(value: Any) -> str:
    match value:
        case Spec():
            return f"t{value.slot}+{value.offset}" if value.offset else f"t{value.slot}"
        case Number():
            return f"1/n{value.slot}" if value.inverted else f"n{value.slot}"
        case Scalar():
            return f"{_show(value.dtype)}({_show(value.source)})"
        case Multiple():
            return _show(value.value)
        case Descriptor():
            return f"tma({_show(value.base)}, block={list(value.block)})"
        case tuple() | list():
            return f"({', '.join(map(_show, value))})"
        case torch.dtype():
            return short_name(value)
    return getattr(value, "__name__", None) or str(value)
