"""A decode step as a straight list of operator calls, which can be rewritten and then captured.

Views are not listed. A tensor stands for its layout in its storage, and a storage for the call that created it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tilewright.compat import OpOverload, TorchDispatchMode, disable_autocast, schema_of, storage_id
from tilewright.core.op import is_view
from tilewright.models.patch.serving import PLAIN_TYPES
from tilewright.operators.define import DECLARED, Declaration
from tilewright.operators.library import tensors_in

aten = torch.ops.aten
_HOST_READ = "its decode step reads a tensor's values on the host"
COPIES = (aten._to_copy.default, aten.copy_.default)
_MONOTONIC = (aten.max.default, aten.add.Tensor, aten.gt.Scalar, aten.ge.Scalar, aten.lt.Scalar, aten.le.Scalar)
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)


class Unreplayable(Exception):
    """Its message is the reason in the report, so it holds no size."""


class UnreplayableForNow(Unreplayable):
    """The next call tries again."""


class Node:
    def __init__(self, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any], results: Sequence[Tensor]) -> None:
        self.op, self.args, self.kwargs, self.results = op, args, kwargs, results
        self.inputs = {storage_id(x): x for x in tensors_in([*args, *kwargs.values()])}
        self.writes = set(map(storage_id, _written(op, args, kwargs)))
        self.creates = set(map(storage_id, results)) - self.inputs.keys()

    @classmethod
    def of(cls, call: Declaration, results: Sequence[Tensor]) -> Node:
        return cls(call.call.overload, call.call.arguments_of(call), {}, results)

    def call(self, *declarations: type[Declaration]) -> Any:
        """The arguments by name, if it calls one of these."""
        return next((each(*self.args) for each in declarations if each.call.overload is self.op), None)


class Program:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.creators: dict[int, Node] = {}  # by storage
        self.written: set[int] = set()

    def append(self, node: Node) -> None:
        self.nodes.append(node)
        self.creators |= dict.fromkeys(node.creates, node)
        self.written |= node.writes

    def source(self, x: Tensor) -> Node | None:
        """The call that gave `x` its values, if that call would give the same ones at any later time."""
        node = self.creators.get(storage_id(x))
        return node if node and self.written.isdisjoint([*node.inputs, *node.creates]) else None

    def needed_for(self, storages: Collection[int]) -> list[Node]:
        needed, nodes = set(storages), []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.creates | node.writes):
                needed |= node.inputs.keys()
                nodes.append(node)
        return nodes[::-1]

    def prune(self, result: Tensor) -> None:
        self.nodes = self.needed_for({storage_id(result), *(self.written - self.creators.keys())})

    def readers(self) -> dict[int, list[Node]]:
        found = defaultdict(list)
        for node in self.nodes:
            for storage in node.inputs:
                found[storage].append(node)
        return found

    def externals(self) -> dict[int, Tensor]:
        """Weights, constants and the step's own buffers."""
        return {key: x for node in self.nodes for key, x in node.inputs.items() if key not in self.creators}

    def run(self, result: Tensor) -> Tensor:
        """Frees each storage after its last use. Autocast has already had its effect on the calls."""
        last_uses = {storage: node for node in self.nodes for storage in (*node.creates, *node.inputs)}
        del last_uses[storage_id(result)]
        live: dict[int, Tensor] = {}

        def current(x: Tensor) -> Tensor:
            base = live.get(storage_id(x))
            return x if base is None else _laid_out_like(x, base)

        with disable_autocast():
            for node in self.nodes:
                found = node.op(*map_tensors(current, node.args), **map_tensors(current, node.kwargs))
                for recorded, actual in zip(node.results, tensors_in([found]), strict=True):
                    if storage_id(recorded) in node.creates:
                        if essential_layout(recorded) != essential_layout(actual):
                            raise Unreplayable(f"{node.op} does not always lay its result out in the same way")
                        live[storage_id(recorded)] = actual
                for storage in (*node.creates, *node.inputs):
                    if last_uses.get(storage) is node:
                        live.pop(storage, None)
            return current(result)


class Branch(NamedTuple):
    """Python's test of a position against a limit, as in long or dynamic rope. A step holds only for one outcome."""

    test: Program
    condition: Tensor
    outcome: bool

    def holds(self) -> bool:
        return bool(self.test.run(self.condition)) == self.outcome


