"""Runs a user's code on small CPU tensors, and stops it at anything that other inputs could make matter."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tilewright.compat import tree_leaves, tree_map_only, write_count
from tilewright.models.patch.probing.dependencies import Dependencies

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# These move values or describe a tensor, and so hide no threshold.
_STRUCTURAL = frozenset(
    {
        *("shape", "size", "numel", "len", "dim", "ndim", "dtype", "device", "to", "type", "type_as", "float"),
        *("view", "view_as", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "expand", "expand_as"),
        *("transpose", "permute", "mT", "T", "contiguous", "clone", "getitem", "chunk", "split", "unbind"),
        *("cat", "concat", "stack", "repeat", "repeat_interleave", "tile"),
    }
)
ARITHMETIC = frozenset({"add", "radd", "sub", "rsub", "mul", "rmul", "div", "truediv", "rdiv", "neg"})
_IN_PLACE = ("__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__")
_TOLERANCE = {torch.float32: 2e-5, torch.float16: 6e-3, torch.bfloat16: 4e-2}


class Mismatch(Exception):
    """The code is none of our forms. The message says why."""


class StandIn:
    """An object with only these attributes. Code that reads any other raises, even if it gives `getattr` a default."""

    def __init__(self, **attributes: Any) -> None:
        vars(self).update(attributes)

    def __getattr__(self, name: str) -> Any:
        raise Mismatch(f"it reads `{name}`")


class Probe:
    """One attempt to recognise a function, or a module's method.

    twin: a copy of the module with tensors of its own, so that nothing of the user's is read or written.
    """

    def __init__(self, function: Any, module: nn.Module | None, dependencies: Dependencies) -> None:
        self.function, self.dependencies = function, dependencies
        self.operators: frozenset[str] = frozenset()  # that it may call, besides the structural ones
        self.size_limit: int | None = None  # it may compare sizes with each other, and with numbers up to this
        self.calls: list[tuple[str, torch.dtype]] = []  # of the last run, each with its first tensor's dtype
        self.dropouts: list[tuple[str, float]] | None = None  # if a list, their rates go here and are set to 0
        self.generator = torch.Generator().manual_seed(0)
        self.twin: Any = None if module is None else _twin_of(module)
        for name in dependencies.tensors:
            if len(shape := dependencies.settings[f"{name}.shape"]) < 2:  # a matrix may be huge
                self.set_attribute(name, self.random(*shape))

    def random(self, *shape: int) -> Tensor:
        """Values that every dtype holds exactly."""
        values = torch.randn(shape, generator=self.generator, dtype=torch.float32)
        return values.bfloat16().half().float()

    def set_attribute(self, name: str, value: Any) -> None:
        vars(self.twin)[name] = value

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the function, after the twin if there is one. Training and evaluation must agree."""
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        writes = list(map(write_count, inputs))
        result = self.run_unchecked(*args, **kwargs)
        if any(["training" in x.__code__.co_names for x in self.dependencies.functions]) and self.twin is not None:
            self.twin.training = not self.twin.training
            if not agree(self.run_unchecked(*args, **kwargs), result):
                raise Mismatch("it differs between training and evaluation")
        if writes != list(map(write_count, inputs)):
            raise Mismatch("it writes to its input")
        return result

    def run_unchecked(self, *args: Any, **kwargs: Any) -> Any:
        self.calls = []
        with _Watch(self):
            return self.function(*args, **kwargs) if self.twin is None else self.function(self.twin, *args, **kwargs)

    def matches(self, reference: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
        """Whether it takes these arguments, and gives the reference's results."""
        try:
            return agree(self.run(*args, **kwargs), reference(*args, **kwargs))
        except (RuntimeError, ValueError, IndexError, TypeError, AssertionError):
            return False

    def require_same_gradients(
        self, stock: Callable[[], Any], ours: Callable[[], Any], inputs: Sequence[Tensor]
    ) -> None:
        """Equal results do not show a `detach` or a `no_grad`."""
        for x in inputs:
            x.requires_grad_()
        results = [[x for x in tree_leaves(run()) if _is_float(x)] for run in (stock, ours)]
        grads = [self.random(*x.shape) for x in results[1]]
        pairs = zip(*[_gradients(outputs, grads, inputs) for outputs in results])
        if not all([(actual - expected).norm() <= expected.norm() / 1000 for actual, expected in pairs]):
            raise Mismatch("its gradient is not that of its result")
        for x in inputs:
            x.requires_grad_(False)


def agree(actual: Any, expected: Any, slack: float = 1) -> bool:
    """Shapes and dtypes are equal, and each value is near, as measured by its own size and its row's."""
    if isinstance(expected, tuple | list):
        is_alike = isinstance(actual, tuple | list) and len(actual) == len(expected)
        return is_alike and all([agree(a, e, slack) for a, e in zip(actual, expected)])
    if not (isinstance(actual, Tensor) and isinstance(expected, Tensor)):
        return actual is expected
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    size = expected.detach().double().abs()
    allowed = slack * _TOLERANCE[expected.dtype] * (size + size.mean(-1, keepdim=True))
    return bool(((actual.detach().double() - expected.detach().double()).abs() <= allowed).all())


def first(candidates: Iterable[Any], fits: Callable[[Any], bool], kind: str) -> Any:
    for candidate in candidates:
        if fits(candidate):
            return candidate
    raise Mismatch(f"its results match none of Tilewright's forms of {kind}")


def in_dtype(values: Any, dtype: torch.dtype) -> Any:
    return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, values)


