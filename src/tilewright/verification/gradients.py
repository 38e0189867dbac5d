"""Checks the whole backward of one of our operators against autograd through its reference."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import Tensor

from tilewright.compat import write_count
from tilewright.core import Policy
from tilewright.operators.define import Declared
from tilewright.operators.derivatives import reference_gradients
from tilewright.verification.call import ObservedCall, Unchecked


class ForwardInputs:
    """Holds a call's arguments until its backward. They are not copied, since that would double a model's weights."""

    def __init__(self, operator: Declared, args: Sequence[Any]) -> None:
        self.operator = operator
        self._arguments = {name: x.detach() if isinstance(x, Tensor) else x for name, x in zip(operator.types, args)}
        self._states = self._current_states()

    def backward_call(self, wanted: list[str], grads: Sequence[Any], policy: Policy, device_type: str) -> ObservedCall:
        if self._current_states() != self._states:
            raise Unchecked("an input was changed in place between the forward and the backward")
        arguments = self._arguments | {"grads": [None if grad is None else grad.detach() for grad in grads]}
        reference = partial(_gradients, self.operator, wanted)
        return ObservedCall(self.operator.op, arguments, policy, device_type, reference, tuple(wanted))

    def _current_states(self) -> list[tuple[int, int]]:
        tensors = [x for x in self._arguments.values() if isinstance(x, Tensor) and not x.is_inference()]
        return [(write_count(x), x.untyped_storage().nbytes()) for x in tensors]


def _gradients(operator: Declared, wanted: list[str], /, grads: list[Any], **arguments: Any) -> Sequence[Tensor]:
    def forward(*leaves: Tensor) -> Any:
        return operator.declaration(**arguments | dict(zip(wanted, leaves))).reference()

    return reference_gradients(forward, [arguments[name] for name in wanted], grads)
