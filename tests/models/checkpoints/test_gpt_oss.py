import json

import pytest
import torch
from support import DEVICE
from support.moe_models import (
    EXPERTS,
    PACKING,
    logits_and_gradients,
    our_kernels_ran,
    save_packed_gpt_oss,
    tiny_model,
    tokens,
)

import tilewright as tw

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")


@pytest.fixture
def checkpoint(tmp_path):
    return save_packed_gpt_oss(tmp_path)


def unpacked(path):
    """By transformers' own decoder."""
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True), "experts_implementation": "eager"}
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, **options).float().to(DEVICE)


def test_it_trains_through_experts_that_are_never_unpacked(checkpoint, slow):
    model, reference = tw.moe.load_gpt_oss(checkpoint, dtype=torch.float32).to(DEVICE), unpacked(checkpoint)
    reference.get_submodule(EXPERTS).requires_grad_(False)
    actual = logits_and_gradients(model)
    assert our_kernels_ran()
    assert actual["model.layers.0.mlp.router.weight"].any()
    torch.testing.assert_close(actual, logits_and_gradients(reference), rtol=1e-3, atol=1e-4)
    held = {name: x.dtype for name, x in model.get_submodule(EXPERTS).state_dict().items() if "bias" not in name}
    assert list(held.values()) == [torch.uint8] * 4
    assert torch.equal(*(m.generate(tokens(), max_new_tokens=2, do_sample=False) for m in (model, reference)))
    transformers.trainer_utils.validate_quantization_for_training(model)


def test_it_saves_in_the_format_that_it_read(checkpoint, tmp_path_factory):
    saved = tmp_path_factory.mktemp("saved")
    model = tw.moe.load_gpt_oss(checkpoint, dtype=torch.bfloat16).to(DEVICE)
    model.save_pretrained(saved)
    assert json.loads((saved / "config.json").read_text())["quantization_config"] == PACKING
    before, after = (safetensors.load_file(path / "model.safetensors") for path in (checkpoint, saved))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert torch.equal(tw.moe.load_gpt_oss(saved).to(DEVICE)(tokens()).logits, model(tokens()).logits)
    assert our_kernels_ran()


def test_a_missing_tensor_is_named(checkpoint):
    tensors = safetensors.load_file(checkpoint / "model.safetensors")
    kept = {name: x.clone() for name, x in tensors.items() if not name.endswith("down_proj_scales")}
    safetensors.save_file(kept, checkpoint / "model.safetensors", {"format": "pt"})
    with pytest.raises(ValueError, match=r"lacks 1 of .*down_proj_scales"):
        tw.moe.load_gpt_oss(checkpoint)


@pytest.mark.parametrize(("model_type", "message"), [("gpt_oss", "not an MXFP4"), ("mixtral", "holds a mixtral model")])
def test_other_checkpoints_are_refused(model_type, message, tmp_path):
    tiny_model(model_type).config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        tw.moe.load_gpt_oss(tmp_path)
