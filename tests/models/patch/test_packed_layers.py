"""A patched model with packed linear layers, against a stock one with the weights that they stand for."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from support import DEVICE
from support.families import (
    assert_close,
    assert_no_worse,
    layers_that_ran,
    loss_and_gradients,
    padded_batch,
    stock_model,
)
from support.generation import assert_as_stock, logits_of
from support.packed_models import SIZES, assert_batches_as_stock, assert_rehearsed, int4_twins

import tilewright as tw
from tilewright.models import prefetch_tasks
from tilewright.models.patch import layer_groups
from tilewright.models.patch.prefetch import blueprint_of
from tilewright.operators import joint_linears, lora

# Rounding must not choose the next token.
FORCED = {"logits_processor": [lambda ids, scores: scores.index_fill(1, ids[0, :1], 1e4)], "max_new_tokens": 2}


def with_lora(models, **changes):
    peft = pytest.importorskip("peft")
    options = {"r": 4, "target_modules": "all-linear", "lora_dropout": 0.25, "init_lora_weights": False} | changes
    for model in models:
        torch.manual_seed(1)
        yield peft.get_peft_model(model, peft.LoraConfig(**options)).train()


def step(model):
    torch.manual_seed(2)
    return loss_and_gradients(model)


def reasons():
    found = {reason for calls in tw.report().modules.values() for reason in calls.reasons}
    return {reason for reason in found if reason[:4] not in ("loss", "mask")}


def ran_packed(ran):
    return any("pack" in name for name in ran)


@pytest.mark.parametrize("family", ["llama", "phi3"])
def test_gradients_pass_through_frozen_weights_to_norms_and_biases(family):
    model, stock = int4_twins(family, use_cache=False)
    tw.patch(model)
    model.gradient_checkpointing_enable()
    assert_close(step(model.train()), step(stock.train()))
    assert not reasons() and ran_packed(layers_that_ran())


@pytest.mark.parametrize(
    ("most_rows", "changes"),
    [
        pytest.param(0, {}, marks=pytest.mark.oldest_transformers),
        (0, {"target_modules": ["v_proj", "up_proj"], "bias": "all"}),
        (256, {"target_modules": ["v_proj", "up_proj"]}),
    ],
)
def test_a_lora_step_is_stocks_and_its_checkpoint_replays(most_rows, changes, monkeypatch):
    monkeypatch.setattr(lora, "_MOST_PACKED_ROWS", most_rows)
    model, stock = with_lora(int4_twins(use_cache=False), **changes)
    tw.patch(model)
    model.gradient_checkpointing_enable()
    assert_close(step(model), step(stock))
    assert not reasons() and tw.report().modules["checkpoint"][1:3] == (1, 0)
    assert "lora_gradients" in (ran := layers_that_ran()) and ran_packed(ran)


def test_lora_under_autocast():
    model, stock = with_lora(int4_twins("qwen3", use_cache=False))
    tw.patch(model)
    exact = step(stock)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_no_worse(step(model), step(stock), exact)
    assert not reasons() and ran_packed(layers_that_ran())


def test_no_unpacked_weight_is_kept_and_a_held_loss_keeps_no_packed_one(monkeypatch):
    monkeypatch.setattr(lora, "_MOST_PACKED_ROWS", 0)
    (model,), unpacked, real = with_lora(int4_twins(use_cache=False)[:1], target_modules=["q_proj"]), [], lora.dense
    monkeypatch.setattr(lora, "dense", lambda *args: unpacked.append(weakref.ref(x := real(*args))) or x)
    tw.patch(model)
    loss = model(**padded_batch(), labels=padded_batch()["input_ids"]).loss
    assert len(unpacked) == 3 and not any(ref() is not None for ref in unpacked)
    loss.backward()
    packed = [weakref.ref(x) for name, x in model.named_parameters() if name.endswith("weight_values")]
    del model
    gc.collect()
    assert len(packed) == 7 and not any(ref() is not None for ref in packed)


def test_a_checkpoint_sees_that_a_packed_weight_was_written():
    model, _ = int4_twins(use_cache=False)
    tw.patch(model)
    model.train().gradient_checkpointing_enable()
    loss = model(**padded_batch(), labels=padded_batch()["input_ids"]).loss
    model.model.layers[0].mlp.up_proj.packed.values.zero_()
    loss.backward()
    assert reasons() == {"it ran again in Python, since a tensor that it read has changed or moved"}


def test_a_hooked_layer_is_called_and_a_plain_neighbour_is_served():
    model, stock = int4_twins()
    model.model.layers[0].mlp.up_proj = stock.model.layers[0].mlp.up_proj
    tw.patch(model)
    for each in (model, stock):
        each.model.layers[0].self_attn.k_proj.register_forward_hook(lambda module, args, result: result * 2)
    assert_close(*[each(**padded_batch()).logits[0] for each in (model, stock)])
    assert reasons() == {"packed layer: it has a hook, or its forward was replaced"}


def test_a_decode_step_joins_its_products_as_a_plain_model_does(monkeypatch):
    model, _ = int4_twins("qwen3", torch.bfloat16)
    tw.patch(model)
    project = mock.Mock(wraps=layer_groups.packed_project)
    for module in (layer_groups, joint_linears):
        monkeypatch.setattr(module, "packed_project", project)
    with tw.enabled(device=DEVICE, include=["mm"]), torch.no_grad():
        model(torch.tensor([[5]], device=DEVICE))
    forms = [(len(args[1]), args[2][0] is not None, args[3:]) for args, _ in project.call_args_list]
    assert forms == [(3, False, ()), (1, False, ()), (2, False, ("swiglu",)), (1, True, (None,))]


@pytest.mark.oldest_transformers
def test_generate_is_replayed_and_sees_new_scales():
    model, stock = [each.eval() for each in int4_twins("qwen3")]
    tw.patch(model)
    assert_as_stock(model, stock)
    scales = model.model.layers[0].mlp.down_proj.weight_scales
    scales.data = (scales.view(torch.float16) * 2).view(scales.dtype)
    stock.model.layers[0].mlp.down_proj.weight.mul_(2)
    assert_as_stock(model, stock)


@pytest.mark.parametrize("adapts", [False, True])
def test_generate_in_bfloat16_with_fused_products(adapts):
    models = int4_twins("qwen3", torch.bfloat16)
    model, stock = [each.eval() for each in (with_lora(models) if adapts else models)]
    tw.patch(model)
    with tw.enabled(device=DEVICE, include=["mm"]):
        found = logits_of(model, **FORCED)
    assert not reasons() and tw.report().modules["generate"].fused == 1
    expected = logits_of(stock, **FORCED)
    assert_no_worse({"logits": found}, {"logits": expected}, {"logits": logits_of(stock.float(), **FORCED)})


@pytest.mark.oldest_transformers
def test_continuous_batching():
    model, stock = [each.eval() for each in int4_twins("qwen3")]
    tw.patch(model)
    assert_batches_as_stock(model, stock)


def test_verify_accepts_a_step_in_bfloat16():
    model, _ = int4_twins("qwen3", torch.bfloat16)
    tw.patch(model)
    with tw.verify(device=DEVICE, include=[]):
        model(**padded_batch())
    assert ran_packed(layers_that_ran())


def test_a_compiled_model_calls_its_packed_layers():
    model, stock = int4_twins(use_cache=False)
    tw.patch(model)
    x = torch.randn(3, 64, device=DEVICE)
    mlp = torch.compile(model.model.layers[0].mlp, backend="aot_eager", fullgraph=True)
    assert_close(mlp(x), stock.model.layers[0].mlp(x))


@pytest.mark.parametrize("training", [False, True])
def test_warm_and_the_workers_rehearse_the_packed_products(training):
    assert_rehearsed(int4_twins("qwen3", torch.bfloat16)[0], training)


def test_a_workers_model_has_the_packed_experts_of_a_loaded_one(tmp_path):
    stock_model("qwen3_moe", moe_intermediate_size=64, **SIZES).save_pretrained(tmp_path)
    model = tw.load(tmp_path, quantize="int4", dtype=torch.bfloat16, device_map=DEVICE)
    twin = prefetch_tasks._model(blueprint_of(model, fuse_loss=True))
    layouts = [{name: (x.shape, x.dtype) for name, x in each.named_parameters()} for each in (model, twin)]
    assert layouts[0] == layouts[1] and any("experts.down_proj_values" in name for name in layouts[0])
    assert_rehearsed(model, training=False)
