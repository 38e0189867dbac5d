"""An MLP's activations against their eager formulas."""

import pytest
import torch
from support import eager_layers, randn, tensor
from support.layers import assert_as_eager, both_ways, layer

import tilewright as tw

BF16, FP16, FP32, FP64 = torch.bfloat16, torch.float16, torch.float32, torch.float64


@pytest.mark.parametrize("dtypes", [(BF16, BF16), (FP32, FP32), (FP16, FP32), (FP64, FP64)])
@pytest.mark.parametrize(("name", "options"), [("swiglu", {}), ("geglu", {}), ("geglu", {"approximate": "tanh"})])
def test_gated_activations(name, options, dtypes):
    gate, up = 3 * randn(5, 48, dtype=dtypes[0])[:, :24], randn(24, 5, dtype=dtypes[1]).T
    assert_as_eager(name, {"gate": gate, "up": up} | options)


@pytest.mark.parametrize(
    ("rows", "activation", "frozen"),
    [((2, 3), "swiglu", []), ((), "geglu", ["weight"]), ((4,), "geglu_tanh", ["gate", "bias"]), ((0,), "swiglu", [])],
)
def test_glu_linear(rows, activation, frozen):
    given = {"gate": randn(*rows, 16), "up": randn(*rows, 16), "weight": randn(5, 16), "bias": randn(5)}
    assert_as_eager("glu_linear", given | {"activation": activation}, frozen)


def test_glu_linear_saves_only_its_inputs():
    inputs, saved = [randn(4, 16).requires_grad_() for _ in range(3)], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), lambda x: x):
        layer("glu_linear")(*inputs, None, "swiglu")
    assert saved == [x.data_ptr() for x in inputs]


@pytest.mark.parametrize(
    ("shape", "dtype", "activation", "gate_first"),
    [((2, 3, 32), BF16, "swiglu", True), ((3, 10), FP32, "geglu", False), ((6,), FP64, "geglu_tanh", True)],
)
def test_merged_gate_and_up(shape, dtype, activation, gate_first):
    given = {"gate_up": 3 * randn(*shape, dtype=dtype), "activation": activation, "gate_first": gate_first}
    assert_as_eager("merged_glu", given)
    assert tw.report().ran == {"tilewright::activate": 1, "tilewright::activate_backward": 1}
    assert_as_eager("merged_glu_linear", given | {"weight": randn(5, shape[-1] // 2, dtype=dtype), "bias": None})


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu", "relu", "relu2", "quick_gelu"])
def test_activations_with_no_gate(activation):
    for dtype in (BF16, FP64):
        assert_as_eager("activate", {"x": 3 * randn(24, 5, dtype=dtype).T, "activation": activation})
    edges = {"x": tensor([0.0, -0.0, 1e-30, 20, -20, 1e4, -1e4, 1e12, -1e12, torch.nan]), "activation": activation}
    ours, stock = (both_ways(function, edges) for function in (layer("activate"), eager_layers.activate))
    torch.testing.assert_close(ours, stock, equal_nan=True)


@pytest.mark.parametrize(
    ("rows", "frozen"), [((2, 3), []), ((), ["weight"]), ((4,), ["x", "bias"]), ((4,), ["x", "weight"]), ((0,), [])]
)
def test_activation_linear_with_a_transposed_weight(rows, frozen):
    given = {"x": randn(*rows, 16), "weight": randn(16, 5).T, "bias": randn(5), "activation": "gelu_tanh"}
    found = assert_as_eager("activation_linear", given, frozen)
    assert all(x.stride() == (1, 5) for x in found if x.shape == (5, 16))


@pytest.mark.parametrize(("name", "activation"), [("activation_linear", "relu2"), ("merged_glu_linear", "swiglu")])
def test_the_activation_is_not_saved(name, activation):
    inputs, saved = [randn(4, 16).requires_grad_(), randn(4, 8 if "glu" in name else 16).requires_grad_()], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), lambda x: x):
        layer(name)(*inputs, None, activation)
    assert saved == [x.data_ptr() for x in inputs]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: layer("merged_glu")(x[:, :3], "swiglu"), r"2 \* width\], not \[2, 3\]"),
        (lambda x: layer("merged_glu")(x, "silu"), "one of swiglu, .*not 'silu'"),
        (lambda x: layer("activate")(x, "swiglu"), "one of relu, .*not 'swiglu'"),
        (lambda x: tw.nn.swiglu(x, x[0]), "up must have the shape of gate"),
        (lambda x: tw.nn.geglu(x, x, "fast"), "not 'fast'"),
        (lambda x: layer("glu_linear")(x, x, x, None, "silu"), "not a gated activation"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call(randn(2, 4))
