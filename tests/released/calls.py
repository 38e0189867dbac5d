"""A small call of each public function of tensors. `freeze.py` ran these on release 0.1.0, so do not edit them."""

from functools import partial

import torch
import triton
import triton.language as tl
from torch.utils._pytree import tree_leaves

import tilewright as tw


@tw.pointwise
def released_product(x, y, scale):
    return x * y * scale


@released_product.backward
def released_product_backward(grad, x, y, scale):
    return grad * y * scale, grad * x * scale


@triton.jit
def released_scale_kernel(x, out, n, factor, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n) * factor, i < n)


@tw.kernel_op
def released_scale(x: torch.Tensor, factor: float) -> torch.Tensor:
    out = torch.empty_like(x)
    released_scale_kernel[(triton.cdiv(x.numel(), 128),)](x, out, x.numel(), factor, BLOCK=128)
    return out


@released_scale.backward
def released_scale_backward(grad, x, factor):
    return released_scale(grad.contiguous(), factor)


def gathered(x, w, bias, ids, scale):
    routing = tw.moe.sort(ids, 3)
    return tw.matmul(x, w, bias, groups=routing, gather=True, scatter=True, row_scale=scale, activation="swiglu")


def packed_experts(packing, x, ids, weights, *parts):
    return tw.moe.experts(x, packing(*parts[:2]), packing(*parts[2:]), ids, weights)


def calls():
    """Each function with its tensors, by name."""

    def randn(*shapes):
        return [torch.randn(shape) / 2 for shape in shapes]

    def packed(packing):
        parts = [part for w in randn((3, 64, 32), (3, 32, 32)) for part in packing.quantize(w / 4)]
        return partial(packed_experts, packing), [*randn((3, 32)), ids, *randn((3, 2)), *parts]

    ids, target = torch.tensor([[0, 2], [1, 0], [2, 1]]), torch.tensor([1, -100, 7])
    x, y = randn((3, 16), (3, 16))
    qkv = randn((1, 2, 3, 16), (1, 1, 3, 16), (1, 1, 3, 16))
    return {
        "pointwise": (lambda x, y: released_product(x, y, 0.5), [x, y]),
        "kernel_op": (lambda x: released_scale(x, 3.0), [x]),
        "matmul": (partial(tw.matmul, activation="swiglu", scale=0.5), [x, *randn((16, 8), (8,))]),
        "matmul-pinned": (partial(tw.matmul, block_m=16, split_k=1), [x, *randn((16, 8))]),
        "matmul-out": (lambda x, y: tw.matmul(x.detach(), y.detach().t(), out=x.new_empty(3, 3)) @ x, [x, y]),
        "matmul-grouped": (lambda x, w, e: tw.matmul(x, w, groups=e), [x, *randn((2, 16, 8)), torch.tensor([1, 3])]),
        "matmul-gathered": (gathered, [x, *randn((3, 16, 8), (3, 8)), ids, *randn((3, 2))]),
        "route": (lambda logits: tw.moe.route(logits, 2, scores="sigmoid"), randn((3, 4))),
        "experts": (tw.moe.experts, [x, *randn((3, 16, 16), (3, 16, 8)), ids, *randn((3, 2))]),
        "experts-mxfp4": packed(tw.moe.MXFP4),
        "experts-fp8": packed(tw.moe.BlockFP8),
        "attention": (lambda *t: tw.nn.attention(*t[:3], causal=True, window=2, sinks=t[3]), [*qkv, *randn((2,))]),
        "attention-masked": (partial(tw.nn.attention, scale=0.5), [*qkv, ~torch.eye(3, dtype=torch.bool)]),
        "geglu": (partial(tw.nn.geglu, approximate="tanh"), [x, y]),
        "swiglu": (tw.nn.swiglu, [x, y]),
        "linear_cross_entropy": (
            lambda x, w, target, n: tw.nn.linear_cross_entropy(x, w, target, softcap=5.0, num_items=n),
            [x, *randn((8, 16)), target, torch.tensor(4)],
        ),
        "rms_norm": (lambda x, y, w: tw.nn.rms_norm(x, w, residual=y, offset=1.0), [x, y, *randn((16,))]),
        "rope": (lambda q, k, t: tw.nn.rope(q, k, t.cos(), t.sin()), [*qkv[:2], torch.arange(48).view(1, 3, 16)]),
    }


def results_and_gradients(function, tensors):
    """The arguments from the first fp8 tensor on are packed weights, which have no gradient."""
    trained = next((i for i, x in enumerate(tensors) if x.dtype is torch.float8_e4m3fn), len(tensors))
    tensors = [x.detach().requires_grad_(i < trained and x.is_floating_point()) for i, x in enumerate(tensors)]
    results = tree_leaves(function(*tensors))
    loss = sum(y.sin().sum() for y in results if y.is_floating_point())
    gradients = torch.autograd.grad(loss, [x for x in tensors if x.requires_grad], allow_unused=True)
    return [*(y.detach() for y in results), *gradients]


def bundled():
    """A user's kernel, and one of ours."""
    return released_scale(torch.empty(256), 2.0).neg()
