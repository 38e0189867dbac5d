from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, randn

from tilewright.operators.joint_linears import joint_linears


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("trained", ["x w v b", "x", "x v"])
def test_as_separate_layers(trained, autocast):
    tensors = {"x": randn(3, 2, 8).transpose(0, 1), "w": randn(5, 8), "v": randn(4, 8), "b": randn(4)}
    leaves = [tensors[name].requires_grad_() for name in trained.split()]
    x, layers = tensors["x"], [(tensors["w"], None), (tensors["v"], tensors["b"])]
    with torch.autocast(DEVICE, torch.bfloat16) if autocast else nullcontext():
        both = list(joint_linears(x, layers)), [F.linear(x, *layer) for layer in layers]
    ours, stock = ([ys, torch.autograd.grad(ys[0].sum() + ys[1].square().sum(), leaves)] for ys in both)
    torch.testing.assert_close(ours, stock, **{"atol": 0.3, "rtol": 0.02} if autocast else {})


def test_a_second_derivative():
    x, w, v = (randn(2, 3, dtype=torch.float64).requires_grad_() for _ in range(3))
    assert torch.autograd.gradgradcheck(lambda x, w, v: joint_linears(x, [(w, None), (v, None)]), (x, w, v))


def test_an_unused_result_gives_its_layer_no_gradient():
    x, used, unused = [torch.ones(2, 2, requires_grad=True) for _ in range(3)]
    joint_linears(x, [(unused, None), (used, None)])[1].sum().backward()
    assert unused.grad is None and x.grad.tolist() == used.grad.tolist() == [[2, 2], [2, 2]]
