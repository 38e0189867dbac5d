"""The one registry of operators. Overrides, the docs' lists and the conformance tests derive from it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch

from tilewright.compat import OpOverload, dispatch_key_for_device, has_any_kernel, has_kernel_for_key, schema_of
from tilewright.core.plan import Plan
from tilewright.core.planner import Awaiting, Decline, Planner
from tilewright.core.spec import Spec, specs_in

_FEW_INTEGERS = 2**20  # elements, up to which any kernel takes a few microseconds
_SLOW_WHEN_SMALL = ("sort", "topk")  # PyTorch launches several kernels for each

PlannerFunction = Callable[..., Any]
_Function = TypeVar("_Function", bound=PlannerFunction)


@dataclass(frozen=True, eq=False)
class Op:
    """An overload and its planner, which takes a Planner and then the schema's arguments in order.

    Tensors arrive as Specs. Scalars and floats arrive as run-time Numbers, unless named in `static`. So does a
    Python number or 0-d CPU tensor in the place of a tensor named in `host_scalars`; elsewhere it is declined.
    """

    overload: OpOverload
    planner: PlannerFunction
    static: Collection[str] = ()
    host_scalars: Collection[str] = ()
    sizes: Collection[str] = ()  # integers that change with the shapes, though the schema does not call them SymInt
    elementwise: bool = False  # an output may be the very elements of an input
    counts_writes: bool = True  # autograd sees its writes to tensors in lists. A fused optimizer's are hidden
    accumulates: bool = False  # it sums floats, so PyTorch's kernel for it is not batch invariant
    draws: bool = False  # it takes random numbers from a generator
    multiplies_matrices: bool = False  # its plans depend on the TF32 setting and on pinned GEMM fields
    convolves: bool = False  # its plans depend on cuDNN's TF32 setting
    launch_code: Callable[..., Any] | None = None  # a user's, which its planner traces
    without_plan: Callable[..., Any] | None = None  # takes the declined calls of an op that is not ATen's

    @property
    def name(self) -> str:
        """Such as "add.Tensor", or "silu" for a default overload. Only ATen's namespace is left out."""
        return self.overload.name().removeprefix("aten::")

    @property
    def family(self) -> str:
        """The name that its functional, in-place and `out=` forms share."""
        packet = self.name.partition(".")[0]
        return packet.replace("__i", "__", 1) if packet.startswith("__") else packet.removesuffix("_")

    def runs_on(self, device_type: str) -> bool:
        """Whether PyTorch has a kernel there, for ours to replace and for declined calls to go to."""
        explicit = ("CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
        return _has_kernel(self.overload, dispatch_key_for_device(device_type), *explicit)

    def plan(self, p: Planner, args: Sequence[Any]) -> Plan:
        try:
            plan = p.finish(self.planner(p, *args))
        except Awaiting as stage:
            plan = p.finish(None, *stage.args)
        is_optional = p.policy.mode == "fast" and not p.target.interpreted and self.overload.namespace == "aten"
        if (
            is_optional
            and plan.launches
            and not p.has_read
            and self.family not in _SLOW_WHEN_SMALL
            and _are_few_integers(specs_in((*args, *plan.buffers)))
        ):
            raise Decline("a small call on integers or bools saves less time than its kernel takes to compile")
        return plan

    @property
    def run_time_arguments(self) -> tuple[str, ...]:
        arguments = schema_of(self.overload).arguments
        numbers = [
            a.name
            for a in arguments
            if _holds(a.type, torch.NumberType | torch.FloatType) and a.name not in self.static
        ]
        return (*numbers, *self.host_scalars)

    @cached_property
    def size_arguments(self) -> tuple[str, ...]:
        """The integer arguments that a general plan takes as inputs."""
        return (
            *[a.name for a in schema_of(self.overload).arguments if _holds(a.real_type, torch.SymIntType)],
            *self.sizes,
        )


REGISTRY: dict[str, Op] = {}
OWN_OPS: dict[str, Op] = {}  # `torch.ops.tilewright.*`, which the switch does not govern


def op(*overloads: OpOverload, **options: Any) -> Callable[[_Function], _Function]:
    """Declares the planner of ATen overloads. `options` are Op's other fields."""

    def register(planner: _Function) -> _Function:
        for overload in overloads:
            declared = Op(overload, planner, **options)
            if is_composite(overload):
                raise ValueError(f"{declared.name} has no kernel of its own; an override would cut its gradient")
            if REGISTRY.setdefault(declared.name, declared) is not declared:
                raise ValueError(f"{declared.name} is declared twice")
        return planner

    return register


def is_composite(overload: OpOverload) -> bool:
    """Whether autograd sees the operators that it calls, instead of the overload itself."""
    return _has_kernel(overload, "CompositeImplicitAutograd") and not _has_kernel(overload, "CPU", "Autograd")


def is_view(overload: OpOverload) -> bool:
    """Whether it only makes or changes a view, as `transpose` and `transpose_` do."""
    return overload.is_view or torch.Tag.inplace_view in overload.tags


def has_own_kernel(overload: OpOverload) -> bool:
    """False for TorchScript's overloads, and for those that only call another form."""
    registered = has_any_kernel(overload.name())
    return registered and not is_composite(overload) and torch.Tag.generated not in overload.tags


def _has_kernel(overload: OpOverload, *keys: str) -> bool:
    return any(has_kernel_for_key(overload.name(), key) for key in keys)


def _are_few_integers(tensors: Iterable[Spec]) -> bool:
    """Such calls keep a model's masks and positions. They come in many layouts, and none is called often."""
    return all(not x.dtype.is_floating_point and x.numel <= _FEW_INTEGERS for x in tensors)


def _holds(schema_type: Any, kind: Any) -> bool:
    if isinstance(schema_type, torch.OptionalType | torch.ListType):
        return _holds(schema_type.getElementType(), kind)
    return isinstance(schema_type, kind)
