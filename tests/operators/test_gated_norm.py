"""The gated RMSNorm against transformers' module."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import ON_GPU, randn
from support.delta_net import assert_near_exact

from tilewright.operators.gated_norm import gated_rms_norm

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ours = partial(gated_rms_norm, eps=1e-6)


def plain(x, gate, weight, activation):
    return F.rms_norm(x, weight.shape, weight, 1e-6) * getattr(F, activation)(gate)


@pytest.mark.parametrize(
    ("dtype", "shape", "activation", "frozen"),
    [
        (BF16, (20000 if ON_GPU else 2100, 128), "silu", []),  # enough rows for the row kernel to sum the columns
        (FP16, (2, 3, 20), "sigmoid", []),
        (FP32, (7,), "silu", []),
        (FP32, (3, 16), "silu", ["weight"]),
    ],
)
def test_results_and_gradients(dtype, shape, activation, frozen):
    given = {"x": randn(*shape, dtype=dtype), "gate": 3 * randn(*shape, dtype=dtype), "activation": activation}
    assert_near_exact(ours, plain, given | {"weight": randn(shape[-1], dtype=dtype)}, dtype, frozen, 2)


def test_a_zero_row_and_saturated_gates():
    given = {"x": randn(3, 16), "gate": 1e4 * randn(3, 16), "weight": randn(16), "activation": "silu"}
    given["x"][1] = 0
    assert_near_exact(ours, plain, given, FP32)


@pytest.mark.parametrize("weight_dtype", [BF16, FP32])
def test_it_rounds_as_transformers_does(weight_dtype):
    module = pytest.importorskip("transformers.models.qwen3_next.modeling_qwen3_next").Qwen3NextRMSNormGated(128)
    x, gate, module.weight.data = randn(16, 128, dtype=BF16), randn(16, 128, dtype=BF16), randn(128, dtype=weight_dtype)
    assert (ours(x, gate, module.weight) != module(x, gate)).float().mean() < 0.005


def test_bad_input_is_named():
    with pytest.raises(ValueError, match="gate must have the shape of x"):
        ours(randn(2, 8), randn(8), randn(8))
    with pytest.raises(ValueError, match="'silu' or 'sigmoid'"):
        ours(randn(2, 8), randn(2, 8), randn(8), activation="relu")
