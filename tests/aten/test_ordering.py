"""sort and topk. Both must give exactly what PyTorch's stable sort on the CPU gives."""

import pytest
import torch
from support import DEVICE, DryDevice, ours, randn, run_ours, served, standing_in, tensor
from support.calls import edge_values
from support.compare import assert_same_layout

import tilewright as tw
from tilewright.compiler.build import compile_variant
from tilewright.compiler.variant import Variant
from tilewright.core import dtypes
from tilewright.targets import GFX942, SM90

every_dtype = pytest.mark.parametrize("dtype", sorted(dtypes.NUMERIC, key=str), ids=str)


def _assert_first(result, x, k, dim, descending):
    indices = x.cpu().sort(dim=dim, descending=descending, stable=True).indices.narrow(dim, 0, k)
    assert torch.equal(result.indices.cpu(), indices)
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize]
    assert torch.equal(result.values.cpu().view(bits), x.cpu().view(bits).gather(dim, indices))


def _check_sort(x, dim=-1, descending=False):
    result = served(torch.sort, x, dim, descending)
    assert_same_layout(result, x.sort(dim, descending))
    _assert_first(result, x, x.shape[dim], dim, descending)


def _check_topk(x, k, dim=-1, largest=True):
    result = served(torch.topk, x, k, dim, largest)
    assert_same_layout(result, x.topk(k, dim, largest))
    _assert_first(result, x, k, dim, largest)


def _edges(dtype, *shape):
    values = edge_values(dtype) + ([-torch.nan] if dtype.is_floating_point else [])
    return tensor(values, dtype)[torch.randint(len(values), shape, device=DEVICE)]


def _launches(target, function, **settings):
    with standing_in(DryDevice(target)) as device, ours(**settings):
        function()
    return device.launches


@every_dtype
@pytest.mark.parametrize("descending", [False, True])
def test_edge_values(dtype, descending):
    x = _edges(dtype, 4, 29)
    _check_sort(x, -1, descending)
    _check_topk(x, 16, -1, descending)
    _check_topk(_edges(dtype, 1, 300), 20, -1, descending)


LAYOUTS = {
    "dense": lambda: randn(3, 4, 8),
    "permuted": lambda: randn(3, 4, 5).permute(2, 0, 1),
    "sliced": lambda: randn(3, 5, 14)[1:, ::2, 1::3],
    "expanded": lambda: randn(2, 1, 4).expand(2, 3, 4),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dim", [0, 1, -1])
def test_layouts(layout, dim):
    _check_sort(LAYOUTS[layout](), dim)
    _check_topk(LAYOUTS[layout](), 2, dim)


PATHS = {
    "rounds": (128, 8, ["topk_by_rounds"]),
    "rounds over the whole line": (16, 16, ["topk_by_rounds"]),
    "whole sort": (100, 40, ["bitonic_sort"]),
    "threshold": (1500, 5, ["select_by_threshold", "bitonic_sort"]),
    "groups": (9001, 50, ["group_minima", *["select_by_threshold"] * 2, "bitonic_sort"]),
    "groups of groups": (66000, 1025, [*["group_minima"] * 2, *["select_by_threshold"] * 3, "radix_sort_lines"]),
    "radix": (4200, 2100, ["radix_count", "radix_scatter"] * 4),
}


@pytest.mark.parametrize("path", PATHS)
def test_topk_paths(path):
    length, k, kernels = PATHS[path]
    x = torch.stack([randn(length), _edges(torch.float32, length), torch.full((length,), torch.nan, device=DEVICE)])
    names = [launch.kernel.__name__ for launch in _launches(SM90, lambda: x.topk(k))]
    assert names == [f"tilewright_{kernel}" for kernel in kernels]
    _check_topk(x[:1], k)
    _check_topk(x[1:], k, largest=False)


@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float64], ids=str)
def test_groups_of_other_widths_with_the_best_in_the_short_last_one(dtype):
    x = (randn(8195, 2) * 10).to(dtype)
    x[-2:] = 100
    _check_topk(x, 3, 0)


@pytest.mark.parametrize("k", [1, 2, 8])
def test_values_that_differ_only_in_their_last_bits(k):
    x = randn(1, 128).clamp(max=0.5)
    x[0, : k - 1] = 2 + torch.arange(k - 1)
    x[0, 50], x[0, 90] = 1 + 2**-23, 1 + 2**-22
    _check_topk(x, k)


@every_dtype
def test_radix_sort_of_edge_values_in_one_tile(dtype):
    _check_sort(_edges(dtype, 2500), descending=dtype.itemsize in (1, 4))


