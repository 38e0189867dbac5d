"""Every public function of tensors, and every operator behind one, under opcheck, torch.compile and torch.export."""

import inspect
import io
import pickle
from functools import cache, partial
from typing import NamedTuple

import declared_cases
import pytest
import torch
from support import DEVICE, Calling, ours, randn
from support.experts import random_ids
from support.fp8 import fp8_step
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

import tilewright as tw
from tilewright import operators
from tilewright.core.dtypes import FP8
from tilewright.core.op import OWN_OPS
from tilewright.operators.causal_conv import causal_conv1d_update
from tilewright.operators.gated_norm import gated_rms_norm
from tilewright.operators.glu import activate, merged_glu
from tilewright.operators.layer_norm import add_layer_norm
from tilewright.operators.projections import project

H, E = 16, 4
BACKENDS = ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)]


@tw.pointwise
def scaled_product(x, y, scale):
    return x * y * scale


@scaled_product.backward
def scaled_product_backward(grad, x, y, scale):
    return grad * y * scale, grad * x * scale


class Sample(NamedTuple):
    function: object  # of the tensors below, in order
    by_token: object  # from a number of tokens to the tensors whose first size it is
    weights: object = tuple


def rows(*widths):
    return lambda tokens: [randn(tokens, width) for width in widths]


def routed(tokens):
    return [randn(tokens, H), random_ids(tokens, 2, E), randn(tokens, 2)]


def grouped(x, ids, scale, w, bias):
    groups = tw.moe.sort(ids, E)
    return tw.matmul(x, w, bias, groups=groups, gather=True, scatter=True, row_scale=scale, activation="swiglu")


def as_heads(x):
    return x.view(1, x.shape[0], -1, H).transpose(1, 2)


def rotated(q, k, angles, **options):
    return tw.nn.rope(as_heads(q), as_heads(k), angles.detach().cos()[None], angles.detach().sin()[None], **options)


def delta_rule(q, k, v, gates, state):
    q, k, v = [x.view(1, x.shape[0], -1, H) for x in (q, k, v)]
    options = {"initial_state": state, "output_final_state": True, "normalize_qk": True}
    return tw.nn.gated_delta_rule(q, k, v, -gates[None].exp(), gates[None].sigmoid(), **options)


def into(function, x, *others):
    return function(x.detach(), *tree_map_only(torch.Tensor, torch.detach, others), out=torch.empty_like(x)) * x


