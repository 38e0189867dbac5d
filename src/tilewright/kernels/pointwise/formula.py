"""Turns a scalar formula into a tensor operator: type promotion, broadcasting and output handling."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any, NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl

from tilewright.core import Decline, Number, Planner, Scalar, Spec, dtypes
from tilewright.core.layout import broadcast_shape, may_overlap_itself, result_strides
from tilewright.core.spec import Shape
from tilewright.kernels.pointwise import tiling

# A formula's annotations give each parameter its role. Triton sees all of them as tensors, with 16-bit floats widened
# to float32. A `tl.constexpr` parameter is a compile-time argument, and one named DTYPE receives the promoted dtype.
Value: TypeAlias = tl.tensor  # a tensor or number that takes part in type promotion
Param: TypeAlias = tl.tensor  # a number outside promotion that must fit the promoted dtype, such as `alpha`
Fill: TypeAlias = tl.tensor  # a number or 0-d tensor outside promotion that is converted to the promoted dtype
Mask: TypeAlias = tl.tensor  # a bool tensor, which stays bool


class Promote(Enum):
    COMMON = "to the common dtype"
    FLOAT = "to the common dtype, or the default float if that is not a float"
    NONE = "not at all: every tensor, `out=` included, has one dtype"


class Typing(NamedTuple):
    """The outcome of type promotion. It depends only on the arguments' dtypes, so it is cached."""

    results: tuple[torch.dtype, ...]
    inputs: tuple[torch.dtype, ...]  # the dtype that each input is rounded to
    must_fit: tuple[tuple[int, torch.dtype], ...]  # (argument position, dtype) of each number to range-check
    statics: tuple[tl.constexpr, ...] = ()  # compile-time arguments, passed after those that the caller gives


class InPlace(NamedTuple):
    """The destination of an in-place form, which unlike an `out=` tensor is never resized."""

    tensor: Spec


Destination = Spec | InPlace | None


class Formula:
    """A scalar formula and its dtype rules. Calling it plans the operator: `add(p, x, y, alpha, out=None)`."""

    def __init__(
        self,
        function: Callable[..., Any],
        accepts: frozenset[torch.dtype] = dtypes.ALL,
        promote: Promote = Promote.COMMON,
        *,
        returns: Sequence[torch.dtype | None] = (None,),
        exact_numbers: bool = False,
        casts_out: bool = True,
    ) -> None:
        """
        accepts: the promoted dtypes that are served.
        returns: each result's dtype, with None for the promoted one.
        exact_numbers: numbers keep float32 precision beside 16-bit floats, and wrap beside integers.
            Otherwise they are rounded to the promoted dtype, which they must fit.
        casts_out: `out=` may have another dtype, if the result can be cast to it.
        """
        self.jit = triton.jit(function)
        self._accepts = accepts
        self._promote = promote
        self._returns = returns
        self._exact_numbers = exact_numbers
        self._casts_out = casts_out and promote is not Promote.NONE
        parameters = inspect.signature(function).parameters
        self._roles = [p.annotation for p in parameters.values() if p.annotation != "tl.constexpr"]
        if not all([isinstance(role, str) for role in self._roles]):
            raise TypeError(
                f"{function.__name__} needs annotations, in a file with `from __future__ import annotations`"
            )
        self._takes_dtype = "DTYPE" in parameters
        self._typings: dict[tuple[Any, ...], Typing] = {}

    def __call__(
        self, p: Planner, *args: Any, out: Destination | tuple[Spec, ...] = None, strides: Shape | None = None
    ) -> Any:
        """`strides` overrides the layout of a new result, which by default is the one that TensorIterator gives."""
        inputs = args[: len(self._roles)]
        key = (p.policy.default_dtype, *map(kind_of, inputs))
        typing = self._typings.get(key)
        if typing is None:
            typing = self._typings[key] = self._type(inputs, p.policy.default_dtype)
        statics = typing.statics
        if len(args) > len(inputs):
            statics = (*map(tl.constexpr, args[len(inputs) :]), *statics)
        outputs = apply(p, self.jit, typing, inputs, statics, out, strides, casts_out=self._casts_out)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _type(self, inputs: Sequence[Any], default_dtype: torch.dtype) -> Typing:
        require_dtypes([x for x in inputs if isinstance(x, Spec | Number)], dtypes.ALL)
        values = [x for x, role in zip(inputs, self._roles) if role == "Value" and kind_of(x)]
        common = self._promoted(values, default_dtype)
        compute = dtypes.compute_dtype(common)
        rounded_to, must_fit = [], []
        for position, (x, role) in enumerate(zip(inputs, self._roles)):
            if role == "Mask":
                if x.dtype is not torch.bool:
                    raise Decline("the mask is not a bool tensor")
                rounded_to.append(torch.bool)
            elif isinstance(x, Spec):
                rounded_to.append(common)
            elif not isinstance(x, Number):  # a Python constant that the planner supplies
                rounded_to.append(compute)
            elif role == "Param":
                if not dtypes.can_cast(x.dtype, common) or (x.dtype is torch.bool and common is not torch.bool):
                    raise Decline("a scalar argument is of another kind than the tensors")
                rounded_to.append(compute)
                must_fit.append((position, common))
            elif self._exact_numbers and role == "Value":
                rounded_to.append(compute)
            else:
                rounded_to.append(common)
                must_fit.append((position, common))
        results = tuple(dtype or common for dtype in self._returns)
        statics = (tl.constexpr(common),) if self._takes_dtype else ()
        may_overflow = [(at, dtype) for at, dtype in must_fit if not dtypes.always_fits(inputs[at].dtype, dtype)]
        return Typing(results, tuple(rounded_to), tuple(may_overflow), statics)

    def _promoted(self, values: Sequence[Spec | Number], default_dtype: torch.dtype) -> torch.dtype:
        common = dtypes.promote(values, default_dtype)
        if self._promote is Promote.FLOAT and not common.is_floating_point:
            common = default_dtype
        if self._promote is Promote.NONE and any(
            x.dtype is not common and (isinstance(x, Spec) or not x.wrapped) for x in values
        ):
            raise Decline("the tensors' dtypes differ")
        if common not in self._accepts:
            raise Decline(f"{dtypes.short_name(common)} is not served")
        return common


