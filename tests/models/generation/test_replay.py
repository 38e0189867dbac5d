"""`generate` of a patched model gives stock's results from a replayed step. Without a GPU the step is not captured."""

import copy
import gc
import itertools
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from support import DEVICE, ON_GPU, ours
from support.families import assert_close, assert_no_worse, layers_that_ran, padded_batch, stock_model

import tilewright as tw

transformers = pytest.importorskip("transformers")
import fuzz_generate  # noqa: E402
from tiny_models import tiny_config, tiny_model  # noqa: E402

from tilewright.models.generation import graphs, pages, program  # noqa: E402

GREEDY = {"do_sample": False, "eos_token_id": None, "max_new_tokens": 3}
LOGITS = GREEDY | {"output_logits": True, "return_dict_in_generate": True}


def switch(**settings):
    return ours(include=None if ON_GPU else [], **settings)


def one_row():
    return {"input_ids": padded_batch()["input_ids"][:1]}


def logits_of(model, **options):
    return torch.stack(model.generate(**one_row() | LOGITS | options).logits).float()


def reasons():
    calls = tw.report(reset=True).modules["generate"]
    assert calls.fused + calls.stock
    return list(calls.reasons)


@pytest.fixture
def recordings():
    with mock.patch.object(graphs, "_new_step", wraps=graphs._new_step) as new_step:
        yield new_step


@pytest.fixture
def pair():
    stock = stock_model(num_hidden_layers=1).eval()
    tw.patch(model := copy.deepcopy(stock))
    return model, stock


def assert_as_stock(model, stock, why=None, **options):
    expected = logits_of(stock, **options)
    tw.report(reset=True)
    with switch():
        assert_close(logits_of(model, **options), expected)
    assert reasons() == ([why] if why else [])


@pytest.mark.parametrize(
    "seed", [pytest.param(n, marks=[pytest.mark.oldest_transformers] * (n < 2)) for n in range(24 if ON_GPU else 4)]
)
def test_a_drawn_mix_of_options(seed):
    expected = {"it searches beams", "it has no cache", "attention weights or hidden states were asked for"}
    assert fuzz_generate.check(seed) <= expected


@pytest.mark.oldest_transformers
def test_a_repetition_penalty_treats_padding_as_stock_does(pair):
    """Newer releases leave the pads out. A penalty below 1 would make their token win."""
    options = padded_batch() | GREEDY | {"repetition_penalty": 0.01}
    for each in pair:
        each.lm_head.bias = torch.nn.Parameter(torch.full((64,), 9.0, device=DEVICE))
        each.lm_head.bias.data[0] = 20
    with switch():
        found = pair[0].generate(**options)
    assert torch.equal(found, pair[1].generate(**options)) and reasons() == []


@pytest.mark.parametrize(
    "model_type",
    [
        pytest.param("qwen3_5_text", marks=pytest.mark.oldest_transformers),
        *("gemma3_text", "gpt_oss", "deepseek_v3", "llama4_text", "gemma4_text", "gpt2", "phi3", "glm4", "gemma3"),
    ],
)
def test_each_kind_of_model_at_batch_one(model_type, request):
    if model_type not in ("qwen3_5_text", "gemma3_text"):
        request.getfixturevalue("slow")
    stock = tiny_model(transformers.AutoModelForCausalLM, tiny_config(model_type)).to(DEVICE).eval()
    tw.patch(model := copy.deepcopy(stock))
    expected = logits_of(stock)
    with ours(include=None if ON_GPU else "mm"):
        assert_close(logits_of(model), expected)
    assert {"cached_attention", *["row_product"] * (model_type != "gpt2")} <= layers_that_ran()


NORM, ROW, ROWS = "early_rms_norm", "row_product", "few_rows_product"


@pytest.mark.parametrize(
    ("batch", "calls"),
    [
        (1, [ROW, "cached_attention", ROW, ROW, ROW, ROW]),
        (2, [NORM, ROWS, "cached_attention", ROWS, NORM, ROWS, ROWS, NORM, ROWS]),
    ],
)
def test_the_calls_of_one_layer_and_the_head_in_bfloat16(batch, calls):
    run = partial(logits_of, **{name: x[:batch] for name, x in padded_batch().items()}, max_new_tokens=2)
    stock = stock_model("qwen3", num_hidden_layers=1).eval()
    exact = run(stock)
    tw.patch(model := copy.deepcopy(stock.bfloat16()))
    programs = []
    with ours(include=None if ON_GPU else "mm"), mock.patch.object(graphs.Step, "capture", autospec=True) as capture:
        capture.side_effect = lambda step: programs.append([node.op.name() for node in step._program.nodes])
        actual = run(model)
    assert_no_worse({"": actual}, {"": run(stock)}, {"": exact})
    assert [name.removeprefix("tilewright::") for name in programs[0] if name.startswith("tilewright::")] == calls


