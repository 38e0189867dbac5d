"""`F.scaled_dot_product_attention` under the switch, on each of PyTorch's kernels."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, ours, randn, run_ours
from support.attention import assert_as_exact, inputs, left_padded, with_gradients
from support.compare import assert_same_layout, in_float64
from support.formulas import attention as reference
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw
from tilewright.aot import dry_run
from tilewright.core import Policy
from tilewright.targets import GFX942, SM90

aten = torch.ops.aten
PREFIX = "_scaled_dot_product_"
KERNELS = (
    {
        "cudnn_attention": SDPBackend.CUDNN_ATTENTION,
        "flash_attention": SDPBackend.FLASH_ATTENTION,
        "efficient_attention": SDPBackend.EFFICIENT_ATTENTION,
    }
    if ON_GPU
    else {"flash_attention_for_cpu": SDPBackend.FLASH_ATTENTION}
)


def _cases(kernel):
    shared = 2 if kernel == "efficient_attention" else 1
    yield inputs(70, 70, 64, 2, key_heads=shared), {"is_causal": True, "enable_gqa": shared == 1}
    yield [x.contiguous() for x in inputs(5, 90, 64, 2, key_heads=2)], {"scale": 0.2}
    if kernel != "flash_attention":
        yield [*inputs(40, 40, 64, 2, key_heads=2), left_padded([40, 9], 40, 40)], {}
        yield inputs(40, 64, 64, key_heads=2), {"is_causal": True}  # the first query sees the first key


@pytest.mark.parametrize("directions", [("", "_backward"), ("",), ("_backward",)], ids=["both", "forward", "backward"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_either_direction_may_be_ours(kernel, directions):
    names = [PREFIX + kernel + direction for direction in directions]
    for tensors, options in _cases(kernel):
        with sdpa_kernel(KERNELS[kernel]):
            stock = with_gradients(F.scaled_dot_product_attention, *tensors, **options)
            with ours(include=[f"{name}.default" for name in names]):
                result = with_gradients(F.scaled_dot_product_attention, *tensors, **options)
        assert tw.report(reset=True).ran == dict.fromkeys(names, 1)
        assert_same_layout(result, stock)
        with sdpa_kernel(SDPBackend.MATH):
            exact = with_gradients(F.scaled_dot_product_attention, *in_float64(tensors), **options)
        assert_as_exact(result, stock, exact)
        for got, wanted in zip(result, stock):  # where stock itself is far from the formula, as in a blind row
            torch.testing.assert_close(got, wanted, atol=0.1, rtol=0.05)


MASKED_KERNELS = [kernel for kernel in KERNELS if kernel != "flash_attention"]


def _with_biased_rows(bias, dtype=torch.bfloat16):
    mask = torch.zeros(1, 1, 72, 128, dtype=dtype, device=DEVICE)
    mask[:, :, :8] = bias
    return [*inputs(72, 128, 64, key_heads=2, dtype=dtype), mask]


@pytest.mark.parametrize("bias", [-1e30, -2.3e38, 1e30])
@pytest.mark.parametrize("directions", [("", "_backward"), ("_backward",)], ids=["both", "backward"])
@pytest.mark.parametrize("kernel", MASKED_KERNELS)
def test_a_row_of_huge_biases_has_the_formulas_gradients(kernel, directions, bias):
    """PyTorch's own backward gives each key of such a row a weight of 1."""
    names, tensors = [PREFIX + kernel + direction for direction in directions], _with_biased_rows(bias)
    with sdpa_kernel(KERNELS[kernel]), ours(include=[f"{name}.default" for name in names]):
        result = with_gradients(F.scaled_dot_product_attention, *tensors)
    assert tw.report().ran == dict.fromkeys(names, 1)
    assert_as_exact(result, with_gradients(reference, *tensors), with_gradients(reference, *in_float64(tensors)))


@pytest.mark.gpu
@pytest.mark.parametrize("directions", [("", "_backward"), ("",), ("_backward",)], ids=["both", "forward", "backward"])
@pytest.mark.parametrize(
    ("kernel", "dtype"),
    [
        ("cudnn_attention", torch.bfloat16),
        ("efficient_attention", torch.bfloat16),
        ("efficient_attention", torch.float32),
    ],
)
def test_a_row_of_lowest_values_gives_zeros_as_in_pytorch(kernel, dtype, directions):
    names = [PREFIX + kernel + direction for direction in directions]
    tensors = _with_biased_rows(torch.finfo(dtype).min, dtype)
    with sdpa_kernel(KERNELS[kernel]):
        stock = with_gradients(F.scaled_dot_product_attention, *tensors)
        with ours(include=[f"{name}.default" for name in names]):
            result = with_gradients(F.scaled_dot_product_attention, *tensors)
    assert tw.report().ran == dict.fromkeys(names, 1) and not result[0][:, :, :8].any()
    torch.testing.assert_close(result, stock, atol=0.02, rtol=0.02)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 1e4), (torch.bfloat16, 3e4)])
@pytest.mark.parametrize("directions", [("", "_backward"), ("_backward",)], ids=["both", "backward"])
@pytest.mark.parametrize("kernel", KERNELS)
def test_large_scores(kernel, directions, dtype, size):
    names = [PREFIX + kernel + direction for direction in directions]
    q, k, v = inputs(200, 200, 64, key_heads=2, dtype=dtype)
    tensors = [q * size, k * size, v]
    with sdpa_kernel(KERNELS[kernel]), ours(include=[f"{name}.default" for name in names]):
        result = with_gradients(F.scaled_dot_product_attention, *tensors, is_causal=True)
    assert tw.report().ran == dict.fromkeys(names, 1)
    plain, exact = (with_gradients(reference, *x, causal=True) for x in (tensors, in_float64(tensors)))
    assert_as_exact(result, plain, exact)


