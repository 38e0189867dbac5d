"""`tilewright.verify`: each served call also runs on PyTorch's kernel, or as a formula in plain PyTorch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from tilewright.core import REGISTRY, Op
from tilewright.core.policy import Mode
from tilewright.kernels.gemm.activations import BUILT_IN
from tilewright.runtime import native
from tilewright.runtime.ambient import policy_of
from tilewright.runtime.override import OVERRIDES, hide_from_dynamo
from tilewright.runtime.switch import Names, enabled
from tilewright.verification import layer_twins, product_twins
from tilewright.verification.call import Call
from tilewright.verification.comparison import Unchecked, difference
from tilewright.verification.message import describe

_TWINS = layer_twins.TWINS | product_twins.TWINS


class Verification:
    def __init__(self) -> None:
        self.agreed: Counter[str] = Counter()  # calls by overload
        self.unchecked: Counter[str] = Counter()  # served calls by reason
        self.mismatch: str | None = None  # the first. Nothing is checked after it

    def __repr__(self) -> str:
        lines = [f"Tilewright: {self.agreed.total():,} calls of {len(self.agreed):,} overloads agreed with PyTorch"]
        lines += [f"{count:,} not checked: {reason}" for reason, count in self.unchecked.items()]
        if not (self.agreed or self.unchecked or self.mismatch):
            lines.append("Nothing was checked, because no call in this process ran on Tilewright's kernels")
        return "\n".join([*lines, *filter(None, [self.mismatch])])

    @hide_from_dynamo
    def _before(
        self, overload: str, device_type: str, ambient: tuple[Any, ...], args: list[Any]
    ) -> Callable[[list[Any]], None] | None:
        """See native/observer.h."""
        if self.mismatch:
            return None
        override = OVERRIDES[overload, device_type]
        with self._attempt():
            if device_type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise Unchecked("a CUDA graph was being captured")
            op = override.op
            arguments = dict(zip([x.name for x in op.overload._schema.arguments], override.with_enums(args)))
            call = Call(op, arguments, policy_of(ambient), device_type, _twin(op, arguments))
            return partial(self._after, call, call.copy())
        return None

    @hide_from_dynamo
    def _after(self, call: Call, original: Call, results: list[Any]) -> None:
        with self._attempt():
            found = difference(original, call.outcome(results))
            if found is None:
                self.agreed[call.op.name] += 1
            elif not self.mismatch:
                self.mismatch = describe(original, found)
                raise AssertionError(self.mismatch)

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            with torch._C.DisableTorchFunction():
                yield
        except Unchecked as reason:
            self.unchecked[str(reason)] += 1
        except torch.OutOfMemoryError:
            self.unchecked["there was no memory for the copies"] += 1


def _twin(op: Op, arguments: dict[str, Any]) -> Callable[..., Any] | None:
    if op.name in REGISTRY:
        return None
    if op.overload not in _TWINS:
        raise Unchecked(f"{op.name} is your own kernel, so there is nothing to compare it with")
    if (activation := arguments.get("activation")) and activation not in BUILT_IN:
        raise Unchecked(f"{op.name} was given your own activation, {activation.partition('(')[0]}")
    return _TWINS[op.overload]


_open: list[Verification] = []  # as with the switch, the innermost block decides for every thread


@contextmanager
def verify(
    mode: Mode = "fast",
    include: Names = None,
    exclude: Names = None,
    batch_invariant: bool = False,
    device: str | torch.device | None = None,
) -> Iterator[Verification]:
    """`enabled()`, where each served call also runs on PyTorch's kernel, with copies of its tensors.

    The first call that disagrees raises AssertionError. If the program catches that, the block's end raises it again.
    """
    verification = Verification()
    with enabled(mode, include, exclude, batch_invariant, device):
        core = native.load()
        _open.append(verification)
        core.set_observer(verification._before)
        try:
            yield verification
        finally:
            _open.remove(verification)
            core.set_observer(_open[-1]._before if _open else None)
    if verification.mismatch:
        raise AssertionError(verification.mismatch)
