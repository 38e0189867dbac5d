"""Whole transformers models with random weights, as workloads."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.bench.workloads import Data, Workload

_DECODED_TOKENS = 32


def _llama(new: Data) -> Any:
    """Llama-1B."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    config = LlamaConfig(
        hidden_size=new.size(2048),
        intermediate_size=new.size(8192),
        num_hidden_layers=max(16 // new.shrink, 1),
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=new.size(128256),
        tie_word_embeddings=True,
    )
    with torch.device(new.device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def _step(model: Any, tokens: torch.Tensor) -> torch.Tensor:
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    model.zero_grad()
    return loss.detach()


def _decode(model: Any, prompt: torch.Tensor) -> torch.Tensor:
    """The first step's logits: with random weights, later tokens turn on rounding."""
    count = {"max_new_tokens": _DECODED_TOKENS, "min_new_tokens": _DECODED_TOKENS}
    return model.generate(
        prompt, do_sample=False, pad_token_id=0, output_logits=True, return_dict_in_generate=True, **count
    ).logits[0]


MODELS = [
    Workload("Llama-1B step", _step, lambda new: (_llama(new).train(), new.ids(4 * 2048, 128256).view(4, -1))),
    Workload("Llama-1B, 32 tokens", _decode, lambda new: (_llama(new).eval(), new.ids(128, 128256).view(1, -1))),
]
