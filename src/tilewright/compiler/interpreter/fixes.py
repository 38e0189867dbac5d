"""Where Triton's interpreter differs from a GPU, or lacks what a GPU has."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle
from triton.runtime.jit import JITCallable

from tilewright.compiler.variant import TRITON_DTYPES
from tilewright.core.plan import map_items

_cast = InterpreterBuilder.cast_impl
_binary = InterpreterBuilder.binary_op
_to_tensor = TritonSemantic.to_tensor


def _from_torch(function: Callable[..., torch.Tensor]) -> Callable[..., np.ndarray]:
    return lambda *arrays: function(*(torch.from_numpy(np.array(array)) for array in arrays)).numpy()


_LIBDEVICE: dict[str, Callable[..., np.ndarray]] = {
    **{
        name: getattr(np, name)
        for name in (
            *("abs", "ceil", "copysign", "cos", "cosh", "exp", "exp2", "expm1", "floor", "fmod", "hypot"),
            *("isinf", "isnan", "log", "log10", "log1p", "log2", "nextafter", "rint", "signbit", "sin"),
            *("sinh", "sqrt", "tan", "tanh", "trunc"),
        )
    },
    **{f"a{name}": getattr(np, f"arc{name}") for name in ("cos", "cosh", "sin", "sinh", "tan", "tan2", "tanh")},
    **{name: _from_torch(getattr(torch.special, name)) for name in ("erf", "erfc", "erfcx", "erfinv")},
    "cyl_bessel_i0": _from_torch(torch.i0),
    "fast_dividef": np.divide,
    "fast_expf": np.exp,
    "lgamma": _from_torch(torch.lgamma),
    "nearbyint": np.rint,
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


def patches() -> Iterator[tuple[Any, str, Any]]:
    yield InterpreterBuilder, "cast_impl", _cast_with_bfloat16
    yield InterpreterBuilder, "binary_op", _binary_as_on_a_gpu
    yield (InterpreterBuilder, "get_bf16", lambda self, value: self.cast_impl(self.get_fp32(value), tl.bfloat16))
    yield InterpreterBuilder, "create_minnumf", lambda self, x, y: self.binary_op(x, y, np.fmin)
    yield InterpreterBuilder, "create_maxnumf", lambda self, x, y: self.binary_op(x, y, np.fmax)
    yield InterpreterBuilder, "create_ashr", lambda self, x, y: self.binary_op(x, y, np.right_shift)
    yield InterpreterBuilder, "create_dot", _dot
    yield TritonSemantic, "to_tensor", _assigned
    yield tl.tensor, "__index__", lambda self: int(self.handle.data.item())
    yield interpreter.ReduceOps, "generic_reduce", _reduce_by_halves
    yield tl, "device_assert", _device_assert
    for name, function in vars(libdevice).items():
        if getattr(function, "__module__", None) == libdevice.__name__:
            yield libdevice, name, _library_function(name)


def _assigned(self: Any, value: Any, check_type: bool = True) -> Any:
    """The interpreter calls this unchecked on every assigned value. The compiler also converts a record's fields."""

    def convert(item: Any) -> Any:
        if isinstance(item, tuple):
            return map_items(convert, item)
        return _to_tensor(self, item, isinstance(item, str | tl.dtype | JITCallable))  # which raise, as when compiled

    if check_type or not isinstance(value, tuple) or not hasattr(value, "_fields"):
        return _to_tensor(self, value, check_type)
    return convert(value)


def _reduce_by_halves(self: Any, inputs: tuple[tl.tensor, ...]) -> list[tl.tensor]:
    """The interpreter calls a custom combine step once for each element."""
    state, axis = self.unravel(inputs, self.axis)
    while state[0].handle.data.shape[axis] > 1:
        halves = [np.split(x.handle.data, 2, axis) for x in state]
        combined = self.combine_fn(
            *(self.to_tensor(pair[side], x.dtype) for side in (0, 1) for pair, x in zip(halves, state))
        )
        state = combined if isinstance(combined, tuple) else (combined,)
    kept = (1,) * len(inputs[0].shape) if self.axis is None else state[0].handle.data.shape
    return [
        self.to_tensor(x.handle.data.reshape(kept) if self.keep_dims else x.handle.data.squeeze(axis), x.dtype)
        for x in state
    ]


def _dot(self: Any, x: TensorHandle, y: TensorHandle, accumulator: TensorHandle, *_: Any) -> TensorHandle:
    """The interpreter multiplies bfloat16's raw bits. In float64, the order that BLAS picks does not show."""
    total = np.matmul(_as_float64(x), _as_float64(y)) + accumulator.data
    return TensorHandle(total.astype(accumulator.data.dtype), accumulator.dtype.scalar)


def _as_float64(x: TensorHandle) -> np.ndarray:
    dtype = next(ours for ours, theirs in TRITON_DTYPES.items() if theirs == x.dtype.scalar)
    bits = torch.from_numpy(np.array(x.data, order="C").view(np.uint8))
    return bits.view(dtype).double().numpy()


def _device_assert(condition: tl.tensor, message: str = "", mask: tl.tensor | None = None) -> None:
    """The interpreter skips assertions."""
    if not np.all(condition.handle.data | (mask is not None and ~mask.handle.data)):
        raise RuntimeError(f"device-side assert triggered: {message}")


def _cast_with_bfloat16(self: Any, source: TensorHandle, destination: tl.dtype) -> TensorHandle:
    """The interpreter holds bfloat16 as uint16. It truncates, and converts integers to the raw bits."""
    if source.dtype.scalar == tl.bfloat16:
        source = TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if destination.scalar != tl.bfloat16:
        return _cast(self, source, destination)
    values = source.data.astype(np.float32)
    bits = values.view(np.uint32)
    nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    return TensorHandle(np.where(np.isnan(values), 0x7FFF, nearest_even).astype(np.uint16), tl.bfloat16)


def _binary_as_on_a_gpu(self: Any, x: TensorHandle, y: TensorHandle, operation: Any) -> TensorHandle:
    if x.dtype.scalar == tl.int1 and operation in (np.add, np.subtract):
        operation = np.not_equal  # one bit wraps on a GPU
    bfloat16 = x.dtype.scalar == tl.bfloat16
    if bfloat16:
        x, y = self.cast_impl(x, tl.float32), self.cast_impl(y, tl.float32)
    result = _binary(self, x, y, operation)
    if result.data.dtype == np.bool_:  # the interpreter labels a comparison with its operands' dtype
        return TensorHandle(result.data, tl.int1)
    return self.cast_impl(result, tl.bfloat16) if bfloat16 else result


def _library_function(name: str) -> Callable[..., tl.tensor]:
    def call(*args: Any) -> tl.tensor:
        if name not in _LIBDEVICE:
            raise NotImplementedError(f"the interpreter has no libdevice.{name}; run this formula on a GPU")
        tensors = [interpreter.interpreter_semantic.to_tensor(arg) for arg in args]
        dtype = tensors[0].dtype
        if any(tensor.dtype != dtype for tensor in tensors) or dtype not in (tl.float32, tl.float64):
            raise TypeError(f"libdevice.{name} takes float32 or float64, not {[str(t.dtype) for t in tensors]}")
        result = _LIBDEVICE[name](*(tensor.handle.data for tensor in tensors))
        if result.dtype == np.bool_:
            dtype = tl.int1
        is_block = any(tensor.type.is_block() for tensor in tensors)
        return tl.tensor(TensorHandle(result, dtype), tl.block_type(dtype, list(result.shape)) if is_block else dtype)

    return call
