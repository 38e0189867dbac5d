"""`patch(fp8=True)`, on models whose layers count as large."""

import copy
import pickle

import pytest
import torch
from support import DEVICE, current_device, randn, with_target
from support.experts import random_ids
from support.families import (
    generated_logits,
    layers_that_ran,
    loss_and_gradients,
    padded_batch,
    plain_attention,
    stock_model,
)
from torch import nn

import tilewright as tw
from tilewright import targets
from tilewright.models import prefetch_tasks, rehearsal
from tilewright.models.patch import fp8
from tilewright.models.patch.prefetch import blueprint_of
from tilewright.runtime.switch import expected_policy

pytestmark = pytest.mark.skipif(not current_device().target.gemm.fp8_dtypes, reason="needs FP8")
FUSED = {"fp8_quantize", "fp8_quantize_activation", "fp8_quantize_activation_backward", "fp8_product"}
QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture(autouse=True)
def small_layers_gain(monkeypatch):
    monkeypatch.setattr(fp8, "LEAST_SIZE", 6)
    monkeypatch.setattr(fp8, "LEAST_ROWS", 8)
    monkeypatch.setattr(fp8, "LEAST_ROWS_PER_EXPERT", 1)


def twins(family="qwen3", **changes):
    stock = stock_model(family, initializer_range=0.05, **changes).train()
    model = copy.deepcopy(stock)
    return model, stock, tw.patch(model, fp8=True)


def assert_near(found, expected):
    """An e4m3 value is off by 3% on average, and a gradient passes through a dozen of them."""
    assert found.keys() == expected.keys()
    for name, x in expected.items():
        assert found[name].dtype is x.dtype and (found[name] - x).norm() <= 0.25 * x.norm() + 1e-6, name


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt_neox", "qwen3_moe", "gpt_oss"])
@pytest.mark.share(2)
def test_a_step_is_near_stocks_and_fuses_the_activation(family):
    model, stock, _ = twins(family)
    found = loss_and_gradients(model)
    assert layers_that_ran() & {*FUSED, "glu", "activate", "experts"} == FUSED
    assert_near(found, loss_and_gradients(stock))
    assert_equal(model.state_dict(), stock.state_dict())


def test_layers_of_one_input_share_its_quantisation_and_its_gradients_product():
    loss_and_gradients(twins()[0])
    report = tw.report()
    assert report.ran["tilewright::fp8_product"] == 7 + 7 + 4
    assert report.ran["tilewright::fp8_quantize"] == 3 + 4 + 3  # inputs, weights and gradients
    assert report.modules[QUERY].fused == 1


def test_the_report_says_what_is_left(monkeypatch):
    monkeypatch.setattr(fp8, "LEAST_SIZE", 12)
    model, stock, patch = twins("qwen3_moe", moe_intermediate_size=16, num_key_value_heads=1, head_dim=16)
    assert patch.changed[QUERY] == "FP8 products, in training"
    assert patch.left["model.layers.0.self_attn.k_proj"] == "it is too small to gain from FP8"
    assert patch.changed["model.layers.0.mlp.experts"] == "experts; not FP8: they are too small to gain"
    assert patch.left["lm_head"] == "the head does not train in FP8"
    assert_near(loss_and_gradients(model), loss_and_gradients(stock))


def test_few_rows_stay_as_they_were(monkeypatch):
    monkeypatch.setattr(fp8, "LEAST_ROWS", 11)
    monkeypatch.setattr(fp8, "LEAST_ROWS_PER_EXPERT", 11)
    model, stock, _ = twins("qwen3_moe")
    torch.testing.assert_close(loss_and_gradients(model), loss_and_gradients(stock), rtol=1e-3, atol=1e-4)
    modules = tw.report().modules
    assert modules[QUERY].reasons == {"FP8: a call of under 11 rows gains nothing": 1}
    assert "11 rows for each expert" in str(modules["model.layers.0.mlp.experts"].reasons)
    assert not layers_that_ran() & FUSED


def test_generation_is_that_without_fp8():
    model, stock, _ = twins()
    tw.patch(stock)
    with tw.enabled(mode="all", include="mm", device=DEVICE):
        found, ran = generated_logits(model, **padded_batch()), layers_that_ran()
        assert_equal(found, generated_logits(stock, **padded_batch()))
    assert ran == layers_that_ran()


def test_undo_and_patching_again_turn_it_off():
    model, stock, patch = twins("qwen3_moe")
    patch.undo()
    assert not any("forward" in vars(module) for module in model.modules())
    tw.patch(model, fp8=True)
    assert fp8.has_fp8(copy.deepcopy(model)) and not fp8.has_fp8(pickle.loads(pickle.dumps(model)))
    assert repr(tw.patch(model)) == repr(tw.patch(stock))
    assert_equal(loss_and_gradients(model), loss_and_gradients(stock))


