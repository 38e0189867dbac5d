"""`tilewright.matmul`, against the PyTorch operators that it fuses."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
import triton.language as tl
from support import DEVICE, ON_GPU, formulas, ours, randn
from support.compare import in_float64
from support.products import FLOATS, LAYOUTS, K, M, N, assert_product, fp8_dtype, watching

import tilewright as tw
from tilewright.core import Planner, Policy, Spec
from tilewright.kernels.gemm.activations import BUILT_IN
from tilewright.operators import matmul_operators
from tilewright.targets import SM90

OP = "tilewright::matmul"


@tw.pointwise
def squared(x):
    return x * x


@squared.backward
def squared_backward(grad, x):
    return 2 * grad * x


@tw.pointwise
def sigmoid_gated(gate, up):
    return tl.sigmoid(gate) * up


@sigmoid_gated.backward
def sigmoid_gated_backward(grad, gate, up):
    opening = tl.sigmoid(gate)
    return grad * up * opening * (1 - opening), grad * opening


@tw.pointwise
def forward_only(x):
    return x + 1


@tw.pointwise
def of_three(a, b, c):
    return a + b + c


PLAIN = {None: lambda x: x, **formulas.UNGATED, squared: torch.square}
GATED = {**formulas.GATED, sigmoid_gated: lambda gate, up: gate.sigmoid() * up}


def unfused(x, w, bias=None, *, activation=None, interleaved=False, scale=1, **pins):
    y = x @ w * scale if bias is None else x @ w * scale + bias
    if activation in PLAIN:
        return PLAIN[activation](y)
    return GATED[activation](*((y[..., ::2], y[..., 1::2]) if interleaved else y.tensor_split(2, -1)))


def both_ways(function, tensors, **options):
    """Contiguous, since only the values are compared."""
    leaves = [x.detach().requires_grad_() for x in tensors]
    y = function(*leaves, **options)
    grad = (torch.arange(y.numel(), device=DEVICE) % 7 / 4 - 0.5).view(y.shape).to(y.dtype)
    given = grad.clone()
    results = [x.contiguous() for x in (y, *torch.autograd.grad(y, leaves, given))]
    assert torch.equal(given, grad)
    return results


def check(*tensors, **options):
    tw.report(reset=True)
    trained, inferred = both_ways(tw.matmul, tensors, **options), tw.matmul(*tensors, **options)
    assert tw.report().ran[OP] == 4 and inferred.is_contiguous()
    stock, exact = both_ways(unfused, tensors, **options), both_ways(unfused, in_float64(tensors), **options)
    assert_product([inferred, *trained], [stock[0], *stock], [exact[0], *exact])


def layer(dtype=torch.bfloat16, m=M, n=N, k=K):
    """Products are exact in float32 and spread over about ±12, so both sides see a kink at the same elements."""
    x, w, bias = (randn(*shape).mul(4).round().div(4) for shape in [(m, k), (n, k), (n,)])
    return x.to(dtype), (w / 2 ** round(math.log2(k / 16) / 2)).to(dtype).t(), bias.to(dtype)


def _label(value):
    return getattr(value, "__name__", None)


def test_every_built_in_activation_has_a_reference():
    assert {name for name in [*PLAIN, *GATED] if isinstance(name, str)} == set(BUILT_IN)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("activation", [*PLAIN, *GATED], ids=_label)
def test_activations(activation, dtype, request):
    in_share = ([*PLAIN, *GATED].index(activation) + FLOATS.index(dtype) // 2) % 2 == 0
    if not (in_share or ON_GPU or request.config.getoption("--every-sample")):
        pytest.skip("the interpreter takes half of the dtypes")
    check(*layer(dtype), activation=activation, interleaved=activation in GATED and dtype in FLOATS[1::2])


@pytest.mark.parametrize("activation", BUILT_IN)
def test_activations_keep_nan_and_survive_large_values(activation):
    x = torch.tensor([[math.nan], [-1e4], [-100.0], [0.0], [7.0], [100.0], [1e4]], device=DEVICE)
    tensors = x, torch.ones(1, 2, device=DEVICE)
    actual, expected = (both_ways(f, tensors, activation=activation) for f in (tw.matmul, unfused))
    torch.testing.assert_close(actual[0], expected[0], equal_nan=True)
    torch.testing.assert_close(actual[1][1:], expected[1][1:])
    assert tw.report().ran[OP] == 3


@pytest.mark.quick
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    "pins",
    [
        {"is_persistent": False, "block_m": 16, "block_n": 128},
        {"is_persistent": True, "epilogue_subtile": 2, "split_k": 1},
        {"is_persistent": True, "split_k": 2},
        {"is_persistent": False, "split_k": 3},
    ],
    ids=str,
)
def test_gates_on_every_path(pins, interleaved):
    check(*layer(), activation="swiglu", interleaved=interleaved, scale=0.5, **pins)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize("layout", ["rows", "columns"])
@pytest.mark.parametrize("n", [2, 6, 42])
def test_gates_of_any_width(n, layout, interleaved):
    x, w = randn(5, 24), LAYOUTS[layout](24, n, dtype=torch.float32)
    for pins in ({}, {"realign": True}):
        check(x, w, randn(5, 1), activation="geglu", interleaved=interleaved, **pins)


SHAPES = [
    [(9,), (9, 6), (6,)],
    [(9,), (2, 3, 9, 6), (3, 1)],
    [(2, 3, 5, 9), (9, 6), ()],
    [(2, 3, 5, 9), (9, 6), (3, 1, 6)],
    [(3, 5, 9), (3, 9, 6), (3, 1, 6)],
    [(5, 9), (3, 9, 6), (5, 6)],
    [(3, 5, 9), (1, 9, 6), (6,)],
    [(2, 3, 5, 9), (2, 1, 9, 6), (6,)],
    [(2, 1, 5, 9), (3, 9, 6), (2, 1, 1, 6)],
    [(3, 1, 9), (3, 9, 2), (2,)],
    [(0, 9), (9, 6), (6,)],
    [(2, 5, 0), (0, 6), (6,)],
    [(5, 9), (9, 0), (0,)],
    [(0, 5, 9), (1, 9, 6), (6,)],
    [(1, 5, 9), (0, 9, 6), (6,)],
]


@pytest.mark.parametrize("shapes", SHAPES, ids=str)
@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_shapes_broadcast_as_in_pytorch(shapes, activation):
    check(*(randn(*shape) for shape in shapes), activation=activation, scale=-2)


@pytest.mark.parametrize(
    ("make", "launches"),
    [
        (lambda: (randn(2, 3, 8, 16), randn(16, 8)), 1),
        (lambda: (randn(8, 3, 16).transpose(0, 1), randn(16, 8)), 1),
        (lambda: (randn(2, 3, 8, 16), randn(2, 1, 16, 8)), 1),
        (lambda: (randn(3, 8, 16), randn(16, 8).expand(3, 16, 8)), 1),
        (lambda: (randn(2, 8, 3, 16).transpose(1, 2), randn(16, 8)), 2),
        (lambda: (randn(2, 3, 8, 16), randn(3, 16, 8)), 2),
    ],
)
def test_an_operand_is_copied_only_where_strides_cannot_describe_it(make, launches):
    with watching() as device:
        tw.matmul(*make(), is_persistent=False, split_k=1)
    assert len(device.launches) == launches
    check(*make())


@pytest.mark.parametrize("keep", [False, True])
def test_pre_activations_exist_only_in_training_and_cost_no_launch(keep):
    x, w = Spec(0, torch.bfloat16, (4096, 2048), (2048, 1)), Spec(1, torch.bfloat16, (2048, 16384), (1, 2048))
    p = Planner(SM90, Policy(), 2)
    plan = p.finish(matmul_operators.Matmul.call.op.planner(p, x, w, *[None] * 4, "swiglu", False, None, None, keep))
    assert [buffer.shape for buffer in plan.buffers] == [(4096, 8192), (4096, 16384)][: 1 + keep]
    assert len(plan.launches) == 1


def test_no_grad_keeps_no_pre_activations():
    x, w, bias = (x.requires_grad_() for x in layer())
    with watching() as device, torch.no_grad():
        tw.matmul(x, w, bias, activation="gelu", split_k=1)
    assert [len(launch.args[2][1]) for launch in device.products] == [1]


def test_a_stride_0_gradient_and_the_weights_own_layout():
    x, weight = torch.ones(128, 256, device=DEVICE).bfloat16(), randn(256, 256, dtype=torch.bfloat16).requires_grad_()
    (grad,) = torch.autograd.grad(tw.matmul(x, weight.t()).sum(), weight)
    assert (grad == 128).all() and grad.is_contiguous()
    (grad,) = torch.autograd.grad(tw.matmul(x, weight.abs(), activation="relu").sum(), weight)
    assert torch.equal(grad, 128 * weight.sign())
    assert tw.report().ran[OP] == 4


def test_only_the_gradients_that_are_needed_are_computed():
    x, w, bias = layer(torch.float32)
    (grad,) = torch.autograd.grad(tw.matmul(x, w, bias.requires_grad_()).sum(), bias)
    assert (grad == M).all() and tw.report().ran == {OP: 1}


def test_second_derivatives_without_an_activation():
    tensors = [randn(*shape, dtype=torch.float64).requires_grad_() for shape in [(2, 3, 4), (4, 2), (2,)]]
    assert torch.autograd.gradgradcheck(partial(tw.matmul, scale=0.1), tensors, fast_mode=True)
    assert tw.report().ran[OP]


@pytest.mark.parametrize("activation", [None, "silu"])
def test_out_dtype_skips_the_rounding(activation):
    x, w, bias = layer()
    actual = both_ways(tw.matmul, (x, w, bias.float()), activation=activation, out_dtype=torch.float32)
    stock, exact = (
        both_ways(unfused, args, activation=activation) for args in ((x, w, bias), in_float64((x, w, bias)))
    )
    assert_product(actual[0], unfused(x.float(), w.float(), bias.float(), activation=activation), exact[0])
    assert_product(actual[1:3], stock[1:3], exact[1:3])
    assert actual[3].dtype is torch.float32 and tw.report().ran[OP] == 3


def test_a_new_scale_is_not_a_new_plan_and_keeps_float64():
    one = torch.ones(1, 1, dtype=torch.float64, device=DEVICE)
    with watching() as device:
        assert [tw.matmul(one, one, scale=scale).item() for scale in (0.1, 0.0, 1e300)] == [0.1, 0.0, 1e300]
    assert len(device.products) == 1


@pytest.mark.skipif(not fp8_dtype(), reason="needs fp8")
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"activation": "swiglu"}, {"activation": "reglu", "interleaved": True}], ids=str
)
def test_fp8(per_row, options):
    x, w = randn(2, M, K, dtype=fp8_dtype()), randn(N, K, dtype=fp8_dtype()).t()
    x_scale, w_scale = (randn(2, M, 1), randn(N) / 8) if per_row else (randn(), randn(1) / 8)
    bias = randn(N, dtype=torch.bfloat16)
    actual = tw.matmul(x, w, bias, x_scale=x_scale, w_scale=w_scale, **options)
    wide = x.double() * x_scale, w.double() * w_scale, bias.double()
    assert_product(actual, unfused(*(t.bfloat16() for t in wide), **options), unfused(*wide, **options))
    assert tw.report().ran == {OP: 1}


@pytest.mark.skipif(not fp8_dtype(), reason="needs fp8")
def test_fp8_has_a_gradient_only_for_the_bias():
    x, bias = randn(32, 32, dtype=fp8_dtype()), randn(32).requires_grad_()
    assert (torch.autograd.grad(tw.matmul(x, x.t(), bias).sum(), bias)[0] == 32).all()
    for y in (tw.matmul(x, x.t(), x_scale=randn().requires_grad_()), tw.matmul(x.requires_grad_(), x.t())):
        with pytest.raises(RuntimeError, match="no gradient for fp8"):
            y.sum().backward()


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, :, :4, :8],
        lambda x: x[:, :, 1:5, 1:17:2],
        lambda x: x.mT[:, :, :4, :8],
        lambda x: x[..., 0, :32].view(2, 3, 4, 8),
    ],
)
def test_out_is_written_and_nothing_around_it(view):
    x, w = randn(2, 3, 4, 9), randn(9, 8)
    actual, expected = torch.zeros(2, 2, 4, 8, 32, device=DEVICE)[:, :, :3]
    out = view(actual)
    assert tw.matmul(x, w, out=out) is out and out._version == 1
    view(expected).copy_(x @ w)
    torch.testing.assert_close(actual, expected)
    assert tw.report().ran == {f"{OP}_out": 1}


def test_autocast_is_as_for_linear():
    tensors = layer(torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = both_ways(tw.matmul, tensors)
        stock = both_ways(lambda x, w, bias: F.linear(x, w.t(), bias), tensors)
        assert tw.matmul(*in_float64(tensors)).dtype is torch.float64
    assert [x.dtype for x in actual] == [torch.bfloat16, *[torch.float32] * 3]
    assert_product(actual, stock, both_ways(unfused, in_float64(tensors)))
    assert tw.report().ran[OP] == 4


def test_it_runs_in_fast_mode_too():
    x, w, bias = layer()
    alone = tw.matmul(x, w, bias)
    with ours(mode="fast"):
        assert torch.equal(tw.matmul(x, w, bias), alone)
    assert tw.report().ran[OP] == 2


CONFIG = tw.gemm.GemmConfig(block_m=32, block_n=32, block_k=32)


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    "options",
    [{"activation": "swiglu", "scale": 0.5, "block_m": 32}, {"activation": sigmoid_gated, "config": CONFIG}],
    ids=["pins", "config"],
)
def test_torch_compile_makes_one_graph_for_every_size(backend, options):
    def fused(x, weight, bias):
        return tw.matmul(x, weight.t(), bias, **options) + tw.matmul(x.detach(), weight.detach().t(), **options)

    torch.compiler.reset()
    compiled = torch.compile(fused, backend=backend, fullgraph=True, dynamic=True)
    for m, n, k in [(5, 12, 7), (11, 18, 9)]:
        tensors = randn(3, m, k), randn(n, k), randn(n)
        with torch._dynamo.config.patch(error_on_recompile=True):
            torch.testing.assert_close(both_ways(compiled, tensors), both_ways(fused, tensors), atol=1e-4, rtol=1e-4)
    assert tw.report().ran[OP] == 16


def test_torch_compile_with_out_and_autocast():
    def step(x, out):
        tw.matmul(x, x, out=out)
        with torch.autocast(DEVICE, torch.bfloat16):
            return tw.matmul(out, x)

    x, out = torch.ones(4, 4, device=DEVICE), randn(4, 4)
    y = torch.compile(step, backend="aot_eager", fullgraph=True)(x, out)
    assert (out == 4).all() and (y == 16).all() and y.dtype is torch.bfloat16
    assert tw.report().ran == {OP: 2}


def _call(x=(3, 4), w=(4, 6), *args, **options):
    return lambda: tw.matmul(*(randn(*t) if type(t) is tuple else t for t in (x, w, *args)), **options)


def _backward(activation, **options):
    x = randn(2, 2).requires_grad_()
    return torch.autograd.grad(tw.matmul(x, x, activation=activation).sum(), x, **options)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (_call(w=(5, 6)), ValueError, r"x \[3, 4\] and w \[5, 6\] cannot be multiplied"),
        (_call(w=(4,)), ValueError, r"w \[4\]"),
        (_call((2, 3, 4), (5, 4, 6)), ValueError, r"x \[2, 3, 4\] and w \[5, 4, 6\] do not broadcast"),
        (_call((3, 4), (4, 6), (3,)), ValueError, r"bias \[3\] does not broadcast to \[3, 6\]"),
        (_call(w=randn(4, 6).half()), ValueError, "x is float32 and w is float16"),
        (_call(randn(3, 4).long(), randn(4, 6).long()), ValueError, "x is int64"),
        (_call((3, 4), (4, 6), randn(6).half()), ValueError, "bias is float16"),
        (_call(out_dtype=torch.int8), ValueError, "not int8"),
        (_call(x_scale=randn()), ValueError, "x_scale is for fp8"),
        (_call(*[randn(4, 4, dtype=torch.float8_e5m2)] * 2, x_scale=randn(4)), ValueError, r"x_scale \[4\].*\[4, 1\]"),
        (_call(*[randn(4, 4, dtype=torch.float8_e5m2)] * 2, w_scale=randn().half()), ValueError, "not float16"),
        (_call(activation="swish"), ValueError, "no activation 'swish'; choose from relu"),
        (_call(activation=F.relu), TypeError, "activation must be a name"),
        (_call(activation=of_three), TypeError, "not 'of_three'"),
        (_call(w=(4, 5), activation="swiglu"), ValueError, r"even number of columns, and w is \[4, 5\]"),
        (_call(interleaved=True), ValueError, "needs a gated activation"),
        (_call(out=randn(6, 3)), ValueError, r"out is float32 \[6, 3\], and the result is float32 \[3, 6\]"),
        (_call(out=randn(3, 6).half()), ValueError, "out is float16"),
        (_call(out=randn(6).expand(3, 6)), ValueError, "overlap each other"),
        (lambda: tw.matmul(x := randn(4, 4), x, out=x), ValueError, "overlaps another argument"),
        (_call(randn(3, 4).requires_grad_(), out=randn(3, 6)), RuntimeError, "has no gradient"),
        (_call(blok_m=32), TypeError, "Did you mean 'block_m'"),
        (_call(block_m=object()), TypeError, "plain Python value"),
        (_call(block_m=33), tw.InapplicableConstraint, "block_m=33"),
        (_call(config=CONFIG, split_k=2), TypeError, "cannot go with split_k"),
        (lambda: _backward(forward_only), RuntimeError, "@forward_only.backward"),
        (lambda: _backward("silu", create_graph=True), RuntimeError, "no second derivative"),
        (lambda: torch.func.jvp(tw.matmul, (randn(2, 2),) * 2, (randn(2, 2),) * 2), RuntimeError, "no forward-mode"),
    ],
)
def test_errors_name_their_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.gpu
def test_graph_capture():
    x, w, bias = layer()
    tw.matmul(x, w, bias, activation="swiglu")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = tw.matmul(x, w, bias, activation="swiglu")
    x.neg_()
    graph.replay()
    assert torch.equal(y, tw.matmul(x, w, bias, activation="swiglu")) and tw.report().ran[OP] == 3
