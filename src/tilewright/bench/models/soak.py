"""Long runs of a patched model at changing shapes, which show whether host and GPU memory stay flat.

A row's baseline is its own second quarter. The first quarter compiles kernels and fills the caches.
"""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, islice
from random import Random
from statistics import mean
from typing import Any

import torch
from torch import Tensor

from tilewright.bench import runner
from tilewright.bench.models.checks import check_model, on_our_kernels
from tilewright.bench.models.fine_tuning import Recipe
from tilewright.bench.models.jobs import JOBS, Request, labelled, on_device, packed_documents, padded_batch
from tilewright.bench.models.subjects import LLAMA, forced_logits
from tilewright.bench.runner import MIB, Bench, FailedRow, Row, WrongResult
from tilewright.runtime.report import report
from tilewright.tuning import timing

VERDICT = "memory"

_REQUESTS, _STEPS, _PARTS = 2000, 500, 20
_FLAT_MIB, _FLAT_SHARE = 32, 0.01  # memory is flat if it grows by no more than the larger of these
_BATCHES = (1, 1, 1, 1, 2, 2, 3, 4, 5, 8, 11, 16, 24, 32)
_LONGEST_PROMPT, _MOST_NEW_TOKENS, _MOST_ROWS, _LONGEST_ROW, _FEW_TOKENS = 600, 32, 4, 1024, 4


def _halve(input_ids: Tensor, scores: Tensor) -> Tensor:
    return scores / 2


# Each way of generating, by how often it is drawn.
_OPTIONS: list[tuple[int, Callable[[Random], Request]]] = [
    (12, lambda draw: {"do_sample": False}),
    (8, lambda draw: {"temperature": draw.uniform(0.5, 1.5), "top_k": draw.randint(1, 50), "top_p": 0.9}),
    (5, lambda draw: {"top_k": 0, "top_p": draw.uniform(0.5, 1)}),
    (4, lambda draw: {"min_p": draw.uniform(0, 0.2), "repetition_penalty": draw.uniform(1, 1.3)}),
    (4, lambda draw: {"eos_token_id": draw.sample(range(1, 4096), 2048), "min_new_tokens": 1}),
    (3, lambda draw: {"do_sample": False, "logits_processor": [_halve]}),
    (2, lambda draw: {"output_scores": True}),
    (2, lambda draw: {"do_sample": False, "output_logits": True}),
    (2, lambda draw: {"num_return_sequences": 2}),
    (1, lambda draw: {"do_sample": False, "num_beams": 2}),  # which runs transformers' own loop
]


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    rows: dict[str, Callable[[Bench, str], Row]] = {
        f"{LLAMA.name}, {_REQUESTS:,} generate requests": _generating,
        f"{LLAMA.name}, {_STEPS} fine-tuning steps": partial(_fine_tuning, adapts=False),
        f"{LLAMA.name}, {_STEPS} LoRA steps": partial(_fine_tuning, adapts=True),
    }
    for name in filter(bench.wants, rows):
        yield (row := bench.attempt(name, rows[name]))
        if isinstance(row, Row) and row.notes[VERDICT] != "flat":
            yield FailedRow(bench.group, name, row.notes[VERDICT])


def _lengths(draw: Random, rows: int, limit: int) -> list[int]:
    longest = draw.randint(2, limit)
    return [longest, *(draw.randint(2, longest) for _ in range(rows - 1))]


def requests(bench: Bench, vocabulary: int) -> Iterator[Request]:
    """The first ones are the largest of each kind, so that later growth is not just a larger request."""
    draw, batches = Random(bench.seed), (1, 2) if bench.tiny else _BATCHES
    longest, new_tokens = bench.size(_LONGEST_PROMPT, 4), bench.size(_MOST_NEW_TOKENS, 2)
    weights, kinds = zip(*_OPTIONS)

    def request(lengths: list[int], limit: int, options: Request) -> Request:
        common = {"do_sample": True, "pad_token_id": 0, "max_new_tokens": limit, "return_dict_in_generate": True}
        return padded_batch(lengths, vocabulary, left=True) | common | options

    for kind in kinds:
        yield request([longest] * (max(batches) - 1) + [2], new_tokens, kind(draw))
    while True:
        (kind,) = draw.choices(kinds, weights)
        yield request(_lengths(draw, draw.choice(batches), longest), draw.randint(1, new_tokens), kind(draw))