@pytest.mark.parametrize(
    ("dtype", "descending"), [(torch.int8, True), (torch.bfloat16, False), (torch.float64, True)], ids=str
)
def test_radix_sort_of_edge_values_in_passes(dtype, descending):
    _check_sort(_edges(dtype, 4100), descending=descending)


def test_sort_of_bools():
    _check_sort(randn(2, 50) > 0)
    _check_sort(randn(1100) > 0, descending=True)


def test_radix_sort_of_strided_lines():
    _check_sort(randn(4097, 2, dtype=torch.float16), 0)
    _check_sort(randn(8400, dtype=torch.float16)[::2])


def test_radix_sort_of_so_many_tiles_that_a_launch_sums_their_counts():
    x = torch.randint(256, (17 * 4096 + 1,), dtype=torch.uint8, device=DEVICE)
    assert "tilewright_radix_sum_counts" in [launch.kernel.__name__ for launch in _launches(SM90, x.sort)]
    _check_sort(x)


def test_scalars_empty_inputs_and_outputs():
    for call in (lambda x: x.sort(), lambda x: x.topk(1)):
        assert [y.tolist() for y in served(call, tensor(2.5))] == [2.5, 0]
    _check_sort(randn(2, 0))
    _check_topk(randn(0, 4), 2)
    _check_topk(randn(3, 4), 0)
    x = randn(3, 6)
    for call, k in ((lambda out: torch.sort(x, descending=True, out=out), 6), (lambda o: torch.topk(x, 2, out=o), 2)):
        strided = randn(k, 6).T[::2]
        result = served(call, (strided, tensor([], torch.int64)))
        assert result.values.data_ptr() == strided.data_ptr()
        _assert_first(result, x, k, 1, True)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.topk(4),
        lambda x: x.topk(-1),
        lambda x: x.sort(2),
        lambda x: torch.topk(x, 3, out=(x.clone(), x.int())),
        lambda x: torch.sort(x, out=(x.double(), x.long())),
    ],
)
def test_pytorch_raises_for_bad_input(call):
    with pytest.raises((IndexError, RuntimeError)) as stock:
        call(randn(2, 3))
    with pytest.raises(stock.type):
        run_ours(call, randn(2, 3))


def test_offsets_past_32_bits():
    x = torch.empty(2**31 + 8, dtype=torch.int8, device=DEVICE).as_strided((3, 4), (2**30, 1))
    x.copy_(torch.randperm(12).view(3, 4))
    for dim in (0, 1):
        _assert_first(served(torch.topk, x, 2, dim), x, 2, dim, True)
        _assert_first(served(torch.sort, x, dim), x, x.shape[dim], dim, False)


def test_a_new_size_is_not_a_new_compile():
    x = randn(2000, 32)
    with standing_in(DryDevice(SM90)) as device, ours():
        for rows in range(1, 2001):
            x[:rows].topk(2)
    assert 1 <= device.compiles <= 2


def test_fast_mode_takes_long_sorts_only_with_ptx():
    x = randn(2, 20000)
    for call in (x.sort, lambda: x.topk(1000), lambda: x.topk(5000)):
        assert any("radix" in launch.kernel.__name__ for launch in _launches(SM90, call, mode="fast"))
        assert not any("radix" in launch.kernel.__name__ for launch in _launches(GFX942, call, mode="fast"))
    _launches(SM90, lambda: x.topk(5000, sorted=False), mode="fast")
    assert "topk" in tw.report().declined


@pytest.mark.quick
@pytest.mark.parametrize("length", [4096, 5000])
@pytest.mark.share(1)
def test_the_largest_radix_tiles_fit_in_shared_memory(length):
    """Triton counts only its own share, and a launch fails if the two pass 48 KiB."""
    launch = _launches(SM90, randn(length).double().sort)[-1]
    kernel = compile_variant(Variant(launch), SM90)
    assert kernel.asm["ptx"].count(f"memory[{launch.constants['BYTES']}]") == 1
    assert launch.constants["BYTES"] + kernel.metadata.shared <= 48 * 1024


@pytest.mark.parametrize("target", [SM90, GFX942], ids=lambda target: target.name)
def test_kernels_compile(target):
    router, logits, ids = randn(64, 128), randn(2, 9000, dtype=torch.bfloat16), randn(4, 8).long()
    launches = _launches(target, lambda: (router.topk(8), logits.topk(8), ids.sort()))
    launches.append(_launches(target, logits.sort)[0])
    kernels = [compile_variant(Variant(launch), target) for launch in launches]
    assert len({kernel.name for kernel in kernels}) == 5
    if target is SM90:
        assert kernels[0].asm["ptx"].count("ld.global.v4") == 4
