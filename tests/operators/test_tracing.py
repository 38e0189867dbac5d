"""A graph that is recorded without gradients, and later trained, has the gradients of the eager code."""

import io
import pkgutil
import subprocess
import sys

import declared_cases
import pytest
import torch
from gallery import plain
from support import DEVICE, Calling, randn, torchscript
from support.families import assert_close, twins
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_leaves

import tilewright as tw
from tilewright.operators.cases import Case
from tilewright.operators.define import DECLARED

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
DIFFERENTIABLE = {op.name: op for op in DECLARED.values() if op.declaration.has("backward")}


def saved_trace(function, examples):
    file = io.BytesIO()
    torchscript.save(torchscript.trace(function, examples, check_trace=False), file)
    file.seek(0)
    return torchscript.load(file)


RECORDERS = {
    "jit.trace": saved_trace,
    "make_fx": lambda function, examples: make_fx(function)(*examples),
    "export": lambda function, examples: torch.export.export(Calling(function), examples).module(),
    "strict export": lambda function, examples: torch.export.export(Calling(function), examples, strict=True).module(),
}


@tw.pointwise
def cube(x):
    return x * x * x


@cube.backward
def cube_backward(grad, x):
    return grad * 3 * x * x


def gradients(function, tensors):
    leaves = [x.detach().requires_grad_() for x in tensors]
    return torch.autograd.grad(
        sum(y.sin().sum() for y in tree_leaves(function(*leaves))), leaves, materialize_grads=True
    )


@pytest.mark.parametrize("how", RECORDERS)
def test_the_reported_sum(how):
    x = torch.ones(4, device=DEVICE)
    recorded = RECORDERS[how](lambda x: x + tw.nn.swiglu(x, x), (x,))
    (grad,) = torch.autograd.grad(recorded(x.requires_grad_()).sum(), x)
    torch.testing.assert_close(grad, torch.full_like(x, 2.6587), atol=1e-4, rtol=0)


@pytest.mark.parametrize("how", ["jit.trace", "make_fx"])
@pytest.mark.parametrize("with_gradients", [False, True])
@pytest.mark.parametrize("name", DIFFERENTIABLE)
@pytest.mark.share(3)
def test_every_operator(name, with_gradients, how):
    operator = DIFFERENTIABLE[name]
    call = operator.declaration.sample(declared_cases.Preset(Case(name, dtype=torch.float32), DEVICE))
    names = declared_cases.differentiable(call)
    tensors = tuple(getattr(call, name).requires_grad_(with_gradients) for name in names)

    def function(*tensors):
        return tree_leaves(operator(*(vars(call) | dict(zip(names, tensors))).values()))[0]

    def reference(*tensors):
        return tree_leaves(operator.declaration(**vars(call) | dict(zip(names, tensors))).reference())[0]

    recorded = RECORDERS[how](function, tensors)
    tw.report(reset=True)
    assert_close(gradients(recorded, tensors), gradients(reference, tensors))
    assert tw.report().ran


@pytest.mark.parametrize("how", RECORDERS)
def test_users_functions(how):
    x = randn(8)
    recorded = RECORDERS[how](lambda x: cube(plain.add(x, x)), (x,))
    assert_close(gradients(recorded, [x]), gradients(lambda x: (x + x) ** 3, [x]))


def test_a_traced_function_without_a_backward_says_so():
    recorded = saved_trace(lambda x: x + cube_backward(x, x), (randn(8),))
    with pytest.raises(RuntimeError, match="cube_backward has no backward"):
        gradients(recorded, [randn(8)])


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_an_exported_patched_model_trains_every_parameter(family):
    model, stock = twins(family, num_hidden_layers=1, use_cache=False)
    ids = torch.tensor([[5, 9, 33, 2, 60]], device=DEVICE)
    exported = torch.export.export(model, (ids,), strict=True).module()
    found, expected = (dict(m.named_parameters()) for m in (exported, stock))
    tw.report(reset=True)
    for each in (exported, stock):
        each(ids).logits.sin().sum().backward()
    assert "tilewright::rms_norm_backward" in tw.report().ran
    assert_close({name: found[name].grad for name in expected}, {name: x.grad for name, x in expected.items()})


def test_a_patched_model_exports_with_its_fused_loss():
    model, stock = (m.train() for m in twins("llama", num_hidden_layers=1, use_cache=False))
    ids, file = torch.tensor([[5, 9, 33, 2, 60]], device=DEVICE), io.BytesIO()
    torch.export.save(torch.export.export(model, (ids,), {"labels": ids}, strict=True), file)
    file.seek(0)
    exported = torch.export.load(file).module()
    output = exported(ids, labels=ids)
    with pytest.raises(AttributeError, match="fuse_loss=False"):
        output.logits.argmax()
    output.loss.backward()
    stock(ids, labels=ids).loss.backward()
    found, expected = (dict(m.named_parameters()) for m in (exported, stock))
    assert_close({name: found[name].grad for name in expected}, {name: x.grad for name, x in expected.items()})


@pytest.mark.parametrize("how", ["jit.trace", "export", "strict export"])
def test_empty_slots_stay_out_of_a_recorded_callables_gradient(how):
    ids = torch.tensor([[0, -1], [1, 0]], device=DEVICE)

    def layer(x, up, down, weights, factor):
        return tw.moe.experts(x, up, down, ids, weights, activation=lambda pre: (pre.abs() * factor.abs()).sqrt())

    tensors = randn(2, 8), randn(2, 4, 8), randn(2, 8, 4), randn(2, 2), randn(4)
    with torch.no_grad():
        recorded = RECORDERS[how](layer, tensors)
    assert_close(gradients(recorded, tensors), gradients(layer, tensors))


def test_the_first_use_may_be_inside_jit_trace():
    script = f"""
import torch, tilewright as tw
x = torch.ones(4, device="{DEVICE}")
torch.jit._trace.trace(lambda x: x + tw.nn.swiglu(x, x), x)(x.requires_grad_()).sum().backward()
assert (x.grad - 2.6587).abs().max() < 1e-4
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_out_may_be_a_clone_of_an_input_under_inductor():
    def step(x):
        y = x + 1
        return tw.matmul(y, y, out=y.clone()), cube(y.mT, out=y.clone())

    x = randn(16, 16)
    assert_close(torch.compile(step, fullgraph=True)(x), ((x + 1) @ (x + 1), (x + 1).mT ** 3))


def test_no_import_runs_tensor_code():
    """A module is imported by its first use, which may be inside a trace."""
    names = [module.name for module in pkgutil.walk_packages(tw.__path__, "tilewright.")]
    names = [name for name in names if name.split(".")[1] not in ("__main__", "bench", "cli", "models", "startup")]
    script = f"""
import importlib, torch, tilewright as tw
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

class Refusing(TorchDispatchMode):
    def __torch_dispatch__(self, overload, *args, **kwargs):
        raise AssertionError(overload)

with FakeTensorMode():
    with Refusing():
        for name in {names}:
            importlib.import_module(name)
    x = torch.ones(4, 4)
    assert tw.matmul(tw.nn.swiglu(x, x), x).shape == (4, 4)
"""
    subprocess.run([sys.executable, "-c", script], check=True)
