"""Many requests at once, timed for each output token: our continuous batching against stock's ways of serving them."""

from __future__ import annotations

import random
from collections.abc import Callable, Iterator
from functools import partial
from math import inf
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.bench import rivals
from tilewright.bench.models.checks import float32_reference, on_our_kernels
from tilewright.bench.models.jobs import on_device
from tilewright.bench.models.subjects import QWEN3_8B, forced_logits
from tilewright.bench.runner import Bench, FailedRow, Row, WrongResult, free_memory
from tilewright.runtime.ambient import without_cudnn_attention
from tilewright.runtime.report import report
from tilewright.tuning import timing

_REQUESTS, _PROMPTS, _ANSWERS = 256, (100, 1000), (50, 300)
_CHECKED_REQUESTS, _CHECKED_TOKENS, _LOGPROB_TOLERANCE = 8, 4, 0.25
_TINY_CACHE = {"num_blocks": 8, "max_batch_tokens": 16}
_CACHE = {"max_memory_percent": 0.8}  # leaves room for the graphs, and on an 80 GB card holds every request at once
# Without FlashAttention, stock scores each token of a batch against every key of the batch, so small batches win.
_STOCK_BATCHES = {"max_requests_per_batch": 64, "max_batch_tokens": 2048}
# A smaller batch leaves stock's step bound by the host, and a larger one only adds padding.
_PADDED_BATCH = 64
_GREEDY: dict[str, Any] = {"do_sample": False, "pad_token_id": 0}


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


def draw_requests(vocabulary: int, count: int, seed: int = 0, tiny: bool = False) -> list[Request]:
    draw = random.Random(seed)
    count, prompts, answers = (2, (3, 6), (2, 3)) if tiny else (count, _PROMPTS, _ANSWERS)
    lengths = [(draw.randint(*prompts), draw.randint(*answers)) for _ in range(count)]
    return [Request(draw.choices(range(vocabulary), k=prompt), answer) for prompt, answer in lengths]


def serve(model: Any, requests: list[Request], limit_s: float = inf, **options: Any) -> list[Any]:
    """As a greedy `generate_batch`, which would give every request the same number of new tokens."""
    from transformers import ContinuousBatchingConfig, GenerationConfig
    from transformers.generation.continuous_batching.utils import WorkloadHints

    hints = WorkloadHints(max(len(x.prompt) for x in requests), max(x.new_tokens for x in requests), len(requests))
    greedy, config = GenerationConfig(do_sample=False, eos_token_id=-1), ContinuousBatchingConfig(**options)
    results: dict[str, Any] = {}
    deadline = perf_counter() + limit_s
    with model.continuous_batching_context_manager(
        greedy, continuous_batching_config=config, workload_hints=hints
    ) as manager:
        names = [manager.add_request(x.prompt, max_new_tokens=x.new_tokens) for x in requests]
        while len(results) < len(names):
            if result := manager.get_result(timeout=1):
                results[result.request_id] = result
            if result.error if result else not manager.is_running():
                raise RuntimeError(f"continuous batching failed: {result.error if result else 'its thread ended'}")
            if perf_counter() > deadline and len(results) < len(names):
                manager.stop(hard_stop=True)
                raise rivals.TooSlow(
                    f"it was stopped after {limit_s:.0f} s, with {len(results)} of {len(names)} requests done"
                )
    return [results[name] for name in names]


def padded_batches(requests: list[Request], device: str) -> list[dict[str, Any]]:
    """Arguments of `generate`. Sorting by the answers' lengths keeps rows from running long after their end."""
    ordered, batches = sorted(requests, key=lambda request: request.new_tokens), []
    for start in range(0, len(ordered), _PADDED_BATCH):
        prompts, answers = zip(*ordered[start : start + _PADDED_BATCH])
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side="left")
        ids = [torch.tensor(prompt) for prompt in prompts]
        batch = {"input_ids": pad(ids), "attention_mask": pad([torch.ones_like(x) for x in ids])}
        batches.append(on_device(batch, device) | _GREEDY | {"max_new_tokens": max(answers)})
    return batches


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    yield bench.attempt(f"{QWEN3_8B.name}, {_REQUESTS} requests", serving, _REQUESTS, "compile" in bench.peers)


