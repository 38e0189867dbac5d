"""A user's formula as a pair of operators: one that allocates its results, and one that is given them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton.language as tl

from tilewright.compiler.inference import result_dtypes
from tilewright.core import Decline, Number, Planner, Spec, dtypes
from tilewright.core.layout import result_strides
from tilewright.kernels.pointwise import InPlace
from tilewright.kernels.pointwise.formula import Typing, apply, kind_of, require_dtypes
from tilewright.operators.library import Operator
from tilewright.runtime.device import device_for
from tilewright.targets import INTERPRETER, Target

# One schema takes any mix of tensors and numbers: each None in `tensors` stands for the next number.
_INPUTS = "Tensor?[] tensors, Scalar[] numbers, Scalar[] constants"
_ROLES: dict[str, Any] = {"static": ["constants"], "host_scalars": ["tensors"]}


class FusedOperator:
    def __init__(self, jit: Any, out_dtype: torch.dtype | None, differentiate: Callable[..., Any]) -> None:
        self._jit = jit
        self._out_dtype = out_dtype
        self._typings: dict[tuple[Any, ...], Typing] = {}

        def with_gradient(tensors: list[Any], numbers: list[Any], constants: list[Any]) -> list[torch.Tensor]:
            return list(differentiate((*_interleave(tensors, numbers), *constants)))

        self.new = Operator(jit.__name__, f"({_INPUTS}) -> Tensor[]", self._plan, self._fake, with_gradient, **_ROLES)
        self.into = Operator(
            f"{jit.__name__}_out",
            f"({_INPUTS}, Tensor(a!)[] out) -> ()",
            self._plan,
            lambda *args: None,
            elementwise=True,
            **_ROLES,
        )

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

    def _fake(self, tensors: list[torch.Tensor | None], numbers: list[Any], constants: list[Any]) -> list[torch.Tensor]:
        given = [x for x in tensors if x is not None]
        model = next((x for x in given if x.device.type != "cpu"), given[0])
        device = model.device
        inputs = _interleave(
            [None if x is None else _describe_tensor(x, device) for x in tensors], list(map(_describe_number, numbers))
        )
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
            # float32 is what Triton divides integers in; PyTorch gives the default dtype there.
            meaning = {torch.float32: default_dtype} if common in dtypes.INTEGRAL else {compute: common}
            results = tuple(self._out_dtype or meaning.get(dtype, dtype) for dtype in returned)
            self._typings[key] = Typing(results, rounded_to, (), statics)
        return self._typings[key]


def _interleave(tensors: Sequence[Any], numbers: Sequence[Number]) -> list[Any]:
    remaining = iter(numbers)
    return [next(remaining) if x is None else x for x in tensors]


def _describe_tensor(x: torch.Tensor, device: torch.device) -> Spec | Number:
    return Spec(0, x.dtype, tuple(x.shape), x.stride()) if x.device == device else Number(0, x.dtype, wrapped=False)


def _describe_number(x: Any) -> Number:
    if isinstance(x, bool | torch.SymBool):
        return Number(0, torch.bool)
    return Number(0, torch.int64 if isinstance(x, int | torch.SymInt) else torch.float64)
