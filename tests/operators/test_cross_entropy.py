"""linear_cross_entropy against a linear layer and PyTorch's loss."""

import math

import pytest
import torch
from support import DEVICE, ON_GPU, eager_layers, randn, tensor
from support.layers import assert_as_eager, both_ways
from torch.utils._python_dispatch import TorchDispatchMode

import tilewright as tw
from tilewright.operators import cross_entropy_chunks, logit_chunks


def problem(shape=(2, 3), classes=37, dtype=torch.float32, width=16, ignored=-100):
    target = torch.randint(classes, shape, device=DEVICE)
    target.view(-1)[1::4] = ignored
    weight = randn(classes, width, dtype=dtype) / 2
    return {"x": randn(*shape, width, dtype=dtype), "weight": weight, "target": target, "ignore_index": ignored}


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(logit_chunks, "CHUNK_BYTES", 1)
    monkeypatch.setattr(logit_chunks, "_TILE_ROWS", 4)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        pytest.param({"dtype": torch.bfloat16, "classes": 40}, {}, marks=pytest.mark.quick),
        ({"dtype": torch.float16}, {"reduction": "sum", "label_smoothing": 0.2}),
        ({"dtype": torch.float64}, {"softcap": 1.5, "label_smoothing": 0.1}),
        ({"ignored": 3}, {"reduction": "none", "softcap": 2}),
        ({"ignored": 2**32}, {"num_items": 7}),
        ({}, {"num_items": torch.tensor(7), "reduction": "sum"}),
        ({"shape": ()}, {"reduction": "none"}),
        ({"classes": 1}, {}),
        ({"dtype": torch.bfloat16}, {"logit_scale": 0.0625}),
        ({"dtype": torch.float16}, {"logit_scale": 1 / 6, "reduction": "none"}),
        ({}, {"logit_scale": -3, "softcap": 2, "label_smoothing": 0.1}),
        ({}, {"logit_scale": 0.0}),
        ({"shape": (0,)}, {}),
        ({"shape": (2,), "classes": 40_000, "width": 2}, {"label_smoothing": 0.1}),
        ({"shape": (1,), "classes": 70_000, "width": 2}, {}),
        ({"shape": (3,), "classes": 20_001, "width": 2}, {"softcap": 2, "label_smoothing": 0.1}),
        ({"shape": (3,), "classes": 50_257, "width": 2, "dtype": torch.bfloat16}, {}),
    ],
)
def test_loss_and_gradients(sizes, options):
    given = problem(**sizes) | options
    loss = assert_as_eager("linear_cross_entropy", given)[0]
    torch.testing.assert_close(tw.nn.linear_cross_entropy(**given), loss, equal_nan=True)


@pytest.mark.parametrize(
    ("dtype", "frozen"),
    [(torch.float32, []), (torch.bfloat16, ["x"]), (torch.float16, ["bias"]), (torch.float32, ["weight"])],
)
def test_chunks_with_a_bias_and_frozen_inputs(dtype, frozen, small_chunks):
    given = problem((38 if dtype is torch.bfloat16 else 10,), dtype=dtype) | {"bias": randn(37, dtype=dtype)}
    given |= {name: given[name].T.contiguous().T for name in ("x", "weight")}
    assert_as_eager("linear_cross_entropy", given, frozen)


def test_nearby_lengths_ask_the_allocator_for_one_size():
    def visit(logits, rows):
        assert logits.tolist() == (x[rows] @ weight.T).tolist()
        sizes.add(logits.untyped_storage().nbytes())

    sizes, weight = set(), torch.ones(3, 1)
    for tokens in (3899, 3940, 3998, 4096):
        logit_chunks.over_chunks(visit, x := torch.arange(float(tokens))[:, None], weight, None, [False] * 3)
    assert sizes == {4096 * 3 * 4}


def test_the_logit_scale_covers_the_bias(small_chunks):
    bias = randn(37)
    bias[0] = -math.inf
    given = problem((10,)) | {"bias": bias, "logit_scale": 0.3}
    given["target"][given["target"] == 0] = 1
    assert all(x.isfinite().all() for x in assert_as_eager("linear_cross_entropy", given))


