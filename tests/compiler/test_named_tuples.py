"""Kernel arguments that are NamedTuples, on every path that a launch can take."""

from typing import Any, NamedTuple
from unittest.mock import MagicMock

import pytest
import torch
import triton
import triton.language as tl
from support import DEVICE
from torch import Tensor

import tilewright as tw
from tilewright.compiler.build import binary_key, compile_variant, run_front_end
from tilewright.compiler.driver import triton_launcher
from tilewright.compiler.inference import result_dtypes
from tilewright.compiler.interpreter.run import interpret
from tilewright.compiler.variant import Variant
from tilewright.core import Launch, Multiple, Plan, Scalar, Spec
from tilewright.core.plan import dtypes_in
from tilewright.runtime import native
from tilewright.targets import GFX942, SM90, for_interpreter

pytestmark = pytest.mark.quick


class Extent(NamedTuple):
    size: Any
    block: Any


class Swapped(NamedTuple):
    block: Any
    size: Any


class Source(NamedTuple):
    pointer: Any
    extent: Extent
    scale: Any = None


class Total(NamedTuple):
    sum: Any
    steps: Any


@triton.jit
def add_block(total, source, start):
    at = start + tl.arange(0, source.extent.block)
    x = tl.load(source.pointer + at, at < source.extent.size, other=0)
    if source.scale is not None:
        x *= source.scale
    return Total(total.sum + tl.sum(x), total.steps + 1)


@triton.jit
def summed(out, source):
    total = Total(sum=0.0, steps=0)
    for start in range(0, source.extent.size, source.extent.block):
        total = add_block(total, source, start)
    tl.store(out, total.sum + 1000 * total.steps.to(tl.float32))


X = Spec(0, torch.float32, (64,), (1,))
BLOCK = tl.constexpr(16)


def launch(source):
    return Launch(summed, (1,), (X, source), {}, 4)


@pytest.mark.parametrize("scale", [None, 0.5])
def test_a_users_kernel_reads_its_fields_by_name(scale):
    source = Source(None, Extent(None, BLOCK), scale)

    @tw.kernel_op
    def total(x: Tensor) -> Tensor:
        out = x.new_empty(1)
        summed[(1,)](out, source._replace(pointer=x, extent=source.extent._replace(size=x.numel())))
        return out

    x = torch.arange(40.0, device=DEVICE)
    assert total(x).item() == 780 * (scale or 1) + 3000
    assert tw.report().ran and not tw.report().declined


@pytest.mark.parametrize("target", [SM90, GFX942], ids=lambda target: target.name)
def test_a_hint_reaches_the_ints_in_a_named_tuple(target):
    source = Multiple(Source(X, Extent(48, BLOCK), Scalar(0.5, torch.float32)), 8)
    ttir = compile_variant(Variant(launch(source)), target).asm["ttir"]
    assert "i32 {tt.divisibility = 8" in ttir


def test_the_class_is_part_of_a_binarys_key():
    extents = [Extent(8, 8), Swapped(8, 8), (8, 8)]
    launches = [launch(Source(X, extent)) for extent in extents]
    launches += [launch(Source(X, tl.constexpr(extent))) for extent in extents]
    assert len({native.load().variant_key(x) for x in launches}) == 6
    assert len({binary_key(Variant(x), SM90) for x in launches}) == 6
    same = [launch(Source(X, Extent(size, tl.constexpr(Swapped(1, 2))))) for size in (8, 9)]
    assert len({native.load().variant_key(x) for x in same}) == 1


def test_a_plan_shows_a_named_tuple_as_a_plain_one():
    named = launch(Source(X, Extent(2**40, 3), Scalar(0.5, torch.float64)))
    assert str(Plan([], [], [named], ())).startswith("summed[1](t0, (t0, (1099511627776, 3), float64(0.5)), num_warps")
    assert set(dtypes_in(named.args)) == {torch.float32, torch.int64, torch.float64}
    assert named.arguments["source"].extent.block == 3


@triton.jit
def cast_as_told(x, cast):
    return x.to(cast.size)


@pytest.mark.parametrize("target", [SM90, for_interpreter()], ids=lambda target: target.name)
def test_a_formulas_static_may_be_a_named_tuple(target):
    static = Extent(tl.constexpr(torch.float16), None)
    assert result_dtypes(cast_as_told, (torch.float32,), (static,), target) == [torch.float16]


@triton.jit
def assigns(extent):
    copy = extent  # noqa: F841


def test_the_interpreter_refuses_the_assignment_that_the_compiler_refuses():
    variant = Variant(Launch(assigns, (1,), (Extent(None, tl.constexpr("text")),), {}, 1))
    with pytest.raises(triton.CompilationError, match="cannot convert text"):
        run_front_end(variant, SM90)
    with pytest.raises(TypeError, match="cannot convert text"):
        interpret(variant, (1, 1, 1), b"")


def test_a_field_that_triton_would_hide_is_refused():
    class Sparse(NamedTuple):
        values: Any

    with pytest.raises(TypeError, match=r"Sparse\.values is hidden"):
        Variant(launch(Sparse(X)))


def test_tritons_launcher_gets_the_arguments_in_the_shape_of_the_signature():
    variant, kernel = Variant(launch(Source(X, Extent(48, BLOCK)))), MagicMock()
    triton_launcher(variant, kernel)((1, 1, 1), variant.pack(iter([0x100, 0x200, 48])))
    kernel[1, 1, 1].assert_called_once_with(0x100, Source(0x200, Extent(48, 16), None))