def batches(bench: Bench, vocabulary: int) -> Iterator[Request]:
    """Padded and packed batches in turn. The largest come first, and then a few tokens, which take other kernels."""
    draw, rows, longest = Random(bench.seed), bench.size(_MOST_ROWS, 2), bench.size(_LONGEST_ROW, 4)
    lengths, tokens = [longest] * rows, _MOST_ROWS * _LONGEST_ROW
    for turn in count():
        yield labelled(padded_batch(lengths, vocabulary, left=False))
        yield packed_documents(draw, vocabulary, bench.tiny, tokens, steps=1)[0]
        lengths = _lengths(draw, draw.randint(1, rows), longest) if turn else [_FEW_TOKENS] * rows
        tokens = draw.randint(bench.size(_LONGEST_ROW, 3 * _LONGEST_ROW), _MOST_ROWS * _LONGEST_ROW)


def _generating(bench: Bench, name: str) -> Row:
    """One request's logits are checked before the run, and again after it."""
    model = LLAMA.build(bench.device, bench.tiny, bench.seed).eval()
    prompt = on_device(padded_batch([bench.size(_LONGEST_PROMPT, 4)], model.config.vocab_size, left=True), bench.device)
    logits: Callable[[Any], Tensor] = partial(
        forced_logits, **prompt, steps=bench.size(8, 2), do_sample=False, pad_token_id=0
    )
    reference = check_model(bench, name, model, logits, "patch and enable")

    def generate(request: Request) -> None:
        tokens, prompt = model.generate(**request).sequences, request["input_ids"]
        if not 0 < tokens.size(1) - prompt.size(1) <= request["max_new_tokens"]:
            raise WrongResult(f"{name}: a prompt of {list(prompt.shape)} gave {list(tokens.shape)} tokens")

    with on_our_kernels(bench, model, "patch and enable"):
        row = _soak(bench, name, generate, requests(bench, model.config.vocab_size), bench.size(_REQUESTS, 4))
        calls = report().modules["generate"]
        bench.log(f"{name}: {calls.fused:,} were replayed, and the others were not because of {dict(calls.reasons)}")
        reference.check(name, logits(model))
    return row


def _fine_tuning(bench: Bench, name: str, adapts: bool) -> Row:
    model, _ = Recipe(LLAMA, "padded", adapts).prepare(bench)
    train = JOBS["padded"].stepper(model, bench.tiny)

    def step(request: Request) -> None:
        loss, gradient_norm = map(float, train(request))
        if not 0 < loss + gradient_norm < float("inf"):
            raise WrongResult(f"{name}: a loss of {loss}, and a gradient norm of {gradient_norm}")

    with on_our_kernels(bench, model, "patch and enable"):
        return _soak(bench, name, step, batches(bench, model.config.vocab_size), bench.size(_STEPS, 4))


def _soak(bench: Bench, name: str, serve: Callable[[Request], None], work: Iterator[Request], total: int) -> Row:
    parts = bench.size(_PARTS, 4)
    quarter, size, times, readings = parts // 4, total // parts, [], []
    runner.free_memory()  # reserved memory left by earlier work would hide growth
    report(reset=True)
    for part in range(1, parts + 1):
        times.append(mean(timing.wall_time([partial(serve, on_device(x, bench.device))]) for x in islice(work, size)))
        readings.append(_memory_mib(bench))
        held = ", ".join(f"{kind} {mib:,.1f}" for kind, mib in readings[-1].items())
        bench.log(f"{part * size:,} of {total:,}: {times[-1] / 1e3:.1f} ms each, {report().compiles} compiles; {held}")
        if part > quarter:
            memory = {kind: (readings[quarter - 1][kind], late) for kind, late in readings[-1].items()}
            figures = {f"{kind}: after a quarter, and at the end": pair for kind, pair in memory.items()}
            row = Row(bench.group, name, mean(times[quarter : 2 * quarter]), mean(times[-quarter:]), figures=figures)
            row.served = bool(report().ran)
            row.notes[VERDICT] = verdict(memory) if part == parts else f"the run ended after {part * size:,}"
            bench.store(row)
    bench.log(f"{name}: {row.notes[VERDICT]}")
    return row


def verdict(memory: dict[str, tuple[float, float]]) -> str:
    grown = [
        f"{kind} grew by {late - early:,.0f}"
        for kind, (early, late) in memory.items()
        if late - early > max(_FLAT_MIB, _FLAT_SHARE * early)
    ]
    return f"not flat: {', '.join(grown)}" if grown else "flat"


def _memory_mib(bench: Bench) -> dict[str, float]:
    """The allocator's cache is not emptied, since a user's would not be."""
    gc.collect()
    sizes = {"host RSS": runner.host_bytes()}
    if bench.device != "cpu":
        sizes["GPU allocated"], sizes["GPU reserved"] = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        sizes["GPU driver"] = runner.driver_bytes(bench.device)
    return {f"{kind} MiB": size / MIB for kind, size in sizes.items()}
