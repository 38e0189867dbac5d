"""What `tw.load` cannot read, it refuses by name."""

import re

import pytest
import torch
from support.quantised import SCHEMES, compressed, rewrite, save_quantised, small_model, tensors_in

import tilewright as tw

pytest.importorskip("transformers")

DOWN = "model.layers.0.mlp.down_proj."
GPTQ, AWQ = SCHEMES["gptq"].settings, SCHEMES["awq"].settings


def refused(text, error=ValueError):
    return pytest.raises(error, match=re.escape(text))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "hqq"}, "quant_method='hqq'"),
        ({"bits": 4}, "quant_method=None"),
        (GPTQ | {"bits": 8}, "bits=8"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format='marlin'"),
        (AWQ | {"version": "gemv"}, "version='gemv'"),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, "load_in_8bit=True"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bnb_4bit_quant_type='fp4'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt='e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        (compressed("nvfp4-pack-quantized", num_bits=4), "format='nvfp4-pack-quantized'"),
        (compressed("pack-quantized", num_bits=8), "num_bits=8"),
        (compressed("pack-quantized", num_bits=4) | {"transform_config": {"config_groups": {}}}, "transform_config"),
    ],
)
def test_an_unknown_scheme_before_any_weights_are_looked_for(settings, named, tmp_path):
    small_model().config.save_pretrained(tmp_path)
    rewrite(tmp_path, quantization_config=settings)
    with refused(named):
        tw.load(tmp_path)


@pytest.mark.parametrize(
    "scheme",
    [
        "fp8, blocks",
        "fbgemm",
        "gptq, ordered",
        "awq",
        "compressed int4, zeros and order",
        "nf4, nested",
        "compressed mxfp4",
    ],
)
def test_each_missing_or_misshapen_tensor(scheme, tmp_path):
    packed, _ = save_quantised(tmp_path, scheme, small_model())
    tensors = tensors_in(packed)
    for key in [key for key in tensors if key.startswith(DOWN)]:
        rewrite(packed, tensors | {key: torch.cat([tensors[key]] * 2)})
        with refused(key):
            tw.load(packed)
        rewrite(packed, {name: x for name, x in tensors.items() if name != key})
        if not key.endswith("_shape"):  # it only repeats what the config says
            with refused(f"lacks {key}"):
                tw.load(packed)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({DOWN + "g_idx": torch.zeros(192, dtype=torch.int32)}, "g_idx does not put 32 columns in each group"),
        ({DOWN + "pre_quant_scale": torch.ones(192)}, DOWN + "pre_quant_scale"),
        ({DOWN + "weight_scale": torch.ones(1)}, DOWN + "weight_scale"),
        ({"model.layers.0.mlp.act_fn.scales": torch.ones(192)}, "no place for model.layers.0.mlp.act_fn.scales"),
        ({DOWN + "bias": torch.ones(64)}, DOWN + "bias is not zero"),
        ({"model.norm.weight": None}, "such as model.norm.weight"),
        ({DOWN + part: None for part in ("qweight", "qzeros", "scales", "g_idx")}, f"such as {DOWN}weight"),
    ],
)
def test_other_faults_in_the_tensors(change, named, tmp_path):
    packed, _ = save_quantised(tmp_path, "gptq", small_model())
    rewrite(packed, {name: x for name, x in (tensors_in(packed) | change).items() if x is not None})
    with refused(named):
        tw.load(packed)


def test_a_plain_tensor_of_the_wrong_shape(tmp_path):
    packed, _ = save_quantised(tmp_path, "gptq", small_model())
    rewrite(packed, tensors_in(packed) | {"model.norm.weight": torch.ones(1)})
    with pytest.raises((ValueError, RuntimeError), match=r"model.norm.weight is \[1\]|ignore_mismatched_sizes"):
        tw.load(packed)  # later releases of transformers check it themselves


def test_an_experts_bias_must_be_zero(tmp_path):
    packed, _ = save_quantised(tmp_path, "gptq", small_model("mixtral"))
    key = "model.layers.0.block_sparse_moe.experts.1.w2.bias"
    rewrite(packed, tensors_in(packed) | {key: torch.zeros(64)})
    tw.load(packed)
    rewrite(packed, tensors_in(packed) | {key: torch.ones(64)})
    with refused(f"{key} is not zero"):
        tw.load(packed)


def test_a_truncated_file(tmp_path):
    file = save_quantised(tmp_path, "awq", small_model())[0] / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with refused(f"{file} is cut short", OSError):
        tw.load(file.parent)


def test_a_missing_expert(tmp_path):
    packed, _ = save_quantised(tmp_path, "awq", small_model("mixtral"))
    rewrite(packed, {name: x for name, x in tensors_in(packed).items() if "experts.2.w3" not in name})
    with refused("lacks a matrix of expert 2"):
        tw.load(packed)


def test_a_config_and_tensors_that_disagree(tmp_path):
    packed, plain = save_quantised(tmp_path, "fp8, blocks", small_model())
    rewrite(plain, quantization_config=GPTQ)
    with refused("none of its weights is packed"):
        tw.load(plain)
    rewrite(packed, quantization_config=None)
    with refused("weight_scale_inv, but no quantization_config"):
        tw.load(packed)
    with refused("is packed already"):
        tw.load(packed, quantize="nf4")


@pytest.mark.parametrize(
    ("options", "named", "error"),
    [
        ({"quantize": "int8"}, "not 'int8'", ValueError),
        ({"quantize": "fp8"}, "these are awq already", ValueError),
        ({"device_map": {"model": "cpu", "lm_head": "disk"}}, "puts some on 'disk'", ValueError),
        ({"device_map": {"model": 0, "lm_head": "cpu"}}, "puts some on 'cpu'", ValueError),
        ({"model_class": "LlamaModel"}, "not 'LlamaModel'", TypeError),
        ({"tp_plan": "auto"}, "tp_plan", ValueError),
        ({"quantization_config": {}}, "takes no quantization_config", TypeError),
    ],
)
def test_options(options, named, error, tmp_path):
    with refused(named, error):
        tw.load(save_quantised(tmp_path, "awq", small_model())[0], **options)
