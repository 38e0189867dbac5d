"""tw.moe.experts against a loop over the experts."""

import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
import triton.language as tl
from support import DEVICE, ON_GPU, current_device, ours, randn, tensor, with_target
from support.compare import in_float64
from support.experts import (
    PATHS,
    assert_matches,
    both_ways,
    matrices,
    on_path,
    plain_experts,
    random_ids,
)
from support.products import LAYOUTS, assert_product, watching

import tilewright as tw
from tilewright.moe import MXFP4, BlockFP8, experts
from tilewright.operators.activations import GATED, UNGATED
from tilewright.operators.moe.experts_operators import ExpertsGateUpGradient

T, H, INNER, E = (333, 320, 192, 8) if ON_GPU else (9, 32, 32, 3)
BY_TOKEN = ("x", "ids", "weights")
check = partial(assert_matches, experts, plain_experts)


def layer(tokens=T, per_token=2, dtype=torch.bfloat16, hidden=H, inner=INNER, count=E, **options):
    width = inner if options.get("activation") in UNGATED else 2 * inner
    gate_up, down = matrices(count, width, hidden, dtype), matrices(count, hidden, inner, dtype)
    if options.get("transposed"):
        gate_up, down = gate_up.mT.contiguous(), down.mT.contiguous()
    return {
        "x": randn(tokens, hidden, dtype=dtype),
        "gate_up": gate_up,
        "down": down,
        "gate_up_bias": randn(count, width, dtype=dtype),
        "down_bias": randn(count, hidden, dtype=dtype),
        "weights": torch.rand(tokens, per_token, device=DEVICE).to(dtype),
        "ids": random_ids(tokens, per_token, count),
        **options,
    }


def packed(arguments, packing):
    return arguments | {name: packing.quantize(arguments[name]) for name in ("gate_up", "down")}


def some_tokens(arguments, rows):
    return arguments | {name: arguments[name][rows].clone() for name in BY_TOKEN}


def halves_multiplied(before):
    gate, up = before.chunk(2, -1)
    return gate.tanh() * up


@pytest.mark.parametrize(
    ("dtype", "transposed", "interleaved"),
    [
        pytest.param(torch.bfloat16, False, False, marks=pytest.mark.quick),
        (torch.bfloat16, True, True),
        (torch.float16, True, False),
        (torch.float32, False, True),
    ],
)
def test_layouts_and_dtypes(dtype, transposed, interleaved):
    assert len(check(layer(dtype=dtype, transposed=transposed, interleaved=interleaved))) == 7


@pytest.mark.parametrize("activation", [*GATED, *UNGATED])
def test_named_activations(activation):
    arguments = layer(dtype=torch.float32, count=2, activation=activation)
    check(arguments | {"x": 4 * arguments["x"]})


def test_a_pointwise_function_is_fused():
    @tw.pointwise
    def bilinear(gate, up):
        return gate * tl.abs(up)

    @bilinear.backward
    def bilinear_backward(grad, gate, up):
        return grad * tl.abs(up), tl.where(up < 0, -grad, grad) * gate

    twin = partial(plain_experts, activation=lambda before: before[:, :INNER] * before[:, INNER:].abs())
    assert_matches(partial(experts, activation=bilinear), twin, layer(dtype=torch.float32))


@pytest.mark.parametrize("transposed", [pytest.param(False, marks=pytest.mark.quick), True])
def test_a_python_callable(transposed):
    check(layer(activation=halves_multiplied, transposed=transposed), operator="grouped_matmul")


