"""`@tilewright.pointwise`: a scalar formula becomes a tensor function that launches one kernel."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, overload

import torch
import triton
import triton.language as tl
from torch import Tensor

from tilewright.compiler.inference import result_dtypes
from tilewright.core import Decline, Number, Planner, Spec, dtypes
from tilewright.core.layout import result_strides
from tilewright.custom.user_function import UserFunction
from tilewright.kernels.gemm import activations
from tilewright.kernels.gemm.activations import Activation
from tilewright.kernels.pointwise import InPlace
from tilewright.kernels.pointwise.formula import Typing, apply, kind_of, require_dtypes
from tilewright.operators.activations import UserFormula
from tilewright.operators.checks import any_requires_grad, described
from tilewright.operators.derivatives import refuse_tangents
from tilewright.operators.exporting import exported
from tilewright.operators.library import Operator, tensors_in
from tilewright.operators.tracing import is_saving_graph, is_traced
from tilewright.runtime.device import device_for
from tilewright.targets import INTERPRETER, Target

_ARGUMENT_TYPES = (Tensor, int, float, Real, torch.SymInt, torch.SymFloat, torch.SymBool)
# One schema takes any mix of tensors and numbers: each None in `tensors` stands for the next number.
_INPUTS = "Tensor?[] tensors, Scalar[] numbers, Scalar[] constants"
_ROLES: dict[str, Any] = {"static": ["constants"], "host_scalars": ["tensors"]}


class PointwiseFunction(UserFunction, UserFormula):
    """What `pointwise` returns. Call it with tensors and numbers.

    `out=` takes a tensor of the right shape for each result. It may be an input, is never resized, and has no gradient.
    """

    def __init__(self, function: Any, out_dtype: torch.dtype | None) -> None:
        function = getattr(function, "fn", function)  # it may be under @triton.jit already
        if not inspect.isfunction(function) or function.__name__ == "<lambda>":
            raise TypeError(f"tilewright.pointwise takes a function written with def, not {function!r}")
        if out_dtype is not None and out_dtype not in dtypes.ALL:
            raise ValueError(f"out_dtype must be bool, an integer or a float of 16 to 64 bits, not {out_dtype!r}")
        super().__init__(function)
        parameters = list(inspect.signature(function).parameters.values())
        static = ["constexpr" in str(parameter.annotation) for parameter in parameters]
        if static != sorted(static) or any(p.kind != p.POSITIONAL_OR_KEYWORD or p.name == "out" for p in parameters):
            raise TypeError(f"{self._name} must have plain parameters, none named out, with any tl.constexpr ones last")
        self._input_count = static.count(False)
        self._jit, self._out_dtype = triton.jit(function), out_dtype
        self._typings: dict[tuple[Any, ...], Typing] = {}

        new, into = f"({_INPUTS}) -> Tensor[]", f"({_INPUTS}, Tensor(a!)[] out) -> ()"
        self._new = Operator(self._name, new, self._plan, self._fake, self._differentiate, **_ROLES)
        self._into = Operator(f"{self._name}_out", into, self._plan, lambda *args: None, elementwise=True, **_ROLES)
        # Each argument has a slot as a tensor and one as a number, because torch.export cannot save a list of numbers.
        slots = ", ".join(f"Tensor? tensor{i}, Scalar? number{i}" for i in range(len(parameters)))
        self._exported = exported(f"pointwise_{self._new.name}", f"({slots}) -> Tensor[]", self._apply_to_slots)
        self._fits_an_epilogue = len(parameters) in (1, 2) and not any(static) and out_dtype is None
        self._activation = activations.register(Activation(self._jit, None)) if self._fits_an_epilogue else None

    def backward(self, function: Callable[..., Any]) -> PointwiseFunction:
        """Attach the backward formula.

        It takes each result's gradient and then the forward's arguments. It returns a gradient for each tensor
        argument, or for each run-time argument. Broadcast dimensions are summed for you.
        """
        self._backward = function if isinstance(function, PointwiseFunction) else PointwiseFunction(function, None)
        if self._fits_an_epilogue:
            self._activation = activations.register(Activation(self._jit, self._backward._jit))
        return self._backward

    def __call__(self, *args: Any, out: Tensor | Sequence[Tensor] | None = None, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self._names):
            args = self._bind(args, kwargs)
        refuse_tangents(self._name, args)
        if out is None:
            results = self._export(args) if is_saving_graph() else self._apply(args)
            return results[0] if len(results) == 1 else tuple(results)

        outputs = [out] if isinstance(out, Tensor) else list(out)
        if torch.is_grad_enabled() and any_requires_grad(*args, *outputs):
            raise RuntimeError(f"{self._name}(out=...) has no gradient, but one of its tensors requires grad")
        if is_traced():  # a compiler may give `out` an input's memory, as when it is that input's clone
            for output, result in zip(outputs, tensors_in([self(*args)]), strict=True):
                if output.shape != result.shape or result.is_floating_point() > output.is_floating_point():
                    raise ValueError(f"out is {described(output)}, and {self._name}'s result is {described(result)}")
                output.copy_(result)
        else:
            self._into(*self._split(args), outputs)
        return out

    def _apply(self, values: Sequence[Any]) -> Sequence[Tensor]:
        if torch.is_grad_enabled() and any_requires_grad(*values):
            return self._forward_with_autograd(values)
        return self._new(*self._split(values))

    def _export(self, values: Sequence[Any]) -> list[Tensor]:
        return self._exported(*[slot for x in values for slot in ((x, None) if isinstance(x, Tensor) else (None, x))])

    def _apply_to_slots(self, *slots: Any) -> list[Tensor]:
        return list(self._apply([x for x in slots if x is not None]))

    def _split(self, values: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
        """Returns the operators' tensors, numbers and constants."""
        inputs = values[: self._input_count]
        numbers = [x for x in inputs if not isinstance(x, Tensor)]
        for name, x in zip(self._names, values):
            if not isinstance(x, _ARGUMENT_TYPES):
                raise TypeError(f"{self._name} takes tensors, numbers and bools, and its {name} is {x!r}")
        if len(numbers) == len(inputs):
            raise TypeError(f"{self._name} needs at least one tensor argument")
        return [x if isinstance(x, Tensor) else None for x in inputs], numbers, list(values[self._input_count :])

    def _forward(self, values: Sequence[Any]) -> Sequence[Tensor]:
        return self._new(*self._split(values))

    def _gradients(self, grads: Sequence[Tensor], values: Sequence[Any], results: Sequence[Tensor]) -> Sequence[Any]:
        if self._backward is None:
            raise RuntimeError(f"{self._name} has no backward formula; attach one with @{self._name}.backward")
        gradients = tensors_in([self._backward(*grads, *values)])
        if len(gradients) == self._input_count:  # the numbers have one too
            return [gradient for gradient, x in zip(gradients, values) if isinstance(x, Tensor)]
        return gradients

    def _differentiate(self, tensors: list[Any], numbers: list[Any], constants: list[Any]) -> list[Tensor]:
        return list(self._forward_with_autograd([*_interleave(tensors, numbers), *constants]))

    def _plan(
        self, p: Planner, tensors: Sequence[Any], numbers: Sequence[Number], constants: Sequence[Any], out: Any = None
    ) -> list[Spec] | None:
        inputs = _interleave(tensors, numbers)
        typing = self._typing(inputs, constants, p.policy.default_dtype, p.target)
        if out is None:
            return apply(p, self._jit, typing, inputs, typing.statics, None)
        if len(out) != len(typing.results):
            raise Decline("out must hold one tensor for each result")
        apply(p, self._jit, typing, inputs, typing.statics, tuple(map(InPlace, out)))
        return None

    def _fake(self, tensors: list[Tensor | None], numbers: list[Any], constants: list[Any]) -> list[Tensor]:
        given = tensors_in(tensors)
        model = next((x for x in given if x.device.type != "cpu"), given[0])
        device = model.device
        inputs = [_describe(x, device) for x in _interleave(tensors, numbers)]
        target = INTERPRETER if device.type in ("cpu", "meta") else device_for(device.type, device.index).target
        typing = self._typing(inputs, constants, torch.get_default_dtype(), target)
        specs = [x for x in inputs if isinstance(x, Spec)]
        shape = tuple(torch.broadcast_shapes(*(x.shape for x in specs)))
        strides = result_strides(shape, specs, beside_numbers=len(specs) < len(inputs))
        return [model.new_empty_strided(shape, strides, dtype=dtype) for dtype in typing.results]

    def _typing(
        self, inputs: list[Any], constants: Sequence[Any], default_dtype: torch.dtype, target: Target
    ) -> Typing:
        key = (default_dtype, *map(kind_of, inputs), *map(repr, constants))
        if key not in self._typings:
            require_dtypes(inputs, dtypes.ALL)
            common = dtypes.promote(inputs, default_dtype)
            compute = dtypes.compute_dtype(common)
            rounded_to = tuple(
                x.dtype if x.dtype is torch.bool else common if isinstance(x, Spec) else compute for x in inputs
            )
            statics = tuple(map(tl.constexpr, constants))
            returned = result_dtypes(self._jit, tuple(map(dtypes.compute_dtype, rounded_to)), statics, target)
            # Triton divides integers in float32, where PyTorch returns the default dtype.
            stored_as = {torch.float32: default_dtype} if common in dtypes.INTEGRAL else {compute: common}
            results = tuple(self._out_dtype or stored_as.get(dtype, dtype) for dtype in returned)
            self._typings[key] = Typing(results, rounded_to, (), statics)
        return self._typings[key]


