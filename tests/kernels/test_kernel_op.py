"""A replay must never differ from running the Python."""

import itertools
import math
import pickle
import re
import threading
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from gallery import autotuned, plain, product
from gallery.plain import add_kernel
from support import DEVICE, ON_GPU, Calling, ours, randn
from torch import Tensor
from torch.backends import cudnn
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime import jit

import tilewright as tw
from tilewright.compiler import build
from tilewright.compiler.foreign import launch_of
from tilewright.compiler.interception import Invocation
from tilewright.compiler.variant import Variant
from tilewright.runtime import launch_code, native
from tilewright.runtime.dry_run import spec_of

pytestmark = pytest.mark.quick

FACTOR = 2
SETTINGS = {"factor": 2}
COUNTER = itertools.count(1)


@triton.jit
def scale_kernel(x, out, n, factor, BLOCK: tl.constexpr = 64):
    i = tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * factor, i < n)


def scaled(x, factor):
    out = torch.empty_like(x)
    scale_kernel[(1,)](x, out, x.numel(), factor)
    return out


def path():
    """How the calls since the last report were run."""
    report = tw.report(reset=True)
    return ["replayed"] * sum(report.ran.values()) + [why for why_not in report.reasons.values() for why in why_not]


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


class Interpreting(launch_code.OnDevice):
    on_kernel = launch_code._Interpreted.on_kernel


def test_timing_an_autotuners_configs_repeats_no_write():
    timed = []
    configs = [triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})]
    kernel = triton.autotune(configs, ["n"], do_bench=lambda run, quantiles: timed.append(run()) or [1.0])(add_kernel)
    x, y = torch.zeros(16)[4:12], torch.ones(8)
    for calls in (1, 2):
        with Interpreting("cuda", [y]):
            kernel[(1,)](x, y, x, 8)
        assert (x.tolist(), len(timed)) == ([calls] * 8, 2)


def test_launch_code_sees_the_config_of_its_own_launch():
    configs = [triton.Config({"BLOCK": 8}), triton.Config({"BLOCK": 16})]
    prune = {"early_config_prune": lambda configs, args, **_: [c for c in configs if c.kwargs["BLOCK"] == args["n"]]}
    kernel = triton.autotune(configs, ["n"], prune, do_bench=lambda run, quantiles: [1.0])(scale_kernel)

    @tw.kernel_op
    def by_block(x: Tensor) -> Tensor:
        kernel[(1,)](x, torch.empty_like(x), x.numel(), 1)
        return scaled(x, kernel.best_config.kwargs["BLOCK"])

    assert torch.export.export(Calling(by_block), (randn(8),))
    assert [by_block(torch.ones(n, device=DEVICE))[0].item() for n in (8, 16, 8)] == [8, 16, 8]
    with Interpreting("cuda", []):
        for n in (8, 16, 8):
            kernel[(1,)](torch.ones(n), torch.ones(n), n, 1)
            assert kernel.best_config.kwargs["BLOCK"] == n


@pytest.mark.gpu
def test_an_autotuner_is_replayed_once_settled_and_is_not_timed_in_a_capture():
    autotuned.double_kernel.cache.clear()
    x, graph = torch.ones(4099, device=DEVICE), torch.cuda.CUDAGraph()
    first = autotuned.double_kernel.configs[0].all_kwargs()
    autotuned.double_kernel.fn[(17,)](x, n=4099, **first)  # Triton loads it outside the capture
    with torch.cuda.graph(graph):
        autotuned.double_in_place(x)
    graph.replay()
    assert not autotuned.double_kernel.cache and (x == 4).all()
    autotuned.double_in_place(x)
    assert (x == 8).all() and path() == ["an autotuner has yet to time its configs"]
    autotuned.double_in_place(x)
    assert (x == 16).all() and path() == ["replayed"]


def test_compiling_passes_over_a_config_that_does_not_fit():
    configs = [triton.Config({"SIDE": 16, "DEPTH": 16}), triton.Config({"SIDE": 32, "DEPTH": 32})]
    kernel = triton.autotune(configs, [])(product.matmul_kernel)

    @tw.kernel_op(mutates="out")
    def square(x: Tensor, out: Tensor) -> None:
        kernel[(1, 1)](x, x, out, 16, 16, 16, x.stride(), x.stride())

    x = torch.empty(16, 16, dtype=torch.float16)
    small, large = tw.compile(square, x, x, target="sm90")
    assert small.shared_bytes < large.shared_bytes
    (kept,) = tw.compile(square, x, x, target=tw.target("sm90").changed(shared_bytes=small.shared_bytes))
    assert kept.binary == small.binary
    with pytest.raises(RuntimeError, match="bytes of shared memory"):
        tw.compile(square, x, x, target=tw.target("sm90").changed(shared_bytes=1))


def test_other_threads_launches_are_left_alone():
    seen = []
    kernel = triton.heuristics({})(SimpleNamespace(arg_names=[], run=lambda **given: seen.append(1)))
    with launch_code._Skipped():
        kernel[(1,)]()
        thread = threading.Thread(target=kernel[(1,)])
        thread.start()
        thread.join()
    assert seen == [1] and jit.JITFunction.run.__module__ == jit.__name__


def test_python_launches_mix_with_the_switch():
    @tw.kernel_op
    def shifted(x: Tensor) -> Tensor:
        return plain.add(scaled(x + 1, 2), x)

    x = randn(8)
    with ours():
        result = shifted(x)
    torch.testing.assert_close(result, 3 * x + 2)
    assert {"add.Tensor", plain.add._overload.name()} <= tw.report().ran.keys()


