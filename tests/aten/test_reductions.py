"""Every path of the reduction template, at sizes and values that OpInfo's samples do not reach."""

import contextlib
import math
from dataclasses import replace

import pytest
import torch
from support import DEVICE, DryDevice, current_device, ours, randn, served, standing_in, tensor, with_target
from support.bounds import bounds_checked
from support.compare import assert_agrees

import tilewright as tw
from tilewright.targets import SM90, ReductionTiles

FUNCTIONS = {
    "sum": lambda x, dim: x.sum(dim),
    "mean": lambda x, dim: x.mean(dim, keepdim=True),
    "amin": lambda x, dim: x.amin(dim),
    "any": lambda x, dim: torch.any(x > 2.5, dim),
    "var_mean": lambda x, dim: torch.var_mean(x, dim),
    "norm": lambda x, dim: torch.linalg.vector_norm(x, 2, dim),
    "logsumexp": lambda x, dim: x.logsumexp(dim),
    "max": lambda x, dim: tuple(x.max(dim[0])) if len(dim) == 1 else x.argmax(),
}
LAYOUTS = {
    "inner": (lambda new: new(9, 640), (1,)),
    "inner, short": (lambda new: new(300, 24), (1,)),
    "inner, ragged": (lambda new: new(5, 1003), (1,)),
    "inner, unaligned": (lambda new: new(5, 700)[:, 1:], (1,)),
    "inner, split": (lambda new: new(2, 16_001), (1,)),
    "outer": (lambda new: new(40, 96), (0,)),
    "outer, odd": (lambda new: new(3, 301), (0,)),
    "outer, split": (lambda new: new(2, 1300, 16), (1,)),
    "both sides": (lambda new: new(6, 5, 64), (0, 2)),
    "permuted, all": (lambda new: new(16, 7, 40).permute(2, 0, 1), (0, 1, 2)),
    "expanded": (lambda new: new(1, 48).expand(70, 48), (0,)),
}


@pytest.fixture
def gpu_tiles():
    """A few cores with a GPU's tiles, and a grid that some cases must loop over."""
    tiles = current_device().target.reduction if DEVICE == "cuda" else ReductionTiles(vectors_per_thread=1)
    with with_target(replace(current_device().target, cores=2, reduction=replace(tiles, warps=2), max_grid=(5, 1, 1))):
        yield


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", [pytest.param("max", marks=pytest.mark.quick), *(f for f in FUNCTIONS if f != "max")])
def test_every_path(name, layout, gpu_tiles):
    make, dims = LAYOUTS[layout]
    dtype = torch.bfloat16 if len(name + layout) % 2 else torch.float32
    x, function = make(lambda *shape: randn(*shape, dtype=dtype)), FUNCTIONS[name]
    scale = math.sqrt(math.prod(x.shape[dim] for dim in dims))
    assert_agrees(served(function, x, dims), function(x, dims), function(x.double(), dims), scale=scale)