def _interleave(tensors: Sequence[Any], numbers: Sequence[Any]) -> list[Any]:
    remaining = iter(numbers)
    return [next(remaining) if x is None else x for x in tensors]


def _describe(x: Any, device: torch.device) -> Spec | Number:
    """Describes a fake input as the native module would describe the real one."""
    if isinstance(x, Tensor):
        return Spec(0, x.dtype, tuple(x.shape), x.stride()) if x.device == device else Number(0, x.dtype, wrapped=False)
    if isinstance(x, bool | torch.SymBool):
        return Number(0, torch.bool)
    return Number(0, torch.int64 if isinstance(x, int | torch.SymInt) else torch.float64)


@overload
def pointwise(function: Callable[..., Any], /, *, out_dtype: torch.dtype | None = None) -> PointwiseFunction: ...
@overload
def pointwise(*, out_dtype: torch.dtype | None = None) -> Callable[[Callable[..., Any]], PointwiseFunction]: ...
def pointwise(function: Callable[..., Any] | None = None, /, *, out_dtype: torch.dtype | None = None) -> Any:
    """Make one fused kernel from an elementwise formula in Triton's language. It needs no `enable`.

    The formula is a `def` in a file, and follows Triton's operators: `//` truncates, and `+` on two bools wraps. The
    decorated function compiles in one graph under `torch.compile`. Forward-mode derivatives and `torch.func`
    transforms raise, as does a backward pass until you attach one with `@function.backward`.

    Args:
        function: The formula, which returns one value or a tuple. Its arguments are tensors and numbers, which
            broadcast and promote as in PyTorch. 16-bit floats arrive as float32, and bools stay bool. A new number
            compiles nothing. Parameters annotated `tl.constexpr` come last, and each new value of one compiles.
        out_dtype: The results' dtype. None is the promoted dtype, unless the formula gives another, as a comparison
            does.
    """
    if function is None:
        return functools.partial(pointwise, out_dtype=out_dtype)
    return PointwiseFunction(function, out_dtype)
