"""Runs a fused layer both ways, and holds it to its eager formula."""

import torch
from torch.utils._pytree import tree_leaves

import tilewright as tw
from support import DryDevice, eager_layers, standing_in
from support.compare import assert_agrees, in_float64
from tilewright.operators import glu, layer_norm, rope
from tilewright.runtime.override import OVERRIDES
from tilewright.targets import SM90


def layer(name):
    return next(getattr(module, name) for module in (tw.nn, glu, layer_norm, rope) if hasattr(module, name))


def own_calls():
    return sum(override.counts(False)[0] for (name, _), override in OVERRIDES.items() if name.startswith("tilewright"))


def launches(name, given):
    """Those of a call without gradients, on an H100."""
    with standing_in(DryDevice(SM90)) as device, torch.no_grad():
        layer(name)(**given)
    return device.launches


def both_ways(function, given, frozen=()):
    """The results, then the gradient of each float in `given` but the `frozen`, cos and sin. Nothing is overwritten."""
    floats = [name for name, x in given.items() if isinstance(x, torch.Tensor) and x.is_floating_point()]
    leaves = {name: given[name].detach().requires_grad_() for name in floats if name not in (*frozen, "cos", "sin")}
    before = [given[name].clone() for name in floats]
    results = [x for x in tree_leaves(function(**given | leaves)) if x is not None]
    roots = [x for x in results if x.requires_grad]
    grads = [_incoming(root, seed) for seed, root in enumerate(roots)]
    gradients = torch.autograd.grad(roots, list(leaves.values()), grads)
    assert all(given[name].allclose(old, 0, 0, equal_nan=True) for name, old in zip(floats, before))
    assert all(torch.equal(grad, _incoming(grad, seed)) for seed, grad in enumerate(grads))
    return [x.detach() for x in (*results, *gradients)]


def _incoming(result, seed):
    """The same values in every dtype."""
    return torch.randn(result.shape, generator=torch.Generator().manual_seed(seed)).bfloat16().to(result)


def assert_as_eager(name, given, frozen=(), around=lambda function: function):
    calls, eager = own_calls(), getattr(eager_layers, name)
    ours = both_ways(around(layer(name)), given, frozen)
    assert own_calls() > calls
    stock, exact = (both_ways(around(eager), x, frozen) for x in (given, in_float64(given)))
    for actual, expected, reference in zip(ours, stock, exact, strict=True):
        size = reference.abs().nan_to_num().max().item() if reference.numel() else 0
        assert_agrees(actual.contiguous(), expected.contiguous(), reference, scale=4 * size, overall=True)
    return ours
