"""A patched model of each family gives stock's answers, on our kernels."""

from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, ON_GPU, ours
from support.families import (
    FAMILIES,
    assert_close,
    assert_no_worse,
    generated_logits,
    layers_that_ran,
    loss_and_gradients,
    padded_batch,
    stock_model,
    twins,
)
from support.moe_models import tokens

import tilewright as tw

transformers = pytest.importorskip("transformers")
WITH_EXPERTS = ("mixtral", "qwen3_moe", "gpt_oss")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_training_step_on_a_padded_batch(family):
    model, stock = twins(family, **{"output_router_logits": True} if family in WITH_EXPERTS else {})
    expected = loss_and_gradients(stock)
    assert not layers_that_ran()
    assert_close(loss_and_gradients(model), expected)
    feed_forward = {"route", "experts"} if family in WITH_EXPERTS else {"glu"}
    assert {"rms_norm", "rope", "attention", "cross_entropy", *feed_forward} <= layers_that_ran()


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.share(4)
def test_generate(family):
    model, stock = twins(family)
    expected = generated_logits(stock, input_ids=tokens())
    with ours(include=None if ON_GPU else "mm"):
        assert_close(generated_logits(model, input_ids=tokens()), expected)
    assert {"project", "rms_norm", "rope", "attention"} <= layers_that_ran()


@pytest.mark.parametrize(
    ("family", "padded", "cache"), [("llama", False, "static"), ("llama", True, "static"), ("gpt_oss", True, None)]
)
def test_generate_with_padding_or_a_static_cache(family, padded, cache):
    model, stock = twins(family)
    inputs = (padded_batch() if padded else {"input_ids": tokens()}) | {"cache_implementation": cache}
    assert_close(*(generated_logits(m, **inputs, disable_compile=True) for m in (model, stock)))
    assert "attention" in layers_that_ran()


@pytest.mark.parametrize("family", ["llama", "gemma", "gpt_oss"])
@torch.no_grad()
def test_in_bf16_the_error_is_no_worse_than_stocks(family):
    model, stock = (m.bfloat16() for m in twins(family, num_experts_per_tok=4))  # so that no rounding picks an expert
    with ours(include=None if ON_GPU else "mm"):
        actual = model(tokens()).logits
    expected, exact = stock(tokens()).logits, stock.float()(tokens()).logits
    assert actual.dtype is torch.bfloat16 and (actual - exact).norm() <= 1.5 * (expected - exact).norm()


def test_autocast():
    model, stock = twins("qwen3")
    with torch.autocast(DEVICE, torch.bfloat16):
        actual, expected = loss_and_gradients(model), loss_and_gradients(stock)
    assert "attention" in layers_that_ran()
    assert_no_worse(actual, expected, loss_and_gradients(stock))


def test_autocast_around_the_backward_alone():
    def gradients(model, enabled=True):
        model.zero_grad()
        loss = model(tokens(), labels=tokens()).loss
        with torch.autocast(DEVICE, torch.bfloat16, enabled):
            loss.backward()
        return {name: x.grad for name, x in model.named_parameters()}

    model, stock = twins("mistral")
    assert_no_worse(gradients(model), gradients(stock), gradients(stock, enabled=False))


@pytest.mark.parametrize(
    ("family", "inputs"),
    [
        ("llama", lambda: {"position_ids": torch.tensor([[0, 1, 0, 1, 2]], device=DEVICE), "use_cache": False}),
        ("llama", lambda: {"is_causal": False}),
        ("gpt_oss", lambda: {"attention_mask": torch.randn(1, 1, 5, 5, device=DEVICE)}),
    ],
    ids=["packed sequences", "bidirectional", "a mask that is a bias"],
)
@torch.no_grad()
def test_other_masks(family, inputs):
    model, stock, inputs = *twins(family), inputs()
    assert_close(model(tokens(), **inputs).logits, stock(tokens(), **inputs).logits)
    assert "attention" in layers_that_ran()


@torch.no_grad()
def test_one_position_for_every_token():
    position = torch.tensor([[3]], device=DEVICE)
    assert_close(*(model(tokens(), position_ids=position).logits for model in twins()))


@pytest.mark.parametrize("family", FAMILIES)
def test_every_layer_of_a_family_is_changed(family):
    result = tw.patch(stock_model(family))
    assert set(result.left) <= {"model", "model.embed_tokens", "model.rotary_emb", "model.layers.0.mlp"}
    assert ("model.layers.0.mlp" if family not in WITH_EXPERTS else "model.layers.0.mlp.experts") in result.changed


def test_the_result_prints_a_table():
    assert [line.split(None, 3) for line in repr(tw.patch(stock_model(hidden_act="tanh"))).splitlines()[1:]] == [
        ["changed", "1", "LlamaForCausalLM", "linear cross-entropy, in training"],
        ["changed", "1", "LlamaModel", "lazy mask"],
        ["changed", "1", "LlamaDecoderLayer", "residual and norm"],
        ["changed", "1", "LlamaAttention", "rotary embedding, attention"],
        ["changed", "3", "LlamaRMSNorm", "RMSNorm"],
        ["left", "1", "Embedding", "there is no fused form of it"],
        ["left", "1", "LlamaMLP", "there is no fused form of it"],
        ["left", "3", "Linear", "there is no fused form of it"],
        ["left", "1", "Tanh", "there is no fused form of it"],
        ["left", "1", "LlamaRotaryEmbedding", "there is no fused form of it"],
    ]


def test_a_model_with_nothing_to_change_says_so():
    result = tw.patch(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    assert (result.changed, result.left) == ({}, {"0": "there is no fused form of it"})


def test_what_is_not_a_model_is_refused():
    with pytest.raises(TypeError, match=r"Pass its `\.model`"):
        tw.patch(SimpleNamespace(model=torch.nn.ReLU()))  # as a pipeline or a trainer holds it
    with pytest.raises(TypeError, match=r"takes a loaded model.*not str"):
        tw.patch("meta-llama/Llama-3.2-1B")