@pytest.mark.parametrize(
    ("shape", "dims", "inner", "launches"),
    [
        ((16384, 4096), 1, True, 1),
        ((16384, 4096), 0, False, 2),
        ((8192, 8192), (0, 1), True, 2),
        ((8, 1024), 1, True, 1),
    ],
)
def test_few_long_rows_are_split_to_fill_the_chip(shape, dims, inner, launches):
    x = torch.empty(shape, dtype=torch.bfloat16, device=DEVICE)
    with standing_in(DryDevice(SM90)) as device, ours():
        x.sum(dims)
    assert (device.launches[0].constants["INNER"], len(device.launches)) == (inner, launches)
    assert device.launches[0].grid[0] >= min(4 * SM90.cores, shape[0] // 8)


@pytest.mark.parametrize(("columns", "slow"), [(151936, 8), (151935, 8), (4096, 32)])
def test_a_short_outer_reduction_is_spread_over_lanes_only_to_fill_the_chip(columns, slow):
    x = torch.empty(22, columns, device=DEVICE)
    with standing_in(DryDevice(SM90)) as device, ours():
        x.argmax(0)
    (launch,) = device.launches
    assert launch.constants["TILE"][0] == slow


def test_empty_input():
    x = torch.empty(2, 0, device=DEVICE)
    total, every, mean = served(lambda: (x.sum(), x.all(), x.mean(1)))
    assert (total.item(), every.item(), mean.isnan().tolist()) == (0, True, [True, True])


@pytest.mark.parametrize("n", [5, 1_048_577])
def test_nan_and_ties_take_the_first_position(n):
    x = torch.zeros(4, n, device=DEVICE)
    x[0, [2, n - 1]] = 1
    x[1, [3, n - 1]], x[1, 1] = math.nan, math.inf
    x[2] = -math.inf
    x[3, n - 1] = 1
    values, indices = served(x.max, 1)
    assert indices.tolist() == [2, 3, 0, n - 1] and values.nan_to_num(7, 8, 9).tolist() == [1, 7, 9, 1]
    assert served((-x).argmin, 1).tolist() == [2, 3, 0, n - 1]
    assert served(x.amax, 1).isnan().tolist() == [False, True, False, False]


def test_variance_far_from_zero():
    x = 1e6 + torch.arange(20_000, device=DEVICE) % 5
    assert served(x.var, correction=0).item() == pytest.approx(2, rel=1e-2)
    assert served(torch.full((9,), 3e38, device=DEVICE).var).item() == 0


def test_logsumexp_of_infinities():
    x = tensor([[-math.inf, -math.inf], [math.inf, math.inf], [math.inf, 0], [1000, -math.inf]])
    assert served(x.logsumexp, 1).tolist() == [-math.inf, math.inf, math.inf, 1000]


def test_accumulation_is_wide_and_repeats():
    ones, x = torch.ones(70_000, dtype=torch.bfloat16, device=DEVICE), randn(300_000)
    assert served(ones.sum, dtype=torch.float32).item() == 70_000 and served(ones.mean).item() == 1
    assert served(ones.to(torch.int8).sum).item() == 70_000
    assert len({served(x.sum).item() for _ in range(3)}) == 1


def test_offsets_past_32_bits():
    rows = torch.empty(2049, 2**20, dtype=torch.int8, device=DEVICE)[::2048, :64]
    rows.copy_(tensor([[1], [2]]))
    assert served(rows.sum, 1).tolist() == [64, 128] and served(rows.argmax, 0).tolist() == [1] * 64


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_out_that_is_the_input_reaches_pytorch_unresized():
    x = torch.empty(0, 3, device=DEVICE)
    with ours():
        assert torch.sum(x, 0, out=x).shape == (3,)  # on a GPU, PyTorch leaves the values unwritten
    assert "sum.IntList_out" in tw.report().declined


@pytest.mark.parametrize("name", ["sum", "max", "var_mean"])
@pytest.mark.parametrize("strides", [(1003, 1), (8, 1), (1, 1), (0, 1)])
def test_ragged_rows_read_nothing_past_the_tensors_end(name, strides):
    x = torch.randn(4 * strides[0] + 1003).bfloat16()
    x[-1] = 9
    x = x.as_strided((5, 1003), strides)
    with bounds_checked(SM90), tw.enabled("all", device="cpu"):
        result = FUNCTIONS[name](x, (1,))
    assert tw.report().ran
    assert_agrees(result, FUNCTIONS[name](x, (1,)), FUNCTIONS[name](x.double(), (1,)), overall=True)


def test_outputs_whose_strides_differ_are_left_to_pytorch():
    """Its GPU kernel refuses them."""
    x, values = randn(3, 5), randn(6)[::2]
    with ours(), contextlib.suppress(RuntimeError):
        torch.max(x, 1, out=(values, values.new_empty(3, dtype=torch.int64)))
    assert tw.report().reasons["max.dim_max"] == {"the two outputs' strides differ": 1}
