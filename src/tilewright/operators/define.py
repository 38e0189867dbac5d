"""One declaration for each of our own operators.

Its schema, planner, fake kernel and autograd rule are derived here. `verify`, the fuzzer, the target matrix and the
sanitizer cases read it from DECLARED.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from operator import attrgetter
from types import NoneType
from typing import Annotated, Any, ClassVar, NamedTuple, Self, dataclass_transform, get_args, get_origin, get_type_hints

import torch
from torch import Tensor

from tilewright.compat import is_functorch_active, native_apply
from tilewright.core import Planner
from tilewright.core.layout import like_strides
from tilewright.operators import derivatives, saving
from tilewright.operators.cases import Case, Sampler
from tilewright.operators.checks import any_requires_grad
from tilewright.operators.library import Operator, tensors_in
from tilewright.operators.tape import recording
from tilewright.operators.tracing import is_traced

# Types of arguments, with their names in a schema. A planner gets a Spec for a tensor, and a Number for a float.
TensorLike = Annotated[Any, "Tensor"]
Written = Annotated[Any, "Tensor(a!)"]
WrittenList = Annotated[Any, "Tensor(a!)[]"]
ScalarLike = Annotated[Any, "Scalar"]
SymInt = Annotated[int, "SymInt"]

PRODUCT: dict[str, Any] = {"accumulates": True, "multiplies_matrices": True}  # the traits of a matrix product
Gradients = dict[str, Tensor | None]  # by the argument's name


class Output(NamedTuple):
    """A result to allocate. It is contiguous, unless it has `strides` or is laid out `like` a tensor."""

    shape: Sequence[Any]
    dtype: torch.dtype
    strides: Sequence[Any] | None = None
    like: Any = None


def like(x: Any, dtype: torch.dtype | None = None) -> Output:
    """As `torch.empty_like`."""
    return Output(x.shape, dtype or x.dtype, like=x)


@dataclass_transform(eq_default=False)
class Declaration:
    """A subclass's fields are an operator's arguments, in order. An instance is one call.

    `class Glu(Declaration, name="glu")` defines `torch.ops.tilewright.glu`, which `Glu.call(*args)` runs. Other
    keywords are fields of Op. A subclass without a name only lends its fields and methods to others.
    """

    call: ClassVar[Declared]
    public: ClassVar[str] = ""  # the function that error messages name
    constants: ClassVar[tuple[str, ...]] = ()  # float tensors that get no gradient
    twice_differentiable: ClassVar[bool] = False  # its backward is made of differentiable operators
    cases: ClassVar[tuple[Case, ...]] = ()  # together they launch every kernel that it has

    def __init_subclass__(cls, name: str | None = None, **traits: Any) -> None:
        dataclasses.dataclass(cls, eq=False)
        if name:
            cls.call = DECLARED[f"tilewright::{name}"] = Declared(name, cls, traits)

    def outputs(self) -> Any:
        """Checks the arguments, and describes the results. Its annotation gives the schema's return type."""
        raise NotImplementedError

    def plan(self, *args: Any, **kwargs: Any) -> None:
        """Takes a Planner and a Spec for each output. No other kernel can take the call, so it never declines."""
        raise NotImplementedError

    def run(self) -> Any:
        """In the place of `plan`: computes the results by calling other operators."""
        raise NotImplementedError

    def keeps(self) -> Any:
        """In training, the value of an argument named `keep`, which asks for extra results for the backward."""
        return True

    def differentiable_results(self) -> int | None:
        """How many of the first results have a gradient, if not all do."""
        return None

    def save(self, *args: Any, **kwargs: Any) -> Sequence[Tensor] | None:
        """Takes the results, and returns the tensors that the backward needs besides the arguments.

        It may set arguments to None so that they are not kept, and may note sizes and dtypes as new attributes.
        """
        return None

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        """`needs.x` says whether x's gradient is wanted. A result that went unused has None in `grads`.

        Popping a tensor from `saved` lets it be freed early.
        """
        raise NotImplementedError

    def reference(self) -> Any:
        """The results in plain PyTorch, less those that `keep` asks for. `verify` also differentiates it.

        It rounds as a model's own code would, and is run in the arguments' dtypes and in float64.
        """
        raise NotImplementedError

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        """A valid call."""
        raise NotImplementedError

    @classmethod
    def has(cls, method: str) -> bool:
        return any([method in vars(base) for base in cls.__mro__ if base is not Declaration])


