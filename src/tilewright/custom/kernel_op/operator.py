"""A user's launch code in the dispatcher: replayed where it is plain, and run as Python where it is not."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import torch

from tilewright.compat import below_view_tracking, disable_autocast, parse_schema, shares_storage, tree_map_only
from tilewright.core import Decline, Planner
from tilewright.core.spec import spec_of
from tilewright.custom.kernel_op import launch_code, launch_trace
from tilewright.custom.kernel_op.outside_reads import OutsideReads
from tilewright.kernels.hints import reach
from tilewright.operators.library import Operator, tensors_in
from tilewright.runtime import native

# True in an eager call. In a graph, an argument that is only read has its value from before the call, so Inductor may
# drop a clone and pass one buffer both to read and to write.
ALIASES_ARE_MEANT = ContextVar("aliases_are_meant", default=False)


class LaunchOperator:
    def __init__(
        self, function: Callable[..., Any], mutates: tuple[str, ...], differentiate: Callable[..., Any]
    ) -> None:
        self._function = function
        self._name = function.__name__
        try:
            text = torch.library.infer_schema(function, mutates_args=mutates)
        except ValueError as error:
            reason = str(error).removeprefix("infer_schema(func): ").replace("mutates_args", "mutates")
            raise TypeError(f"{self._name} cannot be a kernel_op: {reason}") from None
        schema = parse_schema("op" + text)
        self._arguments, self.returns = schema.arguments, len(schema.returns)
        self.returns_list = any([isinstance(x.type, torch.ListType) for x in schema.returns])
        self.tensor_places = [place for place, x in enumerate(self._arguments) if "Tensor" in str(x.type)]
        self._written = [(place, x.name) for place, x in enumerate(self._arguments) if x.name in mutates]
        if not self.tensor_places:
            raise TypeError(f"{self._name} needs a tensor argument, which tells the device to run on")
        if not self.returns and not mutates:
            raise TypeError(f"{self._name} returns nothing, so name the arguments that it writes in mutates=[...]")
        if any(["Tensor" not in str(x.type) for x in schema.returns]) or (self.returns_list and self.returns > 1):
            raise TypeError(f"{self._name} must return None, a tensor, a tuple of tensors or a list of tensors")
        self.bindings: list[tuple[Any, str, Any]] = []  # to check before each call
        self._changed: str | None = None
        static = [x.name for x in self._arguments if "float" not in str(x.type)]
        self.schema = text
        roles: dict[str, Any] = {"static": static, "launch_code": self._call, "without_plan": self._run}
        self.registered = Operator(self._name, text, self._plan, self._fake, differentiate, **roles)

    def written(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[torch.Tensor]:
        return tensors_in([args[place] if place < len(args) else kwargs.get(name) for place, name in self._written])

    def stop_replaying(self, changed: str) -> None:
        self._changed = f"{changed} has changed since the first call"
        self.bindings.clear()
        native.load().clear_plans()

    @cached_property
    def _obstacle(self) -> str | None:
        """Found at the first call, since the function may name what is defined after it."""
        if any(["Device" in str(x.type) for x in self._arguments]):
            return "it takes a device"
        reads = OutsideReads(self._function)
        if not reads.obstacle:
            self.bindings += reads.bindings
        return reads.obstacle

    def _plan(self, p: Planner, *args: Any) -> Any:
        if reason := self._changed or self._obstacle:
            raise Decline(reason)
        names = [x.name for x in self._arguments]
        return launch_trace.plan(p, lambda *values: self._call(**dict(zip(names, values))), args)

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        # A compiled graph runs without autocast, and a replay's results are no views that autograd knows of.
        with disable_autocast(), below_view_tracking():
            result = self._function(*args, **kwargs)
        if isinstance(result, list | tuple):
            if self.returns_list:
                return list(result)
            if len(result) == self.returns:
                return result[0] if self.returns == 1 else tuple(result)
        elif not self.returns_list and self.returns == len(tensors_in([result])):
            return result
        got = f"{len(result)} values" if isinstance(result, list | tuple) else type(result).__name__
        raise TypeError(f"{self._name} returned {got}, but is annotated {self.schema[self.schema.rindex('->') :]}")

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in([*args, *kwargs.values()])
        device = next((x.device for x in tensors if not x.is_cpu), tensors[0].device)
        written = self.written(args, kwargs)
        if not ALIASES_ARE_MEANT.get():
            args, kwargs = self._with_copies_to_read(args, kwargs, written)
        read_only = [x for x in tensors if not _shares_memory(x, written)]
        return self._checked(launch_code.run(partial(self._call, *args, **kwargs), device, read_only), tensors)

    def _with_copies_to_read(self, args: tuple[Any, ...], kwargs: dict[str, Any], written: list[torch.Tensor]) -> Any:
        def apart(name: str, value: Any) -> Any:
            if name in [written_name for _, written_name in self._written]:
                return value
            return tree_map_only(torch.Tensor, lambda x: _copy(x) if _shares_memory(x, written) else x, value)

        names = [x.name for x in self._arguments]
        return tuple(map(apart, names, args)), {name: apart(name, value) for name, value in kwargs.items()}

    def _fake(self, *args: Any, **kwargs: Any) -> Any:
        result = launch_code.shapes_of(partial(self._call, *args, **kwargs))
        return self._checked(result, tensors_in([*args, *kwargs.values()]))

    def _checked(self, result: Any, known: list[torch.Tensor]) -> Any:
        """torch.compile takes every result to be new memory."""
        for tensor in tensors_in([result]):
            if _shares_memory(tensor, known):
                raise RuntimeError(
                    f"{self._name} returns memory that it shares with an argument or with another result; "
                    "return a clone, or return None and name what it writes in mutates=[...]"
                )
            known.append(tensor)
        return result


def _copy(x: torch.Tensor) -> torch.Tensor:
    """With the same strides, which launch code may rely on."""
    span = x.as_strided((reach(spec_of(x, 0)) + 1 if x.numel() else 0,), (1,))
    return span.clone().as_strided(x.shape, x.stride())


def _shares_memory(tensor: torch.Tensor, others: list[torch.Tensor]) -> bool:
    return any([shares_storage(tensor, other) for other in others])  # type: ignore[attr-defined]