@pytest.mark.oldest_transformers
def test_a_vision_language_model_after_its_prefill(slow):
    config = tiny_config("qwen3_vl", image_token_id=63, video_token_id=62, vision_start_token_id=61)
    vision = {"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    config.vision_config.update(vision)
    config.text_config.rope_parameters["mrope_section"] = [4, 2, 2]
    stock = tiny_model(transformers.AutoModelForImageTextToText, config).to(DEVICE).eval()
    tw.patch(model := copy.deepcopy(stock))
    ids = torch.tensor([[61, 63, 63, 9, 5]], device=DEVICE)
    inputs = {"input_ids": ids, "mm_token_type_ids": (ids == 63).int(), "pixel_values": torch.randn(8, 12).to(DEVICE)}
    assert_as_stock(model, stock, **inputs, image_grid_thw=torch.tensor([[1, 2, 4]], device=DEVICE))


def test_a_full_page_joins_the_cache():
    stock = stock_model("mistral", num_hidden_layers=1).eval()
    tw.patch(model := copy.deepcopy(stock))
    with mock.patch.multiple(pages, _SHORTEST=2, _LONGEST=2):
        assert_as_stock(model, stock, max_new_tokens=6)


def test_no_length_or_option_records_again(pair, recordings):
    model, ids = pair[0], torch.randint(1, 64, (4, 7), device=DEVICE)
    with switch():
        model.generate(ids[:3, :2], **GREEDY | {"max_new_tokens": 2})
        model.generate(ids, attention_mask=ids > 9, **GREEDY | {"do_sample": True, "temperature": 0.5})
        with torch.inference_mode():
            model.generate(ids[:, :3], **LOGITS | {"max_new_tokens": 2})
    assert recordings.call_count == 1 and not reasons()
    assert len({graphs.rows_for(batch) for batch in range(1, 257)}) == 13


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
    assert reasons() == ["the model, its cache or its maximum length changed during the call"]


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


@pytest.mark.oldest_transformers
def test_stop_strings(pair):
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.BPE({chr(64 + n): n for n in range(64)}, []))
    words.decoder = tokenizers.decoders.Fuse()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words)
    stop = tokenizer.decode(pair[1].generate(**one_row(), **GREEDY)[0, -3:-1])
    assert len(logits_of(pair[1], stop_strings=[stop], tokenizer=tokenizer)) == 2
    assert_as_stock(*pair, stop_strings=[stop], tokenizer=tokenizer)


def test_no_step_runs_ahead_past_a_table_of_positions():
    stock = tiny_model(transformers.AutoModelForCausalLM, tiny_config("gpt2")).to(DEVICE).eval()
    tw.patch(model := copy.deepcopy(stock))
    stop = [lambda ids, scores: torch.full((1,), ids.size(1) == 7, device=DEVICE)]
    assert_as_stock(model, stock, position_ids=torch.arange(58, 63, device=DEVICE)[None], stopping_criteria=stop)


def test_float64_int32_and_an_infinite_temperature(pair):
    options = {"do_sample": True, "temperature": torch.inf, "repetition_penalty": 1.5, "max_new_tokens": 1}
    assert_as_stock(*[model.double() for model in pair], input_ids=one_row()["input_ids"].int(), **options)
    assert_as_stock(*pair, input_ids=one_row()["input_ids"].int(), repetition_penalty=1.5, max_new_tokens=1)


def test_a_recording_leaves_another_threads_assignment(pair):
    model, record = pair[0], program.Recorder.record

    def record_meanwhile(*args):
        model.note = "set elsewhere"
        return record(*args)

    with mock.patch.object(program.Recorder, "record", record_meanwhile):
        assert_as_stock(*pair, "an attribute changed while its decode step was recorded", max_new_tokens=2)
    assert model.note == "set elsewhere"
    assert_as_stock(*pair, max_new_tokens=2)


def test_generate_may_outlive_the_name_of_its_model():
    stock = stock_model(num_hidden_layers=1).eval()
    tw.patch(model := copy.deepcopy(stock))
    kept, weight = SimpleNamespace(generate=model.generate), weakref.ref(model.lm_head.weight)
    del model
    assert_as_stock(kept, stock, max_new_tokens=2)
    del kept
    assert weight() is None


def test_a_peft_model_reports_one_replayed_call():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    stock = peft.get_peft_model(stock_model(num_hidden_layers=1), config).eval()
    tw.patch(model := copy.deepcopy(stock))
    assert_as_stock(model, stock, max_new_tokens=2)


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"num_beams": 2}, "it searches beams"),
        ({"prompt_lookup_num_tokens": 2}, "it has an assistant"),
        ({"cache_implementation": "static", "disable_compile": True}, "its cache is a StaticCache"),
    ],
)
def test_another_loop_says_why(pair, options, why):
    assert_as_stock(*pair, why, max_new_tokens=2, **options)


