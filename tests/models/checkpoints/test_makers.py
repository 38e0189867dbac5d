"""Each format against its maker's own code, in both directions. A test is skipped unless that package is installed."""

import json

import pytest
import torch
from support.quantised import SCHEMES, rewrite, save_quantised, small_model, tensors_in

import tilewright as tw

transformers = pytest.importorskip("transformers")

LAYER = "model.layers.0.mlp.down_proj"


def ours(folder, **options):
    return tw.load(folder, **options).get_submodule(LAYER).packed.dequantize(torch.float32)


def layer_in(folder):
    return {name.removeprefix(f"{LAYER}."): x for name, x in tensors_in(folder).items() if name.startswith(LAYER)}


def with_layer(folder, parts, settings):
    """A checkpoint in which only that layer is packed."""
    small_model(intermediate_size=256).save_pretrained(folder)
    tensors = {name: x for name, x in tensors_in(folder).items() if not name.startswith(LAYER)}
    rewrite(folder, tensors | {f"{LAYER}.{name}": x for name, x in parts.items()}, quantization_config=settings)
    return folder


def assert_saves_the_same(folder, saved):
    tw.load(folder).save_pretrained(saved)
    torch.testing.assert_close(
        *[{k: x.double() for k, x in layer_in(f).items()} for f in (saved, folder)], rtol=0, atol=0
    )


@pytest.mark.parametrize(("nested", "storage"), [(False, torch.uint8), (True, torch.uint8), (True, torch.float32)])
def test_we_read_bitsandbytes(nested, storage, tmp_path):
    functional = pytest.importorskip("bitsandbytes.functional")
    options = {"quant_type": "nf4", "compress_statistics": nested, "quant_storage": storage}
    values, state = functional.quantize_4bit(torch.randn(64, 256), **options)
    parts = {"weight": values} | {f"weight.{name}": x for name, x in state.as_dict(packed=True).items()}
    folder = with_layer(tmp_path, parts, SCHEMES["nf4"].settings)
    torch.testing.assert_close(ours(folder), functional.dequantize_4bit(values, state), rtol=1e-6, atol=0)


def test_bitsandbytes_reads_us_and_rounds_as_we_do(tmp_path):
    functional = pytest.importorskip("bitsandbytes.functional")
    original = small_model()
    original.save_pretrained(tmp_path / "plain")
    tw.load(tmp_path / "plain", quantize="nf4").save_pretrained(tmp_path / "saved")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved", device_map="cpu")
    weight = theirs.get_submodule(LAYER).weight
    unpacked = functional.dequantize_4bit(weight.data, weight.quant_state)
    torch.testing.assert_close(ours(tmp_path / "saved"), unpacked, rtol=1e-6, atol=0)
    values, state = functional.quantize_4bit(
        original.get_submodule(LAYER).weight, quant_type="nf4", compress_statistics=True
    )
    assert values.equal(weight.data)
    torch.testing.assert_close(weight.quant_state.state2.code, state.state2.code)


@pytest.mark.parametrize(
    "scheme", [name for name in SCHEMES if "compressed" in name and "order" not in name] + ["int4", "mxfp4"]
)
def test_compressed_tensors_reads_us(scheme, tmp_path):
    pytest.importorskip("compressed_tensors", "0.21")
    model = small_model(hidden_size=128, intermediate_size=256).bfloat16()
    packed, plain = save_quantised(tmp_path, scheme if scheme in SCHEMES else "awq", model)
    model = tw.load(packed) if scheme in SCHEMES else tw.load(plain, quantize=scheme)
    model.save_pretrained(tmp_path / "saved")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    ids = torch.tensor([[1, 2, 3]])
    theirs(ids)  # it unpacks on first use
    torch.testing.assert_close(theirs.get_submodule(LAYER).weight, model.dequantize().get_submodule(LAYER).weight)


def test_we_read_compressed_tensors_with_zero_points(tmp_path):
    pytest.importorskip("compressed_tensors", "0.21")
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
    from compressed_tensors.quantization import QuantizationScheme

    settings = json.loads(json.dumps(SCHEMES["compressed int4"].settings))
    settings["config_groups"]["group_0"]["weights"]["symmetric"] = False
    scheme = QuantizationScheme(**settings["config_groups"]["group_0"])
    parts = {"weight": torch.randn(64, 256), "weight_scale": torch.rand(64, 8) + 0.1}
    parts = Compressor.compress(parts | {"weight_zero_point": torch.randint(-8, 8, (64, 8), dtype=torch.int8)}, scheme)
    folder = with_layer(tmp_path / "theirs", parts, settings)
    assert ours(folder).equal(Compressor.decompress(parts, scheme)["weight"])
    assert_saves_the_same(folder, tmp_path / "saved")
