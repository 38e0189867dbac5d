"""A replay must never differ from running the Python."""

import itertools
import math
from typing import NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from gallery import plain
from support import DEVICE, ON_GPU, randn
from support.scaling import path, scale_kernel, scaled
from torch import Tensor
from torch.backends import cudnn
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import jit

import tilewright as tw
from tilewright.compiler import build
from tilewright.compiler.variant import Variant
from tilewright.core.spec import spec_of
from tilewright.custom.kernel_op.foreign import launch_of
from tilewright.custom.kernel_op.interception import Invocation
from tilewright.runtime import native

pytestmark = pytest.mark.quick

FACTOR = 2
SETTINGS = {"factor": 2}
COUNTER = itertools.count(1)


def test_a_float_that_changes_needs_no_new_plan():
    @tw.kernel_op
    def scale(x: Tensor, factor: float) -> Tensor:
        assert isinstance(factor, float) and x.is_cuda == ON_GPU
        return scaled(x, factor if x.dtype is torch.float32 and factor is not None else 0)

    x = randn(8)
    native.load().clear_plans()
    for factor in (0.5, -3.0, 2):
        assert torch.equal(scale(x, factor), x * factor)
    assert (native.load().plan_count(), path()) == (1, ["replayed"] * 3)


def arithmetic(x: Tensor, f: float) -> Tensor:
    return scaled(x, 1 / f)


def branch(x: Tensor, f: float) -> Tensor:
    return scaled(x, 0.0 if f == 4 else f)


def from_math(x: Tensor, f: float) -> Tensor:
    try:
        return scaled(x, math.sqrt(f))
    except Exception:
        return scaled(x, 0.0)


def value(x: Tensor, f: float) -> Tensor:
    return scaled(x, x[0].item())


