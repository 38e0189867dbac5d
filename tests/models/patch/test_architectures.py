"""Today's architectures run every part fused, and match stock in outputs and gradients."""

import copy

import pytest
import torch
from support import DEVICE, ON_GPU, ours
from support.families import assert_close, generated_logits, layers_that_ran

import tilewright as tw

transformers = pytest.importorskip("transformers")
from model_table import MODEL_TYPES, Row, compared, results_of, row_of  # noqa: E402
from tiny_models import text_inputs, tiny_config, tiny_model  # noqa: E402

ENCODER = {"attention", "norm", "MLP", "loss"}
DENSE = ENCODER | {"rotary"}
SPARSE = DENSE | {"router", "experts"}
# Each type's parts, and the settings that turn on what is particular to it.
CAUSAL = {
    "gemma2": (DENSE, {"attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0, "attn_implementation": "eager"}),
    "gemma3_text": (DENSE, {}),
    "gemma4_text": (
        SPARSE,
        {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8},
    ),
    "qwen3_5_text": (DENSE | {"delta rule"}, {"linear_num_value_heads": 4}),
    "qwen3_5_moe_text": (SPARSE | {"delta rule"}, {}),
    "qwen3_next": (SPARSE | {"delta rule"}, {}),
    "deepseek_v3": (SPARSE, {}),
    "glm4_moe": (SPARSE, {"use_qk_norm": True}),
    "phi3": (DENSE, {}),
    "olmo3": (DENSE, {}),
    "smollm3": (DENSE, {}),
    "llama4_text": (SPARSE, {}),
    "gpt2": (ENCODER, {}),
    "cohere2": (DENSE, {}),
}


def causal_model(model_type):
    return tiny_model(transformers.AutoModelForCausalLM, tiny_config(model_type, **CAUSAL[model_type][1])).to(DEVICE)


def assert_all_fused(stock, inputs, parts):
    assert compared("", copy.deepcopy(stock), inputs, results_of(stock, inputs)) == Row("", parts, None)
    assert {name: calls.reasons for name, calls in tw.report().modules.items() if calls.stock} == {}


def on_both_versions(*chosen):
    return [pytest.param(name, marks=[pytest.mark.oldest_transformers] * (name in chosen)) for name in CAUSAL]


@pytest.mark.parametrize("model_type", on_both_versions("gemma2", "gemma4_text", "qwen3_next", "deepseek_v3"))
@pytest.mark.share(6)
def test_a_causal_model_trains(model_type):
    stock = causal_model(model_type)
    assert_all_fused(stock, text_inputs(stock), CAUSAL[model_type][0])


@pytest.mark.parametrize("model_type", on_both_versions("qwen3_5_text", "gpt2"))
def test_a_causal_model_generates(model_type, request):
    if model_type not in ("qwen3_5_text", "deepseek_v3", "phi3", "gpt2"):
        request.getfixturevalue("slow")
    model, ids = causal_model(model_type), torch.tensor([[0, 7, 41, 12]], device=DEVICE)
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long(), "eos_token_id": None}
    expected = generated_logits(model, **inputs)
    tw.patch(model)
    with ours(include=None if ON_GPU else "mm"):
        assert_close(generated_logits(model, **inputs), expected)
    decoding = {"causal_conv1d_update"} if "delta rule" in CAUSAL[model_type][0] else set()
    assert {"attention", *decoding} <= layers_that_ran()


@pytest.mark.parametrize(
    ("model_type", "changes"), [("bert", {"is_decoder": False}), ("modernbert", {"local_attention": 4})]
)
def test_a_text_encoder(model_type, changes):
    stock = tiny_model(transformers.AutoModelForMaskedLM, tiny_config(model_type, **changes)).to(DEVICE)
    assert_all_fused(stock, text_inputs(stock), DENSE if model_type == "modernbert" else ENCODER)


def test_vit():
    config = tiny_config("vit", image_size=8, patch_size=4)
    stock = tiny_model(transformers.AutoModelForImageClassification, config).to(DEVICE)
    inputs = {"pixel_values": torch.randn(2, 3, 8, 8, device=DEVICE), "labels": torch.tensor([0, 1], device=DEVICE)}
    assert_all_fused(stock, inputs, ENCODER - {"loss"})


def test_whisper():
    config = tiny_config("whisper", max_source_positions=4, num_mel_bins=3, encoder_layers=1, decoder_layers=1)
    stock = tiny_model(transformers.AutoModelForSpeechSeq2Seq, config).to(DEVICE)
    inputs = {"input_features": torch.randn(2, 3, 8, device=DEVICE), "labels": text_inputs(stock)["labels"]}
    assert_all_fused(stock, inputs, ENCODER)


@pytest.mark.oldest_transformers
def test_qwen3_vl():
    config = tiny_config("qwen3_vl", image_token_id=63, video_token_id=62, vision_start_token_id=61)
    vision = {"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    config.vision_config.update(vision)
    config.text_config.rope_parameters["mrope_section"] = [4, 2, 2]
    stock = tiny_model(transformers.AutoModelForImageTextToText, config).to(DEVICE)
    ids = torch.tensor([[61, 63, 63, 9, 61, 63, 5]], device=DEVICE)
    inputs = {"input_ids": ids, "labels": ids, "mm_token_type_ids": (ids == 63).int(), "use_cache": False}
    inputs |= {"pixel_values": torch.randn(12, 12, device=DEVICE)}
    inputs |= {"image_grid_thw": torch.tensor([[1, 2, 4], [1, 2, 2]], device=DEVICE)}
    assert_all_fused(stock, inputs, DENSE)


@pytest.mark.oldest_transformers
def test_a_delta_net_keeps_packed_documents_apart():
    """Without its optional packages, the stock layer ignores the boundaries or raises."""
    stock = causal_model("qwen3_5_text").model.layers[0].linear_attn
    net, x = copy.deepcopy(stock), torch.randn(1, 7, 32, device=DEVICE)
    tw.patch(net)
    boundaries, ids = [torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([0, 3, 7], [[0] * 3 + [1] * 4])]
    expected = torch.cat([stock(part) for part in x.split([3, 4], 1)], 1)
    assert_close(net(x, cu_seq_lens_q=boundaries, seq_idx=ids), expected)
    assert_close(net(x, cu_seq_lens_q=boundaries), expected)


@pytest.mark.parametrize("model_type", MODEL_TYPES)
@pytest.mark.share(2)
def test_no_causal_type_differs_from_stock(model_type, request):
    if MODEL_TYPES.index(model_type) % 40 != 2 and not request.config.getoption("--every-sample"):
        pytest.skip("runs with --every-sample")
    if isinstance(row := row_of(model_type), str):
        pytest.skip(f"the stock model does not build tiny: {row}")
    assert row.difference is None
