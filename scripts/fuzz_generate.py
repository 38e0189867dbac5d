"""Draws mixes of `generate`'s options, and compares a tiny patched float32 model with stock on each.

    python scripts/fuzz_generate.py --count 200

Tokens, streamed values and the random state must be equal, and scores, logits and the cache close. It uses the GPU if
there is one, and exits with 1 on a difference.
"""

from __future__ import annotations

import argparse
import copy
import sys
import warnings
from collections import Counter
from functools import cache
from random import Random
from typing import Any

import torch
import transformers
from tiny_models import tiny_config, tiny_model
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilewright as tw

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
MODEL_TYPES = ("llama", "qwen3", "gemma3_text", "qwen3_moe", "gpt_oss", "qwen3_5_text", "deepseek_v3", "llama4_text")
_LONGEST = 140 if DEVICE == "cuda" else 4
# Each is drawn with its chance.
_OPTIONS: dict[str, tuple[float, tuple[Any, ...]]] = {
    "repetition_penalty": (0.3, (1.3, 0.8)),
    "min_new_tokens": (0.2, (2, 3)),
    "no_repeat_ngram_size": (0.1, (3,)),
    "suppress_tokens": (0.1, ([3, 4, 5],)),
    "bad_words_ids": (0.05, ([[7], [8, 9]],)),
    "renormalize_logits": (0.05, (True,)),
    "prefill_chunk_size": (0.05, (3,)),
    "output_scores": (0.3, (True,)),
    "output_logits": (0.3, (True,)),
    "return_dict_in_generate": (0.5, (True,)),
    "output_hidden_states": (0.03, (True,)),
    "use_cache": (0.03, (False,)),
}
_SAMPLING: dict[str, tuple[float, tuple[Any, ...]]] = {
    "temperature": (0.6, (0.7, 1.5)),
    "top_k": (0.6, (None, 1, 5, 20)),
    "top_p": (0.5, (0.9, 0.5)),
    "min_p": (0.3, (0.05, 0.3)),
    "typical_p": (0.05, (0.9,)),
    "num_return_sequences": (0.15, (2, 3)),
}


