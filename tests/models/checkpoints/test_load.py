"""`tw.load` on checkpoints that were written from the formats' specifications."""

import copy
import json

import pytest
import torch
from support import DEVICE
from support.moe_models import EXPERTS, our_kernels_ran, save_packed_gpt_oss, tokens
from support.quantised import SCHEMES, rewrite, save_quantised, small_model, tensors_in

import tilewright as tw
from tilewright.models.checkpoints.layers import PackedLinear, PackedModule

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.oldest_transformers

Q_PROJ, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.down_proj"


def load(folder, **options):
    return tw.load(folder, **{"dtype": torch.float32, "device_map": DEVICE} | options)


def stock(folder, auto="AutoModelForCausalLM"):
    return (
        getattr(transformers, auto)
        .from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
        .to(DEVICE)
    )


def packed_modules(model):
    return [name for name, module in model.named_modules() if isinstance(module, PackedModule)]


def settings_in(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def assert_same_weights(model, reference):
    assert packed_modules(model)
    torch.testing.assert_close(model.dequantize().state_dict(), reference.state_dict(), rtol=2e-7, atol=0)


def assert_same_tensors(saved, original):
    after, before = tensors_in(saved), tensors_in(original)
    assert {name: (x.dtype, x.shape) for name, x in after.items()} == {n: (x.dtype, x.shape) for n, x in before.items()}
    assert [name for name, x in after.items() if not x.double().equal(before[name].double())] == []


def logits_and_input_gradient(model):
    x = model.get_input_embeddings()(tokens()).detach().requires_grad_()
    result = model(inputs_embeds=x, labels=tokens())
    return result.logits + 0, torch.autograd.grad(result.loss, x)[0]


def assert_same_function(model, reference):
    actual = logits_and_input_gradient(model)
    assert our_kernels_ran()
    torch.testing.assert_close(actual, logits_and_input_gradient(reference), rtol=1e-3, atol=2e-4)


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_it_reads_each_scheme_and_saves_what_it_read(scheme, model_type, tmp_path):
    packed, plain = save_quantised(tmp_path, scheme, small_model(model_type))
    model = load(packed)
    assert len(packed_modules(model)) == (7 if model_type == "llama" else 5)
    model.save_pretrained(tmp_path / "saved")
    assert settings_in(tmp_path / "saved") == SCHEMES[scheme].settings
    if (scheme, model_type) == ("nf4, nested", "mixtral"):  # experts hold their scales expanded
        assert_same_weights(load(tmp_path / "saved"), stock(plain))
    else:
        assert_same_tensors(tmp_path / "saved", packed)
    assert_same_weights(model, stock(plain))


@pytest.mark.parametrize(
    ("scheme", "model_type"),
    [
        ("fp8, blocks", "mixtral"),
        ("nf4, nested", "qwen3_moe"),
        ("gptq, ordered", "qwen3_moe"),
        ("gptq v2, each in its own order", "qwen3_moe"),
        ("compressed mxfp4", "qwen2"),
    ],
)
@pytest.mark.share(2)
def test_results_and_gradients(scheme, model_type, tmp_path):
    packed, plain = save_quantised(tmp_path, scheme, small_model(model_type))
    assert_same_function(load(packed), stock(plain))


def test_experts_keep_a_fused_router_and_skip_empty_slots(tmp_path):
    packed, plain = save_quantised(tmp_path, "gptq, ordered", small_model("qwen3_moe"))
    model, reference = load(packed), stock(plain)
    assert "model.layers.0.mlp.gate" in tw.patch(model).changed
    x, weights = torch.randn(2, 64, device=DEVICE), torch.rand(2, 2, device=DEVICE)
    ids = torch.tensor([[1, 4], [-1, 3]], device=DEVICE)
    expected = reference.get_submodule(EXPERTS)(x, ids % 4, weights * (ids == ids % 4))
    torch.testing.assert_close(model.get_submodule(EXPERTS)(x, ids, weights), expected, rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(*[m.get_submodule(EXPERTS).gate_up_proj + 0 for m in (model, reference)])


def test_scales_keep_their_precision_and_siblings_share_their_order(tmp_path):
    packed, _ = save_quantised(tmp_path, "gptq, ordered", small_model())
    model = load(packed, dtype=torch.bfloat16, device_map=None).to(DEVICE)
    attention = model.model.layers[0].self_attn
    assert attention.q_proj.packed.order is attention.v_proj.packed.order is not None
    assert (attention.q_proj.packed.scales.dtype, attention.q_proj.weight.dtype) == (torch.float16, torch.bfloat16)
    assert {x.dtype for x in model.parameters() if x.requires_grad} == {torch.bfloat16}


def test_symmetric_weights_in_their_own_order_hold_neither_zero_points_nor_an_order(tmp_path):
    weight = load(save_quantised(tmp_path, "gptq, symmetric", small_model())[0]).get_submodule(DOWN).packed
    assert (weight.scales.shape, weight.order) == ((64, 6), None)


def test_gpt_oss(tmp_path):
    folder = save_packed_gpt_oss(tmp_path / "packed")
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "experts_implementation": "eager"}
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).float().to(DEVICE)
    assert_same_function(load(folder), reference)
    load(folder, dtype=torch.bfloat16).save_pretrained(tmp_path / "saved")
    assert_same_tensors(tmp_path / "saved", folder)


