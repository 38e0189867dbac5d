"""Records our operators' calls in a checkpoint's first run, so that its recomputation runs none of the model's Python.

Autograd's graph tells where each tensor came from. If any that is needed came from a call that was not recorded, the
tape is abandoned, and the function is run again as usual.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from tilewright.compat import below_view_tracking, disable_autocast, tensor_id, view_base, write_count

_VIEWS = "View", "ReshapeAlias", "T", "Transpose", "Permute", "Expand", "Unsqueeze", "Slice", "Select", "Split"
_VIEW_NODES = frozenset([f"{name}Backward0" for name in (*_VIEWS, "SplitWithSizes")])
_CONSTANTS = frozenset([type(None), bool, int, float, str])  # `isinstance` is slow to refuse these
_LEAST_SPARE_BYTES = 2**20


# Records are plain tuples, which Python makes five times as quickly as named ones.
_Result = tuple[int, int, Any]  # a call, the number of its result, and for a view of that the arguments of `as_strided`
_Call = tuple[Callable[..., Any], list[Any], list[int]]  # a function, its arguments, and the places of each _Result


class _Abandoned(Exception):
    pass


class Tape:
    """`obstacle` is why it cannot be replayed, if so."""

    def __init__(self, inputs: Sequence[Tensor], obstacle: str | None) -> None:
        self.obstacle = obstacle
        self._calls: list[_Call] = []
        self._saved: list[_Result | Tensor] = []
        inputs = [x for x in inputs if _is_plain(x)]
        self._held = {tensor_id(x): (x, write_count(x), x.data_ptr()) for x in inputs}
        # Tensors with no gradient, such as angles, seeds and LoRA's `hidden`, are held, up to the inputs' size.
        self._spare_bytes = max(sum([x.nbytes for x in inputs]), _LEAST_SPARE_BYTES)
        self._producers: dict[Any, tuple[int, list[int]]] = {}  # by node: the call, and its results' write counts
        # The last call's tensors, which it is about to save, with their write counts.
        self._last_call: dict[int, tuple[Tensor, int, _Result]] = {}

    def record(self, node: Any, function: Callable[..., Any], args: Sequence[Any], results: Sequence[Tensor]) -> None:
        """`function(*args)` must give `results` again, in new memory. `node` is their `grad_fn`."""
        call, tensors, args, places = len(self._calls), {}, list(args), []
        try:
            for place, x in enumerate(args):
                if type(x) in _CONSTANTS:
                    continue
                if not isinstance(x, Tensor):
                    self._hold_parts(x)
                elif (source := self._source_of(x)) is not x:
                    args[place], tensors[tensor_id(x)] = source, (x, write_count(x), source)
                    places.append(place)
        except _Abandoned as reason:
            return self._abandon(str(reason))
        for number, y in enumerate(results):
            tensors[tensor_id(y)] = y, write_count(y), (call, number, None)
        self._calls.append((function, args, places))
        self._producers[node], self._last_call = (call, [*map(write_count, results)]), tensors

    def save(self, x: Tensor) -> None:
        _, writes, source = self._last_call.get(tensor_id(x), (None, None, None))
        try:
            self._saved.append(source if source and writes == write_count(x) else self._source_of(x))
        except _Abandoned as reason:
            self._abandon(str(reason))

    def end(self) -> None:
        """The nodes hold this tape, so it must let go of them."""
        self._producers, self._last_call = {}, {}

    def replay(self) -> list[Any] | None:
        """The saved tensors. Sharded or offloaded weights may have moved, and only the model can fetch them."""
        if any([write_count(x) != writes or x.data_ptr() != address for x, writes, address in self._held.values()]):
            self._abandon("a tensor that it read has changed or moved")
        if self.obstacle:
            return None
        results: list[Sequence[Tensor]] = []

        def value_of(source: _Result) -> Tensor:
            call, number, layout = source
            return results[call][number].as_strided(*layout) if layout else results[call][number]

        needed = 1 + max([x[0] for x in self._saved if type(x) is tuple], default=-1)
        with below_view_tracking(), torch.no_grad(), disable_autocast():
            for function, args, places in self._calls[:needed]:
                args = args.copy()
                for place in places:
                    args[place] = value_of(args[place])
                found = function(*args)
                results.append((found,) if isinstance(found, Tensor) else found)
            return [value_of(x) if type(x) is tuple else x for x in self._saved]

    def _source_of(self, x: Tensor) -> Any:
        """A _Result, or x itself if it is held."""
        key = tensor_id(x)
        if type(x) is not nn.Parameter:
            if key in self._held:
                return x
            if not _is_plain(x):
                raise _Abandoned("it uses a tensor that is not plain memory")
            base = view_base(x)
            if base is None or not (type(base) is nn.Parameter or tensor_id(base) in self._held):
                if x.requires_grad:
                    return self._result_of(x)
                self._spare_bytes -= x.untyped_storage().nbytes()
                if self._spare_bytes < 0:
                    raise _Abandoned("it uses large tensors that have no gradient")
        self._held.setdefault(key, (x, write_count(x), x.data_ptr()))
        return x

    def _hold_parts(self, argument: Any) -> None:
        """A packed weight is a tuple of frozen tensors."""
        for x in argument if isinstance(argument, tuple) else ():
            if isinstance(x, Tensor):
                self._held.setdefault(tensor_id(x), (x, write_count(x), x.data_ptr()))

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
        return call, number, layout

    def _abandon(self, reason: str) -> None:
        self.obstacle, self._calls, self._saved, self._held = self.obstacle or reason, [], [], {}
        self.end()
        if recording.tape is self:
            recording.tape = None


def _is_plain(x: Tensor) -> bool:
    return type(x) is Tensor and x.layout is torch.strided and not x.is_nested


class _Recording(threading.local):
    tape: Tape | None = None
    trusted_pack: Any = None  # the hook of a checkpoint in which no user's code runs, in either of its runs


recording = _Recording()


def taped(function: Callable[..., Tensor], *args: Any) -> Tensor:
    """`function(*args)`, for one of PyTorch's operators that gives a new tensor, and whose inputs autocast leaves."""
    result = function(*args)
    if not is_dynamo_compiling() and (tape := recording.tape) and result is not args[0] and (node := result.grad_fn):
        tape.record(node, function, args, (result,))
    return result