class Listener:
    """A streamer, a logits processor and a stopping criterion, which all note what they are given."""

    def __init__(self) -> None:
        self.seen: list[Any] = []

    def put(self, tokens: Tensor) -> None:
        self.seen.append(("put", tokens.device.type, tokens.dtype, tokens.tolist()))

    def end(self) -> None:
        self.seen.append("end")

    def process(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self.seen.append(("process", scores.dtype, input_ids.tolist()))
        return scores.roll(input_ids.size(1), 1)

    def stop(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        self.seen.append(("stop", scores and len(scores), input_ids.tolist()))
        return input_ids[:, -1] % 11 == 3


@cache
def twins(model_type: str) -> tuple[Any, Any]:
    sizes = {"max_position_embeddings": 256, "num_key_value_heads": 1 + (model_type == "deepseek_v3")}
    chunks = {"attention_chunk_size": 5, "floor_scale": 4} if model_type == "llama4_text" else {}
    stock = tiny_model(transformers.AutoModelForCausalLM, tiny_config(model_type, **sizes, **chunks)).to(DEVICE).eval()
    tw.patch(model := copy.deepcopy(stock))
    return stock, model


def outcome(model: Any, seed: int) -> tuple[Any, dict[str, Any]]:
    """Returns what must be equal, and what must be close."""
    draw, listener = Random(seed), Listener()
    batch, length = draw.choice((1, 1, 2, 3, 19 if DEVICE == "cuda" else 1)), draw.randint(2, 9)
    ids = torch.tensor([[draw.randint(1, 63) for _ in range(length)] for _ in range(batch)], device=DEVICE)
    for row in ids[1:]:
        row[: draw.randrange(length)] = 0
    ids[:, length // 2 - 1] *= draw.random() > 0.1
    options: dict[str, Any] = {"input_ids": ids, "attention_mask": (ids != 0).long(), "pad_token_id": 0}
    options |= {"max_new_tokens": draw.choice((1, 3, 4, _LONGEST)), "do_sample": draw.random() < 0.6}
    options["eos_token_id"] = draw.choice((None, 5, list(range(1, 64, 4))))
    for name, (chance, values) in (_OPTIONS | (_SAMPLING if options["do_sample"] else {})).items():
        if draw.random() < chance:
            options[name] = draw.choice(values)
    if "use_cache" in options:
        options.pop("prefill_chunk_size", None)
    extras = {"streamer": listener, "logits_processor": [listener.process], "stopping_criteria": [listener.stop]}
    options |= {name: x for name, x in extras.items() if draw.random() < 0.25}

    cache, kind = None, draw.random()
    is_plain = not options.keys() & {"num_return_sequences", "use_cache", "prefill_chunk_size"}
    if kind < 0.2 and is_plain:
        cache = options["past_key_values"] = transformers.DynamicCache(config=model.config)
    elif kind < 0.3 and is_plain:
        options["inputs_embeds"] = model.get_input_embeddings()(options.pop("input_ids")).detach()
    elif kind < 0.33 and is_plain and "streamer" not in options and not options["do_sample"]:
        options["num_beams"] = 2
    torch.manual_seed(seed)
    with torch.inference_mode(draw.random() < 0.3):
        result = model.generate(**options)
        if cache is not None:  # a second turn, which goes on from the cache
            ids = torch.cat([getattr(result, "sequences", result), ids[:, -1:]], 1)
            mask = torch.nn.functional.pad(options["attention_mask"], (0, ids.size(1) - length), value=1)
            result = model.generate(**options | {"input_ids": ids, "attention_mask": mask, "max_new_tokens": 3})

    fields = {"sequences": result} if isinstance(result, Tensor) else dict(result)
    cache = fields.pop("cache", None) or fields.pop("past_key_values", cache)
    names = "keys", "values", "conv_states", "recurrent_states"
    fields["layers"] = [[getattr(layer, name, None) for name in names] for layer in getattr(cache, "layers", ())]
    lengths = [layer.get_seq_length() for layer in getattr(cache, "layers", ()) if hasattr(layer, "keys")]
    equal = type(result), type(cache), lengths, fields.pop("sequences").tolist(), listener.seen
    return (*equal, torch.rand(2, device=DEVICE).tolist()), fields


def check(seed: int) -> set[str]:
    """Raises on a difference. Returns the report's reasons, which are none if the call was replayed."""
    stock, model = twins(MODEL_TYPES[seed % len(MODEL_TYPES)])
    # In torch 2.11, the fused float32 kernel is wrong for a masked 65th query whose heads share one KV head.
    with sdpa_kernel(SDPBackend.MATH):
        expected = outcome(stock, seed)
    tw.report(reset=True)
    with tw.enabled(mode="all", device=DEVICE, include=None if DEVICE == "cuda" else []):
        actual = outcome(model, seed)
    assert actual[0] == expected[0], f"{actual[0]} is not stock's {expected[0]}"
    torch.testing.assert_close(actual[1], expected[1], rtol=1e-3, atol=2e-4)
    calls = tw.report().modules["generate"]
    assert calls.fused or calls.reasons
    return set(calls.reasons)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="of the first mix")
    parser.add_argument("--step", type=int, default=1, help="between seeds, to share them among processes")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    counts = Counter[str]()
    for seed in range(options.seed, options.seed + options.count * options.step, options.step):
        try:
            counts.update(check(seed) or ["replayed"])
        except Exception as error:
            counts["differed"] += 1
            print(f"--seed {seed}: {type(error).__name__}: {str(error)[:600]}", flush=True)
    print(dict(counts))
    sys.exit(counts["differed"] > 0)


if __name__ == "__main__":
    main()
