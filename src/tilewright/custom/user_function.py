"""What both decorators share: binding arguments, and the autograd rule that calls a user's backward.

torch.compile traces all of this, and through it the user's backward. It cannot trace `inspect`.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.operators.library import tensors_in


class UserFunction:
    """A decorated function. In its methods, `values` holds one value for each parameter, in order."""

    __call__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        parameters = inspect.signature(function).parameters
        self._name, self._names = function.__name__, list(parameters)
        self._positional_count = len([p for p in parameters.values() if p.kind is not p.KEYWORD_ONLY])
        self._defaults = {name: p.default for name, p in parameters.items() if p.default is not p.empty}
        self._backward: Any = None
        self._saves_results = False

    def __reduce__(self) -> str:
        """Like a function, it is pickled by name, and a copy of a module holds the same one."""
        return self.__qualname__  # type: ignore[attr-defined]

    def _forward(self, values: Sequence[Any]) -> Sequence[Tensor]:
        """Runs the operator without autograd."""
        raise NotImplementedError

    def _gradients(self, grads: Sequence[Tensor], values: Sequence[Any], results: Sequence[Tensor]) -> Sequence[Any]:
        """Runs the user's backward, and returns a gradient or None for each tensor in `values`."""
        raise NotImplementedError

    def _forward_with_autograd(self, values: Sequence[Any]) -> tuple[Tensor, ...]:
        tensors = tensors_in(values)
        if torch.compiler.is_dynamo_compiling():  # it cannot give an autograd.Function one tensor twice
            tensors = [x.view_as(x) if any([x is y for y in tensors[:i]]) else x for i, x in enumerate(tensors)]
        return _Differentiable.apply(self, _with_tensors(values, None), *tensors)

    def _bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        rest, given = self._names[len(args) :], {**self._defaults, **kwargs}
        has_extras = len(args) > self._positional_count or any([name not in rest for name in kwargs])
        if has_extras or any([name not in given for name in rest]):
            raise TypeError(
                f"{self._name} takes ({', '.join(self._names)}), and got {len(args)} positional arguments "
                f"and the keywords {list(kwargs)}"
            )
        return (*args, *[given[name] for name in rest])


class _Differentiable(torch.autograd.Function):
    """Autograd itself sums a gradient over broadcast dimensions, and casts it to its input's dtype."""

    @staticmethod
    def forward(ctx: Any, function: UserFunction, template: list[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
        results = function._forward(_with_tensors(template, list(tensors)))
        ctx.function, ctx.template, ctx.count = function, template, len(tensors)
        ctx.save_for_backward(*tensors, *(results if function._saves_results else ()))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        function, saved, count = ctx.function, ctx.saved_tensors, ctx.count
        gradients = function._gradients(grads, _with_tensors(ctx.template, list(saved[:count])), saved[count:])
        if len(gradients) != count:
            raise RuntimeError(
                f"the backward of {function._name} returned {len(gradients)} gradients for {count} tensors"
            )
        return (None, None, *gradients)


def _with_tensors(values: Iterable[Any], tensors: list[Tensor] | None) -> list[Any]:
    """Replaces each tensor with `...` or, given tensors, puts them back in those places."""
    replaced: list[Any] = []
    for value in values:
        if isinstance(value, (list, tuple)):
            replaced.append(_with_tensors(value, tensors))
        elif tensors is None:
            replaced.append(... if isinstance(value, Tensor) else value)
        else:
            replaced.append(tensors.pop(0) if value is ... else value)
    return replaced
