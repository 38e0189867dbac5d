"""The part of `tilewright demo` that shows what `patch` does for `generate`."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from tilewright.core.dtypes import short_name
from tilewright.models.patch import patch
from tilewright.runtime.device import current_device
from tilewright.runtime.report import report
from tilewright.runtime.switch import enabled
from tilewright.tuning.timing import model_time, wall_time

_PROMPT_TOKENS = 8
_GPU_SIZES = {"vocab_size": 8192, "hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8}
_CPU_SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
_HOW_TO_INSTALL = 'To see it, run pip install "transformers>=5.17" and then the demo again.'


def show_generation(device: torch.device) -> None:
    is_timed = device.type != "cpu"
    target = current_device(device.type).target
    dtype = torch.float32 if torch.bfloat16 in target.missing_dtypes else torch.bfloat16
    print(f"\nGenerating after tw.patch: a small Llama from transformers, with random weights, in {short_name(dtype)}")
    try:
        model = _llama(_GPU_SIZES if is_timed else _CPU_SIZES).to(device, dtype).eval()
        changes = patch(model)
    except (ImportError, RuntimeError) as error:  # transformers is missing, or too old
        print(f"This part was skipped: {error}.\n{_HOW_TO_INSTALL}")
        return
    print(f"\n{changes}")

    new_tokens = 64 if is_timed else 3
    prompt = torch.randint(1, model.config.vocab_size, (1, _PROMPT_TOKENS), device=device)
    generate = partial(_generate, model, prompt, new_tokens)
    outputs = []
    report(reset=True)
    with enabled(device=device):
        first_us = wall_time([lambda: outputs.append(generate(output_logits=True, return_dict_in_generate=True))])
        calls = report().modules["generate"]
        ours_us = model_time(generate) if is_timed else None
    changes.undo()

    if calls.stock:
        print(f"\ngenerate ran transformers' own loop: {'; '.join(calls.reasons)}")
    else:
        manner = "as a CUDA graph" if device.type == "cuda" else "without the model's Python"
        print(f"\ngenerate recorded its decode step once, and replayed it {manner}")
    difference = _difference_from_stock(model, outputs[0])
    print(f"Relative difference from stock in the logits of {new_tokens} tokens: {difference:.2g}")
    if ours_us is None:
        print("On a GPU, this part also times each token with and without Tilewright.")
        return
    stock_us = model_time(generate)
    print(f"\nStock generate {stock_us / new_tokens / 1e3:10.2f} ms a token")
    print(f"Tilewright     {ours_us / new_tokens / 1e3:10.2f} ms a token  {stock_us / ours_us:.2f}x")
    print(f"First call     {first_us / 1e3:10.2f} ms  compiling and capturing, once")
    print("So small a model is limited by Python, and a large one gains less.")


def _llama(sizes: dict[str, int]) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    # With no end-of-text token, every call generates the same number of tokens.
    config = LlamaConfig(**sizes, num_attention_heads=sizes["hidden_size"] // 64, pad_token_id=0, eos_token_id=None)
    return LlamaForCausalLM(config)


def _generate(model: Any, prompt: torch.Tensor, new_tokens: int, **options: Any) -> Any:
    return model.generate(prompt, max_new_tokens=new_tokens, do_sample=False, **options)


@torch.no_grad()
def _difference_from_stock(model: Any, output: Any) -> float:
    """Stock reads the tokens that we chose, so that a near tie cannot send the two down different paths."""
    expected = model(output.sequences[:, :-1]).logits[:, _PROMPT_TOKENS - 1 :].float()
    return float((torch.stack(output.logits, 1) - expected).norm() / expected.norm())
