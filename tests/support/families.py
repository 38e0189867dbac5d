"""A tiny model of each family that `tilewright.patch` knows, beside its stock twin."""

import copy

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw
from support import DEVICE
from support.moe_models import tiny_model

FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 3},
    "qwen2": {},
    "qwen3": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 0},
    "gemma": {},
    "mixtral": {},
    "qwen3_moe": {},
    "gpt_oss": {"sliding_window": 3},
}


def stock_model(family="llama", **changes):
    options = {"num_key_value_heads": 1, "pad_token_id": 0, "bos_token_id": None} | FAMILIES.get(family, {}) | changes
    model = tiny_model(family, **options)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms, biases and sinks start as constants, which would hide a mix-up
                parameter.add_(torch.randn_like(parameter) / 4)
    return model


def twins(family="llama", **changes):
    """A patched model, and a stock one with the same weights."""
    stock = stock_model(family, **changes)
    model = copy.deepcopy(stock)
    tw.patch(model)
    return model, stock


def padded_batch():
    ids = torch.tensor([[5, 9, 33, 2, 60], [0, 0, 7, 41, 12]], device=DEVICE)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def loss_and_gradients(model, **inputs):
    inputs = inputs or padded_batch()
    model.zero_grad()
    loss = model(**inputs, labels=inputs["input_ids"].masked_fill(inputs["input_ids"] == 0, -100)).loss
    loss.backward()
    return {"loss": loss, **{name: x.grad.clone() for name, x in model.named_parameters() if x.requires_grad}}


def plain_attention():
    """For a 16-bit reference. PyTorch's default on a GPU gives left padding other results than in float32."""
    return sdpa_kernel(SDPBackend.MATH)


def generated_logits(model, tokens=2, **inputs):
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.eval().generate(**inputs, max_new_tokens=tokens, **options).logits, 1)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def layers_that_ran():
    """Our own operators since the last call, without their namespace."""
    return {name.removeprefix("tilewright::") for name in tw.report(reset=True).ran if "::" in name}


def assert_no_worse(actual, stock, exact):
    """For 16-bit results, by name."""
    for name, wanted in exact.items():
        error, stock_error = ((result[name] - wanted).norm() for result in (actual, stock))
        assert error <= 3 * stock_error + wanted.norm() / 100, name
