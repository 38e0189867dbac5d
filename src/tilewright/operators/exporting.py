"""Keeps a function's gradient in an exported program.

torch.export records what an autograd.Function's forward calls, and drops its backward. So while
it runs, a function calls an operator in `torch.ops.tilewright_exported` that stands for the
whole of it. Other calls do not, because an autograd kernel in Python costs microseconds.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from types import NoneType
from typing import Any, Literal, TypeVar, cast, get_args, get_origin

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from tilewright.operators.library import distinct

_Function = TypeVar("_Function", bound=Callable[..., Any])
_SCHEMA_TYPES = {Tensor: "Tensor", bool: "bool", int: "SymInt", float: "float", str: "str", torch.dtype: "ScalarType"}

_library = torch.library.Library("tilewright_exported", "FRAGMENT")


def is_exporting() -> bool:
    """In torch 2.11, `torch.compiler.is_exporting()` is true under torch.compile as well."""
    return torch.compiler._is_exporting_flag


def exported(name: str, schema: str, function: Callable[..., Any]) -> OpOverload:
    """The operator that runs `function`, which chooses between an autograd.Function and a plain operator."""
    _library.define(name + schema)
    overload = getattr(torch.ops.tilewright_exported, name).default

    def above_autograd(*args: Any, **kwargs: Any) -> Any:
        if torch.is_grad_enabled() and any([getattr(x, "requires_grad", False) for x in tree_leaves((args, kwargs))]):
            return function(*args, **kwargs)
        with torch._C._AutoDispatchBelowAutograd():  # so that `run_decompositions` leaves it whole
            return overload(*args, **kwargs)

    _library.impl(name, above_autograd, "Autograd")
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(overload, function, lib=_library)
    return overload


def exportable(function: _Function) -> _Function:
    """For a function whose annotations make a schema, and which returns a tensor or a tuple of several."""
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    positional = [_declared(p) for p in parameters if p.kind is not p.KEYWORD_ONLY]
    keywords = [_declared(p) for p in parameters if p.kind is p.KEYWORD_ONLY]
    # No type of a schema is both a number and a tensor, so such a keyword has a twin for the tensor.
    twins = {p.name: f"{p.name}_tensor" for p in parameters if Tensor in get_args(p.annotation)[1:]}
    keywords += [f"Tensor? {twin}=None" for twin in twins.values()]
    schema = f"({', '.join(positional + ['*'] * bool(keywords) + keywords)}) -> Tensor[]"

    def listed(*args: Any, **kwargs: Any) -> list[Tensor]:
        tensors = {name: kwargs.pop(twin) for name, twin in twins.items() if twin in kwargs}
        return tree_leaves(function(*args, **kwargs | tensors))

    operator = exported(function.__name__, schema, listed)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if not is_exporting():
            if is_dynamo_compiling():
                values = distinct(*args, *kwargs.values())
                return function(*values[: len(args)], **dict(zip(kwargs, values[len(args) :])))
            return function(*args, **kwargs)
        results = operator(*args, **{twins.get(k, k) if isinstance(x, Tensor) else k: x for k, x in kwargs.items()})
        return results[0] if len(results) == 1 else tuple(results)

    return cast(_Function, call)


def _declared(parameter: inspect.Parameter) -> str:
    kind, *rest = get_args(parameter.annotation) or [parameter.annotation]
    if get_origin(parameter.annotation) is Literal:
        kind = type(kind)
    default = "" if parameter.default is parameter.empty else f"={parameter.default!r}"
    return f"{_SCHEMA_TYPES[kind]}{'?' * (NoneType in rest)} {parameter.name}{default}"
