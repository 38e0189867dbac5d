"""A remembered decision is made again whenever anything that it may read differs."""

import weakref

import pytest
import torch
from support import DEVICE

from tilewright.runtime import native
from tilewright.runtime.decisions import remembered

pytestmark = pytest.mark.quick


class Subclass(torch.Tensor):
    pass


@pytest.fixture
def numbered():
    """A decision that gives a new number each time it is made."""
    native.load()
    numbers = iter(range(10**6))
    decide = remembered(lambda *args: next(numbers))
    decide(None)
    return decide


def test_calls_that_differ_in_one_thing_do_not_share_a_decision(numbered):
    x, subject = torch.zeros(4, 4, device=DEVICE), object()
    others = [x.half(), x[:2], x.t(), x[None], x.clone().requires_grad_(), torch.nn.Parameter(x, False), None]
    calls = [(None, x), (subject, x), (None, x, x), (None, x, None), (None, None, x), *[(None, y) for y in others]]
    found = [numbered(*call) for call in calls]
    assert found == [numbered(*call) for call in calls] and numbered(None, x + 1) == found[0]
    for context in (torch.no_grad(), torch.autocast(DEVICE, torch.bfloat16)):
        with context:
            found.append(numbered(None, x))
    assert len(set(found)) == len(found)


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_an_unusual_argument_is_never_remembered(numbered):
    x = torch.zeros(4, 4)
    for unusual in (x.to_sparse(), torch.nested.nested_tensor([x]), x.as_subclass(Subclass), x.to("meta"), 1.0, [x]):
        assert numbered(None, unusual) != numbered(None, unusual)


def test_it_is_bounded_and_keeps_no_tensor(numbered):
    first, alive = numbered(None, x := torch.zeros(1)), weakref.ref(x)
    del x
    assert alive() is None
    for length in range(2, 1000):
        numbered(None, torch.zeros(length))
    assert numbered(None, torch.zeros(1)) != first