def test_a_vision_language_model_with_renamed_weights(tmp_path):
    vision = {"model_type": "clip_vision_model", "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
    config = transformers.LlavaConfig(vision_config=vision, text_config=small_model().config, image_token_id=63)
    packed, plain = save_quantised(tmp_path, "awq", transformers.LlavaForConditionalGeneration(config))
    rewrite(packed, architectures=None)
    model = load(packed)
    assert type(model) is transformers.LlavaForConditionalGeneration
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(tmp_path / "saved", packed)
    assert_same_weights(model, stock(plain, "AutoModelForImageTextToText"))


@pytest.mark.parametrize(
    ("scheme", "model", "which", "name"),
    [
        ("nf4, nested", {"intermediate_size": 72}, r"_proj\.weight", DOWN),
        ("compressed int4", {"model_type": "qwen3_moe"}, r"(_proj|gate)\.weight", "model.layers.0.mlp.gate"),
    ],
)
def test_what_cannot_stay_packed_is_unpacked_with_a_warning(scheme, model, which, name, tmp_path):
    packed, plain = save_quantised(tmp_path, scheme, small_model(**model), which)
    with pytest.warns(UserWarning, match=f"unpacked {name}.weight"):
        load(packed).save_pretrained(tmp_path / "saved")
    assert name in json.dumps(settings_in(tmp_path / "saved"))
    assert_same_weights(load(tmp_path / "saved"), stock(plain))


def test_a_plain_checkpoint_is_loaded_and_patched(tmp_path):
    small_model().save_pretrained(tmp_path)
    model, info = load(tmp_path, use_cache=False, attn_implementation="eager", output_loading_info=True)
    assert (model.config.use_cache, model.config._attn_implementation) == (False, "eager")
    assert not (packed_modules(model) or info["missing_keys"] or hasattr(model, "hf_quantizer"))
    assert_same_function(model, stock(tmp_path))


def test_transformers_keeps_its_own_quantizers(tmp_path):
    load(save_quantised(tmp_path, "awq", small_model())[0])
    ours = [
        name
        for name, cls in transformers.quantizers.auto.AUTO_QUANTIZER_MAPPING.items()
        if "tilewright" in cls.__module__
    ]
    assert ours and all(name.startswith("tilewright") for name in ours)


# The root-mean-square error of rounding normal weights to each format, as a share of their own, with a margin.
ERRORS = {"fp8": 0.03, "int4": 0.12, "nf4": 0.1, "mxfp4": 0.13}


@pytest.mark.filterwarnings("ignore:Read this checkpoint with")
@pytest.mark.parametrize("model_type", ["qwen2", "mixtral", "gpt_oss"])
@pytest.mark.parametrize("quantize", ERRORS)
def test_quantize_rounds_to_the_format_and_saves_it(quantize, model_type, tmp_path):
    original = small_model(model_type, tie_word_embeddings=True).bfloat16()
    original.save_pretrained(tmp_path / "plain", max_shard_size="50KB")
    model = load(tmp_path / "plain", quantize=quantize)
    count = 7 if model_type == "qwen2" else 1 if (quantize, model_type) == ("mxfp4", "gpt_oss") else 5
    assert len(packed_modules(model)) == count
    model.save_pretrained(tmp_path / "saved", max_shard_size="20KB")
    assert_same_weights(load(tmp_path / "saved"), model.dequantize())
    for name, x in original.float().to(DEVICE).state_dict().items():
        assert (model.state_dict()[name] - x).norm() <= ERRORS[quantize] * x.norm() * name.endswith(
            ("proj", "proj.weight")
        )


@pytest.mark.parametrize("quantize", ERRORS)
def test_quantize_in_pieces_with_zeros_and_a_nan(quantize, tmp_path):
    original, up = small_model(intermediate_size=2304), "model.layers.0.mlp.up_proj"
    weight = original.get_submodule(up).weight.data
    weight[-128:] = 0
    original.save_pretrained(tmp_path)
    unpacked = load(tmp_path, quantize=quantize).get_submodule(up).packed.dequantize(torch.float32).cpu()
    assert not unpacked[-128:].any()
    assert (unpacked - weight).norm() < ERRORS[quantize] * weight.norm()
    weight[1500, 3] = torch.nan
    original.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"{up}.weight holds an infinity or a NaN"):
        load(tmp_path, quantize=quantize)


