"""Plain `generate`, timed for each step without its prompt, beside stock and transformers' compiled static cache."""

from __future__ import annotations

import statistics
from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

from tilewright.bench import runner
from tilewright.bench.models import subjects
from tilewright.bench.models.checks import check_model, on_our_kernels, peak_gib, require_replay
from tilewright.bench.models.jobs import on_device, padded_batch
from tilewright.bench.models.subjects import NEW_TOKENS, PROMPT_TOKENS, forced_logits
from tilewright.bench.rivals import compiling, time_rivals
from tilewright.bench.runner import Bench, FailedRow, Row
from tilewright.runtime.ambient import without_cudnn_attention
from tilewright.tuning import timing

STATIC = "static cache"
_ALONE = (subjects.QWEN_MOE, subjects.GEMMA3, subjects.QWEN3_5, subjects.GPT_OSS)
BATCH, _LONGEST_PROMPT, _SHORT_ANSWER = 32, 256, 16
_SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9}


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    for subject in (subjects.LLAMA, subjects.QWEN3_8B, *_ALONE):
        rows: dict[str, Any] = {"batch 1": partial(_steps, batch=1)}
        if subject not in _ALONE:
            rows[f"sampled batch of {BATCH}"] = partial(_steps, batch=bench.size(BATCH, 2))
            rows[f"a new length and {_SHORT_ANSWER} tokens"] = _short_call
        if rows := {name: row for kind, row in rows.items() if bench.wants(name := f"{subject.name}, {kind}")}:
            model = subject.build(bench.device, bench.tiny).eval()
            for name, row in rows.items():
                with without_cudnn_attention():
                    yield bench.attempt(name, row, model)
            del model  # otherwise it would count in the next model's peak memory


def _prompts(bench: Bench, model: Any, batch: int, length: int) -> dict[str, Any]:
    lengths = [length, *[Random(row).randint(length // 2, length) for row in range(1, batch)]]
    return on_device(padded_batch(lengths, model.config.vocab_size, left=True), bench.device)


def step_inputs(bench: Bench, model: Any, batch: int) -> dict[str, Any]:
    """Arguments of `generate`: greedy for one prompt, and sampled for a padded batch."""
    inputs = _prompts(bench, model, batch, bench.size(PROMPT_TOKENS if batch == 1 else _LONGEST_PROMPT, 4))
    return inputs | {"pad_token_id": 0, **(_SAMPLING if batch > 1 else {"do_sample": False})}


def step_us(bench: Bench, model: Any, **inputs: Any) -> float:
    """The time of a decode step, without the prompt."""
    count, repeats = bench.size(NEW_TOKENS, 1), bench.size(3, 1)
    long, short = [partial(model.generate, **inputs, max_new_tokens=n) for n in (count + 1, 1)]
    long()  # compiles and captures
    return statistics.median([timing.wall_time([long]) - timing.wall_time([short]) for _ in range(repeats)]) / count


def _steps(bench: Bench, name: str, model: Any, batch: int) -> Row:
    inputs = step_inputs(bench, model, batch)
    check_model(bench, name, model, partial(forced_logits, **inputs, steps=bench.size(8, 2)), "patch and enable")
    require_replay()

    timer = partial(step_us, bench, model, **inputs)
    ours = partial(on_our_kernels, bench, model, "patch and enable")
    row = Row(bench.group, name, *runner.alternate(timer, ours, turns=1))
    request = partial(model.generate, **inputs, max_new_tokens=bench.size(NEW_TOKENS, 1) + 1)
    peak = partial(peak_gib, request, bench.device)
    row.figures["peak GiB"] = runner.alternate(peak, ours, turns=1)
    with compiling(model):
        static = partial(timer, cache_implementation="static", max_cache_len=2 * _LONGEST_PROMPT)
        return time_rivals(bench, row, {STATIC: static})


def _short_call(bench: Bench, name: str, model: Any) -> Row:
    """The whole of a later call. Its peer is the patched model in transformers' own loop."""
    draw, options = Random(bench.seed), {"max_new_tokens": bench.size(_SHORT_ANSWER, 2), "do_sample": False}

    def timer(generate: Any = None) -> float:
        prompts = [_prompts(bench, model, 1, draw.randint(2, bench.size(400, 4))) for _ in range(bench.size(6, 2))]
        calls = [partial(generate or model.generate, **prompt, **options) for prompt in prompts]
        return statistics.median([timing.wall_time([call]) for call in calls][1:])

    stock = timer()
    with on_our_kernels(bench, model, "patch and enable"):
        peers: dict[str, float | None] = {"patched, stock loop": timer(partial(type(model).generate, model))}
        return Row(bench.group, name, stock, timer(), peers_us=peers)
