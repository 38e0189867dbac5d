"""Models at shapes that never repeat, against stock with cuDNN's attention off."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from functools import partial
from random import Random
from typing import Any

import torch
from torch import Tensor

from tilewright.bench import runner
from tilewright.bench.models.checks import Way, check_model, on_our_kernels
from tilewright.bench.models.jobs import Request, on_device, padded_batch
from tilewright.bench.models.subjects import LLAMA, MODERN_BERT, QWEN3, Subject
from tilewright.bench.models.waiting import in_fresh_process
from tilewright.bench.runner import Bench, FailedRow, Row
from tilewright.models.patch import patch
from tilewright.runtime.ambient import without_cudnn_attention
from tilewright.tuning import timing

_TURNS = 9


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    rows: dict[str, Callable[[Bench, str], Row]] = {
        f"{LLAMA.name}, enable, prefill of 4k": _prefill,
        f"{MODERN_BERT.name}, enable, batch 128": partial(encoding, subject=MODERN_BERT, batch=128, way="enable"),
        **{f"{QWEN3.name}, fine-tuning, {job}": partial(_fine_tuning, job=job) for job in ("padded", "packed")},
    }
    for name in filter(bench.wants, rows):
        yield bench.attempt(name, rows[name])


def _fine_tuning(bench: Bench, name: str, job: str) -> Row:
    """Ours is patched, and starts from empty caches. The first step's loss and gradient norm are checked."""
    ours, stock = (in_fresh_process(bench, job, variant) for variant in ("empty", "stock"))
    runner.compare(name, *([torch.tensor(x) for x in run["results"][0]] for run in (ours, stock)))
    figures = {
        "worst step over the median": (stock["worst_over_median"], ours["worst_over_median"]),
        "first step, s": (stock["first_s"], ours["first_s"]),
        "compiles after the first step": (0, ours["later_compiles"]),
    }
    return Row(bench.group, name, stock["median_s"] * 1e6, ours["median_s"] * 1e6, ours["served"], figures=figures)


def _prefill(bench: Bench, name: str) -> Row:
    model = LLAMA.build(bench.device, bench.tiny).eval()
    lengths = Random(bench.seed).sample(range(4, 9) if bench.tiny else range(3900, 4300), bench.size(_TURNS, 1) + 1)
    prompts = [padded_batch([length], model.config.vocab_size, left=True) for length in lengths]
    return _at_new_lengths(
        bench, name, model, "enable", prompts, lambda model, **x: model(**x, logits_to_keep=1).logits
    )


def encoding(bench: Bench, name: str, subject: Subject, batch: int, way: Way) -> Row:
    model = subject.build(bench.device, bench.tiny).eval()
    return _at_new_lengths(bench, name, model, way, encoder_batches(bench, model, batch), first_states)


def encoder_batches(bench: Bench, model: Any, batch: int) -> list[Request]:
    """One to check and nine to time, right-padded, each of another length."""
    draw, batches = Random(bench.seed), []
    for longest in draw.sample(range(4, 9) if bench.tiny else range(128, 512), bench.size(_TURNS, 1) + 1):
        lengths = [longest, *(draw.randint(longest // 2, longest) for _ in range(bench.size(batch, 2) - 1))]
        batches.append(on_device(padded_batch(lengths, model.config.vocab_size, left=False), bench.device))
    return batches


def first_states(model: Any, **batch: Tensor) -> Tensor:
    return model(**batch).last_hidden_state[:, 0]


@torch.no_grad()
def _at_new_lengths(
    bench: Bench, name: str, model: Any, way: Way, requests: list[Request], run: Callable[..., Tensor]
) -> Row:
    """The first request is checked, and each of the others is timed once. Ours leaves cuDNN on, as a user would."""
    first, *others = (on_device(request, bench.device) for request in requests)
    check_model(bench, name, model, partial(run, **first), way)
    twin = model
    if way != "enable":
        patch(twin := copy.deepcopy(model))

    def times(request: Request) -> tuple[float, float]:
        with on_our_kernels(bench, twin, "enable"):  # first, so that we pay for any set-up that both share
            ours_us = timing.wall_time([partial(run, twin, **request)])
        with without_cudnn_attention():
            return timing.wall_time([partial(run, model, **request)]), ours_us

    times(first)
    pairs = []
    for request in others:
        stock_us, ours_us = times(request)
        pairs.append((stock_us, ours_us))
        bench.log(f"{list(request['input_ids'].shape)}: stock {stock_us / 1e3:.1f} ms, ours {ours_us / 1e3:.1f} ms")
    stock_worst, our_worst = (max(times) / 1e3 for times in zip(*pairs))
    return Row(bench.group, name, *runner.median_turn(pairs), figures={"worst call, ms": (stock_worst, our_worst)})