def test_many_chunks_do_not_stall_a_16_bit_gradient(small_chunks):
    """Every chunk adds the same, which a bfloat16 running sum rounds the same way each time."""
    x = torch.full((160, 1), 1.0234375, dtype=torch.bfloat16, device=DEVICE)
    weight = torch.zeros(2, 1, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    tw.nn.linear_cross_entropy(x, weight, tensor([1] * 160), reduction="sum").backward()
    assert weight.grad[0].item() == pytest.approx(80 * 1.0234375, abs=0.5)


class Shapes(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.results, self.products = set(), 0

    def __torch_dispatch__(self, overload, types, args=(), kwargs=None):
        result = overload(*args, **kwargs or {})
        self.products += "mm" in overload.name()
        if torch.is_tensor(result) and not overload.is_view:
            self.results.add(tuple(result.shape))
        return result


@pytest.mark.parametrize("trained", [False, True])
def test_it_holds_one_chunk_and_makes_no_product_twice(trained, small_chunks):
    given = problem((8,))
    given["x"].requires_grad_()
    given["weight"].requires_grad_(trained)
    with Shapes() as seen:
        tw.nn.linear_cross_entropy(**given).backward()
    assert seen.products == 2 * (2 + trained)
    assert (4, 37) in seen.results and (8, 37) not in seen.results and ((37, 16) in seen.results) == trained


@pytest.mark.parametrize(("trained", "most_bytes"), [(False, 2**29), (True, 2**30)])
def test_a_frozen_weight_needs_less_scratch(trained, most_bytes):
    x, weight = (torch.empty(rows, 1152, dtype=torch.bfloat16, device="meta") for rows in (4096, 262_144))
    target, factors = x.new_empty(4096, dtype=torch.int64), x.new_empty(4096, dtype=torch.float32)
    with Shapes() as seen:
        cross_entropy_chunks.Chunks(x, weight, None, target, factors, -100, None, None, [True, trained, False]).run()
    assert max(math.prod(shape) for shape in seen.results) * x.itemsize == most_bytes


@pytest.mark.parametrize("options", [{}, {"reduction": "sum"}, {"num_items": 0}])
def test_all_targets_ignored(options):
    given = problem() | {"target": torch.full((2, 3), -100, device=DEVICE)} | options
    _, *gradients = assert_as_eager("linear_cross_entropy", given)
    assert not any(gradient.any() for gradient in gradients)


@pytest.mark.parametrize(("classes", "tokens"), [(9, 2), (70_000, 1)])
@pytest.mark.parametrize("shift", [-1e9, 1e6])
def test_label_smoothing_is_exact_under_a_large_shared_bias(classes, tokens, shift):
    bias = (shift + torch.arange(classes, device=DEVICE) // 2000).float().requires_grad_()
    x, weight, target = randn(tokens, 2), torch.zeros(classes, 2, device=DEVICE), tensor([1] * tokens)
    loss = tw.nn.linear_cross_entropy(x, weight, target, bias, label_smoothing=0.1)
    exact = torch.nn.functional.cross_entropy(bias.double().expand(tokens, -1), target, label_smoothing=0.1)
    torch.testing.assert_close(loss, exact.float())
    torch.testing.assert_close(*[torch.autograd.grad(value, bias)[0] for value in (loss, exact)])


def test_a_class_may_be_ruled_out():
    given = problem() | {"target": tensor([[1, 2, 3]] * 2), "bias": tensor([-math.inf] + [0.0] * 36)}
    assert all(x.isfinite().all() for x in assert_as_eager("linear_cross_entropy", given))


@pytest.mark.parametrize(("scale", "size"), [(2.0**16, 1e-3), (2.0**-6, 3e4)])
def test_float16_gradients_follow_a_scaler_beyond_their_own_range(scale, size):
    x = torch.full((8, 1), size, device=DEVICE)
    weight, target = torch.zeros(2048, 1, device=DEVICE, requires_grad=True), tensor([0] * 8)
    gradients = []
    for function in (tw.nn.linear_cross_entropy, eager_layers.linear_cross_entropy):
        with torch.autocast(DEVICE, torch.float16):
            loss = function(x, weight, target, num_items=1 if scale < 1 else 2**14)
        gradients += torch.autograd.grad(loss * scale, weight)
    assert gradients[0].isfinite().all() and gradients[0].all()
    torch.testing.assert_close(*gradients, rtol=2e-3, atol=0)


@pytest.mark.skipif(ON_GPU, reason="a device-side assertion ends the process's use of the GPU")
@pytest.mark.parametrize("wrong", [-1, 37])
def test_a_target_out_of_bounds_is_refused(wrong):
    with pytest.raises(RuntimeError, match="out of bounds"):
        tw.nn.linear_cross_entropy(**problem((1,)) | {"target": tensor([wrong])})


@pytest.mark.gpu
def test_a_vocabulary_with_no_host_sync():
    given = problem((300,), 128_256, torch.bfloat16, 64)
    assert_as_eager("linear_cross_entropy", given)
    given["weight"].requires_grad_()
    torch.cuda.set_sync_debug_mode("error")
    try:
        tw.nn.linear_cross_entropy(**given, num_items=5).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"x": torch.zeros(2, 3, 5)}, r"x \[2, 3, 5\], weight \[37, 16\] and target \[2, 3\] must be"),
        ({"bias": torch.zeros(3)}, r"bias must be \[37\]"),
        ({"weight": torch.zeros(37, 16).half()}, "weight must have x's dtype"),
        ({"target": torch.zeros(2, 3)}, "must be int64"),
        ({"label_smoothing": 1.5}, "from 0 to 1"),
        ({"label_smoothing": None}, "from 0 to 1, not None"),
        ({"softcap": 0.0}, "must be positive"),
        ({"softcap": "3"}, "not '3'"),
        ({"logit_scale": math.nan}, "logit_scale must be a finite number"),
        ({"ignore_index": None}, "ignore_index must be an integer"),
        ({"reduction": "max"}, "not 'max'"),
        ({"reduction": "none", "num_items": 2}, "divides a sum"),
        ({"num_items": torch.ones(2)}, "one count"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tw.nn.linear_cross_entropy(**problem() | change)


@pytest.mark.parametrize("softcap", [float("inf"), 1e39])
def test_a_cap_beyond_float32_caps_nothing(softcap):
    given = {"x": randn(5, 16), "weight": randn(9, 16), "target": torch.arange(5, device=DEVICE)}
    found = both_ways(tw.nn.linear_cross_entropy, given | {"softcap": softcap})
    torch.testing.assert_close(found, both_ways(eager_layers.linear_cross_entropy, given))