@pytest.mark.parametrize("scheme", ["awq", "gptq, ordered", "compressed int4, zeros and order"])
def test_reading_in_pieces(scheme, tmp_path):
    packed, plain = save_quantised(tmp_path, scheme, small_model(intermediate_size=2304))
    assert_same_weights(load(packed), stock(plain))


def test_quantize_says_what_it_leaves(tmp_path):
    small_model(intermediate_size=72).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match=f"left plain {DOWN}, because its 72 columns"):
        model = load(tmp_path, quantize="int4")
    assert type(model.get_submodule(DOWN)) is torch.nn.Linear
    assert {DOWN, "lm_head"} <= set(model.config.to_dict()["quantization_config"]["ignore"])


def test_transformers_reads_our_fp8(tmp_path):
    small_model("mixtral", hidden_size=128, intermediate_size=256, head_dim=64).bfloat16().save_pretrained(
        tmp_path / "plain"
    )
    model = load(tmp_path / "plain", quantize="fp8", dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "saved")
    options = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True), "dtype": torch.bfloat16}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", **options).bfloat16().to(DEVICE)
    torch.testing.assert_close(model.dequantize().state_dict(), theirs.state_dict())


@pytest.mark.parametrize(
    ("quantize", "model", "caveat"),
    [
        ("nf4", {"model_type": "mixtral"}, "reads no NF4 experts"),
        ("fp8", {"model_type": "gpt_oss", "intermediate_size": 64}, "merged experts in fp8"),
        ("fp8", {}, "ends in a part of a block"),
        ("int4", {"model_type": "gpt2"}, "Conv1D in int4"),
        ("fp8", {"model_type": "mixtral", "intermediate_size": 256}, None),
        ("mxfp4", {"model_type": "gpt_oss"}, None),
        ("nf4", {}, None),
    ],
)
def test_saving_warns_of_what_transformers_cannot_read(quantize, model, caveat, tmp_path, recwarn):
    if model.get("model_type") == "gpt2":
        original = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=64, n_embd=64, n_layer=1, n_head=2))
    else:
        original = small_model(**model)
    original.save_pretrained(tmp_path / "plain")
    load(tmp_path / "plain", quantize=quantize).save_pretrained(tmp_path / "saved")
    warned = [str(x.message) for x in recwarn if "Read this checkpoint with" in str(x.message)]
    assert [caveat in message for message in warned] == ([True] if caveat else [])


