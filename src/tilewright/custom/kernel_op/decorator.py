"""`@tilewright.kernel_op`: a user's own launch code becomes a PyTorch operator."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any, overload

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from tilewright import compat
from tilewright.core import Decline, Planner
from tilewright.custom.kernel_op import launch_code, launch_trace
from tilewright.custom.kernel_op.outside_reads import OutsideReads
from tilewright.custom.user_function import UserFunction
from tilewright.operators.derivatives import refuse_tangents
from tilewright.operators.exporting import exported
from tilewright.operators.library import Operator, tensors_in
from tilewright.operators.tracing import is_traced
from tilewright.runtime import native

# True in an eager call. In a graph, an argument that is only read has its value from before the call, so Inductor may
# drop a clone and pass one buffer both to read and to write.
_ALIASES_ARE_INTENDED = ContextVar("aliases_are_intended", default=False)


class KernelOp(UserFunction):
    """What `kernel_op` returns. Call it as you would the function that it was made from."""

    def __init__(self, function: Callable[..., Any], mutates: str | Iterable[str]) -> None:
        if not inspect.isfunction(function):
            raise TypeError(f"kernel_op takes the function that launches a kernel, not {function!r}")
        super().__init__(function)
        self._function = function
        mutates = (mutates,) if isinstance(mutates, str) else tuple(mutates)
        self._schema, schema = _infer_schema(function, mutates)
        self._types = {x.name: str(x.type) for x in schema.arguments}
        self._mutates = {name: place for place, name in enumerate(self._names) if name in mutates}
        self._result_count = len(schema.returns)
        self._returns_list = any([isinstance(x.type, torch.ListType) for x in schema.returns])
        self._bindings: list[tuple[Any, str, Any]] = []  # the globals that a replay depends on
        self._changed: str | None = None
        static = [name for name, kind in self._types.items() if "float" not in kind]
        roles: dict[str, Any] = {"static": static, "launch_code": self._call, "without_plan": self._run}
        self._operator = Operator(self._name, self._schema, self._plan, self._fake, self._with_autograd, **roles)
        self._overload = self._operator.overload
        exported(f"user_{self._operator.name}", self._schema, self._with_autograd)  # for programs that 0.1.0 saved

    def backward(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Attach the backward: a function of PyTorch's operators or, if it launches kernels, another `kernel_op`.

        It takes each result's gradient and then the forward's arguments, and returns a gradient or None for each tensor
        argument. A global tensor gets none. A parameter named `result` is given what the forward returned.
        """
        self._backward = function
        self._saves_results = "result" in inspect.signature(function).parameters.keys() - self._names
        return function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            # Dynamo then traces the user's backward, and can leave to Python what it cannot compile.
            return (self._overload if compat.is_exporting() else self._with_autograd)(*args, **kwargs)
        for namespace, name, value in self._bindings:
            if namespace.get(name) is not value:
                self._changed = f"{name} has changed since the first call"
                self._bindings.clear()
                native.load().clear_plans()
        token = _ALIASES_ARE_INTENDED.set(True) if self._mutates else None
        try:
            result = self._operator.shortcut(args, kwargs)
            if result is NotImplemented or result is ...:
                return (self._overload if is_traced() else self._with_autograd)(*args, **kwargs)
            return result
        finally:
            if token:
                _ALIASES_ARE_INTENDED.reset(token)

    def _with_autograd(self, /, *args: Any, **kwargs: Any) -> Any:
        tensors = tensors_in([*args, *kwargs.values()])
        refuse_tangents(self._name, tensors)
        if not (torch.is_grad_enabled() and any([x.requires_grad for x in tensors])):
            return self._without_autograd(args, kwargs)
        if not self._result_count or any([x.requires_grad for x in self._written(args, kwargs)]):
            raise RuntimeError(
                f"what {self._name} writes in place has no gradient, but one of its tensors requires grad; "
                "call it under torch.no_grad(), or return a new tensor"
            )
        return self._as_returned(self._forward_with_autograd(self._bind(args, kwargs)))

    def _without_autograd(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if not is_dynamo_compiling():  # a compiled graph bumps the version counters itself
            torch.autograd.graph.increment_version(self._written(args, kwargs))
        return self._overload(*args, **kwargs)

    def _forward(self, values: Sequence[Any]) -> Sequence[Tensor]:
        return tensors_in([self._without_autograd(*self._as_passed(values))])

    def _gradients(self, grads: Sequence[Tensor], values: Sequence[Any], results: Sequence[Tensor]) -> Sequence[Any]:
        if self._backward is None:
            raise RuntimeError(f"{self._name} has no backward; attach one with @{self._name}.backward")
        args, kwargs = self._as_passed(values)
        if self._saves_results:
            kwargs["result"] = self._as_returned(results)
        gradients = _listed(self._backward(*grads, *args, **kwargs))
        # An optional tensor that was left out may have a gradient of None, or none at all.
        inputs = [x for x, kind in zip(values, self._types.values()) if "Tensor" in kind]
        if len(gradients) != len(inputs):
            return gradients
        if any([x is None and gradient is not None for x, gradient in zip(inputs, gradients)]):
            raise RuntimeError(
                f"the backward of {self._name} returned a gradient for a tensor that is None; "
                "return one value for each tensor argument, and none for the other arguments"
            )
        return [item for x, gradient in zip(inputs, gradients) if x is not None for item in _listed(gradient)]

    def _as_passed(self, values: Sequence[Any]) -> tuple[Sequence[Any], dict[str, Any]]:
        count = self._positional_count
        return values[:count], dict(zip(self._names[count:], values[count:]))

    def _as_returned(self, results: Sequence[Tensor]) -> Any:
        return list(results) if self._returns_list else results[0] if len(results) == 1 else tuple(results)

    def _written(self, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
        return tensors_in([args[i] if i < len(args) else kwargs.get(name) for name, i in self._mutates.items()])

    @cached_property
    def _replay_obstacle(self) -> str | None:
        """Found at the first call, since the function may name what is defined after it."""
        if any(["Device" in kind for kind in self._types.values()]):
            return "it takes a device"
        reads = OutsideReads(self._function)
        if not reads.obstacle:
            self._bindings += reads.bindings
        return reads.obstacle

    def _plan(self, p: Planner, *args: Any) -> Any:
        if reason := self._changed or self._replay_obstacle:
            raise Decline(reason)
        return launch_trace.plan(p, self._call, dict(zip(self._names, args)))

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the launch code as Python, for a call that has no plan."""
        given = dict(zip(self._names, args)) | kwargs
        tensors, written = tensors_in(given.values()), self._written(args, kwargs)
        device = next((x.device for x in tensors if not x.is_cpu), tensors[0].device)
        if written and not _ALIASES_ARE_INTENDED.get():
            for name in given.keys() - self._mutates:
                given[name] = compat.tree_map_only(Tensor, partial(_apart_from, written), given[name])
        read_only = [x for x in tensors if not _shares_memory(x, written)]
        return self._refuse_aliases(launch_code.run(partial(self._call, **given), device, read_only), tensors)

    def _fake(self, /, *args: Any, **kwargs: Any) -> Any:
        result = launch_code.run_without_launches(partial(self._call, *args, **kwargs))
        return self._refuse_aliases(result, tensors_in([*args, *kwargs.values()]))

    def _call(self, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the user's function, and checks its result against its annotation."""
        # A compiled graph runs without autocast, and autograd does not track a replay's results as views.
        with compat.disable_autocast(), compat.below_view_tracking():
            result = self._function(*args, **kwargs)
        if isinstance(result, list | tuple):
            if self._returns_list or len(result) == self._result_count:
                return self._as_returned(result)
        elif not self._returns_list and self._result_count == len(tensors_in([result])):
            return result
        got = f"{len(result)} values" if isinstance(result, list | tuple) else type(result).__name__
        raise TypeError(f"{self._name} returned {got}, but is annotated {self._schema[self._schema.rindex('->') :]}")

    def _refuse_aliases(self, result: Any, known: list[Tensor]) -> Any:
        """torch.compile assumes that every result is new memory."""
        for tensor in tensors_in([result]):
            if _shares_memory(tensor, known):
                raise RuntimeError(
                    f"{self._name} returns memory that it shares with an argument or with another result; "
                    "return a clone, or return None and name what it writes in mutates=[...]"
                )
            known.append(tensor)
        return result


def _infer_schema(function: Callable[..., Any], mutates: tuple[str, ...]) -> tuple[str, torch.FunctionSchema]:
    """Returns the schema as text and parsed. Raises TypeError for a signature that is not supported."""
    name = function.__name__
    try:
        text = torch.library.infer_schema(function, mutates_args=mutates)
    except ValueError as error:
        reason = str(error).removeprefix("infer_schema(func): ").replace("mutates_args", "mutates")
        raise TypeError(f"{name} cannot be a kernel_op: {reason}") from None
    schema = compat.parse_schema("op" + text)
    returns = [str(x.type) for x in schema.returns]
    if not any(["Tensor" in str(x.type) for x in schema.arguments]):
        raise TypeError(f"{name} needs a tensor argument, which tells the device to run on")
    if not returns and not mutates:
        raise TypeError(f"{name} returns nothing, so name the arguments that it writes in mutates=[...]")
    if any(["Tensor" not in kind or ("List" in kind and len(returns) > 1) for kind in returns]):
        raise TypeError(f"{name} must return None, a tensor, a tuple of tensors or a list of tensors")
    return text, schema


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (list, tuple)) else [value]


def _apart_from(written: list[Tensor], x: Tensor) -> Tensor:
    """Copies `x` if it shares memory with a written tensor. The copy keeps the strides, which a kernel may rely on."""
    return launch_code.span_of(x).clone().as_strided(x.shape, x.stride()) if _shares_memory(x, written) else x


def _shares_memory(tensor: Tensor, others: list[Tensor]) -> bool:
    return any([compat.shares_storage(tensor, other) for other in others])


@overload
def kernel_op(function: Callable[..., Any], /, *, mutates: str | Iterable[str] = ()) -> KernelOp: ...
@overload
def kernel_op(*, mutates: str | Iterable[str] = ()) -> Callable[[Callable[..., Any]], KernelOp]: ...
def kernel_op(function: Callable[..., Any] | None = None, /, *, mutates: str | Iterable[str] = ()) -> Any:
    """Make a PyTorch operator from a function that launches Triton kernels. It needs no `enable`.

    The operator works in eager mode, CUDA graphs, `torch.compile(fullgraph=True)` with dynamic shapes, `torch.export`
    and `tw.compile`. Its name in reports, profiles and graphs is the function's, after `tilewright_user::`.

    The first call with new shapes, strides, dtypes, alignment, integers, bools or strings runs the function on tensors
    without data, which takes some 0.4 ms. If the function can be replayed, later calls allocate and launch from C++,
    with each kernel specialised as Triton would. Otherwise it runs as Python on every call, with the same results, and
    the report counts it as declined.

    Args:
        function: Each parameter is annotated as `Tensor`, `int`, `float`, `bool`, `str`, `torch.dtype`, a list of
            tensors or numbers, or an optional one of these, and values are converted to that type. At least one is a
            tensor. It returns None, a tensor, or a tuple or list of tensors, which share no memory with an argument
            or with each other.
        mutates: The names of the arguments that it writes. Autograd and `torch.compile` rely on this list. A written
            tensor cannot require grad, and the backward sees it as written. In a compiled or exported graph, an
            argument that is only read is copied first if it shares memory with a written one.

    A replayed function may:
        - Read sizes, strides, dtypes, the device and `data_ptr() % 16`.
        - Allocate on its arguments' device with `empty`, `empty_like`, `empty_strided` or `new_empty`.
        - Take views, and call `contiguous` or `reshape` where they do not copy.
        - Pass a float argument to a kernel, with any value on each call.
        - Read global numbers, strings, tuples, kernels, functions, and `NamedTuple` classes without methods.
        - Use heuristics, config hooks, settled autotuners, host-made TMA descriptors, and Gluon kernels and layouts.

    It runs as Python if it:
        - Reads a tensor's values, address, `storage_offset` or `requires_grad`.
        - Calls any other operator, even `torch.zeros` or another `kernel_op`, or returns only part of an allocation.
        - Computes with a float argument, compares it, or makes it a constexpr.
        - Reads what can change unseen, such as a dict, an object, the environment or a torch setting.
        - Prints, imports, assigns to a global, or uses a subclass of `Autotuner` or an im2col descriptor.
        - Launches a kernel with device-made descriptors, clusters or a cooperative grid, on NVIDIA.
        - Is given a written tensor that overlaps another argument.
        - Reads a global that has been rebound since its first call. Decorate it again to restore replay. A graph from
          `torch.compile` does not check globals.

    Other rules:
        - Autocast is off inside the function, so cast the arguments before the call.
        - `torch.compile` finds the results' shapes by running the function on fake tensors, without its launches.
        - Forward-mode derivatives, `torch.func.grad` and `torch.vmap` raise. Triton's launch hooks do not see a replay.
        - An autotuner's trial writes are undone, so `restore_value` is needed only if a repeated run would fault. The
          interpreter, and a graph capture before the first call, take the first config that survives pruning.
          `tw.compile` builds all that survive and fit.
        - Triton's default options apply. Another vendor's option, such as `waves_per_eu` on NVIDIA, is dropped.
        - Device-made descriptors get scratch memory from PyTorch, unless you have called `triton.set_allocator`.
        - `tl.target_info` describes the target of `tw.compile`, and no chip in the interpreter, which runs no assembly.
        - The interpreter and `tw.compile` raise `NotImplementedError` for an integer past int64, a 16-bit float or a
          descriptor that pads with NaN as a kernel's argument. On a GPU, such a launch runs as Python.
        - A Gluon kernel does not run in the interpreter, and gets no programmatic dependent launch.
    """
    if function is None:
        return partial(kernel_op, mutates=mutates)
    return KernelOp(function, mutates)
