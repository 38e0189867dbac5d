"""A `kernel_op` among PyTorch's features: autograd, modes, export, threads, and its errors."""

import pickle
import re
import threading
from copy import deepcopy
from types import SimpleNamespace

import pytest
import torch
import triton
import triton.language as tl
from gallery import plain
from support import DEVICE, ON_GPU, Calling, ours, randn
from support.scaling import path, scale_kernel, scaled
from torch import Tensor
from triton.runtime import jit

import tilewright as tw
from tilewright.custom.kernel_op.interception import Interceptor, Invocation

pytestmark = pytest.mark.quick


def test_other_threads_launches_are_left_alone():
    seen = []
    kernel = triton.heuristics({})(SimpleNamespace(arg_names=[], run=lambda **given: seen.append(1)))
    with Interceptor(on_kernel=Invocation.run, on_heuristics=lambda launch: None):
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
    assert "tilewright_user.add" in str(program.graph) and torch.equal(program.module()(x), x + x)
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


def test_a_negated_view_is_read_and_written():
    """PyTorch's own fallback takes the first result for the written argument, even if there is none."""

    @tw.kernel_op(mutates=["x", "y"])
    def double_both(x: Tensor, y: Tensor) -> Tensor:
        plain.add_in_place(x, x), plain.add_in_place(y, y)
        return scaled(x, 5)

    z = torch.full((2, 4), 1j, device=DEVICE)
    x, y = z.conj().imag
    assert x.is_neg() and double_both(x, y).tolist() == [-10] * 4 and (z == 2j).all()
    plain.add_in_place(x, y)
    tw.matmul(x[None], torch.eye(4, device=DEVICE) * 2, out=y[None])
    assert z[:, 0].tolist() == [4j, 8j]
    getattr(torch.ops.tilewright_exported, f"user_{plain.add_in_place._operator.name}")(x, y)  # as in a saved program
    assert z[:, 0].tolist() == [12j, 8j]


@triton.jit
def reverse_kernel(source, target, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + n - 1 - at, at < n), at < n)


@tw.kernel_op(mutates="target")
def reverse_into(source: Tensor, target: Tensor) -> None:
    reverse_kernel[(triton.cdiv(source.numel(), 4),)](source, target, source.numel(), BLOCK=4)


def test_a_graph_may_pass_one_buffer_to_read_and_to_write():
    """Inductor does, once it has dropped a clone."""
    x = torch.arange(2**12 if ON_GPU else 16, device=DEVICE)
    expected = x.flip(0)
    reverse_into._overload(x, x)
    assert torch.equal(x, expected)


def test_inductor_may_drop_a_clone_of_what_is_written():
    def step(x):
        y = x + 1
        reverse_into(y.clone(), y)
        return y

    x = torch.arange(2**12 if ON_GPU else 16, device=DEVICE)
    assert torch.equal(torch.compile(step, fullgraph=True)(x), (x + 1).flip(0))


def test_an_eager_call_keeps_its_aliases():
    @tw.kernel_op(mutates="target")
    def add_twice(target: Tensor, source: Tensor) -> None:
        plain.add_in_place(target, source), plain.add_in_place(target, source)

    x = torch.ones(4, device=DEVICE)
    add_twice(x, x)
    assert x.tolist() == [4] * 4
