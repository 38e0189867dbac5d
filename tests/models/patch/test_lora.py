"""PEFT's adapters on a patched model, against the same adapters on a stock one."""

import copy

import pytest
import torch
from support import DEVICE, ours
from support.families import assert_close, assert_no_worse, layers_that_ran, loss_and_gradients, stock_model

import tilewright as tw

peft = pytest.importorskip("peft")
Q_PROJ = "base_model.model.model.layers.0.self_attn.q_proj"
EXPERTS = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"], "lora_dropout": 0}


def config(**changes):
    usual = {"r": 4, "target_modules": "all-linear", "lora_dropout": 0.25, "init_lora_weights": False}
    return peft.LoraConfig(**usual | changes)


def twins(family="llama", patch_first=False, dtype=torch.float32, **changes):
    stock = stock_model(family, use_cache=False, **{"attn_pdrop": 0.0} if family == "gpt2" else {}).to(dtype)
    models = [copy.deepcopy(stock), stock]
    if patch_first:
        tw.patch(models[0])
    for number, model in enumerate(models):
        torch.manual_seed(1)
        models[number] = peft.get_peft_model(model, config(**changes)).train()
    if not patch_first:
        tw.patch(models[0])
    return models


def step(model):
    """It includes the random state that the step leaves."""
    torch.manual_seed(2)
    return loss_and_gradients(model) | {"random": torch.rand(3, device=DEVICE)}


def logits(model):
    return model(torch.tensor([[5, 9, 33]], device=DEVICE)).logits


def reasons():
    return {
        reason
        for calls in tw.report().modules.values()
        for reason in calls.reasons
        if reason[:4] not in ("loss", "mask")
    }


@pytest.mark.parametrize(
    ("family", "patch_first", "changes"),
    [
        pytest.param("llama", False, {}, marks=pytest.mark.oldest_transformers),
        ("qwen3", True, {"use_rslora": True}),
        ("llama", True, {"target_modules": ["q_proj", "v_proj", "up_proj"], "bias": "all"}),
        ("gpt2", False, {"fan_in_fan_out": True}),
    ],
)
def test_a_step_is_stocks_with_its_dropout(family, patch_first, changes):
    model, stock = twins(family, patch_first, **changes)
    assert_close(step(model), step(stock))
    assert not reasons() and "lora_gradients" in layers_that_ran()


