"""`tilewright.moe.parallel_experts`: the experts layer, with its experts spread over a process group.

A collective that one rank skips hangs the rest. So the ranks first agree that the call is sound and whether it has a
backward pass, and from then on each makes the same exchanges, whatever its own tokens and gradients.
"""

from __future__ import annotations

import zlib
from itertools import pairwise
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

from tilewright.compat import tree_leaves
from tilewright.core.dtypes import short_name
from tilewright.operators.checks import require_tensors
from tilewright.operators.moe.expert_weights import values_and_scales
from tilewright.operators.moe.experts import experts
from tilewright.operators.moe.packed import Weights
from tilewright.operators.moe.sort import sort

_NAME = "tilewright.moe.parallel_experts"


class _Offer(NamedTuple):
    """A rank's side of the call."""

    layer: str  # in words, which must be the same on every rank
    dtype: torch.dtype
    needs_gradient: bool
    slots: Tensor  # in the order of the ranks that they go to, with the empty ones last
    ends: Tensor  # the place after each rank's last


class _Traffic(NamedTuple):
    group: Any
    sent: list[int]  # rows, by rank
    received: list[int]

    def reversed(self) -> _Traffic:
        return _Traffic(self.group, self.received, self.sent)

    def exchange(self, rows: Tensor) -> Tensor:
        arrivals = rows.new_empty((sum(self.received), *rows.shape[1:]))
        dist.all_to_all_single(arrivals, rows.contiguous(), self.received, self.sent, self.group)
        return arrivals


def parallel_experts(
    x: Tensor,
    gate_up: Weights,
    down: Weights,
    ids: Tensor,
    weights: Tensor,
    *,
    group: dist.ProcessGroup | None = None,
    **options: Any,
) -> Tensor:
    """Compute `experts` for this rank's tokens, with the experts spread over a process group.

    Each token goes to its experts' ranks by all-to-all, and the results come back the same way. Every rank must make
    the call. With NCCL, call `torch.cuda.set_device` first.

    Args:
        x: This rank's tokens. There may be any number, or none.
        gate_up: This rank's experts, which may be packed. Every rank holds the same number, in rank order. For a
            `DTensor`, pass `to_local()`.
        down: Like `gate_up`.
        ids: They count the experts of all ranks. An empty slot is not sent.
        weights: As for `experts`.
        group: None is the default group.
        **options: Those of `experts`, with this rank's biases. A callable activation is also called once on no rows.

    Example:
        ```python
        import torch.distributed as dist

        backend = "nccl" if device == "cuda" else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)  # under torchrun, only backend
        own = 4 // dist.get_world_size()
        gate_up, down = torch.randn(own, 2 * 32, 64, device=device), torch.randn(own, 64, 32, device=device)

        weights, ids = tw.moe.route(torch.randn(6, 4, device=device), 2)
        y = tw.moe.parallel_experts(torch.randn(6, 64, device=device), gate_up, down, ids, weights)
        dist.destroy_process_group()
        ```

    Rules:
        - If any rank needs a gradient, every rank's result requires one, and every rank must run backward through it.
        - An expert's gradient is the sum over all ranks' tokens. Keep experts out of DDP, and divide by the group's
          size to match DDP's mean.
        - A bad argument on one rank, layers that differ, or `no_grad` on one rank when another needs a gradient
          raises on every rank, and the group stays usable. A later failure, such as running out of memory, raises only
          on its own rank.
        - The host waits for the sizes of the exchanges. So a CUDA graph cannot capture the call, and `torch.compile`
          breaks its graph there.
    """
    if torch.compiler.is_compiling():  # the sizes of the exchanges depend on the data
        return torch.compiler.disable(parallel_experts)(x, gate_up, down, ids, weights, group=group, **options)
    if dist.get_rank(group) < 0:
        raise ValueError(f"this process is not in the group that {_NAME} was given")
    offer: _Offer | Exception
    try:
        offer = _offer(x, gate_up, down, ids, weights, group, options)
    except Exception as error:
        offer = error
    traffic, differentiable = _agree(offer, group)
    assert isinstance(offer, _Offer)

    (token_count, per_token), slots = ids.shape, offer.slots[: sum(traffic.sent)].long()
    place = slots // max(per_token, 1), slots % max(per_token, 1)
    # Through a view with a row for each slot, so that backward sums a token's slots in order and not by atomics.
    rows = x.to(offer.dtype)[:, None].expand(-1, per_token, -1)[place]
    scales = weights[place].to(torch.promote_types(offer.dtype, torch.float32))
    anchors = [rows.new_empty(0).requires_grad_(), *_parameters(gate_up, down, options)] if differentiable else []
    rows, scales = _Exchange.apply(traffic, len(anchors), *anchors, rows, scales)
    local_ids = traffic.exchange(ids[place].int() % _expert_count(gate_up))

    results = experts(rows, gate_up, down, local_ids[:, None], scales[:, None], **options)

    (results,) = _Exchange.apply(traffic.reversed(), 0, results)
    by_slot = results.new_zeros(token_count, per_token, results.shape[1]).index_put_(place, results)
    return by_slot.sum(1, dtype=offer.dtype)


