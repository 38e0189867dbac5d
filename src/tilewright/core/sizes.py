"""Sizes that record what a planner does with them, so that its plan can serve other sizes.

A planner needs no change to be traced. Arithmetic becomes an instruction, and a comparison becomes a guard that later
calls must pass. `int(size)` guards the value itself, which suits a head size and wastes the trace on a length.
A Size cannot be hashed, so none can enter a cache and outlive its trace.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from typing import Any

import numpy as np

_LIMIT = 2**63  # of a register


class Opcode(IntEnum):
    """runtime/native/general.h has the same list. The operands `a` and `b` are registers, unless said."""

    INPUT = 0  # `a` counts the call's sizes, strides and SymInts
    CONSTANT = 1  # `b` is the value
    GUARD = 2  # `b` is the value that register `a` must hold
    ADD = 3
    SUBTRACT = 4
    MULTIPLY = 5
    FLOOR_DIVIDE = 6
    MODULO = 7
    BIT_OR = 8
    MINIMUM = 9
    LESS = 10
    EQUAL = 11
    BIT_LENGTH = 12
    FITS_INT32 = 13
    FLOAT32_RATIO = 14  # the bits of a / b
    FLOAT64_RATIO = 15


_UFUNCS: dict[Opcode, Callable[[Any, Any], Any]] = {
    Opcode.ADD: np.add,
    Opcode.SUBTRACT: np.subtract,
    Opcode.MULTIPLY: np.multiply,
    Opcode.FLOOR_DIVIDE: np.floor_divide,
    Opcode.MODULO: np.mod,
    Opcode.BIT_OR: np.bitwise_or,
    Opcode.MINIMUM: np.minimum,
    Opcode.LESS: np.less,
    Opcode.EQUAL: np.equal,
    Opcode.BIT_LENGTH: lambda a, _: np.frexp(a)[1],
}


class Trace:
    """A straight-line program. Each instruction's index is the register that holds its result."""

    def __init__(self) -> None:
        self._registers: dict[tuple[Opcode, int, int], int] = {}  # so a repeated instruction is recorded once
        self._inputs = 0

    @property
    def program(self) -> list[tuple[Opcode, int, int]]:
        return list(self._registers)

    def input(self, value: int) -> Size:
        self._inputs += 1
        return Size(self, self.emit(Opcode.INPUT, self._inputs - 1), value)

    def emit(self, opcode: Opcode, a: int, b: int = 0) -> int:
        return self._registers.setdefault((opcode, a, b), len(self._registers))

    def register(self, x: Size | int) -> int:
        if type(x) is Size:
            return x.register
        if not -_LIMIT <= x < _LIMIT:
            raise OverflowError("a register holds 64 bits")
        return self.emit(Opcode.CONSTANT, 0, int(x))

    def passes(self, inputs: np.ndarray) -> np.ndarray:
        """For each column of `inputs`, whether it passes every guard."""
        registers: list[Any] = []
        passed = np.ones(inputs.shape[1], bool)
        for opcode, a, b in self._registers:
            if opcode is Opcode.GUARD:
                passed &= registers[a] == b
            if opcode in _UFUNCS:
                with np.errstate(all="ignore"):  # a column that has failed a guard may divide by zero
                    registers.append(_UFUNCS[opcode](registers[a], registers[b]))
            else:
                registers.append(inputs[a] if opcode is Opcode.INPUT else b)
        return passed

    def guard(self, opcode: Opcode, a: Size | int, b: Size | int, value: Any) -> Any:
        """Returns `value`, and serves only the calls for which the instruction gives it."""
        self.emit(Opcode.GUARD, self.emit(opcode, self.register(a), self.register(b)), int(value))
        return value


@dataclass(frozen=True, eq=False)
class Ratio:
    """`a / b`, which can only be the source of a Scalar. Any other use of it raises."""

    numerator: Size | int
    denominator: Size | int

    __eq__ = __bool__ = __hash__ = None  # type: ignore[assignment]


