"""Tiny transformers models with experts, whose weights are large enough for a wrong gate to show."""

import torch

import tilewright as tw
from support import DEVICE

_SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts_per_tok": 2,
    "initializer_range": 0.2,
    "eos_token_id": None,
}
_EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 24},
    "gpt_oss": {"num_local_experts": 4},
}
EXPERTS = "model.layers.0.mlp.experts"
PACKING = {
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
    "quant_method": "mxfp4",
}


def tiny_model(model_type, experts_implementation="eager", **changes):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(model_type, **_SIZES | _EXPERTS.get(model_type, {}) | changes)
    model = AutoModelForCausalLM.from_config(config, experts_implementation=experts_implementation)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("proj_bias"):
                parameter.normal_(std=4)  # past gpt-oss's clamp
    return model.to(DEVICE)


def save_packed_gpt_oss(folder):
    from safetensors.torch import save_file

    model = tiny_model("gpt_oss", intermediate_size=64).bfloat16().cpu()
    tensors = model.state_dict()
    for name in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        tensors[f"{name}_blocks"], tensors[f"{name}_scales"] = tw.moe.MXFP4.quantize(tensors.pop(name).mT)
    model.config.quantization_config = PACKING
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def tokens():
    return torch.tensor([[5, 9, 33, 2, 60]], device=DEVICE)


def logits_and_gradients(model):
    result = model(tokens(), labels=tokens())
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return {"logits": result.logits, **dict(zip(trained, torch.autograd.grad(result.loss, list(trained.values()))))}


def our_kernels_ran():
    return any(name.startswith("tilewright::") for name in tw.report(reset=True).ran)
