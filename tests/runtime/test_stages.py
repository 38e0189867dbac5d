"""Plans whose sizes depend on the data."""

import pytest
import torch
from support import DEVICE, tensor

from tilewright.aten.fills import fill
from tilewright.core import Decline, Op
from tilewright.kernels.pointwise.copying import copy_bits
from tilewright.runtime import native
from tilewright.runtime.override import override_for

_library = torch.library.Library("stages", "DEF")
_library.define("ones(Tensor sizes) -> (Tensor, Tensor)")
_library.impl("ones", lambda sizes: (sizes.new_full((1,), -1), sizes.clone()), "CompositeExplicitAutograd")
planned = []


def ones(p, sizes):
    """Ones in the shape of the last two sizes, and the copy of `sizes` that the first stage made."""
    planned.append(sizes)
    kept = p.empty(sizes.shape, sizes.dtype)
    copy_bits(p, kept, sizes)
    rows, columns = [p.read(kept.narrow(0, sizes.shape[0] - back, 1)) for back in (2, 1)]
    if rows < 0:
        raise Decline("a size is negative")
    result = p.empty((rows, columns), sizes.dtype)
    fill(p, result, 1)
    return result, kept


@pytest.fixture(scope="module")
def override():
    override = override_for(Op(torch.ops.stages.ones.default, ones), DEVICE)
    override.install()
    yield override
    override.remove()


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_a_planner_reads_what_its_launches_wrote(override, dtype):
    for sizes in ([7, 2, 3], [7, 0, 3], [7, 2, 5], [7, 2, 3], [1, 1, 4, 6]):
        result, kept = torch.ops.stages.ones(tensor(sizes, dtype))
        assert torch.equal(result.cpu(), torch.ones(sizes[-2:], dtype=dtype)) and kept.tolist() == sizes
    assert override.counts(True) == (5, {})


def test_a_later_stage_may_decline(override):
    assert torch.ops.stages.ones(tensor([-1, 3]))[0].tolist() == [-1]
    assert override.counts(True) == (0, {"a size is negative": 1})


def test_new_readings_need_no_planner(override):
    audit = native.load().set_audit(False)
    for rows in range(20, 30):
        if rows == 25:
            planned.clear()
        assert torch.ops.stages.ones(tensor([0, 0, rows, 4]))[0].shape == (rows, 4)
    native.load().set_audit(audit)
    assert not planned and override.counts(True) == (10, {})