def _arithmetic(opcode: Opcode, function: Callable[[Any, Any], Any], identity: int | None) -> tuple[Any, Any]:
    """An operator and its reflection."""
    commutes = opcode in (Opcode.ADD, Opcode.MULTIPLY, Opcode.BIT_OR)

    def forward(a: Size, b: Any) -> Any:
        if type(b) is Size:
            return Size(a.trace, a.trace.emit(opcode, a.register, b.register), function(a.value, b.value))
        if not isinstance(b, int):
            return function(int(a), b)
        if b == identity:
            return a
        return Size(a.trace, a.trace.emit(opcode, a.register, a.trace.register(b)), function(a.value, b))

    def reflected(b: Size, a: Any) -> Any:
        if not isinstance(a, int):
            return function(a, int(b))
        if commutes:
            return forward(b, a)
        return Size(b.trace, b.trace.emit(opcode, b.trace.register(a), b.register), function(a, b.value))

    return forward, reflected


class Size:
    """An integer with today's value. It is no subclass of int, whose value C code would read with no guard."""

    __slots__ = ("register", "trace", "value")
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, trace: Trace, register: int, value: int) -> None:
        self.trace, self.register, self.value = trace, register, value

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int  # for `isinstance`

    __add__, __radd__ = _arithmetic(Opcode.ADD, operator.add, 0)
    __sub__, __rsub__ = _arithmetic(Opcode.SUBTRACT, operator.sub, 0)
    __mul__, __rmul__ = _arithmetic(Opcode.MULTIPLY, operator.mul, 1)
    __floordiv__, __rfloordiv__ = _arithmetic(Opcode.FLOOR_DIVIDE, operator.floordiv, 1)
    __mod__, __rmod__ = _arithmetic(Opcode.MODULO, operator.mod, None)
    __or__, __ror__ = _arithmetic(Opcode.BIT_OR, operator.or_, 0)

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __truediv__(self, other: Any) -> Any:
        return Ratio(self, other) if isinstance(other, int) else int(self) / other

    def __rtruediv__(self, other: Any) -> Any:
        return Ratio(other, self) if isinstance(other, int) else other / int(self)

    def __pow__(self, exponent: Any) -> Any:
        return int(self) ** exponent

    def __neg__(self) -> Size:
        return 0 - self

    def __abs__(self) -> Size:
        return -self if self < 0 else self

    def __ceil__(self) -> Size:
        return self

    def __index__(self) -> int:
        self.trace.emit(Opcode.GUARD, self.register, self.value)
        return self.value

    def __repr__(self) -> str:
        return repr(int(self))

    def bit_length(self) -> int:
        return self.trace.guard(Opcode.BIT_LENGTH, self, self, self.value.bit_length())

    def __bool__(self) -> bool:
        return not self == 0  # noqa: SIM201 (`!=` is defined by `==`)

    def __eq__(self, other: object) -> bool:
        if type(other) is Size:
            return other.register == self.register or self._compare(Opcode.EQUAL, other, self.value == other.value)
        if isinstance(other, int):
            return -_LIMIT <= other < _LIMIT and self._compare(Opcode.EQUAL, other, self.value == other)
        return int(self) == other if isinstance(other, float) else NotImplemented

    def __lt__(self, other: Any) -> bool:
        if type(other) is Size:
            return self._compare(Opcode.LESS, other, self.value < other.value)
        if not -_LIMIT <= other < _LIMIT:
            return self.value < other
        return self._compare(Opcode.LESS, math.ceil(other), self.value < other)

    def __le__(self, other: Any) -> bool:
        if type(other) is Size:
            return not other < self
        return self < math.floor(other) + 1 if math.isfinite(other) else self.value <= other

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __ge__(self, other: Any) -> bool:
        return not self < other

    def _compare(self, opcode: Opcode, other: Size | int, outcome: bool) -> bool:
        return self.trace.guard(opcode, self, other, outcome)


def minimum(a: Any, b: Any) -> Any:
    """`min` of two integers. The built-in compares them, so a general plan would serve only one of the outcomes."""
    if type(a) is not Size and type(b) is not Size:
        return a if a < b else b
    trace = a.trace if type(a) is Size else b.trace
    value = min([x.value if type(x) is Size else x for x in (a, b)])
    return Size(trace, trace.emit(Opcode.MINIMUM, trace.register(a), trace.register(b)), value)


def maximum(a: Any, b: Any) -> Any:
    return -minimum(-a, -b)


def are_multiples(of: int, *values: int) -> bool:
    """`of` is a power of two. This is one guard, where `math.gcd` would guard every value."""
    return reduce(operator.or_, values, 0) % of == 0