@pytest.mark.gpu
def test_flash_lets_the_last_query_see_the_last_key():
    tensors = inputs(40, 90, 64, key_heads=2)

    def flash(*tensors):
        return aten._scaled_dot_product_flash_attention(*tensors, is_causal=True)[0]

    with ours():
        result = with_gradients(flash, *tensors)
    assert PREFIX + "flash_attention_backward" in tw.report().ran
    exact = with_gradients(reference, *in_float64(tensors), causal=True)
    assert_as_exact(result, with_gradients(flash, *tensors), exact)
    assert (flash(*tensors) - exact[0]).abs().max() < 0.05


def test_decoding_is_served_in_fast_mode():
    q, k, v = inputs(1, 77, 64)
    stock = F.scaled_dot_product_attention(q, k, v, enable_gqa=True)
    with tw.enabled(device=DEVICE), torch.inference_mode():
        torch.testing.assert_close(
            F.scaled_dot_product_attention(q, k, v, enable_gqa=True), stock, atol=0.01, rtol=0.01
        )
    assert any(name.startswith(PREFIX) for name in tw.report().ran)


@pytest.mark.skipif(ON_GPU, reason="the rule is the same for every kernel")
@pytest.mark.skipif(torch.__version__ >= "2.14", reason="PyTorch refuses a mask together with is_causal")
def test_a_causal_query_that_sees_only_padding_gets_pytorchs_answer():
    tensors, mask = inputs(5, 5, key_heads=2), torch.tensor([[-1e9, -1e9, 0, 0, 0]])
    stock = F.scaled_dot_product_attention(*tensors, mask, is_causal=True)
    with ours(include=[PREFIX + kernel for kernel in KERNELS]):
        assert torch.equal(F.scaled_dot_product_attention(*tensors, mask, is_causal=True), stock)
    assert "together with is_causal" in repr(tw.report())


def _declined(target, mode, length, **options):
    def call():
        q = torch.empty(4, 32, length, 64, dtype=torch.bfloat16)
        aten._scaled_dot_product_cudnn_attention(q, q, q, None, True, **options)

    (call,) = dry_run.calls_of(call, target, Policy(mode))
    return dry_run.plan(call, target).declined


@pytest.mark.parametrize(
    ("target", "masked", "kernel"), [("h100", True, "cudnn"), ("a100", False, "flash"), ("a100", True, "efficient")]
)
def test_a_dry_run_reaches_the_gpus_kernel(target, masked, kernel):
    def call():
        q = torch.empty(1, 2, 40, 64, dtype=torch.bfloat16)
        F.scaled_dot_product_attention(q, q, q, torch.empty(40, 40, dtype=torch.bool) if masked else None)

    assert dry_run.calls_of(call, tw.target(target), Policy())[-1].op == f"{PREFIX}{kernel}_attention"


@pytest.mark.parametrize(
    ("length", "options"), [(4096, {"is_causal": True}), (4096, {}), (100_001, {"is_causal": True})]
)
def test_fast_mode_keeps_large_attention(length, options):
    def call():
        q = torch.empty(1, 32, length, 64, dtype=torch.bfloat16, requires_grad=True)
        with torch.enable_grad():
            out = F.scaled_dot_product_attention(q, q, q, **options)
        out.backward(torch.empty_like(out))

    calls = [call for call in dry_run.calls_of(call, SM90, Policy()) if "cudnn" in call.op]
    assert [dry_run.plan(call, SM90).declined for call in calls] == [None, None]


def test_what_stays_with_pytorch():
    assert _declined(SM90, "fast", 128) is _declined(SM90, "fast", 2048) is None
    assert "dropout" in _declined(SM90, "all", 128, dropout_p=0.1)
    assert "vendor" in _declined(GFX942, "all", 128)


def test_with_dropout_the_backward_has_the_forwards_mask_though_the_switch_is_off():
    q, k = randn(2, 2, 16, 16), randn(2, 2, 16, 16)
    v = torch.eye(16, device=DEVICE).repeat(2, 2, 1, 1).requires_grad_()  # so the result is the weights
    weights, report = run_ours(F.scaled_dot_product_attention, q, k, v, dropout_p=0.25)
    assert "tilewright::attention" in report.ran and not report.declined
    kept = weights != 0
    assert 0.65 < kept.float().mean() < 0.85
    torch.testing.assert_close(weights, (q @ k.mT / 4).softmax(-1) * kept / 0.75, atol=2e-3, rtol=2e-3)
    grad = randn(2, 2, 16, 16)
    torch.testing.assert_close(torch.autograd.grad(weights, v, grad)[0], weights.mT @ grad, atol=1e-2, rtol=1e-2)


def test_dropout_keeps_its_second_derivative_where_the_math_back_end_is_asked_for():
    q = randn(1, 1, 4, 16).requires_grad_()
    with ours(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        result = F.scaled_dot_product_attention(q, q, q, dropout_p=0.25)
    (grad,) = torch.autograd.grad(result.sum(), q, create_graph=True)
    assert torch.autograd.grad(grad.square().sum(), q)[0].any()


@pytest.mark.parametrize("settings", [{"mode": "fast"}, {"exclude": "random"}])
def test_dropout_stays_pytorchs_unless_everything_is_asked_for(settings):
    q = randn(1, 2, 16, 16)
    tw.report(reset=True)
    with ours(**settings):
        F.scaled_dot_product_attention(q, q, q, dropout_p=0.25)
    assert "tilewright::attention" not in tw.report().ran
