"""lora_linear, and the layers that share an input, against PEFT's formula."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, eager_layers, philox, randn
from support.bounds import bounds_checked
from support.layers import assert_as_eager, both_ways

import tilewright as tw
from tilewright.kernels.lora import DropoutState
from tilewright.operators import dropout_masks
from tilewright.operators.lora import AdaptedLayer, Adapter, joint_lora_linears
from tilewright.operators.lora_operators import LoraUpdates
from tilewright.targets import SM90

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def problem(shape=(2, 3, 24), out=20, rank=8, dtype=BF16, adapters=F32):
    width = shape[-1]
    return {
        "x": randn(*shape, dtype=dtype),
        "weight": randn(out, width, dtype=dtype) / width**0.5,
        "lora_a": randn(rank, width, dtype=adapters) / width**0.5,
        "lora_b": randn(out, rank, dtype=adapters) / rank**0.5,
        "bias": randn(out, dtype=dtype),
    }


def seeded(function):
    def run(**given):
        torch.manual_seed(1)
        return function(**given)

    return run


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param({}, marks=pytest.mark.quick),
        {"adapters": BF16, "rank": 16},
        {"dtype": F16},
        {"dtype": F16, "adapters": F16, "rank": 1},
        {"dtype": F32, "shape": (5, 7), "out": 1},
        {"shape": (24,)},
        {"shape": (0, 24)},
        {"out": 0},
        {"shape": (3, 24), "rank": 100},
        {"shape": (2, 600), "out": 70},
        {"shape": (2, 8), "out": 600},
        {"shape": (270, 8), "out": 8},
    ],
)
def test_result_and_gradients(sizes):
    assert_as_eager("lora_linear", problem(**sizes) | {"scale": -1.5})
    assert "tilewright::lora_gradients" in tw.report().ran


@pytest.mark.parametrize("frozen", [["x", "weight", "bias"], ["lora_a", "lora_b"]])
def test_frozen_and_transposed_inputs(frozen):
    given = problem((9, 24))
    assert_as_eager("lora_linear", {name: x.T.contiguous().T if x.ndim > 1 else x for name, x in given.items()}, frozen)


def test_float32_adapters_keep_float32_gradients_beside_bfloat16():
    given = problem((70, 136), 72, 16)
    ours, stock = [both_ways(x.lora_linear, given, ["x", "weight", "bias"]) for x in (tw.nn, eager_layers)]
    for actual, expected in zip(ours[1:], stock[1:]):
        assert (actual - expected).norm() < 2e-6 * expected.norm()


@pytest.mark.parametrize("shape", [(2, 5, 24), (9, 7)])
@pytest.mark.parametrize("adapters", [F32, BF16])
def test_dropout_draws_the_stock_mask_and_leaves_the_stock_state(shape, adapters):
    given = problem(shape, dtype=F32 if adapters is F32 else BF16, adapters=adapters) | {"dropout_p": 0.4}
    ours, stock = [(both_ways(seeded(x.lora_linear), given), randn(3)) for x in (tw.nn, eager_layers)]
    torch.testing.assert_close(ours, stock, **{"atol": 0.08, "rtol": 0.03} if adapters is BF16 else {})


def stock_masks(count, draws, seed, offset, threads, vector, p):
    """As PyTorch's CUDA kernel walks a tensor, one thread at a time."""
    masks = torch.zeros(draws, count, dtype=torch.bool)
    for mask in masks:
        for thread in range(threads):
            counter = (thread << 64) + offset // 4
            for start in range(thread * vector, count, threads * vector):
                for first in range(start, start + vector, 4):
                    words = philox.philox([(counter >> n) % 2**32 for n in (0, 32, 64, 96)], divmod(seed, 2**32)[::-1])
                    mask[first : first + 4] = torch.tensor(words).float() * 2**-32 + 2**-33 < 1 - p
                    counter += 1
        offset += 4 * math.ceil(count / (4 * threads))
    return masks


@pytest.mark.parametrize("vector", [4, 8])
def test_a_computed_mask_is_that_of_the_cuda_kernel(vector):
    """With identities for factors, each update is its mask. The counter carries into its second word."""
    rows, width, state = 70, 64, DropoutState(2**40 + 5, 2**34 - 4, 1, vector)
    x, eye = torch.ones(rows, width, device=DEVICE), [torch.eye(width, device=DEVICE)] * 3
    options = [0, 1, 2], [0.7, 1.0, 0.7], [0.3, 0.0, 0.3], [None] * 3, *state, F32, [None] * 3
    first, whole, second, _ = LoraUpdates.call(x, eye, eye, *options, None)
    expected = stock_masks(rows * width, 2, state.seed, state.offset, 256, vector, 0.3).view(2, rows, width)
    assert torch.equal(torch.stack([first, second]).cpu(), expected.float()) and torch.equal(whole, x)
    index = torch.arange(rows * width).view(rows, width)
    assert torch.equal(dropout_masks.reference_kept(index, state, rows * width, 1, 0.3), expected[1])