# A name starts with the public function's.
SAMPLES = {
    "pointwise": Sample(lambda x, y: scaled_product(x, y, 0.5), rows(H), lambda: [randn(H)]),
    "pointwise, out": Sample(lambda x: into(scaled_product, x, x, 2), rows(H)),
    "matmul": Sample(partial(tw.matmul, activation="swiglu"), rows(H), lambda: [randn(H, 24), randn(24)]),
    "matmul, out": Sample(lambda x, w: into(tw.matmul, x, w) + w[0], rows(H), lambda: [randn(H, H)]),
    "moe.route": Sample(lambda logits: tw.moe.route(logits, 2, renormalize=False), rows(E)),
    "moe.route, in groups": Sample(
        lambda x: tw.moe.route(x, 2, selection_bias=x[0].detach(), groups=4, top_groups=2, scale=2.5), rows(H)
    ),
    "moe.sort, and a grouped matmul": Sample(grouped, routed, lambda: [randn(E, H, 24), randn(E, 24)]),
    "moe.experts": Sample(
        lambda x, ids, weights, gate_up, down: tw.moe.experts(x, gate_up, down, ids, weights),
        routed,
        lambda: [randn(E, 24, H), randn(E, H, 12)],
    ),
    "nn.attention": Sample(
        lambda q, k, v, sinks: tw.nn.attention(*map(as_heads, (q, k, v)), causal=True, sinks=sinks),
        rows(2 * H, H, H),
        lambda: [randn(2)],
    ),
    "nn.attention, packed": Sample(
        lambda q, k, v, ids: tw.nn.attention(*map(as_heads, (q, k, v)), softcap=2.0, cu_seqlens_q=ids.cumsum(0)),
        lambda tokens: [*rows(2 * H, H, H)(tokens), torch.tensor([0, 1, 2], device=DEVICE)],
    ),
    "nn.causal_conv1d": Sample(
        lambda x, weight, bias: tw.nn.causal_conv1d(x.T[None], weight, bias, activation="silu"),
        rows(H),
        lambda: [randn(H, 2), randn(H)],
    ),
    "nn.gated_delta_rule": Sample(delta_rule, rows(H, H, H, 1), lambda: [randn(1, 1, H, H)]),
    "nn.geglu": Sample(partial(tw.nn.geglu, approximate="tanh"), rows(H, H)),
    "nn.layer_norm": Sample(
        lambda x, y, w, b: (*tw.nn.layer_norm(x, w, b, residual=y), add_layer_norm(x, y, w, None, 1e-5)),
        rows(H, H),
        lambda: [randn(H), randn(H)],
    ),
    "nn.linear_cross_entropy": Sample(
        lambda x, target, weight: tw.nn.linear_cross_entropy(
            x, weight, target, num_items=(target > 0).sum() + 1, logit_scale=0.5
        ),
        lambda tokens: [randn(tokens, H), torch.randint(24, (tokens,), device=DEVICE)],
        lambda: [randn(24, H)],
    ),
    "nn.lora_linear": Sample(
        partial(tw.nn.lora_linear, scale=0.5), rows(H), lambda: [randn(8, H), randn(2, H), randn(8, 2)]
    ),
    "nn.rms_norm": Sample(lambda x, y, w: tw.nn.rms_norm(x, w, residual=y), rows(H, H), lambda: [randn(H)]),
    "nn.rms_norm, no weight": Sample(lambda x: tw.nn.rms_norm(x, None), rows(H)),
    "nn.rope": Sample(rotated, rows(2 * H, H, H)),
    "nn.rope, partial": Sample(partial(rotated, interleaved=True, rotary_dim=8), rows(2 * H, H, 4)),
    "nn.sample": Sample(lambda x: x.gather(1, tw.nn.sample(x, temperature=0.7, top_k=1)[:, None]), rows(H)),
    "nn.swiglu": Sample(tw.nn.swiglu, rows(H, H)),
    "nn.swiglu, merged": Sample(lambda x: activate(merged_glu(x, "swiglu"), "relu2"), rows(2 * H)),
    "nn.token_log_probs": Sample(
        lambda x, target, weight: tw.nn.token_log_probs(x, weight, target, temperature=2.0, entropy=True),
        lambda tokens: [randn(tokens, H), torch.randint(24, (tokens,), device=DEVICE)],
        lambda: [randn(24, H)],
    ),
}
# Calls of the operators that no public function reaches, and that no graph holds.
PRIVATE = {
    "project": lambda: project(randn(2, H), [randn(24, H), randn(8, H)], [randn(24), None], None, 8),
    "row_product": lambda: declared_cases.prepared("row product, gated", DEVICE)(),
    "packed_row_product": lambda: declared_cases.prepared("packed row product", DEVICE)(),
    "packed_few_rows_product": lambda: declared_cases.prepared("packed few rows", DEVICE)(),
    "packed_product": lambda: declared_cases.prepared("packed linear, NF4", DEVICE)(),
    "packed_project": lambda: declared_cases.prepared("packed gate", DEVICE)(),
    "unpack": lambda: declared_cases.prepared("unpack, INT4", DEVICE)(),
    "few_rows_product": lambda: declared_cases.prepared("few rows product", DEVICE)(),
    "early_rms_norm": lambda: declared_cases.prepared("rms_norm, early", DEVICE)(),
    "early_route": lambda: declared_cases.prepared("route, early", DEVICE)(),
    "early_experts": lambda: declared_cases.prepared("experts, early", DEVICE)(),
    "cached_attention": lambda: declared_cases.prepared("cached attention", DEVICE)(),
    "causal_conv1d_update": lambda: causal_conv1d_update(randn(2, H, 1), randn(2, H, 4), randn(H, 4)),
    "fp8": fp8_step,
    "gated_rms_norm": lambda: both_ways(partial(gated_rms_norm, eps=1e-6), [randn(2, H), randn(2, H), randn(H)]),
}
UNSAMPLED = {
    # These are not functions of tensors.
    *("compile", "disable", "enable", "enabled", "moe.load_gpt_oss", "ops", "patch", "report", "target", "verify"),
    *("load", "warm"),
    "kernel_op",  # the gallery is its table
    "moe.parallel_experts",  # its exchanges depend on the data, and stay outside any graph
}
every_sample = pytest.mark.parametrize("name", SAMPLES)


def tensors_of(name, tokens):
    return [*SAMPLES[name].by_token(tokens), *SAMPLES[name].weights()]


def both_ways(function, tensors):
    """The results, and the gradient of each float tensor."""
    tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
    results = tree_leaves(function(*tensors))
    loss = sum(y.sin().sum() for y in results if y.is_floating_point())
    return [*results, *torch.autograd.grad(loss, [x for x in tensors if x.requires_grad], allow_unused=True)]


class OwnCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        if overload.name() in OWN_OPS:
            self.arguments[overload] = tree_map_only(torch.Tensor, lambda x: x.detach().clone(), args)
        return overload(*args, **kwargs or {})


@cache
def own_calls(name):
    with OwnCalls() as calls:
        PRIVATE[name]() if name in PRIVATE else both_ways(SAMPLES[name].function, tensors_of(name, 5))
    return calls.arguments


