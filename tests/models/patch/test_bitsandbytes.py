"""A patched model with bitsandbytes' 4-bit layers, against the same model unpatched."""

import copy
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
    plain_attention,
)
from support.generation import assert_as_stock
from support.packed_models import assert_batches_as_stock, assert_rehearsed, bnb_model

import tilewright as tw
from tilewright.models.patch import bnb_layers
from tilewright.operators import lora

bnb = pytest.importorskip("bitsandbytes")
peft = pytest.importorskip("peft")
BF16, FP32 = torch.bfloat16, torch.float32


@pytest.fixture(autouse=True)
def uncompiled():
    """bitsandbytes' kernels for the CPU use torch.compile."""
    with torch.compiler.set_stance("force_eager"):
        yield


def twins(**options):
    tw.patch(model := bnb_model(**options))
    return model, bnb_model(**options)


def qlora(model, prepares=False, **changes):
    model.config.use_cache = False
    model = peft.prepare_model_for_kbit_training(model) if prepares else model
    options = {"r": 4, "target_modules": "all-linear", "lora_dropout": 0.25, "init_lora_weights": False} | changes
    torch.manual_seed(1)
    return peft.get_peft_model(model, peft.LoraConfig(**options)).train()


def step(model):
    torch.manual_seed(2)
    return loss_and_gradients(model) | {"random": torch.rand(3, device=DEVICE)}


def reasons():
    found = {reason for calls in tw.report().modules.values() for reason in calls.reasons}
    return {reason for reason in found if reason[:4] not in ("loss", "mask")}


def down_proj(model):
    return model.model.layers[0].mlp.down_proj


@pytest.mark.parametrize("options", [{}, {"compress_statistics": False}, {"quant_storage": BF16}])
def test_the_weight_is_bitsandbytes_own_memory_and_has_its_values(options):
    layer = down_proj(bnb_model(**options))
    (weight, _), state = bnb_layers.nf4_layer(layer), layer.weight.quant_state
    assert (weight.values.data_ptr(), weight.scales.data_ptr()) == (layer.weight.data_ptr(), state.absmax.data_ptr())
    torch.testing.assert_close(weight.dequantize(FP32), bnb.functional.dequantize_4bit(layer.weight.data, state))
    assert bnb_layers.nf4_layer(layer)[0].outer_scales is weight.outer_scales


@pytest.mark.oldest_transformers
@pytest.mark.parametrize("family", ["qwen3", "llama"])
def test_a_step_in_float32_is_stocks_with_its_dropout(family):
    model, stock = map(qlora, twins(family=family))
    assert_close(step(model), step(stock))
    assert not reasons() and layers_that_ran() >= {"lora_gradients", "glu"}


@pytest.mark.parametrize(("prepares", "autocast"), [(True, True), (True, False), (False, True), (False, False)])
def test_qlora_in_bfloat16_is_no_worse_and_its_checkpoint_replays(prepares, autocast, monkeypatch):
    monkeypatch.setattr(lora, "_MOST_PACKED_ROWS", 0)
    model, stock = [qlora(bnb_model(dtype=BF16), prepares) for _ in range(2)]
    twin = copy.deepcopy(stock).float()
    for layer in filter(bnb_layers.is_bnb_layer, twin.modules()):
        layer.compute_dtype = FP32
    tw.patch(model)
    model.gradient_checkpointing_enable()
    exact = step(twin)
    tw.report(reset=True)
    with torch.autocast(DEVICE, BF16, autocast):
        found = step(model)
        with plain_attention():
            expected = step(stock)
    assert_no_worse(found, expected, exact)
    # On a GPU a dropout's mask depends on its dtype, so the twin's may be others. Stock's must not be.
    assert all((found[name] - x).norm() <= x.norm() / 5 for name, x in expected.items())
    assert {name: x.dtype for name, x in found.items()} == {name: x.dtype for name, x in expected.items()}
    assert not reasons() and tw.report().modules["checkpoint"][1:3] == (1, 0)
    assert tw.report().ran["tilewright::lora_gradients"] == 4


@pytest.mark.parametrize("prepares", [False, True])
def test_masks_are_drawn_for_the_dtypes_that_pefts_dropout_gets_under_autocast(prepares, monkeypatch):
    """On a GPU they depend on it. PEFT asks only whether CUDA's autocast is on."""
    model, stock = [qlora(bnb_model(dtype=BF16), prepares) for _ in range(2)]
    tw.patch(model)
    expected = []
    for dropout in [x for x in stock.modules() if type(x) is torch.nn.Dropout]:
        dropout.register_forward_pre_hook(lambda module, args: expected.append(args[0].dtype))
    real = torch.is_autocast_enabled
    monkeypatch.setattr(torch, "is_autocast_enabled", lambda device=DEVICE: real(device))
    with torch.autocast(DEVICE, BF16), mock.patch.object(lora, "draw_masks", wraps=lora.draw_masks) as draw:
        model(**padded_batch()), stock(**padded_batch())
    assert [dtype for (_, dtype, rates), _ in draw.call_args_list for _ in rates] == expected and BF16 in expected