def test_layers_with_one_input_are_one_call_and_each_is_counted():
    step(twins()[0])
    report = tw.report()
    assert report.ran["tilewright::lora_updates"] == 4 and report.modules[Q_PROJ][1:3] == (1, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(reentrant):
    model, stock = twins()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(step(model), step(stock))
    assert reentrant or tw.report().ran["tilewright::lora_updates"] == 4 + 3  # nothing needs the last result again
    assert not reasons() and "lora_gradients" in layers_that_ran()


def test_verify_accepts_a_replay_with_dropout():
    model = twins(target_modules=["q_proj"])[0]
    model.gradient_checkpointing_enable()
    with tw.verify(device=DEVICE, include=[]):
        step(model)
    assert tw.report().modules["checkpoint"][1:3] == (1, 0)


@pytest.mark.parametrize(("family", "changes"), [("gemma3_text", {}), ("qwen3_moe", EXPERTS)])
def test_a_checkpoint_replays_its_tape(family, changes, slow):
    model, stock = twins(family, **changes)
    model.gradient_checkpointing_enable()
    assert_close(step(model), step(stock))
    assert tw.report().modules["checkpoint"][1:3] == (1, 0)


@pytest.mark.parametrize("autocast", [False, True])
def test_float32_adapters_in_bfloat16(autocast):
    model, stock = twins(dtype=torch.float32 if autocast else torch.bfloat16)
    exact, saved = step(copy.deepcopy(stock).float()), []
    with torch.autocast(DEVICE, torch.bfloat16, autocast):
        expected = step(stock)
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            found = step(model)
    assert_no_worse(found, expected, exact)
    assert not reasons() and {x.dtype for x in found.values()} == {torch.float32}
    activations = [x for x in saved if x.shape in [(10, 32), (2, 5, 32)] and x[..., -1].any()]  # a rank is padded
    assert autocast or {x.dtype for x in activations} - {torch.bool} == {torch.bfloat16}


def test_several_disabled_and_merged_adapters():
    models = twins()
    for each in models:
        torch.manual_seed(3)
        each.add_adapter("other", config(r=2, target_modules=["k_proj", "q_proj"], lora_dropout=0.5))
        each.base_model.set_adapter(["default", "other"])
    assert_close(*[step(each.train()) for each in models])
    assert "lora_updates" in layers_that_ran()

    def disabled(model):
        with model.disable_adapter():
            return logits(model)

    assert_close(*[disabled(each.eval()) for each in models])
    for each in models:
        each.merge_adapter()
    assert_close(*map(logits, models))
    assert not reasons() and "lora_updates" not in layers_that_ran()
    assert_close(*map(disabled, models))  # which unmerges them
    assert_close(*[logits(each.merge_and_unload()) for each in models])


@pytest.mark.parametrize(
    ("changes", "reason"), [({"use_dora": True}, "DoraLinearVariant"), ({"lora_bias": True}, "a bias")]
)
def test_other_variants_run_pefts_code(changes, reason):
    model, stock = twins(**changes)
    assert reason in tw.patch(model).left[Q_PROJ]
    assert_close(step(model), step(stock))
    assert any(reason in text for text in reasons())


@pytest.mark.parametrize("part", ["", ".base_layer", ".lora_A.default", ".lora_dropout.default"])
def test_a_hook_on_any_part_runs(part):
    models = twins()
    for each in models:
        each.get_submodule(Q_PROJ + part).register_forward_hook(lambda module, args, result: 2 * result)
    assert_close(*map(step, models))
    assert any("LoRA" in text for text in reasons())


def test_an_adapter_that_changes_before_the_backward_raises():
    model = twins()[0]
    loss = logits(model).sum()
    with torch.no_grad():
        model.get_submodule(Q_PROJ).lora_B["default"].weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_replaced_forward_runs(monkeypatch):
    models, layer = twins(), peft.tuners.lora.Linear
    monkeypatch.setattr(layer, "forward", lambda self, x, stock=layer.forward: stock(self, x).tanh())
    assert_close(*[logits(each.eval()) for each in models])


def test_a_batch_may_mix_adapters():
    ids = torch.tensor([[5, 9], [7, 3]], device=DEVICE)
    assert_close(
        *[
            each.eval()(input_ids=ids, adapter_names=["__base__", "default"]).logits
            for each in twins(task_type="CAUSAL_LM")
        ]
    )


def test_verify_agrees():
    model = twins()[0]
    with tw.verify(device=DEVICE) as verification:
        step(model)
    assert verification.agreed["tilewright::lora_gradients"] and verification.agreed["patched LlamaMLP"]


@pytest.mark.parametrize(("family", "patch_first"), [("qwen3_moe", True), ("gpt_oss", False)])
def test_adapters_on_experts_are_never_merged(family, patch_first, monkeypatch):
    model, stock = twins(family, patch_first, **EXPERTS)
    expected = step(stock)
    monkeypatch.delattr(torch.nn.utils.parametrize, "register_parametrization")
    assert_close(step(model), expected)
    assert not reasons() and "grouped_matmul" in layers_that_ran()
    with model.disable_adapter(), stock.disable_adapter():
        assert_close(logits(model), logits(stock))


def test_decoding_replays_the_adapters_as_they_change():
    models, ids = twins(task_type="CAUSAL_LM"), torch.tensor([[5, 9]], device=DEVICE)
    options = {"max_new_tokens": 2, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    for _ in range(2):
        expected = models[1].eval().generate(ids, **options).logits
        with ours(include=["mm"]):
            assert_close(models[0].eval().generate(ids, **options).logits, expected)
        for each in models:
            each.get_submodule(Q_PROJ).lora_B["default"].weight.data.mul_(3)
    assert tw.report().modules["generate"][1:3] == (2, 0)


def test_undo_reaches_the_copies_of_modules_to_save():
    changes = tw.patch(model := stock_model())
    model = peft.get_peft_model(model, config(modules_to_save=["input_layernorm"]))
    changes.undo()
    logits(model)
    assert not layers_that_ran()


def test_a_router_with_an_adapter_says_so():
    model, stock = twins("qwen3_moe", **EXPERTS | {"target_parameters": ["gate.weight"]})
    assert_close(step(model), step(stock))
    assert "router: it has a parametrization, such as an adapter on its weight" in reasons()