def test_modes_subclasses_and_export_see_the_operator():
    class Marked(Tensor):
        pass

    x = randn(8)
    plain.add(x, x), plain.add(x, x)
    assert type(plain.add(x.as_subclass(Marked), x)) is Marked
    with torch.inference_mode(), torch.device(DEVICE):
        assert torch.equal(plain.add(x, x), x + x)
    program = torch.export.export(Calling(lambda x: plain.add(x, x)), (x,))
    assert "user_add" in str(program.graph) and torch.equal(program.module()(x), x + x)
    assert (torch.autograd.grad(program.module()(x.requires_grad_()).sum(), x)[0] == 2).all()


def test_an_exported_program_loses_no_gradient_in_silence():
    @tw.kernel_op
    def double(x: Tensor) -> Tensor:
        return scaled(x, 2)

    def added(x):
        plain.add_in_place(total := torch.zeros_like(x), x)
        return total

    for function, message in [(double, "double has no backward"), (added, "has no gradient")]:
        module, x = torch.export.export(Calling(function), (randn(4),)).module(), randn(4)
        assert torch.equal(module(x), function(x))
        with pytest.raises(RuntimeError, match=message):
            (module(x.requires_grad_()) + x).sum().backward()


def test_a_result_that_is_a_view_can_be_written_in_place():
    @tw.kernel_op
    def column(x: Tensor) -> Tensor:
        return scaled(x.clone(), 2).view(-1, 1)

    column.backward(lambda grad, x: 2 * grad[:, 0])
    x = randn(4).requires_grad_()
    column(x).relu_().sum().backward()
    assert torch.equal(x.grad, 2.0 * (x > 0)) and path() == ["it calls clone"]


def test_autocast_is_off_inside_as_in_a_compiled_graph():
    @tw.kernel_op
    def square(x: Tensor) -> Tensor:
        return scaled(x @ x, 1)

    with torch.autocast(DEVICE):
        assert square(randn(2, 2)).dtype == torch.float32


def test_a_module_that_holds_one_is_copied_and_pickled():
    module = Calling(plain.add)
    assert deepcopy(module).function is pickle.loads(pickle.dumps(module)).function is plain.add


def test_one_tensor_given_twice_compiles_in_one_graph():
    x = randn(4).requires_grad_()
    torch.compile(lambda x: plain.add(x, x), fullgraph=True, backend="eager")(x).sum().backward()
    assert (x.grad == 2).all()


def test_a_launch_outside_any_operator_is_compiled_and_not_run():
    (kernel,) = tw.compile(scaled, randn(4), 2.0, target="gfx942")
    assert kernel.name == "scale_kernel"


def test_gradients_of_lists_and_optional_tensors():
    @tw.kernel_op
    def total(xs: list[Tensor], bias: Tensor | None = None, *, factor: float = 1.0) -> Tensor:
        return scaled(plain.add(*xs) if bias is None else plain.add(plain.add(*xs), bias), factor)

    a, b, c = (randn(4).requires_grad_() for _ in range(3))
    with pytest.raises(RuntimeError, match=re.escape("total has no backward; attach one with @total.backward")):
        total([a, b]).sum().backward()
    total.backward(lambda grad, xs, bias, factor: ([grad * factor] * 2, None if bias is None else grad * factor))
    (total([a, b], factor=2.0) + total([b, b], c)).sum().backward()
    assert [x.grad[0].item() for x in (a, b, c)] == [2, 4, 1]
    total.backward(lambda grad, xs, bias, factor: (grad, grad))
    with pytest.raises(RuntimeError, match="a gradient for a tensor that is None"):
        total([a, b]).sum().backward()


def test_misuse_is_named():
    def unannotated(x):
        pass

    def silent(x: Tensor) -> None:
        pass

    def no_tensor(n: int) -> Tensor:
        pass

    def number(x: Tensor) -> int:
        pass

    def identity(x: Tensor) -> Tensor:
        return x[:]

    def forgetful(x: Tensor) -> Tensor:
        scaled(x, 1)

    def misspelt(x: Tensor) -> None:
        scale_kernel[(1,)](x, x, 1, 1, num_wraps=4)

    x = randn(4)
    for attempt, kind, message in [
        (lambda: tw.kernel_op(unannotated), TypeError, "x must have a type annotation"),
        (lambda: tw.kernel_op(silent), TypeError, "name the arguments that it writes"),
        (lambda: tw.kernel_op(mutates=["y"])(silent), TypeError, "'y'"),
        (lambda: tw.kernel_op(no_tensor), TypeError, "needs a tensor argument"),
        (lambda: tw.kernel_op(number), TypeError, "must return None, a tensor"),
        (lambda: tw.kernel_op(scale_kernel), TypeError, "takes the function that launches a kernel"),
        (lambda: tw.kernel_op(identity)(x), RuntimeError, "returns memory that it shares with an argument"),
        (lambda: tw.kernel_op(forgetful)(x), TypeError, "returned NoneType, but is annotated -> Tensor"),
        (lambda: torch.vmap(plain.add)(x[None], x[None]), RuntimeError, "does not work under torch.vmap"),
        (lambda: tw.kernel_op(mutates="x")(misspelt)(x), (TypeError, KeyError), "num_wraps"),
        (lambda: plain.add_in_place(x[::2], x[:2].clone()), ValueError, "x must be contiguous"),
        (lambda: plain.add_in_place(x, x.clone().requires_grad_()), RuntimeError, "has no gradient"),
        (lambda: plain.add(x, x, x), RuntimeError, "at most 2 argument"),
        (lambda: plain.add(x, x, x=x), RuntimeError, "add"),
    ] * 2:
        with pytest.raises(kind, match=message):
            attempt()
