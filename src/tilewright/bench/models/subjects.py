"""The models that are benchmarked, with random weights. Only torch and transformers are used here."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

PROMPT_TOKENS, NEW_TOKENS = 128, 32

# These sizes replace a model's own when a benchmark is tried out in the interpreter.
_TINY = {
    **{"hidden_size": 32, "intermediate_size": 32, "moe_intermediate_size": 32, "vocab_size": 64, "head_dim": 16},
    **{"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1},
    **{
        "num_experts": 2,
        "num_local_experts": 2,
        "num_experts_per_tok": 2,
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 1,
    },
}


class Subject(NamedTuple):
    name: str
    model_type: str
    sizes: dict[str, Any]
    auto_class: str = "AutoModelForCausalLM"

    def build(self, device: str, tiny: bool = False, seed: int = 0) -> Any:
        import transformers

        sizes = {name: _TINY.get(name, size) if tiny else size for name, size in self.sizes.items()}
        sizes |= {"max_position_embeddings": 8192, "eos_token_id": None}
        config = transformers.AutoConfig.for_model(self.model_type, **sizes)
        torch.manual_seed(seed)
        with torch.device(device):
            return getattr(transformers, self.auto_class).from_config(config, dtype=torch.bfloat16)


def _sizes(hidden: int, layers: int, heads: tuple[int, int, int], vocabulary: int, **others: Any) -> dict[str, Any]:
    of_heads = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads))
    return {"hidden_size": hidden, "num_hidden_layers": layers, "vocab_size": vocabulary, **of_heads, **others}


def _experts(count: int, chosen: int, width: int) -> dict[str, Any]:
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width, "norm_topk_prob": True}


LLAMA = Subject(
    "Llama-1B", "llama", _sizes(2048, 16, (32, 8, 64), 128256, intermediate_size=8192, tie_word_embeddings=True)
)
QWEN_MOE = Subject("Qwen3-MoE", "qwen3_moe", _sizes(2048, 4, (32, 4, 128), 151936, **_experts(128, 8, 768)))
QWEN_MOE_12 = Subject("Qwen3-MoE, 12 layers", "qwen3_moe", QWEN_MOE.sizes | {"num_hidden_layers": 12})
QWEN3_30B = Subject("Qwen3-30B-A3B", "qwen3_moe", QWEN_MOE.sizes | {"num_hidden_layers": 48})
# The head and the loss have the same share of a training step as in the full model.
QWEN_MOE_TWELFTH = Subject(
    "Qwen3-MoE, a twelfth of its layers and vocabulary", "qwen3_moe", QWEN_MOE.sizes | {"vocab_size": 12672}
)
QWEN2 = Subject("Qwen2, 4 layers", "qwen2", _sizes(1536, 4, (12, 2, 128), 151936, intermediate_size=8960))
QWEN3 = Subject(
    "Qwen3-1.7B", "qwen3", _sizes(2048, 28, (16, 8, 128), 151936, intermediate_size=6144, tie_word_embeddings=True)
)
MODERN_BERT = Subject(
    "ModernBERT",
    "modernbert",
    {"hidden_size": 768, "intermediate_size": 1152, "num_hidden_layers": 22, "num_attention_heads": 12},
    "AutoModel",
)
BERT = Subject(
    "BERT",
    "bert",
    {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12},
    "AutoModel",
)
QWEN3_8B = Subject("Qwen3-8B", "qwen3", _sizes(4096, 36, (32, 8, 128), 151936, intermediate_size=12288))
GEMMA3 = Subject(
    "Gemma3-1B", "gemma3_text", _sizes(1152, 26, (4, 1, 256), 262144, intermediate_size=6912, sliding_window=512)
)
_DELTA_NETS = {f"linear_num_{part}_heads": 16 for part in ("key", "value")}  # of 128, in three layers of four
QWEN3_5 = Subject(
    "Qwen3.5, 8 layers",
    "qwen3_5_text",
    _sizes(2048, 8, (8, 2, 256), 248320, intermediate_size=6144, tie_word_embeddings=True, **_DELTA_NETS),
)
GPT_OSS = Subject(
    "gpt-oss, 4 layers",
    "gpt_oss",
    _sizes(2880, 4, (64, 8, 64), 201088, intermediate_size=2880, num_local_experts=32, num_experts_per_tok=4),
)
SMALL_DENSE = Subject("small Llama", "llama", _sizes(256, 2, (4, 2, 64), 512, intermediate_size=512))
SMALL_MOE = Subject("small Qwen3-MoE", "qwen3_moe", _sizes(256, 2, (4, 2, 64), 512, **_experts(8, 2, 128)))


def with_lora(model: Any, on_experts: bool = False, **options: Any) -> Any:
    """Rank 16 on every linear layer, or on attention and the experts, where PEFT allows no dropout."""
    import peft

    targets: dict[str, Any] = {"target_modules": "all-linear", "lora_dropout": 0.05}
    if on_experts:
        targets = {"target_modules": ".*self_attn.._proj", "target_parameters": ["gate_up_proj", "down_proj"]}
    return peft.get_peft_model(model, peft.LoraConfig(r=16, **targets | options))


def random_tokens(model: Any, *shape: int) -> Tensor:
    return torch.randint(model.config.vocab_size, shape).to(model.device)


def generate(model: Any, prompt: Tensor, new_tokens: int, **options: Any) -> Any:
    """Greedy decoding. The models have no end token, so exactly `new_tokens` are generated."""
    mask = torch.ones_like(prompt)
    return model.generate(prompt, attention_mask=mask, max_new_tokens=new_tokens, do_sample=False, **options)


def forced_logits(model: Any, steps: int, **inputs: Any) -> Tensor:
    """Of `generate`, with its tokens given, since with random weights a chosen one would depend on rounding.

    The steps are compared together, because rounding alone can send a single token to another expert.
    """

    def force(input_ids: Tensor, scores: Tensor) -> Tensor:
        return scores.index_fill(1, input_ids.new_full((1,), input_ids.size(1) % scores.size(1)), 1e4)

    options = {"logits_processor": [force], "output_logits": True, "return_dict_in_generate": True}
    return torch.stack(model.generate(**inputs, **options, max_new_tokens=steps).logits)
