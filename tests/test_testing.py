import pytest
import torch
from gallery import descriptors, plain
from gallery.plain import add_kernel
from support import DEVICE, ON_GPU, randn

import tilewright as tw
from tilewright import testing
from tilewright.testing import device  # noqa: F401


@tw.kernel_op
def ignores_strides(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    out = x.new_empty(x.shape)
    add_kernel[(1,)](x, y, out, x.numel(), BLOCK=64)
    return out


@tw.kernel_op(mutates="x")
def writes_the_other(x: torch.Tensor, y: torch.Tensor) -> None:
    add_kernel[(1,)](x, y, y, x.numel(), BLOCK=64)


def test_check_covers_layouts_dtypes_and_targets(device):  # noqa: F811
    x = torch.randn(3, 4, device=device)
    testing.check(plain.add, torch.add, x, x, dtypes=[torch.float32, torch.bfloat16], targets="gfx942")
    assert device.type == DEVICE and sum(tw.report().ran.values()) == 4 and sum(tw.report().declined.values()) == 4


def test_check_finds_faults_and_says_where():
    x, y = randn(3, 4), randn(3, 4)
    with pytest.raises(AssertionError, match=r"with transposed tensors in torch\.float16"):
        testing.check(ignores_strides, torch.add, x, y, dtypes=[torch.float16])
    with pytest.raises(AssertionError, match="number 2, which is not in mutates"):
        testing.check(writes_the_other, lambda x, y: y.add_(x), x, y)
    with pytest.raises(AssertionError, match="an argument differs afterwards"):
        testing.check(plain.add_in_place, lambda x, y: x.sub_(y), x, y)
    with pytest.raises(AssertionError, match="the reference wrote nothing"):
        testing.check(lambda x: None, torch.neg, x)
    with pytest.raises(AssertionError, match="launches no kernel"):
        testing.check(torch.t, torch.t, x)
    with pytest.raises(ValueError, match="layouts from contiguous"):
        testing.check(plain.add, torch.add, x, y, layouts=["diagonal"])


def test_marks_skip_what_the_machine_lacks():
    assert testing.needs_gpu.args == testing.needs_capability("int64").args == (not ON_GPU,)
    assert testing.needs_vendor("ascend").args == (True,)
    assert testing.needs_vendor("nvidia").args == (not (ON_GPU and torch.version.cuda),)
    for mark in (testing.needs_vendor, testing.needs_capability):
        with pytest.raises(ValueError, match=r"there is no \w+ 'tam'; there are"):
            mark("tam")


@pytest.mark.quick
def test_descriptors_are_replayed_and_bad_ones_are_named():
    @tw.kernel_op
    def negate(x: torch.Tensor) -> torch.Tensor:
        out = torch.empty_like(x)
        descriptors.host_2d_kernel[(1, 1)](testing.descriptor(x, [32, 32]), testing.descriptor(out, [32, 32]), 32)
        return out

    x = randn(5, 8)
    assert torch.equal(negate(x), -x) and tw.report().ran
    for tensor, block, rule in [
        (x, [8], "a block side for each"),
        (x.t(), [8, 8], "a last stride of 1"),
        (x[:, 1:], [8, 8], "starts on a multiple"),
        (x, [8, 2], "at least 16 bytes"),
    ]:
        with pytest.raises(ValueError, match=rule):
            testing.descriptor(tensor, block)
