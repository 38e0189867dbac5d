"""Many requests through transformers' continuous batching, timed for each output token from the manager's creation."""

from __future__ import annotations

import random
from collections.abc import Iterator
from time import perf_counter
from typing import Any, NamedTuple

from tilewright.bench.model_subjects import QWEN3_8B
from tilewright.bench.models import on_our_kernels
from tilewright.bench.runner import Bench, FailedRow, Row, WrongResult
from tilewright.runtime.ambient import without_cudnn_attention
from tilewright.runtime.report import report

_REQUESTS, _PROMPTS, _ANSWERS = 256, (100, 1000), (50, 300)
_CHECKED_REQUESTS, _LOGPROB_TOLERANCE = 8, 0.25
_TINY_CACHE = {"num_blocks": 8, "max_batch_tokens": 16}
# Without FlashAttention, stock scores each token of a batch against every key of the batch, so small batches may win.
_STOCK_SETUPS: tuple[dict[str, Any], ...] = ({}, {"max_requests_per_batch": 64, "max_batch_tokens": 2048})


class Request(NamedTuple):
    prompt: list[int]
    new_tokens: int


def draw_requests(vocabulary: int, seed: int = 0, tiny: bool = False) -> list[Request]:
    draw = random.Random(seed)
    count, prompts, answers = (2, (3, 6), (2, 3)) if tiny else (_REQUESTS, _PROMPTS, _ANSWERS)
    lengths = [(draw.randint(*prompts), draw.randint(*answers)) for _ in range(count)]
    return [Request(draw.choices(range(vocabulary), k=prompt), answer) for prompt, answer in lengths]


def serve(model: Any, requests: list[Request], **options: Any) -> list[Any]:
    """As a greedy `generate_batch`, which would give every request the same number of new tokens."""
    from transformers import ContinuousBatchingConfig, GenerationConfig
    from transformers.generation.continuous_batching.utils import WorkloadHints

    hints = WorkloadHints(max(len(x.prompt) for x in requests), max(x.new_tokens for x in requests), len(requests))
    greedy, config = GenerationConfig(do_sample=False, eos_token_id=-1), ContinuousBatchingConfig(**options)
    results: dict[str, Any] = {}
    with model.continuous_batching_context_manager(
        greedy, continuous_batching_config=config, workload_hints=hints
    ) as manager:
        names = [manager.add_request(x.prompt, max_new_tokens=x.new_tokens) for x in requests]
        while len(results) < len(names):
            if result := manager.get_result(timeout=1):
                results[result.request_id] = result
            if result.error if result else not manager.is_running():
                raise RuntimeError(f"continuous batching failed: {result.error if result else 'its thread ended'}")
    return [results[name] for name in names]


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    yield bench.attempt(f"{QWEN3_8B.name}, {_REQUESTS} requests", _serving)


def _serving(bench: Bench, name: str) -> Row:
    """Stock's time is that of its best set-up."""
    model = QWEN3_8B.build(bench.device, bench.tiny).eval()
    requests, cache = draw_requests(model.config.vocab_size, bench.seed, bench.tiny), _TINY_CACHE if bench.tiny else {}

    def first_logprobs() -> list[float]:
        """With random weights, the tokens themselves depend on rounding."""
        firsts = [Request(x.prompt, 1) for x in requests[:_CHECKED_REQUESTS]]
        return [x.logprobs[0] for x in serve(model, firsts, return_logprobs=True, **cache)]

    def time_per_token(**options: Any) -> float:
        start = perf_counter()
        tokens = sum(len(x.generated_tokens) for x in serve(model, requests, **options | cache))
        return (perf_counter() - start) * 1e6 / tokens

    with without_cudnn_attention():
        expected = first_logprobs()
        stock_us = min(time_per_token(**options) for options in _STOCK_SETUPS)
    with on_our_kernels(bench, model, "patch and enable"):
        report(reset=True)
        error = max(abs(ours - stock) for ours, stock in zip(first_logprobs(), expected))
        if not error <= _LOGPROB_TOLERANCE:
            raise WrongResult(f"{name}: a first token's log-probability differs from stock's by {error:.2f}")
        if "tilewright::paged_attention" not in report().ran:
            raise RuntimeError(f"{name} did not run our paged attention")
        time_per_token()  # compiles
        ours_us = time_per_token()
    return Row(bench.group, name, stock_us, ours_us, figures={"output tokens/s": (1e6 / stock_us, 1e6 / ours_us)})


GROUPS = {"continuous-batching": measure}
