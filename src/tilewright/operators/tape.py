"""Records our operators' calls in a checkpoint's first run, so that its recomputation runs none of the model's Python.

Autograd's graph tells where each tensor came from. If any that is needed came from a call that was not recorded, the
tape is abandoned, and the function is run again as usual.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tilewright.compat import disable_autocast, view_base, write_count

_VIEWS = "View", "ReshapeAlias", "T", "Transpose", "Permute", "Expand", "Unsqueeze", "Slice", "Select", "Split"
_VIEW_NODES = frozenset([f"{name}Backward0" for name in (*_VIEWS, "SplitWithSizes")])
_LEAST_ROOM = 2**20  # in bytes


class _Result(NamedTuple):
    """One of a call's results, or a view of it."""

    call: int
    number: int
    layout: tuple[Any, ...] | None = None  # the arguments of `as_strided`


class _Call(NamedTuple):
    function: Callable[..., Any]
    args: list[Any]
    places: list[int]  # of the arguments that are a _Result


class _Abandoned(Exception):
    pass


class Tape:
    """`obstacle` is why it cannot be replayed, if so. It holds no activation but the checkpoint's inputs."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.obstacle: str | None = None
        self._calls: list[_Call] = []
        self._saved: list[_Result | Tensor] = []
        inputs = [x for x in inputs if _is_plain(x)]
        self._held = {id(x): (x, write_count(x), x.data_ptr()) for x in inputs}
        # Small tensors with no gradient, such as angles and seeds, are held. This bounds what that can cost.
        self._room = max(sum([x.nbytes for x in inputs]), _LEAST_ROOM)
        self._producers: dict[Any, tuple[int, list[int]]] = {}  # by node: the call, and its results' write counts
        self._latest: dict[int, tuple[Tensor, _Result]] = {}  # the last call's tensors, which it is about to save

    def record(self, node: Any, function: Callable[..., Any], args: Sequence[Any], results: Sequence[Tensor]) -> None:
        """`function(*args)` must give `results` again, in new memory. `node` is their `grad_fn`."""
        call, latest, args, places = len(self._calls), {}, list(args), []
        try:
            for place, x in enumerate(args):
                if isinstance(x, Tensor) and (source := self._source_of(x)) is not x:
                    args[place], latest[id(x)] = source, (x, source)
                    places.append(place)
        except _Abandoned as reason:
            return self._abandon(str(reason))
        for number, y in enumerate(results):
            latest[id(y)] = y, _Result(call, number)
        self._calls.append(_Call(function, args, places))
        self._producers[node], self._latest = (call, [*map(write_count, results)]), latest

    def save(self, x: Tensor) -> None:
        try:
            self._saved.append(found[1] if (found := self._latest.get(id(x))) else self._source_of(x))
        except _Abandoned as reason:
            self._abandon(str(reason))

    def end(self) -> None:
        """The nodes hold this tape, so it must let go of them."""
        self._producers, self._latest = {}, {}

    def replay(self) -> list[Tensor] | None:
        """The saved tensors. Sharded or offloaded weights may have moved, and only the model can fetch them."""
        if any([write_count(x) != writes or x.data_ptr() != address for x, writes, address in self._held.values()]):
            self._abandon("a tensor that it read has changed or moved")
        if self.obstacle:
            return None
        results: list[Sequence[Tensor]] = []

        def value_of(source: _Result) -> Tensor:
            x = results[source.call][source.number]
            return x.as_strided(*source.layout) if source.layout else x

        needed = 1 + max([x.call for x in self._saved if type(x) is _Result], default=-1)
        with torch.no_grad(), disable_autocast():
            for function, args, places in self._calls[:needed]:
                args = args.copy()
                for place in places:
                    args[place] = value_of(args[place])
                found = function(*args)
                results.append((found,) if isinstance(found, Tensor) else found)
            return [value_of(x) if isinstance(x, _Result) else x for x in self._saved]

    def _source_of(self, x: Tensor) -> Any:
        """A _Result, or x itself if it is held."""
        if id(x) in self._held:
            return x
        if type(x) is not nn.Parameter:
            if not _is_plain(x):
                raise _Abandoned("it uses a tensor that is not plain memory")
            if type(base := view_base(x)) is not nn.Parameter and id(base) not in self._held:
                if x.requires_grad:
                    return self._result_of(x)
                self._room -= x.untyped_storage().nbytes()
                if self._room < 0:
                    raise _Abandoned("it uses large tensors that have no gradient")
        self._held[id(x)] = x, write_count(x), x.data_ptr()
        return x

    def _result_of(self, x: Tensor) -> _Result:
        node: Any = x.grad_fn
        number, layout = x.output_nr, None
        while node not in self._producers:
            if (name := type(node).__name__) not in _VIEW_NODES:
                raise _Abandoned(f"it uses a tensor whose grad_fn is {node and name}")
            (node, number), layout = node.next_functions[0], layout or (x.shape, x.stride(), x.storage_offset())
        call, writes = self._producers[node]
        if write_count(x) != writes[number]:
            raise _Abandoned("it changes a tensor in place")
        return _Result(call, number, layout)

    def _abandon(self, reason: str) -> None:
        self.obstacle, self._calls, self._saved, self._held = self.obstacle or reason, [], [], {}
        self.end()
        if recording.tape is self:
            recording.tape = None


def _is_plain(x: Tensor) -> bool:
    return type(x) is Tensor and x.layout is torch.strided and not x.is_nested


class _Recording(threading.local):
    tape: Tape | None = None


recording = _Recording()


def taped(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """`function(*args)`, for one of PyTorch's operators that gives a new tensor, and whose inputs autocast leaves."""
    result = function(*args)
    if not is_dynamo_compiling() and (tape := recording.tape) and (node := result.grad_fn):
        tape.record(node, function, args, (result,))
    return result