def address(x: Tensor, f: float) -> Tensor:
    return scaled(x, x.data_ptr() % 64 // 16 * 1.0)


def offset(x: Tensor, f: float) -> Tensor:
    return scaled(x, x.storage_offset() * 1.0)


def copy(x: Tensor, f: float) -> Tensor:
    return scaled(x[::2].contiguous(), f)


def part(x: Tensor, f: float) -> Tensor:
    return scaled(x, f)[1:]


def setting(x: Tensor, f: float) -> Tensor:
    return scaled(x, SETTINGS["factor"])


def ambient(x: Tensor, f: float) -> Tensor:
    return scaled(x, 2 if torch.is_autocast_enabled() else 3)


def renamed(x: Tensor, f: float) -> Tensor:
    return scaled(x, 2 if cudnn.benchmark else 3)


def one_tensor(x: Tensor, f: float) -> Tensor:
    xs = [x, x]
    return scaled(x, 2 if xs[0] is xs[1] else 3)


@pytest.mark.parametrize(
    ("function", "expected", "reason"),
    [
        (arithmetic, lambda x, f: x * (1 / f), "it computes with a float argument on the host"),
        (branch, lambda x, f: x * (f != 4) * f, "it computes with a float argument on the host"),
        (from_math, lambda x, f: x * f**0.5, "it computes with a float argument on the host"),
        (value, lambda x, f: x * x[0], "it calls item"),
        (address, lambda x, f: x * (x.data_ptr() % 64 // 16), "it uses a tensor's address"),
        (offset, lambda x, f: x * x.storage_offset(), "it calls storage_offset"),
        (copy, lambda x, f: x[::2] * f, "contiguous makes a copy"),
        (part, lambda x, f: x[1:] * f, "it returns part of a tensor"),
        (setting, lambda x, f: x * 2, "it uses SETTINGS, which a replay would not follow"),
        (ambient, lambda x, f: x * 3, "it uses torch.is_autocast_enabled, which a replay would not follow"),
        (renamed, lambda x, f: x * 3, "it uses torch.backends.cudnn.benchmark, which a replay would not follow"),
        (one_tensor, lambda x, f: x * 2, "it compares two variables by `is`"),
    ],
)
def test_what_is_not_plain_runs_as_python(function, expected, reason):
    op, whole = tw.kernel_op(function), randn(16)
    for x, f in [(whole[:8], 4.0), (whole[4:12], 16.0)]:
        assert torch.equal(op(x, f), expected(x, f))
        assert path() == [reason]


def test_state_outside_the_arguments_is_never_baked_in(monkeypatch):
    factor = 2

    @tw.kernel_op
    def by_global(x: Tensor) -> Tensor:
        return scaled(x, FACTOR)

    @tw.kernel_op
    def by_closure(x: Tensor) -> Tensor:
        return scaled(x, factor)

    @tw.kernel_op
    def by_count(x: Tensor) -> Tensor:
        return scaled(x, next(COUNTER))

    @tw.kernel_op
    def by_identity(x: Tensor, y: Tensor) -> Tensor:
        return scaled(x, 2 if x is y else 3)

    x = torch.ones(1, device=DEVICE)
    assert [op(x).item() for op in (by_global, by_closure)] == [2, 2] and path() == ["replayed"] * 2
    monkeypatch.setitem(globals(), "FACTOR", 5)
    factor = 7
    assert [op(x).item() for op in (by_global, by_closure)] == [5, 7]
    assert path() == ["FACTOR has changed since the first call", "factor has changed since the first call"]
    assert by_count(x).item() + 1 == by_count(x).item()
    assert (by_identity(x, x).item(), by_identity(x, x.clone()).item()) == (2, 3)


def test_views_lists_and_results_are_replayed():
    @tw.kernel_op
    def halves(xs: list[Tensor], sizes: list[int], dtype: torch.dtype) -> list[Tensor]:
        outs = [torch.empty(2 * size, dtype=dtype, device=x.device) for x, size in zip(xs, sizes)]
        for x, out, size in zip(xs, outs, sizes):
            scale_kernel[(1,)](x[size:], out, size, 2)
            scale_kernel[(1,)](x, out[size:], size, 1)
        return [out.view(2, -1).t() for out in outs]

    xs = [randn(6), randn(8)]
    for x, result in zip(xs, halves(xs, [3, 4], torch.float64), strict=True):
        expected = torch.stack([2 * x.chunk(2)[1], x.chunk(2)[0]]).double().t()
        torch.testing.assert_close(result, expected, check_stride=True)
    assert path() == ["replayed"]


class Buffers(NamedTuple):
    source: Tensor
    target: Tensor


class Scaling(NamedTuple):
    base: int

    def factor(self):
        return self.base * SETTINGS["factor"]


@triton.jit
def double_kernel(buffers, N: tl.constexpr):
    tl.store(buffers.target + tl.arange(0, N), 2 * tl.load(buffers.source + tl.arange(0, N)))


def test_a_named_tuple_is_replayed_unless_it_has_methods():
    @tw.kernel_op
    def double(x: Tensor) -> Tensor:
        buffers = Buffers(x, torch.empty_like(x))
        double_kernel[(1,)](buffers, x.numel())
        return buffers.target

    @tw.kernel_op
    def by_method(x: Tensor) -> Tensor:
        return scaled(x, Scaling(3).factor())

    for x in (randn(8), randn(8) + 1):
        assert torch.equal(double(x), 2 * x) and path() == ["replayed"]
    assert torch.equal(by_method(x), 6 * x) and path() == ["it uses Scaling, which a replay would not follow"]


def test_a_result_has_the_strides_that_the_python_gives():
    @tw.kernel_op
    def twice(x: Tensor) -> Tensor:
        return scaled(x, 2)

    x = randn(24).as_strided((4, 1, 6), (1, 77, 4))
    assert twice(x).stride() == torch.empty_like(x).stride() and path() == ["replayed"]


@triton.jit(do_not_specialize=["loose"], do_not_specialize_on_alignment=["crooked"])
def every_kind(
    x, odd, crooked, one, even, big, loose, wide: tl.int64, seed: tl.uint32, no, flag, f, g: tl.float64, pair
):
    tl.store(x, 1)


@pytest.mark.parametrize("name", ["sm90", "gfx942"])
def test_a_launch_is_specialised_and_built_as_by_triton(name):
    x, chip = torch.empty(8), tw.target(name)
    args = (x, x[1:], x, 1, 32, 2**40, 1, 16, 1, None, True, 0.5, 0.5, (1, 48, x))
    backend = make_backend(GPUTarget(chip.backend, chip.arch, chip.warp_size))
    binder = jit.create_function_from_signature(every_kind.signature, every_kind.params, backend)
    options, signature, constants, attributes = every_kind._pack_args(backend, {}, *binder(*args))

    variant = Variant(launch_of(Invocation(every_kind, (1,), args, {}), chip.backend, spec_of))
    source = build._source(variant, chip)
    assert (source.signature, source.constants) == (signature, constants)
    assert {path: x for path, x in source.attrs.items() if x} == {path: x for path, x in attributes.items() if x}
    assert backend.parse_options({**build._options(variant, chip), "launch_pdl": False}) == options


# fmt: off
@triton.jit
def on_one_line(é): tl.store(é, 1)
# fmt: on


def test_a_kernel_on_one_line_takes_the_prologue():
    @tw.kernel_op(mutates="x")
    def fill(x: Tensor) -> None:
        on_one_line[(1,)](x)

    (kernel,) = tw.compile(fill, torch.empty(1), target="sm90")
    assert kernel.stages["ptx"].index("griddepcontrol.wait") < kernel.stages["ptx"].index("st.global")


def test_a_write_is_counted_for_autograd_on_every_path():
    x, y = randn(8), randn(8)
    for call in [lambda: plain.add_in_place(x, y)] * 2 + [lambda: plain.add_in_place(y=x, x=x)]:
        loss = (torch.ones(8, device=DEVICE, requires_grad=True) * x).sum()
        expected = y._version
        call()
        assert y._version == expected
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert path() == ["replayed"] * 2 + ["an output overlaps another argument in memory"]