def _offer(
    x: Tensor, gate_up: Weights, down: Weights, ids: Tensor, weights: Tensor, group: Any, options: dict[str, Any]
) -> _Offer:
    """Raises what the layer itself would, by running it on no tokens."""
    require_tensors(x=x, ids=ids, weights=weights)
    if not x.shape[:1] == ids.shape[:1] == weights.shape[:1]:
        raise ValueError(f"x {list(x.shape)}, ids {list(ids.shape)} and weights {list(weights.shape)} differ in tokens")
    if x.device.type not in (served := _device_types(group)):
        raise ValueError(f"x is on {x.device}, and the group exchanges tensors on {' and '.join(served)}")
    empty = experts(x[:0], gate_up, down, ids[:0], weights[:0], **options)
    count = _expert_count(gate_up)
    layer = f"{count} experts from {x.shape[1]} to {empty.shape[1]} columns, {short_name(empty.dtype)}, {x.device.type}"
    routing = sort(ids // count, dist.get_world_size(group))
    return _Offer(layer, empty.dtype, empty.requires_grad, routing.slots, routing.ends)


def _agree(offer: _Offer | Exception, group: Any) -> tuple[_Traffic, bool]:
    """The traffic, and whether there is a backward pass. Raises on every rank or on none."""
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    device = torch.device(_device_types(group)[0])  # the same back end on every rank, wherever its x is
    if isinstance(offer, _Offer):
        device = offer.ends.device if offer.ends.device.type == device.type else device
        words = offer.layer
        header, ends = [0, zlib.crc32(words.encode()), offer.needs_gradient, torch.is_grad_enabled()], offer.ends
    else:
        words = f"{type(offer).__name__}: {offer}"
        header, ends = [1, 0, 0, 0], torch.zeros(size)
    own = torch.cat([torch.tensor([*header, 0], device=device), ends.to(device, torch.int64)])
    gathered = own.new_empty(size, len(own))
    dist.all_gather(list(gathered), own, group)
    table = gathered.tolist()
    failed, layers, needs_gradient, has_autograd, *_ = zip(*table)

    if any(failed) or len(set(layers)) > 1:
        all_words = [""] * size
        dist.all_gather_object(all_words, words, group)
        if isinstance(offer, Exception):
            raise offer
        culprits = [failed.index(1)] if any(failed) else sorted(map(layers.index, set(layers)))
        details = "; ".join(f"rank {culprit} has {all_words[culprit]}" for culprit in culprits)
        raise ValueError(f"{_NAME} needs a sound call of the same layer on every rank, and {details}")
    if any(needs_gradient) and not all(has_autograd):
        raise RuntimeError(
            f"in {_NAME}, rank {needs_gradient.index(1)} needs a gradient, and rank {has_autograd.index(0)} cannot "
            "help to compute it, because it has turned autograd off"
        )
    counts = [[end - start for start, end in pairwise(row[len(header) :])] for row in table]
    return _Traffic(group, counts[rank], [row[rank] for row in counts]), any(needs_gradient)


class _Exchange(torch.autograd.Function):
    """An all-to-all of each tensor after the anchors.

    Autograd skips a step that leads to no gradient that this rank asks for, while another rank would wait for it.
    Anchors get no gradient from the step, but they put it on the way to theirs.
    """

    @staticmethod
    def forward(ctx: Any, traffic: _Traffic, anchor_count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.traffic, ctx.anchor_count = traffic, anchor_count
        return tuple(map(traffic.exchange, tensors[anchor_count:]))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        return (None,) * (2 + ctx.anchor_count) + tuple(map(ctx.traffic.reversed().exchange, gradients))


def _parameters(gate_up: Weights, down: Weights, options: dict[str, Any]) -> list[Tensor]:
    activation = options.get("activation")
    own = list(activation.parameters()) if isinstance(activation, torch.nn.Module) else []
    return [leaf for leaf in tree_leaves((gate_up, down, options, own)) if isinstance(leaf, Tensor)]


def _expert_count(gate_up: Weights) -> int:
    return values_and_scales("gate_up", gate_up)[0].shape[0]


def _device_types(group: Any) -> list[str]:
    """From a configuration such as "cpu:gloo,cuda:nccl"."""
    return [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
