"""Any strides, on every walk. Small tiles and a small grid put many tiles, and the loop, within reach."""

from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import DEVICE, ON_GPU, DryDevice, current_device, ours, randn, run_ours, served, standing_in, with_target
from support.calls import copy_of
from support.compare import assert_agrees

from tilewright.compiler.build import binary_key, compile_variant
from tilewright.compiler.variant import Variant
from tilewright.kernels.pointwise.formula import Formula, Value
from tilewright.kernels.pointwise.kernel import by_blocks, by_vectors
from tilewright.targets import SM90, PointwiseTiles

pytestmark = pytest.mark.quick
seeded = settings(
    max_examples=40 if ON_GPU else 60,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)


@pytest.fixture(params=[2**31 - 1, 3], ids=["full grid", "three programs"])
def small_tiles(request):
    tiles = PointwiseTiles(warps=1, vectors_per_thread=1, scalars_per_thread=8, transpose_side=16, transpose_warps=1)
    with with_target(replace(current_device().target, pointwise=tiles, max_grid=(request.param, 1, 1))):
        yield


shapes = st.lists(st.sampled_from([1, 2, 3, 8, 16, 17, 40, 72]), max_size=4).filter(
    lambda s: torch.Size(s).numel() < 7000
)


@st.composite
def views(draw, shape, *, broadcast=True):
    """A view of that shape, or of one that broadcasts to it: permuted, padded, stepped or unaligned."""
    if broadcast:
        shape = [draw(st.sampled_from([size, size, size, 1])) for size in shape[draw(st.sampled_from([0, 0, 1])) :]]
    order = draw(st.one_of(st.just(range(len(shape))), st.permutations(range(len(shape)))))
    strides, step = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 2]))
    for dim in reversed(order):
        strides[dim] = step
        step = step * shape[dim] + draw(st.sampled_from([0, 0, 0, 8, 1]))
    offset = draw(st.sampled_from([0, 0, 16, 1]))
    dtype = draw(st.sampled_from([torch.float32, torch.bfloat16]))
    return (randn(step + offset + 8) * 8).round().to(dtype).as_strided(shape, strides, offset)


def _whole_storage(x):
    return x.new_empty(0).set_(x.untyped_storage())


@seeded
@given(st.data())
@pytest.mark.share(1)
def test_values_and_strides_of_a_new_result(small_tiles, data):
    shape = data.draw(shapes)
    x = data.draw(views(shape))
    y = data.draw(views(shape)).to(x.dtype) if not ON_GPU else data.draw(views(shape))
    for function in (torch.sub, lambda x, y: x * 2, lambda x, y: x.double(), lambda x, y: y.clone()):
        assert_agrees(served(function, x, y), function(x, y))


@seeded
@given(st.data())
def test_a_write_touches_only_its_own_elements(small_tiles, data):
    shape = data.draw(shapes)
    x, y = data.draw(views(shape, broadcast=False)), data.draw(views(shape))
    expected = copy_of(x).add_(y)
    assert torch.equal(_whole_storage(served(x.add_, y)), _whole_storage(expected))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize(
    "shape", [(1, 256, 272), (3, 131, 257), (2, 3, 12_000), (2, 12_000, 3), (5, 16, 1024)], ids=str
)
@pytest.mark.share(5)
def test_transposes_at_the_targets_own_tiles(shape, dtype):
    x = (randn(*shape).abs() * 20).to(dtype).transpose(1, 2)
    assert_agrees(served(x.contiguous), x.contiguous())
    y = x.contiguous()
    assert_agrees(served(torch.add, y, x), y + x)


def _bf16(*shape):
    return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE)


@pytest.mark.parametrize(
    ("other", "walk", "rank", "columns"),
    [
        (lambda: _bf16(512, 512), by_vectors, 1, 8),
        (lambda: _bf16(512, 512).float(), by_vectors, 1, 4),
        (lambda: _bf16(512 * 512 + 1)[1:].view(512, 512), by_vectors, 1, 1),
        (lambda: _bf16(512), by_vectors, 2, 8),
        (lambda: _bf16(512, 1), by_vectors, 2, 8),
        (lambda: _bf16(512, 513)[:, :512], by_vectors, 2, 1),
        (lambda: _bf16(512, 512).t(), by_blocks, 2, 64),
    ],
)
def test_the_walk_that_is_chosen(other, walk, rank, columns):
    x, y = _bf16(512, 512), other()
    with standing_in(DryDevice(SM90)) as device, ours():
        x + y
    (launch,) = device.launches
    constants = launch.constants
    assert (constants["WALK"], len(launch.arguments["sizes"]), constants["COLUMNS"]) == (walk, rank, columns)
    assert (constants["INDEX"], constants["LOOP"]) == (torch.int32, False)


@pytest.mark.parametrize(("width", "tile"), [(512, (64, 64)), (513, (32, 32)), (18, (32, 32)), (12, (16, 64))])
def test_a_transpose_without_vectors_has_a_smaller_tile(width, tile):
    x, y = _bf16(width, 8192).t(), _bf16(8192, width)
    with standing_in(DryDevice(SM90)) as device, ours():
        x + y
    (launch,) = device.launches
    assert (launch.constants["ROWS"], launch.constants["COLUMNS"]) == tile


def test_an_output_that_overlaps_is_pytorchs_to_refuse():
    x, apart = torch.arange(10.0, device=DEVICE), torch.ones(10, device=DEVICE)
    served(copy_of(x)[1:].add_, apart[:-1])  # caches a plan for the same key
    with ours():
        with pytest.raises(RuntimeError, match="single memory location"):
            x[1:].add_(x[:-1])
        with pytest.raises(RuntimeError, match="single memory location"):
            x[:1].expand(10).add_(apart)
    assert x.tolist() == list(range(10))
    assert served(x.add_, x).tolist() == list(range(0, 20, 2))
    assert served(x[:5].add_, x[5:]).tolist() == [10, 14, 18, 22, 26]


def test_out_is_resized_as_pytorch_does():
    x = randn(6, 4).t()
    assert_agrees(served(torch.neg, x, out=x.new_empty(0)), torch.neg(x, out=x.new_empty(0)))
    with pytest.warns(UserWarning, match="was resized"):
        result, report = run_ours(torch.neg, x, out=x.new_empty(3))
    assert torch.equal(result, -x) and "neg.out" in report.declined


def test_a_write_does_not_reach_a_lazy_clone():
    x = torch.ones(8, device=DEVICE)
    twin = torch._lazy_clone(x)
    served(x.add_, 1)
    assert (x.tolist(), twin.tolist()) == ([2] * 8, [1] * 8)


def test_a_formula_whose_annotations_are_not_text_says_so():
    def doubled(x: Value):
        return x + x

    with pytest.raises(TypeError, match="doubled needs annotations, in a file with `from __future__"):
        Formula(doubled, {torch.float32})


def test_libdevice_functions_share_their_source_but_not_their_binaries():
    x = _bf16(8)
    with standing_in(DryDevice(SM90)) as device, ours():
        x.exp(), x.log()
    exp, log = (compile_variant(Variant(launch), SM90) for launch in device.launches)
    assert (exp.name, log.name) == ("tilewright_exp", "tilewright_log")
    assert "ex2." in exp.asm["ptx"] and "ex2." not in log.asm["ptx"]
    assert len({binary_key(Variant(launch), SM90) for launch in device.launches}) == 2
