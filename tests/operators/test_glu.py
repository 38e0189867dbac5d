"""The gated activations against their eager formulas."""

import pytest
import torch
from support import randn
from support.layers import assert_as_eager, layer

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
    ("call", "message"),
    [
        (lambda x: tw.nn.swiglu(x, x[0]), "up must have the shape of gate"),
        (lambda x: tw.nn.geglu(x, x, "fast"), "not 'fast'"),
        (lambda x: layer("glu_linear")(x, x, x, None, "silu"), "not a gated activation"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        call(randn(2, 4))
