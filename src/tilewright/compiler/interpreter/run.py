"""Runs a variant on CPU memory through Triton's interpreter.

TRITON_INTERPRET=1 would break every later compile in the process. Instead the language is swapped for the
length of one launch, so that the same kernel can be interpreted and compiled in turn.
"""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime import interpreter
from triton.runtime.jit import JITFunction

from tilewright.compat import disable_torch_function
from tilewright.compiler.interpreter import fixes, shortcuts
from tilewright.compiler.lock import LANGUAGE_LOCK
from tilewright.compiler.variant import TRITON_DTYPES, Argument, Variant
from tilewright.compiler.workarounds.target_info import answering_for

_ABSENT = object()
Patch = tuple[Any, str, Any]


def interpret(variant: Variant, grid: tuple[int, int, int], words: bytes) -> None:
    values = variant.unpack(words)
    builder = interpreter.interpreter_builder
    with _interpreted_language(), np.errstate(all="ignore"), disable_torch_function():
        parameters = variant.map(lambda argument: _parameter(argument, values), lambda constant: constant.value)
        outer = dict(vars(builder))  # the interpreter calls torch, which may bring it back here
        builder.set_grid_dim(*grid)
        try:
            for program in itertools.product(*map(range, grid)):
                builder.set_grid_idx(*program)
                variant.kernel(*parameters)
        finally:
            vars(builder).update(outer)


def _parameter(argument: Argument, words: Iterator[Any]) -> Any:
    base = _scalar(argument, next(words))
    if not argument.block:
        return base
    shape, strides = (
        [_scalar(Argument(dtype), next(words)) for _ in argument.block] for dtype in (torch.int32, torch.int64)
    )
    handle = interpreter.interpreter_builder.create_make_tensor_descriptor(
        base.handle,
        [x.handle for x in shape],
        [x.handle for x in strides],
        list(argument.block),
        False,
        ir.PADDING_OPTION.PAD_ZERO,
    )
    return tl.tensor_descriptor(handle, shape, strides, tl.block_type(base.dtype.element_ty, list(argument.block)))


def _scalar(argument: Argument, value: Any) -> tl.tensor:
    if argument.divisor > 1 and value % argument.divisor:  # a GPU would fault, or read the wrong memory
        raise AssertionError(f"the plan promised a multiple of {argument.divisor}, and passed {value}")
    dtype = TRITON_DTYPES[argument.dtype]
    if argument.pointer:
        dtype = tl.pointer_type(dtype)
    return tl.tensor(interpreter.TensorHandle(np.array([value], interpreter._get_np_dtype(dtype)), dtype), dtype)


@contextmanager
def _interpreted_language() -> Iterator[None]:
    with LANGUAGE_LOCK:
        patches = _patches()
        originals = [(owner, name, vars(owner).get(name, _ABSENT)) for owner, name, _ in patches]
        _swaps()  # while the language is still Triton's
        try:
            _apply(patches)
            with answering_for(None):
                yield
        finally:
            _apply(originals)


def _apply(patches: list[Patch]) -> None:
    for owner, name, value in patches:
        if value is not _ABSENT:
            setattr(owner, name, value)
        elif name in vars(owner):
            delattr(owner, name)


@cache
def _patches() -> list[Patch]:
    """Triton's own swaps, recorded once because finding them takes milliseconds, and then ours."""
    # Triton swaps the language modules that it finds among a function's globals.
    scope = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    swaps = {(id(owner), name): (owner, name, vars(owner)[name]) for owner, name, _ in scope._changes}
    scope.restore()
    for owner, name, value in [
        (JITFunction, "__call__", _call),
        (interpreter.InterpretedFunction, "__call__", _call),
        *fixes.patches(),
        *shortcuts.patches(),
    ]:
        swaps[id(owner), name] = (owner, name, value)
    return list(swaps.values())


@cache
def _swaps() -> dict[int, Any]:
    """The interpreter's functions, by the id of those that they stand in for."""
    return {id(vars(owner)[name]): value for owner, name, value in _patches() if callable(vars(owner).get(name))}


def _call(self: Any, *args: Any, **kwargs: Any) -> Any:
    return _rewritten(self.fn)(*args, **kwargs)


@cache
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    """With the compiler's rule that an assigned number becomes a tensor."""
    rewritten = interpreter.FunctionRewriter(function).rewrite_ast()
    # Rewriting loses a closure, and the swaps miss a name that was imported from the language.
    closure = dict(inspect.getclosurevars(function).nonlocals)
    named = {name: function.__globals__.get(name) for name in function.__code__.co_names} | closure
    swapped = {name: _swaps()[id(value)] for name, value in named.items() if id(value) in _swaps()}
    if not closure and not swapped:
        return rewritten
    scope = function.__globals__ | closure | swapped
    return FunctionType(rewritten.__code__, scope, argdefs=rewritten.__defaults__)
