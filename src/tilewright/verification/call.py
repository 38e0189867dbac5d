"""A call with its tensors, which can be copied and run again."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tilewright.compat import schema_of, storage_id, tree_leaves, tree_map
from tilewright.core import REGISTRY, Op, Policy
from tilewright.core.spec import ALIGNMENT
from tilewright.runtime import native

Outcome = dict[str, Any]  # all that a call leaves behind, by name: its results first, and then its arguments


class Unchecked(Exception):
    """The reason why a call cannot be compared."""


class ObservedCall(NamedTuple):
    op: Op
    arguments: dict[str, Any]  # in the schema's order
    policy: Policy
    device_type: str
    reference: Callable[..., Any] | None = None  # takes the arguments by name. Without one, PyTorch's kernel is it
    gradients_of: tuple[str, ...] = ()  # if the results are the gradients of these arguments, given "grads"
    generator_state: torch.Tensor | None = None  # before it ran, if it draws

    @property
    def is_own(self) -> bool:
        return self.op.name not in REGISTRY

    @property
    def tensors(self) -> dict[str, torch.Tensor]:
        named = by_name(self.arguments).items()
        return {name: x for name, x in named if isinstance(x, torch.Tensor) and not is_number(x)}

    @property
    def written(self) -> set[str]:
        """The names of the tensors that it may write."""
        arguments = {argument.name for argument in schema_of(self.op.overload).arguments if argument.is_write}
        return {name for name in self.tensors if name.partition("[")[0] in arguments}

    @property
    def generator(self) -> torch.Generator:
        device = next(iter(self.tensors.values())).device
        defaults = (
            [torch.default_generator] if device.type == "cpu" else torch.get_device_module(device).default_generators
        )
        return self.arguments.get("generator") or defaults[device.index or 0]

    @property
    def is_attention(self) -> bool:
        return self.op.family.startswith("_scaled_dot_product_")

    def copy(self) -> ObservedCall:
        """With new memory, and the same strides, alignment and aliasing."""
        sharing = defaultdict(list)
        for x in self.tensors.values():
            sharing[storage_id(x) if x.numel() else id(x), x.dtype].append(x)
        copies = {id(x): copy for views in sharing.values() for x, copy in zip(views, _copies(views))}
        return self._replace(arguments=tree_map(lambda x: copies.get(id(x), x), self.arguments))

    def run(self) -> Outcome:
        """Inside an observer this is PyTorch's kernel. It changes neither this call's tensors nor the RNG."""
        overload = self.op.overload
        # Batch norm's older schemas do not say that it updates the running statistics.
        call = self.copy() if schema_of(overload).is_mutable or "running_mean" in self.arguments else self
        if self.generator_state is not None:
            now = self.generator.get_state()
            try:
                self.generator.set_state(self.generator_state)
                return call.outcome(overload(**call.arguments))
            finally:
                self.generator.set_state(now)
        if torch.Tag.nondeterministic_seeded in overload.tags:
            devices = {x.device for x in self.tensors.values() if not x.is_cpu}
            with torch.random.fork_rng(devices, device_type=self.device_type):
                return call.outcome(overload(**call.arguments))
        return call.outcome(overload(**call.arguments))

    def run_reference(self) -> Outcome:
        """Only the results that the reference gives, and the arguments that it writes."""
        call: Any = self.copy() if self.written else self
        inputs = call.tensors.keys() - call.written
        outcome = call.outcome(call.reference(**call.arguments))
        return {name: x for name, x in outcome.items() if x is not None and name not in inputs}

    def outcome(self, results: Any) -> Outcome:
        schema = schema_of(self.op.overload)
        leaves = tree_leaves(results) if schema.returns else []
        if self.gradients_of:
            return {f"{name}'s gradient": x for name, x in zip(self.gradients_of, leaves)}
        if self.is_own and "keep" in self.arguments:  # what the backward keeps is checked by way of the gradients
            leaves = leaves[:1]
        named = {f"result {number}" if leaves[1:] else "the result": x for number, x in enumerate(leaves)}
        if self.op.draws:
            named["the generator's state"] = self.generator.get_state()
        returned = self.written if any(result.alias_info for result in schema.returns) else ()
        return named | {name: x for name, x in self.tensors.items() if name not in returned}


def by_name(arguments: dict[str, Any]) -> dict[str, Any]:
    """With the items of lists apart."""
    named: dict[str, Any] = {}
    for name, value in arguments.items():
        named |= {f"{name}[{i}]": item for i, item in enumerate(value)} if isinstance(value, list) else {name: value}
    return named


def is_number(x: torch.Tensor) -> bool:
    """Whether it is a Python number that PyTorch has wrapped."""
    return native.load().is_wrapped_number(x)


def _copies(views: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Of views of one storage. Only the part that they span is copied, since it may be a model's flat buffer."""
    first = min(views, key=lambda x: int(x.storage_offset()))
    if not first.numel():
        return [x.new_empty_strided(x.shape, x.stride()) for x in views]
    start, lead = first.storage_offset(), first.data_ptr() % ALIGNMENT // first.itemsize
    end = max(x.storage_offset() + 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride())) for x in views)
    memory = first.new_empty(lead + end - start)
    memory[lead:].copy_(first.as_strided((end - start,), (1,)))
    return [memory.as_strided(x.shape, x.stride(), lead + x.storage_offset() - start) for x in views]
