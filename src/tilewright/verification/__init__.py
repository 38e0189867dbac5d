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
    """What a `verify` block yields.

    Attributes:
        agreed: The calls that matched, by overload.
        unchecked: The served calls that could not be checked, by reason.
        mismatch: The description of the first call that differed, or None. Nothing is checked after it.
    """

    def __init__(self) -> None:
        self.agreed: Counter[str] = Counter()
        self.unchecked: Counter[str] = Counter()
        self.mismatch: str | None = None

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
    """Like `enabled`, but check every served call, in every thread and backward pass of this process.

    The program gets the same bits and random numbers as under `enabled`. The first call that disagrees raises
    `AssertionError`. If the program catches that, the end of the block raises it again. The call's inputs are saved
    in a temporary file that only you can read, and that stays until you delete it.

    Checking is slow. Each call copies its tensors, waits for the GPU, and may run several times in float64. The inputs
    of Tilewright's own functions are kept until their backward pass.

    Example:
        ```python
        x = torch.randn(4, 8, device=device)
        with tw.verify(device=device) as verification:
            x.mul_(2).softmax(1)
        assert verification.agreed == {"mul_.Tensor": 1, "_softmax": 1}
        ```

    What is compared:
        - A PyTorch operator is compared with PyTorch's kernel: each result's dtype, shape, strides and values, and
          every argument afterwards. A call that PyTorch refuses is a mismatch.
        - `tw.matmul`, `tw.moe` and `tw.nn` are compared with formulas in plain PyTorch, and their gradients with
          autograd through those formulas. `include` and `exclude` do not apply to them.
        - A patched module is compared with its stock forward, run on a copy of the module and of the random state.
        - Random numbers and the generator's state must be equal on NVIDIA. Elsewhere only layouts are compared.

    Tolerances:
        - Integers must be equal. A float may be a few ulps off, or have twice PyTorch's own error against float64.
          Where terms cancel, ulps are those of the terms, and a sum's are those of its tensor's largest terms.
        - Against a formula, a product, attention or gradient may have twice the formula's worst error in that dtype,
          plus one ulp. Other layers may be three ulps off. Both allow for a float32 sum in another order. PyTorch's
          attention, fp8 and grouped products pass if they are that near the formula or PyTorch's result.
        - A row of a patched module's result may have four times stock's error. With experts, one row in twenty may
          differ, because a near tie can change a token's route.

    What is not checked:
        - Results that PyTorch leaves open: the order of ties, the winner of two writes to one place, rows past the
          last group, and the saved mean of a row that holds an infinity.
        - Values for which the formula overflows or gives NaN.
        - Your own kernels and activations, and modules with a hook inside, in FP8, or around attention dropout.
        - Calls during CUDA graph capture, and calls whose copies do not fit in memory.
        - A gradient whose forward was compiled, ran outside the block, or had an input changed since.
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
