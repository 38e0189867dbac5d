"""`tilewright.verify`: each served call also runs on PyTorch's kernel, or as a formula in plain PyTorch."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from tilewright.compat import disable_torch_function, hide_from_dynamo, schema_of
from tilewright.core import REGISTRY, Op
from tilewright.core.policy import Mode
from tilewright.operators import define_operators
from tilewright.operators.activations import GATED, MLP_ACTIVATIONS
from tilewright.operators.define import DECLARED, Declaration, Declared, Gradients
from tilewright.operators.tracing import is_traced
from tilewright.runtime import native
from tilewright.runtime.ambient import policy_of
from tilewright.runtime.module_calls import verifying
from tilewright.runtime.override import OVERRIDES
from tilewright.runtime.switch import Names, enabled
from tilewright.verification.aten_references import reference_for
from tilewright.verification.call import ObservedCall, Outcome, Unchecked
from tilewright.verification.comparison import difference
from tilewright.verification.gradients import ForwardInputs
from tilewright.verification.message import describe

define_operators()  # so that a mismatch's reproduction finds its operator


class _Backward(threading.local):
    # The calls of our own operators, while this thread runs a backward that will be checked.
    calls: list[ObservedCall] | None = None


_backward = _Backward()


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
        op = override.op
        with self._attempt():
            arguments = dict(zip([x.name for x in schema_of(op.overload).arguments], override.with_enums(args)))
            call = ObservedCall(op, arguments, policy_of(ambient), device_type, _reference(op))
            if op.name in DECLARED and _backward.calls is not None:
                _backward.calls.append(call._replace(arguments={}))
                if not call.reference:
                    return None
            _require_checkable(call)
            if op.draws:
                call = call._replace(generator_state=call.generator.get_state())
            return partial(self._after, call, call.copy())
        return None

    @hide_from_dynamo
    def _after(self, call: ObservedCall, original: ObservedCall, results: list[Any]) -> None:
        with self._attempt():
            self._compare(original, call.outcome(results), [call.op.name])

    def _before_forward(self, operator: Declared, args: Sequence[Any]) -> Callable[..., Gradients] | None:
        """See `Declared.gradient_observer`."""
        return None if is_traced() else partial(self._run_backward, ForwardInputs(operator, args))

    @hide_from_dynamo
    def _run_backward(self, inputs: ForwardInputs, call: Declaration, needs: Any, grads: Any, saved: Any) -> Gradients:
        outer, inner = _backward.calls, list[ObservedCall]()
        _backward.calls = inner
        try:
            found = call.backward(needs, grads, saved)
        finally:
            _backward.calls = outer
        if inner and not self.mismatch:
            wanted = {name: x.detach() for name, x in found.items() if x is not None and getattr(needs, name)}
            native.load().unobserved(partial(self._check_gradients, inputs, grads, wanted, inner))
        return found

    def _check_gradients(self, inputs: ForwardInputs, grads: Any, found: Outcome, inner: list[ObservedCall]) -> None:
        with self._attempt():
            policy = replace(inner[0].policy, tf32=torch.backends.cuda.matmul.fp32_precision == "tf32")
            whole = inputs.backward_call(list(found), grads, policy, inner[0].device_type)
            _require_checkable(whole)
            names = [call.op.name for call in inner if not call.reference]
            self._compare(whole, whole.outcome(list(found.values())), names)

    def _compare(self, call: ObservedCall, ours: Outcome, names: list[str]) -> None:
        found = difference(call, ours)
        if found is None:
            self.agreed.update(names)
        elif not self.mismatch:
            self.mismatch = describe(call, found)
            raise AssertionError(self.mismatch)

    @contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            with disable_torch_function():
                yield
        except Unchecked as reason:
            self.unchecked[str(reason)] += 1
        except torch.OutOfMemoryError:
            self.unchecked["there was no memory for the copies"] += 1


def _reference(op: Op) -> Callable[..., Any] | None:
    if op.name not in DECLARED:
        return reference_for(op.family)
    declaration = DECLARED[op.name].declaration
    return (lambda **arguments: declaration(**arguments).reference()) if declaration.has("reference") else None


def _require_checkable(call: ObservedCall) -> None:
    name = call.op.name
    if call.device_type == "cuda" and torch.cuda.is_current_stream_capturing():
        raise Unchecked("a CUDA graph was being captured")
    if name in REGISTRY:
        return
    if name not in DECLARED:
        raise Unchecked(f"{name} is your own kernel, so there is nothing to compare it with")
    if not call.reference:
        raise Unchecked("a gradient is checked from its forward's inputs, and that was compiled or outside the block")
    if (activation := call.arguments.get("activation")) and activation not in GATED | MLP_ACTIVATIONS:
        raise Unchecked(f"{name} was given your own activation, {activation.partition('(')[0]}")


def _observe(verification: Verification | None) -> None:
    native.load().set_observer(verification and verification._before)
    verifying.verification = verification
    Declared.gradient_observer = verification._before_forward if verification else None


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
        _open.append(verification)
        _observe(verification)
        try:
            yield verification
        finally:
            _open.remove(verification)
            _observe(_open[-1] if _open else None)
    if verification.mismatch:
        raise AssertionError(verification.mismatch)
