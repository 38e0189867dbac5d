"""`tilewright.moe.sort`: tokens' slots in the order of their experts."""

from __future__ import annotations

from typing import Self

import torch
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import INDEX_DTYPES
from tilewright.kernels.experts import sort as sort_kernels
from tilewright.kernels.experts.sort import MOST_EXPERTS, SortedSlots
from tilewright.operators.checks import described
from tilewright.operators.define import Declaration, Output, Sampler, SymInt, TensorLike


class Routing:
    """What `sort` returns, for `tilewright.matmul(groups=...)`.

    Slot s is choice s % K of token s // K. A row is a place in the sorted order, where empty slots come last.
    Kernels use its int32 tensors as addresses, so it takes none from a caller, and each attribute is a copy.
    """

    def __init__(self, ids: Tensor, num_experts: int) -> None:
        self._tensors = SortSlots.call(ids, num_experts)  # pickles of release 0.1.0 have this attribute

    @property
    def ends(self) -> Tensor:
        """[E]: the row after each expert's last."""
        return SortedSlots(*self._tensors).ends.clone()

    @property
    def slots(self) -> Tensor:
        """[T * K]: each row's slot."""
        return SortedSlots(*self._tensors).slots.clone()


def sort(ids: Tensor, num_experts: int) -> Routing:
    """Sort the slots of ids `[T, K]` by expert, stably. An id outside `[0, num_experts)` is an empty slot."""
    return Routing(ids, num_experts)


class SortSlots(Declaration, name="sort_slots"):
    """Returns the fields of a SortedSlots."""

    ids: TensorLike
    experts: SymInt

    def outputs(self) -> list[Output]:
        if len(self.ids.shape) != 2 or self.ids.dtype not in INDEX_DTYPES:
            raise ValueError(f"ids must be int32 or int64 [T, K], not {described(self.ids)}")
        check_expert_count(self.experts)
        return [Output(shape, torch.int32) for shape in sort_kernels.shapes(self.ids, self.experts)]

    def plan(self, p: Planner, *tables: Spec) -> None:
        sort_kernels.launch(p, self.ids, SortedSlots(*tables))

    def reference(self) -> list[Tensor]:
        ids, experts = self.ids.flatten().long(), self.experts
        keys, slots = ids.masked_fill(ids < 0, experts).clamp(max=experts).sort(stable=True)
        ends = torch.searchsorted(keys, torch.arange(experts, device=ids.device), right=True)
        tokens, rows = slots // max(self.ids.shape[1], 1), slots.argsort().view(self.ids.shape)
        return [table.int() for table in (ends, tokens, slots, rows)]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        return cls(sample_ids(draw, experts := draw.size("experts", least=1)), experts)


def check_expert_count(experts: int) -> None:
    if not 0 < experts <= MOST_EXPERTS:
        raise ValueError(f"there must be 1 to {MOST_EXPERTS} experts, not {experts}")


def sample_ids(draw: Sampler, experts: int) -> Tensor:
    """Some slots are empty."""
    return draw.indices("ids", (draw.size("tokens"), draw.pick("slots", (2, 1, 3), costly=True)), -1, experts + 1)
