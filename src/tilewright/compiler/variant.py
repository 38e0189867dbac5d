"""What a launch's binary is specialised on. runtime/native/variant_key.h keys binaries by the same facts."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import triton.language as tl

from tilewright.core import Descriptor, Launch, Multiple, Scalar, Spec
from tilewright.core.plan import map_items
from tilewright.core.spec import ALIGNMENT

TRITON_DTYPES = {
    torch.bool: tl.int1,
    torch.uint8: tl.uint8,
    torch.uint16: tl.uint16,
    torch.uint32: tl.uint32,
    torch.uint64: tl.uint64,
    torch.int8: tl.int8,
    torch.int16: tl.int16,
    torch.int32: tl.int32,
    torch.int64: tl.int64,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.float8_e5m2: tl.float8e5,
    torch.float8_e4m3fnuz: tl.float8e4b8,
    torch.float8_e5m2fnuz: tl.float8e5b16,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float32: tl.float32,
    torch.float64: tl.float64,
}

# How each kind of argument lies in the low bytes of its 64-bit word.
_WORD_FORMATS = {
    torch.bool: "?7x",
    **{torch.int8: "b7x", torch.int16: "h6x", torch.int32: "i4x", torch.int64: "q"},
    **{torch.uint8: "B7x", torch.uint16: "H6x", torch.uint32: "I4x", torch.uint64: "Q"},
    **{torch.float32: "f4x", torch.float64: "d"},
}

FOREIGN = "foreign"  # among a launch's options: the kernel is a user's, and is built with Triton's defaults

Path = tuple[int, ...]


class Argument(NamedTuple):
    """What a binary knows of a run-time argument."""

    dtype: torch.dtype
    pointer: bool = False
    divisor: int = 1  # of the value, or of the address
    small_storage: bool = False
    block: tuple[int, ...] = ()  # of a descriptor
    layout: str = ""  # of that block
    rounds_to_tf32: bool = False

    @property
    def word_count(self) -> int:
        """A descriptor is its address, shape and strides."""
        return 1 + 2 * len(self.block)

    @property
    def word_format(self) -> str:
        return f"{self.word_count}Q" if self.pointer else _WORD_FORMATS[self.dtype]


class Variant:
    """A kernel and all that one binary of it is specialised on."""

    def __init__(self, launch: Launch) -> None:
        if launch.num_warps.bit_count() != 1:  # the interpreter would not mind
            raise ValueError(f"num_warps must be a power of two, not {launch.num_warps}")
        self.kernel = launch.kernel
        self.num_warps = launch.num_warps
        self.options = dict(launch.options)
        self.foreign = self.options.pop(FOREIGN, False)
        self.waits = launch.pdl != "off" and "PDL" in self.kernel.arg_names  # for the kernel before it
        given = {"PDL": tl.constexpr(launch.pdl)} | dict(zip(self.kernel.arg_names, map(_describe, launch.args)))
        given |= {name: tl.constexpr(_in_triton_terms(value)) for name, value in launch.constants.items()}
        # In the kernel's order: an Argument, a constexpr, or a tuple of these.
        self.parameters: tuple[Any, ...] = tuple(given[name] for name in self.kernel.arg_names)
        self.arguments = [leaf for _, leaf in self.leaves() if isinstance(leaf, Argument)]
        self._words = struct.Struct("<" + "".join(argument.word_format for argument in self.arguments))

    def leaves(self) -> Iterator[tuple[Path, Argument | tl.constexpr]]:
        return _leaves(self.parameters, ())

    def map(
        self, on_argument: Callable[[Argument], Any], on_constant: Callable[[tl.constexpr], Any]
    ) -> tuple[Any, ...]:
        """The parameters with each leaf replaced, in order."""

        def visit(value: Any) -> Any:
            if isinstance(value, Argument):
                return on_argument(value)
            return map_items(visit, value) if isinstance(value, tuple) else on_constant(value)

        return visit(self.parameters)

    def identity(self) -> tuple[Any, ...]:
        """Cheaper than `binary_key`, but valid only in this process, and while this variant is alive."""
        parameters = self.map(lambda argument: argument, lambda constant: _identity(constant.value))
        return id(self.kernel), self.num_warps, *self.options.items(), parameters

    def unpack(self, words: bytes) -> Iterator[Any]:
        """The run-time arguments, from the words that the native module filled in. A pointer is its address."""
        return iter(self._words.unpack(words))

    def pack(self, values: Iterator[Any]) -> bytes:
        return self._words.pack(*values)


def _describe(value: Any, divisor: int = 1) -> Any:
    match value:
        case Spec():
            return Argument(value.dtype, True, ALIGNMENT if value.aligned else 1, value.small_storage)
        case Descriptor():
            return Argument(value.base.dtype, True, 1, False, value.block, value.layout, value.rounds_to_tf32)
        case Scalar():
            return Argument(value.dtype)
        case Multiple(value=Scalar(dtype=dtype)):
            return Argument(dtype, divisor=value.of)
        case Multiple():
            return _describe(value.value, value.of)
        case int():
            return Argument(torch.int32 if -(2**31) <= value < 2**31 else torch.int64, divisor=divisor)
        case tuple():
            if reserved := {"type", "values"}.intersection(getattr(value, "_fields", ())):
                raise TypeError(f"{type(value).__name__}.{min(reserved)} is hidden by an attribute of Triton's tuples")
            return map_items(lambda item: _describe(item, divisor), value)
        case None:
            return tl.constexpr(None)
        case tl.constexpr():
            return tl.constexpr(_in_triton_terms(value.value))
    raise TypeError(f"a kernel cannot take {value!r}; wrap a float in Scalar and a constant in tl.constexpr")


def _identity(constant: Any) -> Any:
    if isinstance(constant, tl.constexpr):
        return _identity(constant.value)
    if isinstance(constant, tuple):
        return tuple(map(_identity, constant))
    return repr(constant) if isinstance(constant, int | float | str) else id(constant)


def _in_triton_terms(value: Any) -> Any:
    if isinstance(value, tuple):
        return map_items(_in_triton_terms, value)
    return TRITON_DTYPES[value] if isinstance(value, torch.dtype) else value


def _leaves(values: tuple[Any, ...], path: Path) -> Iterator[tuple[Path, Any]]:
    for index, value in enumerate(values):
        if isinstance(value, Argument | tl.constexpr):
            yield (*path, index), value
        else:
            yield from _leaves(value, (*path, index))
