"""Another library registers and removes kernels for an operator that we serve, before and after us."""

import itertools
import warnings

import pytest
import torch
from support import DEVICE, tensor

import tilewright as tw

pytestmark = pytest.mark.quick
KEY = DEVICE.upper()


class Router:
    """Notes each call of `neg`, and passes it to the kernel that it replaced, as torch.backends.python_native does."""

    def __init__(self):
        self.calls, self._library = 0, None

    def toggle(self):
        if self._library:
            return self.remove()
        replaced = torch.library.get_kernel("aten::neg", KEY)

        def route(keys, x):
            self.calls += 1
            return replaced.call_boxed(keys, x)

        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings(action="ignore"):
            self._library.impl("neg", route, KEY, with_keyset=True, allow_override=True)

    def remove(self):
        if self._library:
            self._library._destroy()
        self._library = None

    @property
    def is_on(self):
        return self._library is not None


@pytest.fixture
def routers():
    routers = [Router() for _ in range(6)]
    yield routers
    for router in reversed(routers):
        router.remove()
    enable(), tw.disable()
    assert "Tilewright" not in torch._C._dispatch_dump("aten::neg")


def enable():
    tw.enable("all", include="neg", device=DEVICE)


def check(is_enabled, routers):
    """A complex call is one that we decline. It passes each router once, and reaches PyTorch."""
    z, x = tensor([1j]), tensor([1.0])
    before = [router.calls for router in routers]
    tw.report(reset=True)
    assert z.neg().tolist() == [-1j]
    assert [router.calls - calls for router, calls in zip(routers, before)] == [router.is_on for router in routers]
    assert x.neg().tolist() == [-1]
    assert tw.report().ran == tw.report().declined == ({"neg": 1} if is_enabled else {})


def test_every_order_of_switching_both_libraries(routers):
    for steps in itertools.product(["ours", "theirs"], repeat=6):
        is_enabled = False
        for step in steps:
            if step == "theirs":
                routers[0].toggle()
            else:
                is_enabled = not is_enabled
                enable() if is_enabled else tw.disable()
            check(is_enabled, routers)
        routers[0].remove()
        enable(), tw.disable()


def test_many_libraries_each_hold_our_kernel_as_their_fallback(routers):
    for router in routers:
        enable()
        router.toggle()
        check(True, routers)
        tw.disable()
        check(False, routers)


def test_enabling_again_puts_us_above_a_library_that_passes_nothing_on(routers):
    enable()
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings(action="ignore"):
        library.impl("neg", torch.zeros_like, KEY, allow_override=True)
        tw.disable()
        enable()
        assert (tensor([1.0]).neg().item(), tensor([1j]).neg().item()) == (-1, 0)


def test_a_declined_call_follows_a_composite_kernel_that_is_replaced_beneath_us():
    z, real = tensor([1j]), tensor([5.0])
    tw.enable("all", include="full_like", device=DEVICE)
    with torch.library._scoped_library("aten", "IMPL") as library, warnings.catch_warnings(action="ignore"):
        library.impl("full_like", lambda *_, **__: real, "CompositeExplicitAutograd", allow_override=True)
        assert torch.full_like(z, 2j).item() == 5
    assert torch.full_like(z, 2j).item() == 2j and tw.report().declined == {"full_like": 2}
