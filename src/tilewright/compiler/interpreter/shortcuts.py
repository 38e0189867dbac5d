"""Patches that change no result. Without them the interpreter spends half its time describing the same few types."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.semantic import TritonSemantic
from triton.runtime import interpreter

_numpy_scalar_dtype = cache(interpreter._get_np_dtype)
_describe_block, _describe_tensor = tl.block_type.__init__, tl.tensor.__init__
_broadcast_pair, _compare_dtypes = TritonSemantic.broadcast_impl_value, tl.dtype.__eq__
_ADDRESS = np.dtype(np.uint64)

# The attributes that those two constructors gave.
_blocks: dict[tuple[Any, ...], dict[str, Any]] = {}
_tensors: dict[str, dict[str, Any]] = {}


def patches() -> Iterator[tuple[Any, str, Any]]:
    yield tl.block_type, "__init__", _block
    yield tl.tensor, "__init__", _tensor
    yield tl.dtype, "__eq__", _is_same_dtype
    yield TritonSemantic, "broadcast_impl_value", _broadcast
    yield interpreter, "_get_np_dtype", _numpy_dtype
    builder = interpreter.interpreter_builder
    # Overflow checks are off in our compiled kernels too.
    yield builder, "options", replace(builder.options, sanitize_overflow=False)


def _block(self: tl.block_type, element_ty: tl.dtype, shape: Any) -> None:
    sizes = [size.value if type(size) is tl.constexpr else size for size in shape]
    if not all([type(size) is int for size in sizes]):  # for Triton to refuse
        return _describe_block(self, element_ty, shape)
    key = (str(element_ty), *sizes)
    if key not in _blocks:
        _describe_block(self, element_ty, shape)
        _blocks[key] = vars(self).copy()
    self.__dict__ = _blocks[key].copy()


def _tensor(self: tl.tensor, handle: Any, type: tl.dtype) -> None:
    if type.name not in _tensors:
        _describe_tensor(self, None, type)
        _tensors[type.name] = vars(self).copy()
    self.__dict__ = _tensors[type.name].copy()
    self.handle = handle


def _is_same_dtype(self: tl.dtype, other: Any) -> bool:
    return self.name == other.name if type(other) is tl.dtype else _compare_dtypes(self, other)


def _broadcast(self: Any, x: tl.tensor, y: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    if x.type.is_block() and y.type.is_block() and x.type.shape.values == y.type.shape.values:
        return x, y
    return _broadcast_pair(self, x, y)


def _numpy_dtype(dtype: tl.dtype) -> np.dtype[Any]:
    return _ADDRESS if dtype.scalar.is_ptr() else _numpy_scalar_dtype(dtype.scalar)