def _gradients(outputs: Sequence[Tensor], grads: Sequence[Tensor], inputs: Sequence[Tensor]) -> Any:
    total: Any = sum((x * grad).sum() for x, grad in zip(outputs, grads))
    return torch.autograd.grad(total + 0 * inputs[0].sum(), inputs, materialize_grads=True)


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _twin_of(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    state = {name: x for name, x in vars(module).items() if not isinstance(x, Tensor) and name != "forward"}
    for name, x in state.items():
        if isinstance(x, MethodType) and x.__self__ is module:
            state[name] = MethodType(x.__func__, twin)
    state["_modules"] = copy.copy(module._modules)
    for table in ("_parameters", "_buffers"):
        state[table] = {name: None for name, x in state[table].items() if x is None}
    vars(twin).update(state)
    return twin


class _Watch(TorchFunctionMode):
    """Refuses an operator before it runs, so a probe never draws a random number."""

    def __init__(self, probe: Probe) -> None:
        super().__init__()
        self._probe = probe

    def __torch_function__(self, function: Any, types: Collection[type], args: Any = (), kwargs: Any = None) -> Any:
        probe, kwargs = self._probe, kwargs or {}
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        if name in ("__bool__", "__int__", "__float__", "item", "tolist"):
            raise Mismatch("it branches on a value")
        name = name[3:-2] if name in _IN_PLACE else name.strip("_")
        if name not in _STRUCTURAL and name not in probe.operators:
            raise Mismatch(f"it calls `{name}`")
        rate = kwargs.get("p", kwargs.get("dropout_p")) if "dropout" in name or "attention" in name else 0
        if rate and kwargs.get("training", True):
            if probe.dropouts is None:
                raise Mismatch("it has a dropout of its own")
            probe.dropouts.append((name, rate))
            kwargs = kwargs | {"p" if "p" in kwargs else "dropout_p": 0.0}
        if name == "getitem" and _has_fixed_bound(args[0], args[1], probe.size_limit):
            raise Mismatch("it slices at a fixed position")
        if args and isinstance(args[0], Tensor):
            probe.calls.append((name, args[0].dtype))
        result = function(*args, **kwargs)
        if name not in ("shape", "size", "numel"):
            return result
        if isinstance(result, int):
            return _Size.of(result, probe.size_limit)
        # With a limit, the last size is a head's, by which attention chooses among equal kernels.
        watched = len(result) - (probe.size_limit is not None)
        return torch.Size([*[_Size.of(size, probe.size_limit) for size in result[:watched]], *result[watched:]])


def _has_fixed_bound(x: Tensor, index: Any, size_limit: int | None) -> bool:
    """Such a slice may take the whole of a probe's tensor, and only part of a larger one."""
    slices = [each for each in (index if isinstance(index, tuple) else [index]) if isinstance(each, slice)]
    bounds = [abs(bound) for each in slices for bound in (each.start, each.stop) if type(bound) is int]
    return max(bounds, default=0) > (1 if size_limit is None else max(size_limit, *x.shape))


class _Size(int):
    """A tensor's size, or a number computed from one. A branch on it might go another way at other sizes."""

    limit: int | None

    @classmethod
    def of(cls, value: int, limit: int | None) -> _Size:
        size = cls(value)
        size.limit = limit
        return size

    __hash__ = int.__hash__

    def __bool__(self) -> bool:
        return self != 0


def _arithmetic(name: str) -> Callable[..., Any]:
    def method(self: _Size, *others: Any) -> Any:
        result = getattr(int, name)(self, *others)
        return _Size.of(result, self.limit) if type(result) is int else result

    return method


def _comparison(compare: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: _Size, other: Any) -> Any:
        result = compare(int(self), int(other) if isinstance(other, int) else other)
        if isinstance(other, _Size) and compare in (operator.eq, operator.ne):  # a check that two tensors fit
            return result
        if self.limit is None or not (isinstance(other, _Size) or other <= self.limit):
            raise Mismatch("it branches on a size")
        return result

    return method


for _name in ("add", "radd", "sub", "rsub", "mul", "rmul", "floordiv", "rfloordiv", "mod", "rmod", "neg"):
    setattr(_Size, f"__{_name}__", _arithmetic(f"__{_name}__"))
for _name in ("lt", "le", "eq", "ne", "gt", "ge"):
    setattr(_Size, f"__{_name}__", _comparison(getattr(operator, _name)))
