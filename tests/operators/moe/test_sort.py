"""tw.moe.sort against PyTorch's stable sort."""

import pytest
import torch
from support import DEVICE, tensor
from support.products import watching

import tilewright as tw


@pytest.mark.parametrize(
    ("tokens", "per_token", "experts", "dtype", "launches"),
    [
        pytest.param(100, 3, 1024, torch.int64, 1, marks=pytest.mark.quick),
        (1400, 3, 1024, torch.int32, 2),
        (70, 2, 1, torch.int32, 1),
        (0, 2, 5, torch.int64, 1),
        (4, 0, 5, torch.int64, 1),
    ],
)
def test_the_order_is_stable_with_empty_slots_last(tokens, per_token, experts, dtype, launches):
    ids = torch.randint(-1, experts + 1, (per_token, tokens), device=DEVICE, dtype=dtype).t()
    with watching() as device:
        routing = tw.moe.sort(ids, experts)
    keys, slots = ids.flatten().masked_fill(ids.flatten() < 0, experts).sort(stable=True)
    assert torch.equal(routing.slots, slots.int())
    assert torch.equal(routing.ends, keys.bincount(minlength=experts)[:experts].cumsum(0).int())
    assert sum("slots" in launch.kernel.__name__ for launch in device.launches) == launches


def test_an_id_past_32_bits_is_empty():
    assert tw.moe.sort(tensor([[2**32, 1, -(2**32)]]), 2).ends.tolist() == [0, 1]


def test_a_routing_cannot_be_changed_through_its_attributes():
    routing = tw.moe.sort(tensor([[1], [0]]), 2)
    routing.slots.fill_(10**9)
    routing.ends.fill_(10**9)
    assert (routing.slots.tolist(), routing.ends.tolist()) == ([1, 0], [1, 2])


@pytest.mark.parametrize(
    ("ids", "experts", "message"),
    [([1, 2], 4, r"not \w+ \[2\]"), ([[1.0]], 4, "int32 or int64"), ([[1]], 0, "not 0"), ([[1]], 5000, "not 5000")],
)
def test_errors(ids, experts, message):
    with pytest.raises(ValueError, match=message):
        tw.moe.sort(tensor(ids), experts)
