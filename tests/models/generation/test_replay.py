"""`generate` of a patched model gives stock's results from a replayed step. Without a GPU the step is not captured."""

import copy
import weakref
from functools import partial
from types import SimpleNamespace
from unittest import mock

import fuzz_generate
import pytest
import torch
import transformers
from support import DEVICE, ON_GPU, ours, randn
from support.families import assert_close, assert_no_worse, layers_that_ran, padded_batch, stock_model
from support.generation import GREEDY, LOGITS, assert_as_stock, logits_of, one_row, reasons, switch
from tiny_models import tiny_config, tiny_model

import tilewright as tw
from tilewright.models.generation import graphs, pages, program
from tilewright.models.generation.row_fusion import fuse_rows
from tilewright.operators.projections import project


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
    ("model_type", "batch", "calls"),
    [
        ("qwen3", 1, [ROW, "cached_attention", ROW, ROW, ROW, ROW]),
        ("qwen3", 2, [NORM, ROWS, "cached_attention", ROWS, NORM, ROWS, ROWS, NORM, ROWS]),
        ("qwen3_moe", 1, [ROW, "cached_attention", ROW, NORM, ROW, "early_route", "early_experts", ROW]),
        ("gpt_oss", 1, [ROW, "cached_attention", ROW, NORM, ROW, "early_route", "early_experts", ROW]),
    ],
)
def test_the_calls_of_one_layer_and_the_head_in_bfloat16(model_type, batch, calls):
    run = partial(logits_of, **{name: x[:batch] for name, x in padded_batch().items()}, max_new_tokens=2)
    stock = stock_model(model_type, num_hidden_layers=1).eval()
    exact = run(stock)
    tw.patch(model := copy.deepcopy(stock.bfloat16()))
    programs = []
    with ours(include=None if ON_GPU else "mm"), mock.patch.object(graphs.Step, "capture", autospec=True) as capture:
        capture.side_effect = lambda step: programs.append([node.op.name() for node in step._program.nodes])
        actual = run(model)
    assert_no_worse({"": actual}, {"": run(stock)}, {"": exact})
    assert [name.removeprefix("tilewright::") for name in programs[0] if name.startswith("tilewright::")] == calls


@pytest.mark.parametrize("has_other_reader", [False, True])
def test_a_product_that_adds_its_own_normed_input(has_other_reader):
    x, weight, w = randn(1, 32), randn(32), randn(32, 32)
    recorder = program.Recorder(torch.zeros(1, dtype=torch.int64, device=DEVICE), [])
    with torch.no_grad(), recorder.recording():
        normed = tw.nn.rms_norm(x, weight, eps=1e-6)
        result = project(normed, [w], [normed], None, 0)[0] * (normed if has_other_reader else 1)
    fuse_rows(recorder.program)
    normed = torch.nn.functional.rms_norm(x, (32,), weight, 1e-6)
    assert_close(recorder.program.run(result), (normed @ w.T + normed) * (normed if has_other_reader else 1))
    assert "row_product" in layers_that_ran()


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
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):  # the patches' convolution would round to TF32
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