@pytest.mark.filterwarnings("ignore:tilewright.load unpacked")
def test_a_packed_embedding_stays_tied_to_the_head(tmp_path):
    original = small_model(tie_word_embeddings=True)
    packed, plain = save_quantised(tmp_path, "compressed int4", original, r"(_proj|embed_tokens)\.weight")
    model = load(packed)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    model.save_pretrained(tmp_path / "saved")
    assert_same_weights(model, stock(plain))
    assert_same_weights(load(tmp_path / "saved"), stock(plain))


def test_a_packed_head_cannot_be_tied(tmp_path):
    packed, plain = save_quantised(tmp_path, "gptq", small_model(), r"(_proj|lm_head)\.weight")
    rewrite(packed, tie_word_embeddings=True)
    with pytest.raises(ValueError, match=r"lm_head.weight is packed, and the config ties"):
        load(packed)
    assert_same_weights(load(packed, tie_word_embeddings=False), stock(plain))


@pytest.mark.parametrize("quantize", [None, "nf4"])
def test_another_class_gets_a_new_head(quantize, tmp_path):
    packed, plain = save_quantised(tmp_path, "awq", small_model())
    folder, options = plain if quantize else packed, {"model_class": transformers.AutoModelForSequenceClassification}
    model = load(folder, quantize=quantize, num_labels=3, **options)
    assert model.score.weight.shape == (3, 64) and model.score.weight.requires_grad
    assert 0.05 < model.score.weight.std() < 0.2
    model.save_pretrained(tmp_path / "saved")
    assert_same_weights(load(tmp_path / "saved"), model.dequantize())
    torch.testing.assert_close(
        model.model.state_dict(), load(folder, quantize=quantize).dequantize().model.state_dict()
    )
    rewrite(packed, {name: x for name, x in tensors_in(packed).items() if name != "model.norm.weight"})
    with pytest.raises(ValueError, match=r"such as model.norm.weight"):
        load(packed, **options)


def test_it_counts_weights_as_if_they_were_unpacked(tmp_path):
    packed, plain = save_quantised(tmp_path, "gptq, ordered", small_model("mixtral"))
    model, reference = load(packed), stock(plain)
    assert model.num_parameters() == reference.num_parameters()
    assert model.num_parameters(exclude_embeddings=True) == reference.num_parameters(exclude_embeddings=True)
    assert model.num_parameters(only_trainable=True) == sum(x.numel() for x in model.parameters() if x.requires_grad)


@pytest.mark.parametrize("assign", [False, True])
def test_a_state_dict_whose_siblings_differ_in_order(assign, tmp_path):
    model = load(save_quantised(tmp_path / "a", "gptq, ordered", small_model())[0])
    attention = model.model.layers[0].self_attn
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    assert attention.q_proj.packed.order is attention.v_proj.packed.order
    packed, plain = save_quantised(tmp_path / "b", "gptq v2, each in its own order", small_model())
    model.load_state_dict(load(packed).state_dict(), assign=assign)
    assert_same_weights(model, stock(plain))


def test_a_state_dict_of_another_layout_is_refused(tmp_path):
    small_model().save_pretrained(tmp_path)
    model, other = [load(tmp_path, quantize="int4", dtype=dtype) for dtype in (torch.float16, torch.bfloat16)]
    before = model.get_submodule(DOWN).weight + 0
    with pytest.raises(RuntimeError, match=rf"{DOWN}.weight_scales is bf\w+16 .* in the state dict, and f\w+16"):
        model.load_state_dict(other.state_dict())
    with pytest.raises(RuntimeError, match=f"{DOWN}.weight_scales is absent"):
        model.load_state_dict({f"{DOWN}.weight_values": other.get_submodule(DOWN).packed.values}, strict=False)
    assert before.equal(model.get_submodule(DOWN).weight + 0)


