"""Whatever is changed before or after the patch, a patched module does what the stock one would have done."""

import copy
import functools
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from support import ours
from support.families import assert_close, layers_that_ran, loss_and_gradients, stock_model, twins
from support.moe_models import tokens

import tilewright as tw

transformers = pytest.importorskip("transformers")
from transformers.activations import SiLUActivation  # noqa: E402
from transformers.loss import loss_utils  # noqa: E402
from transformers.models.llama import modeling_llama as llama  # noqa: E402

LAYER = "model.layers.0"


def doubled(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        result = function(*args, **kwargs)
        return (2 * result[0], *result[1:]) if isinstance(result, tuple) else 2 * result

    return wrapper


def with_z_loss(function):
    return lambda logits, *args, **kwargs: function(logits, *args, **kwargs) + logits.logsumexp(-1).square().mean()


def with_a_cap(function):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)).clamp(max=0.1) * self.up_proj(x))

    return forward


REPLACEMENTS = [
    (llama.LlamaMLP, "forward", with_a_cap),
    (llama.LlamaRMSNorm, "forward", doubled),
    (llama, "apply_rotary_pos_emb", doubled),
    (llama, "rotate_half", doubled),
    (llama, "repeat_kv", doubled),
    (llama, "eager_attention_forward", doubled),
    (loss_utils, "fixed_cross_entropy", with_z_loss),
    (F, "cross_entropy", doubled),
    (F, "silu", doubled),
    (F, "linear", doubled),
    (F, "softmax", doubled),
    (torch, "rsqrt", doubled),
    (torch.nn.Linear, "forward", doubled),
    (torch.nn.Linear, "__call__", doubled),
    (SiLUActivation, "__call__", doubled),
]


@pytest.mark.parametrize("is_after", [False, True], ids=["before", "after"])
@pytest.mark.parametrize(("owner", "name", "replace"), REPLACEMENTS, ids=[row[1] for row in REPLACEMENTS])
def test_a_replaced_function_runs(owner, name, replace, is_after, monkeypatch):
    model = stock_model(attn_implementation="eager")
    changes = tw.patch(model) if is_after else None
    monkeypatch.setattr(owner, name, replace(getattr(owner, name)))
    changes = changes or tw.patch(model)
    actual = model(tokens(), labels=tokens()).loss
    assert layers_that_ran()
    changes.undo()
    assert_close(actual, model(tokens(), labels=tokens()).loss)


@torch.no_grad()
def test_changed_settings_are_probed_again():
    model, stock = twins("qwen3_moe")
    for each in (model, stock):
        each.model.norm.variance_epsilon = 0.5
        router = each.get_submodule(f"{LAYER}.mlp.gate")
        router.top_k, router.norm_topk_prob = 3, not router.norm_topk_prob
        each.get_submodule(f"{LAYER}.self_attn").is_causal = False
    assert_close(model(tokens()).logits, stock(tokens()).logits)
    assert [name for name, calls in tw.report().modules.items() if calls.stock] == [""]


@torch.no_grad()
def test_swapped_children_run():
    model, stock = twins()
    for each in (model, stock):
        layer = each.get_submodule(LAYER)
        layer.mlp.act_fn, layer.post_attention_layernorm = torch.nn.Tanh(), torch.nn.Identity()
        layer.self_attn.k_proj = torch.nn.Sequential(layer.self_attn.k_proj, torch.nn.Sigmoid())
    with ours(include="mm"):
        actual = model(tokens()).logits
    assert_close(actual, stock(tokens()).logits)


@torch.no_grad()
def test_an_experts_implementation_that_is_chosen_later_runs(monkeypatch):
    from transformers.integrations.moe import ExpertsInterface

    model, stock = twins("mixtral")
    monkeypatch.setitem(ExpertsInterface._global_mapping, "mine", lambda module, x, ids, weights: x / 3)
    for each in (model, stock):
        each.set_experts_implementation("mine")
    assert_close(model(tokens()).logits, stock(tokens()).logits)
    assert "its implementation, 'mine'" in str(tw.report())


