"""`@tilewright.kernel_op`: a user's own launch code becomes a PyTorch operator."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any, overload

import torch
from torch.compiler import is_dynamo_compiling

from tilewright.compat import is_exporting
from tilewright.custom.kernel_op.operator import ALIASES_ARE_MEANT, LaunchOperator
from tilewright.custom.parameters import Parameters
from tilewright.operators import library
from tilewright.operators.derivatives import refuse_tangents
from tilewright.operators.exporting import exported
from tilewright.operators.library import tensors_in
from tilewright.operators.tracing import is_traced


class KernelOp(library.Decorated):
    """Call it as the function that it was made from."""

    def __init__(self, function: Callable[..., Any], mutates: str | Iterable[str]) -> None:
        if not inspect.isfunction(function):
            raise TypeError(f"kernel_op takes the function that launches a kernel, not {function!r}")
        functools.update_wrapper(self, function)
        self._name = function.__name__
        self._mutates = (mutates,) if isinstance(mutates, str) else tuple(mutates)
        self._operator = LaunchOperator(function, self._mutates, self._with_autograd)
        self._registered = self._operator.registered
        self._overload = self._registered.overload
        self._bindings = self._operator.bindings
        self._parameters = Parameters(function)
        self._backward: Callable[..., Any] | None = None
        self._backward_takes_result = False
        exported(f"user_{self._registered.name}", self._operator.schema, self._with_autograd)  # in 0.1.0's programs

    def backward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Attaches the backward: a function of torch operators, or another kernel_op.

        It takes each result's gradient and then the forward's arguments, and returns each tensor argument's gradient.
        If it has a parameter named `result`, that is given what the forward returned.
        """
        self._backward = function
        self._backward_takes_result = "result" in inspect.signature(function).parameters.keys() - self._parameters.names
        return function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            # It follows the user's backward, and can leave to Python what it cannot compile.
            return (self._overload if is_exporting() else self._with_autograd)(*args, **kwargs)
        for namespace, name, value in self._bindings:
            if namespace.get(name) is not value:
                self._operator.stop_replaying(name)
        token = ALIASES_ARE_MEANT.set(True) if self._mutates else None
        try:
            result = self._registered.shortcut(args, kwargs)
            if result is NotImplemented or result is ...:
                return (self._overload if is_traced() else self._with_autograd)(*args, **kwargs)
            return result
        finally:
            if token:
                ALIASES_ARE_MEANT.reset(token)

    def _untracked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not is_dynamo_compiling():  # a compiled graph counts its own writes
            torch.autograd.graph.increment_version(self._operator.written(args, kwargs))
        return self._overload(*args, **kwargs)

    def _with_autograd(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in([*args, *kwargs.values()])
        refuse_tangents(self._name, tensors)
        if not (torch.is_grad_enabled() and any([x.requires_grad for x in tensors])):
            return self._untracked(args, kwargs)
        if not self._operator.returns or any([x.requires_grad for x in self._operator.written(args, kwargs)]):
            raise RuntimeError(
                f"what {self._name} writes in place has no gradient, but one of its tensors requires grad; "
                "call it under torch.no_grad(), or return a new tensor"
            )
        values = self._parameters.in_order(args, kwargs)
        results = _Differentiable.apply(self, _with_tensors(values, None), *library.distinct(*tensors_in(values)))
        return self._as_returned(results)

    def _as_returned(self, results: tuple[torch.Tensor, ...]) -> Any:
        return list(results) if self._operator.returns_list else results[0] if len(results) == 1 else tuple(results)


def _with_tensors(values: Iterable[Any], tensors: list[torch.Tensor] | None) -> list[Any]:
    """Puts `...` in the place of each tensor or, given tensors, moves them back to those places."""
    replaced: list[Any] = []
    for value in values:
        if isinstance(value, (list, tuple)):
            replaced.append(_with_tensors(value, tensors))
        elif tensors is None:
            replaced.append(... if isinstance(value, torch.Tensor) else value)
        else:
            replaced.append(tensors.pop(0) if value is ... else value)
    return replaced


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: KernelOp, others: list[Any], *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        results = tensors_in([op._untracked(*op._parameters.as_passed(_with_tensors(others, list(tensors))))])
        ctx.op, ctx.others, ctx.count = op, others, len(tensors)
        ctx.save_for_backward(*tensors, *(results if op._backward_takes_result else ()))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        op, saved = ctx.op, ctx.saved_tensors
        if op._backward is None:
            raise RuntimeError(f"{op._name} has no backward; attach one with @{op._name}.backward")
        args, kwargs = op._parameters.as_passed(_with_tensors(ctx.others, list(saved[: ctx.count])))
        if op._backward_takes_result:
            kwargs["result"] = op._as_returned(saved[ctx.count :])
        returned = op._backward(*grads, *args, **kwargs)
        gradients = list(returned) if isinstance(returned, (list, tuple)) else [returned]
        # An optional tensor that was left out may have a gradient of None, or none at all.
        values = [*args, *kwargs.values()]
        places = [values[place] for place in op._operator.tensor_places]
        if len(gradients) == len(places):
            if any([value is None and gradient is not None for gradient, value in zip(gradients, places)]):
                raise RuntimeError(
                    f"the backward of {op._name} returned a gradient for a tensor that is None; "
                    "return one value for each tensor argument, and none for the other arguments"
                )
            gradients = _flat([gradient for gradient, value in zip(gradients, places) if value is not None])
        if len(gradients) != ctx.count:
            raise RuntimeError(
                f"the backward of {op._name} returned {len(gradients)} gradients for {ctx.count} tensors"
            )
        return (None, None, *gradients)


def _flat(values: list[Any]) -> list[Any]:
    return [item for value in values for item in (value if isinstance(value, (list, tuple)) else [value])]


@overload
def kernel_op(function: Callable[..., Any], /, *, mutates: str | Iterable[str] = ()) -> KernelOp: ...
@overload
def kernel_op(*, mutates: str | Iterable[str] = ()) -> Callable[[Callable[..., Any]], KernelOp]: ...
def kernel_op(function: Callable[..., Any] | None = None, /, *, mutates: str | Iterable[str] = ()) -> Any:
    """Makes a PyTorch operator of an annotated function that launches Triton kernels.

    mutates: the names of the arguments that it writes.
    """
    if function is None:
        return functools.partial(kernel_op, mutates=mutates)
    return KernelOp(function, mutates)