def test_dynamic_rope_is_replayed_below_its_limit(recordings):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    stock = stock_model(num_hidden_layers=1, rope_parameters=rope, max_position_embeddings=7).eval()
    tw.patch(model := copy.deepcopy(stock))
    assert_as_stock(model, stock, max_new_tokens=2)
    assert_as_stock(model, stock, "its positions may reach a length at which its decode step changes", max_new_tokens=4)
    assert recordings.call_count == 1


def test_a_step_that_cannot_be_recorded_runs_the_forward(recordings):
    stock = tiny_model(transformers.AutoModelForCausalLM, tiny_config("diffllama")).to(DEVICE).eval()
    tw.patch(model := copy.deepcopy(stock))
    for _ in range(2):
        assert_as_stock(model, stock, "it uses its cache for more than Tilewright's attention", max_new_tokens=2)
    assert recordings.call_count == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_an_interruption_leaves_the_model_usable(pair, recordings, error):
    def keys_left_by(model):
        streamer, cache = mock.Mock(**{"put.side_effect": [None, None, error]}), transformers.DynamicCache()
        with pytest.raises(error):
            logits_of(model, streamer=streamer, past_key_values=cache, max_new_tokens=9)
        return cache.layers[0].keys

    expected = keys_left_by(pair[1])
    with switch():
        assert_close(keys_left_by(pair[0]), expected)
    assert_as_stock(*pair, max_new_tokens=2)
    assert recordings.call_count == 1


def test_two_threads(pair):
    model, stock = pair
    prompts = [{"input_ids": torch.randint(1, 64, (1, n), device=DEVICE)} for n in (2, 3) * (8 if ON_GPU else 1)]
    expected = [logits_of(stock, **prompt) for prompt in prompts]
    with switch(), ThreadPoolExecutor(2) as threads:
        assert_close(list(threads.map(lambda prompt: logits_of(model, **prompt), prompts)), expected)
    assert not reasons()


@pytest.mark.gpu
@pytest.mark.parametrize("error", [None, KeyboardInterrupt, torch.OutOfMemoryError])
def test_a_capture_leaves_the_generator_to_others_and_may_be_interrupted(pair, error):
    run, drawn = program.Program.run, []

    def run_and_draw(*args):
        if torch.cuda.is_current_stream_capturing():
            with ThreadPoolExecutor(1) as thread:
                drawn.append(thread.submit(torch.rand, 2, device=DEVICE).result())
            if error:
                run(*args)
                raise error
        return run(*args)

    torch.manual_seed(1)
    expected = [torch.rand(2, device=DEVICE) for _ in range(2)]
    torch.manual_seed(1)
    with mock.patch.object(program.Program, "run", run_and_draw), switch(), suppress(KeyboardInterrupt):
        logits_of(pair[0])
    assert_close([*drawn, torch.rand(2, device=DEVICE)], expected)
    assert_as_stock(*pair)


@pytest.mark.gpu
def test_another_stream(pair):
    assert_as_stock(*pair)
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        stream.wait_stream(torch.cuda.default_stream())
        assert_as_stock(*pair)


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


@pytest.mark.parametrize("how", ["undo", "free_graphs", "del"])
def test_what_is_kept_is_freed(how):
    model = stock_model(num_hidden_layers=1).eval()
    changes = tw.patch(model)
    with switch():
        logits_of(model, max_new_tokens=2)
    kept = [weakref.ref(graphs._kept[model].idle[0].step)]
    gc.disable()
    try:
        if how == "del":
            kept.append(weakref.ref(model.lm_head.weight))
            del model, changes
        else:
            getattr(changes, how)()
            assert ("generate" in vars(model)) == (how != "undo")
        assert [ref() for ref in kept] == [None] * len(kept)
    finally:
        gc.enable()


def test_a_deep_copy_replays_its_own_weights_and_a_pickle_is_stock(pair):
    model, stock = pair
    assert_as_stock(model, stock, max_new_tokens=2)
    twin = copy.deepcopy(model)
    double_in_place(model)
    assert_as_stock(twin, stock, max_new_tokens=2)
    assert b"tilewright" not in pickle.dumps(model)


def test_a_row_has_the_same_bits_in_any_batch(slow):
    model = stock_model("qwen3").bfloat16().eval()
    tw.patch(model)
    batch, steps = padded_batch(), 80 if ON_GPU else 3
    with ours(batch_invariant=True):
        alone = logits_of(model, input_ids=batch["input_ids"][1:, 2:], max_new_tokens=steps)
        assert torch.equal(logits_of(model, **batch, max_new_tokens=steps)[:, 1:], alone)
    assert not reasons()
