"""`tilewright.moe.sort`: tokens' slots in the order of their experts."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import short_name
from tilewright.kernels.experts import sort as routing
from tilewright.operators import library


class Routing:
    """What `sort` returns, for `tilewright.matmul(groups=...)`.

    Slot s is choice s % K of token s // K. A row is a place in the sorted order, where empty slots come last.
    Kernels use its int32 tensors as addresses, so it takes none from a caller, and each attribute is a copy.
    """

    _tensors: list[Tensor]  # as in kernels.experts.sort.Routing

    def __init__(self, ids: Tensor, num_experts: int) -> None:
        self._tensors = _sort(ids, num_experts)

    @property
    def ends(self) -> Tensor:
        """[E]: the row after each expert's last."""
        return self._tensors[0].clone()

    @property
    def slots(self) -> Tensor:
        """[T * K]: each row's slot."""
        return self._tensors[2].clone()


def sort(ids: Tensor, num_experts: int) -> Routing:
    """Sorts the slots of ids [T, K] by expert, stably. An id outside [0, num_experts) is an empty slot."""
    return Routing(ids, num_experts)


def _check(ids: Any, experts: int) -> None:
    if len(ids.shape) != 2 or ids.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"ids must be int32 or int64 [T, K], not {short_name(ids.dtype)} {list(ids.shape)}")
    check_expert_count(experts)


def check_expert_count(experts: int) -> None:
    if not 0 < experts <= routing.MOST_EXPERTS:
        raise ValueError(f"there must be 1 to {routing.MOST_EXPERTS} experts, not {experts}")


def _plan(p: Planner, ids: Spec, experts: int) -> list[Spec]:
    _check(ids, experts)
    return list(routing.sort(p, ids, experts))


def fake_routing(ids: Tensor, experts: int) -> list[Tensor]:
    _check(ids, experts)
    return [
        ids.new_empty(shape, dtype=torch.int32) for shape in ((experts,), (ids.numel(),), (ids.numel(),), ids.shape)
    ]


_sort = library.define("sort_slots", "(Tensor ids, SymInt experts) -> Tensor[]", _plan, fake_routing)