def serving(bench: Bench, name: str, count: int, compiles: bool) -> Row:
    """Stock is `generate` on padded batches. Continuous batching's time includes making its manager and its graphs."""
    model = QWEN3_8B.build(bench.device, bench.tiny).eval()
    requests = draw_requests(model.config.vocab_size, count, bench.seed, bench.tiny)
    batches, tokens = padded_batches(requests, bench.device), sum(x.new_tokens for x in requests)
    cache: dict[str, Any] = _TINY_CACHE if bench.tiny else _CACHE
    firsts = [Request(x.prompt, 1) for x in requests[:_CHECKED_REQUESTS]]
    with without_cudnn_attention():
        expected = [_best_logprob(model, x.prompt) for x in firsts]

    def check_continuous() -> None:
        """With random weights, the tokens themselves depend on rounding."""
        found = serve(model, firsts, return_logprobs=True, **cache)
        if not (error := max(abs(x.logprobs[0] - y) for x, y in zip(found, expected))) <= _LOGPROB_TOLERANCE:
            raise WrongResult(f"{name}: a first token's log-probability differs from stock's by {error:.2f}")

    def continuous_us(**options: Any) -> float:
        free_memory()  # the cache is sized by the memory that is not reserved
        answers: list[Any] = []
        us = timing.wall_time([lambda: answers.extend(serve(model, requests, **options | cache))])
        if (served := sum(len(x.generated_tokens) for x in answers)) != tokens:
            raise WrongResult(f"{name} gave {served:,} tokens, not {tokens:,}")
        return us / tokens

    def padded_us() -> float:
        return timing.wall_time([partial(model.generate, **batch) for batch in batches]) * len(batches) / tokens

    def static_us() -> float:
        """The check's short prompts have the timed batch size, so they compile and capture the timed step."""
        ends = {key: batches[0][key][:, -_CHECKED_TOKENS:] for key in ("input_ids", "attention_mask")}
        logits: Callable[[Any], Tensor] = partial(
            forced_logits, steps=bench.size(_CHECKED_TOKENS, 2), **ends, **_GREEDY
        )
        reference = float32_reference(model, logits)
        with rivals.static_cache(model, max(x["input_ids"].size(1) + x["max_new_tokens"] for x in batches)):
            reference.check(name, logits(model))
            return padded_us()

    def stock_continuous_us() -> float:
        check_continuous()
        return continuous_us(limit_s=row.ranked_rivals[0][1] * tokens / 1e6, **_STOCK_BATCHES)

    with on_our_kernels(bench, model, "patch and enable"):
        report(reset=True)
        check_continuous()
        if "tilewright::paged_attention" not in report().ran:
            raise RuntimeError(f"{name} did not run our paged attention")
        bench.log(f"{name}, ours with its compiles: {continuous_us():,.1f} µs")
        bench.log(f"{name}, ours: {(ours_us := continuous_us()):,.1f} µs")
    free_memory()
    with without_cudnn_attention():
        row = Row(bench.group, name, stock_us := padded_us(), ours_us)
        row.figures["output tokens/s"] = 1e6 / stock_us, 1e6 / ours_us
        bench.log(f"{name}, stock: {stock_us:,.1f} µs")
        free_memory()
        timers = {rivals.STATIC_CACHE: static_us} if compiles else {}
        return rivals.time_rivals(bench, row, timers | {"stock's continuous batching": stock_continuous_us})


@torch.no_grad()
def _best_logprob(model: Any, prompt: list[int]) -> float:
    logits = model(torch.tensor([prompt], device=model.device), logits_to_keep=1).logits
    return logits.float().log_softmax(-1).max().item()
