"""What every fused layer must work with."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from support import DEVICE, DryDevice, current_device, ours, randn, standing_in, with_target
from support.layers import assert_as_eager, both_ways, layer
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from tilewright.compiler.variant import Variant
from tilewright.targets import SM90


def arguments(name, tokens, dtype=torch.float32, width=32):
    """The first dimension of a tensor with more than one, weights apart, is the batch."""
    new = partial(randn, dtype=dtype)
    match name:
        case "rms_norm":
            return {"x": new(tokens, width), "weight": new(width), "residual": new(tokens, width), "eps": 1e-5}
        case "layer_norm":
            return arguments("rms_norm", tokens, dtype, width) | {"bias": new(width)}
        case "rope":
            q, k = (new(tokens, 3, heads, width).transpose(1, 2) for heads in (4, 2))
            return {"q": q, "k": k, "cos": new(tokens, 3, width), "sin": new(tokens, 3, width)}
        case "rotate":
            return arguments("rope", tokens, dtype, width) | {"layout": "interleaved_to_halves"}
        case "swiglu":
            return {"gate": new(tokens, width), "up": new(tokens, width)}
        case "linear_cross_entropy":
            target = torch.randint(40, (tokens,), device=DEVICE)
            return {"x": new(tokens, width), "weight": new(40, width), "target": target, "softcap": 20.0}
        case "merged_glu_linear":
            return {
                "gate_up": new(tokens, 2 * width),
                "weight": new(16, width),
                "bias": new(16),
                "activation": "swiglu",
            }
        case "glu_linear":
            return arguments("swiglu", tokens, dtype, width) | {
                "weight": new(16, width),
                "bias": None,
                "activation": "geglu",
            }


every_layer = pytest.mark.parametrize(
    "name",
    ["rms_norm", "layer_norm", "rope", "rotate", "swiglu", "glu_linear", "merged_glu_linear", "linear_cross_entropy"],
)


@every_layer
def test_one_graph_serves_every_token_count(name):
    torch.compiler.reset()
    compiled = torch.compile(layer(name), fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in ((5, "default"), (9, "fail_on_recompile")):
        given = arguments(name, tokens)
        with torch.compiler.set_stance(stance):
            torch.testing.assert_close(both_ways(compiled, given), both_ways(layer(name), given), check_stride=True)


@every_layer
def test_autocast(name):
    assert_as_eager(name, arguments(name, 5), around=torch.autocast(DEVICE, torch.bfloat16))


@every_layer
def test_checkpointing_and_a_second_backward(name):
    given = arguments(name, 3)
    first = next(iter(given.values())).requires_grad_()
    loss = 3 * tree_leaves(checkpoint(layer(name), use_reentrant=False, **given))[0].sum()
    once, twice = (torch.autograd.grad(loss, first, retain_graph=True) for _ in range(2))
    loss = 3 * tree_leaves(layer(name)(**given))[0].sum()
    for _ in range(2):
        torch.testing.assert_close([once, twice], [torch.autograd.grad(loss, first, retain_graph=True)] * 2)


@every_layer
def test_a_small_grid_loops(name):
    with with_target(replace(current_device().target, max_grid=(2, 1, 1))):
        assert_as_eager(name, arguments(name, 9 if name in ("rope", "rotate") else 300))


@every_layer
def test_a_row_gets_the_same_bits_alone(name):
    given = arguments(name, 7, torch.bfloat16, 200)
    given |= {"reduction": "none"} if "target" in given else {}
    alone = {key: x[5:6] if torch.is_tensor(x) and key not in ("weight", "bias") else x for key, x in given.items()}
    with ours(batch_invariant=True):
        whole, part = (tree_leaves(layer(name)(**x)) for x in (given, alone))
    assert all(torch.equal(a[5:6], b) for a, b in zip(whole, part, strict=True))


@every_layer
def test_many_token_counts_share_a_few_binaries(name):
    with standing_in(DryDevice(SM90)) as device, torch.no_grad():
        # The halves of a single row are contiguous, and take swiglu's binary.
        for tokens in [*range(2 if name == "merged_glu_linear" else 1, 20), *range(20, 600, 61)]:
            layer(name)(**arguments(name, tokens, width=128))
    variants = {(v.kernel, v.num_warps, repr(v.parameters)) for v in map(Variant, device.launches)}
    assert len(variants) == len({launch.kernel for launch in device.launches}) > 0


@every_layer
def test_derivatives_that_it_lacks_are_refused(name):
    given = arguments(name, 2)
    key, first = next(iter(given.items()))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode"):
        layer(name)(**given | {key: torch.autograd.forward_ad.make_dual(first, first)})
    first.requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(tree_leaves(layer(name)(**given))[0].sum(), first, create_graph=True)


@pytest.mark.parametrize(("name", "number"), [("rms_norm", "eps"), ("linear_cross_entropy", "softcap")])
def test_a_number_that_is_being_learnt_is_refused(name, number):
    with pytest.raises(RuntimeError, match=f"{number} gets no gradient"):
        layer(name)(**arguments(name, 2) | {number: torch.ones((), requires_grad=True)})


def test_a_weight_that_was_never_loaded_is_refused():
    x, weight = randn(2, 32), torch.empty(32, device="meta")
    with pytest.raises(RuntimeError, match=f"on meta and {DEVICE}"):
        layer("rms_norm")(x, weight)
    assert layer("rms_norm")(x.to("meta"), weight).is_meta


@pytest.mark.gpu
@every_layer
def test_a_cuda_graph_replays_it(name):
    given, graph = arguments(name, 33), torch.cuda.CUDAGraph()
    layer(name)(**given)
    with torch.cuda.graph(graph):
        result = layer(name)(**given)
    next(iter(given.values())).normal_()
    graph.replay()
    torch.testing.assert_close(result, layer(name)(**given))
