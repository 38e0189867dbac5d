import math

import pytest
import torch
from support import DEVICE, calls, ours, randn, run_ours, served, tensor
from support.compare import assert_agrees

import tilewright as tw
from tilewright.core import dtypes
from tilewright.runtime import native

pytestmark = pytest.mark.quick


@pytest.mark.parametrize(
    ("value", "dtype"), [(True, torch.bool), (7, torch.int64), (2**53 + 1, torch.int64), (0.5, torch.float32)]
)
def test_full_infers_its_dtype(value, dtype):
    result = served(torch.full, (3, 700), value, device=DEVICE)
    assert result.dtype == dtype
    assert set(result.flatten().tolist()) == {value}


def test_full_follows_the_default_dtype():
    try:
        for default in (torch.float64, torch.float32):
            torch.set_default_dtype(default)
            assert served(torch.full, (3,), 0.1, device=DEVICE).dtype == default
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("dtype", sorted(dtypes.CASTABLE, key=str), ids=str)
@pytest.mark.parametrize(
    "value", [0, -0.0, True, -1, 0.1, 2.9, 127, 128, 256, 449.0, 65505, 1e39, 2**63 - 1, 2.0**63, math.inf, math.nan]
)
def test_full_gives_pytorchs_bits_or_its_error(dtype, value):
    def full():
        return torch.full((19,), value, dtype=dtype, device=DEVICE)

    try:
        expected = full()
    except RuntimeError:
        with ours(), pytest.raises(RuntimeError, match="without overflow"):
            full()
        return
    result, report = run_ours(full)
    if value != value:
        assert result.float().isnan().tolist() == expected.float().isnan().tolist()
    else:
        assert result.view(torch.uint8).tolist() == expected.view(torch.uint8).tolist()
    if 0 <= value <= 127 or (dtype in dtypes.FLOATS and not math.isfinite(value)):
        assert report.ran == {"full": 1}


def test_a_new_value_neither_compiles_nor_plans():
    plans = native.load().plan_count
    with ours():
        torch.full((5,), 0.25, device=DEVICE)
        tw.report(reset=True)
        before = plans()
        results = [torch.full((5,), value, device=DEVICE) for value in (1.0, 0.0, -16.0, math.inf)]
    assert [result[4].item() for result in results] == [1.0, 0.0, -16.0, math.inf]
    assert (tw.report().ran, tw.report().compiles, plans()) == ({"full": 4}, 0, before)


FACTORIES = {
    "full.out": lambda x: torch.full((2, 3), 4, out=x.new_empty(0)),
    "full_like": lambda x: torch.full_like(x, 2.5, dtype=torch.int32),
    "new_full": lambda x: x.new_full((4, 1), -3),
    "new_ones": lambda x: x.new_ones(5, dtype=torch.bool),
    "new_zeros": lambda x: x.new_zeros(2, 0),
    "ones": lambda x: torch.ones(3, 2, device=DEVICE),
    "ones.out": lambda x: torch.ones(x.shape, out=torch.empty_like(x)),
    "ones_like": lambda x: torch.ones_like(x, memory_format=torch.channels_last),
    "scalar_tensor": lambda x: torch.scalar_tensor(3, device=DEVICE),
    "zeros": lambda x: torch.zeros((), dtype=torch.float16, device=DEVICE),
    "zeros.out": lambda x: torch.zeros(7, out=x.new_empty(0)),
    "zeros_like": lambda x: torch.zeros_like(x[:, ::2]),
    "arange": lambda x: torch.arange(5000, device=DEVICE),
    "arange.start": lambda x: torch.arange(-3, 4, dtype=torch.bfloat16, device=DEVICE),
    "arange.start_step": lambda x: torch.arange(2**60, 2**60 - 10, -3, device=DEVICE),
    "arange.out": lambda x: torch.ops.aten.arange.out(2.5, out=x.new_empty(0)),
    "arange.start_out": lambda x: torch.arange(0.5, 3, 0.25, out=x.new_empty(20)[::2]),
}


@pytest.mark.parametrize("name", FACTORIES)
def test_every_factory(name):
    x = randn(2, 3, 4, 5).permute(3, 1, 0, 2)
    result, report = run_ours(FACTORIES[name], x)
    assert report.ran == {name: 1}
    assert_agrees(result, FACTORIES[name](x))


def test_every_factory_is_listed():
    assert set(calls.FACTORIES) == set(FACTORIES) | {"full"}


@pytest.mark.parametrize("bounds", [(0, 1, 0), (3, 0, 1), (0, math.inf, 1), (0, 3, -1), (math.nan, 1, 1)])
def test_arange_keeps_pytorchs_errors(bounds):
    with ours(), pytest.raises(RuntimeError):
        torch.arange(*bounds, device=DEVICE)


def test_fill_takes_a_tensor_value_into_a_view():
    base, value = torch.zeros(4, 6, device=DEVICE), tensor(2**24 + 2, torch.int64)
    served(base[1:3, ::2].fill_, value)
    assert base.tolist() == [[0] * 6, *[[2**24 + 2, 0] * 3] * 2, [0] * 6]


@pytest.mark.parametrize(
    ("value", "source", "dtype"),
    [
        (True, torch.bool, None),
        (2**53 + 1, torch.int64, None),
        (1.5, torch.half, None),
        (0.1, torch.double, torch.double),
    ],
)
def test_full_takes_a_tensor_value_without_reading_it(value, source, dtype):
    value = tensor(value, source)
    expected = torch.full((3, 2), value, dtype=dtype, device=DEVICE)
    with ours(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = [torch.full((3, 2), value, dtype=dtype, device=DEVICE)]
        with torch.device(DEVICE):
            results.append(torch.full(fill_value=value, size=[3, 2], dtype=dtype))
    assert tw.report().ran == {"fill_.Tensor": 2}
    assert all(result.dtype == expected.dtype and torch.equal(result, expected) for result in results)
    assert "aten::item" not in {event.name for event in profile.events()}


def test_full_with_a_tensor_keeps_pytorchs_errors():
    with ours():
        with pytest.raises(RuntimeError, match="without overflow"):
            torch.full((2,), tensor(300), dtype=torch.int8, device=DEVICE)
        for value in (tensor([1.0]), tensor(1.0).requires_grad_()):
            with pytest.raises(TypeError, match="full"):
                torch.full((2,), value, device=DEVICE)
