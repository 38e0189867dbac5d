"""Times `tilewright.nn.sample` against transformers' logits processors and `torch.multinomial`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright import nn
from tilewright.bench import runner
from tilewright.bench.runner import Bench, FailedRow, Row
from tilewright.tuning import timing

_TURNS = 3
_SPIN_CYCLES = 4_000_000  # 2 ms: longer than the host takes to launch the stock processors
_PREVIOUS_TOKENS = 1024
_SHAPES = ((1, 128256), (32, 128256), (32, 262144))
_SETTINGS: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "top-k and top-p": {"temperature": 0.7, "top_k": 50, "top_p": 0.9},
    "top-k, top-p and penalty": {"temperature": 0.7, "top_k": 50, "top_p": 0.9, "repetition_penalty": 1.1},
    "top-p": {"top_p": 0.9},
    "min-p": {"min_p": 0.05},
    "temperature": {"temperature": 0.7},
}


def stock_scores(
    logits: Tensor,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    min_p: float = 0.0,
    repetition_penalty: float = 1.0,
    previous_tokens: Tensor | None = None,
) -> Tensor:
    """The logits after the processors that `generate` would use."""
    import transformers as hf

    steps = [
        (repetition_penalty != 1, hf.RepetitionPenaltyLogitsProcessor, repetition_penalty),
        (temperature not in (0, 1), hf.TemperatureLogitsWarper, temperature),
        (temperature and top_k, hf.TopKLogitsWarper, top_k),
        (temperature and top_p < 1, hf.TopPLogitsWarper, top_p),
        (temperature and min_p, hf.MinPLogitsWarper, min_p),
    ]
    scores = logits.float()
    for is_used, processor, value in steps:
        if is_used:
            scores = processor(value)(previous_tokens, scores)
    return scores


def stock_sample(logits: Tensor, *, generator: torch.Generator | None = None, **options: Any) -> Tensor:
    scores = stock_scores(logits, **options)
    if options.get("temperature") == 0:
        return scores.argmax(-1)
    return torch.multinomial(scores.softmax(-1), 1, generator=generator)[:, 0]


def _row(bench: Bench, name: str, batch: int, vocab: int, options: dict[str, Any]) -> Row:
    """Normal logits are far flatter than a trained model's, which is the harder case for top-p."""
    batch, vocab = bench.size(batch, min(batch, 2)), bench.size(vocab, 300)
    generator = torch.Generator(bench.device).manual_seed(bench.seed)
    logits = torch.randn(batch, vocab, device=bench.device, generator=generator).bfloat16()
    if "repetition_penalty" in options:
        previous = torch.randint(vocab, (batch, _PREVIOUS_TOKENS), device=bench.device, generator=generator)
        options = options | {"previous_tokens": previous}
    calls = [partial(function, logits, generator=generator, **options) for function in (stock_sample, nn.sample)]
    tokens = []
    for call in calls:
        generator.manual_seed(bench.seed + 1)
        tokens.append(call())
    runner.compare(name, tokens[1], tokens[0])
    stock_us, ours_us = timing.gpu_times_in_turns(calls, _TURNS, _SPIN_CYCLES)
    return Row(bench.group, name, stock_us, ours_us, ceiling_share=runner.floor_us(logits.nbytes) / ours_us)


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    for setting, options in _SETTINGS.items():
        for batch, vocab in _SHAPES:
            yield bench.attempt(f"{setting}, {batch}x{vocab}", _row, batch, vocab, options)