def formula(*args: Any, **options: Any) -> Callable[[Callable[..., Any]], Formula]:
    """Decorator form of Formula."""
    return lambda function: Formula(function, *args, **options)


def kind_of(x: Any) -> tuple[Any, ...] | None:
    """The properties of an argument that affect type promotion, as a cache key."""
    if type(x) is Spec:
        return x.dtype, not x.shape
    return (x.dtype, x.wrapped, None) if type(x) is Number else None


def require_dtypes(operands: Sequence[Spec | Number], served: frozenset[torch.dtype]) -> None:
    for operand in operands:
        if operand.dtype not in served:
            raise Decline(f"{dtypes.short_name(operand.dtype)} is not served")


def apply(
    p: Planner,
    function: Any,
    typing: Typing,
    inputs: Sequence[Any],
    statics: tuple[tl.constexpr, ...],
    out: Destination | tuple[Destination, ...],
    strides: Shape | None = None,
    *,
    casts_out: bool = True,
) -> list[Spec]:
    """Broadcasts the inputs, allocates or checks the outputs, and plans the launch."""
    tensors, arguments = [], list(inputs)
    for position, x in enumerate(inputs):
        if type(x) is Spec:
            tensors.append(x)
        else:
            arguments[position] = Scalar(x, dtypes.argument_dtype(typing.inputs[position]))
    if not tensors:
        raise Decline("no input is a tensor on the device")
    shape = broadcast_shape(tensors)
    if shape is None:
        raise Decline("the shapes do not broadcast")
    destinations = out if type(out) is tuple else (out,) * len(typing.results)
    if strides is None and type(out) is not InPlace:
        # As in TensorIterator, the layouts of given outputs take priority over those of the inputs.
        given = [x for x in destinations if type(x) is Spec and x.shape == shape] if out else []
        strides = result_strides(shape, given + tensors, beside_numbers=len(tensors) < len(inputs))
    outputs = []
    for destination, dtype in zip(destinations, typing.results):
        output = output_for(p, destination, shape, dtype, strides)
        if output.dtype is not dtype and not (
            casts_out and output.dtype in dtypes.ALL and dtypes.can_cast(dtype, output.dtype)
        ):
            raise Decline("the result cannot be cast to the output's dtype")
        outputs.append(output)

    for position, dtype in typing.must_fit:
        dtypes.require_fit(p, inputs[position], dtype)
    tiling.launch(p, function, outputs, arguments, typing.results + typing.inputs, statics)
    return outputs


def output_for(p: Planner, out: Any, shape: Shape, dtype: torch.dtype, strides: Shape | None) -> Spec:
    """Returns a new tensor, or `out` if it has or can be resized to `shape`. The dtype of `out` is not checked."""
    if out is None:
        return p.empty(shape, dtype, strides)
    tensor = out.tensor if type(out) is InPlace else out
    if tensor.shape != shape:
        # PyTorch warns when it resizes an output that has elements, and refuses to resize an input.
        if tensor is not out or tensor.numel or 0 in shape:
            raise Decline("the output's shape is not the result's")
        return p.resize(tensor, shape, strides)
    if may_overlap_itself(tensor):
        raise Decline("the output's elements overlap each other")
    return tensor


def result_for(p: Planner, out: Destination, shape: Shape, dtype: torch.dtype, strides: Shape | None = None) -> Spec:
    """Like `output_for`, for an operator that never casts its result: `out` must have exactly `dtype`."""
    if dtype not in dtypes.ALL:
        raise Decline(f"{dtypes.short_name(dtype)} is not served")
    result = output_for(p, out, shape, dtype, strides)
    if result.dtype is not dtype:
        raise Decline("the output's dtype is not the result's")
    return result
