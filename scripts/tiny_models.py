"""Builds a transformers model of any type, with random weights, small enough for Triton's interpreter."""

from __future__ import annotations

import inspect
from typing import Any

import torch
import transformers

_MAX_PARAMETERS = 10_000_000
_SIZES = {
    64: """vocab_size vocab_size_per_layer_input max_position_embeddings n_positions max_target_positions
        shape_vocab_size encoder_hash_byte_group_vocab""",
    32: """hidden_size d_model n_embd embed_dim dim emb_dim embedding_size word_embed_proj_dim intermediate_size
        intermediate_size_mlp ffn_dim d_ff n_inner encoder_ffn_dim decoder_ffn_dim ffn_hidden_size moe_intermediate_size
        shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size out_hidden_size lru_width
        input_embedding_size output_embedding_size attention_hidden_size d_inner mamba_d_ssm d_embed
        moe_shared_expert_intermediate_size dense_intermediate_size shared_experts_intermediate_size
        mlp_only_intermediate_size adapter_in_dim adapter_out_dim adapter_input_size""",
    16: """head_dim d_head kv_channels qk_nope_head_dim v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim
        linear_value_head_dim index_head_dim hidden_size_per_layer_input swa_head_dim global_head_dim
        linear_head_dim""",
    8: """qk_rope_head_dim num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim state_size
        mamba_d_state ssm_state_size mamba_chunk_size chunk_size mamba_d_head mamba_head_dim downsample_hidden_size""",
    3: "sliding_window",
    2: """num_attention_heads n_head n_heads num_heads encoder_attention_heads decoder_attention_heads attention_heads
        num_key_value_heads num_kv_heads linear_num_key_heads linear_num_value_heads num_experts_per_tok moe_k moe_topk
        n_group index_n_heads num_expert_group num_experts_per_token linear_num_heads""",
    1: "topk_group first_k_dense_replace n_shared_experts mamba_n_groups n_groups",
    0: "pad_token_id num_kv_shared_layers num_nextn_predict_layers",
}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers", "decoder_layers", "depth")
# Some configs leave these None, and then do not build.
_NEEDED = ("head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts", "n_shared_experts")
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
# For the types whose sizes depend on each other, or whose defaults do not run.
_SETTINGS: dict[str, dict[str, Any]] = {
    "blt_global_transformer": {"hidden_size": 64, "head_dim": 32},
    "blt_local_decoder": {"hidden_size_global": 64},
    "blt_local_encoder": {"hidden_size_global": 64},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE | {"mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 10000.0, "kv_n_heads": 2, "clip_qkv": 1.0}},
    "dots3_note_text": {
        "head_dim": 24,
        "per_layer_config": {},
        "rope_parameters": {
            kind: _ROPE | {"partial_rotary_factor": 1 / 3} for kind in ("indexed_attention", "sliding_attention")
        },
    },
    "falcon_h1": {"mamba_d_ssm": 64},
    "kolibri1_1": {
        "index_layers": [1],
        "index_num_heads": 1,
        "kv_source_layers": [0, 1, 1],
        "layer_types": ["sliding_attention", "indexed_attention", "indexed_attention"],
        "mlp_only_layers": [0],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "longcat_flash": {"head_dim": 8, "qk_head_dim": 24, "zero_expert_num": 2},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "qwen4_exp_text": {
        "indexer_budget": 4,
        "indexer_compress_ratio": 2,
        "indexer_head_dim": 16,
        "indexer_kv_heads": 1,
        "indexer_n_heads": 2,
    },
    "reformer": {"axial_pos_shape": (2, 3), "axial_pos_embds_dim": (16, 16), "hash_seed": 0},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "attention_head_dim": 32,
        "attention_hidden_size": 64,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "num_hidden_layers": 3,
    },
    "zamba2": {"attention_hidden_size": 64},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(model_type: str, **changes: Any) -> Any:
    config = transformers.AutoConfig.for_model(model_type)
    return type(config)(**_shrunk(config) | changes)


def _shrunk(config: Any) -> dict[str, Any]:
    """Lists with an entry for each layer keep the first layers that together have every kind."""
    given: dict[str, Any] = {name: x for name, x in vars(config).items() if not name.startswith("_")}
    layers = next((given[name] for name in _DEPTHS if isinstance(given.get(name), int)), 0)
    by_layer: dict[str, Any] = {
        name: x for name, x in given.items() if isinstance(x, list | tuple) and len(x) == layers
    }
    kinds = [repr([x[index] for x in by_layer.values()]) for index in range(layers)]
    kept = sorted({kinds.index(kind) for kind in kinds})[:3]
    kept = kept * 2 if len(kept) == 1 else kept

    shrunk: dict[str, Any] = {name: [x[index] for index in kept] for name, x in by_layer.items()}
    for name, x in given.items():
        if isinstance(x, transformers.PreTrainedConfig):
            shrunk[name] = _shrunk(x) | {"model_type": x.model_type}
        elif name in _DEPTHS and isinstance(x, int):
            shrunk[name] = len(kept)
        elif name in _SIZE_OF and (isinstance(x, int) or (x is None and name in _NEEDED)):
            shrunk[name] = _SIZE_OF[name]
        elif name.endswith("token_id") and isinstance(x, int):
            shrunk[name] = min(x, 63)
        elif ("dropout" in name or name.endswith(("pdrop", "layerdrop", "jitter_noise"))) and isinstance(x, float):
            shrunk[name] = 0.0
        elif name == "is_decoder":
            shrunk[name] = True
    if "qk_rope_head_dim" in shrunk:
        shrunk = {name: x for name, x in shrunk.items() if name != "head_dim"}
    if "mamba_d_head" in shrunk or "mamba_head_dim" in shrunk:
        shrunk |= {name: 8 for name in ("mamba_n_heads", "mamba_num_heads") if name in given}
    return shrunk | _SETTINGS.get(config.model_type, {})


def tiny_model(auto_class: Any, config: Any) -> Any:
    """Its weights are large and all different, since small or constant ones would hide a mix-up."""
    with torch.device("meta"):
        count = sum(x.numel() for x in auto_class.from_config(config).parameters())
    if count > _MAX_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = auto_class.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for x in model.parameters():
            x.add_(torch.randn_like(x) / 8)
    return model


def text_inputs(model: Any) -> dict[str, Any]:
    """A padded batch, with labels."""
    ids = torch.tensor([[5, 9, 33, 2, 60, 8], [7, 41, 12, 4, 0, 0]], device=model.device)
    inputs = {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}
    kinds = [x.kind for x in inspect.signature(model.forward).parameters.values()]
    return inputs | ({"use_cache": False} if inspect.Parameter.VAR_KEYWORD in kinds else {})