def test_a_chip_without_fp8_is_refused_before_anything_changes():
    model = stock_model()
    with with_target(targets.named("a100")), pytest.raises(RuntimeError, match="FP8 matrix instructions, and sm80"):
        tw.patch(model, fp8=True)
    with pytest.raises(TypeError, match="fp8 must be True or False"):
        tw.patch(model, fp8="no")
    assert not any("forward" in vars(module) for module in model.modules())


def test_autocast_keeps_float32_gradients():
    model, stock, _ = twins()
    with torch.autocast(DEVICE, torch.bfloat16):
        found = loss_and_gradients(model)
        with plain_attention():
            assert_near(found, loss_and_gradients(stock))
    assert layers_that_ran() >= FUSED


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "qwen3_moe"])
@pytest.mark.share(1)
def test_checkpointing_changes_no_bit(family):
    model = twins(family, use_cache=False)[0]
    expected, products = loss_and_gradients(model), tw.report(reset=True).ran["tilewright::fp8_product"]
    model.gradient_checkpointing_enable()
    assert_equal(loss_and_gradients(model), expected)
    report = tw.report()
    assert not report.modules["checkpoint"].reasons
    # The last product is repeated only if a norm follows it.
    assert report.ran["tilewright::fp8_product"] - products == {"qwen3": 6, "gemma2": 7, "qwen3_moe": 6}[family]


def test_a_frozen_weight_gets_no_product():
    model, stock, _ = twins()
    for each in (model, stock):
        each.requires_grad_(False).model.embed_tokens.requires_grad_()
    assert_near(loss_and_gradients(model), loss_and_gradients(stock))
    assert tw.report().ran["tilewright::fp8_product"] == 7 + 4


def test_a_layer_with_a_hook_is_called_and_still_in_fp8():
    model, stock, _ = twins()
    for each in (model, stock):
        for name in (QUERY, "model.layers.0.mlp.up_proj"):
            each.get_submodule(name).register_forward_hook(lambda module, args, result: result.mul_(-2))
    assert_near(loss_and_gradients(model), loss_and_gradients(stock))
    assert tw.report().modules[QUERY].fused == 1


def test_layers_with_adapters_are_left():
    peft = pytest.importorskip("peft")
    model = peft.get_peft_model(stock_model(), peft.LoraConfig(target_modules=["q_proj"])).train()
    patch = tw.patch(model, fp8=True)
    assert patch.left[f"base_model.model.{QUERY}.base_layer"] == "a layer with LoRA adapters does not train in FP8"
    assert loss_and_gradients(model)["loss"].isfinite() and layers_that_ran() >= FUSED


def test_torch_compile_keeps_fp8(slow):
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 16, bias=False)).to(DEVICE)
    tw.patch(model, fp8=True)
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows in (9, 140):
        x = torch.randn(rows, 16, device=DEVICE, requires_grad=True)
        assert_equal(*[torch.autograd.grad(f(x).sin().sum(), [x, *model.parameters()]) for f in (compiled, model)])


def test_torch_compile_keeps_experts_in_fp8():
    experts = twins("qwen3_moe")[0].model.layers[0].mlp.experts
    x, weights, ids = randn(6, 32).requires_grad_(), randn(6, 2).requires_grad_(), random_ids(6, 2, 4)
    leaves, compiled = [x, weights, *experts.parameters()], torch.compile(experts, fullgraph=True, backend="aot_eager")
    assert_equal(*[torch.autograd.grad(f(x, ids, weights).sum(), leaves) for f in (compiled, experts)])


def test_verify_checks_the_operators_and_not_the_modules():
    model = twins("qwen3_moe")[0].bfloat16()
    with tw.verify(mode="all", include=(), device=DEVICE) as verified:
        loss_and_gradients(model)
    assert {f"tilewright::{name}" for name in FUSED} <= verified.agreed.keys()
    assert "a patched module trains in FP8, and stock does not" in verified.unchecked


def test_the_compile_workers_model_trains_in_fp8():
    model, target = twins("qwen3_moe")[0], targets.named("h100")
    twin = prefetch_tasks._model(blueprint_of(model, True))
    calls = rehearsal.trace(twin, next(rehearsal.runs_of(twin, True, 64, 2048)), target, expected_policy())
    assert {f"tilewright::{name}" for name in (*FUSED, "fp8_pad_slots")} <= {call.op for call in calls}