def is_built_in(name):
    """Other tests, and a benchmark, define operators too. The planner of a user's formula is a method."""
    op = OWN_OPS[name]
    return not op.launch_code and inspect.isfunction(op.planner) and ".operators." in op.planner.__module__


def test_nothing_lacks_a_sample():
    public = {
        prefix + name
        for prefix, module in {"": tw, "moe.": tw.moe, "nn.": tw.nn}.items()
        for name in module.__all__
        if inspect.isfunction(getattr(module, name))
    }
    assert public - UNSAMPLED == {name.partition(",")[0] for name in SAMPLES}
    operators.define_operators()
    built_in = set(filter(is_built_in, OWN_OPS))
    assert built_in <= {overload.name() for name in SAMPLES | PRIVATE for overload in own_calls(name)}


@pytest.mark.parametrize("name", SAMPLES | PRIVATE)
@pytest.mark.share(12)
def test_opcheck(name):
    assert own_calls(name)
    for overload, args in own_calls(name).items():
        checks = ["test_autograd_registration", "test_faketensor"]
        if not any(getattr(x, "dtype", None) in FP8 for x in tree_leaves(args)):  # these compare by `allclose`
            checks += ["test_schema", "test_aot_dispatch_dynamic"]
        assert set(torch.library.opcheck(overload, args, test_utils=checks).values()) == {"SUCCESS"}


@every_sample
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.share(12)
def test_one_graph_serves_every_token_count(name, backend):
    torch.compiler.reset()
    function = SAMPLES[name].function
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend=backend)
    for tokens, stance in ((5, "default"), (9, "fail_on_recompile")):
        tensors = tensors_of(name, tokens)
        with torch.compiler.set_stance(stance):
            found = both_ways(compiled, tensors)
        torch.testing.assert_close(found, both_ways(function, tensors), atol=1e-4, rtol=1e-4)


def test_one_tensor_may_fill_several_arguments():
    def function(x):
        normed, _ = tw.nn.rms_norm(x, x[0], residual=x)
        return tw.nn.swiglu(x, x), tw.matmul(x, x), scaled_product(x, x, 0.5), normed

    x = randn(H, H)
    compiled = torch.compile(function, fullgraph=True, backend="eager")
    torch.testing.assert_close(both_ways(compiled, [x]), both_ways(function, [x]))


def test_vmap_raises_where_it_would_lose_the_gradient():
    x = randn(2, 3, H).requires_grad_()
    with pytest.raises(RuntimeError, match="does not work under torch"):
        torch.vmap(tw.nn.swiglu)(x, x)


def test_functions_are_pickled_by_name():
    functions = [scaled_product, tw.moe.route, *[getattr(tw.nn, name) for name in tw.nn.__all__]]
    assert pickle.loads(pickle.dumps(functions)) == functions


def export(name, *, strict=False, training=False):
    sample, tokens = SAMPLES[name], torch.export.Dim.DYNAMIC
    shapes = [{0: tokens} for _ in sample.by_token(5)] + [None for _ in sample.weights()]
    examples = tuple(x.requires_grad_(training and x.is_floating_point()) for x in tensors_of(name, 5))
    return torch.export.export(Calling(sample.function), examples, dynamic_shapes=(tuple(shapes),), strict=strict)


def assert_as_eager(program, name):
    tensors = tensors_of(name, 7)
    torch.testing.assert_close(both_ways(program.module(), tensors), both_ways(SAMPLES[name].function, tensors))


@every_sample
def test_a_saved_program_keeps_its_results_and_gradients(name):
    file = io.BytesIO()
    torch.export.save(export(name), file)
    file.seek(0)
    assert_as_eager(torch.export.load(file), name)


@pytest.mark.parametrize("name", ["pointwise", "matmul", "moe.route"])
def test_so_does_a_strict_one_that_is_decomposed(name):
    assert_as_eager(export(name, strict=True, training=True).run_decompositions(), name)


@pytest.mark.parametrize("how", [*BACKENDS, "export"])
def test_a_model_with_the_switch_on(how):
    layers = torch.nn.Linear(H, 24), torch.nn.LayerNorm(24), torch.nn.GELU(), torch.nn.Linear(24, 8)
    model, x = torch.nn.Sequential(*layers).to(DEVICE), randn(9, H)
    expected = both_ways(model, [x])
    torch.compiler.reset()
    with ours():
        if how == "export":
            traced = torch.export.export(model, (randn(5, H),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]).module()
        else:
            traced = torch.compile(model, fullgraph=True, dynamic=True, backend=how)
        tw.report(reset=True)
        found = both_ways(traced, [x])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert {"mm", "mm.out"} & set(tw.report().ran)
