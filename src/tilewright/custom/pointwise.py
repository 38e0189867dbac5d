"""`@tilewright.pointwise`: a scalar formula becomes a tensor function of one kernel."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, overload

import torch
import triton

from tilewright.core import dtypes
from tilewright.custom.parameters import Parameters
from tilewright.custom.pointwise_operator import FusedOperator
from tilewright.kernels.gemm import activations
from tilewright.kernels.gemm.activations import Activation
from tilewright.operators import library
from tilewright.operators.activations import UserFormula
from tilewright.operators.checks import any_requires_grad, described
from tilewright.operators.derivatives import refuse_tangents
from tilewright.operators.exporting import exported
from tilewright.operators.library import tensors_in
from tilewright.operators.tracing import is_saving_graph, is_traced

_ARGUMENT_TYPES = (torch.Tensor, int, float, Real, torch.SymInt, torch.SymFloat, torch.SymBool)


class PointwiseFunction(library.Decorated, UserFormula):
    """Call it with tensors and numbers, and optionally `out=`."""

    def __init__(self, function: Any, out_dtype: torch.dtype | None) -> None:
        function = getattr(function, "fn", function)  # it may be under @triton.jit already
        if not inspect.isfunction(function) or function.__name__ == "<lambda>":
            raise TypeError(f"tilewright.pointwise takes a function written with def, not {function!r}")
        if out_dtype is not None and out_dtype not in dtypes.ALL:
            raise ValueError(f"out_dtype must be bool, an integer or a float of 16 to 64 bits, not {out_dtype!r}")
        functools.update_wrapper(self, function)
        self._name = function.__name__
        parameters = list(inspect.signature(function).parameters.values())
        static = ["constexpr" in str(parameter.annotation) for parameter in parameters]
        if static != sorted(static) or any(p.kind != p.POSITIONAL_OR_KEYWORD or p.name == "out" for p in parameters):
            raise TypeError(f"{self._name} must have plain parameters, none named out, with any tl.constexpr ones last")
        self._parameters = Parameters(function)
        self._names = self._parameters.names
        self._input_count = static.count(False)
        self._jit = triton.jit(function)
        operator = FusedOperator(self._jit, out_dtype, self._apply)
        self._new, self._into = operator.new, operator.into
        # Each argument has a place as a tensor and one as a number, because torch.export cannot save a list of numbers.
        places = ", ".join(f"Tensor? tensor{i}, Scalar? number{i}" for i in range(len(parameters)))
        self._exported = exported(f"pointwise_{self._new.name}", f"({places}) -> Tensor[]", self._apply_to_places)
        self._backward: PointwiseFunction | None = None
        self._fits_an_epilogue = len(parameters) in (1, 2) and not any(static) and out_dtype is None
        self._activation = activations.register(Activation(self._jit, None)) if self._fits_an_epilogue else None

    def backward(self, function: Callable[..., Any]) -> PointwiseFunction:
        """Attaches the backward formula.

        It takes each result's gradient and then the forward's arguments, and returns each tensor argument's
        gradient, or each run-time argument's. Broadcast dimensions are summed for you.
        """
        self._backward = function if isinstance(function, PointwiseFunction) else PointwiseFunction(function, None)
        if self._fits_an_epilogue:
            self._activation = activations.register(Activation(self._jit, self._backward._jit))
        return self._backward

    def __call__(self, *args: Any, out: torch.Tensor | Sequence[torch.Tensor] | None = None, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self._names):
            args = self._parameters.in_order(args, kwargs)
        refuse_tangents(self._name, args)
        if out is None:
            results = self._export(args) if is_saving_graph() else self._apply(args)
            return results[0] if len(results) == 1 else tuple(results)

        outputs = [out] if isinstance(out, torch.Tensor) else list(out)
        if torch.is_grad_enabled() and any_requires_grad(*args, *outputs):
            raise RuntimeError(f"{self._name}(out=...) has no gradient, but one of its tensors requires grad")
        if is_traced():  # a compiler may give `out` an input's memory, as when it is that input's clone
            for output, result in zip(outputs, tensors_in([self(*args)]), strict=True):
                if output.shape != result.shape or result.is_floating_point() > output.is_floating_point():
                    raise ValueError(f"out is {described(output)}, and {self._name}'s result is {described(result)}")
                output.copy_(result)
        else:
            self._into(*self._sort(args), outputs)
        return out

    def _apply(self, args: tuple[Any, ...]) -> Sequence[torch.Tensor]:
        if torch.is_grad_enabled() and any_requires_grad(*args):
            return _Differentiable.apply(self, *library.distinct(*args))
        return self._new(*self._sort(args))

    def _export(self, args: tuple[Any, ...]) -> list[torch.Tensor]:
        return self._exported(*[p for x in args for p in ((x, None) if isinstance(x, torch.Tensor) else (None, x))])

    def _apply_to_places(self, *places: Any) -> list[torch.Tensor]:
        return list(self._apply(tuple([x for x in places if x is not None])))

    def _sort(self, args: tuple[Any, ...]) -> tuple[list[Any], list[Any], list[Any]]:
        inputs = args[: self._input_count]
        numbers = [x for x in inputs if not isinstance(x, torch.Tensor)]
        for name, x in zip(self._names, args):
            if not isinstance(x, _ARGUMENT_TYPES):
                raise TypeError(f"{self._name} takes tensors, numbers and bools, and its {name} is {x!r}")
        if len(numbers) == len(inputs):
            raise TypeError(f"{self._name} needs at least one tensor argument")
        return ([x if isinstance(x, torch.Tensor) else None for x in inputs], numbers, list(args[self._input_count :]))


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, function: PointwiseFunction, *args: Any) -> tuple[torch.Tensor, ...]:
        ctx.function = function
        ctx.others = [None if isinstance(x, torch.Tensor) else x for x in args]
        ctx.save_for_backward(*[x for x in args if isinstance(x, torch.Tensor)])
        return tuple(function._new(*function._sort(args)))

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        function = ctx.function
        if function._backward is None:
            raise RuntimeError(f"{function._name} has no backward formula; attach one with @{function._name}.backward")
        tensors = ctx.saved_tensors
        places = [i for i, x in enumerate(ctx.others) if x is None]
        args = list(ctx.others)
        for place, tensor in zip(places, tensors, strict=True):
            args[place] = tensor

        returned = function._backward(*grads, *args)
        gradients = list(returned) if isinstance(returned, tuple) else [returned]
        if len(gradients) == function._input_count:
            gradients = [gradients[place] for place in places]
        if len(gradients) != len(tensors):
            raise RuntimeError(
                f"the backward of {function._name} returned {len(gradients)} gradients for {len(tensors)} tensors"
            )
        results: list[torch.Tensor | None] = [None] * len(args)
        for place, tensor, gradient in zip(places, tensors, gradients, strict=True):
            if tensor.requires_grad:
                results[place] = gradient.sum_to_size(tensor.shape).to(tensor.device, tensor.dtype)
        return (None, *results)


@overload
def pointwise(function: Callable[..., Any], /, *, out_dtype: torch.dtype | None = None) -> PointwiseFunction: ...
@overload
def pointwise(*, out_dtype: torch.dtype | None = None) -> Callable[[Callable[..., Any]], PointwiseFunction]: ...
def pointwise(function: Callable[..., Any] | None = None, /, *, out_dtype: torch.dtype | None = None) -> Any:
    """Makes a function of tensors from a Triton formula of scalars.

    Arguments broadcast and promote as in PyTorch, and 16-bit floats are computed in float32. A result has the
    promoted dtype, unless the formula returns another (a comparison gives bool) or `out_dtype` is set.
    """
    if function is None:
        return functools.partial(pointwise, out_dtype=out_dtype)
    return PointwiseFunction(function, out_dtype)