class Recorder(TorchDispatchMode):
    """PyTorch's operators run, so that masks have their values. Ours give zeros, since many are about to be fused."""

    def __init__(self, counters: Tensor, writable: Sequence[Tensor]) -> None:
        """`counters` grow by one in each step."""
        super().__init__()
        self.program, self._device, self._counters = Program(), counters.device, storage_id(counters)
        self.branches: list[Branch] = []
        self._writable = {self._counters, *map(storage_id, writable)}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Autocast's cached copies of weights would go stale in a graph. The forward may turn its cache on again."""
        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)
        torch.clear_autocast_cache()
        try:
            with _NoRawMemory(), self:
                yield
        finally:
            torch.set_autocast_cache_enabled(caches)
            torch.clear_autocast_cache()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in([*args, *kwargs.values()])
        if odd := next((type(x) for x in tensors if type(x) not in PLAIN_TYPES or x.is_conj() or x.is_neg()), None):
            raise Unreplayable(f"its decode step uses a {odd.__name__} that is not plain memory")
        if is_view(op):
            return op(*args, **kwargs)
        for x in _written(op, args, kwargs):
            if storage_id(x) not in self._writable and storage_id(x) not in self.program.creators:
                raise Unreplayable("its decode step writes to a tensor outside its cache")
        if op is aten.index_put_.default and _fills_by_mask(*args):
            x, (mask,), value = args[:3]
            with self:
                return x.copy_(torch.where(mask, value, x))
        goes_to = kwargs.get("device") or next((x.device for x in tensors if not x.is_cpu), torch.device("cpu"))
        if goes_to.type != self._device.type and all([x.is_cpu for x in tensors]):
            return op(*args, **kwargs)  # a constant
        if op is aten._local_scalar_dense.default and (branch := self._branch_on(args[0])):
            self.branches.append(branch)
            return branch.outcome
        if goes_to.type != self._device.type or reads_values(op, args):
            raise Unreplayable(_HOST_READ)
        if torch.Tag.nondeterministic_seeded in op.tags:
            is_attention = "attention" in op.name()
            raise Unreplayable("its attention runs the stock code" if is_attention else "its decode step is random")

        def snapshot(x: Tensor) -> Tensor:
            """A later call may change the tensor's shape in place. A graph cannot copy from the host."""
            return (x.to(self._device) if x.ndim or op in COPIES else x).detach()

        return self.record(op, args, kwargs, map_tensors(snapshot, args), map_tensors(snapshot, kwargs))

    def _branch_on(self, condition: Tensor) -> Branch | None:
        """If the condition changes at most once as the counters grow."""
        test = Program()
        for node in self.program.needed_for({storage_id(condition)}):
            test.append(node)
        is_monotonic = all([node.op in _MONOTONIC and len(node.inputs) == 1 for node in test.nodes])
        if condition.dtype is not torch.bool or not is_monotonic or test.externals().keys() != {self._counters}:
            return None
        return Branch(test, condition, bool(condition))

    def record(self, op: OpOverload, args: Any, kwargs: Any, kept_args: Any, kept_kwargs: Any) -> Any:
        if declared := DECLARED.get(op.name()):
            result = map_tensors(Tensor.zero_, declared.empty_results(*args))
        else:
            result = op(*args, **kwargs)
        node = Node(op, kept_args, kept_kwargs, [x.detach() for x in tensors_in([result])])
        if node.creates or node.writes:
            self.program.append(node)
        return result


class _NoRawMemory(TorchFunctionMode):
    """A kernel that is launched on an address would be missing from the program."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (Tensor.data_ptr, Tensor.__dlpack__):
            raise Unreplayable("its decode step launches a kernel outside PyTorch's dispatcher")
        if function in (Tensor.tolist, Tensor.numpy):
            raise Unreplayable(_HOST_READ)
        return function(*args, **kwargs or {})


def essential_layout(x: Tensor) -> tuple[Any, ...]:
    """Equal for two views of a storage that differ only by dimensions of one."""
    return x.dtype, x.storage_offset(), [pair for pair in zip(x.shape, x.stride()) if pair[0] != 1]


def is_same(x: Tensor, y: Tensor) -> bool:
    return storage_id(x) == storage_id(y) and essential_layout(x) == essential_layout(y)


def _fills_by_mask(x: Tensor, indices: list[Tensor | None], value: Tensor, accumulate: bool = False) -> bool:
    """`x[mask] = number`, which needs no count of the mask."""
    mask = indices[0] if len(indices) == 1 else None
    return mask is not None and (mask.dtype, mask.shape, value.ndim) == (torch.bool, x.shape, 0) and not accumulate


def reads_values(op: OpOverload, args: Sequence[Any]) -> bool:
    """Whether the host must wait for the device, which a graph cannot."""
    if op.overloadpacket in _INDEXING:
        return any([x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1]])
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags


def _written(op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    if not (schema := schema_of(op)).is_mutable:
        return []
    given = dict(zip([x.name for x in schema.arguments], args)) | kwargs
    return tensors_in([given.get(x.name) for x in schema.arguments if x.is_write])


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """As `tree_map_only`, which takes ten times as long."""
    if type(value) in (list, tuple):
        return type(value)([map_tensors(function, item) for item in value])
    if type(value) is dict:
        return {name: map_tensors(function, item) for name, item in value.items()}
    return function(value) if isinstance(value, Tensor) else value


def _laid_out_like(x: Tensor, base: Tensor) -> Tensor:
    if x.dtype is base.dtype:
        return base.as_strided(x.shape, x.stride(), x.storage_offset())
    return x.new_empty(0).set_(base.untyped_storage(), x.storage_offset(), x.shape, x.stride())