class Normalised(torch.nn.Module):
    """NaN for a row of zeros."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(randn(INNER))

    def forward(self, before):
        return self.gain.to(before.dtype) * halves_multiplied(before / before.norm(dim=1, keepdim=True))


@pytest.mark.parametrize("empty", [slice(2, 5), slice(None)], ids=["some", "all"])
def test_empty_slots_reach_neither_the_result_nor_a_modules_parameters(empty):
    module, arguments = Normalised(), layer(dtype=torch.float32)
    arguments["ids"][empty] = E
    for_gain = partial(torch.autograd.grad, inputs=module.gain)
    expected = for_gain(plain_experts(**arguments, activation=module).sum())
    torch.testing.assert_close(for_gain(experts(**arguments, activation=module).sum()), expected, atol=1e-4, rtol=1e-4)
    check(arguments | {"activation": module.forward}, operator="grouped_matmul")


@pytest.mark.parametrize("options", [{}, {"interleaved": True, "transposed": True}])
def test_odd_widths(options):
    check(layer(hidden=H + 3, inner=INNER - 5, **options))


def test_one_token_needs_no_sort():
    arguments = layer(1, 3)
    arguments["ids"][0, 1] = -1
    with watching() as device:
        experts(**arguments)
    assert device.products and not any("sort" in launch.kernel.__name__ for launch in device.launches)
    check(arguments)


@pytest.mark.parametrize(("path", "per_token"), [*[(path, 2) for path in PATHS], ("fused scatter", 1)])
def test_pinned_paths(path, per_token):
    arguments = layer(per_token=per_token, hidden=2 * H)
    arguments["ids"][3, 0] = -1
    with on_path(path):
        check(arguments)


ROUTINGS = {
    "outside": lambda ids: ids.where(ids != 0, E).where(ids != 1, -1).int(),
    "all empty": lambda ids: ids * 0 - 1,
    "one expert, repeated": lambda ids: ids * 0 + E - 1,
}


@pytest.mark.parametrize("routing", ROUTINGS)
def test_an_expert_with_no_tokens_has_zero_gradients(routing):
    arguments = layer()
    _, _, *by_expert, _ = check(arguments | {"ids": ROUTINGS[routing](arguments["ids"])})
    assert not any(gradient[:2].any() for gradient in by_expert)


@pytest.mark.parametrize("activation", ["swiglu", halves_multiplied])
@pytest.mark.parametrize(("tokens", "per_token"), [(0, 2), (4, 0)])
def test_no_slots(tokens, per_token, activation):
    operator = "experts" if activation == "swiglu" else "grouped_matmul"
    assert not any(x.any() for x in check(layer(tokens, per_token, activation=activation), operator=operator))


def test_a_nan_row_leaves_the_others_alone():
    arguments, grad = layer(), randn(T, H)
    clean = both_ways(experts, arguments, grad)
    arguments["x"][0] = torch.nan
    found = both_ways(experts, arguments, grad)
    assert found[0][0].isnan().all()
    assert all(torch.equal(found[i][1:], clean[i][1:]) for i in (0, 1, -1))


@pytest.mark.parametrize("layout", ["columns", "offset", "one value"])
def test_strided_inputs_and_gradients_are_read_and_never_written(layout):
    arguments, strided = layer(), partial(LAYOUTS[layout], dtype=torch.bfloat16)
    arguments |= {name: strided(*x.shape) for name, x in arguments.items() if name != "ids"}
    arguments["ids"] = arguments["ids"].t().contiguous().t()
    inputs = [grad := strided(T, H), *arguments.values()]
    copies = [x.clone() for x in inputs]
    check(arguments, grad)
    assert all(map(torch.equal, inputs, copies))


@pytest.mark.parametrize("trained", [{"x", "down_bias"}, {"gate_up", "weights"}, {"down", "gate_up_bias"}])
def test_frozen_inputs(trained):
    arguments = layer()
    assert len(check(arguments, frozen=set(arguments) - trained)) == 3


ERRORS = {
    rf"ids \[{T}, 2\] and weights \[{T}, 3\]": lambda: {"weights": randn(T, 3)},
    rf"down \[{E}, {H}, 8\] must be": lambda: {"down": randn(E, H, 8, dtype=torch.bfloat16)},
    rf"down_bias is \w+ \[{H}\]": lambda: {"down_bias": randn(H)},
    rf"made \[{2 * T}, {2 * INNER}\] of .* down takes \[{2 * T}, {INNER}\]": lambda: {"activation": torch.relu},
    rf"for x \[{T}, 8\]": lambda: {"x": randn(T, 8, dtype=torch.bfloat16), "activation": halves_multiplied},
    "ids int32 or int64": lambda: {"ids": randn(T, 2)},
    "no activation 'swish'": lambda: {"activation": "swish"},
    "must not be negative": lambda: {"expected_tokens": -1},
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors_name_the_shapes(message):
    with pytest.raises(ValueError, match=message):
        experts(**layer() | ERRORS[message]())


@pytest.mark.parametrize("activation", ["swiglu", halves_multiplied])
@pytest.mark.parametrize("name", ["x", "gate_up", "down", "ids", "weights", "down_bias"])
@pytest.mark.parametrize("value", ["text", MXFP4(None, None)], ids=["str", "empty MXFP4"])
def test_an_argument_that_is_no_tensor_is_named(name, value, activation):
    with pytest.raises(TypeError, match=f"^{name} must be a tensor"):
        experts(**layer(activation=activation) | {name: value})


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: experts(**layer() | {"weights": None}), "weights must be a tensor, not NoneType"),
        (lambda: experts(**layer(activation=None)), "activation must be a name or a callable"),
        (lambda: experts(**layer(activation=torch.nn.functional.relu)), "a callable gets both halves of a gate"),
        (lambda: experts(**layer(expected_tokens=torch.inf)), "expected"),
        (lambda: tw.moe.route(None, 2), "logits must be a tensor"),
        (lambda: tw.moe.route(randn(2, 4), 2, out_dtype="bf16"), "out_dtype"),
        (lambda: tw.moe.sort(None, 2), "ids must be a tensor"),
        (lambda: tw.matmul(randn(2, 4), None, groups=tensor([2])), "w must be a tensor"),
    ],
)
def test_a_wrong_type_is_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call()


def test_packed_weights_have_no_gradient():
    arguments = packed(layer(), BlockFP8)
    arguments["down"].scales.requires_grad_()
    with pytest.raises(RuntimeError, match=r"no gradient for .*down_scales; detach"):
        experts(**arguments)


@pytest.mark.parametrize(
    ("packing", "options"),
    [
        pytest.param(MXFP4, {}, marks=pytest.mark.quick),
        (
            MXFP4,
            {
                "hidden": 2880,
                "count": E if ON_GPU else 1,
                "per_token": 1,
                "activation": "clamped_swiglu",
                "interleaved": True,
            },
        ),
        (MXFP4, {"activation": halves_multiplied}),
        (BlockFP8, {"hidden": 144, "inner": 80}),
        (BlockFP8, {"hidden": 131, "inner": 21, "interleaved": True}),
    ],
)
def test_packed_weights_match_the_dequantised_ones(packing, options):
    arguments = layer(**options)
    weights = {name: packing.quantize(arguments[name]) for name in ("gate_up", "down")}
    arguments |= {name: w.dequantize() for name, w in weights.items()}
    operator = "grouped_matmul" if callable(options.get("activation")) else "experts"
    assert_matches(
        lambda **given: experts(**given | weights), plain_experts, arguments, frozen=weights, operator=operator
    )


@pytest.mark.parametrize("packing", [MXFP4, BlockFP8])
@pytest.mark.parametrize(
    ("dtype", "offset", "depth", "in_runs"),
    [
        pytest.param(torch.bfloat16, 0, 1024, True, marks=pytest.mark.quick),
        (torch.float16, 0, 1024, True),
        (torch.bfloat16, 0, 2048, True),
        (torch.bfloat16, 0, 32, False),
        (torch.bfloat16, 1, 256, False),
        (torch.float32, 0, 256, False),
    ],
)
def test_packed_weights_for_one_token(packing, dtype, offset, depth, in_runs):
    arguments = layer(1, dtype=dtype, hidden=160, inner=32)
    arguments["ids"][0, 0] = -1
    weights = {name: packing.quantize(arguments[name]) for name in ("gate_up", "down")}
    arguments |= {name: w.dequantize(dtype) for name, w in weights.items()}
    values, scales = weights["gate_up"]
    moved = values.new_empty(values.numel() + offset)[offset:].view(values.shape).copy_(values)
    weights["gate_up"] = packing(moved, scales)

    with (
        watching() as device,
        tw.gemm.constraints(block_m=1, block_n=4 if ON_GPU and not offset else 32, block_k=depth, split_k=1),
    ):
        actual = experts(**arguments | weights)
    assert_product(actual, plain_experts(**arguments), plain_experts(**in_float64(arguments)))
    assert (device.products[0].constants["TILING"].vector > 1) == in_runs


@pytest.mark.parametrize("pins", [{}, {"block_m": 1, "block_n": 2, "block_k": 256}], ids=str)
def test_mxfp4_bytes(pins):
    blocks, scales = tensor([[[[0xF1] * 16]] * 2], torch.uint8), tensor([[[128], [255]]], torch.uint8)
    x = torch.eye(2, 32, device=DEVICE, dtype=torch.bfloat16)
    y = tw.matmul(x, MXFP4(blocks, scales), groups=tensor([2]), **pins)
    assert y[:, 0].tolist() == [1, -12] and y[:, 1].isnan().all()


@pytest.mark.parametrize("packing", [None, MXFP4, BlockFP8])
def test_repeats_have_the_same_bits(packing):
    tokens = 4096 if ON_GPU else 4
    arguments, grad = packed(layer(tokens), packing) if packing else layer(tokens), randn(tokens, H)
    first = both_ways(experts, arguments, grad)
    for _ in range(100 if ON_GPU else 1):
        assert all(map(torch.equal, both_ways(experts, arguments, grad), first))


@pytest.mark.parametrize("per_token", [1, 2])
def test_batch_invariance_whatever_the_hint(per_token):
    arguments, grad = layer(per_token=per_token), randn(T, H)
    token = some_tokens(arguments, slice(5, 6))
    with ours(batch_invariant=True):
        whole, alone = both_ways(experts, arguments, grad), both_ways(experts, token, grad[5:6])
        assert all(torch.equal(alone[i], whole[i][5:6]) for i in (0, 1, -1))
        assert torch.equal(experts(**token), whole[0][5:6])
        assert torch.equal(experts(**arguments, expected_tokens=1000), whole[0])


def test_a_wrong_hint_is_harmless():
    assert_matches(partial(experts, expected_tokens=10**6), plain_experts, layer())


def test_one_graph_serves_every_token_count_around_a_callable():
    torch.compiler.reset()
    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    whole = layer(activation=halves_multiplied, transposed=True)
    for tokens, stance in ((5, "default"), (7, "fail_on_recompile")):
        arguments, grad = some_tokens(whole, slice(tokens)), randn(tokens, H)
        with torch.compiler.set_stance(stance):
            found = both_ways(compiled, arguments, grad)
        torch.testing.assert_close(found, both_ways(experts, arguments, grad))


def test_the_pre_activations_go_before_the_last_gradient_unless_the_graph_is_retained(monkeypatch):
    given, kept, alive = layer(), [], []
    finish = ExpertsGateUpGradient.call
    monkeypatch.setattr(
        ExpertsGateUpGradient, "call", lambda *args: alive.append(kept[0]() is not None) or finish(*args)
    )
    gate_up = given["gate_up"].requires_grad_()
    y = experts(**given)
    kept.append(weakref.ref(y.grad_fn.saved_tensors[-5].untyped_storage()))
    first, second = (torch.autograd.grad(y.sum(), gate_up, retain_graph=retain)[0] for retain in (True, False))
    assert torch.equal(first, second) and alive == [True, False]


@pytest.mark.parametrize("activation", ["swiglu", halves_multiplied])
def test_a_small_grid_limit(activation):
    arguments = layer(activation=activation)
    arguments["ids"][2:6] = -1
    with with_target(replace(current_device().target, max_grid=(2, 1, 1))):
        check(arguments, operator="experts" if activation == "swiglu" else "grouped_matmul")


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, T])
@pytest.mark.parametrize("activation", ["swiglu", halves_multiplied])
def test_a_cuda_graph_follows_new_routing(tokens, activation):
    arguments, graph = layer(tokens, activation=activation), torch.cuda.CUDAGraph()
    experts(**arguments)
    with torch.cuda.graph(graph):
        result = experts(**arguments)
    for name, x in layer(tokens).items():
        arguments[name].copy_(x)
    graph.replay()
    assert torch.equal(result, experts(**arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 256])
def test_weights_past_32_bit_offsets(tokens):
    w = torch.zeros(513, 2048, 2048, device=DEVICE, dtype=torch.bfloat16)
    w[-1].fill_diagonal_(2)
    x, ids = randn(tokens, 2048, dtype=torch.bfloat16), torch.full((tokens, 1), 512, device=DEVICE)
    assert torch.equal(experts(x, w, w, ids, torch.ones_like(x[:, :1]), activation="relu"), 4 * x.relu())


@pytest.mark.parametrize("activation", ["swiglu", halves_multiplied])
@pytest.mark.parametrize("packing", [MXFP4, BlockFP8])
def test_verify_checks_packed_layers_and_their_gradients(packing, activation):
    operator = "tilewright::experts" if activation == "swiglu" else "tilewright::grouped_matmul"
    with tw.verify(include=(), device=DEVICE) as verified:
        both_ways(experts, packed(layer(activation=activation), packing), randn(T, H))
    assert {operator, f"{operator}_backward"} <= set(verified.agreed) and not verified.unchecked