@pytest.mark.parametrize("name", ["self_attn", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj", "input_layernorm"])
@torch.no_grad()
def test_a_hooks_result_broadcasts(name):
    def pooled(module, args, output):
        return (output[0].mean(1, keepdim=True), None) if isinstance(output, tuple) else output.mean(1, keepdim=True)

    model, stock = twins(mlp_bias=False, attn_implementation="eager" if name != "input_layernorm" else "sdpa")
    inputs = tokens()[:, :1] if name == "input_layernorm" else tokens()
    for each in (model, stock):
        each.get_submodule(f"{LAYER}.{name}").register_forward_hook(pooled)
    with ours(include="mm"):
        actual = model(inputs).logits
    assert_close(actual, stock(inputs).logits)


def _hook(name):
    return lambda model, _: model.get_submodule(name).register_forward_hook(lambda module, args, y: y.flip(-1))


def _compile_wrongly(model, _):
    dense = model.get_submodule("encoder.layer.0.output.dense")
    dense._compiled_call_impl = lambda x: dense.forward(x).flip(-1)  # where `dense.compile()` puts its result


ENCODER_CHANGES = {
    "compiled linear": _compile_wrongly,
    "Dropout.__call__": lambda _, monkeypatch: monkeypatch.setattr(torch.nn.Dropout, "__call__", lambda _, x: x.sin()),
    "dropout hook": _hook("encoder.layer.0.output.dropout"),
    "linear hook": _hook("encoder.layer.0.output.dense"),
    "dropout in training": lambda model, _: setattr(model.embeddings.dropout.train(), "p", 1.0),
    "dropout's own forward": lambda model, _: setattr(model.embeddings.dropout, "forward", torch.sin),
    "Dropout.forward": lambda _, monkeypatch: monkeypatch.setattr(torch.nn.Dropout, "forward", lambda _, x: x.sin()),
    "F.dropout": lambda _, monkeypatch: monkeypatch.setattr(F, "dropout", lambda x, *args: x.sin()),
}


@pytest.mark.parametrize("change", ENCODER_CHANGES)
@torch.no_grad()
def test_a_child_that_was_skipped_runs_after_a_change(change, monkeypatch):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    model = transformers.BertModel(transformers.BertConfig(**sizes)).to(tokens().device).eval()
    changes = tw.patch(model)
    before = model(tokens())[0]
    ENCODER_CHANGES[change](model, monkeypatch)
    actual = model(tokens())[0]
    changes.undo()
    assert_close(actual, model(tokens())[0])
    assert not torch.allclose(actual, before, atol=1e-4)


def test_del_frees_the_weights_at_once():
    model = twins("mixtral")[0]
    loss_and_gradients(model)
    weights = [weakref.ref(x) for x in model.parameters()]
    gc.disable()
    try:
        del model
        assert not any(x() is not None for x in weights)
    finally:
        gc.enable()


def test_a_loaded_model_stays_patched_when_its_mode_changes(tmp_path):
    """transformers then chooses its Hub kernels again. None is mapped for a CPU."""
    stock = twins()[1].cpu()
    stock.save_pretrained(tmp_path)
    model, ids = type(stock).from_pretrained(tmp_path), tokens().cpu()
    changes = tw.patch(model)
    for each in (model, copy.deepcopy(model)):
        for training in (True, False):
            assert_close(each.train(training)(ids).logits, stock(ids).logits)
            assert tw.report(reset=True).modules["model.norm"][1:3] == (1, 0)
    changes.undo()
    model.train()(ids)
    assert not tw.report().modules and not any("set_use_kernels" in vars(x) for x in model.modules())


@pytest.mark.parametrize("checkpoints", [False, True])
def test_a_layer_stays_fused_in_the_subclass_that_fsdp2_gives_it(checkpoints):
    model, stock = twins(use_cache=False)
    layer = model.get_submodule(LAYER)
    layer.__class__ = type("Sharded", (type(layer),), {})
    if checkpoints:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    assert_close(loss_and_gradients(model), loss_and_gradients(stock))
    assert tw.report().modules[LAYER].fused and not tw.report().modules[LAYER].stock
    assert tw.report().modules[f"{LAYER}.self_attn"].fused == 1 + checkpoints


def test_a_forward_that_outlives_its_module_says_so():
    forward = twins()[0].forward
    with pytest.raises(ReferenceError, match="Keep the patched module"):
        forward(tokens())


def test_the_report_counts_each_modules_calls_with_reasons():
    model = twins(attention_dropout=0.5, attn_implementation="eager")[0]
    model(tokens(), labels=tokens())
    model.eval()(tokens())
    report = tw.report(reset=True)
    assert report.modules[f"{LAYER}.self_attn"] == (
        "LlamaAttention",
        1,
        1,
        {"attention: it has dropout, and is not sdpa": 1},
    )
    assert report.modules[f"{LAYER}.post_attention_layernorm"] == ("LlamaRMSNorm", 2, 0, {})
    assert "LlamaAttention 1 1 attention: it has dropout, and is not sdpa (1)" in " ".join(str(report).split())
    assert not tw.report().modules
