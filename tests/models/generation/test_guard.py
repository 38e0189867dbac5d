"""No change to a model, between calls or during one, is served by a stale step."""

import copy
import itertools
import pickle
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import transformers
from support import DEVICE
from support.families import assert_close
from support.generation import GREEDY, assert_as_stock, logits_of, one_row, reasons, switch


def attention(model):
    return model.model.layers[0].self_attn


def double_in_place(model):
    attention(model).o_proj.weight.data.mul_(2)


def swap_storage(model):
    attention(model).o_proj.weight.data = attention(model).o_proj.weight.data * 2


def transpose_in_place(model):
    attention(model).o_proj.weight.data = attention(model).o_proj.weight.data.T


def add_adapter(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False), model).eval()


def add_hook(model):
    attention(model).register_forward_hook(lambda module, args, result: (result[0] * 2, result[1]))


def replace_forward(model):
    attention(model).v_proj.forward = lambda x: x[..., :16]


CHANGES = [
    (double_in_place, None),
    (swap_storage, None),
    (transpose_in_place, None),
    (lambda model: setattr(attention(model), "scaling", 2.0), None),
    (lambda model: setattr(model.model.layers[0].mlp, "act_fn", torch.nn.Tanh()), None),
    (add_adapter, None),
    (add_hook, "a LlamaAttention has a hook"),
    (replace_forward, "the forward of a Linear was replaced or compiled"),
]


def test_no_change_meets_a_stale_step(pair, recordings):
    assert_as_stock(*pair, max_new_tokens=2)
    for change, why in CHANGES:
        recordings.reset_mock()
        for model in pair:
            attention(model)._forward_hooks.clear()
            change(model)
        assert_as_stock(*pair, why, max_new_tokens=2)
        assert recordings.call_count == (not why and change is not double_in_place)


def test_a_replaced_function_of_transformers_runs_in_each_step(pair):
    assert_as_stock(*pair, max_new_tokens=2)
    with mock.patch("transformers.models.llama.modeling_llama.rotate_half", lambda x: x.flip(-1)):
        assert_as_stock(*pair, "transformers' `rotate_half` was replaced", max_new_tokens=2)


@pytest.mark.parametrize("who", ["logits_processor", "streamer", "prefix_allowed_tokens_fn"])
def test_user_code_may_change_the_model(pair, who):
    def logits(model):
        calls = itertools.count()

        def steer(result):
            attention(model).scaling = 0.25 if next(calls) < 2 else 4.0
            return result

        callees = {
            "logits_processor": [lambda ids, scores: steer(scores)],
            "streamer": SimpleNamespace(put=steer, end=int),
            "prefix_allowed_tokens_fn": lambda row, ids: steer(list(range(64))),
        }
        return logits_of(model, max_new_tokens=4, **{who: callees[who]})

    expected = logits(pair[1])
    with switch():
        assert_close(logits(pair[0]), expected)
    assert reasons() == ["the model, its cache, its maximum length or the switch changed during the call"]


def test_user_code_may_change_a_warper_and_the_maximum_length(pair):
    def tokens(model):
        warper, limit = transformers.TemperatureLogitsWarper(100.0), transformers.MaxLengthCriteria(20)

        def anneal(ids, scores):
            warper.temperature, limit.max_length = 1e-4, 7
            return scores

        options = {"logits_processor": [anneal, warper], "stopping_criteria": [limit], "top_k": None}
        torch.manual_seed(0)
        return model.generate(**one_row(), **GREEDY | {"do_sample": True}, **options).tolist()

    expected = tokens(pair[1])
    with switch():
        assert tokens(pair[0]) == expected and len(expected[0]) == 7


def test_a_users_function_on_a_module_or_its_class_runs_in_each_step(pair):
    def activation(x):
        return x.tanh()

    for model in pair:
        del (mlp := model.model.layers[0].mlp).act_fn
        mlp.act_fn = activation
    assert_as_stock(*pair, "a module holds `activation`, which a graph would not call", max_new_tokens=2)
    with mock.patch.object(type(pair[0].model.rotary_emb), "compute_default_rope_parameters", activation):
        assert_as_stock(*pair, "LlamaRotaryEmbedding.compute_default_rope_parameters was replaced", max_new_tokens=2)


@pytest.mark.oldest_transformers
def test_what_fine_tuning_and_timing_leave_on_a_model_does_not_stop_replay(pair):
    model, stock = pair
    model.gradient_checkpointing_enable()
    model.enable_input_require_grads()
    model.loss_function = lambda *args, **kwargs: 0
    generate = model.generate
    model.generate = lambda **options: generate(**options)
    with switch():
        assert_close(logits_of(model), logits_of(stock))
    assert reasons() == []


def test_autocast_keeps_no_copy_of_a_weight(pair):
    for model in pair:
        attention(model.half()).o_proj.float()
    for _ in range(2):
        with torch.autocast(DEVICE, torch.float16):
            expected = logits_of(pair[1], max_new_tokens=2)
            with switch():
                torch.testing.assert_close(logits_of(pair[0], max_new_tokens=2), expected, rtol=0, atol=0.01)
        assert not reasons()
        for model in pair:
            double_in_place(model)


def test_a_deep_copy_replays_its_own_weights_and_a_pickle_is_stock(pair):
    model, stock = pair
    assert_as_stock(model, stock, max_new_tokens=2)
    twin = copy.deepcopy(model)
    double_in_place(model)
    assert_as_stock(twin, stock, max_new_tokens=2)
    assert b"tilewright" not in pickle.dumps(model)