def test_it_saves_the_state_dict_that_it_is_given(tmp_path):
    ours, theirs = [save_quantised(tmp_path / name, "awq", small_model("mixtral"))[0] for name in "ab"]
    rewrite(theirs, {name: x.flip(0) for name, x in tensors_in(theirs).items()})
    model = load(ours)
    model.save_pretrained(tmp_path / "given", state_dict=load(theirs).state_dict())
    assert_same_tensors(tmp_path / "given", theirs)
    model.save_pretrained(tmp_path / "own")
    assert_same_tensors(tmp_path / "own", ours)


def test_ddp_takes_16_bit_scales(tmp_path):
    model = load(save_quantised(tmp_path, "awq", small_model())[0], device_map="cpu")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    finally:
        torch.distributed.destroy_process_group()
    assert wrapped.module.get_submodule(DOWN).packed.scales.dtype is torch.float16


def test_fp8_training_says_that_a_layer_is_packed(tmp_path):
    model = load(save_quantised(tmp_path, "awq", small_model())[0])
    assert tw.patch(model, fp8=True).left[DOWN] == "a layer with packed weights does not train in FP8"


def test_adapters_train_and_load_again(tmp_path):
    peft = pytest.importorskip("peft")
    packed, _ = save_quantised(tmp_path, "gptq", small_model())
    model = peft.prepare_model_for_kbit_training(load(packed, dtype=torch.bfloat16))
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))
    layer = model.base_model.model.get_submodule(Q_PROJ)
    assert layer.base_layer.packed.scales.dtype is torch.float16
    arguments = transformers.TrainingArguments(
        tmp_path / "run", max_steps=1, learning_rate=0.01, report_to=[], use_cpu=DEVICE == "cpu", save_strategy="no"
    )
    data = [dict.fromkeys(["input_ids", "labels"], tokens()[0].cpu())]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    assert layer.lora_B["default"].weight.any()
    with pytest.raises(RuntimeError, match="packed weight is frozen"):
        model.merge_adapter()
    model.save_pretrained(tmp_path / "adapter")
    again = load(tmp_path / "adapter").get_submodule(Q_PROJ)
    assert type(again.base_layer) is PackedLinear
    assert again.lora_B["default"].weight.equal(layer.lora_B["default"].weight)

    expected = layer.base_layer.packed.dequantize(torch.float32) + layer.get_delta_weight("default")
    model.dequantize(torch.float32)
    torch.testing.assert_close(model.merge_and_unload().get_submodule(Q_PROJ).weight, expected)


def test_fp8_experts_that_are_stored_merged_and_transposed(tmp_path):
    text = small_model("qwen3_moe", moe_intermediate_size=160).config.to_diff_dict() | {
        "model_type": "qwen3_vl_moe_text"
    }
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    config = transformers.AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=vision)
    reference = transformers.AutoModelForImageTextToText.from_config(config).to(DEVICE)
    reference.save_pretrained(packed := tmp_path / "packed")
    tensors, (write, settings) = tensors_in(packed), SCHEMES["fp8, blocks"]
    for name, weight in reference.state_dict().items():
        if ".experts." in name:
            parts, weights = zip(*[write(*matrix.shape) for matrix in weight])
            weight.copy_(torch.stack(weights))
            tensors |= {name + key.removeprefix("weight"): torch.stack([x[key].T for x in parts]) for key in parts[0]}
    rewrite(packed, tensors, quantization_config=settings)
    model = load(packed)
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(tmp_path / "saved", packed)
    assert_same_weights(model, reference)


def test_a_model_can_be_copied_and_pickled(tmp_path):
    packed, plain = save_quantised(tmp_path, "gptq, ordered", small_model("mixtral"))
    torch.save(copy.deepcopy(load(packed)), tmp_path / "model.pt")
    model = torch.load(tmp_path / "model.pt", weights_only=False)
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(tmp_path / "saved", packed)
    assert_same_weights(model, stock(plain))