def test_the_backward_computes_the_mask_again_and_keeps_no_copy(monkeypatch):
    state, given = DropoutState(3, 8, 1, 4), problem((67, 72))
    monkeypatch.setattr(dropout_masks, "_reserve", lambda *_: state)
    kept = stock_masks(67 * 72, 1, 3, 8, 256, 4, 0.25).view(67, 72).to(DEVICE)
    monkeypatch.setattr(F, "dropout", lambda x, p: x * kept / (1 - p))
    assert_as_eager("lora_linear", given | {"dropout_p": 0.25})

    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        tw.nn.lora_linear(**{name: x.requires_grad_() for name, x in given.items()}, dropout_p=0.25)
    assert [x.data_ptr() for x in saved if x.numel() >= given["x"].numel()] == [given["x"].data_ptr()]


def test_autocast_narrows_the_products():
    given, narrowing = problem(dtype=F32), torch.autocast(DEVICE, BF16)
    ours, stock = [both_ways(narrowing(x.lora_linear), given) for x in (tw.nn, eager_layers)]
    torch.testing.assert_close(ours, stock, atol=0.08, rtol=0.03)


def test_an_infinity_stays_in_its_own_row():
    given = problem((3, 24))
    given["x"][1, 0] = math.inf
    result, grad_x, *_ = both_ways(tw.nn.lora_linear, given)
    assert result.isfinite().all(1).tolist() == [True, False, True] and grad_x.isfinite().all()


def test_several_computed_masks_in_one_launch(monkeypatch):
    monkeypatch.setattr(dropout_masks, "_reserve", lambda *_: DropoutState(3, 8, 1, 8))
    x, *others = [t.requires_grad_() for t in problem((67, 72)).values()]
    layers = [AdaptedLayer(others[0], None, [Adapter(*others[1:3], 2.0, p)]) for p in (0.5, 0.25)]
    with tw.verify(include=[], device=DEVICE) as verification:
        torch.stack(joint_lora_linears(x, layers)).sin().sum().backward()
    assert verification.agreed["tilewright::lora_updates"] and verification.agreed["tilewright::lora_gradients"]


def test_joint_layers_with_several_adapters_and_an_unused_result():
    def run(is_joint):
        torch.manual_seed(2)
        x = randn(2, 3, 24).requires_grad_()
        layers, leaves = [], [x]
        for out, rates in [(20, [0.5, 0.0]), (8, [0.25]), (12, [0.5])]:
            tensors = [[t.requires_grad_() for t in problem(out=out, dtype=F32).values()] for _ in rates]
            adapters = [Adapter(*each[2:4], 0.5, rate) for each, rate in zip(tensors, rates)]
            layers.append(AdaptedLayer(tensors[0][1], tensors[0][4], adapters))
            leaves += [*layers[-1][:2], *[t for adapter in adapters for t in adapter[:2]]]
        results = joint_lora_linears(x, layers) if is_joint else [plain(x, *layer) for layer in layers]
        loss = results[0].sin().sum() + results[2].mul_(2).sum()
        return results, torch.autograd.grad(loss, leaves, allow_unused=True)

    def plain(x, weight, bias, adapters):
        return F.linear(x, weight, bias) + sum(F.dropout(x, p) @ a.T @ b.T * scale for a, b, scale, p in adapters)

    torch.testing.assert_close(run(True), run(False), atol=1e-4, rtol=1e-4)


def test_a_token_has_the_same_bits_in_any_batch():
    given = problem((70, 600))
    with tw.enabled(device=DEVICE, batch_invariant=True):
        alone = tw.nn.lora_linear(**given | {"x": given["x"][66:67]})
        assert torch.equal(tw.nn.lora_linear(**given)[66:67], alone)


def test_no_access_leaves_its_tensor():
    given = {name: x.cpu() for name, x in problem((5, 70), 67, 3).items()}
    with bounds_checked(SM90):
        assert all(x.isfinite().all() for x in both_ways(tw.nn.lora_linear, given | {"dropout_p": 0.1}))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lora_a": None}, "lora_a must be a tensor"),
        ({"x": torch.zeros(2, 5).bfloat16()}, r"\[..., in\] and \[out, in\]"),
        ({"x": torch.zeros(2, 0).bfloat16(), "weight": torch.zeros(3, 0).bfloat16()}, "at least one feature"),
        ({"lora_a": torch.zeros(24, 8)}, r"must be \[rank, 24\] and \[20, rank\]"),
        ({"lora_b": torch.zeros(20, 8).half()}, "lora_b must have lora_a's dtype"),
        ({"weight": torch.zeros(20, 24)}, "weight must have x's dtype"),
        ({"lora_a": torch.zeros(8, 24).double()}, "must be bfloat16, float16 or float32"),
        ({"bias": torch.zeros(3)}, r"bias must be \[20\]"),
        ({"scale": math.nan}, "scale must be a finite number"),
        ({"dropout_p": 1.0}, "less than 1"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tw.nn.lora_linear(**problem() | change)


@pytest.mark.gpu
@pytest.mark.parametrize("adapters", [F32, BF16])
@pytest.mark.parametrize("rows", [3, 4099])
def test_on_a_gpu_the_stock_mask_is_computed(adapters, rows):
    given = problem((rows, 2048), 1024, 16, adapters=adapters) | {"dropout_p": 0.5}
    assert dropout_masks.draw_masks(given["x"], adapters, [0.5])[1] == [None]
    ours, stock = [(both_ways(seeded(x.lora_linear), given), randn(3)) for x in (tw.nn, eager_layers)]
    assert torch.equal(ours[1], stock[1])
    assert all((a - b).float().norm() < b.float().norm() / 100 for a, b in zip(ours[0], stock[0]))