@pytest.mark.parametrize(("dtype", "compute_dtype"), [(FP32, BF16), (BF16, FP32), (BF16, None)])
def test_an_mlp_keeps_bitsandbytes_dtypes_and_rounding(dtype, compute_dtype):
    mlps = [each.model.layers[0].mlp for each in twins(family="llama", dtype=dtype, compute_dtype=compute_dtype)]
    x = torch.randn(3, 64, dtype=dtype, device=DEVICE)
    with torch.no_grad():
        found, expected = [mlp(x) for mlp in mlps]
    torch.testing.assert_close(found, expected, rtol=2**-6, atol=2**-6 * expected.abs().max().item())
    assert torch.equal(found, found.to(BF16).to(dtype)) and any("pack" in name for name in layers_that_ran())
    assert len({(mlp.up_proj.compute_dtype, mlp.up_proj.bias.dtype) for mlp in mlps}) == 1


def replace_scales(model):
    state = down_proj(model).weight.quant_state
    state.absmax = state.absmax.flip(0)


def replace_values(model):
    down_proj(model).weight.data = down_proj(model).weight.data.flip(0)


CHANGES = [
    lambda model: None,
    replace_scales,
    replace_values,
    lambda model: down_proj(model).weight.quant_state.state2.absmax.mul_(4),
    lambda model: setattr(down_proj(model).weight.quant_state, "offset", torch.tensor(0.5, device=DEVICE)),
]


@pytest.mark.oldest_transformers
def test_generate_is_replayed_and_no_change_meets_a_stale_step():
    models = [each.eval() for each in twins()]
    for change in CHANGES:
        for each in models:
            change(each)
        assert_as_stock(*models, max_new_tokens=2)


def test_nothing_keeps_replaced_tensors_alive():
    model = twins()[0].eval()
    with tw.enabled(device=DEVICE, include=["mm"]):
        model.generate(**padded_batch(), max_new_tokens=2)
    layer = down_proj(model)
    storages = [weakref.ref(x.untyped_storage()) for x in bnb_layers.nf4_layer(layer)[0][:3]]
    layer.weight, layer.quant_state = down_proj(bnb_model()).weight, None
    tw.patch(model).free_graphs()
    gc.collect()
    assert [ref() for ref in storages] == [None] * 3


def test_continuous_batching():
    assert_batches_as_stock(*[each.eval() for each in twins()])


@pytest.mark.parametrize("training", [False, True])
def test_warm_and_the_workers_rehearse_the_packed_products(training):
    assert_rehearsed(bnb_model(dtype=BF16), training)


def test_verify_accepts_a_prepared_model():
    tw.patch(model := qlora(bnb_model(dtype=BF16), prepares=True, lora_dropout=0.0))
    with tw.verify(device=DEVICE, include=[]):
        step(model)
    assert "lora_gradients" in layers_that_ran()


def test_a_layer_whose_parent_is_not_patched_is_served_alone():
    model, stock = [torch.nn.ModuleList([down_proj(bnb_model(family="llama"))]) for _ in range(2)]
    assert tw.patch(model).changed == {"0": "NF4"}
    stock.requires_grad_(False)  # bitsandbytes raises for a bias's gradient if x is one vector
    x = torch.randn(128, device=DEVICE, requires_grad=True)
    found, expected = [(y := each[0](x), *torch.autograd.grad(y.square().sum(), x)) for each in (model, stock)]
    assert_close(found, expected)
    assert any("pack" in name for name in layers_that_ran())


def test_fp4_is_left_with_a_reason():
    models = [each.eval() for each in twins(quant_type="fp4")]
    why = "its weight is FP4, and only NF4 is served"
    assert tw.patch(models[0]).left["model.layers.0.mlp.up_proj"] == why
    assert_close(*[each(**padded_batch()).logits[0] for each in models])
    assert reasons() == {f"packed layer: {why}"}
    assert_as_stock(*models, f"a Linear4bit runs bitsandbytes' code, since {why}")


def test_a_forward_that_is_not_plain_nf4_fails_the_probe(monkeypatch):
    layer, real = down_proj(bnb_model()), bnb.matmul_4bit
    bnb_layers._obstacle_in_class.cache_clear()
    monkeypatch.setattr(bnb, "matmul_4bit", lambda *args, **kwargs: real(*args, **kwargs) * 1.25)
    reason = bnb_layers.obstacle(layer)
    bnb_layers._obstacle_in_class.cache_clear()
    assert reason == "bitsandbytes' forward is not plain NF4 (its results differ)"