class Declared(Operator):
    # Set by `verify`. It sees each call that needs a gradient, and returns what then runs that call's backward.
    gradient_observer: ClassVar[Callable[..., Any] | None] = None

    def __init__(self, name: str, declaration: type[Declaration], traits: dict[str, Any]) -> None:
        self.declaration = declaration
        hints = get_type_hints(declaration, localns={"Declared": Declared}, include_extras=True)
        fields = dataclasses.fields(declaration)  # type: ignore[arg-type]
        self.types = {field.name: _schema_type(hints[field.name]) for field in fields}
        self.arguments_of = attrgetter(*self.types)
        self.tensor_names = [name for name, kind in self.types.items() if kind in ("Tensor", "Tensor?")]
        self.keep_position = list(self.types).index("keep") if "keep" in self.types else None
        self.public = declaration.public or f"tilewright::{name}"
        defaults = {field.name: f"={field.default!r}" for field in fields if field.default is not dataclasses.MISSING}
        words = [f"{kind} {argument}{defaults.get(argument, '')}" for argument, kind in self.types.items()]
        returns = get_type_hints(declaration.outputs)["return"]
        self._packed = {list: list, tuple: tuple}.get(get_origin(returns), lambda results: next(iter(results), None))
        schema = f"({', '.join(words)}) -> {_schema_type(returns)}"
        composite = (lambda *args: declaration(*args).run()) if declaration.has("run") else None
        differentiate = self._apply if declaration.has("backward") else None
        super().__init__(name, schema, self._plan, self.empty_results, differentiate, composite, **traits)
        self._function: Any = type(declaration.__name__, (_Function,), {})  # its name shows in `grad_fn`
        if differentiate:
            self._native_apply, self._differentiate_eagerly = native_apply(self._function), self._apply_eagerly

    def check_types(self, args: tuple[Any, ...]) -> None:
        for (name, kind), value in zip(self.types.items(), args):
            if isinstance(value, Tensor):
                if value.requires_grad and not kind.startswith("Tensor") and torch.is_grad_enabled():
                    raise RuntimeError(f"{name} gets no gradient, and this one requires grad; pass a Python number")
            elif kind == "Tensor" or (kind == "Tensor?" and value is not None):
                raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
            elif kind.startswith("ScalarType") and not (value is None or isinstance(value, torch.dtype)):
                raise TypeError(f"{name} must be a torch.dtype such as torch.bfloat16, not {value!r}")

    def _plan(self, p: Planner, *args: Any) -> Any:
        call = self.declaration(*args)
        outputs = [
            p.empty(shape, dtype, strides if like is None else like_strides(like))
            for shape, dtype, strides, like in _listed(call.outputs())
        ]
        if self.op.multiplies_matrices:
            p.never_decline_for_speed()
        call.plan(p, *outputs)
        return self._packed(outputs)

    def empty_results(self, *args: Any) -> Any:
        first = tensors_in(args)[0]
        return self._packed([_empty(first, *output) for output in _listed(self.declaration(*args).outputs())])

    def _apply(self, *args: Any) -> Any:
        return self._packed(self._function.apply(self, *args))

    def _apply_eagerly(self, *args: Any) -> Any:
        """For a call that the shortcut found to have plain tensors, and no mode or tracer."""
        return self._apply(*args) if is_functorch_active() else self._packed(self._native_apply(self, *args))


DECLARED: dict[str, Declared] = {}


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operator: Declared, *args: Any) -> tuple[Tensor, ...]:
        call: Any = operator.declaration(*args)
        if (names := call.constants) and any_requires_grad(*[getattr(call, name) for name in names]):
            words = f"{' and '.join(names)}; detach them" if names[1:] else f"the {names[0]}; detach it"
            raise RuntimeError(f"{operator.public} has no gradient for {words}")
        if (at := operator.keep_position) is not None:
            given = *args[:at], (keep := call.keeps()), *args[at + 1 :]
            results = operator.without_gradient(*given)
            returned = results[:1]
            if call.keep:  # only the replay of a traced forward asks for the extra results itself
                returned = results if call.keep == keep else operator.without_gradient(*args)
            count = 1
        else:
            results = returned = _listed(operator.without_gradient(*(given := args)))
            count = call.differentiable_results()
        if tape := recording.tape:
            tape.record(ctx, operator.without_gradient, given, results)
        if count is not None and count < len(returned):
            ctx.mark_non_differentiable(*returned[count:])
        ctx.observed = Declared.gradient_observer and Declared.gradient_observer(operator, args)
        saved, ctx.operator, ctx.state = call.save(*results) or (), operator, vars(call)
        saving.save(ctx, [*map(ctx.state.pop, operator.tensor_names), *saved])
        ctx.set_materialize_grads(False)
        return tuple(returned)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        operator, wanted = ctx.operator, ctx.needs_input_grad[1:]
        declaration, names = operator.declaration, operator.tensor_names
        if not any([grad is not None for grad in grads]):
            return (None,) * (1 + len(wanted))
        if not declaration.twice_differentiable:
            derivatives.refuse_second_derivative(operator.public)
        call, saved = object.__new__(declaration), saving.saved(ctx)
        call.__dict__ = ctx.state | dict(zip(names, saved))
        del saved[: len(names)]
        if saved and not is_traced():
            ctx.maybe_clear_saved_tensors()
        needs = declaration(*wanted)
        found = ctx.observed(call, needs, grads, saved) if ctx.observed else call.backward(needs, grads, saved)
        return None, *[found[name] if needed else None for name, needed in zip(operator.types, wanted)]


_SCHEMA_TYPES = {Output: "Tensor", torch.dtype: "ScalarType", NoneType: "()"}


def _schema_type(hint: Any) -> str:
    origin, parts = get_origin(hint), get_args(hint)
    if origin is None:
        return _SCHEMA_TYPES.get(hint, hint.__name__)
    if origin is Annotated:
        return parts[1]
    if origin is tuple:
        return f"({', '.join(map(_schema_type, parts))})"
    return _schema_type(parts[0]) + ("[]" if origin is list else "?")


def _listed(results: Any) -> Sequence[Any]:
    return results if type(results) in (list, tuple) else () if results is None else (results,)


def _empty(first: Tensor, shape: Any, dtype: torch.dtype, strides: Any, like: Tensor | None) -> Tensor:
    if like is not None:
        return torch.empty_like(like, dtype=dtype)
    return (
        first.new_empty(shape, dtype=dtype) if strides is None else first.new_empty_strided(shape, strides, dtype=dtype)
    )
