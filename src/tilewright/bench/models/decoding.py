"""Inference: greedy decoding at batch 1, timed per token. Stock's `generate` has cuDNN's attention off."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.bench import runner
from tilewright.bench.models.checks import Reference, Way, check_model, in_float32, on_our_kernels, ways_for
from tilewright.bench.models.subjects import (
    LLAMA,
    NEW_TOKENS,
    PROMPT_TOKENS,
    QWEN_MOE,
    forced_logits,
    generate,
    random_tokens,
)
from tilewright.bench.runner import Bench, FailedRow, Row
from tilewright.core import cdiv
from tilewright.runtime.ambient import without_cudnn_attention
from tilewright.tuning import timing

# Each run at new lengths takes its own range of them, so that no run finds another's plans cached.
_unseen_lengths = itertools.count(2 * PROMPT_TOKENS, NEW_TOKENS + 1)


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    for subject in (QWEN_MOE, LLAMA):
        model = subject.build(bench.device, bench.tiny).eval()
        for way in ways_for(subject):
            yield bench.attempt(f"{subject.name}, {way}", _generating, model, way)
    yield bench.attempt(f"{LLAMA.name}, enable, new lengths", partial(_generating, new_lengths=True), model, "enable")
    stock_loop = partial(_generating, custom_generate=type(model)._sample)
    yield bench.attempt(f"{LLAMA.name}, patch and enable, stock loop", stock_loop, model, "patch and enable")
    # This row is last, because a failed graph capture can leave the process unusable.
    yield bench.attempt(f"{LLAMA.name}, patch and enable, graph replay", _replaying, model)


def _generating(bench: Bench, name: str, model: Any, way: Way, new_lengths: bool = False, **options: Any) -> Row:
    prompt, count = random_tokens(model, 1, bench.size(PROMPT_TOKENS, 4)), bench.size(NEW_TOKENS, 2)
    forced = partial(forced_logits, steps=count, input_ids=prompt, attention_mask=torch.ones_like(prompt), **options)
    check_model(bench, name, model, forced, way)

    def timer(tokens: Tensor | None = None) -> float:
        if tokens is None:
            tokens = random_tokens(model, 1, bench.size(next(_unseen_lengths), 7)) if new_lengths else prompt
        return timing.wall_time([partial(generate, model, tokens, count, **options)]) / count

    @contextmanager
    def ours() -> Iterator[None]:
        with on_our_kernels(bench, model, way):
            timer(prompt)  # compiles, captures, and makes the prompt's lengths seen
            yield

    with without_cudnn_attention():
        timer(prompt)
    turns = bench.size(3 if new_lengths else 5, 1)
    return Row(bench.group, name, *runner.alternate(timer, ours, turns, stock=without_cudnn_attention))


@torch.no_grad()
def _replaying(bench: Bench, name: str, model: Any) -> Row:
    """Both stock and ours replay a CUDA graph of one step."""
    prompt, count = random_tokens(model, 1, bench.size(PROMPT_TOKENS, 4)), bench.size(NEW_TOKENS, 1)
    reference = Reference(model(prompt).logits[:, -1:], in_float32(model, lambda twin: twin(prompt).logits[:, -1:]))

    def timer() -> float:
        step, token = captured_step(model, prompt[:, :-1], room=3 * count + 1)
        token.copy_(prompt[:, -1:])
        reference.check(name, step())
        return sorted(timing.wall_time([step] * count) for _ in range(3))[1]

    ours = partial(on_our_kernels, bench, model, "patch and enable")
    return Row(bench.group, name, *runner.alternate(timer, ours, turns=1))


def captured_step(model: Any, prompt: Tensor, room: int) -> tuple[Callable[[], Tensor], Tensor]:
    """Returns a decode step that follows `prompt` and gives logits, and the token that it reads and overwrites."""
    from transformers import StaticCache

    cache = StaticCache(config=model.config, max_cache_len=cdiv(prompt.shape[1] + room, 64) * 64)
    model(prompt[:, :-1], past_key_values=cache)
    token = prompt[:, -1:].clone()

    def step() -> Tensor:
        logits = model(token, past_key_values=cache).logits
        token.copy_(logits.argmax(-1))
        return logits

    step()  # the prompt's last token, which also compiles what the capture needs
    if not token.is_cuda:
        return step, token
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        logits = step()

    def replay(keep_alive: Any = cache) -> Tensor:
        graph.replay()
        return logits

    return replay, token
